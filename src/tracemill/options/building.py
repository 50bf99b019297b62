"""Declares the options of a build. After changing one, run `make schemas`."""

import math
import re
from collections.abc import Collection
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from tracemill.errors import UsageError, unknown_name
from tracemill.options.hooks.hook import Hook, Scorer
from tracemill.options.outputs import EXPORTS, VIEWS
from tracemill.options.parsing import Count, Flag, Stage, declared, parse_field_paths, parse_shares, parse_token_count

DEFAULT_VIEWS = ("sft", "rl")
DEFAULT_EXPORTS = ("trajectory", "walltime")
# Rewards are sums, so two that differ by no more than this share are equal: 0.1 + 0.2 ties with 0.3.
ROUNDING = 1e-14

BASIC_TOOLSET = "basic"
# The words that these options take in place of a file.
NOT_FILES = {"tools": ("infer", "none"), "toolset": (BASIC_TOOLSET,)}
Fault = Literal["failed", "refused", "nonzero", "malformed", "repeated"]
FAULTS: tuple[str, ...] = get_args(Fault)
DEFAULT_MASK = frozenset(("refused", "malformed"))

MAP_FIELDS = ("messages", "prompt", "completion", "system", "tools", "reward", "id", "task", "group", "step")

Names = tuple[str, ...]
Mebibytes = Annotated[float, Meta(gt=0, le=2000)]

# The headings of `--help` and of docs/options.md, in order.
GROUPS = WRITE, READ, REWARDS, CHOOSE, ROWS, RELEASE, RUN = (
    "What to write",
    "Reading logs",
    "Rewards",
    "Choosing traces",
    "Making rows",
    "Release",
    "Running",
)


def masked_kinds(given: Collection[str]) -> frozenset[str]:
    """Returns the kinds of call that are masked, from the values of `--mask`."""
    return frozenset(given) - {"none"} if "none" in given else DEFAULT_MASK.union(given)


# fmt: off
class Options(msgspec.Struct, frozen=True, kw_only=True):
    """The checked options of a build. Each field is a flag, a recipe key and a keyword."""

    views: Annotated[Names, Flag(WRITE, "NAME", stage="plan", alias="view", help=(
        f"Write this view: {', '.join(VIEWS)} or none. By default, a build writes sft and rl, and sft-tokens if you "
        "give --tokenizer, but only those that have rows."
    ))] = ()
    exports: Annotated[Names, Flag(WRITE, "NAME", stage="plan", alias="export", help=(
        f"Also write this export: {', '.join(EXPORTS)}. The exports trajectory and walltime are written whenever they "
        "have rows, unless you give --export none."
    ))] = ()
    split: Annotated[dict[str, float], Flag(WRITE, "SHARES", stage="plan", parse=parse_shares, help=(
        "Divide the traces into splits, as in train=0.9,test=0.1. Traces with the same task or first question share "
        "a split, and held-out data keeps its own."
    ))] = msgspec.field(default_factory=lambda: {"train": 1.0})

    format: Annotated[str | None, Flag(READ, "NAME", stage="plan", help=(
        "Read every file as this format. By default, each file's format is recognised."
    ))] = None
    map: Annotated[dict[str, str], Flag(READ, "FIELD=PATH,...", stage="read", parse=parse_field_paths, help=(
        f"Read records of another shape, by giving the path to each of these fields: {', '.join(MAP_FIELDS)}."
    ))] = msgspec.field(default_factory=dict)
    ignore: Annotated[Names, Flag(READ, "GLOB", stage="plan", help=(
        "Skip the source files and folders that match this pattern."
    ))] = ()
    missing: Annotated[Literal["keep", "drop"] | None, Flag(READ, "keep|drop", stage="run", help=(
        "Keep or drop the rows in OUT whose logs have been deleted. By default, such a build is refused."
    ))] = None
    strict: Annotated[bool, Flag(READ, "", stage="plan", help=(
        "Fail, and write nothing, if any record is rejected."
    ))] = False
    max_record_mb: Annotated[Mebibytes, Flag(READ, "MIB", stage="read", advanced=True, help=(
        "Reject a record that is larger than this many MiB."
    ))] = 256
    part_mb: Annotated[Mebibytes, Flag(READ, "MIB", stage="plan", advanced=True, help=(
        "Put about this many MiB of logs into each task and each shard."
    ))] = 16

    rewards: Annotated[str | None, Flag(REWARDS, "FILE", stage="plan", path=True, help=(
        "Take rewards from this CSV or JSONL file, which gives them by trace id or episode id."
    ))] = None
    reward: Annotated[str | None, Flag(REWARDS, "NAME", stage="plan", help=(
        "Use the logged score or the --score with this name as the reward. It also takes arithmetic, as in "
        '"correct + 0.1 * format".'
    ))] = None
    score: Annotated[tuple[Scorer, ...], Flag(REWARDS, Scorer.form, stage="plan", path=True, help=(
        "Score each conversation with your own Python function. You can then use its NAME in --where and --reward."
    ))] = ()
    score_threads: Annotated[Count, Flag(REWARDS, "N", stage="run", advanced=True, help=(
        "Let each worker run this many calls of a --score function at a time."
    ))] = 8
    advantage: Annotated[Literal["mean", "zscore", "recorded"], Flag(
        REWARDS, "mean|zscore|recorded", stage="views", help=(
        "Choose how rl computes advantages: mean subtracts the group's mean reward, zscore also divides by its "
        "standard deviation, and recorded takes the logged value."
    ))] = "mean"
    kto_threshold: Annotated[float | None, Flag(REWARDS, "X", stage="views", advanced=True, help=(
        "In kto, label a reply desirable if its reward is at least X. By default, the reward must be above its "
        "group's mean."
    ))] = None

    min_reward: Annotated[float | None, Flag(CHOOSE, "X", stage="views", help=(
        "Keep only the traces and ideas whose reward is at least X."
    ))] = None
    best_of_group: Annotated[Count | None, Flag(CHOOSE, "K", stage="views", help=(
        "Keep only the K best traces of each group, and the K best among sibling ideas."
    ))] = None
    where: Annotated[str | None, Flag(CHOOSE, "SQL", stage="plan", help=(
        "Keep only the traces that meet this SQL condition on their columns and scores."
    ))] = None
    drop_truncated: Annotated[bool, Flag(CHOOSE, "", stage="plan", advanced=True, help=(
        "Leave out the traces that a turn or token limit cut short."
    ))] = False
    train_incomplete: Annotated[bool, Flag(CHOOSE, "", stage="views", help=(
        "Also train replies whose text or context is not whole, such as those that were aborted or cut at a token "
        "limit."
    ))] = False
    train_summaries: Annotated[bool, Flag(CHOOSE, "", stage="views", help=(
        "Also train reasoning that the log labels as a summary."
    ))] = False
    drop_zero_advantage: Annotated[bool, Flag(CHOOSE, "", stage="views", help=(
        "Leave the rows whose advantage is zero out of rl."
    ))] = False
    min_margin: Annotated[float, Meta(ge=0), Flag(CHOOSE, "X", stage="views", advanced=True, help=(
        "Make a preference pair only if its two rewards differ by at least X."
    ))] = 0
    dedup: Annotated[Literal["exact", "near"] | None, Flag(CHOOSE, "exact|near", stage="plan", help=(
        "Keep one copy of each conversation in the text views. With near, conversations that are almost the same "
        "also count as copies."
    ))] = None
    dedup_threshold: Annotated[float, Meta(ge=0.5, le=1), Flag(CHOOSE, "X", stage="plan", advanced=True, help=(
        "With --dedup near, take conversations for copies if their Jaccard similarity is at least X."
    ))] = 0.8
    decontaminate: Annotated[Names, Flag(CHOOSE, "FILE", stage="plan", path=True, help=(
        "Leave out the traces that overlap the benchmark in this file."
    ))] = ()
    ngram: Annotated[Count, Flag(CHOOSE, "N", stage="plan", advanced=True, help=(
        "With --decontaminate, count this many shared words in a row as an overlap."
    ))] = 13
    exclude: Annotated[Names, Flag(CHOOSE, "FILE", stage="plan", path=True, help=(
        "Leave out the traces that this file lists, with one trace_id or content_id on each line."
    ))] = ()
    verdicts: Annotated[str | None, Flag(CHOOSE, "FILE", stage="plan", path=True, help=(
        "Apply the verdicts in this file, which `tracemill view` writes. A bad trace is left out, and a bad reply is "
        "not trained. In kto, a verdict on a reply is its label."
    ))] = None
    max_per_task: Annotated[Count | None, Flag(CHOOSE, "K", stage="plan", help=(
        "Keep only the K best traces of each task. A hash decides among ties and among traces with no reward."
    ))] = None
    token_budget: Annotated[Count | None, Flag(CHOOSE, "N", stage="plan", parse=parse_token_count, help=(
        "Limit each view to N trained tokens, as in 50M. A hash picks whole traces."
    ))] = None
    mix: Annotated[dict[str, float] | None, Flag(CHOOSE, "SOURCE=SHARE,...", stage="plan", parse=parse_shares, help=(
        "Give each source this share of the trained tokens, as in chat=0.2,agents=0.8."
    ))] = None
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1), Flag(CHOOSE, "N", stage="plan", advanced=True, help=(
        "Vary which traces --max-per-task, --token-budget and --mix pick. This does not change the splits."
    ))] = 0

    mask: Annotated[tuple[Literal[Fault, "none"], ...], Flag(ROWS, "KIND", stage="views", help=(
        f"Do not train a reply that makes this kind of tool call: {', '.join(FAULTS)}. Refused and malformed calls "
        "are masked as well, unless you give --mask none."
    ))] = ()
    max_tokens: Annotated[Count | None, Flag(ROWS, "N", stage="views", parse=parse_token_count, help=(
        "Limit each row to N tokens, as in 16k. The option --overflow decides what happens to a longer one."
    ))] = None
    overflow: Annotated[Literal["drop", "cut", "window"], Flag(ROWS, "drop|cut|window", stage="views", help=(
        "Choose what happens to a row that is too long: drop leaves it out, cut keeps its start, and window "
        "continues it in more rows."
    ))] = "drop"
    min_kept: Annotated[float, Meta(ge=0, le=1), Flag(ROWS, "SHARE", stage="views", advanced=True, help=(
        "With --overflow cut, leave out a row that keeps less than this share of its replies."
    ))] = 0
    max_tool_output: Annotated[Count | None, Flag(ROWS, "N", stage="views", parse=parse_token_count, help=(
        "Shorten a tool result of more than N tokens to its start, its end and the lines that later replies quote."
    ))] = None
    max_images: Annotated[Count | None, Flag(ROWS, "N", stage="views", help=(
        "Keep only the latest N images in each row of vision or chat, and leave a short mark where an older one stood."
    ))] = None
    strip: Annotated[tuple[Literal["ansi", "reminders", "attachments"], ...], Flag(ROWS, "KIND", stage="views", help=(
        "Remove this from conversations: ansi (terminal codes), reminders (blocks that a harness injects, and local "
        "commands) or attachments (such as images)."
    ))] = ()
    toolset: Annotated[str | None, Flag(ROWS, "basic|FILE", stage="views", path=True, help=(
        "Rewrite every agent's calls, also those written as text, as four tools: bash, read, write and edit. A TOML "
        "file gives them the names of your own harness. A reply with any other call is not trained."
    ))] = None
    system: Annotated[str | None, Flag(ROWS, "FILE", stage="views", path=True, help=(
        "Give the system prompt in this file to the conversations that have none. With --toolset, give it to all."
    ))] = None
    tools: Annotated[str | None, Flag(ROWS, "FILE|infer|none", stage="views", path=True, help=(
        "Give the tools in this file to the conversations that lack them. The default, infer, derives tools from the "
        "calls that were made, and none adds no tools."
    ))] = None
    transform: Annotated[tuple[Hook, ...], Flag(ROWS, Hook.form, stage="views", path=True, help=(
        "Edit each conversation with your own Python function. It can return None to leave the conversation out."
    ))] = ()
    no_reasoning: Annotated[bool, Flag(ROWS, "", stage="views", help=(
        "Leave reasoning out of the text views and sft-tokens."
    ))] = False
    preference_scope: Annotated[Literal["reply", "continuation"], Flag(
        ROWS, "reply|continuation", stage="views", advanced=True, help=(
        "Choose what each side of a preference pair holds: reply is the first reply that differs, and continuation "
        "is everything from there on."
    ))] = "reply"
    tokenizer: Annotated[str | None, Flag(ROWS, "NAME_OR_FOLDER", stage="views", help=(
        "Count tokens exactly with this Hugging Face tokenizer, and add sft-tokens to the default views."
    ))] = None
    chat_template: Annotated[str | None, Flag(ROWS, "FILE", stage="views", path=True, help=(
        "Render conversations with this Jinja template instead of the tokenizer's own."
    ))] = None

    workers: Annotated[Count | None, Flag(RUN, "N", stage="run", help=(
        "Run this many worker processes. The default is one for each usable core."
    ))] = None
    ray: Annotated[str | None, Flag(RUN, "ADDRESS", stage="run", help=(
        "Run the tasks on this existing Ray cluster."
    ))] = None
    watch: Annotated[bool, Flag(RUN, "", stage="run", help=(
        "Keep running, and build again whenever the sources change. Ctrl-C ends it."
    ))] = False
    fresh: Annotated[bool, Flag(RUN, "", stage="run", help=(
        "Rebuild everything, and reuse nothing from earlier builds."
    ))] = False
    # fmt: on

    def __post_init__(self) -> None:
        """Checks the rules that a field's type cannot express. Raises `UsageError`."""
        _check_names("view", self.views, VIEWS)
        _check_names("export", self.exports, EXPORTS)
        _check_map(self.map)
        _check_split(self.split)
        if not self.tokenizer and (self.tokenizes or self.chat_template):
            needing = next((name for name in self.export_names if EXPORTS[name].view == "sft-tokens"), None)
            asked = f"--export {needing} needs" if needing else "--view sft-tokens and --chat-template need"
            raise UsageError(f"{asked} --tokenizer NAME_OR_FOLDER")
        if self.overflow != "drop" and not self.max_tokens:
            raise UsageError(f"--overflow {self.overflow} needs --max-tokens N")
        if self.min_kept and self.overflow != "cut":
            raise UsageError("--min-kept needs --overflow cut")
        if self.mix is not None and not (_add_up_to_one(self.mix) and min(self.mix.values()) > 0):
            raise UsageError("--mix: the shares must be above 0 and add up to 1, as in chat=0.2,agents=0.8")
        if len({scorer.name for scorer in self.score}) < len(self.score):
            raise UsageError("--score gives a name twice")

    @property
    def masked_kinds(self) -> frozenset[str]:
        """Returns the kinds of call whose replies are not trained."""
        return masked_kinds(self.mask)

    @property
    def masks_more(self) -> bool:
        """Tells whether a kind of call is masked that is not masked by default."""
        return not self.masked_kinds <= DEFAULT_MASK

    @property
    def adds_tools(self) -> bool:
        """Tells whether conversations that lack tools are given some, inferred or from a file."""
        return self.tools != "none"

    @property
    def tools_file(self) -> str | None:
        """Returns the file that `--tools` names, if it names one."""
        return None if self.tools in NOT_FILES["tools"] else self.tools

    @property
    def rewrites(self) -> bool:
        """Tells whether edits were asked for beyond the default masks and inferred tools."""
        edits = self.masks_more, self.strip, self.max_tool_output, self.system, self.tools_file, self.transform
        return any(edits) or bool(self.toolset) or self.overflow == "window"

    @property
    def record_bytes(self) -> int:
        return max(1, int(self.max_record_mb * 2**20))

    @property
    def part_bytes(self) -> int:
        return max(1024, int(self.part_mb * 2**20))

    @property
    def least_reward(self) -> float:
        """Returns `min_reward`, lowered a little to allow for rounding."""
        return -math.inf if self.min_reward is None else self.min_reward - ROUNDING * abs(self.min_reward)

    @property
    def export_names(self) -> Names:
        """Returns the exports to write, the default ones included."""
        wanted = {*self.exports, *(() if "none" in self.exports else DEFAULT_EXPORTS)}
        return tuple(name for name in EXPORTS if name in wanted)

    @property
    def named_views(self) -> set[str]:
        """Returns the views that were asked for, directly or through an export."""
        return {*self.views, *filter(None, (EXPORTS[name].view for name in self.export_names))}

    @property
    def view_names(self) -> Names:
        """Returns the views to make, the default ones included."""
        defaults = (*DEFAULT_VIEWS, "sft-tokens") if self.tokenizer else DEFAULT_VIEWS
        wanted = {*self.named_views, *(() if self.views else defaults)}
        return tuple(name for name in VIEWS if name in wanted)

    @property
    def tokenizes(self) -> bool:
        """Tells whether a view is made whose rows are rendered with the tokenizer."""
        return any(VIEWS[name].on_release == "retokenize" for name in self.view_names)

    def recorded(self, stage: Stage | None = None) -> dict[str, Any]:
        """Returns, as JSON values, the options that decide the output of one stage, or of the whole build."""
        values = msgspec.json.decode(msgspec.json.encode(self, enc_hook=str))
        stages = (None, stage) if stage else (None, "read", "plan", "views")
        return {name: values[name] for name, option in declared(type(self)).items() if option.flag.stage in stages}

    def paths(self, stage: Stage | None = None) -> list[str]:
        """Returns the files that the `recorded` options name."""
        given = (value.file if isinstance(value, Hook) else value for value in self._path_values(stage))
        return [path for path in given if path]

    def hook_versions(self, stage: Stage | None = None) -> list[str]:
        """Returns the version of each hook that the `recorded` options name."""
        return [value.version for value in self._path_values(stage) if isinstance(value, Hook)]

    def _path_values(self, stage: Stage | None) -> list[Any]:
        """Returns the values of the `recorded` options that take paths, as one flat list."""
        given = {name: getattr(self, name) for name in self.recorded(stage) if declared(type(self))[name].flag.path}
        values = [value for name, value in given.items() if value not in NOT_FILES.get(name, ())]
        return [item for value in values for item in (value if type(value) is tuple else [value])]


def _check_names(what: str, names: Names, known: Collection[str]) -> None:
    choices = (*known, "none")
    for name in names:
        if name not in choices:
            raise unknown_name(what, name, choices)


def _check_map(paths: dict[str, str]) -> None:
    for name, path in paths.items():
        if name not in MAP_FIELDS:
            raise unknown_name("--map field", name, MAP_FIELDS)
        if not path:
            raise UsageError(f"--map {name}= needs a path, such as result.points")
    text_fields = paths.keys() & {"messages", "prompt", "completion"}
    if text_fields not in (set(), {"messages"}, {"prompt", "completion"}):
        raise UsageError("--map takes either messages, or both prompt and completion")


def _check_split(shares: dict[str, float]) -> None:
    for name, share in shares.items():
        if not re.fullmatch(r"\w+", name, re.ASCII) or name.lower() == "all" or not share > 0:
            raise UsageError(
                f"--split {name}={share}: a split needs a share above 0 and a name of letters, digits and "
                "underscores other than 'all'"
            )
    if not _add_up_to_one(shares):
        raise UsageError(f"--split: the shares add up to {sum(shares.values()):g}; they must add up to 1")


def _add_up_to_one(shares: dict[str, float]) -> bool:
    return math.isclose(sum(shares.values()), 1, abs_tol=1e-6)

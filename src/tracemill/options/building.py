"""The options of a build. After changing one, run `make schemas`."""

import math
import re
from collections.abc import Collection
from typing import Annotated as Option
from typing import Any, Literal, get_args

import msgspec
from msgspec import Meta

from tracemill.errors import UsageError, unknown_name
from tracemill.options.hooks.hook import Hook, Scorer
from tracemill.options.outputs import EXPORTS, VIEWS
from tracemill.options.parsing import Count, Flag, Stage, declared, field_paths, shares, tokens

DEFAULT_VIEWS = ("sft", "rl")
DEFAULT_EXPORTS = ("trajectory", "walltime")
# Rewards are sums, so two that differ by no more than this share are equal: 0.1 + 0.2 ties with 0.3.
ROUNDING = 1e-14

# What `--tools` takes besides a file.
TOOL_WORDS = ("infer", "none")
Fault = Literal["failed", "refused", "nonzero", "malformed", "repeated"]
FAULTS: tuple[str, ...] = get_args(Fault)
DEFAULT_MASK = frozenset(("refused", "malformed"))

MAP_FIELDS = ("messages", "prompt", "completion", "system", "tools", "reward", "id", "task", "group", "step")

Names = tuple[str, ...]
Size = Option[float, Meta(gt=0, le=2000)]

# The headings of `--help`, in order.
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
    views: Option[Names, Flag(WRITE, "NAME", f"One of {', '.join(VIEWS)}, or none. Default: those of sft, rl and, with --tokenizer, sft-tokens that have rows.", "plan", alias="view")] = ()
    exports: Option[Names, Flag(WRITE, "NAME", f"One of {', '.join(EXPORTS)}. Adds to trajectory and walltime, which are written if they have rows; none drops those.", "plan", alias="export")] = ()
    split: Option[dict[str, float], Flag(WRITE, "SHARES", "As in train=0.9,test=0.1; by a hash of the task or first question. Held-out data keeps its split.", "plan", parse=shares)] = msgspec.field(default_factory=lambda: {"train": 1.0})

    format: Option[str | None, Flag(READ, "NAME", "Read every file with this adapter.", "plan")] = None
    map: Option[dict[str, str], Flag(READ, "FIELD=PATH,...", f"Where records of another shape keep these: {', '.join(MAP_FIELDS)}.", "read", parse=field_paths)] = msgspec.field(default_factory=dict)
    ignore: Option[Names, Flag(READ, "GLOB", "Pass over the source files and folders that match.", "plan")] = ()
    missing: Option[Literal["keep", "drop"] | None, Flag(READ, "keep|drop", "What becomes of OUT's rows from logs that were deleted. Default: the build is refused.", "run")] = None
    strict: Option[bool, Flag(READ, "", "Fail, and write nothing, if any record is rejected.", "plan")] = False
    max_record_mb: Option[Size, Flag(READ, "MIB", "Reject larger records.", "read")] = 256
    part_mb: Option[Size, Flag(READ, "MIB", "Input per task and per shard.", "plan")] = 16

    rewards: Option[str | None, Flag(REWARDS, "FILE", "CSV or JSONL of scores by trace or episode id.", "plan", path=True)] = None
    reward: Option[str | None, Flag(REWARDS, "NAME", "Take this logged score, or this --score, as the reward.", "plan")] = None
    score: Option[tuple[Scorer, ...], Flag(REWARDS, Scorer.form, "Your function that scores a conversation, for --where and --reward.", "plan", path=True)] = ()
    score_threads: Option[Count, Flag(REWARDS, "N", "Calls of a --score function that each worker runs at a time.", "run")] = 8
    advantage: Option[Literal["mean", "zscore", "recorded"], Flag(REWARDS, "mean|zscore|recorded", "For rl.", "views")] = "mean"
    kto_threshold: Option[float | None, Flag(REWARDS, "X", "The least desirable reward. Default: above the group's mean.", "views")] = None

    min_reward: Option[float | None, Flag(CHOOSE, "X", "Keep traces, or ideas, with at least this reward.", "views")] = None
    best_of_group: Option[Count | None, Flag(CHOOSE, "K", "Keep the K best of each group, or of sibling ideas.", "views")] = None
    where: Option[str | None, Flag(CHOOSE, "SQL", "Keep traces for which this condition on their columns holds.", "plan")] = None
    drop_truncated: Option[bool, Flag(CHOOSE, "", "Leave out traces that a limit cut short.", "plan")] = False
    train_incomplete: Option[bool, Flag(CHOOSE, "", "Also train replies whose text or context is not whole, such as aborted ones or those cut at a token limit.", "views")] = False
    train_summaries: Option[bool, Flag(CHOOSE, "", "Also train reasoning that the log labels as a summary.", "views")] = False
    drop_zero_advantage: Option[bool, Flag(CHOOSE, "", "Leave such rows out of rl.", "views")] = False
    min_margin: Option[float, Meta(ge=0), Flag(CHOOSE, "X", "The least difference in reward for a preference pair.", "views")] = 0
    dedup: Option[Literal["exact", "near"] | None, Flag(CHOOSE, "exact|near", "Keep one copy of each conversation in the text views.", "plan")] = None
    dedup_threshold: Option[float, Meta(ge=0.5, le=1), Flag(CHOOSE, "X", "The Jaccard similarity that counts as near.", "plan")] = 0.8
    decontaminate: Option[Names, Flag(CHOOSE, "FILE", "Leave out traces that overlap this benchmark.", "plan", path=True)] = ()
    ngram: Option[Count, Flag(CHOOSE, "N", "Words in a row that count as overlap.", "plan")] = 13
    exclude: Option[Names, Flag(CHOOSE, "FILE", "Leave out these traces: a trace_id or content_id a line.", "plan", path=True)] = ()
    max_per_task: Option[Count | None, Flag(CHOOSE, "K", "Keep the K best of each task. Ties and unscored traces go by hash.", "plan")] = None
    token_budget: Option[Count | None, Flag(CHOOSE, "N", "Pick whole traces by hash, up to N trained tokens a view, as in 50M.", "plan", parse=tokens)] = None
    mix: Option[dict[str, float] | None, Flag(CHOOSE, "SOURCE=SHARE,...", "Each source's share of the trained tokens.", "plan", parse=shares)] = None
    seed: Option[int, Meta(ge=0, le=2**63 - 1), Flag(CHOOSE, "N", "Varies the hash of the last three options. Splits do not move.", "plan")] = 0

    mask: Option[tuple[Literal[Fault, "none"], ...], Flag(ROWS, "KIND", f"Do not train a reply with such a call: {', '.join(FAULTS)}. Adds to refused and malformed, which none drops.", "views")] = ()
    max_tokens: Option[Count | None, Flag(ROWS, "N", "The longest row, as in 16k.", "views", parse=tokens)] = None
    overflow: Option[Literal["drop", "cut", "window"], Flag(ROWS, "drop|cut|window", "Leave a longer row out, keep its start, or go on in more rows.", "views")] = "drop"
    min_kept: Option[float, Meta(ge=0, le=1), Flag(ROWS, "SHARE", "With cut: leave out a row that keeps a smaller share of its replies.", "views")] = 0
    max_tool_output: Option[Count | None, Flag(ROWS, "N", "A result of more tokens keeps its head and tail.", "views", parse=tokens)] = None
    strip: Option[tuple[Literal["ansi", "reminders", "attachments"], ...], Flag(ROWS, "KIND", "Remove ansi, reminders or attachments.", "views")] = ()
    system: Option[str | None, Flag(ROWS, "FILE", "The system prompt, for conversations that lack one.", "views", path=True)] = None
    tools: Option[str | None, Flag(ROWS, "FILE|infer|none", "The tools, for conversations that lack them. Default: infer, which goes by the calls made.", "views", path=True)] = None
    transform: Option[tuple[Hook, ...], Flag(ROWS, Hook.form, "Your function that edits a conversation, or returns None to leave it out.", "views", path=True)] = ()
    no_reasoning: Option[bool, Flag(ROWS, "", "Leave reasoning out of the text views and sft-tokens.", "views")] = False
    preference_scope: Option[Literal["reply", "continuation"], Flag(ROWS, "reply|continuation", "Each side is the first reply that differs, or all that follows.", "views")] = "reply"
    tokenizer: Option[str | None, Flag(ROWS, "NAME_OR_FOLDER", "Counts tokens exactly, and adds sft-tokens to the default views.", "views")] = None
    chat_template: Option[str | None, Flag(ROWS, "FILE", "A Jinja template in place of the tokenizer's own.", "views", path=True)] = None

    workers: Option[Count | None, Flag(RUN, "N", "Default: the usable cores.", "run")] = None
    ray: Option[str | None, Flag(RUN, "ADDRESS", "Run the tasks on this existing Ray cluster.", "run")] = None
    fresh: Option[bool, Flag(RUN, "", "Reuse nothing from earlier builds.", "run")] = False
    # fmt: on

    def __post_init__(self) -> None:
        for what, names, known in (("view", self.views, VIEWS), ("export", self.exports, EXPORTS)):
            for name in names:
                if name not in (*known, "none"):
                    raise unknown_name(what, name, (*known, "none"))
        for name, path in self.map.items():
            if name not in MAP_FIELDS:
                raise unknown_name("--map field", name, MAP_FIELDS)
            if not path:
                raise UsageError(f"--map {name}= needs a path, such as result.points")
        if self.map.keys() & {"messages", "prompt", "completion"} not in (set(), {"messages"}, {"prompt", "completion"}):
            raise UsageError("--map takes either messages, or both prompt and completion")
        for name, share in self.split.items():
            if not re.fullmatch(r"\w+", name, re.ASCII) or name.lower() == "all" or not share > 0:
                raise UsageError(
                    f"--split {name}={share}: a split needs a share above 0 and a name of letters, digits and "
                    "underscores other than 'all'"
                )
        if not math.isclose(total := sum(self.split.values()), 1, abs_tol=1e-6):
            raise UsageError(f"--split: the shares add up to {total:g}; they must add up to 1")
        if not self.tokenizer and (self.tokenizes or self.chat_template):
            raise UsageError("--view sft-tokens and --chat-template need --tokenizer NAME_OR_FOLDER")
        if self.overflow != "drop" and not self.max_tokens:
            raise UsageError(f"--overflow {self.overflow} needs --max-tokens N")
        if self.min_kept and self.overflow != "cut":
            raise UsageError("--min-kept needs --overflow cut")
        if self.mix is not None and not (math.isclose(sum(self.mix.values()), 1, abs_tol=1e-6) and min(self.mix.values()) > 0):
            raise UsageError("--mix: the shares must be above 0 and add up to 1, as in chat=0.2,agents=0.8")
        if len({scorer.name for scorer in self.score}) < len(self.score):
            raise UsageError("--score gives a name twice")

    @property
    def masked_kinds(self) -> frozenset[str]:
        return masked_kinds(self.mask)

    @property
    def masks_more(self) -> bool:
        """Whether a kind of call is masked that is not by default."""
        return not self.masked_kinds <= DEFAULT_MASK

    @property
    def adds_tools(self) -> bool:
        return self.tools != "none"

    @property
    def tools_file(self) -> str | None:
        return None if self.tools in TOOL_WORDS else self.tools

    @property
    def rewrites(self) -> bool:
        """Whether edits were asked for beyond the default masks and inferred tools."""
        edits = self.masks_more, self.strip, self.max_tool_output, self.system, self.tools_file, self.transform
        return any(edits) or self.overflow == "window"

    @property
    def record_bytes(self) -> int:
        return max(1, int(self.max_record_mb * 2**20))

    @property
    def part_bytes(self) -> int:
        return max(1024, int(self.part_mb * 2**20))

    @property
    def least_reward(self) -> float:
        """`min_reward`, allowing for rounding."""
        return -math.inf if self.min_reward is None else self.min_reward - ROUNDING * abs(self.min_reward)

    @property
    def export_names(self) -> Names:
        wanted = {*self.exports, *(() if "none" in self.exports else DEFAULT_EXPORTS)}
        return tuple(name for name in EXPORTS if name in wanted)

    @property
    def named_views(self) -> set[str]:
        """The views that were asked for, directly or through an export."""
        return {*self.views, *filter(None, (EXPORTS[name].view for name in self.export_names))}

    @property
    def view_names(self) -> Names:
        defaults = (*DEFAULT_VIEWS, "sft-tokens") if self.tokenizer else DEFAULT_VIEWS
        wanted = {*self.named_views, *(() if self.views else defaults)}
        return tuple(name for name in VIEWS if name in wanted)

    @property
    def tokenizes(self) -> bool:
        return any(VIEWS[name].on_release == "retokenize" for name in self.view_names)

    def recorded(self, stage: Stage | None = None) -> dict[str, Any]:
        """The options that decide the output, or that of one stage, as JSON values."""
        values = msgspec.json.decode(msgspec.json.encode(self, enc_hook=str))
        stages = {name: option.flag.stage for name, option in declared(type(self)).items()}
        return {name: values[name] for name, own in stages.items() if (own in (None, stage) if stage else own != "run")}

    def paths(self, stage: Stage | None = None) -> list[str]:
        """The files that those options name."""
        given = (value.file if isinstance(value, Hook) else value for value in self._given(stage))
        return [path for path in given if path and (path not in TOOL_WORDS or path != self.tools)]

    def hook_versions(self, stage: Stage | None = None) -> list[str]:
        """Of the functions that those options name."""
        return [value.version for value in self._given(stage) if isinstance(value, Hook)]

    def _given(self, stage: Stage | None) -> list[Any]:
        values = [getattr(self, name) for name in self.recorded(stage) if declared(type(self))[name].flag.path]
        return [item for value in values for item in (value if type(value) is tuple else [value])]

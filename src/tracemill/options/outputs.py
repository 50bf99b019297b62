"""Every view and export. Code is named by its import path, so that commands start without Arrow or Polars."""

from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple


def load(path: str) -> Any:
    """`module:name`, within this package."""
    return resolve_name(f"tracemill.{path}")


class View(NamedTuple):
    name: str
    # Its `Row` class.
    row: str
    # Takes a `ViewInput` and gives that trace's rows.
    maker: str
    # Takes the frame of all traces and the options, and adds `reason`, which is null for the traces to take.
    exclusion: str
    # Token ids spell out their text, so a view that holds any must drop or remake the rows that needed redaction.
    on_release: Literal["redact text", "drop tainted rows", "retokenize"]
    # For the card: how to train on it. `{length}` covers its longest row.
    trainer: str | None = None
    # Takes one of its Parquet files, and gives the path and content of each file to add to `exports/`.
    side_files: str | None = None


class Export(NamedTuple):
    name: str
    # Takes an `ExportTarget`.
    writer: str
    # `write again` is from the redacted view or tables. The others redact the built file, so it must hold no tokens.
    on_release: Literal["write again", "redact lines", "redact csv"]
    view: str | None = None
    # What it reads if not a view, and a table without which a shard is of no use to it.
    tables: tuple[str, ...] = ()
    needs: str | None = None
    # Its name in `exports/`, if not NAME.jsonl.
    file: str | None = None
    # Takes the names of its files, and gives the path and content of each file to add to `exports/`.
    side_files: str | None = None

    def path(self, split: str | None = None) -> str:
        """`split` is given for every split but the main one."""
        stem, suffix = (self.file or f"{self.name}.jsonl").split(".")
        return f"exports/{stem}{f'-{split}' if split else ''}.{suffix}"


_SFT = "`SFTConfig(assistant_only_loss=True, max_length={length})`."

# fmt: off
_VIEWS = [
    View("sft", "schema.views:Sft", "views.text:sft", "selection.exclusions:demonstrations", "redact text", f"{_SFT} Without the flag, tool results are trained."),
    View("chat", "schema.views:Chat", "views.text:chat", "selection.exclusions:demonstrations", "redact text", f"{_SFT} This trains every assistant turn, also shared and few-shot ones; `trained` says which are meant. Prefer `sft`."),
    View("sft-tokens", "schema.views:SftTokens", "views.sft_tokens:sft_tokens", "selection.exclusions:demonstrations", "retokenize", "`SFTConfig(max_length={length})`, with the tokenizer that made the ids. `labels` is the mask."),
    View("rl", "schema.views:Rl", "views.rl:rl", "selection.exclusions:rl", "drop tainted rows", "For RL trainers. TRL's `SFTTrainer` ignores `loss_mask`."),
    View("preference", "schema.views:Preference", "views.preference:preference", "selection.exclusions:preference", "redact text", "`DPOConfig(max_length={length})` or `RewardConfig(max_length={length})`."),
    View("kto", "schema.views:Kto", "views.text:kto", "selection.exclusions:kto", "redact text", "`KTOConfig(max_length={length})`, with a batch size of 2 or more."),
    View("prompts", "schema.views:Prompts", "views.text:prompts", "selection.exclusions:prompts", "redact text", "`GRPOTrainer`. The other columns reach reward functions as keywords."),
    View("ideation", "schema.views:Ideation", "views.ideas:ideation", "selection.exclusions:ideas", "redact text", _SFT),
    View("skills", "schema.views:Skills", "views.ideas:skills", "selection.exclusions:ideas", "redact text", side_files="writers.exports.lessons:lesson_files"),
]
VIEWS = {view.name: view for view in _VIEWS}
TEXT_VIEWS = tuple(view.name for view in _VIEWS if view.on_release == "redact text")

_EXPORTS = [
    Export("trajectory", "writers.exports.arbor:write_trajectory", "redact lines", tables=("ideas", "events", "runs"), needs="ideas"),
    Export("walltime", "writers.exports.walltime:write_summary", "redact csv", tables=("runs", "timings"), needs="runs", file="walltime_summary.csv"),
    Export("tokens", "writers.exports.arbor:write_tokens", "write again", tables=("calls", "traces", "messages"), needs="calls"),
    Export("traces", "writers.exports.verifiers:write_traces", "write again", tables=("episodes", "calls", "traces", "messages")),
    Export("openai", "writers.exports.trainers:write_openai", "write again", view="sft"),
    Export("sharegpt", "writers.exports.trainers:write_sharegpt", "write again", view="sft", side_files="writers.exports.trainers:sharegpt_registration"),
    *(Export(view, "writers.exports.trainers:write_view", "write again", view=view) for view in TEXT_VIEWS),
]
# fmt: on
EXPORTS = {export.name: export for export in _EXPORTS}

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
    # Its rows train the replies of a branch. It is given each branch edited and fitted to the limit.
    by_branch: bool = False
    # A quicker way to the same rows, for the traces that are a single chain.
    chain_maker: str | None = None
    # Its branches go on past an image. In the other views, `content` is always a string.
    keeps_media: bool = False


class Export(NamedTuple):
    name: str
    # Takes an `ExportTarget`.
    writer: str
    # `write again` is from the redacted view or tables. The others redact the built file, so it must hold no tokens.
    on_release: Literal["write again", "redact lines", "redact csv"]
    view: str | None = None
    # The view that it reads in place of that one where the logs hold images, since it can keep them.
    media_view: str | None = None
    # What it reads if not a view, and a table without which a shard is of no use to it.
    tables: tuple[str, ...] = ()
    needs: str | None = None
    # Its name in `exports/`, if not NAME.jsonl.
    file: str | None = None
    # Takes the names of its files, and gives the path and content of each file to add to `exports/`.
    side_files: str | None = None
    # For the card: how to train on the file at `{path}`. `{length}` covers its longest row.
    trainer: str | None = None
    # Takes the files that it will read, and gives what to warn of before it is written.
    forecast: str | None = None

    def path(self, split: str | None = None) -> str:
        """`split` is given for every split but the main one."""
        stem, suffix = (self.file or f"{self.name}.jsonl").split(".")
        return f"exports/{stem}{f'-{split}' if split else ''}.{suffix}"


_SFT = "`SFTConfig(assistant_only_loss=True, max_length={length})`."
_SLIME = "slime: `--prompt-data {path} --input-key prompt --label-key answer --tool-key tools --apply-chat-template`."
_BY_ROLE = "Do not give it to a loader that joins `prompt` and `completion` and masks by role, as prime-rl does: it would also train the assistant turns in `prompt`, which are masked, few-shot or trained in another row."

# fmt: off
_VIEWS = [
    View("sft", "folder.schema.views:Sft", "views.text:sft", "pipeline.select.view_rules:demonstrations", "redact text", f"{_SFT} Without the flag, tool results are trained. {_BY_ROLE}", by_branch=True, chain_maker="views.chains:sft"),
    View("chat", "folder.schema.views:Chat", "views.text:chat", "pipeline.select.view_rules:demonstrations", "redact text", f"{_SFT} This trains every assistant turn, also masked, few-shot and shared ones, and those that an earlier window trained; `trained` says which are meant. Prefer `sft`.", by_branch=True, keeps_media=True),
    View("sft-tokens", "folder.schema.views:SftTokens", "views.tokens.sft_tokens:sft_tokens", "pipeline.select.view_rules:demonstrations", "retokenize", "`SFTConfig(max_length={length})`, with the tokenizer that made the ids. `labels` is the mask. Axolotl: `datasets: [{{path: FOLDER, name: sft-tokens, split: train, type: null}}]`.", by_branch=True),
    View("rl", "folder.schema.views:Rl", "views.rl:rl", "pipeline.select.view_rules:rl", "drop tainted rows", "For RL trainers. TRL's `SFTTrainer` ignores `loss_mask`.", chain_maker="views.chains:rl"),
    View("preference", "folder.schema.views:Preference", "views.preference:preference", "pipeline.select.view_rules:preference", "redact text", "`DPOConfig(max_length={length})` or `RewardConfig(max_length={length})`."),
    View("kto", "folder.schema.views:Kto", "views.text:kto", "pipeline.select.view_rules:kto", "redact text", "`KTOConfig(max_length={length})`, with a batch size of 2 or more.", by_branch=True),
    View("prompts", "folder.schema.views:Prompts", "views.text:prompts", "pipeline.select.view_rules:prompts", "redact text", "`GRPOTrainer`. The other columns, such as `answer`, reach reward functions as keywords."),
    View("ideation", "folder.schema.views:Ideation", "views.ideas:ideation", "pipeline.select.view_rules:ideas", "redact text", _SFT),
    View("skills", "folder.schema.views:Skills", "views.ideas:skills", "pipeline.select.view_rules:ideas", "redact text", side_files="views.exports.arbor:lesson_files"),
]
VIEWS = {view.name: view for view in _VIEWS}
TEXT_VIEWS = tuple(view.name for view in _VIEWS if view.on_release == "redact text")

_EXPORTS = [
    Export("trajectory", "views.exports.arbor:write_trajectory", "redact lines", tables=("ideas", "events", "runs"), needs="ideas"),
    Export("walltime", "views.walltime:write_summary", "redact csv", tables=("runs", "timings"), needs="runs", file="walltime_summary.csv"),
    Export("tokens", "views.exports.arbor:write_tokens", "write again", tables=("calls", "traces", "messages"), needs="calls", forecast="views.exports.arbor:tokens_forecast"),
    Export("traces", "views.exports.verifiers:write_traces", "write again", tables=("episodes", "calls", "traces", "messages")),
    Export("openai", "views.exports.trainers:write_openai", "write again", view="sft", media_view="chat", trainer="OpenAI: upload it as it is. Axolotl: `datasets: [{{path: {path}, type: chat_template, message_field_training: weight}}]`. ms-swift and torchtune ignore `weight`, and would train the masked turns."),
    Export("sharegpt", "views.exports.trainers:write_sharegpt", "write again", view="sft", side_files="views.exports.trainers:registration", trainer="LLaMA-Factory: `dataset_dir: FOLDER/exports`, `dataset: sharegpt` and `cutoff_len: {length}`."),
    Export("swift", "views.exports.trainers:write_swift", "write again", view="sft", trainer="ms-swift: `swift sft --dataset {path} --max_length {length}`."),
    Export("verl", "views.exports.verl:write_prompts", "write again", view="prompts", file="verl.parquet", trainer="verl RL: `data.train_files={path} data.max_prompt_length={length}`, and a reward function of yours."),
    Export("verl-sft", "views.exports.verl:write_sft", "write again", view="sft", file="verl-sft.parquet", trainer="verl SFT: `data.train_files={path} data.max_length={length}`."),
    *(Export(view, "views.exports.target:write_view", "write again", view=view, trainer=_SLIME if view == "prompts" else None) for view in TEXT_VIEWS),
]
# fmt: on
EXPORTS = {export.name: export for export in _EXPORTS}

"""Declares every view and export: the facts about them that options, cards and releases go by.

Their code needs Arrow, so it is listed in the layers above, under the same names: row classes in
folder/schema/views.py, makers in views/registry.py, rules in pipeline/select/view_rules.py, and writers in
views/exports/registry.py. A test checks that these lists agree.
"""

from typing import Literal, NamedTuple


class View(NamedTuple):
    """A kind of training row."""

    name: str
    # Token ids spell out their text, so a view that holds any must drop or remake the rows that needed redaction.
    on_release: Literal["redact text", "drop tainted rows", "retokenize"]
    # Whether its branches go on past an image. In the other views, `content` is always a string.
    keeps_media: bool = False
    # How to train on it, for the card. `{length}` becomes a length that covers its longest row.
    trainer: str | None = None

    @property
    def has_recorded_tokens(self) -> bool:
        """Whether its rows hold the ids that a run sampled, as `rl` and `rl-tree` do."""
        return self.on_release == "drop tainted rows"


class Export(NamedTuple):
    """A file in another program's format, written from a view or from tables."""

    name: str
    # `write again` is from the redacted view or tables. The others redact the built file, so it must hold no tokens.
    on_release: Literal["write again", "redact lines", "redact csv"]
    # The view that it reads, and one that it reads instead where the logs hold images.
    view: str | None = None
    media_view: str | None = None
    # The tables that it reads if it has no view, and one of them without which a shard is of no use to it.
    tables: tuple[str, ...] = ()
    needs: str | None = None
    # Its name in `exports/`, if that is not NAME.jsonl.
    file: str | None = None
    # The name for each other split, if that is not the same with `-{split}` before the suffix.
    split_file: str | None = None
    # An export for the same trainer that keeps the replies which this one cannot hold.
    fuller: str | None = None
    # How to train on the file at `{path}`, for the card. `{length}` becomes a length that covers its longest row.
    trainer: str | None = None

    def path(self, split: str | None = None) -> str:
        """Returns the path of its file in a built folder. `split` is given for every split but the main one."""
        if split and self.split_file:
            return f"exports/{self.split_file.format(split=split)}"
        stem, suffix = (self.file or f"{self.name}.jsonl").split(".")
        return f"exports/{stem}-{split}.{suffix}" if split else f"exports/{stem}.{suffix}"


_VIEWS = [
    View(
        "sft",
        on_release="redact text",
        trainer=(
            "`SFTConfig(assistant_only_loss=True, max_length={length})`. Without the flag, tool results are trained. "
            "Do not give it to a loader that joins `prompt` and `completion` and masks by role, as prime-rl does: it "
            "would also train the assistant turns in `prompt`, which are masked, few-shot or trained in another row."
        ),
    ),
    View(
        "chat",
        on_release="redact text",
        keeps_media=True,
        trainer=(
            "`SFTConfig(assistant_only_loss=True, max_length={length})`. This trains every assistant turn, also "
            "masked, few-shot and shared ones, and those that an earlier window trained; `trained` says which are "
            "meant. Prefer `sft`."
        ),
    ),
    View(
        "vision",
        on_release="redact text",
        keeps_media=True,
        trainer=(
            "`SFTConfig(max_length=None)`, with the model's processor as `processing_class`. A limit would cut through "
            "an image's tokens; build with `--max-tokens` instead."
        ),
    ),
    View(
        "sft-tokens",
        on_release="retokenize",
        trainer=(
            "`SFTConfig(max_length={length})`, with the tokenizer that made the ids. `labels` is the mask. Axolotl: "
            "`datasets: [{{path: FOLDER, name: sft-tokens, split: train, type: null}}]`. LLaMA-Factory and verl read "
            "it through `--export llamafactory` and `--export verl-tokens`."
        ),
    ),
    View(
        "rl",
        on_release="drop tainted rows",
        trainer="For RL. `tracemill.collate` makes a batch of its rows. TRL's `SFTTrainer` ignores `loss_mask`.",
    ),
    View(
        "rl-tree",
        on_release="drop tainted rows",
        trainer="For RL, through `tracemill.collate`. A row is a tree of tokens, so a causal mask is wrong for it.",
    ),
    View(
        "preference",
        on_release="redact text",
        trainer="`DPOConfig(max_length={length})` or `RewardConfig(max_length={length})`.",
    ),
    View("kto", on_release="redact text", trainer="`KTOConfig(max_length={length})`, with a batch size of 2 or more."),
    View(
        "prompts",
        on_release="redact text",
        trainer="`GRPOTrainer`. The other columns, such as `answer`, reach reward functions as keywords.",
    ),
    View("ideation", on_release="redact text", trainer="`SFTConfig(assistant_only_loss=True, max_length={length})`."),
    View("skills", on_release="redact text"),
]
VIEWS = {view.name: view for view in _VIEWS}
# JSON can hold their rows, which is not true of the bytes in `vision`.
TEXT_VIEWS = tuple(view.name for view in _VIEWS if view.on_release == "redact text" and view.name != "vision")

_SLIME = "slime: `--prompt-data {path} --input-key prompt --label-key answer --tool-key tools --apply-chat-template`."

_EXPORTS = [
    Export("trajectory", on_release="redact lines", tables=("ideas", "events", "runs"), needs="ideas"),
    Export("walltime", on_release="redact csv", tables=("runs", "timings"), file="walltime_summary.csv"),
    Export("tokens", on_release="write again", tables=("calls", "traces", "messages"), needs="calls"),
    Export("traces", on_release="write again", tables=("episodes", "calls", "traces", "messages")),
    Export(
        "openai",
        on_release="write again",
        view="sft",
        media_view="chat",
        trainer=(
            "OpenAI: upload it as it is. Axolotl: `datasets: [{{path: {path}, type: chat_template, "
            "message_field_training: weight}}]`. ms-swift and torchtune ignore `weight`, and would train the masked "
            "turns."
        ),
    ),
    Export(
        "sharegpt",
        on_release="write again",
        view="sft",
        media_view="chat",
        fuller="llamafactory",
        trainer=(
            "LLaMA-Factory: `dataset_dir: FOLDER/exports`, `dataset: sharegpt` and `cutoff_len: {length}`. It loses "
            "every reply after a masked one, so prefer `--export llamafactory`."
        ),
    ),
    Export(
        "llamafactory",
        on_release="write again",
        view="sft-tokens",
        file="llamafactory/train/tokens.arrow",
        split_file="llamafactory/validation_{split}/tokens.arrow",
        # It asks for a dataset's name, which it then ignores.
        trainer="LLaMA-Factory: `tokenized_path: FOLDER/exports/llamafactory` and `dataset: tracemill`.",
    ),
    Export(
        "swift",
        on_release="write again",
        view="sft",
        media_view="chat",
        trainer=(
            "ms-swift: `swift sft --dataset {path} --max_length {length}`. If it has images, set "
            "`ROOT_IMAGE_DIR=FOLDER/exports`."
        ),
    ),
    Export(
        "verl",
        on_release="write again",
        view="prompts",
        file="verl.parquet",
        trainer="verl RL: `data.train_files={path} data.max_prompt_length={length}`, and a reward function of yours.",
    ),
    Export(
        "verl-sft",
        on_release="write again",
        view="sft",
        file="verl-sft.parquet",
        fuller="verl-tokens",
        trainer=(
            "verl SFT: `data.train_files={path} data.max_length={length}`. It loses most conversations with tools, so "
            "prefer `--export verl-tokens`."
        ),
    ),
    Export(
        "verl-tokens",
        on_release="write again",
        view="sft-tokens",
        file="verl-tokens.parquet",
        trainer=(
            "verl SFT: `data.train_files={path} data.custom_cls.path=FOLDER/exports/verl_dataset.py "
            "data.custom_cls.name=TokenRows data.max_token_len_per_gpu={length}`."
        ),
    ),
    # Each text view is also an export of its own name, with a JSON object for each row.
    *(
        Export(view, on_release="write again", view=view, trainer=_SLIME if view == "prompts" else None)
        for view in TEXT_VIEWS
    ),
]
EXPORTS = {export.name: export for export in _EXPORTS}

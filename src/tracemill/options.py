"""The options of a build, as the command line, a recipe and `tracemill.build` all give them."""

import math
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tracemill.errors import TracemillError, UsageError, unknown_name

TEXT_VIEWS = ("sft", "chat", "preference", "kto", "prompts", "ideation", "skills")
VIEWS = ("sft", "chat", "sft-tokens", "rl", "preference", "kto", "prompts", "ideation", "skills")
EXPORTS = ("trajectory", "walltime", "tokens", "traces", "openai", "sharegpt", *TEXT_VIEWS)
DEFAULT_VIEWS = ("sft", "rl")
DEFAULT_EXPORTS = ("trajectory", "walltime")
VIEW_BEHIND_EXPORT = {"openai": "sft", "sharegpt": "sft"} | {name: name for name in TEXT_VIEWS}

Count = Annotated[int, Meta(ge=1)]
Size = Annotated[float, Meta(gt=0, le=2000)]

_ALIASES = {"view": "views", "export": "exports", "source": "sources", "output": "out"}
_REPEATABLE = ("views", "exports", "decontaminate", "sources")
_RELEASE_PATHS = ("release", "redact_file", "review", "key_file")
# These change how a build runs, never what it writes.
_RUNNING = ("workers", "fresh", "ray")


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """Each field is the flag of the same name; docs/building.md describes them."""

    views: tuple[str, ...] = ()
    exports: tuple[str, ...] = ()
    format: str | None = None
    strict: bool = False
    workers: Count | None = None
    fresh: bool = False
    ray: str | None = None
    max_record_mb: Size = 256
    part_mb: Size = 16
    rewards: str | None = None
    reward: str | None = None
    min_reward: float | None = None
    best_of_group: Count | None = None
    where: str | None = None
    max_tokens: Count | None = None
    no_reasoning: bool = False
    drop_truncated: bool = False
    dedup: Literal["exact", "near"] | None = None
    dedup_threshold: Annotated[float, Meta(ge=0.5, le=1)] = 0.8
    decontaminate: tuple[str, ...] = ()
    ngram: Count = 13
    split: dict[str, float] = msgspec.field(default_factory=lambda: {"train": 1.0})
    advantage: Literal["mean", "zscore", "recorded"] = "mean"
    drop_zero_advantage: bool = False
    min_margin: Annotated[float, Meta(ge=0)] = 0
    preference_scope: Literal["reply", "continuation"] = "reply"
    kto_threshold: float | None = None
    tokenizer: str | None = None
    chat_template: str | None = None

    @property
    def record_bytes(self) -> int:
        return max(1, int(self.max_record_mb * 2**20))

    @property
    def part_bytes(self) -> int:
        return max(1024, int(self.part_mb * 2**20))

    @property
    def export_names(self) -> tuple[str, ...]:
        wanted = {*self.exports, *(() if "none" in self.exports else DEFAULT_EXPORTS)}
        return tuple(name for name in EXPORTS if name in wanted)

    @property
    def named_views(self) -> set[str]:
        """The views that were asked for, directly or through an export."""
        return {*self.views, *(VIEW_BEHIND_EXPORT[name] for name in self.exports if name in VIEW_BEHIND_EXPORT)}

    @property
    def view_names(self) -> tuple[str, ...]:
        wanted = {*self.named_views, *(() if self.views else DEFAULT_VIEWS)}
        return tuple(name for name in VIEWS if name in wanted)

    def recorded(self) -> dict[str, Any]:
        """The options that decide the output, as JSON values."""
        values = msgspec.json.decode(msgspec.json.encode(self))
        return {name: value for name, value in values.items() if name not in _RUNNING}


def make_options(values: Mapping[str, Any]) -> Options:
    """Check loosely spelled values. `None` means that an option was not given."""
    given = _normalised(values)
    if isinstance(given.get("split"), str):
        given["split"] = _parse_split(given["split"])
    for name, value in given.items():
        if name not in Options.__struct_fields__:
            raise unknown_name("option", name, Options.__struct_fields__)
        if isinstance(value, float) and not math.isfinite(value):
            raise UsageError(f"{_flag(name)} must be a finite number, not {value}")
    try:
        options = msgspec.convert(given, Options)
    except msgspec.ValidationError as error:
        name, cause = refused_option(error)
        raise UsageError(f"{_flag(name)} cannot be {given.get(name)!r}: {cause}") from None
    _check(options)
    return options


def refused_option(error: msgspec.ValidationError) -> tuple[str, str]:
    """The field that msgspec refused, and why."""
    cause, _, place = str(error).partition(" - at `$.")
    return re.split(r"\W", place)[0], cause


def plain_value(value: Any, repeatable: bool) -> Any:
    """Paths become text, and the value of a repeatable option becomes a list."""
    if repeatable:
        several = hasattr(value, "__iter__") and not isinstance(value, str)
        return [plain_value(item, False) for item in (value if several else [value])]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def read_recipe(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The options in a TOML recipe, `sources` and `out` included. Its paths are relative to the recipe."""
    try:
        values = _normalised(tomllib.loads(Path(path).read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise TracemillError(f"{path}: cannot read the recipe: {error.strerror}. Check --config.") from None
    except ValueError as error:
        raise UsageError(f"{path}: not a TOML recipe in UTF-8: {error}") from None

    def anchored(value: Any) -> Any:
        return str(Path(path).parent / Path(value).expanduser()) if type(value) is str and "://" not in value else value

    for name in values.keys() & {"sources", "out", "rewards", "decontaminate", "chat_template", *_RELEASE_PATHS}:
        value = values[name]
        if not all(type(item) is str for item in (value if name != "out" and isinstance(value, list) else [value])):
            raise UsageError(f"{path}: `{name}` must be a path in quotes, not {value!r:.60}")
        values[name] = [anchored(item) for item in value] if isinstance(value, list) else anchored(value)
    if isinstance(values.get("tokenizer"), str) and os.path.isdir(anchored(values["tokenizer"])):
        values["tokenizer"] = anchored(values["tokenizer"])
    return values


def merge_options(recipe: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The recipe's values, overridden by those given directly."""
    return (read_recipe(recipe) if recipe else {}) | _normalised(given)


def _normalised(values: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for spelling, value in values.items():
        name = _ALIASES.get(spelling, spelling.replace("-", "_"))
        if value is not None:
            found[name] = plain_value(value, name in _REPEATABLE)
    return found


def _flag(name: str) -> str:
    return "--" + {"views": "view", "exports": "export"}.get(name, name).replace("_", "-")


def _parse_split(text: str) -> dict[str, float]:
    try:
        pairs = [(name.strip(), float(share)) for name, share in (item.split("=") for item in text.split(","))]
    except ValueError:
        raise UsageError(f"--split {text!r} is not of the form train=0.9,test=0.1") from None
    if len(dict(pairs)) < len(pairs):
        raise UsageError(f"--split {text!r} names a split twice")
    return dict(pairs)


def _check(options: Options) -> None:
    for what, names, known in (("view", options.views, VIEWS), ("export", options.exports, EXPORTS)):
        for name in names:
            if name not in (*known, "none"):
                raise unknown_name(what, name, (*known, "none"))
    for name, share in options.split.items():
        if not re.fullmatch(r"\w+", name, re.ASCII) or name.lower() == "all" or not share > 0:
            raise UsageError(
                f"--split {name}={share}: a split needs a share above 0 and a name of letters, digits and "
                "underscores other than 'all'"
            )
    if not math.isclose(total := sum(options.split.values()), 1, abs_tol=1e-6):
        raise UsageError(f"--split: the shares add up to {total:g}; they must add up to 1")
    if not options.tokenizer and ("sft-tokens" in options.views or options.chat_template):
        raise UsageError("--view sft-tokens and --chat-template need --tokenizer NAME_OR_FOLDER")

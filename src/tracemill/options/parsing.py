"""Check options that are loosely spelled, as the command line, a recipe and Python give them."""

import math
import os
import re
from collections.abc import Callable, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

import msgspec

from tracemill.errors import UsageError, unknown_name

Count = Annotated[int, msgspec.Meta(ge=1)]

# Where an option acts. `read` and `views` are cached tasks, which are given the options and keyed on those of their
# stage. `plan` is worked out in every build, and reaches tasks only through their other arguments. `run` changes how
# a build runs, never what it writes.
Stage = Literal["read", "plan", "views", "run"]


class Flag(NamedTuple):
    """The flag, the recipe key, the keyword and docs/options.md all follow from this."""

    # Its heading in `--help`.
    group: str
    # Empty for a switch.
    metavar: str
    help: str
    # An option with no stage is in every cache key.
    stage: Stage | None = None
    # A path is relative to its recipe, watched for changes, and cut to its last part in a release.
    path: bool = False
    # The name on the command line, if it is not the field's. Recipes and Python take both.
    alias: str | None = None
    # Turns the option as typed into the field's value. Raises ValueError with the cause.
    parse: Callable[[str], Any] | None = None


class Option(NamedTuple):
    name: str
    flag: Flag
    # The type of one value, without its constraints.
    type: Any = str
    repeatable: bool = False
    default: Any = None

    @property
    def spelling(self) -> str:
        return "--" + (self.flag.alias or self.name).replace("_", "-")

    @property
    def help(self) -> str:
        default = f" Default: {self.default}." if self.default and isinstance(self.default, (str, int, float)) else ""
        return f"{'Repeatable. ' * self.repeatable}{self.flag.help}{default}"


@cache
def declared(struct: type[msgspec.Struct]) -> dict[str, Option]:
    options = {}
    for field in msgspec.structs.fields(struct):
        kind, *_, flag = get_args(field.type)
        options[field.name] = Option(field.name, flag, _plain_type(kind), get_origin(kind) is tuple, field.default)
    return options


def _plain_type(kind: Any) -> Any:
    while get_origin(kind) in (Annotated, Union, UnionType, tuple):
        kind = next(part for part in get_args(kind) if part is not NoneType)
    return kind


Struct = TypeVar("Struct", bound=msgspec.Struct)


def parse_options(struct: type[Struct], values: Mapping[str, Any]) -> Struct:
    """A struct checks the rules that span its fields in `__post_init__`."""
    options = declared(struct)
    given = normalised(options, values)
    for name, value in given.items():
        if name not in options:
            raise unknown_name("option", name, options)
        if isinstance(value, float) and not math.isfinite(value):
            raise UsageError(f"{options[name].spelling} must be a finite number, not {value}")
        given[name] = _parsed(options[name], value)
    try:
        return msgspec.convert(given, struct, dec_hook=lambda kind, value: kind(value))
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at `$.")
        name = re.split(r"\W", place)[0]
        if choices := get_origin(options[name].type) is Literal and get_args(options[name].type):
            cause = f"choose from {', '.join(choices)}"
        raise UsageError(f"{options[name].spelling} cannot be {given.get(name)!r}: {cause}") from None


def normalised(options: Mapping[str, Option], values: Mapping[str, Any]) -> dict[str, Any]:
    """By field name, with paths as text and repeatable options as lists. `None` means that an option was not given."""
    names = {option.flag.alias: name for name, option in options.items()}
    found = {}
    for spelling, value in values.items():
        name = names.get(spelling, spelling.replace("-", "_"))
        if name == "score" and isinstance(value, Mapping):
            value = [(key, item) if callable(item) else f"{key}={item}" for key, item in value.items()]
        if value is not None:
            found[name] = _plain(value, name in options and options[name].repeatable)
    return found


def shares(text: str) -> dict[str, float]:
    try:
        pairs = [(name.strip(), float(share)) for name, share in (item.split("=") for item in text.split(","))]
    except ValueError:
        raise ValueError("is not of the form NAME=0.9,NAME=0.1") from None
    if len(dict(pairs)) < len(pairs):
        raise ValueError("gives a name twice")
    return dict(pairs)


def field_paths(text: str) -> dict[str, str]:
    pairs = [[half.strip() for half in item.split("=", 1)] for item in text.split(",") if item.strip()]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError("is not of the form FIELD=PATH,FIELD=PATH")
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("gives a field twice")
    return found


def tokens(text: str) -> int:
    if not (found := re.fullmatch(r"\s*(\d[\d_]*(?:\.\d+)?)\s*([km]?)\s*", text, re.IGNORECASE | re.ASCII)):
        raise ValueError("is not a count of tokens such as 4096, 16k or 1.5M")
    return round(float(found[1]) * {"": 1, "k": 2**10, "m": 2**20}[found[2].lower()])


def _plain(value: Any, repeatable: bool) -> Any:
    if repeatable:
        several = hasattr(value, "__iter__") and not isinstance(value, str)
        return [_plain(item, False) for item in (value if several else [value])]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parsed(option: Option, value: Any) -> Any:
    try:
        return option.flag.parse(value) if option.flag.parse and isinstance(value, str) else value
    except ValueError as error:
        raise UsageError(f"{option.spelling} {value!r} {error}") from None

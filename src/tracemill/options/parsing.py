"""Declares options, and checks their values as the command line, a recipe or Python gives them.

An option is a field of a struct, annotated with a `Flag`.
"""

import math
import os
import re
from collections.abc import Callable, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

import msgspec

from tracemill.errors import UsageError, unknown_name

ADVANCED = "Advanced"

Count = Annotated[int, msgspec.Meta(ge=1)]

# Where an option acts. `read` and `views` are cached tasks, which are given the options and keyed on those of their
# stage. `plan` is worked out in every build, and reaches tasks only through their other arguments. `run` changes how
# a build runs, never what it writes.
Stage = Literal["read", "plan", "views", "run"]

Struct = TypeVar("Struct", bound=msgspec.Struct)


class Flag(NamedTuple):
    """The declaration of an option. Its flag, recipe key, keyword and row in docs/options.md all follow from this."""

    # Its topic, which is its heading in `--help` unless it is `advanced`.
    group: str
    # What stands for its value in `--help`, such as FILE. Empty for a switch.
    metavar: str
    # Whole sentences, of which the first is an imperative. `Option.help` adds the default.
    help: str
    # An option with no stage is in every cache key.
    stage: Stage | None = None
    # A path is relative to its recipe, watched for changes, and cut to its last part in a release.
    path: bool = False
    # The name on the command line, if it is not the field's. Recipes and Python take both.
    alias: str | None = None
    # Turns the option as typed into the field's value. Raises ValueError with the cause.
    parse: Callable[[str], Any] | None = None
    # Few people need it, so `--help` lists it last.
    advanced: bool = False


class Option(NamedTuple):
    """A declared option: its `Flag`, with the name, type and default of its field."""

    name: str
    flag: Flag
    # The type of one value, without its constraints.
    type: Any = str
    repeatable: bool = False
    default: Any = None

    @property
    def spelling(self) -> str:
        """Returns the option as it is typed on the command line, such as `--min-reward`."""
        return "--" + (self.flag.alias or self.name).replace("_", "-")

    @property
    def heading(self) -> str:
        """Returns the heading under which `--help` lists the option."""
        return ADVANCED if self.flag.advanced else self.flag.group

    @property
    def help(self) -> str:
        """Returns the declared help, followed by the default and by whether the option can be repeated."""
        sentences = [self.flag.help]
        if self.default and isinstance(self.default, (str, int, float)):
            sentences.append(f"The default is {self.default}.")
        if self.repeatable:
            sentences.append("You can repeat this option.")
        return " ".join(sentences)


@cache
def declared(struct: type[msgspec.Struct]) -> dict[str, Option]:
    """Returns the options that a struct declares, by field name."""
    options = {}
    for field in msgspec.structs.fields(struct):
        kind, *_, flag = get_args(field.type)
        repeatable = get_origin(kind) is tuple
        options[field.name] = Option(field.name, flag, _value_type(kind), repeatable, field.default)
    return options


def _value_type(kind: Any) -> Any:
    """Returns the type of one value of a field, without `None`, the tuple around it or its constraints."""
    while get_origin(kind) in (Annotated, Union, UnionType, tuple):
        kind = next(part for part in get_args(kind) if part is not NoneType)
    return kind


def parse_options(struct: type[Struct], values: Mapping[str, Any]) -> Struct:
    """Checks the values and returns them as the struct. Raises `UsageError`, which names the flag."""
    options = declared(struct)
    given = normalised(options, values)
    for name, value in given.items():
        if name not in options:
            raise unknown_name("option", name, options)
        if isinstance(value, float) and not math.isfinite(value):
            raise UsageError(f"{options[name].spelling} must be a finite number, not {value}")
        given[name] = _parse_text(options[name], value)
    try:
        return msgspec.convert(given, struct, dec_hook=lambda kind, value: kind(value))
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at `$.")
        name = re.split(r"\W", place)[0]
        if get_origin(options[name].type) is Literal:
            cause = f"choose from {', '.join(get_args(options[name].type))}"
        raise UsageError(f"{options[name].spelling} cannot be {given.get(name)!r}: {cause}") from None


def normalised(options: Mapping[str, Option], values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values by field name, with paths as text and repeatable options as lists.

    A value of `None` means that the option was not given, and is left out.
    """
    names = {option.flag.alias: name for name, option in options.items()}
    found = {}
    for spelling, value in values.items():
        name = names.get(spelling, spelling.replace("-", "_"))
        if name == "score" and isinstance(value, Mapping):
            value = [(key, item) if callable(item) else f"{key}={item}" for key, item in value.items()]
        if value is not None:
            found[name] = _normalised_value(value, name in options and options[name].repeatable)
    return found


def parse_shares(text: str) -> dict[str, float]:
    """Parses text such as `train=0.9,test=0.1`."""
    try:
        pairs = [(name.strip(), float(share)) for name, share in (item.split("=") for item in text.split(","))]
    except ValueError:
        raise ValueError("is not of the form NAME=0.9,NAME=0.1") from None
    # Splits name files, and macOS takes `Test` for `test`.
    if len({name.lower() for name, _ in pairs}) < len(pairs):
        raise ValueError("gives a name twice")
    return dict(pairs)


def parse_field_paths(text: str) -> dict[str, str]:
    """Parses text such as `messages=log.turns,reward=result.points`."""
    pairs = [[half.strip() for half in item.split("=", 1)] for item in text.split(",") if item.strip()]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError("is not of the form FIELD=PATH,FIELD=PATH")
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("gives a field twice")
    return found


def parse_token_count(text: str) -> int:
    """Parses a count such as `4096`, `16k` or `1.5M`, in which k is 1,024."""
    if not (found := re.fullmatch(r"\s*(\d[\d_]*(?:\.\d+)?)\s*([km]?)\s*", text, re.IGNORECASE | re.ASCII)):
        raise ValueError("is not a count of tokens such as 4096, 16k or 1.5M")
    return round(float(found[1]) * {"": 1, "k": 2**10, "m": 2**20}[found[2].lower()])


def _normalised_value(value: Any, repeatable: bool) -> Any:
    if repeatable:
        several = hasattr(value, "__iter__") and not isinstance(value, str)
        return [_normalised_value(item, False) for item in (value if several else [value])]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse_text(option: Option, value: Any) -> Any:
    """Applies the option's own parser, if it has one and the value is text."""
    try:
        return option.flag.parse(value) if option.flag.parse and isinstance(value, str) else value
    except ValueError as error:
        raise UsageError(f"{option.spelling} {value!r} {error}") from None

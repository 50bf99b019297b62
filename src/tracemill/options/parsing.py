"""Check options that are loosely spelled, as the command line, a recipe and Python give them."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec

from tracemill.errors import UsageError, unknown_name
from tracemill.options.flag import Option, declared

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

"""Reads the fields of decoded JSON, and raises `BadRecord` with a plain cause where one has the wrong type."""

from typing import Any

from tracemill.errors import BadRecord

_TYPE_NAMES = {
    dict: "an object",
    list: "a list",
    str: "text",
    bool: "true or false",
    bytes: "bytes",
    type(None): "null",
}


def expect(value: Any, kind: type, name: str) -> Any:
    """Returns `value` if it is of that JSON type. Null stands for an empty object or list."""
    if type(value) is kind:
        return value
    if value is None and kind in (dict, list):
        return kind()
    raise BadRecord(f"{name} must be {_TYPE_NAMES[kind]}, not {type_name(value)}")


def type_name(value: Any) -> str:
    """Returns the words for a value's JSON type, for use in a message."""
    return _TYPE_NAMES.get(type(value), "a number")


def identifier(value: Any, name: str) -> str | None:
    """Returns an id as text, or None if it is blank. Some producers write ids as numbers."""
    if type(value) is str:
        return value or None
    if value is None:
        return None
    return str(value) if type(value) is int else expect(value, str, name)


def extra_fields(values: dict[str, Any], known: frozenset[str]) -> dict[str, Any]:
    """Returns what is left for `extra` once the known keys and the nulls are taken out."""
    return {key: value for key, value in values.items() if key not in known and value is not None}


def first_of(holder: dict[str, Any], *keys: str) -> Any:
    """Returns the value of the first of these keys that is there and not null."""
    for key in keys:
        if key in holder and holder[key] is not None:
            return holder[key]
    return None


def type_of(block: Any) -> str | None:
    """Returns the `type` of an object, or None if it is not an object or its `type` is not text."""
    kind = block.get("type") if type(block) is dict else None
    return kind if type(kind) is str else None

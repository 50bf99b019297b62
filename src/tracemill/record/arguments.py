"""Checks what a program passes to the recorder, before anything is written. Each check raises `UsageError`."""

import json
from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any, cast

from tracemill.errors import UsageError
from tracemill.model.escaping import for_csv
from tracemill.model.jsontext import finite, without_surrogates


def text(name: str, value: Any) -> str:
    """Returns a string as plain text that can be encoded."""
    if not isinstance(value, str):
        raise UsageError(f"`{name}` must be text, not {value!r:.60}")
    # `str.__str__` gives the value of a string enum, where `str` would give its name.
    cleaned, _ = without_surrogates(str.__str__(value))
    return cast(str, cleaned)


def word(name: str, value: Any) -> str:
    """Returns an id or a status, which must not be blank. A whole number stands for its digits."""
    found = str(int(value)) if _is_whole(value) else text(name, value)
    if not found.strip():
        raise UsageError(f"`{name}` must not be empty")
    return found


def cell(name: str, value: Any) -> str:
    """Returns a word that is safe as a cell of a CSV file."""
    found = word(name, value)
    if not found.isprintable() or for_csv(found) != found:
        raise UsageError(f"`{name}` must be one line that does not start with =, +, - or @, not {value!r:.60}")
    return found


def whole(name: str, value: Any, least: int) -> int:
    """Returns a whole number from `least` that fits in 32 bits."""
    if not _is_whole(value) or not least <= value < 2**31:
        raise UsageError(f"`{name}` must be a whole number from {least}, not {value!r:.60}")
    return int(value)


def number(name: str, value: Any) -> float | None:
    """Returns a number or a NumPy or torch scalar as a float, or None for NaN and the infinities."""
    try:
        if hasattr(value, "__float__") and not isinstance(value, str):
            return finite(float(value))
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise UsageError(f"`{name}` must be a number, not {value!r:.60}")


def messages(value: Any) -> list[Any]:
    """Returns a copy of the messages that were sent. Bare text stands for one message from the user."""
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    sent = as_json("messages", value)
    if type(sent) is not list or not all(type(item) is dict and item.keys() & {"role", "type"} for item in sent):
        raise UsageError("`messages` must be the list of messages that was sent, each with a `role` or a `type`")
    return sent


def tools(value: Any) -> list[Any]:
    """Returns a copy of the tool definitions that were sent."""
    sent = as_json("tools", value)
    if type(sent) is not list:
        raise UsageError("`tools` must be the list of tool definitions that was sent")
    return sent


def as_json(name: str, value: Any) -> Any:
    """Returns a copy made of plain JSON values, with SDK objects as the SDKs themselves send them."""
    try:
        return json.loads(json.dumps(value, default=_as_sent))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"`{name}` cannot be recorded: {error}") from None


def _as_sent(value: Any) -> Any:
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    # An iterator is refused: reading it would use up a stream that the program still needs.
    if isinstance(value, Collection) and not isinstance(value, bytes | bytearray):
        return list(value)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}. For a stream, pass the final response.")


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)

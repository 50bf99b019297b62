"""Check what a program passes to the recorder, before anything is written."""

from numbers import Integral
from typing import Any, cast

from tracemill.errors import UsageError
from tracemill.model.escaping import for_csv
from tracemill.model.jsontext import finite, without_surrogates


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise UsageError(f"`{name}` must be text, not {value!r:.60}")
    # `str.__str__` gives the value of a string enum, where `str` would give its name.
    return cast(str, without_surrogates(str.__str__(value))[0])


def word(name: str, value: Any) -> str:
    """An id or a status. A whole number stands for its digits."""
    found = str(int(value)) if _is_whole(value) else text(name, value)
    if not found.strip():
        raise UsageError(f"`{name}` must not be empty")
    return found


def cell(name: str, value: Any) -> str:
    found = word(name, value)
    if not found.isprintable() or for_csv(found) != found:
        raise UsageError(f"`{name}` must be one line that does not start with =, +, - or @, not {value!r:.60}")
    return found


def whole(name: str, value: Any, least: int) -> int:
    if not _is_whole(value) or not least <= value < 2**31:
        raise UsageError(f"`{name}` must be a whole number from {least}, not {value!r:.60}")
    return int(value)


def number(name: str, value: Any) -> float | None:
    """NaN and the infinities are unknown. A NumPy or torch scalar will do."""
    try:
        if hasattr(value, "__float__") and not isinstance(value, str):
            return finite(float(value))
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise UsageError(f"`{name}` must be a number, not {value!r:.60}")


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)

"""Tell a record of the wrong shape, which is rejected, from a bug in the adapter, which ends the build."""

import os
import re
import traceback

from tracemill.errors import BadRecord, TracemillError

# What plain Python code raises when a record lacks a key or holds the wrong type of value.
_SHAPE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)
_JSON_TYPES = (dict, list, str, int, float, bytes)
_WRONG_CALL = re.compile(
    r"(?i)\bnot callable|\b(keyword|positional|required|keyword-only) argument|values for argument"
)


def is_bad_data(error: BaseException) -> bool:
    """A misspelt key cannot be told from a missing one, so TRACEMILL_DEBUG=1 shows where each such error arose."""
    if isinstance(error, AttributeError):
        # Data can put one JSON type in the place of another, but cannot invent a method.
        is_json = isinstance(error.obj, _JSON_TYPES) or hasattr(error.obj, "dtype")
        exists = any(hasattr(kind, error.name or "") for kind in _JSON_TYPES)
        found = (error.obj is None and error.name is not None) or (is_json and exists)
    else:
        found = isinstance(error, _SHAPE_ERRORS) and not (type(error) is TypeError and _WRONG_CALL.search(str(error)))
    if found and os.environ.get("TRACEMILL_DEBUG") and not isinstance(error, BadRecord):
        traceback.print_exception(error)
    return found


def adapter_bug(adapter: str, location: str, error: Exception) -> TracemillError:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return TracemillError(
        f"{location}: the {adapter} adapter failed at {frame.filename}, line {frame.lineno}: {type(error).__name__}: "
        f"{error}. This is a bug in the adapter and not in the log; TRACEMILL_DEBUG=1 shows the traceback."
    )

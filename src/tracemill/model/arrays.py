"""Converts a logged array, in any of its encodings, exactly to NumPy. A value that does not fit is refused."""

import math
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec
import numpy as np

from tracemill.errors import BadRecord
from tracemill.model.columns import NamedArray, RawArray

INT32, BOOL, FLOAT32 = np.dtype(np.int32), np.dtype(np.bool_), np.dtype(np.float32)
MAX_DIMENSIONS = 32
MAX_ELEMENTS = 2**31 - 1

# NumPy lacks these; they are stored as they came and read back as unsigned integers of the same width.
_FOREIGN_TYPES = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8", "bytes": "uint8"}
_LIST_OF = {int: list[int], bool: list[bool]}
_EMPTY = {dtype: np.frombuffer(b"", dtype) for dtype in (INT32, BOOL, FLOAT32)}
# For each target type: the Python types and NumPy kinds that convert to it, and its name in a message.
_ALLOWED: dict[np.dtype, tuple[set[type] | None, str, str]] = {
    INT32: ({int}, "iu", "integers"),
    BOOL: ({bool, int}, "biu", "booleans"),
}


def is_encoded(value: Any) -> bool:
    """Returns whether a value is an array in verifiers' form: an object with `dtype`, `shape` and `data`."""
    return type(value) is dict and ("__nd__" in value or "__torch_tensor__" in value)


def vector(value: Any, dtype: np.dtype, name: str) -> Any:
    """Returns a list, an encoded array or an array as a flat array of int32, bool or float32.

    None stays None, and a null among floats is NaN.
    """
    if value is None or (type(value) is np.ndarray and value.dtype is dtype and value.ndim == 1):
        return value
    if type(value) is list and not value:
        return _EMPTY[dtype]
    item_types, kinds, wanted = _ALLOWED.get(dtype, (None, "fiu", "numbers"))
    if is_encoded(value):
        raw = raw_array(value, name)
        value = to_numpy(raw)
        if raw.dtype.removeprefix("torch.") == "bfloat16":
            value = (value.astype(np.uint32) << 16).view(np.float32)
    elif type(value) is list:
        value = _from_list(value, item_types, f"`{name}` must hold only {wanted}", name)
    if type(value) is not np.ndarray or value.ndim != 1 or (value.size and value.dtype.kind not in kinds):
        raise BadRecord(f"`{name}` must be a flat array of {wanted}")
    return value if value.dtype == dtype else _narrowed(value, dtype, name)


def raw_array(value: Any, name: str) -> RawArray:
    """Returns the bytes of nested lists of numbers, or of an encoded array, which must fit its declared shape."""
    if not is_encoded(value):
        try:
            array = np.asarray(value)
        except (ValueError, OverflowError):
            raise BadRecord(f"`{name}` has rows of different lengths") from None
        if not array.ndim or array.dtype.kind not in "biuf":
            raise BadRecord(f"`{name}` must be an array of numbers")
        return RawArray(array.dtype.name, list(array.shape), array.tobytes())
    dtype, shape, data = value.get("dtype"), value.get("shape"), value.get("data")
    if type(data) is str:
        # verifiers' write_episode puts array bytes into JSON as text whenever they happen to be valid UTF-8.
        data = data.encode()
    if type(data) is not bytes or type(shape) is not list or not all(type(n) is int and n >= 0 for n in shape):
        raise BadRecord(f"`{name}` needs bytes in `data` and whole numbers from 0 in `shape`")
    if len(shape) > MAX_DIMENSIONS or math.prod(n or 1 for n in shape) > MAX_ELEMENTS:
        raise BadRecord(f"`{name}` declares shape {shape[:8]}, past the limit of {MAX_ELEMENTS} elements")
    size = math.prod(shape) * _numpy_type(dtype, name).itemsize
    if size != len(data):
        raise BadRecord(f"`{name}`: shape {shape} of {dtype} needs {size} bytes, but it has {len(data)}")
    return RawArray(dtype, shape, data)


def named(name: str, array: np.ndarray) -> NamedArray:
    """Returns an array as an entry of the `arrays` column."""
    return NamedArray(name, _type_name(array.dtype), list(array.shape), array.tobytes())


@cache
def _type_name(dtype: np.dtype) -> str:
    """Returns a type's name. It is cached because NumPy works it out anew each time, in Python."""
    return dtype.name


def to_numpy(raw: RawArray | NamedArray) -> np.ndarray:
    """Returns a read-only view of a stored array."""
    return np.frombuffer(raw.data, _numpy_type(raw.dtype, "array")).reshape(raw.shape)


def _numpy_type(dtype: Any, name: str) -> np.dtype:
    if type(dtype) is str and len(dtype) < 32:
        spelling = dtype.removeprefix("torch.")
        try:
            found = np.dtype(_FOREIGN_TYPES.get(spelling, spelling))
            if found.kind in "biufc":
                return found
        except (TypeError, ValueError, SyntaxError):
            pass
    raise BadRecord(f"`{name}` has the unknown dtype {dtype!r:.40}")


def _from_list(items: list[Any], item_types: set[type] | None, complaint: str, name: str) -> np.ndarray:
    found = _types_in(items)
    if item_types is None:
        fits = all(kind in (int, type(None)) or issubclass(kind, float) for kind in found)
    else:
        fits = found <= item_types
    if not fits:
        raise BadRecord(complaint)
    if found == {bool}:
        return np.frombuffer(bytearray(items), BOOL)
    try:
        return np.array(items, np.float64) if item_types is None else np.fromiter(items, np.int64, len(items))
    except OverflowError:
        raise BadRecord(f"`{name}` holds a number that does not fit in 32 bits") from None


def _types_in(items: list[Any]) -> set[type]:
    """Returns the types of the items. Most lists are of one type, which msgspec confirms four times as fast."""
    if (kind := type(items[0])) in _LIST_OF:
        with suppress(msgspec.ValidationError):
            msgspec.convert(items, _LIST_OF[kind])
            return {kind}
    return set(map(type, items))


def _narrowed(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Converts an array to a smaller type. Floats may be rounded, but any other change raises `BadRecord`."""
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = array.astype(dtype)
    wrong = np.isinf(narrow) != np.isinf(array) if dtype == FLOAT32 else narrow != array
    if wrong.any():
        raise BadRecord(f"`{name}` holds {array[wrong][0]}, which does not fit in {dtype.name}")
    return narrow

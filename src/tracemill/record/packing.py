"""Packs any Python value as msgpack, with arrays in verifiers' `__nd__` form, and unpacks it."""

import dataclasses
import datetime
import inspect
import json
import os
import sys
from collections import deque
from collections.abc import Mapping, Sequence, Set
from enum import Enum
from typing import Any, cast

import msgpack
import msgspec
import numpy as np

# NumPy would import this on first use, and a child forked meanwhile would wait for that import for ever.
from numpy.ma import MaskedArray

from tracemill.errors import UsageError
from tracemill.model.jsontext import MAX_DEPTH

_NATIVE = (str, float, bool, bytes, type(None))
_MSGPACK_INTEGERS = range(-(2**63), 2**64)


def pack(record: dict[str, Any]) -> bytes:
    """Encodes a record whose values have been through `plain`."""
    return cast(bytes, msgpack.packb(record, unicode_errors="surrogatepass"))


def from_tensor(value: Any) -> Any:
    """Returns a torch tensor as a NumPy array, and anything else as it is."""
    # Only a program that has imported torch can have a tensor.
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    tensor = value.detach().cpu().to_dense()
    # NumPy lacks bfloat16 and the 8-bit floats, and float32 holds each of their values.
    narrow = tensor.is_floating_point() and tensor.element_size() < 4 and tensor.dtype != torch.float16
    return (tensor.float() if narrow else tensor).numpy(force=True)


def unpack(raw: bytes) -> Any:
    """Decodes one packed record, with its arrays as NumPy."""
    return msgpack.unpackb(raw, object_hook=restore_value, strict_map_key=False, unicode_errors="surrogatepass")


def restore_value(value: dict[Any, Any]) -> Any:
    """Returns the array or large integer that a map stands for, or else the map."""
    if "__nd__" in value or "__torch_tensor__" in value:
        # verifiers' write_episode puts array bytes into JSON as text whenever they happen to be valid UTF-8.
        data = value["data"].encode() if type(value["data"]) is str else value["data"]
        return np.frombuffer(data, value["dtype"]).reshape(value["shape"]).copy()
    if len(value) == 1 and type(value.get("__int__")) is str:
        return int(value["__int__"])
    return value


def model_fields(model: Any) -> Any:
    """Returns the fields of a pydantic model, with those that a subclass adds to a field's declared type."""
    # Older pydantic has only the blunter switch.
    recent = "polymorphic_serialization" in inspect.signature(model.model_dump).parameters
    switch = "polymorphic_serialization" if recent else "serialize_as_any"
    return model.model_dump(context={"token_arrays": True}, warnings=False, **{switch: True})


def plain(value: Any, place: tuple[Any, ...]) -> Any:
    """Returns a copy made of what msgpack holds. `place` is the path to the value, for error messages."""
    if type(value) in _NATIVE:
        return value
    if type(value) is int:
        return value if value in _MSGPACK_INTEGERS else {"__int__": str(value)}
    if len(place) > MAX_DEPTH:
        raise UsageError(f"the episode's `{_dotted(place[:6])}` contains itself, or is nested over {MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        return {_plain_key(key, place): plain(item, (*place, key)) for key, item in value.items()}
    if isinstance(value, list | tuple | deque | range):
        return [plain(item, (*place, at)) for at, item in enumerate(value)]
    return plain(_simplified(value, place), place)


def _plain_key(key: Any, place: tuple[Any, ...]) -> Any:
    simple = plain(key, place)
    if isinstance(simple, list | dict):
        return str(key) if isinstance(key, int) else json.dumps(simple, default=repr)
    return simple


def _simplified(value: Any, place: Sequence[Any]) -> Any:
    """Converts a value one step towards what msgpack holds, in a way that a typed model can validate back."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value := from_tensor(value), np.ndarray | np.generic):
        return _from_numpy(value)
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return model_fields(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Set):
        return _sorted_set(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    for kind in (str, int, float):
        if isinstance(value, kind):
            return kind(value)
    try:
        pydantic = sys.modules.get("pydantic_core")
        return pydantic.to_jsonable_python(value) if pydantic else msgspec.to_builtins(value)
    except (TypeError, ValueError):
        raise UsageError(
            f"the episode's `{_dotted(place)}` holds a {type(value).__name__}, which cannot be recorded. "
            "Convert it to plain values or arrays."
        ) from None


def _from_numpy(value: Any) -> Any:
    if value.dtype.kind in "mM":
        return value.astype(str).tolist()
    if value.dtype.kind not in "biufc" or isinstance(value, MaskedArray):
        return value.tolist()
    if isinstance(value, np.generic) and value.dtype.kind != "c" and value.itemsize <= 8:
        return value.item()
    array = np.asarray(value, value.dtype.newbyteorder("="))
    return {"__nd__": True, "dtype": array.dtype.name, "shape": list(array.shape), "data": array.tobytes()}


def _sorted_set(items: Set[Any]) -> list[Any]:
    """Returns the items in a fixed order. A set's own differs from one process to the next."""
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=repr)


def _dotted(place: Sequence[Any]) -> str:
    return ".".join(map(str, place))

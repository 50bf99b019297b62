"""An episode as one msgpack object, with arrays in verifiers' `__nd__` form, and back."""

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
from tracemill.record.streams import is_episode, with_stream_arrays

_NATIVE = (str, float, bool, bytes, type(None))
_MSGPACK_INTEGERS = range(-(2**63), 2**64)


def pack(episode: Any) -> bytes:
    fields = _fields(episode) if hasattr(episode, "model_dump") else episode
    if not is_episode(fields):
        raise UsageError(
            f"`episode` must be a verifiers Episode, or a dict with its `id` and `traces`; "
            f"this {type(episode).__name__} is not"
        )
    return pack_plain(plain(with_stream_arrays(fields), ()))


def pack_plain(record: dict[str, Any]) -> bytes:
    return cast(bytes, msgpack.packb(record, unicode_errors="surrogatepass"))


def from_tensor(value: Any) -> Any:
    """A torch tensor as a NumPy array, and anything else as it is."""
    # Only a program that has imported torch can have a tensor.
    if not ((torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor)):
        return value
    tensor = value.detach().cpu().to_dense()
    # NumPy lacks bfloat16 and the 8-bit floats, and float32 holds each of their values.
    narrow = tensor.is_floating_point() and tensor.element_size() < 4 and tensor.dtype != torch.float16
    return (tensor.float() if narrow else tensor).numpy(force=True)


def unpack(raw: bytes) -> Any:
    return msgpack.unpackb(raw, object_hook=restored, strict_map_key=False, unicode_errors="surrogatepass")


def restored(value: dict[Any, Any]) -> Any:
    """The array or large integer that a map stands for, or else the map."""
    if "__nd__" in value or "__torch_tensor__" in value:
        # verifiers' write_episode puts array bytes into JSON as text whenever they happen to be valid UTF-8.
        data = value["data"].encode() if type(value["data"]) is str else value["data"]
        return np.frombuffer(data, value["dtype"]).reshape(value["shape"]).copy()
    if len(value) == 1 and type(value.get("__int__")) is str:
        return int(value["__int__"])
    return value


def _fields(model: Any) -> Any:
    """A field declared as TaskData must keep what a subclass adds. Older pydantic has only the blunter switch."""
    recent = "polymorphic_serialization" in inspect.signature(model.model_dump).parameters
    switch = "polymorphic_serialization" if recent else "serialize_as_any"
    return model.model_dump(context={"token_arrays": True}, warnings=False, **{switch: True})


def plain(value: Any, place: tuple[Any, ...]) -> Any:
    """A copy made of what msgpack holds. `place` is the way to the value, for error messages."""
    if type(value) in _NATIVE:
        return value
    if type(value) is int:
        return value if value in _MSGPACK_INTEGERS else {"__int__": str(value)}
    if len(place) > MAX_DEPTH:
        raise UsageError(f"the episode's `{_dotted(place[:6])}` contains itself, or is nested over {MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        return {_key(key, place): plain(item, (*place, key)) for key, item in value.items()}
    if isinstance(value, list | tuple | deque | range):
        return [plain(item, (*place, at)) for at, item in enumerate(value)]
    return plain(_simpler(value, place), place)


def _key(key: Any, place: tuple[Any, ...]) -> Any:
    simple = plain(key, place)
    if isinstance(simple, list | dict):
        return str(key) if isinstance(key, int) else json.dumps(simple, default=repr)
    return simple


def _simpler(value: Any, place: Sequence[Any]) -> Any:
    """One step towards what msgpack holds. A typed model validates the result back into the value."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value := from_tensor(value), np.ndarray | np.generic):
        return _from_numpy(value)
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return _fields(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Set):
        return _in_order(value)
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


def _in_order(items: Set[Any]) -> list[Any]:
    """A set's own order differs from one process to the next."""
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=repr)


def _dotted(place: Sequence[Any]) -> str:
    return ".".join(map(str, place))

"""Decodes msgpack records, which hold things that JSON cannot: bytes, arrays, NaN and keys that are not text."""

import math
from typing import Any

import msgpack
import msgspec

from tracemill.model.arrays import is_encoded, raw_array
from tracemill.model.columns import NamedArray
from tracemill.model.jsontext import TOO_DEEP, NonFinite, without_surrogates
from tracemill.reading.framing import Frame
from tracemill.reading.token_json import Decoded

_decode = msgspec.msgpack.Decoder().decode
_PLAIN = (str, int, bool, type(None))


def decode_packed(frame: Frame) -> Decoded:
    """Decodes one record. If that fails, the frame that is returned has the fault."""
    try:
        return frame, None if frame.fault else _decode(frame.raw), 0
    except RecursionError:
        return frame._replace(fault=TOO_DEEP), None, 0
    except UnicodeDecodeError:
        return _decode_with_surrogates(frame)
    except (ValueError, TypeError, msgspec.DecodeError) as error:
        return frame._replace(fault=f"not valid msgpack: {error}"), None, 0


def _decode_with_surrogates(frame: Frame) -> Decoded:
    """Decodes a record that has lone surrogates, which Python's msgpack writes and msgspec refuses."""
    try:
        value = msgpack.unpackb(frame.raw, strict_map_key=False, unicode_errors="surrogatepass")
        return frame, *without_surrogates(value)
    except (ValueError, TypeError, RecursionError):
        return frame._replace(fault="not valid msgpack: a string is not UTF-8"), None, 0


def move_arrays_out(value: Any, place: str, arrays: list[NamedArray]) -> Any:
    """Returns `value` as JSON can hold it. Arrays and bytes go to `arrays`, named by their place, and leave a null."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else NonFinite(value)
    if kind is list:
        return [move_arrays_out(item, f"{place}{at}/", arrays) for at, item in enumerate(value)]
    if kind is bytes or is_encoded(value):
        name = place.removesuffix("/")
        if kind is bytes:
            arrays.append(NamedArray(name, "bytes", [len(value)], value))
        else:
            arrays.append(NamedArray(name, *raw_array(value, name)))
        return None
    if kind is dict:
        if len(value) == 1 and type(value.get("__int__")) is str:
            # The recorder's spelling of an integer that is too large for msgpack.
            return int(value["__int__"])
        return {
            str(key): item if type(item) in _PLAIN else move_arrays_out(item, f"{place}{key}/", arrays)
            for key, item in value.items()
        }
    return value

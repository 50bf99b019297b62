"""Records verifiers' episodes with every array in binary, and reads them back without building a dataset."""

import json
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tracemill import storage
from tracemill.errors import BadRecord, UsageError
from tracemill.reading import framing
from tracemill.reading.files import SourceFile
from tracemill.reading.listing import Listing
from tracemill.record.packing import model_fields, pack, plain, restore_value, unpack

_LARGEST_RECORD = 2**31 - 2**24
_ROLLOUTS = re.compile(r"rollouts-\d+\.msgpack")
# The per-token streams of a node, which verifiers dumps as lists unless told otherwise.
_STREAM_TYPES = {
    "token_ids": np.int32,
    "mask": np.bool_,
    "is_content": np.bool_,
    **dict.fromkeys(("logprobs", "advantages", "reference_logprobs", "trainer_logprobs", "entropies"), np.float32),
}


def pack_episode(episode: Any) -> bytes:
    """Returns a verifiers Episode or its dict as one msgpack record."""
    fields = model_fields(episode) if hasattr(episode, "model_dump") else episode
    if not _is_episode(fields):
        raise UsageError(
            f"`episode` must be a verifiers Episode, or a dict with its `id` and `traces`; "
            f"this {type(episode).__name__} is not"
        )
    return pack(plain(_with_stream_arrays(fields), ()))


def read_episodes(source: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """Yields the episodes of one file, or of every `*.msgpack` and `traces.jsonl` below a folder, one at a time.

    Arrays come as NumPy. A record that is torn or damaged is passed over with a warning.
    """
    files = Listing([os.fspath(source)]).files
    named = storage.absolute(os.fspath(source))
    return _read_files([file for file in files if file.location == named or _holds_episodes(file.name)])


def _holds_episodes(name: str) -> bool:
    return (name.endswith(".msgpack") and not _ROLLOUTS.fullmatch(name)) or name == "traces.jsonl"


def _read_files(files: Sequence[SourceFile]) -> Iterator[dict[str, Any]]:
    for file in files:
        is_json = file.name.endswith((".jsonl", ".json")) or _opens_as_json(file)
        for frame in (framing.lines if is_json else framing.packed)(file, _LARGEST_RECORD):
            try:
                episode = _decode(frame, is_json)
            except (ValueError, TypeError, LookupError, RecursionError) as error:
                place = f"{'line' if is_json else 'record'} {frame.line}"
                warnings.warn(f"{file.location}, {place} is left out: {error}", stacklevel=2)
            else:
                yield episode


def _opens_as_json(file: SourceFile) -> bool:
    with suppress(BadRecord), file.open() as stream:
        return stream.read(2) == b'{"'
    return False


def _decode(frame: framing.Frame, is_json: bool) -> dict[str, Any]:
    if frame.fault:
        raise BadRecord(frame.fault)
    try:
        value = json.loads(frame.raw, object_hook=restore_value) if is_json else unpack(frame.raw)
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise BadRecord("the record is cut off or damaged") from None
    if not _is_episode(value):
        raise BadRecord("not a verifiers episode or trace")
    return _with_stream_arrays(value)


def _is_episode(value: Any) -> bool:
    """Returns whether this is an episode, or a bare trace as verifiers logged them before version 0.3."""
    if not isinstance(value, Mapping):
        return False
    if "traces" in value:
        return isinstance(value["traces"], list | tuple) and bool(value.keys() & {"id", "task", "env"})
    return "nodes" in value and bool(value.keys() & {"task", "rewards"})


def _with_stream_arrays(episode: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy whose nodes hold arrays in place of lists of numbers."""
    if "traces" in episode:
        return _with_each(episode, "traces", lambda trace: _with_each(trace, "nodes", _node_with_arrays))
    return _with_each(episode, "nodes", _node_with_arrays)


def _with_each(holder: Mapping[str, Any], key: str, convert: Callable[[Any], Any]) -> dict[str, Any]:
    """Returns a copy of `holder` in which each object listed under `key` is converted."""
    if not isinstance(holder.get(key), list | tuple):
        return dict(holder)
    return {**holder, key: [convert(item) if isinstance(item, Mapping) else item for item in holder[key]]}


def _node_with_arrays(node: Mapping[str, Any]) -> dict[str, Any]:
    converted = {name: _stream_array(node[name], dtype) for name, dtype in _STREAM_TYPES.items() if name in node}
    if isinstance(weights := node.get("loss_weights"), Mapping):
        converted["loss_weights"] = {name: _stream_array(stream, np.float32) for name, stream in weights.items()}
    return {**node, **converted}


def _stream_array(stream: Any, dtype: Any) -> Any:
    """Returns a list of numbers as an array: of verifiers' own type if that changes no value, or else of 64 bits."""
    if type(stream) is not list:
        return stream
    try:
        # verifiers writes NaN as null.
        wide = np.array(stream, np.float64) if dtype is np.float32 and None in stream else np.array(stream)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return stream
    if wide.dtype.kind not in "biuf":
        return stream
    with np.errstate(all="ignore"):
        narrow = wide.astype(dtype)
    return narrow if np.array_equal(narrow, wide, equal_nan=True) else wide

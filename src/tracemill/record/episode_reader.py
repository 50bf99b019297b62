"""Read recorded episodes back without building a dataset."""

import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from tracemill import storage
from tracemill.errors import BadRecord
from tracemill.reading import framing
from tracemill.reading.files import SourceFile
from tracemill.reading.listing import Listing
from tracemill.record.packing import restored, unpack
from tracemill.record.streams import is_episode, with_stream_arrays

_LARGEST_RECORD = 2**31 - 2**24
_ROLLOUTS = re.compile(r"rollouts-\d+\.msgpack")


def read_episodes(source: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """The episodes of one file, or of every `*.msgpack` and `traces.jsonl` below a folder, one at a time.

    Arrays come as NumPy. A record that is torn or damaged is passed over with a warning.
    """
    files = Listing([os.fspath(source)]).files
    named = storage.absolute(os.fspath(source))
    return _episodes([file for file in files if file.location == named or _holds_episodes(file.name)])


def _holds_episodes(name: str) -> bool:
    return (name.endswith(".msgpack") and not _ROLLOUTS.fullmatch(name)) or name == "traces.jsonl"


def _episodes(files: Sequence[SourceFile]) -> Iterator[dict[str, Any]]:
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
        value = json.loads(frame.raw, object_hook=restored) if is_json else unpack(frame.raw)
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise BadRecord("the record is cut off or damaged") from None
    if not is_episode(value):
        raise BadRecord("not a verifiers episode or trace")
    return with_stream_arrays(value)

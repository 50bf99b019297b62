"""Reads prime-rl's annotations, which hold what was learned about a trace after it was logged."""

from contextlib import ExitStack
from typing import Any, BinaryIO

import numpy as np

from tracemill import storage
from tracemill.adapters.base import Unit
from tracemill.adapters.sink import Sink
from tracemill.errors import BadRecord
from tracemill.folder.schema.working import Annotation
from tracemill.model.arrays import FLOAT32, named, vector
from tracemill.model.fields import expect
from tracemill.model.jsontext import dumps_or_none
from tracemill.reading.files import read_at, seekable_zstd

CHUNK_SUFFIXES = (".bin", ".bin.zst")


class Chunks(ExitStack):
    """The float32 files beside some annotations. The latest stays open, since a compressed one is read forward."""

    def __init__(self, unit: Unit) -> None:
        super().__init__()
        self._folder, self._files = unit.file.folder, {file.path: file for file in unit.files[1:]}
        self._open: dict[str, BinaryIO] = {}

    def values(self, pointer: dict[str, Any], limit: int) -> np.ndarray:
        """Returns the pointer's `count` values from byte `offset` on. They may take at most `limit` bytes."""
        chunk, offset, count = pointer["bin"], pointer["offset"], pointer["count"]
        name = f"{chunk:05d}.bin" if type(chunk) is int else chunk
        size = 4 * count
        is_sound = offset >= 0 and offset % 4 == 0 and 0 <= size <= limit
        data = read_at(self._stream(name), offset, size) if is_sound else b""
        if not is_sound or len(data) < size:
            raise BadRecord(f"{count} floats at byte {offset} do not lie within {name}")
        return np.frombuffer(data, "<f4")

    def _stream(self, name: str) -> BinaryIO:
        if name not in self._open:
            path = f"{self._folder}/{name}"
            if (file := self._files.get(path) or self._files.get(f"{path}.zst")) is None:
                raise BadRecord(f"points into {name!r:.80}, which is not beside the annotations")
            # Pointers go through the chunks in order, so one at a time is enough.
            self.close()
            raw = self.enter_context(storage.open_read(file.location))
            self._open = {name: seekable_zstd(raw) if file.path.endswith(".zst") else raw}
        return self._open[name]


def store(row: dict[str, Any], unit: Unit, chunks: Chunks, sink: Sink) -> None:
    """Stores one annotation, with each stream named by its branch."""
    streams = []
    for branch in expect(row.get("branches"), list, "`branches`"):
        index = expect(branch, dict, "a branch")["index"]
        if type(index) is not int or index < 0:
            raise BadRecord(f"a branch's `index` is {index!r:.40}, not a whole number from 0")
        for name, logged in branch.items():
            if type(logged) is dict and "bin" in logged:
                streams.append(named(f"{index}/{name}", chunks.values(logged, sink.record_limit)))
            elif type(logged) in (list, dict, np.ndarray):
                values = logged.astype(FLOAT32) if type(logged) is np.ndarray else vector(logged, FLOAT32, name)
                streams.append(named(f"{index}/{name}", values))
    info = dumps_or_none(expect(row.get("info"), dict, "`info`"))
    sink.annotation(Annotation(trace_id=row["trace_id"], info=info, streams=streams, path=unit.file.path))

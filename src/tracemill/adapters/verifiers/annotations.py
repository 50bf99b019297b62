"""prime-rl annotations: what was learned about a trace after it was logged."""

from typing import Any

import numpy as np

from tracemill import storage
from tracemill.adapters.kit.base import Unit
from tracemill.adapters.kit.records import expect
from tracemill.adapters.kit.sink import Sink
from tracemill.errors import BadRecord
from tracemill.schema.arrays import FLOAT32, named, vector
from tracemill.schema.working import Annotation
from tracemill.text.jsontext import dumps_or_none


def store(row: dict[str, Any], unit: Unit, sink: Sink) -> None:
    streams = []
    for branch in expect(row.get("branches"), list, "`branches`"):
        index = expect(branch, dict, "a branch")["index"]
        if type(index) is not int or index < 0:
            raise BadRecord(f"a branch's `index` is {index!r:.40}, not a whole number from 0")
        for name, logged in branch.items():
            if type(logged) is dict and "bin" in logged:
                streams.append(named(f"{index}/{name}", _from_chunk(logged, unit)))
            elif type(logged) in (list, dict, np.ndarray):
                values = logged.astype(FLOAT32) if type(logged) is np.ndarray else vector(logged, FLOAT32, name)
                streams.append(named(f"{index}/{name}", values))
    info = dumps_or_none(expect(row.get("info"), dict, "`info`"))
    sink.annotation(Annotation(trace_id=row["trace_id"], info=info, streams=streams, path=unit.file.path))


def _from_chunk(pointer: dict[str, Any], unit: Unit) -> np.ndarray:
    """`count` float32 values at byte `offset` of a `.bin` file beside the annotations."""
    chunk, offset, count = pointer["bin"], pointer["offset"], pointer["count"]
    name = f"{chunk:05d}.bin" if type(chunk) is int else chunk
    file = next((file for file in unit.files[1:] if file.path == f"{unit.file.folder}/{name}"), None)
    if file is None:
        raise BadRecord(f"points into {name!r:.80}, which is not beside the annotations")
    if offset < 0 or offset % 4 or count < 0 or offset + 4 * count > file.size:
        raise BadRecord(f"{count} floats at byte {offset} do not lie within {name}")
    with storage.open_read(file.location) as data:
        data.seek(offset)
        return np.frombuffer(data.read(4 * count), "<f4")

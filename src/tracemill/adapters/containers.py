"""Formats whose records may come as JSON lines, as a JSON array or as the rows of a Parquet file."""

from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import suppress

from msgspec.structs import replace

from tracemill.adapters.records import Record
from tracemill.adapters.sink import Sink
from tracemill.errors import BadRecord
from tracemill.reading import json_array, parquet_rows
from tracemill.reading.files import SourceFile
from tracemill.reading.framing import Frame
from tracemill.reading.head import HEAD_BYTES, Head, container_of
from tracemill.reading.json_array import IsRecord
from tracemill.reading.token_json import Decoded

# The kind of a file that `--format` named and whose first records say nothing.
UNSEEN = "unseen"


def recognise_container(head: Head, keys: Set[str], is_record: IsRecord) -> str | None:
    """The file's container, if a fair share of its first objects are records. Each record has one of `keys`."""
    sample = [] if keys.isdisjoint(head.keys) else head.first_objects(is_record)
    found = sum(1 for value in sample if is_record(value))
    return head.container if found and 4 * found >= len(sample) else None


def records_in(
    file: SourceFile,
    sink: Sink,
    is_record: IsRecord,
    decode_lines: Callable[[Iterable[Frame]], Iterable[Decoded]] | None = None,
) -> Iterator[Record]:
    container = _look(file) if file.kind == UNSEEN else file.kind
    if container == "parquet":
        return sink.decoded(file, parquet_rows.rows(file, sink.record_limit))
    if container == "array":
        return sink.decoded(file, json_array.elements(file, sink.record_limit, is_record))
    return sink.records(file, decode_lines)


def objects_in(file: SourceFile, sink: Sink, is_record: IsRecord) -> Iterator[Record]:
    """`records_in` for an adapter whose kinds are not containers."""
    return records_in(replace(file, kind=UNSEEN), sink, is_record)


def _look(file: SourceFile) -> str:
    with suppress(BadRecord), file.open() as stream:
        return container_of(stream.read(HEAD_BYTES))
    return "lines"

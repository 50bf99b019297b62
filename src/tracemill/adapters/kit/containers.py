"""Formats whose records may come as JSON lines, as a JSON array or as the rows of a Parquet file."""

import re
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import suppress
from itertools import islice
from typing import Any

from tracemill.adapters.kit.records import Record
from tracemill.adapters.kit.sink import Sink
from tracemill.errors import BadRecord
from tracemill.reading import json_array, parquet_rows
from tracemill.reading.files import SourceFile
from tracemill.reading.framing import Frame
from tracemill.reading.head import HEAD_BYTES, Head
from tracemill.reading.json_array import IsRecord
from tracemill.reading.token_json import Decoded

# The kind of a file that `--format` named and whose first records say nothing.
UNSEEN = "unseen"

_SAMPLED = 8
_SAMPLE_LIMIT = 32 << 20
# An array that ends on its first line, with objects on the next, is only a bad line of JSONL.
_ARRAY = re.compile(rb"\s*\[(?![^\n]*\]\s*\n\s*\{)")
_INDENTED_OBJECT = re.compile(rb'\s*\{[ \t\r]*\n\s*"')


def container_of(first_bytes: bytes) -> str:
    if first_bytes.startswith(parquet_rows.MAGIC):
        return "parquet"
    return "array" if _ARRAY.match(first_bytes) or _INDENTED_OBJECT.match(first_bytes) else "lines"


def recognise_container(head: Head, keys: Set[str], is_record: IsRecord) -> str | None:
    """The file's container, if a fair share of its first objects are records. Each record has one of `keys`."""
    container = container_of(head.data)
    sample: list[dict[str, Any]] = []
    if container == "lines":
        sample = head.records
    elif container == "parquet":
        sample = _first_objects(parquet_rows.rows(head.file, _SAMPLE_LIMIT, keys))
    elif any(head.opens_with_keys(key) for key in keys):
        # A lone object is judged whole, so that records nested in some other format are not taken for the file's own.
        lone = head.data.lstrip().startswith(b"{")
        if not lone or head.file.size <= _SAMPLE_LIMIT:
            decoded = json_array.elements(head.file, _SAMPLE_LIMIT, is_record)
            sample = _first_objects(islice(decoded, 1) if lone else decoded)
    found = sum(1 for value in sample if is_record(value))
    return container if found and 4 * found >= len(sample) else None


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


def _first_objects(decoded: Iterable[Decoded]) -> list[dict[str, Any]]:
    return [value for _, value, _ in islice(decoded, _SAMPLED) if type(value) is dict]


def _look(file: SourceFile) -> str:
    with suppress(BadRecord), file.open() as stream:
        return container_of(stream.read(HEAD_BYTES))
    return "lines"

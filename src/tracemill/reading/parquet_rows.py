"""The rows of someone else's Parquet file, as the JSON objects that they stand for."""

import math
from base64 import b64encode
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tracemill import storage
from tracemill.reading.files import BLOCK, SourceFile
from tracemill.reading.framing import KEPT_OF_OVERSIZE, Frame, too_large
from tracemill.reading.token_json import Decoded
from tracemill.text.jsontext import NonFinite, dumps, loads

MAGIC = b"PAR1"

Converter = Callable[[Any], Any]

_BATCH_ROWS = 64


def columns(file: SourceFile) -> set[str]:
    """Empty if the file is damaged."""
    with storage.open_read(file.location) as stream:
        try:
            return set(pq.read_schema(stream).names)
        except (pa.ArrowException, OSError):
            return set()


def rows(file: SourceFile, limit: int) -> Iterator[Decoded]:
    """Numbered from 1."""
    with storage.open_read(file.location) as stream:
        try:
            parquet = pq.ParquetFile(stream, buffer_size=BLOCK, pre_buffer=False, arrow_extensions_enabled=True)
            schema = parquet.schema_arrow
        except (pa.ArrowException, OSError) as error:
            yield _damaged(1, "the file", error)
            return
        convert, end = _converter(pa.struct(schema)), 0
        for group in range(parquet.num_row_groups):
            done, end = end, end + parquet.metadata.row_group(group).num_rows
            try:
                for batch in parquet.iter_batches(_BATCH_ROWS, [group], use_threads=False):
                    for row in _with_times_as_text(batch).to_struct_array():
                        done += 1
                        yield _decoded(done, row, convert, limit)
            except (pa.ArrowException, OSError) as error:
                # Arrow reports bad bytes as an OSError with no number. One with a number is the disk's.
                if getattr(error, "errno", None):
                    raise
                yield _damaged(done + 1, f"rows {done + 1} to {end}", error)


def _damaged(number: int, what: str, error: Exception) -> Decoded:
    return Frame(number, b"", f"not valid Parquet: {what} cannot be read ({str(error).strip()})"), None, 0


def _decoded(number: int, row: pa.StructScalar, convert: Converter, limit: int) -> Decoded:
    plain = None
    try:
        plain = row.as_py()
        value = convert(plain)
        raw = dumps(value).encode()
    except (ValueError, OverflowError) as error:
        return Frame(number, b"" if plain is None else repr(plain).encode(), str(error)), None, 0
    if len(raw) > limit:
        return Frame(number, raw[:KEPT_OF_OVERSIZE], too_large(limit)), None, 0
    return Frame(number, raw), value, 0


def _with_times_as_text(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Python's own times cannot hold nanoseconds."""
    for at, field in enumerate(batch.schema):
        if pa.types.is_timestamp(field.type):
            batch = batch.set_column(at, field.name, batch.column(at).cast(pa.string()))
    return batch


def _converter(kind: pa.DataType) -> Converter:
    """A function from a value of this type, never null, to its JSON value. Null fields are padding, and go."""
    if isinstance(kind, pa.JsonType):
        return loads
    if isinstance(kind, pa.BaseExtensionType):
        return _converter(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _converter(kind.value_type)
    if pa.types.is_struct(kind):
        fields = {field.name: _converter(field.type) for field in kind}
        return lambda value: {name: fields[name](item) for name, item in value.items() if item is not None}
    if pa.types.is_map(kind):
        convert = _converter(kind.item_type)
        return lambda pairs: {str(key): None if item is None else convert(item) for key, item in pairs}
    if hasattr(kind, "value_type"):
        convert = _converter(kind.value_type)
        return lambda items: [None if item is None else convert(item) for item in items]
    return _scalar


def _scalar(value: Any) -> Any:
    if type(value) is float:
        return value if math.isfinite(value) else NonFinite(value)
    if type(value) is bytes:
        return b64encode(value).decode()
    return value if type(value) in (str, int, bool) else str(value)

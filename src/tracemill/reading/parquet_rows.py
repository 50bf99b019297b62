"""Reads the rows of someone else's Parquet file as the JSON objects that they stand for."""

import math
import re
from base64 import b64encode
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tracemill import storage
from tracemill.model.jsontext import NonFinite, dumps, loads
from tracemill.reading.files import BLOCK, SourceFile
from tracemill.reading.framing import KEPT_OF_OVERSIZE, Frame, too_large
from tracemill.reading.token_json import Decoded

MAGIC = b"PAR1"

Converter = Callable[[Any], Any]

_BATCH_ROWS = 64
# About this much is decoded at a time, so a smaller row can be measured exactly, as JSON.
_BATCH_BYTES = 16 << 20
# One row cannot be passed over without decoding it. So a group of rows is refused whole if it is larger than this
# and than twice the limit, and its rows are large and made of next to nothing.
_GROUP_BYTES = 512 << 20
_EXPANSION = 1000
# A larger column is not read a second time to measure its dictionary.
_MEASURED_BYTES = 4 << 20
_NO_MEMORY = re.compile(r"(?i)not enough memory|out of memory|bad_alloc")


def columns(file: SourceFile) -> set[str]:
    """Returns the names of a file's columns, or none if the file is damaged."""
    with storage.open_read(file.location) as stream:
        try:
            return set(pq.read_schema(stream).names)
        except (pa.ArrowException, OSError) as error:
            _raise_unless_damage(error)
            return set()


def group_sizes(file: SourceFile) -> list[tuple[int, int]]:
    """Returns the rows and about the bytes, uncompressed, of each group of rows, or none if the file is damaged."""
    with storage.open_read(file.location) as stream:
        try:
            stored = pq.read_metadata(stream)
            groups = map(stored.row_group, range(stored.num_row_groups))
            return [(group.num_rows, group.total_byte_size) for group in groups]
        except (pa.ArrowException, OSError) as error:
            _raise_unless_damage(error)
            return []


def rows(file: SourceFile, limit: int) -> Iterator[Decoded]:
    """Yields the decoded rows, numbered from 1. Damaged and oversize rows come as frames with a fault."""
    with storage.open_read(file.location) as stream:
        try:
            parquet = pq.ParquetFile(stream, buffer_size=BLOCK, pre_buffer=False, arrow_extensions_enabled=True)
            schema = parquet.schema_arrow
        except (pa.ArrowException, OSError) as error:
            _raise_unless_damage(error)
            yield _damaged(file.first_line, "the file", error)
            return
        convert, group_end = _converter(pa.struct(schema)), 0
        for group in range(parquet.num_row_groups):
            stored = parquet.metadata.row_group(group)
            group_start, group_end = group_end, group_end + stored.num_rows
            wanted = file.rows or range(group_end)
            done, end = max(group_start, wanted.start), min(group_end, wanted.stop)
            if done >= end:
                continue
            try:
                size = _decoded_size(stream, parquet, group, limit)
                if fault := _why_refused(size, stored, limit):
                    yield from ((Frame(number, b"", fault), None, 0) for number in range(done + 1, end + 1))
                    continue
                for row in _group_rows(parquet, group, range(done - group_start, end - group_start), size, limit):
                    done += 1
                    if row is None:
                        yield Frame(done, b"", too_large(limit)), None, 0
                    else:
                        yield _decode_row(done, row, convert, limit)
            except (pa.ArrowException, OSError) as error:
                _raise_unless_damage(error)
                yield _damaged(done + 1, f"rows {done + 1} to {end}", error)


def _group_rows(
    parquet: pq.ParquetFile, group: int, wanted: range, size: int, limit: int
) -> Iterator[pa.StructScalar | None]:
    """Yields some rows of a group that takes about `size` bytes, with None for each that is plainly past the limit."""
    count = parquet.metadata.row_group(group).num_rows
    batch_rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES * count // max(size, 1)))
    most, end = max(limit, _BATCH_BYTES), 0
    for whole in parquet.iter_batches(batch_rows, [group], use_threads=False):
        start, end = end, end + whole.num_rows
        if end > wanted.start:
            batch = whole[max(0, wanted.start - start) : wanted.stop - start]
            is_large = batch.nbytes > most
            for at, row in enumerate(_with_times_as_text(batch).to_struct_array()):
                yield None if is_large and batch.slice(at, 1).nbytes > most else row
        if end >= wanted.stop:
            return


def _raise_unless_damage(error: Exception) -> None:
    """Raises a fault of the machine. Taken for damage, it would be cached, and the rows lost to later builds too."""
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        raise MemoryError from error
    # Arrow reports bad bytes as an OSError with no number. One with a number is the disk's.
    if getattr(error, "errno", None):
        raise error


def _decoded_size(stream: BinaryIO, parquet: pq.ParquetFile, group: int, limit: int) -> int:
    """Returns about how many bytes a group of rows takes in Arrow, without decoding it.

    Compression, runs of one number and references to a dictionary can each make a few bytes stand for gigabytes.
    """
    stored, size = parquet.metadata.row_group(group), 0
    for column in map(stored.column, range(stored.num_columns)):
        width = {"BOOLEAN": 1, "INT64": 8, "DOUBLE": 8}.get(column.physical_type, 4)
        size += max(column.total_uncompressed_size, column.num_values * width)
    enough = max(limit, _BATCH_BYTES) if stored.num_rows == 1 else max(2 * limit, _GROUP_BYTES)
    for at in range(stored.num_columns):
        column = stored.column(at)
        if (
            size <= enough
            and column.physical_type == "BYTE_ARRAY"
            and column.has_dictionary_page
            and column.total_compressed_size <= _MEASURED_BYTES
            and column.num_values * column.total_uncompressed_size > max(limit, _BATCH_BYTES)
        ):
            size += max(0, _text_size(stream, parquet, group, at) - column.total_uncompressed_size)
    return size


def _text_size(stream: BinaryIO, parquet: pq.ParquetFile, group: int, column: int) -> int:
    """Returns the bytes of a column's strings, each counted as often as it is used, or 0 if Arrow cannot tell."""
    coded = pq.ParquetFile(stream, metadata=parquet.metadata, read_dictionary=[column], pre_buffer=False)
    try:
        chunks = coded.reader.read_row_group(group, column_indices=[column], use_threads=False).column(0).chunks
    except pa.ArrowException as error:
        # Reading the rows will report any damage.
        _raise_unless_damage(error)
        return 0
    size = 0
    for values in chunks:
        while pa.types.is_nested(values.type):
            values = values.field(0) if pa.types.is_struct(values.type) else values.values
        if pa.types.is_dictionary(values.type):
            size += pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0
    return size


def _why_refused(size: int, stored: pq.RowGroupMetaData, limit: int) -> str | None:
    """Returns why no row of a group of this size is decoded, or None if its rows can be."""
    if stored.num_rows == 1:
        return too_large(limit) if size > max(limit, _BATCH_BYTES) else None
    on_disk = sum(stored.column(at).total_compressed_size for at in range(stored.num_columns))
    if size > max(2 * limit, _GROUP_BYTES, _EXPANSION * on_disk, _BATCH_BYTES * stored.num_rows):
        return f"its group of {stored.num_rows} rows expands to {size >> 20:,} MiB, far {too_large(limit)}"
    return None


def _damaged(number: int, what: str, error: Exception) -> Decoded:
    """Returns the faulty frame that stands for a damaged file or group of rows."""
    return Frame(number, b"", f"not valid Parquet: {what} cannot be read ({str(error).strip()})"), None, 0


def _decode_row(number: int, row: pa.StructScalar, convert: Converter, limit: int) -> Decoded:
    """Converts one row to its JSON value, with the JSON text as its frame."""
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
    """Turns timestamp columns into text, since Python's own times cannot hold nanoseconds."""
    for at, field in enumerate(batch.schema):
        if pa.types.is_timestamp(field.type):
            batch = batch.set_column(at, field.name, batch.column(at).cast(pa.string()))
    return batch


def _converter(kind: pa.DataType) -> Converter:
    """Returns a function that turns a value of this type, never null, into its JSON value.

    A null field of a struct is only padding, and is left out.
    """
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
    return _json_scalar


def _json_scalar(value: Any) -> Any:
    if type(value) is float:
        return value if math.isfinite(value) else NonFinite(value)
    if type(value) is bytes:
        return b64encode(value).decode()
    return value if type(value) in (str, int, bool) else str(value)

"""Reaches every string of a Parquet file, however its column nests them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.folder import shards
from tracemill.folder.schema.columns import JSON_LIST
from tracemill.release.redaction.json_strings import Text
from tracemill.release.redaction.redactor import Finding, Redactor
from tracemill.storage.blobs import Blob

_BATCH_BYTES = 32 << 20
# Texts that are shorter on average, such as roles and ids, mostly repeat.
_SHORT_TEXT = 200

# The findings of a batch, by row and column.
Cells = dict[tuple[int, str], list[Finding]]


def batches(
    blob: Blob, columns: Sequence[str] | None = None, groups: Sequence[int] | None = None
) -> Iterator[pa.RecordBatch]:
    """Yields the rows of a file in batches that are small enough to hold as Python objects."""
    with shards.open_parquet(blob) as file:
        for group in range(file.num_row_groups) if groups is None else groups:
            metadata = file.metadata.row_group(group)
            rows = max(1, metadata.num_rows * _BATCH_BYTES // max(1, metadata.total_byte_size))
            yield from file.iter_batches(min(rows, 1 << 16), [group], columns, use_threads=False)


def holds_text(kind: pa.DataType) -> bool:
    """Tells whether a type is a string or JSON, or has one within it."""
    nested = (kind.field(at).type for at in range(kind.num_fields))
    return kind in (pa.string(), pa.json_()) or any(map(holds_text, nested))


def text_columns(schema: pa.Schema) -> list[str]:
    """Returns the columns to search. The only text in `routed_experts` is the name of its type."""
    return [field.name for field in schema if holds_text(field.type) and field.name != "routed_experts"]


def texts_of(batch: pa.RecordBatch, as_built: bool = False) -> Iterator[Text | None]:
    """Yields every string in a batch.

    `as_built` says that nothing was redacted yet, so that messages may be parsed the quick way. Afterwards, two keys of
    a message may have become the same.
    """
    for name in text_columns(batch.schema):
        for texts, _ in string_arrays(batch[name]):
            distinct = texts.unique() if texts.nbytes < _SHORT_TEXT * len(texts) else texts
            found = distinct.view(pa.binary()).to_pylist()
            if as_built and batch[name].type == JSON_LIST:
                yield from map(msgspec.Raw, filter(None, found))
            else:
                yield from found


def redact_batch(batch: pa.RecordBatch, redactor: Redactor, as_built: bool = False) -> tuple[pa.RecordBatch, Cells]:
    """Returns the batch with every string redacted, and the findings in each cell."""
    cells: Cells = {}
    if not (changes := redactor.redact(texts_of(batch, as_built))):
        return batch, cells
    findings = [change.findings for change in changes.values()]
    old = pa.array(list(changes), pa.string())
    new = pa.array([change.text for change in changes.values()], pa.string())
    for name in text_columns(batch.schema):
        for texts, rows in string_arrays(batch[name]):
            which = _index_in(texts, old).fill_null(-1).to_numpy()
            for row, change in zip(rows[which >= 0].tolist(), which[which >= 0].tolist(), strict=True):
                cells.setdefault((row, name), []).extend(findings[change])
    for name in {name for _, name in cells}:
        redacted = _changed(batch[name], lambda texts: pc.coalesce(new.take(_index_in(texts, old)), texts))
        batch = with_column(batch, name, redacted)
    return batch, cells


def with_column(batch: pa.RecordBatch, name: str, values: pa.Array) -> pa.RecordBatch:
    """Returns the batch with other values in one column."""
    return batch.set_column(batch.schema.get_field_index(name), batch.schema.field(name), values)


def with_nulls(batch: pa.RecordBatch, names: Iterable[str], where: np.ndarray) -> pa.RecordBatch:
    """Returns the batch with nulls in these columns, in the rows for which `where` is true."""
    rows = pa.array(np.arange(len(batch)), mask=where)
    for name in names:
        batch = with_column(batch, name, batch[name].take(rows))
    return batch


def is_among(column: pa.Array, ids: Collection[str]) -> np.ndarray:
    """Returns, for each row, whether its value is one of the ids."""
    found: np.ndarray = pc.is_in(column, pa.array(list(ids), pa.string())).to_numpy(zero_copy_only=False)
    return found


def _index_in(texts: pa.Array, among: pa.Array) -> pa.Array:
    """Returns each text's position in `among`, or null. It hashes only the texts of a length that could match."""
    fits = pc.is_in(pc.binary_length(texts), pc.binary_length(among))
    return pc.replace_with_mask(pa.nulls(len(texts), pa.int32()), fits, pc.index_in(texts.filter(fits), among))


def string_arrays(array: pa.Array, rows: np.ndarray | None = None) -> Iterator[tuple[pa.Array, np.ndarray]]:
    """Yields each flat array of strings within a column, with the row that each string lies in."""
    if rows is None:
        rows = np.arange(len(array))
    if pa.types.is_list(array.type):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        yield from string_arrays(array.flatten(), np.repeat(rows, lengths))
    elif pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from string_arrays(child, rows)
    elif holds_text(array.type):
        yield getattr(array, "storage", array), rows


def _changed(array: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Returns a column with `change` applied to each flat array of strings within it."""
    kind = array.type
    if not holds_text(kind):
        return array
    if pa.types.is_list(kind):
        offsets = pa.array(np.cumsum([0, *pc.list_value_length(array).fill_null(0).to_pylist()]), pa.int32())
        return pa.ListArray.from_arrays(offsets, _changed(array.flatten(), change), type=kind, mask=array.is_null())
    if pa.types.is_struct(kind):
        children = [_changed(child, change) for child in array.flatten()]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=array.is_null())
    if kind == pa.json_():
        return pa.ExtensionArray.from_storage(kind, _changed(array.storage, change))
    return change(array)

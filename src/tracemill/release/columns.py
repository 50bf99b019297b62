"""Reach every string of a Parquet file, however its column nests them."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill import shards
from tracemill.release.redactor import Change, Finding, Redactor
from tracemill.storage.blobs import Blob

_BATCH_BYTES = 16 << 20

# The findings of a batch, by row and column.
Cells = dict[tuple[int, str], list[Finding]]


def batches(
    blob: Blob, columns: Sequence[str] | None = None, groups: Sequence[int] | None = None
) -> Iterator[pa.RecordBatch]:
    """Pieces small enough to hold as Python strings."""
    with shards.open_parquet(blob) as file:
        for group in range(file.num_row_groups) if groups is None else groups:
            facts = file.metadata.row_group(group)
            rows = max(1, facts.num_rows * _BATCH_BYTES // max(1, facts.total_byte_size))
            yield from file.iter_batches(min(rows, 1 << 16), [group], columns, use_threads=False)


def holds_text(kind: pa.DataType) -> bool:
    nested = (kind.field(at).type for at in range(kind.num_fields))
    return kind in (pa.string(), pa.json_()) or any(map(holds_text, nested))


def text_columns(schema: pa.Schema) -> list[str]:
    """The only text of an array is the name of its type."""
    return [field.name for field in schema if holds_text(field.type) and field.name != "routed_experts"]


def texts_of(batch: pa.RecordBatch) -> Iterator[str | None]:
    for name in text_columns(batch.schema):
        for texts, _ in _leaves(batch[name], np.arange(len(batch))):
            yield from texts


def redact_batch(batch: pa.RecordBatch, redactor: Redactor) -> tuple[pa.RecordBatch, Cells]:
    leaves = {name: list(_leaves(batch[name], np.arange(len(batch)))) for name in text_columns(batch.schema)}
    changes = redactor.redact(text for found in leaves.values() for texts, _ in found for text in texts)
    cells: Cells = {}
    for name, found in leaves.items() if changes else ():
        count = len(cells)
        for texts, rows in found:
            for text, row in zip(texts, rows.tolist()):
                if text in changes:
                    cells.setdefault((row, name), []).extend(changes[text].findings)
        if len(cells) > count:
            batch = with_column(batch, name, _changed(batch[name], changes))
    return batch, cells


def with_column(batch: pa.RecordBatch, name: str, values: pa.Array) -> pa.RecordBatch:
    return batch.set_column(batch.schema.get_field_index(name), batch.schema.field(name), values)


def _leaves(array: pa.Array, rows: np.ndarray) -> Iterator[tuple[list[str], np.ndarray]]:
    """Each flat array of strings, with the row that each string lies in."""
    if pa.types.is_list(array.type):
        yield from _leaves(array.flatten(), np.repeat(rows, pc.list_value_length(array).fill_null(0).to_numpy()))
    elif pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from _leaves(child, rows)
    elif holds_text(array.type):
        yield getattr(array, "storage", array).to_pylist(), rows


def _changed(array: pa.Array, changes: Mapping[str, Change]) -> pa.Array:
    kind = array.type
    if not holds_text(kind):
        return array
    if pa.types.is_list(kind):
        offsets = pa.array(np.cumsum([0, *pc.list_value_length(array).fill_null(0).to_pylist()]), pa.int32())
        return pa.ListArray.from_arrays(offsets, _changed(array.flatten(), changes), type=kind, mask=array.is_null())
    if pa.types.is_struct(kind):
        children = [_changed(child, changes) for child in array.flatten()]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=array.is_null())
    if kind == pa.json_():
        return pa.ExtensionArray.from_storage(kind, _changed(array.storage, changes))
    new = pa.array([change.text for change in changes.values()], kind)
    return pc.coalesce(new.take(pc.index_in(array, pa.array(list(changes), kind))), array)

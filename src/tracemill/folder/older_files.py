"""A later version may add columns. In a folder that was built before then, they read as null."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tracemill.folder.paths import parse_path
from tracemill.folder.schema.columns import schema_of


def with_added_columns(parquet: pq.ParquetFile, location: str) -> Any:
    """The file, or a stand-in for it that also has the columns which it lacks."""
    row_type = (found := parse_path(location)) and found.row_type
    if row_type and len(parquet.schema_arrow) < len(schema_of(row_type)):
        return _OlderFile(parquet, schema_of(row_type))
    return parquet


def is_same_or_older(stored: pa.Schema, declared: pa.Schema) -> bool:
    return bool(stored.equals(pa.schema(field for field in declared if field.name in stored.names)))


class _OlderFile:
    """The part of `ParquetFile` that tracemill uses. `schema_arrow` is the file's own."""

    def __init__(self, parquet: pq.ParquetFile, declared: pa.Schema) -> None:
        self._parquet, self._declared = parquet, declared
        self.metadata, self.num_row_groups = parquet.metadata, parquet.num_row_groups
        self.schema_arrow = parquet.schema_arrow

    def read_row_group(self, group: int, columns: Sequence[str] | None, **settings: Any) -> pa.Table:
        return self.read_row_groups([group], columns, **settings)

    def read_row_groups(self, groups: Sequence[int], columns: Sequence[str] | None, **settings: Any) -> pa.Table:
        return self._filled(self._parquet.read_row_groups(groups, columns, **settings), columns)

    def iter_batches(
        self, rows: int, groups: Sequence[int], columns: Sequence[str] | None, **settings: Any
    ) -> Iterator[pa.RecordBatch]:
        for batch in self._parquet.iter_batches(rows, groups, columns, **settings):
            yield self._filled(batch, columns)

    def _filled(self, rows: Any, columns: Sequence[str] | None) -> Any:
        # A dotted name asks for one field of a nested column.
        names = self._declared.names if columns is None else list(dict.fromkeys(c.partition(".")[0] for c in columns))
        for field in self._declared:
            if field.name in names and field.name not in rows.schema.names:
                rows = rows.append_column(field, pa.nulls(rows.num_rows, field.type))
        return rows.select(names)

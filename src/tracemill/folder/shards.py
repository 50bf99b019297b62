"""Finds and reads a folder's shards with Arrow.

A shard is one file per table, all with the same number. A trace's rows lie in one shard, in order.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tracemill import storage
from tracemill.errors import TracemillError
from tracemill.folder.paths import parse_path, shard_paths
from tracemill.folder.schema.arrow import to_table
from tracemill.folder.schema.columns import schema_of
from tracemill.folder.schema.tables import TABLES
from tracemill.folder.schema.working import WORKING
from tracemill.storage.blobs import Blob

# A table with no rows in the shard has no entry.
Shard = dict[str, Blob]

ROW_TYPES = TABLES | WORKING
# How many small files stay open, and the most bytes that each may have.
OPEN_FILES, _SMALL_FILE = 64, 128 << 10


def shards_in(files: Mapping[str, Blob]) -> dict[int, Shard]:
    """Returns the shards among a manifest's files, by number."""
    shards: dict[int, Shard] = {}
    for path, found in shard_paths(files).items():
        if found.is_table and found.number is not None and files[path].rows:
            shards.setdefault(found.number, {})[found.name] = files[path]
    return dict(sorted(shards.items()))


def view_files(files: Mapping[str, Blob], view: str, split: str | None = None) -> dict[str, Blob]:
    """Returns the files of a view, or of one of its splits, in order."""
    prefix = f"data/{view}/{split}-" if split else f"data/{view}/"
    return {path: blob for path, blob in sorted(files.items()) if path.startswith(prefix)}


def held_out_splits(files: Mapping[str, Blob]) -> list[str]:
    """Returns the names in `traces.held_out`."""
    names: set[str | None] = set()
    for shard in shards_in(files).values():
        names.update(read(shard, "traces", ["held_out"])["held_out"].unique().to_pylist())
    return sorted(filter(None, names))


def view_splits(files: Mapping[str, Blob], view: str, shares: Iterable[str]) -> list[str]:
    """Returns the splits that have a share, and then the held-out ones in which the view has rows."""
    written = (path.rpartition("/")[2].partition("-")[0] for path in view_files(files, view))
    return list(dict.fromkeys([*shares, *written]))


@contextmanager
def open_parquet(blob: Blob) -> Iterator[pq.ParquetFile]:
    """Opens a file of a folder. Columns that were added since it was written read as null."""
    if stays_open(blob):
        yield _small_file(blob.location, threading.get_ident())
        return
    with storage.open_read(blob.location) if storage.is_remote(blob.location) else pa.OSFile(blob.location) as file:
        try:
            parquet = pq.ParquetFile(file, pre_buffer=False)
        except pa.ArrowInvalid as error:
            raise TracemillError(f"{blob.location} is damaged ({error}). Build it again with --fresh.") from None
        yield _with_added_columns(parquet, blob.location)


def stays_open(blob: Blob) -> bool:
    """Tells whether a file is small, local and a build's own work, which its stages read again and again."""
    # Only such work is named by its checksum.
    is_own = blob.location.endswith(f"/{blob.sha256}") and not storage.is_remote(blob.location)
    return is_own and blob.size <= _SMALL_FILE


@lru_cache(OPEN_FILES)
def _small_file(location: str, thread: int) -> pq.ParquetFile:
    """Keeps a file open in memory, since opening it takes longer than reading a column. Each thread has its own."""
    return pq.ParquetFile(pa.BufferReader(storage.read_bytes(location)), pre_buffer=False)


def row_groups(blob: Blob | None, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
    """Yields a file's row groups, or nothing if there is no file."""
    if blob is not None:
        with open_parquet(blob) as file:
            for group in range(file.num_row_groups):
                yield file.read_row_group(group, columns, use_threads=False)


def whole_trees(shard: Shard) -> Iterator[pa.Table]:
    """Yields the row groups of `messages`, joined where one ends inside a trace."""
    held: list[pa.Table] = []
    for group in row_groups(shard.get("messages")):
        if held and group["node"][0].as_py() == 0:
            yield pa.concat_tables(held)
            held = []
        held.append(group)
    if held:
        yield pa.concat_tables(held)


def read(shard: Shard, table: str, columns: Sequence[str] | None = None) -> pa.Table:
    """Returns one table of a shard, which is empty if the shard has no file for it."""
    if groups := list(row_groups(shard.get(table), columns)):
        return pa.concat_tables(groups)
    return _empty(table).select(columns) if columns else _empty(table)


@cache
def _empty(table: str) -> pa.Table:
    return to_table(ROW_TYPES[table], [])


def rows(shard: Shard, table: str, columns: Sequence[str] | None = None) -> Iterator[dict[str, Any]]:
    """Yields the rows of one table of a shard as dicts."""
    for group in row_groups(shard.get(table), columns):
        yield from group.to_pylist()


def content_of(files: Mapping[str, Blob]) -> dict[str, str]:
    """Returns each file's hash, which is all that a cache key needs to know of it."""
    return {name: blob.sha256 for name, blob in files.items()}


def weight_of(files: Mapping[str, Blob]) -> int:
    """Returns about how many bytes of logs these files came from."""
    return sum(4 * blob.size + 100 * (blob.rows or 0) for blob in files.values())


def _with_added_columns(parquet: pq.ParquetFile, location: str) -> Any:
    """Returns the file, or a stand-in for it that also has the columns which it lacks."""
    found = parse_path(location)
    row_type = found.row_type if found else None
    if row_type and len(parquet.schema_arrow) < len(schema_of(row_type)):
        return _OlderFile(parquet, schema_of(row_type))
    return parquet


def is_same_or_older(stored: pa.Schema, declared: pa.Schema) -> bool:
    """Tells whether a stored schema is the declared one, or that with some columns missing."""
    return bool(stored.equals(pa.schema(field for field in declared if field.name in stored.names)))


class _OlderFile:
    """A stand-in for the part of `ParquetFile` that tracemill uses. `schema_arrow` is the file's own."""

    def __init__(self, parquet: pq.ParquetFile, declared: pa.Schema) -> None:
        self._parquet, self._declared = parquet, declared
        self.metadata, self.num_row_groups = parquet.metadata, parquet.num_row_groups
        self.schema_arrow = parquet.schema_arrow

    def read_row_group(self, group: int, columns: Sequence[str] | None, **settings: Any) -> pa.Table:
        return self.read_row_groups([group], columns, **settings)

    def read_row_groups(self, groups: Sequence[int], columns: Sequence[str] | None, **settings: Any) -> pa.Table:
        return self._with_null_columns(self._parquet.read_row_groups(groups, columns, **settings), columns)

    def iter_batches(
        self, rows: int, groups: Sequence[int], columns: Sequence[str] | None, **settings: Any
    ) -> Iterator[pa.RecordBatch]:
        for batch in self._parquet.iter_batches(rows, groups, columns, **settings):
            yield self._with_null_columns(batch, columns)

    def _with_null_columns(self, rows: Any, columns: Sequence[str] | None) -> Any:
        # A dotted name asks for one field of a nested column.
        names = self._declared.names if columns is None else list(dict.fromkeys(c.partition(".")[0] for c in columns))
        for field in self._declared:
            if field.name in names and field.name not in rows.schema.names:
                rows = rows.append_column(field, pa.nulls(rows.num_rows, field.type))
        return rows.select(names)

"""Writes Parquet files whose row groups are bounded by bytes."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tracemill.folder.schema.columns import BOOLS, FLOATS, INTS
from tracemill.storage.blobs import Blob, BlobStore

ROW_GROUP_BYTES = 64 << 20
SHARD_BYTES = 256 << 20
# A trace of this size is large enough that each copy of it shows in a process's peak memory.
LARGE_BYTES = 24 << 20

# The columns that people filter on have statistics, and those of them with few values have a dictionary too.
# Everything else is quicker without either.
_FEW_VALUES = frozenset("run_id node_id path role type model agent scope side status".split())
_KEY_COLUMNS = _FEW_VALUES | {"episode_id", "trace_id", "group_id", "task_key", "reward"}
# Measured as the quickest, and as small as any.
_ENCODINGS = {INTS: "BYTE_STREAM_SPLIT", FLOATS: "BYTE_STREAM_SPLIT", BOOLS: "PLAIN"}


class ParquetFile:
    """A Parquet file that is being written. It enters the store only when it is finished."""

    def __init__(self, store: BlobStore, schema: pa.Schema, **settings: Any) -> None:
        self.rows = self.size = 0
        self._store, self._path = store, store.scratch_path()
        keys = [name for name in schema.names if name in _KEY_COLUMNS]
        defaults = {
            "compression": "zstd",
            "compression_level": 1,
            "write_batch_size": 1 << 14,
            "data_page_size": 4 << 20,
            "use_dictionary": [name for name in keys if name in _FEW_VALUES],
            "write_statistics": keys,
            "column_encoding": {f"{f.name}.list.element": _ENCODINGS[f.type] for f in schema if f.type in _ENCODINGS},
        }
        self._writer = pq.ParquetWriter(self._path, schema, **defaults | settings)

    def write(self, table: pa.Table) -> None:
        """Adds a table's rows, as one or more row groups."""
        size = table.nbytes
        for group in _row_groups(table, size):
            self._writer.write_table(group, row_group_size=group.num_rows)
        self.rows += table.num_rows
        self.size += size

    def finish(self) -> Blob:
        """Closes the file and puts it into the store."""
        self._writer.close()
        return self._store.put(self._path, self.rows)


def release_freed(size: int = LARGE_BYTES) -> None:
    """Gives freed memory back to the system if `size` is large, since big buffers cannot reuse scattered room."""
    if size >= LARGE_BYTES:
        pa.system_memory_pool().release_unused()


def interim_file(store: BlobStore, schema: pa.Schema) -> ParquetFile:
    """Opens a file for rows that will be written again, where speed counts for more than size."""
    return ParquetFile(store, schema, compression="lz4", compression_level=None)


def write_table(store: BlobStore, table: pa.Table) -> Blob:
    """Writes a whole table to the store as one file."""
    file = ParquetFile(store, table.schema)
    file.write(table)
    return file.finish()


def _row_groups(table: pa.Table, size: int) -> Iterator[pa.Table]:
    """Halves a table of this many bytes until each part fits a row group or is a single row."""
    if table.num_rows > 1 and size > ROW_GROUP_BYTES:
        for half in (table.slice(0, table.num_rows // 2), table.slice(table.num_rows // 2)):
            yield from _row_groups(half, half.nbytes)
    elif table.num_rows:
        yield table

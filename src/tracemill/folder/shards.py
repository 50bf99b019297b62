"""A shard is one file per table, all with the same number. A trace's rows lie in one shard, in order."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tracemill import storage
from tracemill.errors import TracemillError
from tracemill.folder.older_files import with_added_columns
from tracemill.folder.paths import shard_paths
from tracemill.folder.schema.arrow import to_table
from tracemill.folder.schema.columns import schema_of
from tracemill.folder.schema.tables import TABLES
from tracemill.folder.schema.working import WORKING
from tracemill.storage.blobs import Blob

# A table with no rows in the shard has no entry.
Shard = dict[str, Blob]

ROW_TYPES = TABLES | WORKING


def shards_in(files: Mapping[str, Blob]) -> dict[int, Shard]:
    """The shards among a manifest's files, by number."""
    shards: dict[int, Shard] = {}
    for path, found in shard_paths(files).items():
        if found.is_table and found.number is not None and files[path].rows:
            shards.setdefault(found.number, {})[found.name] = files[path]
    return dict(sorted(shards.items()))


def view_files(files: Mapping[str, Blob], view: str, split: str | None = None) -> dict[str, Blob]:
    prefix = f"data/{view}/{f'{split}-' if split else ''}"
    return {path: blob for path, blob in sorted(files.items()) if path.startswith(prefix)}


@contextmanager
def open_parquet(blob: Blob) -> Iterator[pq.ParquetFile]:
    remote = storage.is_remote(blob.location)
    with storage.open_read(blob.location) if remote else pa.OSFile(blob.location) as file:
        try:
            parquet = pq.ParquetFile(file, pre_buffer=False)
        except pa.ArrowInvalid as error:
            raise TracemillError(f"{blob.location} is damaged ({error}). Build it again with --fresh.") from None
        yield with_added_columns(parquet, blob.location)


def row_groups(blob: Blob | None, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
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
    if groups := list(row_groups(shard.get(table), columns)):
        return pa.concat_tables(groups)
    return to_table(ROW_TYPES[table], []).select(columns or schema_of(ROW_TYPES[table]).names)


def rows(shard: Shard, table: str, columns: Sequence[str] | None = None) -> Iterator[dict[str, Any]]:
    for group in row_groups(shard.get(table), columns):
        yield from group.to_pylist()


def content_of(files: Mapping[str, Blob]) -> dict[str, str]:
    """What a cache key needs to know of some files."""
    return {name: blob.sha256 for name, blob in files.items()}


def weight_of(files: Mapping[str, Blob]) -> int:
    """About how many bytes of logs these files came from."""
    return sum(4 * blob.size + 100 * (blob.rows or 0) for blob in files.values())

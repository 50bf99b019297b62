"""Reads a folder's files as Polars frames, and writes a frame of a view's rows back as Parquet."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tracemill import storage
from tracemill.folder import shards
from tracemill.folder.paths import DECISIONS
from tracemill.folder.schema.columns import JSON_LIST, TEXT, schema_of
from tracemill.folder.schema.views import VIEW_ROWS, Vision
from tracemill.folder.shards import Shard
from tracemill.model.columns import Row
from tracemill.storage.atomic_write import atomic_write
from tracemill.storage.blobs import Blob

_ROWS_AT_ONCE = 1000
_ROWS_IN_FRAME = 50_000
_READING_THREADS = 4


def shard_frame(number: int, shard: Shard, table: str, columns: Sequence[str]) -> pl.DataFrame:
    """Returns columns of one shard's table, with `shard` and `row`, which say where each row lies."""
    return gather({number: shard}, table, columns)


def gather(all_shards: Mapping[int, Shard], table: str, columns: Sequence[str]) -> pl.DataFrame:
    """Returns columns of a table over all shards, with `shard` and `row`."""
    blobs = {number: shard[table] for number, shard in all_shards.items() if table in shard}
    holding = {number: all_shards[number] for number in blobs} or {0: {}}
    read = partial(shards.read, table=table, columns=columns)
    # A file stays open only for the thread that opened it.
    all_stay_open = len(blobs) <= shards.OPEN_FILES and all(map(shards.stays_open, blobs.values()))
    if len(blobs) > _READING_THREADS and not all_stay_open:
        with ThreadPoolExecutor(_READING_THREADS) as threads:
            parts = list(threads.map(read, holding.values()))
    else:
        parts = list(map(read, holding.values()))
    sizes = [part.num_rows for part in parts]
    rows = np.concatenate([np.arange(size, dtype=np.uint32) for size in sizes])
    numbers = np.repeat(np.array(list(holding), np.uint32), sizes)
    return pl.DataFrame(pa.concat_tables(parts).add_column(0, "row", [rows]).append_column("shard", [numbers]))


def frames_of(all_shards: Mapping[int, Shard], table: str, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
    """Yields what `gather` returns in one or more frames of whole shards, so that memory stays bounded."""
    return (gather(some, table, columns) for some in few_at_a_time(all_shards, table))


def few_at_a_time(all_shards: Mapping[int, Shard], table: str) -> Iterator[dict[int, Shard]]:
    """Yields the shards that have a table, in one or more groups that each make a frame of bounded size."""
    some: dict[int, Shard] = {}
    rows = 0
    for number, shard in all_shards.items():
        if rows >= _ROWS_IN_FRAME:
            yield some
            some, rows = {}, 0
        if table in shard:
            some[number] = shard
            rows += shard[table].rows or 0
    yield some


def rows_by_shard(frame: pl.DataFrame, *columns: str) -> dict[int, pl.DataFrame]:
    """Splits such a frame by shard. Each part has `row`, in order, and these columns."""
    if frame.is_empty():
        return {}
    parts = frame.sort("shard", "row").partition_by("shard", as_dict=True)
    return {key[0]: part.select("row", *columns) for key, part in parts.items()}


def scan(files: Iterable[Blob], row_type: type[Row]) -> pl.LazyFrame:
    """Returns files of one row class as a LazyFrame. A column that was added since they were written is null.

    JSON columns become plain strings, since Polars cannot write nested `arrow.json`.
    """
    schema = schema_of(row_type)
    plain = pa.schema(field.with_type(pa.list_(TEXT)) if field.type == JSON_LIST else field for field in schema)
    empty = pl.DataFrame(plain.empty_table())
    locations = [blob.location for blob in files]
    if not locations:
        return empty.lazy()
    frame = pl.scan_parquet(locations, glob=False, hive_partitioning=False, **storage.polars_options(locations[0]))
    stored = frame.collect_schema()
    conversations = [field.name for field in schema if field.type == JSON_LIST and field.name in stored]
    frame = frame.with_columns(pl.col(name).list.eval(pl.element().ext.storage()) for name in conversations)
    if added_since := [pl.lit(None, kind).alias(name) for name, kind in empty.schema.items() if name not in stored]:
        return frame.with_columns(added_since).select(schema.names)
    return frame


def decision_files(files: Mapping[str, Blob]) -> list[Blob]:
    """Returns the files that hold a folder's decisions."""
    return [blob for path, blob in files.items() if path.startswith(f"{DECISIONS}/")]


def save_view(rows: pl.LazyFrame | pl.DataFrame, file: str | os.PathLike[str]) -> int:
    """Writes rows from `Dataset.view` as Parquet whose messages and images `datasets` decodes. Returns their number."""
    frame = rows.lazy()
    names = {field.name for row in VIEW_ROWS.values() for field in schema_of(row) if field.type == JSON_LIST}
    conversations = [name for name, kind in frame.collect_schema().items() if name in names and kind == pl.List(str)]
    has_pictures = frame.collect_schema().get("images") == pl.List(pl.Struct({"bytes": pl.Binary, "path": pl.String}))

    def with_json(batch: pl.DataFrame) -> pa.Table:
        table = batch.to_arrow()
        for name in conversations:
            column = table[name].cast(pa.list_(TEXT)).cast(JSON_LIST)
            table = table.set_column(table.schema.get_field_index(name), name, column)
        if not has_pictures:
            return table
        pictures = schema_of(Vision).field("images")
        table = table.set_column(table.schema.get_field_index("images"), pictures, table["images"].cast(pictures.type))
        return table.replace_schema_metadata(Vision.schema_metadata)

    written, schema = 0, with_json(frame.clear().collect()).schema
    with atomic_write(os.fspath(file)) as stream, pq.ParquetWriter(stream, schema, compression="zstd") as writer:
        for batch in frame.collect_batches(chunk_size=_ROWS_AT_ONCE):
            writer.write_table(with_json(batch))
            written += batch.height
    return written

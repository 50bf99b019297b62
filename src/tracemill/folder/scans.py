"""Parquet files of one row class as a Polars LazyFrame, and a view's rows back as a file."""

import os
from collections.abc import Iterable, Mapping

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tracemill import storage
from tracemill.folder.paths import DECISIONS
from tracemill.folder.schema.columns import JSON_LIST, TEXT, Row, schema_of
from tracemill.folder.view_rows import VIEW_ROWS
from tracemill.storage.atomic_write import atomic_write
from tracemill.storage.blobs import Blob

_ROWS_AT_ONCE = 1000


def scan(files: Iterable[Blob], row_type: type[Row]) -> pl.LazyFrame:
    """JSON columns become plain strings, since Polars cannot write nested `arrow.json`."""
    schema = schema_of(row_type)
    plain = pa.schema(field.with_type(pa.list_(TEXT)) if field.type == JSON_LIST else field for field in schema)
    empty = pl.DataFrame(plain.empty_table())
    if not (locations := [blob.location for blob in files]):
        return empty.lazy()
    frame = pl.scan_parquet(locations, glob=False, hive_partitioning=False, **storage.polars_options(locations[0]))
    stored = frame.collect_schema()
    conversations = [field.name for field in schema if field.type == JSON_LIST and field.name in stored]
    frame = frame.with_columns(pl.col(name).list.eval(pl.element().ext.storage()) for name in conversations)
    if added_since := [pl.lit(None, kind).alias(name) for name, kind in empty.schema.items() if name not in stored]:
        return frame.with_columns(added_since).select(schema.names)
    return frame


def decision_files(files: Mapping[str, Blob]) -> list[Blob]:
    return [blob for path, blob in files.items() if path.startswith(f"{DECISIONS}/")]


def save_view(rows: pl.LazyFrame | pl.DataFrame, file: str | os.PathLike[str]) -> int:
    """Write rows from `Dataset.view` as Parquet whose messages `datasets` decodes, and give their number."""
    frame = rows.lazy()
    names = {field.name for row in VIEW_ROWS.values() for field in schema_of(row) if field.type == JSON_LIST}
    conversations = [name for name, kind in frame.collect_schema().items() if name in names and kind == pl.List(str)]

    def with_json(batch: pl.DataFrame) -> pa.Table:
        table = batch.to_arrow()
        for name in conversations:
            column = table[name].cast(pa.list_(TEXT)).cast(JSON_LIST)
            table = table.set_column(table.schema.get_field_index(name), name, column)
        return table

    written, schema = 0, with_json(frame.clear().collect()).schema
    with atomic_write(os.fspath(file)) as stream, pq.ParquetWriter(stream, schema, compression="zstd") as writer:
        for batch in frame.collect_batches(chunk_size=_ROWS_AT_ONCE):
            writer.write_table(with_json(batch))
            written += batch.height
    return written

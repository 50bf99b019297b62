"""Columns of many shards as one Polars frame."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl
import pyarrow as pa

from tracemill.folder import shards
from tracemill.folder.shards import Shard


def shard_frame(number: int, shard: Shard, table: str, columns: Sequence[str]) -> pl.DataFrame:
    """With `shard` and `row`, which say where each row lies."""
    frame = pl.DataFrame(shards.read(shard, table, columns))
    return frame.with_row_index("row").with_columns(shard=pl.lit(number, pl.UInt32))


def gather(all_shards: Mapping[int, Shard], table: str, columns: Sequence[str]) -> pl.DataFrame:
    """As `shard_frame`, for all shards."""
    holding = {number: shard for number, shard in all_shards.items() if table in shard} or {0: {}}
    parts = [shards.read(shard, table, columns) for shard in holding.values()]
    sizes = [part.num_rows for part in parts]
    rows = np.concatenate([np.arange(size, dtype=np.uint32) for size in sizes])
    numbers = np.repeat(np.array(list(holding), np.uint32), sizes)
    return pl.DataFrame(pa.concat_tables(parts)).select(pl.Series("row", rows), pl.all(), pl.Series("shard", numbers))


def rows_by_shard(frame: pl.DataFrame, *columns: str) -> dict[int, pl.DataFrame]:
    parts = frame.sort("shard", "row").partition_by("shard", as_dict=True)
    return {key[0]: part.select("row", *columns) for key, part in parts.items()}

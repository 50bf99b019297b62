"""Columns of many shards as one Polars frame."""

from collections.abc import Mapping, Sequence

import polars as pl

from tracemill import shards
from tracemill.shards import Shard


def shard_frame(number: int, shard: Shard, table: str, columns: Sequence[str]) -> pl.DataFrame:
    """With `shard` and `row`, which say where each row lies."""
    frame = pl.DataFrame(shards.read(shard, table, columns))
    return frame.with_row_index("row").with_columns(shard=pl.lit(number, pl.UInt32))


def gather(all_shards: Mapping[int, Shard], table: str, columns: Sequence[str]) -> pl.DataFrame:
    frames = [shard_frame(number, shard, table, columns) for number, shard in all_shards.items() if table in shard]
    return pl.concat(frames) if frames else shard_frame(0, {}, table, columns)


def rows_by_shard(frame: pl.DataFrame, *columns: str) -> dict[int, pl.DataFrame]:
    parts = frame.sort("shard", "row").partition_by("shard", as_dict=True)
    return {key[0]: part.select("row", *columns) for key, part in parts.items()}

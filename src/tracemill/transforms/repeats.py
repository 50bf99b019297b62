"""Find the runs, episodes and traces that were logged more than once, and which copy of each stays."""

from collections.abc import Mapping
from typing import NamedTuple

import polars as pl
from polars import col

from tracemill.folder.frames import gather
from tracemill.folder.shards import Shard

_PLACE = ["shard", "row"]


class Repeats(NamedTuple):
    """The `shard` and `row` of each copy that goes."""

    runs: pl.DataFrame
    # Also `path`, and `contributes`: whether some trace of that record stays.
    episodes: pl.DataFrame
    traces: pl.DataFrame


def find_repeats(shards: Mapping[int, Shard]) -> Repeats:
    runs = gather(shards, "runs", ["run_id", "model"])
    runs = runs.sort(col("model").is_null(), *_PLACE).filter(~col("run_id").is_first_distinct())
    traces, episodes = gather(shards, "traces", ["trace_id"]), gather(shards, "episodes", ["episode_id"])
    if traces["trace_id"].n_unique() == traces.height and episodes["episode_id"].n_unique() == episodes.height:
        return Repeats(runs, episodes.clear().with_columns(path=pl.lit(""), contributes=False), traces.clear())

    episodes = gather(shards, "episodes", ["episode_id", "path"]).with_columns(
        is_last=col("episode_id").is_last_distinct()
    )
    placements = gather(shards, "placements", ["episode_row", "richness", "replaceable"]).drop(_PLACE)
    traces = traces.hstack(placements).with_columns(col("episode_row").cast(episodes["row"].dtype))
    record = ["shard", "episode_row"]
    traces = traces.join(episodes, left_on=record, right_on=_PLACE, validate="m:1")
    last_has_it = col("is_last").any().over("trace_id")
    superseded = col("replaceable") & ~col("is_last") & ~last_has_it
    # The richest copy wins, and of equally rich ones the last.
    traces = traces.sort("richness", *_PLACE).with_columns(stays=col("trace_id").is_last_distinct() & ~superseded)

    kept = traces.group_by(record).agg(kept=col("stays").sum())
    episodes = episodes.join(kept, left_on=_PLACE, right_on=record, how="left", validate="1:1")
    # `kept` is null for a record that never had traces, and 0 for one that lost them all.
    episodes = episodes.sort(col("kept").fill_null(0), *_PLACE).filter(
        ~col("episode_id").is_last_distinct() | col("kept").eq_missing(0)
    )
    return Repeats(runs, episodes.with_columns(contributes=col("kept").fill_null(0) > 0), traces.filter(~col("stays")))

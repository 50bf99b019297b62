"""Finds the runs, episodes and traces that were logged more than once, and decides which copy of each stays."""

from collections.abc import Mapping
from typing import NamedTuple

import polars as pl
from polars import col

from tracemill.folder.frames import gather
from tracemill.folder.shards import Shard

_PLACE = ["shard", "row"]
_KEYS = {"runs": "run_id", "episodes": "episode_id", "traces": "trace_id"}


class Repeats(NamedTuple):
    """The `shard` and `row` of each copy that goes."""

    runs: pl.DataFrame
    # Also `path`, and `contributes`: whether some trace of that record stays.
    episodes: pl.DataFrame
    traces: pl.DataFrame
    # Of a run that several origins have.
    events: pl.DataFrame
    ideas: pl.DataFrame
    timings: pl.DataFrame


_NO_ROWS = pl.DataFrame(schema={"shard": pl.UInt32, "row": pl.UInt32, "path": pl.String, "contributes": pl.Boolean})
_NO_REPEATS = Repeats(*[_NO_ROWS] * len(Repeats._fields))


def find_repeats(shards: Mapping[int, Shard], origins: Mapping[int, int]) -> Repeats:
    """Returns the copies that go. `origins` numbers the shards by their built folder, and is empty if none has one."""
    if not origins and all(_is_unique(shards, table, key) for table, key in _KEYS.items()):
        return _NO_REPEATS
    origin = col("shard").replace_strict(origins, return_dtype=pl.Int32) if origins else pl.lit(0)
    if origins:
        lesser, homes = _lesser_copies(shards, origin)
    else:
        lesser, homes = rows_of_runs({}), gather(shards, "ideas", ["run_id"]).unique("run_id", keep="first")
    # Where a run's ideas stay, its row and its traces should too, since views read one shard at a time.
    homes = homes.select("run_id", "shard", at_home=True)

    runs = gather(shards, "runs", ["run_id", "model"]).join(homes, on=["run_id", "shard"], how="left")
    runs = runs.sort(col("at_home").is_null(), col("model").is_null(), *_PLACE)
    runs = runs.filter(~col("run_id").is_first_distinct())
    episodes, traces = _repeated_episodes_and_traces(shards, origin, homes)
    return Repeats(runs, episodes, traces, **lesser)


def _is_unique(shards: Mapping[int, Shard], table: str, key: str) -> bool:
    if sum(shard[table].rows or 0 for shard in shards.values() if table in shard) < 2:
        return True
    values = gather(shards, table, [key])[key]
    return values.n_unique() == len(values)


def _lesser_copies(shards: Mapping[int, Shard], origin: pl.Expr) -> tuple[dict[str, pl.DataFrame], pl.DataFrame]:
    """Returns the events, ideas and timings of runs that go, and the shard in which each run's ideas stay."""
    of_runs = {table: rows.with_columns(origin=origin) for table, rows in rows_of_runs(shards).items()}
    # A run's timings come from another file than its ideas and events, so each may be fullest in another origin.
    fullest = dict.fromkeys(["events", "ideas"], _fullest(of_runs["events"], of_runs["ideas"]))
    fullest["timings"] = _fullest(of_runs["timings"])
    lesser = {table: rows.join(fullest[table], on=["run_id", "origin"], how="anti") for table, rows in of_runs.items()}
    return lesser, fullest["ideas"]


def _fullest(*tables: pl.DataFrame) -> pl.DataFrame:
    """Returns for each run the origin that has most of these rows, and its first shard."""
    sizes = pl.concat(tables).group_by("run_id", "origin").agg(pl.len(), col("shard").min())
    return sizes.sort("len", "origin").unique("run_id", keep="last")


def _repeated_episodes_and_traces(
    shards: Mapping[int, Shard], origin: pl.Expr, homes: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Returns the episodes and the traces that go. `homes` has the shard in which each run's ideas stay."""
    if _is_unique(shards, "traces", "trace_id") and _is_unique(shards, "episodes", "episode_id"):
        return _NO_ROWS, _NO_ROWS

    # A record supersedes only those of its own origin: a built folder may hold just a part of the episode.
    episodes = gather(shards, "episodes", ["episode_id", "path"]).with_columns(origin=origin)
    episodes = episodes.with_columns(is_last=pl.struct("episode_id", "origin").is_last_distinct())
    placements = gather(shards, "placements", ["episode_row", "richness", "replaceable"]).drop(_PLACE)
    traces = gather(shards, "traces", ["trace_id", "run_id", "held_out"]).hstack(placements)
    traces = traces.with_columns(col("episode_row").cast(episodes["row"].dtype))
    record = ["shard", "episode_row"]
    traces = traces.join(episodes, left_on=record, right_on=_PLACE, how="left", validate="m:1")
    traces = traces.join(homes, on=["run_id", "shard"], how="left")
    last_has_it = col("is_last").any().over("trace_id", "origin")
    superseded = col("replaceable") & ~col("is_last") & ~last_has_it
    # The richest copy wins. Of equally rich ones, one that is held out wins, and then the last.
    traces = traces.sort("richness", col("held_out").is_not_null(), col("at_home").is_not_null(), *_PLACE)
    traces = traces.with_columns(stays=col("trace_id").is_last_distinct() & ~superseded)

    kept = traces.group_by(record).agg(kept=col("stays").sum())
    episodes = episodes.join(kept, left_on=_PLACE, right_on=record, how="left", validate="1:1")
    # `kept` is null for a record that never had traces, and 0 for one that lost them all.
    episodes = episodes.sort(col("kept").fill_null(0), *_PLACE)
    episodes = episodes.filter(~col("episode_id").is_last_distinct() | col("kept").eq_missing(0))
    return episodes.with_columns(contributes=col("kept").fill_null(0) > 0), traces.filter(~col("stays"))


def rows_of_runs(shards: Mapping[int, Shard]) -> dict[str, pl.DataFrame]:
    """Returns the `run_id`, `shard` and `row` of the events, ideas and timings that belong to no trace."""
    timings = gather(shards, "timings", ["run_id", "trace_id"]).filter(col("trace_id").is_null()).drop("trace_id")
    return {table: gather(shards, table, ["run_id"]) for table in ("events", "ideas")} | {"timings": timings}

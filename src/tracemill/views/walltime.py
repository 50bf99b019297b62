"""Sums up the timings of wall-time runs, and writes them as walltime_summary.csv."""

import csv
import io
from collections.abc import Iterable
from typing import NamedTuple

import polars as pl
from polars import col

from tracemill.folder import shards
from tracemill.folder.shards import Shard
from tracemill.model.escaping import for_csv
from tracemill.views.exports.target import ExportTarget

_FIRST_SIDES = ["prey", "predator"]
# The scopes that are summed up, as the columns of the summary abbreviate them.
_SCOPES = {"evaluation": "eval", "generation": "gen"}
# Whole nanoseconds add up to the same total in any order, and so for any number of threads.
_NANOSECONDS = (col("wall_seconds") * 1e9).round().cast(pl.Int128, strict=False)
TOTAL_SECONDS = _NANOSECONDS.sum().cast(pl.Float64) / 1e9
# From the first start to the last end, so that work done side by side counts once. Null unless every start is known.
ELAPSED_SECONDS = pl.when(col("started_at").null_count() == 0).then(
    (col("started_at") + col("wall_seconds")).max() - col("started_at").min()
)


class RunTimes(NamedTuple):
    """The summed timings of one run."""

    seed: int
    path: str
    # Mean seconds, by scope and side.
    means: dict[tuple[str, str], float]
    total: float | None
    # How many rows name each size of pool.
    workers: dict[int, int]
    evaluations: int
    generations: int

    @property
    def usual_workers(self) -> int | None:
        """The commonest size of pool, and the smallest of those that tie."""
        return min(self.workers, key=lambda size: (-self.workers[size], size), default=None)


def run_times(all_shards: Iterable[Shard]) -> list[RunTimes]:
    """Returns the times of all wall-time runs, ordered by seed and then by path."""
    return sorted((run for shard in all_shards for run in _in_shard(shard)), key=lambda run: (run.seed, run.path))


def sides_of(runs: Iterable[RunTimes]) -> list[str]:
    """Returns the sides to show. Prey and predator come first, unless the runs have only other sides."""
    found = {side for run in runs for _, side in run.means}
    others = sorted(found.difference(_FIRST_SIDES))
    has_only_others = found and found.isdisjoint(_FIRST_SIDES)
    return others if has_only_others else _FIRST_SIDES + others


def _in_shard(shard: Shard) -> Iterable[RunTimes]:
    runs = [
        run for run in shards.rows(shard, "runs", ["run_id", "format", "seed", "path"]) if run["format"] == "walltime"
    ]
    if not runs:
        return
    timings = pl.DataFrame(shards.read(shard, "timings")).with_columns(col("side").fill_null("unnamed"))
    sums = (
        timings.filter(col("scope").is_in(list(_SCOPES)))
        .group_by("run_id", "scope", "side")
        .agg(seconds=TOTAL_SECONDS, rows=pl.len())
        .sort("run_id", "scope", "side")
        .rows_by_key("run_id")
    )
    pools = timings.drop_nulls("parallel_workers").group_by("run_id", "parallel_workers").len().rows_by_key("run_id")
    for run in runs:
        parts = sums.get(run["run_id"], [])
        generations = [seconds for scope, _, seconds, _ in parts if scope == "generation"]
        yield RunTimes(
            seed=-1 if run["seed"] is None else run["seed"],
            path=run["path"],
            means={(scope, side): seconds / rows for scope, side, seconds, rows in parts},
            total=sum(generations) if generations else None,
            workers=dict(sorted(pools.get(run["run_id"], []))),
            evaluations=sum(rows for scope, _, _, rows in parts if scope == "evaluation"),
            generations=sum(rows for scope, _, _, rows in parts if scope == "generation"),
        )


def write_summary(target: ExportTarget) -> None:
    """Writes walltime_summary.csv, with one row for each run."""

    def seconds(value: float | None) -> str:
        return "" if value is None else f"{value:.6f}"

    runs = run_times(target.shards.values())
    means = [(scope, side) for scope in _SCOPES for side in sides_of(runs)]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    mean_names = [f"mean_{_SCOPES[scope]}_wall_seconds_{side}" for scope, side in means]
    writer.writerow(
        ["seed", *mean_names, "total_run_wall_seconds", "parallel_workers_used", "n_eval_rows", "n_gen_rows", "run"]
    )
    for run in runs:
        times = [seconds(value) for value in (*map(run.means.get, means), run.total)]
        writer.writerow(
            [run.seed, *times, run.usual_workers or "N/A", run.evaluations, run.generations, for_csv(run.path)]
        )
    target.stream.write(text.getvalue().encode())
    target.rows = len(runs)

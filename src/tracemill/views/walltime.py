"""Works out elapsed and summed time, and writes the timings of wall-time runs as walltime_summary.csv."""

import csv
import io
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import polars as pl
from polars import col

from tracemill.folder.frames import gather, shard_frame
from tracemill.folder.shards import Shard
from tracemill.model.escaping import for_csv
from tracemill.views.exports.target import ExportTarget

_FIRST_SIDES = ["prey", "predator"]
# The scopes that are summed up, as the columns of the summary abbreviate them.
_SCOPES = {"evaluation": "eval", "generation": "gen"}
# Whole nanoseconds add up to the same total in any order, and so for any number of threads.
_NANOSECONDS = (col("wall_seconds") * 1e9).round().cast(pl.Int128, strict=False)
TOTAL_SECONDS = _NANOSECONDS.sum().cast(pl.Float64) / 1e9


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


def time_by_phase(all_shards: Mapping[int, Shard]) -> pl.DataFrame:
    """Returns the `elapsed` and `summed` seconds of each run's `scope`, and of the whole run under a null scope.

    Elapsed time counts spans that overlap once, and is null unless each has a start. That of a run goes from its first
    start to its last end, and `untimed` is the part of it that no span covers. A run's sum leaves out nested spans.
    """
    key = ["run_id", "scope"]
    stretches, sums = [], []
    for number, shard in _with_timings(all_shards).items():
        spans = shard_frame(number, shard, "timings", [*key, "nested", "started_at", "wall_seconds"])
        # A nested span with no start lies within the others, so the run's clock does not need it.
        of_runs = spans.filter(~col("nested") | col("started_at").is_not_null()).with_columns(
            scope=pl.lit(None, pl.String), counted=~col("nested")
        )
        spans = pl.concat([spans.with_columns(counted=True), of_runs])
        sums.append(
            spans.group_by(key).agg(
                nanoseconds=_NANOSECONDS.filter("counted").sum(),
                counted=col("counted").any(),
                has_starts=col("started_at").null_count() == 0,
            )
        )
        ends = spans.select(*key, start="started_at", end=col("started_at") + col("wall_seconds"))
        stretches.append(_joined(ends.drop_nulls("start"), key))
    length = ((col("end") - col("start")) * 1e6).round().sum() / 1e6
    clocks = (
        _joined(pl.concat(stretches), key)
        .group_by(key)
        .agg(covered=length, whole=col("end").max() - col("start").min())
    )
    totals = pl.concat(sums).group_by(key).agg(col("nanoseconds").sum(), col("counted").any(), col("has_starts").all())
    is_run = col("scope").is_null()
    return (
        totals.join(clocks, on=key, how="left", nulls_equal=True)
        .select(
            *key,
            elapsed=pl.when("has_starts").then(pl.when(is_run).then("whole").otherwise("covered")),
            untimed=pl.when("has_starts", is_run).then((col("whole") - col("covered")).clip(0)),
            summed=pl.when("counted").then(col("nanoseconds").cast(pl.Float64) / 1e9),
        )
        .sort(key)
    )


def _with_timings(all_shards: Mapping[int, Shard]) -> dict[int, Shard]:
    """Returns the shards that hold timings, or else one empty shard, so that a frame of them has its columns."""
    return {number: shard for number, shard in all_shards.items() if "timings" in shard} or {0: {}}


def _joined(spans: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    """Joins the spans of each key that overlap or touch."""
    follows_gap = (col("start") > col("end").cum_max().shift()).fill_null(False)
    numbered = spans.sort("start").with_columns(stretch=follows_gap.cum_sum().over(key))
    return numbered.group_by(*key, "stretch").agg(col("start").min(), col("end").max()).drop("stretch")


def run_times(all_shards: Mapping[int, Shard]) -> list[RunTimes]:
    """Returns the times of the runs that timed evaluations or generations, ordered by seed and then by path."""
    runs = gather(all_shards, "runs", ["run_id", "format", "seed", "path"])
    if "walltime" not in runs["format"].to_list() and not any("timings" in shard for shard in all_shards.values()):
        return []
    columns = ["run_id", "trace_id", "scope", "side", "parallel_workers", "wall_seconds"]
    parts = (shard_frame(number, shard, "timings", columns) for number, shard in _with_timings(all_shards).items())
    timings = pl.concat(part.filter(col("trace_id").is_null()) for part in parts).with_columns(
        col("side").fill_null("unnamed")
    )
    # A training run's own spans, such as its updates, have no column in this summary.
    summed_up = timings.filter(col("scope").is_in(list(_SCOPES)))["run_id"]
    runs = runs.filter((col("format") == "walltime") | col("run_id").is_in(summed_up.implode()))
    return sorted(_times_of(runs, timings), key=lambda run: (run.seed, run.path))


def sides_of(runs: Iterable[RunTimes]) -> list[str]:
    """Returns the sides to show. Prey and predator come first, unless the runs have only other sides."""
    found = {side for run in runs for _, side in run.means}
    others = sorted(found.difference(_FIRST_SIDES))
    has_only_others = found and found.isdisjoint(_FIRST_SIDES)
    return others if has_only_others else _FIRST_SIDES + others


def _times_of(runs: pl.DataFrame, timings: pl.DataFrame) -> Iterable[RunTimes]:
    sums = (
        timings.filter(col("scope").is_in(list(_SCOPES)))
        .group_by("run_id", "scope", "side")
        .agg(seconds=TOTAL_SECONDS, rows=pl.len())
        .sort("run_id", "scope", "side")
        .rows_by_key("run_id")
    )
    pools = timings.drop_nulls("parallel_workers").group_by("run_id", "parallel_workers").len().rows_by_key("run_id")
    for run in runs.iter_rows(named=True):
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

    runs = run_times(target.shards)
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

"""Plots where the time went."""

from collections.abc import Sequence
from typing import Any

import polars as pl
from polars import col

from tracemill.explore.plots.charts import BLUE, GREEN, GREY, Chart, bars, chart, label
from tracemill.views.walltime import TOTAL_SECONDS

_BARS = 10
_RUNS_BY_PHASE = 6
# Each unit, the seconds from which it is used, and its length in seconds.
_UNITS = (("d", 172_800, 86_400), ("h", 7200, 3600), ("min", 120, 60), ("s", 1, 1))


def time_charts(timings: pl.LazyFrame, runs: pl.DataFrame) -> list[Chart]:
    """Returns plots of elapsed time by run and phase, and of summed time by phase, side and worker count."""
    spans = (
        timings.group_by("scope", "nested", "side", "parallel_workers")
        .agg(TOTAL_SECONDS.alias("wall_seconds"), spans=pl.len())
        .collect()
    )
    if spans.is_empty():
        return []
    outer = spans.filter(~col("nested"))
    phases = _totals(spans, "scope", "nested")
    charts = [
        *_elapsed_charts(runs),
        _time_bars(
            "Summed, by phase",
            "Not a clock's time: spans that overlap each count in full. Grey lies inside blue.",
            [(label(scope), seconds, GREY if nested else BLUE) for scope, nested, seconds in phases],
        ),
    ]
    if outer["side"].count():
        sides = [(label(side or "not recorded"), seconds, BLUE) for side, seconds in _totals(outer, "side")]
        charts.append(_time_bars("Summed, by side", "The population or agent that spent the time.", sides))
    if outer["parallel_workers"].count():
        pools = [(_pool_label(size), seconds, BLUE) for size, seconds in _totals(outer, "parallel_workers")]
        charts.append(_time_bars("Summed, by worker count", "Time spent under each size of pool.", pools))
    if means := _evaluation_means(spans):
        charts.append(_time_bars("Mean evaluation", "In a pool, a batch's time is divided among its members.", means))
    return charts


def duration(seconds: float | None) -> str:
    """Writes seconds in a unit that suits them, as in `3.5 h`."""
    if seconds is None:
        return "–"
    for unit, least, length in _UNITS:
        if seconds >= least:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds * 1000:.3g} ms"


def _elapsed_charts(runs: pl.DataFrame) -> list[Chart]:
    """Returns plots of where the largest runs' elapsed time went, and of that of all runs if there are several."""
    charts = []
    for run in runs.drop_nulls("phases").head(_RUNS_BY_PHASE).iter_rows(named=True):
        rows = [(label(phase["scope"]), phase["elapsed"], GREEN) for phase in run["phases"]]
        if run["untimed"]:
            rows.append(("nothing timed", run["untimed"], GREY))
        whole = "" if run["elapsed"] is None else f"{duration(run['elapsed'])} in all. "
        caption = f"{whole}A phase's spans count once where they overlap. Two phases may run at once."
        rows.sort(key=lambda row: (-row[1], row[0]))
        charts.append(_time_bars(f"Elapsed in {label(run['name'], 40)}", caption, rows))
    known = runs.drop_nulls("elapsed").sort("elapsed", descending=True, maintain_order=True)
    rows = [(label(name), seconds, GREEN) for name, seconds in known.select("name", "elapsed").rows()]
    if len(rows) > 1:
        charts.append(_time_bars("Elapsed, by run", "From first start to last end, where logged.", rows))
    return charts


def _totals(spans: pl.DataFrame, *keys: str) -> list[tuple[Any, ...]]:
    """Returns the summed seconds for each value of the keys, the largest first."""
    totals = spans.group_by(keys).agg(TOTAL_SECONDS.alias("seconds"))
    return totals.sort(-col("seconds"), *keys).rows()


def _pool_label(size: int | None) -> str:
    if size is None:
        return "not recorded"
    return "1 worker" if size == 1 else f"{size} workers"


def _evaluation_means(spans: pl.DataFrame) -> list[tuple[str, float, str]]:
    """Returns a bar for the mean time of an evaluation, for each side and size of pool."""
    means = (
        spans.filter(col("scope") == "evaluation")
        .drop_nulls("parallel_workers")
        .group_by("side", "parallel_workers")
        .agg(mean=TOTAL_SECONDS / col("spans").sum())
        .sort("side", "parallel_workers")
    )
    return [(f"{label(side or 'no side', 9)}, {_pool_label(size)}", mean, BLUE) for side, size, mean in means.rows()]


def _time_bars(title: str, caption: str, rows: Sequence[tuple[str, float, str]]) -> Chart:
    """Plots the first of these rows, each of which is a name, seconds and a colour."""
    names, seconds, colours = zip(*rows[:_BARS], strict=True)
    if len(rows) > _BARS:
        caption += f" The first {_BARS} of {len(rows):,}."
    return chart(title, caption, lambda axes: bars(axes, names, seconds, list(map(duration, seconds)), list(colours)))

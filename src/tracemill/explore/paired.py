"""Compares the rewards of two sets of rollouts task by task, so that a hard task weighs the same on both sides."""

import math
from collections.abc import Iterable
from itertools import combinations, islice
from statistics import NormalDist
from typing import Any

import polars as pl
from polars import col

from tracemill.explore.statistics import USABLE

# The columns of `traces` that `compare` reads.
COLUMNS = list(dict.fromkeys(["task_key", "reward", *USABLE.meta.root_names()]))
_COUNTS = USABLE & col("task_key").is_not_null() & col("reward").is_finite()
_RESULT = {"tasks": pl.Int64} | dict.fromkeys(["mean_a", "mean_b", "difference", "low", "high"], pl.Float64)
_MOST_RUNS, _MOST_PAIRS = 12, 10


def compare(a: Iterable[pl.DataFrame], b: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Returns one row over the tasks that both sides have. Each side is its traces, in any number of pieces."""
    return pl.DataFrame([_paired(_task_means(a), _task_means(b))], _RESULT)


def usual_comparisons(traces: pl.LazyFrame, runs: pl.DataFrame) -> list[dict[str, Any]]:
    """Compares each run's first and last evaluation, and then the runs that share tasks.

    `runs` is the result of `run_totals`. Each entry has the columns of `compare`, and names its sides in `a` and `b`.
    """
    scored = runs.filter(col("scored") > 0).sort("scored", descending=True, maintain_order=True).head(_MOST_RUNS)
    names = dict(scored.select("run_id", "name").sort("name", "run_id").iter_rows())
    counted = traces.filter(_COUNTS, col("run_id").is_in(list(names)))
    # Only evaluations are told apart by step.
    evaluation = pl.when(col("phase") == "eval").then("step")
    sums = counted.group_by("run_id", "task_key", evaluation.alias("step")).agg(total=col("reward").sum(), n=pl.len())
    by_run = sums.collect().partition_by("run_id", as_dict=True)

    within, sides = [], []
    for run_id, name in names.items():
        if (own := by_run.get((run_id,))) is None:
            continue
        steps = own["step"].drop_nulls().unique().sort()
        ends = [
            (f"{name}, evaluation at step {step}", _means(own.filter(step=step))) for step in (*steps[:1], *steps[-1:])
        ]
        if len(steps) > 1:
            within.append((ends[0], ends[1]))
        # A run stands for the policy that it ended with, if that was evaluated.
        sides.append(ends[1] if ends else (f"{name}, all rollouts", _means(own)))

    def shared(pairs: Iterable[tuple[tuple[str, pl.DataFrame], ...]]) -> Iterable[dict[str, Any]]:
        found = (dict[str, Any](a=a, b=b) | _paired(of_a, of_b) for (a, of_a), (b, of_b) in pairs)
        return (entry for entry in found if entry["tasks"] > 1)

    return [*shared(within), *islice(shared(combinations(sides, 2)), _MOST_PAIRS)]


def _task_means(pieces: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Returns the mean reward of each task."""
    sums = [pl.DataFrame(schema={"task_key": pl.String, "total": pl.Float64, "n": pl.UInt32})]
    for traces in pieces:
        counted = traces.filter(_COUNTS).with_columns(col("task_key").cast(pl.String))
        sums.append(counted.group_by("task_key").agg(total=col("reward").sum(), n=pl.len()))
    return _means(pl.concat(sums, how="vertical_relaxed"))


def _means(sums: pl.DataFrame) -> pl.DataFrame:
    """Returns the mean reward of each task, from partial sums and counts."""
    return sums.group_by("task_key").agg(mean=col("total").sum() / col("n").sum())


def _paired(a: pl.DataFrame, b: pl.DataFrame) -> dict[str, Any]:
    """Returns the means and the paired t interval of their difference. One task gives no interval."""
    both = a.join(b, on="task_key", suffix="_b").sort("task_key")
    found: dict[str, Any] = dict.fromkeys(_RESULT) | {"tasks": both.height}
    if both.is_empty():
        return found
    of_a, of_b = both["mean"].to_numpy(), both["mean_b"].to_numpy()
    difference = float((of_b - of_a).mean())
    found |= {"mean_a": float(of_a.mean()), "mean_b": float(of_b.mean()), "difference": difference}
    if both.height > 1:
        margin = _t_quantile(both.height - 1) * float((of_b - of_a).std(ddof=1)) / math.sqrt(both.height)
        found |= {"low": difference - margin, "high": difference + margin}
    return found


def _t_quantile(degrees: int) -> float:
    """Returns the 97.5% point of Student's t, to three digits or more."""
    if degrees < 4:
        return (12.7062, 4.3027, 3.1824)[degrees - 1]
    # The Cornish-Fisher expansion around the normal distribution.
    z = NormalDist().inv_cdf(0.975)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return float(z + sum(term / degrees**power for power, term in enumerate(terms, 1)))

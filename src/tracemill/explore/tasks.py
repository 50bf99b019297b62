"""How often each run solved each task."""

from collections.abc import Iterable

import polars as pl
from polars import col

from tracemill.errors import UsageError
from tracemill.options.building import ROUNDING
from tracemill.pipeline.selection.filters import UNUSABLE

# Full marks, with or without a bonus for format on top.
PASS_THRESHOLD = 1.0
USUAL_K = (1, 2, 4, 8, 16)


def by_task(traces: pl.LazyFrame, threshold: float, k: int | Iterable[int]) -> pl.LazyFrame:
    sizes = list(dict.fromkeys(k)) if isinstance(k, Iterable) else [k]
    if not all(type(size) is int and size > 0 for size in sizes):
        raise UsageError(f"`k` must be whole numbers from 1, not {k!r:.60}")
    passed = col("reward") >= threshold - ROUNDING * abs(threshold)
    return (
        traces.filter(UNUSABLE.is_null())
        .drop_nulls("task_key")
        .group_by("run_id", "task_key")
        .agg(
            rollouts=col("episode_id").n_unique(),
            mean_reward=col("reward").mean(),
            pass_rate=passed.mean(),
            scored=col("reward").count().cast(pl.Int64),
            passed=passed.sum().cast(pl.Int64),
        )
        .with_columns(_pass_at(size).alias(f"pass_at_{size}") for size in sizes)
        .sort("run_id", "task_key")
    )


def _pass_at(k: int) -> pl.Expr:
    """The chance that k of the scored rollouts, drawn without replacement, include one that passed."""
    failed = col("scored") - col("passed")
    misses = [(failed - drawn).clip(0) / (col("scored") - drawn) for drawn in range(k)]
    return pl.when(col("scored") >= k).then(1 - pl.fold(pl.lit(1.0), lambda chance, miss: chance * miss, misses))

"""One row of totals for each run."""

import polars as pl
from polars import col

from tracemill.explore.dataset import Dataset
from tracemill.explore.plots.charts import drawable
from tracemill.folder.schema.columns import schema_of
from tracemill.folder.schema.tables import TABLES
from tracemill.pipeline.select.filters import UNUSABLE
from tracemill.views.walltime import ELAPSED_SECONDS, TOTAL_SECONDS

USABLE = UNUSABLE.is_null()
# The reward of a judge or of a failed rollout says nothing about the policy.
POLICY_REWARD = pl.when(USABLE).then(drawable("reward"))


def table_or_empty(dataset: Dataset, name: str) -> pl.LazyFrame:
    """A release may lack any table, and the report then leaves out what would be drawn from it."""
    if name in dataset.tables:
        return dataset.table(name)
    return pl.DataFrame(schema_of(TABLES[name]).empty_table()).lazy()


def run_totals(dataset: Dataset) -> pl.DataFrame:
    """The largest runs come first."""
    traces = (
        table_or_empty(dataset, "traces")
        .with_columns(reward=POLICY_REWARD)
        .group_by("run_id")
        .agg(
            traces=pl.len(),
            usable=USABLE.sum(),
            scored=col("reward").count(),
            steps=col("step").drop_nulls().n_unique(),
            mean_reward=col("reward").mean(),
            with_tokens=col("output_tokens").count(),
            output_tokens=col("output_tokens").cast(pl.Float64).sum(),
        )
    )
    ideas = table_or_empty(dataset, "ideas").group_by("run_id").agg(ideas=pl.len(), best_gain=col("gain").max())
    spans = table_or_empty(dataset, "timings").filter(~col("nested"))
    times = spans.group_by("run_id").agg(seconds=TOTAL_SECONDS, elapsed=ELAPSED_SECONDS)
    return (
        table_or_empty(dataset, "runs")
        .select("run_id", "format", "path", "model", "metric_direction", "baseline_score", "name")
        .join(traces, on="run_id", how="left", maintain_order="left")
        .join(ideas, on="run_id", how="left", maintain_order="left")
        .join(times, on="run_id", how="left", maintain_order="left")
        .with_columns(
            col("traces", "usable", "scored", "steps", "ideas").fill_null(0),
            name=pl.coalesce("name", "path", "run_id"),
            output_tokens=pl.when(col("with_tokens") > 0).then("output_tokens"),
        )
        .sort("traces", "ideas", descending=True, maintain_order=True)
        .collect()
    )

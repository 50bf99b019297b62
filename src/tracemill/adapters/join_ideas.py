"""Joins ideas to their attempts and rewards, and replies to the ideas that they proposed.

It stands apart from the sink because it imports Polars.
"""

import polars as pl
import pyarrow as pa


def join_ideas(ideas: pa.Table, attempts: pa.Table, runs: pa.Table) -> pa.Table:
    """Fills in each idea's effort, `reward`, `gain` and `improvement`. Where `attempts` is null, it stays so."""

    def total(column: str) -> pl.Expr:
        # Summing a list fixes the order of additions, and so the last bit, for any number of threads.
        values = pl.col(column).list.drop_nulls()
        return pl.when(values.list.len() > 0).then(values.list.sum()).alias(column)

    effort = (
        pl.DataFrame(attempts)
        .lazy()
        .group_by("run_id", "node_id")
        .agg(pl.col("started").sum().alias("starts"), "tokens", "wall_seconds")
        .with_columns(total("tokens"), total("wall_seconds"))
    )
    sign = pl.col("metric_direction").replace_strict({"maximize": 1.0, "minimize": -1.0}, default=None)
    goals = pl.DataFrame(runs.select(["run_id", "metric_direction", "baseline_score"])).lazy()
    trusted = pl.when(pl.col("eval_status").ne_missing("tampered")).then("score")
    joined = (
        pl.DataFrame(ideas)
        .lazy()
        .drop("tokens", "wall_seconds")
        .join(effort, on=["run_id", "node_id"], how="left", validate="1:1", maintain_order="left")
        .join(goals, on="run_id", how="left", validate="m:1", maintain_order="left")
        .with_columns(
            attempts=pl.col("attempts") + pl.col("starts").fill_null(0),
            reward=sign * trusted,
            gain=sign * trusted - sign * pl.col("baseline_score"),
        )
    )
    trunks = joined.select("run_id", trunk_id="node_id", trunk_reward="reward", is_idea=True)
    improvement = (
        pl.when("is_idea")
        .then(pl.col("reward") - pl.col("trunk_reward"))
        .when(pl.col("trunk_id").is_not_null())
        .then("gain")
    )
    judged = joined.join(trunks, on=["run_id", "trunk_id"], how="left", validate="m:1", maintain_order="left")
    return (
        judged.with_columns(improvement=improvement)
        .select(ideas.column_names)
        .collect()
        .to_arrow()
        .cast(ideas.schema)
        .combine_chunks()
    )


def reply_rewards(calls: pa.Table, ideas: pa.Table) -> pl.DataFrame:
    """Returns for each reply that proposed ideas their best `reward`, and whether any was `picked` or `helped`."""
    return (
        pl.DataFrame(calls)
        .lazy()
        .drop_nulls("node")
        .explode("idea_ids")
        .join(
            pl.DataFrame(ideas).lazy(), left_on=["run_id", "idea_ids"], right_on=["run_id", "node_id"], validate="m:1"
        )
        .group_by("run_id", "node")
        .agg(pl.col("reward").max(), pl.col("picked").any(), pl.col("helped").max())
        .sort("run_id", "node")
        .collect()
    )

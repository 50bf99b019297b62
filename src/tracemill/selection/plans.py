"""Turn the selection into what each shard is told: which views take each trace, and whom it is paired with."""

from collections.abc import Iterator

import msgspec
import polars as pl
from polars import col

from tracemill.options import Options
from tracemill.selection.filters import DUPLICATE, PASSES, REWRITTEN, because, mean_over
from tracemill.selection.trace_selection import COUNTED_WITH_CHOSEN, ROUNDING, TraceSelection

_NO_REWARD = "it has no reward"


def plans(traces: pl.DataFrame, options: Options) -> Iterator[tuple[int, bytes, list[int]]]:
    """For each shard: its number, its encoded selections, and the shards that hold its rejected sides."""
    views = options.view_names
    unset = dict.fromkeys(("rejected_shard", "rejected_row", "task_reward", "task_rollouts"), pl.lit(None))
    traces = traces.with_columns(
        **unset, text_exclusion=pl.coalesce("unusable", "excluded", because(col("rewritten"), REWRITTEN))
    )
    if "preference" in views:
        traces = _add_pairs(traces, options)
    if "prompts" in views:
        traces = _add_tasks(traces)
    reasons = [_reason(view, options).cast(pl.String) for view in views]
    if "kto" not in views:
        traces = traces.with_columns(desirable=None)
    if "rl" not in views:
        traces = traces.with_columns(advantage=None)
    for part in traces.partition_by("shard", maintain_order=True):
        selections = part.with_columns(reasons=pl.concat_list(reasons)).select(TraceSelection.__struct_fields__)
        rejected = sorted(part["rejected_shard"].drop_nulls().unique())
        yield part["shard"][0], msgspec.msgpack.encode(selections.rows()), rejected


def _reason(view: str, options: Options) -> pl.Expr:
    unscored = col("reward").is_null()
    if view in ("ideation", "skills"):
        return pl.coalesce(because(~col("has_ideas"), "its run has no ideas"), "excluded", "duplicate")
    if view == "rl":
        idle = because((col("advantage") == 0) & options.drop_zero_advantage, "--drop-zero-advantage")
        return pl.coalesce("unusable", "excluded", because(unscored, _NO_REWARD), "reward_exclusion", idle)
    if view == "preference":
        return pl.when(col("has_ideas") & unscored).then(pl.coalesce("excluded", "duplicate")).otherwise("unpaired")
    own = {
        "kto": because(unscored & ~col("has_ideas"), _NO_REWARD),
        "prompts": col("repeated_task"),
    }.get(view, because(~col("preferred"), "it is the rejected side of a logged pair"))
    return pl.coalesce("text_exclusion", "reward_exclusion", "duplicate", own)


def _add_pairs(traces: pl.DataFrame, options: Options) -> pl.DataFrame:
    """Reward filters apply to the better side only: the worse one is there to be worse.

    A copy can be a side, unless its original lies in another split or a better pair has the same two originals.
    """
    group = ("group_id", "agent")
    strays = because(col("split") != col("split").gather("original"), DUPLICATE) if options.dedup else PASSES
    traces = traces.with_row_index("at").with_columns(unpaired=pl.coalesce("text_exclusion", strays))
    traces = traces.with_columns(entry=pl.when(col("unpaired").is_null()).then("reward"))
    traces = traces.with_columns(
        rounding=ROUNDING * col("entry").abs().max().over(group),
        margin=(col("entry").max() - col("entry").min()).over(group),
        entries=col("entry").count().over(group),
        best=col("at").filter(col("entry") == col("entry").max()).first().over(group),
        worst=col("at").filter(col("entry") == col("entry").min()).first().over(group),
    )
    traces = traces.with_columns(
        unpaired=pl.coalesce(
            "unpaired",
            because(col("reward").is_null(), _NO_REWARD),
            because(col("entries") < 2, "its group has no other scored rollout"),
            because(col("margin") <= col("rounding"), "its group's rewards tie"),
            because((col("at") != col("best")) & (col("at") != col("worst")), "it is neither best nor worst"),
            because(col("margin") + col("rounding") < options.min_margin, "--min-margin"),
            col("reward_exclusion").gather("best"),
        )
    )
    if options.dedup:
        sides = [col("original").gather(side).alias(f"{side}_original") for side in ("best", "worst")]
        pairs = traces.with_columns(sides).filter(col("unpaired").is_null(), col("at") == col("best"))
        ranked = pairs.sort(-col("reward"), "at")
        repeats = ranked.filter(~pl.struct("best_original", "worst_original").is_first_distinct())["at"]
        repeated = because(col("best").is_in(repeats.implode()), DUPLICATE)
        traces = traces.with_columns(unpaired=pl.coalesce("unpaired", repeated))
    worse_side = because(col("at") == col("worst"), COUNTED_WITH_CHOSEN)
    traces = traces.with_columns(unpaired=pl.coalesce("unpaired", worse_side))
    paired = pl.when(col("unpaired").is_null())
    return traces.with_columns(
        rejected_shard=paired.then(col("shard").gather("worst")), rejected_row=paired.then(col("row").gather("worst"))
    ).drop("at", "entry", "rounding", "margin", "entries", "best", "worst")


def _add_tasks(traces: pl.DataFrame) -> pl.DataFrame:
    passes = pl.coalesce("text_exclusion", "reward_exclusion", "duplicate").is_null()
    stands_for_task = passes & (passes.cum_sum().over("task") == 1)
    rollouts = col("episode_id").filter(col("unusable").is_null()).n_unique().over("task")
    return traces.with_columns(
        repeated_task=because(~stands_for_task, "another trace gave its task's row"),
        task_reward=pl.when(stands_for_task).then(pl.lit(mean_over(traces, "score", "task"))),
        task_rollouts=pl.when(stands_for_task).then(rollouts),
    )

"""Each view's rule for leaving traces out. A rule adds `reason`, and fills in what its view needs of a selection."""

from collections.abc import Callable

import polars as pl
from polars import col

from tracemill.options import Options
from tracemill.options.building import ROUNDING
from tracemill.pipeline.select.filters import PASSES, because, mean_over
from tracemill.views.view_input import COUNTED_WITH_CHOSEN, DUPLICATE

_NO_REWARD = "it has no reward"
_UNSCORED = col("reward").is_null()
_OF_TEXT_VIEWS = pl.coalesce("text_exclusion", "reward_exclusion", "duplicate")


def demonstrations(traces: pl.DataFrame, options: Options) -> pl.DataFrame:
    rejected = because(~col("preferred"), "it is the rejected side of a logged pair")
    return traces.with_columns(reason=pl.coalesce(_OF_TEXT_VIEWS, rejected))


def rl(traces: pl.DataFrame, options: Options) -> pl.DataFrame:
    idle = because((col("measured_advantage") == 0) & options.drop_zero_advantage, "--drop-zero-advantage")
    reason = pl.coalesce("unusable", "excluded", because(_UNSCORED, _NO_REWARD), "reward_exclusion", idle)
    return traces.with_columns(reason=reason, advantage="measured_advantage")


def kto(traces: pl.DataFrame, options: Options) -> pl.DataFrame:
    reason = pl.coalesce(_OF_TEXT_VIEWS, because(_UNSCORED & ~col("has_ideas"), _NO_REWARD))
    return traces.with_columns(reason=reason, desirable="above_usual")


def ideas(traces: pl.DataFrame, options: Options) -> pl.DataFrame:
    no_ideas = because(~col("has_ideas"), "its run has no ideas")
    return traces.with_columns(reason=pl.coalesce(no_ideas, "excluded", "duplicate"))


def prompts(traces: pl.DataFrame, options: Options) -> pl.DataFrame:
    passes = _OF_TEXT_VIEWS.is_null()
    stands_for_task = passes & (passes.cum_sum().over("task") == 1)
    # Another run is another policy. Within a run all rollouts count, or a condition on the reward would bias its mean.
    counts = col("unusable").is_null() & col("excluded").ne_missing("--where").any().over("run_id")
    rollouts = col("episode_id").filter(counts).n_unique().over("task")
    mean = mean_over(traces.select("task", score=pl.when(counts).then("score")), "score", "task")
    return traces.with_columns(
        reason=pl.coalesce(_OF_TEXT_VIEWS, because(~stands_for_task, "another trace gave its task's row")),
        task_reward=pl.when(stands_for_task).then(pl.lit(mean)),
        task_rollouts=pl.when(stands_for_task).then(rollouts),
    )


def preference(traces: pl.DataFrame, options: Options) -> pl.DataFrame:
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
        reason=pl.when(col("has_ideas") & _UNSCORED).then(pl.coalesce("excluded", "duplicate")).otherwise("unpaired"),
        rejected_shard=paired.then(col("shard").gather("worst")),
        rejected_row=paired.then(col("row").gather("worst")),
    ).drop("at", "unpaired", "entry", "rounding", "margin", "entries", "best", "worst")


# The rule of each view that options/outputs.py declares.
RULES: dict[str, Callable[[pl.DataFrame, Options], pl.DataFrame]] = {
    "sft": demonstrations,
    "chat": demonstrations,
    "sft-tokens": demonstrations,
    "rl": rl,
    "preference": preference,
    "kto": kto,
    "prompts": prompts,
    "ideation": ideas,
    "skills": ideas,
}

"""Holds each view's rule for leaving traces out. `RULES`, at the end, says which view has which.

A rule adds the column `reason`, and those fields of `TraceSelection` that its view needs.
"""

from collections.abc import Callable

import polars as pl
from polars import col

from tracemill.options import Options
from tracemill.options.building import ROUNDING
from tracemill.pipeline.select.filters import PASSES, because, mean_over
from tracemill.views.reasons import Reason

_UNSCORED = col("reward").is_null()
# Why a trace's text is not fit to train on, whatever its reward.
_UNFIT_TEXT = pl.coalesce("unusable", "excluded", because(col("rewritten"), Reason.REWRITTEN))
_OF_TEXT_VIEWS = pl.coalesce(_UNFIT_TEXT, "reward_exclusion", "duplicate")
# A pair is two rollouts of one agent on one task.
_PAIR_GROUP = ("group_id", "agent")


def demonstrations(traces: pl.DataFrame, options: Options) -> pl.DataFrame:
    """Takes the traces that are fit to imitate."""
    rejected = because(~col("preferred"), Reason.REJECTED_SIDE)
    return traces.with_columns(reason=pl.coalesce(_OF_TEXT_VIEWS, rejected))


def rl(traces: pl.DataFrame, options: Options) -> pl.DataFrame:
    """Takes the traces that have a reward, copies included, and gives them their advantage."""
    teaches_nothing = (col("measured_advantage") == 0) & options.drop_zero_advantage
    reason = pl.coalesce(
        "unusable",
        "excluded",
        because(_UNSCORED, Reason.NO_REWARD),
        "reward_exclusion",
        because(teaches_nothing, Reason.ZERO_ADVANTAGE),
    )
    return traces.with_columns(reason=reason, advantage="measured_advantage")


def kto(traces: pl.DataFrame, options: Options) -> pl.DataFrame:
    """Takes the traces that a reward, their run's ideas or a verdict on a reply can label."""
    has_no_label = _UNSCORED & ~col("has_ideas")
    if options.verdicts:
        has_no_label &= col("good_replies").is_null() & col("bad_replies").is_null()
    reason = pl.coalesce(_OF_TEXT_VIEWS, because(has_no_label, Reason.NO_REWARD))
    return traces.with_columns(reason=reason, desirable="above_usual")


def ideas(traces: pl.DataFrame, options: Options) -> pl.DataFrame:
    """Takes the traces of runs that have ideas."""
    no_ideas = because(~col("has_ideas"), Reason.NO_IDEAS)
    return traces.with_columns(reason=pl.coalesce(no_ideas, "excluded", "duplicate"))


def prompts(traces: pl.DataFrame, options: Options) -> pl.DataFrame:
    """Takes the first trace of each task, and gives it the task's mean reward and number of rollouts."""
    passes = _OF_TEXT_VIEWS.is_null()
    stands_for_task = passes & (passes.cum_sum().over("task") == 1)
    # Another run is another policy. Within a run all rollouts count, or a condition on the reward would bias its mean.
    in_chosen_run = col("excluded").ne_missing(Reason.WHERE.value).any().over("run_id")
    counts = col("unusable").is_null() & in_chosen_run
    rollouts = col("episode_id").filter(counts).n_unique().over("task")
    mean = mean_over(traces.select("task", score=pl.when(counts).then("score")), "score", "task")
    return traces.with_columns(
        reason=pl.coalesce(_OF_TEXT_VIEWS, because(~stands_for_task, Reason.TASK_HAS_ROW)),
        task_reward=pl.when(stands_for_task).then(pl.lit(mean)),
        task_rollouts=pl.when(stands_for_task).then(rollouts),
    )


def preference(traces: pl.DataFrame, options: Options) -> pl.DataFrame:
    """Takes the best trace of each group, and tells it where the worst one lies.

    Reward filters apply to the better side only: the worse one is there to be worse. A copy can be a side, unless its
    original lies in another split or a better pair has the same two originals.
    """
    stray_copy = PASSES
    if options.dedup:
        stray_copy = because(col("split") != col("split").gather("original"), Reason.DUPLICATE)
    traces = traces.with_row_index("at").with_columns(unpaired=pl.coalesce(_UNFIT_TEXT, stray_copy))
    # An entry is the reward of a trace that may become a side.
    traces = traces.with_columns(entry=pl.when(col("unpaired").is_null()).then("reward"))
    traces = traces.with_columns(
        rounding=ROUNDING * col("entry").abs().max().over(_PAIR_GROUP),
        margin=(col("entry").max() - col("entry").min()).over(_PAIR_GROUP),
        entries=col("entry").count().over(_PAIR_GROUP),
        best=col("at").filter(col("entry") == col("entry").max()).first().over(_PAIR_GROUP),
        worst=col("at").filter(col("entry") == col("entry").min()).first().over(_PAIR_GROUP),
    )
    unpaired = pl.coalesce(
        "unpaired",
        because(_UNSCORED, Reason.NO_REWARD),
        because(col("entries") < 2, Reason.NO_RIVAL),
        because(col("margin") <= col("rounding"), Reason.TIED),
        because((col("at") != col("best")) & (col("at") != col("worst")), Reason.MIDDLING),
        because(col("margin") + col("rounding") < options.min_margin, Reason.MIN_MARGIN),
        col("reward_exclusion").gather("best"),
    )
    traces = traces.with_columns(unpaired=unpaired)
    repeated = because(_in_repeated_pair(traces), Reason.DUPLICATE) if options.dedup else PASSES
    worse_side = because(col("at") == col("worst"), Reason.COUNTED_WITH_CHOSEN)
    traces = traces.with_columns(unpaired=pl.coalesce("unpaired", repeated, worse_side))

    # A run with ideas makes its pairs from those, inside the view.
    pairs_ideas = col("has_ideas") & _UNSCORED
    when_paired = pl.when(col("unpaired").is_null())
    return traces.with_columns(
        reason=pl.when(pairs_ideas).then(pl.coalesce("excluded", "duplicate")).otherwise("unpaired"),
        rejected_shard=when_paired.then(col("shard").gather("worst")),
        rejected_row=when_paired.then(col("row").gather("worst")),
    ).drop("at", "unpaired", "entry", "rounding", "margin", "entries", "best", "worst")


def _in_repeated_pair(traces: pl.DataFrame) -> pl.Expr:
    """Returns whether both sides of a trace's pair are copies of the sides of a better pair."""
    originals = [col("original").gather(side).alias(f"{side}_original") for side in ("best", "worst")]
    pairs = traces.with_columns(originals).filter(col("unpaired").is_null(), col("at") == col("best"))
    ranked = pairs.sort(-col("reward"), "at")
    repeats = ranked.filter(~pl.struct("best_original", "worst_original").is_first_distinct())
    return col("best").is_in(repeats["at"].implode())


# The rule of each view that options/outputs.py declares.
RULES: dict[str, Callable[[pl.DataFrame, Options], pl.DataFrame]] = {
    "sft": demonstrations,
    "chat": demonstrations,
    "vision": demonstrations,
    "sft-tokens": demonstrations,
    "rl": rl,
    "rl-tree": rl,
    "preference": preference,
    "kto": kto,
    "prompts": prompts,
    "ideation": ideas,
    "skills": ideas,
}

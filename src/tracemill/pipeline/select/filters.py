"""Loads the frame of all traces, measures their rewards against each other, and applies the shared filters."""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import polars as pl
from polars import col

from tracemill.errors import BadRecord, UsageError
from tracemill.folder.formulas import SCORE_COLUMNS
from tracemill.folder.frames import few_at_a_time, gather
from tracemill.folder.schema.columns import schema_of
from tracemill.folder.schema.tables import Trace
from tracemill.folder.shards import Shard
from tracemill.model.jsontext import loads
from tracemill.options import Options
from tracemill.options.building import ROUNDING
from tracemill.pipeline.select.splits import assign_splits
from tracemill.pipeline.select.where import TASK_COLUMNS, score_columns, where_condition
from tracemill.reading.side_files import SideFile
from tracemill.views.reasons import Reason

_COLUMNS = "run_id episode_id format group_id task_key held_out agent reward advantage preferred rewritten".split()
# The columns by which `--exclude` may name a trace.
_ID_COLUMNS = ("content_id", "trace_id")
_IDS_SHOWN = 5


def because(condition: pl.Expr, reason: Reason) -> pl.Expr:
    """Returns a column that holds the reason where the condition is true, and null elsewhere."""
    return pl.when(condition).then(pl.lit(reason.value, pl.Categorical))


# A column of reasons that leaves nothing out.
PASSES = pl.lit(None, pl.Categorical)
# Why a trace says nothing of the policy, and so reaches no view.
UNUSABLE = pl.coalesce(
    because(~col("ok"), Reason.FAILED),
    because(~col("episode_ok"), Reason.EPISODE_FAILED),
    because(~col("trainable"), Reason.NOT_TRAINABLE),
    because(col("dropped").is_not_null(), Reason.DROPPED),
    because((col("replies") == 0) & col("rewritten"), Reason.REWRITTEN),
    because(col("replies") == 0, Reason.NO_REPLY),
)
# The filters that hold in every view, each under the reason that it gives. A filter says which traces to leave out,
# by their columns. It needs no cache key: views are keyed on what was selected.
FILTERS: dict[Reason, Callable[[Options], pl.Expr]] = {
    Reason.WHERE: lambda options: ~where_condition(options).fill_null(False),
    Reason.DROP_TRUNCATED: lambda options: col("truncated") & options.drop_truncated,
}


def load_traces(all_shards: Mapping[int, Shard], options: Options) -> pl.DataFrame:
    """Returns a row for each trace, with its `split` and the reasons `unusable` and `excluded`."""
    excluded = pl.coalesce(because(leaves_out(options), reason) for reason, leaves_out in FILTERS.items())
    columns = list(dict.fromkeys([*_COLUMNS, *UNUSABLE.meta.root_names(), *excluded.meta.root_names()]))
    try:
        read = trace_reader(all_shards, columns, options)
        traces = pl.concat(_kept_columns(read(some), some, excluded) for some in few_at_a_time(all_shards, "traces"))
    except pl.exceptions.PolarsError as error:
        raise UsageError(f"--where {options.where!r}: {str(error).splitlines()[0]}") from None
    splits = assign_splits(traces, all_shards, options.split)
    traces = traces.with_columns(splits["split"])
    traces = exclude(traces, splits["asks_held_out"], Reason.HELD_OUT_QUESTION)
    return exclude(traces, splits["apart_from_parent"], Reason.PARENT_IN_OTHER_SPLIT)


def with_traces(all_shards: Mapping[int, Shard]) -> dict[int, Shard]:
    """Returns the shards that hold traces, or else one empty shard, so that a frame of them has its columns."""
    return {number: shard for number, shard in all_shards.items() if "traces" in shard} or {0: {}}


def trace_reader(
    all_shards: Mapping[int, Shard], columns: Sequence[str], options: Options
) -> Callable[[Mapping[int, Shard]], pl.DataFrame]:
    """Returns a function that reads these columns of some shards' traces, and the others that `--where` sees."""
    scores = score_columns(all_shards, options)
    wanted = dict.fromkeys([*columns, *SCORE_COLUMNS] if scores else columns)
    stored = [name for name in wanted if name in schema_of(Trace).names]
    of_tasks = _task_columns(all_shards) if TASK_COLUMNS.keys() & wanted.keys() else {}

    def read(some: Mapping[int, Shard]) -> pl.DataFrame:
        frame = gather(some, "traces", stored).with_columns(scores)
        if parts := [of_tasks[number] for number in some if number in of_tasks]:
            return frame.hstack(pl.concat(parts))
        return frame.with_columns(pl.lit(None, kind).alias(name) for name, kind in TASK_COLUMNS.items())

    return read


def _task_columns(all_shards: Mapping[int, Shard]) -> dict[int, pl.DataFrame]:
    """Returns `task_mean_reward` and `task_rollouts` for the traces of each shard."""
    columns = {"task_key", "episode_id", "held_out", "reward", *UNUSABLE.meta.root_names()}
    traces = gather(all_shards, "traces", list(columns))
    traces = traces.select("shard", task=_task(), score=pl.when(UNUSABLE.is_null()).then("reward"))
    traces = traces.select(
        "shard",
        task_mean_reward=mean_over(traces, "score", "task"),
        task_rollouts=col("score").count().over("task").cast(pl.Int64),
    )
    return {key[0]: part for key, part in traces.partition_by("shard", as_dict=True, include_key=False).items()}


def _kept_columns(frame: pl.DataFrame, some: Mapping[int, Shard], excluded: pl.Expr) -> pl.DataFrame:
    """Returns the few columns that the selection keeps of these shards' traces."""
    # A view reads one shard at a time, so only the ideas in a trace's own shard count.
    run_in_shard = pl.concat_str("shard", "run_id", separator="/")
    runs_with_ideas = gather(some, "ideas", ["run_id"]).select(run_in_shard.unique()).to_series()
    return frame.select(
        "shard",
        "row",
        "episode_id",
        _apart_if_held_out(col("group_id")),
        "reward",
        "preferred",
        "rewritten",
        col("run_id", "agent", "held_out").cast(pl.Categorical),
        task=_task(),
        recorded_advantage="advantage",
        has_ideas=run_in_shard.is_in(runs_with_ideas.implode()) & (col("format").fill_null("arbor") == "arbor"),
        unusable=UNUSABLE,
        excluded=excluded,
    )


def _task() -> pl.Expr:
    """Returns the key that the rollouts of one task share."""
    return _apart_if_held_out(pl.coalesce("task_key", "episode_id"))


def _apart_if_held_out(key: pl.Expr) -> pl.Expr:
    """Keeps held-out traces from being paired with others, ranked against them or averaged with them."""
    return pl.concat_str(key, "held_out", separator="\x1f", ignore_nulls=True)


def add_credit(traces: pl.DataFrame, options: Options) -> pl.DataFrame:
    """Adds `score`, `measured_advantage` and `above_usual`, which is KTO's label.

    They are measured among all usable traces that have a reward, whatever the filters remove.
    """
    traces = traces.with_columns(score=pl.when(col("unusable").is_null()).then("reward"))
    if not traces["score"].count():
        advantage = col("recorded_advantage" if options.advantage == "recorded" else "score")
        traces = traces.with_columns(measured_advantage=advantage, above_usual=pl.lit(None, pl.Boolean))
        return traces.drop("recorded_advantage")
    group, run = ("group_id",), ("run_id", "held_out")
    above_group = _above_mean(traces, *group)
    traces = traces.with_columns(above_group=above_group, square=above_group**2, above_run=_above_mean(traces, *run))
    if options.advantage == "mean":
        advantage = col("above_group")
    elif options.advantage == "recorded":
        advantage = col("recorded_advantage")
    else:
        deviation = pl.lit(mean_over(traces, "square", *group)).sqrt()
        advantage = pl.when(col("above_group") == 0).then(0.0).otherwise(col("above_group") / deviation)
    # The label compares a reward with its group, or with its run if the group ties, or else with 0.
    group_varies = col("above_group").abs().max().over(group) > 0
    run_varies = col("above_run").abs().max().over(run) > 0
    lead = pl.when(group_varies).then("above_group").when(run_varies).then("above_run").otherwise("score")
    traces = traces.with_columns(measured_advantage=advantage, above_usual=lead > 0)
    return traces.drop("above_group", "above_run", "square", "recorded_advantage")


def mean_over(traces: pl.DataFrame, column: str, *keys: str) -> pl.Series:
    """Returns for each trace the mean of a column among the traces with its keys.

    NumPy adds in row order, so the last bit does not depend on the number of threads.
    """
    first_rows = traces.with_row_index("at").select(col("at").first().over(keys)).to_series().to_numpy()
    values = traces[column]
    sums = np.bincount(first_rows, values.fill_null(0).to_numpy())
    counts = np.bincount(first_rows, values.is_not_null().to_numpy())
    with np.errstate(invalid="ignore"):
        return pl.Series((sums / counts)[first_rows], dtype=pl.Float64).fill_nan(None)


def _above_mean(traces: pl.DataFrame, *keys: str) -> pl.Expr:
    """Returns how far each score lies above the mean. That is exactly 0 where only rounding tells them apart."""
    difference = col("score") - pl.lit(mean_over(traces, "score", *keys))
    all_alike = col("score").max().over(keys) == col("score").min().over(keys)
    negligible = all_alike | (difference.abs() <= ROUNDING * col("score").abs())
    return pl.when(negligible & col("score").is_not_null()).then(0.0).otherwise(difference)


def add_reward_filters(traces: pl.DataFrame, options: Options) -> pl.DataFrame:
    """Adds the reason `reward_exclusion`, and an empty `duplicate` for `--dedup` to fill.

    Where rewards come from ideas, the views filter reply by reply instead.
    """
    reasons = [PASSES]
    if options.min_reward is not None:
        reasons.append(because((col("reward") < options.least_reward).fill_null(True), Reason.MIN_REWARD))
    if options.best_of_group is not None:
        rank = pl.when(col("excluded").is_null()).then("score").rank("ordinal", descending=True).over("group_id")
        reasons.append(because((rank > options.best_of_group).fill_null(True), Reason.BEST_OF_GROUP))
    by_ideas = col("has_ideas") & col("reward").is_null()
    return traces.with_columns(reward_exclusion=pl.when(~by_ideas).then(pl.coalesce(reasons)), duplicate=PASSES)


def exclude(traces: pl.DataFrame, marked: pl.Series, reason: Reason) -> pl.DataFrame:
    """Leaves the marked traces out of every view. One that already has a reason keeps it."""
    return traces.with_columns(excluded=pl.coalesce("excluded", because(pl.lit(marked), reason)))


def read_ids(locations: Sequence[str]) -> list[str]:
    """Returns the ids in the files of `--exclude`.

    A line may also be as `tracemill list` prints it: an object, or an id and then tabs. `#` starts a comment.
    """
    ids = []
    for location in locations:
        file = SideFile(location, "--exclude")
        for number, line in enumerate(map(str.strip, file.lines()), 1):
            if line.startswith("{"):
                try:
                    record = loads(line)
                    ids.append(next(str(record[name]) for name in _ID_COLUMNS if record.get(name)))
                except (BadRecord, StopIteration):
                    raise file.bad(number, "not an id, nor an object with a trace_id or content_id") from None
            else:
                text = re.split("^#| #|\t", line)[0].strip(" \"',")
                is_header = text in _ID_COLUMNS
                if text and not is_header:
                    ids.append(text)
    return list(dict.fromkeys(ids))


def exclude_listed(
    traces: pl.DataFrame, all_shards: Mapping[int, Shard], ids: list[str]
) -> tuple[pl.DataFrame, list[str]]:
    """Leaves out the traces with these ids. Also returns a warning if some ids match none."""
    known = gather(all_shards, "traces", _ID_COLUMNS)
    listed = pl.Series(ids, dtype=pl.String)
    is_listed = known.select(pl.any_horizontal(col(*_ID_COLUMNS).is_in(listed.implode()))).to_series()
    matched = pl.concat([known.filter(is_listed)[name] for name in _ID_COLUMNS])
    unmatched = listed.filter(~listed.is_in(matched.implode()))
    warnings = []
    if len(unmatched):
        shown = ", ".join(f"{text:.80}" for text in unmatched.head(_IDS_SHOWN))
        more = ", and more" if len(unmatched) > _IDS_SHOWN else ""
        warnings.append(f"{len(unmatched)} of the {len(ids)} ids in --exclude match no trace: {shown}{more}")
    return exclude(traces, is_listed, Reason.EXCLUDE), warnings

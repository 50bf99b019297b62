"""Give each trace its credit and its reasons to be left out. A reason column is null for a trace that passes."""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import polars as pl
from polars import col

from tracemill.errors import BadRecord, UsageError
from tracemill.folder import shards
from tracemill.folder.frames import gather, shard_frame
from tracemill.folder.schema.columns import schema_of
from tracemill.folder.schema.tables import Trace
from tracemill.folder.shards import Shard
from tracemill.model.jsontext import loads
from tracemill.options import Options
from tracemill.options.building import ROUNDING
from tracemill.pipeline.select.splits import assign_splits
from tracemill.pipeline.select.where import TASK_COLUMNS, score_columns, where_condition
from tracemill.reading.side_files import SideFile
from tracemill.views.view_input import DUPLICATE

_COLUMNS = "run_id episode_id group_id task_key held_out agent reward advantage preferred rewritten".split()
_NO_TASK = {name: pl.lit(None, kind) for name, kind in TASK_COLUMNS.items()}
NO_REPLY = "it has no sampled reply"
HELD_OUT_QUESTION = "its question is held out"
REWRITTEN = "its log holds other text than the model saw and wrote"


def because(condition: pl.Expr, reason: str) -> pl.Expr:
    return pl.when(condition).then(pl.lit(reason, pl.Categorical))


PASSES = pl.lit(None, pl.Categorical)
# Why a trace says nothing of the policy, and so reaches no view.
UNUSABLE = pl.coalesce(
    because(~col("ok"), "it failed"),
    because(~col("episode_ok"), "its episode failed"),
    because(~col("trainable"), "its agent is not trainable"),
    because(col("dropped").is_not_null(), "its producer dropped it"),
    because((col("replies") == 0) & col("rewritten"), REWRITTEN),
    because(col("replies") == 0, NO_REPLY),
)


# The filters that hold in every view, each under the reason that it gives. A filter says which traces to leave out,
# by their columns. It needs no cache key: views are keyed on what was selected.
FILTERS: dict[str, Callable[[Options], pl.Expr]] = {
    "--where": lambda options: ~where_condition(options).fill_null(False),
    "--drop-truncated": lambda options: col("truncated") & options.drop_truncated,
}


def load_traces(all_shards: Mapping[int, Shard], options: Options) -> pl.DataFrame:
    """One row per trace, with `split`, `unusable`, and `excluded` for the filters that hold in every view."""
    excluded = pl.coalesce(because(leaves_out(options), reason) for reason, leaves_out in FILTERS.items())
    columns = list(dict.fromkeys([*_COLUMNS, *UNUSABLE.meta.root_names(), *excluded.meta.root_names()]))
    numbered = {number: shard for number, shard in all_shards.items() if "traces" in shard} or {0: {}}
    try:
        read = trace_reader(all_shards, columns, options)
        traces = pl.concat([_load_shard(read(n, shard), shard, excluded) for n, shard in numbered.items()])
    except pl.exceptions.PolarsError as error:
        raise UsageError(f"--where {options.where!r}: {str(error).splitlines()[0]}") from None
    splits = assign_splits(traces, all_shards, options.split)
    return exclude(traces.with_columns(splits["split"]), splits["leaks"], HELD_OUT_QUESTION)


def trace_reader(
    all_shards: Mapping[int, Shard], columns: Sequence[str], options: Options
) -> Callable[[int, Shard], pl.DataFrame]:
    """As `shard_frame`, for the columns of `traces` and all others that `--where` sees."""
    scores = score_columns(options)
    stored = [name for name in dict.fromkeys([*columns, *["scores"] * bool(scores)]) if name in schema_of(Trace).names]
    by_task = _task_columns(all_shards) if TASK_COLUMNS.keys() & set(columns) else {}

    def read(number: int, shard: Shard) -> pl.DataFrame:
        frame = shard_frame(number, shard, "traces", stored).with_columns(**scores)
        return frame.hstack(by_task[(number,)]) if (number,) in by_task else frame.with_columns(**_NO_TASK)

    return read


def _task_columns(all_shards: Mapping[int, Shard]) -> dict[tuple[int, ...], pl.DataFrame]:
    traces = gather(all_shards, "traces", list({"task_key", "episode_id", "reward", *UNUSABLE.meta.root_names()}))
    traces = traces.select(
        "shard", task=pl.coalesce("task_key", "episode_id"), score=pl.when(UNUSABLE.is_null()).then("reward")
    )
    rollouts = col("score").count().over("task").cast(pl.Int64)
    traces = traces.select("shard", task_mean_reward=mean_over(traces, "score", "task"), task_rollouts=rollouts)
    return traces.partition_by("shard", as_dict=True, include_key=False)


def _load_shard(frame: pl.DataFrame, shard: Shard, excluded: pl.Expr) -> pl.DataFrame:
    with_ideas = list(set(shards.read(shard, "ideas", ["run_id"])["run_id"].to_pylist()))
    return frame.select(
        "shard",
        "row",
        "episode_id",
        _apart_if_held_out(col("group_id")),
        "reward",
        "preferred",
        "rewritten",
        col("run_id", "agent", "held_out").cast(pl.Categorical),
        task=_apart_if_held_out(pl.coalesce("task_key", "episode_id")),
        recorded_advantage="advantage",
        has_ideas=col("run_id").is_in(pl.Series(with_ideas, dtype=pl.String).implode()),
        unusable=UNUSABLE,
        excluded=excluded,
    )


def _apart_if_held_out(key: pl.Expr) -> pl.Expr:
    """Keeps held-out traces from being paired with others, ranked against them or averaged with them."""
    return pl.concat_str(key, "held_out", separator="\x1f", ignore_nulls=True)


def add_credit(traces: pl.DataFrame, options: Options) -> pl.DataFrame:
    """Advantages and labels, measured among all usable, scored traces, whatever the filters remove."""
    traces = traces.with_columns(score=pl.when(col("unusable").is_null()).then("reward"))
    above_group = _above_mean(traces, "group_id")
    traces = traces.with_columns(
        above_group=above_group, square=above_group**2, above_run=_above_mean(traces, "run_id")
    )
    advantage = {"mean": col("above_group"), "recorded": col("recorded_advantage")}.get(options.advantage)
    if advantage is None:
        deviation = pl.lit(mean_over(traces, "square", "group_id")).sqrt()
        advantage = pl.when(col("above_group") == 0).then(0.0).otherwise(col("above_group") / deviation)
    varies = [
        col(name).abs().max().over(key) > 0 for name, key in (("above_group", "group_id"), ("above_run", "run_id"))
    ]
    desirable = pl.when(varies[0]).then("above_group").when(varies[1]).then("above_run").otherwise("score") > 0
    return traces.with_columns(measured_advantage=advantage, above_usual=desirable).drop(
        "above_group", "above_run", "square", "recorded_advantage"
    )


def mean_over(traces: pl.DataFrame, column: str, key: str) -> pl.Series:
    """NumPy adds in row order, so the last bit does not depend on the number of threads."""
    first_rows = traces.with_row_index("at").select(col("at").first().over(key)).to_series().to_numpy()
    values = traces[column]
    sums = np.bincount(first_rows, values.fill_null(0).to_numpy())
    counts = np.bincount(first_rows, values.is_not_null().to_numpy())
    with np.errstate(invalid="ignore"):
        return pl.Series((sums / counts)[first_rows], dtype=pl.Float64).fill_nan(None)


def _above_mean(traces: pl.DataFrame, key: str) -> pl.Expr:
    """Exactly 0 where the score equals the mean but for rounding."""
    difference = col("score") - pl.lit(mean_over(traces, "score", key))
    alike = col("score").max().over(key) == col("score").min().over(key)
    negligible = alike | (difference.abs() <= ROUNDING * col("score").abs())
    return pl.when(negligible & col("score").is_not_null()).then(0.0).otherwise(difference)


def add_reward_filters(traces: pl.DataFrame, options: Options) -> pl.DataFrame:
    """Adds `reward_exclusion`. Where rewards come from ideas, the views filter reply by reply instead."""
    reasons = [PASSES]
    if options.min_reward is not None:
        reasons.append(because((col("reward") < options.least_reward).fill_null(True), "--min-reward"))
    if options.best_of_group is not None:
        rank = pl.when(col("excluded").is_null()).then("score").rank("ordinal", descending=True).over("group_id")
        reasons.append(because((rank > options.best_of_group).fill_null(True), "--best-of-group"))
    by_ideas = col("has_ideas") & col("reward").is_null()
    return traces.with_columns(reward_exclusion=pl.when(~by_ideas).then(pl.coalesce(reasons)), duplicate=PASSES)


def exclude(traces: pl.DataFrame, marked: pl.Series, reason: str) -> pl.DataFrame:
    return traces.with_columns(excluded=pl.coalesce("excluded", because(pl.lit(marked), reason)))


def best_first(traces: pl.DataFrame) -> np.ndarray:
    """The positions of the traces that some view may show, in the order in which copies deserve to stay."""
    shown = col("excluded").is_null() & (col("unusable").is_null() | col("has_ideas"))
    unfit = col("unusable").is_not_null() | col("rewritten")
    flaws = unfit, col("reward_exclusion").is_not_null(), ~col("preferred").fill_null(True), col("held_out").is_null()
    ranked = traces.with_row_index("at").filter(shown).sort(*flaws, -col("reward"), "at", nulls_last=True)
    return ranked["at"].to_numpy()


def add_copies(traces: pl.DataFrame, originals: pl.Series) -> pl.DataFrame:
    """`originals` holds, for each trace, the position of the one that stays for it."""
    is_copy = col("original") != pl.int_range(pl.len())
    return traces.with_columns(original=originals).with_columns(duplicate=because(is_copy, DUPLICATE))


_IDS = ("content_id", "trace_id")
_SHOWN = 5


def read_ids(locations: Sequence[str]) -> list[str]:
    """A line may also be as `tracemill list` prints it: an object, or an id and then tabs. `#` starts a comment."""
    ids = []
    for file in (SideFile(location, "--exclude") for location in locations):
        for number, line in enumerate(map(str.strip, file.lines()), 1):
            if line.startswith("{"):
                try:
                    ids.append(str(next(filter(None, map(loads(line).get, _IDS)))))
                except (BadRecord, StopIteration):
                    raise file.bad(number, "not an id, nor an object with a trace_id or content_id") from None
            elif (text := re.split("^#| #|\t", line)[0].strip(" \"',")) not in ("", *_IDS):
                ids.append(text)
    return list(dict.fromkeys(ids))


def exclude_listed(traces: pl.DataFrame, shards: Mapping[int, Shard], ids: list[str]) -> tuple[pl.DataFrame, list[str]]:
    """The traces, marked, and a warning if some ids match none."""
    known, listed = gather(shards, "traces", _IDS), pl.Series(ids, dtype=pl.String)
    is_listed = known.select(pl.any_horizontal(col(*_IDS).is_in(listed.implode()))).to_series()
    idle = listed.filter(~listed.is_in(pl.concat([known.filter(is_listed)[name] for name in _IDS]).implode()))
    shown = ", ".join(f"{text:.80}" for text in idle.head(_SHOWN)) + (", and more" if len(idle) > _SHOWN else "")
    warnings = [f"{len(idle)} of the {len(ids)} ids in --exclude match no trace: {shown}"] if len(idle) else []
    return exclude(traces, is_listed, "--exclude"), warnings

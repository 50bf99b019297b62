"""Works out how each run went: step by step, and task by task. The figures cover usable traces only."""

from collections.abc import Iterable

import numpy as np
import polars as pl
from polars import col

from tracemill.errors import UsageError
from tracemill.options.building import ROUNDING
from tracemill.pipeline.select.filters import UNUSABLE

STEP = ["run_id", "phase", "step"]
TASK = ["run_id", "phase", "task_key"]

USABLE = UNUSABLE.is_null()
_SUMS = pl.Struct({"total": pl.Float64, "tokens": pl.Int64})
# An entry of `traces.rewards`, whose names differ from run to run.
_JSON_STRING = r'"(?:[^"\\]|\\.)*"'
_SCORE_ENTRY = _JSON_STRING + r":(?:\{[^{}]*\}|null)"

# Full marks, with or without a bonus for format on top.
PASS_THRESHOLD = 1.0
USUAL_K = (1, 2, 4, 8, 16)


def by_step(traces: pl.LazyFrame, messages: pl.LazyFrame) -> pl.LazyFrame:
    """Returns a row for each run, phase and step, with its rollouts, reward, length and token figures."""
    stepped = traces.drop_nulls("step")
    counts = stepped.group_by(STEP).agg(
        rollouts=col("episode_id").filter(USABLE).n_unique(), episodes=col("episode_id").n_unique()
    )
    usable = stepped.filter(USABLE).select(
        *STEP, "trace_id", "group_id", "reward", "advantage", "output_tokens", "truncated"
    )
    above_group = col("reward") - col("reward").mean().over("group_id")
    # A log that names no reward may still give the trainer's advantage.
    is_zero = pl.coalesce(above_group.abs() <= ROUNDING * col("reward").abs(), col("advantage") == 0)
    figures = (
        usable.with_columns(is_zero=is_zero)
        .group_by(STEP)
        .agg(
            mean_reward=col("reward").mean(),
            mean_output_tokens=col("output_tokens").mean(),
            zero_advantage_share=col("is_zero").mean(),
            truncated_share=col("truncated").mean(),
        )
    )
    owners, replies = usable.select(*STEP, "trace_id"), messages.filter("sampled")
    result = counts
    for part in (
        figures,
        _mean_per_token(owners, _stream_sums(replies, "entropies"), "entropy"),
        _mean_per_token(owners, _stream_sums(replies, "trainer_logprobs", "logprobs"), "logprob_mismatch"),
        _mean_characters(owners, replies),
    ):
        result = result.join(part, on=STEP, how="left", nulls_equal=True)
    return result.with_columns(unusable=col("episodes") - col("rollouts")).drop("episodes").sort(STEP)


def scores_by_step(traces: pl.LazyFrame) -> pl.LazyFrame:
    """Returns the mean of each named score, for each run, phase and step."""
    entries = traces.drop_nulls("step").filter(USABLE).select(*STEP, entry=col("rewards").str.extract_all(_SCORE_ENTRY))
    score = col("entry").str.extract(r'[{,]"score":([^,}]+)').replace({"true": "1", "false": "0"})
    return (
        entries.explode("entry")
        .with_columns(name=col("entry").str.extract(f"^({_JSON_STRING})"), score=score.cast(pl.Float64, strict=False))
        .drop_nulls("score")
        .group_by(*STEP, "name")
        .agg(mean_score=col("score").mean())
        .with_columns(col("name").str.json_decode(pl.String))
        # The result of a formula is the reward, and no part of it.
        .filter(~col("name").str.starts_with("= "))
        .sort(*STEP, "name")
    )


def _mean_characters(owners: pl.LazyFrame, replies: pl.LazyFrame) -> pl.LazyFrame:
    """Returns each step's mean characters of output per trace, since most trainers log no count of tokens."""
    texts = [col(name).str.len_chars().cast(pl.Int64) for name in ("content", "reasoning")]
    calls = col("tool_calls").list.eval(pl.element().struct["arguments"].str.len_chars()).list.sum()
    lengths = replies.select("trace_id", length=pl.sum_horizontal(*texts, calls))
    mean = col("length").sum() / col("trace_id").n_unique()
    return owners.join(lengths, on="trace_id").group_by(STEP).agg(mean_output_characters=mean)


def _mean_per_token(owners: pl.LazyFrame, sums: pl.LazyFrame, name: str) -> pl.LazyFrame:
    """Returns each step's mean over all tokens, as the column `name`, from the result of `_stream_sums`."""
    mean = (col("total").sum() / col("tokens").sum()).fill_nan(None)
    return owners.join(sums, on="trace_id").group_by(STEP).agg(mean.alias(name))


def _stream_sums(replies: pl.LazyFrame, name: str, *against: str) -> pl.LazyFrame:
    """Returns, for each reply that has the array `name`, the sum and the count of its finite values.

    If a list column is given as `against`, the distances from that column's values are summed instead.
    """
    entry = pl.element().struct
    found = col("arrays").list.filter((entry["name"] == name) & (entry["dtype"] == "float32")).list.first()
    streams = replies.select("trace_id", *against, data=found.struct["data"]).drop_nulls()
    for column in against:
        streams = streams.filter(col("data").bin.size() == 4 * col(column).list.len())
    sums = pl.struct("data", *against).map_batches(_sum_rows, _SUMS, is_elementwise=True)
    return streams.select("trace_id", sums=sums).unnest("sums")


def _sum_rows(rows: pl.Series) -> pl.Series:
    """Sums each row's float32 bytes in NumPy, since Polars cannot read bytes as a list of any length."""
    data, *against = rows.struct.unnest()
    values = np.frombuffer(b"".join(data), np.float32).astype(np.float64)
    for lists in against:
        values = np.abs(values - lists.explode(empty_as_null=False).to_numpy())
    known = np.isfinite(values)
    owners = np.repeat(np.arange(len(rows)), data.bin.size().to_numpy() // 4)[known]
    sums = {"total": np.bincount(owners, values[known], len(rows)), "tokens": np.bincount(owners, minlength=len(rows))}
    return pl.DataFrame(sums, _SUMS.to_schema()).to_struct()


def by_task(traces: pl.LazyFrame, threshold: float, k: int | Iterable[int]) -> pl.LazyFrame:
    """Returns a row for each run, phase and task, with its pass rate and pass@k. `threshold` or more passes."""
    sizes = list(dict.fromkeys(k)) if isinstance(k, Iterable) else [k]
    if not all(type(size) is int and size > 0 for size in sizes):
        raise UsageError(f"`k` must be whole numbers from 1, not {k!r:.60}")
    passed = col("reward") >= threshold - ROUNDING * abs(threshold)
    return (
        traces.filter(USABLE)
        .drop_nulls("task_key")
        .group_by(TASK)
        .agg(
            rollouts=col("episode_id").n_unique(),
            mean_reward=col("reward").mean(),
            pass_rate=passed.mean(),
            scored=col("reward").count().cast(pl.Int64),
            passed=passed.sum().cast(pl.Int64),
        )
        .with_columns(_pass_at(size).alias(f"pass_at_{size}") for size in sizes)
        .sort(TASK)
    )


def _pass_at(k: int) -> pl.Expr:
    """Returns the chance that k of the scored rollouts, drawn without replacement, include one that passed."""
    failed = col("scored") - col("passed")
    misses = [(failed - drawn).clip(0) / (col("scored") - drawn) for drawn in range(k)]
    return pl.when(col("scored") >= k).then(1 - pl.fold(pl.lit(1.0), lambda chance, miss: chance * miss, misses))

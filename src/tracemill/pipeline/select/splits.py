"""Gives each trace its split: the one that its log holds it out in, or else one by a hash of its question or task.

The hash is of that key alone, so adding logs moves a trace only if they tie its key to another.
"""

from bisect import bisect_right
from collections.abc import Mapping
from hashlib import sha256
from itertools import accumulate

import polars as pl
from polars import col

from tracemill.folder.frames import gather
from tracemill.folder.shards import Shard
from tracemill.views.reasons import Reason

# A first question that opens more tasks than this is a greeting or a few-shot example, and ties none of them together.
_MOST_TASKS_OF_A_QUESTION = 20
# Words that open more tasks than this, such as "Summarise." under many system prompts, are no question to hold out.
_MOST_TASKS_OF_A_HELD_QUESTION = 5
_COLUMNS = "run_id episode_id task_key family question_id opening_id agent path nodes phase".split()

_IS_HELD_OUT = col("held_out").is_not_null()


def assign_splits(traces: pl.DataFrame, all_shards: Mapping[int, Shard], shares: Mapping[str, float]) -> pl.DataFrame:
    """Returns each trace's `split`, and two marks of a trace that would leak data from one split into another.

    The marks are `asks_held_out` and `apart_from_parent`. `traces` has `held_out` and `excluded` for all traces.
    """
    hashed = pl.lit(next(iter(shares)), pl.Categorical)
    if traces.is_empty() or (len(shares) == 1 and not traces["held_out"].count()):
        traces = traces.with_columns(split=hashed, asks_held_out=False, apart_from_parent=False)
        return traces.select("split", "asks_held_out", "apart_from_parent")

    traces = gather(all_shards, "traces", _COLUMNS).hstack(traces.select("held_out", "excluded"))
    if len(shares) > 1:
        traces = _with_keys(traces)
        keys = traces["key"].unique()
        hashed = col("key").replace_strict(keys, [_split_of(key, shares) for key in keys])
    split = pl.coalesce(col("held_out").cast(pl.String), hashed.cast(pl.String)).cast(pl.Categorical)
    traces = traces.with_columns(split=split, asks_held_out=_asks_held_out_question())

    # A subagent keeps its own split, which holds without its parent's file too. But it works on the parent's task,
    # and the parent quotes its question and its answer, so it is left out if that split is another.
    is_subagent = (col("agent").eq_missing("subagent") | (col("path") != _of_parent("path"))) & ~_IS_HELD_OUT
    return traces.select(
        "split",
        asks_held_out=col("asks_held_out") | (is_subagent & _of_parent("asks_held_out")).fill_null(False),
        apart_from_parent=(is_subagent & (col("split") != _of_parent("split"))).fill_null(False),
    )


def _asks_held_out_question() -> pl.Expr:
    """Returns whether a trace is not held out, but opens as one that is."""
    holds_out = _IS_HELD_OUT & col("excluded").ne_missing(Reason.WHERE.value)
    is_instruction = col("task_key").n_unique().over("opening_id") > _MOST_TASKS_OF_A_HELD_QUESTION
    is_held_question = holds_out.any().over("opening_id") & ~is_instruction
    is_held_task = holds_out.any().over("task_key", "opening_id")
    # A run that evaluates on its training prompts has not held those out.
    may_leak = ~_IS_HELD_OUT & col("opening_id").is_not_null() & col("phase").ne_missing("train")
    return may_leak & (is_held_question | is_held_task)


def _of_parent(column: str) -> pl.Expr:
    """Returns a column's value for the first trace of the episode, or null if that is itself a subagent."""
    return pl.when(col("agent").ne_missing("subagent").first().over("episode_id")).then(
        col(column).first().over("episode_id")
    )


def _with_keys(traces: pl.DataFrame) -> pl.DataFrame:
    """Adds `key`, which is the same for all traces that must share a split.

    A folder of version 0.2.0 has no `question_id`, so its traces keep the keys that they were built with.
    """
    # The rows made of one long conversation differ in their openings too, but also in their length.
    traces = traces.with_columns(openings=col("opening_id").n_unique().over("question_id", "nodes"))
    is_example = col("openings").max().over("question_id") > _MOST_TASKS_OF_A_QUESTION
    traces = traces.with_columns(question=pl.when(is_example).then("opening_id").otherwise("question_id"))
    is_main_agent = col("episode_id").is_first_distinct() & col("agent").ne_missing("subagent")
    traces = traces.with_columns(own_key=pl.coalesce("family", "question", "task_key", "run_id"))
    leaders = _with_shared_keys(traces.filter(is_main_agent & col("question").is_not_null()))

    def key_by(column: str, of_leader: str) -> pl.Expr:
        """Returns the key of the leader whose `of_leader` equals the trace's `column`."""
        known = leaders.drop_nulls(of_leader).unique(of_leader, keep="first")
        return col(column).replace_strict(known[of_leader], known["key"], default=None, return_dtype=pl.String)

    # An agent in a file of its own must get the same key when that file is read alone.
    is_with_leader = col("path").eq_missing(col("path").first().over("episode_id"))
    key = pl.coalesce(
        key_by("family", "own_key"),
        key_by("family", "task_key"),
        "family",
        pl.when(is_with_leader).then(key_by("episode_id", "episode_id")),
        "own_key",
    )
    return traces.with_columns(key=key)


def _with_shared_keys(leaders: pl.DataFrame) -> pl.DataFrame:
    """Adds `key`: the least `own_key` among the traces that a family, a task or a first question connects."""
    is_greeting = col("family").drop_nulls().n_unique().over("question") > _MOST_TASKS_OF_A_QUESTION
    leaders = leaders.with_columns(key="own_key", question=pl.when(~is_greeting).then("question"))
    while True:
        before = leaders["key"]
        for tie in ("question", "task_key", "own_key"):
            least = pl.when(col(tie).is_not_null()).then(col("key").min().over(tie))
            leaders = leaders.with_columns(key=pl.coalesce(least, "key"))
        if leaders["key"].equals(before):
            return leaders


def _split_of(key: str, shares: Mapping[str, float]) -> str:
    """Returns the split of a key. The splits divide the range of the hash, `train` first and the others by name."""
    names = sorted(shares, key=lambda name: (name != "train", name))
    ends = list(accumulate(shares[name] for name in names))
    place = int.from_bytes(sha256(key.encode()).digest()[:8]) / 2**64
    return names[min(bisect_right(ends, place), len(names) - 1)]

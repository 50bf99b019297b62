"""Give each trace its split: the one that its log holds it out in, or else one by a hash of its question or task.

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

# A first question that opens more tasks than this is a greeting or a few-shot example, and ties none of them together.
_MOST_TASKS_OF_A_QUESTION = 20
# Words that open more tasks than this, such as "Summarise." under many system prompts, are no question to hold out.
_MOST_TASKS_OF_A_HELD_QUESTION = 5
_COLUMNS = "run_id episode_id task_key family question_id opening_id agent path nodes phase".split()


def split_of(key: str, shares: Mapping[str, float]) -> str:
    """The splits divide the range of the hash with `train` first and the others by name."""
    names = sorted(shares, key=lambda name: (name != "train", name))
    place = int.from_bytes(sha256(key.encode()).digest()[:8]) / 2**64
    return names[min(bisect_right(list(accumulate(shares[name] for name in names)), place), len(names) - 1)]


def main_split(shares: Mapping[str, float]) -> str:
    """The split whose exports carry no suffix."""
    return "train" if "train" in shares else min(shares)


def assign_splits(traces: pl.DataFrame, all_shards: Mapping[int, Shard], shares: Mapping[str, float]) -> pl.DataFrame:
    """Returns each trace's `split`, and `leaks`: whether it would train on a question that is held out.

    `traces` has `held_out` and `excluded`, for all traces in order.
    """
    hashed, leaks = pl.lit(next(iter(shares))), pl.lit(False)
    if traces.height and (len(shares) > 1 or traces["held_out"].count()):
        traces = gather(all_shards, "traces", _COLUMNS).hstack(traces.select("held_out", "excluded"))
        if len(shares) > 1:
            traces = _with_keys(traces)
            keys = traces["key"].unique()
            hashed = col("key").replace_strict(keys, [split_of(key, shares) for key in keys])
        is_held = col("held_out").is_not_null()
        holds = is_held & col("excluded").ne_missing("--where")
        is_instruction = col("task_key").n_unique().over("opening_id") > _MOST_TASKS_OF_A_HELD_QUESTION
        is_asked = holds.any().over("task_key", "opening_id") | (holds.any().over("opening_id") & ~is_instruction)
        # A run that evaluates on its training prompts has not held those out.
        leaks = is_asked & ~is_held & col("opening_id").is_not_null() & col("phase").ne_missing("train")
    split = pl.coalesce(col("held_out").cast(pl.String), hashed).cast(pl.Categorical)
    return traces.with_columns(split=split, leaks=leaks).select("split", "leaks")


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
    leaders = _tied(traces.filter(is_main_agent & col("question").is_not_null()))

    def key_by(column: str, of_leader: str) -> pl.Expr:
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


def _tied(leaders: pl.DataFrame) -> pl.DataFrame:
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

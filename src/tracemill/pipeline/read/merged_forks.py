"""Trains a reply exactly once where a merge brings together sessions and forks that no adapter read together.

Builds that each saw one of them both sampled it. Builds that saw both may have given it to different ones, so that the
copies of the traces that stay hold it only as context.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from polars import DataFrame, col

from tracemill.adapters.sessions.files import related
from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Result, Task
from tracemill.folder import shards as shard_files
from tracemill.folder.frames import gather
from tracemill.folder.parquet import write_table
from tracemill.folder.shards import Shard, content_of, weight_of
from tracemill.model.ids import stable_id
from tracemill.pipeline.read.carry import NODE_KEY
from tracemill.pipeline.read.shared_replies import IS_SESSION, adopt_task, disown_task, with_results
from tracemill.pipeline.reconcile.amend import with_columns
from tracemill.storage.blobs import BlobStore

# A copy of a reply keeps all of these, the ids of its calls included.
_COPIED_COLUMNS = ("timestamp", "content", "reasoning", "tool_calls")
_REPLY = ["timestamp", "hash"]


def settle_merged_forks(
    shards: dict[int, Shard], unreconciled: Mapping[int, Shard], origins: Mapping[int, int], runner: Runner
) -> dict[int, Shard]:
    """Returns the shards with each shared reply sampled once, and the sessions that share it in one family.

    `unreconciled` still has every copy of each trace. `origins` numbers the shards of both by their built folder.
    """
    if not origins or (relatives := _possible_relatives(unreconciled, origins)).is_empty():
        return shards
    sessions = _sessions(shards).filter(col("trace_id").is_in(relatives.implode()))
    replies = _replies(shards, sessions).with_columns(
        began=col("timestamp").min().over("trace_id"), ended=col("timestamp").max().over("trace_id")
    )
    # A reply goes to the session that ended first, unless it is withdrawn there.
    replies = replies.filter(col("trace_id").n_unique().over(_REPLY) > 1).sort("withdrawn", "ended", *NODE_KEY)
    copies = replies.filter("sampled").filter(col("trace_id") != col("trace_id").first().over(_REPLY))
    ownerless = replies.filter(~col("sampled").any().over(_REPLY))

    tasks = {}
    for number, own in _by_shard(copies):
        shard, nodes = shards[number], sorted(own.select(NODE_KEY).rows())
        key = stable_id("disown", content_of(shard), nodes)
        tasks[number] = Task(disown_task, (shard, nodes), f"shard {number}", weight_of(shard), key)
    shards = with_results(shards, tasks, runner)
    shards = _give_back(shards, ownerless, unreconciled, runner)
    return _join_families(shards, replies.join(sessions, on=["shard", "trace_id"]), runner)


def _sessions(shards: Mapping[int, Shard]) -> DataFrame:
    return gather(shards, "traces", ["trace_id", "run_id", "episode_id", "family"]).filter(IS_SESSION)


def _possible_relatives(shards: Mapping[int, Shard], origins: Mapping[int, int]) -> pl.Series:
    """Returns the ids of the sessions that may share replies with another, where they are not all of one origin.

    A fork begins with what it copied, so only the time of each session's first reply is held and looked for.
    """
    sessions = _sessions(shards)
    firsts = [part.group_by("trace_id").agg(col("timestamp").min()) for part in _turns(shards, sessions, ["timestamp"])]
    times = pl.concat(firsts).select("timestamp").unique()
    holders = pl.concat(part.join(times, on="timestamp").unique() for part in _turns(shards, sessions, ["timestamp"]))
    origin = col("shard").replace_strict(origins, return_dtype=pl.Int32)
    is_shared = (col("trace_id").n_unique().over("timestamp") > 1) & (origin.n_unique().over("timestamp") > 1)
    return holders.filter(is_shared)["trace_id"].unique()


def _turns(shards: Mapping[int, Shard], traces: DataFrame, columns: Sequence[str]) -> Iterator[DataFrame]:
    """Yields `shard`, `trace_id` and these columns of the traces' assistant messages that have a time, in parts."""
    names = ["trace_id", "role", *columns]
    is_turn = (pc.field("role") == "assistant") & pc.field("timestamp").is_valid()
    groups = (
        (number, group.filter(is_turn & pc.field("trace_id").isin(own["trace_id"].to_list())))
        for number, own in _by_shard(traces)
        for group in shard_files.row_groups(shards[number].get("messages"), names)
    )
    for number, group in chain([(0, shard_files.read({}, "messages", names))], groups):
        yield DataFrame(group).drop("role").with_columns(shard=pl.lit(number, pl.UInt32))


def _replies(shards: Mapping[int, Shard], traces: DataFrame) -> DataFrame:
    """Returns the place, the state, the time and a hash of each reply that these traces hold, if only as context."""
    state = ["node", "sampled", "withdrawn", "incomplete"]
    return pl.concat(
        part.select("shard", "trace_id", *state, "timestamp", hash=pl.struct(_COPIED_COLUMNS).hash())
        for part in _turns(shards, traces, [*state, *_COPIED_COLUMNS])
    )


def _give_back(
    shards: dict[int, Shard], ownerless: DataFrame, unreconciled: Mapping[int, Shard], runner: Runner
) -> dict[int, Shard]:
    """Samples each of these replies in a trace of which a copy that went had sampled it."""
    holders = _sessions(unreconciled).join(ownerless, on="trace_id", how="semi")
    lost = ownerless.drop("incomplete").join(
        _replies(unreconciled, holders).filter("sampled"), on=["trace_id", *_REPLY], suffix="_before"
    )
    lost = lost.sort("withdrawn", "ended", col("node") != col("node_before"), *NODE_KEY, "shard_before", "node_before")
    tasks = {}
    for number, own in _by_shard(lost.unique(_REPLY, keep="first", maintain_order=True)):
        shard, places = shards[number], sorted(own.select(*NODE_KEY, "shard_before", "node_before").rows())
        earlier = {other: unreconciled[other] for other in sorted(set(own["shard_before"]))}
        reasons = own.sort(NODE_KEY)["incomplete"].to_list()
        key = stable_id("give back", content_of(shard), list(map(content_of, earlier.values())), places)
        tasks[number] = Task(
            give_back_task, (shard, earlier, places, reasons), f"shard {number}", weight_of(shard), key
        )
    return with_results(shards, tasks, runner)


def give_back_task(
    store: BlobStore,
    shard: Shard,
    earlier: Mapping[int, Shard],
    places: Sequence[tuple[str, int, int, int]],
    incomplete: Sequence[str | None],
) -> Result:
    """Samples replies again. `places` has each one's trace and node, and the shard and node that have its calls."""
    nodes = {(trace_id, number, before): node for trace_id, node, number, before in places}
    calls = []
    for number, other in earlier.items():
        rows = shard_files.read(other, "calls")
        owners = zip(rows["trace_id"].to_pylist(), rows["node"].to_pylist(), strict=True)
        rows = with_columns(rows, node=[nodes.get((trace_id, number, node)) for trace_id, node in owners])
        calls.append(rows.filter(rows["node"].is_valid()))
    return adopt_task(store, shard, [place[:2] for place in places], incomplete, pa.concat_tables(calls))


def _join_families(shards: dict[int, Shard], replies: DataFrame, runner: Runner) -> dict[int, Shard]:
    """Gives the sessions that share replies the family of the one that began first, and so one split.

    A fork that begins at a compaction opens with another prompt than its session.
    """
    sessions = replies.sort("began", "trace_id").group_by("shard", "episode_id", maintain_order=True)
    marks = pl.format("{} {}", *_REPLY)
    changes: dict[int, dict[str, str]] = {}
    for relatives in related(sessions.agg(col("family").first(), marks=marks).to_dicts(), lambda row: row["marks"]):
        for row in relatives:
            if row["family"] != relatives[0]["family"]:
                changes.setdefault(row["shard"], {})[row["episode_id"]] = relatives[0]["family"]
    tasks = {}
    for number, families in sorted(changes.items()):
        key = stable_id("families", content_of(shards[number]), sorted(families.items()))
        tasks[number] = Task(
            families_task, (shards[number], families), f"shard {number}", weight_of(shards[number]), key
        )
    return with_results(shards, tasks, runner)


def families_task(store: BlobStore, shard: Shard, families: Mapping[str, str]) -> Result:
    """Moves the traces of these episodes to other families. A trace with none keeps none."""
    traces = shard_files.read(shard, "traces")
    known = zip(traces["episode_id"].to_pylist(), traces["family"].to_pylist(), strict=True)
    traces = with_columns(traces, family=[family and families.get(episode, family) for episode, family in known])
    return Result({**shard, "traces": write_table(store, traces)})


def _by_shard(rows: DataFrame) -> list[tuple[int, DataFrame]]:
    return [(number, own) for (number,), own in sorted(rows.partition_by("shard", as_dict=True).items())]

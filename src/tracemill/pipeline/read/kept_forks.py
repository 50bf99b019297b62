"""Keeps what a fork copied from its session from counting twice, once only the session's rows are left."""

from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc
from polars import DataFrame, col

from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Result, Task
from tracemill.folder import shards as shard_files
from tracemill.folder.frames import gather
from tracemill.folder.manifest import files_of
from tracemill.folder.parquet import write_table
from tracemill.folder.schema.columns import TEXT
from tracemill.folder.shards import Shard, content_of, shards_in, weight_of
from tracemill.model.ids import stable_id
from tracemill.pipeline.read.carry import NODE_KEY, USAGE_KEY
from tracemill.pipeline.read.shared_replies import (
    IS_SESSION,
    Node,
    disown_task,
    row_keys,
    with_calls,
    with_results,
    with_tokens,
)
from tracemill.pipeline.read.stored import StoredInput
from tracemill.storage.blobs import Blob, BlobStore

_REPLY_KEY = (*NODE_KEY, "content")


def settle_kept_forks(shards: dict[int, Shard], stored: Sequence[StoredInput], runner: Runner) -> dict[int, Shard]:
    """Keeps a deleted session's replies and usage from counting again in its forks, which were parsed without it."""
    output = next((each for each in stored if each.is_output), None)
    if output is None:
        return shards
    before = shards_in(files_of(output.folder, output.manifest))
    traces = gather(before, "traces", ["trace_id", "run_id", "episode_id", "family", "path", "nodes"])
    is_kept = col("path").is_in([entry["path"] for entry in output.entries])
    relatives = traces.filter(IS_SESSION).filter(is_kept.any().over("family")).rename({"shard": "earlier"})
    kept, forks = relatives.filter(is_kept), relatives.filter(~is_kept)
    shards = _settle_replies(shards, before, forks, runner)
    return _settle_usage(shards, before, forks, kept, runner)


def _settle_replies(
    shards: dict[int, Shard], before: Mapping[int, Shard], forks: DataFrame, runner: Runner
) -> dict[int, Shard]:
    """Runs `kept_forks_task` on each shard that holds a fork. `forks` has their traces in the last build, `before`."""
    had_messages = forks.filter(col("nodes") > 0).select("trace_id", "earlier")
    now = gather(shards, "traces", ["trace_id", "nodes"]).filter(col("nodes") > 0).join(had_messages, on="trace_id")
    tasks = {}
    for number, trace_ids, numbers in now.group_by("shard").agg("trace_id", "earlier").sort("shard").iter_rows():
        shard, earlier = shards[number], [before[other]["messages"] for other in sorted(set(numbers))]
        key = stable_id("forks", content_of(shard), [blob.sha256 for blob in earlier], sorted(trace_ids))
        tasks[number] = Task(kept_forks_task, (shard, earlier, trace_ids), f"shard {number}", weight_of(shard), key)
    return with_results(shards, tasks, runner)


def _settle_usage(
    shards: dict[int, Shard], before: Mapping[int, Shard], forks: DataFrame, kept: DataFrame, runner: Runner
) -> dict[int, Shard]:
    """Runs `fork_usage_task` on each shard that holds a fork, with the kept traces of the same families."""
    now = gather(shards, "traces", ["trace_id"]).join(forks.select("trace_id", "family", "earlier"), on="trace_id")
    tasks = {}
    for (number,), own in sorted(now.partition_by("shard", as_dict=True).items()):
        sources = kept.join(own, on="family", how="semi")
        numbers = sorted({*own["earlier"], *sources["earlier"]})
        earlier = [before[other]["calls"] for other in numbers if "calls" in before[other]]
        shard, trace_ids, kept_ids = shards[number], sorted(own["trace_id"]), sorted(sources["trace_id"])
        key = stable_id("fork usage", content_of(shard), [blob.sha256 for blob in earlier], trace_ids, kept_ids)
        arguments = shard, earlier, trace_ids, kept_ids
        tasks[number] = Task(fork_usage_task, arguments, f"shard {number}", weight_of(shard), key)
    return with_results(shards, tasks, runner)


def kept_forks_task(store: BlobStore, shard: Shard, earlier: Sequence[Blob], trace_ids: Sequence[str]) -> Result:
    """Turns into context those replies of these traces that were context in the last build's messages.

    A fork repeats the replies of its session. Once that log is deleted, only the last build knows whose they are.
    """

    def turns(files: Sequence[Blob], sampled: bool) -> Iterator[pa.Table]:
        is_turn = pc.field("trace_id").isin(trace_ids) & (pc.field("role") == "assistant")
        for file in files:
            for group in shard_files.row_groups(file, [*_REPLY_KEY, "role", "sampled"]):
                yield group.filter(is_turn & (pc.field("sampled") == sampled))

    context = pa.chunked_array([row_keys(group, _REPLY_KEY) for group in turns(earlier, sampled=False)], TEXT)
    nodes: list[Node] = []
    for replies in turns([shard["messages"]], sampled=True):
        inherited = replies.filter(pc.is_in(row_keys(replies, _REPLY_KEY), context))
        nodes += zip(*(inherited[name].to_pylist() for name in NODE_KEY), strict=True)
    return disown_task(store, shard, nodes) if nodes else Result(shard)


def fork_usage_task(
    store: BlobStore, shard: Shard, earlier: Sequence[Blob], trace_ids: Sequence[str], kept_ids: Sequence[str]
) -> Result:
    """Drops from these traces the calls without a reply that only repeat the usage of a kept trace.

    `earlier` holds the last build's calls. Usage that it gave to the fork itself stays.
    """
    forks, kept = pa.array(trace_ids, TEXT), pa.array(kept_ids, TEXT)
    own_key = ("trace_id", *USAGE_KEY)
    calls = shard_files.read(shard, "calls")
    is_related = pc.field("trace_id").isin(pa.concat_arrays([forks, kept]))
    groups = (group.filter(is_related) for file in earlier for group in shard_files.row_groups(file, own_key))
    before = pa.concat_tables([calls.select(own_key).slice(0, 0), *groups])
    of_kept = row_keys(before.filter(pc.field("trace_id").isin(kept)), USAGE_KEY)
    is_bare_usage = pc.and_(calls["node"].is_null(), calls["input_tokens"].is_valid())
    is_candidate = pc.and_(pc.is_in(calls["trace_id"], forks), is_bare_usage)
    is_in_kept = pc.is_in(row_keys(calls, USAGE_KEY), of_kept)
    was_own = pc.is_in(row_keys(calls, own_key), row_keys(before, own_key))
    is_repeated = pc.and_(is_candidate, pc.and_not(is_in_kept, was_own))
    repeated, calls = calls.filter(is_repeated), calls.filter(pc.invert(is_repeated))
    if not repeated.num_rows:
        return Result(shard)
    traces = shard_files.read(shard, "traces")
    return Result(with_calls(store, shard, calls) | {"traces": write_table(store, with_tokens(traces, repeated, -1))})

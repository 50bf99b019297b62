"""Keeps what a fork copied from its session from counting twice, where no adapter read the two together.

That is so when the session's log is deleted and its rows are kept, and when builds are merged.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from polars import DataFrame, col

from tracemill.adapters.signals import add_signals
from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Result, Task
from tracemill.folder import shards as shard_files
from tracemill.folder.frames import gather
from tracemill.folder.manifest import files_of
from tracemill.folder.media import Media
from tracemill.folder.parquet import ParquetFile, write_table
from tracemill.folder.schema.columns import TEXT, schema_of
from tracemill.folder.schema.tables import Message, Trace
from tracemill.folder.shards import Shard, content_of, shards_in, weight_of
from tracemill.model.ids import stable_id
from tracemill.pipeline.read.carry import NODE_KEY, USAGE_KEY, with_messages
from tracemill.pipeline.read.stored import StoredInput
from tracemill.pipeline.reconcile.amend import with_columns
from tracemill.storage.blobs import Blob, BlobStore

_REPLY_KEY = (*NODE_KEY, "content")
# A copy of a reply keeps all of these, the ids of its calls included.
_COPIED_COLUMNS = ("timestamp", "content", "reasoning", "tool_calls")
# A session is a run with one episode.
_IS_SESSION = (col("run_id") == col("episode_id")) & col("family").is_not_null()


def settle_forks(
    shards: dict[int, Shard], stored: Sequence[StoredInput], origins: Mapping[int, int], runner: Runner
) -> dict[int, Shard]:
    """Returns the shards with each copied reply sampled once. `origins` numbers them by their built folder."""
    return _settle_merged(_settle_kept(shards, stored, runner), origins, runner)


def _settle_merged(shards: dict[int, Shard], origins: Mapping[int, int], runner: Runner) -> dict[int, Shard]:
    """Leaves a reply that sessions of several origins sampled to the one that ended first, if it is not withdrawn."""
    if not origins:
        return shards
    sessions = gather(shards, "traces", ["trace_id", "run_id", "episode_id", "family"]).filter(_IS_SESSION)
    relatives = sessions.filter(
        col("shard").replace_strict(origins, return_dtype=pl.Int32).n_unique().over("family") > 1
    )
    if relatives.is_empty():
        return shards
    by_shard = relatives.group_by("shard").agg("trace_id").iter_rows()
    replies = pl.concat(_timed_replies(shards[number], trace_ids) for number, trace_ids in by_shard)
    replies = replies.join(relatives, on="trace_id").sort(
        "withdrawn", col("timestamp").max().over("trace_id"), *NODE_KEY
    )
    copies = replies.filter(col("trace_id") != col("trace_id").first().over("family", "timestamp", "hash"))
    tasks = {}
    for (number,), own in sorted(copies.partition_by("shard", as_dict=True).items()):
        shard, nodes = shards[number], sorted(own.select(NODE_KEY).rows())
        key = stable_id("copies", content_of(shard), nodes)
        tasks[number] = Task(copies_task, (shard, nodes), f"shard {number}", weight_of(shard), key)
    return _with_results(shards, tasks, runner)


def _timed_replies(shard: Shard, trace_ids: Sequence[str]) -> DataFrame:
    """Returns the place, the time and a hash of each reply of these traces that is sampled and has a time."""
    columns = [*NODE_KEY, "sampled", "withdrawn", *_COPIED_COLUMNS]
    is_wanted = pc.field("trace_id").isin(trace_ids) & pc.field("sampled") & pc.field("timestamp").is_valid()
    groups = chain([shard_files.read({}, "messages", columns)], shard_files.row_groups(shard.get("messages"), columns))
    kept = *NODE_KEY, "withdrawn", "timestamp"
    return pl.concat(
        DataFrame(group.filter(is_wanted)).select(*kept, hash=pl.struct(_COPIED_COLUMNS).hash()) for group in groups
    )


def _settle_kept(shards: dict[int, Shard], stored: Sequence[StoredInput], runner: Runner) -> dict[int, Shard]:
    """Keeps a deleted session's replies and usage from counting again in its forks, which were parsed without it."""
    output = next((each for each in stored if each.is_output), None)
    if output is None:
        return shards
    before = shards_in(files_of(output.folder, output.manifest))
    traces = gather(before, "traces", ["trace_id", "run_id", "episode_id", "family", "path", "nodes"])
    is_kept = col("path").is_in([entry["path"] for entry in output.entries])
    relatives = traces.filter(_IS_SESSION).filter(is_kept.any().over("family")).rename({"shard": "earlier"})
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
    return _with_results(shards, tasks, runner)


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
    return _with_results(shards, tasks, runner)


def _with_results(shards: dict[int, Shard], tasks: Mapping[int, Task], runner: Runner) -> dict[int, Shard]:
    """Returns the shards, with those that have a task replaced by its result."""
    results = runner.run("carry", list(tasks.values()))
    return shards | {number: result.files for number, result in zip(tasks, results, strict=True)}


def kept_forks_task(store: BlobStore, shard: Shard, earlier: Sequence[Blob], trace_ids: Sequence[str]) -> Result:
    """Turns into context those replies of these traces that were context in the last build's messages.

    A fork repeats the replies of its session. Once that log is deleted, only the last build knows whose they are.
    """

    def turns(files: Sequence[Blob], sampled: bool) -> Iterator[pa.Table]:
        is_turn = pc.field("trace_id").isin(trace_ids) & (pc.field("role") == "assistant")
        for file in files:
            for group in shard_files.row_groups(file, [*_REPLY_KEY, "role", "sampled"]):
                yield group.filter(is_turn & (pc.field("sampled") == sampled))

    context = pa.chunked_array([_row_keys(group, _REPLY_KEY) for group in turns(earlier, sampled=False)], TEXT)
    nodes: list[tuple[str, int]] = []
    for replies in turns([shard["messages"]], sampled=True):
        inherited = replies.filter(pc.is_in(_row_keys(replies, _REPLY_KEY), context))
        nodes += zip(*(inherited[name].to_pylist() for name in NODE_KEY), strict=True)
    return copies_task(store, shard, nodes) if nodes else Result(shard)


def copies_task(store: BlobStore, shard: Shard, nodes: Sequence[tuple[str, int]]) -> Result:
    """Turns the replies at these traces and nodes into context, and takes their calls out of the counts."""
    copies = _row_keys(pa.table(list(zip(*nodes, strict=True)), NODE_KEY), NODE_KEY)
    trace_file, message_file = ParquetFile(store, schema_of(Trace)), ParquetFile(store, schema_of(Message))
    calls, media = shard_files.read(shard, "calls"), Media.of_shards([shard])
    for traces, messages in with_messages(shard, shard_files.read(shard, "traces")):
        is_copy = pc.is_in(_row_keys(messages, NODE_KEY), copies)
        own = messages.select(NODE_KEY).filter(is_copy)
        is_repeated = pc.is_in(_row_keys(calls, NODE_KEY), _row_keys(own, NODE_KEY))
        repeated, calls = calls.filter(is_repeated), calls.filter(pc.invert(is_repeated))
        messages = with_columns(
            messages,
            sampled=pc.and_not(messages["sampled"], is_copy).to_pylist(),
            incomplete=pc.if_else(is_copy, pa.scalar(None, TEXT), messages["incomplete"]).to_pylist(),
        )
        totals = {name: _subtract(traces, name, repeated, repeated[name]) for name in ("input_tokens", "output_tokens")}
        totals["replies"] = _subtract(traces, "replies", own, pa.repeat(1, own.num_rows))
        traces, messages = add_signals(
            with_columns(traces, **totals).combine_chunks(), messages.combine_chunks(), media.read
        )
        trace_file.write(traces)
        message_file.write(messages)
    files = {table: blob for table, blob in shard.items() if table != "calls"}
    if calls.num_rows:
        files["calls"] = write_table(store, calls)
    return Result(files | {"traces": trace_file.finish(), "messages": message_file.finish()})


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
    of_kept = _row_keys(before.filter(pc.field("trace_id").isin(kept)), USAGE_KEY)
    is_bare_usage = pc.and_(calls["node"].is_null(), calls["input_tokens"].is_valid())
    is_candidate = pc.and_(pc.is_in(calls["trace_id"], forks), is_bare_usage)
    is_in_kept = pc.is_in(_row_keys(calls, USAGE_KEY), of_kept)
    was_own = pc.is_in(_row_keys(calls, own_key), _row_keys(before, own_key))
    is_repeated = pc.and_(is_candidate, pc.and_not(is_in_kept, was_own))
    repeated, calls = calls.filter(is_repeated), calls.filter(pc.invert(is_repeated))
    if not repeated.num_rows:
        return Result(shard)
    traces = shard_files.read(shard, "traces")
    totals = {name: _subtract(traces, name, repeated, repeated[name]) for name in ("input_tokens", "output_tokens")}
    files = {table: blob for table, blob in shard.items() if table != "calls"}
    if calls.num_rows:
        files["calls"] = write_table(store, calls)
    return Result(files | {"traces": write_table(store, with_columns(traces, **totals))})


def _subtract(traces: pa.Table, column: str, rows: pa.Table, amounts: pa.Array) -> list[int | None]:
    """Returns a column of `traces`, less the amounts of each trace's rows."""
    owners = pc.index_in(rows["trace_id"], traces["trace_id"].combine_chunks()).to_numpy()
    sums = np.bincount(owners, amounts.fill_null(0).to_numpy(), traces.num_rows).astype(np.int64).tolist()
    return [total and total - part for total, part in zip(traces[column].to_pylist(), sums, strict=True)]


def _row_keys(rows: pa.Table, columns: Sequence[str]) -> pa.Array:
    """Joins these columns into one string for each row."""
    texts = (rows[name].cast(TEXT) for name in columns)
    return pc.binary_join_element_wise(*texts, "\x1f", null_handling="replace").combine_chunks()

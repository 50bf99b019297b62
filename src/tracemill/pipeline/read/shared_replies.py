"""Rewrites a shard so that a reply which a session and its fork both hold counts in one trace and not in the other."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from polars import col

from tracemill.adapters.signals import add_signals
from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Result, Task
from tracemill.folder import shards as shard_files
from tracemill.folder.media import Media
from tracemill.folder.parquet import ParquetFile, write_table
from tracemill.folder.schema.columns import TEXT, schema_of
from tracemill.folder.schema.tables import Message, Trace
from tracemill.folder.shards import Shard
from tracemill.pipeline.read.carry import NODE_KEY, with_messages
from tracemill.pipeline.reconcile.amend import with_columns
from tracemill.storage.blobs import BlobStore

# A trace's id and a node in it.
Node = tuple[str, int]

# A session is a run with one episode.
IS_SESSION = (col("run_id") == col("episode_id")) & col("family").is_not_null()


def with_results(shards: dict[int, Shard], tasks: Mapping[int, Task], runner: Runner) -> dict[int, Shard]:
    """Returns the shards, with those that have a task replaced by its result."""
    results = runner.run("carry", list(tasks.values()))
    return shards | {number: result.files for number, result in zip(tasks, results, strict=True)}


def disown_task(store: BlobStore, shard: Shard, nodes: Sequence[Node]) -> Result:
    """Turns the replies at these nodes into context, and takes their calls out of the counts."""
    copies = _keys_of(nodes)
    calls = shard_files.read(shard, "calls")
    is_repeated = pc.is_in(row_keys(calls, NODE_KEY), copies)

    def change(traces: pa.Table, messages: pa.Table) -> tuple[pa.Table, pa.Table]:
        is_copy = pc.is_in(row_keys(messages, NODE_KEY), copies)
        traces = _with_totals(traces, messages.select(NODE_KEY).filter(is_copy), calls.filter(is_repeated), -1)
        return traces, with_columns(
            messages,
            sampled=pc.and_not(messages["sampled"], is_copy).to_pylist(),
            incomplete=pc.if_else(is_copy, pa.scalar(None, TEXT), messages["incomplete"]).to_pylist(),
        )

    return Result(with_calls(store, _rewritten(store, shard, change), calls.filter(pc.invert(is_repeated))))


def adopt_task(
    store: BlobStore, shard: Shard, nodes: Sequence[Node], incomplete: Sequence[str | None], their_calls: pa.Table
) -> Result:
    """Turns the context at these nodes into sampled replies, with these values of `incomplete` and these calls."""
    adopted, reasons = _keys_of(nodes), pa.array(incomplete, TEXT)

    def change(traces: pa.Table, messages: pa.Table) -> tuple[pa.Table, pa.Table]:
        places = pc.index_in(row_keys(messages, NODE_KEY), adopted)
        is_adopted = places.is_valid()
        traces = _with_totals(traces, messages.select(NODE_KEY).filter(is_adopted), their_calls, 1)
        return traces, with_columns(
            messages,
            sampled=pc.or_(messages["sampled"], is_adopted).to_pylist(),
            incomplete=pc.if_else(is_adopted, reasons.take(places), messages["incomplete"]).to_pylist(),
        )

    # What a fork shares with its session comes before its own calls.
    calls = pa.concat_tables([their_calls, shard_files.read(shard, "calls")])
    trace_ids = shard_files.read(shard, "traces", ["trace_id"])["trace_id"].combine_chunks()
    calls = calls.take(pc.sort_indices(pc.index_in(calls["trace_id"], trace_ids)))
    return Result(with_calls(store, _rewritten(store, shard, change), calls))


def with_calls(store: BlobStore, shard: Shard, calls: pa.Table) -> Shard:
    """Returns the shard with these calls in place of its own."""
    files = {table: blob for table, blob in shard.items() if table != "calls"}
    return files | {"calls": write_table(store, calls)} if calls.num_rows else files


def with_tokens(traces: pa.Table, calls: pa.Table, sign: int) -> pa.Table:
    """Adds the tokens of each trace's calls to its totals, or with a `sign` of -1 subtracts them."""
    names = "input_tokens", "output_tokens"
    return with_columns(traces, **{name: _summed(traces, name, calls, calls[name], sign) for name in names})


def row_keys(rows: pa.Table, columns: Sequence[str]) -> pa.Array:
    """Joins these columns into one string for each row."""
    texts = (rows[name].cast(TEXT) for name in columns)
    return pc.binary_join_element_wise(*texts, "\x1f", null_handling="replace").combine_chunks()


def _keys_of(nodes: Sequence[Node]) -> pa.Array:
    return row_keys(pa.table(list(zip(*nodes, strict=True)), NODE_KEY), NODE_KEY)


def _rewritten(
    store: BlobStore, shard: Shard, change: Callable[[pa.Table, pa.Table], tuple[pa.Table, pa.Table]]
) -> Shard:
    """Returns the shard with its traces and messages changed, a few at a time, and their signals found again."""
    trace_file, message_file = ParquetFile(store, schema_of(Trace)), ParquetFile(store, schema_of(Message))
    media = Media.of_shards([shard])
    for rows in with_messages(shard, shard_files.read(shard, "traces")):
        traces, messages = change(*rows)
        traces, messages = add_signals(traces.combine_chunks(), messages.combine_chunks(), media.read)
        trace_file.write(traces)
        message_file.write(messages)
    return {**shard, "traces": trace_file.finish(), "messages": message_file.finish()}


def _with_totals(traces: pa.Table, replies: pa.Table, calls: pa.Table, sign: int) -> pa.Table:
    """Adds these replies, and those of the calls that made them, to the totals of their traces, or subtracts them."""
    calls = calls.filter(pc.is_in(row_keys(calls, NODE_KEY), row_keys(replies, NODE_KEY)))
    counts = _summed(traces, "replies", replies, pa.repeat(1, replies.num_rows), sign)
    return with_columns(with_tokens(traces, calls, sign), replies=counts)


def _summed(traces: pa.Table, column: str, rows: pa.Table, amounts: pa.Array, sign: int) -> list[int | None]:
    """Returns a column of `traces`, with the amounts of each trace's rows added or subtracted."""
    owners = pc.index_in(rows["trace_id"], traces["trace_id"].combine_chunks()).to_numpy()
    sums = np.bincount(owners, amounts.fill_null(0).to_numpy(), traces.num_rows).astype(np.int64).tolist()
    totals = zip(traces[column].to_pylist(), sums, strict=True)
    return [(total or 0) + sign * part if part else total for total, part in totals]

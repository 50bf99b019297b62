"""A fork repeats the replies of its session. Once that log is deleted, only the last build knows whose they are."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.adapters.signals.columns import add_signals
from tracemill.folder import shards
from tracemill.folder.parquet import ParquetFile, write_table
from tracemill.folder.schema.columns import TEXT, schema_of
from tracemill.folder.schema.tables import Message, Trace
from tracemill.folder.shards import Shard
from tracemill.pipeline.transforms.annotate import with_columns
from tracemill.pipeline.transforms.carry import with_messages
from tracemill.storage.blobs import Blob, BlobStore

_OF_REPLY = ["trace_id", "node", "content"]


def without_inherited(store: BlobStore, shard: Shard, earlier: Sequence[Blob], trace_ids: Sequence[str]) -> Shard:
    """Turns into context those replies of these traces that are context in `earlier`, which are files of messages."""
    wanted = pa.array(trace_ids, TEXT)

    def turns(files: Sequence[Blob], sampled: bool) -> pa.Array:
        is_turn = pc.field("trace_id").isin(wanted) & (pc.field("role") == "assistant")
        groups = (group for file in files for group in shards.row_groups(file, [*_OF_REPLY, "role", "sampled"]))
        found = [_keys(group.filter(is_turn & (pc.field("sampled") == sampled)), _OF_REPLY) for group in groups]
        return pa.concat_arrays([wanted[:0], *found])

    replies = turns([shard["messages"]], sampled=True)
    if not len(inherited := replies.filter(pc.is_in(replies, turns(earlier, sampled=False)))):
        return shard
    trace_file, message_file = ParquetFile(store, schema_of(Trace)), ParquetFile(store, schema_of(Message))
    calls = shards.read(shard, "calls")
    for traces, messages in with_messages(shard, shards.read(shard, "traces")):
        is_inherited = pc.is_in(_keys(messages, _OF_REPLY), inherited)
        nodes = messages.select(_OF_REPLY[:2]).filter(is_inherited)
        is_repeated = pc.is_in(_keys(calls, _OF_REPLY[:2]), _keys(nodes, _OF_REPLY[:2]))
        repeated, calls = calls.filter(is_repeated), calls.filter(pc.invert(is_repeated))
        messages = with_columns(
            messages,
            sampled=pc.and_not(messages["sampled"], is_inherited).to_pylist(),
            incomplete=pc.if_else(is_inherited, pa.scalar(None, TEXT), messages["incomplete"]).to_pylist(),
        )
        totals = {name: _less(traces, name, repeated, repeated[name]) for name in ("input_tokens", "output_tokens")}
        totals["replies"] = _less(traces, "replies", nodes, pa.repeat(1, nodes.num_rows))
        traces, messages = add_signals(with_columns(traces, **totals).combine_chunks(), messages.combine_chunks())
        trace_file.write(traces)
        message_file.write(messages)
    others = {table: blob for table, blob in shard.items() if table != "calls"}
    others |= {"calls": write_table(store, calls)} if calls.num_rows else {}
    return others | {"traces": trace_file.finish(), "messages": message_file.finish()}


def _keys(rows: pa.Table, columns: Sequence[str]) -> pa.Array:
    texts = (rows[name].cast(TEXT) for name in columns)
    return pc.binary_join_element_wise(*texts, "\x1f", null_handling="replace").combine_chunks()


def _less(traces: pa.Table, column: str, rows: pa.Table, amounts: pa.Array) -> list[int | None]:
    """Returns a column of `traces`, less the amounts of each trace's rows."""
    owners = pc.index_in(rows["trace_id"], traces["trace_id"].combine_chunks()).to_numpy()
    sums = np.bincount(owners, amounts.fill_null(0).to_numpy(), traces.num_rows).astype(np.int64).tolist()
    return [total and total - part for total, part in zip(traces[column].to_pylist(), sums, strict=True)]

"""Leaves out the replies behind an attachment that is not published. They may say what it showed."""

from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from tracemill.folder.schema.arrow import Nesting
from tracemill.folder.schema.columns import JSON_LIST
from tracemill.folder.shards import Shard
from tracemill.model.jsontext import loads
from tracemill.release.redaction.attachments import FullRedactor, may_hold_attachments
from tracemill.release.rewrite.columns import batches, is_among, string_arrays, with_column, with_nulls

# A file may be a part of a message, or be spelled out in any of its text.
_SHOWN_TO_THE_MODEL = ("content", "parts", "reasoning", "tool_calls")
# Where a row of these columns loses an attachment, the replies before it are still a row.
_CAN_END_EARLY = ("completion", "messages")


def trace_ends(shard: Shard, redactor: FullRedactor) -> dict[str, int]:
    """Returns, for each trace that loses an attachment, how many of its first messages may be published."""
    ends: dict[str, int] = {}
    if "messages" not in shard:
        return ends
    for batch in batches(shard["messages"], ["trace_id", "node", "role", *_SHOWN_TO_THE_MODEL]):
        suspects = [
            (int(rows[at]), texts[at])
            for name in _SHOWN_TO_THE_MODEL
            for texts, rows in string_arrays(batch[name])
            for at in may_hold_attachments(texts)
        ]
        for row, text in sorted(suspects, key=itemgetter(0)):
            trace = batch["trace_id"][row].as_py()
            if trace not in ends and redactor.removes_file_from(text.as_py()):
                node = batch["node"][row].as_py()
                # A question stays, with a mark in the place of its file. A reply that lost one is not to be trained.
                ends[trace] = node if batch["role"][row].as_py() == "assistant" else node + 1
    return ends


def is_before_end(batch: pa.RecordBatch, ends: dict[str, int]) -> np.ndarray:
    """Returns, for each row of `messages` or `calls`, whether it lies before its trace's end."""
    rows = zip(batch["trace_id"].to_pylist(), batch["node"].to_pylist(), strict=True)
    return np.array([trace not in ends or (node is not None and node < ends[trace]) for trace, node in rows], np.bool_)


def shortened_traces(traces: pa.RecordBatch, ends: dict[str, int]) -> pa.RecordBatch:
    """Gives the traces their new number of messages. `extra` goes, since it may repeat the last reply."""
    ids = traces["trace_id"].to_pylist()
    nodes = [ends.get(trace, count) for trace, count in zip(ids, traces["nodes"].to_pylist(), strict=True)]
    traces = with_column(traces, "nodes", pa.array(nodes, traces["nodes"].type))
    return with_nulls(traces, ["extra"], is_among(traces["trace_id"], ends))


def rows_before_attachments(batch: pa.RecordBatch, redactor: FullRedactor) -> dict[int, pa.RecordBatch | None]:
    """Returns what is left of each row of a view that loses an attachment: its earlier replies, or None."""
    # By row, the column and the place in it of the first message that loses a file.
    losses: dict[int, tuple[str, int]] = {}
    for name in (field.name for field in batch.schema if field.type == JSON_LIST and field.name != "tools"):
        messages, nesting = batch[name].flatten().storage, Nesting.of(batch[name])
        for at in may_hold_attachments(messages):
            row = int(nesting.owner[at])
            if row not in losses and redactor.removes_file_from(messages[at].as_py()):
                losses[row] = name, at - int(nesting.offsets[row])
    return {row: ending_before(batch.slice(row, 1), name, place) for row, (name, place) in losses.items()}


def ending_before(row: pa.RecordBatch, name: str, place: int) -> pa.RecordBatch | None:
    """Returns the row up to its last trained reply before message `place` of a column, or None if there is none."""
    if name not in _CAN_END_EARLY:
        return None
    if "trained" in row.schema.names:
        is_trained = row["trained"][0].as_py()
    else:
        is_trained = [loads(text)["role"] == "assistant" for text in row[name].flatten().storage[:place].to_pylist()]
    replies = [at for at in range(place) if is_trained[at]]
    if not replies:
        return None
    end = replies[-1] + 1
    lengths = {name: end, "trained": end, "nodes": len(replies)}
    for column in lengths.keys() & row.schema.names:
        row = with_column(row, column, _first_items(row[column], lengths[column]))
    return with_column(row, "num_tokens", pa.nulls(1, row["num_tokens"].type))


def _first_items(one_list: pa.Array, count: int) -> Any:
    """Shortens the only list in an array to `count` items."""
    return pa.ListArray.from_arrays([0, count], one_list.flatten()[:count], type=one_list.type)

"""Leave out the replies behind an attachment that is not published. They may say what it showed."""

from typing import Any

import numpy as np
import pyarrow as pa

from tracemill.folder.schema.arrow import Nesting
from tracemill.folder.schema.columns import JSON_LIST
from tracemill.folder.shards import Shard
from tracemill.model.jsontext import loads
from tracemill.release.redaction.attachments import FullRedactor, may_hold_attachments
from tracemill.release.rewrite.columns import batches, with_column

BEHIND_AN_ATTACHMENT = "a reply follows an image or another binary attachment"
# Where a row of these columns loses an attachment, the replies before it are still a row.
_CAN_END_EARLY = ("completion", "messages")


def trace_ends(shard: Shard, redactor: FullRedactor) -> dict[str, int]:
    """Returns, for each trace that loses an attachment, how many of its first messages may be published."""
    ends: dict[str, int] = {}
    for batch in batches(shard["messages"], ["trace_id", "node", "role", "parts"]) if "messages" in shard else ():
        for at in may_hold_attachments(batch["parts"]):
            trace = batch["trace_id"][at].as_py()
            if trace not in ends and redactor.loses_part(loads(batch["parts"][at].as_py())):
                ends[trace] = batch["node"][at].as_py() + (batch["role"][at].as_py() != "assistant")
    return ends


def is_before_end(batch: pa.RecordBatch, ends: dict[str, int]) -> np.ndarray:
    """Returns, for each row of `messages` or `calls`, whether it lies before its trace's end."""
    rows = zip(batch["trace_id"].to_pylist(), batch["node"].to_pylist(), strict=True)
    return np.array([trace not in ends or (node is not None and node < ends[trace]) for trace, node in rows], np.bool_)


def shortened_traces(traces: pa.RecordBatch, ends: dict[str, int]) -> pa.RecordBatch:
    """Gives the traces their new number of messages. `extra` goes, since it may repeat the last reply."""
    ids = traces["trace_id"].to_pylist()
    nodes = [ends.get(trace, count) for trace, count in zip(ids, traces["nodes"].to_pylist(), strict=True)]
    whole = pa.array([None if trace in ends else row for row, trace in enumerate(ids)], pa.int64())
    traces = with_column(traces, "nodes", pa.array(nodes, traces["nodes"].type))
    return with_column(traces, "extra", traces["extra"].take(whole))


def rows_before_attachments(batch: pa.RecordBatch, redactor: FullRedactor) -> dict[int, pa.RecordBatch | None]:
    """Returns what is left of each row of a view that loses an attachment: its earlier replies, or None."""
    losses: dict[int, tuple[str, int]] = {}
    for name in (field.name for field in batch.schema if field.type == JSON_LIST and field.name != "tools"):
        messages, nesting = batch[name].flatten().storage, Nesting.of(batch[name])
        for at in may_hold_attachments(messages):
            row = int(nesting.owner[at])
            if row not in losses and redactor.loses_part(loads(messages[at].as_py()).get("content")):
                losses[row] = name, at - int(nesting.offsets[row])
    return {row: _ending_before(batch.slice(row, 1), name, place) for row, (name, place) in losses.items()}


def _ending_before(row: pa.RecordBatch, name: str, place: int) -> pa.RecordBatch | None:
    if name not in _CAN_END_EARLY:
        return None
    texts: list[str] = row[name].flatten().storage.to_pylist()[:place]
    names = row.schema.names
    is_trained = row["trained"][0].as_py() if "trained" in names else [loads(t)["role"] == "assistant" for t in texts]
    if not (replies := [at for at in range(place) if is_trained[at]]):
        return None
    end = replies[-1] + 1
    lengths = {name: end, "trained": end, "nodes": len(replies)}
    for column in lengths.keys() & names:
        row = with_column(row, column, _first(row[column], lengths[column]))
    return with_column(row, "num_tokens", pa.nulls(1, row["num_tokens"].type))


def _first(one_list: pa.Array, count: int) -> Any:
    return pa.ListArray.from_arrays([0, count], one_list.flatten()[:count], type=one_list.type)

"""Foresees output that gives each reply with its whole history, and so grows with the square of a conversation."""

from collections.abc import Iterable

import numpy as np
import pyarrow.compute as pc

from tracemill.folder.schema.arrow import Nesting, flags
from tracemill.folder.shards import Shard
from tracemill.folder.trees import TraceBatch, trace_batches

_TEXTS = ("content", "parts", "reasoning")
_LARGE_BYTES, _LARGE_FACTOR = 10_000_000, 10


def repetition(parts: Iterable[tuple[Shard, np.ndarray | None]]) -> str | None:
    """Says in words how much such output grows, if that is much. A shard may have a mask of the traces that count."""
    once = repeated = 0
    for shard, wanted in parts:
        if "messages" not in shard:
            continue
        for batch in trace_batches(shard, ["nodes"]):
            of_trace = Nesting(np.diff(batch.starts))
            sizes = _message_bytes(batch)
            if wanted is not None:
                sizes *= wanted[batch.span][of_trace.owner]
            once += int(sizes.sum())
            repeated += int(_with_history(sizes, batch, of_trace)[flags(batch.column("sampled"))].sum())
    if repeated < max(_LARGE_BYTES, _LARGE_FACTOR * once):
        return None
    return f"{once / 1e6:,.1f} MB of messages become about {repeated / 1e6:,.0f} MB"


def _message_bytes(batch: TraceBatch) -> np.ndarray:
    """Returns the size of each message's texts and arguments."""
    calls = batch.column("tool_calls")
    sizes = Nesting.of(calls).total(pc.binary_length(calls.flatten().field("arguments")).to_numpy())
    for name in _TEXTS:
        sizes += pc.binary_length(batch.column(name)).fill_null(0).to_numpy()
    return sizes


def _with_history(sizes: np.ndarray, batch: TraceBatch, of_trace: Nesting) -> np.ndarray:
    """Returns, for each message, the size of all from its root to itself."""
    parents = batch.column("parent").fill_null(-1).to_numpy()
    children = np.flatnonzero(parents >= 0)
    parent_rows = (parents + of_trace.starts[of_trace.owner])[children]
    totals = sizes.tolist()
    for child, parent in zip(children.tolist(), parent_rows.tolist(), strict=True):
        totals[child] += totals[parent]
    return np.array(totals)

"""Foresee output that gives each reply with its whole history, and so grows with the square of a conversation."""

from collections.abc import Iterable

import numpy as np
import pyarrow.compute as pc

from tracemill.folder.schema.arrow import Nesting, flags
from tracemill.folder.shards import Shard
from tracemill.folder.trees import trace_batches

_TEXTS = ("content", "parts", "reasoning")
_LARGE_BYTES, _LARGE_FACTOR = 10_000_000, 10


def repetition(parts: Iterable[tuple[Shard, np.ndarray | None]]) -> str | None:
    """How much it grows, in words, if that is much. Each shard may come with a mask of the traces that count."""
    once = repeated = 0
    for shard, wanted in parts:
        for batch in trace_batches(shard, ["nodes"]) if "messages" in shard else ():
            of_trace, calls = Nesting(np.diff(batch.starts)), batch.column("tool_calls")
            sizes = Nesting.of(calls).total(pc.binary_length(calls.flatten().field("arguments")).to_numpy())
            sizes += sum(pc.binary_length(batch.column(name)).fill_null(0).to_numpy() for name in _TEXTS)
            sizes *= True if wanted is None else wanted[batch.span][of_trace.owner]
            # For each message, the size of all from its root to itself.
            totals, parents = sizes.tolist(), batch.column("parent").fill_null(-1).to_numpy()
            children = np.flatnonzero(parents >= 0)
            rows = (parents + of_trace.starts[of_trace.owner])[children]
            for child, parent in zip(children.tolist(), rows.tolist(), strict=True):
                totals[child] += totals[parent]
            once += int(sizes.sum())
            repeated += int(np.array(totals)[flags(batch.column("sampled"))].sum())
    if repeated < max(_LARGE_BYTES, _LARGE_FACTOR * once):
        return None
    return f"{once / 1e6:,.1f} MB of messages become about {repeated / 1e6:,.0f} MB"

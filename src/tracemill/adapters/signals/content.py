"""A hash of each conversation, whatever its file, ids and times. Lists of these are kept, so it must not change."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from tracemill.adapters.signals.forest import Forest, joined
from tracemill.folder.schema.arrow import flags

_SAID = ("content", "parts", "reasoning")


def content_ids(forest: Forest) -> list[str]:
    said = joined(*(forest[name] for name in ("parent", "role", "sampled", "name", "tools", *_SAID)), _calls(forest))
    bounds = np.frombuffer(said.buffers()[1], np.int64)[forest.starts].tolist()
    text = memoryview(said.buffers()[2])
    ids = [
        xxh3_128_hexdigest(text[start:end], xxh3_64_intdigest(tools.encode()) if tools else 0)
        for (start, end), tools in zip(pairwise(bounds), forest.traces["tools"].to_pylist(), strict=True)
    ]
    # Where a reply was logged only as tokens, they are all that tells two conversations apart.
    tokens = forest["token_ids"]
    silent = flags(forest["sampled"]) & flags(tokens.is_valid()) & flags(forest["tool_calls"].is_null())
    for name in _SAID:
        silent &= ~flags(pc.not_equal(forest[name], ""))
    for trace in np.flatnonzero(forest.count(silent)):
        own = tokens.slice(forest.starts[trace], forest.sizes[trace]).flatten()
        ids[trace] = xxh3_128_hexdigest(ids[trace].encode() + own.to_numpy().tobytes())
    return ids


def _calls(forest: Forest) -> pa.Array:
    """Without their ids, which are random."""
    calls = forest["tool_calls"]
    each = joined(calls.values.field("name"), calls.values.field("arguments"))
    return pc.binary_join(pa.ListArray.from_arrays(calls.offsets, each), pa.scalar("", pa.large_string()))

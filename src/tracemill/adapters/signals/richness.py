"""Rank the copies of one trace by how much they record."""

import numpy as np
import pyarrow.compute as pc

from tracemill.folder.schema.arrow import Columns, Nesting, flags


def richness(traces: Columns, messages: Columns, of_messages: Nesting) -> np.ndarray:
    """Returns a number for each trace that orders by nodes, then by the arrays and scores recorded."""
    found = np.zeros(len(of_messages.owner), np.int64)
    for name in messages.keys() & {"token_ids", "logprobs", "arrays"}:
        lengths = pc.list_value_length(messages[name]).fill_null(0).to_numpy()
        found += lengths if name == "arrays" else lengths > 0
    for name in messages.keys() & {"advantages", "routed_experts", "sampling_mask", "top_logprobs"}:
        found += flags(messages[name].is_valid())
    scored = [flags(traces[name].is_valid()) for name in traces.keys() & {"advantage", "reward"}]
    return np.asarray((of_messages.sizes << 32) + sum(scored, of_messages.total(found)))

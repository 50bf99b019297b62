"""Fill in the columns of `traces` and `messages` that follow from the messages."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.adapters.signals.calls import OUTCOMES, Calls
from tracemill.adapters.signals.content import content_ids
from tracemill.adapters.signals.forest import NO_ROW, Forest
from tracemill.adapters.signals.opening import opening_columns
from tracemill.folder.schema.arrow import flags
from tracemill.options.building import FAULTS


def add_signals(traces: pa.Table, messages: pa.Table) -> tuple[pa.Table, pa.Table]:
    """`messages` holds all the messages of these traces, in order. Each column is one chunk."""
    forest = Forest(traces, messages)
    none = np.zeros(traces.num_rows, np.int32)
    counts = {f"{kind}_calls": pa.array(none) for kind in ("tool", *FAULTS)}
    if len(forest["tool_calls"].values):
        calls = Calls(forest)
        faults = calls.faults()
        counts = _counts(forest, calls, faults)
        messages = _with(messages, faults=_faults_by_reply(forest, calls, faults))
    can_tell = forest.count(flags(forest["interruption"].is_valid())) > 0
    interruptions = pa.array(forest.count(flags(forest["interruption"])), mask=~can_tell)
    content_id = pa.array(content_ids(forest))
    traces = _with(traces, **counts, content_id=content_id, interruptions=interruptions, finished=_finished(forest))
    is_evaluation = flags(pc.equal(traces["phase"].chunk(0), "eval"))
    held_out = pc.if_else(pa.array(is_evaluation), "eval", traces["held_out"].chunk(0))
    return _with(traces, **opening_columns(forest), held_out=held_out), messages


def _counts(forest: Forest, calls: Calls, faults: dict[str, np.ndarray]) -> dict[str, pa.Array]:
    results = calls.result[calls.sampled & (calls.result != NO_ROW)]
    judged = results[flags(forest["outcome"].is_valid())[results]]
    unknown = (forest.count(results) > 0) & (forest.count(judged) == 0)
    return {
        f"{kind}_calls": pa.array(forest.count(calls.reply[marked]), mask=unknown if kind in OUTCOMES else None)
        for kind, marked in {"tool": calls.sampled, **faults}.items()
    }


def _faults_by_reply(forest: Forest, calls: Calls, faults: dict[str, np.ndarray]) -> pa.Array:
    has = np.zeros((len(forest.rows), len(FAULTS)), bool)
    for at, kind in enumerate(FAULTS):
        has[calls.reply[faults[kind]], at] = True
    sizes = has.sum(axis=1)
    offsets = pa.array(np.concatenate([[0], np.cumsum(sizes)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, pa.array(FAULTS).take(np.nonzero(has)[1]), mask=pa.array(sizes == 0))


def _finished(forest: Forest) -> pa.Array:
    """The end is the last turn that was not withdrawn. A closing note from the client is no turn."""
    turns = np.flatnonzero(~flags(forest["withdrawn"]) & ~forest.equals("role", "system"))
    is_last = np.diff(forest.trace_of[turns], append=-1) != 0
    closes = forest.equals("role", "assistant") & ~flags(pc.greater(pc.list_value_length(forest["tool_calls"]), 0))
    finished = (forest.count(turns[is_last & closes[turns]]) > 0) | flags(forest.traces["submitted"].chunk(0))
    return pa.array(finished, mask=~finished & (forest.sizes == 0))


def _with(table: pa.Table, **columns: pa.Array) -> pa.Table:
    for name, values in columns.items():
        field = table.schema.field(name)
        table = table.set_column(table.schema.get_field_index(name), field, values.cast(field.type))
    return table

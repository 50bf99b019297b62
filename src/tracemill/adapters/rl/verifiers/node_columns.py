"""The nodes of many traces as columns. A node with a rarer field is read by `nodes.py`, all but its token streams."""

from functools import reduce
from itertools import chain, compress, repeat
from operator import iconcat
from typing import Any

import numpy as np
import pyarrow as pa

from tracemill.adapters.batches import Objects
from tracemill.adapters.rl.verifiers.nodes import (
    MESSAGE_KEYS,
    NAMED_STREAMS,
    STREAM_TYPES,
    USUAL_KEYS,
    mark_rejected_compactions,
    read_node,
)
from tracemill.folder.schema.arrow import Columns, checked_columns, number_lists
from tracemill.folder.schema.columns import NAMED_ARRAYS, schema_of
from tracemill.folder.schema.tables import Message
from tracemill.model.arrays import vector
from tracemill.model.jsontext import finite
from tracemill.providers.roles import role_of

_TEXTS = {"content": "content", "reasoning": "reasoning_content", "tool_call_id": "tool_call_id", "name": "name"}
_RARER = "content parts tool_calls tools routed_experts sampling_mask top_logprobs arrays extra gap unknown".split()


def node_columns(by_trace: list[list[Any]]) -> Columns:
    nodes = Objects(list(chain.from_iterable(by_trace)))
    said = Objects(nodes["message"])
    roles = {role: role_of(role) for role in set(said["role"])}
    columns: Columns = {name: said[key] for name, key in _TEXTS.items() if key in said.keys}
    columns |= {
        "parent": nodes["parent"],
        "role": list(map(roles.__getitem__, said["role"])),
        "sampled": nodes.get("sampled", False),
        "timestamp": nodes.mapped(finite, "timestamp"),
    }
    for at in _rarer_nodes(nodes, said):
        row = read_node({key: value for key, value in nodes.all[at].items() if key not in STREAM_TYPES}, False)
        for name in _RARER:
            if value := getattr(row, name):
                (columns.get(name) or columns.setdefault(name, [None] * len(nodes.all)))[at] = value
        if row.parts is not None:
            columns["content"][at] = row.content
    if "unknown" in columns:
        columns["unknown"] = [names or () for names in columns["unknown"]]
    if any(nodes["semantic_parents"]):
        columns["withdrawn"] = [withdrawn for own in by_trace for withdrawn in _withdrawn(own)]

    named = []
    for name, dtype in STREAM_TYPES.items():
        if name in nodes.keys:
            flat, sizes = _joined(nodes[name], dtype, name)
            if name in NAMED_STREAMS:
                named.append(_as_named(name, flat, sizes))
            else:
                columns[name] = number_lists(flat, sizes, schema_of(Message).field(name).type)
    if "arrays" in columns:
        others = checked_columns(Message, {"arrays": columns["arrays"]})["arrays"]
        named.append((others.value_parent_indices().to_numpy(), others.values))
    if named:
        columns["arrays"] = _by_node(named, len(nodes.all))
    return columns


def _rarer_nodes(nodes: Objects, said: Objects) -> list[int]:
    marks = [nodes["semantic_parents"], said["tool_calls"], [type(text) is list for text in said["content"]]]
    for holders, known in ((nodes, USUAL_KEYS | {"semantic_parents"}), (said, MESSAGE_KEYS)):
        if others := holders.keys - known:
            logged = (others.intersection(holder) for holder in holders.all)
            marks.append(
                [any(own[key] is not None for key in keys) for own, keys in zip(holders.all, logged, strict=True)]
            )
    return sorted({at for marked in marks if any(marked) for at in compress(range(len(marked)), marked)})


def _withdrawn(nodes: list[Any]) -> list[bool]:
    messages = [Message(role="user", parent=node.get("parent")) for node in nodes]
    mark_rejected_compactions(nodes, messages)
    return [message.withdrawn for message in messages]


def _joined(streams: list[Any], dtype: np.dtype, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The streams end to end, and the length of each, which is -1 for null."""
    kinds = set(map(type, streams))
    if not (are_lists := kinds <= {list, type(None)}):
        streams = list(map(vector, streams, repeat(dtype), repeat(name)))
    present = [stream for stream in streams if stream is not None]
    flat = vector(reduce(iconcat, present, []), dtype, name) if are_lists else np.concatenate(present)
    sizes = [-1 if stream is None else len(stream) for stream in streams]
    return flat, np.fromiter(sizes, np.int64, len(sizes))


def _as_named(name: str, flat: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, pa.Array]:
    """The nodes in which the stream is not empty, and their entries in `arrays`."""
    nodes = np.flatnonzero(sizes > 0)
    offsets = pa.array(np.concatenate([[0], np.cumsum(sizes[nodes])]) * flat.itemsize, pa.int32())
    data = pa.Array.from_buffers(pa.binary(), len(nodes), [None, offsets.buffers()[1], pa.py_buffer(flat)])
    shapes = pa.ListArray.from_arrays(np.arange(len(nodes) + 1, dtype=np.int32), sizes[nodes])
    fields = [pa.repeat(name, len(nodes)), pa.repeat(flat.dtype.name, len(nodes)), shapes, data]
    return nodes, pa.StructArray.from_arrays(fields, fields=list(NAMED_ARRAYS.value_type))


def _by_node(named: list[tuple[np.ndarray, pa.Array]], count: int) -> pa.Array:
    nodes, entries = named[0]
    if len(named) > 1:
        nodes = np.concatenate([nodes for nodes, _ in named])
        entries = pa.concat_arrays([entries for _, entries in named]).take(np.argsort(nodes, kind="stable"))
    sizes = np.bincount(nodes, minlength=count)
    offsets = pa.array(np.concatenate([[0], np.cumsum(sizes)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, entries, type=NAMED_ARRAYS, mask=pa.array(sizes == 0))

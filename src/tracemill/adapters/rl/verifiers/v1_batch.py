"""Reads many v1 rows of JSON at once, as columns. The tables are those that `v1.store` gives one row at a time."""

from functools import reduce
from itertools import chain, compress, repeat
from operator import iconcat
from typing import Any

import numpy as np
import pyarrow as pa

from tracemill.adapters.base import Unit
from tracemill.adapters.batches import Batch, Objects, columns_of
from tracemill.adapters.metadata import GROUPING_KEYS, weighted_entries
from tracemill.adapters.rl.verifiers import v1
from tracemill.adapters.rl.verifiers.nodes import (
    MESSAGE_KEYS,
    NAMED_STREAMS,
    STREAM_TYPES,
    USUAL_KEYS,
    mark_rejected_compactions,
    read_node,
)
from tracemill.adapters.rl.verifiers.v1 import phases
from tracemill.folder.schema.arrow import Columns, checked_columns, number_lists
from tracemill.folder.schema.columns import NAMED_ARRAYS, schema_of
from tracemill.folder.schema.tables import Call, Message, Run, Timing
from tracemill.model.arrays import vector
from tracemill.model.fields import identifier
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps_each, finite
from tracemill.providers.roles import role_of

_PLACING_KEYS = GROUPING_KEYS | {"run", "kind"}
_BARE_CALL = ("node", "model", "finish_reason")
# The text columns of `messages`, and their keys in a node's message.
_TEXTS = {"content": "content", "reasoning": "reasoning_content", "tool_call_id": "tool_call_id", "name": "name"}
# The columns that `read_node` fills in for a node that is more than text.
_RARER = "content parts tool_calls tools routed_experts sampling_mask top_logprobs arrays extra gap unknown".split()


def to_batch(logged: list[dict[str, Any]], lines: list[int], unit: Unit) -> tuple[Batch, list[Run]]:
    """Returns the batch for some rows and their line numbers, and the runs that they belong to."""
    rows = Objects([row if "traces" in row else v1.wrapped(row) for row in logged])
    path = unit.file.path
    by_episode = rows.lists("traces")
    traces = Objects(list(chain.from_iterable(by_episode)))
    firsts = [(own[0] or {}) if own else {} for own in by_episode]
    if _PLACING_KEYS.isdisjoint(rows.keys | traces.keys):
        places = [v1.place_of({}, {}, unit)] * len(lines)
    else:
        places = list(map(v1.place_of, rows.all, firsts, repeat(unit)))
    run_ids, run_names, steps, phase = map(list, zip(*places, strict=True))
    tasks = [task or first.get("task") for task, first in zip(rows["task"], firsts, strict=True)]
    ids = [given or stable_id(path, line) for given, line in zip(_ids(rows["id"]), lines, strict=True)]
    episodes = {
        "run_id": run_ids,
        "episode_id": ids,
        "group_id": _ids(list(map(v1.group_of, rows.all))),
        "task_key": list(map(v1.task_key, tasks)),
        "task": dumps_each(tasks),
        "step": steps,
        "ok": _ok_column(rows),
        "errors": rows.json("errors"),
        "path": [path] * len(lines),
        "line": lines,
        "extra": rows.extra(v1.EPISODE_KEYS),
    }
    sizes = list(map(len, by_episode))
    # For each trace, its episode and its position there.
    owners = [(episode, at) for episode, size in enumerate(sizes) for at in range(size)]
    nodes, calls, call_columns = _nodes_and_calls(traces)
    columns = _trace_columns(traces, calls)
    held_out = list(map(v1.held_out_of, rows.all, firsts, tasks))
    columns |= {
        "trace_id": [
            given or stable_id(ids[episode], at)
            for given, (episode, at) in zip(_ids(traces["id"]), owners, strict=True)
        ],
        "phase": [phase[episode] for episode, _ in owners],
        "family": [episodes["task_key"][episode] for episode, _ in owners],
        "held_out": [held_out[episode] for episode, _ in owners],
        "nodes": list(map(len, nodes)),
    }
    batch = Batch(
        episodes=episodes,
        traces=columns,
        messages=_node_columns(nodes),
        calls=call_columns,
        traces_per_episode=sizes,
        calls_per_trace=list(map(len, calls)),
        replaceable=unit.context["stream"],
    )
    if "timing" in traces.keys:
        spans = list(map(phases, traces["timing"], columns["agent"], [steps[episode] for episode, _ in owners]))
        timings = columns_of(Timing, list(chain.from_iterable(spans)))
        batch = batch._replace(timings=timings, timings_per_trace=list(map(len, spans)))
    models = {episode: model for (episode, at), model in zip(owners, columns["model"], strict=True) if not at}
    runs = zip(run_ids, run_names, map(models.get, range(len(lines))), rows.mapped(v1.env_of, "env"), strict=True)
    return batch, [v1.run_row(*run, unit) for run in dict.fromkeys(runs)]


def _ids(logged: list[Any]) -> list[str | None]:
    return [each if type(each) is str and each else identifier(each, "an id") for each in logged]


def _ok_column(holders: Objects) -> list[Any]:
    return list(map(v1.is_ok, holders.all)) if None in (logged := holders["ok"]) else logged


def _nodes_and_calls(traces: Objects) -> tuple[list[list[Any]], list[list[Any]], Columns]:
    """Returns the logged nodes and calls of each trace, and the columns of all the calls."""
    nodes, calls = traces.lists("nodes"), traces.lists("calls")
    if not all(calls):
        calls = list(map(v1.logged_calls, traces.all, nodes))
    every = Objects(list(chain.from_iterable(calls)))
    if every.keys.issubset(_BARE_CALL):
        return nodes, calls, {name: every[name] for name in _BARE_CALL}
    return nodes, calls, columns_of(Call, list(map(v1.read_call, every.all)))


def _trace_columns(traces: Objects, calls: list[list[Any]]) -> Columns:
    """Returns the columns of `traces` that do not depend on the episode."""
    agents, every = Objects(traces["agent"]), Objects(list(chain.from_iterable(calls)))
    models = zip(Objects(agents["config"])["model"], agents["model"], calls, strict=True)
    scored = traces.mapped(weighted_entries, "rewards")
    truncated = traces.mapped(v1.hit_a_limit, "stop_condition")
    if "length" in every["finish_reason"]:
        truncated = [hit or _last_reason(own) == "length" for hit, own in zip(truncated, calls, strict=True)]
    columns = {
        "agent": agents["name"],
        "model": [
            configured or named or next(filter(None, (call.get("model") for call in own)), None)
            for configured, named, own in models
        ],
        "reward": [reward for reward, _ in scored],
        "rewards": dumps_each([entries for _, entries in scored]),
        "metrics": traces.json("metrics"),
        "ok": _ok_column(traces),
        "trainable": agents.get("trainable", True),
        "dropped": traces["dropped"],
        "truncated": truncated,
        "stop_condition": traces["stop_condition"],
        "submitted": traces.mapped(v1.submitted, "stop_condition"),
        "task": traces.json("task"),
        "extra": traces.extra(v1.TRACE_KEYS),
    }
    if traces.keys & {"info", "advantage"}:
        columns["advantage"] = list(map(v1.advantage_of, traces.all))
    if "sampling" in every.keys:
        columns["temperature"] = list(map(v1.temperature, calls))
    if "tools" in traces.keys:
        columns["tools"] = dumps_each(traces.lists("tools"))
    return columns


def _last_reason(calls: list[Any]) -> Any:
    """Returns the finish reason of the last call that has a reply."""
    return next((call.get("finish_reason") for call in reversed(calls) if call.get("node") is not None), None)


def _node_columns(by_trace: list[list[Any]]) -> Columns:
    """Returns the columns of `messages`. A node with a rarer field is read by `read_node`, all but its streams."""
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
                if name not in columns:
                    columns[name] = [None] * len(nodes.all)
                columns[name][at] = value
        if row.parts is not None:
            columns["content"][at] = row.content
    if "unknown" in columns:
        columns["unknown"] = [names or () for names in columns["unknown"]]
    if any(nodes["semantic_parents"]):
        columns["withdrawn"] = [withdrawn for own in by_trace for withdrawn in _withdrawn(own)]

    named = []
    for name, dtype in STREAM_TYPES.items():
        if name in nodes.keys:
            flat, sizes = _joined_streams(nodes[name], dtype, name)
            if name in NAMED_STREAMS:
                named.append(_named_entries(name, flat, sizes))
            else:
                columns[name] = number_lists(flat, sizes, schema_of(Message).field(name).type)
    if "arrays" in columns:
        others = checked_columns(Message, {"arrays": columns["arrays"]})["arrays"]
        named.append((others.value_parent_indices().to_numpy(), others.values))
    if named:
        columns["arrays"] = _arrays_column(named, len(nodes.all))
    return columns


def _rarer_nodes(nodes: Objects, said: Objects) -> list[int]:
    """Returns the positions of the nodes that hold more than text and token streams."""
    marks = [nodes["semantic_parents"], said["tool_calls"], [type(text) is list for text in said["content"]]]
    for holders, known in ((nodes, USUAL_KEYS | {"semantic_parents"}), (said, MESSAGE_KEYS)):
        if others := holders.keys - known:
            logged = (others.intersection(holder) for holder in holders.all)
            marks.append(
                [any(own[key] is not None for key in keys) for own, keys in zip(holders.all, logged, strict=True)]
            )
    return sorted({at for marked in marks if any(marked) for at in compress(range(len(marked)), marked)})


def _withdrawn(nodes: list[Any]) -> list[bool]:
    """Returns for each node of one trace whether it is withdrawn."""
    messages = [Message(role="user", parent=node.get("parent")) for node in nodes]
    mark_rejected_compactions(nodes, messages)
    return [message.withdrawn for message in messages]


def _joined_streams(streams: list[Any], dtype: np.dtype, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the streams end to end, and the length of each, which is -1 for null."""
    are_lists = set(map(type, streams)) <= {list, type(None)}
    if not are_lists:
        streams = list(map(vector, streams, repeat(dtype), repeat(name)))
    present = [stream for stream in streams if stream is not None]
    flat = vector(reduce(iconcat, present, []), dtype, name) if are_lists else np.concatenate(present)
    sizes = [-1 if stream is None else len(stream) for stream in streams]
    return flat, np.fromiter(sizes, np.int64, len(sizes))


def _named_entries(name: str, flat: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, pa.Array]:
    """Returns the nodes in which a stream is not empty, and their entries for `arrays`."""
    nodes = np.flatnonzero(sizes > 0)
    offsets = pa.array(np.concatenate([[0], np.cumsum(sizes[nodes])]) * flat.itemsize, pa.int32())
    data = pa.Array.from_buffers(pa.binary(), len(nodes), [None, offsets.buffers()[1], pa.py_buffer(flat)])
    shapes = pa.ListArray.from_arrays(np.arange(len(nodes) + 1, dtype=np.int32), sizes[nodes])
    fields = [pa.repeat(name, len(nodes)), pa.repeat(flat.dtype.name, len(nodes)), shapes, data]
    return nodes, pa.StructArray.from_arrays(fields, fields=list(NAMED_ARRAYS.value_type))


def _arrays_column(named: list[tuple[np.ndarray, pa.Array]], count: int) -> pa.Array:
    """Gathers entries, each given with its node, into the `arrays` column of `count` nodes."""
    nodes, entries = named[0]
    if len(named) > 1:
        nodes = np.concatenate([nodes for nodes, _ in named])
        entries = pa.concat_arrays([entries for _, entries in named]).take(np.argsort(nodes, kind="stable"))
    sizes = np.bincount(nodes, minlength=count)
    offsets = pa.array(np.concatenate([[0], np.cumsum(sizes)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, entries, type=NAMED_ARRAYS, mask=pa.array(sizes == 0))

"""traces.jsonl, in the shape that verifiers 0.4 reads."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, cast

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.folder import shards
from tracemill.folder.shards import Shard
from tracemill.folder.trees import Tree, trees
from tracemill.model.arrays import to_numpy
from tracemill.model.jsontext import dumps, finite, loads
from tracemill.views.exports.target import ExportTarget
from tracemill.views.trainer_json import tool_dicts

_LIST_STREAMS = "^(is_content$|reference_logprobs$|trainer_logprobs$|entropies$|renderer_token_ids$|loss_weights/)"
_FINISH_REASONS = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"} | {
    reason: reason for reason in ("stop", "length", "tool_calls")
}


def write_traces(target: ExportTarget) -> None:
    strays = _strays(target.shards)
    for shard in target.shards.values():
        calls = _calls_by_trace(shard)
        own = set(shards.read(shard, "episodes", ["episode_id"])["episode_id"].to_pylist())
        counts: dict[str, int] = defaultdict(int)
        held_out: dict[str, str] = {}
        for trace in shards.rows(shard, "traces", ["episode_id", "held_out"]):
            counts[trace["episode_id"]] += 1
            if trace["held_out"]:
                held_out[trace["episode_id"]] = trace["held_out"]
        own = {episode_id for episode_id in own if held_out.get(episode_id) == target.split}
        upcoming = (tree for tree in trees(shard) if tree.trace["episode_id"] in own)
        ready: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for episode in shards.rows(shard, "episodes"):
            if (episode_id := episode["episode_id"]) not in own:
                continue
            while len(ready[episode_id]) < counts[episode_id]:
                tree = next(upcoming)
                ready[tree.trace["episode_id"]].append(_trace(tree, calls))
            traces = ready.pop(episode_id)
            for other, rows in strays.get(episode_id, ()):
                traces += [_trace(tree, _calls_by_trace(other, tree)) for tree in trees(other, rows=rows)]
            # With its split named, a held-out episode is held out again by a build that reads this file.
            target.write(_episode(episode, traces) | ({"split": target.split} if target.split else {}))


def _strays(all_shards: Mapping[int, Shard]) -> dict[str, list[tuple[Shard, list[int]]]]:
    """Traces whose episode's row is in another shard, as happens when an episode was logged twice."""
    found = defaultdict(list)
    for shard in all_shards.values():
        own = set(shards.read(shard, "episodes", ["episode_id"])["episode_id"].to_pylist())
        for row, episode_id in enumerate(shards.read(shard, "traces", ["episode_id"])["episode_id"].to_pylist()):
            if episode_id not in own:
                found[episode_id].append((shard, [row]))
    return found


def _calls_by_trace(shard: Shard, only: Tree | None = None) -> dict[str, list[dict[str, Any]]]:
    table = shards.read(shard, "calls")
    if only is not None:
        table = table.filter(pc.equal(table["trace_id"], pa.scalar(only.trace["trace_id"])))
    calls = defaultdict(list)
    for call in table.to_pylist():
        calls[call["trace_id"]].append(call)
    return calls


def _task(text: str | None, key: str | None) -> dict[str, Any]:
    task = loads(text or "{}")
    if type(task) is dict and type(task.get("data")) is dict and "type" in task:
        return task
    return {"type": "Task", "data": {"logged": task} if task else {}, "key": key}


def _errors(logged: Any) -> list[Any]:
    return [
        error
        if type(error) is dict and type(error.get("type")) is str and type(error.get("message")) is str
        else {"type": "Error", "message": error if type(error) is str else dumps(error)}
        for error in (logged if type(logged) is list else [logged] if logged else [])
    ]


def _episode(row: dict[str, Any], traces: list[dict[str, Any]]) -> dict[str, Any]:
    extra = loads(row["extra"] or "{}")
    current = extra if type(extra.get("env")) is dict and "is_timeout" in extra else {}
    return {
        "id": row["episode_id"],
        "env": extra["env"] if type(extra.get("env")) is dict and "id" in extra["env"] else {"id": ""},
        **({} if current else {"group": {"id": row["group_id"]}, "run": {"type": "eval", "id": row["run_id"]}}),
        **current,
        "task": _task(row["task"], row["task_key"]),
        "ok": row["ok"],
        "errors": _errors(loads(row["errors"] or "[]")),
        "traces": traces,
    }


def _trace(tree: Tree, calls: Mapping[str, list[dict[str, Any]]]) -> dict[str, Any]:
    row = tree.trace
    extra = loads(row["extra"] or "{}")
    # Settings that older versions and other formats logged do not load in 0.4, so those travel inside `info`.
    current = "verifiers" in extra and "is_timeout" in extra
    if not current:
        info = extra.pop("info") if type(extra.get("info")) is dict else {}
        agent = {"config": {"model": row["model"]}, "name": row["agent"] or "agent", "trainable": row["trainable"]}
        extra = {"agent": agent, "info": info | ({"logged": extra} if extra else {}), "is_completed": True}
    metrics = loads(row["metrics"] or "{}")
    return {
        "id": row["trace_id"],
        **extra,
        "task": _task(row["task"], row["task_key"]),
        "tools": _tools(row["tools"], current),
        "nodes": [_node(tree, node, current) for node in range(tree.size)],
        "calls": [_call(call, current) for call in calls.get(row["trace_id"], ())],
        "rewards": loads(row["rewards"] or "{}"),
        "metrics": {name: finite(value) for name, value in metrics.items()} if type(metrics) is dict else {},
        "ok": row["ok"],
        "stop_condition": row["stop_condition"],
        "dropped": row["dropped"],
    }


def _tools(text: str | None, current: bool) -> list[Any]:
    if current:
        return cast(list[Any], loads(text or "[]"))
    return [tool["function"] for tool in tool_dicts(text) or () if "function" in tool]


def _node(tree: Tree, number: int, current: bool) -> dict[str, Any]:
    node, batch, row = tree.nodes[number], tree.batch, tree.first + number
    extra = loads(batch.values("extra")[row] or "{}")
    if not current:
        extra = {key: extra[key] for key in ("semantic_parents",) if key in extra}
    parts = loads(node.parts) if node.parts and node.role != "assistant" else None
    content = [part for part in parts if part.get("type") in ("text", "image_url")] if parts else node.content
    details = extra.pop("tool_calls", None) or [{}] * len(node.tool_calls or ())
    message = {
        "role": node.role,
        "content": "" if content is None and node.role != "assistant" else content,
        "reasoning_content": node.reasoning,
        "tool_calls": [
            {"type": "function", **call, "id": call["id"] or "", **detail}
            for call, detail in zip(node.tool_calls or (), details, strict=False)
        ]
        or None,
        "tool_call_id": (node.tool_call_id or "") if node.role == "tool" else None,
        "name": node.name,
        **extra.pop("message", {}),
    }
    record = {
        "parent": node.parent,
        "tools": _tools(node.tools, current) or None,
        **extra,
        "message": {key: value for key, value in message.items() if value is not None},
        "sampled": node.sampled,
        "timestamp": batch.values("timestamp")[row],
        **{name: _listed(batch.numbers(name).at(row)) for name in ("token_ids", "mask", "logprobs")},
        "advantages": _listed(batch.numbers("advantages").at(row)) if batch.numbers("advantages").length(row) else None,
    }
    if not batch.numbers("token_ids").length(row):
        record["logprobs"] = []  # verifiers has no place for logprobs without their token ids
    for name, array in batch.named_arrays(_LIST_STREAMS)[row].items():
        stream, _, key = name.partition("/")
        holder = record.setdefault(stream, {}) if key else record
        holder[key or stream] = _listed(to_numpy(array))
    return {key: value for key, value in record.items() if value is not None}


def _listed(array: np.ndarray) -> msgspec.Raw:
    """JSON text with the shortest digits that give the same float32, and null for NaN and the infinities."""
    values = pa.array(array, mask=~np.isfinite(array) if array.dtype.kind == "f" else None)
    texts = pa.ListArray.from_arrays([0, len(array)], values.cast(pa.string()).fill_null("null"))
    joined = f"{pc.binary_join(texts, ',')[0].as_py()},"
    return msgspec.Raw(f"[{joined.replace('-0,', '-0.0,')[:-1]}]".encode())


def _call(row: dict[str, Any], current: bool) -> dict[str, Any]:
    call = loads(row["extra"] or "{}") if current else {}
    usage = call.pop("usage", {})
    call |= {"node": row["node"], "model": row["model"], "finish_reason": _FINISH_REASONS.get(row["finish_reason"])}
    if row["input_tokens"] is not None and row["output_tokens"] is not None:
        cached = row["cached_tokens"]
        counts = {"prompt_tokens": row["input_tokens"] - (cached or 0), "completion_tokens": row["output_tokens"]}
        call["usage"] = counts | ({} if cached is None else {"cached_input_tokens": cached}) | usage
    if row["started_at"] is not None and row["wall_seconds"] is not None:
        call["time"] = {"start": row["started_at"], "end": row["started_at"] + row["wall_seconds"]}
    return {key: value for key, value in call.items() if value is not None}

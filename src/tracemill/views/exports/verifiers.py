"""Writes traces.jsonl, in the shape that verifiers 0.4 reads."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, cast

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.folder import shards
from tracemill.folder.media import Media
from tracemill.folder.shards import Shard
from tracemill.folder.trees import Tree, trees
from tracemill.model.arrays import to_numpy
from tracemill.model.jsontext import dumps, finite, loads
from tracemill.model.message import Message
from tracemill.views.exports.target import ExportTarget
from tracemill.views.trainer_json import tool_dicts

_LIST_STREAMS = "^(is_content$|reference_logprobs$|trainer_logprobs$|entropies$|renderer_token_ids$|loss_weights/)"
_FINISH_REASONS = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"} | {
    reason: reason for reason in ("stop", "length", "tool_calls")
}


def write_traces(target: ExportTarget) -> None:
    """Writes a line for each episode of the target's split, with all its traces."""
    strays = _strays(target.shards)
    for shard in target.shards.values():
        for episode, traces in _episodes(shard, target.split, target.media):
            for other, rows in strays.get(episode["episode_id"], ()):
                traces += [
                    _trace(tree.inline_media(target.media), _calls_by_trace(other, tree))
                    for tree in trees(other, rows=rows)
                ]
            # With its split named, a held-out episode is held out again by a build that reads this file.
            target.write(_episode(episode, traces) | ({"split": target.split} if target.split else {}))


def _episodes(shard: Shard, split: str | None, media: Media) -> Iterator[tuple[dict[str, Any], list[dict[str, Any]]]]:
    """Yields the row of each episode in a split, with those of its traces that lie in the same shard."""
    calls = _calls_by_trace(shard)
    trace_counts: dict[str, int] = defaultdict(int)
    held_out: dict[str, str] = {}
    for trace in shards.rows(shard, "traces", ["episode_id", "held_out"]):
        trace_counts[trace["episode_id"]] += 1
        if trace["held_out"]:
            held_out[trace["episode_id"]] = trace["held_out"]
    wanted = {episode_id for episode_id in _episode_ids(shard, "episodes") if held_out.get(episode_id) == split}
    upcoming = (tree for tree in trees(shard) if tree.trace["episode_id"] in wanted)
    ready: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for episode in shards.rows(shard, "episodes"):
        episode_id = episode["episode_id"]
        if episode_id not in wanted:
            continue
        while len(ready[episode_id]) < trace_counts[episode_id]:
            tree = next(upcoming)
            ready[tree.trace["episode_id"]].append(_trace(tree.inline_media(media), calls))
        yield episode, ready.pop(episode_id)


def _episode_ids(shard: Shard, table: str) -> list[str]:
    return cast(list[str], shards.read(shard, table, ["episode_id"])["episode_id"].to_pylist())


def _strays(all_shards: Mapping[int, Shard]) -> dict[str, list[tuple[Shard, list[int]]]]:
    """Finds the traces whose episode's row is in another shard, as happens when an episode was logged twice."""
    found = defaultdict(list)
    for shard in all_shards.values():
        own = set(_episode_ids(shard, "episodes"))
        for row, episode_id in enumerate(_episode_ids(shard, "traces")):
            if episode_id not in own:
                found[episode_id].append((shard, [row]))
    return found


def _calls_by_trace(shard: Shard, only: Tree | None = None) -> dict[str, list[dict[str, Any]]]:
    """Returns the rows of `calls` by trace id, for the whole shard or for one trace."""
    table = shards.read(shard, "calls")
    if only is not None:
        table = table.filter(pc.equal(table["trace_id"], pa.scalar(only.trace["trace_id"])))
    calls = defaultdict(list)
    for call in table.to_pylist():
        calls[call["trace_id"]].append(call)
    return calls


def _task(text: str | None, key: str | None) -> dict[str, Any]:
    """Returns a task in verifiers' wrapper, unless it was logged in one."""
    task = loads(text or "{}")
    if type(task) is dict and type(task.get("data")) is dict and "type" in task:
        return task
    return {"type": "Task", "data": {"logged": task} if task else {}, "key": key}


def _errors(logged: Any) -> list[Any]:
    """Returns a list of errors that each have a `type` and a `message`, whatever was logged."""
    if type(logged) is not list:
        logged = [logged] if logged else []
    return list(map(_error, logged))


def _error(logged: Any) -> Any:
    if type(logged) is dict and type(logged.get("type")) is str and type(logged.get("message")) is str:
        return logged
    return {"type": "Error", "message": logged if type(logged) is str else dumps(logged)}


def _episode(row: dict[str, Any], traces: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns an episode's line. One that verifiers 0.4 logged gets its own settings back."""
    extra = loads(row["extra"] or "{}")
    settings = extra if type(extra.get("env")) is dict and "is_timeout" in extra else {}
    return {
        "id": row["episode_id"],
        "env": extra["env"] if type(extra.get("env")) is dict and "id" in extra["env"] else {"id": ""},
        **({} if settings else {"group": {"id": row["group_id"]}, "run": {"type": "eval", "id": row["run_id"]}}),
        **settings,
        "task": _task(row["task"], row["task_key"]),
        "ok": row["ok"],
        "errors": _errors(loads(row["errors"] or "[]")),
        "traces": traces,
    }


def _trace(tree: Tree, calls: Mapping[str, list[dict[str, Any]]]) -> dict[str, Any]:
    """Returns a trace as verifiers has it. Here and below, `is_native` says that verifiers 0.4 logged it."""
    row = tree.trace
    extra = loads(row["extra"] or "{}")
    # Settings that older versions and other formats logged do not load in 0.4, so those travel inside `info`.
    is_native = "verifiers" in extra and "is_timeout" in extra
    if not is_native:
        info = extra.pop("info") if type(extra.get("info")) is dict else {}
        agent = {"config": {"model": row["model"]}, "name": row["agent"] or "agent", "trainable": row["trainable"]}
        extra = {"agent": agent, "info": info | ({"logged": extra} if extra else {}), "is_completed": True}
    metrics = loads(row["metrics"] or "{}")
    return {
        "id": row["trace_id"],
        **extra,
        "task": _task(row["task"], row["task_key"]),
        "tools": _tools(row["tools"], is_native),
        "nodes": [_node(tree, node, is_native) for node in range(tree.size)],
        "calls": [_call(call, is_native) for call in calls.get(row["trace_id"], ())],
        "rewards": loads(row["rewards"] or "{}"),
        "metrics": {name: finite(value) for name, value in metrics.items()} if type(metrics) is dict else {},
        "ok": row["ok"],
        "stop_condition": row["stop_condition"],
        "dropped": row["dropped"],
    }


def _tools(text: str | None, is_native: bool) -> list[Any]:
    if is_native:
        return cast(list[Any], loads(text or "[]"))
    return [tool["function"] for tool in tool_dicts(text) or () if "function" in tool]


def _node(tree: Tree, number: int, is_native: bool) -> dict[str, Any]:
    """Returns one node of a trace: its message and its arrays."""
    node, batch, row = tree.nodes[number], tree.batch, tree.first + number
    extra = loads(batch.values("extra")[row] or "{}")
    if not is_native:
        extra = {key: extra[key] for key in ("semantic_parents",) if key in extra}
    message = _message(node, extra.pop("tool_calls", None)) | extra.pop("message", {})
    record = {
        "parent": node.parent,
        "tools": _tools(node.tools, is_native) or None,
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


def _message(message: Message, call_details: list[dict[str, Any]] | None) -> dict[str, Any]:
    """Returns a message with every key, even those that are null. `call_details` has what else each call logged."""
    content: Any = message.content
    if message.role != "assistant":
        parts = loads(message.parts or "[]")
        content = [part for part in parts if part.get("type") in ("text", "image_url")] if parts else content or ""
    calls = message.tool_calls or []
    written_calls = [
        {"type": "function", "id": call.id or "", "name": call.name, "arguments": call.arguments, **detail}
        for call, detail in zip(calls, call_details or [{}] * len(calls), strict=False)
    ]
    return {
        "role": message.role,
        "content": content,
        "reasoning_content": message.reasoning,
        "tool_calls": written_calls or None,
        "tool_call_id": (message.tool_call_id or "") if message.role == "tool" else None,
        "name": message.name,
    }


def _listed(array: np.ndarray) -> msgspec.Raw:
    """Returns JSON text with the shortest digits that give the same float32, and null for NaN and the infinities."""
    values = pa.array(array, mask=~np.isfinite(array) if array.dtype.kind == "f" else None)
    texts = pa.ListArray.from_arrays([0, len(array)], values.cast(pa.string()).fill_null("null"))
    joined = f"{pc.binary_join(texts, ',')[0].as_py()},"
    return msgspec.Raw(f"[{joined.replace('-0,', '-0.0,')[:-1]}]".encode())


def _call(row: dict[str, Any], is_native: bool) -> dict[str, Any]:
    """Returns a model call. verifiers counts cached tokens apart from the prompt's."""
    call = loads(row["extra"] or "{}") if is_native else {}
    usage = call.pop("usage", {})
    call |= {"node": row["node"], "model": row["model"], "finish_reason": _FINISH_REASONS.get(row["finish_reason"])}
    if row["input_tokens"] is not None and row["output_tokens"] is not None:
        cached = row["cached_tokens"]
        counts = {"prompt_tokens": row["input_tokens"] - (cached or 0), "completion_tokens": row["output_tokens"]}
        call["usage"] = counts | ({} if cached is None else {"cached_input_tokens": cached}) | usage
    if row["started_at"] is not None and row["wall_seconds"] is not None:
        call["time"] = {"start": row["started_at"], "end": row["started_at"] + row["wall_seconds"]}
    return {key: value for key, value in call.items() if value is not None}

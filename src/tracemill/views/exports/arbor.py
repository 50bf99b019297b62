"""Writes the exports for Arbor: trajectory.jsonl, tokens.jsonl, and the view `skills` as Markdown."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tracemill.folder import shards
from tracemill.folder.run_names import own_name
from tracemill.folder.trees import Tree, trees
from tracemill.model.escaping import for_markdown
from tracemill.model.ideas.trajectory import TRAJECTORY_EVENTS, trajectory_rows
from tracemill.model.jsontext import finite, loads
from tracemill.model.message import Message
from tracemill.storage.blobs import Blob
from tracemill.views.exports.target import ExportTarget
from tracemill.views.repetition import repetition
from tracemill.views.trainer_json import message_dict

_HEADINGS = {"win": "What worked", "dead_end": "Dead ends", "finding": "Findings"}


def write_trajectory(target: ExportTarget) -> None:
    """Writes trajectory.jsonl, from each run's ideas and events."""
    for shard in target.shards.values():
        if "ideas" not in shard:
            continue
        ideas, events = defaultdict(list), defaultdict(list)
        for idea in shards.rows(shard, "ideas"):
            ideas[idea["run_id"]].append(idea)
        for group in shards.row_groups(shard.get("events"), ["run_id", "type", "node_id", "data"]):
            for event in group.filter(pc.is_in(group["type"], pa.array(TRAJECTORY_EVENTS))).to_pylist():
                events[event["run_id"]].append((event["type"], event["node_id"], loads(event["data"])))
        for run in shards.rows(shard, "runs", ["run_id", "name", "path"]):
            name = run["name"] and own_name(run["name"], run["path"])
            for row in trajectory_rows(name, ideas[run["run_id"]], events[run["run_id"]]):
                target.write_line(json.dumps(row, ensure_ascii=False))


def write_tokens(target: ExportTarget) -> None:
    """Writes tokens.jsonl, with a line for each model call that gave a reply."""
    for shard in target.shards.values():
        calls = defaultdict(list)
        for call in shards.rows(shard, "calls", ["trace_id", "node", "model", "input_tokens", "output_tokens"]):
            if call["node"] is not None:
                calls[call["trace_id"]].append(call)
        for tree in trees(shard, ["trace_id", "held_out"]):
            if tree.trace["held_out"] != target.split:
                continue
            tree.inline_media(target.media)
            for turn, call in enumerate(calls[tree.trace["trace_id"]], 1):
                target.write(_token_record(tree, turn, call))


def tokens_forecast(files: Mapping[str, Blob]) -> list[str]:
    """Returns a warning if tokens.jsonl will be much larger than the logs."""
    growth = repetition((shard, None) for shard in shards.shards_in(files).values())
    remedy = "--export traces and --view rl hold each message once."
    return [f"the export tokens repeats the whole history on each call's line, so {growth}. {remedy}"] if growth else []


def _token_record(tree: Tree, turn: int, call: dict[str, Any]) -> dict[str, Any]:
    """Returns the line of one call, which holds its whole history."""
    *context, reply = (tree.nodes[node] for node in tree.path_to(call["node"]))
    row = tree.first + call["node"]
    ids, mask, logprobs = (tree.batch.numbers(name).at(row) for name in ("token_ids", "mask", "logprobs"))
    texts = [token.decode(errors="replace") for token in tree.batch.values("token_bytes")[row] or ()]
    # Going through text finds the shortest digits that give the same float32.
    values = [finite(value) for value in logprobs.astype(str).tolist()]
    return {
        "turn": turn,
        "model": call["model"],
        "messages": _history(context),
        "output": _blocks(reply),
        "input_tokens": call["input_tokens"],
        "output_tokens": call["output_tokens"],
        "logprobs": [{"token": texts[at] if texts else None, "logprob": v} for at, v in enumerate(values)] or None,
        "token_ids": (ids[mask] if len(mask) == len(ids) else ids).tolist() or None,
        "trace_id": call["trace_id"],
    }


def _history(nodes: list[Message]) -> list[dict[str, Any]]:
    """Returns messages in Arbor's shape, in which consecutive tool results are blocks of one user message."""
    messages: list[dict[str, Any]] = []
    for at, node in enumerate(nodes):
        content = _blocks(node) if node.role == "assistant" else message_dict(node)["content"]
        if node.role != "tool":
            messages.append({"role": node.role, "content": content})
            continue
        if not at or nodes[at - 1].role != "tool":
            messages.append({"role": "user", "content": []})
        messages[-1]["content"].append({"type": "tool_result", "tool_use_id": node.tool_call_id, "content": content})
    return messages


def _blocks(node: Message) -> list[dict[str, Any]]:
    """Returns a reply's reasoning, content and calls as Arbor's blocks."""
    message = message_dict(node)
    blocks = [{"type": "thinking", "text": node.reasoning}] if node.reasoning else []
    if content := message["content"]:
        blocks += content if type(content) is list else [{"type": "text", "text": content}]
    for call in message.get("tool_calls", ()):
        function = call["function"]
        blocks.append(
            {"type": "tool_use", "id": call.get("id"), "name": function["name"], "input": function["arguments"]}
        )
    return blocks


def lesson_files(skills: Blob) -> Iterator[tuple[str, bytes]]:
    """Yields the path and content of a Markdown file for each run in a file of `skills`."""
    rows = (row for group in shards.row_groups(skills) for row in group.to_pylist())
    for run_id, found in groupby(rows, lambda row: row["run_id"]):
        lessons = list(found)
        task = lessons[0]["task"] or "untitled run"
        sections = [f"# Lessons: {for_markdown(task)}"]
        for kind, heading in _HEADINGS.items():
            chosen = [row for row in lessons if row["kind"] == kind]
            chosen.sort(key=lambda row: -abs(row["improvement"] or 0))
            if chosen:
                sections.append("\n".join([f"## {heading}", "", *map(_lesson_line, chosen)]))
        words = "-".join(re.findall(r"[a-z0-9]+", task.lower())[:6])[:48]
        name = "-".join(filter(None, (words, re.sub(r"\W", "", run_id, flags=re.ASCII)[:12])))
        yield f"exports/skills/{name}.md", ("\n\n".join(sections) + "\n").encode()


def _lesson_line(lesson: dict[str, Any]) -> str:
    title = f"**{for_markdown(lesson['hypothesis'])}**" if lesson["hypothesis"] else "Note"
    change = "" if lesson["improvement"] is None else f" (improvement {lesson['improvement']:+.6g})"
    return f"- {title}{change}" + (f": {for_markdown(lesson['insight'])}" if lesson["insight"] else "")

"""JSONL for trainers: each text view as it is, and sft in OpenAI's and LLaMA-Factory's shapes."""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any

import msgspec

from tracemill.folder import shards
from tracemill.folder.view_rows import VIEW_ROWS
from tracemill.schema.columns import JSON_LIST, schema_of
from tracemill.text.jsontext import loads
from tracemill.writers.exports.target import ExportTarget

Message = dict[str, Any]


def view_rows(target: ExportTarget) -> Iterator[dict[str, Any]]:
    for blob in shards.view_files(target.files, target.view, target.split).values():
        for group in shards.row_groups(blob):
            for part in group.to_batches(256):
                yield from part.to_pylist()


def write_view(target: ExportTarget) -> None:
    nested = [field.name for field in schema_of(VIEW_ROWS[target.view]) if field.type == JSON_LIST]
    for row in view_rows(target):
        target.write(row | {name: row[name] and [msgspec.Raw(text) for text in row[name]] for name in nested})


def write_openai(target: ExportTarget) -> None:
    for row in view_rows(target):
        turns = [(loads(text), weight) for weight, part in enumerate(("prompt", "completion")) for text in row[part]]
        unanswered: list[str] = []
        numbers = count(1)
        for message, weight in turns:
            message.pop("reasoning_content", None)
            if message["role"] == "assistant":
                message["weight"] = weight
                for call in message.get("tool_calls", ()):
                    call.setdefault("id", f"call_{next(numbers)}")
                    call["function"]["arguments"] = _as_text(call["function"]["arguments"])
                unanswered = [call["id"] for call in message.get("tool_calls", ())]
            elif message["role"] == "tool":
                message.pop("name", None)
                if unanswered and message.setdefault("tool_call_id", unanswered[0]) in unanswered:
                    unanswered.remove(message["tool_call_id"])
        messages = [message for message, _ in turns]
        if any(message["role"] == "tool" and "tool_call_id" not in message for message in messages):
            target.left_out["a tool result answers no call"] += 1
        else:
            target.write({"messages": messages} | ({"tools": list(map(loads, row["tools"]))} if row["tools"] else {}))


def write_sharegpt(target: ExportTarget) -> None:
    for row in view_rows(target):
        prompt, completion = (list(map(loads, row[part])) for part in ("prompt", "completion"))
        try:
            if any(message["role"] == "assistant" for message in prompt):
                raise _Unfit("ShareGPT trains every assistant turn, and some of these must not be trained")
            system, turns = _alternating(prompt + completion)
        except _Unfit as cause:
            target.left_out[str(cause)] += 1
            continue
        if any(message.get("tool_calls") and message["content"].strip() for message in completion):
            target.shortened["ShareGPT has no place for a reply's text beside its tool calls"] += 1
        tools = [tool.get("function", tool) for tool in map(loads, row["tools"] or ())]
        target.write({"conversations": turns, "system": system, "tools": _as_text(tools) if tools else ""})


def sharegpt_registration(file_names: list[str]) -> dict[str, bytes]:
    """The dataset_info.json that makes the exports folder a LLaMA-Factory `dataset_dir`."""
    columns = {"messages": "conversations", "system": "system", "tools": "tools"}
    entries = {
        name.removesuffix(".jsonl"): {"file_name": name, "formatting": "sharegpt", "columns": columns}
        for name in file_names
    }
    return {"exports/dataset_info.json": json.dumps(entries, indent=1).encode() + b"\n"}


class _Unfit(Exception):
    pass


def _as_text(value: Any) -> str:
    return value if type(value) is str else json.dumps(value, ensure_ascii=False)


def _alternating(messages: list[Message]) -> tuple[str, list[dict[str, str]]]:
    """The system prompt, and turns that alternate. What lies between two replies becomes one turn."""
    if any(type(message["content"]) is not str for message in messages):
        raise _Unfit("it holds images or other parts")
    system = []
    while messages[0]["role"] == "system":
        system.append(messages.pop(0)["content"])
    turns: list[dict[str, str]] = []
    for message in messages:
        expects_reply = len(turns) % 2 == 1
        if message["role"] == "assistant":
            if not expects_reply:
                raise _Unfit("a reply follows no user or tool turn")
            turns.append(_reply(message))
        elif expects_reply:
            turns[-1]["value"] += "\n" + message["content"]
        else:
            turns.append({"from": "observation" if message["role"] == "tool" else "human", "value": message["content"]})
    return "\n".join(system), turns


def _reply(message: Message) -> dict[str, str]:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    if not calls:
        return {"from": "gpt", "value": message["content"]}
    if any(type(call["arguments"]) is not dict for call in calls):
        raise _Unfit("a tool call's arguments are not a JSON object")
    return {"from": "function_call", "value": _as_text(calls if len(calls) > 1 else calls[0])}

"""LLaMA-Factory's ShareGPT format."""

import json
import re
from itertools import groupby

from tracemill.views.exports import conversations as kit
from tracemill.views.exports.target import ExportTarget
from tracemill.views.fitting import Message, as_text, function_of, whole_tools

_MEDIA = re.compile("<(?:image|video|audio)>")
# In arguments these are spelled with an escape, which parsing undoes once LLaMA-Factory has looked for its tags.
_TAG = re.compile("<(?=/?(?:tool_call|think|image|video|audio)>)")


def write_sharegpt(target: ExportTarget) -> None:
    checks = kit.all_trained, kit.only_text, kit.json_arguments, kit.alternating, _free_of_tags
    for logged, tools in kit.conversations(target):
        if not (messages := kit.longest_start(target, kit.joined(logged), *checks)):
            continue
        system = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
        functions = list(filter(None, map(function_of, whole_tools(tools))))
        if len(functions) < len(tools):
            target.shortened["a tool's definition is not one of a function"] += 1
        turns = [_turn(role, list(run)) for role, run in groupby(messages, lambda message: message["role"])]
        target.write({"conversations": turns, "system": system, "tools": as_text(functions) if functions else ""})


def registration(file_names: list[str]) -> dict[str, bytes]:
    """The dataset_info.json that makes the exports folder a LLaMA-Factory `dataset_dir`."""
    columns = {"messages": "conversations", "system": "system", "tools": "tools"}
    entries = {
        name.removesuffix(".jsonl"): {"file_name": name, "formatting": "sharegpt", "columns": columns}
        for name in file_names
    }
    return {"exports/dataset_info.json": json.dumps(entries, indent=1).encode() + b"\n"}


def _free_of_tags(before: Message, message: Message) -> str | None:
    text = kit.with_reasoning(message)
    if message["role"] != "system" and (found := _MEDIA.search(text)):
        return f"a text holds {found[0]}, which LLaMA-Factory's multimodal templates take for a file"
    if "tool_calls" in message and "<tool_call>" in text:
        return "the text beside a call holds <tool_call>, which LLaMA-Factory takes for the call"
    return None


def _turn(role: str, run: list[Message]) -> dict[str, str]:
    """Only the results of parallel calls come several in a row."""
    text = "\n".join(map(kit.with_reasoning, run))
    if not (calls := [call["function"] for call in run[0].get("tool_calls", ())]):
        return {"from": {"user": "human", "assistant": "gpt", "tool": "observation"}[role], "value": text}
    value = _TAG.sub(r"\\u003c", as_text(calls if len(calls) > 1 else calls[0]))
    if text.strip():
        value = text.removesuffix("\n") + f"\n<tool_call>{value}</tool_call>"
    return {"from": "function_call", "value": value}

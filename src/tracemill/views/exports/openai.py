"""OpenAI's fine-tuning format, which Axolotl reads too."""

import re
from functools import partial
from typing import Any

from tracemill.views.exports.conversations import conversations, json_arguments, longest_start
from tracemill.views.exports.target import ExportTarget
from tracemill.views.fitting import Message, function_of, text_arguments

_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)
_ROLES = ("system", "developer", "user", "assistant", "tool")
# The fields that the value of each kind of part must have, and those that it may.
_USER_PARTS = {
    "image_url": ({"url"}, {"detail"}),
    "input_audio": ({"data", "format"}, set()),
    "file": (set(), {"file_data", "file_id", "filename"}),
}


def write_openai(target: ExportTarget) -> None:
    for messages, tools in conversations(target):
        functions = [tool for tool in tools if _NAME.fullmatch(function_of(tool).get("name", ""))]
        declared = {tool["function"]["name"] for tool in functions} if tools else None
        checks = json_arguments, _known_parts, partial(_sound_calls, declared, set())
        if not (messages := longest_start(target, messages, *checks)):
            continue
        if len(functions) < len(tools):
            target.shortened["a tool's definition is not one of a function with a name that OpenAI allows"] += 1
        if any("reasoning_content" in message for message in messages):
            target.shortened["OpenAI's format has no place for reasoning"] += 1
        if not tools:
            # The log has no definitions, but each tool that is called must be declared.
            called = dict.fromkeys(call["function"]["name"] for m in messages for call in m.get("tool_calls", ()))
            functions = [{"type": "function", "function": {"name": name}} for name in called]
        line = {"messages": list(map(_message, text_arguments(messages)))}
        target.write(line | {"tools": functions} if functions else line)


def _message(message: Message) -> Message:
    role, content = message["role"], message["content"]
    if type(content) is list:
        content = [{"type": part["type"], part["type"]: part[part["type"]]} for part in content]
    own = {"tool": ["tool_call_id"], "assistant": ["name", "tool_calls"]}.get(role, ["name"])
    written = {"role": role, "content": content} | {key: message[key] for key in own if key in message}
    return written | {"weight": int(message["train"])} if role == "assistant" else written


def _known_parts(before: Message, message: Message) -> str | None:
    role, content = message["role"], message["content"]
    if role not in _ROLES:
        return f"OpenAI has no role `{role}`"
    if type(content) is list and not all(_is_allowed(part, role) for part in content):
        return f"a message from `{role}` holds a part that OpenAI's types do not allow there"
    return None


def _is_allowed(part: Any, role: str) -> bool:
    if type(part) is not dict or type(kind := part.get("type")) is not str:
        return False
    if kind == "text":
        return type(part.get("text")) is str
    if role != "user" or kind not in _USER_PARTS or type(part.get(kind)) is not dict:
        return False
    needed, optional = _USER_PARTS[kind]
    return bool(needed <= part[kind].keys() <= needed | optional)


def _sound_calls(declared: set[str] | None, waiting: set[str], before: Message, message: Message) -> str | None:
    """`waiting` is kept up with the calls that have no result yet."""
    if message["role"] == "tool":
        if message.get("tool_call_id") not in waiting:
            return "a tool result answers no call"
        waiting.remove(message["tool_call_id"])
    for call in message.get("tool_calls", ()):
        waiting.add(call["id"])
        if not _NAME.fullmatch(name := call["function"]["name"]):
            return "a tool's name is not one that OpenAI allows"
        if declared is not None and name not in declared:
            return "a reply calls a tool that is not declared"
    return None

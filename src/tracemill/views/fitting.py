"""Reshape a conversation for a template or a trainer, in ways that keep all of its text."""

import json
from itertools import groupby
from typing import Any

Message = dict[str, Any]
Tools = list[dict[str, Any]]

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def is_text_part(part: Any) -> bool:
    return type(part) is str or (type(part) is dict and part.get("type") in ("text", "tool_reference"))


def references_as_text(message: Message) -> Message:
    """Anthropic's tool search answers with parts that only name a tool. They become their JSON."""
    parts = message["content"]
    if type(parts) is str or not all(map(is_text_part, parts)):
        return message
    texts = (part.get("text", "") if type(part) is dict and part["type"] == "text" else part for part in parts)
    return message | {"content": "\n".join(map(as_text, texts))}


def one_system_message(messages: list[Message]) -> list[Message]:
    """Those before the first reply become one, at the start. A later one stays, as earlier replies did not see it."""
    end = next((at for at, message in enumerate(messages) if message["role"] == "assistant"), len(messages))
    system = [message for message in messages[:end] if _is_text(message, "system")]
    others = [message for message in messages[:end] if not _is_text(message, "system")]
    return [_joined(system), *others, *messages[end:]] if system else messages


def one_user_message(messages: list[Message]) -> list[Message]:
    """User messages in a row become one."""
    runs = groupby(messages, lambda message: _is_text(message, "user"))
    return [message for is_user, run in runs for message in ([_joined(list(run))] if is_user else run)]


def object_arguments(messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
    """Free text, such as a patch, becomes the argument `input`. JSON that is broken stays as it is."""
    names = set()

    def wrapped(call: dict[str, Any]) -> dict[str, Any]:
        name, text = call["function"]["name"], call["function"]["arguments"]
        if type(text) is not str or text.lstrip().startswith("{"):
            return call
        names.add(name)
        return call | {"function": {"name": name, "arguments": {"input": text}}}

    fitted = [m | {"tool_calls": list(map(wrapped, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]
    return fitted, [
        _with_default(tool, "parameters", _FREE_TEXT) if function_of(tool).get("name") in names else tool
        for tool in tools
    ]


def text_arguments(messages: list[Message]) -> list[Message]:
    def spelled(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": as_text(call["function"]["arguments"])}}

    return [m | {"tool_calls": list(map(spelled, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def whole_tools(tools: Tools) -> Tools:
    """Every function gets a description and `parameters.properties`, empty where it had none."""
    whole = []
    for tool in tools:
        tool = _with_default(_with_default(tool, "description", ""), "parameters", {"type": "object"})
        if type(parameters := function_of(tool).get("parameters")) is dict and not parameters.get("properties"):
            tool = tool | {"function": tool["function"] | {"parameters": parameters | {"properties": {}}}}
        whole.append(tool)
    return whole


def function_of(tool: dict[str, Any]) -> dict[str, Any]:
    """Empty for a tool that the provider runs, such as a web search."""
    function = tool.get("function")
    return function if type(function) is dict and type(function.get("name")) is str else {}


def as_text(value: Any) -> str:
    return value if type(value) is str else json.dumps(value, ensure_ascii=False)


def _with_default(tool: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    function = function_of(tool)
    return tool | {"function": function | {key: value}} if function and key not in function else tool


def _is_text(message: Message, role: str) -> bool:
    return message["role"] == role and type(message["content"]) is str and "name" not in message


def _joined(messages: list[Message]) -> Message:
    return messages[0] | {"content": "\n\n".join(message["content"] for message in messages)}

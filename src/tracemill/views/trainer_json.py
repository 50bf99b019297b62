"""Messages and tools as the JSON objects that chat templates expect."""

import json
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from itertools import groupby
from typing import Any

import msgspec

from tracemill.errors import BadRecord
from tracemill.folder.trees import Node
from tracemill.model.jsontext import dumps, is_free_text, loads
from tracemill.model.tool import CONNECTION_KEYS

# `datasets` reads JSON columns with pandas' parser, which takes this many decimals and multiplies by 10^-n.
_DECIMALS_READ = 15
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_INLINE_REASONING = re.compile(r"\A\s*<think>.*?</think>\s*", re.DOTALL)


def text_of(node: Node, reasoning: bool) -> str:
    """Servers with no reasoning parser leave the reasoning in the reply's text."""
    text = node.content or ""
    return text if reasoning or node.role != "assistant" else _INLINE_REASONING.sub("", text)


def message_dict(node: Node, reasoning: bool = True) -> dict[str, Any]:
    """Unused keys are left out and null content is empty text, since templates differ on both."""
    message: dict[str, Any] = {"role": node.role, "content": text_of(node, reasoning)}
    parts = loads(node.parts) if node.parts else []
    if any(type(part) is dict and part.get("type") != "text" for part in parts):
        message["content"] = parts
    if reasoning and node.reasoning:
        message["reasoning_content"] = node.reasoning
    if node.tool_calls:
        message["tool_calls"] = [_tool_call(call) for call in node.tool_calls]
    if node.tool_call_id:
        message["tool_call_id"] = node.tool_call_id
    if node.name:
        message["name"] = node.name
    return message


def holds_media(parts: str | None) -> bool:
    """Whether a message's `parts` have an image or anything else that cannot be written as text."""
    return bool(parts) and not all(map(is_text_part, loads(parts or "[]")))


def message_json(node: Node, reasoning: bool = True) -> str:
    message = references_as_text(message_dict(node, reasoning))
    may_hold_numbers = bool(node.parts)
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        may_hold_numbers |= type(arguments) is dict and not _is_only_text(arguments)
    return exact_json(message) if may_hold_numbers else msgspec.json.encode(message).decode()


def text_message(role: str, content: str) -> str:
    return dumps({"role": role, "content": content})


def tool_dicts(logged: str | None) -> list[dict[str, Any]] | None:
    return list(_declared(loads(logged))) or None if logged else None


@lru_cache(64)
def tools_json(logged: str | None) -> list[str] | None:
    return [exact_json(tool) for tool in tool_dicts(logged) or ()] or None


def exact_json(value: Any) -> str:
    """JSON text whose numbers come back unchanged from `datasets`, wherever some spelling of them does."""
    return dumps(_respelled(value))


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """Arguments become an object. They stay text if they are other or broken JSON, or if a reader would change them."""
    try:
        arguments = loads(call["arguments"])
        if type(arguments) is str:
            arguments = loads(arguments)
        if type(arguments) is not dict or not (_is_only_text(arguments) or _is_readable(arguments, 0)):
            arguments = call["arguments"]
    except BadRecord:
        arguments = call["arguments"] if call["arguments"].strip() else {}
    if type(arguments) is str and is_free_text(arguments):
        arguments = {"input": arguments}
    function = {"type": "function", "function": {"name": call["name"], "arguments": arguments}}
    return {"id": call["id"], **function} if call["id"] else function


def _is_only_text(arguments: dict[str, Any]) -> bool:
    return {str}.issuperset(map(type, arguments.values()))


def _is_readable(value: Any, depth: int) -> bool:
    if type(value) in (dict, list):
        items = value.values() if type(value) is dict else value
        return depth < 100 and all(type(item) is str or _is_readable(item, depth + 1) for item in items)
    if isinstance(value, float):
        return math.isfinite(value)
    return type(value) is not int or -(2**63) <= value < 2**64


def _declared(tools: list[Any]) -> Iterator[dict[str, Any]]:
    """A call names a function without its namespace."""
    for tool in tools:
        if type(tool) is dict and tool.get("type") == "namespace" and type(tool.get("tools")) is list:
            yield from _declared(tool["tools"])
        elif type(tool) is dict:
            yield _tool(tool)


def _tool(logged: dict[str, Any]) -> dict[str, Any]:
    flat = next((logged[key] for key in ("function", "custom") if type(logged.get(key)) is dict), logged)
    if "name" not in flat:
        return {key: value for key, value in logged.items() if key not in CONNECTION_KEYS}
    function = {key: flat[key] for key in ("name", "description", "parameters", "strict") if flat.get(key) is not None}
    if "input_schema" in flat:
        function.setdefault("parameters", flat["input_schema"])
    if logged.get("type") == "custom":
        function.setdefault("parameters", _FREE_TEXT)
    return {"type": "function", "function": function}


def _respelled(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return {key: item if type(item) is str else _respelled(item) for key, item in value.items()}
    if kind is list:
        return [_respelled(item) for item in value]
    if kind is int and not -(2**63) <= value < 2**64:
        return str(value)
    return msgspec.Raw(_spelling(value).encode()) if kind is float and value else value


@lru_cache(4096)
def _spelling(number: float) -> str:
    """0.7 is read as 0.7000000000000001, but 0.700000 is read exactly."""
    shortest = json.dumps(number)
    whole, _, fraction = format(Decimal(shortest), "f").lstrip("-").partition(".")
    if len(whole) > _DECIMALS_READ:
        return shortest
    sign = "-" if number < 0 else ""
    for places in range(max(1, len(fraction)), _DECIMALS_READ + 1):
        padded = fraction.ljust(places, "0")
        if int(whole) + int(padded) * float(f"1e-{places}") == abs(number):
            return f"{sign}{whole}.{padded}"
    digits, exponent = (whole + fraction).lstrip("0"), -len(fraction)
    for zeros in range(19 - len(digits)):
        if exponent - zeros > -300 and int(digits + "0" * zeros) * 10.0 ** (exponent - zeros) == abs(number):
            return f"{sign}{digits}{'0' * zeros}e{exponent - zeros}"
    return shortest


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

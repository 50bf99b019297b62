"""Writes messages and tools as the JSON objects that chat templates expect, and reshapes those for strict ones.

Every reshaping keeps all of a conversation's text.
"""

import json
import math
import re
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from itertools import groupby
from typing import Any

import msgspec

from tracemill.errors import BadRecord
from tracemill.model.jsontext import dumps, is_free_text, loads
from tracemill.model.message import Message, ToolCall
from tracemill.model.tool import parse_tools

# A message, a tool definition and a call as `apply_chat_template` takes them.
MessageDict = dict[str, Any]
ToolDict = dict[str, Any]
CallDict = dict[str, Any]

# A quick way to sift messages that are JSON text. Inside a string the quotes would be escaped, so these can only be
# members of an object: the message itself, or one within its calls or parts.
ASSISTANT_ROLE = '"role":"assistant"'
LIST_CONTENT = '"content":['

# `datasets` reads JSON columns with pandas' parser, which takes this many decimals and multiplies by 10^-n.
_DECIMALS_READ = 15
_DEEPEST_READ = 100
# Makes every digit a 0 and every exponent a point, so that a plain search finds floats and long integers.
_NUMBER_SHAPES = bytes.maketrans(b"123456789eE", b"000000000..")
_NEVER_RESPELLED = frozenset((str, bool, type(None)))
_FREE_TEXT_SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_INLINE_REASONING = re.compile(r"\A(?:\s*<think>.*?</think>)+\s*", re.DOTALL)


def message_dict(message: Message) -> MessageDict:
    """Returns a message for a template. It has no unused key and no null content, as templates differ on both."""
    written: MessageDict = {"role": message.role, "content": message.content or ""}
    if message.parts:
        parts = loads(message.parts)
        if any(type(part) is dict and part.get("type") != "text" for part in parts):
            written["content"] = parts
    if message.reasoning:
        written["reasoning_content"] = message.reasoning
    if message.tool_calls:
        written["tool_calls"] = list(map(call_dict, message.tool_calls))
    if message.tool_call_id:
        written["tool_call_id"] = message.tool_call_id
    if message.name:
        written["name"] = message.name
    return written


def message_json(message: Message) -> str:
    """Returns a message as a row of a text view holds it."""
    written = references_as_text(message_dict(message))
    if message.parts:
        return exact_json(written)
    if message.tool_calls:
        written["tool_calls"] = with_exact_numbers(written["tool_calls"])
    return msgspec.json.encode(written).decode()


def with_exact_numbers(calls: list[CallDict]) -> list[CallDict]:
    """Returns calls that msgspec encodes as `exact_json` would."""
    for call in calls:
        arguments = call["function"]["arguments"]
        if type(arguments) is dict and not _NEVER_RESPELLED.issuperset(map(type, arguments.values())):
            return list(map(_respelled, calls))
    return calls


def text_message(role: str, content: str) -> str:
    """Returns the JSON of a message that is only text."""
    return dumps({"role": role, "content": content})


def text_of(message: Message, reasoning: bool) -> str:
    """Returns a message's text, with or without the thought that a server with no reasoning parser leaves in it."""
    text = message.content or ""
    return text if reasoning or message.role != "assistant" else _INLINE_REASONING.sub("", text)


def tool_dicts(tools: str | None) -> list[ToolDict] | None:
    """Returns the definitions in a `tools` column, or None if it has none. They are shared, so do not change them."""
    return [tool.definition for tool in parse_tools(tools)] or None


@lru_cache(64)
def tools_json(tools: str | None) -> list[str] | None:
    """Returns the definitions in a `tools` column as a row of a text view holds them."""
    shapes = (tools or "").encode().translate(_NUMBER_SHAPES)
    encode = exact_json if b"0." in shapes or b"0" * 19 in shapes else dumps
    return [encode(tool.definition) for tool in parse_tools(tools)] or None


def call_arguments(call: ToolCall) -> dict[str, Any] | str:
    """Returns a call's arguments as an object. Free text, such as a patch, becomes the argument `input`.

    They stay text if they are other or broken JSON, or if a reader would change them.
    """
    if not call.arguments or call.arguments.isspace():
        return {}
    try:
        arguments = loads(call.arguments)
        # Some logs encode the arguments twice.
        if type(arguments) is str:
            arguments = loads(arguments)
    except BadRecord:
        arguments = None
    if type(arguments) is dict and _is_readable(arguments, 0):
        return arguments
    return {"input": call.arguments} if is_free_text(call.arguments) else call.arguments


def call_dict(call: ToolCall) -> CallDict:
    """Returns a call for a template."""
    function = {"name": call.name, "arguments": call_arguments(call)}
    if call.id:
        return {"id": call.id, "type": "function", "function": function}
    return {"type": "function", "function": function}


def _is_readable(value: Any, depth: int) -> bool:
    """Checks that `datasets` can read a value back: that it is not too deep, and that its numbers are in range."""
    if type(value) in (dict, list):
        items = value.values() if type(value) is dict else value
        if depth >= _DEEPEST_READ:
            return False
        return _NEVER_RESPELLED.issuperset(map(type, items)) or all(_is_readable(item, depth + 1) for item in items)
    if isinstance(value, float):
        return math.isfinite(value)
    return type(value) is not int or -(2**63) <= value < 2**64


# Media


def holds_media(parts: str | None) -> bool:
    """Checks whether a message's `parts` have an image or anything else that cannot be written as text."""
    return not all(map(_is_text_part, loads(parts))) if parts else False


def has_parts(message: str) -> bool:
    """Checks whether a message in JSON has a list as its content."""
    return LIST_CONTENT in message and type(loads(message).get("content")) is list


def text_only(message: str) -> str:
    """Returns a message in JSON without its images and other media."""
    if not has_parts(message):
        return message
    decoded = loads(message)
    texts = (str(part.get("text", "")) for part in decoded["content"] if type(part) is dict)
    return dumps(decoded | {"content": "".join(texts)})


def references_as_text(message: MessageDict) -> MessageDict:
    """Writes as JSON text the parts that only name a tool, with which Anthropic's tool search answers."""
    parts = message["content"]
    if type(parts) is str or not all(map(_is_text_part, parts)):
        return message
    texts = (part.get("text", "") if type(part) is dict and part["type"] == "text" else part for part in parts)
    return message | {"content": "\n".join(map(as_text, texts))}


def _is_text_part(part: Any) -> bool:
    return type(part) is str or (type(part) is dict and part.get("type") in ("text", "tool_reference"))


# Reshaping for a template or a trainer


def one_system_message(messages: list[MessageDict]) -> list[MessageDict]:
    """Joins the system messages before the first reply into one, at the start.

    A later one stays where it is, as earlier replies did not see it.
    """
    end = next((at for at, message in enumerate(messages) if message["role"] == "assistant"), len(messages))
    system = [message for message in messages[:end] if _can_join(message, "system")]
    others = [message for message in messages[:end] if not _can_join(message, "system")]
    return [_joined(system), *others, *messages[end:]] if system else messages


def one_user_message(messages: list[MessageDict]) -> list[MessageDict]:
    """Joins each run of user messages into one."""
    joined: list[MessageDict] = []
    for is_user, run in groupby(messages, lambda message: _can_join(message, "user")):
        members = list(run)
        joined += [_joined(members)] if is_user else members
    return joined


def object_arguments(messages: list[MessageDict], tools: list[ToolDict]) -> tuple[list[MessageDict], list[ToolDict]]:
    """Makes arguments that are still text the argument `input`, and declares it. A broken JSON object stays text."""
    wrapped_names = set()

    def wrapped(function: dict[str, Any]) -> dict[str, Any]:
        text = function["arguments"]
        if type(text) is not str or text.lstrip().startswith("{"):
            return function
        wrapped_names.add(function["name"])
        return function | {"arguments": {"input": text}}

    def declared(tool: ToolDict) -> ToolDict:
        is_wrapped = function_of(tool).get("name") in wrapped_names
        return _with_default(tool, "parameters", _FREE_TEXT_SCHEMA) if is_wrapped else tool

    reshaped = [_with_calls(message, wrapped) for message in messages]
    return reshaped, list(map(declared, tools))


def text_arguments(messages: list[MessageDict]) -> list[MessageDict]:
    """Writes each call's arguments as JSON text."""

    def spelled(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": as_text(function["arguments"])}

    return [_with_calls(message, spelled) for message in messages]


def whole_tools(tools: list[ToolDict]) -> list[ToolDict]:
    """Gives every function a description and `parameters.properties`, empty where it had none."""
    whole = []
    for tool in tools:
        tool = _with_default(tool, "description", "")
        tool = _with_default(tool, "parameters", {"type": "object"})
        parameters = function_of(tool).get("parameters")
        if type(parameters) is dict and not parameters.get("properties"):
            tool = tool | {"function": tool["function"] | {"parameters": parameters | {"properties": {}}}}
        whole.append(tool)
    return whole


def function_of(tool: ToolDict) -> dict[str, Any]:
    """Returns a tool's function. That is empty for a tool that the provider runs, such as a web search."""
    function = tool.get("function")
    return function if type(function) is dict and type(function.get("name")) is str else {}


def as_text(value: Any) -> str:
    """Returns text as it is, and anything else as JSON with the spaces that templates write."""
    return value if type(value) is str else json.dumps(value, ensure_ascii=False)


def _with_calls(message: MessageDict, change: Callable[[dict[str, Any]], dict[str, Any]]) -> MessageDict:
    """Returns a message with a change made to the `function` of each call."""
    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": [call | {"function": change(call["function"])} for call in message["tool_calls"]]}


def _with_default(tool: ToolDict, key: str, value: Any) -> ToolDict:
    function = function_of(tool)
    return tool | {"function": function | {key: value}} if function and key not in function else tool


def _can_join(message: MessageDict, role: str) -> bool:
    return message["role"] == role and type(message["content"]) is str and "name" not in message


def _joined(messages: list[MessageDict]) -> MessageDict:
    return messages[0] | {"content": "\n\n".join(message["content"] for message in messages)}


# Numbers that survive `datasets`


def exact_json(value: Any) -> str:
    """Returns JSON text whose numbers come back unchanged from `datasets`, wherever some spelling of them does."""
    return dumps(_respelled(value))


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
    """Finds a spelling that pandas' parser reads exactly. It reads 0.7 as 0.7000000000000001, but 0.700000 as 0.7."""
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

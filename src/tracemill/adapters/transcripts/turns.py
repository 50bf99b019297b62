"""The dialects of a turn: OpenAI's `{role, content}`, ShareGPT's `{from, value}` and their mixtures."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from tracemill.adapters.iso_times import seconds_of
from tracemill.adapters.records import expect, type_name
from tracemill.adapters.transcripts.masks import HOLDERS, is_mask_key, mask_of, masks_under, note_mask
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Call, Message, Trace
from tracemill.model.jsontext import dumps, loads
from tracemill.providers.bedrock import typed_block
from tracemill.providers.messages import to_conversation
from tracemill.providers.responses import read_usage

_CALL = "call"
_SPELLINGS = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt model bot ai bard bing",
    "tool": "tool function observation ipython tool_response function_response",
    _CALL: "function_call tool_call",
}
ROLES: dict[str, Any] = {name: role for role, names in _SPELLINGS.items() for name in names.split()}
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text")
_SAYING_KEYS = frozenset(
    (*_CONTENT_KEYS, "system_prompt", "tool_calls", "function_call", "reasoning", "reasoning_content", "thinking")
)
_THOUGHT = re.compile(r"\s*<think>\n?(.*?)\n?</think>", re.DOTALL)


def is_turn(logged: Any) -> bool:
    """`{from, text}` alone is left out: that is how messengers export people's chats."""
    if type(logged) is not dict or role_in(logged) is None:
        return False
    return (
        "value" in logged or "content" in logged or ("role" in logged and bool(logged.keys() & {"text", "tool_calls"}))
    )


def read_turns(logged: list[Any], first_number: int = 1) -> list[Message]:
    """Rows with no parents yet. Every assistant turn is sampled unless it is marked as context."""
    return masked_turns(_in_openai_shape(logged, first_number))


def masked_turns(logged: Iterable[dict[str, Any]]) -> list[Message]:
    """As `read_turns`, for turns that have a provider's shape already."""
    messages = []
    for mask, turns in groupby(logged, mask_of):
        rows = to_conversation(list(turns))
        for message in rows:
            message.sampled = bool(mask) and message.role == "assistant"
        if type(mask) is str:
            note_mask(rows, mask)
        messages += rows
    return messages


def role_in(turn: dict[str, Any]) -> str | None:
    name = turn.get("role") or turn.get("from")
    return ROLES.get(name) or ROLES.get(name.strip().lower().replace("-", "_")) if type(name) is str else None


def _in_openai_shape(logged: list[Any], first_number: int) -> list[dict[str, Any]]:
    turns: list[dict[str, Any]] = []
    for number, turn in enumerate(logged, first_number):
        if type(turn) is not dict:
            raise BadRecord(f"message {number} must be an object, not {type_name(turn)}")
        role = role_in(turn)
        if role is None:
            if name := turn.get("role") or turn.get("from"):
                raise BadRecord(f"message {number} has the unknown role {name!r:.40}")
            if "type" not in turn:
                raise BadRecord(f"message {number} has no `role` or `from`")
            turns.append(turn)  # an item of the Responses API
            continue
        if role != "tool" and _SAYING_KEYS.isdisjoint(turn):
            raise BadRecord(f"message {number} has no `content`, `value` or `tool_calls`")
        turn = _turn(turn, role)
        # A reply's text and each of its calls may be written as turns of their own.
        if role == _CALL and turns and turns[-1].get("role") == "assistant" and "type" not in turns[-1]:
            turn["tool_calls"][:0] = expect(turns[-1].get("tool_calls"), list, "`tool_calls`")
            masks = (key for key in turn.keys() & turns[-1].keys() if is_mask_key(key) and turn[key] != turns[-1][key])
            held = {key: value for key, value in turns[-1].items() if key in HOLDERS and masks_under(value)}
            kept = held if mask_of(turn) is True else {}
            turns[-1] |= turn | kept | {key: [turns[-1][key], turn[key]] for key in masks}
        else:
            turns.append(turn)
    return turns


def _turn(logged: dict[str, Any], role: str) -> dict[str, Any]:
    if len(logged) == 2 and role != _CALL and type(text := logged.get("content", logged.get("value"))) is str:
        return {"role": role, "content": text}
    key = next((key for key in _CONTENT_KEYS if logged.get(key) is not None), "content")
    key = "system_prompt" if role == "system" and not logged.get(key) and logged.get("system_prompt") else key
    content = logged.get(key)
    turn = {name: value for name, value in logged.items() if name != key and name not in _ROLE_KEYS}
    if role == _CALL:
        return turn | _calls(content)
    if role == "tool" and content is not None and type(content) is not str and not _is_parts(content):
        content = dumps(content)
    elif type(content) is list:
        content = [part for part in map(_part, content) if part is not None]
    for name in ("tool_calls", "function_call") if turn else ():
        if type(turn.get(name)) is str:
            turn[name] = loads(turn[name] or "null")
    if type(turn.get("thinking")) is str and not turn.get("reasoning_content"):
        turn["reasoning_content"] = turn.pop("thinking")
    if role == "tool" and type(ids := turn.get("tool_call_ids")) is list and len(ids) == 1:
        turn["tool_call_id"] = turn.pop("tool_call_ids")[0]
    turn["role"], turn["content"] = role, content
    return turn


def _is_parts(content: Any) -> bool:
    """A tool's result may be any JSON value, a list included."""
    return type(content) is list and all(
        type(part) is dict and part.get("type") in ("text", "input_text", "image", "image_url", "tool_result")
        for part in content
    )


def _calls(logged: Any) -> dict[str, Any]:
    """ShareGPT's call turn: JSON text of one call or a list of them, perhaps after a thought."""
    turn: dict[str, Any] = {"role": "assistant"}
    if type(logged) is str:
        if thought := _THOUGHT.match(logged):
            turn["reasoning_content"], logged = thought[1], logged[thought.end() :]
        try:
            logged = loads(logged.strip().removeprefix("<tool_call>").removesuffix("</tool_call>"))
        except BadRecord as error:
            raise BadRecord(f"a function call is {error}") from None
    calls = logged if type(logged) is list else [logged]
    return turn | {"tool_calls": [expect(call, dict, "a function call") for call in calls]}


def _part(part: Any) -> Any:
    """LLaMA-Factory writes `{type, value}`, and Bedrock writes blocks with no type."""
    if type(part) is not dict:
        return part
    if part.get("type") is None:
        return typed_block(part)
    kind, value = part.get("type"), part.get("value")
    if value is None:
        return part
    if kind == "tool_call":
        return expect(loads(value) if type(value) is str else value, dict, "a tool call") | {"type": "function_call"}
    if kind in ("text", "reasoning"):
        return {"type": kind, "text": value}
    return {"type": "image_url", "image_url": value} if kind in ("image", "image_url") else part


def turns_of(rest: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Removes the list from `rest`. Each turn is a copy without its nulls, and with its role spelt as usual."""
    turns = [
        {name: value for name, value in expect(turn, dict, f"message {number}").items() if value is not None}
        for number, turn in enumerate(expect(rest.pop(key), list, f"`{key}`"), 1)
    ]
    for turn in turns:
        if (role := role_in(turn)) in ("system", "user", "assistant", "tool"):
            turn["role"] = role
    return turns


def add_turn(trace: Trace, turn: dict[str, Any], call: Call | None = None) -> Message:
    """Append a turn in any chat dialect, and the call that produced it. Gives its last row."""
    time = turn.pop("timestamp", None)
    rows = read_turns([turn if "type" in turn else {"content": None, **turn}], len(trace.messages) + 1)
    for row in rows:
        row.parent = len(trace.messages) - 1 if trace.messages else None
        row.timestamp = seconds_of(time)
        if call and row.role == "assistant":
            call.node = len(trace.messages)
        trace.messages.append(row)
    if call:
        trace.calls.append(call)
    return trace.messages[-1]


def call_of(response: Any) -> Call | None:
    """From a provider's response that is logged beside its message."""
    if type(response) is not dict or not response:
        return None
    call = read_usage(response)
    choices = expect(response.get("choices"), list, "`choices`")
    cause = expect(response.get("incomplete_details"), dict, "`incomplete_details`").get("reason")
    call.finish_reason = choices[0].get("finish_reason") if choices else cause or response.get("status")
    call.model = response.get("model")
    return call


def keep_only_called(trace: Trace) -> None:
    """Where a log has the call behind some replies, those with none were scripted or typed by a person."""
    called = {call.node for call in trace.calls} - {None}
    for node, message in enumerate(trace.messages) if called else ():
        message.sampled = message.sampled and node in called

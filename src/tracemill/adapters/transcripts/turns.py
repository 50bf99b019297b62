"""Reads the turns of a conversation: OpenAI's `{role, content}`, ShareGPT's `{from, value}` and their mixtures.

`read_turns` reads a whole list. `add_turn` builds a trace one turn at a time, for formats that also log each turn's
time and call.
"""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from tracemill.adapters.transcripts.masks import HOLDERS, is_mask_key, mask_of, masks_under, note_mask
from tracemill.adapters.transcripts.python_calls import python_calls
from tracemill.adapters.unread_keys import note_unread_keys
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Call, Message, Trace
from tracemill.model.fields import expect, type_name
from tracemill.model.jsontext import dumps, loads
from tracemill.model.times import epoch_seconds
from tracemill.providers.bedrock import typed_block
from tracemill.providers.messages import to_conversation
from tracemill.providers.responses import finish_reason_of
from tracemill.providers.roles import find_role
from tracemill.providers.usage import read_usage

# The role of a turn that holds only tool calls. It is part of a reply.
_CALL = "call"
_CALL_SPELLINGS = ("function_call", "tool_call")
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text")
_MESSAGE_BODY_KEYS = frozenset(_CONTENT_KEYS).union(
    "system_prompt tool_calls function_call function_calls reasoning reasoning_content thinking".split()
)
_DOCUMENTS_KEY = re.compile(r'(?i)"((?:retrieved_?)?(?:contexts?|documents?|docs|passages?|chunks)|fileMentions)":')
_THOUGHT = re.compile(r"\s*<think>\n?(.*?)\n?</think>", re.DOTALL)


def is_turn(logged: Any) -> bool:
    """Checks whether a value is a turn. `{from, text}` is not: that is how messengers export people's chats."""
    if type(logged) is not dict or role_in(logged) is None:
        return False
    if "value" in logged or "content" in logged:
        return True
    return "role" in logged and ("text" in logged or "tool_calls" in logged)


def role_in(turn: dict[str, Any]) -> str | None:
    """Returns the usual name of a turn's role, or None if it has no known role."""
    name = turn.get("role") or turn.get("from")
    if role := find_role(name):
        return role
    is_call = type(name) is str and name.strip().lower().replace("-", "_") in _CALL_SPELLINGS
    return _CALL if is_call else None


def read_turns(logged: list[Any], first_number: int = 1) -> list[Message]:
    """Returns the turns as rows with no parents yet. A reply is sampled unless a mask says otherwise.

    `first_number` is the number by which an error names the first turn.
    """
    return masked_turns(_with_usual_spelling(logged, first_number))


def masked_turns(logged: Iterable[dict[str, Any]]) -> list[Message]:
    """Does as `read_turns` for turns that are spelled as a provider spells them."""
    messages = []
    for mask, turns in groupby(logged, mask_of):
        rows = to_conversation(list(turns))
        for message in rows:
            message.sampled = bool(mask) and message.role == "assistant"
        if type(mask) is str:
            note_mask(rows, mask)
        messages += rows
    return messages


def turns_of(rest: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Removes a list of turns from `rest`, and returns copies without nulls and with the usual names of roles."""
    turns = []
    for number, logged in enumerate(expect(rest.pop(key), list, f"`{key}`"), 1):
        fields = expect(logged, dict, f"message {number}")
        turn = {name: value for name, value in fields.items() if value is not None}
        if (role := role_in(turn)) in ("system", "user", "assistant", "tool"):
            turn["role"] = role
        turns.append(turn)
    return turns


def add_turn(trace: Trace, turn: dict[str, Any], call: Call | None = None) -> Message:
    """Appends a turn to a trace, with the call that produced it, and returns the turn's last row."""
    time = turn.pop("timestamp", None)
    rows = read_turns([turn if "type" in turn else {"content": None, **turn}], len(trace.messages) + 1)
    for row in rows:
        row.parent = len(trace.messages) - 1 if trace.messages else None
        row.timestamp = epoch_seconds(time)
        if call and row.role == "assistant":
            call.node = len(trace.messages)
        trace.messages.append(row)
    if call:
        trace.calls.append(call)
    return trace.messages[-1]


def call_of(response: Any) -> Call | None:
    """Returns the call that a provider's response describes, or None if no response was logged."""
    if type(response) is not dict or not response:
        return None
    call = read_usage(response)
    call.finish_reason = finish_reason_of(response)
    call.model = response.get("model")
    return call


def keep_only_called(trace: Trace) -> None:
    """Marks replies that have no call as context, if others have one. They were scripted, or typed by a person."""
    called = {call.node for call in trace.calls} - {None}
    if called:
        for node, message in enumerate(trace.messages):
            message.sampled = message.sampled and node in called


def note_unread_documents(messages: list[Message]) -> None:
    """Notes each turn that has `documents` or the like which the prompt does not show, as for a record's own keys."""
    checked = set()
    for at, message in enumerate(messages):
        # Such a key on a tool's result is the tool's own data.
        if not message.extra or message.role == "tool" or not (keys := _DOCUMENTS_KEY.findall(message.extra)):
            continue
        extra = loads(message.extra)
        for key in dict.fromkeys(keys):
            # A log may repeat the same documents on every turn.
            if key in extra and (text := dumps(extra[key])) not in checked:
                checked.add(text)
                note_unread_keys({key: extra[key]}, [message, *_prompt_around(messages, at)])


def _prompt_around(messages: list[Message], at: int) -> list[Message]:
    """Returns the system prompt and the messages between two replies that lead up to, or lie around, this one."""
    start = end = at
    while start > 0 and messages[start - 1].role != "assistant":
        start -= 1
    while end < len(messages) and messages[end].role != "assistant":
        end += 1
    system = messages[:1] if messages[0].role == "system" else []
    return system + messages[start:end]


def _with_usual_spelling(logged: list[Any], first_number: int) -> list[dict[str, Any]]:
    """Checks the turns, and returns them with the usual keys and roles, one turn for each reply."""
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
        if role != "tool" and _MESSAGE_BODY_KEYS.isdisjoint(turn):
            raise BadRecord(f"message {number} has no `content`, `value` or `tool_calls`")
        turn = _respelled_turn(turn, role)
        # A reply's text and each of its calls may be written as turns of their own.
        is_open = turns and turns[-1].get("role") == "assistant" and "type" not in turns[-1]
        if is_open and (role == _CALL or (role == "assistant" and _continues(turns[-1], turn))):
            turns[-1] = _joined_reply(turns[-1], turn)
        else:
            turns.append(turn)
    return turns


def _continues(reply: dict[str, Any], turn: dict[str, Any]) -> bool:
    """Checks whether an assistant turn is more of the one before it: only calls, or whatever follows only reasoning."""
    if "type" in turn or _has_reasoning(turn) or mask_of(reply) != mask_of(turn):
        return False
    is_thought = _has_reasoning(reply) and not reply.get("content") and not _calls_of(reply)
    return is_thought or (bool(_calls_of(turn)) and not turn.get("content"))


def _has_reasoning(turn: dict[str, Any]) -> bool:
    return bool(turn.get("reasoning_content") or turn.get("reasoning"))


def _calls_of(turn: dict[str, Any]) -> list[Any]:
    """Returns a turn's `tool_calls`, or else its one `function_call`."""
    calls: list[Any] = expect(turn.get("tool_calls"), list, "`tool_calls`")
    return calls or ([turn["function_call"]] if turn.get("function_call") else [])


def _joined_reply(reply: dict[str, Any], calls: dict[str, Any]) -> dict[str, Any]:
    """Returns a reply with the calls of the turn that follows it. The masks of both turns are kept."""
    joined = reply | {key: value for key, value in calls.items() if value not in (None, "")}
    joined["tool_calls"], joined["function_call"] = [*_calls_of(reply), *_calls_of(calls)], None
    texts = [turn["content"] for turn in (reply, calls) if turn.get("content")]
    if len(texts) == 2:
        joined["content"] = [part for text in texts for part in (text if type(text) is list else [text])]
    if mask_of(calls) is True:
        joined |= {key: value for key, value in reply.items() if key in HOLDERS and masks_under(value)}
    for key in reply.keys() & calls.keys():
        if is_mask_key(key) and reply[key] != calls[key]:
            joined[key] = [reply[key], calls[key]]
    return joined


def _respelled_turn(logged: dict[str, Any], role: str) -> dict[str, Any]:
    """Returns a turn with `role` and `content`, and with any calls that were JSON text decoded."""
    if len(logged) == 2 and role != _CALL and type(text := logged.get("content", logged.get("value"))) is str:
        return {"role": role, "content": text}
    key = "content"
    if logged.get(key) is None:
        key = next((key for key in _CONTENT_KEYS if logged.get(key) is not None), key)
    if role == "system" and not logged.get(key) and logged.get("system_prompt"):
        key = "system_prompt"
    content = logged.get(key)
    turn = logged.copy()
    for name in (key, *_ROLE_KEYS):
        turn.pop(name, None)
    if role == _CALL:
        return turn | _call_turn(content)
    if role == "tool" and content is not None and type(content) is not str and not _is_parts(content):
        content = dumps(content)
    elif type(content) is list:
        content = [part for part in map(_respelled_part, content) if part is not None]
    for name in ("tool_calls", "function_call"):
        if type(turn.get(name)) is str:
            turn[name] = loads(turn[name] or "null")
    if type(text := turn.get("function_calls")) is str and not _calls_of(turn) and (calls := python_calls(text)):
        turn["tool_calls"], turn["function_calls"] = calls, None
    if type(turn.get("thinking")) is str and not turn.get("reasoning_content"):
        turn["reasoning_content"] = turn.pop("thinking")
    if role == "tool" and type(ids := turn.get("tool_call_ids")) is list and len(ids) == 1:
        turn["tool_call_id"] = turn.pop("tool_call_ids")[0]
    turn["role"], turn["content"] = role, content
    return turn


def _is_parts(content: Any) -> bool:
    """Tells a list of content parts from a tool's result that merely is a JSON list."""
    return type(content) is list and all(
        type(part) is dict and part.get("type") in ("text", "input_text", "image", "image_url", "tool_result")
        for part in content
    )


def _call_turn(logged: Any) -> dict[str, Any]:
    """Reads ShareGPT's call turn: after any thought, JSON of a call or a list of them, or text with those in tags."""
    turn: dict[str, Any] = {"role": "assistant"}
    written = [logged]
    if type(logged) is str:
        if thought := _THOUGHT.match(logged):
            turn["reasoning_content"], logged = thought[1], logged[thought.end() :]
        texts = [logged]
        if "<tool_call>" in logged and not logged.lstrip().startswith(("{", "[{")):
            before, *tagged = logged.split("<tool_call>")
            texts, _, after = map(list, zip(*(each.partition("</tool_call>") for each in tagged), strict=True))
            turn["content"] = "\n".join(filter(None, map(str.strip, [before, *after]))) or None
        try:
            written = list(map(loads, texts))
        except BadRecord as error:
            raise BadRecord(f"a function call is {error}") from None
    calls = [call for each in written for call in (each if type(each) is list else [each])]
    return turn | {"tool_calls": [expect(call, dict, "a function call") for call in calls]}


def _respelled_part(part: Any) -> Any:
    """Returns a content part in the usual form. LLaMA-Factory writes `{type, value}`; Bedrock has no `type`."""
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

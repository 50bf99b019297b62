"""Reads messages in the OpenAI Chat, OpenAI Responses and Anthropic shapes into rows of `messages`.

Logs that went through a proxy mix the three, so one reader takes them all.
"""

import re
from typing import Any

from tracemill.errors import BadRecord
from tracemill.model.fields import expect, extra_fields, identifier, type_of
from tracemill.model.incomplete import Gap, Incomplete, follows, holds, note_unknown
from tracemill.model.jsontext import dumps
from tracemill.model.message import MessageRow, Role, ToolCall
from tracemill.model.outcome import outcome_of
from tracemill.providers.blocks import (
    GAPS,
    HANDLING,
    handling_of,
    note_held_media,
    split_content,
    to_result,
    to_tool_call,
)
from tracemill.providers.roles import role_of

# Matches a key that probably holds tool calls, though no provider defines it.
LOOKS_LIKE_CALLS = re.compile(r"(?i)(tool|function)_?(call|use|invocation|request)s?(_?json|_?list)?$|executed_tools$")

_MESSAGE_KEYS = frozenset(
    "role content reasoning reasoning_content tool_calls function_call tool_call_id name type".split()
)
_PLAIN_KEYS = frozenset(("role", "content", "type"))
_REASONING_KEYS = frozenset(("type", "thinking", "text", "summary", "content"))
_HOLD_A_RESULT = frozenset(("result", "hosted"))
_STATUS_IS_ERROR = {"error": True, "success": False}


def to_conversation(logged: Any) -> list[MessageRow]:
    """Reads a list of messages into rows with no parents yet. Consecutive Responses items make one reply."""
    messages: list[MessageRow] = []
    items: list[Any] = []
    # The None at the end flushes the last items.
    for entry in [*expect(logged, list, "the messages"), None]:
        if type(entry) is dict and "type" in entry and is_reply_item(entry):
            items.append(entry)
            continue
        if items:
            messages += _split_at_results("assistant", items, {})
            items = []
        if entry is not None:
            messages += to_messages(entry)
    return messages


def to_messages(logged: Any) -> list[MessageRow]:
    """Reads one message or item into rows with no parent yet. Each tool result inside it becomes a row of its own.

    So a reply that used a server-side tool is several rows: what led to the call, the result, and what followed.
    """
    if type(logged) is not dict:
        logged = expect(logged, dict, "a message")
    if len(logged) == 2 and "role" in logged and type(logged.get("content")) is str:
        return [MessageRow(role_of(logged["role"]), logged["content"])]
    if "type" in logged and _is_item(logged):
        return _split_at_results("assistant" if is_reply_item(logged) else "user", [logged], {})
    role, content = role_of(logged["role"]), logged.get("content")
    if not content and type(logged.get("refusal")) is str:
        content = logged["refusal"]
    if type(content) is not list or (role == "tool" and not any(handling_of(block) == "result" for block in content)):
        return [_to_row(role, content, logged)]
    return _split_at_results(role, content, logged)


def to_reply(logged: dict[str, Any]) -> list[MessageRow]:
    """Reads the message that one call produced, into rows of which at least one is the assistant's."""
    content = logged.get("content")
    if type(content) is not list or not content:
        untyped = logged | {"role": "assistant"}
        untyped.pop("type", None)
        return to_messages(untyped)
    if _HOLD_A_RESULT.isdisjoint(map(handling_of, content)):
        return [_to_row("assistant", content, logged)]
    if any(type_of(block) == "tool_result" for block in content):
        raise BadRecord("a reply holds a tool result")
    rows = _split_at_results("assistant", content, logged)
    if not any(row.role == "assistant" for row in rows):
        rows.append(MessageRow("assistant"))
    return rows


def output_to_reply(output: Any) -> list[MessageRow]:
    """Does as `to_reply` for a log that kept only what the model wrote: its text, its blocks or its items."""
    return to_reply({"content": output})


def is_reply_item(item: Any) -> bool:
    """Returns whether a Responses item is the model's. One of an unknown kind does: it may be a call."""
    kind = type_of(item)
    if kind is None or not _is_item(item):
        return kind == "message" and item.get("role") == "assistant"
    return HANDLING.get(kind) in ("reasoning", "call", "hosted", "note", None)


def note_other_parts(message: MessageRow, parts: Any) -> None:
    """Marks a gap for each block that is not text or media, in a format whose content lists should hold no other."""
    if type(parts) is not list or message.role == "tool":
        return
    for part in parts:
        if handling_of(part) != "part":
            _note_unknown_block(message, part)


def _is_item(logged: dict[str, Any]) -> bool:
    """Returns whether this is a Responses item other than a message. Some clients give those a role too."""
    if type_of(logged) in (None, "message"):
        return False
    if "role" not in logged:
        return True
    handling = handling_of(logged)
    if handling in ("call", "result"):
        return "content" not in logged and "tool_calls" not in logged
    return handling not in (None, "part")


def _split_at_results(role: Role, content: list[Any], logged: dict[str, Any]) -> list[MessageRow]:
    """Returns a row for each result in `content` and for the blocks around them. The last gets the keys of `logged`."""
    rows: list[MessageRow] = []
    waiting: list[Any] = []
    for block in content:
        handling = handling_of(block)
        if handling not in _HOLD_A_RESULT:
            waiting.append(block)
            continue
        # A call that needed approval was already logged, as the request for it.
        if handling == "hosted" and not block.get("approval_request_id"):
            waiting.append(block)
        if waiting and role == "assistant":
            rows.append(_to_row(role, waiting, {}))
            waiting = []
        # The result of an approved call comes with the next response.
        if not block.get("approve"):
            rows.append(to_result(block))
    if waiting or not content or logged.get("tool_calls"):
        rows.append(_to_row(role, waiting, logged))
    return rows


def _to_row(role: Role, content: Any, logged: dict[str, Any]) -> MessageRow:
    """Builds one row from content that holds no tool result, and from the other keys of its logged message."""
    message = MessageRow(role)
    extra: dict[str, Any] = {}
    if type(content) is list and role != "tool":
        content = _read_blocks(content, message, extra)
    if type(content) is str:
        message.content = content
    elif content is not None and content != []:
        message.content, message.parts = split_content(content)
        note_held_media(message)
    if not _PLAIN_KEYS.issuperset(logged):
        if not _MESSAGE_KEYS.issuperset(logged):
            extra = extra_fields(logged, _MESSAGE_KEYS) | extra
        _read_chat_keys(logged, message, extra)
    message.extra = dumps(extra) if extra else None
    return message


def _read_blocks(blocks: list[Any], message: MessageRow, extra: dict[str, Any]) -> list[Any]:
    """Moves reasoning and calls onto the message and unread blocks into `extra`. Returns the text and media."""
    content: list[Any] = []
    thoughts: list[str] = []
    calls: list[ToolCall] = []
    stack = blocks[::-1]
    while stack:
        block = stack.pop()
        handling = handling_of(block)
        if handling == "part":
            content.append(block)
        elif handling == "message":
            stack += reversed(block["content"]) if type(block["content"]) is list else [block["content"]]
            if block.get("status") == "incomplete":
                message.incomplete = Incomplete.ABORTED
        elif handling in ("call", "hosted"):
            calls.append(to_tool_call(block))
            if block.get("namespace"):
                extra.setdefault("namespaces", {})[str(calls[-1].id)] = block["namespace"]
            if block.get("status") == "incomplete":
                message.incomplete = Incomplete.CUT_CALL
        elif handling == "reasoning":
            thoughts += _read_reasoning_block(block, message, extra)
        elif handling is None and message.role != "assistant":
            _note_unknown_block(message, block)
            content.append(block)
        else:
            extra.setdefault("blocks", []).append(block)
            if handling is None:
                _note_unknown_block(message, block)
            elif block["type"] == "fallback" and (content or thoughts or calls):
                message.incomplete = Incomplete.TWO_MODELS
            # A compaction that failed is empty, and changed nothing.
            elif block["type"] != "compaction" or block.get("content") or block.get("encrypted_content"):
                message.gap = message.gap or GAPS.get(block["type"])
    message.reasoning = "\n".join(thoughts) or None
    message.tool_calls = calls or None
    return content


def _read_reasoning_block(block: dict[str, Any], message: MessageRow, extra: dict[str, Any]) -> list[str]:
    """Returns the texts in a reasoning block, and keeps its signature or ciphertext in `extra`."""
    if type(block.get("thinking")) is list:
        pieces = block["thinking"]
    else:
        pieces = block.get("content") or block.get("summary") or [block]
    if pieces is block.get("summary"):
        message.summarised = True
    if opaque := extra_fields(block, _REASONING_KEYS):
        extra.setdefault("reasoning_state", []).append({"type": block["type"], **opaque})
    return [text for piece in pieces if (text := piece.get("thinking") or piece.get("text"))]


def _note_unknown_block(message: MessageRow, block: Any) -> None:
    note_unknown(message, "block", type_of(block) or sorted(block), Gap.UNKNOWN_BLOCK)


def _read_chat_keys(logged: dict[str, Any], message: MessageRow, extra: dict[str, Any]) -> None:
    """Reads what a Chat Completions message has beside its content."""
    if "tool_call_id" in logged:
        message.tool_call_id = identifier(logged["tool_call_id"], "`tool_call_id`")
    message.name = logged.get("name")

    reasoning = logged.get("reasoning_content") or logged.get("reasoning")
    if type(reasoning) is str:
        message.reasoning = reasoning
    elif reasoning:
        extra["reasoning"] = reasoning
    if message.reasoning and _lists_summary(extra):
        message.summarised = True

    # OpenAI's search models cite pages that the response does not hold.
    annotations = extra.get("annotations")
    if type(annotations) is list and "url_citation" in map(type_of, annotations):
        message.incomplete = follows(Gap.WITHHELD)

    calls = message.tool_calls or []
    for call in filter(None, expect(logged.get("tool_calls"), list, "`tool_calls`") or [logged.get("function_call")]):
        calls.append(to_tool_call(call))
        # LiteLLM lists the calls that Anthropic ran as if they were the client's, after all the text.
        if type(call) is dict and str(call.get("id")).startswith("srvtoolu_"):
            message.incomplete = holds(Gap.SERVER_CALL)
    message.tool_calls = calls or None

    if message.role == "tool" and extra:
        flag = extra.get("is_error", _STATUS_IS_ERROR.get(str(extra.get("status"))))
        message.outcome = outcome_of(message.content, None if flag is None else bool(flag), extra.get("exit_code"))
    elif extra and message.role == "assistant" and not message.tool_calls:
        _note_unread_output(message, extra)


def _lists_summary(extra: dict[str, Any]) -> bool:
    """Returns whether the list that OpenRouter or LiteLLM gives beside the reasoning says that it is a summary."""
    lists = (extra.get(key) for key in ("reasoning_details", "reasoning_items"))
    entries = [entry for listed in lists if type(listed) is list for entry in listed if type(entry) is dict]
    return any(entry.get("summary") and not (entry.get("text") or entry.get("content")) for entry in entries)


def _note_unread_output(reply: MessageRow, extra: dict[str, Any]) -> None:
    """Marks a gap if a reply with no calls seems to say more in a key that was not read."""
    if extra.get("audio") and not reply.content:
        reply.gap = Gap.AUDIO
    for key, value in extra.items():
        is_filled = type(value) in (list, dict, str) and value not in ([], {}, "", "[]")
        if is_filled and LOOKS_LIKE_CALLS.search(key):
            note_unknown(reply, "key", key, Gap.UNREAD_KEY)

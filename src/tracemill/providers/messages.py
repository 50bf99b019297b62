"""Messages in the OpenAI Chat, OpenAI Responses and Anthropic shapes, as rows of `messages`."""

import re
from typing import Any, cast

from tracemill.adapters.incomplete import UNKNOWN_BLOCK, UNREAD_KEY, WITHHELD, note_held_media, note_unknown
from tracemill.adapters.outcomes import outcome_of
from tracemill.adapters.records import expect, extra_fields, identifier
from tracemill.errors import BadRecord
from tracemill.folder.schema.columns import CONNECTION_KEYS
from tracemill.folder.schema.tables import Message, Role
from tracemill.model import incomplete
from tracemill.model.jsontext import dumps, dumps_or_none, loads
from tracemill.providers.blocks import GAPS, handling_of, split_content, to_result, to_tool_call, type_of

__all__ = [
    "chain",
    "is_reply_item",
    "last_reply",
    "note_other_parts",
    "role_of",
    "split_content",
    "to_conversation",
    "to_messages",
    "to_reply",
    "to_tool_call",
    "tools_text",
]

LOOKS_LIKE_CALLS = re.compile(r"(?i)(tool|function)_?(call|use|invocation|request)s?(_?json|_?list)?$|executed_tools$")

_ROLES = {"developer": "system", "function": "tool"} | {role: role for role in ("system", "user", "assistant", "tool")}
_MESSAGE_KEYS = frozenset(
    "role content reasoning reasoning_content tool_calls function_call tool_call_id name type".split()
)
_PLAIN_KEYS = frozenset(("role", "content", "type"))
_RESULTS = frozenset(("result", "hosted"))
_REASONING_KEYS = frozenset(("type", "thinking", "text", "summary", "content"))


def role_of(name: Any) -> Role:
    if type(name) is not str or name not in _ROLES:
        raise BadRecord(f"a message has the unknown role {name!r:.40}")
    return cast(Role, _ROLES[name])


def to_messages(logged: Any) -> list[Message]:
    """One logged message or item as rows with no parent yet. Each tool result inside it becomes a row of its own.

    So a reply that used a server-side tool is several rows: what led to the call, the result, and what followed.
    """
    logged = expect(logged, dict, "a message")
    if len(logged) == 2 and "role" in logged and type(logged.get("content")) is str:
        return [Message(role=role_of(logged["role"]), content=logged["content"])]
    if "type" in logged and _is_item(logged):
        logged = {"role": "assistant" if is_reply_item(logged) else "user", "content": [logged]}
    role, content = role_of(logged["role"]), logged.get("content")
    if not content and type(logged.get("refusal")) is str:
        content = logged["refusal"]
    if type(content) is not list or (role == "tool" and not any(handling_of(block) == "result" for block in content)):
        return [_message(role, content, logged)]
    rows, blocks = list[Message](), list[Any]()
    for block in content:
        handling = handling_of(block)
        if handling != "result" and not (handling == "hosted" and block.get("approval_request_id")):
            blocks.append(block)
        if handling in ("result", "hosted"):
            if blocks and role == "assistant":
                rows.append(_message(role, blocks, {}))
                blocks = []
            # The result of an approved call comes with the next response.
            rows += [] if block.get("approve") else [to_result(block)]
    if blocks or not content or logged.get("tool_calls"):
        rows.append(_message(role, blocks, logged))
    return rows


def to_reply(logged: dict[str, Any]) -> list[Message]:
    """What one call produced, as rows of which at least one is the assistant's."""
    content = logged.get("content")
    if type(content) is not list or not content:
        return to_messages({key: value for key, value in logged.items() if key != "type"} | {"role": "assistant"})
    if _RESULTS.isdisjoint(map(handling_of, content)):
        return [_message("assistant", content, logged)]
    if any(type_of(block) == "tool_result" for block in content):
        raise BadRecord("a reply holds a tool result")
    rows = to_messages(logged | {"role": "assistant", "type": None})
    return rows if any(row.role == "assistant" for row in rows) else [*rows, Message(role="assistant")]


def last_reply(rows: list[Message]) -> Message:
    return rows[-1] if rows[-1].role == "assistant" else last_reply(rows[:-1])


def is_reply_item(item: Any) -> bool:
    """Whether a Responses item belongs to the model's turn. One of an unknown kind may be a call, so it does."""
    kind = type_of(item)
    if kind is None or not _is_item(item):
        return kind == "message" and item.get("role") == "assistant"
    return handling_of(item) in ("reasoning", "call", "hosted", "note", None)


def to_conversation(logged: Any) -> list[Message]:
    """A list of logged messages as rows with no parents yet. Consecutive Responses items make one reply."""
    messages: list[Message] = []
    items: list[Any] = []
    for entry in [*expect(logged, list, "the messages"), None]:
        if is_reply_item(entry):
            items.append(entry)
            continue
        if items:
            messages += to_messages({"role": "assistant", "content": items})
            items = []
        if entry is not None:
            messages += to_messages(entry)
    return messages


def chain(messages: list[Message]) -> list[Message]:
    """Make each message the child of the one before it."""
    for node, message in enumerate(messages):
        message.parent = node - 1 if node else None
    return messages


def tools_text(logged: Any) -> str | None:
    """The `tools` column, from a list of definitions in which the list or each entry may be JSON text."""
    try:
        tools = loads(logged) if type(logged) is str and logged.strip() else logged or None
        tools = [tools] if type(tools) is dict else expect(tools, list, "it")
        return dumps_or_none([without_connection(loads(tool) if type(tool) is str else tool) for tool in tools])
    except BadRecord as error:
        raise BadRecord(f"`tools`: {error}") from None


def note_other_parts(message: Message, parts: Any) -> None:
    """For a format whose content lists should hold only text and media, and are stored as they are."""
    for part in parts if type(parts) is list and message.role != "tool" else ():
        if handling_of(part) != "part":
            note_unknown(message, "block", type_of(part) or sorted(part), UNKNOWN_BLOCK)


def without_connection(tool: Any) -> Any:
    return extra_fields(tool, CONNECTION_KEYS) if type(tool) is dict and CONNECTION_KEYS & tool.keys() else tool


def _is_item(logged: dict[str, Any]) -> bool:
    """Whether it is a Responses item other than a message. Some clients give those a role too."""
    if type_of(logged) in (None, "message"):
        return False
    handling = handling_of(logged)
    if "role" in logged and handling in ("call", "result"):
        return "content" not in logged and "tool_calls" not in logged
    return "role" not in logged or handling not in (None, "part")


def _message(role: Role, content: Any, logged: dict[str, Any]) -> Message:
    message, extra = Message(role=role), dict[str, Any]()
    if type(content) is list and role != "tool":
        content = _take_blocks(content, message, extra)
    message.content, message.parts = split_content(content)
    if message.parts:
        note_held_media(message)
    if not _PLAIN_KEYS.issuperset(logged):
        extra = extra_fields(logged, _MESSAGE_KEYS) | extra
        _take_other_keys(logged, message, extra)
    message.extra = dumps(extra) if extra else None
    return message


def _take_other_keys(logged: dict[str, Any], message: Message, extra: dict[str, Any]) -> None:
    message.tool_call_id, message.name = identifier(logged.get("tool_call_id"), "`tool_call_id`"), logged.get("name")
    reasoning = logged.get("reasoning_content") or logged.get("reasoning")
    if type(reasoning) is str:
        message.reasoning = reasoning
    elif reasoning:
        extra["reasoning"] = reasoning
    if message.reasoning and _lists_summary(extra):
        message.summarised = True
    # OpenAI's search models cite pages that the response does not hold.
    if type(cited := extra.get("annotations")) is list and "url_citation" in map(type_of, cited):
        message.incomplete = incomplete.FOLLOWS + WITHHELD
    calls = expect(logged.get("tool_calls"), list, "`tool_calls`") or [logged.get("function_call")]
    message.tool_calls = [*(message.tool_calls or ()), *(to_tool_call(call) for call in calls if call)] or None
    # LiteLLM lists the calls that Anthropic ran as if they were the client's, after all the text.
    if any(type(call) is dict and str(call.get("id")).startswith("srvtoolu_") for call in calls):
        message.incomplete = incomplete.HOLDS + "a server-side call without its result"
    if message.role == "tool" and extra:
        flag = extra.get("is_error", {"error": True, "success": False}.get(str(extra.get("status"))))
        message.outcome = outcome_of(message.content, None if flag is None else bool(flag), extra.get("exit_code"))
    elif message.role == "assistant" and not message.tool_calls:
        if extra.get("audio") and not message.content:
            message.gap = "audio with no text"
        for key, value in extra.items():
            if type(value) in (list, dict, str) and value not in ([], {}, "", "[]") and LOOKS_LIKE_CALLS.search(key):
                note_unknown(message, "key", key, UNREAD_KEY)


def _lists_summary(extra: dict[str, Any]) -> bool:
    """Whether the list that OpenRouter or LiteLLM gives beside the reasoning says that it is a summary."""
    lists = (extra.get(key) for key in ("reasoning_details", "reasoning_items"))
    entries = [entry for listed in lists if type(listed) is list for entry in listed if type(entry) is dict]
    return any(entry.get("summary") and not (entry.get("text") or entry.get("content")) for entry in entries)


def _take_blocks(blocks: list[Any], message: Message, extra: dict[str, Any]) -> list[Any]:
    """Move all but text and media onto the message, and give what is left."""
    content, thoughts, calls = list[Any](), list[str](), []
    waiting = blocks[::-1]
    while waiting:
        handling = handling_of(block := waiting.pop())
        if handling == "part":
            content.append(block)
        elif handling == "message":
            waiting += reversed(block["content"]) if type(block["content"]) is list else [block["content"]]
            if block.get("status") == "incomplete":
                message.incomplete = incomplete.ABORTED
        elif handling in ("call", "hosted"):
            calls.append(call := to_tool_call(block))
            if block.get("namespace"):
                extra.setdefault("namespaces", {})[str(call.id)] = block["namespace"]
            if block.get("status") == "incomplete":
                message.incomplete = incomplete.CUT_CALL
        elif handling == "reasoning":
            pieces = block.get("content") or block.get("summary") or [block]
            if type(block.get("thinking")) is list:
                pieces = block["thinking"]
            thoughts += [text for piece in pieces if (text := piece.get("thinking") or piece.get("text"))]
            if pieces is block.get("summary"):
                message.summarised = True
            if opaque := extra_fields(block, _REASONING_KEYS):
                extra.setdefault("reasoning_state", []).append({"type": block["type"], **opaque})
        elif handling is None and message.role != "assistant":
            note_unknown(message, "block", type_of(block) or sorted(block), UNKNOWN_BLOCK)
            content.append(block)
        else:
            extra.setdefault("blocks", []).append(block)
            if handling is None:
                note_unknown(message, "block", type_of(block) or sorted(block), UNKNOWN_BLOCK)
            elif block["type"] == "fallback" and (content or thoughts or calls):
                message.incomplete = incomplete.TWO_MODELS
            elif block["type"] != "compaction" or block.get("content") or block.get("encrypted_content"):
                message.gap = message.gap or GAPS.get(block["type"])
    message.reasoning, message.tool_calls = "\n".join(thoughts) or None, calls or None
    return content

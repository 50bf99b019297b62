"""Responses API items and usage, as Codex logs them."""

import re
from collections.abc import Container
from typing import Any

from tracemill.adapters.incomplete import ENCRYPTED
from tracemill.adapters.records import expect, extra_fields, identifier
from tracemill.adapters.sessions.sessions import INJECTED, checked, token_counts
from tracemill.folder.schema.arrow import checker
from tracemill.folder.schema.tables import Call, Message
from tracemill.model.jsontext import dumps, dumps_or_none, loads
from tracemill.providers import messages as provider_messages
from tracemill.providers.blocks import handling_of, type_of
from tracemill.providers.messages import is_reply_item, to_messages

FROM_AGENTS = ("agent_message", "inter_agent_communication")
_ENCRYPTED_SUMMARIES = ("compaction", "compaction_summary", "context_compaction")
_NOT_SENT = ("ghost_snapshot", "other", "compaction_trigger")
_ENVELOPE = re.compile(r'\{"author": ?"[^"]*", ?"recipient":.*"trigger_turn": ?\w+\}\Z', re.DOTALL)
_ABORTED = re.compile(r"(Wall time: [^\n]*\n)?aborted( by user|\Z)")
_FAILURE = re.compile(
    r"(Wall time: [^\n]*\nOutput:\n)?((?i:error|err): |execution error|tool call (error|failed)|Script failed"
    r"|[\w.]+ (verification )?failed|failed (to|in) |unsupported (custom tool )?call|unable to |invalid (patch|agent))"
)
_SUBSETS = ("reasoning_output_tokens", "cache_write_input_tokens")
_CLIENT_TEXT = (
    "<environment_context>",
    "<user_instructions>",
    "# AGENTS.md instructions",
    "<subagent_notification>",
    "<turn_aborted>",
    "<user_shell_command>",
    "<skill>",
)


def is_from_model(item: dict[str, Any]) -> bool:
    if item["type"] == "message":
        return item["role"] == "assistant" and not _is_envelope(item)
    return item["type"] not in (*FROM_AGENTS, *_ENCRYPTED_SUMMARIES, *_NOT_SENT) and is_reply_item(item)


def is_prompt(message: Message) -> bool:
    return message.role == "user" and message.extra is None


def is_abort_note(message: Message) -> bool:
    return message.role != "tool" and (message.content or "").startswith("<turn_aborted>")


def to_reply(items: list[dict[str, Any]], timestamp: float | None) -> list[Message]:
    return checked(provider_messages.to_reply({"content": items}), timestamp)


def to_inputs(item: dict[str, Any], timestamp: float | None, patches: Container[str | None] = ()) -> list[Message]:
    """The rows of an item that no model wrote. There are none if it is not sent to the model either.

    `patches` holds the ids of the calls to `apply_patch`, which reports a failure as an exit status.
    """
    if item["type"] == "message" and item["role"] == "assistant":
        return checked([_from_agent(loads(item["content"][0]["text"]))], timestamp)
    if item["type"] == "message":
        rows = checked(to_messages({"role": item["role"], "content": item["content"]}), timestamp)
        if rows[-1].role == "user" and _is_injected(item, rows[-1].content or ""):
            rows[-1].extra = INJECTED
        return rows
    if item["type"] in FROM_AGENTS:
        return checked([_from_agent(item)], timestamp)
    if item["type"] in _ENCRYPTED_SUMMARIES:
        extra = dumps({"injected": True, "compaction": item})
        return [Message(role="user", timestamp=timestamp, extra=extra, gap="an encrypted summary")]
    if item["type"] in _NOT_SENT:
        return []
    return checked([_result(item, patches)] if handling_of(item) == "result" else to_messages(item), timestamp)


def to_history(items: Any, timestamp: float | None) -> list[Message]:
    rows: list[Message] = []
    reply: list[dict[str, Any]] = []
    for item in expect(items, list, "`replacement_history`"):
        if is_from_model(item):
            reply.append(item)
        elif inputs := to_inputs(item, timestamp):
            rows += [*to_reply(reply, timestamp), *inputs] if reply else inputs
            reply = []
    return [*rows, *to_reply(reply, timestamp)] if reply else rows


def to_call(usage: Any, model: Any) -> Call:
    """Cached tokens are part of the input, and reasoning tokens part of the output."""
    prompt, cached, output, *rest = token_counts(
        usage, "input_tokens", "cached_input_tokens", "output_tokens", *_SUBSETS
    )
    extra = dumps_or_none({name: count for name, count in zip(_SUBSETS, rest, strict=False) if count is not None})
    call = Call(model=model, input_tokens=prompt, cached_tokens=cached, output_tokens=output, extra=extra)
    checker(Call)(call)
    return call


def add_extra(message: Message, **values: Any) -> None:
    message.extra = dumps(loads(message.extra or "{}") | values)


def _result(item: dict[str, Any], patches: Container[str | None]) -> Message:
    """Codex sets no error flag. A command's result gives its status, and a tool that failed says so first."""
    output = item.get("output")
    logged = output if type(output) is dict and "content" in output else {}
    (row,) = to_messages({**item, "output": logged["content"]} if logged else item)
    text = row.content or ""
    if _ABORTED.match(text):
        row.outcome = "refused"
    elif row.outcome == "nonzero" and row.tool_call_id in patches:
        row.outcome = "failed"
    elif row.outcome is None:
        row.outcome = "failed" if logged.get("success") is False or _FAILURE.match(text) else "ok"
    return row


def _from_agent(item: dict[str, Any]) -> Message:
    content = item.get("content")
    parts = content if type(content) is list else [content or ""]
    readable = [part for part in parts if type_of(part) != "encrypted_content"]
    (row,) = to_messages({"role": "user", "content": readable})
    row.name = identifier(item.get("author"), "`author`")
    add_extra(row, **extra_fields(item, frozenset(["content"] if readable == parts else [])))
    if item.get("encrypted_content") or readable != parts:
        row.gap = ENCRYPTED
    return row


def _is_envelope(item: dict[str, Any]) -> bool:
    """Earlier versions pass on another agent's message as JSON, in the role of the assistant."""
    content = item["content"]
    first = content[0] if type(content) is list and len(content) == 1 else None
    return type(first) is dict and bool(_ENVELOPE.match(str(first.get("text"))))


def _is_injected(item: dict[str, Any], text: str) -> bool:
    """Newer versions say where each part came from."""
    metadata = expect(item.get("internal_chat_message_metadata_passthrough"), dict, "an item's metadata")
    if kinds := metadata.get("content_item_kinds"):
        return not any(str(kind).startswith("user.") for kind in kinds)
    return text.lstrip().startswith(_CLIENT_TEXT)

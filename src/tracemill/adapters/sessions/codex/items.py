"""Reads Responses API items and usage as Codex logs them, along with the kinds of item that Codex adds."""

import re
from collections.abc import Container
from typing import Any

from tracemill.adapters.records import checked
from tracemill.adapters.sessions.messages import INJECTED
from tracemill.folder.schema.arrow import checker
from tracemill.folder.schema.tables import Call, Message
from tracemill.model.fields import expect, extra_fields, identifier, type_of
from tracemill.model.incomplete import Gap
from tracemill.model.jsontext import dumps, dumps_or_none, loads
from tracemill.providers.blocks import handling_of
from tracemill.providers.messages import is_reply_item, to_messages, to_reply
from tracemill.providers.usage import token_counts

FROM_AGENTS = ("agent_message", "inter_agent_communication")

_ENCRYPTED_SUMMARIES = ("compaction", "compaction_summary", "context_compaction")
_NOT_SENT = ("ghost_snapshot", "other", "compaction_trigger")
_NOT_FROM_MODEL = (*FROM_AGENTS, *_ENCRYPTED_SUMMARIES, *_NOT_SENT)
_AGENT_ENVELOPE = re.compile(r'\{"author": ?"[^"]*", ?"recipient":.*"trigger_turn": ?\w+\}\Z', re.DOTALL)
_ABORTED = re.compile(r"(Wall time: [^\n]*\n)?aborted( by user|\Z)")
_FAILURE = re.compile(
    r"(Wall time: [^\n]*\nOutput:\n)?((?i:error|err): |execution error|tool call (error|failed)|Script failed"
    r"|[\w.]+ (verification )?failed|failed (to|in) |unsupported (custom tool )?call|unable to |invalid (patch|agent))"
)
# How older versions report a command that ran in the sandbox and exited with an error. They print no status.
_RAN_AND_FAILED = re.compile(r"failed in sandbox: |execution error: Sandbox\(Denied")
# Counts that are part of the output or the input, and are kept in a call's `extra`.
_PARTIAL_COUNTS = ("reasoning_output_tokens", "cache_write_input_tokens")
# How the user messages that the client wrote begin.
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
    """Checks whether an item is part of a reply."""
    if item["type"] == "message":
        return item["role"] == "assistant" and not _is_agent_envelope(item)
    return item["type"] not in _NOT_FROM_MODEL and is_reply_item(item)


def is_prompt(message: Message) -> bool:
    """Checks whether the user typed a message."""
    return message.role == "user" and message.extra is None


def is_abort_note(message: Message) -> bool:
    """Checks for the message that tells the model that the user stopped its turn."""
    return message.role != "tool" and (message.content or "").startswith("<turn_aborted>")


def read_reply(items: list[dict[str, Any]], timestamp: float | None) -> list[Message]:
    """Returns the messages of one reply's items."""
    return checked(to_reply({"content": items}), timestamp)


def read_inputs(
    item: dict[str, Any], timestamp: float | None, patch_call_ids: Container[str | None] = ()
) -> list[Message]:
    """Returns the messages of an item that no model wrote. There are none if it is not sent to the model either."""
    kind = item["type"]
    if kind in _NOT_SENT:
        return []
    if kind == "message" and item["role"] == "assistant":
        messages = [_read_agent_message(loads(item["content"][0]["text"]))]
    elif kind == "message":
        messages = to_messages({"role": item["role"], "content": item["content"]})
        if messages[-1].role == "user" and _is_injected(item, messages[-1].content or ""):
            messages[-1].extra = INJECTED
    elif kind in FROM_AGENTS:
        messages = [_read_agent_message(item)]
    elif kind in _ENCRYPTED_SUMMARIES:
        extra = dumps({"injected": True, "compaction": item})
        messages = [Message(role="user", extra=extra, gap=Gap.ENCRYPTED_SUMMARY)]
    elif handling_of(item) == "result":
        messages = [_read_result(item, patch_call_ids)]
    else:
        messages = to_messages(item)
    return checked(messages, timestamp)


def read_history(items: Any, timestamp: float | None) -> list[Message]:
    """Returns the messages of the items that replace the context in a compaction."""
    messages: list[Message] = []
    reply: list[dict[str, Any]] = []
    for item in expect(items, list, "`replacement_history`"):
        if is_from_model(item):
            reply.append(item)
        elif inputs := read_inputs(item, timestamp):
            if reply:
                messages += read_reply(reply, timestamp)
                reply = []
            messages += inputs
    if reply:
        messages += read_reply(reply, timestamp)
    return messages


def read_call(usage: Any, model: Any) -> Call:
    """Returns a usage as a call. Cached tokens are part of its input, and reasoning tokens part of its output."""
    prompt, cached, output = token_counts(usage, "input_tokens", "cached_input_tokens", "output_tokens")
    partial = zip(_PARTIAL_COUNTS, token_counts(usage, *_PARTIAL_COUNTS), strict=True)
    extra = dumps_or_none({name: count for name, count in partial if count is not None})
    call = Call(model=model, input_tokens=prompt, cached_tokens=cached, output_tokens=output, extra=extra)
    checker(Call)(call)
    return call


def add_extra(message: Message, **values: Any) -> None:
    message.extra = dumps(loads(message.extra or "{}") | values)


def _read_result(item: dict[str, Any], patch_call_ids: Container[str | None]) -> Message:
    """Reads a tool result. Codex sets no error flag, but a tool that failed says so first."""
    output = item.get("output")
    wrapper = output if type(output) is dict and "content" in output else {}
    (result,) = to_messages({**item, "output": wrapper["content"]} if wrapper else item)
    text = result.content or ""
    if _ABORTED.match(text):
        result.outcome = "refused"
    elif result.outcome == "nonzero" and result.tool_call_id in patch_call_ids:
        # `apply_patch` reports a failure as an exit status.
        result.outcome = "failed"
    elif result.outcome is None and _RAN_AND_FAILED.match(text) and result.tool_call_id not in patch_call_ids:
        result.outcome = "nonzero"
    elif result.outcome is None:
        result.outcome = "failed" if wrapper.get("success") is False or _FAILURE.match(text) else "ok"
    return result


def _read_agent_message(item: dict[str, Any]) -> Message:
    """Reads what another agent sent to this one as a user message."""
    content = item.get("content")
    parts = content if type(content) is list else [content or ""]
    readable = [part for part in parts if type_of(part) != "encrypted_content"]
    is_whole = readable == parts
    (message,) = to_messages({"role": "user", "content": readable})
    message.name = identifier(item.get("author"), "`author`")
    add_extra(message, **extra_fields(item, frozenset(["content"] if is_whole else [])))
    if item.get("encrypted_content") or not is_whole:
        message.gap = Gap.ENCRYPTED
    return message


def _is_agent_envelope(item: dict[str, Any]) -> bool:
    """Checks for another agent's message as earlier versions pass it on: as JSON, in the role of the assistant."""
    content = item["content"]
    only = content[0] if type(content) is list and len(content) == 1 else None
    return type(only) is dict and bool(_AGENT_ENVELOPE.match(str(only.get("text"))))


def _is_injected(item: dict[str, Any], text: str) -> bool:
    """Checks whether the client wrote a user message. Newer versions say where each part came from."""
    metadata = expect(item.get("internal_chat_message_metadata_passthrough"), dict, "an item's metadata")
    if kinds := metadata.get("content_item_kinds"):
        return not any(str(kind).startswith("user.") for kind in kinds)
    return text.lstrip().startswith(_CLIENT_TEXT)

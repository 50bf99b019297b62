"""Responses API items and usage, as Codex logs them."""

from typing import Any

from tracemill.adapters.kit.provider_messages import to_messages
from tracemill.adapters.kit.records import expect
from tracemill.adapters.kit.sessions import INJECTED, checked, token_counts
from tracemill.errors import BadRecord
from tracemill.schema.arrow import checker
from tracemill.schema.tables import Call, Message
from tracemill.text.jsontext import dumps, dumps_or_none, loads

# Calls whose arguments are an object, and the key that holds it.
_BUILT_IN_CALLS = {"local_shell_call": "action", "tool_search_call": "arguments"}
# The provider runs these within a reply, and logs no result.
_SERVER_CALLS = ("web_search_call", "image_generation_call")
_REPLY_TYPES = ("reasoning", "function_call", "custom_tool_call", *_BUILT_IN_CALLS, *_SERVER_CALLS)
_OUTPUT_TYPES = ("function_call_output", "custom_tool_call_output", "tool_search_output")
_ENCRYPTED_SUMMARIES = ("compaction", "compaction_summary")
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
    return item["type"] in _REPLY_TYPES or (item["type"] == "message" and item["role"] == "assistant")


def is_prompt(message: Message) -> bool:
    return message.role == "user" and message.extra is None


def to_reply(items: list[dict[str, Any]], timestamp: float | None) -> Message:
    blocks = [_as_block(item) for item in items if item["type"] not in _SERVER_CALLS]
    *results, reply = checked(to_messages({"role": "assistant", "content": blocks}), timestamp)
    if results or reply.role != "assistant":
        raise BadRecord("a reply holds a tool result")
    if namespaces := {str(item.get("call_id")): item["namespace"] for item in items if item.get("namespace")}:
        add_extra(reply, namespaces=namespaces)
    if server_calls := [item for item in items if item["type"] in _SERVER_CALLS]:
        add_extra(reply, server_calls=server_calls)
    return reply


def to_inputs(item: dict[str, Any], timestamp: float | None) -> list[Message]:
    """The rows of an item that no model wrote. There are none if it is not sent to the model either."""
    if item["type"] == "message":
        rows = checked(to_messages({"role": item["role"], "content": item["content"]}), timestamp)
        if rows[-1].role == "user" and _is_injected(item, rows[-1].content or ""):
            rows[-1].extra = INJECTED
        return rows
    if item["type"] in _OUTPUT_TYPES:
        output = dumps(item.get("tools")) if item["type"] == "tool_search_output" else item["output"]
        if type(output) is dict and "content" in output:
            output = output["content"]
        result = {"type": "function_call_output", "call_id": item.get("call_id"), "output": output}
        return checked(to_messages(result), timestamp)
    if item["type"] in _ENCRYPTED_SUMMARIES:
        return [Message(role="user", timestamp=timestamp, extra=dumps({"injected": True, "compaction": item}))]
    return []


def to_history(items: Any, timestamp: float | None) -> list[Message]:
    rows: list[Message] = []
    reply: list[dict[str, Any]] = []
    for item in expect(items, list, "`replacement_history`"):
        if is_from_model(item):
            reply.append(item)
        elif inputs := to_inputs(item, timestamp):
            rows += [to_reply(reply, timestamp), *inputs] if reply else inputs
            reply = []
    return [*rows, to_reply(reply, timestamp)] if reply else rows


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


def _as_block(item: dict[str, Any]) -> dict[str, Any]:
    if item["type"] not in _BUILT_IN_CALLS:
        return item
    name, arguments = item["type"].removesuffix("_call"), item.get(_BUILT_IN_CALLS[item["type"]])
    return {
        "type": "function_call",
        "call_id": item.get("call_id") or item.get("id"),
        "name": name,
        "arguments": arguments,
    }


def _is_injected(item: dict[str, Any], text: str) -> bool:
    """Newer versions say where each part came from."""
    metadata = expect(item.get("internal_chat_message_metadata_passthrough"), dict, "an item's metadata")
    if kinds := metadata.get("content_item_kinds"):
        return not any(str(kind).startswith("user.") for kind in kinds)
    return text.lstrip().startswith(_CLIENT_TEXT)

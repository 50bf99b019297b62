"""Messages in the OpenAI Chat, OpenAI Responses and Anthropic shapes, as rows of `messages`."""

from typing import Any, cast

from tracemill.adapters.kit.records import expect, extra_fields, identifier
from tracemill.errors import BadRecord
from tracemill.schema.columns import ToolCall
from tracemill.schema.tables import Message, Role
from tracemill.text.jsontext import dumps, dumps_or_none, loads

_ROLES = {"developer": "system", "function": "tool"} | {role: role for role in ("system", "user", "assistant", "tool")}
_TEXT_TYPES = ("text", "input_text", "output_text")
_REASONING_TYPES = ("thinking", "reasoning", "redacted_thinking")
_CALL_TYPES = ("tool_use", "function_call", "custom_tool_call")
_RESULT_TYPES = ("tool_result", "function_call_output", "custom_tool_call_output")
_HOSTED_CALL_TYPES = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_call", "mcp_list_tools")
_REPLY_ITEM_TYPES = (*_CALL_TYPES, *_REASONING_TYPES, *_HOSTED_CALL_TYPES)
_MESSAGE_KEYS = frozenset(
    "role content reasoning reasoning_content tool_calls function_call tool_call_id name type".split()
)


def role_of(name: Any) -> Role:
    if type(name) is not str or name not in _ROLES:
        raise BadRecord(f"a message has the unknown role {name!r:.40}")
    return cast(Role, _ROLES[name])


def to_messages(logged: Any) -> list[Message]:
    """One logged message as rows with no parent yet. Each tool result inside it becomes a row of its own."""
    logged = expect(logged, dict, "a message")
    if len(logged) == 2 and "role" in logged and type(logged.get("content")) is str:
        return [Message(role=role_of(logged["role"]), content=logged["content"])]
    if "role" not in logged and logged.get("type") in (*_CALL_TYPES, *_REASONING_TYPES, *_RESULT_TYPES):
        logged = {"role": "tool" if logged["type"] in _RESULT_TYPES else "assistant", "content": [logged]}
    role, content = role_of(logged["role"]), logged.get("content")
    if not content and type(logged.get("refusal")) is str:
        content = logged["refusal"]
    blocks = content if type(content) is list else []
    results = [_tool_result(block) for block in blocks if _type(block) in _RESULT_TYPES]
    if results:
        content = [block for block in blocks if _type(block) not in _RESULT_TYPES]
        if not content:
            return results
    message = Message(role=role, tool_call_id=identifier(logged.get("tool_call_id"), "`tool_call_id`"))
    message.name = logged.get("name")
    extra = extra_fields(logged, _MESSAGE_KEYS)
    if type(content) is list:
        content = _take_reply_blocks(content, message, extra)
    message.content, message.parts = split_content(content)
    reasoning = logged.get("reasoning_content") or logged.get("reasoning")
    if type(reasoning) is str:
        message.reasoning = reasoning
    elif reasoning:
        extra["reasoning"] = reasoning
    calls = expect(logged.get("tool_calls"), list, "`tool_calls`") or [logged.get("function_call")]
    message.tool_calls = [*(message.tool_calls or ()), *(to_tool_call(call) for call in calls if call)] or None
    message.extra = dumps_or_none(extra)
    return [*results, message]


def to_conversation(logged: Any) -> list[Message]:
    """A list of logged messages as rows with no parents yet. Consecutive Responses items make one reply."""
    messages: list[Message] = []
    items: list[Any] = []
    for entry in [*expect(logged, list, "the messages"), None]:
        kind = _type(entry)
        if kind in _REPLY_ITEM_TYPES or (entry and kind == "message" and entry.get("role") == "assistant"):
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


def to_tool_call(logged: Any) -> ToolCall:
    """A flat or `function`-wrapped call, or one written as JSON text."""
    call = expect(loads(logged) if type(logged) is str else logged, dict, "a tool call")
    wrapped = call.get("function") or call.get("custom")
    body = wrapped if type(wrapped) is dict else call
    arguments = body["arguments"] if "arguments" in body else body.get("input")
    if type(arguments) is not str:
        arguments = "{}" if arguments is None else dumps(arguments)
    call_id = identifier(call.get("call_id") or call.get("id"), "a tool call's id")
    return ToolCall(call_id, expect(body["name"], str, "a tool call's name"), arguments)


def tools_text(logged: Any) -> str | None:
    """The `tools` column, from a list of definitions in which the list or each entry may be JSON text."""
    try:
        tools = loads(logged) if type(logged) is str and logged.strip() else logged or None
        tools = [tools] if type(tools) is dict else expect(tools, list, "it")
        return dumps_or_none([loads(tool) if type(tool) is str else tool for tool in tools])
    except BadRecord as error:
        raise BadRecord(f"`tools`: {error}") from None


def split_content(content: Any) -> tuple[str | None, str | None]:
    """The `content` and `parts` columns. Parts are kept only where there is more than text."""
    if content is None or type(content) is str:
        return content, None
    if type(content) is not list:
        raise BadRecord("a message's `content` must be text or a list of parts")
    parts = [_part(part) for part in content]
    texts = [part["text"] for part in parts if part.get("type") == "text"]
    return "\n".join(texts) if texts else None, dumps(parts) if len(texts) < len(parts) else None


def _type(block: Any) -> Any:
    return block.get("type") if type(block) is dict else None


def _part(part: Any) -> dict[str, Any]:
    """Text and images in the OpenAI Chat shape; anything else as it is."""
    if type(part) is str or _type(part) in _TEXT_TYPES:
        return {"type": "text", "text": part if type(part) is str else expect(part["text"], str, "a part's `text`")}
    source = expect(part, dict, "a content part").get("source")
    if part.get("type") == "refusal":
        return _part(part["refusal"])
    if part.get("type") == "image" and _type(source) in ("base64", "url"):
        url = source["url"] if source["type"] == "url" else f"data:{source['media_type']};base64,{source['data']}"
        return {"type": "image_url", "image_url": {"url": url}}
    if type(part.get("image_url")) is str:
        return {"type": "image_url", "image_url": {"url": part["image_url"]}}
    return cast(dict[str, Any], part)


def _take_reply_blocks(blocks: list[Any], message: Message, extra: dict[str, Any]) -> list[Any]:
    """Move reasoning and tool calls onto the message, and give the blocks that are left."""
    content, thoughts, calls = [], [], []
    for block in blocks:
        kind = _type(block)
        if kind in _CALL_TYPES:
            calls.append(to_tool_call(block))
        elif kind in _REASONING_TYPES:
            pieces = block.get("content") or block.get("summary") or [block]
            thoughts += [text for piece in pieces if (text := piece.get("thinking") or piece.get("text"))]
            if opaque := extra_fields(block, frozenset(("type", "thinking", "text", "summary", "content"))):
                extra.setdefault("reasoning_state", []).append({"type": kind, **opaque})
        elif kind == "message":
            content += block["content"] if type(block["content"]) is list else [block["content"]]
        else:
            content.append(block)
    message.reasoning, message.tool_calls = "\n".join(thoughts) or None, calls or None
    return content


def _tool_result(block: dict[str, Any]) -> Message:
    result = block["output"] if "output" in block else block.get("content")
    content, parts = split_content(dumps(result) if type(result) is dict else result)
    return Message(
        role="tool",
        content=content or "",
        parts=parts,
        tool_call_id=identifier(block.get("tool_use_id") or block.get("call_id"), "a tool result's id"),
        extra='{"is_error":true}' if block.get("is_error") else None,
    )

"""Reads what tracing tools log as a call's input and output, in each framework's shape.

That may be a provider's own body, or the messages of LangChain, Google's ADK, the Vercel AI SDK and others. Each comes
out as a request or a response body, so that requests.py and responses.py read them all.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from tracemill.errors import BadRecord
from tracemill.model.fields import expect, type_of
from tracemill.model.jsontext import dumps, loads
from tracemill.providers.gemini import declarations, finish_reason_name
from tracemill.providers.messages import to_conversation
from tracemill.providers.requests import LOOKS_LIKE_PROMPT
from tracemill.providers.roles import find_role
from tracemill.providers.telemetry import to_block, to_blocks

Body = dict[str, Any]

# Roles that only LangChain and smolagents have.
_OWN_ROLES = {"aimessagechunk": "assistant", "tool-call": "assistant", "tool-response": "user"}
# A `type` that stands in place of a role.
_ROLE_TYPES = ("system", "human", "ai", "model", "tool", *_OWN_ROLES)
_SYSTEM_KEYS = ("system_instruction", "systemInstruction", "system_prompt")
_SCHEMA_KEYS = ("inputSchema", "parameters_json_schema")
_OPENS_AS_PARTS = re.compile(r'\s*\[\s*\{\s*"(type|content|text)"')
_OPENS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_CUT_OFF = "is JSON that is cut off; raise the tracing tool's limit on the length of a value"
_SETTINGS = ("model", "previous_response_id", "conversation", "thread", "functions", "max_tokens")
_ITEM_TYPES = re.compile("message|reasoning|(?!tool_call$).*_call")
_BARE_CALL_KEYS = frozenset(("id", "name", "type", "index"))
# Stands for an output that may be a framework's wrapping as well as the model's JSON.
_UNKNOWN_OUTPUT = "output of an unknown shape"


def request_of(logged: Any) -> Body:
    """Returns a call's logged input as a request body."""
    value = decoded(logged)
    if type(value) is str and _OPENS_AS_JSON.match(value):
        raise BadRecord(f"the input {_CUT_OFF}")
    body = value if type(value) is dict and "role" not in value else {"messages": value}
    config = body.get("config") or {}
    name = next((key for key in ("messages", "contents", "input", "prompt") if body.get(key)), None)
    if name is None:
        raise BadRecord(f"the input holds no messages; its keys are {sorted(body)!r:.200}")
    entries = body[name] if type(body[name]) is list else [body[name]]
    if len(entries) == 1 and type(entries[0]) is list:
        entries = entries[0]  # LangChain logs a batch of one
    system = next(filter(None, (*map(body.get, _SYSTEM_KEYS), config.get("system_instruction"))), None)
    # Whatever else looks like a prompt goes along, to be read or reported.
    others = {key: body[key] for key in body if key != name and (key in _SETTINGS or LOOKS_LIKE_PROMPT.fullmatch(key))}
    listed_tools = [entry["content"] for entry in entries if _is_tool_definition(entry)]
    return others | {
        "system": body.get("system") or system_text(system),
        "messages": _messages_of(entry for entry in entries if not _is_tool_definition(entry)),
        "tools": tools_of(body.get("tools") or config.get("tools") or listed_tools),
    }


def response_of(logged: Any) -> Body:
    """Returns a call's logged output as a response body."""
    value = decoded(logged)
    if type(value) is dict and (type(value.get("choices")) is list or type(value.get("output")) is list):
        return dict(value)
    if type(value) is dict and "generations" in value:
        value = [_langchain_choice(generation) for generation in value["generations"][0]]
    elif type(value) is dict and "candidates" in value:
        value = value["candidates"]
    entries = value if type(value) is list else [value]
    if all(map(_is_item, entries)):
        return {"output": entries}
    if all(map(_is_choice, entries)):
        return {"choices": _choices(entries)}
    if type(value) is str and not _OPENS_AS_JSON.match(value):
        content: Any = value
    elif type(value) is list and all(type(part) is dict and part.keys() & {"type", "toolCallId"} for part in value):
        content = to_blocks(value, "assistant")
    else:
        content = [{"type": _UNKNOWN_OUTPUT, "output": value}]
    return {"choices": [{"message": {"content": content}}]}


def are_provider_bodies(sent: Any, received: Any) -> bool:
    """Returns whether a call's decoded input and output are a provider's own request and response."""
    is_request = type(sent) is dict and bool(sent.keys() & {"messages", "input", "contents"})
    is_response = type(received) is dict and bool(received.keys() & {"choices", "output", "stop_reason", "candidates"})
    return is_request and is_response


def is_broken_off(sent: Any, received: Any) -> bool:
    """Checks whether a provider's own response is what a tracing tool had joined of a stream that never ended."""
    if type(received) is not dict:
        return False
    if "stop_reason" in received:
        return received["stop_reason"] is None
    is_stream = received.get("object") == "chat.completion.chunk" or (type(sent) is dict and sent.get("stream") is True)
    return is_stream and any(not choice.get("finish_reason") for choice in received.get("choices") or ())


def count_tool_turns(messages: list[Body]) -> int:
    """Returns how many tool calls and results these messages hold."""
    return sum(len(row.tool_calls or ()) + (row.role == "tool") for row in to_conversation(messages))


def replies_in(response: Body) -> list[Body]:
    """Returns the message of each choice of a response."""
    return [
        {"role": "assistant"} | choice["message"] for choice in response.get("choices") or () if "message" in choice
    ]


def calls_without_arguments(messages: list[Body]) -> set[str]:
    """Returns the names of the tools that these messages call without logging any arguments, even empty ones."""
    calls = (call.get("function") or call for message in messages for call in message.get("tool_calls") or ())
    return {call["name"] for call in calls if type(call) is dict and call.keys() <= _BARE_CALL_KEYS and "name" in call}


def opens_with_system(request: Body) -> bool:
    """Returns whether the first message of a request is a system prompt."""
    return any(find_role(message.get("role")) == "system" for message in request["messages"][:1])


def fill_finish_reasons(response: Body, reasons: Iterable[Any], overwrite: bool = False) -> None:
    """Gives a response's choices, in order, the stop reasons that a tracing tool logged apart from them."""
    for choice, reason in zip(response.get("choices") or (), reasons, strict=False):
        if overwrite or not choice.get("finish_reason"):
            choice["finish_reason"] = reason


def message_of(entry: Any) -> Body:
    """Returns a framework's message in a form that `to_messages` reads. A Responses item stays as it is."""
    if type(entry) is str:
        return {"role": "user", "content": entry}
    entry = expect(entry, dict, "a message")
    if "lc" in entry:
        # LangChain's serialised form, whose `id` ends in the name of the message's class.
        entry = {"type": entry["id"][-1].removesuffix("Message").lower()} | entry["kwargs"]
    if "role" not in entry and entry.get("type") not in _ROLE_TYPES and "parts" not in entry:
        return dict(entry)
    filled = {key: value for key, value in entry.items() if value not in (None, [])}
    message: Body = (entry.get("additional_kwargs") or {}) | filled
    # A role may be logged as an enum's name, such as "MessageRole.USER".
    role = str(message.get("role") or message.get("type") or "user").lower().rpartition(".")[2]
    content = message.pop("parts", None) or message.get("content")
    for key in ("type", "additional_kwargs"):
        message.pop(key, None)
    message["role"] = _usual_role(role)
    if type(content) is list and (role != "tool" or all(type(part) is dict and "type" in part for part in content)):
        content = to_blocks(content, role)
    elif content is not None and type(content) is not str:
        content = dumps(content)
    if role == "tool":
        message.setdefault("tool_call_id", message.pop("id", None))
    calls = [*expect(decoded(message.get("tool_calls")), list, "`tool_calls`"), *message.pop("invalid_tool_calls", ())]
    # LangChain repeats in `tool_calls` what Anthropic's blocks hold.
    in_blocks = type(content) is list and any(type(b) is dict and b.get("type") == "tool_use" for b in content)
    message["tool_calls"] = None if in_blocks else [_tool_call(call) for call in calls] or None
    return message | {"content": content}


def system_text(logged: Any) -> Any:
    """Returns instructions that were logged as text, parts or a message, in the form of a request's `system`."""
    value = decoded(logged)
    if type(value) is str and _OPENS_AS_PARTS.match(value):
        raise BadRecord(f"the system prompt {_CUT_OFF}")
    parts = value.get("parts") if type(value) is dict else value
    return list(map(to_block, parts)) if type(parts) is list else logged


def tools_of(logged: Any) -> list[Any]:
    """Returns logged tool definitions as a list, with any schema that is JSON text decoded."""
    tools = [tool for entry in expect(decoded(logged), list, "the tools") for tool in declarations(decoded(entry))]
    for at, tool in enumerate(tools):
        schema = next((tool[key] for key in (*_SCHEMA_KEYS, "parameters") if tool.get(key)), None)
        if "name" in tool and (type(schema) is str or not tool.keys().isdisjoint(_SCHEMA_KEYS)):
            described = {"name": tool["name"], "description": tool.get("description"), "parameters": decoded(schema)}
            tools[at] = {"type": "function", "function": {k: v for k, v in described.items() if v is not None}}
    return tools


def decoded(value: Any) -> Any:
    """Decodes a list or object that is JSON text, even twice over. Any other value is returned as it is."""
    if type(value) is str and value.lstrip()[:1] in ('"', "[", "{"):
        with suppress(BadRecord):
            inner = loads(value)
            return decoded(inner) if type(inner) is str else inner
    return value


def _messages_of(entries: Iterable[Any]) -> list[Body]:
    """Returns each entry as a message. LangChain's JavaScript handler gives a result its tool's name as its role."""
    messages = []
    unanswered: list[tuple[Any, Any]] = []
    for entry in entries:
        role = entry.get("role") if type(entry) is dict else None
        if role and find_role(role) is None and (found := [each for each in unanswered if each[0] == role]):
            unanswered.remove(found[0])
            entry = {"tool_call_id": found[0][1]} | entry | {"role": "tool", "name": role}
        messages.append(message := message_of(entry))
        if message.get("role") == "assistant":
            calls = [block for block in _blocks_of(message) if type_of(block) == "tool_use"]
            unanswered = [((call.get("function") or call).get("name"), call.get("id")) for call in calls]
    return messages


def _langchain_choice(generation: Body) -> Body:
    message = generation.get("message") or {"role": "assistant", "content": generation["text"]}
    return {"message": message, "finish_reason": (generation.get("generation_info") or {}).get("finish_reason")}


def _usual_role(name: str) -> str:
    return _OWN_ROLES.get(name) or find_role(name) or name


def _tool_call(call: Body) -> Body:
    """Returns a call of LangChain or the Vercel AI SDK with the usual keys."""
    block = to_block(call) if "toolCallId" in call else call
    return {"id": call.get("id"), "name": call["name"], "arguments": call["args"]} if "args" in block else block


def _is_tool_definition(entry: Any) -> bool:
    """Checks for one of LangChain's tool definitions, which it lists among the messages as if they were results."""
    if type(entry) is not dict or entry.get("role") != "tool" or "tool_call_id" in entry:
        return False
    content = entry.get("content")
    return type(content) is dict and not content.keys().isdisjoint(("function", "input_schema", "parameters"))


def _is_item(entry: Any) -> bool:
    """Checks for an item of the Responses API, as against a message of Anthropic's, which has the same `type`."""
    if type(entry) is not dict or "stop_reason" in entry or type(entry.get("content")) is str:
        return False
    return bool(_ITEM_TYPES.fullmatch(str(entry.get("type"))))


def _is_choice(entry: Any) -> bool:
    """Checks whether an entry of an output is a reply's message, or a wrapper around one."""
    if type(entry) is not dict:
        return False
    inner = entry.get("message") or entry.get("content")
    is_wrapped = type(inner) is dict and bool(inner.keys() & {"role", "parts", "lc", "additional_kwargs"})
    is_bare = "tool_calls" in entry and entry.keys() <= {"content", "tool_calls"}
    speaker = str(entry.get("role") or entry.get("type")).lower()
    return is_wrapped or is_bare or "lc" in entry or _usual_role(speaker) == "assistant"


def _choices(entries: list[Body]) -> list[Body]:
    """Returns each message as a choice or, if some lack text, all as one: a reply's calls may be listed apart."""
    choices: list[Body] = []
    for entry in entries:
        inner: Any = entry.get("message") or entry.get("content")
        is_wrapped = type(inner) is dict and "role" not in entry
        message = message_of({"role": "assistant"} | (inner if is_wrapped else entry))
        holders = (entry, message, message.get("response_metadata") or {})
        reasons = (holder.get(key) for holder in holders for key in ("finish_reason", "finishReason", "stop_reason"))
        # Google's ADK marks a chunk of a stream, and a reply that the user cut short.
        is_cut = entry.get("partial") or entry.get("interrupted")
        reason = next(filter(None, reasons), "incomplete" if is_cut else None)
        choices.append({"message": message, "finish_reason": finish_reason_name(reason)})
    blocks = [_blocks_of(choice["message"]) for choice in choices]
    if len(choices) < 2 or all(any(block.get("type") == "text" for block in each) for each in blocks):
        return choices
    whole = {"content": [block for each in blocks for block in each]}
    return [{"message": whole, "finish_reason": choices[-1]["finish_reason"]}]


def _blocks_of(message: Body) -> list[Body]:
    """Returns a message's content and then its tool calls as one list of blocks."""
    content = message.get("content") or []
    parts = content if type(content) is list else [content]
    blocks = [{"type": "text", "text": part} if type(part) is str else part for part in parts]
    return blocks + [call | {"type": "tool_use"} for call in message.get("tool_calls") or ()]

"""`--transform`: hand a conversation to the user's function, and check what comes back."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, UnsetType

from tracemill.folder.trees import Node
from tracemill.model.jsontext import dumps
from tracemill.options.hooks.hook import Hook
from tracemill.views.edits.conversation import Conversation, new_message
from tracemill.views.trainer_json import function_of, tool_dicts


class _Function(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    arguments: dict[str, Any] | str


class _Call(msgspec.Struct, forbid_unknown_fields=True):
    function: _Function
    id: str | None = None
    type: Literal["function"] = "function"


class _Message(msgspec.Struct, forbid_unknown_fields=True):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    train: bool | None = None
    logged_node: int | None = msgspec.field(default=None, name="node")

    def __post_init__(self) -> None:
        if self.role == "assistant" and self.train is None:
            raise ValueError('an assistant message needs "train": True or False')
        if self.role != "assistant" and (self.train or self.tool_calls):
            raise ValueError("only an assistant message can be trained or make calls")

    def node(self) -> Node:
        parts = self.content if isinstance(self.content, list) else []
        texts = (str(part.get("text", "")) for part in parts if part.get("type") == "text")
        node = new_message(self.role, self.content if isinstance(self.content, str) else "\n".join(texts))
        node.parts, node.reasoning = dumps(parts) if parts else None, self.reasoning_content
        node.tool_call_id, node.name, node.sampled = self.tool_call_id, self.name, bool(self.train)
        node.tool_calls = [
            {"id": call.id, "name": call.function.name, "arguments": _as_text(call.function.arguments)}
            for call in self.tool_calls or ()
        ] or None
        # Text that cannot be written, such as half a surrogate pair, fails here and not in the view.
        msgspec.json.encode(node)
        return node


class _Returned(msgspec.Struct, forbid_unknown_fields=True):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    tools: list[dict[str, Any]] | UnsetType | None = UNSET
    trace: Any = None


def transformed(
    conversation: Conversation, hook: Hook, trace: Mapping[str, Any], reasoning: bool, numbers: Iterator[int]
) -> Conversation | None:
    """`numbers` are for the messages that it adds."""
    given, before = conversation.for_hook(trace, reasoning), conversation.for_hook(trace, reasoning)
    handed = list(given["messages"])
    with hook.running():
        result = hook.call(given)
    if result is None:
        return None
    try:
        if not isinstance(result, dict):
            raise ValueError(f"it is a {type(result).__name__}. Return the conversation, or None to leave it out")
        returned = msgspec.convert(result, _Returned)
        nodes, trained = {}, set[int]()
        origins = _origins(result["messages"], handed, before["messages"])
        for raw, message, at in zip(result["messages"], returned.messages, origins, strict=True):
            number = next(numbers) if at is None else conversation.path[at]
            is_same = at is not None and _said(raw) == _said(before["messages"][at])
            nodes[number] = conversation.nodes[number] if is_same else message.node()
            trained.update([number] if message.train else ())
        tools = conversation.tools
        if returned.tools is not UNSET and (returned.tools or None) != before["tools"]:
            tools = dumps(returned.tools) if returned.tools else None
            if not all(map(_is_tool, tool_dicts(tools) or ())):
                raise ValueError('a tool needs a name, as in {"type": "function", "function": {"name": ...}}')
        if parted := _parted(nodes) - _parted(conversation.nodes) - _pending(conversation.nodes):
            raise ValueError(f"the call {min(parted)} is parted from its result. Remove both or neither")
    except (ValueError, TypeError, msgspec.MsgspecError) as error:
        raise hook.bad_result(error, trace) from None
    return Conversation(conversation.branch, list(nodes), nodes, frozenset(trained), tools)


def _is_tool(tool: dict[str, Any]) -> bool:
    """One that the provider runs has only a type."""
    return bool(function_of(tool).get("name")) or tool.get("type") not in (None, "function")


def _as_text(arguments: dict[str, Any] | str) -> str:
    return arguments if isinstance(arguments, str) else dumps(arguments)


def _said(message: Mapping[str, Any]) -> str:
    return dumps({key: message[key] for key in sorted(message) if key not in ("train", "node")})


def _origins(returned: list[Any], handed: list[Any], before: list[Any]) -> list[int | None]:
    """Returns where each message stood.

    It is the same object, or has the same `node`, or says the same, or has the same turn among those of its role.
    """
    places = {id(message): at for at, message in enumerate(handed)}
    origins = [places.pop(id(message), None) for message in returned]
    for by_node, by_text in ((True, True), (True, False), (False, True), (False, False)):
        old, new = defaultdict(list), defaultdict(list)
        for at in sorted(set(range(len(before))).difference(origins)):
            old[_likeness(before[at], by_node, by_text)].append(at)
        for place in (place for place, at in enumerate(origins) if at is None):
            if not by_node or returned[place].get("node") is not None:
                new[_likeness(returned[place], by_node, by_text)].append(place)
        for kind in (kind for kind in new if by_node or by_text or len(new[kind]) == len(old[kind])):
            for place, at in zip(new[kind], old[kind], strict=False):
                origins[place] = at
    return origins


def _likeness(message: Mapping[str, Any], by_node: bool, by_text: bool) -> tuple[int | None, str]:
    return message["node"] if by_node else None, _said(message) if by_text else message["role"]


def _parted(nodes: Mapping[int, Node]) -> set[str]:
    """The ids of results that answer no call, and of calls that a later reply follows with no result."""
    made = {call["id"] for node in nodes.values() for call in node.tool_calls or ()}
    answered = {node.tool_call_id for node in nodes.values() if node.role == "tool"}
    return set(filter(None, (answered - made) | (made - answered - _pending(nodes))))


def _pending(nodes: Mapping[int, Node]) -> set[str]:
    last = next((node for node in reversed(list(nodes.values())) if node.role == "assistant"), None)
    answered = {node.tool_call_id for node in nodes.values()}
    return {call["id"] for call in (last and last.tool_calls) or ()} - answered

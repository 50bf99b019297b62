"""Hands a conversation to the user's `--transform`, and checks what comes back."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, UnsetType

from tracemill.folder.media import Media
from tracemill.model.conversation import Conversation
from tracemill.model.jsontext import dumps
from tracemill.model.message import Message, Role, ToolCall
from tracemill.options.hooks.hook import Hook
from tracemill.views.trainer_json import MessageDict, ToolDict, function_of, message_dict, tool_dicts


class _ReturnedFunction(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    arguments: dict[str, Any] | str


class _ReturnedCall(msgspec.Struct, forbid_unknown_fields=True):
    function: _ReturnedFunction
    id: str | None = None
    type: Literal["function"] = "function"

    def to_call(self) -> ToolCall:
        arguments = self.function.arguments
        return ToolCall(self.id, self.function.name, arguments if isinstance(arguments, str) else dumps(arguments))


class _ReturnedTurn(msgspec.Struct, forbid_unknown_fields=True):
    """The keys that a hook may give a message."""

    role: Role
    content: str | list[dict[str, Any]] | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ReturnedCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    train: bool | None = None
    node: int | None = None

    def __post_init__(self) -> None:
        if self.role == "assistant" and self.train is None:
            raise ValueError('an assistant message needs "train": True or False')
        if self.role != "assistant" and (self.train or self.tool_calls):
            raise ValueError("only an assistant message can be trained or make calls")

    def to_message(self) -> Message:
        parts = self.content if isinstance(self.content, list) else []
        texts = (str(part.get("text", "")) for part in parts if part.get("type") == "text")
        message = Message(
            role=self.role,
            content=self.content if isinstance(self.content, str) else "\n".join(texts),
            parts=dumps(parts) if parts else None,
            reasoning=self.reasoning_content,
            tool_calls=[call.to_call() for call in self.tool_calls or ()] or None,
            tool_call_id=self.tool_call_id,
            name=self.name,
            sampled=bool(self.train),
        )
        # Text that cannot be written, such as half a surrogate pair, fails here and not in the view.
        msgspec.json.encode(message)
        return message


class _Returned(msgspec.Struct, forbid_unknown_fields=True):
    """The keys that a hook may return."""

    messages: Annotated[list[_ReturnedTurn], msgspec.Meta(min_length=1)]
    tools: list[ToolDict] | UnsetType | None = UNSET
    trace: Any = None


def for_hook(conversation: Conversation, trace: Mapping[str, Any], media: Media) -> dict[str, Any]:
    """Returns a conversation as a hook is given it. The hook may change it in place."""
    messages = [message_dict(media.inlined(message)) for message in conversation.messages]
    for node, message in zip(conversation.path, messages, strict=True):
        message["node"] = node if node < trace["nodes"] else None
        if message["role"] == "assistant":
            message["train"] = node in conversation.trained
    # Parsed definitions are shared between traces, so the hook gets a copy.
    tools = deepcopy(tool_dicts(conversation.tools))
    return {"messages": messages, "tools": tools, "trace": dict(trace)}


def transformed(
    conversation: Conversation, hook: Hook, trace: Mapping[str, Any], new_nodes: Iterator[int], media: Media
) -> Conversation | None:
    """Returns what a hook makes of a conversation, or None if it leaves it out. `new_nodes` numbers added messages."""
    given, before = for_hook(conversation, trace, media), for_hook(conversation, trace, media)
    handed = list(given["messages"])
    with hook.running():
        result = hook.call(given)
    if result is None:
        return None
    try:
        if not isinstance(result, dict):
            raise ValueError(f"it is a {type(result).__name__}. Return the conversation, or None to leave it out")
        returned = msgspec.convert(result, _Returned)
        path, messages = list[int](), list[Message]()
        origins = _origins(result["messages"], handed, before["messages"])
        for raw, turn, at in zip(result["messages"], returned.messages, origins, strict=True):
            path.append(next(new_nodes) if at is None else conversation.path[at])
            if at is not None and _said(raw) == _said(before["messages"][at]):
                messages.append(conversation.messages[at])
            else:
                messages.append(turn.to_message())
        tools = conversation.tools
        if returned.tools is not UNSET and (returned.tools or None) != before["tools"]:
            tools = _checked_tools(returned.tools)
        _check_calls(messages, conversation.messages)
    except (ValueError, TypeError, msgspec.MsgspecError) as error:
        raise hook.bad_result(error, trace) from None
    trained = frozenset(node for node, turn in zip(path, returned.messages, strict=True) if turn.train)
    return msgspec.structs.replace(conversation.with_messages(path, messages), trained=trained, tools=tools)


def _checked_tools(returned: list[ToolDict] | None) -> str | None:
    """Returns a hook's tools as JSON text. Each needs a name, but one that the provider runs has only a type."""
    tools = dumps(returned) if returned else None
    for tool in tool_dicts(tools) or ():
        if not function_of(tool).get("name") and tool.get("type") in (None, "function"):
            raise ValueError('a tool needs a name, as in {"type": "function", "function": {"name": ...}}')
    return tools


def _said(message: MessageDict) -> str:
    """Returns what a message says, as text to compare."""
    return dumps({key: message[key] for key in sorted(message) if key not in ("train", "node")})


def _origins(returned: list[MessageDict], handed: list[MessageDict], before: list[MessageDict]) -> list[int | None]:
    """Returns the place that each returned message had, or None for a new one.

    A message is known by the first of these that holds: it is the same object, it has the same `node`, it says the
    same, or it has the same turn among those of its role.
    """
    places = {id(message): at for at, message in enumerate(handed)}
    origins = [places.pop(id(message), None) for message in returned]
    for by_node, by_text in ((True, True), (True, False), (False, True), (False, False)):
        old, new = defaultdict(list), defaultdict(list)
        for at in sorted(set(range(len(before))).difference(origins)):
            old[_likeness(before[at], by_node, by_text)].append(at)
        for place, message in enumerate(returned):
            if origins[place] is None and (not by_node or message.get("node") is not None):
                new[_likeness(message, by_node, by_text)].append(place)
        for likeness, unplaced in new.items():
            # The role alone says nothing once messages of that role have come or gone.
            if by_node or by_text or len(unplaced) == len(old[likeness]):
                for place, at in zip(unplaced, old[likeness], strict=False):
                    origins[place] = at
    return origins


def _likeness(message: MessageDict, by_node: bool, by_text: bool) -> tuple[int | None, str]:
    """Returns the key by which one pass of `_origins` matches messages."""
    return message["node"] if by_node else None, _said(message) if by_text else message["role"]


def _check_calls(after: list[Message], before: list[Message]) -> None:
    """Checks that a hook has parted no call from its result."""
    if parted := _unpaired(after) - _unpaired(before) - _pending(before):
        raise ValueError(f"the call {min(parted)} is parted from its result. Remove both or neither")


def _unpaired(messages: list[Message]) -> set[str]:
    """Returns the ids of results that answer no call, and of calls that a later reply follows with no result."""
    made = {call.id for message in messages for call in message.tool_calls or ()}
    answered = {message.tool_call_id for message in messages if message.role == "tool"}
    return set(filter(None, (answered - made) | (made - answered - _pending(messages))))


def _pending(messages: list[Message]) -> set[str]:
    """Returns the ids of the last reply's calls that have no result yet."""
    calls = next((message.tool_calls for message in reversed(messages) if message.role == "assistant"), None)
    answered = {message.tool_call_id for message in messages}
    return {call.id for call in calls or () if call.id and call.id not in answered}

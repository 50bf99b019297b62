"""The task of a conversation whose log names none: the prompt that opens it."""

from collections.abc import Mapping, Sequence
from typing import Any

from tracemill.folder.schema.tables import Message
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps


def opening_task(messages: Sequence[Message], data: Mapping[str, Any]) -> tuple[str, str]:
    """`task_key` and `task`, from all before the first reply to a user. A greeting does not end the opening."""
    opening, asked = [], None
    for message in messages:
        if message.sampled and asked is not None:
            break
        calls = [(call.name, call.arguments) for call in message.tool_calls or ()]
        opening.append((message.role, message.content or "", message.parts, calls))
        if message.role == "user":
            asked = message.content or ""
    return _task(opening, asked, data)


def text_opening_task(roles: Sequence[str], texts: Sequence[str], data: Mapping[str, Any]) -> tuple[str, str]:
    """The same, where every message is only text and every reply is sampled."""
    opening, asked = [], None
    for at, role in enumerate(roles):
        if role == "assistant" and asked is not None:
            break
        opening.append((role, texts[at], None, ()))
        if role == "user":
            asked = texts[at]
    return _task(opening, asked, data)


def _task(opening: list[Any], asked: str | None, data: Mapping[str, Any]) -> tuple[str, str]:
    return stable_id(opening), dumps({"type": "Task", "data": {"prompt": asked, **data}})

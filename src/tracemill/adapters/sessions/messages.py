"""Builds the messages that a client wrote, or that it logs in blocks of its own."""

from collections.abc import Iterable, Sequence
from typing import Any

from tracemill.folder.schema.tables import Message
from tracemill.model.jsontext import dumps_or_none
from tracemill.model.message import Part, Role, ToolCall, new_message
from tracemill.providers.blocks import handling_of, note_held_media, to_part
from tracemill.providers.messages import note_other_parts

# The `extra` of a user message that the client wrote.
INJECTED = '{"injected":true}'


def injected(text: str) -> Message:
    """Returns a user message that the client wrote."""
    return Message(role="user", content=text, extra=INJECTED)


def message_from(
    role: Role,
    parts: Sequence[Part],
    *,
    thoughts: Iterable[str | None] = (),
    calls: Iterable[ToolCall] = (),
    extra: dict[str, Any] | None = None,
) -> Message:
    """Builds a message from what an adapter made of a client's blocks. It passes one that it does not know as logged.

    Such a block marks a gap unless it is a provider's text or media. A reply keeps it in `extra`, not in its content.
    """
    content: list[Part] = []
    unknown = []
    for part in parts:
        if isinstance(part, dict) and handling_of(part) != "part":
            unknown.append(part)
            if role != "assistant":
                content.append(part)
        else:
            content.append(to_part(part) if isinstance(part, dict) else part)
    if unknown and role == "assistant":
        extra = (extra or {}) | {"blocks": unknown}
    message = new_message(role, content, thoughts=thoughts, calls=calls, extra=dumps_or_none(extra))
    note_other_parts(message, unknown)
    note_held_media(message)
    return message

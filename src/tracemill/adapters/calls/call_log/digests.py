"""Digests of conversations: those that link calls, and those from which a trace takes its id."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce
from typing import Any

import msgspec
import xxhash

from tracemill.folder.schema.tables import Message
from tracemill.model.jsontext import loads
from tracemill.providers.blocks import handling_of, is_cited, type_of
from tracemill.providers.streams import SHARED_INDEX

_encode = msgspec.json.Encoder(order="deterministic", enc_hook=str).encode
_CLIENT_TOOL_TYPES = "tool_use function_call tool_result function_call_output custom_tool_call_output".split()
_NOTHING = {"type": "reasoning"}


def prefixes_of(context: Iterable[Message], digest: bytes = b"") -> Iterator[bytes]:
    for message in context:
        yield (digest := _extended(digest, message))


def ending_of(prefix: bytes, rows: Iterable[Message]) -> bytes:
    return reduce(_extended, rows, prefix)


def as_named(value: Any) -> Any:
    """A body's messages or replies with only what a trace's id depends on: text, and calls of the client's tools.

    Ids are stored in people's reward files, so this must not follow any change in how a reply is read.
    """
    if type(value) is list:
        return [as_named(item) for item in value]
    if type(value) is not dict or (len(value) == 2 and type(value.get("content")) is str and "role" in value):
        return value
    kind = type_of(value)
    if kind in _CLIENT_TOOL_TYPES and "role" in value and handling_of(value) == "result":
        return value | {"type": "message"}
    if kind == "custom_tool_call":
        return value | {"type": "function_call"}
    if kind not in (None, *_CLIENT_TOOL_TYPES) and handling_of(value) in ("call", "hosted", "result", "note"):
        return _NOTHING
    named = value.copy()
    for key in ("message", "content"):
        if type(value.get(key)) in (list, dict):
            named[key] = as_named(value[key])
    if is_cited(value):
        named["citations"] = named["annotations"] = None
    if type(value.get("tool_calls")) is list:
        named["tool_calls"] = _one_for_each_index(value["tool_calls"])
    return named


def _one_for_each_index(calls: list[Any]) -> list[Any]:
    merged: list[Any] = []
    for call in calls:
        if type(call) is dict and call.get(SHARED_INDEX) and "function" in call:
            at = next(at for at, known in enumerate(merged) if known.get("index") == call.get("index"))
            arguments = "".join(str(each.get("function", {}).get("arguments", "")) for each in (merged[at], call))
            whole = {
                "id": call.get("id") or merged[at].get("id"),
                "function": call["function"] | {"arguments": arguments},
            }
            merged[at] = call | whole
        else:
            merged.append(call | {"type": None} if type_of(call) == "custom" else call)
    return merged


def _extended(prefix: bytes, message: Message) -> bytes:
    """Clients drop reasoning and respell arguments when they send a reply back, so a link ignores both."""
    text = message.content or ""
    if message.role == "assistant":
        text = text.rpartition("</think>")[2].strip()
    calls = [(call.id, call.name, _meaning(call.arguments)) for call in message.tool_calls or ()]
    parts = None if message.role == "assistant" else message.parts
    return xxhash.xxh3_128_digest(prefix + _encode((message.role, text, parts, calls)))


def _meaning(arguments: str) -> object:
    with suppress(ValueError):
        return loads(arguments)
    return arguments

"""Decode the lines of tokens.jsonl, each of which repeats the conversation so far."""

import uuid
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from tracemill.adapters.records import checked
from tracemill.folder.schema.tables import Message
from tracemill.model.jsontext import loads_counting
from tracemill.providers.messages import to_conversation, to_messages
from tracemill.reading.framing import Frame
from tracemill.reading.token_json import Decoded, decode_frame

_MARK = b'["%s"' % uuid.uuid4().hex.encode()
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_items = msgspec.json.Decoder(list[msgspec.Raw]).decode


class History:
    """A message whose bytes were seen on the line before is not decoded again."""

    def __init__(self) -> None:
        # The last line's messages: their text without its closing bracket, their values, and each by its text.
        self._text = b""
        self._values: list[Any] = []
        self._known: dict[bytes, Any] = {}
        self._rows: dict[int, tuple[Any, list[Message]]] = {}

    def decode(self, frames: Iterable[Frame]) -> Iterator[Decoded]:
        for frame in frames:
            try:
                yield decode_frame(frame) if frame.fault else self._decode(frame)
            except (msgspec.DecodeError, ValueError, KeyError, RecursionError):
                yield decode_frame(frame)

    def _decode(self, frame: Frame) -> Decoded:
        line, at = frame.raw, frame.raw.find(b"[")
        # Mostly the history only grew. Then the old part is compared as bytes, and the parser sees a mark in its place.
        grew = len(self._values) > 0 and line.startswith(self._text, at)
        fields = _decode_fields(line[:at] + _MARK + line[at + len(self._text) :] if grew else line)
        history = bytes(fields.pop("messages"))
        texts = [bytes(item) for item in _decode_items(history)]
        if grew and b"[" + b"".join(texts[:1]) != _MARK:
            raise ValueError("the bytes that matched are not this line's messages")
        texts = texts[grew:]
        fresh = {text: loads_counting(text) for text in texts if text not in self._known}
        decoded = {name: loads_counting(bytes(raw)) for name, raw in fields.items()}
        values = {text: fresh[text][0] if text in fresh else self._known[text] for text in texts}
        if not grew:
            self._text, self._values, self._known = b"", [], {}
        self._text += history[len(_MARK) * grew : -1]
        self._values = self._values + [values[text] for text in texts]
        self._known |= values
        value = {name: item for name, (item, _) in decoded.items()} | {"messages": self._values}
        return frame, value, sum(count for _, count in (*fresh.values(), *decoded.values()))

    def rows(self, logged: list[Any]) -> list[Message]:
        if any(type(item) is not dict or "type" in item for item in logged):
            return checked(to_conversation(logged))
        known = self._rows
        self._rows = {id(item): known.get(id(item)) or (item, checked(to_messages(item))) for item in logged}
        return [row for item in logged for row in self._rows[id(item)][1]]

"""Reads Inspect's chat messages as rows, with a sample's attachments and pooled messages put back in place."""

from collections.abc import Iterator
from typing import Any

from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Message
from tracemill.model.fields import expect, extra_fields, identifier, type_of
from tracemill.model.incomplete import Gap
from tracemill.model.jsontext import dumps, dumps_or_none
from tracemill.model.message import Image, ToolCall, encode_part
from tracemill.model.outcome import outcome_of
from tracemill.providers.blocks import split_content, to_tool_call
from tracemill.providers.messages import note_other_parts
from tracemill.providers.roles import role_of
from tracemill.reading.framing import too_large

_ATTACHMENT = "attachment://"
_MESSAGE_KEYS = frozenset(("role", "content", "tool_calls", "function"))


class Transcript:
    """The messages of one sample. What its references stand for counts against the record limit."""

    def __init__(self, sample: dict[str, Any], limit: int) -> None:
        self._attachments = expect(sample.get("attachments"), dict, "`attachments`")
        self._limit, self._stored = limit, 0
        pools = expect(sample.get("events_data"), dict, "`events_data`")
        self._pool: list[Message] = []
        # Where the rows of each pooled message begin, and where the last end.
        self._offsets = [0]
        for each in self.resolved(expect(pools.get("messages"), list, "the pooled messages")):
            self._pool += _to_rows(each)
            self._offsets.append(len(self._pool))

    def count(self, size: int) -> None:
        """Counts so many more bytes as stored, and rejects the sample once they pass the limit."""
        self._stored += size
        self._check(self._stored)

    def resolved(self, value: Any, stored: bool = False) -> Any:
        """Returns a value with its attachments in place. `stored` says that they count as stored.

        Attachments are shared here and not copied, so too many are refused before they take any memory.
        """
        sizes: list[int] = []
        value = self._resolved(value, sizes)
        (self.count if stored else self._check)(sum(sizes))
        return value

    def rows(self, logged: Any) -> list[Message]:
        """Returns the rows of one logged message."""
        return _to_rows(self.resolved(logged))

    def spans(self, ranges: Any) -> list[range]:
        """Turns half-open ranges of the pooled messages into ranges of their rows."""
        size = len(self._offsets) - 1
        if not all(0 <= start <= end <= size for start, end in ranges or ()):
            raise BadRecord(f"a conversation names messages beyond the {size} in `events_data`")
        return [range(self._offsets[start], self._offsets[end]) for start, end in ranges or ()]

    def conversation(self, logged: Any, ranges: Any, skip: int = 0) -> Iterator[Message]:
        """Yields the rows of a list of messages or, if `ranges` stand for it, their rows after the first `skip`."""
        if not ranges:
            for each in expect(logged, list, "a conversation"):
                yield from self.rows(each)
        for span in self.spans(ranges):
            for at in span[skip:]:
                yield self._pool[at]
            skip = max(0, skip - len(span))

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise BadRecord(f"with its attachments and pooled messages in place, it is {too_large(self._limit)}")

    def _resolved(self, value: Any, sizes: list[int]) -> Any:
        """Returns a value with its attachments in place, and adds the size of each to `sizes`."""
        if type(value) is str and value.startswith(_ATTACHMENT):
            value = self._attachments.get(value[len(_ATTACHMENT) :], value)
            sizes.append(len(value if type(value) is str else dumps(value)))
        elif type(value) is dict:
            return {key: self._resolved(item, sizes) for key, item in value.items()}
        elif type(value) is list:
            return [self._resolved(item, sizes) for item in value]
        return value


def _to_rows(logged: Any) -> list[Message]:
    """Returns a message as one row or, if it used tools on the provider's server, as rows around each result."""
    logged = expect(logged, dict, "a message")
    content = logged.get("content")
    rows: list[Message] = []
    start = 0
    for at, part in enumerate(content if type(content) is list else ()):
        if type_of(part) == "tool_use":
            before = _to_message({"role": "assistant", "content": content[start:at]})
            before.tool_calls = [to_tool_call(part | {"name": part["name"] or part["tool_type"]})]
            rows += [before, _server_result(part)]
            start = at + 1
    if not rows:
        return [_to_message(logged)]
    if content[start:] or logged.get("tool_calls"):
        rows.append(_to_message(logged | {"content": content[start:]}))
    return rows


def _to_message(logged: dict[str, Any]) -> Message:
    """Returns the row of a message that holds no server-side tool."""
    message = Message(role=role_of(logged["role"]))
    content, extra = logged.get("content"), extra_fields(logged, _MESSAGE_KEYS)
    if message.role == "tool":
        message.tool_call_id = identifier(extra.pop("tool_call_id", None), "`tool_call_id`")
        message.name = logged.get("function")
        if error := expect(logged.get("error"), dict, "a tool's `error`"):
            # The model is sent the error in place of the content.
            extra["is_error"] = True
            if content:
                extra["content"] = content
            content = error["message"]
        text = content if type(content) is str else None
        message.outcome = "refused" if error.get("type") == "approval" else outcome_of(text, bool(error))
    if type(content) is list:
        parts = [expect(part, dict, "a content part") for part in content]
        thoughts = [part for part in parts if part.get("type") == "reasoning"]
        message.reasoning = "\n".join(filter(None, map(_readable_text, thoughts))) or None
        if any(part.get("summary") and _readable_text(part) == part["summary"] for part in thoughts):
            message.summarised = True
        if opaque := [part for part in thoughts if part.get("redacted") or part.get("signature")]:
            extra["reasoning_state"] = opaque
        content = [_with_image_url(part) for part in parts if part.get("type") != "reasoning"]
    message.content, message.parts = split_content(content)
    note_other_parts(message, content)
    calls = expect(logged.get("tool_calls"), list, "`tool_calls`")
    message.tool_calls = [_tool_call(expect(call, dict, "a tool call")) for call in calls] or None
    if errors := [call["parse_error"] for call in calls if call.get("parse_error")]:
        extra["parse_errors"] = errors
    message.extra = dumps_or_none(extra)
    return message


def _server_result(part: dict[str, Any]) -> Message:
    """Returns the result of a tool that the provider's server ran."""
    error, call_id = part.get("error"), identifier(part.get("id"), "a tool call's id")
    content = error or part.get("result") or ""
    result = Message(role="tool", content=content, tool_call_id=call_id, outcome="failed" if error else "ok")
    if part.get("tool_type") == "web_search" and not error and (not content or "encrypted_content" in content):
        result.gap = Gap.WITHHELD
    return result


def _readable_text(thought: dict[str, Any]) -> str | None:
    """Returns the text of a piece of reasoning, or its summary. Redacted reasoning is ciphertext."""
    return (None if thought.get("redacted") else thought.get("reasoning")) or thought.get("summary")


def _with_image_url(part: dict[str, Any]) -> dict[str, Any]:
    return encode_part(Image(part["image"])) if part.get("type") == "image" else part


def _tool_call(logged: dict[str, Any]) -> ToolCall:
    name = expect(logged["function"], str, "a tool call's `function`")
    return ToolCall(identifier(logged.get("id"), "a tool call's id"), name, dumps(logged.get("arguments") or {}))

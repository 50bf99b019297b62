"""Reads files whose records are single messages, such as Cline's history, as the conversation that they make up."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any

from tracemill.adapters.records import Record, values_in
from tracemill.adapters.sink import Sink
from tracemill.adapters.transcripts.shapes import is_record
from tracemill.adapters.transcripts.turns import is_turn, role_in
from tracemill.folder.schema.tables import Message
from tracemill.model.fields import first_of
from tracemill.model.incomplete import Gap, holds
from tracemill.model.jsontext import dumps
from tracemill.model.times import seconds_between
from tracemill.providers.blocks import handling_of
from tracemill.reading.files import SourceFile
from tracemill.reading.framing import Frame, too_large
from tracemill.reading.head import Head
from tracemill.reading.token_json import Decoded

# A table of messages may hold many conversations, and name each. The second kind of id may also be a single turn's, so
# it counts only where there is none of the first.
_CONVERSATION_IDS = (
    re.compile(
        r"(?i)(conversation|conv|convo|session|thread|chat|dialog(ue)?|episode|rollout|traj(ectory)?)_?(id|uuid)"
    ),
    re.compile(r"(?i)(trace|run|task|instance|sample|example|problem|user)_?(id|uuid)"),
)
_POSITION = re.compile(r"(?i)(turn|message|msg)_?(index|idx|number|num|no)|turn(_id)?|position|seq(uence)?|order")
_TIME_KEYS = ("timestamp", "ts", "created_at", "createdAt", "create_time", "time")
# Messages that name their parents form a tree, so the order of the file is not what the model saw.
_PARENT_ID = re.compile(r"(?i)parent(_?message)?(_?(id|uuid))?")
_UNORDERED = "its messages are out of order, and some share a position or time; sort them, or add a `conversation_id`"
# Roo keeps the turns that it no longer sends, and marks the turn that stands in for them.
_SHORTENING = re.compile(r'"(isSummary|isTruncationMarker)":true')
# What Cline adds to a reply that was broken off, or writes in place of one.
_BY_CLINE = re.compile(r"\[Response interrupted by [^\]\n]*\]\s*\Z|\AFailure: I did not provide a response\.\Z")


def holds_messages(head: Head) -> bool:
    """Checks whether a file's first records are all messages, with a question and an answer among them."""
    if head.keys.isdisjoint(("role", "from")):
        return False
    records = head.first_objects(_is_message)
    others = [record for record in records if not _is_message(record)]
    # One with a misspelled role is let through, so that the error can name it.
    if not all(record.keys() >= {"role", "content"} and role_in(record) is None for record in others):
        return False
    is_tree = any(record[key] is not None for record in records for key in filter(_PARENT_ID.fullmatch, record))
    has_answer = any(role_in(record) in ("assistant", "call") or _is_item(record) for record in records)
    return not is_tree and has_answer and (bool(others) or "user" in map(role_in, records))


def conversations_in(file: SourceFile, sink: Sink) -> Iterator[Record]:
    """Yields a chat record for each conversation of a file. That is one, unless it has several arrays or names."""
    conversations: dict[str, list[Decoded]] = defaultdict(list)
    size, key = 0, ""
    # Why no later message can be placed. Each is rejected, so that no reply stands behind a hole.
    cause = None
    new_arrays: list[bool] = []
    for frame, value, surrogates in values_in(file, sink.record_limit, _is_message, lambda: new_arrays.append(True)):
        if new_arrays and not key:
            yield from _records(conversations.pop("", []), file, sink)
            size, cause = 0, None
        new_arrays.clear()
        size += len(frame.raw)
        if size > sink.record_limit:
            cause = cause or f"the file's messages together are {too_large(sink.record_limit)}"
        if fault := frame.fault or cause or (None if type(value) is dict else "a message must be an object"):
            sink.record(file, frame.line, frame.raw).reject(fault)
            cause = cause or f"it follows record {frame.line} of its conversation, which was rejected"
            continue
        name = first_of(value, *_id_keys(tuple(value)))
        # A writer may name the conversation only on some of its messages.
        key = key if name is None else dumps(name)
        if key and "" in conversations:
            conversations[key] = conversations.pop("")
        conversations[key].append((frame, value, surrogates))
    for messages in conversations.values():
        yield from _records(messages, file, sink)


def note_client_text(messages: list[Message]) -> None:
    """Keeps the replies that Cline or Roo wrote or added to, and those behind a shortened history, from training."""
    for message in messages:
        if message.extra and _SHORTENING.search(message.extra):
            message.gap = message.gap or Gap.UNPLACED
        elif message.sampled and _BY_CLINE.search(message.content or ""):
            message.incomplete = holds(Gap.CLIENT_TEXT)


@lru_cache(256)
def _id_keys(keys: tuple[str, ...]) -> list[str]:
    """Returns those of a message's keys that name its conversation."""
    return next(filter(None, (list(filter(pattern.fullmatch, keys)) for pattern in _CONVERSATION_IDS)), [])


def _records(messages: list[Decoded], file: SourceFile, sink: Sink) -> Iterator[Record]:
    """Yields the record of a conversation. Where its opening system prompt comes again, so does a new record."""
    places = _places([value for _, value, _ in messages])
    is_shuffled = places != sorted(places)
    # Equal places leave the order open, and places that start again may be another conversation's.
    fault = _UNORDERED if is_shuffled and len(set(places)) < len(places) else None
    if is_shuffled and not fault:
        messages = [messages[at] for at in sorted(range(len(places)), key=places.__getitem__)]
    said = [(role_in(value), first_of(value, "content", "value", "text")) for _, value, _ in messages]
    starts = [at for at, each in enumerate(said) if not at or (each[0] == "system" and each == said[0])]
    for start, end in pairwise([*starts, len(messages)]):
        frames, values, counts = zip(*messages[start:end], strict=True)
        whole = Frame(frames[0].line, b"[%s]" % b",".join(frame.raw.strip() for frame in frames), fault)
        record = {"contents" if all(map(_is_gemini_turn, values)) else "messages": list(values)}
        yield from sink.decoded(file, [(whole, record, sum(counts))])


def _places(messages: list[dict[str, Any]]) -> list[float]:
    """Returns each message's logged position. Times serve only where the first is late, as clocks are not exact."""
    for key in filter(_POSITION.fullmatch, messages[0] if messages else ()):
        if all(type(message.get(key)) is int for message in messages):
            return [message[key] for message in messages]
    times = [first_of(message, *_TIME_KEYS) for message in messages]
    if not times or None in times:
        return []
    places = [seconds_between(times[0], time) for time in times]
    earlier = [seconds_between(time, times[0]) for time in times]
    if not any(earlier):
        return []
    return [-(before or 0) if after is None else after for after, before in zip(places, earlier, strict=True)]


def _is_message(record: dict[str, Any]) -> bool:
    # A piece of a streamed reply is no turn.
    is_whole_turn = is_turn(record) and not is_record(record) and record.get("delta") is not True
    return is_whole_turn or _is_gemini_turn(record) or _is_item(record)


def _is_gemini_turn(record: dict[str, Any]) -> bool:
    """Checks for a turn with Gemini's parts, which have no `type`."""
    parts = record.get("parts")
    if "role" not in record or "content" in record or type(parts) is not list:
        return False
    return all(type(part) is dict and "type" not in part for part in parts)


def _is_item(record: dict[str, Any]) -> bool:
    """Checks for an item of the Responses API, which has no role."""
    return "role" not in record and handling_of(record) in ("reasoning", "call", "hosted", "result")

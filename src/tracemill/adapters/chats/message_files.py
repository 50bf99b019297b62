"""Reads files whose records are single messages, such as Cline's history, as the conversation that they make up."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tracemill.adapters.records import Record, values_in
from tracemill.adapters.sink import Sink
from tracemill.adapters.transcripts.shapes import is_record
from tracemill.adapters.transcripts.turns import is_turn, role_in
from tracemill.folder.schema.tables import Message
from tracemill.model.fields import first_of
from tracemill.model.incomplete import Gap, holds
from tracemill.model.jsontext import dumps
from tracemill.providers.blocks import handling_of
from tracemill.reading.files import SourceFile
from tracemill.reading.framing import Frame, too_large
from tracemill.reading.head import Head
from tracemill.reading.token_json import Decoded

# A table of messages may hold many conversations, and name each.
_CONVERSATION_ID = re.compile(r"(?i)(conversation|conv|session|thread|chat|dialog(ue)?|trace|episode)_?(id|uuid)")
# Messages that name their parents form a tree, so the order of the file is not what the model saw.
_PARENT_ID = re.compile(r"(?i)parent(_?message)?(_?(id|uuid))?")
# What Cline adds to a reply that was broken off, or writes in place of one.
_BY_CLINE = re.compile(r"\[Response interrupted by [^\]\n]*\]\s*\Z|\AFailure: I did not provide a response\.\Z")


def holds_messages(head: Head) -> bool:
    """Checks whether a file's first records are all messages, with a question and an answer among them."""
    if head.keys.isdisjoint(("role", "from")):
        return False
    records = head.first_objects(is_turn)
    if not all(map(_is_message, records)):
        return False
    is_tree = any(record[key] is not None for record in records for key in filter(_PARENT_ID.fullmatch, record))
    has_answer = any(role_in(record) in ("assistant", "call") or _is_item(record) for record in records)
    return not is_tree and has_answer and "user" in map(role_in, records)


def conversations_in(file: SourceFile, sink: Sink) -> Iterator[Record]:
    """Yields a chat record for each conversation of a file. That is one, unless its messages name several."""
    conversations: dict[str, list[Decoded]] = defaultdict(list)
    size, key = 0, ""
    # Why no later message can be placed. Each is rejected, so that no reply stands behind a hole.
    cause = None
    for frame, value, surrogates in values_in(file, sink.record_limit, is_turn):
        size += len(frame.raw)
        if size > sink.record_limit:
            cause = cause or f"the file's messages together are {too_large(sink.record_limit)}"
        if fault := frame.fault or cause or (None if type(value) is dict else "a message must be an object"):
            sink.record(file, frame.line, frame.raw).reject(fault)
            cause = cause or f"it follows record {frame.line} of its conversation, which was rejected"
            continue
        name = first_of(value, *filter(_CONVERSATION_ID.fullmatch, value))
        # A writer may name the conversation only on some of its messages.
        key = key if name is None else dumps(name)
        if key and "" in conversations:
            conversations[key] = conversations.pop("")
        conversations[key].append((frame, value, surrogates))
    for messages in conversations.values():
        frames, values, counts = zip(*messages, strict=True)
        whole = Frame(frames[0].line, b"[%s]" % b",".join(frame.raw.strip() for frame in frames))
        yield from sink.decoded(file, [(whole, {"messages": list(values)}, sum(counts))])


def note_client_text(messages: list[Message]) -> None:
    """Keeps the replies that Cline wrote, or added to, from being trained."""
    for message in messages:
        if message.sampled and _BY_CLINE.search(message.content or ""):
            message.incomplete = holds(Gap.CLIENT_TEXT)


def _is_message(record: dict[str, Any]) -> bool:
    return (is_turn(record) and not is_record(record)) or _is_item(record)


def _is_item(record: dict[str, Any]) -> bool:
    """Checks for an item of the Responses API, which has no role."""
    return "role" not in record and handling_of(record) in ("reasoning", "call", "hosted", "result")

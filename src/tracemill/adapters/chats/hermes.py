"""Sessions of Hermes Agent: as `hermes sessions export` writes them, in an envelope, or as a `session_*.json` log."""

import re
from typing import Any

from tracemill.adapters.transcripts.dialect import Dialect, adapter_for
from tracemill.adapters.transcripts.masks import flag
from tracemill.adapters.transcripts.turns import add_turn, turns_of
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Call, Message, Trace
from tracemill.model.fields import identifier
from tracemill.model.ids import stable_id
from tracemill.model.incomplete import Incomplete
from tracemill.model.jsontext import loads
from tracemill.model.message import Outcome
from tracemill.model.outcome import outcome_of
from tracemill.providers.usage import token_count
from tracemill.reading.files import SourceFile

# How the summary of a compaction begins.
_SUMMARY = ("[CONTEXT COMPACTION", "[CONTEXT SUMMARY]")
# Hermes writes these in the assistant's name.
_BY_CLIENT = re.compile(r"\(empty\)|Operation interrupted[.:].*")
# What its importer puts in place of another agent's call and result.
_IMPORTED_CALL = re.compile(r"^\[ran tool: [^\]\n]+\]$", re.MULTILINE)
# Rows that are written together are this close in time, in seconds.
_ONE_WRITE = 1.0
_EXPORT_KEYS = frozenset(("id", "source", "started_at"))
_LOG_KEYS = frozenset(("session_id", "session_start", "message_count"))
_PROMPT_TOKENS = ("input_tokens", "cache_read_tokens", "cache_write_tokens")


def is_record(record: dict[str, Any]) -> bool:
    """Checks whether a record is an exported session, a session beside its messages, or a session's log."""
    if type(record.get("messages")) is not list:
        return False
    return _has_envelope(record) or record.keys() >= _EXPORT_KEYS | {"message_count"} or record.keys() >= _LOG_KEYS


def _has_envelope(record: dict[str, Any]) -> bool:
    return type(record.get("session")) is dict and record["session"].keys() >= _EXPORT_KEYS


def take(rest: dict[str, Any], file: SourceFile) -> list[Trace]:
    """Returns the session's trace, and removes from `rest` the keys that it has read."""
    if _has_envelope(rest):
        rest |= {key: value for key, value in rest.pop("session").items() if value is not None and key not in rest}
    trace = Trace(trace_id="", logged_id=None if "id" in rest else identifier(rest.get("session_id"), "`session_id`"))
    logs_endings = any(type(turn) is dict and "finish_reason" in turn for turn in rest["messages"])
    last_active = summary = None
    for turn in turns_of(rest, "messages"):
        if turn.get("role") == "session_meta" or turn.get("display_kind") == "failed_turn":
            rest.setdefault("unsent", []).append(turn)
            continue
        message = _add_message(trace, turn)
        if not message.withdrawn:
            message.parent = last_active
            last_active = len(trace.messages) - 1
            if turn.get("_compressed_summary") or (message.content or "").startswith(_SUMMARY):
                summary = last_active
    if summary is not None:
        _unsample_copies(trace.messages, summary)
    _settle_unended(trace, logs_endings, is_imported="imported_from" in str(rest.get("origin_json")))
    trace.calls = [call for call in trace.calls if call.node is not None and trace.messages[call.node].sampled]
    # The system prompt holds the date, so it would part a session from the one that continues it.
    trace.family = next((stable_id(message.content) for message in trace.messages if message.role == "user"), None)
    trace.stop_condition = rest.pop("end_reason", None)
    trace.input_tokens = sum(token_count(rest.get(key), key) or 0 for key in _PROMPT_TOKENS) or None
    trace.output_tokens = token_count(rest.get("output_tokens"), "output_tokens") or None
    return [trace]


def _add_message(trace: Trace, turn: dict[str, Any]) -> Message:
    # `api_content` is what was sent, where that differs from what was shown.
    turn["content"] = turn.pop("api_content", None) or turn.get("content")
    turn["name"] = turn.pop("tool_name", None)
    call = Call(finish_reason=turn.pop("finish_reason")) if "finish_reason" in turn else None
    message = add_turn(trace, turn, call)
    message.sampled = message.sampled and not _BY_CLIENT.fullmatch(message.content or "")
    message.withdrawn = flag(turn.get("active")) is False
    if message.role == "tool":
        message.outcome = _outcome(message.content or "")
    return message


def _settle_unended(trace: Trace, logs_endings: bool, is_imported: bool) -> None:
    """Keeps the replies that have no stop reason from being trained. Every reply that the model ended has one."""
    ended = {call.node for call in trace.calls}
    unended = [message for node, message in enumerate(trace.messages) if message.sampled and node not in ended]
    is_imported = is_imported or any(_IMPORTED_CALL.search(reply.content or "") for reply in unended)
    for reply in unended:
        if is_imported:
            reply.sampled = False
        elif logs_endings and not reply.tool_calls:
            # The user cut it short, or it is one of Hermes's own apologies.
            reply.incomplete = reply.incomplete or Incomplete.ABORTED


def _unsample_copies(messages: list[Message], summary: int) -> None:
    """Turns the replies that a compaction wrote again into context. They lie on both sides of its summary."""
    written = messages[summary].timestamp
    for node, message in enumerate(messages):
        is_new = node > summary and written is not None and (message.timestamp or 0) > written + _ONE_WRITE
        message.sampled = message.sampled and (is_new or message.withdrawn)


def _outcome(text: str) -> Outcome | None:
    """Returns how a tool call went. Tools answer in JSON, which may stand inside a warning about outside content."""
    try:
        result = loads(text[text.find("{") : text.rfind("}") + 1])
    except BadRecord:
        return None
    if type(result) is not dict:
        return None
    if result.get("status") == "blocked":
        return "refused"
    exit_code = result.get("exit_code")
    has_failed = result.get("error") or result.get("success") is False
    return "failed" if has_failed and exit_code in (None, -1) else outcome_of(text, False, exit_code)


ADAPTER = adapter_for(Dialect(name="hermes", keys={"message_count", "session"}, is_record=is_record, take=take))

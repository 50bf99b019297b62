"""Sessions as `hermes sessions export` writes them: the rows of Hermes Agent's database, one session a line."""

import re
from contextlib import suppress
from typing import Any

from tracemill.adapters.outcomes import outcome_of
from tracemill.adapters.transcripts.dialect import Dialect, adapter_for
from tracemill.adapters.transcripts.masks import flag
from tracemill.adapters.transcripts.turns import add_turn, turns_of
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Call, Message, Outcome, Trace
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import loads
from tracemill.providers.usage import token_count
from tracemill.reading.files import SourceFile

_SUMMARY = ("[CONTEXT COMPACTION", "[CONTEXT SUMMARY]")
# Hermes writes these in the assistant's name.
_BY_CLIENT = re.compile(r"\(empty\)|Operation interrupted[.:].*")
# Rows that are written together are this close in time, in seconds.
_ONE_WRITE = 1.0
_PROMPT_TOKENS = ("input_tokens", "cache_read_tokens", "cache_write_tokens")


def is_record(record: dict[str, Any]) -> bool:
    return record.keys() >= {"id", "source", "started_at", "message_count"} and type(record.get("messages")) is list


def take(rest: dict[str, Any], file: SourceFile) -> list[Trace]:
    trace, live, summary = Trace(trace_id=""), None, None
    for turn in turns_of(rest, "messages"):
        if turn.get("role") == "session_meta" or turn.get("display_kind") == "failed_turn":
            rest.setdefault("unsent", []).append(turn)
            continue
        # `api_content` is what was sent, where that differs from what was shown.
        turn |= {"content": turn.pop("api_content", None) or turn.get("content"), "name": turn.pop("tool_name", None)}
        call = Call(finish_reason=turn.pop("finish_reason")) if "finish_reason" in turn else None
        message = add_turn(trace, turn, call)
        message.sampled = message.sampled and not _BY_CLIENT.fullmatch(message.content or "")
        if message.role == "tool":
            message.outcome = _outcome(message.content or "")
        message.withdrawn = flag(turn.get("active")) is False
        if not message.withdrawn:
            message.parent, live = live, len(trace.messages) - 1
            if turn.get("_compressed_summary") or (message.content or "").startswith(_SUMMARY):
                summary = live
    if summary is not None:
        _unsample_copies(trace.messages, summary)
    trace.calls = [call for call in trace.calls if call.node is not None and trace.messages[call.node].sampled]
    # The system prompt holds the date, so it would part a session from the one that continues it.
    trace.family = next((stable_id(message.content) for message in trace.messages if message.role == "user"), None)
    trace.stop_condition = rest.pop("end_reason", None)
    trace.input_tokens = sum(token_count(rest.get(key), key) or 0 for key in _PROMPT_TOKENS) or None
    trace.output_tokens = token_count(rest.get("output_tokens"), "output_tokens") or None
    return [trace]


def _unsample_copies(messages: list[Message], summary: int) -> None:
    """A compaction writes the first turns again, then its summary, then the latest turns."""
    written = messages[summary].timestamp
    for node, message in enumerate(messages):
        is_new = node > summary and written is not None and (message.timestamp or 0) > written + _ONE_WRITE
        message.sampled = message.sampled and (is_new or message.withdrawn)


def _outcome(text: str) -> Outcome | None:
    """Its tools answer in JSON, which may stand inside a warning that it comes from outside."""
    with suppress(BadRecord):
        if type(result := loads(text[text.find("{") : text.rfind("}") + 1])) is dict:
            status, failed = result.get("exit_code"), bool(result.get("error")) or result.get("success") is False
            if result.get("status") == "blocked":
                return "refused"
            return "failed" if failed and status in (None, -1) else outcome_of(text, False, status)
    return None


ADAPTER = adapter_for(Dialect(name="hermes", keys={"message_count"}, is_record=is_record, take=take))

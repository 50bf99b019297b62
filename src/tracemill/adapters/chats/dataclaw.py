"""dataclaw's exports of coding sessions, which keep each call and its result inside the assistant's message."""

from collections.abc import Iterable, Iterator
from typing import Any

from tracemill.adapters.outcomes import outcome_of
from tracemill.adapters.records import expect, extra_fields
from tracemill.adapters.transcripts.dialect import Dialect, adapter_for
from tracemill.adapters.transcripts.turns import add_turn, turns_of
from tracemill.folder.schema.tables import Trace
from tracemill.model.jsontext import dumps
from tracemill.reading.files import SourceFile

_NO_RESULT = "a tool call whose result is not logged"
_NO_ARGUMENTS = "a summary in place of a call's arguments"
# Claude Code writes these in the assistant's name.
_BY_CLIENT = ("No response requested.", "API Error: ", "Prompt is too long", "You've hit your limit")


def is_record(record: dict[str, Any]) -> bool:
    turns, stats = record.get("messages"), record.get("stats")
    if "session_id" not in record or type(turns) is not list:
        return False
    return (type(stats) is dict and "tool_uses" in stats) or any(type(t) is dict and t.get("tool_uses") for t in turns)


def take(rest: dict[str, Any], file: SourceFile) -> list[Trace]:
    trace, turns = Trace(trace_id="", logged_id=str(rest.pop("session_id"))), turns_of(rest, "messages")
    gap = None
    for turn in _joined(_in_order(turns) if rest.get("source") == "codex" else turns):
        uses = expect(turn.pop("tool_uses", None), list, "`tool_uses`")
        if parts := turn.pop("content_parts", None):
            turn["content"] = [turn["content"], *parts] if turn.get("content") else parts
        calls = [{"name": use["tool"], "arguments": use.get("input")} for use in uses]
        message = add_turn(trace, turn | {"tool_calls": calls})
        message.sampled = message.sampled and not _is_by_client(turn)
        # The first versions kept one line about each call, and no results.
        is_summary = any(type(use.get("input")) is str and not use.keys() & {"output", "status"} for use in uses)
        message.gap = message.gap or gap or (_NO_ARGUMENTS if is_summary else None)
        for use in uses:
            if use.get("output") is None and use.get("status") is None:
                gap = _NO_RESULT
                break
            _add_result(trace, use)
    if str(trace.logged_id).endswith(":subagents"):
        trace.dropped = "the turns of several subagents are mixed in it"
    return [trace]


def _add_result(trace: Trace, use: dict[str, Any]) -> None:
    """`raw` is what the client knew besides the text, or else an image or other data."""
    output = use.get("output") or {}
    fields = extra_fields(output, frozenset(("raw",))) if type(output) is dict else {"text": output}
    text = fields.get("text", fields["output"] if fields.keys() == {"output"} else fields or "")
    raw = output.get("raw") if type(output) is dict else None
    others = extra_fields(output, frozenset(("text", "raw"))) if "text" in fields and type(output) is dict else {}
    turn = {"role": "tool", "name": use["tool"], "content": text if type(text) is str else dumps(text), "raw": raw}
    turn["output"] = others or None
    result = add_turn(trace, turn)
    failed = {"error": True, "success": False, "completed": False}.get(str(use.get("status")))
    result.outcome = outcome_of(result.content, failed, fields.get("exit_code"))
    if not fields and type(raw) is dict and raw.get("content"):
        result.gap = "a result that is not text"


def _is_by_client(turn: dict[str, Any]) -> bool:
    return type(turn.get("content")) is str and turn["content"].startswith(_BY_CLIENT)


def _joined(turns: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Claude Code logs a reply's thinking, its text and its call as lines of their own, and so they are exported."""
    joined: list[dict[str, Any]] = []
    for turn in turns:
        last = joined[-1] if joined else {}
        is_open = last.get("role") == turn.get("role") == "assistant" and not last.get("tool_uses")
        if is_open and not _is_by_client(last) and not _is_by_client(turn):
            texts = {
                key: f"{last[key]}\n\n{turn[key]}" for key in ("content", "thinking") if key in last and key in turn
            }
            last |= turn | texts
        else:
            joined.append(turn)
    return joined


def _in_order(turns: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """From Codex, a message comes with all the calls and thoughts that led up to it."""
    for turn in turns:
        uses = expect(turn.pop("tool_uses", None), list, "`tool_uses`")
        if uses and "thinking" in turn:
            # Which reply each thought belongs to is not known.
            turn["thoughts"] = turn.pop("thinking")
        replies = [{"role": turn.get("role"), "tool_uses": [use]} for use in uses]
        if turn.get("content") or not replies:
            replies.append({})
        replies[-1] |= turn
        yield from replies


ADAPTER = adapter_for(Dialect(name="dataclaw", keys={"session_id"}, is_record=is_record, take=take))

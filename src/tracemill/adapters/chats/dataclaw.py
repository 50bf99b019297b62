"""dataclaw's exports of coding sessions, which keep each call and its result inside the assistant's message.

Thinking, text and a call that were exported as consecutive messages are one reply. From Codex, a message is exported
with the calls that came before it, so those are put first.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from tracemill.adapters.transcripts.dialect import Dialect, adapter_for
from tracemill.adapters.transcripts.turns import add_turn, turns_of
from tracemill.folder.schema.tables import Trace
from tracemill.model.fields import expect, extra_fields
from tracemill.model.incomplete import Gap
from tracemill.model.jsontext import dumps
from tracemill.model.outcome import outcome_of
from tracemill.reading.files import SourceFile

# Claude Code writes these in the assistant's name.
_BY_CLIENT = ("No response requested.", "API Error: ", "Prompt is too long", "You've hit your limit")


def is_record(record: dict[str, Any]) -> bool:
    turns, stats = record.get("messages"), record.get("stats")
    if "session_id" not in record or type(turns) is not list:
        return False
    counts_uses = type(stats) is dict and "tool_uses" in stats
    return counts_uses or any(type(turn) is dict and turn.get("tool_uses") for turn in turns)


def take(rest: dict[str, Any], file: SourceFile) -> list[Trace]:
    """Returns the session's trace, and removes from `rest` the keys that it has read."""
    trace = Trace(trace_id="", logged_id=str(rest.pop("session_id")))
    turns = turns_of(rest, "messages")
    for turn in _join_replies(_split_codex_turns(turns) if rest.get("source") == "codex" else turns):
        uses = expect(turn.pop("tool_uses", None), list, "`tool_uses`")
        if parts := turn.pop("content_parts", None):
            turn["content"] = [turn["content"], *parts] if turn.get("content") else parts
        calls = [{"name": use["tool"], "arguments": use.get("input")} for use in uses]
        message = add_turn(trace, turn | {"tool_calls": calls})
        message.sampled = message.sampled and not _is_by_client(turn)
        # The first versions kept one line about each call, and no results.
        is_summary = any(type(use.get("input")) is str and not use.keys() & {"output", "status"} for use in uses)
        message.gap = message.gap or (Gap.NO_ARGUMENTS if is_summary else None)
        for use in uses:
            if use.get("output") is None and use.get("status") is None:
                break
            _add_result(trace, use)
    if str(trace.logged_id).endswith(":subagents"):
        trace.dropped = "the turns of several subagents are mixed in it"
    return [trace]


def _add_result(trace: Trace, use: dict[str, Any]) -> None:
    """Adds the result of one of a turn's `tool_uses` to the trace."""
    output = use.get("output") or {}
    if type(output) is not dict:
        output = {"text": output}
    # `raw` is what the client knew besides the text, or else an image or other data.
    raw: Any = output.get("raw")
    fields = extra_fields(output, frozenset(("raw",)))
    others = None
    if "text" in fields:
        shown = fields["text"]
        others = extra_fields(fields, frozenset(("text",))) or None
    elif fields.keys() == {"output"}:
        shown = fields["output"]
    else:
        shown = fields or ""
    text = shown if type(shown) is str else dumps(shown)
    blocks: Any = raw.get("content") if type(raw) is dict else None
    content: Any = text
    if type(blocks) is list and (images := list(filter(_is_image, blocks))):
        content = [{"type": "text", "text": text}, *images] if text else images
        blocks = [block for block in blocks if not _is_image(block)]
        raw = extra_fields(raw | {"content": blocks or None}, frozenset()) or None
    result = add_turn(trace, {"role": "tool", "name": use["tool"], "content": content, "raw": raw, "output": others})
    has_failed = {"error": True, "success": False, "completed": False}.get(str(use.get("status")))
    result.outcome = outcome_of(result.content, has_failed, fields.get("exit_code"))
    if blocks and not fields:
        result.gap = Gap.BINARY_RESULT


def _is_image(block: Any) -> bool:
    return type(block) is dict and block.get("type") == "image"


def _is_by_client(turn: dict[str, Any]) -> bool:
    return type(turn.get("content")) is str and turn["content"].startswith(_BY_CLIENT)


def _join_replies(turns: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Joins the turns of one reply. From Claude Code, its thinking, its text and its call are exported apart."""
    joined: list[dict[str, Any]] = []
    for turn in turns:
        last = joined[-1] if joined else {}
        is_open = last.get("role") == turn.get("role") == "assistant" and not last.get("tool_uses")
        if is_open and not _is_by_client(last) and not _is_by_client(turn):
            in_both = [key for key in ("content", "thinking") if key in last and key in turn]
            last |= turn | {key: f"{last[key]}\n\n{turn[key]}" for key in in_both}
        else:
            joined.append(turn)
    return joined


def _split_codex_turns(turns: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yields a turn for each reply. From Codex, a message comes with all the calls and thoughts that led up to it."""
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

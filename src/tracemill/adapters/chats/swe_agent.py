"""SWE-agent's `.traj`: the whole conversation in `history`, and from 1.1 each step's prompt in `trajectory`."""

import math
from itertools import accumulate
from typing import Any

from tracemill.adapters.transcripts.dialect import DOCUMENT, Dialect, adapter_for
from tracemill.adapters.transcripts.endings import note_ending, unsample_exit_note
from tracemill.adapters.transcripts.turns import read_turns, turns_of
from tracemill.adapters.tree import Tree
from tracemill.folder.schema.tables import Message, Trace
from tracemill.model.fields import expect, extra_fields
from tracemill.model.incomplete import Gap
from tracemill.model.jsontext import loads
from tracemill.model.message import chain
from tracemill.providers.usage import token_count
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head

# The history processors that change no text.
_KEEPING_TEXT = (None, "default", "cache_control", "tag_tool_call_observations")
# The keys under which each step holds a copy of the conversation.
_COPIES = frozenset(("query", "messages"))


def is_record(record: dict[str, Any]) -> bool:
    return type(record.get("history")) is list and type(record.get("trajectory")) is list and "info" in record


def find(head: Head) -> str | None:
    return DOCUMENT if head.file.name.endswith(".traj") and head.data.lstrip().startswith(b"{") else None


def take(rest: dict[str, Any], file: SourceFile) -> list[Trace]:
    """Returns the rollout's trace, and removes from `rest` the keys that it has read."""
    history = _take_history(rest)
    steps = expect(rest.get("trajectory"), list, "`trajectory`")
    rest["trajectory"] = [extra_fields(step, _COPIES) for step in steps]
    info = expect(rest.get("info"), dict, "`info`")
    config = rest.get("replay_config")
    config = expect(loads(config) if type(config) is str else config, dict, "`replay_config`")
    agent = expect(config.get("agent"), dict, "`agent`")

    rows = [_row(turn, number) for number, turn in enumerate(history, 1)]
    unsample_exit_note(rows)
    if queries := _queries(history, rows, steps):
        trace = Trace(trace_id="", messages=_as_sent(rows, queries))
    else:
        _mark_shortened(history, rows, agent.get("history_processors") or [agent.get("history_processor") or {}])
        trace = Trace(trace_id="", messages=chain(rows))

    note_ending(trace, info.get("exit_status"))
    totals = expect(info.get("model_stats"), dict, "`model_stats`")
    # A replay counts 0.
    trace.input_tokens = token_count(totals.get("tokens_sent"), "tokens_sent") or None
    trace.output_tokens = token_count(totals.get("tokens_received"), "tokens_received") or None
    trace.model = (agent.get("model") or {}).get("name")
    stem = file.name.removesuffix(".traj")
    # SWE-bench names an instance `owner__repository-number`.
    if instance := (config.get("problem_statement") or {}).get("id") or ("__" in stem and stem):
        rest.setdefault("instance_id", instance)
    trace.logged_id = rest.get("instance_id", stem)
    return [trace]


def _take_history(rest: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the first agent's turns. Its model is not sent those of a subroutine, which go into `rest`."""
    turns = turns_of(rest, "history")
    main = turns[0].get("agent") if turns else None
    if unsent := [turn for turn in turns if turn.get("agent", main) != main]:
        rest["unsent"] = unsent
    return [turn for turn in turns if turn.get("agent", main) == main]


def _row(turn: dict[str, Any], number: int) -> Message:
    thoughts = [block.get("thinking") or "" for block in turn.get("thinking_blocks") or ()]
    (row,) = read_turns([{"content": None, "reasoning_content": "\n".join(thoughts) or None, **turn}], number)
    return row


def _queries(history: list[dict[str, Any]], rows: list[Message], steps: list[Any]) -> dict[int, list[Any]]:
    """Returns the prompt of each reply by its place in `rows`, or nothing if some reply has none.

    It matches from the end, because a step that was retried is in `steps` alone, before its retry.
    """
    found = {}
    left = list(steps)
    calls_before = [0, *accumulate(len(row.tool_calls or ()) for row in rows)]
    for at in reversed([at for at, row in enumerate(rows) if row.sampled]):
        while left and not _is_step_of(left[-1], history[at], rows[at], calls_before[at]):
            left.pop()
        if not left or not left[-1].get("query"):
            return {}
        found[at] = expect(left.pop()["query"], list, "`query`")
    return dict(reversed(found.items()))


def _is_step_of(step: dict[str, Any], turn: dict[str, Any], reply: Message, calls_before: int) -> bool:
    """Checks whether a step made this reply. Where replies are bare calls, a later retried step has the same text."""
    if (step.get("response") or "") != (reply.content or ""):
        return False
    if turn.get("action") and step.get("action") and turn["action"].strip() != step["action"].strip():
        return False
    # A prompt with more calls than came before the reply already holds the reply.
    return sum(len(sent.get("tool_calls") or ()) for sent in step.get("query") or ()) <= calls_before


def _as_sent(rows: list[Message], queries: dict[int, list[Any]]) -> list[Message]:
    """Returns a tree of messages in which each reply follows the prompt that it was really given."""
    tree = Tree()
    for at, query in queries.items():
        context = [_row(turn, number) for number, turn in enumerate(query, 1)]
        tree.rewrite(context)
        tree.reply([rows[at]])
    # What followed the last reply, such as its result.
    tree.add(rows[at + 1 :])
    return tree.finish()


def _mark_shortened(history: list[dict[str, Any]], rows: list[Message], processors: list[Any]) -> None:
    """Marks the first observation from which on the model saw less than `history` holds."""
    observations = [
        row for turn, row in zip(history, rows, strict=True) if row.role in ("user", "tool") and not turn.get("is_demo")
    ]
    for processor in processors:
        if processor.get("type") in _KEEPING_TEXT:
            continue
        first = 1
        if processor["type"] == "last_n_observations":
            # The task counts as an observation and is always kept. Old ones go only every `polling` steps.
            polling = processor.get("polling") or 1
            first = math.ceil((processor["n"] + 2) / polling) * polling - 1
        for row in observations[first : first + 1]:
            row.gap = Gap.SHORTENED_OBSERVATIONS


ADAPTER = adapter_for(
    Dialect(name="swe-agent", keys={"trajectory", "history"}, is_record=is_record, take=take, find=find)
)

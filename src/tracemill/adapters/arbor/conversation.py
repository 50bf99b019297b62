"""The coordinator's messages and calls, from tokens.jsonl or else from its saved history."""

import re
from typing import Any

import msgspec

from tracemill.adapters.arbor.events import CoordinatorCall, count_or_none, text, unglued
from tracemill.adapters.arbor.history import History
from tracemill.adapters.arbor.response_chains import ResponseChains
from tracemill.adapters.records import checked
from tracemill.adapters.sink import Sink
from tracemill.adapters.tree import Opening, Tree
from tracemill.folder.schema.arrow import checker
from tracemill.folder.schema.tables import Call, Message
from tracemill.model.arrays import INT32, vector
from tracemill.model.fields import expect, extra_fields
from tracemill.model.incomplete import Incomplete
from tracemill.model.jsontext import dumps_or_none, is_cut_off
from tracemill.model.message import chain, last_reply
from tracemill.providers.anthropic import iteration_calls
from tracemill.providers.messages import to_messages, to_reply
from tracemill.providers.openai import keep_logprobs
from tracemill.providers.responses import mark_reply
from tracemill.providers.stop_reasons import hit_limit
from tracemill.providers.tools import tools_text
from tracemill.reading.files import SourceFile

_REASONING_STUB = "[IDEATE reasoning elided post-commit]"
_ADDED = re.compile(r"Added node (\S+) \(depth=")
_RECORD_KEYS = frozenset(
    "model messages output input_tokens cached_tokens output_tokens logprobs token_ids prompt_token_ids "
    "finish_reason incomplete tools has_instructions".split()
)


class Conversation(msgspec.Struct):
    messages: list[Message] = []
    calls: list[Call] = []
    tools: str | None = None


def from_token_trace(file: SourceFile, events: list[CoordinatorCall], sink: Sink) -> Conversation:
    """A call that only the events know, because it was not traced or its line is torn, has no node."""
    tree, history, found, chains = Tree(), History(), Conversation(), ResponseChains()
    next_event = 0
    for record in sink.records(file, lambda frames: unglued(history.decode(frames))):
        with record as logged:
            context = history.rows(expect(logged["messages"], list, "`messages`"))
            rows, call = _reply(logged), _traced_call(logged)
            reply = last_reply(rows) if rows else None
            context, complete = chains.extend(logged, context, rows)
            ids = [vector(logged.get(name), INT32, name) for name in ("prompt_token_ids", "token_ids")]
            advisors = iteration_calls(logged.get("iterations"), call.model)
            tools = tools_text(expect(logged.get("tools"), list, "`tools`"))
            if found.calls and (previous := found.calls[-1]).node is not None:
                previous.idea_ids = _ideas_added(tree.messages[previous.node], context) or previous.idea_ids
            # A further choice shares the event of the first.
            candidates = () if logged.get("choice") else range(next_event, len(events))
            if (at := next((at for at in candidates if _same_call(events[at], logged)), None)) is not None:
                found.calls += map(_untraced_call, events[next_event:at])
                next_event = at + 1
                _add_event(call, reply, events[at])
            # The model sees the tools first, so other tools make another branch. A line without any changes nothing.
            found.tools = tools or found.tools
            tree.rewrite(context, Opening(tools=found.tools))
            if reply is None or not complete:
                tree.add(rows)
                tree.store()
            else:
                call.node = tree.reply(rows, *ids)
            found.calls += [call, *advisors]
    found.calls += map(_untraced_call, events[next_event:])
    found.messages = tree.messages
    if all(message.tools == found.tools for message in tree.messages if message.parent is None):
        for message in tree.messages:
            message.tools = None
    return found


def from_saved_history(file: SourceFile | None, events: list[CoordinatorCall], sink: Sink) -> Conversation:
    """The history is already pruned, so only replies that show no sign of rewriting count as sampled."""
    messages: list[Message] = []
    turns: list[int] = []
    after_summary = False
    for record in sink.records(file) if file else ():
        with record as logged:
            for message in checked(to_messages(logged)):
                if message.role == "assistant" and not (after_summary and type(logged.get("content")) is str):
                    message.sampled = _REASONING_STUB not in (message.content or "")
                    turns.append(len(messages))
                messages.append(message)
            after_summary = logged.get("_internal") == "context_summary"
    calls = list(map(_untraced_call, events))
    unmatched, end = [], len(events)
    for node, following in reversed(list(zip(turns, [*turns[1:], len(messages)], strict=False))):
        reply = messages[node]
        names = sorted(call.name for call in reply.tool_calls or ())
        at = next((at for at in reversed(range(end)) if sorted(events[at].tools) == names), None)
        if at is None:
            call = Call(idea_ids=_ideas_added(reply, messages[node:following]))
            unmatched.append(call)
        else:
            call, end, reply.timestamp = calls[at], at, events[at].ts
        call.node = node if reply.sampled else None
    return Conversation(chain(messages), calls + unmatched[::-1])


def _reply(logged: dict[str, Any]) -> list[Message]:
    if logged["output"] is None:
        return []
    rows = checked(to_reply({"content": logged["output"]}))
    keep_logprobs(reply := last_reply(rows), logged.get("logprobs"))
    if reply.tool_calls and (hit_limit(logged.get("finish_reason")) or is_cut_off(reply.tool_calls[-1].arguments)):
        reply.incomplete = Incomplete.CUT_CALL
    mark_reply(rows, text(logged.get("incomplete")))
    return rows


def _traced_call(logged: dict[str, Any]) -> Call:
    """In this file `input_tokens` leaves out the cached ones."""
    uncached, cached = count_or_none(logged.get("input_tokens")), count_or_none(logged.get("cached_tokens"))
    newly_cached = count_or_none(logged.get("cache_creation_tokens"))
    call = Call(
        model=logged.get("model"),
        input_tokens=None if uncached is None else uncached + (cached or 0) + (newly_cached or 0),
        cached_tokens=cached,
        output_tokens=count_or_none(logged.get("output_tokens")),
        finish_reason=logged.get("finish_reason"),
        extra=dumps_or_none(extra_fields(logged, _RECORD_KEYS)),
    )
    checker(Call)(call)
    return call


def _untraced_call(event: CoordinatorCall) -> Call:
    call = Call()
    _add_event(call, None, event)
    return call


def _same_call(event: CoordinatorCall, logged: dict[str, Any]) -> bool:
    """Tracing may have been off for part of a session, so position alone does not pair a line with its event."""
    usage = event.usage
    return (
        usage.get("turn", logged.get("turn")) == logged.get("turn")
        and usage.get("output_tokens") == logged.get("output_tokens")
        and usage.get("uncached_input_tokens", logged.get("input_tokens")) == logged.get("input_tokens")
    )


def _add_event(call: Call, reply: Message | None, event: CoordinatorCall) -> None:
    usage = event.usage
    call.model = call.model or (usage["model"] if type(usage.get("model")) is str else None)
    call.input_tokens, call.output_tokens = (
        count_or_none(usage.get("input_tokens")),
        count_or_none(usage.get("output_tokens")),
    )
    call.cached_tokens = count_or_none(usage.get("cache_read_tokens"))
    call.finish_reason = call.finish_reason or text(usage.get("finish_reason"))
    call.idea_ids = event.idea_ids or None
    if reply is not None:
        reply.timestamp = event.ts


def _ideas_added(reply: Message, later: list[Message]) -> list[str] | None:
    """The ideas that the results of the last turn in `later` confirm, if that turn is `reply`.

    Servers reuse call ids from turn to turn, so ids are matched within the one turn.
    """
    asked = {call.id for call in reply.tool_calls or () if call.name == "TreeAddNode"}
    last = next((at for at in reversed(range(len(later))) if later[at].role == "assistant"), None) if asked else None
    if last is None or later[last].tool_calls != reply.tool_calls:
        return None
    results = (message.content or "" for message in later[last:] if message.tool_call_id in asked)
    return [added[1] for added in map(_ADDED.match, results) if added] or None

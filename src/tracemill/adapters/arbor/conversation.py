"""Reads the coordinator's messages and calls, from tokens.jsonl or else from its saved history."""

import re
import uuid
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from tracemill.adapters.arbor.events import CoordinatorCall, count_or_none, text, unglued
from tracemill.adapters.records import checked
from tracemill.adapters.sink import Sink
from tracemill.adapters.tree import Opening, Tree, hoist_tools, identity, messages_of
from tracemill.folder.schema.arrow import checker
from tracemill.folder.schema.tables import Call, Message, Trace
from tracemill.model.arrays import INT32, vector
from tracemill.model.fields import expect, extra_fields
from tracemill.model.incomplete import Incomplete
from tracemill.model.jsontext import dumps_or_none, is_cut_off, loads_counting
from tracemill.model.message import chain, last_reply
from tracemill.model.token_arrays import read_sampling_mask, routing_array
from tracemill.providers.anthropic import iteration_calls
from tracemill.providers.messages import output_to_reply, to_conversation, to_messages
from tracemill.providers.openai import keep_logprobs
from tracemill.providers.responses import mark_reply
from tracemill.providers.stop_reasons import hit_limit
from tracemill.providers.tools import tools_text
from tracemill.reading.files import SourceFile
from tracemill.reading.framing import Frame
from tracemill.reading.token_json import Decoded, decode_frame

_REASONING_STUB = "[IDEATE reasoning elided post-commit]"
_ADDED = re.compile(r"Added node (\S+) \(depth=")
_RECORD_KEYS = frozenset(
    "model messages output input_tokens cached_tokens output_tokens logprobs token_ids prompt_token_ids "
    "finish_reason incomplete tools has_instructions routed_experts sampling_mask".split()
)
# The start of a list that no log holds. It stands for the part of a line that repeats the line before.
_MARK = b'["%s"' % uuid.uuid4().hex.encode()
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_items = msgspec.json.Decoder(list[msgspec.Raw]).decode


class Coordinator(msgspec.Struct):
    """The messages, calls and tools of the coordinator's trace."""

    messages: list[Message] = []
    calls: list[Call] = []
    tools: str | None = None


def from_token_trace(file: SourceFile, events: list[CoordinatorCall], sink: Sink) -> Coordinator:
    """Reads tokens.jsonl, which has a line for each call, and pairs the lines with the calls in the events."""
    trace = _TokenTrace(events)
    decoder = _HistoryDecoder()
    for record in sink.records(file, lambda frames: unglued(decoder.decode(frames))):
        with record as logged:
            trace.add(logged, decoder.rows(expect(logged["messages"], list, "`messages`")))
    return trace.finish()


def from_saved_history(file: SourceFile | None, events: list[CoordinatorCall], sink: Sink) -> Coordinator:
    """Reads messages.jsonl. It is already pruned, so only replies that show no sign of rewriting count as sampled."""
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
    return Coordinator(chain(messages), _calls_of_history(messages, turns, events))


def _calls_of_history(messages: list[Message], turns: list[int], events: list[CoordinatorCall]) -> list[Call]:
    """Returns the calls, pairing each reply at `turns` with an event that called the same tools.

    Pruning drops the oldest replies, so they are paired from the last one back.
    """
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
            call, end = calls[at], at
            reply.timestamp = events[at].ts
        call.node = node if reply.sampled else None
    return calls + unmatched[::-1]


class _Response(NamedTuple):
    """A reply that OpenAI's server holds, so that a call with `previous_response_id` sends only what is new."""

    # The node at which it ends.
    node: int
    rows: list[Message]
    # The identity of each of its call's instructions, which apply to that call only.
    instructions: list[Hashable]


class _TokenTrace:
    """The coordinator's conversation as it grows, one line of tokens.jsonl at a time."""

    def __init__(self, events: list[CoordinatorCall]) -> None:
        self._tree = Tree()
        self._calls: list[Call] = []
        self._events = events
        self._next_event = 0
        self._responses: dict[str, _Response] = {}

    def add(self, logged: dict[str, Any], sent: list[Message]) -> None:
        """Adds one call. `sent` are the messages of its request."""
        rows, call = _reply(logged), _traced_call(logged)
        prompt_ids = vector(logged.get("prompt_token_ids"), INT32, "prompt_token_ids")
        completion_ids = vector(logged.get("token_ids"), INT32, "token_ids")
        routing = routing_array(logged["routed_experts"]) if logged.get("routed_experts") else None
        advisors = iteration_calls(logged.get("iterations"), call.model)
        # A line without tools keeps those of the line before.
        tools = tools_text(expect(logged.get("tools"), list, "`tools`")) or self._tree.opening.tools
        count = int(logged.get("has_instructions") or 0)
        instructions = list(map(identity, sent[:count]))
        previous_id = logged.get("previous_response_id")
        previous = None if logged.get("conversation") else self._responses.get(previous_id or "")
        lacks_context = logged.get("conversation") or (previous_id is not None and previous is None)

        self._confirm_ideas([*previous.rows, *sent] if previous else sent)
        self._pair_with_event(logged, call, last_reply(rows) if rows else None)
        if previous is None:
            self._tree.rewrite(sent, Opening(tools=tools))
        else:
            self._resume(previous, sent[:count], Opening(tools=tools))
            self._tree.add(sent[count:])
        if not rows or lacks_context:
            self._tree.add(rows)
            self._tree.store()
        else:
            call.node = self._tree.reply(rows, prompt_ids, completion_ids)
            self._tree.keep_routing(routing)
            if type(response_id := logged.get("response_id")) is str and response_id:
                self._responses.setdefault(response_id, _Response(len(self._tree.messages) - 1, rows, instructions))
        self._calls += [call, *advisors]

    def finish(self) -> Coordinator:
        """Returns the conversation. A call that only the events know, being untraced or torn, has no node."""
        self._calls += map(_untraced_call, self._events[self._next_event :])
        trace = Trace(trace_id="", messages=self._tree.finish())
        hoist_tools(trace, self._tree.opening.tools)
        return Coordinator(trace.messages, self._calls, trace.tools)

    def _resume(self, previous: _Response, instructions: list[Message], opening: Opening) -> None:
        """Goes on from a reply that the server holds, under this call's instructions."""
        context = self._tree.context_at(previous.node)
        if list(map(identity, instructions)) == previous.instructions:
            self._tree.rewind(context, opening)
        else:
            held = messages_of(context)[len(previous.instructions) :]
            self._tree.rewrite([*instructions, *(replace(message, tools=None) for message in held)], opening)

    def _confirm_ideas(self, recent: list[Message]) -> None:
        """Gives the call before this one the ideas that its results in `recent` confirm."""
        if self._calls and (call := self._calls[-1]).node is not None:
            call.idea_ids = _ideas_added(self._tree.messages[call.node], recent) or call.idea_ids

    def _pair_with_event(self, logged: dict[str, Any], call: Call, reply: Message | None) -> None:
        """Adds to a call what its event says. Events that are passed over become calls without a node."""
        if logged.get("choice"):
            # A further choice shares the event of the first.
            return
        for at in range(self._next_event, len(self._events)):
            if _same_call(self._events[at], logged):
                self._calls += map(_untraced_call, self._events[self._next_event : at])
                self._next_event = at + 1
                _add_event(call, reply, self._events[at])
                return


class _HistoryDecoder:
    """A decoder for tokens.jsonl, whose lines repeat the history. What the line before held is not decoded again."""

    def __init__(self) -> None:
        # The last line's messages: their text without its closing bracket, their values, and each by its text.
        self._text = b""
        self._values: list[Any] = []
        self._known: dict[bytes, Any] = {}
        # The rows of each of those values, by its `id`. The value is kept so that its `id` is not reused.
        self._rows: dict[int, tuple[Any, list[Message]]] = {}

    def decode(self, frames: Iterable[Frame]) -> Iterator[Decoded]:
        """Decodes lines. One that is not as expected goes to the ordinary decoder, which names its fault."""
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
        """Returns the rows of a line's messages, and reuses those of the line before."""
        if any(type(item) is not dict or "type" in item for item in logged):
            return checked(to_conversation(logged))
        known = self._rows
        self._rows = {id(item): known.get(id(item)) or (item, checked(to_messages(item))) for item in logged}
        return [row for item in logged for row in self._rows[id(item)][1]]


def _reply(logged: dict[str, Any]) -> list[Message]:
    """Returns the rows of a line's reply, or none if the call failed."""
    if logged["output"] is None:
        return []
    rows = checked(output_to_reply(logged["output"]))
    reply = last_reply(rows)
    keep_logprobs(reply, logged.get("logprobs"))
    if logged.get("sampling_mask"):
        reply.sampling_mask = read_sampling_mask(logged["sampling_mask"])
    if reply.tool_calls and (hit_limit(logged.get("finish_reason")) or is_cut_off(reply.tool_calls[-1].arguments)):
        reply.incomplete = Incomplete.CUT_CALL
    mark_reply(rows, text(logged.get("incomplete")))
    return rows


def _traced_call(logged: dict[str, Any]) -> Call:
    """Returns a line's call. In this file `input_tokens` leaves out the cached ones."""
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
    """Returns a call that only an event tells of."""
    call = Call()
    _add_event(call, None, event)
    return call


def _same_call(event: CoordinatorCall, logged: dict[str, Any]) -> bool:
    """Returns whether an event is a line's. Position cannot tell, since tracing may have been off for a while."""
    usage = event.usage
    return (
        usage.get("turn", logged.get("turn")) == logged.get("turn")
        and usage.get("output_tokens") == logged.get("output_tokens")
        and usage.get("uncached_input_tokens", logged.get("input_tokens")) == logged.get("input_tokens")
    )


def _add_event(call: Call, reply: Message | None, event: CoordinatorCall) -> None:
    """Adds an event's usage and ideas to its call, and its time to the reply."""
    usage = event.usage
    call.model = call.model or (usage["model"] if type(usage.get("model")) is str else None)
    call.input_tokens = count_or_none(usage.get("input_tokens"))
    call.output_tokens = count_or_none(usage.get("output_tokens"))
    call.cached_tokens = count_or_none(usage.get("cache_read_tokens"))
    call.finish_reason = call.finish_reason or text(usage.get("finish_reason"))
    call.idea_ids = event.idea_ids or None
    if reply is not None:
        reply.timestamp = event.ts


def _ideas_added(reply: Message, later: list[Message]) -> list[str] | None:
    """Returns the ideas that the results of the last turn in `later` confirm, if that turn is `reply`.

    Servers reuse call ids from turn to turn, so ids are matched within the one turn.
    """
    asked = {call.id for call in reply.tool_calls or () if call.name == "TreeAddNode"}
    if not asked:
        return None
    last = next((at for at in reversed(range(len(later))) if later[at].role == "assistant"), None)
    if last is None or later[last].tool_calls != reply.tool_calls:
        return None
    results = (message.content or "" for message in later[last:] if message.tool_call_id in asked)
    return [added[1] for added in map(_ADDED.match, results) if added] or None

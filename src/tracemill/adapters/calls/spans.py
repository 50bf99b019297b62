"""Finds the model calls among the spans of a tracing tool: each call once, in order of time, with whose call it was.

`SpanCalls` sorts and links the calls, and has span_bodies.py mend each.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum, auto
from heapq import heappop, heappush
from typing import Any, Literal

import msgspec

from tracemill.adapters.calls.exchange import Envelope, Exchange, read_exchange
from tracemill.adapters.calls.linking import OpenConversations, Source
from tracemill.adapters.calls.span_bodies import (
    Bodies,
    linked_by_tool_call,
    note_endings,
    note_omissions,
    restored_prompt,
    system_messages,
    with_instructions,
)
from tracemill.adapters.records import Record, cause_of, is_bad_data
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Run, Trace
from tracemill.model.incomplete import Gap
from tracemill.model.jsontext import dumps, loads
from tracemill.model.times import epoch_seconds
from tracemill.providers.frameworks import fill_finish_reasons
from tracemill.reading.files import SourceFile

SpanKind = Literal["model", "tool", "agent", "other"]

# How many facts about spans and tool calls are remembered.
_MAX_FACTS = 200_000
# How far up a span's ancestors are searched. Parents may form a cycle in a damaged log.
_MAX_DEPTH = 200
# How many tools are taken to run side by side.
_MAX_PARALLEL_TOOLS = 32


@dataclass(slots=True)
class Span:
    """A span of any tracing tool."""

    trace: str
    id: str
    parent: str | None
    kind: SpanKind
    logged: Any
    start: float | None = None
    end: float | None = None
    error: str | None = None
    # On a tool's span: the call that it ran.
    call_id: str | None = None
    # On an agent's span: the instructions that it gave its model.
    instructions: Any = None
    # On a model's span that has messages: reads its request and response. Not called if a span within it has them too.
    bodies: Callable[[], Bodies] | None = None
    scores: dict[str, Any] = field(default_factory=dict)
    trace_scores: dict[str, Any] = field(default_factory=dict)


def span_time(logged: Any) -> float | None:
    """Returns a span's start or end in seconds since the epoch. OTLP writes 0 for a time that is not set."""
    seconds = epoch_seconds(logged)
    return seconds if seconds and seconds > 0 else None


class _Fact(IntEnum):
    """The kinds of things that `SpanCalls` remembers. A key is a kind, a trace's id and mostly one more id."""

    # For a span: its `_SpanSummary`.
    SUMMARY = auto()
    # For a span and its start: that it has been read, so that a copy of it is passed over.
    SEEN = auto()
    # For a span: that a span within it has a model call, which speaks for it.
    WRAPS_CALL = auto()
    # For a tool call: whether the tool failed.
    TOOL_FAILED = auto()
    # For a tool call: the id of the response that made it.
    MADE_BY = auto()
    # For the trace: the start, end and id of each tool's span, sorted.
    TOOL_RUNS = auto()
    # For the trace: the task of its main agent.
    TASK = auto()
    # For a model, in any trace: that its server ends a stream with token counts.
    COUNTS_STREAMS = auto()


class _SpanSummary(msgspec.Struct):
    """What is remembered of every span."""

    parent: str | None = None
    kind: SpanKind = "other"
    scores: Mapping[str, Any] = {}
    start: float | None = None
    end: float | None = None
    instructions: Any = None


_UNKNOWN_SPAN = _SpanSummary()


@dataclass(slots=True)
class _PendingRecord:
    """A record some of whose calls still wait to be linked."""

    record: Record
    file: SourceFile
    waiting: int
    is_one_span: bool
    is_used: bool = False


class SpanCalls:
    """Holds back the calls of a run's spans until their order is known, and then links them."""

    def __init__(self, run: Run, sink: Sink) -> None:
        self._run, self._sink = run, sink
        self.conversations = OpenConversations(run, sink.episode)
        # A heap of calls by their start. The second item is `_facts` as it was when the call was read.
        self._waiting: list[tuple[float, int, Span, _PendingRecord]] = []
        # The size of the records whose calls wait.
        self._bytes = 0
        # The latest facts, and how many there have been in all.
        self._known: OrderedDict[Hashable, Any] = OrderedDict()
        self._facts = 0

    def add(self, spans: list[Span], record: Record, file: SourceFile) -> None:
        """Notes the spans of one record, and makes those that hold a new call wait."""
        calls = []
        for span in spans:
            self._remember_span(span)
            if span.bodies and (seen := (_Fact.SEEN, span.trace, span.id, span.start)) not in self._known:
                self._remember(seen, True)
                calls.append((self._facts, span))
            if span.bodies or (_Fact.WRAPS_CALL, span.trace, span.id) in self._known:
                self._mark_wrappers(span)
        if not calls:
            is_bare = any(span.kind == "model" for span in spans) and not any(span.bodies for span in spans)
            record.skip("a model call whose messages were not captured" if is_bare else "no new model call")
            return
        pending = _PendingRecord(record, file, waiting=len(calls), is_one_span=len(spans) == 1)
        self._bytes += len(record.raw)
        for number, span in calls:
            heappush(self._waiting, (span.start or 0.0, number, span, pending))

    def drain(self, limit: int) -> None:
        """Links the earliest calls, until those that wait fit in `limit` bytes and their facts are still known."""
        while self._waiting and (self._bytes > limit or self._facts - self._waiting[0][1] > _MAX_FACTS // 2):
            *_, span, pending = heappop(self._waiting)
            if (_Fact.WRAPS_CALL, span.trace, span.id) not in self._known:
                self._link(span, pending)
                self.conversations.close_idle()
            pending.waiting -= 1
            if not pending.waiting:
                self._bytes -= len(pending.record.raw)
                if not pending.is_used:
                    pending.record.skip("no new model call")
        while len(self._known) > _MAX_FACTS:
            self._known.popitem(last=False)

    def close(self) -> None:
        """Links every call that waits, and stores every conversation."""
        self.drain(-1)
        self.conversations.close_all()

    def _remember_span(self, span: Span) -> None:
        """Notes a span's place among the others and, for a tool, when it ran and whether it failed."""
        summary = _SpanSummary(span.parent, span.kind, span.scores, span.start, span.end, span.instructions)
        self._remember((_Fact.SUMMARY, span.trace, span.id), summary)
        if span.kind == "tool" and span.start and span.end:
            runs = self._known.get((_Fact.TOOL_RUNS, span.trace), [])
            insort(runs, (span.start, span.end, span.id))
            self._remember((_Fact.TOOL_RUNS, span.trace), runs)
        if span.kind == "tool" and span.call_id:
            self._remember((_Fact.TOOL_FAILED, span.trace, str(span.call_id)), bool(span.error))

    def _mark_wrappers(self, span: Span) -> None:
        """Marks the spans around a call, which may log the same call again. The innermost speaks for it.

        The marking stops at a tool or an agent, since the calls within those are their own.
        """
        parent, kind = span.parent, span.kind
        while parent and kind not in ("tool", "agent") and (_Fact.WRAPS_CALL, span.trace, parent) not in self._known:
            self._remember((_Fact.WRAPS_CALL, span.trace, parent), True)
            above = self._summary(span.trace, parent)
            parent, kind = above.parent, above.kind

    def _link(self, span: Span, pending: _PendingRecord) -> None:
        """Reads a span's call and adds it to its conversation, or rejects it."""
        try:
            exchange = self._exchange(span)
        except Exception as error:
            if not is_bad_data(error):
                raise
            # The other spans of a document are still good, so this one counts as a record of its own.
            record = pending.record
            if not pending.is_one_span:
                record = self._sink.record(pending.file, record.line, dumps(span.logged).encode())
            record.reject(f"span {span.id}: {cause_of(error)}")
            return
        if exchange is None:
            return
        source = Source(pending.file.path, scope=span.trace or None, name=[span.trace, span.id] if span.id else None)
        conversation = self.conversations.add(exchange, pending.record.line, source)
        if conversation is None:
            return
        pending.is_used = True
        self._run.model = exchange.call.model
        self._sink.run(self._run)
        self._set_agent_and_scores(conversation.trace, conversation.task_key, span)
        for reply in exchange.replies:
            for call in reply.message.tool_calls or ():
                if call.id:
                    self._remember((_Fact.MADE_BY, span.trace, call.id), exchange.response_id)

    def _exchange(self, span: Span) -> Exchange | None:
        """Returns a span's call as rows, with its prompt as the model saw it."""
        assert span.bodies is not None
        bodies = span.bodies()
        request, response = bodies.request, bodies.response
        for reasons in bodies.stop_reasons:
            fill_finish_reasons(response, reasons)
        error = response.get("error") or (None if response else span.error or "no response was logged")
        response["id"] = response.get("id") or f"{span.trace}:{span.id}"
        rest = {"started_at": span.start, "ended_at": span.end, "trace_id": span.trace, "span_id": span.id}
        exchange = read_exchange(Envelope(request, response, error, rest))
        if exchange is None:
            return None
        note_endings(exchange, bodies, has_failed=bool(span.error) or self._lacks_counts(exchange, bodies))
        exchange = self._with_agents_instructions(with_instructions(exchange, bodies.instructions), span)
        note_omissions(exchange, bodies)
        exchange = restored_prompt(exchange, lambda call_id: self._known.get((_Fact.TOOL_FAILED, span.trace, call_id)))
        return linked_by_tool_call(exchange, lambda call_id: self._known.get((_Fact.MADE_BY, span.trace, call_id)))

    def _lacks_counts(self, exchange: Exchange, bodies: Bodies) -> bool:
        """Checks whether a stream ended without the token counts that its model's earlier streams ended with."""
        if not bodies.ends_in_counts:
            return False
        fact = (_Fact.COUNTS_STREAMS, bodies.request.get("model"))
        if exchange.call.output_tokens:
            self._remember(fact, True)
            return False
        return fact in self._known

    def _with_agents_instructions(self, exchange: Exchange, span: Span) -> Exchange:
        """Gives a call that logs no system prompt the instructions on the span of the agent that made it."""
        if system_messages(exchange):
            return exchange
        parent = span.parent
        for depth in range(_MAX_DEPTH):
            above = self._summary(span.trace, parent or "")
            if above.instructions:
                exchange = with_instructions(exchange, above.instructions)
                # A call further down may be a helper's, such as a guardrail's, which was not sent them.
                if depth and exchange.instructions:
                    exchange.instructions[0].gap = Gap.UNPLACED
                break
            if above.kind in ("tool", "agent") or not above.parent:
                break
            parent = above.parent
        return exchange

    def _set_agent_and_scores(self, trace: Trace, task_key: str, span: Span) -> None:
        """Marks a trace as the main agent's or a subagent's, and adds the scores of the spans around its call."""
        scores, tool = self._scores_and_tool_above(span)
        trace.agent = trace.agent or ("subagent" if tool else "main")
        if trace.agent == "subagent":
            trace.family = trace.family or self._known.get((_Fact.TASK, span.trace))
            trace.logged_id = f"{span.trace}:{tool}"
        else:
            scores = span.trace_scores | scores
            self._remember((_Fact.TASK, span.trace), task_key)
        # For some scores high is bad, so none has a weight.
        numbers = {name: {"score": value, "weight": 0.0} for name, value in scores.items() if type(value) is float}
        labels = {name: value for name, value in scores.items() if type(value) is str}
        if numbers:
            trace.rewards = dumps(loads(trace.rewards or "{}") | numbers)
        if labels:
            trace.metrics = dumps(loads(trace.metrics or "{}") | labels)

    def _scores_and_tool_above(self, span: Span) -> tuple[dict[str, Any], str | None]:
        """Walks up from a span to the nearest tool. Returns the scores on the way, and that tool's id or None."""
        scores: dict[str, Any] = {}
        span_id = span.id
        for _ in range(_MAX_DEPTH):
            above = self._summary(span.trace, span_id)
            scores = {**above.scores, **scores}
            tool = span_id if above.kind == "tool" else self._tool_around(span.trace, above)
            if tool or not above.parent:
                return scores, tool
            span_id = above.parent
        return scores, None

    def _tool_around(self, trace: str, agent: _SpanSummary) -> str | None:
        """Returns the id of a tool's span whose times enclose an agent's span, or None.

        Some instrumentations put a subagent beside the tool that ran it, and not within it.
        """
        if agent.kind != "agent" or not agent.start or not agent.end:
            return None
        runs = self._known.get((_Fact.TOOL_RUNS, trace), [])
        after = bisect_left(runs, (agent.start,))
        begun_before = runs[max(0, after - _MAX_PARALLEL_TOOLS) : after]
        return next((span_id for _, end, span_id in begun_before if end >= agent.end), None)

    def _summary(self, trace: str, span_id: str) -> _SpanSummary:
        summary: _SpanSummary = self._known.get((_Fact.SUMMARY, trace, span_id), _UNKNOWN_SPAN)
        return summary

    def _remember(self, key: Hashable, value: Any) -> None:
        self._known[key] = value
        self._facts += 1

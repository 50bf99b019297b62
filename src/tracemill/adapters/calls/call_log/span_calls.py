"""From the spans of a tracing tool to calls: each call once, in order of time, with whose call it was."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import Any, Literal, NamedTuple

from tracemill.adapters.calls.call_log.envelope import Envelope
from tracemill.adapters.calls.call_log.exchange import Exchange, read_exchange
from tracemill.adapters.calls.call_log.linking import OpenConversations, Source
from tracemill.adapters.calls.call_log.mending import mended, new_turns
from tracemill.adapters.records import Record, cause_of, is_bad_data
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Run, Trace
from tracemill.model import incomplete
from tracemill.model.jsontext import dumps, dumps_or_none, loads
from tracemill.reading.files import SourceFile

Kind = Literal["model", "tool", "agent", "other"]
Bodies = tuple[dict[str, Any], dict[str, Any]]

# How many facts about spans and tool calls are remembered.
_REMEMBERED = 200_000
_DEEPEST = 200
# How many tools are taken to run side by side.
_AT_ONCE = 32


@dataclass(slots=True)
class Span:
    trace: str
    id: str
    parent: str | None
    kind: Kind
    logged: Any
    start: float | None = None
    end: float | None = None
    error: str | None = None
    # On a tool's span: the call that it ran.
    call_id: str | None = None
    # On a model's span that has messages. It is called only if no span within it has the same call.
    bodies: Callable[[], Bodies] | None = None
    scores: dict[str, Any] = field(default_factory=dict)
    trace_scores: dict[str, Any] = field(default_factory=dict)


class _Outline(NamedTuple):
    """What is remembered of any span."""

    parent: str | None = None
    kind: Kind = "other"
    scores: Mapping[str, Any] = {}
    start: float | None = None
    end: float | None = None


@dataclass(slots=True)
class _Holder:
    """A record, while some of its calls wait."""

    record: Record
    file: SourceFile
    waiting: int
    is_one_span: bool
    is_used: bool = False


class SpanCalls:
    def __init__(self, run: Run, sink: Sink) -> None:
        self._run, self._sink = run, sink
        self.conversations = OpenConversations(run, sink.episode)
        self._waiting: list[tuple[float, int, Span, _Holder]] = []
        self._facts = self._bytes = 0
        # The recent past. Each key begins with the kind of fact and the id of a trace.
        self._known: OrderedDict[Hashable, Any] = OrderedDict()

    def add(self, spans: list[Span], record: Record, file: SourceFile) -> None:
        calls = []
        for span in spans:
            self._remember(
                ("span", span.trace, span.id), _Outline(span.parent, span.kind, span.scores, span.start, span.end)
            )
            if span.kind == "tool" and span.start and span.end:
                insort(runs := self._known.get(("tools", span.trace), []), (span.start, span.end, span.id))
                self._remember(("tools", span.trace), runs)
            if span.kind == "tool" and span.call_id:
                self._remember(("failed", span.trace, str(span.call_id)), bool(span.error))
            if span.bodies and (seen := ("seen", span.trace, span.id, span.start)) not in self._known:
                self._remember(seen, True)
                calls.append((self._facts, span))
            if span.bodies or ("wraps", span.trace, span.id) in self._known:
                self._mark_wrappers(span)
        if not calls:
            is_bare = any(span.kind == "model" for span in spans) and not any(span.bodies for span in spans)
            return record.skip("a model call whose messages were not captured" if is_bare else "no new model call")
        holder = _Holder(record, file, len(calls), len(spans) == 1)
        self._bytes += len(record.raw)
        for number, span in calls:
            heappush(self._waiting, (span.start or 0.0, number, span, holder))
        return None

    def drain(self, limit: int) -> None:
        """Link the earliest calls, until those that wait are small enough and recent enough to be remembered."""
        while self._waiting and (self._bytes > limit or self._facts - self._waiting[0][1] > _REMEMBERED // 2):
            *_, span, holder = heappop(self._waiting)
            if ("wraps", span.trace, span.id) not in self._known:
                self._link(span, holder)
                self.conversations.close_idle()
            holder.waiting -= 1
            if not holder.waiting:
                self._bytes -= len(holder.record.raw)
                if not holder.is_used:
                    holder.record.skip("no new model call")
        while len(self._known) > _REMEMBERED:
            self._known.popitem(last=False)

    def _mark_wrappers(self, span: Span) -> None:
        """One call may lie on nested spans, and the innermost speaks for it. A tool or an agent makes its own calls."""
        parent, kind = span.parent, span.kind
        while parent and kind not in ("tool", "agent") and ("wraps", span.trace, parent) not in self._known:
            self._remember(("wraps", span.trace, parent), True)
            parent, kind, *_ = self._known.get(("span", span.trace, parent), _Outline())

    def _link(self, span: Span, holder: _Holder) -> None:
        try:
            exchange = self._exchange(span)
        except Exception as error:
            if not is_bad_data(error):
                raise
            # The other spans of a document are still good, so this one counts as a record of its own.
            record = holder.record
            if not holder.is_one_span:
                record = self._sink.record(holder.file, record.line, _raw(span))
            return record.reject(f"span {span.id}: {cause_of(error)}")
        source = Source(holder.file.path, span.trace or None, [span.trace, span.id] if span.id else None)
        conversation = exchange and self.conversations.add(exchange, holder.record.line, source)
        if exchange and conversation:
            holder.is_used, self._run.model = True, exchange.call.model
            self._sink.run(self._run)
            self._describe(conversation.trace, conversation.task_key, span)
            for call in (call for reply in exchange.replies for call in reply.message.tool_calls or () if call.id):
                self._remember(("made", span.trace, call.id), exchange.response_id)
        return None

    def _exchange(self, span: Span) -> Exchange | None:
        assert span.bodies is not None
        request, response = span.bodies()
        error = response.get("error") or (None if response else span.error or "no response was logged")
        response["id"] = response.get("id") or f"{span.trace}:{span.id}"
        rest = {"started_at": span.start, "ended_at": span.end, "trace_id": span.trace, "span_id": span.id}
        exchange = read_exchange(Envelope(request, response, error, rest))
        if exchange is None:
            return None
        for reply in exchange.replies if span.error else ():
            reply.message.incomplete = reply.message.incomplete or incomplete.ABORTED
        exchange = mended(exchange, lambda call_id: self._known.get(("failed", span.trace, call_id)))
        return new_turns(exchange, lambda call_id: self._known.get(("made", span.trace, call_id)))

    def _describe(self, trace: Trace, task_key: str, span: Span) -> None:
        scores, name, tool = dict[str, Any](), span.id, None
        for _ in range(_DEEPEST):
            above = self._known.get(("span", span.trace, name), _Outline())
            scores, tool = above.scores | scores, name if above.kind == "tool" else self._tool_around(span.trace, above)
            if tool or not (name := above.parent):
                break
        trace.agent = trace.agent or ("subagent" if tool else "main")
        if trace.agent == "subagent":
            trace.family = trace.family or self._known.get(("task", span.trace))
            trace.logged_id = f"{span.trace}:{tool}"
        else:
            scores = span.trace_scores | scores
            self._remember(("task", span.trace), task_key)
        # For some scores high is bad, so none has a weight.
        numbers = {name: {"score": value, "weight": 0.0} for name, value in scores.items() if type(value) is float}
        labels = {name: value for name, value in scores.items() if type(value) is str}
        trace.rewards = dumps_or_none(loads(trace.rewards or "{}") | numbers)
        trace.metrics = dumps_or_none(loads(trace.metrics or "{}") | labels)

    def _tool_around(self, trace: str, agent: _Outline) -> str | None:
        """Some instrumentations put a subagent beside the tool that ran it. Only the times then show it."""
        if agent.kind != "agent" or not agent.start or not agent.end:
            return None
        runs = self._known.get(("tools", trace), [])
        after = bisect_left(runs, (agent.start,))
        return next((name for _, end, name in runs[max(0, after - _AT_ONCE) : after] if end >= agent.end), None)

    def _remember(self, key: Hashable, value: Any) -> None:
        self._known[key] = value
        self._facts += 1


def _raw(span: Span) -> bytes:
    return dumps(span.logged).encode()

"""One agent's lines, and the trace that they make."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from tracemill.adapters.context_tree import Context, ContextTree, Opening, extended
from tracemill.adapters.outcomes import is_interruption
from tracemill.adapters.records import Record, expect, identifier
from tracemill.adapters.sessions.claude_code import requests
from tracemill.adapters.sessions.claude_code.chain import Chain, Link
from tracemill.adapters.sessions.claude_code.entries import FACTS, CallReader, Entry, Snapshot, fill
from tracemill.adapters.sessions.claude_code.linear import Linear
from tracemill.adapters.sessions.claude_code.queue import Queue
from tracemill.adapters.sessions.claude_code.turn import Turn
from tracemill.adapters.sessions.sessions import INJECTED, task_of
from tracemill.folder.schema.tables import Call, Message, Trace
from tracemill.model.jsontext import dumps_or_none
from tracemill.providers.stop_reasons import hit_limit


class Thread:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.extra: dict[str, Any] = {}
        # Calls that left no reply, by the uuid of their line.
        self.side_calls: dict[str, Call] = {}
        self.queue = Queue()
        self._entries: list[Entry] = []
        self._linear: Linear | None = None
        self._reply_id: str | None = None
        self._requests = requests.Requests()
        self._snapshot, self._calls = Snapshot(), CallReader()
        self._parents: dict[str, str | None] = {}
        self._moved: set[str | None] = set()

    def read(self, record: Record) -> None:
        line = record.value
        if line["type"] in requests.RECORD_TYPES:
            return self._requests.read(line)
        uuid, parent = expect(line["uuid"], str, "`uuid`"), identifier(line.get("parentUuid"), "`parentUuid`")
        if uuid in self._parents:
            if parent == self._parents[uuid] and parent not in self._moved:
                return record.skip("repeats an earlier line")
            # Written again below a compaction, as are the lines that follow it.
            self._moved.add(uuid)
        if not self._entries:
            self._begin(record.path, record.line, line)
        self._parents[uuid] = parent
        self._entries.append(entry := Entry(uuid, parent, self._snapshot))
        if line["type"] == "attachment" and line["attachment"]["type"] == "prompt_snapshot":
            self._snapshot = self._snapshot.updated(line["attachment"])
        else:
            fill(entry, record, self._calls)
        if entry.piece and entry.piece.reply_id != self._reply_id:
            self._reply_id = entry.piece.reply_id
            self._entries.pop()
            if rows := self.queue.take(self._entries):
                entry.parent = f"{uuid} queued"
                self._entries.append(Entry(entry.parent, parent, self._snapshot, rows))
            self._entries.append(entry)

    def take(self, path: str, whole: Linear) -> None:
        """In place of all its lines."""
        self._linear = whole
        if whole.first:
            self._begin(path, *whole.first)

    def _begin(self, path: str, number: int, line: dict[str, Any]) -> None:
        self.trace.path, self.trace.line = path, number
        self.extra |= {name: line[name] for name in FACTS if type(line.get(name)) is str}

    def finish(self, sampled: set[str]) -> Trace:
        """`sampled` holds the ids of the replies that related traces already have, and gains this one's."""
        if whole := self._linear:
            sampled |= whole.reply_ids
            self.trace.messages = whole.messages
            self.trace.truncated = hit_limit(whole.calls[-1].finish_reason) if whole.calls else self.trace.truncated
            return self._described(whole.calls, whole.messages)
        chain, tree, trace = Chain(self._entries), ContextTree(), self.trace
        live = chain.live()
        live_replies = {link.turn.id for link in live if link.turn}
        contexts: dict[Link | None, Context | None] = {None: None}
        openings: dict[Turn | None, Opening] = {}
        calls, live_nodes = [], list[int | None]()
        for link in chain.links:
            context, turn = contexts[link.parent], link.turn
            if not (turn and link.opens_turn):
                contexts[link] = extended(context, link.rows)
                continue
            is_own = turn.pieces[-1].call is not None and turn.id not in sampled
            request = self._requests.by_id.get(turn.pieces[0].request) if is_own else None
            context = (request and self._requests.context(request, turn.previous)) or context
            openings[turn] = (request and request.opening) or link.entry.snapshot.opening
            if is_own:
                sampled.add(turn.id)
                context, node = tree.add_rows(context, turn.rows, openings[turn])
                calls.append(_call(turn, node, request.timestamp if request else None))
                calls += max((piece.side_calls for piece in reversed(turn.pieces)), key=len)
                if turn.id in live_replies:
                    live_nodes.append(node)
                    trace.truncated = hit_limit(turn.pieces[-1].call and turn.pieces[-1].call.finish_reason)
            contexts[link] = extended(context, turn.results if is_own else [*turn.rows, *turn.results])
        for link in _loose_ends(chain.links):
            end = tree.add_context(contexts[link], openings.get(link.turn, link.entry.snapshot.opening))
            if link in live:
                live_nodes.append(end)
        tree.finish(trace, live_nodes)
        if chain.missing_parents:
            self.extra["missing_parents"] = chain.missing_parents
        return self._described(calls, (row for link in chain.links if link in live for row in link.rows))

    def _described(self, calls: list[Call], live_rows: Iterable[Message]) -> Trace:
        trace = self.trace
        for message in trace.messages:
            message.interruption = message.role == "user" and is_interruption(message)
        trace.calls = [*calls, *self.side_calls.values()]
        trace.model = next((call.model for call in trace.calls if call.model), None)
        trace.task = task_of(next((r.content for r in live_rows if r.role == "user" and r.extra != INJECTED), None))
        trace.extra = dumps_or_none(self.extra)
        return trace


def _call(turn: Turn, node: int, started_at: float | None) -> Call:
    """Every line of a reply repeats its usage, and only the last is sure to have all the output."""
    calls = [piece.call for piece in turn.pieces if piece.call]
    counted = [call for call in calls if call.output_tokens is not None] or calls
    call = replace(counted[-1], node=node, started_at=started_at)
    if started_at and turn.timestamp and turn.timestamp >= started_at:
        call.wall_seconds = round(turn.timestamp - started_at, 6)
    return call


def _loose_ends(links: list[Link]) -> list[Link]:
    """The last lines of the messages that no reply has in its context."""
    covered: set[Link] = set()
    ends = []
    for link in reversed(links):
        if link not in covered and (link.rows or link.opens_turn):
            ends.append(link)
            covered.add(link)
        if link in covered and link.parent:
            covered.add(link.parent)
    return ends[::-1]

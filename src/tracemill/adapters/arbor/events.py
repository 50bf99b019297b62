"""Stores a session's events in one pass, and keeps what its ideas, calls and timings need from them."""

import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Event, Idea, Timing
from tracemill.folder.schema.working import Attempt
from tracemill.model.fields import expect, extra_fields, identifier
from tracemill.model.ideas.changes import apply_change
from tracemill.model.ideas.history import Trunk
from tracemill.model.jsontext import dumps, dumps_or_none, finite
from tracemill.reading.files import SourceFile
from tracemill.reading.token_json import decode_frame, split_glued

_EVENT_KEYS = frozenset(("ts", "type", "data"))
# Arbor resumes by appending, so its first record after a kill can share a line with a torn one.
unglued = partial(split_glued, opening=re.compile(rb'\{"ts": ?[\d.]+, ?"type":|\{"turn": ?\d+, ?"model":'))


@dataclass
class CoordinatorCall:
    """An `llm.call` of the coordinator, with the tools and ideas that followed it."""

    ts: float | None
    usage: dict[str, Any]
    tools: list[str] = field(default_factory=list)
    idea_ids: list[str] = field(default_factory=list)


def count_or_none(value: Any) -> int | None:
    """Returns a value if it is a count. Arbor takes counts from providers and models, so they may be anything."""
    return int(value) if type(value) in (int, float) and 0 <= value < 2**48 and value == int(value) else None


def text(value: Any) -> str | None:
    """Returns text or null as it is, and any other value as JSON."""
    return value if value is None or type(value) is str else dumps(value)


class EventLog:
    """What the events of a session say. `tree` is the logged idea tree, with any recorded changes that it lacked."""

    def __init__(self, run_id: str, tree: dict[str, Any]) -> None:
        self.run_id = run_id
        self.tree, self.tree_was_behind = tree, False
        self.count = 0
        # The data of the first `session.start`.
        self.start: dict[str, Any] = {}
        # The ideas in order of proposal, each with the state that the events give it.
        self.proposed: dict[str, Idea] = {}
        self.trunk = Trunk()
        # The ideas of a recorder, which knows nothing of attempts.
        self.recorded: set[str] = set()
        # The cycle of each idea.
        self.cycles: dict[str, int] = {}
        self.attempts: list[Attempt] = []
        self.calls: list[CoordinatorCall] = []
        self.timings: list[Timing] = []
        self._calls_by_turn: dict[int | None, CoordinatorCall] = {}
        self._cycle = 0
        self._cwd = None
        # When the open session started, and the time of the latest event.
        self._opened: float | None = None
        self._latest: float | None = None

    def read(self, file: SourceFile, sink: Sink) -> None:
        """Stores each event of the file, and takes note of it."""
        for record in sink.records(file, lambda frames: unglued(map(decode_frame, frames))):
            with record as logged:
                data = expect(logged.get("data"), dict, "`data`")
                event = Event(
                    run_id=self.run_id,
                    seq=self.count,
                    ts=finite(logged.get("ts")),
                    type=logged["type"],
                    node_id=identifier(data.get("node_id"), "`node_id`"),
                    data=dumps(data),
                    extra=dumps_or_none(extra_fields(logged, _EVENT_KEYS)) if len(logged) > 3 else None,
                )
                self.tree_was_behind |= apply_change(self.tree, event.type, data)
                sink.event(event)
                self.count += 1
                self._note(event, data)
                self._latest = event.ts or self._latest
        self._close_session(None)

    def _note(self, event: Event, data: dict[str, Any]) -> None:
        """Updates the session, its calls and its cycle from one event."""
        self.trunk.note(event.seq, event.type, event.node_id, data)
        if event.type == "session.start":
            self._close_session(None)
            self.start = self.start or data
            self._cwd, self._opened = data.get("cwd"), event.ts
        elif event.type == "session.end":
            self._latest = event.ts or self._latest
            self._close_session(finite(data.get("duration")))
        elif event.type == "llm.call":
            if data.get("source") == "agent" and data.get("agent_cwd", self._cwd) == self._cwd:
                self.calls.append(CoordinatorCall(event.ts, data))
                if turn := count_or_none(data.get("turn")):
                    self._calls_by_turn[turn] = self.calls[-1]
        elif event.type == "tool.start":
            if data.get("agent") == "coordinator" and self.calls:
                self.calls[-1].tools.append(str(data.get("name")))
        elif event.type == "cycle.start":
            number = count_or_none(data.get("cycle_num"))
            if number is not None and number < 2**31:
                self._cycle = number
            if event.node_id:
                self.cycles[event.node_id] = self._cycle
        elif event.node_id:
            self._note_idea(event.type, event.node_id, event.ts, data)

    def _note_idea(self, kind: str, node_id: str, ts: float | None, data: dict[str, Any]) -> None:
        """Updates an idea and its attempts from an event that names it."""
        if kind == "idea.proposed" and node_id not in self.proposed:
            parent, hypothesis = text(data.get("parent_id")), text(data.get("hypothesis"))
            self.proposed[node_id] = Idea(run_id=self.run_id, node_id=node_id, parent_id=parent, hypothesis=hypothesis)
            self.cycles.setdefault(node_id, self._cycle)
            if "revision" in data:
                self.recorded.add(node_id)
            if call := self._proposing_call(data):
                call.idea_ids.append(node_id)
        elif kind == "executor.start":
            self.attempts.append(Attempt(run_id=self.run_id, node_id=node_id, started=True))
        elif kind == "executor.end":
            # cycle.end and eval.end repeat this duration.
            seconds, tokens = finite(data.get("duration")), count_or_none(data.get("tokens"))
            self.attempts.append(
                Attempt(run_id=self.run_id, node_id=node_id, started=False, tokens=tokens, wall_seconds=seconds)
            )
            if seconds is not None:
                span = Timing(
                    scope="executor",
                    node_id=node_id,
                    generation=self.cycles.get(node_id),
                    started_at=None if ts is None else ts - seconds,
                    wall_seconds=seconds,
                    nested=self._opened is not None,
                )
                self.timings.append(span)
        if idea := self.proposed.get(node_id):
            if kind in ("executor.end", "idea.completed"):
                idea.score, idea.status = finite(data.get("score")), text(data.get("status"))
            elif kind in ("idea.merged", "idea.pruned"):
                idea.status = kind.removeprefix("idea.")

    def _proposing_call(self, proposal: dict[str, Any]) -> CoordinatorCall | None:
        """Returns the call that proposed an idea. A recorder names its turn, since threads' calls interleave."""
        if "turn" in proposal:
            return self._calls_by_turn.get(count_or_none(proposal["turn"]))
        return self.calls[-1] if self.calls else None

    def _close_session(self, seconds: float | None) -> None:
        """Adds the timing of the open session. One that was killed lasted at least until its last event."""
        if seconds is None and self._opened is not None and self._latest is not None:
            seconds = max(0.0, self._latest - self._opened)
        if seconds is not None:
            self.timings.append(Timing(scope="session", started_at=self._opened, wall_seconds=seconds))
        self._opened = None

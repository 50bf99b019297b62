"""Turns trajectories into traces: a continuation goes on in its first file's trace, and each subagent has its own."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from tracemill.adapters.episodes import submits
from tracemill.adapters.evals.harbor.layout import address
from tracemill.adapters.evals.harbor.trajectory import Step, Trajectory
from tracemill.adapters.tree import Tree, identity, messages_of
from tracemill.folder.schema.tables import Call, Message, Trace
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps_or_none


def to_traces(documents: Sequence[Trajectory], owner: str, earlier: set[Hashable] | None = None) -> list[Trace]:
    """Returns the traces of linked documents, that of the first document first. Their ids derive from `owner`.

    A session that is resumed logs its old steps again. `earlier` holds the replies already stored, and gains these.
    """
    by_address = {address(document.file): document for document in documents}
    waiting = dict.fromkeys(nested for document in documents for nested in _with_embedded(document))
    traces: list[Trace] = []
    for first in list(waiting):
        builder = _TraceBuilder(by_address, earlier or set())
        part: Trajectory | None = first
        while part is not None and part in waiting:
            del waiting[part]
            builder.add(part)
            part = builder.linked(part, part.extra.get("continued_trajectory_ref"))
        if builder.parts:
            traces.append(builder.trace(stable_id(owner, len(traces))))
    if earlier is not None:
        earlier.update(_reply_key(row) for trace in traces for row in trace.messages if row.sampled and row.timestamp)
    return traces


def _with_embedded(trajectory: Trajectory) -> Iterator[Trajectory]:
    """Yields a trajectory and every one within it."""
    yield trajectory
    for child in trajectory.embedded:
        yield from _with_embedded(child)


def _reply_key(reply: Message) -> Hashable:
    """Returns what identifies a reply that a resumed session logs again."""
    return reply.timestamp, identity(reply)


class _TraceBuilder:
    """Replays the steps of a trajectory and of its continuations into one trace."""

    def __init__(self, by_address: dict[str, Trajectory], earlier: set[Hashable]) -> None:
        self.parts: list[Trajectory] = []
        self._by_address, self._earlier = by_address, earlier
        self._tree = Tree()
        self._calls: list[Call] = []
        self._boundaries: list[dict[str, Any]] = []
        self._rewritten = self._context_is_unknown = self._submitted = False

    def linked(self, part: Trajectory, name: Any) -> Trajectory | None:
        """Returns the trajectory that `part` refers to by this name, if it was read."""
        return self._by_address.get(address(part.file, name)) if name and type(name) is str else None

    def add(self, part: Trajectory) -> None:
        """Adds the steps of the first trajectory, or of the next continuation."""
        self.parts.append(part)
        # A continuation that opens with its context replaces the old one.
        first = part.steps[0] if part.steps else None
        if first and not first.boundary and (first.copied or first.message.role == "system"):
            self._restart([])
        for step in part.steps:
            if step.boundary:
                self._cross_boundary(step, part)
                continue
            self._rewritten |= step.rewritten
            if step.call and _reply_key(step.message) not in self._earlier:
                self._add_reply(step, step.call)
            else:
                self._tree.add([step.message])
            if step.message.role == "assistant":
                self._submitted = submits(step.message)
            self._tree.add(step.results)

    def trace(self, trace_id: str) -> Trace:
        """Returns the finished trace."""
        first, *later = self.parts
        notes = {"continuations": [part.extra for part in later], "context_changes": self._boundaries}
        return Trace(
            trace_id=trace_id,
            logged_id=first.logged_id,
            agent=first.agent,
            model=first.model or next((call.model for call in self._calls if call.model), None),
            tools=next((part.tools for part in self.parts if part.tools), None),
            rewritten=self._rewritten,
            submitted=self._submitted or None,
            path=first.file.path,
            line=first.line,
            extra=dumps_or_none(first.extra | {name: value for name, value in notes.items() if value}),
            messages=self._tree.finish(),
            calls=self._calls,
        )

    def _add_reply(self, step: Step, call: Call) -> None:
        """Adds a reply and its call. One that the harness rewrote is context, unless its token ids were kept."""
        self._rewritten |= self._context_is_unknown
        if not step.rewritten or step.completion_ids is not None:
            call.node = self._tree.reply([step.message], step.prompt_ids, step.completion_ids)
        else:
            self._tree.add([step.message])
        self._calls.append(call)

    def _cross_boundary(self, step: Step, part: Trajectory) -> None:
        """Changes the context as a step says. The step's own message is a note that the model never saw."""
        self._boundaries.append({"message": step.message.content, "subagents": step.delegated})
        if step.boundary == "replace":
            self._restart(list(step.results))
        elif step.boundary == "handoff":
            # Terminus-2 keeps its first prompt, and goes on from the exchange in which its successor asked questions.
            helpers = (self.linked(part, reference.get("trajectory_path")) for reference in step.delegated)
            asker = next((each for each in helpers if each and (each.agent or "").endswith("-questions")), None)
            questions = [each.message for each in asker.steps] if asker else []
            self._restart(messages_of(self._tree.context)[:1] + questions)
            self._context_is_unknown = asker is None
        else:
            self._tree.add(step.results)
            self._context_is_unknown = True

    def _restart(self, context: list[Message]) -> None:
        self._tree.rewrite(context)
        self._context_is_unknown = False

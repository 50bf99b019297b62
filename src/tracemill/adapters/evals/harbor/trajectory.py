"""One ATIF document, checked, with the subagents that it holds."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tracemill.adapters.evals.harbor.steps import ARRAYS, ROLES, Step, to_step, to_unknown_step
from tracemill.adapters.records import Record, cause_of, expect, extra_fields, identifier, is_bad_data
from tracemill.adapters.sink import Sink
from tracemill.adapters.tree import identity
from tracemill.errors import BadRecord
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps, dumps_or_none
from tracemill.reading import framing
from tracemill.reading.files import SourceFile
from tracemill.reading.token_json import TokenArrayDecoder


@dataclass(kw_only=True, eq=False)
class Trajectory:
    file: SourceFile
    line: int
    agent: str | None
    model: str | None
    tools: str | None = None
    # What has no column: the ids, the agent's version, `final_metrics` and so on.
    extra: dict[str, Any]
    steps: list[Step] = field(default_factory=list)
    embedded: list["Trajectory"] = field(default_factory=list)

    @property
    def logged_id(self) -> str | None:
        logged = self.extra.get("trajectory_id") or self.extra.get("session_id")
        return logged if type(logged) is str else None

    @property
    def fingerprint(self) -> str:
        """Producers share session ids between runs, or leave them out, so the steps count too."""
        steps = [(step.message.timestamp, identity(step.message)) for step in self.steps]
        return stable_id("atif", self.extra.get("session_id"), self.extra.get("trajectory_id"), self.model, steps)


def _metrics(logged: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for step in logged["steps"] if type(logged.get("steps")) is list else ():
        if type(step) is dict and type(step.get("metrics")) is dict:
            yield step["metrics"]


LIFTER = TokenArrayDecoder(ARRAYS, _metrics)


def read_documents(files: Iterable[SourceFile], sink: Sink) -> list[Trajectory]:
    """The trajectories of those files that are sound. The others are rejected."""
    found = []
    for file in files:
        for record in sink.decoded(file, LIFTER.decode([framing.document(file, sink.record_limit)])):
            with record:
                found.append(to_trajectory(record, file, sink))
    return found


def to_trajectory(record: Record, file: SourceFile, sink: Sink) -> Trajectory:
    unknown: list[str] = []
    trajectory = _trajectory(record.value, file, record.line, unknown)
    for source in unknown:
        sink.record(file, record.line, b"").skip(f"a step from the unknown source {source!r:.40}")
    return trajectory


def _trajectory(logged: dict[str, Any], file: SourceFile, line: int, unknown: list[str]) -> Trajectory:
    agent = expect(logged["agent"], dict, "`agent`")
    name, model = identifier(agent.get("name"), "the agent's `name`"), identifier(agent.get("model_name"), "the model")
    extra = extra_fields(logged, frozenset(("agent", "steps", "subagent_trajectories")))
    extra["agent"] = extra_fields(agent, frozenset(("name", "model_name", "tool_definitions")))
    dumps(extra)  # Too deep a value must be found while this file can still be rejected.
    tools = dumps_or_none(expect(agent.get("tool_definitions"), list, "`tool_definitions`"))
    trajectory = Trajectory(file=file, line=line, agent=name, model=model, tools=tools, extra=extra)
    sidechains: dict[str, list[Step]] = defaultdict(list)
    for number, entry in enumerate(expect(logged["steps"], list, "`steps`"), 1):
        try:
            source = expect(expect(entry, dict, "a step")["source"], str, "`source`")
            if role := ROLES.get(source.strip().lower()):
                step = to_step(entry, role, name, model)
            else:
                unknown.append(source)
                step = to_unknown_step(entry)
        except Exception as error:
            if not is_bad_data(error):
                raise
            raise BadRecord(f"step {number}: {cause_of(error)}") from None
        # Harbor's conversion of Claude Code logs mixes the subagents' steps in with the rest.
        marks = entry["extra"] if type(entry.get("extra")) is dict else {}
        (sidechains[str(marks.get("agent_id"))] if marks.get("is_sidechain") else trajectory.steps).append(step)
    trajectory.embedded = [
        _trajectory(expect(child, dict, "a subagent's trajectory"), file, line, unknown)
        for child in expect(logged.get("subagent_trajectories"), list, "`subagent_trajectories`")
    ] + [
        Trajectory(file=file, line=line, agent="subagent", model=None, extra={"agent_id": agent_id}, steps=steps)
        for agent_id, steps in sidechains.items()
    ]
    return trajectory

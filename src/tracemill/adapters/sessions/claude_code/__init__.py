"""Claude Code sessions: a tree of lines in each file, with subagents and forks in files of their own.

`outline` finds which files belong together, and this module deals their lines out to agents. `lines` reads each into
a `Line`, `links` joins those into replies and branches, and `agent` makes the trace, helped by any logged `requests`.

The lines of one `message.id` are one reply. Whatever is off the path to the newest message is withdrawn. A compaction
starts a branch with its summary and untrained copies of the preserved messages. A message typed in mid-turn stands
before the next reply, even if only the queue's lines hold it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tracemill.adapters.base import Adapter, Skip, Unit
from tracemill.adapters.records import Record
from tracemill.adapters.sessions.claude_code.agent import Agent, is_queue_line
from tracemill.adapters.sessions.claude_code.lines import read_call
from tracemill.adapters.sessions.claude_code.outline import NAME, outline_of, recognise
from tracemill.adapters.sessions.claude_code.requests import REQUEST_TYPES
from tracemill.adapters.sessions.files import prompt_key, related, store_session
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Trace
from tracemill.model.fields import expect, identifier
from tracemill.model.jsontext import dumps
from tracemill.model.times import epoch_seconds
from tracemill.reading.files import SourceFile
from tracemill.reading.listing import Listing

_META_SUFFIX = ".meta.json"
# Calls that leave no reply in the session, such as a compaction's, are logged as if by a subagent of this name.
_SIDE_CALLS = "model-calls"


def group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit | Skip]:
    """Groups a session with its subagents and forks, so that a reply that several files hold is sampled once."""
    logs = []
    for file in files:
        if file.name.endswith(_META_SUFFIX) or file.folder.endswith("/tool-results"):
            yield Skip(file, "a side file of a Claude Code session")
        else:
            logs.append(file)
    for relatives in related(logs, lambda file: outline_of(file).ids):
        subagents = [file for file in relatives if file.name.startswith("agent-")]
        metas = [listing.find(file.folder, _meta_name(file)) for file in subagents]
        yield Unit([*relatives, *filter(None, metas)])
        for file in relatives:
            for output in listing.below(f"{file.folder}/{file.name.removesuffix('.jsonl')}/tool-results"):
                yield Skip(output, "a tool's whole output, of which the session holds what the model saw")


def read(unit: Unit, sink: Sink) -> None:
    for session_id, traces in _read_sessions(unit.files, sink):
        store_session(sink, NAME, session_id, traces)


def read_traces(files: Sequence[SourceFile], sink: Sink) -> Iterator[Trace]:
    """Yields each session's main trace, then its subagents', from logs and subagents' `.meta.json` files."""
    for _, traces in _read_sessions(files, sink):
        yield from traces


def _read_sessions(files: Sequence[SourceFile], sink: Sink) -> Iterator[tuple[str, list[Trace]]]:
    """Yields each session's id and traces. A reply is sampled in the first session that holds it."""
    metas = {(file.folder, file.name): file for file in files if file.name.endswith(_META_SUFFIX)}
    logs = [file for file in files if not file.name.endswith(_META_SUFFIX)]
    outlines = {file.path: outline_of(file) for file in logs}
    for relatives in related(logs, lambda file: outlines[file.path].ids):
        by_session = defaultdict(list)
        for file in sorted(relatives, key=lambda file: outlines[file.path].seniority):
            outline = outlines[file.path]
            by_session[outline.session].append((file, outline.agent))
        family = None
        sampled: set[str] = set()
        for session_id, own_files in by_session.items():
            session = _Session(session_id, own_files[0][0].path)
            for file, agent_id in own_files:
                session.read(file, agent_id, sink)
            for file, agent_id in own_files:
                if meta := metas.pop((file.folder, _meta_name(file)), None):
                    session.read_meta(meta, agent_id, sink)
            if traces := session.finish(sampled):
                family = family or prompt_key(traces[0].task) or session_id
                # A subagent with a file of its own may be read without its parent, so it goes by its own question.
                apart = {session.trace_id(agent_id) for _, agent_id in own_files if agent_id}
                for trace in traces:
                    trace.family = None if trace.trace_id in apart else family
                yield session_id, traces


def _meta_name(log: SourceFile) -> str:
    return log.name.removesuffix(".jsonl") + _META_SUFFIX


class _Session:
    """The agents of one session, by id. The main agent's id is None."""

    def __init__(self, session_id: str, path: str) -> None:
        self._id, self._path = session_id, path
        self._agents: dict[str | None, Agent] = {}
        self._main = self._agent(None)
        # Early versions write subagents into the session's file with no id. Each is named by its first line.
        self._inline_agent_ids: dict[str | None, str] = {}
        self._latest_inline_id: str | None = None
        # The model and the time of the side call whose response is still to come.
        self._side_request: tuple[Any, float | None] = None, None

    def trace_id(self, agent_id: str | None) -> str:
        return f"{self._id}:{agent_id}" if agent_id else self._id

    def read(self, file: SourceFile, agent_id: str | None, sink: Sink) -> None:
        """Gives each line of a log to its agent. `agent_id` is set if the whole file is one subagent's."""
        for record in sink.records(file):
            with record as logged:
                kind = logged["type"]
                if agent_id == _SIDE_CALLS:
                    self._read_side_call(record)
                elif is_queue_line(logged):
                    self._agent(agent_id).queue.read(record)
                elif kind in ("user", "assistant") or kind in REQUEST_TYPES or logged.keys() >= {"uuid", "parentUuid"}:
                    self._agent(agent_id or self._agent_id_of(logged)).read(record)
                else:
                    record.skip(f"not a message: {kind!s:.60}")

    def read_meta(self, meta: SourceFile, agent_id: str | None, sink: Sink) -> None:
        """Adds a subagent's `.meta.json` to its trace's `extra`."""
        for record in sink.document(meta):
            with record as logged:
                # What cannot be stored must fail now, while only this file would be rejected.
                dumps(logged)
                self._agent(agent_id).extra |= logged

    def finish(self, sampled: set[str]) -> list[Trace]:
        """Returns the traces that hold anything, the main agent's first."""
        traces = [agent.finish(sampled) for agent in self._agents.values()]
        return [trace for trace in traces if trace.messages or trace.calls]

    def _agent(self, agent_id: str | None) -> Agent:
        if agent_id not in self._agents:
            trace = Trace(trace_id=self.trace_id(agent_id), agent="subagent" if agent_id else "main", path=self._path)
            self._agents[agent_id] = Agent(trace)
        return self._agents[agent_id]

    def _agent_id_of(self, logged: dict[str, Any]) -> str | None:
        """Returns the id of the agent that a line in the session's own file belongs to."""
        is_sidechain = logged.get("isSidechain")
        if not is_sidechain and logged["type"] not in REQUEST_TYPES:
            return None
        if logged.get("agentId") or not is_sidechain:
            return identifier(logged.get("agentId"), "`agentId`")
        uuid = identifier(logged["uuid"], "`uuid`")
        parent = logged.get("parentUuid") or logged.get("logicalParentUuid")
        known = self._inline_agent_ids.get(parent, self._latest_inline_id) if parent else None
        self._latest_inline_id = self._inline_agent_ids[uuid] = known or str(uuid)
        return self._latest_inline_id

    def _read_side_call(self, record: Record) -> None:
        logged = record.value
        attachment = logged.get("attachment") or {}
        if "sent" in attachment:
            self._side_request = attachment["sent"].get("model"), epoch_seconds(logged.get("timestamp"))
        elif "came" in attachment:
            model, started_at = self._side_request
            call = read_call(model, attachment["came"])
            call.started_at = started_at
            call.extra = dumps({"source": attachment.get("source")})
            self._main.side_calls[expect(logged["uuid"], str, "`uuid`")] = call
        else:
            record.skip(f"not part of the conversation: {logged['type']!s:.60}")


ADAPTER = Adapter(
    name=NAME,
    recognise=recognise,
    keys={"sessionId", "messageId", "leafUuid"},
    group=group,
    read=read,
    read_traces=read_traces,
)

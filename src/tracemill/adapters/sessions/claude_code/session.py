"""Deal the lines of a session's files out to its main agent and its subagents."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tracemill.adapters.iso_times import epoch_seconds
from tracemill.adapters.records import Record, expect, identifier
from tracemill.adapters.sessions.claude_code import requests
from tracemill.adapters.sessions.claude_code.entries import to_call
from tracemill.adapters.sessions.claude_code.linear import Linear
from tracemill.adapters.sessions.claude_code.outline import outline_of
from tracemill.adapters.sessions.claude_code.queue import is_queue_line
from tracemill.adapters.sessions.claude_code.thread import Thread
from tracemill.adapters.sessions.sessions import prompt_key, related
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Trace
from tracemill.model.jsontext import dumps
from tracemill.reading.files import SourceFile

META_SUFFIX = ".meta.json"
# Calls that leave no reply in the session, such as a compaction's, are logged as if by a subagent of this name.
_SIDE_CALLS = "model-calls"


def meta_name(log: SourceFile) -> str:
    return log.name.removesuffix(".jsonl") + META_SUFFIX


def read_sessions(files: Sequence[SourceFile], sink: Sink) -> Iterator[tuple[str, list[Trace]]]:
    """Each session's id and traces, one session at a time. A reply is sampled in the first that holds it."""
    metas = {(file.folder, file.name): file for file in files if file.name.endswith(META_SUFFIX)}
    logs = [file for file in files if not file.name.endswith(META_SUFFIX)]
    outlines = {file.path: outline_of(file) for file in logs}
    for relatives in related(logs, lambda file: outlines[file.path].ids):
        relatives.sort(key=lambda file: outlines[file.path].seniority)
        family = None
        by_session = defaultdict(list)
        for file in relatives:
            by_session[outlines[file.path].session].append(file)
        sampled: set[str] = set()
        for session_id, own_files in by_session.items():
            session = _Session(session_id, own_files[0].path)
            agents = [outlines[file.path].agent for file in own_files]
            if not session.take_linear(own_files, agents, sampled, sink):
                for file, agent in zip(own_files, agents, strict=True):
                    session.read(file, agent, sink)
            for file, agent in zip(own_files, agents, strict=True):
                if meta := metas.pop((file.folder, meta_name(file)), None):
                    session.read_meta(meta, agent, sink)
            traces = [thread.finish(sampled) for thread in session.threads.values()]
            if traces := [trace for trace in traces if trace.messages or trace.calls]:
                family = family or prompt_key(traces[0].task) or session_id
                # A subagent with a file of its own may be read without its parent, so it goes by its own question.
                apart = {f"{session_id}:{agent}" for agent in agents if agent}
                for trace in traces:
                    trace.family = None if trace.trace_id in apart else family
                yield session_id, traces


class _Session:
    def __init__(self, session_id: str, path: str) -> None:
        self._id, self._path = session_id, path
        self.threads: dict[str | None, Thread] = {}
        self._main = self._thread(None)
        # Early versions write subagents into the session's file with no id. Each is named by its first line.
        self._inline_agents: dict[str | None, str] = {}
        self._latest_agent: str | None = None
        self._side_call: dict[str, Any] = {}

    def take_linear(self, files: list[SourceFile], agents: list[str | None], sampled: set[str], sink: Sink) -> bool:
        """Read all the files the quick way, or none. Each must hold an agent, and replies, of its own."""
        read, replies = [Linear(agent is not None) for agent in agents], set(sampled)
        if len(set(agents)) < len(agents) or _SIDE_CALLS in agents:
            return False
        for file, whole in zip(files, read, strict=True):
            if not whole.read(file, sink.record_limit) or not replies.isdisjoint(whole.reply_ids):
                return False
            replies |= whole.reply_ids
        for file, agent, whole in zip(files, agents, read, strict=True):
            sink.counts[file.path].add(whole.counts)
            self._thread(agent).take(file.path, whole)
        return True

    def read(self, file: SourceFile, agent: str | None, sink: Sink) -> None:
        for record in sink.records(file):
            with record as line:
                kind = line["type"]
                if agent == _SIDE_CALLS:
                    self._read_side_call(record)
                elif is_queue_line(line):
                    self._thread(agent).queue.read(record)
                elif kind in ("user", "assistant", *requests.RECORD_TYPES) or line.keys() >= {"uuid", "parentUuid"}:
                    self._thread(agent or self._agent_of(line)).read(record)
                else:
                    record.skip(f"not a message: {kind!s:.60}")

    def read_meta(self, meta: SourceFile, agent: str | None, sink: Sink) -> None:
        for record in sink.document(meta):
            with record as logged:
                dumps(logged)
                self._thread(agent).extra |= logged

    def _thread(self, agent: str | None) -> Thread:
        if agent not in self.threads:
            trace_id, name = (f"{self._id}:{agent}", "subagent") if agent else (self._id, "main")
            self.threads[agent] = Thread(Trace(trace_id=trace_id, agent=name, path=self._path))
        return self.threads[agent]

    def _agent_of(self, line: dict[str, Any]) -> str | None:
        if not line.get("isSidechain") and line["type"] not in requests.RECORD_TYPES:
            return None
        if line.get("agentId") or not line.get("isSidechain"):
            return identifier(line.get("agentId"), "`agentId`")
        uuid, parent = identifier(line["uuid"], "`uuid`"), line.get("parentUuid") or line.get("logicalParentUuid")
        known = self._inline_agents.get(parent, self._latest_agent) if parent else None
        self._latest_agent = self._inline_agents[uuid] = known or str(uuid)
        return self._latest_agent

    def _read_side_call(self, record: Record) -> None:
        line = record.value
        logged = line.get("attachment") or {}
        if "sent" in logged:
            self._side_call = {"model": logged["sent"].get("model"), "time": epoch_seconds(line.get("timestamp"))}
        elif "came" in logged:
            call = to_call(self._side_call.get("model"), logged["came"])
            call.started_at, call.extra = self._side_call.get("time"), dumps({"source": logged.get("source")})
            self._main.side_calls[expect(line["uuid"], str, "`uuid`")] = call
        else:
            record.skip(f"not part of the conversation: {line['type']!s:.60}")

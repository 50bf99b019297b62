"""Groups the files of related sessions, and stores each session as a run with one episode."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from typing import NamedTuple, TypeVar

import msgspec

from tracemill.adapters.base import Adapter, Recognised, Unit
from tracemill.adapters.records import Record
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Episode, Run, Trace
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps, loads
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head
from tracemill.reading.listing import Listing

# Among files that may repeat one another: for each reply, the id of the first trace that held it.
Authors = dict[Hashable, str]
Item = TypeVar("Item")


class Origin(msgspec.Struct):
    """What the start of a file says of its relatives. It is cached as the file's `details`."""

    # Files that share one of these are read together, the earliest first.
    ids: list[str] = []
    started: float = 0.0


class AgentTrace(NamedTuple):
    """The trace of a main agent or a subagent."""

    trace: Trace
    # For a subagent, the `logged_id` of the trace that started it.
    parent: str | None = None


def session_adapter(
    name: str,
    keys: Set[str],
    origin_of: Callable[[Head], Origin | None],
    read_file: Callable[[SourceFile, Sink, Authors | None], Iterable[AgentTrace]],
) -> Adapter:
    """Returns the adapter for a format that keeps each session, fork and subagent in a file of its own.

    `origin_of` returns None for a file of another format. `read_file` is given no authors if its file has no relatives.
    """

    def recognise(head: Head) -> Recognised | None:
        origin = origin_of(head)
        return None if origin is None else Recognised("session", msgspec.json.encode(origin).decode())

    def read(unit: Unit, sink: Sink) -> None:
        sessions: Iterable[list[Trace]]
        if len(unit.files) == 1:
            # One file may be a long list of sessions, so each is stored as soon as it is read.
            sessions = ([agent.trace] for agent in read_files(unit, sink, None))
        else:
            sessions = _gather_sessions(read_files(unit, sink, {}))
        for traces in sessions:
            store_session(sink, name, traces[0].trace_id, traces)

    def read_files(unit: Unit, sink: Sink, authors: Authors | None) -> Iterator[AgentTrace]:
        for file in unit.files:
            for agent in read_file(file, sink, authors):
                if agent.parent:
                    # A subagent may be read without its parent, so its split goes by its own question.
                    agent.trace.family = None
                yield agent

    return Adapter(name=name, recognise=recognise, keys=keys, group=_group, read=read, default_kind="session")


def _group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit]:
    origins = {file.path: msgspec.json.decode(file.details or "{}", type=Origin) for file in files}
    for relatives in related(files, lambda file: [file.path, *origins[file.path].ids]):
        yield Unit(sorted(relatives, key=lambda file: (origins[file.path].started, file.path)))


def _gather_sessions(agents: Iterable[AgentTrace]) -> Iterable[list[Trace]]:
    """Returns each session's trace followed by its subagents'. Of copies of one trace, the longest stays."""
    longest: dict[str, AgentTrace] = {}
    for agent in agents:
        known = longest.get(agent.trace.trace_id)
        if known is None or len(agent.trace.messages) >= len(known.trace.messages):
            longest[agent.trace.trace_id] = agent
    sessions: dict[str, list[Trace]] = defaultdict(list)
    main_of: dict[str | None, Trace] = {}
    for trace, parent in longest.values():
        main = main_of.get(parent, trace) if parent else trace
        main_of[trace.logged_id] = main
        sessions[main.trace_id].append(trace)
    return sessions.values()


def related(items: Sequence[Item], ids_of: Callable[[Item], Sequence[str]]) -> list[list[Item]]:
    """Returns the sets of files or sessions that shared ids connect, by union-find. Each must have at least one id."""
    leaders: dict[str, str] = {}

    def leader(name: str) -> str:
        while (above := leaders.setdefault(name, name)) != name:
            leaders[name] = leaders[above]
            name = above
        return name

    named = [(item, ids_of(item)) for item in items]
    for _, (first, *rest) in named:
        for name in rest:
            leaders[leader(name)] = leader(first)
    found = defaultdict(list)
    for item, ids in named:
        found[leader(ids[0])].append(item)
    return list(found.values())


def texts_at(key: str, data: bytes) -> list[str]:
    """Returns the short values of a key in the start of a JSON file, which may be too large or too damaged to parse."""
    found = re.findall(rb'(?<!\\)"%s"\s*:\s*"?([\w.:+-]+)' % key.encode(), data)
    return [value.decode() for value in found]


def with_losses(records: Iterable[Record], file: SourceFile, sink: Sink) -> Iterator[tuple[Record, bool]]:
    """Yields each record, and whether the one before it was rejected. Damage ahead of the first does not count."""
    counts = sink.counts[file.path]
    rejected = None
    for record in records:
        follows_loss = rejected is not None and counts.rejected > rejected
        rejected = counts.rejected
        yield record, follows_loss


def task_of(prompt: str | None) -> str | None:
    """Returns the `task` column of a session that opens with this prompt."""
    return dumps({"type": "Task", "data": {"prompt": prompt}}) if prompt else None


def prompt_key(task: str | None) -> str | None:
    """Returns an id for a task of `task_of`. As a `family`, it keeps the sessions with that prompt in one split."""
    return stable_id(_prompt_of(task)) if task else None


def _prompt_of(task: str | None) -> str | None:
    return loads(task)["data"]["prompt"] if task else None


def store_session(sink: Sink, format_name: str, session_id: str, traces: list[Trace]) -> None:
    """Stores a session as a run with one episode. Both take their path and task from the first trace."""
    first = traces[0]
    model = next((trace.model for trace in traces if trace.model), None)
    prompt = _prompt_of(first.task)
    sink.run(Run(run_id=session_id, format=format_name, name=session_id, path=first.path, model=model, task=prompt))
    sink.episode(
        Episode(
            run_id=session_id,
            episode_id=session_id,
            task_key=prompt_key(first.task),
            task=first.task,
            path=first.path,
            line=first.line,
            traces=traces,
        )
    )

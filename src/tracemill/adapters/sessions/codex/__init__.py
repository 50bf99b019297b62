"""Codex CLI rollouts: one file for each thread, which is a session, a fork or a subagent."""

from collections.abc import Iterator, Sequence

from tracemill.adapters.base import Adapter, Unit
from tracemill.adapters.codex_header import NAME, header_of, recognise
from tracemill.adapters.sessions.codex.lineage import read_sessions
from tracemill.adapters.sessions.sessions import related, store_session
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Trace
from tracemill.reading.files import SourceFile
from tracemill.reading.listing import Listing


def group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit]:
    """A unit is a thread with its forks and subagents, which copy its history or point into it."""
    return map(Unit, related(files, lambda file: header_of(file).ids))


def read(unit: Unit, sink: Sink) -> None:
    for session, traces in read_sessions(unit.files, sink):
        store_session(sink, NAME, session, traces)


def read_traces(files: Sequence[SourceFile], sink: Sink) -> Iterator[Trace]:
    for _, traces in read_sessions(files, sink):
        yield from traces


ADAPTER = Adapter(
    name=NAME,
    recognise=recognise,
    keys={"payload", "timestamp", "record_type"},
    group=group,
    read=read,
    read_traces=read_traces,
)

"""Codex CLI rollouts: one file for each thread, which is a session, a fork or a subagent.

This module reads a family of threads, parents first. `rollout` reads the lines of one, `items` turns their payloads
into messages, and `history` follows the thread's context. `adapters.codex_header` tells how the files are related.

Consecutive model items are one reply. A compaction starts a branch from `replacement_history`, and `thread_rolled_back`
withdraws turns. Usage is `token_usage_record`, or else each `token_count` that moves the total.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from tracemill.adapters.base import Adapter, Unit
from tracemill.adapters.codex_header import NAME, Header, header_of, recognise
from tracemill.adapters.sessions.codex.rollout import Inheritance, Rollout
from tracemill.adapters.sessions.files import related, store_session
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Trace
from tracemill.reading.files import SourceFile
from tracemill.reading.listing import Listing


def group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit]:
    """Groups a thread with its forks and subagents, which copy its history or point into it."""
    return map(Unit, related(files, lambda file: header_of(file).ids))


def read(unit: Unit, sink: Sink) -> None:
    for session_id, traces in _read_sessions(unit.files, sink):
        store_session(sink, NAME, session_id, traces)


def read_traces(files: Sequence[SourceFile], sink: Sink) -> Iterator[Trace]:
    """Yields each session's main trace, then its subagents'."""
    for _, traces in _read_sessions(files, sink):
        yield from traces


def _read_sessions(files: Sequence[SourceFile], sink: Sink) -> Iterator[tuple[str, list[Trace]]]:
    """Yields each session's id and traces. A fork is a session; a subagent is part of one."""
    threads = [(header_of(file), file) for file in files]
    headers = {header.thread: header for header, _ in threads}
    threads.sort(key=lambda pair: (len(_ancestry(pair[0], headers)), pair[0].thread))
    inheritance = Inheritance(authors={} if any(header.replays for header in headers.values()) else None)
    by_session = defaultdict(list)
    for header, file in threads:
        by_session[_session_of(header, headers)].append((header, file))
        if header.base:
            parent, end = header.base
            inheritance.fork_points.setdefault(parent, []).append(end)
    families: dict[str, str] = {}
    for session_id, members in by_session.items():
        traces: dict[str, Trace] = {}
        for header, file in members:
            trace = Rollout(header, inheritance).read(file, sink)
            if header.subagent:
                # It may be read without its parent, so its split goes by its own first question.
                trace.family = None
            else:
                # The first thread of a family that is read names it, by its first prompt, whether copied or not.
                root = _ancestry(header, headers)[-1]
                trace.family = families.setdefault(root, trace.family or root)
            # A thread may lie in two folders, one copy older than the other.
            traces[header.thread] = max(trace, traces.get(header.thread, trace), key=_length)
        if found := [trace for trace in traces.values() if _length(trace)]:
            yield session_id, found


def _length(trace: Trace) -> int:
    return len(trace.messages) + len(trace.calls)


def _ancestry(header: Header, headers: Mapping[str, Header]) -> list[str]:
    """Returns the thread and those above it, as far as the headers at hand name them."""
    threads = {header.thread: None}
    while (parent := header.parent) and parent not in threads:
        threads[parent] = None
        # Of a thread that is absent, a subagent still knows the session.
        header = headers.get(parent) or Header(parent, session=header.session)
    return list(threads)


def _session_of(header: Header, headers: Mapping[str, Header]) -> str:
    """Returns the nearest thread, at or above this one, that is no subagent."""
    if header.session:
        return header.session
    ancestry = _ancestry(header, headers)
    return next((name for name in ancestry if name not in headers or not headers[name].subagent), ancestry[-1])


ADAPTER = Adapter(
    name=NAME,
    recognise=recognise,
    keys={"payload", "timestamp", "record_type"},
    group=group,
    read=read,
    read_traces=read_traces,
)

"""Read a family of threads, parents first, and gather each session's traces."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from tracemill.adapters.codex_header import Header, header_of
from tracemill.adapters.sessions.codex.rollout import Inheritance, Rollout
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Trace
from tracemill.reading.files import SourceFile


def read_sessions(files: Sequence[SourceFile], sink: Sink) -> Iterator[tuple[str, list[Trace]]]:
    """Each session's id and traces, one session at a time. A fork is a session; a subagent is part of one."""
    threads = [(header_of(file), file) for file in files]
    headers = {header.thread: header for header, _ in threads}
    inheritance = Inheritance(authors={} if any(header.replays for header in headers.values()) else None)
    by_session = defaultdict(list)
    for header, file in sorted(threads, key=lambda pair: (len(_ancestry(pair[0], headers)), pair[0].thread)):
        by_session[_session_of(header, headers)].append((header, file))
        if header.base:
            inheritance.wanted.setdefault(header.base[0], []).append(header.base[1])
    families: dict[str, str] = {}
    for session, members in by_session.items():
        traces: dict[str, Trace] = {}
        for header, file in members:
            trace = Rollout(header, inheritance).read(file, sink)
            if header.subagent:
                # It may be read without its parent, so it goes by its own first question.
                trace.family = None
            else:
                # The first thread of a family that is read names it, by its first prompt, whether copied or not.
                root = _ancestry(header, headers)[-1]
                trace.family = families.setdefault(root, trace.family or root)
            # A thread may lie in two folders, one copy older than the other.
            traces[header.thread] = max(trace, traces.get(header.thread, trace), key=_length)
        if found := [trace for trace in traces.values() if trace.messages or trace.calls]:
            yield session, found


def _length(trace: Trace) -> int:
    return len(trace.messages) + len(trace.calls)


def _ancestry(header: Header, headers: Mapping[str, Header]) -> list[str]:
    """The thread and those above it, as far as the headers at hand name them."""
    line = {header.thread: None}
    while (parent := header.parent) and parent not in line:
        line[parent] = None
        # Of a thread that is absent, a subagent still knows the session.
        header = headers.get(parent) or Header(parent, session=header.session)
    return list(line)


def _session_of(header: Header, headers: Mapping[str, Header]) -> str:
    if header.session:
        return header.session
    ancestry = _ancestry(header, headers)
    return next((name for name in ancestry if name not in headers or not headers[name].subagent), ancestry[-1])

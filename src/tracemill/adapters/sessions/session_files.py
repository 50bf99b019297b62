"""The adapter for a format that keeps a file for each session, and whose forks and subagents are files too."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set

import msgspec

from tracemill.adapters.base import Adapter, Unit
from tracemill.adapters.records import Record
from tracemill.adapters.sessions.sessions import related, store_session
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Trace
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head
from tracemill.reading.listing import Listing

Authors = dict[Hashable, str] | None


class Origin(msgspec.Struct):
    """What the start of a file says of its relatives. It is cached as the file's `kind`."""

    # Files that share one of these are read together, the earliest first.
    ids: list[str] = []
    started: float = 0.0


def session_adapter(
    name: str,
    keys: Set[str],
    origin_of: Callable[[Head], Origin | None],
    read_file: Callable[[SourceFile, Sink, Authors], Iterable[tuple[Trace, str | None]]],
) -> Adapter:
    """`read_file` gives each session's trace and, for a subagent, the `logged_id` of the session that started it."""

    def recognise(head: Head) -> str | None:
        origin = origin_of(head)
        return None if origin is None else msgspec.json.encode(origin).decode()

    def read(unit: Unit, sink: Sink) -> None:
        authors: Authors = {} if len(unit.files) > 1 else None
        found = (_apart(*each) for file in unit.files for each in read_file(file, sink, authors))
        for traces in _sessions(found) if len(unit.files) > 1 else ([trace] for trace, _ in found):
            store_session(sink, name, traces[0].trace_id, traces)

    return Adapter(name=name, recognise=recognise, keys=keys, group=_group, read=read, default_kind="{}")


def after_losses(records: Iterable[Record], file: SourceFile, sink: Sink) -> Iterator[tuple[Record, bool]]:
    """Each record, and whether the one before it was rejected. Damage ahead of the first record does not count."""
    counts, known = sink.counts[file.path], None
    for record in records:
        lost, known = known is not None and counts.rejected > known, counts.rejected
        yield record, lost


def texts_at(key: str, data: bytes) -> list[str]:
    """The short values of a key in the start of a JSON file, which may be too large or too damaged to parse."""
    found = re.findall(rb'(?<!\\)"%s"\s*:\s*"?([\w.:+-]+)' % key.encode(), data)
    return [value.decode() for value in found]


def _apart(trace: Trace, parent: str | None) -> tuple[Trace, str | None]:
    """Takes a subagent out of any family. It may be read without its parent, so it goes by its own question."""
    if parent:
        trace.family = None
    return trace, parent


def _origin(file: SourceFile) -> Origin:
    return msgspec.json.decode(file.kind or "{}", type=Origin)


def _group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit]:
    for relatives in related(files, lambda file: [file.path, *_origin(file).ids]):
        yield Unit(sorted(relatives, key=lambda file: (_origin(file).started, file.path)))


def _sessions(found: Iterable[tuple[Trace, str | None]]) -> Iterable[list[Trace]]:
    """Each session's trace, then its subagents'. Of copies of one trace, the longest stays."""
    traces: dict[str, tuple[Trace, str | None]] = {}
    for trace, parent in found:
        if trace.trace_id not in traces or len(trace.messages) >= len(traces[trace.trace_id][0].messages):
            traces[trace.trace_id] = trace, parent
    sessions: dict[str, list[Trace]] = defaultdict(list)
    tops: dict[str | None, Trace] = {}
    for trace, parent in traces.values():
        top = tops.get(parent, trace) if parent else trace
        tops[trace.logged_id] = top
        sessions[top.trace_id].append(trace)
    return sessions.values()

"""Reads the files of a tracing tool, and hands their spans to `SpanCalls`.

`span_adapter` makes an adapter from a function that reads one tool's records as `Span`s.
"""

import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import closing
from typing import Any

from tracemill.adapters.base import Adapter, Recognised, Unit
from tracemill.adapters.calls.spans import Span, SpanCalls, span_time
from tracemill.adapters.records import cause_of, is_bad_data, objects_in
from tracemill.adapters.sink import Sink
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Run
from tracemill.model.fields import expect
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps, finite
from tracemill.reading import nested_lists
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head
from tracemill.reading.json_array import IsRecord
from tracemill.reading.listing import Listing
from tracemill.reading.token_json import Decoded

# Spans are written as they end, or in no order. This many bytes of them wait to be sorted.
MAX_WAITING_BYTES = 32 << 20
_START = re.compile(rb'"(?:startTime|start_time)\w*"\s*:\s*"?([\w.:+-]+)')

ReadSpans = Callable[[dict[str, Any]], Iterable[Span]]


def span_adapter(
    name: str,
    keys: Set[str],
    is_mine: Callable[[Head], bool],
    is_record: IsRecord,
    read_spans: ReadSpans,
    lists: Set[str],
) -> Adapter:
    """Returns the adapter for a tracing tool's files. `lists` are the keys under which an export lists its spans.

    A folder is a run, and its files are read together, since a trace or a conversation may lie in several.
    """

    def recognise(head: Head) -> Recognised | None:
        if not is_mine(head):
            return None
        starts = (span_time(start.decode()) for start in set(_START.findall(head.data)))
        return Recognised("spans", str(min(filter(None, starts), default=0.0)))

    def read(unit: Unit, sink: Sink) -> None:
        run = folder_run(name, unit.file)
        # A held-out call must not go on a conversation that is trained.
        for split in dict.fromkeys(file.held_out for file in unit.files):
            read_together([file for file in unit.files if file.held_out == split], SpanCalls(run, sink), sink)

    def read_together(files: Sequence[SourceFile], calls: SpanCalls, sink: Sink) -> None:
        for file in files:
            if nested_lists.opens_long_document(file, lists, _has_start):
                entries = nested_lists.entries(file, sink.record_limit, lists, _has_start)
                for line, span in _in_order(_spans_of(entries, read_spans, file, sink)):
                    with (record := sink.record(file, line, b"")):
                        record.raw = dumps(span.logged).encode()
                        calls.add([span], record, file)
                    calls.drain(MAX_WAITING_BYTES)
                continue
            for record in objects_in(file, sink, is_record):
                with record as logged:
                    calls.add(list(read_spans(logged)), record, file)
                calls.drain(MAX_WAITING_BYTES)
        calls.close()

    return Adapter(name=name, recognise=recognise, keys=keys, group=by_folder, read=read, default_kind="spans")


def _has_start(value: dict[str, Any]) -> bool:
    return any(key.startswith(("startTime", "start_time")) for key in value)


def _spans_of(
    entries: Iterable[Decoded], read_spans: ReadSpans, file: SourceFile, sink: Sink
) -> Iterator[tuple[int, Span]]:
    """Yields each span of a long document's entries with its line, and rejects the entries that cannot be read."""
    for frame, value, surrogates in entries:
        sink.counts[file.path].lone_surrogates += surrogates
        try:
            if frame.fault:
                raise BadRecord(frame.fault)
            spans = list(read_spans(expect(value, dict, "a span")))
        except Exception as error:
            if not is_bad_data(error):
                raise
            sink.record(file, frame.line, frame.raw).reject(cause_of(error))
        else:
            yield from ((frame.line, span) for span in spans)


def _in_order(spans: Iterable[tuple[int, Span]]) -> Iterator[tuple[int, Span]]:
    """Sorts spans on disk: trace by trace, as those began, and each trace by time.

    An export lists the spans of each library apart, so a call and the spans around it may lie far from each other.
    """
    # Python can be built without it, and nothing else needs it.
    import sqlite3

    rows = ((span.trace, span.start, line, pickle.dumps(span)) for line, span in spans)
    order = "min(start) OVER (PARTITION BY trace), trace, start, rowid"
    try:
        # With no name, the database is a temporary file that no one else can open.
        with closing(sqlite3.connect("")) as scratch:
            scratch.execute("CREATE TABLE spans (trace, start, line, span)")
            scratch.executemany("INSERT INTO spans VALUES (?, ?, ?, ?)", rows)
            for row in scratch.execute(f"SELECT rowid FROM spans ORDER BY {order}"):
                line, span = scratch.execute("SELECT line, span FROM spans WHERE rowid = ?", row).fetchone()
                yield line, pickle.loads(span)
    except sqlite3.OperationalError as error:
        raise OSError(f"spans cannot be sorted on disk ({error}). Set TMPDIR to a folder with room") from error


def by_folder(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit]:
    """Yields a unit for each folder, with its files in order of the time that `recognise` put in their `details`."""
    folders = defaultdict(list)
    for file in files:
        folders[file.folder].append(file)
    return (Unit(sorted(found, key=lambda file: finite(file.details) or 0.0)) for found in folders.values())


def folder_run(format_name: str, file: SourceFile) -> Run:
    """Returns the run that stands for a file's folder."""
    folder = file.folder
    return Run(run_id=stable_id(format_name, folder), format=format_name, name=folder.rpartition("/")[2], path=folder)

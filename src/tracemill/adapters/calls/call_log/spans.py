"""The adapter for the files of a tracing tool, given a way to find the spans in a record."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any

from tracemill.adapters.base import Adapter, Unit
from tracemill.adapters.calls.call_log.span_calls import Span, SpanCalls
from tracemill.adapters.iso_times import epoch_seconds
from tracemill.adapters.records import objects_in
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Run
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import finite
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head
from tracemill.reading.json_array import IsRecord
from tracemill.reading.listing import Listing

# Spans are written as they end, or in no order. This many bytes of them wait to be sorted.
MAX_WAITING_BYTES = 32 << 20
_START = re.compile(rb'"(?:startTime|start_time)\w*"\s*:\s*"?([\w.:+-]+)')


def span_adapter(
    name: str,
    keys: Set[str],
    is_mine: Callable[[Head], bool],
    is_record: IsRecord,
    read_spans: Callable[[dict[str, Any]], Iterable[Span]],
) -> Adapter:
    """A folder is a run, and its files are read together, since a trace or a conversation may lie in several."""

    def recognise(head: Head) -> str | None:
        """The file's kind is the time at which it begins."""
        starts = (seconds(start.decode()) for start in _START.findall(head.data))
        return str(min(filter(None, starts), default=0.0)) if is_mine(head) else None

    def read(unit: Unit, sink: Sink) -> None:
        calls = SpanCalls(folder_run(name, unit.file), sink)
        for file in unit.files:
            for record in objects_in(file, sink, is_record):
                with record as logged:
                    calls.add(list(read_spans(logged)), record, file)
                calls.drain(MAX_WAITING_BYTES)
        calls.drain(-1)
        calls.conversations.close_all()

    return Adapter(name=name, recognise=recognise, keys=keys, group=by_folder, read=read, default_kind="0")


def by_folder(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit]:
    """The files of each folder, in the order of the times that their kinds spell."""
    folders = defaultdict(list)
    for file in files:
        folders[file.folder].append(file)
    return (Unit(sorted(found, key=lambda file: finite(file.kind) or 0.0)) for found in folders.values())


def folder_run(format_name: str, file: SourceFile) -> Run:
    folder = file.folder
    return Run(run_id=stable_id(format_name, folder), format=format_name, name=folder.rpartition("/")[2], path=folder)


def seconds(logged: Any) -> float | None:
    """Since the epoch, from ISO 8601 or from a number in any unit down to nanoseconds."""
    if (number := finite(logged)) is None:
        return epoch_seconds(logged)
    return next((number / unit for unit in (1, 1e3, 1e6, 1e9) if 0 < number / unit < 1e11), None)

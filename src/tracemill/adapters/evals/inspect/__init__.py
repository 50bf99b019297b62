"""Inspect AI evaluation logs: `.eval` archives and `.json` documents."""

from tracemill.adapters.base import Adapter, Unit
from tracemill.adapters.evals.inspect import archive
from tracemill.adapters.evals.inspect.samples import Log
from tracemill.adapters.records import cause_of, is_bad_data
from tracemill.adapters.sink import Sink
from tracemill.errors import BadRecord
from tracemill.reading import long_document
from tracemill.reading.head import Head, top_level_keys

_HEADERS = (*archive.HEADERS, long_document.HEADER)


def recognise(head: Head) -> str | None:
    if head.data.startswith(archive.MAGIC):
        return "eval" if archive.is_log(head) else None
    is_like_log = b'"eval"' in head.data and head.opens_with_keys("eval", "created", "task", "task_id")
    return "json" if is_like_log and "eval" in top_level_keys(head.data, until="samples") else None


def read(unit: Unit, sink: Sink) -> None:
    file = unit.file
    is_archive = file.kind == "eval"
    entries = archive.entries(file, sink) if is_archive else long_document.entries(file, sink.record_limit, "samples")
    log = None
    for name, (frame, value, surrogates) in entries:
        if frame.fault:
            frame = frame._replace(fault=f"{name}: {frame.fault}")
        for record in sink.decoded(file, [(frame, value, surrogates)]):
            try:
                if name in _HEADERS and log is None:
                    log = Log(value, file, sink.record_limit)
                    sink.run(log.run)
                elif name in _HEADERS:
                    record.skip("an earlier form of the header")
                elif name == long_document.END:
                    record.skip(archive.SUMMARY)
                elif log is None:
                    raise BadRecord("the log's header is missing or damaged")
                else:
                    sink.episode(log.episode(value, record.line))
            except Exception as error:
                if not is_bad_data(error):
                    raise
                record.reject(f"{name}: {cause_of(error)}")


ADAPTER = Adapter(name="inspect", recognise=recognise, read=read, default_kind="json")

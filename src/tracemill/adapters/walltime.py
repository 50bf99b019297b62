"""Wall-time campaigns: folders of `walltime.csv` files."""

import csv
import re
from collections.abc import Iterator, Sequence

from tracemill.adapters.kit.base import Adapter, Skip, Unit
from tracemill.adapters.kit.records import Record
from tracemill.adapters.kit.sink import Sink
from tracemill.errors import BadRecord
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head
from tracemill.reading.listing import Listing
from tracemill.reading.spreadsheet import Layout, decode_line, find_layout, parse_number, spreadsheet_lines
from tracemill.schema.ids import stable_id
from tracemill.schema.tables import Run, Timing

_REQUIRED = {"scope", "wall_seconds"}
# An evaluation lies inside its generation, and a spreadsheet's total repeats the rows above it.
_NESTED_SCOPES = ("evaluation", "total")
_USUAL_NAME = "walltime.csv"
_MARKERS = ("/champion_history.json", "/prey/lineage.csv")


def recognise(head: Head) -> str | None:
    if head.file.name == _USUAL_NAME:
        return "timings"
    if head.file.path.endswith(_MARKERS):
        return "marker"
    if not head.records and b"wall" in head.data[:4096].lower():
        lines = head.data[:4096].splitlines()
        return "timings" if any(find_layout(decode_line(line), _REQUIRED) for line in lines) else None
    return None


def group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit | Skip]:
    timed = {file.folder for file in files if file.kind == "timings"}
    for file in files:
        folder = file.folder.removesuffix("/prey") if file.kind == "marker" else file.folder
        if file.kind == "marker" and folder in timed:
            yield Skip(file, "marks a wall-time run folder")
            continue
        timed.add(folder)
        seeds = re.findall(r"(?<=/)seed-(\d{1,18})(?=/)", file.location)
        is_main = file.name == _USUAL_NAME and listing.find(folder, _USUAL_NAME) is file
        path = folder if file.kind == "marker" or is_main else file.path
        yield Unit([file], {"path": path, "seed": int(seeds[-1]) if seeds else None})


def read(unit: Unit, sink: Sink) -> None:
    path = unit.context["path"]
    run_id = stable_id("walltime", path)
    sink.run(Run(run_id=run_id, format="walltime", name=path.rpartition("/")[2], path=path, seed=unit.context["seed"]))
    if unit.file.kind == "marker":
        return
    layout = None
    titles: list[Record] = []
    for line, raw, fault in spreadsheet_lines(unit.file, sink.record_limit):
        text = decode_line(raw)
        if not fault and "wall" in text.lower() and (header := find_layout(text, _REQUIRED)):
            layout = header
        elif fault or text.strip(' \t\r\n,;|"'):
            record = sink.record(unit.file, line, raw)
            if fault:
                record.reject(fault)
            elif layout is None and len(titles) < 50:
                titles.append(record)
            else:
                with record:
                    sink.timing(_timing(run_id, text, layout))
    for record in titles:
        if layout:
            record.skip("a title above the header")
        else:
            with record:
                _timing(run_id, "", None)


def _timing(run_id: str, text: str, layout: Layout | None) -> Timing:
    if layout is None:
        raise BadRecord("no header with the columns `scope` and `wall_seconds` comes before this row")
    try:
        cells = layout.cells(text)
    except csv.Error as error:
        raise BadRecord(f"not valid CSV: {error}") from None

    def whole(column: str, least: int) -> int | None:
        number = parse_number(cells.get(column, ""), layout)
        return int(number) if number is not None and number.is_integer() and least <= number < 2**31 else None

    seconds = parse_number(cells.get("wall_seconds", ""), layout)
    if seconds is None or seconds < 0:
        raise BadRecord(f"`wall_seconds` is {cells.get('wall_seconds', '')!r:.40}; write seconds from 0, as in 1234.5")
    if not (scope := cells.get("scope", "").lower()):
        raise BadRecord("`scope` is empty")
    return Timing(
        run_id=run_id,
        scope=scope,
        side=cells.get("side") or None,
        generation=whole("generation", 0),
        index=whole("index", 0),
        parallel_workers=whole("parallel_workers", 1),
        wall_seconds=seconds,
        nested=scope in _NESTED_SCOPES,
    )


ADAPTER = Adapter(name="walltime", recognise=recognise, group=group, read=read, default_kind="timings")

"""Reads wall-time campaigns, which are folders of `walltime.csv` files."""

import csv
import re
import unicodedata
from collections.abc import Iterator, Sequence
from enum import StrEnum

from tracemill.adapters.base import Adapter, Skip, Unit
from tracemill.adapters.records import Record
from tracemill.adapters.sink import Sink
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Run, Timing
from tracemill.model.ids import stable_id
from tracemill.reading.files import NotUtf8, SourceFile, decode
from tracemill.reading.head import Head
from tracemill.reading.listing import Listing
from tracemill.reading.spreadsheet import Layout, find_layout, parse_number, spreadsheet_lines

_REQUIRED = {"scope", "wall_seconds"}
# An evaluation lies inside its generation, and a program's `total` covers its other spans.
_NESTED_SCOPES = ("evaluation", "total")
_SUMMARY_LABEL = re.compile(r"(?i:((grand|sub)[ -]?)?(totals?|sum|average))\s*:?|.+ Total")
_MOST_TITLES = 50
_NO_HEADER = "no header with the columns `scope` and `wall_seconds` comes before this row"
_USUAL_NAME = "walltime.csv"
_MARKERS = ("/champion_history.json", "/prey/lineage.csv")


class _Kind(StrEnum):
    TIMINGS = "timings"
    # A file that shows its folder to be a run, although it holds no timings.
    MARKER = "marker"


def recognise(head: Head) -> str | None:
    if head.file.name == _USUAL_NAME:
        return _Kind.TIMINGS
    if head.file.path.endswith(_MARKERS):
        return _Kind.MARKER
    if not head.records and b"wall" in head.data[:4096].lower():
        lines = head.data[:4096].splitlines()
        return _Kind.TIMINGS if any(find_layout(line.decode(errors="replace"), _REQUIRED) for line in lines) else None
    return None


def group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit | Skip]:
    """Yields a unit for each file of timings, and for each run folder that has a marker and no such file."""
    marked = {file.folder.removesuffix("/prey") for file in files if file.kind == _Kind.MARKER}
    timed = {file.folder for file in files if file.kind == _Kind.TIMINGS}
    for file in files:
        folder = file.folder.removesuffix("/prey") if file.kind == _Kind.MARKER else file.folder
        if file.kind == _Kind.MARKER and folder in timed:
            yield Skip(file, "marks a wall-time run folder")
            continue
        timed.add(folder)
        seeds = re.findall(r"(?<=/)seed-(\d{1,18})(?=/)", file.location)
        is_main = file.name == _USUAL_NAME and listing.find(folder, _USUAL_NAME) is file
        path = folder if file.kind == _Kind.MARKER or is_main else file.path
        yield Unit([file], {"path": path, "seed": int(seeds[-1]) if seeds else None, "marked": path in marked})


def read(unit: Unit, sink: Sink) -> None:
    """Stores a run and its timings. A file without a header is no run, unless a marker lies beside it."""
    path = unit.context["path"]
    run_id = stable_id("walltime", path)
    has_header = unit.file.kind == _Kind.TIMINGS and _store_timings(unit.file, run_id, sink)
    if has_header or unit.context["marked"]:
        name = path.rpartition("/")[2]
        sink.run(Run(run_id=run_id, format="walltime", name=name, path=path, seed=unit.context["seed"]))


def _store_timings(file: SourceFile, run_id: str, sink: Sink) -> bool:
    """Stores the rows of a CSV file, and returns whether it has a header."""
    layout = None
    # The lines above the first header. They are titles if a header comes, and bad rows if none does.
    titles: list[Record] = []
    for line, raw, fault in spreadsheet_lines(file, sink.record_limit):
        try:
            text = "" if fault else decode(raw)
        except NotUtf8 as error:
            text, fault = "", str(error)
        if not fault and "wall" in text.lower() and (header := find_layout(text, _REQUIRED)):
            layout = header
        elif fault or text.strip(' \t\r\n,;|"'):
            record = sink.record(file, line, raw)
            if fault:
                record.reject(fault)
            elif layout is None and len(titles) < _MOST_TITLES:
                titles.append(record)
            else:
                with record:
                    cells = _cells(text, layout)
                    if _is_summary(cells):
                        record.skip("a spreadsheet's total of other rows")
                    elif layout:
                        sink.timing(_timing(run_id, cells, layout))
    for record in titles:
        if layout:
            record.skip("a title above the header")
        else:
            record.reject(_NO_HEADER)
    return layout is not None


def _cells(text: str, layout: Layout | None) -> dict[str, str]:
    """Returns the cells of a row by column name."""
    if layout is None:
        raise BadRecord(_NO_HEADER)
    try:
        return layout.cells(text)
    except csv.Error as error:
        raise BadRecord(f"not valid CSV: {error}") from None


def _is_summary(cells: dict[str, str]) -> bool:
    """Tells whether a spreadsheet added the row. Its label is in the first cell that holds anything."""
    label = next(filter(None, cells.values()), "")
    if cells.get("scope") not in (None, "", label):
        return False
    # The recorder writes six decimals, and a span that a program calls `total` was measured.
    is_measured = label.islower() and re.fullmatch(r"\d+\.\d{6}", cells.get("wall_seconds", ""))
    return bool(_SUMMARY_LABEL.fullmatch(label)) and not is_measured


def _timing(run_id: str, cells: dict[str, str], layout: Layout) -> Timing:
    """Reads one row."""

    def whole(column: str, least: int) -> int | None:
        number = parse_number(cells.get(column, ""), layout)
        return int(number) if number is not None and number.is_integer() and least <= number < 2**31 else None

    seconds = parse_number(cells.get("wall_seconds", ""), layout)
    if seconds is None or seconds < 0:
        raise BadRecord(f"`wall_seconds` is {cells.get('wall_seconds', '')!r:.40}; write seconds from 0, as in 1234.5")
    if not (scope := unicodedata.normalize("NFKC", cells.get("scope", "")).lower()):
        raise BadRecord("`scope` is empty")
    return Timing(
        run_id=run_id,
        scope=scope,
        side=unicodedata.normalize("NFC", cells.get("side", "")) or None,
        generation=whole("generation", 0),
        index=whole("index", 0),
        parallel_workers=whole("parallel_workers", 1),
        started_at=parse_number(cells.get("started_at", ""), layout),
        wall_seconds=seconds,
        nested=scope in _NESTED_SCOPES,
    )


ADAPTER = Adapter(name="walltime", recognise=recognise, group=group, read=read, default_kind=_Kind.TIMINGS)

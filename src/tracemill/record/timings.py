"""Appends rows to walltime.csv, so that a row torn by a kill cannot pass for a whole one."""

import csv
import io
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from tracemill.errors import TracemillError
from tracemill.record import arguments

# A file that was begun with only these columns keeps them.
_COLUMNS_WITHOUT_START = b"scope,side,generation,index,parallel_workers,wall_seconds"
_HEADER = _COLUMNS_WITHOUT_START + b",started_at\r\n"
_WHOLE_ROW = re.compile(rb"(\.\d{6},?|started_at|[\r#])\Z")
# No number holds this, so a row that does is rejected.
_UNFINISHED = b"#"


class Span(NamedTuple):
    """What was timed: the columns of a row before its seconds."""

    scope: str
    side: str | None
    generation: int | None
    # The column `index`, which a tuple cannot have as a name.
    member: int | None
    parallel_workers: int | None


def checked_span(scope: Any, side: Any, generation: Any, index: Any, parallel_workers: Any) -> Span:
    """Checks the arguments of `timed` or `timed_batch`."""
    return Span(
        arguments.cell("scope", scope),
        None if side is None else arguments.cell("side", side),
        None if generation is None else arguments.whole("generation", generation, 0),
        None if index is None else arguments.whole("index", index, 0),
        None if parallel_workers is None else arguments.whole("parallel_workers", parallel_workers, 1),
    )


def append_timings(path: Path, spans: Iterable[tuple[Span, float, float | None]]) -> None:
    """Appends a row for each span, its seconds and its start, if that is known. The file must be locked."""
    with open(path, "a+b") as file:
        opening, has_starts = _before_next_row(file, path)
        text = io.StringIO()
        for span, seconds, started_at in spans:
            start_cell = ["" if started_at is None else f"{started_at:.6f}"] if has_starts else []
            csv.writer(text).writerow([*span, f"{seconds:.6f}", *start_cell])
        rows = text.getvalue().encode()
        file.write(opening)
        start = file.seek(0, os.SEEK_END)
        # A row cut off inside 12.345678 would read as 12.3. So its place is filled first, and then written over.
        file.write(_UNFINISHED * len(rows))
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(rows)


def _before_next_row(file: io.BufferedRandom, path: Path) -> tuple[bytes, bool]:
    """Returns what must precede a new row, and whether the file has a column for starts.

    That is the missing part of the header, or the end of a torn row.
    """
    file.seek(0)
    first = file.read(2 * len(_HEADER)).removeprefix(b"\xef\xbb\xbf")
    if _HEADER.startswith(first):
        return _HEADER[len(first) :], True
    header = first.splitlines()[0]
    if header not in (_HEADER.rstrip(), _COLUMNS_WITHOUT_START):
        raise TracemillError(f"{path} does not start with the header {_HEADER.decode().rstrip()}. Rename the file.")
    has_starts = header != _COLUMNS_WITHOUT_START
    file.seek(-16, os.SEEK_END)
    last = file.read()
    if last.endswith(b"\n"):
        return b"", has_starts
    ending = b"\n" if last.endswith(b"\r") else b"\r\n"
    return ending if _WHOLE_ROW.search(last) else _UNFINISHED + ending, has_starts

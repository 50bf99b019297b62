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

_HEADER = b"scope,side,generation,index,parallel_workers,wall_seconds\r\n"
_WHOLE_ROW = re.compile(rb"(\.\d{6}|wall_seconds|[\r#])\Z")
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


def append_timings(path: Path, spans: Iterable[tuple[Span, float]]) -> None:
    """Appends a row for each span and its seconds. The folder must be locked."""
    text = io.StringIO()
    csv.writer(text).writerows((*span, f"{seconds:.6f}") for span, seconds in spans)
    rows = text.getvalue().encode()
    with open(path, "a+b") as file:
        file.write(_before_next_row(file, path))
        start = file.seek(0, os.SEEK_END)
        # A row cut off inside 12.345678 would read as 12.3. So its place is filled first, and then written over.
        file.write(_UNFINISHED * len(rows))
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(rows)


def _before_next_row(file: io.BufferedRandom, path: Path) -> bytes:
    """Returns what must precede a new row: the missing part of the header, or the end of a torn row."""
    file.seek(0)
    first = file.read(2 * len(_HEADER))
    if _HEADER.startswith(first):
        return _HEADER[len(first) :]
    if first.splitlines()[0].removeprefix(b"\xef\xbb\xbf") != _HEADER.rstrip():
        raise TracemillError(f"{path} does not start with the header {_HEADER.decode().rstrip()}. Rename the file.")
    file.seek(-16, os.SEEK_END)
    last = file.read()
    if last.endswith(b"\n"):
        return b""
    ending = b"\n" if last.endswith(b"\r") else b"\r\n"
    return ending if _WHOLE_ROW.search(last) else _UNFINISHED + ending

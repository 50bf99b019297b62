"""Reads CSV as people and spreadsheets save it: with any usual separator, decimal commas, titles and loose headers."""

import csv
import math
import re
from collections.abc import Iterator, Set
from typing import NamedTuple

from tracemill.errors import BadRecord
from tracemill.reading import framing
from tracemill.reading.files import SourceFile

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
# A number with marks between its thousands, such as 1,234.5 or 1 234,5.
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?P<mark>[,. '’\xa0\u202f])\d{3}((?P=mark)\d{3})*(?P<rest>[.,]\d*)?")
_FULL_WIDTH = str.maketrans("０１２３４５６７８９．，－", "0123456789.,-")


class Layout(NamedTuple):
    """A file's separator, and the names of its columns in lower case with underscores."""

    separator: str
    columns: list[str]

    def cells(self, line: str) -> dict[str, str]:
        """Returns the cells of one line by column. Raises `BadRecord` if they do not fit."""
        if line.count('"') % 2:
            raise BadRecord("a quote is not closed; a cell cannot hold a line break")
        cells = _split(line, self.separator)
        if any(cells[len(self.columns) :]):
            raise BadRecord(f"the row has {len(cells)} cells, but the header has {len(self.columns)}")
        return dict(zip(self.columns, cells, strict=False))


def spreadsheet_lines(file: SourceFile, limit: int) -> Iterator[framing.Frame]:
    """Yields lines as `framing.lines` does, except that a lone CR also ends one."""
    added = 0
    for line, raw, fault in framing.lines(file, limit):
        pieces = [raw] if fault else raw.rstrip(b"\r\n").split(b"\r")
        for offset, piece in enumerate(pieces):
            yield framing.Frame(line + added + offset, piece, fault)
        added += len(pieces) - 1


def find_layout(line: str, required: Set[str]) -> Layout | None:
    """Returns the layout, if this line is a header with all the required columns."""
    for separator in ",;\t|":
        try:
            columns = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in _split(line, separator)]
        except csv.Error:
            continue
        if required <= set(columns):
            return Layout(separator, columns)
    return None


def parse_number(cell: str, layout: Layout) -> float | None:
    """Returns a cell's number. Returns None if it is not finite, or is ambiguous as "1,234" is among commas."""
    cell = cell.translate(_FULL_WIDTH)
    grouped = _GROUPED.fullmatch(cell)
    if grouped and (grouped["rest"] or cell.count(grouped["mark"]) > 1 or grouped["mark"] not in ",."):
        cell = cell.replace(grouped["mark"], "")
    elif grouped and grouped["mark"] == layout.separator:
        return None
    cell = cell.replace(",", ".").replace("\u2212", "-")
    return float(cell) if _NUMBER.fullmatch(cell) and math.isfinite(float(cell)) else None


def _split(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]

"""Finds the values under a table head that names a secret: in CSV, Markdown, HTML, SQL, and what programs print."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tracemill.release.redaction.buffer import Buffer, Span
from tracemill.release.redaction.candidates import Candidate
from tracemill.release.redaction.cues import names_a_secret

# Spares most texts and lines the closer look. In small letters, or in a script that has none.
_HEAD_WORD = re.compile(
    r"assw|p(?:ass|w|sk|in(?:[^a-z0-9_]|$))|secret|token|key|cred|auth|[\u0400-\u043f\u3000-\ubfff]"
)
_MAY_BE_HEAD = (
    rf"(?m)\n(?:[^\n={{]*(?:{_HEAD_WORD.pattern})[^\n={{]*$|[^\n]*(?:</?t[dhr]|insert into|\) *values)[^\n]*)"
)
# No head holds these: marks of code, a hash or a placeholder.
_CODE = re.compile(
    r"[={]|: |[,:(]\s*$|\w\(|\b(?:import|return|raise) |^ {4,}[^|│]+, |^\s+# |\.\s*$|^\s+(?:for|if|with) "
    r"|^#define |[0-9a-f]{12}"
)
_CODE_ROW = re.compile(r" = |^ {4,}\w+, |\s\*?\w+;\s*$")
_BARE_WORDS = re.compile(r"(?:\W*\d+[\t→:]|[+>-])?\w[\w\s-]*")
_MARKUP = re.compile(r"</?t[dhr]\b[^<>]*>|(?i:insert into \S+ ?\(|\) *values\b)")
# Separators or wide gaps divide a row, or else single spaces do.
_DIVIDERS = re.compile(r"[|│┃║,;\t]|  +"), re.compile(r"[\s|│┃║]+")
# An empty cell, a rule, the number of a row or a line, or the mark of a diff.
_NO_CELL = re.compile(r"[\W_]*+\d*+\W*+")
_LONGEST_LINE = 2000


class _Head(NamedTuple):
    """The head of a table: its number of cells, and which of them name a secret."""

    width: int
    # Counted from both sides, since a row may have a cell that its head lacks, or the other way round.
    columns: set[int]


def table_starts(buffer: Buffer, texts: list[int]) -> dict[int, int]:
    """Returns, for each of the texts that may hold a table of secrets, the offset of its first head."""
    heads: dict[int, int] = {}
    for start, end in buffer.places(_MAY_BE_HEAD, "lower", texts):
        text = buffer.text_at(start + 1)
        if text not in heads and _read_head(buffer.plain[start + 1 : end + 1][:_LONGEST_LINE].decode(errors="ignore")):
            heads[text] = start + 1
    return heads


def in_secret_columns(
    text: bytearray, offset: int, found: Sequence[Candidate], is_named: Callable[[str], bool] = names_a_secret
) -> Iterator[Span]:
    """Yields the candidates that stand under a head which `is_named` accepts. `text` lies at `offset` in the buffer."""
    starts = [candidate.start - offset for candidate in found]
    head, at = None, 0
    while starts and at <= starts[-1]:
        end = text.find(b"\n", at) + 1 or len(text)
        line = text[at : min(end, at + _LONGEST_LINE)].decode(errors="ignore")
        inside = found[bisect_left(starts, at) : bisect_left(starts, end)]
        at = end
        if head and (rows := _read_row(head, line)) is not None:
            named = {row[column] for row in rows for column in head.columns if -len(row) <= column < len(row)}
            for first, last, shape in inside:
                # A list of names looks like a table of one column.
                is_sure = head.width > 1 or shape != "plain"
                if is_sure and text[first - offset : last - offset].decode() in named:
                    yield Span(first, last, "secret", "in-column")
        elif not inside and _HEAD_WORD.search(line.lower()):
            head = _read_head(line, is_named)
        else:
            head = None


def _split_cells(line: str) -> list[list[str]]:
    """Splits a line into cells in two ways: at separators, and at every space."""
    line = _MARKUP.sub("|", line)
    ways = (divider.split(line) for divider in _DIVIDERS)
    return [[cell.strip(" \r\n\"'`()[]") for cell in cells if not _NO_CELL.fullmatch(cell)] for cells in ways]


def _read_head(line: str, is_named: Callable[[str], bool] = names_a_secret) -> _Head | None:
    """Reads a line as the head of a table. Returns None unless one of its cells names a secret."""
    if len(line) > 400 or (_CODE.search(line) and not _MARKUP.search(line)):
        return None
    cells, words = _split_cells(line)
    if len(cells) == 1 and 2 < len(words) <= 6 and _BARE_WORDS.fullmatch(line):
        cells = words
    named = [at for at, cell in enumerate(cells) if cell.count(" ") < 4 and is_named(cell)]
    # Alone on its line, `pass` is Python.
    if not named or line.strip() == "pass":
        return None
    return _Head(len(cells), {column for at in named for column in (at, at - len(cells))})


def _read_row(head: _Head, line: str) -> list[list[str]] | None:
    """Returns the ways to read a line as a row under the head, or None where the table ends."""
    ways = _split_cells(line)
    if not ways[0]:
        return [] if line.strip() else None
    ways.append([cell.strip(' "\r\n') for cell in line.split(",")])  # With its empty cells.
    rows = [cells for cells in ways if head.width / 2 - 1 <= len(cells) <= head.width + 2]
    return rows if rows and not _CODE_ROW.search(line) else None

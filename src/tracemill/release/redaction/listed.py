"""Find the strings that the user listed, whatever their case, Unicode form and kind of space, quote or dash."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate

import polars as pl

from tracemill.release.redaction.buffer import Buffer, Span
from tracemill.release.redaction.folding import INVISIBLE, UNIT, folded, folded_unit


class Listed:
    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = sorted(set(map(folded, entries)))
        self._cues = sorted({max(re.split("[ '-]", entry), key=len) for entry in self._entries})

    def find(self, buffer: Buffer) -> Iterator[Span]:
        if not self._entries:
            return
        # Folding is slow, so only the texts that hold the longest word of an entry are folded.
        roughly = pl.first().str.replace_all(f"[{INVISIBLE}]", "").str.normalize("NFKD").str.to_uppercase()
        cued = buffer.texts("raw").to_frame().select(roughly.str.contains_any(self._cues).arg_true()).to_series()
        bounds = list(map(buffer.bounds, cued))
        texts = [_Folded(buffer.raw[start:end].decode()) for start, end in bounds]
        # One search serves all texts and entries. One for each would take time in proportion to their product.
        together = Buffer([text.spelled for text in texts])
        for start, end, _ in together.occurrences(self._entries):
            offset, _ = together.bounds(at := together.text_at(start))
            first, last = texts[at].origin(start - offset), texts[at].origin(end - offset)
            if first is not None and last is not None:
                yield Span(bounds[at][0] + first, bounds[at][0] + last, "listed", "listed")


class _Folded:
    """A folded text, and the way back to the original. Offsets count bytes."""

    def __init__(self, text: str) -> None:
        units = list(UNIT.finditer(text))
        parts = [folded_unit(unit[0]).encode() for unit in units]
        self.spelled = b"".join(parts)
        self._starts = array("q", accumulate(map(len, parts), initial=0))
        self._origins = array("q", accumulate((len(unit[0].encode()) for unit in units), initial=0))
        self._is_ascii = bytes(bool(unit[1]) for unit in units)

    def origin(self, offset: int) -> int | None:
        """Returns None inside a letter. A match may begin or end anywhere in a run of ASCII."""
        at = bisect_right(self._starts, offset) - 1
        into = offset - self._starts[at]
        return self._origins[at] + into if not into or self._is_ascii[at] else None

"""Find the strings that the user listed, whatever their case, Unicode form and kind of space, quote or dash."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator

import polars as pl

from tracemill.redaction.buffer import Buffer, Span
from tracemill.text.folding import INVISIBLE, UNIT, folded, folded_unit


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
        for start, end in map(buffer.bounds, cued):
            for first, last in self._places(buffer.raw[start:end].decode()):
                yield Span(start + first, start + last, "listed", "listed")

    def _places(self, text: str) -> Iterator[tuple[int, int]]:
        """In bytes of the text. A match may begin or end inside a run of ASCII, but not inside a letter."""
        parts, starts, origins, runs = [], [0], [0], []
        for unit in UNIT.finditer(text):
            parts.append(folded_unit(unit[0]))
            starts.append(starts[-1] + len(parts[-1].encode()))
            origins.append(origins[-1] + len(unit[0].encode()))
            runs.append(bool(unit[1]))

        def origin(offset: int) -> int | None:
            at = bisect_right(starts, offset) - 1
            return origins[at] + offset - starts[at] if offset == starts[at] or runs[at] else None

        whole = "".join(parts)
        spelled = whole.encode()
        for entry in set(pl.Series([whole]).str.extract_many(self._entries, overlapping=True)[0]):
            for match in re.finditer(re.escape(entry.encode()), spelled):
                first, last = origin(match.start()), origin(match.end())
                if first is not None and last is not None:
                    yield first, last

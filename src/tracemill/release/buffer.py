"""Many texts joined into one, so that a search costs one call and not one for each."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

SEPARATOR = b"\n\x01\n"

_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")


class Span(NamedTuple):
    """Offsets count UTF-8 bytes."""

    start: int
    end: int
    kind: str
    rule: str


class Buffer:
    def __init__(self, texts: Sequence[bytes]) -> None:
        self.raw = SEPARATOR.join([b"", *texts, b""])
        self._starts = list(accumulate((len(text) + len(SEPARATOR) for text in texts), initial=len(SEPARATOR)))

    @cached_property
    def plain(self) -> bytes:
        """The same length, with blanks for what hides the start of a word: a spelled-out \\n, or a colour code."""
        codes = np.frombuffer(self.raw, np.uint8).copy()
        backslashes = np.flatnonzero(codes == ord("\\"))
        for letter, blank in (b"n\n", b"t ", b"r "):
            escapes = backslashes[codes[backslashes + 1] == letter]
            codes[escapes] = codes[escapes + 1] = blank
        # With NULs in it, the scanner would take the text for UTF-16.
        data = codes.tobytes().replace(b"\0", b" ")
        return _COLOUR.sub(lambda found: b" " * len(found[0]), data) if b"\x1b" in data else data

    @cached_property
    def _raw_series(self) -> pl.Series:
        return pl.Series([self.raw]).cast(pl.String)

    @cached_property
    def _plain_series(self) -> pl.Series:
        return pl.Series([self.plain]).cast(pl.String)

    def text_at(self, offset: int) -> int:
        """A separator belongs to the text before it."""
        return max(0, min(bisect_right(self._starts, offset), len(self._starts) - 1) - 1)

    def bounds(self, text: int) -> tuple[int, int]:
        return self._starts[text], self._starts[text + 1] - len(SEPARATOR)

    def matching(self, *expressions: str, as_logged: bool = False) -> list[int]:
        """The texts that hold a match of every expression. Each is tried only where the ones before it matched."""
        texts = self._raw_texts if as_logged else self._plain_texts
        found = pl.int_range(len(texts), eager=True)
        for expression in expressions:
            hits = texts.str.contains(expression)
            texts, found = texts.filter(hits), found.filter(hits)
        return found.to_list()

    @cached_property
    def _raw_texts(self) -> pl.Series:
        return self._texts(self.raw)

    @cached_property
    def _plain_texts(self) -> pl.Series:
        return self._texts(self.plain)

    def _texts(self, data: bytes) -> pl.Series:
        """Each with the line ends on either side of it, and not copied."""
        offsets = pa.py_buffer(np.array(self._starts, np.int64) - 1)
        return pl.Series(pa.LargeStringArray.from_buffers(len(self._starts) - 1, offsets, pa.py_buffer(data)))

    def places(self, expression: str, as_logged: bool = False) -> Iterator[tuple[int, int]]:
        """Polars gives no byte offsets, but a match that needs no context lies where its text next occurs."""
        data, series = (self.raw, self._raw_series) if as_logged else (self.plain, self._plain_series)
        end = 0
        for text in series.str.extract_all(expression)[0].cast(pl.Binary).to_list():
            start = data.index(text, end)
            yield start, (end := start + len(text))

    def occurrences(self, values: list[str], any_case: bool) -> Iterator[tuple[int, int, str]]:
        """Matches come in the order of their ends, so the search for each resumes near the end of the last."""
        if not values:
            return
        end, earliest = 0, dict[str, int]()
        for text in self._raw_series.str.extract_many(values, ascii_case_insensitive=any_case, overlapping=True)[0]:
            spelled = text.encode()
            start = self.raw.index(spelled, max(earliest.get(text, 0), end - len(spelled)))
            end, earliest[text] = start + len(spelled), start + 1
            yield start, end, text

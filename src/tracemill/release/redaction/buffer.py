"""Joins many texts into one, so that a search costs one call and not one for each text."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, compress
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

SEPARATOR = b"\n\x01\n"

# As a terminal gets it, and as a string literal or `cat -v` spells it.
COLOUR = r"(?:\x1b|\\(?:x1[bB]|u001[bB]|033|e)|\^\[)\[[0-9;]*[mK]"
# Up to this many values, a regular expression finds them several times sooner than `extract_many`.
_FEW_VALUES = 300
# Far below the length at which it would be too large to compile.
_FEW_CHARACTERS = 5000

# Which of a buffer's spellings to search.
Form = Literal["raw", "plain", "lower", "caseless"]

_COLOUR_CODE = re.compile(f"({COLOUR})".encode())


class Span(NamedTuple):
    """The place of a finding, in UTF-8 bytes, with its kind and the rule that found it."""

    start: int
    end: int
    kind: str
    rule: str


class Buffer:
    """Texts joined by `SEPARATOR`, in several spellings of the same length.

    A text is known by its position among them, and a place by its offset in the whole.
    """

    def __init__(self, texts: Sequence[bytes]) -> None:
        self.raw = SEPARATOR.join([b"", *texts, b""])
        self._starts = list(accumulate((len(text) + len(SEPARATOR) for text in texts), initial=len(SEPARATOR)))
        self.starts = np.array(self._starts)
        self._series: dict[Form, pl.Series] = {}

    @cached_property
    def coloured(self) -> list[int]:
        """Returns the positions of the texts that hold a colour code."""
        return self.matching(COLOUR, "raw")

    @cached_property
    def plain(self) -> bytearray:
        """Returns `raw` with blanks for what hides the start of a word: an escaped line end, or a colour code."""
        data = bytearray(self.raw)
        codes = np.frombuffer(data, np.uint8)
        backslashes = np.flatnonzero(codes == ord("\\"))
        for letter, blank in (b"n\n", b"t ", b"r "):
            escapes = backslashes[codes[backslashes + 1] == letter]
            codes[escapes] = codes[escapes + 1] = blank
        # With NULs in it, the scanner would take the text for UTF-16.
        if 0 in data:
            codes[codes == 0] = ord(" ")
        for start, end in self.places(COLOUR, "raw", self.coloured):
            codes[start:end] = ord(" ")
        return data

    @cached_property
    def lower(self) -> bytearray:
        """Returns `plain` without ASCII capitals. Searching it is several times quicker than ignoring case."""
        return self.plain.lower()

    @cached_property
    def caseless(self) -> bytes:
        """Returns `raw` without ASCII capitals. Unlike `lower`, it keeps the n of `CORP\\nancy`."""
        return self.raw.lower()

    def text_at(self, offset: int) -> int:
        """Returns the position of the text at an offset. A separator belongs to the text before it."""
        return max(0, min(bisect_right(self._starts, offset), len(self._starts) - 1) - 1)

    def texts_at(self, offsets: np.ndarray) -> np.ndarray:
        """Returns the position of the text at each offset."""
        return self.starts.searchsorted(offsets, "right") - 1

    def bounds(self, text: int) -> tuple[int, int]:
        """Returns the offsets at which a text starts and ends."""
        return self._starts[text], self._starts[text + 1] - len(SEPARATOR)

    def stretches(self, size: int) -> Iterator[tuple[int, int]]:
        """Yields the bounds of runs of whole texts, with their separators, each just over `size` bytes long."""
        first, count = 0, len(self._starts) - 1
        while first < count:
            after = min(count, bisect_right(self._starts, self._starts[first] + size))
            yield self._starts[first] - len(SEPARATOR), self._starts[after]
            first = after

    def matching(self, expression: str, form: Form, among: list[int] | None = None) -> list[int]:
        """Returns the positions of the texts that hold a match."""
        if among is None:
            return np.flatnonzero(self.texts(form).str.contains(expression).to_numpy()).tolist()
        if not among:
            return []
        return list(compress(among, self.texts(form).gather(among).str.contains(expression)))

    def may_hold(
        self, values: Sequence[str], among: list[int] | None = None, followed_by: str = "", form: Form = "raw"
    ) -> list[int]:
        """Returns at least the texts that hold one of the values, with a match of `followed_by` after it."""
        if len(values) > _FEW_VALUES or sum(map(len, values)) > _FEW_CHARACTERS:
            return list(range(len(self._starts) - 1)) if among is None else among
        choices = "|".join(map(pl.escape_regex, values))
        return self.matching(f"(?:{choices}){followed_by}", form, among) if values else []

    def places(self, expression: str, form: Form, among: list[int]) -> Iterator[tuple[int, int]]:
        """Yields the start and end of each match in these texts.

        Polars gives no byte offsets, but a match that needs no context lies where its text next occurs.
        """
        if not among:
            return
        data = getattr(self, form)
        found = self.texts(form).gather(among).str.extract_all(expression)
        for at, matches in zip(among, found.to_list(), strict=True):
            end = self._starts[at] - 1
            for spelled in map(str.encode, matches):
                start = data.index(spelled, end)
                end = start + len(spelled)
                yield start, end

    def occurrences(
        self, values: Sequence[str], among: list[int] | None = None, form: Form = "raw"
    ) -> Iterator[tuple[int, int, str]]:
        """Yields the start, end and value of each occurrence of the values, overlapping ones included.

        Matches come in the order of their ends, so the search for each resumes near the end of the last.
        """
        if not (among := self.may_hold(values, among, form=form)):
            return
        data, texts = getattr(self, form), self.texts(form).gather(among)
        found = texts.str.extract_many(list(values), overlapping=True)
        for at, matches in zip(among, found.to_list(), strict=True):
            end = first = self._starts[at] - 1
            earliest: dict[str, int] = {}
            for text in matches:
                spelled = text.encode()
                start = data.index(spelled, max(earliest.get(text, first), end - len(spelled)))
                end, earliest[text] = start + len(spelled), start + 1
                yield start, end, text

    def texts(self, form: Form) -> pl.Series:
        """Returns the texts as a series, each with the line ends on either side of it. Nothing is copied."""
        if form not in self._series:
            self._series[form] = split_at(getattr(self, form), self.starts - 1)
        return self._series[form]


class Uncoloured:
    """A text without a terminal's colour codes. They can stand inside a word or a value, as grep puts them."""

    def __init__(self, text: bytes) -> None:
        parts = _COLOUR_CODE.split(text)
        self.text = b"".join(parts[::2])
        # Where each code stood in the new text, and the bytes removed before it.
        self._places = list(accumulate(map(len, parts[:-1:2])))
        self._removed = [0, *accumulate(map(len, parts[1::2]))]

    def in_original(self, span: Span) -> Span:
        """Returns where a span of the uncoloured text lies in the original."""
        start = span.start + self._removed[bisect_right(self._places, span.start)]
        return span._replace(start=start, end=span.end + self._removed[bisect_left(self._places, span.end)])


def split_at(data: bytes | bytearray, offsets: np.ndarray) -> pl.Series:
    """Returns the text from each of these ascending offsets to the next. Nothing is copied."""
    buffers = pa.py_buffer(offsets.astype(np.int64)), pa.py_buffer(data)
    return pl.Series(pa.LargeStringArray.from_buffers(len(offsets) - 1, *buffers))

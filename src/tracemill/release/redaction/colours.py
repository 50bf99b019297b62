"""Take a terminal's colour codes out of a text. They can stand inside a word or a value, as grep puts them."""

import re
from bisect import bisect_left, bisect_right
from itertools import accumulate

from tracemill.release.redaction.buffer import COLOUR, Span

_CODE = re.compile(f"({COLOUR})".encode())


class Uncoloured:
    def __init__(self, text: bytes) -> None:
        parts = _CODE.split(text)
        self.text = b"".join(parts[::2])
        # Where each code stood in the new text, and the bytes removed before it.
        self._places = list(accumulate(map(len, parts[:-1:2])))
        self._removed = [0, *accumulate(map(len, parts[1::2]))]

    def in_original(self, span: Span) -> Span:
        start = span.start + self._removed[bisect_right(self._places, span.start)]
        return span._replace(start=start, end=span.end + self._removed[bisect_left(self._places, span.end)])

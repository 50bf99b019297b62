"""Arbor resumes by appending, so its first record after a kill can share a line with a torn one."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise

from tracemill.reading.lifting import Decoded, decode_frame

_OPENING = re.compile(rb'\{"ts": ?[\d.]+, ?"type":|\{"turn": ?\d+, ?"model":')


def unglued(decoded: Iterable[Decoded]) -> Iterator[Decoded]:
    """Cut each line that is not valid JSON wherever a record opens, if that makes one of its pieces whole."""
    for whole in decoded:
        frame = whole[0]
        starts = [found.start() for found in _OPENING.finditer(frame.raw, 1)] if frame.fault else []
        cuts = pairwise([0, *starts, len(frame.raw)]) if starts else ()
        pieces = [decode_frame(frame._replace(raw=frame.raw[start:end], fault=None)) for start, end in cuts]
        yield from pieces if any(not piece.fault for piece, _, _ in pieces) else [whole]

"""A log that is appended to after a kill, or joined to another, can have a whole record on a torn one's line."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise

from tracemill.reading.token_json import Decoded, decode_frame


def split_glued(decoded: Iterable[Decoded], opening: re.Pattern[bytes]) -> Iterator[Decoded]:
    """Cut each line that is not valid JSON wherever a record opens, if that makes one of its pieces whole."""
    for whole in decoded:
        frame = whole[0]
        if frame.fault and (starts := [found.start() for found in opening.finditer(frame.raw, 1)]):
            cuts = pairwise([0, *starts, len(frame.raw)])
            pieces = [decode_frame(frame._replace(raw=frame.raw[start:end], fault=None)) for start, end in cuts]
            yield from pieces if any(not piece.fault for piece, _, _ in pieces) else [whole]
        else:
            yield whole

"""A log that is appended to after a kill, or joined to another, can have a whole record on a torn one's line."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise

from tracemill.reading.token_json import Decoded, decode_frame

_decode_value = json.JSONDecoder().raw_decode


def split_glued(decoded: Iterable[Decoded], opening: re.Pattern[bytes]) -> Iterator[Decoded]:
    """Cut the whole records out of each line that is not valid JSON."""
    for whole in decoded:
        frame = whole[0]
        cuts = _cuts(frame.raw, opening) if frame.fault else []
        if len(cuts) > 2:
            yield from (decode_frame(frame._replace(raw=frame.raw[a:b], fault=None)) for a, b in pairwise(cuts))
        else:
            yield whole


def _cuts(raw: bytes, opening: re.Pattern[bytes]) -> list[int]:
    """An object inside a record may open as a record does, but is not followed by an opening or the line's end."""
    starts = [0, *(found.start() for found in opening.finditer(raw, 1))]
    # In this encoding, positions are those of the bytes.
    text, cuts, done = raw.decode("latin-1"), {0, len(raw)}, 0
    ends = {start: start for start in starts} | {len(raw.rstrip()): len(raw)}
    for start in starts if len(starts) > 1 else ():
        with suppress(ValueError, RecursionError):
            if start >= done and (end := ends.get(_decode_value(text, start)[1])):
                cuts, done = cuts | {start, end}, end
    return sorted(cuts)

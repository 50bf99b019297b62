"""Decodes frames as JSON, with a quick way for lines whose bytes are mostly token arrays."""

import json
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from tracemill.errors import BadRecord
from tracemill.model import jsontext
from tracemill.reading.fastarrays import parse_arrays
from tracemill.reading.framing import Frame, batched

# A frame, its value, and how many lone surrogates it held.
Decoded = tuple[Frame, Any, int]
# Returns the objects of a record in which token arrays stand.
Holders = Callable[[Any], Iterable[dict[str, Any]]]

_BATCH_BYTES = 1 << 20
# Below this, the plain parser is quicker.
_SHORT_LINE = 1024

_decode_value = json.JSONDecoder().raw_decode


def decode_frame(frame: Frame) -> Decoded:
    """Decodes a frame. If that cannot be done, the frame comes back with a fault."""
    if frame.fault:
        return frame, None, 0
    try:
        value, surrogates = jsontext.loads_counting(frame.raw)
    except BadRecord as error:
        return frame._replace(fault=str(error)), None, 0
    return frame, value, surrogates


def split_glued(decoded: Iterable[Decoded], opening: re.Pattern[bytes]) -> Iterator[Decoded]:
    """Cuts the whole records out of each line that is not valid JSON. `opening` matches the start of a record.

    A log that is appended to after a kill, or joined to another, can have a whole record on the line of a torn one.
    """
    for whole in decoded:
        frame = whole[0]
        cuts = _record_bounds(frame.raw, opening) if frame.fault else []
        if len(cuts) > 2:
            yield from (decode_frame(frame._replace(raw=frame.raw[a:b], fault=None)) for a, b in pairwise(cuts))
        else:
            yield whole


def _record_bounds(raw: bytes, opening: re.Pattern[bytes]) -> list[int]:
    """Returns the offsets at which to cut a line, from 0 to its length.

    An object inside a record may open as a record does, but is not followed by an opening or by the line's end.
    """
    starts = [0, *(found.start() for found in opening.finditer(raw, 1))]
    if len(starts) == 1:
        return [0, len(raw)]
    # In this encoding, positions are those of the bytes.
    text, cuts, done = raw.decode("latin-1"), {0, len(raw)}, 0
    ends = {start: start for start in starts} | {len(raw.rstrip()): len(raw)}
    for start in starts:
        with suppress(ValueError, RecursionError):
            if start >= done and (end := ends.get(_decode_value(text, start)[1])):
                cuts, done = cuts | {start, end}, end
    return sorted(cuts)


class TokenArrayDecoder:
    """Decodes JSON lines so that their token arrays become NumPy arrays, with no Python object per token.

    The arrays are cut out of each line by byte search, parsed a batch at a time and put back, so that the JSON parser
    sees only the rest. A line on which anything is unusual is decoded whole, the exact way.
    """

    def __init__(self, types: Mapping[str, np.dtype], holders: Holders) -> None:
        """Takes the type of each key that holds an array, and a function that finds the objects with them."""
        self._types = {key.encode(): dtype for key, dtype in types.items()}
        self._keys = frozenset(types)
        self._holders = holders
        # A search is quickest from its rarest byte, so this one looks back from the bracket. The closing quote follows
        # a letter, so it is not escaped: a match is always the end of a key.
        keys = (rb'(?<="(%s)":%s\[)' % (key, space) for key in self._types for space in (b"", b" "))
        self._opening = re.compile(rb'\[(?<=[: ]\[)(?![\[\]{"])(?:%s)' % b"|".join(keys))
        self._mark = f"{uuid.uuid4().hex[:12]}:"
        self._placeholder = b'"%s%%d"' % self._mark.encode()

    def decode(self, frames: Iterable[Frame]) -> Iterator[Decoded]:
        """Yields each frame decoded, in order."""
        for batch in batched(frames, _BATCH_BYTES):
            yield from self._decode_batch(batch)

    def _decode_batch(self, frames: list[Frame]) -> Iterator[Decoded]:
        """Parses the arrays of all these frames together, and yields each frame with its own."""
        texts: list[bytes] = []
        by_key: dict[bytes, list[int]] = {key: [] for key in self._types}
        cut = [self._cut_arrays(frame, texts, by_key) for frame in frames]
        arrays: dict[int, np.ndarray | None] = {}
        for key, numbers in by_key.items():
            parsed = parse_arrays([texts[number] for number in numbers], self._types[key])
            arrays.update(zip(numbers, parsed, strict=True))
        for frame, (rest, count) in zip(frames, cut, strict=True):
            try:
                value, surrogates = jsontext.loads_counting(rest) if count else (None, 0)
                if count and self._put_back(value, count, arrays, texts):
                    yield frame, value, surrogates
                    continue
            except (BadRecord, RecursionError):
                pass
            yield decode_frame(frame)

    def _cut_arrays(self, frame: Frame, texts: list[bytes], by_key: dict[bytes, list[int]]) -> tuple[bytes, int]:
        """Returns a line with a placeholder for each array, and the number of arrays.

        Each array's text is added to `texts`, and its place there to `by_key`.
        """
        line = frame.raw
        if frame.fault or len(line) < _SHORT_LINE:
            return line, 0
        search, placeholder = self._opening.search, self._placeholder
        pieces: list[bytes] = []
        kept_from = at = 0
        while found := search(line, at):
            at = found.end()
            if (end := line.find(b"]", at)) < 0:
                break
            # If this bracket is not the array's own, the text is not valid JSON and the line is decoded whole.
            pieces += line[kept_from : at - 1], placeholder % len(texts)
            by_key[found[found.lastindex or 0]].append(len(texts))
            texts.append(line[at:end])
            kept_from = at = end + 1
        pieces.append(line[kept_from:])
        return b"".join(pieces), len(pieces) // 2

    def _put_back(self, value: Any, count: int, arrays: dict[int, np.ndarray | None], texts: list[bytes]) -> bool:
        """Replaces the placeholders with their arrays.

        Returns False if some of the `count` arrays have no place, as when a key is repeated.
        """
        if type(value) is not dict:
            return False
        mark, skip = self._mark, len(self._mark)
        for holder in self._holders(value):
            for key, item in holder.items():
                if type(item) is str and key in self._keys and item.startswith(mark):
                    array = arrays[int(item[skip:])]
                    holder[key] = self._as_list(item, texts) if array is None else array
                    count -= 1
        return not count or self._put_back_elsewhere(value, texts) == count

    def _put_back_elsewhere(self, container: Any, texts: list[bytes]) -> int:
        """Replaces the remaining placeholders with lists, and returns how many there were.

        The same keys can occur in task data, where they mean something else.
        """
        restored = 0
        for key, item in container.items() if type(container) is dict else enumerate(container):
            if type(item) in (dict, list):
                restored += self._put_back_elsewhere(item, texts)
            elif type(item) is str and item.startswith(self._mark):
                container[key] = self._as_list(item, texts)
                restored += 1
        return restored

    def _as_list(self, placeholder: str, texts: list[bytes]) -> Any:
        return jsontext.loads(b"[%s]" % texts[int(placeholder[len(self._mark) :])])

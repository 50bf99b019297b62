"""Searches a column of texts in its own buffer, with no Python object for each text."""

from functools import cache

import numpy as np
import pyarrow as pa
from ahocorasick_rs import BytesAhoCorasick, MatchKind

from tracemill.folder.schema.arrow import flags


def text_bytes(texts: pa.Array) -> tuple[memoryview, np.ndarray]:
    """Returns the buffer in which texts or byte strings lie end to end, and where each begins and the last ends."""
    _, offsets, data = texts.buffers()
    return memoryview(data or b""), np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset)


def containing(texts: pa.Array, *words: str) -> np.ndarray:
    """Marks the texts that hold any of these words. It is many times as fast as Arrow's search of each text."""
    found = np.zeros(len(texts), bool)
    if texts.null_count == len(texts):
        return found
    data, offsets = text_bytes(texts)
    matches = _searcher(words).find_matches_as_indexes(data[offsets[0] : offsets[-1]].cast("B"))
    _, starts, ends = np.array(matches, np.int64).reshape(-1, 3).T + offsets[0]
    first, last = np.searchsorted(offsets, starts, "right") - 1, np.searchsorted(offsets, ends) - 1
    found[first[first == last]] = True
    # A match that runs from one text into another is none, and may hide a real one in any of them.
    for low, high in zip(first[first < last], last[first < last], strict=True):
        for at in range(low, high + 1):
            found[at] = any(word in (texts[at].as_py() or "") for word in words)
    return found & flags(texts.is_valid()) if texts.null_count else found


@cache
def _searcher(words: tuple[str, ...]) -> BytesAhoCorasick:
    # Only this kind of match is sought with vector instructions.
    return BytesAhoCorasick([word.encode() for word in words], matchkind=MatchKind.LeftmostFirst)

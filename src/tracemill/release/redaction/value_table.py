"""Find exact values in bytes, about as quickly for thousands of values as for one."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np

# Wherever seven bytes lie, they cover an aligned word of four. So only those words need a look.
SHORTEST = 7
_WORD = 4
# This many numbers at a time stay in the processor's cache.
_CACHED = 1 << 16
_ENDING_MASK = np.uint64((1 << 8 * SHORTEST) - 1)


class ValueTable:
    """Knows each value by its ending, since keys of one vendor start alike. None may be shorter than `SHORTEST`."""

    def __init__(self, values: Iterable[bytes]) -> None:
        self._by_ending: dict[bytes, list[bytes]] = defaultdict(list)
        for value in values:
            self._by_ending[value[-SHORTEST:]].append(value)
        endings = np.frombuffer(b"".join(ending + b"\0" for ending in self._by_ending), "<u8")
        self._endings = _HashFilter(endings)
        self._words = _HashFilter(
            np.concatenate([endings >> np.uint64(8 * at) for at in range(_WORD)]).astype(np.uint32)
        )

    def find(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """Each occurrence and its start. The last byte of `data` must be no part of a value."""
        if not self._by_ending or len(data) <= SHORTEST:
            return
        words = self._words.passing(np.frombuffer(data, "<u4", len(data) // _WORD))
        starts = (_WORD * words[:, None] - np.arange(_WORD)).ravel()
        at_every_byte = np.ndarray(len(data) - SHORTEST, "<u8", data, strides=(1,))
        starts = starts[(starts >= 0) & (starts < len(at_every_byte))]
        for end in (starts[self._endings.passing(at_every_byte[starts] & _ENDING_MASK)] + SHORTEST).tolist():
            for value in self._by_ending.get(data[end - SHORTEST : end], ()):
                if data.endswith(value, 0, end):
                    yield end - len(value), value


class _HashFilter:
    """Passes the numbers that it was made of, and about one in a hundred others."""

    def __init__(self, numbers: np.ndarray) -> None:
        bits, width = min(26, max(16, (64 * len(numbers)).bit_length())), 8 * numbers.itemsize
        self._factor = numbers.dtype.type(0x9E3779B97F4A7C15 >> (64 - width) | 1)
        self._shift = numbers.dtype.type(width - bits)
        self._table = np.zeros(1 << bits, np.bool_)
        self._table[self._slots(numbers)] = True

    def passing(self, numbers: np.ndarray) -> np.ndarray:
        """Their positions."""
        passes = np.empty(len(numbers), np.bool_)
        for at in range(0, len(numbers), _CACHED):
            self._table.take(self._slots(numbers[at : at + _CACHED]), out=passes[at : at + _CACHED], mode="clip")
        return np.flatnonzero(passes)

    def _slots(self, numbers: np.ndarray) -> np.ndarray:
        slots = numbers * self._factor
        slots >>= self._shift
        return cast(np.ndarray, slots.astype(np.intp))

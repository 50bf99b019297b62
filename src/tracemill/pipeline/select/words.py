"""Cuts many texts into words and hashes them, with no Python object for each word."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, cast

import numpy as np

# Odd, so that multiplying by it loses nothing.
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

_GAP, _LETTER, _WHOLE_WORD = range(3)
# Thai, Lao, kana and Han are written without spaces, so each character counts as a word.
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]")
_FIRST_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)


class Words(NamedTuple):
    """The hashes of the words of several texts, one text after another."""

    hashes: np.ndarray
    # How many words each text has.
    counts: np.ndarray

    def spaced(self, gap: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the hashes with `gap` zeros after each text, and the place of each word among them."""
        places = np.arange(len(self.hashes)) + np.repeat(np.arange(len(self.counts)) * gap, self.counts)
        spaced = np.zeros(len(self.hashes) + gap * len(self.counts), np.uint64)
        spaced[places] = self.hashes
        return spaced, places


def words_of(texts: Sequence[str], *, punctuation: bool) -> Words:
    """Hashes the words, ignoring case and Unicode form. Without `punctuation`, only letters and digits count."""
    folded = (text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold() for text in texts)
    encoded = [text.encode() for text in folded]
    # The last spaces let eight bytes be read from anywhere in a word.
    data = b" ".join([b"", *encoded, b" " * 8])
    starts, ends = _word_bounds(data, punctuation)
    text_ends = np.cumsum([0, *(len(text) + 1 for text in encoded)])
    return Words(_hashes(data, starts, ends - starts), np.diff(np.searchsorted(starts, text_ends)))


def mixed(values: np.ndarray) -> np.ndarray:
    """Scrambles each value so that every bit depends on all of its bits. This is the last step of SplitMix64."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return cast(np.ndarray, values ^ (values >> 31))


def _character_kind(code_point: int, punctuation: bool) -> int:
    """Returns whether a character lies between words, is part of one, or is a word by itself."""
    character = chr(code_point)
    category = unicodedata.category(character)[0]
    if category in "LNM":
        return _WHOLE_WORD if _UNSPACED.match(character) else _LETTER
    return _LETTER if punctuation and category in "PS" else _GAP


@cache
def _byte_kinds(punctuation: bool) -> bytes:
    """Returns a table for `bytes.translate`. Bytes outside ASCII count as letters until they are decoded."""
    return bytes(_character_kind(byte, punctuation) if byte < 0x80 else _LETTER for byte in range(256))


def _word_bounds(data: bytes, punctuation: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the offsets at which the words of this UTF-8 text start and end."""
    inside = np.frombuffer(bytearray(data.translate(_byte_kinds(punctuation))), np.bool_)
    if data.isascii():
        edges = np.flatnonzero(inside[1:] != inside[:-1]) + 1
        return edges[::2], edges[1::2]
    places, sizes, code_points = _wide_characters(np.frombuffer(data, np.uint8))
    distinct, which = np.unique(code_points, return_inverse=True)
    kinds = np.array([_character_kind(code_point, punctuation) for code_point in distinct.tolist()])[which]
    for offset in range(4):
        inside[places[(kinds == _GAP) & (sizes > offset)] + offset] = False
    # For each byte, whether it is in one word with the next.
    joined = inside[:-1] & inside[1:]
    alone = kinds == _WHOLE_WORD
    joined[places[alone] - 1] = joined[places[alone] + sizes[alone] - 1] = False
    return np.flatnonzero(inside[1:] & ~joined) + 1, np.flatnonzero(inside[:-1] & ~joined) + 1


def _wide_characters(data: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the offset, the size in bytes and the code point of each character outside ASCII."""
    places = np.flatnonzero(data >= 0xC0)
    first = data[places].astype(np.int32)
    sizes = 2 + (first >= 0xE0) + (first >= 0xF0)
    code_points = first & (0x7F >> sizes)
    for offset in range(1, 4):
        code_points = np.where(sizes > offset, code_points << 6 | data[places + offset] & 0x3F, code_points)
    return places, sizes, code_points


def _hashes(data: bytes, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns each word's hash: the sum of its blocks of eight bytes, each mixed with its place in the word."""
    block_at: np.ndarray = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    hashes = mixed(block_at[starts] & _FIRST_BYTES[np.minimum(sizes, 8)])
    if len(long := np.flatnonzero(sizes > 8)):
        further = (sizes[long] - 1) // 8
        firsts = np.cumsum(further) - further
        word = np.repeat(long, further)
        offsets = 8 * (np.arange(len(word)) - np.repeat(firsts, further) + 1)
        blocks = block_at[starts[word] + offsets] & _FIRST_BYTES[np.minimum(sizes[word] - offsets, 8)]
        hashes[long] += np.add.reduceat(mixed(blocks + offsets.astype(np.uint64) * MULTIPLIER), firsts)
    return hashes

"""Estimates tokens without a tokenizer, on the safe side.

Each byte of UTF-8 has a cost that depends on the byte before it: about the chance that a token begins there. The
costs were fitted to the most tokens that any of three tokenizers gives, and then rounded up. `benchmarks/lengths.py`
measures them; run it after a change.
"""

import string
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Costs are in sixteenths of a token.
TOKEN = 16
# The letter pairs that seldom part two tokens in English and code, and those that often do. Any other pair
# costs a token, which is what makes Base64, hashes and most other languages expensive.
_JOINED_PAIRS = (
    "ab ac ad ai al am an ar as at av ax ay be bj bl bo bs bu by ca ce ch ck cl co cr ct cu de di do dr ds ea ec ed "
    "ef em en ep er es et ev ew ex ey fi fo fr ft fu ge gh gr gs ha he hi ho ic if ig il in io ip is it iv je js ke "
    "ki la ld le lf li ll lo lt lu ly ma me mi mm mp nc nd ne ng nl np ns nt nu ny oa ob od of og oi ok om on oo or "
    "ot ou ov ow pa pe pl pr ps pt pu py ra re rg ri rk rm rn ro rr rs rt ry sa se sh sk so ss st sw sy tc te th ti "
    "tl to tp tr ts tu ty ub uc ud ul um un ur us ut ve vi wa we wh wi wo wr xi xp xt yo yp ys yt"
)
_LOOSE_PAIRS = (
    "ag ap au ba br ci dd du fa fe ff gi gn ht id ie ir iz ls mo na nf ni oc ol op pi po qu rc rd ru si sp su ue ui "
    "up ws ze"
)
# What a whole character costs in the scripts that tokenizers have tokens for. Any other costs a token for each byte.
_SCRIPTS = {
    "Greek": (0x0380, 0x03FF, 19),
    "Cyrillic": (0x0400, 0x047F, 17),
    "Arabic": (0x0600, 0x06FF, 20),
    "Devanagari": (0x0900, 0x097F, 26),
    "Bengali": (0x0980, 0x09FF, 34),
    "Tamil": (0x0B80, 0x0BFF, 34),
    "Thai": (0x0E00, 0x0E7F, 34),
    "Georgian": (0x10C0, 0x10FF, 38),
    "Vietnamese": (0x1E80, 0x1EFF, 36),
    "Quotation marks and dashes": (0x2000, 0x203F, 24),
    "Box drawing": (0x2500, 0x253F, 24),
    "Kana": (0x3000, 0x30FF, 30),
    "Han": (0x4E00, 0x9FFF, 36),
    "Hangul": (0xAC00, 0xD7FF, 42),
    "Full-width punctuation": (0xFF00, 0xFF3F, 32),
}
# A third or fourth byte does not show its script, so it costs this, and the second byte makes up the difference.
_LATER_BYTE = 8
# Small enough for the arrays to stay in the processor's cache.
_CHUNK_BYTES = 1 << 18
# From this many bytes on, Arrow looks the costs up sooner than NumPy, which first widens every index.
_LONG_TEXT = 1 << 15


def cost(text: str) -> int:
    """Returns the cost of one text."""
    data = text.encode()
    if len(data) > _CHUNK_BYTES:
        return int(costs(memoryview(data), np.array([0, len(data)]))[0])
    return TOKEN + int(_later_costs(data).sum()) if data else 0


def costs(data: memoryview, offsets: np.ndarray) -> np.ndarray:
    """Returns the cost of each of the texts that lie end to end between these offsets. None may be empty."""
    starts, end = offsets[:-1].astype(np.int64), int(offsets[-1])
    totals = np.zeros(len(starts), np.int64)
    for low in range(int(offsets[0]), end, _CHUNK_BYTES):
        high = min(low + _CHUNK_BYTES, end)
        first, last = np.searchsorted(starts, [low + 1, high]) - [1, 0]
        places = starts[first:last] - low
        chunk = np.empty(high - low, np.int8)
        chunk[0 if low else 1 :] = _later_costs(data[max(low - 1, 0) : high])
        chunk[places[places >= 0]] = TOKEN
        totals[first:last] += np.add.reduceat(chunk, np.maximum(places, 0), dtype=np.int32)
    return totals


def token_starts(text: str) -> np.ndarray:
    """Returns the character at which each estimated token begins."""
    if not (data := text.encode()):
        return np.zeros(0, np.int64)
    tokens_so_far = (np.cumsum(np.append(TOKEN, _later_costs(data))) + TOKEN - 1) // TOKEN
    starts = np.repeat(np.arange(len(data)), np.diff(tokens_so_far, prepend=0))
    if len(data) == len(text):
        return starts
    begins_character = np.frombuffer(data, np.uint8) & 0xC0 != 0x80
    return np.asarray(np.cumsum(begins_character)[starts] - 1)


def _later_costs(data: bytes | memoryview) -> np.ndarray:
    """Returns the cost of each byte but the first."""
    pairs: np.ndarray = np.ndarray(len(data) - 1, "<u2", data, strides=(1,))
    if len(pairs) < _LONG_TEXT:
        return _pair_costs().take(pairs)
    return np.asarray(pc.take(pa.array(_pair_costs()), pa.array(pairs.copy()), boundscheck=False).to_numpy())


@cache
def _pair_costs() -> np.ndarray:
    """Returns the cost of a byte behind another, indexed by the two as a little-endian number."""
    table = np.full((256, 256), TOKEN, np.int8)

    def set_cost(before: str, byte: str, value: int) -> None:
        table[np.ix_(list(before.encode()), list(byte.encode()))] = value

    # A space is paid for, and joins the word or mark that follows it.
    set_cost(" ", string.ascii_letters, 0)
    set_cost(" ", string.punctuation, 2)
    set_cost(string.punctuation, string.punctuation, 6)
    for repeated in " -=_*#.":
        set_cost(repeated, repeated, 2)
    for pairs, in_word, in_capitals in ((_JOINED_PAIRS, 0, 6), (_LOOSE_PAIRS, 11, 11)):
        for first, second in map(tuple, pairs.split()):
            set_cost(first + first.upper(), second, in_word)
            set_cost(first.upper(), second.upper(), in_capitals)

    # No token is long, so even a run of one letter has a cost.
    for letter in string.ascii_lowercase:
        table[ord(letter), ord(letter)] = max(4, table[ord(letter), ord(letter)])

    continuing = slice(0x80, 0xC0)
    table[continuing, continuing] = _LATER_BYTE
    table[0xE0:, continuing] = 2 * TOKEN - _LATER_BYTE
    for lowest, highest, value in _SCRIPTS.values():
        for code in range(lowest, highest + 1, 64 if lowest >= 0x800 else 1):
            lead, following, *later = chr(code).encode()
            table[lead, following] = value - TOKEN - _LATER_BYTE * len(later)
    # A line of "─", which is E2 94 80, takes few tokens.
    table[0x94, 0x80], table[0x80, 0xE2] = 0, 4
    return table.T.ravel()

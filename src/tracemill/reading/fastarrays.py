"""Parses the insides of many JSON arrays at once, with no Python object per element.

Each parser proves that its input is plain JSON that fits the type, and returns None for an array where it cannot.
`model.arrays.vector` then decides exactly.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise, repeat
from typing import cast

import numpy as np
import pyarrow as pa

from tracemill.model.arrays import BOOL, FLOAT32, INT32

Parsed = list[np.ndarray | None]

# Small enough for every temporary array to stay in the processor's cache.
_BATCH_BYTES = 256 << 10
_COMMA, _ZERO = ord(","), ord("0")
# Lets a word be read at the last number.
_PADDING = b"00000000"
_NIBBLES = 0x0F0F0F0F0F0F0F0F
# Picks the digits out of a word that is read from two bytes before a decimal point. There is a mask for each count of
# digits before the point and after it.
_DECIMAL_DIGITS = np.array(
    [
        _NIBBLES & ((2 ** (8 * after) - 1 << 24) | 0xFFFF << 8 * (2 - before) & 0xFFFF)
        for before in (1, 2)
        for after in range(1, 6)
    ],
    np.uint64,
)

# A mask is a few ramps: some falses, then some trues. The text of any ramp is a slice of one long ramp that is made in
# advance, and so are its values.
_MAX_RAMPS = 8
_LONGEST_RUN = 1 << 16
_RAMP = np.frombuffer(b"\0" * _LONGEST_RUN + b"\1" * _LONGEST_RUN, np.bool_)
# Without and with a space after each comma.
_SPELLINGS = [
    (false, true, false * _LONGEST_RUN + true * _LONGEST_RUN)
    for false, true in ((b"false,", b"true,"), (b"false, ", b"true, "))
]


def parse_arrays(texts: Sequence[bytes], dtype: np.dtype) -> Parsed:
    """Returns an array or None for each text, which is what stands between two brackets and is not empty."""
    if dtype == BOOL:
        return _parse_masks(texts)
    parse = {INT32: _parse_integers, FLOAT32: _parse_floats}[dtype]
    parsed: Parsed = []
    start = size = 0
    for end, text in enumerate(texts, 1):
        size += len(text)
        if size >= _BATCH_BYTES or end == len(texts):
            parsed += _parse_numbers(texts[start:end], parse)
            start, size = end, 0
    return parsed


def _parse_numbers(texts: Sequence[bytes], parse: Callable[[bytes, np.ndarray], np.ndarray | None]) -> Parsed:
    """Parses all the texts as one. If that fails, it tries each half, so that only the odd ones become None.

    `parse` is given the numbers with a comma before and after each, and the offsets of those commas.
    """
    compact, joined = texts, b",".join([b"", *texts, _PADDING])
    if b" " in joined:
        compact = [text.replace(b", ", b",") for text in texts]
        joined = b",".join([b"", *compact, _PADDING])
    commas = (np.frombuffer(joined, np.uint8) == _COMMA).nonzero()[0]
    values = parse(joined, commas)
    if values is None:
        half = len(texts) // 2
        return _parse_numbers(texts[:half], parse) + _parse_numbers(texts[half:], parse) if half else [None]
    bounds = commas.searchsorted(list(accumulate((len(text) + 1 for text in compact), initial=0))).tolist()
    return [values[start:end] for start, end in pairwise(bounds)]


def _parse_integers(text: bytes, commas: np.ndarray) -> np.ndarray | None:
    """Parses whole numbers of up to eight digits, by reading each as one 64-bit word."""
    characters = np.frombuffer(text, np.uint8)[: commas[-1] + 1]
    is_digit = characters - _ZERO < 10
    if np.count_nonzero(is_digit) + len(commas) != len(characters):
        return None
    if ((characters[1:-1] == _ZERO) & (is_digit[2:] > is_digit[:-2])).any():
        return None  # a leading zero
    unused_bits = commas[:-1] - commas[1:]
    unused_bits += 9
    if unused_bits.view(np.uint64).max() > 7:
        return None  # no digits, or more than eight
    unused_bits <<= 3
    words = np.ndarray((len(characters) - 1,), "<u8", text, offset=1, strides=(1,))[commas[:-1]]
    words <<= unused_bits.view(np.uint64)
    words &= _NIBBLES
    return _digits_to_numbers(words)


def _digits_to_numbers(words: np.ndarray) -> np.ndarray:
    """Turns words of eight digits, one to a byte, into numbers. It adds them in pairs, in fours, then all."""
    for lane, scale, bits in (("<u2", 10, 8), ("<u4", 100, 16), ("<u8", 10_000, 32)):
        lanes = words.view(lane)
        lanes *= (scale << bits) + 1
        lanes >>= bits
    return words.astype(np.int32)


def _parse_floats(text: bytes, commas: np.ndarray) -> np.ndarray | None:
    """Parses floats, by the quicker way if they are short on average."""
    values = _parse_short_decimals(text, commas) if commas[-1] < 10 * len(commas) else None
    return _parse_any_floats(text, commas) if values is None else values


def _parse_short_decimals(text: bytes, commas: np.ndarray) -> np.ndarray | None:
    """Parses rounded logprobs such as -12.34567, which also fit one word.

    Dividing two exact doubles rounds as a parser would.
    """
    characters = np.frombuffer(text, np.uint8)[: commas[-1] + 1]
    points = (characters == ord(".")).nonzero()[0]
    if len(points) != len(commas) - 1:
        return None
    negative = characters[1:].take(commas[:-1]) == ord("-")
    if np.count_nonzero(characters - _ZERO > 9) != 2 * len(points) + 1 + np.count_nonzero(negative):
        return None
    # Each is the number of digits less one.
    before, after = points - commas[:-1] - negative - 2, commas[1:] - points - 2
    longer = ((before > 1) | (after > 4)).nonzero()[0]
    if min(before.min(), after.min()) < 0 or 100 * len(longer) > len(points):
        return None
    before[longer] = after[longer] = 0
    words = np.ndarray((len(characters),), "<u8", text, strides=(1,))[points - 2]
    words &= _DECIMAL_DIGITS.take(5 * before + after)
    if np.count_nonzero(words.astype(np.uint8)) != np.count_nonzero(before):
        return None  # a leading zero
    words += 255 * (words & 0xFFFF)  # moves the whole part up into the point's place
    values = (_digits_to_numbers(words) / 1e5).astype(np.float32)
    values.view(np.uint32)[:] |= negative.astype(np.uint32) << 31
    if len(longer):
        rest = _parse_numbers([text[commas[at] + 1 : commas[at + 1]] for at in longer.tolist()], _parse_any_floats)
        if len(parsed := [value for value in rest if value is not None]) < len(longer):
            return None
        values[longer] = np.concatenate(parsed)
    return cast(np.ndarray | None, values)


def _parse_any_floats(text: bytes, commas: np.ndarray) -> np.ndarray | None:
    """Parses floats with Arrow, after refusing the openings and points that Arrow takes and JSON does not."""
    characters = np.frombuffer(text, np.uint8)
    if np.diff(commas).min() < 2:
        return None
    starts = commas[:-1] + 1
    negative = characters.take(starts) == ord("-")
    starts += negative
    first, second = characters.take(starts), characters.take(starts + 1, mode="clip")
    bare_zero = negative & (second == _COMMA)  # JSON's -0 is the integer 0
    if (
        (first - _ZERO > 9).any()
        or ((first == _ZERO) & ((second - _ZERO < 10) | bare_zero)).any()
        or ((characters[:-1] == ord(".")) & (characters[1:] - _ZERO > 9)).any()
    ):
        return None
    offsets = (commas - np.arange(len(commas))).astype(np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text.translate(None, b","))]
    try:
        wide = pa.Array.from_buffers(pa.string(), len(starts), buffers).cast(pa.float64()).to_numpy()
    except (pa.ArrowInvalid, UnicodeDecodeError):
        return None
    return wide.astype(np.float32) if max(wide.max(), -wide.min()) < 3e38 else None


def _parse_masks(texts: Sequence[bytes]) -> list[np.ndarray | None]:
    """Parses arrays of booleans, by comparing their bytes with the long ramp."""
    if not texts:
        return []
    # Most masks are a single ramp, spelled as the first is. All are tried for that at once.
    false, true, ramp_text = _spelling(texts[0])
    sizes = np.fromiter(map(len, texts), np.int64, len(texts)) + len(true) - len(b"true")
    first_trues = np.fromiter(map(bytes.find, texts, repeat(ord("t"))), np.int64, len(texts))
    falses = np.minimum(np.where(first_trues < 0, sizes, first_trues) // len(false), _LONGEST_RUN)
    trues, left_over = np.divmod(sizes - falses * len(false), len(true))
    same = map(ramp_text.startswith, texts, ((_LONGEST_RUN - falses) * len(false)).tolist())
    starts, ends = (_LONGEST_RUN - falses).tolist(), (_LONGEST_RUN + trues).tolist()
    return [
        _RAMP[start:end] if is_same and not left else _parse_several_ramps(text)
        for text, is_same, left, start, end in zip(texts, same, left_over.tolist(), starts, ends, strict=True)
    ]


def _spelling(text: bytes) -> tuple[bytes, bytes, bytes]:
    """Returns the entry of `_SPELLINGS` that a mask is written in."""
    return _SPELLINGS[b" " in text[5:7]]


def _parse_several_ramps(text: bytes) -> np.ndarray | None:
    """Parses one mask ramp by ramp, or by replacing its words if it has many."""
    false, true, ramp_text = _spelling(text)
    ramps, at, separator = list[np.ndarray](), 0, true.removeprefix(b"true")
    while len(ramps) < _MAX_RAMPS:
        first_true = text.find(b"t", at)
        next_false = -1 if first_true < 0 else text.find(b"f", first_true)
        end = len(text) + len(separator) if next_false < 0 else next_false
        falses = ((end if first_true < 0 else first_true) - at) // len(false)
        trues, left_over = divmod(end - at - falses * len(false), len(true))
        if (
            left_over
            or falses > _LONGEST_RUN
            or not ramp_text.startswith(text[at:end], (_LONGEST_RUN - falses) * len(false))
        ):
            break
        ramps.append(_RAMP[_LONGEST_RUN - falses : _LONGEST_RUN + trues])
        if next_false < 0:
            return np.concatenate(ramps)
        at = end
    if b"\0" in text or b"\1" in text:
        return None
    values = (text + separator).replace(true, b"\1").replace(false, b"\0")
    return None if values.translate(None, b"\0\1") else np.frombuffer(values, np.bool_)

"""Parse the inside of many JSON arrays at once, with no Python object per element.

Each parser proves that its input is plain JSON that fits the type, and gives None for an array where it cannot.
`arrays.vector` then decides exactly.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa

from tracemill.reading.arrays import BOOL, FLOAT32, INT32

Parsed = list[np.ndarray | None]

# Small enough for every temporary array to stay in the processor's cache.
_BLOCK = 256 << 10
_COMMA, _ZERO = ord(","), ord("0")
# Lets a word be read at the last number.
_PADDING = b"00000000"
_MAX_RAMPS = 8
_RUN = 1 << 16
_RAMP = np.frombuffer(b"\0" * _RUN + b"\1" * _RUN, np.bool_)
_RAMP_TEXTS = [
    (false, true, false * _RUN + true * _RUN) for false, true in ((b"false,", b"true,"), (b"false, ", b"true, "))
]


def parse_arrays(texts: Sequence[bytes], dtype: np.dtype) -> Parsed:
    """Each text is what stands between an array's brackets, and is not empty."""
    if dtype == BOOL:
        return [_booleans(text) for text in texts]
    parse = {INT32: _integers, FLOAT32: _floats}[dtype]
    parsed: Parsed = []
    start = size = 0
    for end, text in enumerate(texts, 1):
        size += len(text)
        if size >= _BLOCK or end == len(texts):
            parsed += _numbers(texts[start:end], parse)
            start, size = end, 0
    return parsed


def _numbers(texts: Sequence[bytes], parse: Callable[[bytes, np.ndarray], np.ndarray | None]) -> Parsed:
    compact, joined = texts, b",".join([b"", *texts, _PADDING])
    if b" " in joined:
        compact = [text.replace(b", ", b",") for text in texts]
        joined = b",".join([b"", *compact, _PADDING])
    commas = (np.frombuffer(joined, np.uint8) == _COMMA).nonzero()[0]
    values = parse(joined, commas)
    if values is None:
        half = len(texts) // 2
        return _numbers(texts[:half], parse) + _numbers(texts[half:], parse) if half else [None]
    bounds = commas.searchsorted(list(accumulate((len(text) + 1 for text in compact), initial=0))).tolist()
    return [values[start:end] for start, end in pairwise(bounds)]


def _integers(text: bytes, commas: np.ndarray) -> np.ndarray | None:
    """Up to eight digits are read as one 64-bit word, and summed in pairs, then fours, then all together."""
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
    words &= 0x0F0F0F0F0F0F0F0F
    for lane, scale, bits in (("<u2", 10, 8), ("<u4", 100, 16), ("<u8", 10_000, 32)):
        lanes = words.view(lane)
        lanes *= (scale << bits) + 1
        lanes >>= bits
    return words.astype(np.int32)


def _floats(text: bytes, commas: np.ndarray) -> np.ndarray | None:
    """Arrow's parser does the work. It is laxer than JSON about how a number opens and about its point."""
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


def _booleans(text: bytes) -> np.ndarray | None:
    """Masks are a few ramps: some falses, then some trues. Each is a slice of one long ramp made in advance."""
    false, true, ramp_text = _RAMP_TEXTS[text[5:6] == b" " or text[6:7] == b" "]
    ramps, at, separator = list[np.ndarray](), 0, true[4:]
    while len(ramps) < _MAX_RAMPS:
        first_true = text.find(b"t", at)
        next_false = -1 if first_true < 0 else text.find(b"f", first_true)
        end = len(text) + len(separator) if next_false < 0 else next_false
        falses = ((end if first_true < 0 else first_true) - at) // len(false)
        trues, left_over = divmod(end - at - falses * len(false), len(true))
        if left_over or falses > _RUN or not ramp_text.startswith(text[at:end], (_RUN - falses) * len(false)):
            break
        ramps.append(_RAMP[_RUN - falses : _RUN + trues])
        if next_false < 0:
            return np.concatenate(ramps) if at else ramps[0]
        at = end
    if b"\0" in text or b"\1" in text:
        return None
    values = (text + separator).replace(true, b"\1").replace(false, b"\0")
    return None if values.translate(None, b"\0\1") else np.frombuffer(values, np.bool_)

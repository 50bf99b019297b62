"""Parse JSON arrays of booleans by comparing bytes.

A mask is a few ramps: some falses, then some trues. The text of any ramp is a slice of one long ramp that is made in
advance, and so are its values.
"""

from collections.abc import Sequence
from itertools import repeat

import numpy as np

_MAX_RAMPS = 8
_RUN = 1 << 16
_RAMP = np.frombuffer(b"\0" * _RUN + b"\1" * _RUN, np.bool_)
# Without and with a space after each comma.
_SPELLINGS = [
    (false, true, false * _RUN + true * _RUN) for false, true in ((b"false,", b"true,"), (b"false, ", b"true, "))
]


def parse_masks(texts: Sequence[bytes]) -> list[np.ndarray | None]:
    """Each text is what stands between an array's brackets. None for one that is not plain."""
    if not texts:
        return []
    # Most masks are a single ramp, spelled as the first is. All are tried for that at once.
    false, true, ramp_text = _spelling(texts[0])
    sizes = np.fromiter(map(len, texts), np.int64, len(texts)) + len(true) - len(b"true")
    first_trues = np.fromiter(map(bytes.find, texts, repeat(ord("t"))), np.int64, len(texts))
    falses = np.minimum(np.where(first_trues < 0, sizes, first_trues) // len(false), _RUN)
    trues, left_over = np.divmod(sizes - falses * len(false), len(true))
    same = map(ramp_text.startswith, texts, ((_RUN - falses) * len(false)).tolist())
    return [
        _RAMP[start:end] if is_same and not left else _several_ramps(text)
        for text, is_same, left, start, end in zip(
            texts, same, left_over.tolist(), (_RUN - falses).tolist(), (_RUN + trues).tolist(), strict=False
        )
    ]


def _spelling(text: bytes) -> tuple[bytes, bytes, bytes]:
    return _SPELLINGS[b" " in text[5:7]]


def _several_ramps(text: bytes) -> np.ndarray | None:
    false, true, ramp_text = _spelling(text)
    ramps, at, separator = list[np.ndarray](), 0, true.removeprefix(b"true")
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
            return np.concatenate(ramps)
        at = end
    if b"\0" in text or b"\1" in text:
        return None
    values = (text + separator).replace(true, b"\1").replace(false, b"\0")
    return None if values.translate(None, b"\0\1") else np.frombuffer(values, np.bool_)

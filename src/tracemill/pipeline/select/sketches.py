"""One-permutation MinHash: the runs of five words of a text fall into bins, and each bin keeps its least hash.

A trace has three sketches, of ever more of its text, so that a long shared part cannot hide a short one that differs.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import cast

import numpy as np

from tracemill.pipeline.select.words import MULTIPLIER, mixed, words_of


class Layer(IntEnum):
    """The sketch of a layer covers the layers before it too."""

    REPLIES = 0
    DIALOGUE = 1
    PREAMBLE = 2


SHINGLE_WORDS = 5
BINS = 256
BANDS = 24
SKETCH_BYTES = len(Layer) * BINS

_EMPTY = np.uint32(2**32 - 1)
# How often a pair just at the threshold agrees on one band. It then agrees on none of them once in 1,000 times.
_BAND_AGREEMENT = 0.25
_MOST_BINS_PER_LAYER = 5


def least_hashes(texts: Sequence[str], owners: Sequence[int], layers: Sequence[int], traces: int) -> np.ndarray:
    """Shaped traces x layers x bins. `owners` and `layers` say where each text belongs."""
    words = words_of(texts, punctuation=True)
    # Every word opens a run, and a run stops at the end of its text, so even a text of one word has one.
    spaced, places = words.spaced(SHINGLE_WORDS - 1)
    runs = spaced.copy()
    for offset in range(1, SHINGLE_WORDS):
        runs *= MULTIPLIER
        runs[:-offset] += spaced[offset:]
    hashes = mixed(runs[places])
    first_bins = (np.array(owners, np.int64) * len(Layer) + np.array(layers, np.int64)) * BINS
    bins = np.repeat(first_bins, words.counts) + (hashes & (BINS - 1)).view(np.int64)
    least = np.full((traces, len(Layer), BINS), _EMPTY)
    np.minimum.at(least.reshape(-1), bins, (hashes >> 33).astype(np.uint32))
    for layer in range(1, len(Layer)):
        np.minimum(least[:, layer], least[:, layer - 1], out=least[:, layer])
    return least


def sketches_of(least: np.ndarray) -> np.ndarray:
    """One byte per bin, 0 where it is empty."""
    return cast(np.ndarray, np.maximum(least.astype(np.uint8), 1) * (least != _EMPTY))


def band_keys(least: np.ndarray, salts: np.ndarray, threshold: float) -> np.ndarray:
    """Traces x bands. Near traces with equal salts very likely share a key; others seldom do."""
    wanted = math.log(_BAND_AGREEMENT) / math.log(min(threshold, 0.99)) / 2
    per_layer = max(1, min(int(wanted), _MOST_BINS_PER_LAYER))
    # Scattered, because neighbouring bins of a short text borrow the same value.
    order = np.argsort(mixed(np.arange(BINS, dtype=np.uint64)))[: 2 * per_layer * BANDS].reshape(2, per_layer, BANDS)
    keys = np.repeat(salts[:, None], BANDS, axis=1)
    for layer in (Layer.REPLIES, Layer.DIALOGUE):
        for values in _borrowing(least[:, layer], order[layer]).swapaxes(0, 1):
            keys = (keys + values) * MULTIPLIER
    return cast(np.ndarray, (keys >> 32).astype(np.uint32))


def similarity(sketch: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each of the others, the lowest estimated Jaccard similarity among the layers."""
    used = np.bitwise_count(np.packbits(others | sketch, axis=-1)).sum(axis=-1)
    differing = np.bitwise_count(np.packbits(others != sketch, axis=-1)).sum(axis=-1)
    used = np.maximum(used, 1)
    return cast(np.ndarray, ((used - differing) / used).min(axis=-1))


def _borrowing(least: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """The values of these bins. An empty one takes that of the nearest filled bin before it, going round."""
    filled = np.maximum.accumulate((least != _EMPTY) * np.arange(1, BINS + 1, dtype=np.int16), axis=1)
    sources = filled[:, bins.ravel()]
    sources = np.where(sources, sources, filled[:, -1:]) - 1
    return np.take_along_axis(least, sources, axis=1).reshape(-1, *bins.shape)

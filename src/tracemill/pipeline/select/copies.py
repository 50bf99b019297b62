"""Decide which trace stands for each set of copies.

Traces are taken best first, and each is compared only with traces that stay. So whatever is left out is like the
very trace that stays for it, and a chain of small changes never joins unlike texts.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from tracemill.folder import shards
from tracemill.pipeline.select.inputs import FINGERPRINT, is_same_input
from tracemill.pipeline.select.sketches import BANDS, BINS, SKETCH_BYTES, Layer, similarity
from tracemill.storage.blobs import Blob

# How many traces a band's bucket remembers, which bounds the comparisons for each trace.
_BUCKET_SIZE = 8
# More wordings than this with one reply are no slips of the pen: they are short inputs that got a stock answer.
_MOST_WORDINGS = 3


def find_originals(files: Sequence[Blob], ranked: np.ndarray, threshold: float | None) -> np.ndarray:
    """For each row of the fingerprint files, the row that stays for it. Only the `ranked` rows take part."""
    originals = np.arange(sum(file.rows or 0 for file in files), dtype=np.uint32)
    identities = pl.DataFrame(_read(files, "identity", 16, ranked).view(np.uint64), ["high", "low"], orient="row")
    firsts = identities.with_columns(row=ranked).select(pl.col("row").first().over("high", "low"))
    originals[ranked] = firsts.to_series().to_numpy()
    if threshold is None:
        return originals
    distinct = ranked[originals[ranked] == ranked]
    buckets = _shared_buckets(_read(files, "bands", 4 * BANDS, distinct).view(np.uint32))
    has_company = buckets.any(axis=1)
    candidates, buckets = distinct[has_company], buckets[has_company]
    sketches = _read(files, "sketch", SKETCH_BYTES, candidates).reshape(-1, len(Layer), BINS)
    inputs = _read(files, "input", FINGERPRINT.itemsize, candidates).view(FINGERPRINT).ravel()
    stays = _near_originals(buckets, sketches, inputs, threshold, exact_input=False)
    sets = pl.DataFrame({"stays": stays, "wording": inputs["wording"].copy()})
    wordings = sets.select(pl.col("wording").n_unique().over("stays")).to_series().to_numpy()
    if len(again := np.flatnonzero(wordings > _MOST_WORDINGS)):
        parted = _near_originals(buckets[again], sketches[again], inputs[again], threshold, exact_input=True)
        stays[again] = again[parted]
    originals[candidates] = candidates[stays]
    # An exact copy follows its original, which may just have become a near copy.
    return originals[originals]


def _read(files: Sequence[Blob], column: str, width: int, rows: np.ndarray) -> np.ndarray:
    """The bytes of these rows, in this order, holding no others for long."""
    found, order, start = np.empty((len(rows), width), np.uint8), np.argsort(rows), 0
    ascending = rows[order]
    for chunk in (c for file in files for group in shards.row_groups(file, [column]) for c in group[column].chunks):
        values = np.frombuffer(chunk.buffers()[1], np.uint8, len(chunk) * width, chunk.offset * width)
        first, last = np.searchsorted(ascending, np.array([start, start + len(chunk)], rows.dtype))
        found[order[first:last]] = values.reshape(-1, width)[ascending[first:last] - start]
        start += len(chunk)
    return found


def _shared_buckets(keys: np.ndarray) -> np.ndarray:
    """Replaces each key by the number of its bucket, from 1, or by 0 if no other trace has it."""
    buckets = 0
    for band in keys.T:
        _, which, sizes = np.unique(band, return_inverse=True, return_counts=True)
        shared = sizes > 1
        band[:] = ((buckets + np.cumsum(shared)) * shared)[which]
        buckets += int(shared.sum())
    return keys


def _near_originals(
    buckets: np.ndarray, sketches: np.ndarray, inputs: np.ndarray, threshold: float, *, exact_input: bool
) -> np.ndarray:
    """Returns for each trace the position of the best one that it is like, which may be its own."""
    stays = np.arange(len(buckets))
    members = np.full((int(buckets.max(initial=0)) + 1, _BUCKET_SIZE), -1, np.int32)
    sizes = np.zeros(len(members), np.uint8)
    # Bucket 0 stands for none, so it takes no members.
    sizes[0] = _BUCKET_SIZE
    for at, own in enumerate(buckets):
        met = members[own]
        if rivals := sorted(set(met[met >= 0].tolist())):
            alike = similarity(sketches[at], sketches[rivals]) >= threshold
            alike &= is_same_input(inputs[at], inputs[rivals], exact_input)
            if alike[best := alike.argmax()]:
                stays[at] = rivals[best]
                continue
        with_room = own[sizes[own] < _BUCKET_SIZE]
        members[with_room, sizes[with_room]] = at
        sizes[with_room] += 1
    return stays

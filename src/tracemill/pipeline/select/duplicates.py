"""Makes the fingerprints by which `--dedup` compares traces.

Near copies are found by one-permutation MinHash: the runs of five words of a text fall into bins, and each bin keeps
its least hash. A trace has three such sketches, of ever more of its text, so that a long shared part cannot hide a
short one that differs. Under a long template even that makes two inputs look alike, so the input is hashed exactly.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from tracemill.engine.tasks import Result
from tracemill.folder.parquet import ParquetFile
from tracemill.folder.shards import Shard
from tracemill.folder.trees import Tree
from tracemill.pipeline.select.texts import (
    Layer,
    TextBatch,
    identity,
    input_text,
    layered_texts,
    media_hash,
    text_batches,
)
from tracemill.pipeline.select.words import MULTIPLIER, mixed, words_of
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views.run_ideas import RunIdeas

SHINGLE_WORDS = 5
BINS = 256
BANDS = 24

# A row of fingerprints. With `--dedup exact`, it has only the first column.
FINGERPRINTS = pa.schema(
    [
        ("identity", pa.binary(16)),
        ("input", pa.binary(8)),
        ("bands", pa.binary(4 * BANDS)),
        ("sketch", pa.binary(len(Layer) * BINS)),
    ]
)

_EMPTY = np.uint32(2**32 - 1)
# How often a pair just at the threshold agrees on one band. It then agrees on none of them once in 1,000 times.
_BAND_AGREEMENT = 0.25
_MOST_BINS_PER_LAYER = 5
_ROWS_PER_GROUP = 8192


class _TraceFacts(NamedTuple):
    """What is compared exactly. Only near copies need the last two."""

    identity: bytes
    media: int = 0
    input: str = ""


def fingerprint_task(store: BlobStore, shard: Shard, threshold: float | None, reasoning: bool) -> Result:
    return Result({"found": fingerprints(store, shard, threshold, reasoning)})


def fingerprints(store: BlobStore, shard: Shard, threshold: float | None, reasoning: bool) -> Blob:
    """Writes a row of `FINGERPRINTS` for each trace. Without a threshold, only exact copies can be found by them."""
    schema = pa.schema([FINGERPRINTS.field("identity")]) if threshold is None else FINGERPRINTS

    def read(tree: Tree, run: RunIdeas | None) -> tuple[_TraceFacts, Iterable[tuple[Layer, str]]]:
        if threshold is None:
            return _TraceFacts(identity(tree, run, reasoning)), ()
        facts = _TraceFacts(identity(tree, run, reasoning), media_hash(tree), input_text(tree, reasoning))
        return facts, layered_texts(tree, run, reasoning)

    file, unwritten = ParquetFile(store, schema), []
    for batch in text_batches(shard, "tools", read):
        columns = [b"".join(facts.identity for facts in batch.facts)]
        if threshold is not None:
            columns += _near_columns(batch, threshold)
        arrays = [
            pa.Array.from_buffers(kind, len(batch.facts), [None, pa.py_buffer(data)])
            for kind, data in zip(schema.types, columns, strict=True)
        ]
        unwritten.append(pa.table(arrays, schema))
        if sum(map(len, unwritten)) >= _ROWS_PER_GROUP:
            file.write(pa.concat_tables(unwritten))
            unwritten = []
    file.write(pa.concat_tables([schema.empty_table(), *unwritten]))
    return file.finish()


def _near_columns(batch: TextBatch[_TraceFacts, Layer], threshold: float) -> list[bytes]:
    """Returns the bytes of the columns `input`, `bands` and `sketch`."""
    media = np.array([facts.media for facts in batch.facts], np.uint64)
    inputs = _wording_hashes([facts.input for facts in batch.facts]) + media
    least = least_hashes(batch.texts, batch.owners, batch.tags, len(batch.facts))
    return [inputs.tobytes(), _band_keys(least, inputs, threshold).tobytes(), sketches_of(least).tobytes()]


def _wording_hashes(texts: Sequence[str]) -> np.ndarray:
    """Returns for each text a hash of its words in order. Case and spacing do not count."""
    words = words_of(texts, punctuation=True)
    owners = np.repeat(np.arange(len(texts)), words.counts)
    first_words = np.cumsum(words.counts) - words.counts
    places = (np.arange(len(owners)) - first_words[owners]).astype(np.uint64)
    hashes = np.zeros(len(texts), np.uint64)
    np.add.at(hashes, owners, mixed(words.hashes + places * MULTIPLIER))
    return hashes


def least_hashes(texts: Sequence[str], owners: Sequence[int], layers: Sequence[int], traces: int) -> np.ndarray:
    """Returns the least hash in each bin, as traces x layers x bins. `owners` and `layers` place each text."""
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
    """Shortens the least hashes to one byte each, which is 0 for an empty bin."""
    return cast(np.ndarray, np.maximum(least.astype(np.uint8), 1) * (least != _EMPTY))


def similarity(sketch: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns for each of the others the lowest estimated Jaccard similarity among the layers."""
    used = np.bitwise_count(np.packbits(others | sketch, axis=-1)).sum(axis=-1)
    differing = np.bitwise_count(np.packbits(others != sketch, axis=-1)).sum(axis=-1)
    used = np.maximum(used, 1)
    return cast(np.ndarray, ((used - differing) / used).min(axis=-1))


def _band_keys(least: np.ndarray, inputs: np.ndarray, threshold: float) -> np.ndarray:
    """Returns keys, as traces x bands. Near traces with one input very likely share a key, and others seldom do."""
    wanted = math.log(_BAND_AGREEMENT) / math.log(min(threshold, 0.99)) / 2
    per_layer = max(1, min(int(wanted), _MOST_BINS_PER_LAYER))
    # The bins of a band are scattered, because neighbouring bins of a short text are filled with the same value.
    scattered = np.argsort(mixed(np.arange(BINS, dtype=np.uint64)))
    bins = scattered[: 2 * per_layer * BANDS].reshape(2, per_layer, BANDS)
    keys = np.repeat(inputs[:, None], BANDS, axis=1)
    for layer in (Layer.REPLIES, Layer.DIALOGUE):
        for values in _densified(least[:, layer], bins[layer]).swapaxes(0, 1):
            keys = (keys + values) * MULTIPLIER
    return cast(np.ndarray, (keys >> 32).astype(np.uint32))


def _densified(least: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """Returns the values of these bins. An empty one takes that of the nearest filled bin before it, going round."""
    filled = np.maximum.accumulate((least != _EMPTY) * np.arange(1, BINS + 1, dtype=np.int16), axis=1)
    sources = filled[:, bins.ravel()]
    sources = np.where(sources, sources, filled[:, -1:]) - 1
    return np.take_along_axis(least, sources, axis=1).reshape(-1, *bins.shape)

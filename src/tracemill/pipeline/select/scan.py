"""One pass over a shard's text, which gives a row of fingerprints or a benchmark match for each trace."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np
import pyarrow as pa

from tracemill.folder import shards
from tracemill.folder.parquet import ParquetFile
from tracemill.folder.shards import Shard
from tracemill.folder.trees import Tree, trees
from tracemill.options import Options
from tracemill.pipeline.select import inputs, sketches, texts
from tracemill.pipeline.select.overlap import Index
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views.run_ideas import RunIdeas, load_run_ideas

Fact = TypeVar("Fact")
Tag = TypeVar("Tag")

MATCHES = pa.schema([("row", pa.uint32()), ("item", pa.uint32()), ("place", pa.string())])
_EXACT = pa.schema([("identity", pa.binary(16))])
_NEAR = pa.schema(
    [
        *_EXACT,
        ("bands", pa.binary(4 * sketches.BANDS)),
        ("sketch", pa.binary(sketches.SKETCH_BYTES)),
        ("input", pa.binary(inputs.FINGERPRINT.itemsize)),
    ]
)
# Small enough for the arrays made from a batch to stay in the processor's cache.
_BATCH_CHARACTERS = 1 << 18
_TRACE_CHARACTERS = 500
_ROWS_PER_GROUP = 8192


def fingerprints(store: BlobStore, shard: Shard, threshold: float | None, reasoning: bool) -> Blob:
    """A row for each trace: its `identity` and, given a threshold for near copies, `bands`, `sketch` and `input`."""
    schema = _EXACT if threshold is None else _NEAR

    def read(
        tree: Tree, run: RunIdeas | None
    ) -> tuple[tuple[bytes, int, inputs.Input | None], Iterable[tuple[int, str]]]:
        identity = texts.identity(tree, run, reasoning)
        if threshold is None:
            return (identity, 0, None), ()
        facts = identity, texts.media_hash(tree), inputs.input_of(tree, reasoning)
        return facts, texts.layered_texts(tree, run, reasoning)

    file, held = ParquetFile(store, schema), []
    for traces, owners, layers, batch in _batches(shard, "tools", read):
        identities, media, given = zip(*traces, strict=True)
        columns = [b"".join(identities)]
        if threshold is not None:
            least = sketches.least_hashes(batch, owners, layers, len(traces))
            input_prints = inputs.fingerprints_of(given)
            salts = np.array(media, np.uint64) + inputs.salts_of(given, input_prints)
            bands = sketches.band_keys(least, salts, threshold)
            columns += [bands.tobytes(), sketches.sketches_of(least).tobytes(), input_prints.tobytes()]
        arrays = [
            pa.Array.from_buffers(t, len(traces), [None, pa.py_buffer(c)])
            for t, c in zip(schema.types, columns, strict=True)
        ]
        held.append(pa.table(arrays, schema))
        if sum(map(len, held)) >= _ROWS_PER_GROUP:
            file.write(pa.concat_tables(held))
            held = []
    file.write(pa.concat_tables([schema.empty_table(), *held]))
    return file.finish()


def matches(shard: Shard, ngrams: Blob) -> pa.Table:
    """For each trace that overlaps a benchmark: the item with which it shares most n-grams, and the first place."""
    index, found = Index(pa.concat_tables(shards.row_groups(ngrams))), []
    for rows, owners, places, batch in _batches(shard, "task", lambda t, run: (t.row, texts.placed_texts(t, run))):
        hit_texts, hit_items = index.matches(batch)
        pairs, counts = np.unique(hit_texts << 32 | hit_items, return_counts=True)
        shared: Counter[tuple[int, int]] = Counter()
        first_place: dict[tuple[int, int], str] = {}
        for text, item, count in zip(
            (pairs >> 32).tolist(), (pairs & 2**32 - 1).tolist(), counts.tolist(), strict=True
        ):
            shared[rows[owners[text]], item] += count
            first_place.setdefault((rows[owners[text]], item), places[text])
        best: dict[int, int] = {}
        for (row, item), _ in shared.most_common():
            best.setdefault(row, item)
        found += [{"row": row, "item": item, "place": first_place[row, item]} for row, item in sorted(best.items())]
    return pa.Table.from_pylist(found, MATCHES)


def _batches(
    shard: Shard, column: str, read: Callable[[Tree, RunIdeas | None], tuple[Fact, Iterable[tuple[Tag, str]]]]
) -> Iterator[tuple[list[Fact], list[int], list[Tag], list[str]]]:
    """Some whole traces at a time: what `read` says of each, then each text's trace, tag and wording."""
    runs = load_run_ideas(shard, Options(views=("ideation",))) if "ideas" in shard else {}
    facts: list[Fact] = []
    owners, tags, batch, size = [], [], [], 0
    for tree in trees(shard, ["run_id", column]):
        fact, tagged = read(tree, runs.get(tree.trace["run_id"]))
        for tag, text in tagged:
            owners.append(len(facts))
            tags.append(tag)
            batch.append(text)
            size += len(text)
        facts.append(fact)
        size += _TRACE_CHARACTERS
        if size >= _BATCH_CHARACTERS:
            yield facts, owners, tags, batch
            facts, owners, tags, batch, size = [], [], [], [], 0
    if facts:
        yield facts, owners, tags, batch

"""Indexes the word n-grams of benchmarks for `--decontaminate`, and finds them in a shard's traces."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from tracemill.engine.tasks import Result
from tracemill.errors import TracemillError
from tracemill.folder import shards
from tracemill.folder.parquet import write_table
from tracemill.folder.shards import Shard
from tracemill.pipeline.select.texts import placed_texts, text_batches
from tracemill.pipeline.select.words import MULTIPLIER, Words, words_of
from tracemill.reading.side_files import Item, read_items
from tracemill.storage.blobs import Blob, BlobStore

# A question with fewer words and fewer characters than these would match by chance.
FEWEST_WORDS, FEWEST_CHARACTERS = 3, 12
# An n-gram in this many items, and in more than half of a file's, is their shared instruction.
_TEMPLATE_ITEMS = 10
_ITEMS_AT_ONCE = 1000
_EXCERPT_CHARACTERS = 200
_FILTER_BITS = 24

MATCHES = pa.schema([("row", pa.uint32()), ("item", pa.uint32()), ("place", pa.string())])


class ItemLabel(NamedTuple):
    """What the list of matches says of a benchmark's item."""

    benchmark: str
    line: int
    item_id: str | None
    text: str


class Benchmarks(NamedTuple):
    """The items of all files of `--decontaminate`."""

    # `key`, `words` and `item` of every n-gram, ordered by key. An item is a position in `labels`.
    ngrams: pa.Table
    labels: list[ItemLabel]
    # For each file, its items and how many of them are too short to look for.
    files: list[dict[str, str | int]]


class Index:
    """A search for the n-grams of `Benchmarks`."""

    def __init__(self, ngrams: pa.Table) -> None:
        self._keys, self._items = ngrams["key"].to_numpy(), ngrams["item"].to_numpy()
        self._lengths = set(np.unique(ngrams["words"].to_numpy()).tolist())
        # One look-up here spares nearly every n-gram the binary search.
        self._may_hold = np.zeros(2**_FILTER_BITS, np.bool_)
        self._may_hold[_slots(self._keys)] = True

    def matches(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the positions of the text and of the item for every n-gram that the two share."""
        words = words_of(texts, punctuation=False)
        ends = np.cumsum(words.counts + 1)
        found_texts, found_items = [], []
        for _, keys in _ngrams(words, self._lengths):
            places = np.flatnonzero(self._may_hold[_slots(keys)])
            nearest = np.minimum(np.searchsorted(self._keys, keys[places]), len(self._keys) - 1)
            equal = self._keys[nearest] == keys[places]
            found_texts.append(np.searchsorted(ends, places[equal], side="right"))
            found_items.append(self._items[nearest[equal]])
        return np.concatenate(found_texts), np.concatenate(found_items)


def read_benchmarks(locations: Sequence[str], ngram: int) -> Benchmarks:
    """Reads the benchmark files. Refuses one that has nothing to look for."""
    labels: list[ItemLabel] = []
    files: list[dict[str, str | int]] = []
    parts = []
    for location, name in zip(locations, _short_names(locations), strict=True):
        first_item = len(labels)
        items, pieces = read_items(location), []
        while batch := list(islice(items, _ITEMS_AT_ONCE)):
            pieces.append(_item_ngrams(batch, len(labels), ngram))
            labels += [ItemLabel(name, item.line, item.id, item.question[:_EXCERPT_CHARACTERS]) for item in batch]
        if not any(map(len, pieces)):
            cause = f"no item has {FEWEST_WORDS} words to look for" if pieces else "it holds no items"
            raise TracemillError(f"{location}: {cause}. Check --decontaminate.")
        count = len(labels) - first_item
        parts.append(_without_template(np.concatenate(pieces), count))
        searched = len(np.unique(parts[-1]["item"]))
        files.append({"benchmark": name, "items": count, "too_short": count - searched})
    ngrams = np.concatenate(parts)
    ngrams = ngrams[np.argsort(ngrams["key"], kind="stable")]
    return Benchmarks(pa.table({name: ngrams[name] for name in ("key", "words", "item")}), labels, files)


def match_task(store: BlobStore, shard: Shard, ngrams: Blob) -> Result:
    return Result({"found": write_table(store, matches(shard, ngrams))})


def matches(shard: Shard, ngrams: Blob) -> pa.Table:
    """Returns, for each trace that overlaps a benchmark, the item that shares most n-grams and their first place."""
    index = Index(pa.concat_tables(shards.row_groups(ngrams)))
    found = []
    for batch in text_batches(shard, "task", lambda tree, run: (tree.row, placed_texts(tree, run))):
        hit_texts, hit_items = index.matches(batch.texts)
        pairs, counts = np.unique(hit_texts << 32 | hit_items, return_counts=True)
        shared: Counter[tuple[int, int]] = Counter()
        first_place: dict[tuple[int, int], str] = {}
        for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
            text, item = divmod(pair, 1 << 32)
            row = batch.facts[batch.owners[text]]
            shared[row, item] += count
            first_place.setdefault((row, item), batch.tags[text])
        best: dict[int, int] = {}
        for (row, item), _ in shared.most_common():
            best.setdefault(row, item)
        found += [{"row": row, "item": item, "place": first_place[row, item]} for row, item in sorted(best.items())]
    return pa.Table.from_pylist(found, MATCHES)


def _short_names(locations: Sequence[str]) -> list[str]:
    """Returns the shortest ends of the paths that tell them apart, so that the output names no local folder."""
    paths = [location.split("/") for location in locations]
    for kept in range(1, max(map(len, paths)) + 1):
        names = ["/".join(path[-kept:]) for path in paths]
        if len(set(names)) == len(set(locations)):
            break
    return names


def _ngrams(words: Words, lengths: set[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each length, with the key of the n-gram at each place. A gap after each text keeps texts apart."""
    spaced, _ = words.spaced(1)
    keys = np.ones(len(spaced), np.uint64)
    for length in range(1, max(lengths) + 1):
        keys = (keys[: max(0, len(spaced) - length + 1)] + spaced[length - 1 :]) * MULTIPLIER
        if length in lengths:
            yield length, keys


def _slots(keys: np.ndarray) -> np.ndarray:
    """Returns each key's place in the index's quick filter."""
    return cast(np.ndarray, (keys >> (64 - _FILTER_BITS)).view(np.int64))


def _item_ngrams(items: Sequence[Item], first_item: int, ngram: int) -> np.ndarray:
    """Returns every n-gram of the items' texts. A question that is shorter counts as one n-gram."""
    texts = [text for item in items for text in (item.question, *item.other_texts)]
    sizes = np.array([1 + len(item.other_texts) for item in items])
    words = words_of(texts, punctuation=False)
    lengths = np.where(words.counts >= ngram, ngram, 0)
    for at in (np.cumsum(sizes) - sizes).tolist():
        if words.counts[at] >= FEWEST_WORDS or len(texts[at].strip()) >= FEWEST_CHARACTERS:
            lengths[at] = min(ngram, words.counts[at])
    text_at = np.repeat(np.arange(len(texts)), words.counts + 1)
    words_left = np.cumsum(words.counts + 1)[text_at] - 1 - np.arange(len(text_at))
    length_at = np.where(words_left >= lengths[text_at], lengths[text_at], 0)
    places = np.flatnonzero(length_at)
    found = np.zeros(len(places), [("key", np.uint64), ("words", np.uint32), ("item", np.uint32)])
    found["words"] = length_at[places]
    found["item"] = first_item + np.repeat(np.arange(len(items)), sizes)[text_at[places]]
    for length, keys in _ngrams(words, set(lengths.tolist())):
        fitting = found["words"] == length
        found["key"][fitting] = keys[places[fitting]]
    return found


def _without_template(ngrams: np.ndarray, items: int) -> np.ndarray:
    """Returns each item's n-grams once, less those that most items share, unless it has no others."""
    ngrams = ngrams[np.argsort(ngrams["key"], kind="stable")]
    ngrams = ngrams[np.append(True, ngrams[1:] != ngrams[:-1])]
    _, holders = np.unique(ngrams["key"], return_counts=True)
    shared = np.repeat((holders >= _TEMPLATE_ITEMS) & (2 * holders > items), holders)
    return cast(np.ndarray, ngrams[~(shared & np.isin(ngrams["item"], ngrams["item"][~shared]))])

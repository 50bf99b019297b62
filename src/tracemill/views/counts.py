"""Counts what a view kept and left out, in a form that adds up over shards."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, cast

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.folder.manifest import SourceEntry, ViewEntry
from tracemill.folder.schema.arrow import Nesting, flags
from tracemill.views.reasons import FAULTS, Reason

_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}


class ViewCounts(msgspec.Struct):
    """The counts of one view in one shard."""

    traces_kept: int = 0
    # By reason.
    traces_left_out: dict[str, int] = {}
    # By split.
    rows: dict[str, int] = {}
    # By reason, the rows that are missing from traces which gave other rows.
    rows_left_out: dict[str, int] = {}
    # How many rows have each length.
    tokens: dict[int, int] = {}
    estimated_tokens: dict[int, int] = {}
    # These serve warnings, and do not reach the manifest.
    remarks: dict[str, int] = {}
    sources: dict[str, SourceEntry] = {}


def with_totals(lengths: ViewCounts, decisions: pa.Table, remarks: Mapping[str, int]) -> ViewCounts:
    """Returns a shard's counts, from the lengths of its rows and from its decisions."""
    (table,) = decisions.combine_chunks().to_batches() or [pa.RecordBatch.from_pylist([], decisions.schema)]
    kept = flags(table["reason"].is_null())
    return msgspec.structs.replace(
        lengths,
        traces_kept=int(kept.sum()),
        traces_left_out=_sums(table["reason"].drop_null()),
        rows=_sums(table["split"].filter(kept), table["rows"].filter(kept)),
        rows_left_out=_sums(table["rows_left_out"].flatten()),
        remarks=dict(remarks),
        sources=_by_source(table),
    )


def _by_source(decisions: pa.RecordBatch) -> dict[str, SourceEntry]:
    """Returns the rows, trained tokens and lost tokens of each source."""
    sources = decisions["source"].fill_null("")
    rows = _sums(sources, decisions["rows"])
    trained = _sums(sources, decisions["trained_tokens"])
    losses = decisions["tokens_lost"].flatten()
    source_of_loss = sources.take(Nesting.of(decisions["tokens_lost"]).owner)
    entries: dict[str, SourceEntry] = {}
    for source in sorted(rows):
        reasons, tokens = losses.filter(pc.equal(source_of_loss, source)).flatten()
        lost = _sums(reasons, tokens)
        entries[source] = {"rows": rows[source], "trained_tokens": trained[source], "tokens_lost": lost}
    return entries


def _sums(keys: pa.Array, values: pa.Array | None = None) -> dict[str, int]:
    """Sums the values of each key. Without values, it counts how often each key occurs."""
    encoded = keys.dictionary_encode()
    sums = np.bincount(encoded.indices.to_numpy(), None if values is None else values.to_numpy())
    return dict(zip(encoded.dictionary.to_pylist(), map(int, sums), strict=True))


def add_lengths(histogram: dict[int, int], lengths: np.ndarray) -> None:
    """Counts these lengths of rows into a histogram."""
    distinct, counts = np.unique(lengths, return_counts=True)
    for length, rows in zip(distinct.tolist(), counts.tolist(), strict=True):
        bucket = length_bucket(length)
        histogram[bucket] = histogram.get(bucket, 0) + rows


def length_bucket(length: int) -> int:
    """Rounds a length up to three digits, so that a histogram stays small."""
    if length < 1000:
        return length
    step = 10 ** (len(str(length)) - 3)
    return int(-(-length // step) * step)


def manifest_entry(parts: Sequence[ViewCounts]) -> ViewEntry:
    """Adds up the counts of all shards, as the manifest holds them."""
    entry: dict[str, Any] = {
        "traces_kept": sum(part.traces_kept for part in parts),
        "traces_left_out": _added(part.traces_left_out for part in parts),
        "rows": _added(part.rows for part in parts),
        "rows_left_out": _added(part.rows_left_out for part in parts),
        "tokens": _percentiles(_added(part.tokens for part in parts)),
        "estimated_tokens": _percentiles(_added(part.estimated_tokens for part in parts)),
    }
    sources = defaultdict(list)
    for part in parts:
        for name, source in part.sources.items():
            sources[name].append(source)
    if sources:
        entry["sources"] = {name: summed(sources[name]) for name in sorted(sources)}
    return cast(ViewEntry, entry)


def summed(sources: Iterable[SourceEntry]) -> SourceEntry:
    """Adds up the entries of several sources or shards."""
    rows = trained = 0
    lost = Counter[str]()
    for source in sources:
        rows += source["rows"]
        trained += source["trained_tokens"]
        lost.update(source["tokens_lost"])
    return {"rows": rows, "trained_tokens": trained, "tokens_lost": dict(lost)}


def _added(parts: Iterable[Mapping[Any, int]]) -> dict[Any, int]:
    """Adds up counts by key, and sorts the keys."""
    total = Counter[Any]()
    for part in parts:
        total.update(part)
    return dict(sorted(total.items()))


def _percentiles(histogram: dict[int, int]) -> dict[str, int] | None:
    """Returns the number of rows and their percentiles of length, from a histogram with sorted keys."""
    if not histogram:
        return None
    rows_up_to = dict(zip(histogram, accumulate(histogram.values()), strict=True))
    found = {"rows": sum(histogram.values())}
    for name, share in _PERCENTILES.items():
        found[name] = next(length for length, rows in rows_up_to.items() if rows >= share * found["rows"])
    return found


def faults_among(reasons: Mapping[str, int]) -> dict[str, int]:
    """Returns the reasons that come from a chat template or from broken arrays, which no user expects."""
    return {reason: count for reason, count in reasons.items() if Reason.of(reason) in FAULTS}


def listed_reasons(reasons: Mapping[str, int]) -> str:
    """Spells out the reasons with their counts, the commonest first."""
    return "; ".join(f"{reason} ({count})" for reason, count in sorted(reasons.items(), key=lambda item: -item[1]))

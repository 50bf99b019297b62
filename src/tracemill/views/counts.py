"""What a view kept and left out, in a form that adds up over shards."""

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


class ViewCounts(msgspec.Struct):
    traces_kept: int = 0
    traces_left_out: dict[str, int] = {}
    rows: dict[str, int] = {}
    # Rows missing from traces that gave other rows.
    rows_left_out: dict[str, int] = {}
    # How many rows have each length.
    tokens: dict[int, int] = {}
    estimated_tokens: dict[int, int] = {}
    # For warnings, not for the manifest.
    remarks: dict[str, int] = {}
    sources: dict[str, SourceEntry] = {}


def with_totals(lengths: ViewCounts, decisions: pa.Table, remarks: Mapping[str, int]) -> ViewCounts:
    (table,) = decisions.combine_chunks().to_batches() or [pa.RecordBatch.from_pylist([], decisions.schema)]
    kept, sources = flags(table["reason"].is_null()), table["source"].fill_null("")
    rows, trained = (_sums(sources, table[name]) for name in ("rows", "trained_tokens"))
    losses, losing = table["tokens_lost"].flatten(), sources.take(Nesting.of(table["tokens_lost"]).owner)
    lost = {source: losses.filter(pc.equal(losing, source)).flatten() for source in rows}
    return msgspec.structs.replace(
        lengths,
        traces_kept=int(kept.sum()),
        traces_left_out=_sums(table["reason"].drop_null()),
        rows=_sums(table["split"].filter(kept), table["rows"].filter(kept)),
        rows_left_out=_sums(table["rows_left_out"].flatten()),
        remarks=dict(remarks),
        sources=_by_source((name, rows[name], trained[name], _sums(*lost[name]).items()) for name in rows),
    )


def _sums(keys: pa.Array, values: pa.Array | None = None) -> dict[str, int]:
    """Without values, how often each key occurs."""
    encoded = keys.dictionary_encode()
    sums = np.bincount(encoded.indices.to_numpy(), None if values is None else values.to_numpy())
    return dict(zip(encoded.dictionary.to_pylist(), map(int, sums), strict=True))


def _by_source(parts: Iterable[tuple[str, int, int, Iterable[tuple[str, int]]]]) -> dict[str, SourceEntry]:
    totals: dict[str, SourceEntry] = defaultdict(lambda: {"rows": 0, "trained_tokens": 0, "tokens_lost": {}})
    for source, rows, trained, lost in parts:
        total = totals[source]
        total["rows"] += rows
        total["trained_tokens"] += trained
        for reason, tokens in lost:
            total["tokens_lost"][reason] = total["tokens_lost"].get(reason, 0) + tokens
    return dict(sorted(totals.items()))


def summed(sources: Iterable[SourceEntry]) -> SourceEntry:
    return _by_source(("", s["rows"], s["trained_tokens"], s["tokens_lost"].items()) for s in sources)[""]


def add_lengths(histogram: dict[int, int], lengths: np.ndarray) -> None:
    for length, rows in zip(*(found.tolist() for found in np.unique(lengths, return_counts=True)), strict=True):
        bucket = length_bucket(length)
        histogram[bucket] = histogram.get(bucket, 0) + rows


def length_bucket(length: int) -> int:
    """Rounded up to three digits, so that a histogram stays small."""
    if length < 1000:
        return length
    step = 10 ** (len(str(length)) - 3)
    return int(-(-length // step) * step)


def manifest_entry(parts: Sequence[ViewCounts]) -> ViewEntry:
    kept = 0
    totals: dict[str, Counter[Any]] = {name: Counter() for name in ViewCounts.__struct_fields__[1:-2]}
    for part in parts:
        kept += part.traces_kept
        for name, total in totals.items():
            total.update(getattr(part, name))
    lengths = {name: _percentiles(totals.pop(name)) for name in ("tokens", "estimated_tokens")}
    counts = {name: dict(sorted(total.items())) for name, total in totals.items()}
    listed = (item for part in parts for item in part.sources.items())
    sources = _by_source((name, s["rows"], s["trained_tokens"], s["tokens_lost"].items()) for name, s in listed)
    return cast(ViewEntry, {"traces_kept": kept, **counts, **lengths} | ({"sources": sources} if sources else {}))


def faults_among(reasons: Mapping[str, int]) -> dict[str, int]:
    """Returns the reasons that come from a chat template or from broken arrays, which no user expects."""
    return {reason: count for reason, count in reasons.items() if reason.startswith(("the template", "its arrays"))}


def listed_reasons(reasons: Mapping[str, int]) -> str:
    """Spells out the reasons with their counts, the commonest first."""
    return "; ".join(f"{reason} ({count})" for reason, count in sorted(reasons.items(), key=lambda item: -item[1]))


def _percentiles(histogram: Counter[int]) -> dict[str, int] | None:
    if not histogram:
        return None
    lengths, rows = sorted(histogram), histogram.total()
    seen = list(accumulate(histogram[length] for length in lengths))
    shares = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}
    found = {
        name: next(n for n, upto in zip(lengths, seen, strict=True) if upto >= share * rows)
        for name, share in shares.items()
    }
    return {"rows": rows, **found}

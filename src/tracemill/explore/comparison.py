"""What became of each trace between two builds, by what the trace says and not by where it was logged."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from polars import col

from tracemill.explore.dataset import Dataset
from tracemill.folder.frames import scan
from tracemill.folder.manifest import made_views
from tracemill.folder.schema.views import Decision
from tracemill.options import Options
from tracemill.options.parsing import declared

CHANGES = ("added", "removed", "changed", "moved")
# Larger folders are compared a part of their contents at a time.
TRACES_AT_ONCE = 2_000_000
_FACTS = ("trace_id", "reason", "split", "rows", "trained_tokens")


def changed_options(old: Dataset, new: Dataset) -> Iterator[tuple[str, Any, Any]]:
    """Each flag with its two values. An option that a build did not know had its default."""
    before, after = (Options().recorded() | dataset.manifest["options"] for dataset in (old, new))
    for name, option in declared(Options).items():
        if before.get(name) != after.get(name):
            yield option.spelling, before[name], after[name]


def changes(old: Dataset, new: Dataset, view: str) -> Iterator[pl.DataFrame]:
    """One row for each trace that the view does not hold alike in both."""
    parts = max(dataset.manifest["tables"].get("traces", 0) for dataset in (old, new)) // TRACES_AT_ONCE + 1
    absent = ["not in the logs" if view in made_views(d.manifest) else "the view was not built" for d in (old, new)]
    entries = [dataset.manifest["views"].get(view) for dataset in (old, new)]
    for part in range(parts if any(entry and entry["traces_kept"] for entry in entries) else 0):
        before, after = (_decisions(dataset, view, part, parts) for dataset in (old, new))
        yield _compare(before, after, *absent).select("trace_id", pl.lit(view).alias("view"), pl.exclude("trace_id"))


def _decisions(dataset: Dataset, view: str, part: int, parts: int) -> pl.DataFrame:
    decisions = dataset.decisions if view in made_views(dataset.manifest) else scan([], Decision)
    content = col("content_id").hash()
    decisions = decisions.filter(view=view).filter(content % parts == part if parts > 1 else True)
    return (
        decisions.select(
            "content_id",
            *_FACTS,
            content=content,
            same_trace=content ^ col("trace_id").hash(1),
            result=col("split").hash() ^ col("rows_hash").fill_null(0),
        )
        .collect()
        .with_row_index("at")
    )


def _compare(old: pl.DataFrame, new: pl.DataFrame, absent_before: str, absent_now: str) -> pl.DataFrame:
    is_kept = col("reason").is_null()
    gone, come = old.filter(is_kept), new.filter(is_kept)
    _, gone, come = _match(gone, come, alike=True)
    altered, gone, come = _match(gone, come)
    dropped, vanished, _ = _match(gone, new.filter(~is_kept))
    admitted, _, appeared = _match(old.filter(~is_kept), come)
    moved = col("old_split") != col("new_split")
    kinds = [
        (admitted, pl.lit("added"), col("old_reason")),
        (_side(appeared, "new"), pl.lit("added"), pl.lit(absent_before)),
        (dropped, pl.lit("removed"), col("new_reason")),
        (_side(vanished, "old"), pl.lit("removed"), pl.lit(absent_now)),
        (altered.filter(~moved), pl.lit("changed"), _how_changed()),
        (altered.filter(moved), pl.lit("moved"), pl.format("from {} to {}", "old_split", "new_split")),
    ]
    labelled = [rows.sort("at").with_columns(change=change, reason=why) for rows, change, why in kinds]
    found = pl.concat(labelled, how="diagonal")
    return found.select(
        pl.coalesce("new_trace_id", "old_trace_id").alias("trace_id"),
        "change",
        "reason",
        "content_id",
        "old_trace_id",
        "old_split",
        "new_split",
        *((col(f"new_{n}").fill_null(0) - col(f"old_{n}").fill_null(0)).alias(n) for n in ("rows", "trained_tokens")),
    )


def _match(old: pl.DataFrame, new: pl.DataFrame, alike: bool = False) -> tuple[pl.DataFrame, ...]:
    """Pairs of one content, then the rest of each side. Pairs that must be `alike` in their rows are not returned.

    Among copies, those that kept their id pair first.
    """
    pairs = []
    for name in ("same_trace", "content"):
        key = col(name) ^ col("result") if alike else col(name)
        in_old, in_new = _pair_equals(*(side.select(key).to_series().to_numpy() for side in (old, new)))
        shown = slice(0 if alike else None)
        pairs.append(_side(old[in_old[shown]], "old").drop("at", "content_id").hstack(_side(new[in_new[shown]], "new")))
        old, new = (
            side.filter(np.bincount(at, minlength=side.height) == 0) for side, at in ((old, in_old), (new, in_new))
        )
    return pl.concat(pairs), old, new


def _pair_equals(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of equal keys: the nth on the left with the nth on the right."""
    left_order, right_order = (np.argsort(keys, kind="stable") for keys in (left, right))
    left, right = left[left_order], right[right_order]
    at = np.searchsorted(left, right) + np.arange(len(right)) - np.searchsorted(right, right)
    found = at < np.searchsorted(left, right, side="right")
    return left_order[at[found]], right_order[found]


def _side(rows: pl.DataFrame, side: str) -> pl.DataFrame:
    return rows.select("at", "content_id", col(*_FACTS).name.prefix(f"{side}_"))


def _how_changed() -> pl.Expr:
    ways = []
    for name in ("rows", "trained_tokens"):
        before, after, words = col(f"old_{name}"), col(f"new_{name}"), name.replace("_", " ")
        ways.append(pl.when(after > before).then(pl.lit(f"more {words}")))
        ways.append(pl.when(after < before).then(pl.lit(f"fewer {words}")))
    return pl.coalesce(*ways, pl.lit("other context or values"))

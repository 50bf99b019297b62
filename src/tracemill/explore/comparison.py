"""Finds what became of each trace between two builds. Traces are matched by what they say, not by where they lie."""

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
    """Yields each flag that differs, with its two values. An option that a build did not know had its default."""
    before, after = (Options().recorded() | dataset.manifest["options"] for dataset in (old, new))
    for name, option in declared(Options).items():
        if before.get(name) != after.get(name):
            yield option.spelling, before[name], after[name]


def changes(old: Dataset, new: Dataset, view: str) -> Iterator[pl.DataFrame]:
    """Yields frames with a row for each trace that the view added, removed, changed or moved to another split."""
    entries = [dataset.manifest["views"].get(view) for dataset in (old, new)]
    if not any(entry and entry["traces_kept"] for entry in entries):
        return
    parts = max(dataset.manifest["tables"].get("traces", 0) for dataset in (old, new)) // TRACES_AT_ONCE + 1
    absent = ["not in the logs" if view in made_views(d.manifest) else "the view was not built" for d in (old, new)]
    for part in range(parts):
        before, after = (_decisions(dataset, view, part, parts) for dataset in (old, new))
        yield _compare(before, after, *absent).select("trace_id", pl.lit(view).alias("view"), pl.exclude("trace_id"))


def _decisions(dataset: Dataset, view: str, part: int, parts: int) -> pl.DataFrame:
    """Returns the view's decisions on one of `parts` parts of the traces, with the hashes that pair them."""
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
    """Returns the changes between two frames of decisions.

    `absent_before` and `absent_now` are the reasons to give for a trace that one side has no decision on.
    """
    is_kept = col("reason").is_null()
    kept_before, kept_now = old.filter(is_kept), new.filter(is_kept)
    # Each step takes its pairs out of those that are still unexplained, beginning with the unchanged ones.
    _, kept_before, kept_now = _pair_up(kept_before, kept_now, alike=True)
    altered, kept_before, kept_now = _pair_up(kept_before, kept_now)
    dropped, vanished, _ = _pair_up(kept_before, new.filter(~is_kept))
    admitted, _, appeared = _pair_up(old.filter(~is_kept), kept_now)
    moved = col("old_split") != col("new_split")
    kinds = [
        (admitted, pl.lit("added"), col("old_reason")),
        (_prefixed(appeared, "new"), pl.lit("added"), pl.lit(absent_before)),
        (dropped, pl.lit("removed"), col("new_reason")),
        (_prefixed(vanished, "old"), pl.lit("removed"), pl.lit(absent_now)),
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


def _pair_up(
    old: pl.DataFrame, new: pl.DataFrame, alike: bool = False
) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """Pairs the rows that have the same content. Returns the pairs, and the unpaired rows of each side.

    Among copies, those that kept their id pair first. With `alike`, rows pair only if their split and written rows are
    the same too, and no pairs are returned.
    """
    pairs = []
    for name in ("same_trace", "content"):
        key = col(name) ^ col("result") if alike else col(name)
        in_old, in_new = _pair_equal_keys(*(side.select(key).to_series().to_numpy() for side in (old, new)))
        shown = slice(0 if alike else None)
        old_sides = _prefixed(old[in_old[shown]], "old").drop("at", "content_id")
        pairs.append(old_sides.hstack(_prefixed(new[in_new[shown]], "new")))
        old = old.filter(np.bincount(in_old, minlength=old.height) == 0)
        new = new.filter(np.bincount(in_new, minlength=new.height) == 0)
    return pl.concat(pairs), old, new


def _pair_equal_keys(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the positions of equal keys, pairing the nth occurrence on the left with the nth on the right."""
    left_order, right_order = (np.argsort(keys, kind="stable") for keys in (left, right))
    left, right = left[left_order], right[right_order]
    at = np.searchsorted(left, right) + np.arange(len(right)) - np.searchsorted(right, right)
    found = at < np.searchsorted(left, right, side="right")
    return left_order[at[found]], right_order[found]


def _prefixed(rows: pl.DataFrame, side: str) -> pl.DataFrame:
    """Puts `old_` or `new_` before the names of the columns that both sides have."""
    return rows.select("at", "content_id", col(*_FACTS).name.prefix(f"{side}_"))


def _how_changed() -> pl.Expr:
    """Returns an expression that says in words how a trace's rows differ."""
    ways = []
    for name in ("rows", "trained_tokens"):
        before, after, words = col(f"old_{name}"), col(f"new_{name}"), name.replace("_", " ")
        ways.append(pl.when(after > before).then(pl.lit(f"more {words}")))
        ways.append(pl.when(after < before).then(pl.lit(f"fewer {words}")))
    return pl.coalesce(*ways, pl.lit("other context or values"))

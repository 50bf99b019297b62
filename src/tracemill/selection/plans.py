"""Turn the selection into what each shard is told: which views take each trace, and whom it is paired with."""

from collections.abc import Iterator

import msgspec
import polars as pl
from polars import col

from tracemill.options.building import Options
from tracemill.options.outputs import VIEWS, load
from tracemill.selection.filters import REWRITTEN, because
from tracemill.selection.trace_selection import TraceSelection


def add_reasons(traces: pl.DataFrame, options: Options) -> pl.DataFrame:
    """Adds `VIEW reason` for each view, and what the views need of a selection."""
    fields = TraceSelection.__struct_fields__
    unset = {name: pl.lit(None) for name in fields if name not in traces.columns}
    traces = traces.with_columns(
        **unset, text_exclusion=pl.coalesce("unusable", "excluded", because(col("rewritten"), REWRITTEN))
    )
    for view in options.view_names:
        traces = load(VIEWS[view].exclusion)(traces, options).rename({"reason": f"{view} reason"})
    return traces


def plans(traces: pl.DataFrame, options: Options) -> Iterator[tuple[int, bytes, list[int]]]:
    """For each shard: its number, its encoded selections, and the shards that hold its rejected sides."""
    reasons = pl.concat_list(col(f"{view} reason").cast(pl.String) for view in options.view_names)
    for part in traces.partition_by("shard", maintain_order=True):
        selections = part.with_columns(reasons=reasons).select(TraceSelection.__struct_fields__)
        rejected = sorted(part["rejected_shard"].drop_nulls().unique())
        yield part["shard"][0], msgspec.msgpack.encode(selections.rows()), rejected

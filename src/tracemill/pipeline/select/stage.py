"""Turn the selection into what each shard is told: which views take each trace, and whom it is paired with."""

from collections.abc import Iterator

import msgspec
import polars as pl
from polars import col

from tracemill.options.building import Options
from tracemill.pipeline.select.filters import REWRITTEN, because
from tracemill.pipeline.select.view_rules import RULES
from tracemill.views.view_input import Plan, TraceSelection


def add_reasons(traces: pl.DataFrame, options: Options) -> pl.DataFrame:
    """Adds `VIEW reason` for each view, and what the views need of a selection."""
    traces = traces.with_columns(
        text_exclusion=pl.coalesce("unusable", "excluded", because(col("rewritten"), REWRITTEN))
    )
    for view in options.view_names:
        traces = RULES[view](traces, options).rename({"reason": f"{view} reason"})
    return traces


def plans(traces: pl.DataFrame, options: Options) -> Iterator[tuple[int, bytes, list[int]]]:
    """For each shard: its number, its encoded plan, and the shards that hold its rejected sides."""
    fields = [name for name in TraceSelection._fields if name in traces.columns]
    for part in traces.partition_by("shard", maintain_order=True):
        plan = Plan(
            splits=part["split"].to_list(),
            reasons={view: part[f"{view} reason"].to_list() for view in options.view_names},
            fields={name: part[name].to_list() for name in fields if part[name].count()},
        )
        rejected = sorted(set(plan.fields.get("rejected_shard", ())) - {None})
        yield part["shard"][0], msgspec.msgpack.encode(plan), rejected

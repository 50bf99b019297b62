"""Answers a query with traces in order, for `tracemill list --sort` and for the viewer.

Only the places of the traces are held. Their columns are read for the few that are shown.
"""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec
import polars as pl
from polars import col

from tracemill.errors import UsageError, unknown_name
from tracemill.explore.dataset import Dataset
from tracemill.explore.runs import PASS_RATE_BIN
from tracemill.explore.search import (
    DECISION_COLUMNS,
    TRACE_COLUMNS,
    Search,
    chosen_traces,
    decision_reader,
    options_with,
)
from tracemill.explore.statistics import PASS_THRESHOLD, TASK, by_task
from tracemill.folder import shards
from tracemill.folder.schema.columns import schema_of
from tracemill.folder.schema.tables import Trace
from tracemill.pipeline.select.filters import trace_reader
from tracemill.pipeline.select.where import TASK_COLUMNS, where_condition

PLACE = ["shard", "row"]
# The headings that a list prints, with the columns that they stand for.
_HEADINGS = {"turns": "nodes", "calls": "tool_calls", "tokens": "output_tokens", "trained": "trained_tokens"}
_NO_PLACES = pl.DataFrame(schema=dict.fromkeys(PLACE, pl.UInt32))
_ROWS_AT_ONCE = 200_000
_CHARACTERS_BEFORE_MATCH, _CHARACTERS_OF_MATCH = 40, 100

Number = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class Query(msgspec.Struct, frozen=True, omit_defaults=True):
    """Which traces to list, and in what order."""

    # Text in any message, in upper or lower case. Between slashes, it is a regular expression.
    search: str = ""
    # A condition, as for `--where`.
    where: str = ""
    # The traces that this view kept or, with `left_out`, did not keep.
    view: str = ""
    left_out: bool = False
    # With a view: why it left a trace out, why it lost any of a trace's replies, or the trace's split.
    reason: str = ""
    lost: str = ""
    split: str = ""
    # The rollouts of the tasks whose pass rate lies in this bin of the plot.
    pass_rate: Number | None = None
    # A column. A leading `-` sorts downward.
    sort: str = ""
    sample: Number | None = None
    seed: Number = 0

    @property
    def decided(self) -> pl.Expr:
        """Returns the condition on the view's decisions."""
        if self.lost:
            reasons = col("tokens_lost").list.eval(pl.element().struct["reason"])
            return reasons.list.contains(self.lost) | col("rows_left_out").list.contains(self.lost)
        if self.reason:
            return col("reason") == self.reason
        is_wanted = col("reason").is_null() != self.left_out
        return is_wanted & (col("split") == self.split) if self.split else is_wanted


class TraceList:
    """The traces that a query finds. It reads as many shards as it is asked to, and can go on from there later."""

    def __init__(self, dataset: Dataset, query: Query) -> None:
        dataset.require_table("traces")
        self._dataset, self._query = dataset, query
        self.search = _search_for(dataset, query.search)
        # The `shard` and `row` of each trace found so far. A search adds `node`, `before`, `match` and `after`.
        self.places = _NO_PLACES
        self.is_complete = False
        self._unread = self._found_in_shards()

    def read(self, least: float = math.inf, seconds: float = 0) -> None:
        """Reads on until there are `least` places and `seconds` have passed, or to the end.

        A list that is sorted or sampled is always read to its end.
        """
        if self.is_complete:
            return
        query, deadline = self._query, time.monotonic() + seconds
        parts, count = [self.places] if self.places.height else [], self.places.height
        for part in self._unread:
            parts.append(part)
            count += part.height
            if not (query.sort or query.sample) and count >= least and time.monotonic() >= deadline:
                break
        else:
            self.is_complete = True
        places = pl.concat(parts) if parts else _NO_PLACES
        if query.sample and parts:
            places = places.bottom_k(query.sample, by=["lot", *PLACE]).sort("lot", *PLACE).drop("lot")
        if query.sort and parts:
            downward = query.sort.startswith("-")
            places = places.sort("key", descending=downward, nulls_last=True, maintain_order=True).drop("key")
        self.places = places

    def _found_in_shards(self) -> Iterator[pl.DataFrame]:
        """Yields the places in each shard, with the `lot` and `key` that a sample and a sort go by."""
        dataset, query = self._dataset, self._query
        all_shards = shards.shards_in(dataset.files)
        if query == Query():
            for number, shard in all_shards.items():
                rows = pl.int_range((shard["traces"].rows or 0) if "traces" in shard else 0, dtype=pl.UInt32)
                yield pl.select(row=rows).select(pl.lit(number, pl.UInt32).alias("shard"), "row")
            return

        columns = ["shard", *(TRACE_COLUMNS if self.search else ()), *(["trace_id"] if query.sample else ())]
        kept = [col(*PLACE), *([col("trace_id").hash(query.seed).alias("lot")] if query.sample else ())]
        tasks = None
        if query.pass_rate is not None:
            columns += TASK
            tasks = by_task(dataset.traces, PASS_THRESHOLD, ()).filter(PASS_RATE_BIN.eq(query.pass_rate)).collect()
        read_keys = None
        if query.sort:
            key = _sort_column(dataset, query)
            kept.append(col(key).alias("key"))
            if key in schema_of(Trace).names:
                columns.append(key)
            elif key not in DECISION_COLUMNS:
                read_keys = trace_reader(all_shards, ["nodes", key], options_with(dataset, _naming(key)))
        if self.search:
            before = col("before").str.tail(_CHARACTERS_BEFORE_MATCH)
            kept += [col("node"), before, col("match", "after").str.head(_CHARACTERS_OF_MATCH)]

        columns = list(dict.fromkeys(columns))
        for shard, traces in chosen_traces(dataset, columns, query.where or None, query.view or None, query.decided):
            if read_keys:
                traces = traces.with_columns(read_keys({traces["shard"][0]: shard})[key].gather(traces["row"]))
            if tasks is not None:
                traces = traces.join(tasks, on=TASK, how="semi", nulls_equal=True, maintain_order="left")
            if self.search and traces.height:
                matches = self.search.matches(shard, traces).unique("trace_id", keep="first", maintain_order=True)
                firsts = matches.select("trace_id", "node", "before", "match", "after")
                traces = traces.join(firsts, on="trace_id", maintain_order="left")
            if traces.height:
                yield traces.select(kept)


def listed_traces(dataset: Dataset, query: Query, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
    """Yields these columns of all the traces that a query without a search finds, some at a time."""
    view = query.view or None
    if not (query.sort or query.sample):
        yield from (
            found.drop("row") for _, found in chosen_traces(dataset, columns, query.where or None, view, query.decided)
        )
        return
    (found := TraceList(dataset, query)).read()
    for places in found.places.iter_slices(_ROWS_AT_ONCE):
        yield traces_at(dataset, places, columns, view).drop(PLACE)


def traces_at(dataset: Dataset, places: pl.DataFrame, columns: Sequence[str], view: str | None) -> pl.DataFrame:
    """Adds to some places these columns of their traces and, if there is a view, those of its decisions.

    `columns` must hold `trace_id`, and there must be at least one place.
    """
    all_shards, parts = shards.shards_in(dataset.files), []
    read_decisions = decision_reader(dataset, view, DECISION_COLUMNS) if view else None
    for (number,), own in places.group_by("shard"):
        rows = shards.read(all_shards[number], "traces", columns).take(own["row"].to_arrow())
        traces = pl.DataFrame(rows).hstack(own[PLACE])
        if read_decisions:
            traces = traces.join(
                read_decisions(number, col("trace_id").is_in(traces["trace_id"].implode())), on="trace_id", how="left"
            )
        parts.append(traces)
    found = pl.concat(parts).select(*PLACE, *columns, *(DECISION_COLUMNS if view else ()))
    return places.join(found, on=PLACE, maintain_order="left")


def _search_for(dataset: Dataset, text: str) -> Search | None:
    if not text:
        return None
    dataset.require_table("messages")
    is_pattern = len(text) > 2 and text[0] == text[-1] == "/"
    remedy = "To find it as typed, leave out one of the slashes."
    return Search(text[1:-1] if is_pattern else text, [], ignore_case=True, literal=not is_pattern, remedy=remedy)


def _sort_column(dataset: Dataset, query: Query) -> str:
    """Returns the column to sort by: anything that a condition sees, or one of the view's decisions."""
    name = query.sort.removeprefix("-")
    name = _HEADINGS.get(name, name)
    if name in DECISION_COLUMNS:
        if not query.view:
            raise UsageError(f"only a view's list can be sorted by {name}. Choose one, as with --view sft.")
        return name
    try:
        options = options_with(dataset, _naming(name))
        if where_condition(options).meta.root_names() == [name]:
            # This raises if the name is no score either.
            trace_reader(shards.shards_in(dataset.files), ["nodes"], options)
            return name
    except UsageError:
        pass
    raise unknown_name("column to sort by", name, [*_HEADINGS, *schema_of(Trace).names, *TASK_COLUMNS])


def _naming(column: str) -> str:
    """Returns a condition that names only this column."""
    return f'"{column}" IS NULL'

"""The traces that `--where` and `--view` pick out of a built folder, a shard at a time."""

from collections.abc import Iterator, Sequence

import polars as pl
from polars import col

from tracemill.errors import UsageError
from tracemill.explore.dataset import Dataset
from tracemill.folder import shards
from tracemill.folder.manifest import files_of
from tracemill.folder.paths import decisions_path
from tracemill.folder.scans import scan
from tracemill.folder.schema.decisions import Decision
from tracemill.folder.shards import Shard
from tracemill.options import Options
from tracemill.options.parsing import parse_options
from tracemill.pipeline.selection.filters import trace_reader
from tracemill.pipeline.selection.where import where_condition

DECISION_COLUMNS = ("reason", "split", "rows", "trained_tokens", "copy_of")


def chosen_traces(
    dataset: Dataset, columns: Sequence[str], where: str | None, view: str | None = None, kept: bool = True
) -> Iterator[tuple[Shard, pl.DataFrame]]:
    """With `row`, and for a view with its decisions. `kept` says whether to take what it kept or what it left out."""
    dataset.table("traces")
    options = parse_options(Options, {"where": where, "score": dataset.manifest["options"].get("score")})
    condition = where_condition(options)
    needed = list(dict.fromkeys([*columns, *condition.meta.root_names()]))
    files = files_of(dataset.folder, dataset.manifest)
    if view is not None:
        dataset.view(view)
        decisions = dataset.decisions.filter(view=view)
        # The decision on the worse side of a pair lies in the shard of the better one.
        pairs = decisions.filter(col("paired_with").is_not_null()) if view == "preference" else decisions.clear()
        paired = pairs.select("trace_id", *DECISION_COLUMNS).collect()
    read = trace_reader(all_shards := shards.shards_in(files), needed, options)
    for number, shard in all_shards.items():
        if "traces" not in shard:
            continue
        traces = read(number, shard)
        if view is not None:
            own = scan([files[decisions_path(number)]], Decision).filter(col("paired_with").is_null(), view=view)
            found = pl.concat([own.select(paired.columns).collect(), paired]).filter(col("reason").is_null() == kept)
            traces = traces.join(found, on="trace_id", maintain_order="left")
        try:
            traces = traces.filter(condition)
        except pl.exceptions.PolarsError as error:
            raise UsageError(f"--where {where!r}: {str(error).splitlines()[0]}") from None
        if traces.height:
            yield shard, traces.select("row", *columns, *(DECISION_COLUMNS if view else ()))


def short_ids(dataset: Dataset, longest: int) -> pl.Expr:
    """A longer id becomes `START..END`, unless another has the same ends. Related traces often share a start."""
    whole, each = col("trace_id"), (longest - 2) // 2
    ends = whole.str.head(each) + ".." + whole.str.tail(each)
    hashes = dataset.traces.select(ends.hash()).collect(engine="streaming").to_series().sort()
    shared = hashes.filter(hashes == hashes.shift()).implode()
    return pl.when((whole.str.len_chars() > longest) & ~ends.hash().is_in(shared)).then(ends).otherwise(whole)

"""Finds traces in a built folder, by a condition on their columns or by their text. It holds one shard at a time."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import polars as pl
from polars import col

from tracemill.errors import UsageError
from tracemill.explore.dataset import Dataset
from tracemill.folder import shards
from tracemill.folder.frames import scan
from tracemill.folder.paths import decisions_path
from tracemill.folder.schema.tables import TABLES
from tracemill.folder.schema.views import Decision
from tracemill.folder.shards import Shard
from tracemill.options import Options
from tracemill.options.parsing import parse_options
from tracemill.pipeline.select.filters import trace_reader
from tracemill.pipeline.select.where import where_condition

DECISION_COLUMNS = ("reason", "split", "rows", "trained_tokens", "copy_of")

# What a search needs of each trace.
TRACE_COLUMNS = ("trace_id", "content_id", "reward", "phase", "step")
_KEPT = col("reason").is_null()
_CONTEXT_CHARACTERS = 120
_MOST_STEP_RANGES = 20
_FIELDS = "content", "tool_calls", "reasoning"
_MATCH_COLUMNS = "trace_id content_id node role field reward step before match after".split()
_JSON_UNESCAPES = {
    "\\\\": "\\",
    '\\"': '"',
    "\\/": "/",
    "\\b": "\b",
    "\\f": "\f",
    "\\n": "\n",
    "\\r": "\r",
    "\\t": "\t",
}
_AS_ONE_STRING = {"\\\\": "\\\\", '\\"': '\\"', '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"}


def options_with(dataset: Dataset, where: str | None) -> Options:
    """Returns options under which a condition sees the same names as it would in the folder's build."""
    return parse_options(Options, {"where": where, "score": dataset.manifest["options"].get("score")})


def equal_to(**values: str | int | None) -> str:
    """Returns the SQL condition that these columns have these values."""

    def test(value: str | int | None) -> str:
        if value is None:
            return "IS NULL"
        return "= '{}'".format(value.replace("'", "''")) if isinstance(value, str) else f"= {value}"

    return " AND ".join(f"{column} {test(value)}" for column, value in values.items())


def decision_reader(dataset: Dataset, view: str, columns: Sequence[str]) -> Callable[[int, pl.Expr], pl.DataFrame]:
    """Returns a function that reads a view's decisions on the traces of one shard, if they meet a condition."""
    if view not in dataset.views:
        # This raises if the folder lacks the view.
        dataset.view(view)
    decisions = dataset.decisions.filter(view=view)
    # The decision on the worse side of a pair lies in the shard of the better one.
    paired = (
        decisions.filter(col("paired_with").is_not_null()) if view == "preference" else decisions.clear()
    ).collect()

    def read(number: int, condition: pl.Expr) -> pl.DataFrame:
        own = scan([dataset.files[decisions_path(number)]], Decision).filter(col("paired_with").is_null(), view=view)
        return pl.concat([own, paired.lazy()]).filter(condition).select("trace_id", *columns).collect()

    return read


def chosen_traces(
    dataset: Dataset, columns: Sequence[str], where: str | None, view: str | None = None, decided: pl.Expr = _KEPT
) -> Iterator[tuple[Shard, pl.DataFrame]]:
    """Yields each shard with those of its traces that meet `where`, and whose decision in `view` meets `decided`.

    Each frame has `row`, the given columns and, if there is a view, the columns of its decision.
    """
    dataset.require_table("traces")
    options = options_with(dataset, where)
    condition = where_condition(options)
    needed = list(dict.fromkeys([*columns, *condition.meta.root_names(), "trace_id" if view else "nodes"]))
    read_decisions = decision_reader(dataset, view, DECISION_COLUMNS) if view else None
    all_shards = shards.shards_in(dataset.files)
    read = trace_reader(all_shards, needed, options)
    for number, shard in all_shards.items():
        if "traces" not in shard:
            continue
        traces = read({number: shard})
        try:
            traces = traces.filter(condition)
        except pl.exceptions.PolarsError as error:
            raise UsageError(f"--where {where!r}: {str(error).splitlines()[0]}") from None
        if read_decisions and traces.height:
            traces = traces.join(read_decisions(number, decided), on="trace_id", maintain_order="left")
        if traces.height:
            yield shard, traces.select("row", *columns, *(DECISION_COLUMNS if view else ()))


def short_ids(dataset: Dataset, longest: int) -> pl.Expr:
    """Returns an expression that shortens a long id to `START..END`, unless another id has the same two ends.

    The end is kept because related traces often share a start.
    """
    whole, each = col("trace_id"), (longest - 2) // 2
    ends = whole.str.head(each) + ".." + whole.str.tail(each)
    hashes = dataset.traces.select(ends.hash()).collect(engine="streaming").to_series().sort()
    shared = hashes.filter(hashes == hashes.shift()).implode()
    return pl.when((whole.str.len_chars() > longest) & ~ends.hash().is_in(shared)).then(ends).otherwise(whole)


class Search:
    """A search of messages. It gives the matches of one shard after another, and counts the traces that had one."""

    def __init__(self, pattern: str, roles: list[str], ignore_case: bool, literal: bool, remedy: str) -> None:
        expression = pl.escape_regex(pattern) if literal else pattern
        self._pattern = ("(?mi)" if ignore_case else "(?m)") + expression
        self._roles = roles
        self._tallies: list[pl.DataFrame] = []
        try:
            pl.Series([""]).str.contains(self._pattern)
        except pl.exceptions.PolarsError as error:
            causes = (line.removeprefix("error: ") for line in str(error).splitlines() if line.startswith("error: "))
            cause = next(causes, error)
            raise UsageError(f"{pattern!r} is no regular expression: {cause}. {remedy}") from None

    def matches(self, shard: Shard, traces: pl.DataFrame) -> pl.DataFrame:
        """Returns a row for each matching message of these traces, which come from `chosen_traces`."""
        sizes = shards.read(shard, "traces", ["nodes"])["nodes"].to_numpy()
        ends, first, last = np.cumsum(sizes), traces["row"][0], traces["row"][-1]
        start = int(ends[first] - sizes[first])
        messages = scan([shard["messages"]] if "messages" in shard else [], TABLES["messages"])
        messages = messages.slice(start, int(ends[last]) - start).with_row_index("at", start)
        found = self._with_context(self._first_matches(messages)).collect(engine="streaming")
        owners = np.searchsorted(ends, found["at"].to_numpy(), side="right").astype(np.uint32)
        found = found.with_columns(row=owners).join(traces, on="row", maintain_order="left")
        has_match = col("row").is_in(found["row"].implode())
        tally = traces.group_by("phase", "step", matched=has_match)
        self._tallies.append(tally.agg(traces=pl.len(), scored=col("reward").count(), reward=col("reward").sum()))
        return found.select(_MATCH_COLUMNS)

    def shares(self, by_step: bool) -> pl.DataFrame:
        """Returns how many traces have matched so far, and the mean reward of those and of the rest.

        With `by_step` there is a row for each step, or for each range of steps if there are many.
        """
        if not self._tallies:
            return pl.DataFrame()
        tallies = pl.concat(self._tallies)
        if not by_step:
            return tallies.select(_SHARES)
        rank = col("step").rank("dense").over("phase")
        steps_per_range = (rank.max().over("phase") - 1) // _MOST_STEP_RANGES + 1
        in_ranges = tallies.drop_nulls("step").with_columns(range=(rank - 1) // steps_per_range)
        ranges = in_ranges.group_by("phase", "range").agg(*_SHARES, first=col("step").min(), last=col("step").max())
        return ranges.sort("phase", "first", descending=[True, False])

    def _first_matches(self, messages: pl.LazyFrame) -> pl.LazyFrame:
        """Keeps the messages that match, each with the first field that does and that field's text."""
        if self._roles:
            messages = messages.filter(col("role").is_in(self._roles))
        call, holds = _call_text(pl.element()), pl.element().str.contains(self._pattern)
        in_calls = col("tool_calls").list.eval(call.str.contains(self._pattern)).list.any()
        found = messages.filter(pl.any_horizontal(col("content", "reasoning").str.contains(self._pattern), in_calls))
        found = found.with_columns(col("tool_calls").list.eval(call).list.filter(holds).list.first())
        fields = {name: pl.when(col(name).str.contains(self._pattern)) for name in _FIELDS}
        return found.select(
            *("at", "node", "role"),
            field=pl.coalesce(matches.then(pl.lit(name)) for name, matches in fields.items()),
            text=pl.coalesce(matches.then(name) for name, matches in fields.items()),
        )

    def _with_context(self, found: pl.LazyFrame) -> pl.LazyFrame:
        """Replaces each text with its first match and what stands before and after that."""
        text = col("text").str
        found = found.with_columns(start=text.find(self._pattern).cast(pl.Int64), match=text.extract(self._pattern, 0))
        shown = col("start").clip(upper_bound=_CONTEXT_CHARACTERS)
        return found.with_columns(
            before=text.slice(col("start") - shown, shown),
            after=text.slice(col("start") + col("match").str.len_chars(), _CONTEXT_CHARACTERS),
        ).drop("text")


def _call_text(call: pl.Expr) -> pl.Expr:
    """Returns a call's name and arguments with JSON's escapes undone, so that text is found as it was written."""
    logged = call.struct.field("arguments")
    escaped = pl.when(logged.str.contains(r'^\s*[{\["]')).then(logged)
    # Only a parser knows `\u`, and it takes the whole as one string once the quotes and layout are escaped.
    rare = pl.when(logged.str.contains(r"\\u")).then(escaped)
    parsed = ('"' + rare.str.replace_many(_AS_ONE_STRING) + '"').str.json_path_match("$")
    return call.struct.field("name") + " " + pl.coalesce(parsed, escaped.str.replace_many(_JSON_UNESCAPES), logged)


def _mean_reward(which: pl.Expr) -> pl.Expr:
    """Returns the mean reward over the chosen tallies."""
    return (col("reward").filter(which).sum() / col("scored").filter(which).sum()).fill_nan(None)


_SHARES = [
    col("traces").sum(),
    col("traces").filter("matched").sum().alias("matches"),
    _mean_reward(col("matched")).alias("matched_reward"),
    _mean_reward(~col("matched")).alias("other_reward"),
]

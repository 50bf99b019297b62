"""Search the text, reasoning and tool calls of messages, a row group at a time."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np
import polars as pl
from polars import col

from tracemill.errors import UsageError
from tracemill.folder import shards
from tracemill.folder.shards import Shard

# What a search needs of each trace.
TRACE_COLUMNS = ("trace_id", "content_id", "reward", "phase", "step", "nodes")
_CONTEXT_CHARACTERS = 120
_MOST_STEPS = 20


class Search:
    """Gives the matches of one shard after another, and keeps count of the traces that had one."""

    def __init__(self, pattern: str, roles: list[str], ignore_case: bool, literal: bool) -> None:
        expression = pl.escape_regex(pattern) if literal else pattern
        self._pattern, self._roles = f"(?m{'i' * ignore_case}){expression}", roles
        self._tallies: list[pl.DataFrame] = []
        try:
            pl.Series([""]).str.contains(self._pattern)
        except pl.exceptions.PolarsError as error:
            cause = next((line[7:] for line in str(error).splitlines() if line.startswith("error: ")), error)
            raise UsageError(f"{pattern!r} is no regular expression: {cause}. To find it as typed, add -F.") from None

    def matches(self, shard: Shard, traces: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """One row for each matching message of these traces. `row` gives their places in the shard."""
        matched = []
        for messages in self._messages(shard, traces):
            found = self._first_matches(messages).join(traces, on="row", maintain_order="left")
            matched.append(found["row"].unique())
            yield found.select(
                "trace_id", "content_id", "node", "role", "field", "reward", "step", "before", "match", "after"
            )
        has_match = col("row").is_in(pl.concat([traces["row"].clear(), *matched]).implode())
        tally = traces.group_by("phase", "step", matched=has_match)
        self._tallies.append(tally.agg(traces=pl.len(), scored=col("reward").count(), reward=col("reward").sum()))

    def shares(self, by_step: bool) -> pl.DataFrame:
        """How many traces matched, and the mean reward of those and of the rest. Many steps are taken in ranges."""
        if not self._tallies:
            return pl.DataFrame()
        tallies = pl.concat(self._tallies)
        if not by_step:
            return tallies.select(_SHARES)
        rank = col("step").rank("dense").over("phase")
        in_ranges = tallies.drop_nulls("step").with_columns(
            range=(rank - 1) // ((rank.max().over("phase") - 1) // _MOST_STEPS + 1)
        )
        ranges = in_ranges.group_by("phase", "range").agg(*_SHARES, first=col("step").min(), last=col("step").max())
        return ranges.sort("phase", "first", descending=[True, False])

    def _messages(self, shard: Shard, traces: pl.DataFrame) -> Iterator[pl.DataFrame]:
        if "messages" not in shard:
            return
        sizes = shards.read(shard, "traces", ["nodes"])["nodes"].to_numpy()
        owners = np.repeat(np.arange(len(sizes), dtype=np.uint32), sizes)
        chosen = np.isin(owners, traces["row"].to_numpy())
        with shards.open_parquet(shard["messages"]) as file:
            bounds = [0, *accumulate(file.metadata.row_group(g).num_rows for g in range(file.num_row_groups))]
            for group in range(file.num_row_groups):
                if chosen[rows := slice(*bounds[group : group + 2])].any():
                    table = file.read_row_group(group, ["node", "role", "content", "reasoning", "tool_calls"])
                    messages = pl.DataFrame(table).with_columns(row=owners[rows]).filter(chosen[rows])
                    yield messages.filter(col("role").is_in(self._roles)) if self._roles else messages

    def _first_matches(self, messages: pl.DataFrame) -> pl.DataFrame:
        call = pl.concat_str(pl.element().struct["name"], pl.element().struct["arguments"], separator=" ")
        texts = messages.with_columns(col("tool_calls").list.eval(_unescaped(call)).list.join("\n"))
        fields = ("content", "tool_calls", "reasoning")
        field = pl.coalesce(pl.when(col(name).str.contains(self._pattern)).then(pl.lit(name)) for name in fields)
        found = texts.with_columns(field=field).drop_nulls("field")
        found = found.with_columns(text=pl.coalesce(pl.when(col("field") == name).then(name) for name in fields))
        text = col("text").str
        found = found.with_columns(start=text.find(self._pattern).cast(pl.Int64), match=text.extract(self._pattern, 0))
        shown = col("start").clip(upper_bound=_CONTEXT_CHARACTERS)
        return found.with_columns(
            before=text.slice(col("start") - shown, shown),
            after=text.slice(col("start") + col("match").str.len_chars(), _CONTEXT_CHARACTERS),
        )


def _unescaped(call: pl.Expr) -> pl.Expr:
    """Arguments are JSON, where `print("é")` may be spelled `print(\\"\\u00e9\\")`. Other text stays as it is."""
    quoted = call.str.replace_many(["\\\\", '\\"', '"', "\n"], ["\\\\", '\\"', '\\"', "\\n"], leftmost=True)
    as_one_string = pl.when(call.str.contains("\\", literal=True)).then('"' + quoted + '"')
    return pl.coalesce(as_one_string.str.json_path_match("$"), call)


def _mean_reward(which: pl.Expr) -> pl.Expr:
    return (col("reward").filter(which).sum() / col("scored").filter(which).sum()).fill_nan(None)


_SHARES = [
    col("traces").sum(),
    col("traces").filter("matched").sum().alias("matches"),
    _mean_reward(col("matched")).alias("matched_reward"),
    _mean_reward(~col("matched")).alias("other_reward"),
]

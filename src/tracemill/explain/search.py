"""Search the text, reasoning and tool calls of messages, a few row groups at a time."""

from collections.abc import Iterator
from itertools import accumulate, groupby, pairwise

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from polars import col

from tracemill.errors import UsageError
from tracemill.folder import shards
from tracemill.folder.shards import Shard

# What a search needs of each trace.
TRACE_COLUMNS = ("trace_id", "content_id", "reward", "phase", "step")
_CONTEXT_CHARACTERS = 120
_MOST_STEPS = 20
_BATCH_BYTES = 32 << 20
_MESSAGE_COLUMNS = ["node", "role", "content", "reasoning", "tool_calls"]
_ESCAPES = {"\\\\": "\\", '\\"': '"', "\\/": "/", "\\n": "\n", "\\r": "\r", "\\t": "\t"}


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
        for messages, owners, chosen in _messages(shard, traces["row"].to_numpy()):
            if self._roles:
                chosen = chosen & pc.is_in(messages["role"], pa.array(self._roles)).to_numpy()
            if (found := self._first_matches(messages, chosen)).height:
                at = found["at"].to_numpy()
                places = pl.DataFrame(messages.select(["node", "role"]).take(at))
                found = found.with_columns(*places, row=owners[at])
                matched.append(found["row"].unique())
                yield self._in_context(found.join(traces, on="row", maintain_order="left"))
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

    def _first_matches(self, messages: pa.Table, chosen: np.ndarray) -> pl.DataFrame:
        """For each chosen message that matches, its position, the first field that does, and that field's text."""
        calls, everywhere = messages["tool_calls"], np.arange(messages.num_rows)
        fields = {
            "content": (everywhere, pl.Series(messages["content"])),
            "tool_calls": (pc.list_parent_indices(calls).to_numpy(), _call_texts(pl.Series(pc.list_flatten(calls)))),
            "reasoning": (everywhere, pl.Series(messages["reasoning"])),
        }
        found = []
        for field, (at, texts) in fields.items():
            hits = texts.str.contains(self._pattern).fill_null(False).to_numpy() & chosen[at]
            if hits.any():
                found.append(pl.DataFrame({"at": at[hits], "field": field, "text": texts.filter(hits)}))
        return pl.concat(found).unique("at", keep="first").sort("at") if found else pl.DataFrame()

    def _in_context(self, found: pl.DataFrame) -> pl.DataFrame:
        text = col("text").str
        found = found.with_columns(start=text.find(self._pattern).cast(pl.Int64), match=text.extract(self._pattern, 0))
        shown = col("start").clip(upper_bound=_CONTEXT_CHARACTERS)
        return found.select(
            *("trace_id", "content_id", "node", "role", "field", "reward", "step"),
            before=text.slice(col("start") - shown, shown),
            match="match",
            after=text.slice(col("start") + col("match").str.len_chars(), _CONTEXT_CHARACTERS),
        )


def _messages(shard: Shard, rows: np.ndarray) -> Iterator[tuple[pa.Table, np.ndarray, np.ndarray]]:
    """The row groups that hold some of these traces, with each message's trace and whether it is one of them."""
    if "messages" not in shard:
        return
    sizes = shards.read(shard, "traces", ["nodes"])["nodes"].to_numpy()
    owners = np.repeat(np.arange(len(sizes), dtype=np.uint32), sizes)
    chosen = np.repeat(np.bincount(rows, minlength=len(sizes)) > 0, sizes)
    with shards.open_parquet(shard["messages"]) as file:
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
        places = [slice(*ends) for ends in pairwise(accumulate((group.num_rows for group in groups), initial=0))]
        # Small row groups are read together, since each batch has a cost of its own.
        batch_of = np.cumsum([group.total_byte_size for group in groups]) // _BATCH_BYTES
        wanted = (number for number, place in enumerate(places) if chosen[place].any())
        for _, together in groupby(wanted, batch_of.__getitem__):
            numbers = list(together)
            own = np.r_[tuple(places[number] for number in numbers)]
            yield file.read_row_groups(numbers, _MESSAGE_COLUMNS), owners[own], chosen[own]


def _call_texts(calls: pl.Series) -> pl.Series:
    """Arguments are JSON, where `print("é")` may be spelled `print(\\"\\u00e9\\")`. Free text stays as it is."""
    logged = calls.struct.field("arguments")
    texts = logged.str.replace_many(_ESCAPES).zip_with(logged.str.starts_with("{"), logged)
    if len(rare := logged.str.contains(r"\\u").arg_true()):
        # Only a parser knows these, and it takes the whole as one string once the quotes are escaped.
        quoted = '"' + logged[rare].str.replace_many(["\\\\", '\\"', '"', "\n"], ["\\\\", '\\"', '\\"', "\\n"]) + '"'
        texts = texts.scatter(rare, quoted.str.json_path_match("$").fill_null(texts[rare]))
    return calls.struct.field("name") + " " + texts


def _mean_reward(which: pl.Expr) -> pl.Expr:
    return (col("reward").filter(which).sum() / col("scored").filter(which).sum()).fill_nan(None)


_SHARES = [
    col("traces").sum(),
    col("traces").filter("matched").sum().alias("matches"),
    _mean_reward(col("matched")).alias("matched_reward"),
    _mean_reward(~col("matched")).alias("other_reward"),
]

"""Reads the rows that a view wrote for one trace, and cuts them into passages to show."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from polars import col

from tracemill.errors import TracemillError
from tracemill.explore.dataset import Dataset
from tracemill.explore.readable import Piece, pieces
from tracemill.explore.transcript import find_trace, rows_of_trace
from tracemill.folder import shards
from tracemill.folder.schema.columns import JSON_LIST, schema_of
from tracemill.folder.schema.views import VIEW_ROWS
from tracemill.model.jsontext import loads
from tracemill.options import VIEWS, Options
from tracemill.options.parsing import parse_options
from tracemill.reading.tokenizer import load_tokenizer
from tracemill.views.tokens.encoder import IGNORED


class Passage(NamedTuple):
    """One message of a row, or a stretch of its tokens that is all in the loss or all outside it."""

    # A message's role, or what a stretch of tokens is.
    role: str
    # The message's column, or the positions of the tokens.
    remark: str
    trained: bool
    pieces: list[Piece]


class WrittenRow(NamedTuple):
    """One row of a view, ready to be shown."""

    # The columns that hold one value.
    facts: dict[str, Any]
    tools: list[str]
    passages: list[Passage]


def whole_trace_id(dataset: Dataset, view: str, start: str) -> str:
    """Returns the id of the trace that `start` stands for. In a release without `traces`, it searches the view."""
    if "traces" in dataset.tables:
        shard, row = find_trace(dataset.files, start)
        return str(shards.read(shards.shards_in(dataset.files)[shard], "traces", ["trace_id"])["trace_id"][row].as_py())
    ids = dataset.view(view).select("trace_id").filter(col("trace_id").str.starts_with(start)).unique().collect()
    if start in ids["trace_id"]:
        return start
    if ids.height != 1:
        how_many = "more than one trace" if ids.height else "no trace"
        raise TracemillError(f"{how_many} in the view {view} has an id that starts with {start!r}.")
    return str(ids.item())


def written_rows(dataset: Dataset, view: str, trace_id: str, shard: int | None = None) -> list[WrittenRow]:
    """Returns the rows that a view wrote for a trace, sooner if given its shard. A pair counts for both its sides."""
    everything = dataset.view(view)
    if view == "preference":
        rows = everything.filter((col("trace_id") == trace_id) | (col("rejected_trace_id") == trace_id)).collect()
    elif shard is None:
        rows = everything.filter(trace_id=trace_id).collect()
    else:
        rows = rows_of_trace(dataset.manifest, dataset.files, view, shard, trace_id).collect()
    # Recorded ids are of a tokenizer that the build does not know, so they are shown as numbers.
    decode = decoder(dataset) if rows.height and VIEWS[view].on_release == "retokenize" else _as_numbers
    columns = [field.name for field in schema_of(VIEW_ROWS[view]) if field.type == JSON_LIST and field.name != "tools"]
    found = []
    for row in rows.drop("trace_id", "run_id").iter_rows(named=True):
        facts = {name: value for name, value in row.items() if isinstance(value, str | int | float)}
        passages = _token_passages(row, decode) if "input_ids" in row else _message_passages(row, columns)
        found.append(WrittenRow(facts, row.get("tools") or [], list(passages)))
    return found


def decoder(dataset: Dataset) -> Callable[[list[int]], str]:
    """Returns a function that turns token ids into text with the build's tokenizer."""
    options = parse_options(Options, {"tokenizer": dataset.manifest["options"]["tokenizer"]})
    try:
        return partial(load_tokenizer(options).decode, clean_up_tokenization_spaces=False)
    except TracemillError as error:
        where = "A relative path is taken from the current folder, so run this where the build ran."
        raise TracemillError(f"the rows are decoded with the build's tokenizer. {where}\n{error}") from None


def _message_passages(row: dict[str, Any], columns: list[str]) -> Iterator[Passage]:
    """Yields a passage for each message in these columns of a row."""
    for column in columns:
        for at, message in enumerate(map(loads, row[column])):
            is_reply = column != "prompt" and message["role"] == "assistant"
            trained = row["trained"][at] if column == "messages" else is_reply
            yield Passage(message["role"], column, trained, list(pieces(message)))


def _token_passages(row: dict[str, Any], decode: Callable[[list[int]], str]) -> Iterator[Passage]:
    """Yields a row's tokens, cut wherever the loss begins or ends."""
    ids = row["input_ids"]
    in_loss = np.array(row["labels"]) != IGNORED if "labels" in row else np.array(row["loss_mask"])
    for start, end, trained in loss_stretches(in_loss):
        role = "trained" if trained else "context"
        yield Passage(role, f"tokens {start}:{end}", trained, [Piece("text", decode(ids[start:end]))])


def loss_stretches(in_loss: np.ndarray) -> Iterator[tuple[int, int, bool]]:
    """Yields the start and end of each stretch of tokens that is all in the loss or all outside it, and which."""
    changes = (np.flatnonzero(np.diff(in_loss)) + 1).tolist()
    for start, end in pairwise([0, *changes, len(in_loss)]):
        yield start, end, bool(in_loss[start])


def _as_numbers(ids: list[int]) -> str:
    return " ".join(map(str, ids))

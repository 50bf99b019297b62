"""The rows that a view wrote for one trace, cut into passages to read."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from polars import col

from tracemill.errors import TracemillError
from tracemill.explore.dataset import Dataset
from tracemill.folder.schema.columns import JSON_LIST, schema_of
from tracemill.folder.schema.views import VIEW_ROWS
from tracemill.model.jsontext import loads
from tracemill.options import VIEWS, Options
from tracemill.options.parsing import parse_options
from tracemill.reading.tokenizer import load_tokenizer
from tracemill.views.readable import Piece, pieces
from tracemill.views.tokens.sft_tokens import IGNORED


class Passage(NamedTuple):
    # A message's role, or what a stretch of tokens is.
    role: str
    remark: str
    trained: bool
    pieces: list[Piece]


class WrittenRow(NamedTuple):
    # The columns that hold one value.
    facts: dict[str, Any]
    tools: list[str]
    passages: list[Passage]


def id_in_view(dataset: Dataset, view: str, start: str) -> str:
    """For a release that has no table of traces."""
    ids = dataset.view(view).select("trace_id").filter(col("trace_id").str.starts_with(start)).unique().collect()
    if start not in ids["trace_id"] and ids.height != 1:
        how_many = "more than one trace" if ids.height else "no trace"
        raise TracemillError(f"{how_many} in the view {view} has an id that starts with {start!r}.")
    return start if ids.height > 1 else str(ids.item())


def written_rows(dataset: Dataset, view: str, trace_id: str) -> list[WrittenRow]:
    rows, own = dataset.view(view), col("trace_id") == trace_id
    found = rows.filter(own | (col("rejected_trace_id") == trace_id) if view == "preference" else own).collect()
    schema = schema_of(VIEW_ROWS[view])
    # Recorded ids are of a tokenizer that the build does not know.
    decode = _decoder(dataset) if found.height and VIEWS[view].on_release == "retokenize" else _as_numbers
    conversations = [field.name for field in schema if field.type == JSON_LIST and field.name != "tools"]
    return [
        WrittenRow(
            {n: v for n, v in row.items() if n not in ("trace_id", "run_id") and isinstance(v, str | int | float)},
            row.get("tools") or [],
            list(_stretches(row, decode) if "input_ids" in row else _messages(row, conversations)),
        )
        for row in found.iter_rows(named=True)
    ]


def _decoder(dataset: Dataset) -> Callable[[list[int]], str]:
    options = parse_options(Options, {"tokenizer": dataset.manifest["options"]["tokenizer"]})
    try:
        return partial(load_tokenizer(options).decode, clean_up_tokenization_spaces=False)
    except TracemillError as error:
        where = "A relative path is taken from the current folder, so run this where the build ran."
        raise TracemillError(f"the rows are decoded with the build's tokenizer. {where}\n{error}") from None


def _messages(row: dict[str, Any], columns: list[str]) -> Iterator[Passage]:
    for column in columns:
        for at, message in enumerate(map(loads, row[column])):
            is_reply = column != "prompt" and message["role"] == "assistant"
            trained = row["trained"][at] if column == "messages" else is_reply
            yield Passage(message["role"], column, trained, list(pieces(message)))


def _stretches(row: dict[str, Any], decode: Callable[[list[int]], str]) -> Iterator[Passage]:
    ids, in_loss = (
        row["input_ids"],
        np.array(row["labels"]) != IGNORED if "labels" in row else np.array(row["loss_mask"]),
    )
    for start, end in pairwise([0, *(np.flatnonzero(np.diff(in_loss)) + 1).tolist(), len(ids)]):
        role = "trained" if in_loss[start] else "context"
        yield Passage(role, f"tokens {start}:{end}", role == "trained", [Piece("text", decode(ids[start:end]))])


def _as_numbers(ids: list[int]) -> str:
    return " ".join(map(str, ids))

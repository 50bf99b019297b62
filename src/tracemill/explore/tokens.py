"""Reads a trace's tokens one by one, each with its label, logprob and advantage, so that they can be shaded."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, repeat
from typing import Any, NamedTuple

import numpy as np

from tracemill.errors import TracemillError
from tracemill.explore.dataset import Dataset
from tracemill.explore.transcript import Place, open_tree, rows_of_trace
from tracemill.explore.written_rows import decoder, loss_stretches
from tracemill.folder.trees import Tree, leaves
from tracemill.views.tokens.encoder import IGNORED

Decode = Callable[[list[int]], str]
# For each node, the positions of its tokens that are trained, each with its advantage.
Credit = dict[int, dict[int, float | None]]


class Token(NamedTuple):
    # Its text or, where that is not known, None.
    text: str | None
    id: int | None
    trained: bool
    logprob: float | None = None
    advantage: float | None = None


class Stretch(NamedTuple):
    """The tokens of one message, or of one part of a row. They are made only if they are asked for."""

    heading: str
    # The text that was logged beside them.
    logged: str | None
    size: int
    tokens: Callable[[], list[Token]]


def rendered_stretches(dataset: Dataset, place: Place, trace_id: str) -> list[Stretch]:
    """Returns the tokens of a trace's rows in `sft-tokens`, cut wherever the loss begins or ends."""
    rows = rows_of_trace(dataset.manifest, dataset.files, "sft-tokens", place[0], trace_id).collect()
    decode = decoder(dataset) if rows.height else str

    def stretch(number: int, ids: list[int], start: int, end: int, trained: bool) -> Stretch:
        def tokens() -> list[Token]:
            return list(map(Token, _spelled(ids[start:end], decode), ids[start:end], repeat(trained)))

        return Stretch(f"row {number}, tokens {start:,} to {end - 1:,}", None, end - start, tokens)

    return [
        stretch(number, ids, *bounds)
        for number, (ids, labels) in enumerate(rows.select("input_ids", "labels").iter_rows(), 1)
        for bounds in loss_stretches(np.array(labels) != IGNORED)
    ]


def labelling_view(dataset: Dataset) -> str | None:
    """Returns the view that says which recorded tokens are trained, if the folder has one."""
    return next((view for view in ("rl", "rl-tree") if view in dataset.views), None)


def recorded_stretches(dataset: Dataset, place: Place, trace_id: str) -> list[Stretch]:
    """Returns the tokens that were recorded on each message. Labels and advantages are those of `labelling_view`."""
    rows = []
    if view := labelling_view(dataset):
        own = rows_of_trace(dataset.manifest, dataset.files, view, place[0], trace_id)
        shape = ["branch"] if view == "rl" else ["input_ids", "parents"]
        rows = own.select(*shape, "loss_mask", "advantage", "advantages").collect().to_dicts()
    with open_tree(dataset.files, place) as tree:
        ids, masks, logprobs = (_arrays(tree, name) for name in ("token_ids", "mask", "logprobs"))
        credit = _credit(tree, rows, list(map(len, ids))) if view == "rl" else _tree_credit(tree, rows, ids, masks)
        messages, spellings = tree.nodes, tree.column("token_bytes")
    replies = [(each, message.content) for each, message in zip(ids, messages, strict=True) if message.sampled]
    decode = _fitting_decoder(dataset, replies)

    def tokens(node: int) -> list[Token]:
        size = len(ids[node]) or len(logprobs[node])
        sampled = np.flatnonzero(masks[node]).tolist() if len(masks[node]) else range(size)
        known_ids = ids[node].tolist() or [None] * size
        texts = dict(enumerate(_spelled(known_ids, decode))) if decode and len(ids[node]) else {}
        if not texts and len(spellings[node] or ()) == len(sampled):
            texts = {at: raw.decode(errors="replace") for at, raw in zip(sampled, spellings[node] or (), strict=True)}
        chances = dict(zip(sampled, logprobs[node].tolist(), strict=False))
        trained = credit.get(node, {})
        return [
            Token(texts.get(at), known_ids[at], at in trained, chances.get(at), trained.get(at)) for at in range(size)
        ]

    return [
        Stretch(f"[{node}] {message.role}", message.content, size, lambda node=node: tokens(node))  # type: ignore[misc]
        for node, message in enumerate(messages)
        if (size := len(ids[node]) or len(logprobs[node]))
    ]


def _arrays(tree: Tree, name: str) -> list[np.ndarray]:
    return [tree.batch.numbers(name).at(tree.first + node) for node in range(tree.size)]


def _credit(tree: Tree, rows: list[dict[str, Any]], sizes: list[int]) -> Credit:
    """Returns what a trace's rows in `rl` train."""
    credit: Credit = {}
    ends = leaves(tree.column("parent"))
    for row in rows:
        start = 0
        for node in tree.path_to(ends[row["branch"]]):
            for at in np.flatnonzero(row["loss_mask"][start : start + sizes[node]]).tolist():
                credit.setdefault(node, {})[at] = _advantage(row, start + at)
            start += sizes[node]
    return credit


def _tree_credit(tree: Tree, rows: list[dict[str, Any]], ids: list[np.ndarray], masks: list[np.ndarray]) -> Credit:
    """Does the same for the row of `rl-tree`, in which a token is known by a hash of the path that leads to it."""
    trained: dict[int, float | None] = {}
    for row in rows:
        paths = {-1: 0}
        for at, (parent, token) in enumerate(zip(row["parents"], row["input_ids"], strict=True)):
            paths[at] = hash((paths[parent], token))
            if row["loss_mask"][at]:
                trained[paths[at]] = _advantage(row, at)
    credit: Credit = {}
    ends: dict[int | None, int] = {None: 0}
    for node, parent in enumerate(tree.column("parent") if trained else ()):
        own = list(accumulate(ids[node].tolist(), lambda path, token: hash((path, token)), initial=ends[parent]))
        ends[node], sampled = own[-1], np.flatnonzero(masks[node]).tolist()
        if all(own[at + 1] in trained for at in sampled):
            credit[node] = {at: trained[own[at + 1]] for at in sampled}
    return credit


def _advantage(row: dict[str, Any], at: int) -> float | None:
    """Returns the advantage of one token: the row's or, if that has none, the token's own."""
    advantage: float | None = (
        row["advantages"][at] if row["advantage"] is None and row["advantages"] else row["advantage"]
    )
    return advantage


def _fitting_decoder(dataset: Dataset, replies: Sequence[tuple[np.ndarray, str | None]]) -> Decode | None:
    """Returns the build's tokenizer, if it has one and that spells the first recorded reply as it was logged."""
    ids, text = next(((ids, text) for ids, text in replies if len(ids) and text), (None, ""))
    if ids is None or not dataset.manifest["options"].get("tokenizer"):
        return None
    try:
        decode = decoder(dataset)
    except TracemillError:
        return None
    return decode if text.strip() in decode(ids.tolist()) else None


def _spelled(ids: Sequence[Any], decode: Decode) -> Iterator[str]:
    """Yields each token's text. It is decoded behind the token before it, as some tokenizers drop a leading space."""
    for at, token in enumerate(ids):
        before = decode([ids[at - 1]]) if at else ""
        both = decode([ids[at - 1], token]) if at else ""
        yield both.removeprefix(before) if at and both.startswith(before) else decode([token])

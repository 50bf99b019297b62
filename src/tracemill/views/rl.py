"""The rl view: each branch's recorded arrays, joined and aligned token for token."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from tracemill.folder.schema.views import LossWeights, Rl
from tracemill.folder.trees import Branch, MessageBatch
from tracemill.model.arrays import to_numpy
from tracemill.model.columns import RawArray, SamplingMask, TopLogprobs
from tracemill.views.view_input import LeftOut, ViewInput

STREAMS = "^(reference_logprobs$|trainer_logprobs$|entropies$|loss_weights/)"


class _Disagreement(Exception):
    pass


def rl(item: ViewInput) -> Iterator[Rl | LeftOut]:
    rows: list[Rl | LeftOut] = []
    weighted: set[int] = set()
    try:
        for branch in item.token_branches:
            rows.append(_row(item, branch, weighted))
    except _Disagreement as error:
        rows = [LeftOut(f"its arrays disagree in length ({error})")]
    yield from rows


class _Path:
    """The batch rows along a branch, with each one's number of tokens and of sampled tokens."""

    def __init__(self, batch: MessageBatch, rows: list[int]) -> None:
        self.batch, self.rows = batch, rows
        self.tokens = self.lengths("token_ids")
        if self.lengths("mask") != self.tokens:
            raise _Disagreement("mask")
        self.mask = self.joined("mask")
        self.bounds = list(pairwise(accumulate(self.tokens, initial=0)))
        self.sampled = [np.count_nonzero(self.mask[start:end]) for start, end in self.bounds]

    def lengths(self, column: str) -> list[int]:
        offsets = self.batch.numbers(column).offsets
        return [offsets[row + 1] - offsets[row] for row in self.rows]

    def joined(self, column: str) -> np.ndarray:
        lists, rows = self.batch.numbers(column), self.rows
        if rows[-1] - rows[0] + 1 == len(rows):
            return lists.flat[lists.offsets[rows[0]] : lists.offsets[rows[-1] + 1]]
        return np.concatenate([lists.at(row) for row in rows])

    def spread(
        self, name: str, values: np.ndarray, lengths: Sequence[int], needed: Sequence[bool]
    ) -> np.ndarray | None:
        """Put one value per sampled token in its place. Null unless every `needed` node recorded the stream."""
        if any(length not in (0, sampled) for length, sampled in zip(lengths, self.sampled, strict=True)):
            raise _Disagreement(name)
        absent = [at for at, length in enumerate(lengths) if not length and self.sampled[at]]
        if not len(values) or any(needed[at] for at in absent):
            return None
        places = self.mask.copy() if absent else self.mask
        for at in absent:
            places[slice(*self.bounds[at])] = False
        aligned = np.zeros(len(places), values.dtype)
        aligned[places] = values
        return aligned

    def spread_column(self, column: str, needed: Sequence[bool]) -> np.ndarray | None:
        if not self.batch.numbers(column).offsets[-1]:
            return None
        lengths = self.lengths(column)
        return self.spread(column.partition(".")[0], self.joined(column), lengths, needed) if any(lengths) else None


def _row(item: ViewInput, branch: Branch, weighted: set[int]) -> Rl | LeftOut:
    batch, first = item.tree.batch, item.tree.first
    path = _Path(batch, [first + node for node in branch.path])
    trained = [node in branch.trained for node in branch.path]
    if not any(count for count, is_trained in zip(path.sampled, trained, strict=True) if is_trained):
        return LeftOut("no token ids were recorded")
    if path.mask[0]:
        return LeftOut("the prompt's token ids were not recorded")
    loss_mask = path.mask.copy()
    for bounds, count, is_trained in zip(path.bounds, path.sampled, trained, strict=True):
        if count and not is_trained:
            loss_mask[slice(*bounds)] = False
    everywhere = [True] * len(trained)
    logprobs = path.spread_column("logprobs", everywhere)
    if logprobs is None and any(path.lengths("logprobs")):
        raise _Disagreement("logprobs")
    advantages = path.spread_column("advantages", trained)
    advantage = item.selection.advantage
    if item.options.advantage == "recorded" and advantage is None:
        if advantages is None:
            return LeftOut("no advantage was recorded")
        credit = advantages[loss_mask]
        advantage = float(credit[0]) if (credit == credit[0]).all() else None
        if advantage == 0 and item.options.drop_zero_advantage:
            return LeftOut("--drop-zero-advantage")
    all_named = batch.named_arrays(STREAMS)
    named = [{name: to_numpy(array) for name, array in all_named[row].items()} for row in path.rows]
    # A count of 0 already says that nothing was recorded, so these two may be partial.
    counts = [
        path.spread_column(f"{column}.counts", [False] * len(trained)) for column in ("sampling_mask", "top_logprobs")
    ]
    return Rl(
        *item.ids,
        reward=item.trace["reward"],
        branch=branch.number,
        group_id=item.trace["group_id"],
        advantage=advantage,
        num_tokens=len(loss_mask),
        input_ids=path.joined("token_ids"),
        loss_mask=loss_mask,
        logprobs=logprobs,
        advantages=advantages,
        reference_logprobs=_named_stream(path, named, trained, "reference_logprobs") if any(named) else None,
        loss_weights=_loss_weights(path, named, weighted) if any(named) else None,
        routed_experts=_routing(path),
        sampling_mask=None if counts[0] is None else SamplingMask(path.joined("sampling_mask.ids"), counts[0]),
        top_logprobs=None
        if counts[1] is None
        else TopLogprobs(path.joined("top_logprobs.ids"), path.joined("top_logprobs.logprobs"), counts[1]),
        step=item.trace["step"],
        task_key=item.trace["task_key"],
        truncated=item.trace["truncated"],
        temperature=item.trace["temperature"],
        trainer_logprobs=_measured(path, named, trained, "trainer_logprobs") if any(named) else None,
        entropies=_measured(path, named, trained, "entropies") if any(named) else None,
    )


def _named_stream(path: _Path, named: list[dict[str, np.ndarray]], trained: list[bool], name: str) -> np.ndarray | None:
    parts = [arrays.get(name, np.empty(0, np.float32)) for arrays in named]
    return path.spread(name, np.concatenate(parts), [len(part) for part in parts], trained)


def _measured(path: _Path, named: list[dict[str, np.ndarray]], trained: list[bool], name: str) -> np.ndarray | None:
    """No loss needs such a stream, so one that does not fit is null and costs no row."""
    try:
        return _named_stream(path, named, trained, name)
    except _Disagreement:
        return None


def _loss_weights(path: _Path, named: list[dict[str, np.ndarray]], weighted: set[int]) -> list[LossWeights] | None:
    """Weights can lie on any node, so here every shared node counts once, not only the replies."""
    streams: dict[str, np.ndarray] = {}
    for row, (start, end), arrays in zip(path.rows, path.bounds, named, strict=True):
        for name, weights in arrays.items():
            if name.startswith("loss_weights/") and len(weights):
                if len(weights) != end - start:
                    raise _Disagreement("loss_weights")
                stream = streams.setdefault(name.partition("/")[2], np.zeros(len(path.mask), np.float32))
                stream[start:end] = 0 if row in weighted else weights
    weighted.update(path.rows)
    return [LossWeights(*stream) for stream in sorted(streams.items())] or None


def _routing(path: _Path) -> RawArray | None:
    """Null if any node with tokens lacks routing. The type is chosen per turn, so the branch takes the widest."""
    column = path.batch.values("routed_experts")
    recorded = [(column[row], tokens) for row, tokens in zip(path.rows, path.tokens, strict=True) if tokens]
    if any(raw is None for raw, _ in recorded):
        return None
    parts = [to_numpy(RawArray(**raw)) for raw, _ in recorded]
    if any(part.shape != (tokens, *parts[0].shape[1:]) for part, (_, tokens) in zip(parts, recorded, strict=True)):
        raise _Disagreement("routed_experts")
    joined = np.concatenate(parts)
    return RawArray(joined.dtype.name, list(joined.shape), joined.tobytes())

"""Makes the rl view: each branch's recorded arrays, joined and aligned token for token."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from tracemill.folder.schema.views import LossWeights, Rl
from tracemill.folder.trees import Branch, MessageBatch
from tracemill.model.arrays import to_numpy
from tracemill.model.columns import RawArray, SamplingMask, TopLogprobs
from tracemill.views.reasons import LeftOut, Reason
from tracemill.views.view_input import ViewInput

# The entries of `messages.arrays` that reach a row.
STREAMS = "^(reference_logprobs$|trainer_logprobs$|entropies$|loss_weights/)"


class Disagreement(Exception):
    """An array, which the message names, does not have the length that its tokens call for."""


def rl(trace: ViewInput) -> Iterator[Rl | LeftOut]:
    """Yields a row for each branch. A trace whose arrays disagree anywhere gives none."""
    rows: list[Rl | LeftOut]
    # A bad reply gets no weight in any loss.
    weighted = {trace.tree.first + node for node in trace.bad_replies}
    try:
        rows = [branch_row(trace, branch, weighted) for branch in trace.token_branches]
    except Disagreement as error:
        rows = [LeftOut(Reason.ARRAYS_DISAGREE.about(str(error)))]
    yield from rows
    yield from [LeftOut(Reason.BAD_REPLY)] * len(trace.bad_replies)


def branch_row(trace: ViewInput, branch: Branch, weighted: set[int], has_context: bool = False) -> Rl | LeftOut:
    """Joins the arrays of one branch. `weighted` holds the messages whose loss weights an earlier row has.

    With `has_context`, the path is only the end of a branch, and tokens come before it.
    """
    path = _Path(trace.tree.batch, [trace.tree.first + node for node in branch.path])
    trained = [node in branch.trained for node in branch.path]
    if not any(count for count, is_trained in zip(path.sampled, trained, strict=True) if is_trained):
        return LeftOut(Reason.NO_TOKEN_IDS)
    if path.mask[0] and not has_context:
        return LeftOut(Reason.NO_PROMPT_IDS)
    loss_mask = path.loss_mask(trained)

    logprobs = path.spread_column("logprobs", needed=[True] * len(trained))
    if logprobs is None and any(path.lengths("logprobs")):
        raise Disagreement("logprobs")
    advantages = path.spread_column("advantages", needed=trained)
    advantage = trace.selection.advantage
    if trace.options.advantage == "recorded" and advantage is None:
        if advantages is None:
            return LeftOut(Reason.NO_ADVANTAGE)
        credit = advantages[loss_mask]
        advantage = float(credit[0]) if (credit == credit[0]).all() else None
        if advantage == 0 and trace.options.drop_zero_advantage:
            return LeftOut(Reason.ZERO_ADVANTAGE)

    sampling_mask, top_logprobs = path.sampling_mask(), path.top_logprobs()
    return Rl(
        *trace.ids,
        reward=trace.columns["reward"],
        branch=branch.number,
        group_id=trace.columns["group_id"],
        advantage=advantage,
        num_tokens=len(loss_mask),
        input_ids=path.joined("token_ids"),
        loss_mask=loss_mask,
        logprobs=logprobs,
        advantages=advantages,
        reference_logprobs=path.stream("reference_logprobs", trained),
        loss_weights=path.loss_weights(weighted),
        routed_experts=path.routed_experts(),
        sampling_mask=sampling_mask,
        top_logprobs=top_logprobs,
        step=trace.columns["step"],
        task_key=trace.columns["task_key"],
        truncated=trace.columns["truncated"],
        temperature=trace.columns["temperature"],
        trainer_logprobs=path.optional_stream("trainer_logprobs", trained),
        entropies=path.optional_stream("entropies", trained),
        phase=trace.columns["phase"],
        model=trace.columns["model"],
    )


def repeated_tokens(rows: Sequence[Rl]) -> int:
    """Counts the tokens with which each of a trace's rows repeats the start of the row before it."""
    repeated = 0
    for earlier, later in pairwise(row.input_ids for row in rows):
        differs = earlier[: len(later)] != later[: len(earlier)]
        repeated += int(differs.argmax()) if differs.any() else len(differs)
    return repeated


class _Path:
    """The messages along a branch, as rows of their batch. Each list has one value for each message."""

    def __init__(self, batch: MessageBatch, rows: list[int]) -> None:
        self.batch, self.rows = batch, rows
        self.tokens = self.lengths("token_ids")
        if self.lengths("mask") != self.tokens:
            raise Disagreement("mask")
        self.mask = self.joined("mask")
        self.bounds = list(pairwise(accumulate(self.tokens, initial=0)))
        self.sampled = [np.count_nonzero(self.mask[start:end]) for start, end in self.bounds]

    def lengths(self, column: str) -> list[int]:
        """Returns the length of each message's list in a column."""
        offsets = self.batch.numbers(column).offsets
        return [offsets[row + 1] - offsets[row] for row in self.rows]

    def joined(self, column: str) -> np.ndarray:
        """Returns the messages' lists end to end, with no copy if they are neighbours in the batch."""
        lists, first, last = self.batch.numbers(column), self.rows[0], self.rows[-1]
        if last - first + 1 == len(self.rows):
            return lists.flat[lists.offsets[first] : lists.offsets[last + 1]]
        return np.concatenate([lists.at(row) for row in self.rows])

    def loss_mask(self, trained: Sequence[bool]) -> np.ndarray:
        """Marks the sampled tokens of the trained messages."""
        mask = self.mask.copy()
        for (start, end), count, is_trained in zip(self.bounds, self.sampled, trained, strict=True):
            if count and not is_trained:
                mask[start:end] = False
        return mask

    def spread_column(self, column: str, needed: Sequence[bool]) -> np.ndarray | None:
        """Returns a column's values aligned with the tokens, or None unless every `needed` message has them."""
        if not self.batch.numbers(column).offsets[-1]:
            return None
        lengths = self.lengths(column)
        if not any(lengths):
            return None
        return self._spread(column.partition(".")[0], self.joined(column), lengths, needed)

    def stream(self, name: str, needed: Sequence[bool]) -> np.ndarray | None:
        """Returns the same as `spread_column`, for an entry of `arrays`."""
        if not self._streams:
            return None
        parts = [arrays.get(name, np.empty(0, np.float32)) for arrays in self._streams]
        return self._spread(name, np.concatenate(parts), [len(part) for part in parts], needed)

    def optional_stream(self, name: str, needed: Sequence[bool]) -> np.ndarray | None:
        """Returns a stream that no loss needs. One that does not fit is None, and costs no row."""
        try:
            return self.stream(name, needed)
        except Disagreement:
            return None

    def sampling_mask(self) -> SamplingMask | None:
        counts = self._counts("sampling_mask")
        return None if counts is None else SamplingMask(self.joined("sampling_mask.ids"), counts)

    def top_logprobs(self) -> TopLogprobs | None:
        counts = self._counts("top_logprobs")
        if counts is None:
            return None
        return TopLogprobs(self.joined("top_logprobs.ids"), self.joined("top_logprobs.logprobs"), counts)

    def loss_weights(self, weighted: set[int]) -> list[LossWeights] | None:
        """Returns the weights, with 0 on the messages in `weighted`, and adds these messages to it.

        Weights can lie on any message, so here every shared one counts once, not only the replies.
        """
        if not self._streams:
            return None
        streams: dict[str, np.ndarray] = {}
        for row, (start, end), arrays in zip(self.rows, self.bounds, self._streams, strict=True):
            for name, weights in arrays.items():
                if name.startswith("loss_weights/") and len(weights):
                    if len(weights) != end - start:
                        raise Disagreement("loss_weights")
                    stream = streams.setdefault(name.partition("/")[2], np.zeros(len(self.mask), np.float32))
                    stream[start:end] = 0 if row in weighted else weights
        weighted.update(self.rows)
        return [LossWeights(*stream) for stream in sorted(streams.items())] or None

    def routed_experts(self) -> RawArray | None:
        """Returns the routing, or None if a message with tokens lacks it.

        Its type is chosen for each turn, so the branch takes the widest.
        """
        column = self.batch.values("routed_experts")
        recorded = [(column[row], tokens) for row, tokens in zip(self.rows, self.tokens, strict=True) if tokens]
        if any(raw is None for raw, _ in recorded):
            return None
        parts = [to_numpy(RawArray(**raw)) for raw, _ in recorded]
        if any(part.shape != (tokens, *parts[0].shape[1:]) for part, (_, tokens) in zip(parts, recorded, strict=True)):
            raise Disagreement("routed_experts")
        joined = np.concatenate(parts)
        return RawArray(joined.dtype.name, list(joined.shape), joined.tobytes())

    @cached_property
    def _streams(self) -> list[dict[str, np.ndarray]]:
        """Each message's entries of `arrays`, or an empty list if none has any."""
        named = self.batch.named_arrays(STREAMS)
        streams = [{name: to_numpy(array) for name, array in named[row].items()} for row in self.rows]
        return streams if any(streams) else []

    def _counts(self, column: str) -> np.ndarray | None:
        # A count of 0 already says that nothing was recorded, so no message needs to have one.
        return self.spread_column(f"{column}.counts", needed=[False] * len(self.rows))

    def _spread(
        self, name: str, values: np.ndarray, lengths: Sequence[int], needed: Sequence[bool]
    ) -> np.ndarray | None:
        """Puts one value for each sampled token in its place, and 0 elsewhere."""
        if any(length not in (0, sampled) for length, sampled in zip(lengths, self.sampled, strict=True)):
            raise Disagreement(name)
        absent = [at for at, length in enumerate(lengths) if not length and self.sampled[at]]
        if not len(values) or any(needed[at] for at in absent):
            return None
        places = self.mask.copy() if absent else self.mask
        for at in absent:
            places[slice(*self.bounds[at])] = False
        aligned = np.zeros(len(places), values.dtype)
        aligned[places] = values
        return aligned

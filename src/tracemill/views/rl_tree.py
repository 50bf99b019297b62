"""Makes the rl-tree view: the tokens of all a trace's `rl` rows as one tree, which holds each distinct prefix once.

Each branch gives a stretch: the arrays of its messages that no earlier branch holds. The stretches are laid end to
end, and a token is named by its index there. Stretches can still begin alike, as when a template rewrites the middle
of a message, so `_Trie` joins equal tokens and then puts them in depth-first order.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tracemill.folder.schema.views import LossWeights, Rl, RlTree
from tracemill.folder.trees import Branch
from tracemill.model.arrays import to_numpy
from tracemill.model.columns import RawArray, SamplingMask, TopLogprobs
from tracemill.views.reasons import LeftOut, Reason
from tracemill.views.rl import Disagreement, branch_row
from tracemill.views.view_input import ViewInput

# In place of a token's index: the start of the conversation.
_START = -1


def rl_tree(trace: ViewInput) -> Iterator[RlTree | LeftOut]:
    """Yields a trace's row, and a `LeftOut` for each branch that `rl` would leave out."""
    rows: list[RlTree | LeftOut]
    try:
        stretches, follows, left_out = _stretches(trace)
        rows = [*left_out, _row(stretches, follows)] if stretches else [*left_out]
    except Disagreement as error:
        rows = [LeftOut(Reason.ARRAYS_DISAGREE.about(str(error)))]
    yield from rows
    yield from [LeftOut(Reason.BAD_REPLY)] * len(trace.bad_replies)


def _stretches(trace: ViewInput) -> tuple[list[Rl], list[int], list[LeftOut]]:
    """Returns each branch's new messages as a row, the token that each row follows, and the branches left out."""
    lengths, first = trace.tree.batch.numbers("token_ids"), trace.tree.first
    stretches, follows, left_out = list[Rl](), list[int](), list[LeftOut]()
    # For each message that a stretch holds, the last token up to its end.
    last_token: dict[int, int] = {}
    # A bad reply gets no weight in any loss.
    weighted = {first + node for node in trace.bad_replies}
    tokens = 0
    for number, path, trained in trace.token_branches:
        shared = len(path)
        while shared and path[shared - 1] not in last_token:
            shared -= 1
        before = last_token[path[shared - 1]] if shared else _START
        row = branch_row(trace, Branch(number, path[shared:], trained), weighted.copy(), has_context=before != _START)
        if isinstance(row, LeftOut):
            left_out.append(row)
            continue
        stretches.append(row)
        follows.append(before)
        for node in path[shared:]:
            if length := lengths.length(first + node):
                tokens += length
                before = tokens - 1
            last_token[node] = before
    return stretches, follows, left_out


def _row(stretches: Sequence[Rl], follows: Sequence[int]) -> RlTree:
    """Joins the stretches into a tree, and puts each of their arrays in its order."""
    ids = np.concatenate([row.input_ids for row in stretches])
    loss_mask = np.concatenate([row.loss_mask for row in stretches])
    weights = _loss_weights(stretches)
    in_loss = np.logical_or.reduce([loss_mask, *(values != 0 for values in weights.values())])

    trie = _Trie(ids, in_loss)
    for row, before in zip(stretches, follows, strict=True):
        trie.add(row.num_tokens, before)
    order, position_ids, parents, subtree_end = trie.depth_first()

    def per_token(name: str) -> np.ndarray | None:
        parts = [getattr(row, name) for row in stretches]
        return None if any(part is None for part in parts) else np.concatenate(parts)[order]

    logprobs = per_token("logprobs")
    if logprobs is None and any(row.logprobs is not None for row in stretches):
        raise Disagreement("logprobs")
    sampling_mask = _lists_in_order(stretches, "sampling_mask", order)
    top_logprobs = _lists_in_order(stretches, "top_logprobs", order)
    first = stretches[0]
    return RlTree(
        first.trace_id,
        first.run_id,
        first.reward,
        group_id=first.group_id,
        advantage=first.advantage if all(row.advantage == first.advantage for row in stretches) else None,
        num_tokens=len(order),
        input_ids=ids[order],
        position_ids=position_ids,
        parents=parents,
        subtree_end=subtree_end,
        loss_mask=loss_mask[order],
        logprobs=logprobs,
        advantages=per_token("advantages"),
        reference_logprobs=per_token("reference_logprobs"),
        trainer_logprobs=per_token("trainer_logprobs"),
        entropies=per_token("entropies"),
        loss_weights=[LossWeights(name, values[order]) for name, values in sorted(weights.items())] or None,
        routed_experts=_routed_experts(stretches, order),
        sampling_mask=SamplingMask(*sampling_mask) if sampling_mask else None,
        top_logprobs=TopLogprobs(*top_logprobs) if top_logprobs else None,
        step=first.step,
        task_key=first.task_key,
        truncated=first.truncated,
        temperature=first.temperature,
        phase=first.phase,
        model=first.model,
    )


def _loss_weights(stretches: Sequence[Rl]) -> dict[str, np.ndarray]:
    """Returns each named weight for all tokens, with 0 on the stretches that lack it."""
    starts = [0, *accumulate(row.num_tokens for row in stretches)]
    weights: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(starts[-1], np.float32))
    for start, row in zip(starts, stretches, strict=False):
        for name, values in row.loss_weights or ():
            weights[name][start : start + len(values)] = values
    return weights


def _routed_experts(stretches: Sequence[Rl], order: np.ndarray) -> RawArray | None:
    """Returns the routing of the tokens in this order, or None if a stretch lacks it."""
    parts = [to_numpy(row.routed_experts) for row in stretches if row.routed_experts]
    if len(parts) < len(stretches):
        return None
    if any(part.shape[1:] != parts[0].shape[1:] for part in parts):
        raise Disagreement("routed_experts")
    routing = np.concatenate(parts)[order]
    return RawArray(routing.dtype.name, list(routing.shape), routing.tobytes())


def _lists_in_order(stretches: Sequence[Rl], column: str, order: np.ndarray) -> list[np.ndarray] | None:
    """Reorders a column that has a list for each token: its arrays of values, and then its counts."""
    cells = [getattr(row, column) for row in stretches]
    present = [cell for cell in cells if cell]
    if not present:
        return None
    counts = np.concatenate(
        [
            cell.counts if cell else np.zeros(row.num_tokens, np.int32)
            for cell, row in zip(cells, stretches, strict=True)
        ]
    )
    kept = counts[order]
    old_starts, new_starts = (np.cumsum(counts) - counts)[order], np.cumsum(kept) - kept
    places = np.arange(kept.sum()) + np.repeat(old_starts - new_starts, kept)
    values = zip(*(cell[:-1] for cell in present), strict=True)
    return [*(np.concatenate(parts)[places] for parts in values), kept]


class _Run(NamedTuple):
    """Tokens of one stretch that no earlier one holds. Each follows the one before it."""

    start: int
    end: int
    # The token that its first one follows, and the number of the run that holds that token.
    parent: int
    parent_run: int


class _Trie:
    """The distinct prefixes of some stretches of tokens.

    Two equal tokens stay apart if both are in the loss, as when two samples of one prompt begin alike. Each has its
    own logprob and its own term in the gradient.
    """

    def __init__(self, ids: np.ndarray, in_loss: np.ndarray) -> None:
        self._ids, self._in_loss = ids, in_loss.copy()
        # Where the latest stretch starts and ends, and the token that it follows.
        self._latest = 0, 0, _START
        self._runs: list[_Run] = []
        # For each token, the one that stands for it in the tree. For those, their run and whose values they take.
        self._same = np.arange(len(ids))
        self._run_of = np.zeros(len(ids), np.int64)
        self._source = np.arange(len(ids))
        # The first tokens of the runs, by the token that they follow and their id.
        self._forks: dict[tuple[int, int], list[int]] = defaultdict(list)

    def add(self, length: int, before: int) -> None:
        """Adds the next `length` tokens, as a stretch that follows the token `before`."""
        earlier, at, earlier_parent = self._latest
        end = at + length
        parent = _START if before == _START else int(self._same[before])
        self._latest = at, end, parent
        if parent == earlier_parent and (repeated := self._repeated(earlier, at, end)):
            # It takes the path of the stretch before. Finding that again would take a step for each turn on it.
            self._same[at : at + repeated] = self._same[earlier : earlier + repeated]
            at += repeated
            parent = int(self._same[at - 1])
        while at < end and (twin := self._twin(parent, at)) is not None:
            matched = self._join(twin, at, end)
            parent, at = twin + matched - 1, at + matched
        if at < end:
            self._run_of[at:end] = len(self._runs)
            self._runs.append(_Run(at, end, parent, _START if parent == _START else int(self._run_of[parent])))
            self._forks[parent, int(self._ids[at])].append(at)

    def _repeated(self, earlier: int, at: int, end: int) -> int:
        """Returns how many tokens from `at` repeat those from `earlier`, with neither in the loss."""
        length = min(at - earlier, end - at)
        old, new = slice(earlier, earlier + length), slice(at, at + length)
        differs = (self._ids[old] != self._ids[new]) | self._in_loss[old] | self._in_loss[new]
        return int(differs.argmax()) if differs.any() else length

    def _twin(self, parent: int, token: int) -> int | None:
        """Returns the child of `parent` that can stand for a token, if it has one."""
        children = self._forks.get((parent, int(self._ids[token])), [])
        if parent != _START and parent + 1 < self._runs[self._run_of[parent]].end:
            children = [parent + 1, *children]
        for child in children:
            if self._ids[child] == self._ids[token] and not (self._in_loss[child] and self._in_loss[token]):
                return child
        return None

    def _join(self, twin: int, at: int, end: int) -> int:
        """Joins the tokens from `at` to those from `twin`, for as long as they agree. Returns how many do."""
        length = min(end - at, self._runs[self._run_of[twin]].end - twin)
        old, new = slice(twin, twin + length), slice(at, at + length)
        differs = (self._ids[old] != self._ids[new]) | (self._in_loss[old] & self._in_loss[new])
        matched = int(differs.argmax()) if differs.any() else length
        self._same[at : at + matched] = np.arange(twin, twin + matched)
        trained = np.flatnonzero(self._in_loss[at : at + matched])
        self._source[twin + trained] = at + trained
        self._in_loss[twin + trained] = True
        return matched

    def depth_first(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Returns, for each place in the tree, the token whose values it has, its depth, parent and subtree's end."""
        runs = self._runs
        # A run is added after the one that it hangs on, so its subtrees are known when they are summed in reverse.
        sizes = np.ones(len(self._ids), np.int64)
        for run in reversed(runs):
            sizes[run.start : run.end] = np.cumsum(sizes[run.start : run.end][::-1])[::-1]
            if run.parent != _START:
                sizes[run.parent] += sizes[run.start]

        children = defaultdict(list)
        for number, run in enumerate(runs):
            children[run.parent_run].append(number)
        total = sum(run.end - run.start for run in runs)
        order, depths, parents, ends = (np.empty(total, np.int32) for _ in range(4))
        places = np.empty(len(self._ids), np.int64)
        place, waiting = 0, children[_START][::-1]
        while waiting:
            number = waiting.pop()
            start, end, parent, _ = runs[number]
            own = np.arange(place, place + end - start)
            places[start:end] = own
            order[own] = self._source[start:end]
            ends[own] = own + sizes[start:end]
            parents[own] = own - 1
            parents[place] = _START if parent == _START else places[parent]
            depths[own] = own - place + (0 if parent == _START else depths[places[parent]] + 1)
            place += end - start
            # The walk backs up from the run's end, so the forks nearest to that come next.
            waiting += sorted(children[number], key=lambda child: (runs[child].parent, -child))
        return order, depths, parents, ends

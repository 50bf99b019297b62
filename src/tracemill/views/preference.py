"""The preference view: where a group's best and worst rollouts first part ways."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tracemill.folder.shards import Shard
from tracemill.folder.trees import Branch, Node, trees, without_replies
from tracemill.options import Options
from tracemill.schema.views import Preference
from tracemill.selection.trace_selection import TraceSelection
from tracemill.views.ideas import sibling_pairs
from tracemill.views.trainer_json import message_dict, message_json
from tracemill.views.view_input import TRACE_COLUMNS, LeftOut, ViewInput


class RejectedSide(NamedTuple):
    trace_id: str
    content_id: str | None
    reward: float
    nodes: list[Node]
    branches: list[Branch]


def load_rejected(selections: Sequence[TraceSelection], other_shards: Mapping[int, Shard]) -> dict[int, RejectedSide]:
    """The text of each pair's worse side, which may lie in any shard, by the row of the better side."""
    wanted: dict[int, dict[int, int]] = defaultdict(dict)
    for row, selection in enumerate(selections):
        if selection.rejected_shard is not None and selection.rejected_row is not None:
            wanted[selection.rejected_shard][selection.rejected_row] = row
    return {
        rows[tree.row]: RejectedSide(
            tree.trace["trace_id"], tree.trace["content_id"], tree.trace["reward"], tree.nodes, tree.branches()
        )
        for number, rows in wanted.items()
        for tree in trees(other_shards[number], TRACE_COLUMNS, sorted(rows))
    }


def preference(item: ViewInput) -> Iterator[Preference | LeftOut]:
    if item.selection.rejected_row is None:
        assert item.ideas is not None
        yield from sibling_pairs(item, item.ideas)
        return
    other: RejectedSide = item.context.rejected[item.tree.row]
    mine, reasoning = item.tree.nodes, not item.options.no_reasoning
    cause = "the best and worst rollouts give the same replies"
    unfit = (
        {} if item.options.train_incomplete else {n: x.incomplete for n, x in enumerate(other.nodes) if x.incomplete}
    )
    for better in item.branches:
        for worse in without_replies(other.branches, unfit):
            at = _first_difference([mine[n] for n in better.path], [other.nodes[n] for n in worse.path], item.options)
            if at is None:
                continue
            if not at or better.path[at] not in better.trained or worse.path[at] not in worse.trained:
                cause = "the best and worst rollouts differ before any reply does"
                continue
            chosen, rejected = _side(better, at, item.incomplete, item.options), _side(worse, at, unfit, item.options)
            yield Preference(
                *item.ids,
                reward=item.trace["reward"],
                rejected_trace_id=other.trace_id,
                margin=item.trace["reward"] - other.reward,
                num_tokens=None,
                prompt=item.messages(better.path[:at]),
                chosen=item.messages(chosen),
                rejected=[message_json(other.nodes[node], reasoning) for node in rejected],
                tools=item.tools(better.path),
            )
            return
    yield LeftOut(next(iter([*item.incomplete.values(), *unfit.values()]), cause))


def _side(branch: Branch, at: int, incomplete: Container[int], options: Options) -> list[int]:
    """Trainers put the whole side in the loss, so it ends before any incomplete reply."""
    end = next((place for place in range(at, len(branch.path)) if branch.path[place] in incomplete), None)
    last = max(place for place, node in enumerate(branch.path[:end]) if node in branch.trained)
    return branch.path[at : (last if options.preference_scope == "continuation" else at) + 1]


def _first_difference(better: list[Node], worse: list[Node], options: Options) -> int | None:
    def meaning(node: Node) -> dict[str, Any]:
        """The message as a trainer gets it, less the call ids, which are random."""
        message = message_dict(node, not options.no_reasoning)
        calls = [call["function"] for call in message.get("tool_calls", ())]
        return message | {"tool_calls": calls, "tool_call_id": None}

    return next(
        (at for at, pair in enumerate(zip(better, worse, strict=False)) if meaning(pair[0]) != meaning(pair[1])), None
    )

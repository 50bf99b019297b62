"""The preference view: where a group's best and worst rollouts first part ways."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tracemill.options import Options
from tracemill.schema.views import Preference
from tracemill.shards import Shard
from tracemill.transforms.verdict import Verdict
from tracemill.trees import Branch, Node, trees
from tracemill.views.case import TRACE_COLUMNS, Case, LeftOut
from tracemill.views.ideas import sibling_pairs
from tracemill.views.trainer_json import message_dict, message_json


class Rival(NamedTuple):
    trace_id: str
    reward: float
    nodes: list[Node]
    branches: list[Branch]


def load_rivals(verdicts: Sequence[Verdict], other_shards: Mapping[int, Shard]) -> dict[int, Rival]:
    """The text of each pair's worse side, which may lie in any shard, by the row of the better side."""
    wanted: dict[int, dict[int, int]] = defaultdict(dict)
    for row, verdict in enumerate(verdicts):
        if verdict.rival_shard is not None and verdict.rival_row is not None:
            wanted[verdict.rival_shard][verdict.rival_row] = row
    return {
        rows[tree.row]: Rival(tree.trace["trace_id"], tree.trace["reward"], tree.nodes, tree.branches())
        for number, rows in wanted.items()
        for tree in trees(other_shards[number], TRACE_COLUMNS, sorted(rows))
    }


def preference(case: Case) -> Iterator[Preference | LeftOut]:
    if case.verdict.rival_row is None:
        assert case.ideas is not None
        yield from sibling_pairs(case, case.ideas)
        return
    rival: Rival = case.facts.rivals[case.tree.row]
    mine, reasoning = case.tree.nodes, not case.options.no_reasoning
    cause = "the best and worst rollouts give the same replies"
    for better in case.branches:
        for worse in rival.branches:
            at = _first_difference([mine[n] for n in better.path], [rival.nodes[n] for n in worse.path], case.options)
            if at is None:
                continue
            if not at or better.path[at] not in better.trained or worse.path[at] not in worse.trained:
                cause = "the best and worst rollouts differ before any reply does"
                continue
            chosen, rejected = (_side(branch, at, case.options) for branch in (better, worse))
            yield Preference(
                *case.ids,
                reward=case.trace["reward"],
                rejected_trace_id=rival.trace_id,
                margin=case.trace["reward"] - rival.reward,
                num_tokens=None,
                prompt=case.messages(better.path[:at]),
                chosen=case.messages(chosen),
                rejected=[message_json(rival.nodes[node], reasoning) for node in rejected],
                tools=case.tools(better.path),
            )
            return
    yield LeftOut(cause)


def _side(branch: Branch, at: int, options: Options) -> list[int]:
    last = max(place for place, node in enumerate(branch.path) if node in branch.trained)
    return branch.path[at : (last if options.preference_scope == "continuation" else at) + 1]


def _first_difference(better: list[Node], worse: list[Node], options: Options) -> int | None:
    def meaning(node: Node) -> dict[str, Any]:
        """The message as a trainer gets it, less the call ids, which are random."""
        message = message_dict(node, not options.no_reasoning)
        calls = [call["function"] for call in message.get("tool_calls", ())]
        return message | {"tool_calls": calls, "tool_call_id": None}

    return next((at for at, pair in enumerate(zip(better, worse)) if meaning(pair[0]) != meaning(pair[1])), None)

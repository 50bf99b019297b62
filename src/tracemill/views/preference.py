"""The preference view: where a group's best and worst rollouts first part ways."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tracemill.folder.shards import Shard
from tracemill.folder.trees import Node, trees, without_replies
from tracemill.options import Options
from tracemill.schema.views import Preference
from tracemill.selection.trace_selection import Plan
from tracemill.views.edits.conversation import Conversation
from tracemill.views.edits.editor import Editor
from tracemill.views.edits.supply import with_tools
from tracemill.views.ideas import sibling_pairs
from tracemill.views.trainer_json import message_dict, message_json
from tracemill.views.view_input import TRACE_COLUMNS, EditedInput, LeftOut, ShardContext, ViewInput


class RejectedSide(NamedTuple):
    trace: dict[str, Any]
    # Its edited branches, each with how many of its first messages are as logged.
    branches: list[tuple[Conversation, int]]
    # Why replies of it are not to be trained.
    reasons: list[str]


def load_rejected(plan: Plan, other_shards: Mapping[int, Shard], context: ShardContext) -> dict[int, RejectedSide]:
    """The text of each pair's worse side, which may lie in any shard, by the row of the better side."""
    wanted: dict[int, dict[int, int]] = defaultdict(dict)
    for row, number in enumerate(plan.fields.get("rejected_shard", ())):
        if number is not None:
            wanted[number][plan.fields["rejected_row"][row]] = row
    sides = {}
    for number, rows in wanted.items():
        editor = Editor(other_shards[number], context.options, context.supplies, context.ruler)
        for tree in trees(other_shards[number], TRACE_COLUMNS, sorted(rows)):
            unfit = {} if context.options.train_incomplete else tree.incomplete()
            # No mask: a bad call is what makes this side the worse one.
            edited = [editor.edit(tree, branch, masks=False) for branch in without_replies(tree.branches(), unfit)]
            branches = [(conversation, conversation.intact(tree)) for conversation, _ in edited if conversation]
            reasons = [*unfit.values(), *(reason for _, lost in edited for reason in lost.values())]
            sides[rows[tree.row]] = RejectedSide(tree.trace, branches, reasons)
    return sides


def preference(item: ViewInput) -> Iterator[Preference | LeftOut]:
    if item.selection.rejected_row is None:
        assert item.ideas is not None
        yield from sibling_pairs(item, item.ideas)
        return
    other: RejectedSide = item.context.rejected[item.tree.row]
    cause = "the best and worst rollouts give the same replies"
    for better in (conversation for conversation, _ in item.edited if conversation):
        for worse, intact in other.branches:
            at = _first_difference(list(better.nodes.values()), list(worse.nodes.values()), item.options)
            if at is None:
                continue
            if not at or better.path[at] not in better.trained or worse.path[at] not in worse.trained:
                cause = "the best and worst rollouts differ before any reply does"
                continue
            yield _pair(item, better, worse, at, intact)
            return
    lost = (reason for _, lost in item.edited for reason in lost.values())
    yield LeftOut(next(iter([*item.incomplete.values(), *lost, *other.reasons]), cause))


def _pair(item: ViewInput, better: Conversation, worse: Conversation, at: int, worse_intact: int) -> Preference:
    options, other = item.options, item.context.rejected[item.tree.row].trace
    if options.tools:
        better = with_tools(better, item.context.supplies.tools, worse.nodes.values())
    if options.no_reasoning:
        worse_intact = min(worse_intact, worse.first_reasoning())
    shown, chosen, rejected = EditedInput(item, better), _side(better, at, options), _side(worse, at, options)
    return Preference(
        *item.ids,
        reward=item.trace["reward"],
        rejected_trace_id=other["trace_id"],
        margin=item.trace["reward"] - other["reward"],
        num_tokens=None,
        prompt=shown.messages(better.path[:at]),
        chosen=shown.messages(chosen),
        rejected=[message_json(worse.nodes[node], not options.no_reasoning) for node in rejected],
        tools=shown.tools(better.path),
        edited=at + len(chosen) > shown.unedited or at + len(rejected) > worse_intact,
    )


def _side(conversation: Conversation, at: int, options: Options) -> list[int]:
    """Trainers put the whole side in the loss, so it ends before any reply that is masked or incomplete."""
    last = at
    for place, node in enumerate(conversation.path[at:] if options.preference_scope == "continuation" else (), at):
        if node in conversation.trained:
            last = place
        elif conversation.nodes[node].sampled:
            break
    return conversation.path[at : last + 1]


def _first_difference(better: list[Node], worse: list[Node], options: Options) -> int | None:
    def meaning(node: Node) -> dict[str, Any]:
        """The message as a trainer gets it, less the call ids, which are random."""
        message = message_dict(node, not options.no_reasoning)
        calls = [call["function"] for call in message.get("tool_calls", ())]
        return message | {"tool_calls": calls, "tool_call_id": None}

    return next(
        (at for at, pair in enumerate(zip(better, worse, strict=False)) if meaning(pair[0]) != meaning(pair[1])), None
    )

"""The preference view: where a group's best and worst rollouts first part ways."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tracemill.folder.schema.views import Preference
from tracemill.folder.shards import Shard
from tracemill.folder.trees import Node, trees, without_replies
from tracemill.model.incomplete import Incomplete
from tracemill.options import Options
from tracemill.views.edits.conversation import Conversation
from tracemill.views.edits.editor import Editor
from tracemill.views.edits.supply import completed_tools, with_tools
from tracemill.views.ideas import sibling_pairs
from tracemill.views.trainer_json import message_dict, message_json
from tracemill.views.view_input import BEHIND_MEDIA, TRACE_COLUMNS, EditedInput, LeftOut, Plan, ShardContext, ViewInput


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
            if not context.options.train_summaries:
                tree.hide_summaries()
            # Running into the limit, like a bad call, is what makes this side the worse one. So there is no mask.
            unfit = {} if context.options.train_incomplete else tree.incomplete()
            unfit = {node: why for node, why in unfit.items() if why != Incomplete.AT_LIMIT}
            edited = [editor.edit(tree, branch, masks=False) for branch in without_replies(tree.branches(), unfit)]
            conversations, reasons = _as_text(edited)
            branches = [(conversation, conversation.intact(tree)) for conversation in conversations]
            sides[rows[tree.row]] = RejectedSide(tree.trace, branches, [*unfit.values(), *reasons])
    return sides


def _as_text(edited: list[tuple[Conversation | None, dict[int, str]]]) -> tuple[list[Conversation], list[str]]:
    """Returns each edited branch up to its first attachment, and the reasons why replies were lost."""
    conversations, reasons = list[Conversation](), list[str]()
    for whole, lost in edited:
        reasons += lost.values()
        if whole:
            conversations.append(start := whole.before_media())
            reasons += [BEHIND_MEDIA] if start.trained != whole.trained else []
    return conversations, reasons


def preference(item: ViewInput) -> Iterator[Preference | LeftOut]:
    if item.selection.rejected_row is None:
        assert item.ideas is not None
        yield from sibling_pairs(item, item.ideas)
        return
    other: RejectedSide = item.context.rejected[item.tree.row]
    cause = "the best and worst rollouts give the same replies"
    conversations, lost = _as_text(item.edited)
    for better in conversations:
        for worse, intact in other.branches:
            at = _first_difference(list(better.nodes.values()), list(worse.nodes.values()), item.options)
            if at is None:
                continue
            if not at or better.path[at] not in better.trained or worse.path[at] not in worse.trained:
                cause = "the best and worst rollouts differ before any reply does"
                continue
            yield _pair(item, better, worse, at, intact)
            return
    yield LeftOut(next(iter([*item.incomplete.values(), *lost, *other.reasons]), cause))


def _pair(item: ViewInput, better: Conversation, worse: Conversation, at: int, worse_intact: int) -> Preference:
    options, other = item.options, item.context.rejected[item.tree.row].trace
    if options.adds_tools:
        supplied = item.context.supplies.tools
        is_unedited = better.tools_inferred or better.tools == item.tree.tools_for(_logged_path(item, better))
        tools = completed_tools(better.tools, supplied, list(worse.nodes.values()))
        better = with_tools(better, tools, is_unedited and not supplied)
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


def _logged_path(item: ViewInput, conversation: Conversation) -> list[int]:
    return next(branch.path for branch in item.branches if branch.number == conversation.branch)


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

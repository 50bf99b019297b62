"""Makes the preference view: the point where a group's best and worst rollouts first part ways."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from tracemill.folder.schema.views import Preference
from tracemill.folder.shards import Shard
from tracemill.folder.trees import Tree, trees, without_replies
from tracemill.model.conversation import Conversation
from tracemill.model.incomplete import Incomplete
from tracemill.model.message import Message
from tracemill.options import Options
from tracemill.views.edits.editor import Edited, Editor, before_media
from tracemill.views.edits.supply import completed_tools, row_tools
from tracemill.views.ideas import sibling_pairs
from tracemill.views.reasons import LeftOut, Reason
from tracemill.views.trainer_json import MessageDict, message_dict, message_json, tools_json
from tracemill.views.view_input import TRACE_COLUMNS, Plan, RejectedSide, ShardContext, ViewInput, incomplete_in


def preference(trace: ViewInput) -> Iterator[Preference | LeftOut]:
    """Yields the pair of which this trace is the better side or, if it has none, the pairs of its run's ideas."""
    if trace.selection.rejected_row is None:
        assert trace.ideas is not None
        yield from sibling_pairs(trace, trace.ideas)
        return
    rejected = trace.context.rejected[trace.tree.row]
    conversations, lost = _text_conversations(trace.edited)
    reason = Reason.SAME_REPLIES
    for better in conversations:
        for worse in rejected.conversations:
            at = _first_difference(better, worse)
            if at is None:
                continue
            if at and better.path[at] in better.trained and worse.path[at] in worse.trained:
                yield _pair(trace, better, worse, at)
                return
            reason = Reason.DIFFERENT_PROMPTS
    # If either side lost a reply, that is the likelier cause.
    yield LeftOut([*trace.incomplete.values(), *lost, *rejected.reasons, reason][0])


def load_rejected(plan: Plan, other_shards: Mapping[int, Shard], context: ShardContext) -> dict[int, RejectedSide]:
    """Reads each pair's worse side, which may lie in any shard. Returns them by the row of the better side."""
    better_rows: dict[int, dict[int, int]] = defaultdict(dict)
    for row, number in enumerate(plan.fields.get("rejected_shard", ())):
        if number is not None:
            better_rows[number][plan.fields["rejected_row"][row]] = row
    sides = {}
    for number, rows in better_rows.items():
        editor = Editor(other_shards[number], context.options, context.supplies, context.ruler, context.media)
        for tree in trees(other_shards[number], TRACE_COLUMNS, sorted(rows)):
            sides[rows[tree.row]] = _rejected_side(tree, editor, context.options)
    return sides


def _rejected_side(tree: Tree, editor: Editor, options: Options) -> RejectedSide:
    """Edits a worse side. It keeps bad calls and replies that ran into the limit, which are what make it worse."""
    if not options.train_summaries:
        tree.hide_summaries()
    incomplete = incomplete_in(tree, options)
    incomplete = {node: reason for node, reason in incomplete.items() if reason != Incomplete.AT_LIMIT}
    edited = [editor.edit(tree, branch, masks=False) for branch in without_replies(tree.branches(), incomplete)]
    conversations, reasons = _text_conversations(edited)
    return RejectedSide(tree.trace, conversations, [*incomplete.values(), *reasons])


def _text_conversations(edited: list[Edited]) -> tuple[list[Conversation], list[str]]:
    """Returns each edited branch up to its first attachment, and the reasons why replies were lost."""
    conversations, reasons = list[Conversation](), list[str]()
    for whole, lost in edited:
        reasons += lost.values()
        if whole is None:
            continue
        start = before_media(whole)
        conversations.append(start)
        if start.trained != whole.trained:
            reasons.append(Reason.BEHIND_MEDIA)
    return conversations, reasons


def _first_difference(better: Conversation, worse: Conversation) -> int | None:
    """Returns the first place at which two conversations say different things."""
    for at, (one, other) in enumerate(zip(better.messages, worse.messages, strict=False)):
        # One result may be shortened in two ways, since each side keeps the lines that its own replies quote.
        whole = better.uncut.get(better.path[at])
        if _meaning(one) != _meaning(other) and not (whole and whole == worse.uncut.get(worse.path[at])):
            return at
    return None


def _meaning(message: Message) -> MessageDict:
    """Returns a message as a trainer gets it, less the call ids, which are random."""
    written = message_dict(message)
    calls = [call["function"] for call in written.get("tool_calls", ())]
    return written | {"tool_calls": calls, "tool_call_id": None}


def _pair(trace: ViewInput, better: Conversation, worse: Conversation, at: int) -> Preference:
    """Returns the row for two conversations that share their messages before this place."""
    options, rejected = trace.options, trace.context.rejected[trace.tree.row].columns
    better_end, worse_end = _side_end(better, at, options), _side_end(worse, at, options)
    better = replace(better, tools=row_tools(better, better_end))
    if options.adds_tools:
        # A row has one list of tools, which must cover the calls of both sides.
        supplied = trace.context.supplies.tools
        tools = completed_tools(better.tools, supplied, worse.messages[: worse_end if options.toolset else None])
        better = replace(better, tools=tools, intact=0 if supplied and tools != better.tools else better.intact)
    return Preference(
        *trace.ids,
        reward=trace.columns["reward"],
        rejected_trace_id=rejected["trace_id"],
        margin=trace.columns["reward"] - rejected["reward"],
        num_tokens=None,
        prompt=trace.json(better, 0, at),
        chosen=trace.json(better, at, better_end),
        rejected=list(map(message_json, worse.messages[at:worse_end])),
        tools=tools_json(better.tools),
        edited=better.is_edited(better_end) or worse.is_edited(worse_end),
    )


def _side_end(conversation: Conversation, start: int, options: Options) -> int:
    """Returns the place just after a side that starts with the reply at `start`.

    Trainers put the whole side in the loss, so it ends before any reply that is masked or incomplete.
    """
    end = start + 1
    if options.preference_scope == "continuation":
        for at in range(start, len(conversation.path)):
            if conversation.path[at] in conversation.trained:
                end = at + 1
            elif conversation.messages[at].sampled:
                break
    return end

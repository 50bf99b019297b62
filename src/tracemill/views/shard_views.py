"""Make every requested view of one shard in a single pass over its messages."""

from collections.abc import Mapping

from tracemill.folder.paths import DECISIONS
from tracemill.folder.shards import Shard
from tracemill.folder.trees import trees
from tracemill.options import Options
from tracemill.options.outputs import VIEWS, load
from tracemill.schema.decisions import Decision
from tracemill.selection.trace_selection import COUNTED_WITH_CHOSEN, DUPLICATE, decode_selections
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views import preference
from tracemill.views.counts import ViewCounts, with_totals
from tracemill.views.decisions import write_decisions
from tracemill.views.output import ViewOutput
from tracemill.views.view_input import TRACE_COLUMNS, ShardContext, ViewInput


def shard_views(
    store: BlobStore, shard: Shard, plan: bytes, rejected_shards: Mapping[int, Shard], options: Options
) -> tuple[dict[str, Blob], dict[str, ViewCounts]]:
    selections, context = decode_selections(plan), ShardContext(shard, options)
    context.rejected = preference.load_rejected(selections, rejected_shards)
    makers = {view: load(VIEWS[view].maker) for view in options.view_names}
    outputs = {view: ViewOutput(view, store, context) for view in options.view_names}
    decisions: dict[str, list[Decision]] = {view: [] for view in outputs}
    for tree, selection in zip(trees(shard, TRACE_COLUMNS), selections, strict=True):
        item = ViewInput(tree, selection, context)
        for (view, output), reason in zip(outputs.items(), selection.reasons, strict=True):
            if reason == COUNTED_WITH_CHOSEN:
                continue
            decision = Decision(
                trace_id=item.ids[0],
                content_id=item.trace["content_id"],
                view=view,
                reason=reason,
                split=selection.split,
            )
            decisions[view].append(decision)
            if reason is None:
                output.add_trace(decision, makers[view](item), _why_no_reply(item))
                if view == "preference" and selection.rejected_row is not None:
                    decisions[view].append(_pair_up(decision, context.rejected[tree.row]))
            elif reason == DUPLICATE:
                decision.copy_of = selection.copy_of
    files = {name: blob for output in outputs.values() for name, blob in output.finish().items()}
    files[DECISIONS] = write_decisions(store, decisions.values())
    return files, {view: with_totals(output.counts, decisions[view]) for view, output in outputs.items()}


def _pair_up(chosen: Decision, other: preference.RejectedSide) -> Decision:
    """The worse side may lie in another shard, whose task cannot know whether the pair gave a row."""
    chosen.paired_with = other.trace_id
    return Decision(
        trace_id=other.trace_id,
        content_id=other.content_id,
        view=chosen.view,
        reason=chosen.reason,
        split=chosen.split,
        paired_with=chosen.trace_id,
    )


def _why_no_reply(item: ViewInput) -> str:
    if item.ideas is not None and item.ideas.picked_replies is not None:
        return "--min-reward" if item.options.min_reward is not None else "--best-of-group"
    return "every reply was withdrawn"

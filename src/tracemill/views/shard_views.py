"""Make every requested view of one shard in a single pass over its messages."""

from collections.abc import Mapping

from tracemill.folder.shards import Shard
from tracemill.folder.trees import trees
from tracemill.options import Options
from tracemill.options.outputs import VIEWS, load
from tracemill.selection.trace_selection import COUNTED_WITH_CHOSEN, decode_selections
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views import preference
from tracemill.views.counts import ViewCounts
from tracemill.views.output import ViewOutput
from tracemill.views.view_input import TRACE_COLUMNS, ShardContext, ViewInput


def shard_views(
    store: BlobStore, shard: Shard, plan: bytes, rejected_shards: Mapping[int, Shard], options: Options
) -> tuple[dict[str, Blob], dict[str, ViewCounts]]:
    selections, context = decode_selections(plan), ShardContext(shard, options)
    context.rejected = preference.load_rejected(selections, rejected_shards)
    makers = {view: load(VIEWS[view].maker) for view in options.view_names}
    outputs = {view: ViewOutput(view, store, context) for view in options.view_names}
    for tree, selection in zip(trees(shard, TRACE_COLUMNS), selections, strict=True):
        item = ViewInput(tree, selection, context)
        for (view, output), reason in zip(outputs.items(), selection.reasons, strict=True):
            if reason is None:
                traces = 2 if view == "preference" and selection.rejected_row is not None else 1
                output.add_trace(selection.split, makers[view](item), _why_no_reply(item), traces)
            elif reason != COUNTED_WITH_CHOSEN:
                output.leave_out(reason)
    files = {name: blob for output in outputs.values() for name, blob in output.finish().items()}
    return files, {view: output.counts for view, output in outputs.items()}


def _why_no_reply(item: ViewInput) -> str:
    if item.ideas is not None and item.ideas.picked_replies is not None:
        return "--min-reward" if item.options.min_reward is not None else "--best-of-group"
    return "every reply was withdrawn"

"""Make every requested view of one shard in a single pass over its messages."""

from collections.abc import Callable, Iterable, Mapping

from tracemill.folder.shards import Shard
from tracemill.folder.trees import trees
from tracemill.options import Options
from tracemill.schema.columns import Row
from tracemill.selection.trace_selection import COUNTED_WITH_CHOSEN, decode_selections
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views import ideas, preference, rl, sft_tokens, text
from tracemill.views.counts import ViewCounts
from tracemill.views.output import ViewOutput
from tracemill.views.view_input import TRACE_COLUMNS, LeftOut, ShardContext, ViewInput

MAKERS: dict[str, Callable[[ViewInput], Iterable[Row | LeftOut]]] = {
    "sft": text.sft,
    "chat": text.chat,
    "sft-tokens": sft_tokens.sft_tokens,
    "rl": rl.rl,
    "preference": preference.preference,
    "kto": text.kto,
    "prompts": text.prompts,
    "ideation": ideas.ideation,
    "skills": ideas.skills,
}


def shard_views(
    store: BlobStore, shard: Shard, plan: bytes, rejected_shards: Mapping[int, Shard], options: Options
) -> tuple[dict[str, Blob], dict[str, ViewCounts]]:
    selections, context = decode_selections(plan), ShardContext(shard, options)
    context.rejected = preference.load_rejected(selections, rejected_shards)
    outputs = {view: ViewOutput(view, store, context) for view in options.view_names}
    for tree, selection in zip(trees(shard, TRACE_COLUMNS), selections, strict=True):
        item = ViewInput(tree, selection, context)
        for (view, output), reason in zip(outputs.items(), selection.reasons, strict=True):
            if reason is None:
                traces = 2 if view == "preference" and selection.rejected_row is not None else 1
                output.add_trace(selection.split, MAKERS[view](item), _why_no_reply(item), traces)
            elif reason != COUNTED_WITH_CHOSEN:
                output.leave_out(reason)
    files = {name: blob for output in outputs.values() for name, blob in output.finish().items()}
    return files, {view: output.counts for view, output in outputs.items()}


def _why_no_reply(item: ViewInput) -> str:
    if item.ideas is not None and item.ideas.picked_replies is not None:
        return "--min-reward" if item.options.min_reward is not None else "--best-of-group"
    return "every reply was withdrawn"

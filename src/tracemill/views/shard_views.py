"""Make every requested view of one shard in a single pass over its messages."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import pyarrow as pa

from tracemill.folder.parquet import write_table
from tracemill.folder.paths import DECISIONS, EDITS
from tracemill.folder.shards import Shard
from tracemill.folder.trees import trees
from tracemill.options import Options
from tracemill.options.outputs import VIEWS
from tracemill.schema.columns import Row
from tracemill.schema.decisions import Decision
from tracemill.selection.trace_selection import COUNTED_WITH_CHOSEN, DUPLICATE, decode_selections
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views import preference
from tracemill.views.counts import ViewCounts, with_totals
from tracemill.views.decisions import hash_after, tokens_lost, trained_tokens, write_decisions
from tracemill.views.edits.stored import EditsWriter
from tracemill.views.edits.supply import Supplies
from tracemill.views.output import ViewOutput
from tracemill.views.trace_rows import RowMaker
from tracemill.views.view_input import TRACE_COLUMNS, LeftOut, ShardContext, ViewInput


class ShardJob(NamedTuple):
    shard: Shard
    # Its encoded selections, and the shards that hold the worse sides of its pairs.
    plan: bytes
    rejected_shards: Mapping[int, Shard]
    options: Options
    supplies: Supplies


def shard_views(store: BlobStore, job: ShardJob) -> tuple[dict[str, Blob], dict[str, ViewCounts]]:
    context, edits = ShardContext(job.shard, job.options, job.supplies), EditsWriter(store)
    makers = {view: RowMaker(VIEWS[view], context, edits) for view in job.options.view_names}
    outputs = {view: ViewOutput(view, store) for view in makers}
    decisions: dict[str, list[Decision]] = {view: [] for view in makers}
    for item in _items(job, context):
        selection, trace = item.selection, item.trace
        for (view, maker), reason in zip(makers.items(), selection.reasons, strict=True):
            if reason == COUNTED_WITH_CHOSEN:
                continue
            decision = Decision(
                trace_id=item.ids[0],
                content_id=trace["content_id"],
                source=trace["source"],
                view=view,
                reason=reason,
                split=selection.split,
            )
            decisions[view].append(decision)
            if reason is None:
                _add_rows(decision, item, maker, outputs[view].add)
            elif reason == DUPLICATE:
                decision.copy_of = selection.copy_of
            if reason or decision.reason or decision.rows_left_out or maker.lost:
                decision.tokens_lost = tokens_lost(decision, item, None if reason else maker.lost)
            if view == "preference" and selection.rejected_row is not None:
                decisions[view].append(_pair_up(decision, context.rejected[item.tree.row]))
    files = {name: blob for output in outputs.values() for name, blob in output.finish().items()}
    files[DECISIONS] = write_decisions(store, decisions.values())
    if stored := edits.finish():
        files[EDITS] = stored
    return files, {v: with_totals(outputs[v].counts, decisions[v], makers[v].remarks) for v in makers}


def measure_shard(store: BlobStore, job: ShardJob) -> Blob:
    """A column for each view, with the tokens that it would train of each trace."""
    context = ShardContext(job.shard, job.options, job.supplies)
    makers = {view: RowMaker(VIEWS[view], context, None) for view in job.options.view_names}
    tokens: dict[str, list[int]] = {view: [] for view in makers}
    for item in _items(job, context):
        for (view, maker), reason in zip(makers.items(), item.selection.reasons, strict=True):
            rows = () if reason else maker.rows(item)
            tokens[view].append(sum(trained_tokens(row, context) for row in rows if not isinstance(row, LeftOut)))
    return write_table(store, pa.table(tokens, pa.schema(dict.fromkeys(makers, pa.int64()))))


def _items(job: ShardJob, context: ShardContext) -> Iterator[ViewInput]:
    selections = decode_selections(job.plan)
    context.rejected = preference.load_rejected(selections, job.rejected_shards, context)
    for tree, selection in zip(trees(job.shard, TRACE_COLUMNS), selections, strict=True):
        yield ViewInput(tree, selection, context)


def _add_rows(decision: Decision, item: ViewInput, maker: RowMaker, add: Callable[[str, Row], None]) -> None:
    """Fills in the decision. A trace that gives no row is left out for its first reason."""
    reasons = []
    for row in maker.rows(item):
        if isinstance(row, LeftOut):
            reasons.append(row.reason)
            continue
        add(decision.split, row)
        decision.rows += 1
        decision.trained_tokens += trained_tokens(row, item.context)
        decision.rows_hash = hash_after(decision.rows_hash, row)
    if decision.rows:
        decision.rows_left_out = reasons or None
    else:
        decision.reason = reasons[0] if reasons else _why_no_reply(item)


def _pair_up(chosen: Decision, other: preference.RejectedSide) -> Decision:
    """The worse side may lie in another shard, whose task cannot know whether the pair gave a row."""
    chosen.paired_with = other.trace["trace_id"]
    return Decision(
        **{name: other.trace[name] for name in ("trace_id", "content_id", "source")},
        view=chosen.view,
        reason=chosen.reason,
        split=chosen.split,
        paired_with=chosen.trace_id,
    )


def _why_no_reply(item: ViewInput) -> str:
    if item.ideas is not None and item.ideas.picked_replies is not None:
        return "--min-reward" if item.options.min_reward is not None else "--best-of-group"
    return "every reply was withdrawn"

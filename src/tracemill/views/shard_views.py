"""Make every requested view of one shard in a single pass over its messages."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tracemill.folder import shards
from tracemill.folder.parquet import LARGE_BYTES, write_table
from tracemill.folder.paths import DECISIONS, EDITS
from tracemill.folder.shards import Shard
from tracemill.folder.trees import trace_batches
from tracemill.options import Options
from tracemill.options.outputs import VIEWS, View, load
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views import preference
from tracemill.views.chains import Chains
from tracemill.views.counts import ViewCounts, with_totals
from tracemill.views.decisions import OF_TRACE, Decisions, write_decisions
from tracemill.views.edits.stored import EditsWriter
from tracemill.views.edits.supply import Supplies
from tracemill.views.output import ViewOutput
from tracemill.views.trace_rows import RowMaker
from tracemill.views.view_input import TRACE_COLUMNS, LeftOut, Plan, ShardContext, ViewInput, decode_plan

# Columns have a fixed cost, which fewer messages do not repay. They also hold more copies of a large trace.
_FEWEST_MESSAGES = 128


class ShardJob(NamedTuple):
    shard: Shard
    # Its encoded `Plan`, and the shards that hold the worse sides of its pairs.
    plan: bytes
    rejected_shards: Mapping[int, Shard]
    options: Options
    supplies: Supplies


def shard_views(store: BlobStore, job: ShardJob) -> tuple[dict[str, Blob], dict[str, ViewCounts]]:
    edits = EditsWriter(store)
    views = _fill(job, store, edits)
    files = {name: blob for view in views.values() for name, blob in view.output.finish().items()}
    traces = shards.read(job.shard, "traces", OF_TRACE)
    decisions = {name: view.decisions.table(traces, view.output) for name, view in views.items()}
    files[DECISIONS] = write_decisions(store, decisions.values())
    if stored := edits.finish():
        files[EDITS] = stored
    return files, {name: with_totals(v.output.counts, decisions[name], v.maker.remarks) for name, v in views.items()}


def measure_shard(store: BlobStore, job: ShardJob) -> Blob:
    """A column for each view, with the tokens that it would train of each trace."""
    views = _fill(job, None, None)
    for view in views.values():
        view.output.finish()
    return write_table(store, pa.table({name: view.output.trained_tokens for name, view in views.items()}))


class _ShardView:
    def __init__(
        self, view: View, plan: Plan, context: ShardContext, store: BlobStore | None, edits: EditsWriter | None
    ) -> None:
        self.maker, self.decisions = RowMaker(view, context, edits), Decisions(view.name, plan)
        self.output = ViewOutput(view.name, plan.splits, context.ruler, store)
        self._view, self._reasons = view, plan.reasons[view.name]
        self._is_taken = np.array([reason is None for reason in self._reasons], bool)
        # Only the decisions need to know what was lost.
        self._counts_losses = view.by_branch and store is not None

    def add_chains(self, chains: Chains, as_columns: bool) -> np.ndarray:
        """Do what can be done for many traces at once. Gives a mask of those that `add_trace` must still see."""
        span, decisions = chains.batch.span, self.decisions
        taken = self._is_taken[span].copy()
        lost = ~taken & chains.has_replies & self._counts_losses
        if self._view.name == "rl" and chains.has_replies.any():
            decisions.reply_tokens[span] = chains.of_trace.total(chains.sampled_tokens) * chains.has_replies
        if as_columns and lost.any() and not chains.context.ruler.is_exact:
            decisions.reply_tokens[span] = chains.reply_tokens(plain := lost & chains.is_chain)
            lost &= ~plain
        if as_columns and (taken & chains.has_replies).any() and self._view.chain_maker:
            made, table = load(self._view.chain_maker)(chains, taken)
            self.output.add_table(span.start + np.flatnonzero(made), table)
            taken &= ~made
        return np.asarray(taken | lost)

    def add_trace(self, item: ViewInput) -> None:
        tree, reasons, has_rows = item.tree, [], False
        if reason := self._reasons[tree.row]:
            flags = enumerate(zip(tree.column("sampled"), tree.column("withdrawn"), strict=True))
            self.decisions.add_lost(item, {node: reason for node, (sampled, gone) in flags if sampled and not gone})
            return
        for row in self.maker.rows(item):
            if isinstance(row, LeftOut):
                reasons.append(row.reason)
            else:
                self.output.add(tree.row, row)
                has_rows = True
        self.decisions.add_left_out(item, has_rows, reasons)
        if self._counts_losses and self.maker.lost:
            self.decisions.add_lost(item, self.maker.lost)


def _fill(job: ShardJob, store: BlobStore | None, edits: EditsWriter | None) -> dict[str, _ShardView]:
    options, plan = job.options, decode_plan(job.plan)
    context = ShardContext(job.shard, options, job.supplies)
    views = {name: _ShardView(VIEWS[name], plan, context, store, edits) for name in options.view_names}
    context.rejected = preference.load_rejected(plan, job.rejected_shards, context)
    for row, side in sorted(context.rejected.items()):
        views["preference"].decisions.add_pair(row, side.trace)
    for batch in trace_batches(job.shard, TRACE_COLUMNS):
        # Only now, when the messages that the rows were made from are gone.
        for view in views.values():
            view.output.flush_if_full(batch.span.start - 1)
        _add_batch(Chains(batch, plan, context), list(views.values()))
    return views


def _add_batch(chains: Chains, views: list[_ShardView]) -> None:
    batch, context, options = chains.batch, chains.context, chains.context.options
    is_as_logged = not (options.rewrites or options.no_reasoning or options.max_tokens or "ideas" in context.shard)
    as_columns = is_as_logged and chains.of_trace.offsets[-1] >= _FEWEST_MESSAGES and batch.messages.size < LARGE_BYTES
    waiting = [view.add_chains(chains, bool(as_columns)) for view in views]
    for tree in batch.trees(np.flatnonzero(np.any(waiting, axis=0))):
        if not options.train_summaries:
            tree.hide_summaries()
        item = ViewInput(tree, chains.plan.selection(tree.row), context)
        for view, marks in zip(views, waiting, strict=True):
            if marks[tree.row - batch.span.start]:
                view.add_trace(item)

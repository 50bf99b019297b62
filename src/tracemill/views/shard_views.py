"""Makes every requested view of one shard in a single pass over its messages."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tracemill.folder import shards
from tracemill.folder.media import Media
from tracemill.folder.parquet import LARGE_BYTES, write_table
from tracemill.folder.paths import DECISIONS, EDITS
from tracemill.folder.shards import Shard
from tracemill.folder.trees import trace_batches
from tracemill.options import Options
from tracemill.options.outputs import VIEWS, View
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views import preference
from tracemill.views.chains import Chains
from tracemill.views.counts import ViewCounts, with_totals
from tracemill.views.decisions import OF_TRACE, Decisions, write_decisions
from tracemill.views.edits.editor import changes_plain_text
from tracemill.views.edits.stored import EditsWriter
from tracemill.views.edits.supply import Supplies
from tracemill.views.output import ViewOutput
from tracemill.views.reasons import LeftOut
from tracemill.views.registry import BRANCH_MAKERS, CHAIN_MAKERS
from tracemill.views.trace_rows import RowMaker
from tracemill.views.view_input import TRACE_COLUMNS, Plan, ShardContext, ViewInput, decode_plan

# Columns have a fixed cost, which fewer messages do not repay. They also hold more copies of a large trace.
_FEWEST_MESSAGES = 128


class ShardJob(NamedTuple):
    """All that a worker needs to make the views of one shard."""

    shard: Shard
    # Its encoded `Plan`, and the shards that hold the worse sides of its pairs.
    plan: bytes
    rejected_shards: Mapping[int, Shard]
    options: Options
    supplies: Supplies
    media: Media
    tokenizer: Blob | None


def shard_views(store: BlobStore, job: ShardJob) -> tuple[dict[str, Blob], dict[str, ViewCounts]]:
    """Writes a shard's views and decisions. Returns the files, and the counts of each view."""
    edits = EditsWriter(store)
    views = _fill(job, store, edits)
    files = {name: blob for view in views.values() for name, blob in view.output.finish().items()}
    traces = shards.read(job.shard, "traces", OF_TRACE)
    decisions = {name: view.decisions.table(traces, view.output) for name, view in views.items()}
    files[DECISIONS] = write_decisions(store, decisions.values())
    if stored := edits.finish():
        files[EDITS] = stored
    counts = {
        name: with_totals(view.output.counts, decisions[name], view.maker.remarks) for name, view in views.items()
    }
    return files, counts


def measure_shard(store: BlobStore, job: ShardJob) -> Blob:
    """Writes a table with a column for each view, of the tokens that it would train of each trace."""
    views = _fill(job, None, None)
    for view in views.values():
        view.output.finish()
    return write_table(store, pa.table({name: view.output.trained_tokens for name, view in views.items()}))


class _ShardView:
    """One view of the shard, as it is being filled."""

    def __init__(
        self, view: View, plan: Plan, context: ShardContext, store: BlobStore | None, edits: EditsWriter | None
    ) -> None:
        self.maker = RowMaker(view, context, edits)
        self.decisions = Decisions(view.name, plan)
        self.output = ViewOutput(view.name, plan.splits, context.ruler, store)
        self._view, self._reasons = view, plan.reasons[view.name]
        self._is_taken = np.array([reason is None for reason in self._reasons], bool)
        self._has_bad_replies = np.array([bool(replies) for replies in plan.column("bad_replies")], bool)
        # Only the decisions need to know what was lost.
        self._counts_losses = view.name in BRANCH_MAKERS and store is not None

    def add_chains(self, chains: Chains, as_columns: bool) -> np.ndarray:
        """Does what can be done for many traces at once. Returns a mask of those that `add_trace` must still see."""
        span, decisions = chains.batch.span, self.decisions
        taken = self._is_taken[span].copy()
        lost = ~taken & chains.has_replies & self._counts_losses
        if self._view.has_recorded_tokens and chains.has_replies.any():
            decisions.reply_tokens[span] = chains.of_trace.total(chains.sampled_tokens) * chains.has_replies
        if as_columns and lost.any() and not chains.context.ruler.is_exact:
            decisions.reply_tokens[span] = chains.reply_tokens(lost & chains.is_chain)
            lost &= ~chains.is_chain
        if as_columns and (taken & chains.has_replies).any() and self._view.name in CHAIN_MAKERS:
            made, table = CHAIN_MAKERS[self._view.name](chains, taken & ~self._has_bad_replies[span])
            self.output.add_table(span.start + np.flatnonzero(made), table)
            taken &= ~made
        return np.asarray(taken | lost)

    def add_trace(self, trace: ViewInput) -> None:
        """Adds a trace's rows, or counts its replies as lost if selection left it out."""
        tree = trace.tree
        if reason := self._reasons[tree.row]:
            flags = enumerate(zip(tree.column("sampled"), tree.column("withdrawn"), strict=True))
            self.decisions.add_lost(trace, {node: reason for node, (sampled, gone) in flags if sampled and not gone})
            return
        reasons, has_rows = list[str](), False
        for row in self.maker.rows(trace):
            if isinstance(row, LeftOut):
                reasons.append(row.reason)
            else:
                self.output.add(tree.row, row)
                has_rows = True
        self.decisions.add_left_out(trace, has_rows, reasons)
        if self._counts_losses and self.maker.lost:
            self.decisions.add_lost(trace, self.maker.lost)


def _fill(job: ShardJob, store: BlobStore | None, edits: EditsWriter | None) -> dict[str, _ShardView]:
    """Passes over the shard once. Without a store, rows are only measured."""
    options, plan = job.options, decode_plan(job.plan)
    context = ShardContext(job.shard, options, job.supplies, job.media, job.tokenizer)
    views = {name: _ShardView(VIEWS[name], plan, context, store, edits) for name in options.view_names}
    context.rejected = preference.load_rejected(plan, job.rejected_shards, context)
    for row, side in sorted(context.rejected.items()):
        views["preference"].decisions.add_pair(row, side.columns)
    for batch in trace_batches(job.shard, TRACE_COLUMNS):
        # Flushing here keeps memory low, as the messages that the rows were made from are gone by now.
        for view in views.values():
            view.output.flush_if_full(batch.span.start - 1)
        _add_batch(Chains(batch, plan, context), list(views.values()))
    return views


def _add_batch(chains: Chains, views: list[_ShardView]) -> None:
    """Adds a batch of traces to every view: as columns where that can be done, and otherwise one by one."""
    batch, context, options = chains.batch, chains.context, chains.context.options
    is_as_logged = not (changes_plain_text(options) or options.max_tokens or "ideas" in context.shard)
    has_many = bool(chains.of_trace.offsets[-1] >= _FEWEST_MESSAGES)
    as_columns = is_as_logged and has_many and batch.messages.size < LARGE_BYTES
    waiting = [view.add_chains(chains, as_columns) for view in views]
    for tree in batch.trees(np.flatnonzero(np.any(waiting, axis=0))):
        if not options.train_summaries:
            tree.hide_summaries()
        trace = ViewInput(tree, chains.plan.selection(tree.row), context)
        for view, marks in zip(views, waiting, strict=True):
            if marks[tree.row - batch.span.start]:
                view.add_trace(trace)

"""Records what one view did with each trace of a shard, and why."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.folder.parquet import ParquetFile
from tracemill.folder.schema.arrow import Nesting, flags, table_of
from tracemill.folder.schema.columns import schema_of
from tracemill.folder.schema.views import Decision, Loss
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views.output import ViewOutput, reply_tokens
from tracemill.views.reasons import Reason
from tracemill.views.view_input import Plan, ViewInput

OF_TRACE = ("trace_id", "content_id", "source")
_LOSSES = schema_of(Decision).field("tokens_lost").type


class Decisions:
    """The decisions of one view. A trace is named by its row in the shard."""

    def __init__(self, view: str, plan: Plan) -> None:
        self._view, self._plan = view, plan
        self._reasons = list(plan.reasons[view])
        self._rows_left_out: list[list[str] | None] = [None] * len(self._reasons)
        self._losses: dict[int, list[Loss]] = {}
        self._worse_sides: dict[int, Mapping[str, Any]] = {}
        # The tokens of each trace's replies, where `add_lost` is not called for it. Those that its rows do not train
        # count as lost for its first reason.
        self.reply_tokens = np.zeros(len(self._reasons), np.int64)

    def add_left_out(self, trace: ViewInput, has_rows: bool, reasons: list[str]) -> None:
        """Records the rows that a trace did not give. If it gave none, the trace is left out for the first reason."""
        if has_rows:
            self._rows_left_out[trace.tree.row] = reasons or None
        else:
            self._reasons[trace.tree.row] = reasons[0] if reasons else _why_no_reply(trace)

    def add_lost(self, trace: ViewInput, lost: Mapping[int, str]) -> None:
        """Counts the tokens of these replies as logged, by the reason for which each was lost."""
        replies = defaultdict(list)
        for node in sorted(node for node in lost if node < trace.tree.size):
            replies[lost[node]].append(node)
        ruler = trace.context.ruler
        for reason, nodes in replies.items():
            texts = trace.logged_json(nodes)
            tokens = sum(map(ruler.labelled, texts)) if self._view == "sft-tokens" else reply_tokens(texts, ruler)
            self._losses.setdefault(trace.tree.row, []).append(Loss(reason, tokens))

    def add_pair(self, row: int, worse_side: Mapping[str, Any]) -> None:
        """Records the worse side of a trace's pair here, since its own shard cannot know if the pair gave a row."""
        self._worse_sides[row] = worse_side

    def table(self, traces: pa.Table, output: ViewOutput) -> pa.Table:
        """Returns the decisions. `traces` has the columns `OF_TRACE`, and `output` is finished."""
        reasons = pa.array(self._reasons, pa.string())
        rows_left_out = pa.array(self._rows_left_out, pa.list_(pa.string()))
        columns = {name: traces[name].combine_chunks() for name in OF_TRACE} | {
            "view": pa.repeat(self._view, len(reasons)),
            "reason": reasons,
            "split": pa.array(self._plan.splits, pa.string()),
            "rows": pa.array(output.rows, pa.int32()),
            "trained_tokens": pa.array(output.trained_tokens),
            "tokens_lost": self._tokens_lost(pc.coalesce(reasons, pc.list_element(rows_left_out, 0)), output),
            "rows_left_out": rows_left_out,
            "rows_hash": pa.array(output.hashes, mask=output.rows == 0),
        }
        if (copied := self._plan.fields.get("copy_of")) is not None:
            columns["copy_of"] = pc.if_else(pc.equal(reasons, Reason.DUPLICATE), pa.array(copied, pa.string()), None)
        table = self._with_worse_sides(columns) if self._worse_sides else table_of(Decision, columns)
        counted_elsewhere = pc.equal(table["reason"], Reason.COUNTED_WITH_CHOSEN).fill_null(False)
        return table.filter(pc.invert(counted_elsewhere)) if pc.any(counted_elsewhere).as_py() else table

    def _tokens_lost(self, first_reasons: pa.Array, output: ViewOutput) -> pa.Array:
        """Returns the losses of each trace: those that `add_lost` counted, or else those from `reply_tokens`."""
        missing = self.reply_tokens - output.trained_tokens
        has_loss = (missing > 0) & flags(first_reasons.is_valid())
        fields = [first_reasons.filter(has_loss), pa.array(missing[has_loss])]
        structs = pa.StructArray.from_arrays(fields, fields=list(_LOSSES.value_type))
        losses = Nesting(has_loss).lists(structs, ~has_loss)
        # Arrow cannot assign into a list column, so the counted losses are appended and then taken in their places.
        places = np.arange(len(losses))
        places[list(self._losses)] = len(losses) + np.arange(len(self._losses))
        return pa.concat_arrays([losses, pa.array(self._losses.values(), _LOSSES)]).take(places)

    def _with_worse_sides(self, columns: dict[str, pa.Array]) -> pa.Table:
        """Returns the decisions with a row for each worse side, just after its better side."""
        chosen, count = np.array(list(self._worse_sides)), len(columns["view"])
        worse = {name: pa.array([side[name] for side in self._worse_sides.values()], pa.string()) for name in OF_TRACE}
        worse |= {name: columns[name].take(chosen) for name in ("view", "reason", "split")}
        worse["paired_with"] = columns["trace_id"].take(chosen)
        partners = worse["trace_id"].take(pc.index_in(np.arange(count), pa.array(chosen)))
        both = pa.concat_tables([table_of(Decision, columns | {"paired_with": partners}), table_of(Decision, worse)])
        return both.take(np.argsort(np.concatenate([np.arange(count), chosen]), kind="stable"))


def _why_no_reply(trace: ViewInput) -> Reason:
    """Returns the reason why a trace had no reply to offer a view."""
    if trace.ideas is not None and trace.ideas.picked_replies is not None:
        return Reason.MIN_REWARD if trace.options.min_reward is not None else Reason.BEST_OF_GROUP
    return Reason.ALL_WITHDRAWN


def write_decisions(store: BlobStore, by_view: Iterable[pa.Table]) -> Blob:
    """Writes each view's decisions as a row group of their own, so that a reader of one skips the others."""
    file = ParquetFile(
        store, schema_of(Decision), use_dictionary=["source", "view", "reason", "split"], write_statistics=["view"]
    )
    for decisions in by_view:
        file.write(decisions)
    return file.finish()

"""Keep one decision for each trace of a shard and one view."""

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
from tracemill.views.view_input import COUNTED_WITH_CHOSEN, DUPLICATE, Plan, ViewInput

OF_TRACE = ("trace_id", "content_id", "source")
_LOSSES = schema_of(Decision).field("tokens_lost").type


class Decisions:
    """A trace is named by its row in the shard."""

    def __init__(self, view: str, plan: Plan) -> None:
        self._view, self._plan = view, plan
        self._reasons = list(plan.reasons[view])
        self._rows_left_out: list[list[str] | None] = [None] * len(self._reasons)
        self._losses: dict[int, list[Loss]] = {}
        self._worse_sides: dict[int, Mapping[str, Any]] = {}
        # Where a trace has no losses of its own: what its rows do not train of these is lost for its first reason.
        self.reply_tokens = np.zeros(len(self._reasons), np.int64)

    def add_left_out(self, item: ViewInput, has_rows: bool, reasons: list[str]) -> None:
        """A trace that gives no row is left out for its first reason."""
        if has_rows:
            self._rows_left_out[item.tree.row] = reasons or None
        else:
            self._reasons[item.tree.row] = reasons[0] if reasons else _why_no_reply(item)

    def add_lost(self, item: ViewInput, lost: Mapping[int, str]) -> None:
        """Count the tokens of these replies as logged, by why each was lost."""
        replies = defaultdict(list)
        for node in sorted(node for node in lost if node < item.tree.size):
            replies[lost[node]].append(node)
        if replies:
            ruler, losses = item.context.ruler, self._losses.setdefault(item.tree.row, [])
            for why, nodes in replies.items():
                texts = item.messages(nodes)
                tokens = sum(map(ruler.labelled, texts)) if self._view == "sft-tokens" else reply_tokens(texts, ruler)
                losses.append(Loss(why, tokens))

    def add_pair(self, trace: int, worse_side: Mapping[str, Any]) -> None:
        """The worse side may lie in another shard, whose task cannot know whether the pair gave a row."""
        self._worse_sides[trace] = worse_side

    def table(self, traces: pa.Table, output: ViewOutput) -> pa.Table:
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
            columns["copy_of"] = pc.if_else(pc.equal(reasons, DUPLICATE), pa.array(copied, pa.string()), None)
        table = self._with_worse_sides(columns) if self._worse_sides else table_of(Decision, columns)
        counted_elsewhere = pc.equal(table["reason"], COUNTED_WITH_CHOSEN).fill_null(False)
        return table.filter(pc.invert(counted_elsewhere)) if pc.any(counted_elsewhere).as_py() else table

    def _tokens_lost(self, first_reasons: pa.Array, output: ViewOutput) -> pa.Array:
        missing = self.reply_tokens - output.trained_tokens
        has_loss = (missing > 0) & flags(first_reasons.is_valid())
        fields = [first_reasons.filter(has_loss), pa.array(missing[has_loss])]
        losses = Nesting(has_loss).lists(pa.StructArray.from_arrays(fields, fields=list(_LOSSES.value_type)), ~has_loss)
        places = np.arange(len(losses))
        places[list(self._losses)] = len(losses) + np.arange(len(self._losses))
        return pa.concat_arrays([losses, pa.array(self._losses.values(), _LOSSES)]).take(places)

    def _with_worse_sides(self, columns: dict[str, pa.Array]) -> pa.Table:
        """Each follows its better side."""
        chosen, count = np.array(list(self._worse_sides)), len(columns["view"])
        worse = {name: pa.array([side[name] for side in self._worse_sides.values()], pa.string()) for name in OF_TRACE}
        worse |= {name: columns[name].take(chosen) for name in ("view", "reason", "split")}
        worse["paired_with"] = columns["trace_id"].take(chosen)
        partners = worse["trace_id"].take(pc.index_in(np.arange(count), pa.array(chosen)))
        both = pa.concat_tables([table_of(Decision, columns | {"paired_with": partners}), table_of(Decision, worse)])
        return both.take(np.argsort(np.concatenate([np.arange(count), chosen]), kind="stable"))


def _why_no_reply(item: ViewInput) -> str:
    if item.ideas is not None and item.ideas.picked_replies is not None:
        return "--min-reward" if item.options.min_reward is not None else "--best-of-group"
    return "every reply was withdrawn"


def write_decisions(store: BlobStore, by_view: Iterable[pa.Table]) -> Blob:
    """Each view is a row group of its own, so that a reader of one skips the others."""
    file = ParquetFile(
        store, schema_of(Decision), use_dictionary=["source", "view", "reason", "split"], write_statistics=["view"]
    )
    for decisions in by_view:
        file.write(decisions)
    return file.finish()

"""Token ids spell out the text that they came from, so they go wherever that text had to change."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.errors import TracemillError
from tracemill.folder.paths import table_path
from tracemill.folder.shards import Shard, read
from tracemill.folder.trees import Branch, Node, Tree, trees
from tracemill.options import Options
from tracemill.options.outputs import View, load
from tracemill.redaction.redactor import Redactor
from tracemill.release.review import Ledger
from tracemill.release.rewrite.columns import batches, redact_batch
from tracemill.schema.arrow import to_table
from tracemill.selection.trace_selection import TraceSelection
from tracemill.views.view_input import TRACE_COLUMNS, LeftOut, ShardContext, ViewInput

_MESSAGE_TEXT = ("content", "parts", "reasoning", "tool_calls", "tool_call_id", "name", "tools")
# Stands for what lies on every branch, such as the trace's tool definitions.
_EVERY_BRANCH = -1


class Taint:
    """Which nodes of a shard's traces hold text that needs redaction."""

    def __init__(self, number: int, shard: Shard, redactor: Redactor, ledger: Ledger | None) -> None:
        self.shard = shard
        self.nodes: dict[str, set[int]] = defaultdict(set)
        # Their tokens spell text that was not logged, and so cannot be searched.
        traces = read(shard, "traces", ["trace_id", "rewritten"])
        self.unchecked = set(traces.filter(traces["rewritten"])["trace_id"].to_pylist())
        self.nodes.update((trace_id, {_EVERY_BRANCH}) for trace_id in self.unchecked)
        wanted = {"traces": ["tools"], "messages": ["node", "token_bytes", *_MESSAGE_TEXT]}
        for table in (name for name in wanted if name in shard):
            first_row = 0
            for batch in batches(shard[table], ["trace_id", *wanted[table]]):
                redacted, cells = redact_batch(_with_token_text(batch), redactor)
                cells = {cell: findings for cell, findings in cells.items() if cell[1] != "trace_id"}
                for row, _ in cells:
                    node = batch["node"][row].as_py() if table == "messages" else _EVERY_BRANCH
                    self.nodes[batch["trace_id"][row].as_py()].add(node)
                if ledger:
                    ledger.note_cells(cells, table_path(table, number), first_row, redacted, published=False)
                first_row += len(batch)

    def touches(self, trace_id: str, path: Sequence[int]) -> bool:
        return not self.nodes[trace_id].isdisjoint([_EVERY_BRANCH, *path])

    def trees(self, among: pa.Array) -> Iterator[Tree]:
        """The tainted ones among these traces."""
        if wanted := self.nodes.keys() & among.to_pylist():
            ids = read(self.shard, "traces", ["trace_id"])["trace_id"].to_pylist()
            yield from trees(self.shard, TRACE_COLUMNS, [row for row, name in enumerate(ids) if name in wanted])


def without_tainted_branches(batch: pa.RecordBatch, taint: Taint) -> pa.RecordBatch:
    """For a view whose tokens were recorded and cannot be made again. Its rows need `branch`."""
    clean = {
        (tree.trace["trace_id"], branch.number)
        for tree in taint.trees(batch["trace_id"])
        for branch in tree.branches()
        if not taint.touches(tree.trace["trace_id"], branch.path)
    }
    rows = zip(batch["trace_id"].to_pylist(), batch["branch"].to_pylist(), strict=True)
    kept = [row[0] not in taint.nodes or row in clean for row in rows]
    return batch if all(kept) else batch.filter(pa.array(kept))


class Retokenizer:
    """Renders a row again, with the same replies trained, if its text had to change.

    The rows need `branch`, `nodes` and `input_ids`.
    """

    def __init__(self, view: View, taint: Taint, redactor: Redactor, options: Options) -> None:
        self._maker = load(view.maker)
        self._taint, self._redactor, self._context = taint, redactor, ShardContext(taint.shard, options)
        self._checked = False

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """A row that cannot be rendered as one sequence, or whose tokens still spell a finding, is left out."""
        ids, nodes = batch["trace_id"].to_pylist(), batch["nodes"].to_pylist()
        rows: list[pa.RecordBatch | None] = [batch.slice(at, 1) for at in range(len(batch))]
        by_trace = defaultdict(list)
        for at, trace_id in enumerate(ids):
            by_trace[trace_id].append(at)
        for tree in self._taint.trees(batch["trace_id"]):
            redacted = _RedactedTree(tree, self._redactor)
            for at in by_trace[tree.trace["trace_id"]]:
                if self._taint.touches(ids[at], tree.path_to(nodes[at][-1])):
                    rows[at] = self._again(batch.slice(at, 1), tree, redacted)
        made = [row for row in rows if row is not None]
        spelled = [self._context.tokenizer.decode(row["input_ids"][0].values.to_numpy()) for row in made]
        faults = self._redactor.redact(spelled)
        return pa.concat_batches(
            [batch.slice(0, 0), *(row for row, text in zip(made, spelled, strict=True) if text not in faults)]
        )

    def _again(self, row: pa.RecordBatch, tree: Tree, redacted: Tree) -> pa.RecordBatch | None:
        nodes = row["nodes"][0].as_py()
        if not self._checked:
            same = self._render(tree, nodes)
            if same is None or not np.array_equal(same.input_ids, row["input_ids"][0].values.to_numpy()):
                raise TracemillError(
                    f"the tokenizer {self._context.options.tokenizer} does not give the tokens of the build. "
                    "Name the build's own with --tokenizer and --chat-template."
                )
            self._checked = True
        if (made := self._render(redacted, nodes)) is None:
            return None
        made.reward, made.branch = row["reward"][0].as_py(), row["branch"][0].as_py()
        made.repeated_tokens = row["repeated_tokens"][0].as_py() or 0
        return to_table(type(made), [msgspec.structs.astuple(made)]).cast(row.schema).to_batches()[0]

    def _render(self, tree: Tree, nodes: list[int]) -> Any:
        # The build has already chosen the replies, so no selection is consulted.
        item = ViewInput(tree, cast(TraceSelection, None), self._context)
        item.branches = [Branch(0, tree.path_to(nodes[-1]), frozenset(nodes))]
        return next((row for row in self._maker(item) if not isinstance(row, LeftOut) and row.nodes == nodes), None)


class _RedactedTree(Tree):
    def __init__(self, tree: Tree, redactor: Redactor) -> None:
        super().__init__(tree.row, tree.trace, tree.batch, tree.first)
        nodes = [msgspec.structs.asdict(node) for node in tree.nodes]
        calls = [call for node in nodes for call in node["tool_calls"] or ()]
        texts = [value for holder in (*nodes, *calls) for value in holder.values() if type(value) is str]
        self._changes = redactor.redact([*texts, tree.trace["tools"]])
        self.nodes = [Node(**self._redacted(node)) for node in nodes]

    def tools_for(self, path: Sequence[int]) -> str | None:
        return cast(str | None, self._redacted(super().tools_for(path)))

    def _redacted(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._redacted(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._redacted, value))
        return self._changes[value].text if value in self._changes else value


def _with_token_text(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Tokens may spell more than the message holds, such as reasoning that was cut from it."""
    if "token_bytes" not in batch.schema.names:
        return batch
    joined = pc.binary_join(batch["token_bytes"], pa.scalar(b"")).to_pylist()
    texts = pa.array([data.decode(errors="replace") if data else None for data in joined], pa.string())
    return batch.set_column(batch.schema.get_field_index("token_bytes"), "token_bytes", texts)

"""Token ids spell out the text that they came from, so they go wherever that text had to change."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.errors import TracemillError
from tracemill.folder.paths import table_path
from tracemill.folder.schema.arrow import to_table
from tracemill.folder.shards import Shard, read
from tracemill.folder.trees import Branch, MessageBatch, Node, Tree, trees
from tracemill.model.incomplete import FOLLOWS, HOLDS
from tracemill.options import Options
from tracemill.options.outputs import View, load
from tracemill.release.redaction.attachments import ATTACHMENT, METADATA
from tracemill.release.redaction.redactor import Finding, Redactor
from tracemill.release.review import Ledger
from tracemill.release.rewrite.columns import batches, redact_batch, with_column
from tracemill.storage.blobs import Blob
from tracemill.views.edits.conversation import Conversation
from tracemill.views.edits.stored import StoredEdits, row_key
from tracemill.views.view_input import TRACE_COLUMNS, EditedInput, LeftOut, ShardContext, TraceSelection, ViewInput

_MESSAGE_TEXT = ("content", "parts", "reasoning", "tool_calls", "tool_call_id", "name", "tools")
# Stands for what lies on every branch, such as the trace's tool definitions.
EVERY_BRANCH = -1


class Taint:
    """Which nodes of a shard's traces hold text that needs redaction."""

    def __init__(self, number: int, shard: Shard, redactor: Redactor, ledger: Ledger | None) -> None:
        self.shard = shard
        self.nodes: dict[str, set[int]] = defaultdict(set)
        # Those of the nodes that lose an image or another file.
        self.attachments: dict[str, set[int]] = defaultdict(set)
        # Their tokens spell text that was not logged, and so cannot be searched.
        traces = read(shard, "traces", ["trace_id", "rewritten"])
        self.unchecked = set(traces.filter(traces["rewritten"])["trace_id"].to_pylist())
        replies = read(shard, "messages", ["trace_id", "incomplete"])
        has_gap = pc.match_substring_regex(replies["incomplete"], f"^({FOLLOWS}|{HOLDS})")
        self.unchecked.update(replies.filter(has_gap)["trace_id"].to_pylist())
        wanted = {"traces": ["tools"], "messages": ["node", "token_bytes", *_MESSAGE_TEXT]}
        for table in (name for name in wanted if name in shard):
            first_row = 0
            for batch in batches(shard[table], ["trace_id", *wanted[table]]):
                redacted, cells = redact_batch(_with_token_text(batch), redactor)
                cells = {cell: findings for cell, findings in cells.items() if cell[1] != "trace_id"}
                for (row, column), findings in cells.items():
                    node = batch["node"][row].as_py() if table == "messages" else EVERY_BRANCH
                    trace_id, kinds = batch["trace_id"][row].as_py(), {finding.kind for finding in findings}
                    if column == "parts" and ATTACHMENT in kinds:
                        self.attachments[trace_id].add(node)
                    # Tokens do not spell the metadata of an image that the model saw as pixels.
                    if column != "parts" or kinds != {METADATA}:
                        self.nodes[trace_id].add(node)
                if ledger:
                    rows = range(first_row, first_row + len(batch))
                    ledger.note_cells(cells, table_path(table, number), rows, redacted, published=False)
                first_row += len(batch)

    def touches(self, trace_id: str, path: Sequence[int]) -> bool:
        return not self.nodes[trace_id].isdisjoint([EVERY_BRANCH, *path])

    def trees(self, among: pa.Array) -> Iterator[Tree]:
        """The tainted ones among these traces."""
        if wanted := self.nodes.keys() & among.to_pylist():
            ids = read(self.shard, "traces", ["trace_id"])["trace_id"].to_pylist()
            yield from trees(self.shard, TRACE_COLUMNS, [row for row, name in enumerate(ids) if name in wanted])


class Remade(NamedTuple):
    row: pa.RecordBatch
    # What was redacted in the text that it spells.
    findings: list[Finding]


class Retokenizer:
    """Renders a row again, with the same replies trained, if its text had to change.

    The rows need `branch`, `nodes` and `input_ids`.
    """

    def __init__(self, view: View, taint: Taint, redactor: Redactor, options: Options, edits: Blob | None) -> None:
        self._maker, self._edits = load(view.maker), StoredEdits(edits)
        self._taint, self._redactor, self._context = taint, redactor, ShardContext(taint.shard, options)
        self._checked = False

    def __call__(self, batch: pa.RecordBatch) -> list[Remade | None]:
        """Gives None for a row that cannot be rendered as one sequence, or whose tokens still spell a finding."""
        ids, nodes = batch["trace_id"].to_pylist(), batch["nodes"].to_pylist()
        rows: list[Remade | None] = [Remade(batch.slice(at, 1), []) for at in range(len(batch))]
        as_logged = defaultdict(list)
        for at in range(len(batch)):
            # Not only where `edited` is set: a row with inferred tools is stored too.
            if conversation := self._edits.get(row_key(batch["input_ids"][at].values.to_numpy(), nodes[at])):
                rows[at] = self._again(batch.slice(at, 1), conversation)
            else:
                as_logged[ids[at]].append(at)
        for tree in self._taint.trees(pa.array(list(as_logged), pa.string())):
            for at in as_logged[tree.trace["trace_id"]]:
                if self._taint.touches(ids[at], path := tree.path_to(nodes[at][-1])):
                    rows[at] = self._again(batch.slice(at, 1), Conversation.of(tree, Branch(0, path, frozenset())))
        made = {at: each for at, each in enumerate(rows) if each is not None}
        decode = self._context.tokenizer.decode
        spelled = {at: decode(each.row["input_ids"][0].values.to_numpy()) for at, each in made.items()}
        faults = self._redactor.redact(spelled.values())
        return [
            None if each is None or spelled[at] in faults else Remade(_with_attention_mask(each.row), each.findings)
            for at, each in enumerate(rows)
        ]

    def _again(self, row: pa.RecordBatch, whole: Conversation) -> Remade | None:
        nodes = row["nodes"][0].as_py()
        shown = {node: whole.nodes[node] for node in whole.path[: whole.path.index(nodes[-1]) + 1]}
        conversation = msgspec.structs.replace(whole.holding(shown), trained=frozenset(nodes))
        redacted, findings = _redacted(conversation, self._redactor)
        if not findings:
            return Remade(row, [])
        if not self._checked:
            same = self._render(conversation, nodes)
            if same is None or not np.array_equal(same.input_ids, row["input_ids"][0].values.to_numpy()):
                raise TracemillError(
                    f"the tokenizer {self._context.options.tokenizer} does not give the tokens of the build. "
                    "Name the build's own with --tokenizer and --chat-template."
                )
            self._checked = True
        if (made := self._render(redacted, nodes)) is None:
            return None
        for name in ("trace_id", "run_id", "reward", "branch", "edited"):
            setattr(made, name, row[name][0].as_py())
        made.repeated_tokens = row["repeated_tokens"][0].as_py() or 0
        return Remade(to_table(type(made), [msgspec.structs.astuple(made)]).cast(row.schema).to_batches()[0], findings)

    def _render(self, conversation: Conversation, nodes: list[int]) -> Any:
        # The build has already chosen the replies, so neither the trace nor a selection is consulted.
        no_trace = Tree(0, dict.fromkeys(TRACE_COLUMNS) | {"nodes": 0}, MessageBatch(None, []), 0)
        item = EditedInput(ViewInput(no_trace, cast(TraceSelection, None), self._context), conversation)
        return next((row for row in self._maker(item) if not isinstance(row, LeftOut) and row.nodes == nodes), None)


def _with_attention_mask(row: pa.RecordBatch) -> pa.RecordBatch:
    """An older build has none, and a null would fail in the trainer."""
    if not (mask := row["attention_mask"]).null_count:
        return row
    return with_column(row, "attention_mask", pa.array([np.ones(len(row["input_ids"][0]), np.int32)], mask.type))


def _redacted(conversation: Conversation, redactor: Redactor) -> tuple[Conversation, list[Finding]]:
    """Returns the redacted conversation, and what was found in it."""
    nodes = {number: msgspec.structs.asdict(node) for number, node in conversation.nodes.items()}
    calls = [call for node in nodes.values() for call in node["tool_calls"] or ()]
    texts = [value for holder in (*nodes.values(), *calls) for value in holder.values() if type(value) is str]
    if not (changes := redactor.redact([*texts, conversation.tools])):
        return conversation, []

    def clean(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: clean(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(clean, value))
        return changes[value].text if value in changes else value

    redacted = conversation.holding({number: Node(**clean(node)) for number, node in nodes.items()})
    findings = [finding for change in changes.values() for finding in change.findings]
    return msgspec.structs.replace(redacted, tools=clean(conversation.tools)), findings


def _with_token_text(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Tokens may spell more than the message holds, such as reasoning that was cut from it."""
    if "token_bytes" not in batch.schema.names:
        return batch
    joined = pc.binary_join(batch["token_bytes"], pa.scalar(b"")).to_pylist()
    texts = pa.array([data.decode(errors="replace") if data else None for data in joined], pa.string())
    return batch.set_column(batch.schema.get_field_index("token_bytes"), "token_bytes", texts)

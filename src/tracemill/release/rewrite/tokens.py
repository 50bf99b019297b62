"""Finds the messages that need redaction, and tokenizes their rows again, since token ids spell out their text."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from tracemill.errors import TracemillError
from tracemill.folder.paths import table_path
from tracemill.folder.schema.arrow import to_table
from tracemill.folder.schema.views import SftTokens
from tracemill.folder.shards import Shard, read
from tracemill.folder.trees import Branch, Tree, trees
from tracemill.model.conversation import Conversation
from tracemill.model.incomplete import Incomplete
from tracemill.model.message import Message, ToolCall
from tracemill.options import Options
from tracemill.reading.tokenizer import load_tokenizer
from tracemill.release.redaction.attachments import ATTACHMENT, METADATA
from tracemill.release.redaction.redactor import Change, Finding, Redactor
from tracemill.release.review import Ledger
from tracemill.release.rewrite.columns import batches, redact_batch, with_column
from tracemill.release.rewrite.lengths import fitting_pieces
from tracemill.storage.blobs import Blob
from tracemill.views.edits.editor import conversation_as_shown
from tracemill.views.edits.stored import StoredEdits, row_key
from tracemill.views.tokens.sft_tokens import Tokenized, tokenized
from tracemill.views.view_input import TRACE_COLUMNS

_MESSAGE_TEXT = ("content", "parts", "reasoning", "tool_calls", "tool_call_id", "name", "tools")
# Stands for what lies on every branch, such as the trace's tool definitions.
EVERY_BRANCH = -1


class Taint:
    """The nodes of a shard's traces that hold text that needs redaction."""

    def __init__(self, number: int, shard: Shard, redactor: Redactor, ledger: Ledger | None) -> None:
        self.shard = shard
        self.nodes: dict[str, set[int]] = defaultdict(set)
        # Those of the nodes that lose an image or another file.
        self.attachments: dict[str, set[int]] = defaultdict(set)
        self.unchecked = _traces_with_unlogged_text(shard)
        wanted = {"traces": ["tools"], "messages": ["node", "token_bytes", *_MESSAGE_TEXT]}
        for table in (name for name in wanted if name in shard):
            first_row = 0
            for batch in batches(shard[table], ["trace_id", *wanted[table]]):
                redacted, cells = redact_batch(_with_token_text(batch), redactor)
                cells = {cell: findings for cell, findings in cells.items() if cell[1] != "trace_id"}
                for (row, column), findings in cells.items():
                    node = batch["node"][row].as_py() if table == "messages" else EVERY_BRANCH
                    self._note(batch["trace_id"][row].as_py(), node, column, findings)
                if ledger:
                    rows = range(first_row, first_row + len(batch))
                    ledger.note_cells(cells, table_path(table, number), rows, redacted, published=False)
                first_row += len(batch)

    def _note(self, trace_id: str, node: int, column: str, findings: Sequence[Finding]) -> None:
        kinds = {finding.kind for finding in findings}
        if node != EVERY_BRANCH and ATTACHMENT in kinds:
            self.attachments[trace_id].add(node)
        # Tokens do not spell the metadata of an image that the model saw as pixels.
        if column != "parts" or kinds != {METADATA}:
            self.nodes[trace_id].add(node)

    def touches(self, trace_id: str, path: Sequence[int]) -> bool:
        """Checks whether anything on a path of a trace needs redaction."""
        return not self.nodes[trace_id].isdisjoint([EVERY_BRANCH, *path])

    def trees(self, among: pa.Array) -> Iterator[Tree]:
        """Yields the tainted ones among these traces."""
        if wanted := self.nodes.keys() & among.to_pylist():
            ids = read(self.shard, "traces", ["trace_id"])["trace_id"].to_pylist()
            yield from trees(self.shard, TRACE_COLUMNS, [row for row, name in enumerate(ids) if name in wanted])


def _traces_with_unlogged_text(shard: Shard) -> set[str]:
    """Returns the traces whose tokens may spell text that was not logged, and so cannot be searched.

    Only a member of `Incomplete` is known to leave the logged text whole. Any other reason counts as a gap, however it
    is worded, so a new or foreign one can never let tokens out.
    """
    traces = read(shard, "traces", ["trace_id", "rewritten"])
    rewritten = traces.filter(traces["rewritten"])["trace_id"]
    replies = read(shard, "messages", ["trace_id", "incomplete"]).drop_null()
    is_whole = pc.is_in(replies["incomplete"], pa.array([reason.value for reason in Incomplete]))
    with_gap = replies.filter(pc.invert(is_whole))["trace_id"]
    return {*rewritten.to_pylist(), *with_gap.to_pylist()}


class Remade(NamedTuple):
    """What can be published of a row of `sft-tokens`."""

    # One row, unless redaction made it too long: then as many as fit the limit.
    rows: pa.RecordBatch
    # What was redacted in the text that it spells.
    findings: list[Finding]
    # False if some reply fits in none of the rows.
    is_whole: bool = True


class Retokenizer:
    """Renders a row of `sft-tokens` again, with the same replies trained, if its text had to change."""

    def __init__(self, taint: Taint, redactor: Redactor, options: Options, edits: Blob | None) -> None:
        self._taint, self._redactor, self._options = taint, redactor, options
        self._edits = StoredEdits(edits)
        self._is_tokenizer_checked = False

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._options)

    def __call__(self, batch: pa.RecordBatch) -> list[Remade | None]:
        """Returns each row, or None if it cannot be rendered as one sequence or its tokens still spell a finding."""
        rows: list[Remade | None] = [Remade(batch.slice(at, 1), []) for at in range(len(batch))]
        held = {at: self._held(whole, batch["nodes"][at].as_py()) for at, whole in self._conversations(batch)}
        changes = self._redactor.redact(dict.fromkeys(chain.from_iterable(map(_texts_in, held.values()))))
        for at, conversation in held.items():
            rows[at] = self._remade(batch.slice(at, 1), conversation, changes)
        spelled = [self._texts(each.rows) if each else [] for each in rows]
        faults = self._redactor.redact(chain.from_iterable(spelled))
        return [
            each._replace(rows=_with_attention_mask(each.rows)) if each and faults.keys().isdisjoint(texts) else None
            for each, texts in zip(rows, spelled, strict=True)
        ]

    def _texts(self, rows: pa.RecordBatch) -> list[str]:
        """Returns the text that each row spells."""
        return [self._tokenizer.decode(_input_ids(rows, at)) for at in range(len(rows))]

    def _conversations(self, batch: pa.RecordBatch) -> Iterator[tuple[int, Conversation]]:
        """Yields the place and the conversation of each row that may need redaction."""
        trace_ids, nodes = batch["trace_id"].to_pylist(), batch["nodes"].to_pylist()
        as_logged = defaultdict(list)
        for at in range(len(batch)):
            # `edited` would not tell which rows are stored: those with inferred tools are too.
            if conversation := self._edits.get(row_key(_input_ids(batch, at), nodes[at])):
                yield at, conversation
            else:
                as_logged[trace_ids[at]].append(at)
        for tree in self._taint.trees(pa.array(list(as_logged), pa.string())):
            for at in as_logged[tree.trace["trace_id"]]:
                path = tree.path_to(nodes[at][-1])
                if self._taint.touches(trace_ids[at], path):
                    yield at, tree.conversation(Branch(0, path, frozenset()))

    def _held(self, whole: Conversation, nodes: list[int]) -> Conversation:
        """Returns the part of a conversation that the row which trains these replies holds."""
        start = whole.start(whole.path.index(nodes[-1]) + 1)
        # What 0.2.0 stored still holds the reasoning that `--no-reasoning` took out of its rows.
        return replace(conversation_as_shown(start, self._options), trained=frozenset(nodes))

    def _remade(self, row: pa.RecordBatch, conversation: Conversation, changes: Mapping[str, Change]) -> Remade | None:
        """Makes the changes to a row's conversation, and renders that again if any of them applies."""
        nodes = row["nodes"][0].as_py()
        redacted, findings = _redacted(conversation, changes)
        if not findings:
            return Remade(row, [])
        if not self._is_tokenizer_checked:
            self._check_tokenizer(conversation, nodes, _input_ids(row))
        tokens = self._tokenized(redacted, nodes)
        if tokens is None:
            return None
        kept = {name: row[name][0].as_py() for name in ("trace_id", "run_id", "reward", "branch", "edited")}
        repeated, sequences = row["repeated_tokens"][0].as_py() or 0, [tokens]
        if (limit := self._options.max_tokens) and len(tokens.input_ids) > limit:
            sequences = self._fitted(redacted, limit)
            if self._options.overflow == "window":
                repeated, kept["edited"] = 0, True
        made = [msgspec.structs.astuple(each.row(**kept, repeated_tokens=repeated)) for each in sequences]
        rows = pa.concat_batches([row.slice(0, 0), *to_table(SftTokens, made).cast(row.schema).to_batches()])
        return Remade(rows, findings, is_whole=sum(len(each.nodes) for each in sequences) == len(nodes))

    def _fitted(self, conversation: Conversation, limit: int) -> list[Tokenized]:
        """Returns the sequences that fit, of a conversation that is too long as one."""
        pieces = fitting_pieces(conversation, self._options)
        made = chain.from_iterable(tokenized(piece, self._tokenizer) for piece in pieces if piece.trained)
        return [tokens for tokens in made if isinstance(tokens, Tokenized) and len(tokens.input_ids) <= limit]

    def _check_tokenizer(self, conversation: Conversation, nodes: list[int], built: np.ndarray) -> None:
        """Checks that the tokenizer and the template give the build's row for a conversation not yet redacted."""
        tokens, decode = self._tokenized(conversation, nodes), self._tokenizer.decode
        # Texts are compared, as a row of 0.2.0 may lack its stop token, and has control tokens where a log spells one.
        if tokens is None or not decode(tokens.input_ids).startswith(decode(built)) or not decode(built):
            raise TracemillError(
                f"the tokenizer {self._options.tokenizer} does not give the tokens of the build. "
                "Name the build's own with --tokenizer and --chat-template."
            )
        self._is_tokenizer_checked = True

    def _tokenized(self, conversation: Conversation, nodes: list[int]) -> Tokenized | None:
        """Returns the one sequence that trains exactly these replies, if the template gives one."""
        made = tokenized(conversation, self._tokenizer)
        return next((tokens for tokens in made if isinstance(tokens, Tokenized) and tokens.nodes == nodes), None)


def _input_ids(batch: pa.RecordBatch, at: int = 0) -> np.ndarray:
    return np.asarray(batch["input_ids"][at].values.to_numpy())


def _with_attention_mask(row: pa.RecordBatch) -> pa.RecordBatch:
    """Fills in the attention mask. An older build has none, and a null would fail in the trainer."""
    mask = row["attention_mask"]
    if not mask.null_count:
        return row
    return with_column(row, "attention_mask", pa.array([np.ones(len(row["input_ids"][0]), np.int32)], mask.type))


def _redacted(conversation: Conversation, of_batch: Mapping[str, Change]) -> tuple[Conversation, list[Finding]]:
    """Returns the redacted conversation, and what was found in it."""
    changes = {text: of_batch[text] for text in _texts_in(conversation) if text in of_batch}
    if not changes:
        return conversation, []

    def clean(value: Any) -> Any:
        return changes[value].text if type(value) is str and value in changes else value

    messages = []
    for message in conversation.messages:
        calls = [ToolCall(*map(clean, call)) for call in message.tool_calls or ()]
        cleaned = Message(*map(clean, msgspec.structs.astuple(message)))
        messages.append(replace(cleaned, tool_calls=calls or None))
    redacted = replace(conversation.with_messages(conversation.path, messages), tools=clean(conversation.tools))
    return redacted, [finding for change in changes.values() for finding in change.findings]


def _texts_in(conversation: Conversation) -> list[str]:
    """Returns every text in a conversation's messages, calls and tools."""
    of_messages = (chain(msgspec.structs.astuple(each), *(each.tool_calls or ())) for each in conversation.messages)
    return [value for value in chain(*of_messages, [conversation.tools]) if type(value) is str]


def _with_token_text(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Joins `token_bytes` into text to search. Tokens may spell more than a message holds, such as its reasoning."""
    if "token_bytes" not in batch.schema.names:
        return batch
    joined = pc.binary_join(batch["token_bytes"], pa.scalar(b"")).to_pylist()
    texts = pa.array([data.decode(errors="replace") if data else None for data in joined], pa.string())
    return batch.set_column(batch.schema.get_field_index("token_bytes"), "token_bytes", texts)

"""Collects one view's rows for one shard: puts them in the order of their traces, measures them, and writes them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from tracemill.folder.parquet import SHARD_BYTES, ParquetFile, release_freed
from tracemill.folder.schema.arrow import Nesting, Values, flags, to_table
from tracemill.folder.schema.columns import JSON_LIST, schema_of
from tracemill.folder.schema.texts import containing, text_bytes
from tracemill.folder.schema.views import VIEW_ROWS, Vision
from tracemill.model.columns import Row
from tracemill.model.jsontext import loads
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views.counts import ViewCounts, add_lengths
from tracemill.views.tokens import estimate
from tracemill.views.tokens.encoder import IGNORED
from tracemill.views.tokens.ruler import Ruler, divide_up, row_tokens
from tracemill.views.trainer_json import ASSISTANT_ROLE, LIST_CONTENT, MessageDict, text_only

# Even a small part fills this, so that memory is the same for the large parts of a large file.
_BUFFER_BYTES = 8 << 20
_ROW_OVERHEAD_BYTES = 500
_TEXTS = pa.list_(pa.string())
# Trained tokens weigh sources against each other and bound no row, so they are counted at a typical rate.
_CHARACTERS_PER_TOKEN = 4
# The characters of a reply's JSON that the model did not write: its role, and the key of its content.
_AROUND_REPLY = 30
# These may follow from where a log lies, so they change when it moves.
_IDS = frozenset({"trace_id", "run_id", "group_id", "task_key", "rejected_trace_id"})


class ViewOutput:
    """The rows of one view of one shard. A trace is named by its row in the shard.

    Without a store, rows are measured and not written.
    """

    def __init__(self, view: str, splits: Sequence[str], ruler: Ruler, store: BlobStore | None) -> None:
        # This holds only the lengths. The other counts come from the decisions.
        self.counts = ViewCounts()
        # These have a value for each trace, once `finish` has been called.
        self.rows = np.zeros(len(splits), np.int64)
        self.trained_tokens = np.zeros(len(splits), np.int64)
        self.hashes = np.zeros(len(splits), np.uint64)

        self._view, self._ruler, self._store = view, ruler, store
        self._splits = pa.array(splits, pa.string()).dictionary_encode()
        self._row_type = VIEW_ROWS[view]
        self._schema = schema_of(self._row_type)
        self._text_columns = [field.name for field in self._schema if field.type == JSON_LIST]
        # The buffer: single rows and whole tables, each with the traces that they come from.
        self._values: list[Values] = []
        self._owners: list[int] = []
        self._tables: list[tuple[np.ndarray, pa.Table]] = []
        self._held_bytes = 0
        # The files, by split.
        self._open: dict[str, ParquetFile] = {}
        self._finished: dict[str, list[Blob]] = defaultdict(list)

    def add(self, trace: int, row: Row) -> None:
        """Adds one row. No row of an earlier trace may follow."""
        self.flush_if_full(trace)
        values = msgspec.structs.astuple(row)
        self._values.append(values)
        self._owners.append(trace)
        characters = sum([len(text) for column in self._text_columns for text in getattr(row, column) or ()])
        self._held_bytes += _ROW_OVERHEAD_BYTES + (characters or _array_bytes(values))
        if isinstance(row, Vision):
            self._held_bytes += _array_bytes(row.images)

    def add_table(self, traces: np.ndarray, table: pa.Table) -> None:
        """Adds many rows. Rows of earlier traces may still follow, until `flush_if_full` has passed them."""
        self._tables.append((traces, table))
        self._held_bytes += table.nbytes

    def flush_if_full(self, last_trace: int) -> None:
        """Writes the rows up to this trace if the buffer is full. No row of an earlier trace may follow."""
        if self._held_bytes >= _BUFFER_BYTES:
            self._flush(last_trace)

    def finish(self) -> dict[str, Blob]:
        """Writes what is left, and returns the files, named `view/split/number`."""
        self._flush(len(self.rows))
        for split, file in self._open.items():
            self._finished[split].append(file.finish())
        return {
            f"{self._view}/{split}/{number}": blob
            for split, blobs in self._finished.items()
            for number, blob in enumerate(blobs)
        }

    def _flush(self, last_trace: int) -> None:
        held = self._take_buffer()
        if not held:
            return
        traces = np.concatenate([owners for owners, _ in held])
        table = pa.concat_tables(part for _, part in held)
        if (np.diff(traces) < 0).any():
            order = np.argsort(traces, kind="stable")
            traces, table = traces[order], table.take(order)
        end = int(np.searchsorted(traces, last_trace, "right"))
        if end < len(traces):
            self._tables.append((traces[end:], table.slice(end)))
        self._measure(traces[:end], table.slice(0, end))
        if self._store:
            self._write(traces[:end], table.slice(0, end), self._store)

    def _take_buffer(self) -> list[tuple[np.ndarray, pa.Table]]:
        """Empties the buffer, and returns its rows as tables."""
        held = self._tables
        release_freed(self._held_bytes)
        if self._values:
            held.append((np.array(self._owners), to_table(self._row_type, self._values)))
        self._tables, self._values, self._owners = [], [], []
        release_freed(self._held_bytes)
        self._held_bytes = 0
        return held

    def _measure(self, traces: np.ndarray, table: pa.Table) -> None:
        for rows in filter(len, table.to_batches()):
            owners, traces = traces[: len(rows)], traces[len(rows) :]
            measures = Measures(rows)
            np.add.at(self.rows, owners, 1)
            np.add.at(self.trained_tokens, owners, measures.trained_tokens(self._ruler))
            np.add.at(self.hashes, owners, measures.hashes())
            add_lengths(self.counts.estimated_tokens, measures.estimated_lengths())
            if "num_tokens" in self._schema.names:
                add_lengths(self.counts.tokens, rows["num_tokens"].drop_null().to_numpy())

    def _write(self, traces: np.ndarray, table: pa.Table, store: BlobStore) -> None:
        numbers = self._splits.indices.to_numpy()[traces]
        for number, split in enumerate(self._splits.dictionary.to_pylist()):
            inside = numbers == number
            if not inside.any():
                continue
            if split not in self._open:
                self._open[split] = ParquetFile(store, self._schema)
            self._open[split].write(table if inside.all() else table.filter(inside))
            if self._open[split].size >= SHARD_BYTES:
                self._finished[split].append(self._open.pop(split).finish())


def _array_bytes(values: Iterable[Any]) -> int:
    """Returns the rough size of a row that holds no messages."""
    size = 0
    for value in values:
        if type(value) is np.ndarray:
            size += value.nbytes
        elif type(value) in (bytes, str):
            size += len(value)
        elif isinstance(value, (tuple, list)):
            size += _array_bytes(value)
    return size


class _JsonColumn:
    """A column that holds a list of messages or tools for each row."""

    def __init__(self, column: pa.Array) -> None:
        self.of_row = Nesting.of(column)
        self.texts = column.view(_TEXTS).flatten()

    def costs(self) -> np.ndarray:
        """Returns the estimated cost of each row's texts, in which images and other media count as nothing."""
        if not len(self.texts):
            return np.zeros(len(self.of_row.sizes), np.int64)
        costs = estimate.costs(*text_bytes(self.texts))
        for at in np.flatnonzero(containing(self.texts, LIST_CONTENT)):
            costs[at] = estimate.cost(text_only(self.texts[at].as_py()))
        return self.of_row.total(costs)


class Measures:
    """The measures of many rows of a view. Each method returns one number for each row."""

    def __init__(self, rows: pa.RecordBatch) -> None:
        self._rows = rows

    @cached_property
    def _columns(self) -> dict[str, _JsonColumn]:
        names = (field.name for field in self._rows.schema if field.type == JSON_LIST)
        return {name: _JsonColumn(self._rows[name]) for name in names}

    def estimated_lengths(self) -> np.ndarray:
        """Returns what `Ruler.estimate` would, or nothing for a view without messages. A pair's longer side counts."""
        costs = {name: column.costs() for name, column in self._columns.items()}
        if not costs:
            return np.zeros(0, np.int64)
        tools = costs.pop("tools", 0)
        longer_side = np.maximum(costs.pop("chosen", 0), costs.pop("rejected", 0))
        return np.asarray(row_tokens(sum(costs.values()) + longer_side, tools))

    def trained_tokens(self, ruler: Ruler) -> np.ndarray:
        """Counts the tokens in the loss. That is exact for rows of tokens; for text, it lacks the template's own."""
        rows = self._rows
        if "labels" in rows.schema.names:
            return Nesting.of(rows["labels"]).total(rows["labels"].flatten().to_numpy() != IGNORED)
        if "loss_mask" in rows.schema.names:
            return Nesting.of(rows["loss_mask"]).total(flags(rows["loss_mask"].flatten()))
        if ruler.is_exact:
            replies: list[list[str]] = [[] for _ in range(len(rows))]
            for column, trained in self._trained_messages():
                texts = column.texts.filter(trained).to_pylist()
                for row, text in zip(column.of_row.owner[trained], texts, strict=True):
                    replies[row].append(text)
            return np.array([reply_tokens(own, ruler) for own in replies], np.int64)
        characters = np.zeros(len(rows), np.int64)
        for column, trained in self._trained_messages():
            characters += column.of_row.total(_written_characters(column.texts) * trained)
        return np.asarray(divide_up(characters, _CHARACTERS_PER_TOKEN))

    def hashes(self) -> np.ndarray:
        """Hashes each row without its ids. A column of nulls adds nothing, so that adding one changes no hash."""
        names = [name for name in self._rows.schema.names if name not in _IDS]
        return _mixed(_hashes(self._rows.select(names).to_struct_array()))

    def _trained_messages(self) -> Iterator[tuple[_JsonColumn, np.ndarray]]:
        """Yields each column that can hold trained replies, with a mask of those among its messages."""
        for name, column in self._columns.items():
            if name == "messages":
                yield column, flags(self._rows["trained"].flatten())
            elif name in ("completion", "chosen", "rejected"):
                yield column, containing(column.texts, ASSISTANT_ROLE)


def reply_tokens(replies: Sequence[str], ruler: Ruler) -> int:
    """Counts the tokens that the model wrote in these replies, which are JSON text."""
    if ruler.is_exact and replies:
        return ruler.count("\n".join(text for reply in replies for text in _written_texts(loads(reply))))
    characters = sum(map(len, replies)) - _AROUND_REPLY * len(replies)
    return int(divide_up(characters, _CHARACTERS_PER_TOKEN))


def estimated_tokens(replies: pa.Array, of_owner: Nesting) -> np.ndarray:
    """Returns what `reply_tokens` would without a tokenizer, for the replies of each owner."""
    return np.asarray(divide_up(of_owner.total(_written_characters(replies)), _CHARACTERS_PER_TOKEN))


def _written_characters(replies: pa.Array) -> np.ndarray:
    return np.asarray(pc.utf8_length(replies).to_numpy() - _AROUND_REPLY)


def _written_texts(reply: MessageDict) -> Iterator[str]:
    """Yields a reply's reasoning, content and calls."""
    calls = (call["function"] for call in reply.get("tool_calls", ()))
    for piece in filter(None, (reply.get("reasoning_content"), reply["content"], *calls)):
        yield piece if type(piece) is str else msgspec.json.encode(piece).decode()


def _hashes(values: pa.Array) -> np.ndarray:
    """Hashes each value, with 0 for null. Polars' own hash would not do: it changes with the version."""
    found = np.zeros(len(values), np.uint64)
    if values.null_count == len(values):
        return found
    if pa.types.is_struct(values.type):
        for at, field in enumerate(values.type):
            odd_factor = np.uint64(xxhash.xxh3_64_intdigest(field.name.encode()) | 1)
            found += _mixed(_hashes(values.field(at)) * odd_factor)
    elif pa.types.is_primitive(values.type):
        numbers = values.fill_null(pa.scalar(0).cast(values.type)).to_numpy(zero_copy_only=False)
        found += numbers.astype(np.float64).view(np.uint64) + np.uint64(1)
    else:
        data, offsets = _bytes(values)
        pieces = (data[start:end] for start, end in pairwise(offsets.tolist()))
        found += np.fromiter(map(xxhash.xxh3_64_intdigest, pieces), np.uint64, len(values))
    return np.asarray(found * flags(values.is_valid()))


def _bytes(values: pa.Array) -> tuple[memoryview, np.ndarray]:
    """Returns texts or lists as bytes end to end, and where each begins."""
    if values.type == JSON_LIST:
        values = values.view(_TEXTS)
    if not pa.types.is_list(values.type):
        return text_bytes(values)
    items, offsets = values.flatten(), Nesting.of(values).offsets
    if values.type == _TEXTS:
        data, inner = _bytes(items)
        return data, inner[offsets]
    if items.type == pa.bool_():
        numbers = flags(items)
    elif pa.types.is_primitive(items.type):
        numbers = items.to_numpy()
    else:
        numbers = _hashes(items)
    return numbers.view(np.uint8).data, offsets * numbers.itemsize


def _mixed(numbers: np.ndarray) -> np.ndarray:
    """Spreads each bit over all, so that a sum of the results is a good hash. 0 stays 0."""
    for _ in range(2):
        numbers = (numbers ^ (numbers >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray(numbers ^ (numbers >> np.uint64(32)))

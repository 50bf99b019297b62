"""Collect one view's rows for one shard: put them in the order of their traces, measure them, and write each split."""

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
from tracemill.folder.schema.views import VIEW_ROWS
from tracemill.model.columns import Row
from tracemill.model.jsontext import loads
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views.counts import ViewCounts, add_lengths
from tracemill.views.tokens import estimate
from tracemill.views.tokens.ruler import Ruler, row_tokens, text_only
from tracemill.views.tokens.sft_tokens import IGNORED

# Filled even by a small part, so that memory is the same for the large parts of a large file.
_BUFFER_BYTES = 8 << 20


class ViewOutput:
    """A trace is named by its row in the shard. Without a store, rows are only measured."""

    def __init__(self, view: str, splits: Sequence[str], ruler: Ruler, store: BlobStore | None) -> None:
        # Only the lengths. The other counts come from the decisions.
        self.counts = ViewCounts()
        # For each trace, once `finish` has been called.
        self.rows, self.trained_tokens = np.zeros((2, len(splits)), np.int64)
        self.hashes = np.zeros(len(splits), np.uint64)
        self._view, self._ruler, self._store = view, ruler, store
        self._splits = pa.array(splits, pa.string()).dictionary_encode()
        self._row_type = VIEW_ROWS[view]
        self._schema = schema_of(self._row_type)
        self._text_columns = [field.name for field in self._schema if field.type == JSON_LIST]
        self._values: list[Values] = []
        self._owners: list[int] = []
        self._tables: list[tuple[np.ndarray, pa.Table]] = []
        self._open: dict[str, ParquetFile] = {}
        self._finished: dict[str, list[Blob]] = defaultdict(list)
        self._held = 0

    def add_table(self, traces: np.ndarray, table: pa.Table) -> None:
        """Rows of earlier traces may still follow, until `flush_if_full` has passed them."""
        self._tables.append((traces, table))
        self._held += table.nbytes

    def add(self, trace: int, row: Row) -> None:
        self.flush_if_full(trace)
        self._values.append(values := msgspec.structs.astuple(row))
        self._owners.append(trace)
        characters = sum([len(text) for column in self._text_columns for text in getattr(row, column) or ()])
        self._held += 500 + (characters or _array_bytes(values))

    def flush_if_full(self, last_trace: int) -> None:
        """No row of a trace before this one is still to come."""
        if self._held >= _BUFFER_BYTES:
            self._flush(last_trace)

    def finish(self) -> dict[str, Blob]:
        """The files, as `view/split/number`."""
        self._flush(len(self.rows))
        for split, file in self._open.items():
            self._finished[split].append(file.finish())
        return {f"{self._view}/{s}/{n}": blob for s, blobs in self._finished.items() for n, blob in enumerate(blobs)}

    def _flush(self, last_trace: int) -> None:
        release_freed(size := self._held)
        if self._values:
            self._tables.append((np.array(self._owners), to_table(self._row_type, self._values)))
        held, self._tables, self._values, self._owners, self._held = self._tables, [], [], [], 0
        release_freed(size)
        if not held:
            return
        traces, table = np.concatenate([own for own, _ in held]), pa.concat_tables(part for _, part in held)
        if (np.diff(traces) < 0).any():
            order = np.argsort(traces, kind="stable")
            traces, table = traces[order], table.take(order)
        if (end := int(np.searchsorted(traces, last_trace, "right"))) < len(traces):
            self._tables.append((traces[end:], table.slice(end)))
        self._measure(traces[:end], table.slice(0, end))
        if self._store:
            self._write(traces[:end], table.slice(0, end), self._store)

    def _measure(self, traces: np.ndarray, table: pa.Table) -> None:
        for rows in filter(len, table.to_batches()):
            measures, own, traces = Measures(rows), traces[: len(rows)], traces[len(rows) :]
            np.add.at(self.rows, own, 1)
            np.add.at(self.trained_tokens, own, measures.trained_tokens(self._ruler))
            np.add.at(self.hashes, own, measures.hashes())
            add_lengths(self.counts.estimated_tokens, measures.estimated_lengths())
            if "num_tokens" in self._schema.names:
                add_lengths(self.counts.tokens, rows["num_tokens"].drop_null().to_numpy())

    def _write(self, traces: np.ndarray, table: pa.Table, store: BlobStore) -> None:
        numbers = self._splits.indices.to_numpy()[traces]
        for number, split in enumerate(self._splits.dictionary.to_pylist()):
            if (inside := numbers == number).any():
                if split not in self._open:
                    self._open[split] = ParquetFile(store, self._schema)
                self._open[split].write(table if inside.all() else table.filter(inside))
                if self._open[split].size >= SHARD_BYTES:
                    self._finished[split].append(self._open.pop(split).finish())


def _array_bytes(values: Iterable[Any]) -> int:
    size = 0
    for value in values:
        if type(value) is np.ndarray:
            size += value.nbytes
        elif type(value) in (bytes, str):
            size += len(value)
        elif isinstance(value, (tuple, list)):
            size += _array_bytes(value)
    return size


_TEXTS = pa.list_(pa.string())
_REPLY = '{"role":"assistant","content":'
# Trained tokens weigh sources against each other and bound no row, so they are counted at a typical rate.
_CHARACTERS_PER_TOKEN = 4
# These may follow from where a log lies, so they change when it moves.
_IDS = frozenset({"trace_id", "run_id", "group_id", "task_key", "rejected_trace_id"})


class _Messages:
    def __init__(self, column: pa.Array) -> None:
        self.of_row, self.texts = Nesting.of(column), column.view(_TEXTS).flatten()

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.asarray(pc.utf8_length(self.texts).to_numpy())

    def costs(self) -> np.ndarray:
        """Returns the estimated cost of each row's texts, in which images and other media count as nothing."""
        if not len(self.texts):
            return np.zeros(len(self.of_row.sizes), np.int64)
        costs = estimate.costs(*_bytes(self.texts))
        openings = pc.binary_slice(self.texts.view(pa.binary()), 0, 32)
        for at in np.flatnonzero(flags(pc.match_substring(openings, '"content":['))):
            costs[at] = estimate.cost(text_only(self.texts[at].as_py()))
        return self.of_row.total(costs)


class Measures:
    """Each gives one number for each row."""

    def __init__(self, rows: pa.RecordBatch) -> None:
        self._rows = rows

    @cached_property
    def _messages(self) -> dict[str, _Messages]:
        return {field.name: _Messages(self._rows[field.name]) for field in self._rows.schema if field.type == JSON_LIST}

    def estimated_lengths(self) -> np.ndarray:
        """As `Ruler.estimate`, but empty for a view without messages. Of a pair, the longer side counts."""
        if not (costs := {name: each.costs() for name, each in self._messages.items()}):
            return np.zeros(0, np.int64)
        tools, side = costs.pop("tools", 0), np.maximum(costs.pop("chosen", 0), costs.pop("rejected", 0))
        return np.asarray(row_tokens(sum(costs.values()) + side, tools))

    def trained_tokens(self, ruler: Ruler) -> np.ndarray:
        """Exact for rows of tokens. For text, the template's own tokens are not known."""
        rows, names = self._rows, self._rows.schema.names
        if "labels" in names:
            return Nesting.of(rows["labels"]).total(rows["labels"].flatten().to_numpy() != IGNORED)
        if "loss_mask" in names:
            return Nesting.of(rows["loss_mask"]).total(flags(rows["loss_mask"].flatten()))
        characters, replies = np.zeros(len(rows), np.int64), [list[str]() for _ in range(len(rows) * ruler.is_exact)]
        for name in (name for name in ("completion", "messages", "chosen", "rejected") if name in names):
            said = self._messages[name]
            trained = flags(rows["trained"].flatten() if name == "messages" else pc.starts_with(said.texts, _REPLY))
            characters += said.of_row.total((said.lengths - len(_REPLY)) * trained)
            if ruler.is_exact:
                for row, text in zip(said.of_row.owner[trained], said.texts.filter(trained).to_pylist(), strict=True):
                    replies[row].append(text)
        return np.array([reply_tokens(own, ruler) for own in replies]) if replies else _tokens(characters)

    def hashes(self) -> np.ndarray:
        """Of each row without its ids. A column of nulls adds nothing, so that adding one changes no hash."""
        names = [name for name in self._rows.schema.names if name not in _IDS]
        return _mixed(_hashes(self._rows.select(names).to_struct_array()))


def reply_tokens(replies: Sequence[str], ruler: Ruler) -> int:
    if ruler.is_exact and replies:
        return ruler.count("\n".join(piece for reply in replies for piece in _written(loads(reply))))
    return int(_tokens(sum(map(len, replies)) - len(_REPLY) * len(replies)))


def estimated_tokens(replies: pa.Array, of_owner: Nesting) -> np.ndarray:
    """As `reply_tokens` without a tokenizer, for the replies of each owner."""
    return np.asarray(_tokens(of_owner.total(pc.utf8_length(replies).to_numpy() - len(_REPLY))))


def _tokens(characters: Any) -> Any:
    return -(-characters // _CHARACTERS_PER_TOKEN)


def _written(reply: dict[str, Any]) -> Iterator[str]:
    calls = (call["function"] for call in reply.get("tool_calls", ()))
    for piece in filter(None, (reply.get("reasoning_content"), reply["content"], *calls)):
        yield piece if type(piece) is str else msgspec.json.encode(piece).decode()


def _hashes(values: pa.Array) -> np.ndarray:
    """0 for null. Polars' own hash would not do: it changes with the version."""
    found = np.zeros(len(values), np.uint64)
    if values.null_count == len(values):
        return found
    if pa.types.is_struct(values.type):
        for at, field in enumerate(values.type):
            found += _mixed(_hashes(values.field(at)) * np.uint64(xxhash.xxh3_64_intdigest(field.name.encode()) | 1))
    elif pa.types.is_primitive(values.type):
        numbers = values.fill_null(pa.scalar(0).cast(values.type)).to_numpy(zero_copy_only=False)
        found += numbers.astype(np.float64).view(np.uint64) + np.uint64(1)
    else:
        data, offsets = _bytes(values)
        pieces = (data[start:end] for start, end in pairwise(offsets.tolist()))
        found += np.fromiter(map(xxhash.xxh3_64_intdigest, pieces), np.uint64, len(values))
    return np.asarray(found * flags(values.is_valid()))


def _bytes(values: pa.Array) -> tuple[memoryview, np.ndarray]:
    """Texts or lists as bytes end to end, and where each begins."""
    values = values.view(_TEXTS) if values.type == JSON_LIST else values
    if not pa.types.is_list(values.type):
        _, offsets, data = values.buffers()
        return memoryview(data or b""), np.frombuffer(offsets, np.int32, len(values) + 1, 4 * values.offset)
    items, offsets = values.flatten(), Nesting.of(values).offsets
    if values.type == _TEXTS:
        data, inner = _bytes(items)
        return data, inner[offsets]
    is_number = pa.types.is_primitive(items.type)
    numbers = flags(items) if items.type == pa.bool_() else items.to_numpy() if is_number else _hashes(items)
    return numbers.view(np.uint8).data, offsets * numbers.itemsize


def _mixed(numbers: np.ndarray) -> np.ndarray:
    """Spreads each bit over all, so that a sum of the results is a good hash. 0 stays 0."""
    for _ in range(2):
        numbers = (numbers ^ (numbers >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray(numbers ^ (numbers >> np.uint64(32)))

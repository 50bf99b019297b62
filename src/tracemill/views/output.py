"""Collect one view's rows for one shard: put them in the order of their traces, measure them, and write each split."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from tracemill.folder.parquet import SHARD_BYTES, ParquetFile, release_freed
from tracemill.folder.schema.arrow import Values, to_table
from tracemill.folder.schema.columns import JSON_LIST, Row, schema_of
from tracemill.folder.schema.views import VIEW_ROWS
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views.counts import ViewCounts, add_lengths
from tracemill.views.measures import Measures
from tracemill.views.ruler import Ruler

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

"""Collect one view's rows for one shard: measure them, and write each split."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from tracemill.folder.parquet import SHARD_BYTES, ParquetFile
from tracemill.folder.view_rows import VIEW_ROWS
from tracemill.schema.arrow import Values, to_table
from tracemill.schema.columns import JSON_LIST, schema_of
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views.counts import ViewCounts, length_bucket

# Filled even by a small part, so that memory is the same for the large parts of a large file.
_BUFFER_BYTES = 10 << 20


class ViewOutput:
    def __init__(self, view: str, store: BlobStore) -> None:
        # Only the lengths. The other counts come from the decisions.
        self.counts = ViewCounts()
        self._view, self._store = view, store
        self._row_type = VIEW_ROWS[view]
        self._schema = schema_of(self._row_type)
        self._text_columns = [field.name for field in self._schema if field.type == JSON_LIST]
        self._rows: dict[str, list[Values]] = defaultdict(list)
        self._open: dict[str, ParquetFile] = {}
        self._finished: dict[str, list[Blob]] = defaultdict(list)
        self._held = 0

    def finish(self) -> dict[str, Blob]:
        """The files, as `view/split/number`."""
        self._flush()
        for split, file in self._open.items():
            self._finished[split].append(file.finish())
        return {f"{self._view}/{s}/{n}": blob for s, blobs in self._finished.items() for n, blob in enumerate(blobs)}

    def add(self, split: str, row: Any) -> None:
        texts = [text for column in self._text_columns for text in getattr(row, column) or ()]
        characters, tokens = sum(map(len, texts)), getattr(row, "num_tokens", None)
        for histogram, length in ((self.counts.tokens, tokens), (self.counts.characters, characters or None)):
            if length is not None:
                bucket = length_bucket(length)
                histogram[bucket] = histogram.get(bucket, 0) + 1
        values = msgspec.structs.astuple(row)
        self._rows[split].append(values)
        self._held += 500 + (characters or _array_bytes(values))
        if self._held >= _BUFFER_BYTES:
            self._flush()

    def _flush(self) -> None:
        held, self._rows, self._held = self._rows, defaultdict(list), 0
        for split, rows in held.items():
            if split not in self._open:
                self._open[split] = ParquetFile(self._store, self._schema)
            self._open[split].write(to_table(self._row_type, rows))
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

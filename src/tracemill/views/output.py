"""Collect one view's rows for one shard: apply the length limit, measure, and write each split."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from tracemill.folder.parquet import SHARD_BYTES, ParquetFile
from tracemill.folder.view_rows import VIEW_ROWS
from tracemill.schema.arrow import Values, to_table
from tracemill.schema.columns import JSON_LIST, Row, schema_of
from tracemill.schema.decisions import Decision
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views.counts import ViewCounts, length_bucket
from tracemill.views.decisions import CHARACTERS_PER_TOKEN, hash_after, trained_tokens
from tracemill.views.view_input import LeftOut, ShardContext

# Filled even by a small part, so that memory is the same for the large parts of a large file.
_BUFFER_BYTES = 10 << 20


class ViewOutput:
    def __init__(self, view: str, store: BlobStore, context: ShardContext) -> None:
        # Only the lengths. The other counts come from the decisions.
        self.counts = ViewCounts()
        self._view, self._store, self._context = view, store, context
        self._row_type = VIEW_ROWS[view]
        self._schema = schema_of(self._row_type)
        self._text_columns = [field.name for field in self._schema if field.type == JSON_LIST]
        self._rows: dict[str, list[Values]] = defaultdict(list)
        self._open: dict[str, ParquetFile] = {}
        self._finished: dict[str, list[Blob]] = defaultdict(list)
        self._held = 0

    def add_trace(self, decision: Decision, rows: Iterable[Row | LeftOut], reason_if_none: str) -> None:
        """Fills in the decision. A trace that gives no row is left out for its first reason."""
        reasons = []
        for row in rows:
            if isinstance(row, LeftOut):
                reasons.append(row.reason)
            elif self._add(decision.split, row):
                decision.rows += 1
                decision.trained_tokens += trained_tokens(row, self._context)
                decision.rows_hash = hash_after(decision.rows_hash, row)
            else:
                reasons.append("--max-tokens")
        if decision.rows:
            decision.rows_left_out = reasons or None
        else:
            decision.reason = reasons[0] if reasons else reason_if_none

    def finish(self) -> dict[str, Blob]:
        """The files, as `view/split/number`."""
        self._flush()
        for split, file in self._open.items():
            self._finished[split].append(file.finish())
        return {f"{self._view}/{s}/{n}": blob for s, blobs in self._finished.items() for n, blob in enumerate(blobs)}

    def _add(self, split: str, row: Any) -> bool:
        texts = [text for column in self._text_columns for text in getattr(row, column) or ()]
        characters, tokens = sum(map(len, texts)), getattr(row, "num_tokens", None)
        limit = self._context.options.max_tokens
        if limit is not None and (self._estimate(row) if tokens is None else tokens) > limit:
            return False
        for histogram, length in ((self.counts.tokens, tokens), (self.counts.characters, characters or None)):
            if length is not None:
                bucket = length_bucket(length)
                histogram[bucket] = histogram.get(bucket, 0) + 1
        values = msgspec.structs.astuple(row)
        self._rows[split].append(values)
        self._held += 500 + (characters or _array_bytes(values))
        if self._held >= _BUFFER_BYTES:
            self._flush()
        return True

    def _estimate(self, row: Any) -> int:
        """The two sides of a pair are separate sequences, so only the longer one counts."""
        columns = {column: "".join(getattr(row, column) or ()) for column in self._text_columns}
        longer = max(columns.pop("chosen", ""), columns.pop("rejected", ""), key=len)
        text = "".join(columns.values()) + longer
        if self._context.options.tokenizer:
            return len(self._context.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        return -(-len(text) // CHARACTERS_PER_TOKEN)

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

"""Keep only the strings that redaction changed in a file, since most stay and packing writes them all anyway."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.folder import shards
from tracemill.folder.parquet import interim_file
from tracemill.release.collect_secrets import check_whole
from tracemill.release.rewrite.columns import batches, string_arrays, with_string_arrays
from tracemill.storage.blobs import Blob, BlobStore

# `at` counts the strings of the built file, in the order of `batches` and `string_arrays`.
_SCHEMA = pa.schema({"at": pa.int64(), "text": pa.string()})


class Part(NamedTuple):
    """A shard's redacted rows: a file of them, or the built file and its edits."""

    file: Blob
    edits: Blob | None = None

    def tables(self) -> Iterator[pa.Table]:
        if self.edits is None:
            return shards.row_groups(self.file)
        # An edit knows only its place, so the file must be the very one that was searched.
        check_whole(self.file)
        editor = _Editor(pa.concat_tables([_SCHEMA.empty_table(), *shards.row_groups(self.edits)]))
        return (pa.Table.from_batches([with_string_arrays(batch, editor.edited)]) for batch in batches(self.file))


class EditsFile:
    def __init__(self, store: BlobStore) -> None:
        self._file, self._strings = interim_file(store, _SCHEMA), 0

    def add(self, built: pa.RecordBatch, redacted: pa.RecordBatch) -> None:
        """For each batch of the built file in turn."""
        for old, new in zip(string_arrays(built), string_arrays(redacted), strict=True):
            at = pc.indices_nonzero(pc.not_equal(old, new)).cast(pa.int64())
            self._file.write(pa.table([pc.add(at, self._strings), new.take(at)], _SCHEMA))
            self._strings += len(old)

    def finish(self) -> Blob:
        return self._file.finish()


class _Editor:
    def __init__(self, edits: pa.Table) -> None:
        self._at, self._texts, self._strings = edits["at"].to_numpy(), edits["text"], 0

    def edited(self, texts: pa.Array) -> pa.Array:
        """For each array of the built file in turn."""
        first, self._strings = self._strings, self._strings + len(texts)
        start, end = np.searchsorted(self._at, [first, self._strings]).tolist()
        if start == end:
            return texts
        order = np.arange(len(texts))
        order[self._at[start:end] - first] = len(texts) + np.arange(end - start)
        return pa.concat_arrays([texts, *self._texts[start:end].chunks]).take(order)

"""Gather checked rows into row groups, and row groups into shards."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from tracemill.adapters.signals.columns import add_signals
from tracemill.folder.parquet import SHARD_BYTES, ParquetFile, release_freed
from tracemill.folder.schema.arrow import Values, to_table
from tracemill.folder.schema.columns import schema_of
from tracemill.folder.schema.tables import Idea, Run
from tracemill.folder.schema.working import Attempt
from tracemill.folder.shards import ROW_TYPES, Shard
from tracemill.storage.blobs import BlobStore

# Filled even by a small part, so that memory is the same for the large parts of a large file.
_BUFFER_BYTES = 10 << 20
# Roughly what a row's Python objects take beyond their payload.
_ROW_BYTES = 400


@contextmanager
def _no_fault_of_a_record() -> Iterator[None]:
    """An error here must not reject the record being read: the rows of earlier ones are gone too."""
    try:
        yield
    except (ValueError, TypeError, OverflowError) as error:
        raise RuntimeError(f"rows could not be written: {error}") from error


class ShardWriter:
    def __init__(self, store: BlobStore) -> None:
        self.shards: list[Shard] = []
        self._store = store
        self._files: dict[str, ParquetFile] = {}
        self._rows: dict[str, list[Values]] = defaultdict(list)
        # What came before `_rows`, already in Arrow.
        self._tables: dict[str, list[pa.Table]] = defaultdict(list)
        self._counts: dict[str, int] = defaultdict(int)
        self._held = 0
        # The runs of this shard. They are written last, since a later record may name the model.
        self.runs: dict[str, Values] = {}

    def count(self, table: str) -> int:
        """Rows so far in the current shard."""
        return self._counts[table] + len(self._rows[table])

    def add(self, table: str, rows: list[Values], payload: int = 0) -> None:
        self._rows[table] += rows
        self._held += payload + _ROW_BYTES * len(rows)

    def add_tables(self, tables: dict[str, pa.Table]) -> None:
        with _no_fault_of_a_record():
            for name, table in tables.items():
                self._convert_rows(name)
                self._hold(name, table)
                self._held += table.get_total_buffer_size()

    def flush_if_full(self) -> bool:
        if full := self._held >= _BUFFER_BYTES:
            with _no_fault_of_a_record():
                self._flush()
        return full

    def cut_if_full(self) -> None:
        if sum(file.size for file in self._files.values()) >= SHARD_BYTES // 2:
            self.cut()

    def cut(self) -> None:
        self._rows["runs"] = list(self.runs.values())
        self._flush()
        if self._files:
            self.shards.append({table: file.finish() for table, file in sorted(self._files.items())})
        self._files, self.runs = {}, {}
        self._counts.clear()

    def _flush(self) -> None:
        held, self._held = self._held, 0
        release_freed(held)
        attempts = self._rows.pop("attempts", [])
        if self._rows.get("traces") or self._tables.get("traces"):
            traces, messages = self._take("traces"), self._take("messages")
            release_freed(held)
            traces, messages = add_signals(traces, messages)
            self._write("traces", traces)
            self._write("messages", messages)
            del traces, messages
        for name in [name for name in ROW_TYPES if self._rows.get(name) or self._tables.get(name)]:
            table = self._take(name)
            if ROW_TYPES[name] is Idea:
                from tracemill.adapters.join_ideas import join_ideas

                table = join_ideas(table, to_table(Attempt, attempts), to_table(Run, list(self.runs.values())))
            self._write(name, table)

    def _take(self, name: str) -> pa.Table:
        """All that is held of a table, with each column in one chunk."""
        self._convert_rows(name)
        tables = self._tables.pop(name, None) or [to_table(ROW_TYPES[name], [])]
        return tables[0] if len(tables) == 1 else pa.concat_tables(tables).combine_chunks()

    def _convert_rows(self, name: str) -> None:
        if rows := self._rows.pop(name, None):
            self._hold(name, to_table(ROW_TYPES[name], rows))

    def _hold(self, name: str, table: pa.Table) -> None:
        if table.num_rows:
            self._tables[name].append(table)
            self._counts[name] += table.num_rows

    def _write(self, name: str, table: pa.Table) -> None:
        if table.num_rows:
            if name not in self._files:
                self._files[name] = ParquetFile(self._store, schema_of(ROW_TYPES[name]))
            self._files[name].write(table)

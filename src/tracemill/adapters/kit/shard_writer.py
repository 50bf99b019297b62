"""Gather checked rows into row groups, and row groups into shards."""

from collections import defaultdict

import pyarrow as pa

from tracemill.folder.parquet import SHARD_BYTES, ParquetFile
from tracemill.folder.shards import ROW_TYPES, Shard
from tracemill.schema.arrow import Values, to_table
from tracemill.schema.columns import schema_of
from tracemill.schema.tables import Idea, Run
from tracemill.schema.working import Attempt
from tracemill.signals.columns import add_signals
from tracemill.storage.blobs import BlobStore

# Filled even by a small part, so that memory is the same for the large parts of a large file.
_BUFFER_BYTES = 10 << 20
# Roughly what a row's Python objects take beyond their payload.
_ROW_BYTES = 400


class ShardWriter:
    def __init__(self, store: BlobStore) -> None:
        self.shards: list[Shard] = []
        self._store = store
        self._files: dict[str, ParquetFile] = {}
        self._rows: dict[str, list[Values]] = defaultdict(list)
        # Rows that are already Arrow. They come before `_rows`.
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

    def add_table(self, name: str, table: pa.Table) -> None:
        self._convert(name)
        self._tables[name].append(table)
        self._counts[name] += table.num_rows
        self._held += table.get_total_buffer_size()

    def flush_if_full(self) -> bool:
        if full := self._held >= _BUFFER_BYTES:
            try:
                self._flush()
            except (ValueError, TypeError, OverflowError) as error:
                # This must not pass for a fault of the record being read: the rows of earlier ones are gone too.
                raise RuntimeError(f"rows could not be written: {error}") from error
        return full

    def cut_if_full(self) -> None:
        if sum(file.size for file in self._files.values()) >= SHARD_BYTES // 2:
            self.cut()

    def cut(self) -> None:
        self._rows["runs"] = list(self.runs.values())
        self._flush()
        if self._files:
            self.shards.append({table: file.finish() for table, file in sorted(self._files.items())})
        self._files, self.runs, self._counts = {}, {}, defaultdict(int)

    def _convert(self, name: str) -> None:
        if rows := self._rows.pop(name, None):
            self._tables[name].append(to_table(ROW_TYPES[name], rows))
            self._counts[name] += len(rows)

    def _take(self, name: str) -> pa.Table:
        self._convert(name)
        return pa.concat_tables(self._tables.pop(name, None) or [to_table(ROW_TYPES[name], [])]).combine_chunks()

    def _flush(self) -> None:
        self._held = 0
        attempts = self._rows.pop("attempts", [])
        if self._rows.get("traces") or "traces" in self._tables:
            traces, messages = add_signals(self._take("traces"), self._take("messages"))
            self._write("traces", traces)
            self._write("messages", messages)
            del traces, messages
        for name in {name for name, rows in self._rows.items() if rows} | self._tables.keys():
            table = self._take(name)
            if ROW_TYPES[name] is Idea:
                from tracemill.ideas.join import join_ideas  # Polars is slow to import, and only ideas need it

                table = join_ideas(table, to_table(Attempt, attempts), to_table(Run, list(self.runs.values())))
            self._write(name, table)

    def _write(self, name: str, table: pa.Table) -> None:
        if table.num_rows:
            if name not in self._files:
                self._files[name] = ParquetFile(self._store, schema_of(ROW_TYPES[name]))
            self._files[name].write(table)

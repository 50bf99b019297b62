"""The second pass: redact one shard's views, and those of its tables that are needed."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.engine.tasks import Result
from tracemill.folder.parquet import interim_file
from tracemill.folder.paths import edits_path, schema_for, table_path
from tracemill.folder.shards import Shard, view_files
from tracemill.folder.view_rows import VIEW_ROWS
from tracemill.options import VIEWS, Options
from tracemill.redaction.policy import Policy
from tracemill.redaction.redactor import Redactor
from tracemill.release.collect_secrets import check_whole, read_screening
from tracemill.release.rescan import write_hashes
from tracemill.release.review import Ledger
from tracemill.release.rewrite.columns import batches, redact_batch
from tracemill.release.rewrite.tables import publishable, traces_with_tokens
from tracemill.release.rewrite.tokens import Retokenizer, Taint, without_tainted_branches
from tracemill.schema.columns import JSON_LIST
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views.counts import ViewCounts, length_bucket

_SPELLS_A_FINDING = "its tokens spell text that needed redaction"
_UNCHECKED = "its tokens spell text that was not logged, and so cannot be checked"

Step = Callable[[pa.RecordBatch], pa.RecordBatch]


def redact_shard(
    store: BlobStore,
    number: int,
    shard: Shard,
    views: Mapping[str, Blob],
    tables: Mapping[str, bool],
    policy: Policy,
    screened: Blob,
    options: Options,
) -> Result:
    """`tables` says of each table to redact whether it is published, or only feeds an export."""
    redactor = Redactor(policy, read_screening(screened))
    job = _Job(store, number, shard, tables, redactor)
    for table in (name for name in tables if name in shard):
        job.redact_table(table)
    if edits := views.get(edits_path(number)):
        check_whole(edits)
    counts = {
        view: job.redact_view(view, own, options, edits) for view in VIEW_ROWS if (own := view_files(views, view))
    }
    files = job.files | {"cleared": write_hashes(store, redactor.clean_texts)}
    return job.ledger.result(files, views=counts, sizes=job.sizes, stripped_traces=len(job.stripped))


class _Job:
    def __init__(
        self, store: BlobStore, number: int, shard: Shard, tables: Mapping[str, bool], redactor: Redactor
    ) -> None:
        self._store, self._number, self._shard, self._tables = store, number, shard, tables
        self._redactor, self.ledger = redactor, Ledger(store)
        self.files: dict[str, Blob] = {}
        # What each file takes in memory.
        self.sizes: dict[str, int] = {}
        # The traces whose messages lost their tokens.
        self.stripped: set[str] = set()

    @cached_property
    def taint(self) -> Taint:
        # Where the messages are redacted anyway, that notes their findings.
        return Taint(self._number, self._shard, self._redactor, None if "messages" in self._tables else self.ledger)

    def redact_table(self, table: str) -> None:
        tainted: Collection[str] = self.taint.nodes if table == "messages" else ()

        def step(batch: pa.RecordBatch) -> pa.RecordBatch:
            if tainted:
                self.stripped.update(trace for trace in traces_with_tokens(batch) if trace in tainted)
            return publishable(batch, tainted)

        self._rewrite(table_path(table, self._number), self._shard[table], step)

    def redact_view(self, view: str, files: Mapping[str, Blob], options: Options, edits: Blob | None) -> ViewCounts:
        """The rows and lengths of what is kept, and only those omissions that the release adds."""
        tally = _Tally()
        drops = VIEWS[view].on_release == "drop tainted rows"
        remakes = VIEWS[view].on_release == "retokenize"
        retokenize = Retokenizer(VIEWS[view], self.taint, self._redactor, options, edits) if remakes else None

        def step(batch: pa.RecordBatch) -> pa.RecordBatch:
            kept = without_tainted_branches(batch, self.taint) if drops else batch
            kept = retokenize(kept) if retokenize else kept
            tally.before.update(batch["trace_id"].to_pylist())
            tally.after.update(kept["trace_id"].to_pylist())
            return kept

        for path, blob in files.items():
            check_whole(blob)
            if rows := self._rewrite(path, blob, step, tally.measure):
                tally.rows[path.rpartition("/")[2].partition("-")[0]] += rows
        return tally.counts(self.taint.unchecked if drops else ())

    def _rewrite(self, path: str, blob: Blob, step: Step, note: Callable[[pa.RecordBatch], None] | None = None) -> int:
        file, first_row = interim_file(self._store, schema_for(path)), 0
        for batch in batches(blob):
            redacted, cells = redact_batch(step(batch), self._redactor, as_built=True)
            self.ledger.note_cells(cells, path, first_row, redacted, self._tables.get(path.split("/")[1], True))
            if note:
                note(redacted)
            file.write(pa.Table.from_batches([redacted]))
            first_row += len(batch)
        finished = file.finish()
        if file.rows:
            self.files[path], self.sizes[path] = finished, file.size
        return file.rows


class _Tally:
    def __init__(self) -> None:
        # Rows by trace, by split and by length.
        self.before, self.after, self.rows = Counter[str](), Counter[str](), Counter[str]()
        self._tokens, self._characters = Counter[int](), Counter[int]()

    def measure(self, batch: pa.RecordBatch) -> None:
        if "num_tokens" in batch.schema.names:
            self._tokens.update(map(length_bucket, batch["num_tokens"].drop_null().to_pylist()))
        characters = np.zeros(len(batch), np.int64)
        for column in (column for column in batch.columns if column.type == JSON_LIST):
            rows = np.repeat(np.arange(len(batch)), pc.list_value_length(column).fill_null(0).to_numpy())
            np.add.at(characters, rows, pl.Series(column.flatten().storage).str.len_chars().to_numpy())
        self._characters.update(map(length_bucket, characters[characters > 0].tolist()))

    def counts(self, unchecked: Collection[str]) -> ViewCounts:
        lost = self.before - self.after
        traces = Counter(_UNCHECKED if t in unchecked else _SPELLS_A_FINDING for t in lost if t not in self.after)
        rows = sum(count for trace, count in lost.items() if trace in self.after)
        return ViewCounts(
            traces_kept=-traces.total(),
            traces_left_out=dict(traces),
            rows=dict(self.rows),
            rows_left_out={_SPELLS_A_FINDING: rows} if rows else {},
            tokens=dict(self._tokens),
            characters=dict(self._characters),
        )

"""Redacts one shard: its files of every view, and those of its tables that are needed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tracemill.engine.tasks import Result
from tracemill.folder.parquet import interim_file
from tracemill.folder.paths import edits_path, schema_for, shard_paths, table_path
from tracemill.folder.schema.views import VIEW_ROWS
from tracemill.folder.shards import Shard, view_files
from tracemill.options import VIEWS, Options
from tracemill.reading.tokenizer import load_tokenizer
from tracemill.release.checks import write_hashes
from tracemill.release.left_out import LeftOut, Omission
from tracemill.release.redaction.attachments import ATTACHMENT, FullRedactor
from tracemill.release.redaction.policy import Policy
from tracemill.release.review import Ledger
from tracemill.release.rewrite import behind_attachments, recorded_tokens
from tracemill.release.rewrite.columns import batches, redact_batch, with_column
from tracemill.release.rewrite.images import with_bare_images
from tracemill.release.rewrite.lengths import overlong_rows
from tracemill.release.rewrite.recorded_tokens import Withheld
from tracemill.release.rewrite.tables import traces_with_tokens, without_ids_in_task, without_unsearchable
from tracemill.release.rewrite.tokens import EVERY_BRANCH, Retokenizer, Taint
from tracemill.release.survey import check_whole, read_spans
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views.counts import ViewCounts, length_bucket
from tracemill.views.output import Measures


class ShardRelease(NamedTuple):
    """What the task for one shard is given."""

    number: int
    shard: Shard
    views: Mapping[str, Blob]
    # For each table to redact, true if it is published and false if it only feeds an export.
    tables: Mapping[str, bool]
    left_out: LeftOut
    policy: Policy
    # What the survey found in each text of the shard.
    spans: Blob
    # The build's options, with the release's tokenizer.
    options: Options
    # False if recorded token ids are judged by the logged text alone.
    decodes_tokens: bool


class _Rows(NamedTuple):
    """Rows on their way through a release, which remember where they came from."""

    batch: pa.RecordBatch
    # Each row's place in its file of the built folder, for the review.
    places: Sequence[int]

    def where(self, kept: np.ndarray) -> "_Rows":
        """Returns the rows for which `kept` is true."""
        if kept.all():
            return self
        return _Rows(self.batch.filter(pa.array(kept)), np.asarray(self.places)[kept].tolist())

    def replaced(self, new: Mapping[int, pa.RecordBatch | None]) -> "_Rows":
        """Returns the rows with these put in, by position, any number for one, and those taken out that are None."""
        if not new:
            return self
        rows = [new[at] if at in new else self.batch.slice(at, 1) for at in range(len(self.batch))]
        places = [place for place, row in zip(self.places, rows, strict=True) if row for _ in range(len(row))]
        return _Rows(pa.concat_batches([self.batch.slice(0, 0), *(row for row in rows if row is not None)]), places)


def redact_shard(store: BlobStore, given: ShardRelease) -> Result:
    """Writes a shard's redacted files. The result also counts what was found and what was left out."""
    job = _Job(store, given)
    for table in (name for name in given.tables if name in given.shard):
        job.redact_table(table)
    if edits := given.views.get(edits_path(given.number)):
        check_whole(edits)
    counts = {view: job.redact_view(view, own, edits) for view in VIEW_ROWS if (own := view_files(given.views, view))}
    return job.ledger.result(
        job.files | {"cleared": write_hashes(store, job.redactor.clean_texts)},
        views=counts,
        sizes=job.sizes,
        stripped=dict(Counter(reason.value for reason in job.stripped.values())),
        shortened=len(job.ends),
        models=_models(given.shard, given.left_out),
    )


def _models(shard: Shard, left_out: LeftOut) -> list[str]:
    """Returns the models of the traces that are kept. A run's model is the first that any of its traces names."""
    models = set()
    tables = {"traces", "calls"} if left_out.traces else {"runs", "traces", "calls"}
    for table in shard.keys() & tables:
        for batch in batches(shard[table], ["run_id" if table == "runs" else "trace_id", "model"]):
            kept = batch["model"].filter(pa.array(left_out.keeps(table, batch)))
            models.update(kept.drop_null().unique().to_pylist())
    return sorted(models)


class _Job:
    """The state of the task for one shard."""

    def __init__(self, store: BlobStore, given: ShardRelease) -> None:
        self._store = store
        self._given = given
        self.redactor = FullRedactor(given.policy, read_spans(given.spans))
        self.ledger = Ledger(store)
        self.files: dict[str, Blob] = {}
        # The bytes that each file takes in memory.
        self.sizes: dict[str, int] = {}
        # The traces whose messages lost their tokens, and why.
        self.stripped: dict[str, Omission] = {}
        # How many messages the tables keep of each trace that loses an attachment.
        self.ends: dict[str, int] = {}
        if given.tables.keys() & {"traces", "messages", "calls"}:
            self.ends = {trace: end for trace, end in self._all_ends.items() if trace not in given.left_out.traces}
        self._taint: Taint | None = None

    def taint(self, ledger: Ledger | None) -> Taint:
        """Returns which nodes need redaction. The first call searches them, and notes its findings in `ledger`."""
        self._taint = self._taint or Taint(self._given.number, self._given.shard, self.redactor, ledger)
        return self._taint

    @cached_property
    def withheld(self) -> Withheld:
        """Returns the nodes whose recorded tokens must not be published."""
        given, withheld = self._given, Withheld(self._given.shard)
        to_decode = recorded_tokens.traces_with_ids(given.shard) if given.decodes_tokens else set()
        to_decode.difference_update(given.left_out.traces)
        if given.decodes_tokens and not given.options.tokenizer:
            for trace_id in to_decode:
                withheld.add(trace_id, [EVERY_BRANCH], Omission.NOT_DECODED)
            if "messages" not in given.tables:
                return withheld
        elif to_decode:
            tokenizer = load_tokenizer(given.options)
            recorded_tokens.judge_by_decoding(
                withheld, given.number, given.shard, to_decode, tokenizer, self.redactor, self.ledger
            )
        # Where the messages are redacted anyway, that notes their findings.
        taint = self.taint(None if "messages" in given.tables else self.ledger)
        recorded_tokens.judge_by_logged_text(withheld, taint, to_decode)
        return withheld

    def redact_table(self, table: str) -> None:
        """Writes a table redacted, less the rows and cells that must not be published."""
        left_out = self._given.left_out
        withheld = self.withheld.reasons if table == "messages" else {}

        def step(rows: _Rows) -> _Rows:
            rows = rows.where(left_out.keeps(table, rows.batch))
            if self.ends and table in ("messages", "calls"):
                rows = rows.where(behind_attachments.is_before_end(rows.batch, self.ends))
            batch = left_out.without_shared_text(table, rows.batch)
            if self.ends and table == "traces":
                batch = behind_attachments.shortened_traces(batch, self.ends)
            if withheld:
                for trace in withheld.keys() & traces_with_tokens(batch):
                    self.stripped[trace] = next(iter(withheld[trace].values()))
            return _Rows(without_unsearchable(batch, withheld), rows.places)

        self._rewrite(table_path(table, self._given.number), self._given.shard[table], step)

    def redact_view(self, view: str, files: Mapping[str, Blob], edits: Blob | None) -> ViewCounts:
        """Writes a view's files redacted. Returns the counts of what is kept, and of what the release left out."""
        tally = _Tally()
        handling = VIEWS[view].on_release
        retokenizer = None
        if handling == "retokenize":
            retokenizer = Retokenizer(self.taint(None), self.redactor, self._given.options, edits)

        def step(rows: _Rows) -> _Rows:
            # A view holds a trace that is left out only if another view's hook refused it.
            refused = ~self._given.left_out.keeps(view, rows.batch)
            rows = tally.without(rows, [Omission.REFUSED_BY_HOOK if each else None for each in refused])
            if retokenizer:
                return self._retokenized(rows, path, retokenizer, tally)
            if handling == "drop tainted rows":
                return tally.without(rows, self.withheld.reasons_for_rows(rows.batch))
            if view == "vision":
                rows = self._with_publishable_images(rows, tally)
            shortened = behind_attachments.rows_before_attachments(rows.batch, self.redactor)
            for row in shortened:
                tally.lost[rows.batch["trace_id"][row].as_py()].append(Omission.BEHIND_AN_ATTACHMENT)
            return rows.replaced(shortened)

        def finish(built: pa.RecordBatch, redacted: pa.RecordBatch) -> pa.RecordBatch:
            overlong = overlong_rows(built, redacted, self._given.options)
            for row in overlong:
                tally.lost[built["trace_id"][row].as_py()].append(Omission.TOO_LONG)
            batch, places = _Rows(redacted, range(len(redacted))).replaced(overlong)
            # An id may be redacted, and the tally knows the old one.
            built_ids = built["trace_id"].take(pa.array(places, pa.int64()))
            tally.measure(with_column(batch, "trace_id", built_ids))
            return batch

        for path, place in shard_paths(files).items():
            check_whole(files[path])
            if written := self._rewrite(path, files[path], step, finish):
                tally.rows[place.split or ""] += written
        return tally.counts()

    def _with_publishable_images(self, rows: _Rows, tally: "_Tally") -> _Rows:
        """Makes the images in rows of `vision` bare, and takes out each reply behind one that is not published."""
        batch, lost = with_bare_images(rows.batch, self._given.policy.keep_images)
        options = self._given.options
        # A window can have left behind the image that its reply speaks of.
        if options.overflow == "window" and "attachments" not in options.strip:
            replies = zip(batch["trace_id"].to_pylist(), batch["nodes"].to_pylist(), lost, strict=True)
            lost = [is_lost or node >= self._all_ends.get(trace, node + 1) for trace, (node,), is_lost in replies]
        return tally.without(
            _Rows(batch, rows.places), [Omission.BEHIND_AN_ATTACHMENT if each else None for each in lost]
        )

    @cached_property
    def _all_ends(self) -> dict[str, int]:
        return behind_attachments.trace_ends(self._given.shard, self.redactor)

    def _retokenized(self, rows: _Rows, path: str, retokenizer: Retokenizer, tally: "_Tally") -> _Rows:
        """Tokenizes again each row of `sft-tokens` whose text had to change, or takes it out."""
        remade = retokenizer(rows.batch)
        new: dict[int, pa.RecordBatch | None] = dict.fromkeys(range(len(remade)))
        for at, (made, trace_id) in enumerate(zip(remade, rows.batch["trace_id"].to_pylist(), strict=True)):
            if made is None:
                tally.lost[trace_id].append(Omission.SPELLS_A_FINDING)
            elif any(finding.kind == ATTACHMENT for finding in made.findings):
                tally.lost[trace_id].append(Omission.BEHIND_AN_ATTACHMENT)
            else:
                self.ledger.note(made.findings, file=path, row=rows.places[at], column="input_ids", trace_id=trace_id)
                new[at] = made.rows
                if not made.is_whole:
                    tally.lost[trace_id].append(Omission.TOO_LONG)
        return rows.replaced(new)

    def _rewrite(
        self,
        path: str,
        blob: Blob,
        step: Callable[[_Rows], _Rows],
        finish: Callable[[pa.RecordBatch, pa.RecordBatch], pa.RecordBatch] | None = None,
    ) -> int:
        """Passes each batch of a file through `step`, redacts it and writes it. Returns the number of rows written.

        `finish` takes each batch before and after redaction, and returns the one to write.
        """
        file, first_row = interim_file(self._store, schema_for(path)), 0
        # Every view is published, and so is not among the tables.
        is_published = self._given.tables.get(shard_paths([path])[path].name, True)
        for built in batches(blob):
            batch, places = step(_Rows(built, range(first_row, first_row + len(built))))
            if self._given.decodes_tokens:
                batch = without_ids_in_task(batch)
            redacted, cells = redact_batch(batch, self.redactor, as_built=True)
            self.ledger.note_cells(cells, path, places, redacted, is_published)
            file.write(pa.Table.from_batches([finish(batch, redacted) if finish else redacted]))
            first_row += len(built)
        finished = file.finish()
        if file.rows:
            self.files[path], self.sizes[path] = finished, file.size
        return file.rows


class _Tally:
    """The counts of one view in one shard."""

    def __init__(self) -> None:
        # By trace, the reason for each row that was left out or ends early.
        self.lost: dict[str, list[Omission]] = defaultdict(list)
        self._kept: set[str] = set()
        # Rows by split and by length.
        self.rows, self._tokens, self._estimates = Counter[str](), Counter[int](), Counter[int]()

    def without(self, rows: _Rows, reasons: Sequence[Omission | None]) -> _Rows:
        """Takes out the rows that have a reason, and counts them."""
        if not any(reasons):
            return rows
        for trace_id, reason in zip(rows.batch["trace_id"].to_pylist(), reasons, strict=True):
            if reason:
                self.lost[trace_id].append(reason)
        return rows.where(np.array([reason is None for reason in reasons]))

    def measure(self, batch: pa.RecordBatch) -> None:
        """Counts rows that are published, with their lengths."""
        self._kept.update(batch["trace_id"].to_pylist())
        if "num_tokens" in batch.schema.names:
            self._tokens.update(map(length_bucket, batch["num_tokens"].drop_null().to_pylist()))
        self._estimates.update(map(length_bucket, Measures(batch).estimated_lengths().tolist()))

    def counts(self) -> ViewCounts:
        """Returns the counts to add to the build's, so `traces_kept` is zero or less."""
        traces, rows = Counter[str](), Counter[str]()
        for trace, reasons in self.lost.items():
            if trace in self._kept:
                rows.update(reason.value for reason in reasons)
            else:
                traces[reasons[0].value] += 1
        return ViewCounts(
            traces_kept=-traces.total(),
            traces_left_out=dict(traces),
            rows=dict(self.rows),
            rows_left_out=dict(rows),
            tokens=dict(self._tokens),
            estimated_tokens=dict(self._estimates),
        )

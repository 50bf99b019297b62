"""The exports of a release. Most are written again from redacted Parquet, and all are then redacted once more."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from tracemill import storage
from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Result, Task
from tracemill.folder import shards
from tracemill.folder.manifest import Manifest
from tracemill.options import EXPORTS
from tracemill.options.outputs import Export
from tracemill.pipeline.make_exports import make_exports
from tracemill.redaction.policy import Policy
from tracemill.redaction.redactor import Redactor
from tracemill.release.collect_secrets import check_whole
from tracemill.release.review import Ledger
from tracemill.release.rewrite.columns import batches, redact_batch
from tracemill.release.rewrite.packing import public_file
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.text.escaping import for_csv

_BATCH_BYTES = 4 << 20


class Exports(NamedTuple):
    files: dict[str, Blob]
    entries: dict[str, dict[str, Any]]
    results: list[Result]


def _built_exports(built: Manifest, *on_release: str) -> list[Export]:
    return [
        export for export in EXPORTS.values() if export.path() in built["exports"] and export.on_release in on_release
    ]


def tables_behind(built: Manifest) -> set[str]:
    return {table for export in _built_exports(built, "write again") for table in export.tables}


def release_exports(
    built: Manifest, built_files: Mapping[str, Blob], redacted: Mapping[str, Blob], policy: Policy, runner: Runner
) -> Exports:
    again = [export.name for export in _built_exports(built, "write again")]
    made = make_exports(redacted, again, built["options"]["split"], runner)
    files, entries = made.files, made.entries
    for path in (export.path() for export in _built_exports(built, "redact lines", "redact csv")):
        check_whole(built_files[path])
        files[path], entries[path] = built_files[path], built["exports"][path]
    run_ids = {export.path(): _run_ids(built_files) for export in _built_exports(built, "redact csv")}
    tasks = [
        Task(_redact_parquet, (path, blob, policy), path, 4 * blob.size)
        if path.endswith(".parquet")
        else Task(_redact_file, (path, blob, policy, run_ids.get(path)), path, blob.size)
        for path, blob in files.items()
    ]
    results = runner.run("redact exports", tasks)
    return Exports({path: result.files[path] for path, result in zip(files, results, strict=True)}, entries, results)


def line_batches(blob: Blob) -> Iterator[list[str]]:
    """Each line keeps its line end."""
    with storage.open_read(blob.location) as file:
        while lines := file.readlines(_BATCH_BYTES):
            yield [line.decode() for line in lines]


def _run_ids(files: Mapping[str, Blob]) -> dict[str, str]:
    """By the path that walltime_summary.csv names the run with."""
    runs = (run for shard in shards.shards_in(files).values() for run in shards.rows(shard, "runs", ["path", "run_id"]))
    return {for_csv(run["path"]): run["run_id"] for run in runs}


def _redact_file(store: BlobStore, path: str, blob: Blob, policy: Policy, run_ids: Mapping[str, str] | None) -> Result:
    redactor, ledger, number = Redactor(policy), Ledger(store), 0
    with open(scratch := store.scratch_path(), "wb") as file:
        for lines in line_batches(blob) if run_ids is None else [_without_paths(blob, run_ids)]:
            changes = redactor.redact(lines)
            for line in lines:
                number += 1
                if line in changes:
                    ledger.note(changes[line].findings, file=path, line=number)
                file.write((changes[line].text if line in changes else line).encode())
    return ledger.result({path: store.put(scratch, blob.rows)})


def _redact_parquet(store: BlobStore, path: str, blob: Blob, policy: Policy) -> Result:
    redactor, ledger = Redactor(policy), Ledger(store)
    with shards.open_parquet(blob) as written:
        file = public_file(store, written.schema_arrow)
    for batch in batches(blob):
        redacted, cells = redact_batch(batch, redactor)
        ledger.note_cells(cells, path, file.rows, redacted, published=True)
        file.write(pa.Table.from_batches([redacted]))
    return ledger.result({path: file.finish()})


def _without_paths(summary: Blob, run_ids: Mapping[str, str]) -> Sequence[str]:
    header, *rows = csv.reader(io.StringIO(storage.read_bytes(summary.location).decode(), newline=""))
    at, text = header.index("run"), io.StringIO()
    named = ([*row[:at], run_ids.get(row[at], ""), *row[at + 1 :]] for row in rows)
    csv.writer(text, lineterminator="\n").writerows([header, *named])
    return text.getvalue().splitlines(keepends=True)

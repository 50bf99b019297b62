"""Makes the exports of a release. All are written again, most from redacted Parquet, and are then redacted."""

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
from tracemill.folder.parquet import interim_file
from tracemill.folder.paths import is_exported_image, schema_for, table_path
from tracemill.model.escaping import for_csv
from tracemill.options import EXPORTS
from tracemill.options.outputs import Export
from tracemill.pipeline.export.stage import make_exports
from tracemill.release.left_out import LeftOut
from tracemill.release.redaction.attachments import FullRedactor
from tracemill.release.redaction.policy import Policy
from tracemill.release.review import Ledger
from tracemill.release.rewrite.columns import batches, redact_batch
from tracemill.release.rewrite.packing import public_file
from tracemill.storage.blobs import Blob, BlobStore

_BATCH_BYTES = 4 << 20


class Exports(NamedTuple):
    """The redacted exports, their entries for the manifest, and the results of the tasks that redacted them."""

    files: dict[str, Blob]
    entries: dict[str, dict[str, Any]]
    results: list[Result]


def _built_exports(built: Manifest, *on_release: str) -> list[Export]:
    """Returns the exports that the build has, and that a release handles in one of these ways."""
    return [
        export for export in EXPORTS.values() if export.path() in built["exports"] and export.on_release in on_release
    ]


def tables_behind(built: Manifest) -> set[str]:
    """Returns the tables that must be redacted because an export is written from them."""
    return {table for export in _built_exports(built, "write again") for table in export.tables}


def release_exports(
    built: Manifest,
    built_files: Mapping[str, Blob],
    left_out: Mapping[int, LeftOut],
    redacted: Mapping[str, Blob],
    policy: Policy,
    runner: Runner,
) -> Exports:
    """Writes each of the build's exports again, without what was left out, and redacts it."""
    splits = built["options"]["split"]
    from_redacted = make_exports(redacted, [each.name for each in _built_exports(built, "write again")], splits, runner)
    others = _built_exports(built, "redact lines", "redact csv")
    selected = _selected_tables(others, built_files, left_out, runner)
    from_selected = make_exports(selected, [export.name for export in others], splits, runner)
    files, entries = from_redacted.files | from_selected.files, from_redacted.entries | from_selected.entries
    run_ids = {export.path(): _run_ids(built_files) for export in _built_exports(built, "redact csv")}
    tasks = [
        Task(_redact_parquet, (path, blob, policy), path, 4 * blob.size)
        if path.endswith(".parquet")
        else Task(_redact_file, (path, blob, policy, run_ids.get(path)), path, blob.size)
        for path, blob in files.items()
        # An image comes from a redacted row, and so is bare already.
        if not (is_token_stream(path) or is_exported_image(path))
    ]
    results = runner.run("redact exports", tasks)
    rewritten = {task.label: result.files[task.label] for task, result in zip(tasks, results, strict=True)}
    return Exports(files | rewritten, entries, results)


def is_token_stream(path: str) -> bool:
    """Checks whether a file holds only the ids of `sft-tokens`, which were decoded and searched as that view's rows."""
    return path.endswith(".arrow")


def _selected_tables(
    exports: Sequence[Export], files: Mapping[str, Blob], left_out: Mapping[int, LeftOut], runner: Runner
) -> dict[str, Blob]:
    """Returns the tables that these exports read, not yet redacted, without the rows that the selection left out."""
    selected, tasks = {}, []
    for number, shard in shards.shards_in(files).items():
        needed = {table for export in exports if export.needs in (None, *shard) for table in export.tables}
        for table in sorted(needed.intersection(shard)):
            path = table_path(table, number)
            selected[path] = shard[table]
            if any(left_out[number]):
                tasks.append(Task(_select_rows, (path, table, shard[table], left_out[number]), path, shard[table].size))
    return selected | {path: blob for result in runner.run("select", tasks) for path, blob in result.files.items()}


def _select_rows(store: BlobStore, path: str, table: str, blob: Blob, left_out: LeftOut) -> Result:
    file = interim_file(store, schema_for(path))
    for batch in batches(blob):
        file.write(pa.Table.from_batches([batch.filter(pa.array(left_out.keeps(table, batch)))]))
    return Result({path: file.finish()})


def line_batches(blob: Blob) -> Iterator[list[str]]:
    """Yields the lines of a file in batches. Each line keeps its line end."""
    with storage.open_read(blob.location) as file:
        while lines := file.readlines(_BATCH_BYTES):
            yield [line.decode() for line in lines]


def _run_ids(files: Mapping[str, Blob]) -> dict[str, str]:
    """Returns each run's id, by the path that walltime_summary.csv names the run with."""
    runs = (run for shard in shards.shards_in(files).values() for run in shards.rows(shard, "runs", ["path", "run_id"]))
    return {for_csv(run["path"]): run["run_id"] for run in runs}


def _redact_file(store: BlobStore, path: str, blob: Blob, policy: Policy, run_ids: Mapping[str, str] | None) -> Result:
    """Redacts a text file line by line. `run_ids` is given for the wall-time summary, whose paths they replace."""
    redactor, ledger = FullRedactor(policy), Ledger(store)
    scratch, first = store.scratch_path(), 1
    with open(scratch, "wb") as file:
        for lines in line_batches(blob) if run_ids is None else [_without_paths(blob, run_ids)]:
            changes = redactor.redact(lines)
            ledger.note_lines(lines, changes, path, first)
            file.writelines((changes[line].text if line in changes else line).encode() for line in lines)
            first += len(lines)
    return ledger.result({path: store.put(scratch, blob.rows)})


def _redact_parquet(store: BlobStore, path: str, blob: Blob, policy: Policy) -> Result:
    redactor, ledger = FullRedactor(policy), Ledger(store)
    with shards.open_parquet(blob) as written:
        file = public_file(store, written.schema_arrow)
    for batch in batches(blob):
        redacted, cells = redact_batch(batch, redactor)
        ledger.note_cells(cells, path, range(file.rows, file.rows + len(batch)), redacted, published=True)
        file.write(pa.Table.from_batches([redacted]))
    return ledger.result({path: file.finish()})


def _without_paths(summary: Blob, run_ids: Mapping[str, str]) -> Sequence[str]:
    """Returns the lines of walltime_summary.csv with each run's id in the place of its path."""
    header, *rows = csv.reader(io.StringIO(storage.read_bytes(summary.location).decode(), newline=""))
    at = header.index("run")
    text = io.StringIO()
    named = ([*row[:at], run_ids.get(row[at], ""), *row[at + 1 :]] for row in rows)
    csv.writer(text, lineterminator="\n").writerows([header, *named])
    return text.getvalue().splitlines(keepends=True)

"""The fourth stage: write the exports."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Result, Task
from tracemill.folder.shards import content_of, shards_in, table_path, view_files, weight_of
from tracemill.options import VIEW_BEHIND_EXPORT
from tracemill.schema.ids import stable_id
from tracemill.selection.splits import main_split
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.writers.exports import WRITERS, export_path
from tracemill.writers.exports.lessons import lesson_files
from tracemill.writers.exports.target import Export
from tracemill.writers.exports.trainers import sharegpt_registration

# An export of tables reads these, in the shards that hold the first of them.
_TABLES = {
    "trajectory": ("ideas", "events", "runs"),
    "walltime": ("runs", "timings"),
    "tokens": ("calls", "traces", "messages"),
}


class Exports(NamedTuple):
    files: dict[str, Blob]
    # For each file, its rows and the rows left out or shortened, by reason.
    entries: dict[str, dict[str, Any]]
    warnings: list[str]


def make_exports(
    files: Mapping[str, Blob], names: Sequence[str], splits: Mapping[str, float], runner: Runner
) -> Exports:
    tasks = {}
    for name in names:
        for split in splits if name in VIEW_BEHIND_EXPORT else [None]:
            needed = _needed(files, name, split)
            path = export_path(name, None if split == main_split(splits) else split)
            key = stable_id("export", name, split, content_of(needed))
            tasks[path] = Task(_write_export, (name, needed, split), f"export {name}", weight_of(needed), key)
    lessons = view_files(files, "skills")
    lesson_tasks = [
        Task(_write_lessons, (blob,), path, blob.size, stable_id("lessons", blob.sha256))
        for path, blob in lessons.items()
    ]
    results = runner.run("export", [*tasks.values(), *lesson_tasks])

    exports = Exports({}, {}, [])
    for path, result in zip(tasks, results):
        exports.files[path] = blob = result.files["export"]
        exports.entries[path] = {"rows": blob.rows, **result.metadata}
        for verb, key in (("leaves out", "rows_left_out"), ("shortens", "rows_shortened")):
            exports.warnings.extend(f"{path} {verb} {count} rows: {why}" for why, count in result.metadata[key].items())
    for result in results[len(tasks) :]:
        exports.files.update(result.files)
    if sharegpt := sorted(path.removeprefix("exports/") for path in tasks if path.startswith("exports/sharegpt")):
        exports.files["exports/dataset_info.json"] = runner.store.put_bytes(sharegpt_registration(sharegpt))
    return exports


def _needed(files: Mapping[str, Blob], name: str, split: str | None) -> dict[str, Blob]:
    if name in VIEW_BEHIND_EXPORT:
        return view_files(files, VIEW_BEHIND_EXPORT[name], split)
    tables = _TABLES.get(name)
    return {
        table_path(table, number): blob
        for number, shard in shards_in(files).items()
        for table, blob in shard.items()
        if tables is None or (tables[0] in shard and table in tables)
    }


def _write_export(store: BlobStore, name: str, files: Mapping[str, Blob], split: str | None) -> Result:
    with open(path := store.scratch_path(), "wb") as stream:
        WRITERS[name](export := Export(files, stream, split))
    metadata = {"rows_left_out": dict(export.left_out), "rows_shortened": dict(export.shortened)}
    return Result({"export": store.put(path, export.rows)}, metadata)


def _write_lessons(store: BlobStore, skills: Blob) -> Result:
    return Result({path: store.put_bytes(text) for path, text in lesson_files([skills])})

"""Writes the exports of a build: a file for each export and split."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Result, Task
from tracemill.folder.paths import is_exported_image, table_path
from tracemill.folder.shards import content_of, held_out_splits, shards_in, view_files, view_splits, weight_of
from tracemill.model.ids import stable_id
from tracemill.options.building import DEFAULT_EXPORTS, Options
from tracemill.options.outputs import EXPORTS, Export
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views.exports.registry import EXPORTERS, VIEW_SIDE_FILES
from tracemill.views.exports.target import ExportTarget


class Exports(NamedTuple):
    """The files of the exports, by their paths in the folder, and what the manifest says of them."""

    files: dict[str, Blob]
    # For each file, its rows and the rows left out or shortened, by reason.
    entries: dict[str, dict[str, Any]]
    warnings: list[str]


def make_exports(
    files: Mapping[str, Blob], names: Sequence[str], splits: Mapping[str, float], runner: Runner
) -> Exports:
    """Writes these exports from the tables and views in `files`, and the files that go beside some views."""
    exports, tasks, paths_of = Exports({}, {}, []), {}, {}
    for name in names:
        export, exporter = EXPORTS[name], EXPORTERS[name]
        main = main_split(splits) if export.view else None
        paths = {export.path(None if split == main else split): split for split in _splits_of(export, files, splits)}
        for path, split in paths.items():
            needed = _needed_files(files, export, split)
            if exporter.forecast and split == main:
                for warning in exporter.forecast(needed):
                    runner.warn(warning)
                    exports.warnings.append(warning)
            key = stable_id("export", name, split, content_of(needed))
            # Most logs leave the default exports nothing but `runs` to read, which is not worth a worker.
            weight = weight_of({file: blob for file, blob in needed.items() if not file.startswith("tables/runs/")})
            tasks[path] = Task(_write_export, (export, needed, split), f"export {name}", weight, key)
        paths_of[name] = list(paths)
    results = runner.run("export", [*tasks.values(), *_side_file_tasks(files)])

    has_images = {}
    for path, result in zip(tasks, results, strict=False):
        exports.files[path] = blob = result.files["export"]
        images = {name: image for name, image in result.files.items() if is_exported_image(name)}
        exports.files.update(images)
        has_images[path] = bool(images)
        exports.entries[path] = {"rows": blob.rows, **result.metadata}
        for verb, key in (("leaves out", "rows_left_out"), ("shortens", "rows_shortened")):
            exports.warnings.extend(f"{path} {verb} {count} rows: {why}" for why, count in result.metadata[key].items())
        fuller = next(EXPORTS[name].fuller for name, own in paths_of.items() if path in own)
        if fuller and fuller not in names and any(result.metadata.values()):
            exports.warnings.append(f"to keep the replies that {path} loses, use --export {fuller} with --tokenizer")
    for result in results[len(tasks) :]:
        exports.files.update(result.files)
    for name, own in paths_of.items():
        if side_files := EXPORTERS[name].side_files:
            made = side_files({path.removeprefix("exports/"): has_images[path] for path in sorted(own)})
            exports.files.update((path, runner.store.put_bytes(content)) for path, content in made.items())
    return exports


def without_empty_exports(exports: Exports, options: Options) -> Exports:
    """Returns the exports that have rows or were asked for by name."""
    unasked = {EXPORTS[name].path() for name in DEFAULT_EXPORTS if name not in options.exports}
    empty = {path for path, entry in exports.entries.items() if path in unasked and not entry["rows"]}
    return exports._replace(
        files={path: blob for path, blob in exports.files.items() if path not in empty},
        entries={path: entry for path, entry in exports.entries.items() if path not in empty},
    )


def main_split(shares: Mapping[str, float]) -> str:
    """Returns the split whose exports have no suffix in their names."""
    return "train" if "train" in shares else min(shares)


def _side_file_tasks(files: Mapping[str, Blob]) -> list[Task]:
    """Returns a task for each file of a view that has side files, as `skills` has its lessons."""
    return [
        Task(_write_side_files, (view, blob), path, blob.size, stable_id("side files", view, blob.sha256))
        for view in VIEW_SIDE_FILES
        for path, blob in view_files(files, view).items()
    ]


def _splits_of(export: Export, files: Mapping[str, Blob], shares: Mapping[str, float]) -> Sequence[str | None]:
    """Returns a split for each of an export's files. In an export of tables, None is all that is not held out."""
    if export.view:
        return view_splits(files, export.view, shares)
    return [None, *held_out_splits(files)] if "traces" in export.tables else [None]


def _needed_files(files: Mapping[str, Blob], export: Export, split: str | None) -> dict[str, Blob]:
    """Returns the files that one split of an export reads, which are what its key depends on."""
    if export.view:
        with_media = view_files(files, export.media_view, split) if export.media_view else {}
        return view_files(files, export.view, split) | with_media
    return {
        table_path(table, number): blob
        for number, shard in shards_in(files).items()
        for table, blob in shard.items()
        # An attachment may lie in any shard.
        if (table in export.tables and export.needs in (None, *shard))
        or (table == "media" and "messages" in export.tables)
    }


def _write_export(store: BlobStore, export: Export, files: Mapping[str, Blob], split: str | None) -> Result:
    path, images = store.scratch_path(), {}

    def save_image(name: str, data: bytes) -> None:
        images[f"exports/{name}"] = store.put_bytes(data)

    with open(path, "wb") as stream:
        target = ExportTarget(export, files, stream, split, save_image)
        EXPORTERS[export.name].write(target)
    losses = {"rows_left_out": dict(target.left_out), "rows_shortened": dict(target.shortened)}
    return Result({"export": store.put(path, target.rows), **images}, losses)


def _write_side_files(store: BlobStore, view: str, view_file: Blob) -> Result:
    return Result({path: store.put_bytes(text) for path, text in VIEW_SIDE_FILES[view](view_file)})

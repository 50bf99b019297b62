"""The stages in order, and the manifest that accounts for them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec

from tracemill.adapters.records import FileCounts
from tracemill.adapters.registry import adapters
from tracemill.adapters.transcripts.field_map import conversation_paths, suggestions
from tracemill.engine.runner import Runner
from tracemill.engine.state import Place, Survey
from tracemill.errors import TracemillError
from tracemill.folder import shards as shard_files
from tracemill.folder.manifest import Manifest, file_entries
from tracemill.folder.parquet import write_table
from tracemill.folder.paths import table_path
from tracemill.folder.schema.tables import TABLES
from tracemill.folder.shards import Shard
from tracemill.model.jsontext import LFS_POINTER
from tracemill.options import Options
from tracemill.pipeline.describe.card import card
from tracemill.pipeline.describe.stage import shown_views, without_empty_exports
from tracemill.pipeline.describe.summary import first_rejects, summary
from tracemill.pipeline.export.side_copies import copy_side_files
from tracemill.pipeline.export.stage import make_exports
from tracemill.pipeline.plan.missing import LastBuild
from tracemill.pipeline.plan.stage import Inputs, survey
from tracemill.pipeline.read.parse import parse
from tracemill.pipeline.read.stored import Gathered, gather_inputs, settle_forks, stored_inputs
from tracemill.pipeline.reconcile.rewards import read_scores
from tracemill.pipeline.reconcile.scores import make_scores
from tracemill.pipeline.reconcile.stage import reconcile
from tracemill.pipeline.select.filters import read_ids
from tracemill.pipeline.select.overlap import read_benchmarks
from tracemill.pipeline.select.sampling import check_sources
from tracemill.pipeline.select.where import where_condition
from tracemill.pipeline.views import make_views
from tracemill.reading.listing import Listing
from tracemill.reading.tokenizer import load_tokenizer
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.version import __version__
from tracemill.views.edits.supply import read_supplies

_UNKNOWN_SHOWN = 10
_SHOWN = 5


class BadInput(TracemillError):
    """The sources cannot give a dataset, so nothing of this build is worth keeping."""


class Built(NamedTuple):
    manifest: Manifest
    files: dict[str, Blob]
    # For the next build.
    surveys: dict[str, Survey]
    places: dict[str, Place]


def run_stages(
    sources: Sequence[str],
    listing: Listing,
    options: Options,
    runner: Runner,
    earlier: dict[str, Survey],
    score_folders: Sequence[str],
    last: LastBuild | None,
) -> Built:
    # Faults in the options show before the long work, not after it.
    where_condition(options)
    read_ids(options.exclude)
    read_supplies(options)
    for hook in (*options.transform, *options.score):
        hook.load()
    scores = read_scores(options.rewards) if options.rewards else None
    benchmarks = read_benchmarks(options.decontaminate, options.ngram) if options.decontaminate else None
    if options.tokenizer:
        load_tokenizer(options)
    side_files = copy_side_files(options, runner.store)

    kept_paths = [entry["path"] for entry in last.manifest["inputs"]] if last and options.missing == "keep" else []
    inputs = survey(listing, options, runner, earlier, kept_paths)
    stored = stored_inputs(listing, inputs, options, last)
    if not inputs.parts and not stored:
        raise BadInput(_nothing_recognised(sources, listing, inputs, options))
    gathered = gather_inputs(*parse(inputs, options, runner), inputs, stored, listing, runner)
    parsed, counts = gathered.shards, gathered.counts
    warnings = _check_records(sources, parsed, counts, options)
    for absent in listing.absent:
        runner.warn(absent)
    warnings += [f"--ignore {pattern!r} matches no source file" for pattern in listing.idle_patterns]
    if pointers := [skip.file.path for skip in inputs.skipped if skip.reason == LFS_POINTER]:
        others = f". So are {len(pointers) - 1} more files" if pointers[1:] else ""
        warnings.append(f"{pointers[0]} is {LFS_POINTER}{others}")
    if options.mix:
        check_sources(parsed, options.mix)
    add_scores = partial(make_scores, options=options, runner=runner, folders=score_folders) if options.score else None
    tables = reconcile(parsed, counts, gathered.origins, scores, options, runner, add_scores)
    tables = tables._replace(shards=settle_forks(tables.shards, stored, runner))
    files = _table_files(tables.shards, runner.store) | side_files
    views = make_views(tables.shards, options, runner, benchmarks)
    files |= views.files
    exports = make_exports(files, options.export_names, options.split, runner)
    exports = without_empty_exports(exports, options)
    files |= exports.files
    shown = shown_views(views.entries, exports, options)

    manifest: Manifest = {
        "version": __version__,
        "kind": "build",
        "options": options.recorded(),
        "counts": _count_entry(_total(counts)) | tables.metadata | views.metadata,
        "tables": {table: sum(s[table].rows or 0 for s in tables.shards.values() if table in s) for table in TABLES},
        "views": shown.entries,
        "empty_views": shown.empty,
        "exports": exports.entries,
        "warnings": warnings + tables.warnings + shown.warnings + views.warnings + exports.warnings,
    }
    manifest |= _input_entries(inputs, listing, gathered)
    files["summary.md"] = runner.store.put_bytes(summary(manifest, tables.shards).encode())
    files["README.md"] = runner.store.put_bytes(card(manifest, files).encode())
    return Built(manifest | {"files": file_entries(files)}, files, inputs.surveys, gathered.places)


def _nothing_recognised(sources: Sequence[str], listing: Listing, inputs: Inputs, options: Options) -> str:
    if inputs.skipped and inputs.skipped[0].reason == LFS_POINTER:
        return f"{', '.join(sources)}: nothing to read: {inputs.skipped[0].file.path} is {LFS_POINTER}."
    if inputs.skipped:
        cause = f"{inputs.skipped[0].file.path} is {inputs.skipped[0].reason}"
    elif listing.ignored and not listing.files:
        cause = "--ignore matches every file"
    elif listing.files:
        cause = f"no file is in a known format ({len(listing.files)} looked at, such as {listing.files[0].path})"
    else:
        cause = "it holds only what tracemill built, which is read only if it is named itself"
        cause = cause if listing.built_folders else "it holds no files"
    formats = ", ".join(adapters())
    remedy = f"Name logs in one of these formats, or set --format: {formats}"
    hints = (
        [f"--map finds no conversation at {' and '.join(paths)}."] if (paths := conversation_paths(options.map)) else []
    )
    hints += suggestions(inputs.unrecognised, options.record_bytes)
    return "\n".join([f"{', '.join(sources)}: nothing to read: {cause}. {remedy}", *hints])


def _total(counts: Mapping[str, FileCounts]) -> FileCounts:
    total = FileCounts()
    for found in counts.values():
        total.add(found)
    return total


def _check_records(
    sources: Sequence[str], shards: Mapping[int, Shard], counts: Mapping[str, FileCounts], options: Options
) -> list[str]:
    """Warnings about the records, unless they are bad enough to end the build."""
    total = _total(counts)
    warnings = [f"{total.lone_surrogates} lone surrogates became U+FFFD"] if total.lone_surrogates else []
    warnings += _unknown_warnings(counts, total)
    unmapped = [f"{field}={path}" for field, path in options.map.items() if field not in total.mapped]
    warnings += [f"--map {pair}: no record of a conversation has a value there. Check the path." for pair in unmapped]
    if not total.rejected:
        if not shards:
            cause = f"all records were skipped ({'; '.join(total.skipped)})" if total.skipped else "it has no records"
            raise BadInput(f"{', '.join(sources)}: nothing to store: {cause}. Check the source.")
        return warnings
    first = first_rejects(shards.values(), _SHOWN)
    places = "".join(f"\n  {path}, line {line}: {reason}" for path, line, reason in first)
    places += f"\n  and {total.rejected - _SHOWN} more" if total.rejected > _SHOWN else ""
    if not total.stored:
        raise BadInput(f"{', '.join(sources)}: every record was rejected. Mend them, or check --format:{places}")
    rejected = f"{total.rejected} of {total.records} records"
    if options.strict:
        raise BadInput(
            f"{rejected} cannot be read. Mend them, --ignore their files, or build without --strict:{places}"
        )
    return [f"{rejected} were rejected; tables/rejects has them:{places}", *warnings]


def _unknown_warnings(counts: Mapping[str, FileCounts], total: FileCounts) -> list[str]:
    found = sorted(total.unknown.items(), key=lambda item: (-item[1], item[0]))
    lines = []
    for what, count in found[:_UNKNOWN_SHOWN]:
        first = next(path for path in counts if what in counts[path].unknown)
        lines.append(f"\n  {what} in {count} message{'s' * (count > 1)}, first in {first}")
    lines += [f"\n  and {len(found) - len(lines)} more; manifest.json lists them"] if found[len(lines) :] else []
    heading = "these are not understood. They are stored, but the replies that they touch count as incomplete:"
    return [heading + "".join(lines)] if found else []


def _table_files(shards: Mapping[int, Shard], store: BlobStore) -> dict[str, Blob]:
    files = {}
    for table in TABLES:
        found = {number: shard[table] for number, shard in shards.items() if table in shard}
        for number, blob in (found or {0: write_table(store, shard_files.read({}, table))}).items():
            files[table_path(table, number)] = blob
    return files


def _count_entry(counts: FileCounts) -> dict[str, Any]:
    entry = {**msgspec.structs.asdict(counts), "skipped": dict(sorted(counts.skipped.items())), "stored": counts.stored}
    del entry["mapped"]
    return entry | {"unknown": dict(sorted(unknown.items()))} if (unknown := entry.pop("unknown")) else entry


def _input_entries(inputs: Inputs, listing: Listing, gathered: Gathered) -> Manifest:
    return {
        "inputs": [
            entry | _count_entry(gathered.counts.get(path, FileCounts())) for path, entry in gathered.entries.items()
        ],
        "skipped_files": [{"path": skip.file.path, "reason": skip.reason} for skip in inputs.skipped]
        + [{"path": path, "reason": "matched by --ignore"} for path in listing.ignored]
        + gathered.skipped,
        "unrecognised": [file.path for file in inputs.unrecognised],
    }

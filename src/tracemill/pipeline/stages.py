"""Runs the stages of a build in order."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tracemill.adapters.registry import adapters
from tracemill.engine.runner import Runner
from tracemill.engine.state import Place, Survey
from tracemill.folder import shards as shard_files
from tracemill.folder.manifest import Manifest, file_entries
from tracemill.folder.parquet import write_table
from tracemill.folder.paths import table_path
from tracemill.folder.schema.tables import TABLES
from tracemill.folder.shards import Shard
from tracemill.options import Options
from tracemill.pipeline.describe.stage import make_manifest, write_pages
from tracemill.pipeline.export.side_copies import copy_side_files
from tracemill.pipeline.export.stage import make_exports, without_empty_exports
from tracemill.pipeline.plan.missing import LastBuild
from tracemill.pipeline.plan.stage import plan_inputs
from tracemill.pipeline.read.images import NamedImages
from tracemill.pipeline.read.kept_forks import settle_kept_forks
from tracemill.pipeline.read.merged_forks import settle_merged_forks
from tracemill.pipeline.read.stage import read_inputs
from tracemill.pipeline.read.stored import stored_inputs, stored_paths
from tracemill.pipeline.reconcile.media import distinct_media
from tracemill.pipeline.reconcile.rewards import read_scores
from tracemill.pipeline.reconcile.stage import reconcile
from tracemill.pipeline.select.filters import read_ids
from tracemill.pipeline.select.overlap import read_benchmarks
from tracemill.pipeline.select.sampling import check_sources
from tracemill.pipeline.select.stage import select_traces
from tracemill.pipeline.select.verdicts import read_verdicts
from tracemill.pipeline.select.where import where_condition
from tracemill.pipeline.views import make_views
from tracemill.reading.listing import Listing
from tracemill.reading.tokenizer import load_tokenizer
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views.edits.supply import read_supplies


class Built(NamedTuple):
    """A build that is ready to be committed."""

    manifest: Manifest
    # By their paths in the folder.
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
    """Makes every file of the output. `earlier` and `last` are what is known from the build that it replaces."""
    # Faults in the options and in the files that they name show before the long work, not after it.
    _check_options(options)
    outside_rewards = read_scores(options.rewards) if options.rewards else None
    benchmarks = read_benchmarks(options.decontaminate, options.ngram) if options.decontaminate else None
    side_files = copy_side_files(options, runner.store)

    plan = plan_inputs(listing, options, runner, earlier, stored_paths(listing, options, last))
    stored = stored_inputs(listing, plan, options, last)

    images = NamedImages(listing, options, last)
    read = read_inputs(sources, listing, plan, stored, images, options, runner)
    if options.mix:
        check_sources(read.shards, options.mix)

    tables = reconcile(read, outside_rewards, options, runner, score_folders)
    shards = settle_kept_forks(tables.shards, stored, runner)
    shards = distinct_media(settle_merged_forks(shards, read.shards, read.origins, runner), runner)
    tables = tables._replace(shards=shards)

    selection = select_traces(shards, options, runner, benchmarks)

    views = make_views(shards, selection.plans, selection.options, runner)
    files = _table_files(shards, runner.store) | side_files | selection.files | views.files

    exports = without_empty_exports(make_exports(files, options.export_names, options.split, runner), options)
    files |= exports.files

    manifest = make_manifest(options, plan, read, images.stored, tables, selection, views, exports)
    files |= write_pages(manifest, shards, files, runner.store)
    return Built(manifest | {"files": file_entries(files)}, files, plan.surveys, read.places)


def _check_options(options: Options) -> None:
    """Loads what the later stages will need, so that a fault in it ends the build now."""
    adapters()
    where_condition(options)
    read_ids(options.exclude)
    if options.verdicts:
        read_verdicts(options.verdicts)
    read_supplies(options)
    for hook in (*options.transform, *options.score):
        hook.load()
    if options.tokenizer:
        load_tokenizer(options)


def _table_files(shards: Mapping[int, Shard], store: BlobStore) -> dict[str, Blob]:
    """Returns the files of the tables by their paths. A table with no rows gets one empty file, for its schema."""
    files = {}
    for table in TABLES:
        blobs = {number: shard[table] for number, shard in shards.items() if table in shard}
        if not blobs:
            blobs[0] = write_table(store, shard_files.read({}, table))
        files.update({table_path(table, number): blob for number, blob in blobs.items()})
    return files

"""Runs a build from end to end. Nothing heavy is imported until it is known that there is work to do."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

import xxhash

from tracemill import storage
from tracemill.engine.commit.workspace import Workspace, closed_bits, open_workspace
from tracemill.engine.executors.local_executor import LocalExecutor
from tracemill.engine.runner import Runner
from tracemill.engine.state import Place, State, Survey, code_version
from tracemill.engine.tasks import Executor, Progress
from tracemill.errors import TracemillError, UsageError
from tracemill.folder.manifest import NAME, Manifest, encode_manifest, is_built, read_manifest
from tracemill.model.escaping import NOT_UTF8
from tracemill.options import Options
from tracemill.options.hooks.hook import start_build
from tracemill.options.hooks.program import FileCheck
from tracemill.reading.listing import Listing
from tracemill.reading.tokenizer import loading_ahead


class Outcome(NamedTuple):
    """What a build reports to its caller."""

    manifest: Manifest
    warnings: list[str]
    # For each stage, how many tasks ran and how many were reused. Empty if the folder was up to date.
    work: dict[str, dict[str, int]]


def run_build(
    sources: Sequence[str],
    out: str,
    options: Options,
    progress: Progress | None = None,
    before_work: Callable[[], None] | None = None,
    warn: Callable[[str], None] | None = None,
) -> Outcome:
    """Builds `out` from the sources, unless it is up to date.

    `warn` gets the warnings that cannot wait, and the outcome has the others. `before_work` is called just before the
    heavy imports.
    """
    if not sources:
        raise UsageError("no source given. Name a file, a folder or a glob, or set `sources` in the recipe.")
    folder = storage.absolute(out)
    replaces_build = is_built(folder)
    if replaces_build and read_manifest(folder)["kind"] == "release":
        raise TracemillError(f"{out} is a release, which a build would replace with unredacted data. Give -o another.")
    # The viewer writes here. Applying the file unasked would make a build depend on more than its inputs and options.
    if warn and not options.verdicts and os.path.isfile(verdicts := f"{folder}.verdicts.jsonl"):
        warn(f"your verdicts are not applied, so what you judged bad is trained. Add --verdicts {verdicts}.")
    with closing(LocalExecutor(options.workers, options.part_bytes, bool(options.tokenizer))) as local:
        # A first build has work for certain, so its workers start up while the rest of the files are listed.
        on_size = None if replaces_build or options.ray is not None else local.expect
        listing = Listing(sources, options.ignore, folder if replaces_build else None, on_size)
        return _build(sources, listing, out, options, local, progress, before_work, warn)


def _build(
    sources: Sequence[str],
    listing: Listing,
    out: str,
    options: Options,
    local: LocalExecutor,
    progress: Progress | None,
    before_work: Callable[[], None] | None,
    warn: Callable[[str], None] | None,
) -> Outcome:
    """Builds `out` from the listed files, unless it is up to date. `local` runs the tasks, unless Ray does."""
    folder = storage.absolute(out)
    start_build((*options.transform, *options.score))
    signature = _signature(listing, options)
    with open_workspace(out) as workspace:
        if not options.fresh and _is_up_to_date(workspace, signature):
            workspace.discard()
            manifest = read_manifest(folder)
            return Outcome(manifest, manifest["warnings"], {})
        earlier = State() if options.fresh else workspace.state
        executor = local if options.ray is None else open_executor(options, _one_file_per_source(listing))
        with closing(executor), loading_ahead(options.tokenizer):
            executor.expect(sum(file.size for file in listing.files if file.path not in earlier.surveys))
            # Until it is known which files are logs, each counts as one.
            closed = closed_bits([*(file.location for file in listing.files), *_manifests(listing)], folder)
            workspace.restrict(closed)
            if before_work:
                before_work()
            from tracemill.pipeline.plan.missing import LastBuild
            from tracemill.pipeline.read.stage import BadInput
            from tracemill.pipeline.stages import run_stages

            last = LastBuild(folder, read_manifest(folder), workspace.state.places) if is_built(folder) else None
            known = {} if options.fresh else workspace.known_results()
            runner = Runner(executor, workspace.store, known, workspace.remember, progress, warn)
            try:
                built = run_stages(sources, listing, options, runner, earlier.surveys, workspace.score_folders, last)
            except (BadInput, UsageError):
                workspace.discard()
                raise
        if closed:
            logs = {place.location for place in built.places.values() if not place.stored_as}
            workspace.restrict(closed_bits([*logs, *_manifests(listing)], folder))
        state = _next_state(signature, listing, runner, built.surveys, built.places)
        if not NOT_UTF8.search("".join([*sources, os.getcwd()])):
            state.sources, state.working_folder = list(sources), os.getcwd()
        workspace.commit(built.files, encode_manifest(built.manifest), state)
        untold = [warning for warning in built.manifest["warnings"] if warning not in runner.warned]
        return Outcome(built.manifest, untold + workspace.warnings, runner.work)


def open_executor(options: Options, inputs: Sequence[str] = ()) -> Executor:
    """Returns the executor that the options ask for. Every node of a cluster must be able to read `inputs`."""
    if options.ray is None:
        return LocalExecutor(options.workers, options.part_bytes)
    from tracemill.engine.executors.ray_executor import RayExecutor

    return RayExecutor(options.ray, options, inputs)


def _one_file_per_source(listing: Listing) -> list[str]:
    """Returns a location in each source, by which a cluster's nodes can be checked."""
    by_source = {file.path.partition("/")[0]: file.location for file in listing.files}
    return [*by_source.values(), *_manifests(listing)]


def _manifests(listing: Listing) -> list[str]:
    """Returns the manifests of the built folders that are sources."""
    return [f"{folder}/{NAME}" for folder in listing.built_sources]


def _signature(listing: Listing, options: Options) -> str:
    """Returns a hash of the options and the files' sizes and times, or "" where those prove nothing."""
    named = [storage.stat(storage.absolute(path)) for path in (*options.paths(), *_manifests(listing))]
    stats = [(file.size, file.stamp) for file in listing.files] + [stat or (0, "") for stat in named]
    if options.tokenizer or not all(stamp for _, stamp in stats):
        return ""
    places = [(file.path, file.location) for file in listing.files]
    # Rows that were kept stay only in a build that asks for them.
    others = options.missing == "keep", listing.built_sources, listing.absent
    return xxhash.xxh3_128_hexdigest(
        ascii((options.recorded(), options.hook_versions(), places, stats, listing.ignored, others)).encode()
    )


def _is_up_to_date(workspace: Workspace, signature: str) -> bool:
    """Returns whether the last build had the same inputs, and its folder is untouched."""
    state = workspace.state
    return (
        bool(signature)
        and state.signature == signature
        and all(storage.stat(location) == stat for location, stat in state.looked_for.items())
        and FileCheck().unchanged(state.hook_files)
        and workspace.is_intact()
    )


def _next_state(
    signature: str, listing: Listing, runner: Runner, surveys: dict[str, Survey], places: dict[str, Place]
) -> State:
    """Returns what the folder remembers of this build."""
    stamps_are_reliable = all(stat is None or stat.stamp for stat in listing.looked_for.values())
    return State(
        code=code_version(),
        signature=signature if stamps_are_reliable and runner.is_settled else "",
        looked_for=dict(listing.looked_for),
        surveys=surveys,
        results=runner.results,
        hook_files=runner.hook_files,
        # Without its place, a log is looked for among the sources.
        places={path: place for path, place in places.items() if not NOT_UTF8.search(place.location)},
    )

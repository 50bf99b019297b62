"""Read the tables of built folders as logs: those that are sources, and the output's own rows of deleted logs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import msgspec
from polars import col

from tracemill.adapters.records import FileCounts
from tracemill.adapters.registry import adapters
from tracemill.engine.runner import Runner
from tracemill.engine.state import Place
from tracemill.engine.tasks import Task
from tracemill.errors import TracemillError
from tracemill.folder import shards as shard_files
from tracemill.folder.frames import gather
from tracemill.folder.manifest import Manifest, files_of, one_build, read_manifest
from tracemill.folder.shards import Shard, content_of, shards_in, weight_of
from tracemill.model.ids import stable_id
from tracemill.options import Options
from tracemill.pipeline.plan.missing import Entry, LastBuild, deleted_among, digests_of, refusal, unmatched_inputs
from tracemill.pipeline.plan.stage import Inputs
from tracemill.pipeline.read.carry import Upgrade, carry_task, forks_task, rename_task
from tracemill.pipeline.read.stored_rows import find_namesakes, plan_cuts
from tracemill.providers.stop_reasons import why_unfinished
from tracemill.reading.listing import Listing
from tracemill.version import __version__

_OF_FILE = ("path", "format", "bytes", "digests", "missing")


class StoredInput(NamedTuple):
    """A built folder, and the logs whose rows are taken from it."""

    folder: str
    # Goes before the path of a log that another source has too.
    label: str
    manifest: Manifest
    entries: list[Entry]
    places: Mapping[str, Place]
    is_output: bool = False


@dataclass
class Gathered:
    """The rows of all inputs, parsed or stored, and their account."""

    shards: dict[int, Shard]
    counts: dict[str, FileCounts]
    # By path: each log without its counts, and where it lay.
    entries: dict[str, Entry]
    places: dict[str, Place]
    # For each shard, a number that all shards of one folder share. Empty if every shard was parsed.
    origins: dict[int, int] = field(default_factory=dict)
    # For the manifest's `skipped_files`.
    skipped: list[dict[str, str]] = field(default_factory=list)


def stored_inputs(listing: Listing, inputs: Inputs, options: Options, last: LastBuild | None) -> list[StoredInput]:
    """Returns the folders to take rows from. Refuses a build that would lose the rows of a deleted log."""
    named = {folder: label for folder, label in listing.built_sources.items() if not listing.is_output(folder)}
    stored = [_named_folder(folder, label) for folder, label in named.items()]
    deleted: list[Entry] = []
    if last:
        held = {each.places[entry["path"]]: entry for each in stored for entry in each.entries}
        unmatched = unmatched_inputs(last, listing, inputs, held)
        deleted = [entry | {"missing": True} for entry in deleted_among(unmatched, last, listing)]
        if len(named) < len(listing.built_sources):
            marked = {entry["path"]: entry for entry in deleted}
            kept = [marked.get(entry["path"], entry) for entry in unmatched]
        elif deleted and options.missing is None:
            raise refusal(deleted, last, listing)
        else:
            kept = deleted if options.missing == "keep" else []
        stored += [StoredInput(last.folder, "kept", last.manifest, kept, last.places, True)] if kept else []
    if listing.absent and not deleted:
        raise TracemillError(listing.absent[0])
    return stored


def gather_inputs(
    parsed: dict[int, Shard],
    counts: dict[str, FileCounts],
    inputs: Inputs,
    stored: Sequence[StoredInput],
    listing: Listing,
    runner: Runner,
) -> Gathered:
    """Joins the rows of the stored inputs to those that were parsed."""
    entries = {
        file.path: {
            "path": file.path,
            "format": name,
            "bytes": file.size,
            "digests": digests_of(file, inputs.surveys[file.path]),
        }
        for file, name in inputs.read
    }
    gathered = Gathered(parsed, counts, entries, {file.path: Place(file.location) for file, _ in inputs.read})
    if not stored:
        return gathered
    groups = [list(parsed.values())]
    for each in stored:
        wanted = list(_wanted(each, gathered, listing))
        with one_build(each.folder, each.manifest):
            carried = _carry(each, wanted, listing, runner)
        paths: dict[str, str] = {}
        if clashing := {entry["path"] for entry in wanted} & entries.keys():
            earlier = dict(enumerate(shard for group in groups for shard in group))
            carried, paths = _tell_apart(carried, earlier, clashing, each, gathered, runner)
        for entry in wanted:
            _account(entry, paths.get(entry["path"]) or entry["path"], each, gathered)
        # Of equal copies the last stays. A log beats its rows in another build, which older code may have parsed.
        # The output's own rows beat what is left of their run.
        groups.insert(len(groups) if each.is_output else -1, list(carried.values()))
    gathered.shards = dict(enumerate(shard for group in groups for shard in group))
    gathered.origins = dict(enumerate(origin for origin, group in enumerate(groups) for _ in group))
    return gathered


def settle_forks(shards: dict[int, Shard], stored: Sequence[StoredInput], runner: Runner) -> dict[int, Shard]:
    """Sees that a kept session's replies are not trained again in its forks, which were parsed without it."""
    if not stored or not (output := stored[-1]).is_output:
        return shards
    before = shards_in(files_of(output.folder, output.manifest))
    traces = gather(before, "traces", ["trace_id", "run_id", "episode_id", "family", "path", "nodes"])
    is_kept = col("path").is_in([entry["path"] for entry in output.entries])
    # A session is a run with one episode.
    sessions = traces.filter(col("run_id") == col("episode_id"), col("family").is_not_null(), col("nodes") > 0)
    relatives = sessions.filter(is_kept.any().over("family"), ~is_kept).select("trace_id", earlier="shard")
    now = gather(shards, "traces", ["trace_id", "nodes"]).filter(col("nodes") > 0).join(relatives, on="trace_id")
    tasks = {}
    for number, trace_ids, numbers in now.group_by("shard").agg("trace_id", "earlier").sort("shard").iter_rows():
        shard, earlier = shards[number], [before[other]["messages"] for other in sorted(set(numbers))]
        key = stable_id("forks", content_of(shard), [blob.sha256 for blob in earlier], sorted(trace_ids))
        tasks[number] = Task(forks_task, (shard, earlier, trace_ids), f"shard {number}", weight_of(shard), key)
    results = runner.run("carry", list(tasks.values()))
    return shards | {number: result.files for number, result in zip(tasks, results, strict=True)}


def _named_folder(folder: str, label: str) -> StoredInput:
    manifest = read_manifest(folder)
    entries = [{key: value for key, value in entry.items() if key != "missing"} for entry in manifest["inputs"]]
    return StoredInput(folder, label, manifest, entries, {e["path"]: Place(folder, e["path"]) for e in entries})


def _wanted(stored: StoredInput, gathered: Gathered, listing: Listing) -> Iterator[Entry]:
    """Yields the logs that are neither ignored nor copies of one that is already there."""
    skipping = {name for name, adapter in adapters().items() if adapter.skips_copies}

    def identity(entry: Entry) -> tuple[str, ...]:
        return "" if entry["format"] in skipping else entry["path"], *entry["digests"]

    present = {identity(entry) for entry in gathered.entries.values() if "digests" in entry}
    for entry in stored.entries:
        if listing.ignores_stored(entry["path"]):
            gathered.skipped.append({"path": entry["path"], "reason": "matched by --ignore"})
        elif "digests" in entry and identity(entry) in present:
            gathered.skipped.append({"path": entry["path"], "reason": "a copy of another file"})
        else:
            yield entry


def _carry(stored: StoredInput, wanted: Sequence[Entry], listing: Listing, runner: Runner) -> dict[int, Shard]:
    shards = shards_in(files_of(stored.folder, stored.manifest))
    barred = {entry["path"] for entry in stored.manifest["inputs"] if listing.ignores_stored(entry["path"])}
    is_current = stored.manifest["version"] == __version__
    runs = gather({} if is_current else shards, "runs", ["run_id", "format"])
    run_formats, tasks = dict(runs.select("run_id", "format").iter_rows()), []
    for number, cut in plan_cuts(shards, {entry["path"]: entry["format"] for entry in wanted}, barred).items():
        shard = shards[number]
        upgrade = None if is_current else _upgrade(shard, run_formats)
        key = stable_id("carry", content_of(shard), cut, upgrade)
        tasks.append(Task(carry_task, (shard, cut, upgrade), f"{stored.folder}, shard {number}", weight_of(shard), key))
    return dict(enumerate(result.files for result in runner.run("carry", tasks)))


def _upgrade(shard: Shard, run_formats: Mapping[str, str]) -> Upgrade:
    def distinct(table: str, column: str) -> list[str]:
        values: list[str] = shard_files.read(shard, table, [column])[column].unique().drop_null().to_pylist()
        return values

    unfinished = {reason: why for reason in distinct("calls", "finish_reason") if (why := why_unfinished(reason))}
    return Upgrade({run: run_formats[run] for run in distinct("traces", "run_id")}, unfinished)


def _tell_apart(
    shards: dict[int, Shard],
    earlier: Mapping[int, Shard],
    clashing: set[str],
    stored: StoredInput,
    gathered: Gathered,
    runner: Runner,
) -> tuple[dict[int, Shard], dict[str, str]]:
    """Gives logs that only share a path with earlier ones paths and ids of their own. Also returns those paths."""
    namesakes = find_namesakes(shards, earlier, clashing)
    if not namesakes.paths:
        return shards, {}
    taken = {*gathered.entries, *(entry["path"] for entry in stored.entries)}
    labels = (f"{stored.label}-{number}" if number > 1 else stored.label for number in count(1))
    label = next(label for label in labels if taken.isdisjoint(f"{label}/{path}" for path in namesakes.paths))
    paths, tasks = {path: f"{label}/{path}" for path in sorted(namesakes.paths)}, []
    for number, shard in shards.items():
        ids = {old: stable_id(label, old) for old in namesakes.ids.get(number, ())}
        key = stable_id("rename", content_of(shard), ids, paths)
        tasks.append(Task(rename_task, (shard, ids, paths), stored.folder, weight_of(shard), key))
    return dict(enumerate(result.files for result in runner.run("carry", tasks))), paths


def _account(entry: Entry, path: str, stored: StoredInput, gathered: Gathered) -> None:
    """Adds a stored log's counts. Of two states of one log, the longer stands for both."""
    gathered.counts.setdefault(path, FileCounts()).add(msgspec.convert(entry, FileCounts))
    if path not in gathered.entries or entry["bytes"] > gathered.entries[path]["bytes"]:
        gathered.entries[path] = {key: entry[key] for key in _OF_FILE if key in entry} | {"path": path}
        gathered.places.pop(path, None)
        if entry["path"] in stored.places:
            gathered.places[path] = stored.places[entry["path"]]

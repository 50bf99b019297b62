"""Reads the tables of built folders as logs: those that are sources, and the output's own rows of deleted logs."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import msgspec

from tracemill.adapters.records import FileCounts
from tracemill.adapters.registry import adapters
from tracemill.engine.runner import Runner
from tracemill.engine.state import Place
from tracemill.engine.tasks import Task
from tracemill.errors import TracemillError
from tracemill.folder import shards as shard_files
from tracemill.folder.frames import gather
from tracemill.folder.manifest import Manifest, files_of, one_build, read_manifest
from tracemill.folder.media import Media
from tracemill.folder.shards import Shard, content_of, shards_in, weight_of
from tracemill.model.ids import stable_id
from tracemill.options import Options
from tracemill.pipeline.plan.missing import Entry, LastBuild, deleted_among, digests_of, refusal, unmatched_inputs
from tracemill.pipeline.plan.stage import COPY_OF_ANOTHER, InputPlan
from tracemill.pipeline.read.carry import Upgrade, carry_task, rename_task
from tracemill.pipeline.read.shared_replies import IS_SESSION
from tracemill.pipeline.read.stored_rows import find_namesakes, held_out_places, plan_cuts
from tracemill.reading.listing import Listing
from tracemill.version import __version__

IGNORED = "matched by --ignore"
# The keys of a manifest's input that are not counts.
_FILE_KEYS = ("path", "format", "bytes", "digests", "missing")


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
class ReadInputs:
    """The rows of all inputs, parsed or stored, and the account of where they came from."""

    shards: dict[int, Shard]
    # By path: each log's counts, the rest of its entry in the manifest, and where it lay.
    counts: dict[str, FileCounts]
    entries: dict[str, Entry]
    places: dict[str, Place]
    # For each shard, a number that all shards of one folder share. Empty if every shard was parsed.
    origins: dict[int, int] = field(default_factory=dict)
    # The path and the reason of each log that was passed over, other than by the plan.
    skipped: list[tuple[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of_parsed(cls, shards: dict[int, Shard], counts: dict[str, FileCounts], plan: InputPlan) -> "ReadInputs":
        """Returns the account of the files that were parsed."""
        read = cls(shards, counts, {}, {})
        for file, name in plan.read:
            digests = digests_of(file, plan.surveys[file.path])
            read.entries[file.path] = {"path": file.path, "format": name, "bytes": file.size, "digests": digests}
            read.places[file.path] = Place(file.location)
        return read

    def total(self) -> FileCounts:
        """Returns the counts of all logs together."""
        total = FileCounts()
        for counts in self.counts.values():
            total.add(counts)
        return total


def stored_paths(listing: Listing, options: Options, last: LastBuild | None) -> list[str]:
    """Returns the paths of all logs whose rows the build may take from built folders."""
    manifests = [read_manifest(folder) for folder in listing.built_sources]
    if last and options.missing == "keep":
        manifests.append(last.manifest)
    return [entry["path"] for manifest in manifests for entry in manifest["inputs"]]


def stored_inputs(listing: Listing, plan: InputPlan, options: Options, last: LastBuild | None) -> list[StoredInput]:
    """Returns the folders to take rows from. Refuses a build that would lose the rows of a deleted log."""
    named = {folder: label for folder, label in listing.built_sources.items() if not listing.is_output(folder)}
    stored = [_named_folder(folder, label) for folder, label in named.items()]
    deleted: list[Entry] = []
    if last:
        in_sources = {each.places[entry["path"]]: entry for each in stored for entry in each.entries}
        unmatched = unmatched_inputs(last, listing, plan, in_sources)
        deleted = [entry | {"missing": True} for entry in deleted_among(unmatched, last, listing)]
        output_is_a_source = len(named) < len(listing.built_sources)
        if output_is_a_source:
            marked = {entry["path"]: entry for entry in deleted}
            kept = [marked.get(entry["path"], entry) for entry in unmatched]
        elif deleted and options.missing is None:
            raise refusal(deleted, last, listing)
        else:
            kept = deleted if options.missing == "keep" else []
        if kept:
            stored.append(StoredInput(last.folder, "kept", last.manifest, kept, last.places, is_output=True))
    if listing.absent and not deleted:
        raise TracemillError(listing.absent[0])
    return stored


def add_stored(
    read: ReadInputs, stored: Sequence[StoredInput], plan: InputPlan, listing: Listing, runner: Runner
) -> None:
    """Adds the rows of the stored inputs to those that were parsed, and numbers all shards anew."""
    origins = [list(read.shards.values())]
    for each in stored:
        wanted = list(_wanted_logs(each, read, _dropped_sessions(_numbered(origins)), plan.held_out, listing))
        with one_build(each.folder, each.manifest):
            carried = _carry(each, wanted, plan.held_out, listing, runner)
        new_paths: dict[str, str] = {}
        if clashing := {entry["path"] for entry in wanted} & read.entries.keys():
            carried, new_paths = _tell_apart(carried, _numbered(origins), clashing, each, read, runner)
        for entry in wanted:
            _add_to_account(entry, new_paths.get(entry["path"]) or entry["path"], each, read)
        # Of equal copies the last stays. A log beats its rows in another build, which older code may have parsed.
        # The output's own rows beat what is left of their run.
        origins.insert(len(origins) if each.is_output else -1, list(carried.values()))
    read.shards = _numbered(origins)
    read.origins = dict(enumerate(origin for origin, shards in enumerate(origins) for _ in shards))


def _numbered(origins: Sequence[Sequence[Shard]]) -> dict[int, Shard]:
    return dict(enumerate(shard for shards in origins for shard in shards))


def _named_folder(folder: str, label: str) -> StoredInput:
    """Returns a built folder that is a source. All its logs count as present, since their rows are."""
    manifest = read_manifest(folder)
    entries = [{key: value for key, value in entry.items() if key != "missing"} for entry in manifest["inputs"]]
    places = {entry["path"]: Place(folder, entry["path"]) for entry in entries}
    return StoredInput(folder, label, manifest, entries, places)


def _dropped_sessions(shards: Mapping[int, Shard]) -> set[str]:
    """Returns the paths of the sessions that are dropped, as a fork is that was read without the log it refers to."""
    traces = gather(shards, "traces", ["run_id", "episode_id", "family", "dropped", "path"])
    return set(traces.filter(IS_SESSION).drop_nulls("dropped")["path"])


def _wanted_logs(
    stored: StoredInput, read: ReadInputs, dropped: Set[str], held_out: Mapping[str, str], listing: Listing
) -> Iterator[Entry]:
    """Yields the stored logs that are neither ignored nor copies of one that is already there.

    A copy of a log in `dropped` is wanted, since another build may have made more of it.
    """
    skipping_formats = {name for name, adapter in adapters().items() if adapter.skips_copies}

    def identity(entry: Entry) -> tuple[str | None, ...]:
        path = None if entry["format"] in skipping_formats else entry["path"]
        return path, held_out.get(entry["path"]), *entry["digests"]

    present = {
        identity(entry) for entry in read.entries.values() if "digests" in entry and entry["path"] not in dropped
    }
    for entry in stored.entries:
        if listing.ignores_stored(entry["path"]):
            read.skipped.append((entry["path"], IGNORED))
        elif "digests" in entry and identity(entry) in present:
            read.skipped.append((entry["path"], COPY_OF_ANOTHER))
        else:
            yield entry


def _carry(
    stored: StoredInput, wanted: Sequence[Entry], held_out: Mapping[str, str], listing: Listing, runner: Runner
) -> dict[int, Shard]:
    """Returns shards with the rows of the wanted logs."""
    shards = shards_in(files_of(stored.folder, stored.manifest))
    paths = [entry["path"] for entry in stored.manifest["inputs"]]
    ignored = {path for path in paths if listing.ignores_stored(path)}
    splits = held_out_places(paths, held_out)
    is_current = stored.manifest["version"] == __version__
    runs = gather({} if is_current else shards, "runs", ["run_id", "format"])
    run_formats = dict(runs.select("run_id", "format").iter_rows())
    tasks, media = [], Media.of_shards(shards.values())
    for number, cut in plan_cuts(shards, {entry["path"]: entry["format"] for entry in wanted}, ignored).items():
        shard = shards[number]
        upgrade = None if is_current else _upgrade(shard, run_formats)
        own_splits = {path: splits[path] for path in _distinct(shard, "traces", "path") if path in splits}
        key = stable_id("carry", content_of(shard), cut, upgrade, own_splits)
        label = f"{stored.folder}, shard {number}"
        tasks.append(Task(carry_task, (shard, cut, upgrade, own_splits, media), label, weight_of(shard), key))
    return dict(enumerate(result.files for result in runner.run("carry", tasks)))


def _upgrade(shard: Shard, run_formats: Mapping[str, str]) -> Upgrade:
    """Returns what a task needs to bring a shard of another version up to date."""
    return Upgrade({run: run_formats[run] for run in _distinct(shard, "traces", "run_id")})


def _distinct(shard: Shard, table: str, column: str) -> list[str]:
    values: list[str] = shard_files.read(shard, table, [column])[column].unique().drop_null().to_pylist()
    return values


def _tell_apart(
    shards: dict[int, Shard],
    earlier: Mapping[int, Shard],
    clashing: set[str],
    stored: StoredInput,
    read: ReadInputs,
    runner: Runner,
) -> tuple[dict[int, Shard], dict[str, str]]:
    """Renames the logs that only share a path with earlier ones, and their ids. Also returns the new paths."""
    namesakes = find_namesakes(shards, earlier, clashing)
    if not namesakes.paths:
        return shards, {}
    taken = {*read.entries, *(entry["path"] for entry in stored.entries)}
    labels = (f"{stored.label}-{number}" if number > 1 else stored.label for number in count(1))
    label = next(label for label in labels if taken.isdisjoint(f"{label}/{path}" for path in namesakes.paths))
    paths = {path: f"{label}/{path}" for path in sorted(namesakes.paths)}
    tasks = []
    for number, shard in shards.items():
        ids = {old: stable_id(label, old) for old in namesakes.ids.get(number, ())}
        key = stable_id("rename", content_of(shard), ids, paths)
        tasks.append(Task(rename_task, (shard, ids, paths), stored.folder, weight_of(shard), key))
    return dict(enumerate(result.files for result in runner.run("carry", tasks))), paths


def _add_to_account(entry: Entry, path: str, stored: StoredInput, read: ReadInputs) -> None:
    """Adds a stored log's counts. Of two states of one log, the longer stands for both."""
    read.counts.setdefault(path, FileCounts()).add(msgspec.convert(entry, FileCounts))
    if path not in read.entries or entry["bytes"] > read.entries[path]["bytes"]:
        read.entries[path] = {key: entry[key] for key in _FILE_KEYS if key in entry} | {"path": path}
        read.places.pop(path, None)
        if entry["path"] in stored.places:
            read.places[path] = stored.places[entry["path"]]

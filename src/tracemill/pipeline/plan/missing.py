"""Finds the files that the output was built from and that are gone, so that a rebuild does not erase the last copy."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, BinaryIO, NamedTuple

import xxhash

from tracemill import storage
from tracemill.engine.state import Place, Survey
from tracemill.errors import BadRecord, TracemillError
from tracemill.folder.manifest import Manifest, is_built, read_manifest
from tracemill.model.numbers import counted
from tracemill.pipeline.plan.stage import InputPlan
from tracemill.reading.files import BLOCK, SourceFile, without_compression
from tracemill.reading.listing import Listing

# One item of a manifest's `inputs`.
Entry = dict[str, Any]

_SHOWN = 5
# Of the new files that have a missing one's name, no more than this many are read to see whether they hold it.
_MOST_TRIED = 8


class LastBuild(NamedTuple):
    """What the output folder holds before it is replaced."""

    folder: str
    manifest: Manifest
    # Where each of its inputs lay. Only the cache folder says so, and it may be gone.
    places: Mapping[str, Place]


def digests_of(file: SourceFile, survey: Survey) -> list[str]:
    """Returns `SIZE:HASH` for each stretch of the file that was hashed, in order."""
    if digest := file.digest or ("" if survey.pieces else survey.digest):
        return [f"{file.size}:{digest}"]
    return [f"{piece.size}:{piece.digest}" for piece in survey.pieces]


def unmatched_inputs(last: LastBuild, listing: Listing, plan: InputPlan, stored: Mapping[Place, Entry]) -> list[Entry]:
    """Returns the inputs of the last build that are neither among the sources nor held by one under another name.

    `stored` has the inputs of the built folders that are sources.
    """
    files = {file.location: file for file in (*listing.files, *(file for file, _ in plan.read))}
    places = {*(Place(location) for location in files), *stored}
    paths = {*(file.path for file in files.values()), *(entry["path"] for entry in stored.values())}
    unmatched, matched = [], set()
    for entry in last.manifest["inputs"]:
        place = last.places.get(entry["path"])
        is_there = place in places if place else entry["path"] in paths
        # A file that takes the name of a deleted one is a new log, not an edit.
        if is_there and not entry.get("missing"):
            matched.add(entry["path"])
        else:
            unmatched.append(entry)
    if not unmatched:
        return []
    surveyed = [file for file in files.values() if file.path in plan.surveys]
    sources = _Sources(surveyed, plan.surveys, list(stored.values()), matched)
    return [entry for entry in unmatched if not sources.hold(entry)]


class _Sources:
    """The present files and stored logs, indexed to find one that was moved. Those in `matched` did not move."""

    def __init__(
        self, files: Sequence[SourceFile], surveys: Mapping[str, Survey], stored: Sequence[Entry], matched: set[str]
    ) -> None:
        self._digests = {tuple(digests_of(file, surveys[file.path])) for file in files}
        self._digests.update(tuple(entry.get("digests", ())) for entry in stored)
        self._by_name: dict[str, list[SourceFile]] = defaultdict(list)
        self._names_and_sizes: Counter[tuple[str, int]] = Counter()
        for file in files:
            if file.path not in matched:
                self._names_and_sizes[file.name, file.size] += 1
                for name in _names(file.path):
                    self._by_name[name].append(file)
        for entry in stored:
            if entry["path"] not in matched:
                self._names_and_sizes[_names(entry["path"])[1], entry["bytes"]] += 1

    def hold(self, entry: Entry) -> bool:
        """Returns whether some source has the bytes of this input of the last build."""
        long_name, name = _names(entry["path"])
        if digests := entry.get("digests"):
            namesakes = (self._by_name[long_name] or self._by_name[name])[:_MOST_TRIED]
            return tuple(digests) in self._digests or any(_begins_with(file, digests) for file in namesakes)
        # Before 0.3.0 a manifest had no digests. Each new file can stand for one old file of its name and size.
        self._names_and_sizes[name, entry["bytes"]] -= 1
        return self._names_and_sizes[name, entry["bytes"]] >= 0


def deleted_among(entries: Sequence[Entry], last: LastBuild, listing: Listing) -> list[Entry]:
    """Returns the inputs that are really gone. The others are merely ignored or no longer named."""

    @cache
    def inputs_of(folder: str) -> set[str]:
        return {entry["path"] for entry in read_manifest(folder).get("inputs", ())} if is_built(folder) else set()

    def exists(entry: Entry) -> bool:
        location, stored_as = last.places.get(entry["path"]) or Place(listing.locate(entry["path"]))
        if entry.get("missing") or not location:
            return False
        return stored_as in inputs_of(location) if stored_as else storage.stat(location) is not None

    return [entry for entry in entries if not exists(entry)]


def refusal(deleted: Sequence[Entry], last: LastBuild, listing: Listing) -> TracemillError:
    """Returns the error for a rebuild that would lose the rows of these logs."""
    files = counted(len(deleted), "file")
    lines = [*listing.absent]
    lines.append(f"{last.folder} was built from {files} that can no longer be found, and may hold the last copy:")
    for entry in deleted[:_SHOWN]:
        location, stored_as = last.places.get(entry["path"]) or Place(entry["path"])
        lines.append(f"  {stored_as}, from the built folder {location}" if stored_as else f"  {location}")
    if len(deleted) > _SHOWN:
        lines.append(f"  and {len(deleted) - _SHOWN:,} more")
    lines.append("Nothing was changed. Give --missing keep to carry those rows over, or --missing drop to let them go.")
    return TracemillError("\n".join(lines))


def _names(path: str) -> tuple[str, str]:
    """Returns the file's name with and without that of its folder."""
    folder, name = posixpath.split(without_compression(path))
    return f"{posixpath.basename(folder)}/{name}", name


def _begins_with(file: SourceFile, digests: Sequence[str]) -> bool:
    """Returns whether the file is the hashed one, which may have grown or been compressed since."""

    def holds(stream: BinaryIO) -> bool:
        return all(digest == found for digest, found in zip(digests, _hashed(stream, digests), strict=True))

    with suppress(BadRecord), storage.open_read(file.location) as raw, file.open() as decoded:
        return holds(raw) or (not file.plain and holds(decoded))
    return False


def _hashed(stream: BinaryIO, digests: Sequence[str]) -> Iterator[str]:
    """Yields the digests of the stream's stretches that have the same sizes as `digests`."""
    for size in (int(digest.partition(":")[0]) for digest in digests):
        digest, left = xxhash.xxh3_128(), size
        while left and (block := stream.read(min(left, BLOCK))):
            digest.update(block)
            left -= len(block)
        yield f"{size}:{digest.hexdigest()}"

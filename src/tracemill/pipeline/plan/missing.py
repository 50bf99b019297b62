"""Find the files that the output was built from and that are gone, so that a rebuild does not erase the last copy."""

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
from tracemill.pipeline.plan.stage import Inputs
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


def unmatched_inputs(last: LastBuild, listing: Listing, inputs: Inputs, stored: Mapping[Place, Entry]) -> list[Entry]:
    """Returns the inputs of the last build that are neither among the sources nor held by one under another name.

    `stored` has the inputs of the built folders that are sources.
    """
    files = {file.location: file for file in (*listing.files, *(file for file, _ in inputs.read))}
    places = {*(Place(location) for location in files), *stored}
    paths = {*(file.path for file in files.values()), *(entry["path"] for entry in stored.values())}
    unmatched, matched = [], set()
    for entry in last.manifest["inputs"]:
        place = last.places.get(entry["path"])
        # A file that takes the name of a deleted one is a new log, not an edit.
        if not entry.get("missing") and (place in places if place else entry["path"] in paths):
            matched.add(entry["path"])
        else:
            unmatched.append(entry)
    if not unmatched:
        return []

    surveyed = [file for file in files.values() if file.path in inputs.surveys]
    held = {tuple(digests_of(file, inputs.surveys[file.path])) for file in surveyed}
    held.update(tuple(entry.get("digests", ())) for entry in stored.values())
    new = [file for file in surveyed if file.path not in matched]
    namesakes = defaultdict(list)
    for file in new:
        for name in _names(file.path):
            namesakes[name].append(file)
    look_alikes = Counter((file.name, file.size) for file in new)
    look_alikes.update((_names(e["path"])[-1], e["bytes"]) for e in stored.values() if e["path"] not in matched)

    def is_held(entry: Entry) -> bool:
        names = _names(entry["path"])
        if digests := entry.get("digests"):
            tried = namesakes[names[0]][:_MOST_TRIED] or namesakes[names[1]][:_MOST_TRIED]
            return tuple(digests) in held or any(_begins_with(file, digests) for file in tried)
        # Before 0.3.0 a manifest had no digests. Each new file can stand for one old file of its name and size.
        look_alikes[names[1], entry["bytes"]] -= 1
        return look_alikes[names[1], entry["bytes"]] >= 0

    return [entry for entry in unmatched if not is_held(entry)]


def deleted_among(entries: Sequence[Entry], last: LastBuild, listing: Listing) -> list[Entry]:
    """Leaves out the inputs that still lie where they did, and are merely ignored or no longer named."""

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
    def named(entry: Entry) -> str:
        location, stored_as = last.places.get(entry["path"]) or Place(entry["path"])
        return f"{stored_as}, from the built folder {location}" if stored_as else location

    lines = [
        *listing.absent,
        f"{last.folder} was built from {counted(len(deleted), 'file')} that can no longer be found, "
        "and may hold the last copy:",
        *(f"  {named(entry)}" for entry in deleted[:_SHOWN]),
        *([f"  and {len(deleted) - _SHOWN:,} more"] if deleted[_SHOWN:] else []),
        "Nothing was changed. Give --missing keep to carry those rows over, or --missing drop to let them go.",
    ]
    return TracemillError("\n".join(lines))


def _names(path: str) -> tuple[str, str]:
    """Returns the file's name with and without that of its folder."""
    folder, name = posixpath.split(without_compression(path))
    return f"{posixpath.basename(folder)}/{name}", name


def _begins_with(file: SourceFile, digests: Sequence[str]) -> bool:
    """Tells whether the file is the hashed one, which may have grown or been compressed since."""

    def holds(stream: BinaryIO) -> bool:
        return all(digest == found for digest, found in zip(digests, _hashed(stream, digests), strict=True))

    with suppress(BadRecord), storage.open_read(file.location) as raw, file.open() as decoded:
        return holds(raw) or (not file.plain and holds(decoded))
    return False


def _hashed(stream: BinaryIO, digests: Sequence[str]) -> Iterator[str]:
    for size in (int(digest.partition(":")[0]) for digest in digests):
        digest, left = xxhash.xxh3_128(), size
        while left and (block := stream.read(min(left, BLOCK))):
            digest.update(block)
            left -= len(block)
        yield f"{size}:{digest.hexdigest()}"

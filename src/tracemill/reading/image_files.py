"""Reads the image files that logs name by a path. No file outside the source folders is ever opened."""

import os
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple
from urllib.parse import unquote

import msgspec

from tracemill import storage
from tracemill.folder.media import Media
from tracemill.model.media import MOST_IMAGE_BYTES, image_type
from tracemill.reading.listing import IgnorePatterns

# Such a file is no log, whatever `--format` says.
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff")


class Fault(StrEnum):
    """Why an image file is not read."""

    OUTSIDE = "it lies outside the sources"
    IGNORED = "--ignore matches it"
    MISSING = "there is no such file"
    UNREADABLE = "it cannot be opened"
    TOO_LARGE = f"it is larger than {MOST_IMAGE_BYTES >> 20} MiB"
    NO_IMAGE = "it is not a PNG, JPEG, GIF, WebP, BMP or TIFF image"


class Sighting(msgspec.Struct, array_like=True):
    """What was found where a log points. Rows that were read with it hold only while it stays the same."""

    # The log, as tables name it, and the path that it gives.
    log: str
    name: str
    # The file's size and stamp, if there is one that may be read.
    stat: tuple[int, str] | None
    fault: Fault | None
    # The hash that it was stored under.
    sha256: str | None = None


class Place(NamedTuple):
    """Where an image file would lie."""

    # As tables would name it, and what opens it.
    path: str
    location: str


class ImageFiles:
    """The image files below the source folders. `roots` has the location of each folder by its label.

    `kept` has, by path, the hashes of the images to take from `media` if their files are gone.
    """

    def __init__(self, roots: Mapping[str, str], ignore: Sequence[str], kept: Mapping[str, str], media: Media) -> None:
        self._roots, self._kept, self._media = dict(roots), kept, media
        self._real_roots = {label: _resolved(root) for label, root in roots.items()}
        self._ignore = IgnorePatterns(ignore)

    def place(self, log: str, name: str) -> Place | Fault:
        """Returns where a path leads from the folder of the log that gives it. Links are followed first."""
        own = next((label for label in self._roots if log.startswith(f"{label}/")), None)
        name = unquote(name.removeprefix("file://")) if name.startswith("file://") else name
        if own is None or "\0" in name:
            return Fault.MISSING
        location = posixpath.join(self._roots[own] + posixpath.dirname(log)[len(own) :], name)
        if storage.is_remote(location) != storage.is_remote(self._roots[own]):
            return Fault.OUTSIDE
        real = _resolved(location)
        for label in (own, *self._real_roots):
            if real.startswith(prefix := f"{self._real_roots[label]}/"):
                relative = real.removeprefix(prefix)
                if self._ignore.match(self._roots[label], relative):
                    return Fault.IGNORED
                return Place(f"{label}/{relative}", location if not storage.is_remote(real) else real)
        return Fault.OUTSIDE

    def look(self, log: str, name: str, listed: Mapping[str, storage.Stat]) -> Sighting:
        """Finds out, without opening it, whether a file is there to be read. `listed` has files that are known."""
        place = self.place(log, name)
        if isinstance(place, Fault):
            return Sighting(log, name, None, place)
        with suppress(OSError):
            if stat := listed.get(place.location) or storage.stat(place.location):
                return Sighting(log, name, stat, Fault.TOO_LARGE if stat.size > MOST_IMAGE_BYTES else None)
        kept = self._kept.get(place.path)
        return Sighting(log, name, None, None if kept else Fault.MISSING, kept)

    def read(self, log: str, name: str) -> tuple[Sighting, bytes | None]:
        """Returns what was found, and the file's bytes if it is an image."""
        sighting, place = self.look(log, name, {}), self.place(log, name)
        if sighting.fault or isinstance(place, Fault):
            return sighting, None
        if sighting.sha256:
            return sighting, self._media.read(sighting.sha256)
        try:
            with storage.open_read(place.location) as file:
                data = file.read(MOST_IMAGE_BYTES)
        except (FileNotFoundError, PermissionError):
            return msgspec.structs.replace(sighting, fault=Fault.UNREADABLE), None
        if image_type(data) is None:
            return msgspec.structs.replace(sighting, fault=Fault.NO_IMAGE), None
        return sighting, data

    def is_unchanged(self, earlier: Sighting, listed: Mapping[str, storage.Stat]) -> bool:
        """Checks whether reading the file again is sure to give what it gave."""
        now = self.look(earlier.log, earlier.name, listed)
        if now.stat is None:
            return (now.fault, now.sha256) == (earlier.fault, earlier.sha256)
        return bool(now.stat[1]) and now.stat == earlier.stat


def _resolved(location: str) -> str:
    """Returns a location without links, and without `.` and `..`."""
    if not storage.is_remote(location):
        return os.path.realpath(location)
    scheme, _, path = location.partition("://")
    return f"{scheme}://{posixpath.normpath(path)}"

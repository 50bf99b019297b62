"""Keeps track of the image files that logs name: for a rebuild, and for the account of the sources."""

from collections.abc import Sequence

from tracemill.errors import TracemillError
from tracemill.folder.manifest import files_of
from tracemill.folder.media import Media
from tracemill.model.numbers import counted
from tracemill.options import Options
from tracemill.pipeline.plan.missing import LastBuild
from tracemill.reading.image_files import Fault, ImageFiles, Sighting
from tracemill.reading.listing import Listing
from tracemill.storage import Stat

_SHOWN = 5


class NamedImages:
    """The image files that the logs of one build name."""

    def __init__(self, listing: Listing, options: Options, last: LastBuild | None) -> None:
        self._listing, self._missing, self._last = listing, options.missing, last
        self._listed = {file.location: Stat(file.size, file.stamp) for file in listing.files}
        self._earlier = last.manifest.get("image_files", {}) if last else {}
        kept, media = {}, Media()
        if last and options.missing == "keep":
            kept = {path: digest for path, digest in self._earlier.items() if listing.locate(path) not in self._listed}
            media = Media.of_folder(files_of(last.folder, last.manifest))
        self.files = ImageFiles(listing.roots, options.ignore, kept, media)
        # The hash of each that was stored, by its path.
        self.stored: dict[str, str] = {}

    def are_unchanged(self, sightings: Sequence[Sighting]) -> bool:
        """Checks whether the rows that were read with these files still hold."""
        return all(self.files.is_unchanged(sighting, self._listed) for sighting in sightings)

    def note(self, sightings: Sequence[Sighting]) -> list[str]:
        """Takes what parsing found, and returns warnings. Refuses a build that would lose the last copy of an image."""
        deleted: dict[str, None] = {}
        for sighting in sightings:
            place = self.files.place(sighting.log, sighting.name)
            if isinstance(place, Fault):
                continue
            if place.location not in self._listed:
                self._listing.looked_for[place.location] = sighting.stat and Stat(*sighting.stat)
            if sighting.sha256:
                self.stored[place.path] = sighting.sha256
            elif sighting.fault is Fault.MISSING and place.path in self._earlier:
                deleted[place.location] = None
        if deleted and self._last and self._missing is None:
            raise TracemillError(
                f"{self._last.folder} was built from {counted(len(deleted), 'image file')} that can no longer be "
                f"found, and may hold the last copy:{_some(list(deleted))}\nNothing was changed. "
                "Give --missing keep to carry those images over, or --missing drop to let them go."
            )
        lost = list(dict.fromkeys(f"{each.name:.200} in {each.log}: {each.fault}" for each in sightings if each.fault))
        if not lost:
            return []
        return [
            f"{counted(len(lost), 'image file')} cannot be read, so the replies behind are incomplete:{_some(lost)}"
        ]


def _some(lines: Sequence[str]) -> str:
    """Returns the first few as indented lines."""
    more = [f"and {len(lines) - _SHOWN:,} more"] if len(lines) > _SHOWN else []
    return "".join(f"\n  {line}" for line in (*lines[:_SHOWN], *more))

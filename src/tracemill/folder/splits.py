"""The splits of a built folder: those of `--split`, and those that its logs hold out."""

from collections.abc import Iterable, Mapping

from tracemill.folder import shards
from tracemill.storage.blobs import Blob


def held_out_splits(files: Mapping[str, Blob]) -> list[str]:
    """Returns the names in `traces.held_out`."""
    names: set[str | None] = set()
    for shard in shards.shards_in(files).values():
        names.update(shards.read(shard, "traces", ["held_out"])["held_out"].unique().to_pylist())
    return sorted(filter(None, names))


def view_splits(files: Mapping[str, Blob], view: str, shares: Iterable[str]) -> list[str]:
    """Returns the splits that have a share, and then the held-out ones in which the view has rows."""
    written = (path.rpartition("/")[2].partition("-")[0] for path in shards.view_files(files, view))
    return list(dict.fromkeys([*shares, *written]))

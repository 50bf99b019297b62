"""Defines where a build keeps unfinished work, how that becomes the output folder, and who may read it."""

import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from stat import S_IRGRP, S_IROTH, S_IRWXG, S_IRWXO, S_ISLNK, S_IXGRP, S_IXOTH
from typing import Protocol

from tracemill import storage
from tracemill.engine.state import State
from tracemill.engine.tasks import Result
from tracemill.folder.manifest import CACHE_FOLDER
from tracemill.storage.blobs import Blob, BlobStore

# A build writes these, but people edit them.
EDITABLE = ("README.md", "summary.md")


class Workspace(Protocol):
    """The work of one build on one output. If the build is interrupted, the work stays for the next."""

    store: BlobStore
    # What the last build left. Empty if it is of no use.
    state: State
    warnings: list[str]
    # Where the scores of earlier builds lie. New ones go into the first, and all are kept however the build ends.
    score_folders: list[str]

    def is_intact(self) -> bool:
        """Returns whether the output folder is just as the last build left it."""

    def known_results(self) -> dict[str, Result]:
        """Returns the results of the last build and of interrupted ones, if their files are whole."""

    def remember(self, key: str, result: Result) -> None:
        """Keeps a result for the next build, should this one be interrupted."""

    def restrict(self, bits: int) -> None:
        """Takes these mode bits from the work now, and from the output at the commit."""

    def commit(self, files: Mapping[str, Blob], manifest: bytes, state: State | None) -> None:
        """Replaces the output with these files. Without a state, nothing is kept for a later build."""

    def discard(self) -> None:
        """Marks the unfinished work for removal when the workspace is closed."""


def open_workspace(out: str) -> AbstractContextManager[Workspace]:
    """Locks the output and opens its workspace. Refuses a folder that holds files and that tracemill did not build."""
    storage.backend(out)
    if storage.is_remote(out):
        from tracemill.engine.commit.s3_workspace import open_s3_workspace

        return open_s3_workspace(out)
    from tracemill.engine.commit.local_workspace import open_local_workspace

    return open_local_workspace(out)


def cache_files(files: Mapping[str, Blob], state: State | None) -> dict[str, Blob]:
    """Returns the files of reusable results that are not published anyway, by their paths in the output."""
    published = {blob.sha256 for blob in files.values()}
    return {
        f"{CACHE_FOLDER}/{blob.sha256}": blob
        for result in (state.results.values() if state else ())
        for blob in result.files.values()
        if blob.sha256 not in published
    }


def kept_name(name: str, number: int) -> str:
    """Returns the name for a user's file that is in the way of the build's own. `number` counts the attempts."""
    return f"{name}.kept{number if number > 1 else ''}"


def kept_warning(path: str, kept: str) -> str:
    return f"the build has its own {path}; yours is now {kept}"


def closed_bits(locations: Iterable[str], out: str) -> int:
    """Returns the mode bits of the group, of others or of both, if one of these files is closed to them.

    Whoever may not read the logs may not read the build. A closed folder on the way to a file counts too, unless
    it also encloses `out`.
    """
    if storage.is_remote(out):
        return 0
    enclosing = set(map(str, Path(os.path.realpath(out)).parents))

    @cache
    def real_path(folder: str) -> str:
        parent, name = os.path.split(folder)
        if name in ("", ".", "..") or os.path.islink(folder):
            return os.path.realpath(folder)
        return os.path.join(real_path(parent), name)

    @cache
    def of_folders(real: str) -> int:
        if real in enclosing or real == (parent := os.path.dirname(real)):
            return 0
        return _denied(os.stat(real).st_mode, S_IXGRP, S_IXOTH) | of_folders(parent)

    closed = 0
    for location in locations:
        if storage.is_remote(location):
            continue
        try:
            if S_ISLNK(mode := os.lstat(location).st_mode):
                location = os.path.realpath(location)
                mode = os.stat(location).st_mode
        except OSError:
            continue
        closed |= _denied(mode, S_IRGRP, S_IROTH) | of_folders(real_path(os.path.dirname(location)))
        if closed == S_IRWXG | S_IRWXO:
            break
    return closed


def close_to(folder: Path, bits: int) -> None:
    """Takes these mode bits from the folder."""
    if (mode := folder.stat().st_mode) & bits:
        folder.chmod(mode & ~bits)


def _denied(mode: int, of_group: int, of_others: int) -> int:
    """Returns all bits of the group if `mode` lacks `of_group`, and all bits of others if it lacks `of_others`."""
    return (0 if mode & of_group else S_IRWXG) | (0 if mode & of_others else S_IRWXO)

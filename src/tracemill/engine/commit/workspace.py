"""Where a build keeps unfinished work, and how it becomes the output folder."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Protocol, cast

from tracemill import storage
from tracemill.engine.state import State
from tracemill.engine.tasks import Result
from tracemill.folder.manifest import CACHE_FOLDER
from tracemill.storage.blobs import Blob, BlobStore

# A build writes these, but people edit them.
EDITABLE = ("README.md", "summary.md")


class Workspace(Protocol):
    """Entering takes the lock and refuses a folder that is not ours. Leaving after an interruption keeps the work."""

    store: BlobStore
    # What the last build left. Empty if it is of no use.
    state: State
    warnings: list[str]
    # Where the scores of earlier builds lie. New ones go into the first, and all are kept however the build ends.
    score_folders: list[str]

    def is_intact(self) -> bool:
        """Whether the output folder is just as the last build left it, with no interrupted build pending."""

    def known_results(self) -> dict[str, Result]:
        """The results of the last build and of interrupted ones, if their files are whole."""

    def remember(self, key: str, result: Result) -> None:
        """Keep a result for the next run, should this one be interrupted."""

    def restrict(self, bits: int) -> None:
        """Take these mode bits from the work, and have the commit take them from the output, where there are modes."""

    def commit(self, files: Mapping[str, Blob], manifest: bytes, state: State | None) -> None:
        """Replace the output with these files. Without a state, nothing is kept for a later build."""

    def discard(self) -> None:
        """Have leaving remove all unfinished work."""


def open_workspace(out: str) -> AbstractContextManager[Workspace]:
    storage.backend(out)
    module = "s3_workspace" if storage.is_remote(out) else "local_workspace"
    return cast(
        AbstractContextManager[Workspace], import_module(f"tracemill.engine.commit.{module}").open_workspace(out)
    )


def cache_files(files: Mapping[str, Blob], state: State | None) -> dict[str, Blob]:
    """The files of reusable results that are not published anyway, by their paths in the output folder."""
    published = {blob.sha256 for blob in files.values()}
    return {
        f"{CACHE_FOLDER}/{blob.sha256}": blob
        for result in (state.results.values() if state else ())
        for blob in result.files.values()
        if blob.sha256 not in published
    }

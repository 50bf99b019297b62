"""Reads and writes files by location: a local path, or an `s3://` URL.

This file has the operations that every backend offers, and `local.py` and `s3.py` are the backends. `blobs.py` keeps
the files that a build has finished until it is committed, and `atomic_write.py` writes a single file in one step.
"""

import os
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from typing import Any, BinaryIO, NamedTuple, Protocol, cast

from tracemill.errors import UsageError

_BACKENDS = {"": "local", "s3": "s3"}


class Stat(NamedTuple):
    """A file's size, and a stamp that tells whether it has changed."""

    size: int
    # Differs whenever the content may differ. Empty when that cannot be promised yet.
    stamp: str


class Backend(Protocol):
    """The functions that a backend module has."""

    def stat(self, location: str) -> Stat | None:
        """Returns the size and stamp of a file, or None if there is no such file."""

    def walk(
        self, folder: str, prune: Callable[[str, set[str]], bool], ignores: Callable[[str], bool] = ...
    ) -> Iterator[tuple[str, Stat]]:
        """Yields the relative path and the `Stat` of each file below a folder.

        It passes over each folder for which `prune(location, names)` holds, and does not touch a file or folder whose
        relative path `ignores` accepts.
        """

    def is_folder(self, location: str) -> bool:
        """Tells whether the location is a folder, or a prefix of some objects."""

    def open_read(self, location: str) -> BinaryIO:
        """Opens a file as a seekable binary stream."""

    def move_in(self, local_path: str, location: str) -> None:
        """Makes a finished local file appear at `location` in one step, and removes the local one."""

    def polars_options(self, location: str) -> dict[str, Any]:
        """Returns the keyword arguments with which `polars.scan_parquet` reaches the location."""


def is_remote(location: str) -> bool:
    return "://" in location


def absolute(location: str) -> str:
    """Returns a URL without its final slash, or a local path made absolute, with `~` expanded."""
    return location.rstrip("/") if is_remote(location) else os.path.abspath(os.path.expanduser(location))


def backend(location: str) -> Backend:
    """Returns the module that serves a location. It is imported on first use, since S3's is slow to import."""
    scheme = location.partition("://")[0] if is_remote(location) else ""
    if scheme not in _BACKENDS:
        raise UsageError(f"{location}: {scheme}:// is not supported. Use a local path or s3://")
    return _backend_of(scheme)


@cache
def _backend_of(scheme: str) -> Backend:
    return cast(Backend, import_module(f"tracemill.storage.{_BACKENDS[scheme]}"))


def stat(location: str) -> Stat | None:
    """Returns the size and stamp of a file, or None if there is no such file."""
    return backend(location).stat(location)


def open_read(location: str) -> BinaryIO:
    return backend(location).open_read(location)


def read_bytes(location: str) -> bytes:
    with open_read(location) as file:
        return file.read()


def polars_options(location: str) -> dict[str, Any]:
    """Returns the keyword arguments with which `polars.scan_parquet` reaches the location."""
    return backend(location).polars_options(location)

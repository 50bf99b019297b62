"""Files by location: a local path, or a URL that a backend module serves."""

import os
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, BinaryIO, NamedTuple, Protocol, cast

from tracemill.errors import UsageError

_BACKENDS = {"": "local", "s3": "s3"}


class Stat(NamedTuple):
    size: int
    # Differs whenever the content may differ. Empty when that cannot be promised yet.
    stamp: str


class Backend(Protocol):
    def stat(self, location: str) -> Stat | None:
        """None if there is no such file."""

    def walk(
        self, folder: str, prune: Callable[[str, set[str]], bool], ignores: Callable[[str], bool] = ...
    ) -> Iterator[tuple[str, Stat]]:
        """Relative paths of the files below `folder`, less each folder for which `prune(location, names)` holds.

        A file or folder whose relative path `ignores` accepts is not touched.
        """

    def is_folder(self, location: str) -> bool: ...

    def open_read(self, location: str) -> BinaryIO:
        """A seekable binary file."""

    def move_in(self, local_path: str, location: str) -> None:
        """Make a finished local file appear at `location` in one step, and remove the local one."""

    def polars_options(self, location: str) -> dict[str, Any]: ...


def is_remote(location: str) -> bool:
    return "://" in location


def absolute(location: str) -> str:
    return location.rstrip("/") if is_remote(location) else os.path.abspath(os.path.expanduser(location))


def backend(location: str) -> Backend:
    scheme = location.partition("://")[0] if is_remote(location) else ""
    if scheme not in _BACKENDS:
        raise UsageError(f"{location}: {scheme}:// is not supported. Use a local path or s3://")
    return cast(Backend, import_module(f"tracemill.storage.{_BACKENDS[scheme]}"))


def stat(location: str) -> Stat | None:
    return backend(location).stat(location)


def open_read(location: str) -> BinaryIO:
    return backend(location).open_read(location)


def read_bytes(location: str) -> bytes:
    with open_read(location) as file:
        return file.read()


def polars_options(location: str) -> dict[str, Any]:
    """The keyword arguments with which `polars.scan_parquet` reaches this location."""
    return backend(location).polars_options(location)

"""Serves local paths as a storage backend. `storage.Backend` says what each function does."""

import os
import time
from collections.abc import Callable, Iterator
from operator import attrgetter
from stat import S_ISREG
from typing import Any, BinaryIO

from tracemill.storage import Stat


def stat(location: str) -> Stat | None:
    try:
        found = os.stat(location)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not S_ISREG(found.st_mode):
        return None
    # A second write within one tick of the file system's clock would leave the times as they are.
    # Times in whole seconds show a coarse clock.
    tick = 50_000_000 if found.st_ctime_ns % 1_000_000_000 else 2_000_000_000
    settled = time.time_ns() - found.st_ctime_ns > tick
    return Stat(found.st_size, f"{found.st_ino}:{found.st_mtime_ns}:{found.st_ctime_ns}" if settled else "")


def walk(
    folder: str, prune: Callable[[str, set[str]], bool], ignores: Callable[[str], bool] = lambda _: False
) -> Iterator[tuple[str, Stat]]:
    """Yields the files below a folder.

    It follows links, but enters each folder once, by its own path where it has one.
    """
    seen: set[str] = set()
    # Folders still to enter, with their real paths. Those reached through a link wait until all others are done.
    pending, linked = [("", os.path.realpath(folder))], list[tuple[str, str]]()
    top = folder.rstrip("/")
    while pending or linked:
        relative, real = (pending or linked).pop()
        here = f"{top}/{relative}"
        if real in seen:
            continue
        seen.add(real)
        entries = sorted(os.scandir(here), key=attrgetter("name"))
        if prune(here.rstrip("/"), {entry.name for entry in entries}):
            continue
        for entry in entries:
            if ignores(relative + entry.name) or (entry.is_symlink() and not os.path.exists(entry.path)):
                continue
            if entry.is_dir() and entry.is_symlink():
                linked.append((f"{relative}{entry.name}/", os.path.realpath(entry.path)))
            elif entry.is_dir():
                pending.append((f"{relative}{entry.name}/", os.path.join(real, entry.name)))
            elif found := stat(entry.path):
                yield relative + entry.name, found


def is_folder(location: str) -> bool:
    return os.path.isdir(location)


def is_finder_file(path: str) -> bool:
    """Tells whether macOS left this file: a folder's view settings, or the attributes of another file."""
    name = os.path.basename(path)
    return name == ".DS_Store" or name.startswith("._")


def is_empty(folder: str) -> bool:
    """Tells whether a folder looks empty to its user."""
    return all(map(is_finder_file, os.listdir(folder)))


def open_read(location: str) -> BinaryIO:
    return open(location, "rb")


def move_in(local_path: str, location: str) -> None:
    os.replace(local_path, location)


def polars_options(location: str) -> dict[str, Any]:
    return {}

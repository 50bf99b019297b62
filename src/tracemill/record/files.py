"""Writes that survive kills, and the lock that lets threads and processes share a folder."""

import json
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

LOCK_FILE = ".coordinator/recorder.lock"

# Reentrant, so that a signal handler may record or close in the middle of a write.
one_thread = threading.RLock()
_lock_descriptors: dict[Path, int] = {}

if sys.platform == "win32":
    import errno
    import msvcrt

    def _wait_for_lock(descriptor: int) -> None:
        while True:
            try:
                return msvcrt.locking(descriptor, msvcrt.LK_LOCK, 1)
            except OSError as error:
                if error.errno != errno.EDEADLOCK:
                    raise

else:
    import fcntl

    def _wait_for_lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX)

    # A child forked in the middle of a write would inherit the locks and never free them.
    os.register_at_fork(
        before=one_thread.acquire, after_in_parent=one_thread.release, after_in_child=one_thread.release
    )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep every other recorder of the folder waiting. The system frees the lock when its holder dies."""
    with one_thread:
        if folder in _lock_descriptors:
            # The interrupted call may still have been waiting. A second flock of one descriptor does no harm.
            if sys.platform != "win32":
                _wait_for_lock(_lock_descriptors[folder])
            yield
            return
        with open(folder / LOCK_FILE, "ab", buffering=0) as file:
            try:
                _lock_descriptors[folder] = file.fileno()
                _wait_for_lock(file.fileno())
                yield
            finally:
                _lock_descriptors.pop(folder, None)


def json_lines(records: Iterable[dict[str, Any]]) -> bytes:
    """ASCII only: Arbor's reader breaks lines at U+2028, and fails on a line torn inside a character."""
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def append_lines(path: Path, lines: bytes) -> None:
    """A torn last line is ended first, so that it spoils nothing but itself. The folder must be locked."""
    with open(path, "a+b") as file:
        if size := file.seek(0, os.SEEK_END):
            file.seek(size - 1)
            if file.read(1) != b"\n":
                file.write(b"\n")
        file.write(lines)


def replace(path: Path, content: bytes, folder: Path) -> None:
    """Readers see the old content or the new. `folder` must be locked."""
    draft = (folder / LOCK_FILE).with_name(f"{path.name}.tmp")
    draft.write_bytes(content)
    draft.replace(path)

"""Writes a recorder's files so that they survive kills, and lets threads and processes share their folder."""

import json
import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from tracemill.storage.file_lock import lock_file

LOCK_FILE = ".coordinator/recorder.lock"

_PACKED_NAME = re.compile(r"\w+-(\d+)\.msgpack(\.\w+)?")

# Reentrant, so that a signal handler may record or close in the middle of a write.
_thread_lock = threading.RLock()
# The descriptor of each file whose lock this process holds or is waiting for.
_lock_descriptors: dict[Path, int] = {}
# By process id, folder and kind: the file that only this process writes, and its size after the last whole record.
_own_files: dict[tuple[int, Path, str], tuple[Path, int]] = {}

# A child forked in the middle of a write would inherit the locks and never free them.
os.register_at_fork(
    before=_thread_lock.acquire, after_in_parent=_thread_lock.release, after_in_child=_thread_lock.release
)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Locks a file, which it creates if need be. Every other recorder that wants it waits until the block ends."""
    with _thread_lock:
        if path in _lock_descriptors:
            # A signal handler has interrupted a call, which may still have been waiting for the lock.
            lock_file(_lock_descriptors[path], wait=True)
            yield
            return
        with open(path, "ab", buffering=0) as file:
            try:
                _lock_descriptors[path] = file.fileno()
                lock_file(file.fileno(), wait=True)
                yield
            finally:
                _lock_descriptors.pop(path, None)


def json_lines(records: Iterable[dict[str, Any]]) -> bytes:
    """Encodes records in ASCII. Arbor's reader breaks lines at U+2028, and fails on a line torn inside a character."""
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def append_lines(path: Path, lines: bytes) -> None:
    """Appends lines in a locked folder. A torn last line is ended first, so that it spoils nothing but itself."""
    with open(path, "a+b") as file:
        if size := file.seek(0, os.SEEK_END):
            file.seek(size - 1)
            if file.read(1) != b"\n":
                file.write(b"\n")
        file.write(lines)


def replace_file(path: Path, content: bytes, folder: Path) -> None:
    """Replaces a file below a locked folder, so that readers see either the old content or the new."""
    draft = (folder / LOCK_FILE).with_name(f"{path.name}.tmp")
    draft.write_bytes(content)
    draft.replace(path)


def append_packed(folder: Path, kind: str, packed: bytes) -> None:
    """Appends a msgpack record to this process's own file of that kind.

    Msgpack has no separators, so nothing may follow a torn record. After one, a new file is begun.
    """
    with _thread_lock:
        owner = os.getpid(), folder, kind
        # Until the write has succeeded the file belongs to nobody, so that a failure leads to a new one.
        path, size = _own_files.pop(owner, (None, 0))
        if path is None or not path.exists() or path.stat().st_size != size:
            path, size = _new_packed_file(folder, kind), 0
        with open(path, "ab") as file:
            file.write(packed)
        _own_files[owner] = path, size + len(packed)


def _new_packed_file(folder: Path, kind: str) -> Path:
    """Creates the file with the next free number. Another process may be after the same one."""
    names = (name for name in os.listdir(folder) if name.startswith(kind))
    taken = (int(found[1]) for found in map(_PACKED_NAME.fullmatch, names) if found)
    numbers = count(max(taken, default=0) + 1)
    while True:
        path = folder / f"{kind}-{next(numbers):05d}.msgpack"
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            return path

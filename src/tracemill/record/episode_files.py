"""Append packed records. Msgpack has no separators, so nothing may ever follow a torn record in its file."""

import os
import re
from contextlib import suppress
from itertools import count
from pathlib import Path

from tracemill.record.files import one_thread

_NAME = re.compile(r"\w+-(\d+)\.msgpack(\.\w+)?")

# By process id, folder and kind: the file that only this process writes, and its size after the last whole record.
_own_files: dict[tuple[int, Path, str], tuple[Path, int]] = {}


def append_packed(folder: Path, kind: str, packed: bytes) -> None:
    with one_thread:
        owner = os.getpid(), folder, kind
        # Until the write has succeeded the file belongs to nobody, so that a failure leads to a new one.
        path, size = _own_files.pop(owner, (None, 0))
        if path is None or not path.exists() or path.stat().st_size != size:
            path, size = _new_file(folder, kind), 0
        with open(path, "ab") as file:
            file.write(packed)
        _own_files[owner] = path, size + len(packed)


def _new_file(folder: Path, kind: str) -> Path:
    names = (name for name in os.listdir(folder) if name.startswith(kind))
    taken = (int(found[1]) for found in map(_NAME.fullmatch, names) if found)
    numbers = count(max(taken, default=0) + 1)
    while True:
        path = folder / f"{kind}-{next(numbers):05d}.msgpack"
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            return path

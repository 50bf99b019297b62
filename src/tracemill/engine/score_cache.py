"""Scores by content and version of the code. They may be paid for, so each is written as soon as it is known.

Unlike the results of tasks, they outlast a failed build, a build without `--score` and an upgrade.
"""

import os
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from tracemill import storage
from tracemill.folder.manifest import CACHE_FOLDER
from tracemill.storage.blobs import BlobStore

SCORES_FOLDER = f"{CACHE_FOLDER}/scores"
Score = float | bool | None

_decode = msgspec.json.Decoder(tuple[str, Score]).decode


def new_file(folder: str, version: str) -> str:
    """Names sort by time, so that a score from `--fresh` wins over the one before it."""
    return f"{folder}/{version}-{time.time_ns()}-{uuid.uuid4().hex}.jsonl"


def known_scores(folders: Sequence[str], version: str) -> dict[str, Score]:
    files = {
        name: f"{folder}/{name}"
        for folder in folders
        if storage.backend(folder).is_folder(folder)
        for name, _ in storage.backend(folder).walk(folder, lambda *_: False)
        if name.startswith(f"{version}-")
    }
    known: dict[str, Score] = {}
    for line in (line for name in sorted(files) for line in storage.read_bytes(files[name]).splitlines()):
        with suppress(msgspec.DecodeError):
            known.update([_decode(line)])
    return known


class ScoreFile:
    """For the threads of one task."""

    def __init__(self, location: str, store: BlobStore) -> None:
        self._location, self._store, self._lock = location, store, threading.Lock()
        self._lines: list[bytes] = []
        self._written = 0

    def add(self, content_id: str, score: Score) -> None:
        self._lines.append(msgspec.json.encode((content_id, score)) + b"\n")
        with self._lock:
            if (count := len(self._lines)) > self._written:
                self._write(count)
                self._written = count

    def _write(self, count: int) -> None:
        """An object on S3 cannot be appended to."""
        if storage.is_remote(self._location):
            with open(path := self._store.scratch_path(), "wb") as file:
                file.writelines(self._lines[:count])
            storage.backend(self._location).move_in(path, self._location)
            return
        os.makedirs(os.path.dirname(self._location), exist_ok=True)
        with open(self._location, "ab") as file:
            file.writelines(self._lines[self._written : count])

"""Stores the results of `--score` hooks. They may be paid for, so each is written as soon as it is known.

Unlike the results of tasks, they outlast a failed build, a build without `--score` and an upgrade, and none is ever
deleted. A file is named `VERSION-TIME-ID.jsonl`. A line is either `[key, score]` or `{path: digest}`, for the files
beside the hook that the scores depend on. In the files of 0.2.0, the key is the `content_id` and there are no digests.
"""

import os
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from tracemill import storage
from tracemill.folder.manifest import CACHE_FOLDER
from tracemill.options.hooks.program import WRITTEN, FileCheck
from tracemill.storage.blobs import BlobStore

SCORES_FOLDER = f"{CACHE_FOLDER}/scores"
Score = float | bool | None

_decode = msgspec.json.Decoder(tuple[str, Score] | dict[str, str]).decode


class StoredScores(NamedTuple):
    """Scores by their keys."""

    scores: dict[str, Score]
    # The files that they depend on, with their digests.
    hook_files: dict[str, str]


def new_file(folder: str, version: str, mark: str = "") -> str:
    """Returns a new file's location. Names sort by time, so that a score from `--fresh` wins over the one before."""
    return f"{folder}/{version}-{time.time_ns()}-{mark or uuid.uuid4().hex}.jsonl"


def score_files(folders: Sequence[str]) -> dict[str, str]:
    """Returns the location of each file of scores, by its name."""
    return {
        name: f"{folder}/{name}"
        for folder in folders
        if storage.backend(folder).is_folder(folder)
        for name, _ in storage.backend(folder).walk(folder, lambda *_: False)
    }


def stored_scores(folders: Sequence[str], version: str, hook_folder: str) -> StoredScores:
    """Returns the scores of this version whose hook's files are as they were."""
    files = score_files(folders)
    parts = [_read_file(files[name], hook_folder) for name in sorted(files) if name.startswith(f"{version}-")]
    # A file that any call wrote is the hook's output, though the calls of another worker only read it.
    written = {path for part in parts for path, digest in part.hook_files.items() if digest == WRITTEN}
    found, check = StoredScores({}, {}), FileCheck()
    for part in parts:
        read = {path: digest for path, digest in part.hook_files.items() if path not in written}
        if check.unchanged(read):
            found.scores.update(part.scores)
            found.hook_files.update(read)
    return found


def _read_file(location: str, hook_folder: str) -> StoredScores:
    found = StoredScores({}, {})
    for line in storage.read_bytes(location).splitlines():
        # A killed build may have cut the last line off.
        with suppress(msgspec.DecodeError):
            entry = _decode(line)
            if isinstance(entry, dict):
                found.hook_files.update({os.path.join(hook_folder, path): digest for path, digest in entry.items()})
            elif entry[1] is not None:
                found.scores[entry[0]] = entry[1]
    return found


class ScoreFile:
    """A new file of scores, to which all threads of one task add. `file_log` is the hook's, and grows as it runs."""

    def __init__(self, location: str, store: BlobStore, hook_folder: str, file_log: list[tuple[str, str]]) -> None:
        self._location, self._store = location, store
        self._hook_folder, self._file_log = hook_folder, file_log
        self._adding, self._writing = threading.Lock(), threading.Lock()
        self._lines: list[bytes] = []
        self._files_listed = self._written = 0

    def add(self, scores: dict[str, Score]) -> None:
        """Stores these scores before it returns. A `None` is not stored, so the next build asks again."""
        with self._adding:
            # The files come first, so that no score is stored without them. Relative paths let a project move.
            if used := self._file_log[self._files_listed :]:
                self._files_listed += len(used)
                files = {os.path.relpath(path, self._hook_folder): digest for path, digest in used}
                self._lines.append(msgspec.json.encode(files) + b"\n")
            self._lines += [msgspec.json.encode(entry) + b"\n" for entry in scores.items() if entry[1] is not None]
        with self._writing:
            if (count := len(self._lines)) > self._written:
                self._write(count)
                self._written = count

    def _write(self, count: int) -> None:
        """Brings the file up to `count` lines. An object on S3 cannot be appended to, so it is written anew."""
        if storage.is_remote(self._location):
            with open(path := self._store.scratch_path(), "wb") as file:
                file.writelines(self._lines[:count])
            storage.backend(self._location).move_in(path, self._location)
            return
        os.makedirs(os.path.dirname(self._location), exist_ok=True)
        with open(self._location, "ab") as file:
            file.writelines(self._lines[self._written : count])

"""Defines what a built folder remembers for the next build. It is a cache: what does not check out is dropped."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from tracemill import storage
from tracemill.engine.tasks import Result
from tracemill.folder.manifest import CACHE_FOLDER
from tracemill.options.building import Options
from tracemill.options.parsing import Stage
from tracemill.options.plugins import adapter_entry_points
from tracemill.storage.blobs import sha256_of

STATE_PATH = f"{CACHE_FOLDER}/state.json"


class Piece(msgspec.Struct, array_like=True):
    """A stretch of whole records in a large file, which one task parses."""

    start: int
    size: int
    records: int
    digest: str


class Survey(msgspec.Struct, array_like=True):
    """What was found out about a source file. It holds while the file's `fingerprint` stays the same."""

    fingerprint: str
    format: str | None
    kind: str | None
    plain: bool
    digest: str = ""
    pieces: list[Piece] = []
    details: str = ""


class Place(NamedTuple):
    """Where a log lay: its file, or else the built folder that held its rows and the path that it had there."""

    location: str
    stored_as: str = ""


class State(msgspec.Struct):
    """The content of `state.json`."""

    code: str = ""
    # Of the options and of every source file's size and times. Empty if a file was too fresh to vouch for.
    signature: str = ""
    looked_for: dict[str, tuple[int, str] | None] = {}
    surveys: dict[str, Survey] = {}
    results: dict[str, Result] = {}
    # The files that its hooks depended on, with their digests.
    hook_files: dict[str, str] = {}
    # For each file of the folder: its hash, and a mark that changes when it is written to.
    files: dict[str, tuple[str, str]] = {}
    # By the paths of the manifest's `inputs`, which hold nothing absolute.
    places: dict[str, Place] = {}
    # The sources as they were given, and the working folder, so that the viewer can spell the build's command.
    sources: list[str] = []
    working_folder: str = ""

    def without_work(self) -> "State":
        """Returns what still holds for other code."""
        return State(places=self.places, sources=self.sources, working_folder=self.working_folder)


def load_state(folder: str) -> State:
    """Reads a folder's state. The work in it is dropped if other code did it, or if it names outside files."""
    try:
        state = msgspec.json.decode(storage.read_bytes(f"{folder}/{STATE_PATH}"), type=State)
    except (OSError, msgspec.DecodeError, ValueError):
        return State()
    inside = all(not path.startswith("/") and ".." not in path.split("/") for path in state.files)
    return state if state.code == code_version() and inside else state.without_work()


def journal_line(key: str, result: Result) -> bytes:
    """Encodes a result for the journal. The line break comes first, so a cut line cannot spoil the next."""
    return b"\n" + msgspec.json.encode((code_version(), key, result))


def read_journal(journal: bytes) -> dict[str, Result]:
    """Returns the results that this code left in the journal of an interrupted build."""
    results = {}
    for line in journal.split(b"\n"):
        with suppress(msgspec.DecodeError, ValueError):
            code, key, result = msgspec.json.decode(line, type=tuple[str, str, Result])
            if code == code_version():
                results[key] = result
    return results


def relocated(results: Mapping[str, Result], locations: Mapping[str, str]) -> dict[str, Result]:
    """Points the results' files at `locations`, which maps hashes to places. Drops each result that lacks a file."""
    found = {}
    for key, result in results.items():
        if all(blob.sha256 in locations for blob in result.files.values()):
            files = {
                name: msgspec.structs.replace(blob, location=locations[blob.sha256])
                for name, blob in result.files.items()
            }
            found[key] = Result(files, result.metadata, result.hook_files)
    return found


def options_key(options: Options, stage: Stage) -> object:
    """Returns what a task's key must hold of the options: those of its stage, their files and their hooks."""
    # A hook's version says whether a change to its file counts.
    hooks = {hook.file for hook in (*options.transform, *options.score)}
    named = (storage.absolute(path) for path in options.paths(stage) if path not in hooks)
    files = [path for path in named if storage.stat(path)]
    return options.recorded(stage), list(map(sha256_of, files)), options.hook_versions(stage)


@cache
def code_version() -> str:
    """Returns a hash of all code that shapes the output: ours, that of adapter plug-ins, and key libraries."""
    digest = xxhash.xxh3_128(sys.version.encode())
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    for entry in adapter_entry_points():
        digest.update(f"{entry.value} {entry.dist and entry.dist.version}".encode())
        if (spec := find_spec(entry.module.partition(".")[0])) and spec.origin:
            home = Path(spec.origin)
            files += sorted(home.parent.rglob("*.py")) if home.name == "__init__.py" else [home]
    for file in files:
        digest.update(file.read_bytes())
    for package in ("pyarrow", "polars", "numpy", "msgspec"):
        digest.update(version(package).encode())
    return digest.hexdigest()

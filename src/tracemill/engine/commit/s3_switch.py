"""Replaces a dataset on S3, where only single objects change in one step.

The new files first lie in the cache folder, under their hashes. One write of a manifest that points there switches
readers to them. What remains to be done is in that manifest too, so any later build can finish it.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import TypeVar

import msgspec

from tracemill import storage
from tracemill.engine.commit.workspace import EDITABLE, kept_name, kept_warning
from tracemill.engine.state import STATE_PATH, State, code_version
from tracemill.errors import TracemillError
from tracemill.folder import manifest
from tracemill.folder.manifest import CACHE_FOLDER, Manifest, Pending
from tracemill.storage import s3
from tracemill.storage.blobs import Blob, sha256_of

T = TypeVar("T")

_REQUESTS_AT_ONCE = 16


def in_parallel(request: Callable[[T], None], items: Iterable[T]) -> None:
    """Makes the request for each item, several at a time."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        list(threads.map(request, items))


def mark_of(entry: s3.Entry) -> str:
    """Returns a text that changes when the object is written to."""
    return f"{entry.size}:{entry.modified}"


def keep_user_files(
    out: str, present: Mapping[str, s3.Entry], ours: Mapping[str, str], new: Mapping[str, Blob]
) -> list[str]:
    """Copies aside what a user wrote under a name that the build needs. Returns a warning for each file."""
    warnings = []
    for path in sorted(present.keys() & new.keys()):
        location = f"{out}/{path}"
        if path not in ours or (path in EDITABLE and sha256_of(location) != ours[path]):
            free = next(name for number in count(1) if (name := kept_name(path, number)) not in present)
            s3.copy(location, f"{out}/{free}", present[path].size)
            warnings.append(kept_warning(path, free))
    return warnings


def gather(out: str, present: Mapping[str, s3.Entry], blobs: Iterable[Blob]) -> None:
    """Puts each blob into the cache folder. A reused one may lie under a name that is about to change."""
    elsewhere = {}
    for blob in blobs:
        path = blob.location.removeprefix(f"{out}/")
        if path not in present or present[path].size != blob.size:
            raise TracemillError(f"{blob.location} was removed or changed during the build. Run it again.")
        if path != f"{CACHE_FOLDER}/{blob.sha256}":
            elsewhere[blob.sha256] = blob
    in_parallel(
        lambda blob: s3.copy(blob.location, f"{out}/{CACHE_FOLDER}/{blob.sha256}", blob.size), elsewhere.values()
    )


def begin(out: str, final: Manifest, pending: Pending) -> Manifest:
    """Commits the build by writing a manifest that points into the cache folder. Returns that manifest."""
    interim: Manifest = {**final, "pending": msgspec.to_builtins(pending)}
    s3.write_bytes(f"{out}/{manifest.NAME}", manifest.encode_manifest(interim))
    return interim


def can_finish(out: str, interim: Manifest) -> bool:
    """Returns whether the cache folder still holds all that the switch needs."""
    pending = manifest.pending_of(interim)
    needed = {interim["files"][path]["sha256"] for path in pending.copy} | {pending.state}
    return needed <= {None, *s3.entries(f"{out}/{CACHE_FOLDER}")}


def finish(out: str, interim: Manifest) -> State:
    """Copies the files to their places, and returns the folder's state. It is safe to repeat from any point."""
    pending, files = manifest.pending_of(interim), manifest.files_of(out, interim)
    in_parallel(lambda path: s3.copy(files[path].location, f"{out}/{path}", files[path].size), pending.copy)
    in_parallel(lambda path: s3.remove(f"{out}/{path}"), pending.remove)
    body = interim.copy()
    body.pop(manifest.PENDING, None)
    final = manifest.encode_manifest(body)
    if pending.state:
        state = msgspec.json.decode(storage.read_bytes(f"{out}/{CACHE_FOLDER}/{pending.state}"), type=State)
        marks = {path: mark_of(entry) for path, entry in s3.entries(out).items()}
        state.files = {path: (digest, marks.get(path, "")) for path, (digest, _) in state.files.items()}
        state.files[manifest.NAME] = "", hashlib.sha256(final).hexdigest()
        s3.write_bytes(f"{out}/{STATE_PATH}", msgspec.json.encode(state))
    else:
        state = State()
        s3.remove(f"{out}/{STATE_PATH}")
    s3.write_bytes(f"{out}/{manifest.NAME}", final)
    return state if state.code == code_version() else state.without_work()

"""Builds in the cache folder of an S3 prefix, and touches the dataset only once every new file is there."""

import json
import uuid
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import msgspec

from tracemill import storage
from tracemill.engine.commit import s3_switch
from tracemill.engine.commit.s3_lease import LEASES, Lease
from tracemill.engine.commit.workspace import cache_files
from tracemill.engine.score_cache import SCORES_FOLDER
from tracemill.engine.state import STATE_PATH, State, journal_line, load_state, read_journal, relocated
from tracemill.engine.tasks import Result
from tracemill.errors import TracemillError
from tracemill.folder import manifest
from tracemill.folder.manifest import CACHE_FOLDER, Pending
from tracemill.model.ids import stable_id
from tracemill.storage import s3
from tracemill.storage.blobs import Blob, BlobStore, sha256_of
from tracemill.storage.s3 import endpoint

_JOURNAL = f"{CACHE_FOLDER}/journal-"


@contextmanager
def open_s3_workspace(out: str) -> Iterator["S3Workspace"]:
    """Takes the prefix's lease, and yields its workspace."""
    out = storage.absolute(out)
    _check_replaceable(out)
    with Lease(out) as lease, closing(S3Workspace(out, lease)) as workspace:
        yield workspace


def _check_replaceable(out: str) -> None:
    """Refuses a prefix whose objects are not a build's."""
    if manifest.is_built(out):
        return
    if any(not path.startswith(f"{CACHE_FOLDER}/") for path in s3.entries(out)):
        raise TracemillError(f"{out} holds files and was not built by tracemill. Give -o a new or empty prefix.")
    if s3.stat(out):
        raise TracemillError(f"{out} is a file. Give -o a prefix.")


class S3Workspace:
    """A `Workspace` on S3. Opening it finishes the switch of an interrupted build."""

    def __init__(self, out: str, lease: Lease) -> None:
        self._out, self._lease = out, lease
        self.store = BlobStore(f"{out}/{CACHE_FOLDER}", stable_id(endpoint(), out))
        self.store.clear_scratch()
        current = manifest.read_manifest(out) if manifest.is_built(out) else {"files": {}}
        # The hash of each file that an earlier build wrote.
        self._ours = {path: entry["sha256"] for path, entry in current["files"].items()}
        if manifest.PENDING not in current:
            self.state = load_state(out)
        elif s3_switch.can_finish(out, current):
            self.state = s3_switch.finish(out, current)
        else:
            self._ours |= dict.fromkeys(manifest.pending_of(current).remove, "")
            self.state = State()
        self.warnings: list[str] = []
        self.score_folders = [f"{out}/{SCORES_FOLDER}"]
        self._present = s3.entries(out)
        self._finished = False
        self._unwritten: deque[bytes] = deque()
        self._journal_writer = ThreadPoolExecutor(1)

    def is_intact(self) -> bool:
        return bool(self.state.files) and all(self._is_as_left(path) for path in self.state.files)

    def known_results(self) -> dict[str, Result]:
        results = dict(self.state.results)
        for path in self._present:
            if path.startswith(_JOURNAL):
                results |= read_journal(storage.read_bytes(f"{self._out}/{path}"))
        locations = {}
        for blob in (blob for result in results.values() for blob in result.files.values()):
            path = f"{CACHE_FOLDER}/{blob.sha256}"
            if path not in self.state.files and path in self._present and self._present[path].size == blob.size:
                locations[blob.sha256] = f"{self._out}/{path}"
        for path, (digest, _) in self.state.files.items():
            if digest and self._is_as_left(path):
                locations[digest] = f"{self._out}/{path}"
        return relocated(results, locations)

    def remember(self, key: str, result: Result) -> None:
        self._unwritten.append(journal_line(key, result))
        self._journal_writer.submit(self._write_journal)

    def restrict(self, bits: int) -> None:
        """Does nothing, since the bucket's policy decides who may read."""

    def commit(self, files: Mapping[str, Blob], manifest_bytes: bytes, state: State | None) -> None:
        out = self._out
        self._journal_writer.shutdown()
        self._lease.confirm()
        _check_replaceable(out)
        present, cached = s3.entries(out), cache_files(files, state)
        moving = {path: blob for path, blob in files.items() if blob.location != f"{out}/{path}"}
        s3_switch.gather(out, present, [*moving.values(), *cached.values()])
        self.warnings += s3_switch.keep_user_files(out, present, self._ours, moving)
        pending = Pending(copy=sorted(moving), remove=sorted(self._ours.keys() - files.keys()))
        if state is not None:
            state.files = {path: (blob.sha256, "") for path, blob in {**files, **cached}.items()}
            state.results = relocated(state.results, {digest: "" for digest, _ in state.files.values()})
            pending.state = self.store.put_bytes(msgspec.json.encode(state)).sha256
        self._lease.confirm()
        # Until the switch is through, the manifest may point at any blob.
        self._finished = False
        interim = s3_switch.begin(out, json.loads(manifest_bytes), pending)
        self.state = s3_switch.finish(out, interim)
        self._finished = True

    def discard(self) -> None:
        self._finished = True

    def close(self) -> None:
        """Removes the objects that no later build needs, if this one finished."""
        self._journal_writer.shutdown()
        self.store.clear_scratch()
        # What cannot be removed now goes with the next build.
        with suppress(TracemillError):
            if self._finished:
                self._lease.confirm()
                held = (f"{CACHE_FOLDER}/{name}" for name in s3.entries(self.store.folder))
                needed = {STATE_PATH, *self.state.files}
                spare = [path for path in held if path not in needed and not path.startswith((LEASES, SCORES_FOLDER))]
                s3_switch.in_parallel(lambda path: s3.remove(f"{self._out}/{path}"), spare)

    def _is_as_left(self, path: str) -> bool:
        """Returns whether this file is unchanged since the last build."""
        if path not in self._present:
            return False
        # The manifest is written after the state, which therefore cannot know its time.
        mark = sha256_of(f"{self._out}/{path}") if path == manifest.NAME else s3_switch.mark_of(self._present[path])
        return mark == self.state.files[path][1]

    def _write_journal(self) -> None:
        """Writes the results that came since the last call to a new object, as S3 cannot append."""
        if lines := [self._unwritten.popleft() for _ in range(len(self._unwritten))]:
            s3.write_bytes(f"{self._out}/{_JOURNAL}{uuid.uuid4().hex}", b"".join(lines))

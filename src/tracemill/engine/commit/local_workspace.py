"""Builds in a hidden folder beside the output, and then swaps that in. A finished folder is never changed."""

import errno
import os
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import msgspec

from tracemill.engine.commit import swap
from tracemill.engine.commit.workspace import EDITABLE, cache_files, close_to, kept_name, kept_warning
from tracemill.engine.score_cache import SCORES_FOLDER
from tracemill.engine.state import STATE_PATH, State, journal_line, load_state, read_journal, relocated
from tracemill.engine.tasks import Result
from tracemill.errors import TracemillError, UsageError
from tracemill.folder import manifest
from tracemill.model.escaping import NOT_UTF8
from tracemill.storage import local
from tracemill.storage.blobs import Blob, BlobStore, sha256_of
from tracemill.storage.file_lock import lock_file


@contextmanager
def open_local_workspace(out: str) -> Iterator["LocalWorkspace"]:
    """Locks the output folder, and yields its workspace."""
    target = Path(os.path.realpath(os.path.expanduser(out)))
    _check_replaceable(target, out)
    work = target.with_name(f".{target.name}{manifest.CACHE_FOLDER}")
    with _locked(work, out):
        workspace = LocalWorkspace(target, work)
        try:
            yield workspace
        except OSError as error:
            # A failed write names no file, and it is the output's disk that the user must look at.
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                error.filename = out
            raise
        finally:
            workspace.close()


class LocalWorkspace:
    """A `Workspace` in the folder `work`, which lies on the same file system as the output."""

    def __init__(self, target: Path, work: Path) -> None:
        self._target, self._work, self._closed_bits = target, work, 0
        self._stage, self._aside, self._journal = work / "stage", work / "old", work / "journal"
        self.store = BlobStore(str(work / "blobs"))
        self._clean_up_swap()
        (work / "blobs").mkdir(exist_ok=True)
        self.state = load_state(str(target))
        self.warnings: list[str] = []
        self.score_folders = [str(work / "scores"), str(target / SCORES_FOLDER)]
        self._old_files = self._files_of_last_build()
        self._finished = False
        # Files are flushed to disk as they arrive, so that the commit need not wait for them.
        self._flusher = ThreadPoolExecutor(1)
        self._flushes: dict[str, Future[None]] = {}

    def is_intact(self) -> bool:
        try:
            marks_hold = all(_mark(self._target / path) == mark for path, (_, mark) in self.state.files.items())
        except OSError:
            return False
        return bool(self.state.files) and marks_hold

    def known_results(self) -> dict[str, Result]:
        locations = {}
        for path, (digest, mark) in self.state.files.items():
            location = str(self._target / path)
            with suppress(OSError):
                if digest and (_mark(location) == mark or sha256_of(location) == digest):
                    locations[digest] = location
        results = self.state.results | read_journal(self._journal.read_bytes() if self._journal.exists() else b"")
        for entry in os.scandir(self.store.folder):
            if entry.name not in locations and sha256_of(entry.path) == entry.name:
                locations[entry.name] = entry.path
        return relocated(results, locations)

    def remember(self, key: str, result: Result) -> None:
        with open(self._journal, "ab") as journal:
            journal.write(journal_line(key, result))
        for blob in result.files.values():
            self._flushes[blob.location] = self._flusher.submit(swap.sync, blob.location)

    def restrict(self, bits: int) -> None:
        self._closed_bits = bits
        # The work may hold the rows of the last build, and is no more open than that.
        close_to(self._work, bits | (~self._target.stat().st_mode & 0o077 if self._target.exists() else 0))

    def commit(self, files: Mapping[str, Blob], manifest_bytes: bytes, state: State | None) -> None:
        _check_replaceable(self._target, str(self._target))
        placed = {**files, **cache_files(files, state)}
        self._stage_files(placed)
        self._write(manifest.NAME, manifest_bytes)
        if state is not None:
            self._stage_cache(state, placed)
        if self._target.exists():
            shutil.copymode(self._target, self._stage)
            self.warnings += _carry_over_user_files(self._target, self._stage, self._old_files)
        close_to(self._stage, self._closed_bits)
        for folder, _, _ in os.walk(self._stage):
            swap.sync(folder)
        self._swap_in()
        _remove_folder(Path(self.score_folders[0]))

    def discard(self) -> None:
        self._finished = True

    def close(self) -> None:
        """Removes the work, unless the next build can resume from it."""
        self._flusher.shutdown(cancel_futures=True)
        with suppress(OSError):
            self._clean_up_swap()
            if self._finished or not self._journal.exists():
                self._journal.unlink(missing_ok=True)
                shutil.rmtree(self.store.folder)

    def _files_of_last_build(self) -> dict[str, Blob]:
        folder = str(self._target)
        return manifest.files_of(folder, manifest.read_manifest(folder)) if manifest.is_built(folder) else {}

    def _stage_files(self, files: Mapping[str, Blob]) -> None:
        """Links or copies the files into the new folder, and waits until they are on the disk."""
        self._stage.mkdir()
        for folder in dict.fromkeys((self._stage / path).parent for path in files):
            folder.mkdir(parents=True, exist_ok=True)
        used = set()
        for path, blob in files.items():
            location, staged = blob.location, self._stage / path
            # Two paths with the same content must not be one file, or editing one would change the other.
            if location in used or not _try_link(location, staged):
                shutil.copyfile(location, staged)
                swap.sync(str(staged))
            elif location in self._flushes:
                self._flushes[location].result()
            elif location.startswith(self.store.folder):
                swap.sync(str(staged))
            used.add(location)

    def _stage_cache(self, state: State, files: Mapping[str, Blob]) -> None:
        """Writes the state and all stored scores into the new folder."""
        state.files = {path: (blob.sha256, _mark(self._stage / path)) for path, blob in files.items()}
        state.files[manifest.NAME] = "", _mark(self._stage / manifest.NAME)
        state.results = relocated(state.results, {blob.sha256: "" for blob in files.values()})
        self._write(STATE_PATH, msgspec.json.encode(state))
        for folder in self.score_folders:
            for file in Path(folder).glob("*"):
                self._write(f"{SCORES_FOLDER}/{file.name}", file.read_bytes())

    def _swap_in(self) -> None:
        """Puts the new folder in the place of the output."""
        runs_inside_output = False
        with suppress(OSError):
            runs_inside_output = any(map(self._target.samefile, (Path.cwd(), *Path.cwd().parents)))
        swap.replace_folder(str(self._stage), str(self._target), str(self._aside))
        self._finished = True
        if runs_inside_output:
            # The user's shell holds the old folder, so that one gets the new content and its place back.
            with suppress(OSError):
                close_to(self._stage, self._closed_bits)
                _mirror(self._target, self._stage)
                swap.replace_folder(str(self._stage), str(self._target), str(self._aside))
        swap.sync(str(self._target.parent))

    def _write(self, path: str, data: bytes) -> None:
        (self._stage / path).parent.mkdir(exist_ok=True)
        (self._stage / path).write_bytes(data)
        swap.sync(str(self._stage / path))

    def _clean_up_swap(self) -> None:
        """Restores the output if a swap was interrupted, and removes what a commit leaves behind."""
        swap.put_back(str(self._target), str(self._aside))
        _remove_folder(self._stage)
        if self._aside.exists():
            self._aside.rename(self._stage)
            _remove_folder(self._stage)
        self.store.clear_scratch()


def _check_replaceable(target: Path, out: str) -> None:
    """Refuses an output that cannot be swapped, or whose files are not a build's."""
    if NOT_UTF8.search(str(target)):
        raise UsageError(f"{target} is not valid UTF-8, which Arrow needs of a path. Give -o another folder.")
    if target.exists() and not target.is_dir():
        raise TracemillError(f"{out} is a file. Give -o a folder.")
    if os.path.ismount(target):
        raise TracemillError(f"{out} is a mount point and cannot be replaced. Give -o a folder inside it.")
    if target.exists() and not local.is_empty(str(target)) and not manifest.is_built(str(target)):
        raise TracemillError(f"{out} holds files and was not built by tracemill. Give -o a new or empty folder.")


def _mark(path: Path | str) -> str:
    """Returns a text that changes when the file is written to."""
    found = os.stat(path)
    return f"{found.st_size}:{found.st_mtime_ns}"


def _remove_folder(folder: Path) -> None:
    if not folder.exists():
        return
    try:
        shutil.rmtree(folder)
    except PermissionError:
        # A user's read-only folder was carried over, and this is the copy that stayed behind.
        for inner, _, _ in os.walk(folder):
            os.chmod(inner, 0o700)
        shutil.rmtree(folder)


def _carry_over_user_files(old: Path, new: Path, ours: Mapping[str, Blob]) -> list[str]:
    """Takes the files that a user added or edited from the old folder into the new one.

    `ours` are the files of the last build. Returns a warning for each file that had to take another name.
    """
    warnings = []
    our_folders = {parent.as_posix() for path in ours for parent in Path(path).parents}

    def free_name(target: Path, relative: str) -> Path:
        if not os.path.lexists(target):
            return target
        names = (target.with_name(kept_name(target.name, number)) for number in count(1))
        free = next(
            name for name in names if not (os.path.lexists(name) or os.path.lexists(old / name.relative_to(new)))
        )
        warnings.append(kept_warning(relative, free.name))
        return free

    def visit(folder: Path, twin: Path) -> None:
        for source in sorted(folder.iterdir()):
            relative, target = source.relative_to(old).as_posix(), twin / source.name
            edited = relative in EDITABLE and relative in ours and sha256_of(str(source)) != ours[relative].sha256
            if relative in (manifest.NAME, manifest.CACHE_FOLDER) or (relative in ours and not edited):
                continue
            if source.is_dir() and not source.is_symlink():
                target = target if target.is_dir() else free_name(target, relative)
                existed = target.exists()
                target.mkdir(exist_ok=True)
                visit(source, target)
                if relative in our_folders and not existed and not any(target.iterdir()):
                    target.rmdir()
                elif not existed:
                    shutil.copystat(source, target)
            elif source.is_symlink():
                free_name(target, relative).symlink_to(os.readlink(source))
            elif not _try_link(source, target := free_name(target, relative)):
                shutil.copy2(source, target)

    visit(old, new)
    return warnings


def _mirror(source: Path, twin: Path) -> None:
    """Gives `twin` the content of `source`. The folders that both have stay the same folders."""
    for entry in twin.iterdir():
        if entry.is_symlink() or not entry.is_dir():
            entry.unlink()
        elif not (source / entry.name).is_dir() or (source / entry.name).is_symlink():
            shutil.rmtree(entry)
    for entry in source.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            (twin / entry.name).mkdir(exist_ok=True)
            _mirror(entry, twin / entry.name)
            shutil.copystat(entry, twin / entry.name)
        elif entry.is_symlink() or not _try_link(entry, twin / entry.name):
            shutil.copy2(entry, twin / entry.name, follow_symlinks=False)
    swap.sync(str(twin))


def _try_link(source: str | Path, target: Path) -> bool:
    """Makes a hard link. Returns False if the file system has none, so that the caller must copy."""
    try:
        os.link(source, target)
    except OSError:
        return False
    return True


@contextmanager
def _locked(work: Path, out: str) -> Iterator[None]:
    """Lets one build at a time use the work folder. The system frees the lock when its holder dies.

    It creates the folder, and removes it again if nothing else is left in it.
    """
    path = work / "lock"
    while True:
        work.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:
            continue
        if not lock_file(descriptor, wait=False):
            os.close(descriptor)
            raise TracemillError(f"another build is writing {out}. Wait for it, or give -o another folder.")
        # The last holder removes the file, and a lock on a removed file keeps nobody out.
        if os.fstat(descriptor).st_nlink:
            break
        os.close(descriptor)
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
            work.rmdir()
        os.close(descriptor)

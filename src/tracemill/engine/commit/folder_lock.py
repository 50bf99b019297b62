"""One build at a time per output folder. The system frees the lock when its holder dies."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tracemill.errors import TracemillError
from tracemill.storage.file_lock import lock_file


@contextmanager
def locked(work: Path, out: str) -> Iterator[None]:
    """Creates the work folder, and removes it again if nothing else is left in it."""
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

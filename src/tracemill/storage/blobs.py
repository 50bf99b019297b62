"""Keeps finished files under the hash of their content until a build is committed."""

import glob
import hashlib
import io
import os
import tempfile
import uuid
from contextlib import suppress
from typing import cast

import msgspec

from tracemill import storage


class Blob(msgspec.Struct, frozen=True):
    """A finished file: its checksum, its size in bytes and in rows, and where it lies."""

    sha256: str
    size: int
    rows: int | None
    location: str


class BlobStore(msgspec.Struct, frozen=True):
    """A folder of blobs. Processes and machines may share one, since the same content always gives the same file."""

    folder: str
    # Tells this store's scratch files from those of others, where they share the temporary folder.
    tag: str = ""

    def scratch_path(self) -> str:
        """Returns a new local path to write to before `put`."""
        return f"{self._scratch_prefix()}{uuid.uuid4().hex}.tmp"

    def clear_scratch(self) -> None:
        """Removes what failed and killed tasks left on this machine. No task may be running."""
        for path in glob.glob(f"{glob.escape(self._scratch_prefix())}*.tmp"):
            with suppress(OSError):
                os.remove(path)

    def put(self, path: str, rows: int | None = None) -> Blob:
        """Moves a finished local file into the store."""
        digest, size = sha256_of(path), os.path.getsize(path)
        location = f"{self.folder}/{digest}"
        storage.backend(location).move_in(path, location)
        return Blob(digest, size, rows, location)

    def put_bytes(self, data: bytes) -> Blob:
        """Writes the data into the store as one file."""
        with open(path := self.scratch_path(), "wb") as file:
            file.write(data)
        return self.put(path)

    def _scratch_prefix(self) -> str:
        home = tempfile.gettempdir() if storage.is_remote(self.folder) else self.folder
        return os.path.join(home, f"tracemill-{self.tag}-")


def sha256_of(location: str) -> str:
    """Returns the SHA-256 of a file, in hexadecimal."""
    with storage.open_read(location) as file:
        return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()

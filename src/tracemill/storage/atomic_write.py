"""Writes a single file so that nobody ever sees part of it."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from tracemill import storage
from tracemill.errors import TracemillError


@contextmanager
def atomic_write(file: str) -> Iterator[BinaryIO]:
    """Opens a stream whose file appears only once it is complete. A device or a pipe is written to directly."""
    location = storage.absolute(file)
    if os.path.isdir(location):
        raise TracemillError(f"{file} is a folder. Give a file's name.")
    if os.path.exists(location) and not os.path.isfile(location):
        with open(location, "wb") as device:
            yield device
        return
    if not (remote := storage.is_remote(location)):
        location = os.path.realpath(location)
        os.makedirs(os.path.dirname(location), exist_ok=True)
    home = tempfile.gettempdir() if remote else os.path.dirname(location)
    scratch = os.path.join(home, f".tracemill-{uuid.uuid4().hex}.tmp")
    try:
        with open(scratch, "wb") as stream:
            yield stream
        storage.backend(location).move_in(scratch, location)
    finally:
        with suppress(FileNotFoundError):
            os.remove(scratch)

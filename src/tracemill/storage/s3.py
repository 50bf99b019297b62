"""Serves S3, and servers that speak its protocol, as a storage backend.

The connection is made from the usual AWS settings. `storage.Backend` says what the functions that all backends have do.
"""

import errno
import io
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
from pyarrow import fs

from tracemill.errors import TracemillError, UsageError
from tracemill.storage import Stat

_FIRST_READ, _LONGEST_READ = 256 << 10, 8 << 20
_UPLOAD_BUFFER = 40 << 20
# S3 refuses to copy a larger object in one request.
_LARGEST_COPY = 5 << 30

# The waits between attempts double from 25 ms, and add up to about six seconds.
_ATTEMPTS = 9
_REMEDIES = {
    "NO_SUCH_BUCKET": "Check the bucket's name, or create it.",
    r"ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|ExpiredToken|status 401|status 400\) during Head": (
        "Check the credentials (AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE) and what they may do."
    ),
    "NETWORK_CONNECTION": "Check the network and AWS_ENDPOINT_URL.",
    "HTTP status 301": "Set AWS_REGION to the bucket's region.",
    "InvalidRange": "It shrank while it was being read. Run the command again.",
}


class Entry(NamedTuple):
    """An object's size and the time at which it was written."""

    size: int
    # In whole seconds, by the server's clock.
    modified: int


def stat(location: str) -> Stat | None:
    info = _info(location)
    return _stat(_entry(info)) if info.is_file else None


def is_folder(location: str) -> bool:
    return bool(_info(location).type == fs.FileType.Directory)


def entries(folder: str) -> dict[str, Entry]:
    """Returns every object below a prefix, by its relative path, however many pages the listing has."""
    with _connected(folder) as (client, path):
        found = client.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=True))
    if not found:
        _check_bucket(client, _bucket_of(folder))
    return {info.path[len(path) + 1 :]: _entry(info) for info in found if info.is_file}


def walk(
    folder: str, prune: Callable[[str, set[str]], bool], ignores: Callable[[str], bool] = lambda _: False
) -> Iterator[tuple[str, Stat]]:
    found = entries(folder)
    # For each folder, the names in it. A folder's own ends with a slash.
    children: dict[str, set[str]] = defaultdict(set)
    for path in found:
        *steps, name = path.split("/")
        here = ""
        for step in steps:
            children[here].add(f"{step}/")
            here += f"{step}/"
        children[here].add(name)
    pending = [""]
    while pending:
        here = pending.pop()
        if not prune(f"{folder}/{here}".rstrip("/"), {name.rstrip("/") for name in children[here]}):
            for name in sorted(children[here]):
                if ignores(here + name.rstrip("/")):
                    continue
                if name.endswith("/"):
                    pending.append(here + name)
                else:
                    yield here + name, _stat(found[here + name])


def open_read(location: str) -> BinaryIO:
    with _connected(location) as (client, path):
        return io.BufferedReader(_ReadAhead(client.open_input_file(path), location))


def move_in(local_path: str, location: str) -> None:
    with open(local_path, "rb") as file:
        upload(file, location)
    os.remove(local_path)


def write_bytes(location: str, data: bytes) -> None:
    upload(io.BytesIO(data), location)


def upload(source: BinaryIO, location: str) -> None:
    """Uploads a stream as one object. Ctrl-C cannot leave a part of it there."""
    # Arrow publishes a stream however it is closed, even by Ctrl-C, which only the main thread is given.
    with ThreadPoolExecutor(1) as shielded:
        shielded.submit(_upload, source, location).result()


def copy(source: str, location: str, size: int) -> None:
    """Copies an object, on the server unless it is too large for that."""
    if size > _LARGEST_COPY:
        with open_read(source) as file:
            upload(file, location)
    else:
        with _connected(location) as (client, path):
            client.copy_file(source.removeprefix("s3://"), path)


def remove(location: str) -> None:
    """Removes an object, if there is one."""
    with suppress(FileNotFoundError), _connected(location) as (client, path):
        client.delete_file(path)


def polars_options(location: str) -> dict[str, Any]:
    with _plain_errors(location):
        settings = {"aws_region": _client_for(location).region or "us-east-1"}
    if url := endpoint():
        settings |= {"aws_endpoint_url": url, "aws_allow_http": str(url.startswith("http://")).lower()}
    return {"storage_options": settings}


def _info(location: str) -> Any:
    with _connected(location) as (client, path):
        info = client.get_file_info(path)
    if info.type == fs.FileType.NotFound:
        _check_bucket(client, _bucket_of(location))
    return info


def _check_bucket(client: Any, bucket: str) -> None:
    """Raises `TracemillError` if the bucket does not exist."""
    # Credentials that are limited to a prefix may not ask this.
    with suppress(OSError):
        if client.get_file_info(bucket).type == fs.FileType.NotFound:
            raise TracemillError(f"s3://{bucket}: no such bucket. Check its name and AWS_ENDPOINT_URL, or create it.")


def _entry(info: Any) -> Entry:
    return Entry(info.size, (info.mtime_ns or 0) // 1_000_000_000)


def _stat(entry: Entry) -> Stat:
    # A second write within the same second would leave the time as it is.
    settled = entry.modified and time.time() - entry.modified > 2
    return Stat(entry.size, str(entry.modified) if settled else "")


def _upload(source: BinaryIO, location: str) -> None:
    """Writes a stream to an object, and removes the object again if the stream cannot be read to its end."""
    unreadable = None
    with _connected(location) as (client, path), client.open_output_stream(path, compression=None) as stream:
        while True:
            try:
                block = source.read(_UPLOAD_BUFFER)
            except (OSError, TracemillError) as error:
                block, unreadable = b"", error
            stream.write(block)
            if len(block) < _UPLOAD_BUFFER:
                break
            # Parts are sent in the background, and would pile up in memory.
            stream.flush()
    if unreadable:
        remove(location)
        raise unreadable


def endpoint() -> str | None:
    """Returns the URL of the server that the environment names, or None for AWS itself."""
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or None


def _bucket_of(location: str) -> str:
    if bucket := location.removeprefix("s3://").partition("/")[0]:
        return bucket
    raise UsageError(f"{location} names no bucket. Write it as s3://BUCKET/PREFIX")


def _client_for(location: str) -> Any:
    """Returns a client for the location's bucket, and the same one while the AWS settings stay the same."""
    settings = frozenset((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
    return _client(_bucket_of(location), settings)


@lru_cache(32)
def _client(bucket: str, settings: frozenset[tuple[str, str]]) -> Any:
    """Makes a client. `settings` is only the cache's key, since the AWS library reads the environment itself."""
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if not endpoint():
        # The library does not follow a redirect to a bucket in another region.
        with suppress(OSError, pa.ArrowException):
            region = fs.resolve_s3_region(bucket)
    attempts = os.environ.get("AWS_MAX_ATTEMPTS", "")
    retries = max(0, (int(attempts) if attempts.isdecimal() else _ATTEMPTS) - 1)
    return fs.S3FileSystem(
        region=region,
        endpoint_override=endpoint(),
        retry_strategy=fs.AwsDefaultS3RetryStrategy(retries),
        connect_timeout=5,
        request_timeout=60,
        allow_delayed_open=True,
    )


@contextmanager
def _plain_errors(location: str) -> Iterator[None]:
    """Turns a missing object into `FileNotFoundError`, and other failures into a `TracemillError` with a remedy."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        if getattr(error, "filename", None):
            raise
        if isinstance(error, FileNotFoundError) or "NO_SUCH_KEY" in str(error):
            raise FileNotFoundError(errno.ENOENT, "No such object", location) from None
        cause = str(error).rpartition("AWS Error ")[2].removesuffix(": No response body.").rstrip(". ")
        remedies = (remedy for sign, remedy in _REMEDIES.items() if re.search(sign, cause))
        server = f" at {endpoint()}" if endpoint() else ""
        raise TracemillError(f"{location}{server}: {cause}. {next(remedies, 'Run the command again.')}") from None


@contextmanager
def _connected(location: str) -> Iterator[tuple[Any, str]]:
    """Yields a client and the location as the client spells it, and turns the client's errors into plain ones."""
    with _plain_errors(location):
        yield _client_for(location), location.removeprefix("s3://")


class _ReadAhead(io.RawIOBase):
    """A reader that fetches more than it is asked for.

    Every request takes a round trip, so each one that continues the last asks for twice as much.
    """

    def __init__(self, file: Any, location: str) -> None:
        self._file, self._location, self._size = file, location, file.size()
        self._position = self._window_start = 0
        self._window = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        if not 0 <= self._position - self._window_start < len(self._window):
            self._fetch(len(buffer))
        data = self._window[self._position - self._window_start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, wanted: int) -> None:
        continues = self._position == self._window_start + len(self._window)
        count = max(wanted, _FIRST_READ, min(2 * len(self._window), _LONGEST_READ) if continues else 0)
        start = max(0, min(self._position, self._size - _FIRST_READ))
        with _plain_errors(self._location):
            self._window = memoryview(self._file.read_at(min(count, self._size - start), start))
        self._window_start = start

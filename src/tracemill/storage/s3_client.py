"""The connection to S3, made from the usual AWS settings, and its failures in plain words."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import pyarrow as pa
from pyarrow import fs

from tracemill.errors import TracemillError, UsageError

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


def endpoint() -> str | None:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or None


def bucket_of(location: str) -> str:
    if bucket := location.removeprefix("s3://").partition("/")[0]:
        return bucket
    raise UsageError(f"{location} names no bucket. Write it as s3://BUCKET/PREFIX")


def client_for(location: str) -> Any:
    settings = frozenset((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
    return _client(bucket_of(location), settings)


@lru_cache(32)
def _client(bucket: str, settings: frozenset[tuple[str, str]]) -> Any:
    """`settings` is only the cache's key: the AWS library reads the environment itself."""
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
def explained(location: str) -> Iterator[None]:
    """A missing object raises `FileNotFoundError`, as a missing file does, and all else `TracemillError`."""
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
def reaching(location: str) -> Iterator[tuple[Any, str]]:
    """A client, and the location as the client spells it."""
    with explained(location):
        yield client_for(location), location.removeprefix("s3://")

"""Runs in a Ray worker: makes the driver's calls under the driver's settings, and checks what the node can reach."""

import os
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from tracemill import storage
from tracemill.engine.executors.local_executor import ONE_THREAD
from tracemill.engine.executors.worker import keep_pandas_out, tune_own_process
from tracemill.errors import TracemillError
from tracemill.options import Options
from tracemill.storage.blobs import Blob, BlobStore

# Settings that name a file or a local service mean nothing on another machine, and stay behind.
_SENT_VARIABLES = (
    "AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN AWS_PROFILE AWS_REGION AWS_DEFAULT_REGION "
    "AWS_ENDPOINT_URL AWS_ENDPOINT_URL_S3 AWS_MAX_ATTEMPTS AWS_EC2_METADATA_DISABLED HF_HUB_OFFLINE"
).split()
# A node's own value of the second would undo the driver's first.
_DISPLACED = {"AWS_ACCESS_KEY_ID": "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL": "AWS_ENDPOINT_URL_S3"}


class Settings(NamedTuple):
    """The driver's folder and variables. They go with each call, as a runtime environment would show keys in logs."""

    folder: str
    environment: tuple[tuple[str, str], ...]


def driver_settings() -> Settings:
    return Settings(os.getcwd(), tuple((name, os.environ[name]) for name in _SENT_VARIABLES if name in os.environ))


def serve(request: bytes) -> bytes:
    """Makes the call that `encode_call` encoded, and returns its pickled result or error."""
    settings, function, arguments = pickle.loads(request)
    try:
        _adopt(settings)
        return pickle.dumps(function(*arguments))
    except Exception as error:
        return pickle.dumps(error)


def encode_call(settings: Settings, function: Callable[..., Any], *arguments: Any) -> bytes:
    return pickle.dumps((settings, function, arguments))


def check_inputs(locations: Sequence[str], options: Options) -> None:
    """Checks that this node can read these files and load the tokenizer."""
    for location in locations:
        try:
            storage.open_read(location).close()
        except OSError as error:
            raise TracemillError(
                f"cannot read {location}: {error.strerror}. Put it on S3, or on a disk that every node mounts there."
            ) from None
    if options.tokenizer:
        from tracemill.reading.tokenizer import load_tokenizer

        load_tokenizer(options)


def check_store(store: BlobStore, proof: Blob) -> None:
    """Checks that this node can use the store. `proof` is new, so another folder of that name does not pass."""
    try:
        store.put_bytes(storage.read_bytes(proof.location))
    except OSError as error:
        raise TracemillError(
            f"cannot use the output's work folder {store.folder}: {error.strerror}. "
            "Give -o an s3:// prefix, or a folder that every node mounts there and may write to."
        ) from None


@cache
def _adopt(settings: Settings) -> None:
    """Applies the driver's settings to this process, which Ray gives to no other driver."""
    sent = dict(settings.environment)
    for name in sent.keys() & _DISPLACED:
        os.environ.pop(_DISPLACED[name], None)
    os.environ.update(ONE_THREAD | sent)
    # Options may hold relative paths. If one is needed and the folder is not there, `check_inputs` says so.
    with suppress(OSError):
        os.chdir(settings.folder)
    tune_own_process()
    keep_pandas_out()

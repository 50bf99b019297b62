"""Keeps the files that shape a build's views, so that a later export can make another view with the same rows."""

import os
import shutil
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from tracemill import storage
from tracemill.errors import TracemillError
from tracemill.model.ids import stable_id
from tracemill.options import Options
from tracemill.options.parsing import declared
from tracemill.reading.tokenizer import load_tokenizer
from tracemill.storage.blobs import Blob, BlobStore

FOLDER = "side-files"
_TOKENIZER = f"{FOLDER}/tokenizer.hash"
# These options need no copy: what they did is in the tables and in screening/.
_APPLIED = ("rewards", "decontaminate")


def copy_side_files(options: Options, store: BlobStore) -> dict[str, Blob]:
    """Returns the copies by their paths in the folder. A tokenizer is too large, and leaves only its hash."""
    files = {}
    for _, given, path in _side_files(options):
        scratch = store.scratch_path()
        _copy(storage.absolute(given), scratch)
        files[path] = store.put(scratch)
    if options.tokenizer:
        files[_TOKENIZER] = store.put_bytes(_tokenizer_hash(options))
    return files


def with_copies(options: Options, files: Mapping[str, Blob], scratch: str, remedy: str) -> Options:
    """Returns a build's options with its copies, put into `scratch`, in place of the files that they named."""
    copies: dict[str, dict[str, str]] = {}
    for name, given, path in _side_files(options):
        if path not in files:
            flag = declared(Options)[name].spelling
            raise TracemillError(f"the build has no copy of {given}, as it was when {flag} read it. {remedy}")
        copies.setdefault(name, {})[given] = os.path.join(scratch, os.path.basename(path))
        _copy(files[path].location, copies[name][given])
    changes: dict[str, Any] = {}
    for name, by_given in copies.items():
        value = getattr(options, name)
        changes[name] = (
            tuple(by_given.get(given, given) for given in value) if type(value) is tuple else by_given[value]
        )
    options = msgspec.structs.replace(options, **changes)
    if _TOKENIZER in files and storage.read_bytes(files[_TOKENIZER].location) != _tokenizer_hash(options):
        raise TracemillError(f"the tokenizer {options.tokenizer} has changed since the build. {remedy}")
    return options


def _side_files(options: Options) -> Iterator[tuple[str, str, str]]:
    """Yields the option, the file as it was given, and the path of its copy."""
    paths = options.paths()
    for name, option in declared(Options).items():
        value = getattr(options, name)
        if option.flag.path and name not in _APPLIED:
            for number, given in enumerate(value if type(value) is tuple else [value], 1):
                if type(given) is str and given in paths:
                    suffix = os.path.splitext(given)[1]
                    yield name, given, f"{FOLDER}/{name}-{number}{suffix if suffix.isascii() else ''}"


def _copy(location: str, local_path: str) -> None:
    with storage.open_read(location) as source, open(local_path, "wb") as copy:
        shutil.copyfileobj(source, copy)


def _tokenizer_hash(options: Options) -> bytes:
    tokenizer = load_tokenizer(options)
    return f"{stable_id(tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template)}\n".encode()

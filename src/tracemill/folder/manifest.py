"""Reads and writes the manifest that describes a folder, and notices when a folder is rebuilt while it is read."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, Final, Literal, NotRequired, TypedDict, TypeVar

import msgspec

from tracemill import storage
from tracemill.errors import TracemillError
from tracemill.storage.blobs import Blob
from tracemill.version import FORMAT_VERSION

NAME = "manifest.json"
# Inside a built folder: what the next build can reuse. Deleting it costs only time, unless a `Pending` needs it.
CACHE_FOLDER = ".tracemill"
PENDING: Final = "pending"

_Hash = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]

T = TypeVar("T")


class SourceEntry(TypedDict):
    """What one source gave to a view."""

    rows: int
    trained_tokens: int
    # By reason.
    tokens_lost: dict[str, int]


class ViewEntry(TypedDict):
    """The counts of one view."""

    traces_kept: int
    # By reason.
    traces_left_out: dict[str, int]
    rows_left_out: dict[str, int]
    # By split.
    rows: dict[str, int]
    # Percentiles of the rows' lengths: as recorded or tokenized, and as estimated from their text.
    tokens: dict[str, int] | None
    estimated_tokens: NotRequired[dict[str, int] | None]
    # A release has only their sum, and only for a view that kept all its rows.
    sources: NotRequired[dict[str, SourceEntry]]


class Manifest(TypedDict, total=False):
    """What manifest.json holds."""

    generator: str
    format_version: int
    version: str
    kind: Literal["build", "release"]
    options: dict[str, Any]
    counts: dict[str, Any]
    tables: dict[str, int]
    views: dict[str, ViewEntry]
    # The default views that had no rows. They have decisions, but no entry in `views`.
    empty_views: list[str]
    exports: dict[str, dict[str, Any]]
    warnings: list[str]
    files: dict[str, dict[str, Any]]
    # Only on S3: a `Pending`.
    pending: dict[str, Any]
    # Only a build has these.
    inputs: list[dict[str, Any]]
    skipped_files: list[dict[str, str]]
    unrecognised: list[str]
    # The hash in `tables/media` of each image file that a log names, by its path.
    image_files: dict[str, str]
    # Only a release has these.
    name: str
    license: str | None
    redaction: dict[str, Any]
    provenance: dict[str, Any]


class Pending(msgspec.Struct):
    """On S3, what a committed build has yet to do before its files lie under their own names."""

    # Listed files that are still in the cache folder, under their hashes.
    copy: list[str] = []
    # Files of the build before.
    remove: list[str] = []
    # The hash of the state for the next build, in the cache folder too.
    state: _Hash | None = None


def is_built(folder: str) -> bool:
    """Tells whether a folder has a tracemill manifest. It reads only the start, as another tool's file may be huge."""
    location = f"{folder}/{NAME}"
    if storage.stat(location) is None:
        return False
    with storage.open_read(location) as file:
        return b'"generator":"tracemill"' in b"".join(file.read(4096).split())


def read_manifest(folder: str) -> Manifest:
    """Returns a folder's manifest. Raises `TracemillError` if it is absent, damaged or of a later format."""
    if not is_built(folder):
        raise TracemillError(f"{folder}: not a built folder, as it has no tracemill {NAME}. Run build-dataset first.")
    try:
        manifest: Manifest = json.loads(storage.read_bytes(f"{folder}/{NAME}"))
        version = int(manifest["format_version"])
        if version <= FORMAT_VERSION:
            files_of(folder, manifest)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise TracemillError(f"{folder}/{NAME} is damaged ({error}). Build into a new folder.") from None
    if version > FORMAT_VERSION:
        raise TracemillError(
            f"{folder} has format version {version}, and this tracemill reads up to {FORMAT_VERSION}. Upgrade it."
        )
    if "options" in manifest and "train_summaries" not in manifest["options"]:
        manifest["options"] = _with_older_defaults(manifest["options"])
    return manifest


def _with_older_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """Spells out what the options of version 0.2.0 meant: no mask and no tools but those named, and all reasoning."""
    return options | {
        "mask": ["none", *options.get("mask", ())],
        "tools": options.get("tools") or "none",
        "train_summaries": True,
    }


def file_entries(files: dict[str, Blob]) -> dict[str, dict[str, Any]]:
    """Returns the manifest's `files` for these files."""
    return {path: {"rows": b.rows, "bytes": b.size, "sha256": b.sha256} for path, b in sorted(files.items())}


def encode_manifest(body: Manifest) -> bytes:
    """Returns the bytes of manifest.json, opening with the key that `is_built` looks for."""
    manifest = {"generator": "tracemill", "format_version": FORMAT_VERSION, **body}
    return msgspec.json.format(json.dumps(manifest, allow_nan=False).encode(), indent=1) + b"\n"


def files_of(folder: str, manifest: Manifest) -> dict[str, Blob]:
    """Returns every file that the manifest lists, by its path within the folder."""
    pending = pending_of(manifest)
    for path in (*manifest["files"], *pending.remove):
        if path.startswith("/") or ".." in path.split("/"):
            raise ValueError(f"it lists {path!r}, which lies outside the folder")
    cached = {
        path: f"{CACHE_FOLDER}/{msgspec.convert(manifest['files'][path]['sha256'], _Hash)}" for path in pending.copy
    }
    return {
        path: Blob(entry["sha256"], entry["bytes"], entry.get("rows"), f"{folder}/{cached.get(path, path)}")
        for path, entry in manifest["files"].items()
    }


def made_views(manifest: Manifest) -> list[str]:
    """Returns every view that the build made, also the default ones that it passed over for having no rows."""
    return [*manifest["views"], *manifest.get("empty_views", ())]


def pending_of(manifest: Manifest) -> Pending:
    """Returns what the manifest's build has yet to do, which is nothing for a local folder."""
    return msgspec.convert(manifest.get(PENDING, {}), Pending)


class Rebuilt(TracemillError):
    """The folder was rebuilt while it was read. Its files kept their names, so the rows may come from two builds."""


@contextmanager
def one_build(folder: str, manifest: Manifest) -> Iterator[Callable[[], None]]:
    """Raises `Rebuilt` if, when the block ends or fails, the folder is no longer the one that `manifest` describes.

    It yields the same check as a function, to be called between reading something and passing it on.
    """
    files, confirmed = files_of(folder, manifest), None

    def check() -> None:
        nonlocal confirmed
        stat = storage.stat(f"{folder}/{NAME}")
        if stat and stat.stamp and stat == confirmed:
            return
        with suppress(FileNotFoundError):
            if stat and files_of(folder, read_manifest(folder)) == files:
                confirmed = stat
                return
        raise Rebuilt(f"{folder} was rebuilt while it was being read. Run the command again.")

    try:
        yield check
    except (Rebuilt, BrokenPipeError):
        raise
    except Exception:
        # A file of the other build can fail in any way.
        check()
        raise
    check()


def from_one_build(folder: str, manifest: Manifest, items: Iterable[T]) -> Iterator[T]:
    """Yields what is read from a folder bit by bit, and raises `Rebuilt` before anything of another build.

    It reads one item ahead, so that a rebuild while the last one waits for a pager is no failure.
    """
    held: list[T] = []
    with one_build(folder, manifest) as check:
        for item in items:
            check()
            yield from held
            held = [item]
    yield from held

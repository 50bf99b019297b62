"""Writes one export from a folder that is already built."""

import io
import os
import tempfile
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from typing import Any, BinaryIO

import msgspec

from tracemill import storage
from tracemill.engine.executors.local_executor import LocalExecutor
from tracemill.engine.runner import Runner
from tracemill.errors import TracemillError, UsageError, unknown_name
from tracemill.folder.manifest import NAME, Manifest, files_of, made_views, one_build, read_manifest
from tracemill.folder.shards import held_out_splits, shards_in, view_splits
from tracemill.options import EXPORTS, Options
from tracemill.options.outputs import Export
from tracemill.options.parsing import parse_options
from tracemill.pipeline.export.side_copies import with_copies
from tracemill.pipeline.export.stage import main_split
from tracemill.pipeline.select.screen import CONTAMINATED_FILE
from tracemill.pipeline.select.stage import select_traces
from tracemill.pipeline.views import make_views
from tracemill.storage.atomic_write import atomic_write
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views.exports.registry import EXPORTERS
from tracemill.views.exports.target import ExportTarget
from tracemill.views.reasons import lost_replies_to_media

_CHECKED_BYTES = 4 << 20


def check_target(folder: str, file: str) -> None:
    """Refuses to write an export over the dataset that is being read."""
    inside = storage.absolute(file).removeprefix(storage.absolute(folder) + "/")
    if inside == NAME or inside.startswith(("tables/", "data/")):
        raise UsageError(f"{file} lies among the dataset's own files. Write the export somewhere else.")


def export_from(
    folder: str,
    name: str,
    stream: BinaryIO,
    split: str | None = None,
    warn: Callable[[str], None] = warnings.warn,
    file: str | None = None,
) -> ExportTarget:
    """Writes an export to the stream. A view that was not built is made on the way, with the build's own options.

    `file` is where the stream leads, if that is a file. Images go into a folder beside it.
    """
    if name not in EXPORTS:
        raise unknown_name("export", name, EXPORTS)
    export, folder = EXPORTS[name], storage.absolute(folder)
    manifest = read_manifest(folder)
    files, shares = files_of(folder, manifest), manifest["options"]["split"]
    if split is not None:
        _check_split(export, split, files, shares)
    elif export.view is not None:
        split = main_split(shares)
    has_view = export.view in made_views(manifest)
    if manifest["kind"] != "build" and not has_view:
        raise TracemillError(f"{folder} is a release and lacks the data for {name}. Export from the built folder.")

    with one_build(folder, manifest) as check, tempfile.TemporaryDirectory() as scratch:
        if forecast := EXPORTERS[name].forecast:
            for warning in forecast(files):
                warn(warning)
        if export.view is not None and (not has_view or _lacks_images(manifest, export)):
            options = parse_options(Options, manifest["options"])
            options = msgspec.structs.replace(options, views=(export.view,), exports=(name,))
            files |= _make_view(folder, name, files, options, scratch)
        with io.BufferedWriter(_CheckedStream(stream, check), _CHECKED_BYTES) as checked:
            target = ExportTarget(export, files, checked, split, partial(_save_image, file) if file else None)
            EXPORTERS[name].write(target)
    return target


def _save_image(export_file: str, name: str, data: bytes) -> None:
    """Writes an image beside an export. Its name is a hash of its bytes, so it replaces no other file."""
    with atomic_write(os.path.join(os.path.dirname(export_file), name)) as stream:
        stream.write(data)


def _check_split(export: Export, split: str, files: Mapping[str, Blob], shares: Mapping[str, float]) -> None:
    """Checks that the export has this split."""
    if export.view is not None:
        known = list(dict.fromkeys([*view_splits(files, export.view, shares), *held_out_splits(files)]))
        if split not in known:
            raise unknown_name("split", split, known)
    elif "traces" not in export.tables:
        raise UsageError(f"the export {export.name} is of whole tables and has no splits. Leave out --split.")
    elif split not in (held_out := held_out_splits(files)):
        listed = ", ".join(held_out) or "there are none"
        raise UsageError(f"the export {export.name} has no splits but the held-out ones ({listed}). Leave out --split.")


def _make_view(folder: str, name: str, files: Mapping[str, Blob], options: Options, scratch: str) -> dict[str, Blob]:
    """Makes in `scratch` the view that the export `name` needs, and returns its files."""
    if options.transform:
        # A folder may come from anyone, so the code that its manifest names is never run.
        raise TracemillError(f"{folder} lacks the rows for {name}, which need --transform. Build with --export {name}.")
    options = with_copies(options, files, scratch, remedy=f"Build {folder} again with --export {name}.")
    shards = shards_in(files)
    with closing(LocalExecutor(None, options.part_bytes)) as executor:
        runner = Runner(executor, BlobStore(scratch))
        selection = select_traces(shards, options, runner, files.get(CONTAMINATED_FILE))
        return make_views(shards, selection.plans, selection.options, runner).files


def _lacks_images(manifest: Manifest, export: Export) -> bool:
    """Returns whether the export would keep replies behind images that no view of this folder holds."""
    if manifest["kind"] != "build" or export.media_view is None or export.media_view in manifest["views"]:
        return False
    entry = manifest["views"].get(export.view or "")
    return entry is None or lost_replies_to_media(entry)


class _CheckedStream(io.RawIOBase):
    """A stream that stops once the folder is rebuilt. It checks first, as a pipe cannot take bytes back."""

    def __init__(self, stream: BinaryIO, check: Callable[[], None]) -> None:
        self._stream, self._check, self._written = stream, check, 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._written

    def write(self, data: Any) -> int:
        self._check()
        count = self._stream.write(data)
        self._written += count
        return count

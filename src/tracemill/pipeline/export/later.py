"""Write one export from a folder that is already built."""

import io
import tempfile
import warnings
from collections.abc import Callable
from contextlib import closing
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
from tracemill.pipeline.select.screen import CONTAMINATED_FILE
from tracemill.pipeline.select.splits import main_split
from tracemill.pipeline.views import make_views
from tracemill.storage.blobs import BlobStore
from tracemill.views.exports.registry import EXPORTERS
from tracemill.views.exports.target import ExportTarget
from tracemill.views.view_input import BEHIND_MEDIA

_CHECKED_BYTES = 4 << 20


class _Checked(io.RawIOBase):
    """Passes bytes on only while the folder is still the build that was opened, since a pipe cannot take them back."""

    def __init__(self, stream: BinaryIO, check: Callable[[], None]) -> None:
        self._stream, self._check, self._written = stream, check, 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._written

    def write(self, data: Any) -> int:
        self._check()
        self._written += (count := self._stream.write(data))
        return count


def check_target(folder: str, file: str) -> None:
    """Refuse to write over the dataset that is being read."""
    inside = storage.absolute(file).removeprefix(storage.absolute(folder) + "/")
    if inside == NAME or inside.startswith(("tables/", "data/")):
        raise UsageError(f"{file} lies among the dataset's own files. Write the export somewhere else.")


def export_from(
    folder: str, name: str, stream: BinaryIO, split: str | None = None, warn: Callable[[str], None] = warnings.warn
) -> ExportTarget:
    """A view that was not built is made on the way, with the build's own filters and splits."""
    if name not in EXPORTS:
        raise unknown_name("export", name, EXPORTS)
    folder = storage.absolute(folder)
    manifest = read_manifest(folder)
    files, view, splits = files_of(folder, manifest), EXPORTS[name].view, manifest["options"]["split"]
    if split is not None and view is None and "traces" not in EXPORTS[name].tables:
        raise UsageError(f"the export {name} is of whole tables and has no splits. Leave out --split.")
    if split is not None:
        known = list(dict.fromkeys([*(view_splits(files, view, splits) if view else ()), *held_out_splits(files)]))
        if split not in known and view is None:
            held = ", ".join(known) or "there are none"
            raise UsageError(f"the export {name} has no splits but the held-out ones ({held}). Leave out --split.")
        if split not in known:
            raise unknown_name("split", split, known)
    if manifest["kind"] != "build" and view not in made_views(manifest):
        raise TracemillError(f"{folder} is a release and lacks the data for {name}. Export from the built folder.")
    with one_build(folder, manifest) as check, tempfile.TemporaryDirectory() as scratch:
        if forecast := EXPORTERS[name].forecast:
            for warning in forecast(files):
                warn(warning)
        if view is not None and (view not in made_views(manifest) or _lacks_images(manifest, EXPORTS[name])):
            options = parse_options(Options, manifest["options"])
            options = msgspec.structs.replace(options, views=(view,), exports=(name,))
            if options.transform:
                # A folder may come from anyone, so the code that its manifest names is never run.
                raise TracemillError(
                    f"{folder} lacks the rows for {name}, which need --transform. Build with --export {name}."
                )
            remedy = f"Build {folder} again with --export {name}."
            options = with_copies(options, files, scratch, remedy)
            with closing(LocalExecutor(None, options.part_bytes)) as executor:
                runner = Runner(executor, BlobStore(scratch))
                files |= make_views(shards_in(files), options, runner, files.get(CONTAMINATED_FILE)).files
        if view is not None:
            split = split or main_split(splits)
        with io.BufferedWriter(_Checked(stream, check), _CHECKED_BYTES) as checked:
            target = ExportTarget(EXPORTS[name], files, checked, split)
            EXPORTERS[name].write(target)
    return target


def _lacks_images(manifest: Manifest, export: Export) -> bool:
    """Whether the export would keep replies behind images that no view of this built folder holds."""
    if manifest["kind"] != "build" or export.media_view is None or export.media_view in manifest["views"]:
        return False
    entry = manifest["views"].get(export.view or "")
    return entry is None or BEHIND_MEDIA in (*entry["traces_left_out"], *entry["rows_left_out"])

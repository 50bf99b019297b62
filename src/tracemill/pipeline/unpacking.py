"""A compressed file cannot be cut. One that is much of a build's input is unpacked into the work folder first."""

import os
import shutil
from collections.abc import Sequence
from itertools import pairwise

from tracemill.engine.runner import Runner
from tracemill.engine.state import Piece
from tracemill.engine.tasks import Result, Task
from tracemill.errors import BadRecord
from tracemill.pipeline import scanning
from tracemill.reading.files import BLOCK, SourceFile
from tracemill.storage.blobs import BlobStore


def unpack(files: Sequence[SourceFile], part_bytes: int, runner: Runner) -> list[list[Piece]]:
    """Sets each file's `unpacked`, and gives its pieces. A damaged file has none, and is left to be read whole."""
    tasks = [Task(_unpack, (file, part_bytes), file.location, file.size, light=True) for file in files]
    results = runner.run("unpack", tasks) if tasks else []
    for file, result in zip(files, results, strict=True):
        file.unpacked = result.files["plain"].location if result.files else None
    return [result.metadata for result in results]


def _unpack(store: BlobStore, file: SourceFile, part_bytes: int) -> Result:
    try:
        with open(path := store.scratch_path(), "wb") as plain, file.open() as stream:
            shutil.copyfileobj(stream, plain, BLOCK)
    except BadRecord:
        os.remove(path)
        return Result(metadata=[])
    copy = SourceFile(file.path, path, os.path.getsize(path), "")
    stretches = pairwise(scanning.cut_points(copy.size, part_bytes))
    pieces = [
        piece for start, end in stretches for piece in scanning.scan_lines(store, copy, start, end, None).metadata
    ]
    return Result({"plain": store.put(path)} if pieces else {}, pieces)

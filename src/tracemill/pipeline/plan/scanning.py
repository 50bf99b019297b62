"""Holds the tasks that look at source files without parsing them: for their format, digests and cuts."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import BinaryIO

import msgpack
import msgspec
import numpy as np
import xxhash

from tracemill import storage
from tracemill.adapters.base import Recognised
from tracemill.adapters.records import adapter_bug, is_bad_data
from tracemill.adapters.registry import adapters, candidates
from tracemill.adapters.transcripts.dialect import recognise_mapped
from tracemill.adapters.transcripts.field_map import FieldMap
from tracemill.engine.state import Piece, Survey
from tracemill.engine.tasks import Result, out_of_memory
from tracemill.errors import BadRecord, TracemillError, unreadable
from tracemill.model.jsontext import LFS_OPENING, LFS_POINTER
from tracemill.options.plugins import adapter_entry_points
from tracemill.reading.files import BLOCK, SourceFile, is_plain
from tracemill.reading.head import Head
from tracemill.storage.blobs import BlobStore

# In parts.
_LARGEST_PIECE = 16
# Small pieces keep the cores busy on a small file, but each costs a set of Parquet files.
_DOUBLE_FROM = 128 << 20


def cut_points(size: int, part_bytes: int) -> list[int]:
    """Returns the offsets near which a file is cut, from 0 to its size.

    Pieces grow with their offset and depend on nothing else, so appending to a file changes only its last piece.
    """

    def piece_at(offset: int) -> int:
        least = part_bytes if offset < _DOUBLE_FROM else 2 * part_bytes
        return min(max(least, offset // 64), _LARGEST_PIECE * part_bytes)

    points = [0]
    while (point := points[-1] + piece_at(points[-1])) < size:
        points.append(point)
    return [*points, size]


def probe(
    store: BlobStore, files: Sequence[SourceFile], forced: str | None, paths: FieldMap, limit: int, part_bytes: int
) -> Result:
    """Returns a survey of each file, without its fingerprint. A small file is hashed too."""
    surveys = []
    for file in files:
        try:
            with _open(file) as raw:
                start = raw.read(file.size if file.size <= BLOCK else 4)
            file.plain = is_plain(start[:4])
            is_whole = len(start) == file.size
            held = msgspec.structs.replace(file, content=start) if is_whole and file.plain else file
            name, found = _recognise(Head(held, limit), forced, paths)
        except OSError as error:
            raise unreadable(file.location, error) from error
        except MemoryError as error:
            raise out_of_memory(file.location) from error
        kind, details = (found.kind, found.details) if isinstance(found, Recognised) else (found, "")
        digest = ""
        if file.size <= part_bytes and is_whole:
            digest = xxhash.xxh3_128_hexdigest(start)
        elif file.size <= part_bytes and name:
            digest = digest_of(file)
        surveys.append(Survey("", name, kind, file.plain, digest, details=details))
    return Result(metadata=surveys)


def _recognise(head: Head, forced: str | None, paths: FieldMap) -> tuple[str | None, str | Recognised | None]:
    """Returns the name of the first adapter that takes the file, and what that adapter takes it for."""
    if head.data.startswith(LFS_OPENING.encode()):
        return None, LFS_POINTER
    for is_second_look in (False, True):
        if is_second_look and not head.widen():
            break
        if paths and forced in (None, "chat") and (mapped := recognise_mapped(head, paths)):
            return "chat", mapped
        # Another package's adapter is promised all of `head.keys`.
        keys = head.keys if adapter_entry_points() else head.record_keys
        for adapter in [adapters()[forced]] if forced else candidates(keys):
            try:
                if kind := adapter.recognise(head):
                    return adapter.name, adapter.default_kind if kind is True else kind
            except (TracemillError, OSError, MemoryError):
                raise
            except Exception as error:
                # A look-alike may hold any type where an adapter expects its own.
                if not is_bad_data(error):
                    raise adapter_bug(adapter.name, head.file.location, error) from error
    if head.is_oversize:
        # Its columns are those of a log. Any adapter that reads Parquet will reject its rows, each with the cause.
        name = forced or "chat"
        return name, adapters()[name].default_kind
    return None, None


def hash_file(store: BlobStore, file: SourceFile) -> Result:
    return Result(metadata=digest_of(file))


def scan_lines(store: BlobStore, file: SourceFile, near_start: int, near_end: int, earlier: Piece | None) -> Result:
    """Returns the piece whose lines begin within this stretch, if any. `earlier` is the last build's piece."""
    with _open(file) as raw:
        start, end = (_line_start(raw, near, file.size) for near in (near_start, near_end))
        # Counting lines takes as long as hashing, and an appended file has only one piece that needs it.
        in_place = earlier is not None and (earlier.start, earlier.size) == (start, end - start)
        if earlier is not None and in_place and digest_of(file, start, earlier.size) == earlier.digest:
            return Result(metadata=[earlier])
        digest, lines = xxhash.xxh3_128(), 0
        for block in _blocks(raw, file, start, end - start):
            digest.update(block)
            lines += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
    return Result(metadata=[Piece(start, end - start, lines, digest.hexdigest())] if end > start else [])


def scan_packed(store: BlobStore, file: SourceFile, points: Sequence[int], limit: int) -> Result:
    """Returns the pieces of a msgpack file, which can be cut only by walking it. All after damage is one piece."""
    starts, counts = [0], [0]
    with _open(file) as raw, suppress(ValueError, msgpack.UnpackException):
        unpacker = msgpack.Unpacker(raw, read_size=BLOCK, max_buffer_size=max(limit, BLOCK))
        for point in points[1:-1]:
            while unpacker.tell() < point:
                for _ in range(2 * unpacker.read_map_header()):
                    unpacker.skip()
                counts[-1] += 1
            if starts[-1] < unpacker.tell() < file.size:
                starts.append(unpacker.tell())
                counts.append(0)
    sizes = np.diff([*starts, file.size]).tolist()
    stretches = zip(starts, sizes, counts, strict=True)
    return Result(metadata=[Piece(at, size, records, digest_of(file, at, size)) for at, size, records in stretches])


def unpack_file(store: BlobStore, file: SourceFile, part_bytes: int) -> Result:
    """Writes a plain copy of a compressed file, and returns its pieces. A damaged file has neither."""
    path = store.scratch_path()
    try:
        with open(path, "wb") as plain, file.open() as stream:
            shutil.copyfileobj(stream, plain, BLOCK)
    except BadRecord:
        os.remove(path)
        return Result(metadata=[])
    copy = SourceFile(file.path, path, os.path.getsize(path), "")
    pieces = []
    for start, end in pairwise(cut_points(copy.size, part_bytes)):
        pieces += scan_lines(store, copy, start, end, None).metadata
    return Result({"plain": store.put(path)} if pieces else {}, pieces)


def digest_of(file: SourceFile, start: int = 0, size: int | None = None) -> str:
    """Returns the hash of the file's bytes as they are stored, or of a stretch of them."""
    digest = xxhash.xxh3_128()
    with _open(file) as raw:
        for block in _blocks(raw, file, start, file.size if size is None else size):
            digest.update(block)
    return digest.hexdigest()


def _open(file: SourceFile) -> BinaryIO:
    try:
        return storage.open_read(file.location)
    except FileNotFoundError:
        raise changed(file, "vanished") from None


def changed(file: SourceFile, how: str) -> TracemillError:
    """Returns the error for a file that changed during the build."""
    return TracemillError(f"{file.location} {how} while it was being read. Run the build again.")


def _blocks(raw: BinaryIO, file: SourceFile, start: int, size: int) -> Iterator[bytes]:
    """Yields exactly these bytes of the file."""
    raw.seek(start)
    step = 8 * BLOCK if storage.is_remote(file.location) else BLOCK // 2
    while size:
        if not (block := raw.read(min(size, step))):
            raise changed(file, "shrank")
        size -= len(block)
        yield block


def _line_start(raw: BinaryIO, near: int, size: int) -> int:
    """Returns the offset of the first line that begins at `near` or later."""
    if near in (0, size):
        return near
    at = raw.seek(near - 1)
    while at < size and (block := raw.read(min(BLOCK // 4, size - at))):
        if (found := block.find(b"\n")) >= 0:
            return at + found + 1
        at += len(block)
    return size

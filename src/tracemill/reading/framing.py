"""Cuts a file into records: lines, msgpack objects or one whole document.

Bad input never raises here. A record that is damaged, or larger than `limit` bytes, becomes a frame with a fault.
"""

from collections.abc import Iterable, Iterator
from io import BytesIO
from itertools import count
from typing import Any, BinaryIO, NamedTuple

import msgpack

from tracemill.errors import BadRecord
from tracemill.reading.files import BLOCK, SourceFile

# How many bytes `rejects` keeps of a record that is past the size limit.
KEPT_OF_OVERSIZE = 64 << 10
_LINE_FEED = ord("\n")


class Frame(NamedTuple):
    """The bytes of one record, not yet decoded."""

    # The line, or in other containers the record's number. From 1.
    line: int
    raw: bytes
    # Why the record cannot be read, if that is already known.
    fault: str | None = None


def too_large(limit: int) -> str:
    """Returns the fault of a record that is past the size limit."""
    return f"larger than the record limit of {limit / 2**20:g} MiB; raise it with --max-record-mb"


def lines(file: SourceFile, limit: int) -> Iterator[Frame]:
    """Yields the lines that are not blank.

    Only the byte LF ends a line, since logs hold U+2028 and the like unescaped.
    """
    numbers = iter(file.picked.numbers.tolist()) if file.picked else count(file.first_line)
    try:
        with file.open() as stream:
            for (raw, size), number in zip(_split_lines(stream, limit), numbers, strict=False):
                if size > limit and size > limit + raw.endswith(b"\n"):
                    yield Frame(number, raw[:KEPT_OF_OVERSIZE], too_large(limit))
                elif not raw.isspace():
                    yield Frame(number, raw)
    except BadRecord as error:
        yield Frame(next(numbers, file.first_line), b"", str(error))


def batched(frames: Iterable[Frame], most_bytes: int, most_frames: int | None = None) -> Iterator[list[Frame]]:
    """Groups frames into lists, and ends a list once it reaches either limit."""
    batch, size = [], 0
    for frame in frames:
        batch.append(frame)
        size += len(frame.raw)
        if size >= most_bytes or len(batch) == most_frames:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _split_lines(stream: Any, limit: int) -> Iterator[tuple[bytes, int]]:
    """Yields each line, cut short if it is past the limit, with its true size.

    A buffered `readline` would be several times slower.
    """
    unfinished: list[bytes] = []
    size = 0
    while block := stream.read1(BLOCK):
        for piece in BytesIO(block):
            if not size and piece[-1] == _LINE_FEED:
                yield piece, len(piece)
                continue
            size += len(piece)
            if size <= max(limit + 1, KEPT_OF_OVERSIZE + len(piece)):
                unfinished.append(piece)
            elif len(unfinished) > 1:
                unfinished = [_first_bytes(unfinished)]
            if piece[-1] == _LINE_FEED:
                line, unfinished = b"".join(unfinished), []
                yield line, size
                size = 0
    if size:
        yield b"".join(unfinished), size


def _first_bytes(pieces: list[bytes]) -> bytes:
    """Joins as much of the pieces as `rejects` keeps."""
    kept = b""
    for piece in pieces:
        kept += piece[: KEPT_OF_OVERSIZE - len(kept)]
    return kept


def document(file: SourceFile, limit: int) -> Frame:
    """Returns the whole file as one frame."""
    blocks, size = [], 0
    try:
        with file.open() as stream:
            while size <= limit and (block := stream.read(BLOCK)):
                blocks.append(block)
                size += len(block)
    except BadRecord as error:
        return Frame(1, b"".join(blocks), str(error))
    if size > limit:
        return Frame(1, blocks[0][:KEPT_OF_OVERSIZE], too_large(limit))
    return Frame(1, b"".join(blocks))


def packed(file: SourceFile, limit: int) -> Iterator[Frame]:
    """Yields the concatenated msgpack objects of a file, numbered from 1."""
    number = file.first_line
    try:
        with file.open() as stream:
            for raw, fault in _packed_objects(stream, limit):
                yield Frame(number, raw, fault)
                number += 1
    except BadRecord as error:
        yield Frame(number, b"", str(error))


def _packed_objects(stream: BinaryIO, limit: int) -> Iterator[tuple[bytes, str | None]]:
    """Yields the bytes of each msgpack object, and its fault if it has one.

    Msgpack has no separators, so after damage, reading goes on at the next bytes that open as the last record did.
    """
    held = bytearray()
    opening = b""
    unpacker, position = _unpacker(held), 0
    while True:
        try:
            unpacker.skip()
        except msgpack.OutOfData:
            if len(held) <= limit and (block := stream.read(BLOCK)):
                held += block
                unpacker.feed(block)
                continue
            if not held:
                return
            fault = too_large(limit) if len(held) > limit else "not valid msgpack: the record is cut off"
        except (ValueError, msgpack.UnpackException):
            fault = "not valid msgpack: damaged, or nested too deeply"
        else:
            size = unpacker.tell() - position
            if _is_map(held[0]) or not opening:
                raw = bytes(memoryview(held)[:size])
                del held[:size]
                position += size
                opening = raw[:5] if _is_map(raw[0]) else opening
                yield (raw[:KEPT_OF_OVERSIZE], too_large(limit)) if size > limit else (raw, None)
                continue
            fault = "not valid msgpack: these bytes are not a record"
        yield _skip_to(opening or bytes(held[:5]), held, stream, limit), fault
        unpacker, position = _unpacker(held), 0


def _is_map(first_byte: int) -> bool:
    return 0x80 <= first_byte <= 0x8F or first_byte in (0xDE, 0xDF)


def _unpacker(held: bytearray) -> msgpack.Unpacker:
    unpacker = msgpack.Unpacker(max_buffer_size=2**31 - 1)
    unpacker.feed(held)
    return unpacker


def _skip_to(opening: bytes, held: bytearray, stream: BinaryIO, limit: int) -> bytes:
    """Drops from `held` all that comes before the next `opening`, and returns what `rejects` keeps of it."""
    kept, searched = b"", 1
    while (at := held.find(opening, searched)) < 0:
        if len(held) > limit:
            kept = kept or bytes(held[:KEPT_OF_OVERSIZE])
            del held[: -len(opening)]
        searched = max(1, len(held) - len(opening))
        if not (block := stream.read(BLOCK)):
            at = len(held)
            break
        held += block
    kept = kept or bytes(held[: at if at <= limit else KEPT_OF_OVERSIZE])
    del held[:at]
    return kept

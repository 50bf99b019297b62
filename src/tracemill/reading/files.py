"""Opens a source file, or a piece of one, as a decompressed stream of UTF-8 text or binary data."""

import codecs
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple, cast

import msgspec

from tracemill import storage
from tracemill.errors import BadRecord

BLOCK = 1 << 20

_GZIP = re.compile(rb"\x1f\x8b")
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")

COMPRESSED_COPY = "a compressed copy of the file beside it"


if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


class PickedLines(NamedTuple):
    """Some lines of a file, in order: an array each of their numbers, their offsets and their sizes."""

    numbers: Any
    starts: Any
    sizes: Any


class SourceFile(msgspec.Struct):
    """A file among the sources, or a piece of one."""

    # What tables call the file: the source folder's name, then the way down.
    path: str
    # What opens it: an absolute path or a URL.
    location: str
    size: int
    # Changes when the file does, as a modification time or an ETag.
    stamp: str
    # For a piece of a file: the byte at which its `size` bytes begin, and the number of its first line.
    start: int = 0
    first_line: int = 1
    digest: str = ""
    format: str | None = None
    # What the adapter's `recognise` took the file for.
    kind: str | None = None
    # Neither compressed nor in a wide encoding, so that it can be cut at byte offsets.
    plain: bool = True
    # The name of the folder or file that was given as a source.
    source: str = ""
    # The split that its name, or its folder's, holds it out in.
    held_out: str | None = None
    # For a compressed file that is read in pieces, the plain copy that they lie in. Empty until that is made.
    unpacked: str | None = None
    # What else the adapter's `recognise` noted, such as a session's header.
    details: str = ""
    # The bytes of a small, plain file while it is being recognised, so that it is opened only once.
    content: bytes | None = None
    # Set if only these rows of a Parquet file, counted from 0, or only these lines are read.
    rows: range | None = None
    picked: PickedLines | None = None

    @property
    def name(self) -> str:
        """Returns the file's name without a compression suffix."""
        return without_compression(self.path.rpartition("/")[2])

    @property
    def folder(self) -> str:
        return self.path.rpartition("/")[0]

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Opens the bytes that were listed, decompressed and with text in UTF-8. Damaged data raises `BadRecord`."""
        if self.content is not None:
            yield _in_memory(self.content)
            return
        with storage.open_read(self.unpacked or self.location) as file:
            if self.picked:
                picked = _gathered(file, self.picked)
                yield _as_utf8_or_binary(picked) if self.picked.starts[0] == 0 else picked
                return
            if self.start == 0 and self.size <= BLOCK and is_plain((content := file.read(self.size))[:4]):
                yield _in_memory(content)
                return
            file.seek(self.start)
            stream = io.BufferedReader(_LimitedStream(file, self.size), min(max(self.size, 16), BLOCK // 4))
            yield _as_utf8_or_binary(stream) if self.start == 0 else stream


class NotUtf8(BadRecord):
    """A file's text cannot be decoded. `line` is where that shows."""

    def __init__(self, line: int) -> None:
        super().__init__('not UTF-8. Save the file as UTF-8, which a spreadsheet calls "CSV UTF-8"')
        self.line = line


def decode(raw: bytes) -> str:
    """Returns the text of a file that a person saved as UTF-8 or marked UTF-16, without the byte-order mark.

    Anything else raises `NotUtf8`, since a wrong guess at its encoding would garble it.
    """
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise NotUtf8(error.object.count(b"\n", 0, error.start) + 1) from None
    # No text holds this, but UTF-16 with no mark does, and can otherwise pass for UTF-8.
    if "\0" in text:
        raise NotUtf8(text.count("\n", 0, text.index("\0")) + 1)
    return text


def without_compression(path: str) -> str:
    """Returns a path without its compression suffix."""
    return path.rpartition(".")[0] if path.endswith((".gz", ".zst", ".zstd")) else path


def is_plain(first_bytes: bytes) -> bool:
    """Tells whether a file that begins so can be cut at byte offsets, being neither compressed nor in UTF-16 or -32."""
    return not (_GZIP.match(first_bytes) or _ZSTD.match(first_bytes) or _wide_encoding(first_bytes))


def _wide_encoding(first_bytes: bytes) -> str | None:
    """Returns the encoding if it is UTF-16 or UTF-32. Leading zero bytes are more likely what a crash left."""
    encoding = json.detect_encoding(first_bytes)
    return encoding if encoding.startswith("utf-16") or encoding == "utf-32" else None


def seekable_zstd(raw: BinaryIO) -> BinaryIO:
    """Opens zstd data, even if it was compressed with `--long`."""
    long_window: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
    return cast(BinaryIO, zstd.ZstdFile(raw, options=long_window))


def read_at(stream: BinaryIO, offset: int, size: int) -> bytes:
    """Returns the bytes at an offset of a decompressing stream. Damaged data raises `BadRecord`."""
    try:
        stream.seek(offset)
        return stream.read(size)
    except (EOFError, zstd.ZstdError) as error:
        raise BadRecord(f"the compressed data that it points into is cut off or damaged ({error})") from None


def _in_memory(content: bytes) -> BinaryIO:
    return io.BytesIO(content.removeprefix(codecs.BOM_UTF8))


class _PulledStream(io.RawIOBase):
    """A raw stream over a function that returns some bytes at a time, and none at the end."""

    def __init__(self, pull: Callable[[int], bytes]) -> None:
        self._pull, self._left = pull, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._left:
            self._left = memoryview(self._pull(len(buffer)))
        count = min(len(buffer), len(self._left))
        buffer[:count], self._left = self._left[:count], self._left[count:]
        return count


def _buffered(pull: Callable[[int], bytes]) -> Any:
    return io.BufferedReader(_PulledStream(pull), BLOCK)


def _gathered(file: BinaryIO, lines: PickedLines) -> Any:
    """Returns a stream of these lines alone. Lines that follow each other are read at once."""
    ends = lines.starts + lines.sizes
    gaps = lines.starts[1:] != ends[:-1]
    stretches = zip([lines.starts[0], *lines.starts[1:][gaps]], [*ends[:-1][gaps], ends[-1]], strict=True)

    def blocks() -> Iterator[bytes]:
        for start, end in stretches:
            file.seek(start)
            yield from (file.read(min(BLOCK, end - at)) for at in range(start, end, BLOCK))

    left = blocks()
    return _buffered(lambda _: next(left, b""))


class _LimitedStream(io.RawIOBase):
    """A stream of the next `size` bytes of a file, so that what is appended during a build is not read."""

    def __init__(self, file: Any, size: int) -> None:
        self._file, self._left = file, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._file.readinto(memoryview(buffer)[: self._left])
        self._left -= count
        return int(count)


def _as_utf8_or_binary(stream: Any) -> Any:
    """Decompresses a stream if it is compressed, recodes UTF-16 and UTF-32, and drops a byte-order mark."""
    first = stream.peek(4)[:4]
    if _GZIP.match(first):
        stream = _decompressed(gzip.GzipFile(fileobj=stream))
    elif _ZSTD.match(first):
        stream = _decompressed(seekable_zstd(stream))
    first = stream.peek(4)[:4]
    if encoding := _wide_encoding(first):
        return _transcoded(stream, encoding)
    if first.startswith(codecs.BOM_UTF8):
        stream.read(3)
    return stream


def _decompressed(file: Any) -> Any:
    """Wraps a decompressing file so that damage raises `BadRecord`, after all that came before it is read."""

    def pull(count: int) -> bytes:
        try:
            return cast(bytes, file.read1(count))
        except (EOFError, zlib.error, gzip.BadGzipFile, zstd.ZstdError) as error:
            raise BadRecord(f"the compressed data is cut off or damaged here ({error})") from None

    return _buffered(pull)


def _transcoded(stream: Any, encoding: str) -> Any:
    """Returns a stream of the same text in UTF-8."""
    decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")

    def pull(count: int) -> bytes:
        try:
            while data := stream.read1(count):
                if text := decoder.decode(data):
                    return text.encode(errors="surrogatepass")
            return decoder.decode(b"", True).encode(errors="surrogatepass")
        except UnicodeDecodeError:
            raise BadRecord(f"the {encoding.upper()} text is cut off or damaged here") from None

    return _buffered(pull)


def compressed_copies(files: Sequence[SourceFile]) -> Iterator[SourceFile]:
    """Yields each recognised file that only repeats all, or the start, of an earlier one of the same `name`.

    `gzip -k` and `zstd` leave the original beside its copy, and reading both would count every record twice.
    """
    first: dict[tuple[str, str], SourceFile] = {}
    for file in files:
        if not file.format:
            continue
        original = first.setdefault((file.folder, file.name), file)
        if original is not file and _is_start_of(file, original):
            yield file


def _is_start_of(copy: SourceFile, original: SourceFile) -> bool:
    try:
        with copy.open() as copied, original.open() as source:
            while block := copied.read(BLOCK):
                if block != source.read(len(block)):
                    return False
    except BadRecord:
        return False
    return True

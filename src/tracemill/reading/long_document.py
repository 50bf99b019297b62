"""Reads a JSON object that has one long list, an entry at a time, since the whole may not fit in memory."""

import re
from collections.abc import Iterator
from typing import BinaryIO

from tracemill.errors import BadRecord
from tracemill.reading.files import BLOCK, SourceFile
from tracemill.reading.framing import KEPT_OF_OVERSIZE, Frame, too_large
from tracemill.reading.token_json import Decoded, decode_frame

HEADER = "the header"
END = "the end of the log"

_UP_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+")*+', re.DOTALL)


def entries(file: SourceFile, limit: int, key: str) -> Iterator[tuple[str, Decoded]]:
    """Yields the header, the entries under `key`, numbered from 1, and what follows. Each has a name for messages."""
    try:
        with file.open() as stream:
            for name, frame in _frames(_Scanner(stream, limit), key):
                yield name, decode_frame(frame)
    except BadRecord as error:
        yield END, (Frame(1, b"", str(error)), None, 0)


class _Scanner:
    """Steps from bracket to bracket, and holds the bytes passed since the last `take`, up to the limit."""

    def __init__(self, stream: BinaryIO, limit: int) -> None:
        self.depth = 0
        self._stream, self._limit = stream, limit
        self._held, self._at = bytearray(), 0
        self._start_of_oversize: bytes | None = None

    def advance(self) -> bool:
        """Moves past the next bracket outside a string. Returns False at the end of the file."""
        held = self._held
        while True:
            passed = _UP_TO_BRACKET.match(held, self._at)
            assert passed is not None
            self._at = passed.end()
            if self._at < len(held) and held[self._at] != ord('"'):
                self.depth += 1 if held[self._at] in b"[{" else -1
                self._at += 1
                return True
            if len(held) > self._limit:
                self._drop_oversize()
            # An unfinished string is searched again from its start, so the reads grow with it.
            if not (block := self._stream.read(max(BLOCK, (len(held) - self._at) // 2))):
                self._at = len(held)
                return False
            held += block

    def has_opened(self, opening: re.Pattern[bytes]) -> bool:
        """Tells whether the last bracket opened a value of the outermost object, after text that fits `opening`."""
        return self.depth == 2 and bool(opening.search(self._held, max(0, self._at - 256), self._at))

    def take(self) -> tuple[bytes, str | None]:
        """Returns the bytes passed since the last call, and a fault if they were too many."""
        raw, start = bytes(self._held[: self._at]).lstrip(b", \t\r\n"), self._start_of_oversize
        del self._held[: self._at]
        self._at, self._start_of_oversize = 0, None
        if start or len(raw) > self._limit:
            return start or raw[:KEPT_OF_OVERSIZE], too_large(self._limit)
        return raw, None

    def _drop_oversize(self) -> None:
        """Drops the held bytes, and keeps only what says whether a string, and an escape in it, are open."""
        held = self._held
        self._start_of_oversize = self._start_of_oversize or bytes(held[:KEPT_OF_OVERSIZE])
        backslashes = len(held) - len(held.rstrip(b"\\"))
        held[:] = b'"' + b"\\" * (backslashes % 2) if self._at < len(held) else b""
        self._at = 0


def _frames(scanner: _Scanner, key: str) -> Iterator[tuple[str, Frame]]:
    """Yields the frames of `entries`.

    The text before and after the list is closed off, so that each is JSON by itself.
    """
    opening, entry = re.compile(rb'"%s"\s*:\s*\[\Z' % key.encode()), key.removesuffix("s")
    while scanner.advance() and not scanner.has_opened(opening):
        pass
    has_list = scanner.has_opened(opening)
    raw, fault = scanner.take()
    yield HEADER, Frame(1, raw + b"]}" if has_list else raw, fault)
    if not has_list:
        return
    number = 1
    while scanner.depth >= 2:
        if not scanner.advance():
            raw, fault = scanner.take()
            yield f"{entry} {number}", Frame(number, raw, fault or "not valid JSON: the log is cut off here")
            return
        if scanner.depth == 2:
            yield f"{entry} {number}", Frame(number, *scanner.take())
            number += 1
    while scanner.advance():
        pass
    raw, fault = scanner.take()
    yield END, Frame(number, b'{"%s":[' % key.encode() + raw, fault)

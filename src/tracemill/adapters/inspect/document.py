"""The header and the samples of a `.json` log, cut out one at a time, as the whole may not fit in memory."""

import re
from collections.abc import Iterator
from typing import BinaryIO

from tracemill.errors import BadRecord
from tracemill.reading.files import BLOCK, SourceFile
from tracemill.reading.framing import KEPT_OF_OVERSIZE, Frame, too_large
from tracemill.reading.lifting import Decoded, decode_frame

HEADER = "the header"

_UP_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+")*+', re.DOTALL)
_SAMPLES_OPEN = re.compile(rb'"samples"\s*:\s*\[\Z')
_CUT_OFF = "not valid JSON: the log is cut off here"


def entries(file: SourceFile, limit: int) -> Iterator[tuple[str, Decoded]]:
    """The header, then the samples, numbered from 1. What follows them only sums them up, and is not read."""
    number = 0
    try:
        with file.open() as stream:
            for raw, fault in _pieces(_Scanner(stream, limit)):
                yield f"sample {number}" if number else HEADER, decode_frame(Frame(number or 1, raw, fault))
                number += 1
    except BadRecord as error:
        yield f"sample {number}" if number else HEADER, (Frame(number or 1, b"", str(error)), None, 0)


class _Scanner:
    """Steps from bracket to bracket, and holds the bytes passed since the last `take`, up to the limit."""

    def __init__(self, stream: BinaryIO, limit: int) -> None:
        self.depth = 0
        self._stream, self._limit = stream, limit
        self._held, self._at = bytearray(), 0
        self._start_of_oversize: bytes | None = None

    def advance(self) -> bool:
        """Move past the next bracket outside a string. False at the end of the file."""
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
                self._drop()
            # An unfinished string is searched again from its start, so the reads grow with it.
            if not (block := self._stream.read(max(BLOCK, (len(held) - self._at) // 2))):
                self._at = len(held)
                return False
            held += block

    def opened_samples(self) -> bool:
        return self.depth == 2 and bool(_SAMPLES_OPEN.search(self._held, max(0, self._at - 256), self._at))

    def take(self) -> tuple[bytes, str | None]:
        """The bytes passed, and a fault if they were too many."""
        raw, start = bytes(self._held[: self._at]).lstrip(b", \t\r\n"), self._start_of_oversize
        del self._held[: self._at]
        self._at, self._start_of_oversize = 0, None
        if start or len(raw) > self._limit:
            return start or raw[:KEPT_OF_OVERSIZE], too_large(self._limit)
        return raw, None

    def _drop(self) -> None:
        """Keep only what says whether a string, and an escape within it, are open."""
        held = self._held
        self._start_of_oversize = self._start_of_oversize or bytes(held[:KEPT_OF_OVERSIZE])
        backslashes = len(held) - len(held.rstrip(b"\\"))
        held[:] = b'"' + b"\\" * (backslashes % 2) if self._at < len(held) else b""
        self._at = 0


def _pieces(scanner: _Scanner) -> Iterator[tuple[bytes, str | None]]:
    while scanner.advance() and not scanner.opened_samples():
        pass
    has_samples = scanner.opened_samples()
    header, fault = scanner.take()
    yield header + b"]}" if has_samples else header, fault
    while has_samples:
        if not scanner.advance():
            rest, fault = scanner.take()
            yield rest, fault or _CUT_OFF
            return
        if scanner.depth == 2:
            yield scanner.take()
        has_samples = scanner.depth >= 2

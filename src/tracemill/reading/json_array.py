"""Cuts a JSON array of any size into its elements, and finds the way back in after a damaged one."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from tracemill.errors import BadRecord
from tracemill.reading.files import BLOCK, SourceFile
from tracemill.reading.framing import KEPT_OF_OVERSIZE, Frame, too_large
from tracemill.reading.token_json import Decoded, decode_frame

IsRecord = Callable[[dict[str, Any]], object]
OnArray = Callable[[], object]

_parse = json.JSONDecoder(strict=False).raw_decode
_skip = msgspec.json.Decoder(msgspec.Raw).decode
_TRAILING = re.compile(r"trailing characters \(byte (\d+)\)")
_NOT_SPACE = re.compile(rb"[^ \t\r\n]")
_OBJECT = re.compile(rb'\{[ \t\r\n]*"[^"]*"')
_ELEMENT_END = re.compile(rb"[ \t\r\n]*([,\]]|\Z)")
_DAMAGED = object()
# A parser that stops this near the end of what was read may only have met half a word, number or escape.
_MARGIN = 16
_LONGEST_OPENING = 1024


def elements(file: SourceFile, limit: int, is_record: IsRecord, on_array: OnArray = lambda: None) -> Iterator[Decoded]:
    """Yields the decoded elements, numbered from 1. Objects that follow each other with no array around them count.

    Damage leaves quotes and brackets unbalanced, so reading goes on at the next object that `is_record` accepts.
    A file may hold several arrays in a row, and `on_array` is called as each opens.
    """
    number = 1
    try:
        with file.open() as stream:
            window = Window(stream, limit)
            for line, raw, fault in _element_frames(window, is_record, on_array):
                frame, value, surrogates = decode_frame(Frame(number, raw, fault))
                if frame.fault:
                    frame = frame._replace(fault=f"element {number}, from line {line} of the file: {frame.fault}")
                yield frame, value, surrogates
                number += 1
            if window.fault:
                raise BadRecord(window.fault)
    except BadRecord as error:
        yield Frame(number, b"", str(error)), None, 0


class Window:
    """The bytes of a stream that have been read, of which those from `at` on have not been taken yet."""

    def __init__(self, stream: Any, limit: int) -> None:
        self._stream, self.limit = stream, limit
        self.data, self.at = b"", 0
        self.fault: str | None = None
        # An offset in `data`, and the line that it is on.
        self._counted, self._line = 0, 1
        # `data` as Latin-1, in which the standard parser's positions are those of the bytes. It is made when needed.
        self._text = ""

    def line(self) -> int:
        """Returns the line of the next byte."""
        self._line += self.data.count(b"\n", self._counted, self.at)
        self._counted = self.at
        return self._line

    def grow(self) -> bool:
        """Reads on, and tells whether there was more.

        Doubling what is unread means that a value is parsed few times.
        """
        blocks, unread = [], len(self.data) - self.at
        wanted = max(1, min(unread, self.limit + _MARGIN - unread))
        try:
            while wanted > 0 and not self.fault and (block := self._stream.read1(BLOCK)):
                blocks.append(block)
                wanted -= len(block)
        except BadRecord as error:
            self.fault = str(error)
        if blocks:
            self.line()
            self.data = b"".join([memoryview(self.data)[self.at :], *blocks])
            self.at, self._counted, self._text = 0, 0, ""
        return bool(blocks)

    def take(self, size: int) -> bytes:
        """Returns the next `size` bytes, and moves past them."""
        taken = self.data[self.at : self.at + size]
        self.at += len(taken)
        return taken

    def peek(self) -> str:
        """Moves past white space and returns the next byte as a character, or an empty string at the end."""
        while not (found := _NOT_SPACE.search(self.data, self.at)):
            self.at = len(self.data)
            if not self.grow():
                return ""
        self.at = found.start()
        return chr(self.data[self.at])

    def ahead(self, size: int) -> bytes:
        """Returns the next `size` bytes, or as many as there are, without moving past them."""
        while len(self.data) - self.at < size and self.grow():
            pass
        return self.data[self.at : self.at + size]

    def measure(self, most: int | None = None, ending: re.Pattern[bytes] = _ELEMENT_END) -> tuple[bool, int]:
        """Returns whether the value that begins here is whole, and its size or else how far the parser got.

        It reads on for `most` bytes, or up to the limit. `ending` is what must follow a value that is not an object.
        """
        if size := self._strict_object_size():
            return True, size
        value, size = self.parse(most, ending)
        return value is not _DAMAGED, size

    def parse(self, most: int | None = None, ending: re.Pattern[bytes] = _ELEMENT_END) -> tuple[Any, int]:
        """Does as `measure`, but returns the value, in which only ASCII text is right, or else `_DAMAGED`."""
        while True:
            self._text = self._text or self.data.decode("latin-1")
            try:
                value, stop = _parse(self._text, self.at)
            except json.JSONDecodeError as error:
                value, stop = _DAMAGED, len(self.data) if error.msg.startswith("Unterminated") else error.pos
            except (ValueError, RecursionError):
                return _DAMAGED, 0
            stopped_early = stop < len(self.data) - _MARGIN
            is_too_large = len(self.data) - self.at > min(most or self.limit, self.limit) + _MARGIN
            if stopped_early or is_too_large or not self.grow():
                is_fragment = type(value) is not dict and not ending.match(self.data, stop)
                return _DAMAGED if is_fragment else value, stop - self.at

    def opening(self) -> bytes | None:
        """Returns the bytes of the object that begins here, up to the end of its first key."""
        found = _OBJECT.match(self.ahead(_LONGEST_OPENING))
        return found[0] if found else None

    def _strict_object_size(self) -> int | None:
        """Returns the size of the object that begins here, if it is strict JSON and has been read to its end.

        msgspec passes over a value without building it, but tells where that ends only by objecting to what follows.
        """
        if not self.data.startswith(b"{", self.at):
            return None
        end = len(self.data)
        try:
            _skip(memoryview(self.data)[self.at :])
        except (msgspec.DecodeError, RecursionError) as error:
            if not (trailing := _TRAILING.search(str(error))):
                return None
            end = self.at + int(trailing[1]) - 1
        return self.data.rindex(b"}", self.at, end) + 1 - self.at


def _element_frames(window: Window, is_record: IsRecord, on_array: OnArray) -> Iterator[Frame]:
    """Yields a frame for each element, whose `line` is the line of the file on which the element begins."""
    inside, usual_opening = False, None
    while mark := window.peek():
        if mark in ",]" or (mark == "[" and not inside):
            if mark != ",":
                inside = mark == "["
            if mark == "[":
                on_array()
            window.take(1)
            continue
        opening = window.opening()
        is_whole, size = window.measure()
        yield element_frame(window, is_whole, size, is_record, usual_opening or opening)
        if is_whole:
            usual_opening = opening or usual_opening
        else:
            inside = inside and bool(window.peek())
    if inside and not window.fault:
        yield Frame(window.line(), b"", "the array is cut off before its closing bracket")


def element_frame(
    window: Window, is_whole: bool, size: int, is_record: IsRecord, usual_opening: bytes | None, most: int | None = None
) -> Frame:
    """Moves past the element that `measure` found, and returns it. `most` bounds the search after damage."""
    line = window.line()
    if is_whole:
        raw = window.take(size)
    else:
        raw, size = _take_damage(window, size, is_record, usual_opening, most)
    return Frame(line, raw[:KEPT_OF_OVERSIZE], too_large(window.limit)) if size > window.limit else Frame(line, raw)


def _take_damage(
    window: Window, fault_at: int, is_record: IsRecord, usual_opening: bytes | None, most: int | None
) -> tuple[bytes, int]:
    """Moves past a damaged element, and returns what `rejects` keeps of it and its size.

    It ends before the next record, or before another damaged object, past `fault_at`, that opens as records do.
    """
    kept = bytearray(window.take(1))
    size = 1
    while window.at < len(window.data) or window.grow():
        if window.data.startswith(b"{", window.at) and (opening := window.opening()):
            value, _ = window.parse(most)
            another_fault = value is _DAMAGED and size > fault_at and opening == usual_opening
            if another_fault or (value is not _DAMAGED and is_record(value)):
                break
        brace = window.data.find(b"{", window.at + 1)
        passed = window.take(len(window.data) if brace < 0 else brace - window.at)
        size += len(passed)
        if len(kept) <= max(window.limit, KEPT_OF_OVERSIZE):
            kept += passed
    return bytes(kept).rstrip(b", \t\r\n"), size

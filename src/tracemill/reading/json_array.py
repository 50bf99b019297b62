"""Cuts a JSON array of any size into its elements, and finds the way back in after a damaged one."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from tracemill.errors import BadRecord
from tracemill.reading.files import BLOCK, SourceFile
from tracemill.reading.framing import KEPT_OF_OVERSIZE, Frame, too_large
from tracemill.reading.token_json import Decoded, decode_frame

IsRecord = Callable[[dict[str, Any]], object]
OnArray = Callable[[], object]

_parse = json.JSONDecoder(strict=False).raw_decode
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_OBJECT = re.compile(r'\{[ \t\r\n]*"[^"]*"')
_ELEMENT_END = re.compile(r"[ \t\r\n]*([,\]]|\Z)")
DAMAGED = object()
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
    """The unread bytes of a stream as Latin-1 text, so that the standard parser measures values in bytes."""

    def __init__(self, stream: Any, limit: int) -> None:
        self._stream, self.limit = stream, limit
        self.text, self.at, self.line = "", 0, 1
        self.fault: str | None = None

    def grow(self) -> bool:
        """Reads on, and tells whether there was more.

        Doubling what is unread means that a value is parsed few times.
        """
        blocks = [self.text[self.at :]]
        wanted = max(1, min(len(blocks[0]), self.limit + _MARGIN - len(blocks[0])))
        try:
            while wanted > 0 and not self.fault and (block := self._stream.read1(BLOCK)):
                blocks.append(block.decode("latin-1"))
                wanted -= len(block)
        except BadRecord as error:
            self.fault = str(error)
        if len(blocks) > 1:
            self.text, self.at = "".join(blocks), 0
        return len(blocks) > 1

    def take(self, size: int) -> bytes:
        """Returns the next `size` bytes, and moves past them."""
        taken = self.text[self.at : self.at + size]
        self.at += len(taken)
        self.line += taken.count("\n")
        return taken.encode("latin-1")

    def peek(self) -> str:
        """Moves past white space and returns the next character, or an empty string at the end."""
        while not (found := _NOT_SPACE.search(self.text, self.at)):
            self.take(len(self.text))
            if not self.grow():
                return ""
        self.take(found.start() - self.at)
        return found[0]

    def ahead(self, size: int) -> str:
        """Returns the next `size` bytes, or as many as there are, without moving past them."""
        while len(self.text) - self.at < size and self.grow():
            pass
        return self.text[self.at : self.at + size]

    def measure(self, most: int | None = None, ending: re.Pattern[str] = _ELEMENT_END) -> tuple[Any, int]:
        """Returns the value that begins here and its size, or else `DAMAGED` and how far the parser got.

        It reads on for `most` bytes, or up to the limit. `ending` is what must follow a value that is not an object.
        """
        while True:
            try:
                value, stop = _parse(self.text, self.at)
            except json.JSONDecodeError as error:
                value, stop = DAMAGED, len(self.text) if error.msg.startswith("Unterminated") else error.pos
            except (ValueError, RecursionError):
                return DAMAGED, 0
            stopped_early = stop < len(self.text) - _MARGIN
            is_too_large = len(self.text) - self.at > min(most or self.limit, self.limit) + _MARGIN
            if stopped_early or is_too_large or not self.grow():
                is_fragment = type(value) is not dict and not ending.match(self.text, stop)
                return DAMAGED if is_fragment else value, stop - self.at

    def opening(self) -> str | None:
        """Returns the text of the object that begins here, up to the end of its first key."""
        found = _OBJECT.match(self.ahead(_LONGEST_OPENING))
        return found[0] if found else None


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
        value, size = window.measure()
        yield element_frame(window, value, size, is_record, usual_opening or opening)
        if value is DAMAGED:
            inside = inside and bool(window.peek())
        else:
            usual_opening = opening or usual_opening
    if inside and not window.fault:
        yield Frame(window.line, b"", "the array is cut off before its closing bracket")


def element_frame(
    window: Window, value: Any, size: int, is_record: IsRecord, usual_opening: str | None, most: int | None = None
) -> Frame:
    """Moves past the element that `measure` found, and returns it. `most` bounds the search after damage."""
    line = window.line
    if value is DAMAGED:
        raw, size = _take_damage(window, size, is_record, usual_opening, most)
    else:
        raw = window.take(size)
    return Frame(line, raw[:KEPT_OF_OVERSIZE], too_large(window.limit)) if size > window.limit else Frame(line, raw)


def _take_damage(
    window: Window, fault_at: int, is_record: IsRecord, usual_opening: str | None, most: int | None
) -> tuple[bytes, int]:
    """Moves past a damaged element, and returns what `rejects` keeps of it and its size.

    It ends before the next record, or before another damaged object, past `fault_at`, that opens as records do.
    """
    kept = bytearray(window.take(1))
    size = 1
    while window.at < len(window.text) or window.grow():
        if window.text[window.at] == "{" and (opening := window.opening()):
            value, _ = window.measure(most)
            another_fault = value is DAMAGED and size > fault_at and opening == usual_opening
            if another_fault or (value is not DAMAGED and is_record(value)):
                break
        brace = window.text.find("{", window.at + 1)
        passed = window.take(len(window.text) if brace < 0 else brace - window.at)
        size += len(passed)
        if len(kept) <= max(window.limit, KEPT_OF_OVERSIZE):
            kept += passed
    return bytes(kept).rstrip(b", \t\r\n"), size

"""Reads a JSON document of any size whose content lies in lists, such as an export of spans, an entry at a time.

An entry that is small is given whole, with any lists within it. A large one that has such lists is opened in turn.
"""

import re
from collections.abc import Iterator, Set
from contextlib import suppress

from tracemill.errors import BadRecord
from tracemill.model.jsontext import MAX_DEPTH
from tracemill.reading.files import SourceFile
from tracemill.reading.framing import Frame
from tracemill.reading.head import HEAD_BYTES, top_level_keys
from tracemill.reading.json_array import IsRecord, Window, element_frame
from tracemill.reading.token_json import Decoded, decode_frame

# A shorter document is best decoded whole.
LONG_BYTES = 4 << 20

_MEMBER = re.compile(rb'"([^"\\]*)"[ \t\r\n]*:')
_MEMBER_END = re.compile(rb"[ \t\r\n]*([,}]|\Z)")


def opens_long_document(file: SourceFile, keys: Set[str], is_entry: IsRecord) -> bool:
    """Tells whether a file's first object is long and has a list under one of these keys."""
    if file.plain and file.size <= LONG_BYTES:
        return False
    with suppress(BadRecord), file.open() as stream:
        window = Window(stream, LONG_BYTES)
        if window.peek() == "[":
            window.take(1)
        if window.peek() and _has_lists(window, keys, is_entry) and len(window.ahead(LONG_BYTES + 1)) > LONG_BYTES:
            is_whole, size = window.measure()
            # A damaged line of JSONL is no reason to give up its lines.
            return size > LONG_BYTES or (not is_whole and b"\n{" not in window.ahead(LONG_BYTES))
    return False


def entries(file: SourceFile, limit: int, keys: Set[str], is_entry: IsRecord) -> Iterator[Decoded]:
    """Yields the decoded entries of the lists under these keys, each with the line on which it begins.

    `is_entry` tells an innermost entry by its keys alone. After damage, reading goes on at the next of those.
    """
    try:
        with file.open() as stream:
            window = Window(stream, limit)
            yield from map(decode_frame, _entry_frames(window, keys, is_entry))
            if window.fault:
                yield Frame(window.line(), b"", window.fault), None, 0
    except BadRecord as error:
        yield Frame(1, b"", str(error)), None, 0


def _entry_frames(window: Window, keys: Set[str], is_entry: IsRecord) -> Iterator[Frame]:
    """Yields a frame for each entry, and passes over the brackets and the other members around them."""
    depth, was_damaged, small = 0, False, min(LONG_BYTES // 4, window.limit)
    while mark := window.peek():
        if mark in ",[]}":
            depth += (mark == "[") - (mark in "]}")
            window.take(1)
            continue
        if mark == '"' and (member := _MEMBER.match(window.ahead(1024))):
            window.take(member.end())
            if window.peek() in "[{" and member[1].decode("latin-1") in keys:
                continue
            is_whole, size = window.measure(ending=_MEMBER_END)
            if is_whole:
                window.take(size)
                continue
        else:
            is_whole, size = window.measure(small)
            if (not is_whole or size > small) and depth < MAX_DEPTH and _has_lists(window, keys, is_entry):
                depth += 1
                window.take(1)
                continue
            if not is_whole:
                is_whole, size = window.measure()
        was_damaged |= not is_whole
        yield element_frame(window, is_whole, size, is_entry, window.opening(), LONG_BYTES)
    if depth and not was_damaged and not window.fault:
        yield Frame(window.line(), b"", "not valid JSON: the document is cut off before its closing brackets")


def _has_lists(window: Window, keys: Set[str], is_entry: IsRecord) -> bool:
    """Tells whether the object that begins here is one around entries."""
    found = top_level_keys(window.ahead(HEAD_BYTES))
    return not keys.isdisjoint(found) and not is_entry(dict.fromkeys(found))

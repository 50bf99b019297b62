"""Turn the bytes of a file that a person saved into text. A wrong guess would garble it, so none is made."""

import json

from tracemill.errors import BadRecord


class NotUtf8(BadRecord):
    def __init__(self, line: int) -> None:
        super().__init__('not UTF-8. Save the file as UTF-8, which a spreadsheet calls "CSV UTF-8"')
        self.line = line


def decode(raw: bytes) -> str:
    """Returns the text of UTF-8 or marked UTF-16, without the byte-order mark."""
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise NotUtf8(error.object.count(b"\n", 0, error.start) + 1) from None
    # No text holds this, but UTF-16 with no mark does, and can otherwise pass for UTF-8.
    if "\0" in text:
        raise NotUtf8(text.count("\n", 0, text.index("\0")) + 1)
    return text

"""Keeps logged text as text in Markdown, CSV cells and the terminal."""

import re
from collections.abc import Iterable, Sequence

# How Python holds the bytes of a name that are not UTF-8. Neither JSON nor Arrow can.
NOT_UTF8 = re.compile("[\ud800-\udfff]")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# The control characters that JSON allows as they are, and the line ends that only some readers know.
_CONTROL_IN_JSON = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_MARKUP = re.compile(r"[\\`*\[\]|#~!$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def for_terminal(text: str) -> str:
    """Spells out control characters, except for line ends and tabs."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def json_for_terminal(text: str) -> str:
    """Returns the same JSON value, with no control character left unescaped."""
    if text.isascii():
        return text.replace("\x7f", "\\u007f")
    return _CONTROL_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def for_markdown(text: object) -> str:
    """Returns the text as one line with no live markup."""
    line = for_terminal(" ".join(str(text).split()))
    return _MARKUP.sub(lambda found: "\\" + found[0], line).translate(_ENTITIES)


def for_csv(text: str) -> str:
    """Puts a quote before a cell that opens like a formula, which a spreadsheet would run."""
    return "'" + text if text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else text


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Returns a table in which every cell is escaped. None is N/A, and a float has four decimals."""

    def cell(value: object) -> str:
        if value is None:
            return "N/A"
        return f"{value:.4f}" if isinstance(value, float) else for_markdown(value)

    lines = [map(cell, header), ["---"] * len(header), *(map(cell, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)

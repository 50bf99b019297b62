"""The outermost keys of a JSON object of which only the beginning is at hand."""

import re

_STRING_OR_BRACKET = re.compile(rb'"((?:[^"\\]++|\\.)*+)(?:"(\s*:)?|\\?\Z)|([\[{])|([\]}])', re.DOTALL)


def top_level_keys(data: bytes, until: str | None = None) -> list[str]:
    """In order, and no further than the key `until`. Empty if the data does not open an object."""
    keys: list[str] = []
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(data) if data.lstrip().startswith(b"{") else ():
        depth += bool(token[3]) - bool(token[4])
        if depth == 1 and token[2]:
            keys.append(token[1].decode(errors="replace"))
        if depth == 0 or keys[-1:] == [until]:
            break
    return keys

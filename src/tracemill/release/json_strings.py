"""The strings inside JSON text: read them decoded, and replace some while every other byte stays."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

# The key that a string is the value of, or "", and the string.
Keyed = tuple[str, str]

# An object becomes a tuple of pairs, which keeps the values of a repeated key.
_decode = json.JSONDecoder(object_pairs_hook=tuple).decode
_OPENINGS, _OPENING_BYTES = ("{", "[", '"'), (b"{", b"[", b'"')
# A whole number this long may be an account or a PIN, so it counts as a string.
_LONG_NUMBER = 10**6
_TOKEN = re.compile(r'("(?:[^"\\]++|\\.)*+")|(\d{7,}+(?![.eE]))|-?\d[\d.eE+-]*')


def strings_in(text: str | bytes) -> list[Keyed] | None:
    """Keys and values in the order of the text. None if it is not JSON."""
    if text[:16].lstrip()[:1] not in (_OPENING_BYTES if type(text) is bytes else _OPENINGS):
        return None
    found: list[Keyed] = []
    try:
        _collect(_parsed(text), "", found)
    except (ValueError, RecursionError):
        return None
    return found


def with_strings(text: str, old: Sequence[Keyed], new: Sequence[str]) -> str:
    """`old` is what `strings_in` gave, and `new` has a string for each of them."""
    pairs = zip(old, new)

    def replace(token: re.Match[str]) -> str:
        if not token.lastindex:
            return token[0]
        (_, before), after = next(pairs)
        return token[0] if after == before else json.dumps(after, ensure_ascii=token[0].isascii())

    return _TOKEN.sub(replace, text)


def _parsed(text: str | bytes) -> Any:
    """For our own messages msgspec is quicker, and has lost no repeated key if it writes the same text back."""
    if isinstance(text, str):
        return _decode(text)
    if text.startswith(b'{"role":"'):
        with suppress(msgspec.MsgspecError, UnicodeError):
            if msgspec.json.encode(value := msgspec.json.decode(text)) == text:
                return value
    return _decode(text.decode())


def _collect(value: Any, key: str, found: list[Keyed]) -> None:
    kind = type(value)
    if kind is tuple or kind is dict:
        pairs = value.items() if kind is dict else value
        for name, item in pairs:
            found.append(("", name))
            if name == "value":
                # As in {"name": "DB_PASSWORD", "value": "..."}.
                name = next((text for label, text in pairs if label in ("name", "key") and type(text) is str), name)
            if type(item) is str:
                found.append((name, item))
            else:
                _collect(item, name, found)
    elif kind is list:
        for item in value:
            _collect(item, key, found)
    elif kind is str or (kind is int and value >= _LONG_NUMBER):
        found.append((key, str(value)))

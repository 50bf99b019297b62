"""Reads the strings inside JSON text, and replaces some of them while every other byte stays."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from tracemill.release.redaction.cues import names_a_secret

# UTF-8 bytes are quicker, since most texts then never become strings. `Raw` is JSON that we wrote ourselves.
Text = str | bytes | msgspec.Raw
# A label and a string. The label is most often the key that the string stands under, and may be empty.
Keyed = tuple[str, str]

# An object becomes a tuple of pairs, which keeps the values of a repeated key.
_decode = json.JSONDecoder(object_pairs_hook=tuple).decode
_OPENINGS = {str: ("{", "[", '"'), bytes: (b"{", b"[", b'"')}
# A whole number this long may be an account or a PIN, so it counts as a string.
_LONG_NUMBER = 10**6
# Deeper JSON counts as plain text. Left to the recursion limit, that would depend on the caller.
DEEPEST_JSON = 200
# Keys that say nothing of their value, so a neighbour may.
_NEUTRAL_KEYS = frozenset(["value", "Value", "ParameterValue", "val", "default", "text"])
_LONGEST_LABEL = 80
_TOKEN = re.compile(r'("(?:[^"\\]++|\\.)*+")|(\d{7,}+(?![.eE]))|-?\d[\d.eE+-]*')


def strings_in(text: Text) -> list[Keyed] | None:
    """Returns the keys and values of JSON in the order of the text, or None if the text is not JSON."""
    if not isinstance(text, msgspec.Raw) and text[:16].lstrip()[:1] not in _OPENINGS[type(text)]:
        return None
    found: list[Keyed] = []
    try:
        _collect(_parsed(text), "", found)
    except (ValueError, RecursionError):
        return None
    return found


def with_strings(text: str, old: Sequence[Keyed], new: Sequence[str]) -> str:
    """Returns the JSON text with other strings. `old` is what `strings_in` gave, and `new` has one for each."""
    pairs = zip(old, new, strict=False)

    def replace(token: re.Match[str]) -> str:
        if not token.lastindex:
            return token[0]
        (_, before), after = next(pairs)
        if after == before:
            return token[0]
        stays_a_number = token[2] and re.fullmatch("[1-9][0-9]*", after)
        return after if stays_a_number else json.dumps(after, ensure_ascii=token[0].isascii())

    return _TOKEN.sub(replace, text)


def as_string(text: Text) -> str:
    return text if isinstance(text, str) else str(text, "utf-8")


def as_bytes(text: Text) -> bytes:
    """Encodes a text as UTF-8, with a `?` for each lone surrogate, which JSON inside a string can spell."""
    return text.encode(errors="replace") if isinstance(text, str) else bytes(text)


def plain_strings(text: Text, label: str = "") -> Iterator[Keyed]:
    """Yields the text, or if it is JSON each string in it, through any JSON that those strings hold in turn."""
    inner = strings_in(text)
    if inner is None:
        yield label, as_string(text)
    else:
        for name, value in inner:
            yield from plain_strings(value, name)


def _parsed(text: Text) -> Any:
    """Parses JSON. msgspec is quicker but drops a repeated key, so it gets only the JSON that we wrote."""
    with suppress(msgspec.MsgspecError, UnicodeError):
        if isinstance(text, msgspec.Raw):
            return msgspec.json.decode(text)
    return _decode(as_string(text))


def _collect(value: Any, key: str, found: list[Keyed], depth: int = 0) -> None:
    """Appends each string within a JSON value to `found`, with the label that its surroundings give it."""
    if depth > DEEPEST_JSON:
        raise ValueError("nested too deeply")
    kind = type(value)
    if kind is tuple or kind is dict:
        pairs = value.items() if kind is dict else value
        outer = f"{key} " if key and names_a_secret(key) else ""
        for name, item in pairs:
            found.append(("", name))
            if name in _NEUTRAL_KEYS:
                name = _label(pairs, name)
            elif name == "key" and any(other.startswith("user") for other, _ in pairs):
                name = "user key"
            if type(item) is str:
                found.append((outer + name, item))
            else:
                _collect(item, (outer + name)[-_LONGEST_LABEL:], found, depth + 1)
    elif kind is list:
        label = key
        for item in value:
            _collect(item, label, found, depth + 1)
            # As in ["login", "-p", "..."].
            is_label = type(item) is str and len(item) < _LONGEST_LABEL and (item[:1] == "-" or names_a_secret(item))
            label = f"{key} {item}" if is_label else key
    elif kind is str or (kind is int and value >= _LONG_NUMBER):
        found.append((key, str(value)))


def _label(pairs: Iterable[tuple[str, Any]], neutral_key: str) -> str:
    """Returns the neighbour that names a value, as `name` does in {"name": "DB_PASSWORD", "value": "..."}."""
    texts = (text for name, text in pairs if name != neutral_key and type(text) is str and len(text) < _LONGEST_LABEL)
    return next(filter(names_a_secret, texts), neutral_key)

"""Turns a message into pieces of text for a person to read, and folds long ones. Attachments are only named."""

import difflib
import math
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from tracemill.model.jsontext import dumps
from tracemill.model.media import hash_in, image_address

_NAME_KEYS = ("title", "filename", "name", "tool_name")
_TYPE_KEYS = ("media_type", "mime_type", "mimeType", "format")
_PLACE_KEYS = ("url", "uri", "path", "file_url", "file_id")
_CONTENT_KEYS = ("url", "data", "file_data")
# What harnesses call the text that an edit replaces, and the text that it puts there.
_EDIT_KEYS = [(f"old{end}", f"new{end}") for end in ("_string", "_str", "_text", "String", "Text", "")]
_PATCH_OPENINGS = ("*** Begin Patch", "diff --git ", "--- a/")
# Matching lines can take time with the square of their number.
_MOST_LINES_MATCHED = 2000


class Piece(NamedTuple):
    """One part of a message, as plain text that is not yet escaped for any output."""

    kind: Literal["reasoning", "text", "attachment", "call"]
    text: str
    # For an output that can show more than text: a call's `name` and `arguments`, and an image's address.
    call: Mapping[str, Any] | None = None
    url: str | None = None


def pieces(message: Mapping[str, Any]) -> Iterator[Piece]:
    """Yields the reasoning, text, attachments and calls of a message that is shaped as chat templates take it."""
    if reasoning := message.get("reasoning_content"):
        yield Piece("reasoning", reasoning)
    content = message["content"]
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, str) and part.get("type") != "text":
            yield Piece("attachment", _describe_attachment(part), url=image_address(part))
        elif text := part if isinstance(part, str) else part.get("text"):
            yield Piece("text", text)
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        text = f"{name} {arguments}" if isinstance(arguments, str) else _format_call(name, arguments)
        yield Piece("call", text, call["function"])


def as_diff(arguments: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns the edits among a call's arguments as a diff, which may be empty, and the other arguments."""
    diffs, others = [], dict(arguments)
    for old, new in _EDIT_KEYS:
        if isinstance(others.get(old), str) and isinstance(others.get(new), str) and others[old] != others[new]:
            diffs.append(_diff(others.pop(old), others.pop(new)))
    for key, value in list(others.items()):
        if isinstance(value, str) and value.startswith(_PATCH_OPENINGS):
            diffs.append(others.pop(key).rstrip("\n"))
        elif key == "edits" and value and isinstance(value, list) and all(isinstance(edit, dict) for edit in value):
            edits = list(map(as_diff, value))
            if all(diff for diff, _ in edits):
                del others[key]
                for number, (diff, rest) in enumerate(edits, 1):
                    diffs += [f"@@ edit {number} {dumps(rest) if rest else ''}", diff]
    return "\n".join(diffs), others


def _diff(old: str, new: str) -> str:
    """Returns all lines of both texts, each behind `-`, `+` or a space."""
    before, after = (text.split("\n") if text else [] for text in (old, new))
    if len(before) + len(after) > _MOST_LINES_MATCHED:
        return "\n".join([*(f"-{line}" for line in before), *(f"+{line}" for line in after)])
    # The first three lines are headers.
    return "\n".join(list(difflib.unified_diff(before, after, n=_MOST_LINES_MATCHED))[3:])


def _format_call(name: str, arguments: Mapping[str, Any]) -> str:
    """Writes a call as its name and JSON arguments. An argument of several lines follows below, as text."""
    long = {key: value for key, value in arguments.items() if isinstance(value, str) and "\n" in value.strip()}
    short = {key: value for key, value in arguments.items() if key not in long}
    heading = f"{name} {dumps(short)}" if short or not long else name
    return "\n".join([heading, *(f"{key}:\n{textwrap.indent(text.rstrip(), '  ')}" for key, text in long.items())])


def _describe_attachment(part: Mapping[str, Any]) -> str:
    """Names an attachment by its type, name, place and size.

    Providers put these facts on the part itself, or in an object just within it.
    """
    levels = [*(value for value in part.values() if isinstance(value, dict)), part]
    facts = {key: value for level in levels for key, value in level.items() if isinstance(value, str)}
    name, kind, place, content = (
        next(filter(None, map(facts.get, keys)), "") for keys in (_NAME_KEYS, _TYPE_KEYS, _PLACE_KEYS, _CONTENT_KEYS)
    )
    if content.startswith("data:"):
        header, _, content = content.partition(",")
        kind, place = header.removeprefix("data:").partition(";")[0], ""
    elif hash_in(content):
        kind, place, content = content.removeprefix("media:").partition(";")[0] or kind, "", ""
    words = [facts.get("type", "unknown").removesuffix("_url"), name, kind, place]
    is_text = facts.get("type") == "text" or kind.startswith("text/")
    # Anything but text is in base64, which takes four characters for three bytes.
    size = len(content) if is_text else len(content) * 3 // 4
    if size and not place:
        words.append(f"{math.ceil(size / 1000):,} kB")
    return ", ".join(word[:200] for word in words if word)


def fold(text: str, most_lines: int, most_characters: int) -> tuple[str, str, str]:
    """Splits a long text into its start, the middle to fold away, and its end, where a command says how it went."""
    if len(text) <= most_characters * 1.2 and text.count("\n") < most_lines + 2:
        return text, "", ""
    # The line in which the characters run out is shown only if there is no other.
    opening = text[: most_characters * 2 // 3].split("\n")
    head = "\n".join((opening[:-1] if any(opening[:-1]) else opening)[: most_lines * 2 // 3])
    closing = text[len(head) :][-(most_characters // 3) :].split("\n")
    tail = "\n".join((closing[1:] if any(closing[1:]) else closing)[-(most_lines // 3) :])
    return head, text[len(head) : len(text) - len(tail)], tail


def describe_folded(text: str) -> str:
    """Says how much text was folded away, as in `12 more lines`."""
    lines = text.strip("\n").count("\n") + 1
    return f"{lines:,} more lines" if lines > 1 else f"{len(text):,} more characters"

"""What a message says, as pieces of text for a person to read. Attachments are named and never printed."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from tracemill.model.jsontext import dumps

_NAMES = ("title", "filename", "name", "tool_name")
_KINDS = ("media_type", "mime_type", "mimeType", "format")
_PLACES = ("url", "uri", "path", "file_url", "file_id")
_CONTENTS = ("url", "data", "file_data")


class Piece(NamedTuple):
    kind: Literal["reasoning", "text", "attachment", "call"]
    text: str


def pieces(message: Mapping[str, Any]) -> Iterator[Piece]:
    """`message` is as chat templates take it."""
    if reasoning := message.get("reasoning_content"):
        yield Piece("reasoning", reasoning)
    content = message["content"]
    for part in content if isinstance(content, list) else [content]:
        text = part if isinstance(part, str) else part["text"] if part.get("type") == "text" else None
        if text != "":
            yield Piece("attachment", _attachment(part)) if text is None else Piece("text", text)
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        yield Piece("call", f"{name} {arguments}" if isinstance(arguments, str) else _call(name, arguments))


def _call(name: str, arguments: Mapping[str, Any]) -> str:
    """An argument of several lines, such as a file or a script, is hard to read as JSON, so it follows as text."""
    long = {key: value for key, value in arguments.items() if isinstance(value, str) and "\n" in value.strip()}
    short = {key: value for key, value in arguments.items() if key not in long}
    heading = f"{name} {dumps(short)}" if short or not long else name
    return "\n".join([heading, *(f"{key}:\n{textwrap.indent(text.rstrip(), '  ')}" for key, text in long.items())])


def _attachment(part: Mapping[str, Any]) -> str:
    """Providers put the facts on the part itself, or in an object just within it."""
    levels = [*(value for value in part.values() if isinstance(value, dict)), part]
    facts = {key: value for level in levels for key, value in level.items() if isinstance(value, str)}
    name, kind, place, content = (
        next(filter(None, map(facts.get, keys)), "") for keys in (_NAMES, _KINDS, _PLACES, _CONTENTS)
    )
    if content.startswith("data:"):
        header, _, content = content.partition(",")
        kind, place = header.removeprefix("data:").partition(";")[0], ""
    size = (
        0
        if place
        else len(content)
        if facts.get("type") == "text" or kind.startswith("text/")
        else len(content) * 3 // 4
    )
    words = [
        facts.get("type", "unknown").removesuffix("_url"),
        name,
        kind,
        place,
        f"{-(-size // 1000):,} kB" if size else "",
    ]
    return ", ".join(word[:200] for word in words if word)


def fold(text: str, most_lines: int, most_characters: int) -> tuple[str, str, str]:
    """The start, what is folded away, and the end, which is where a command says how it went."""
    if len(text) <= most_characters * 1.2 and text.count("\n") < most_lines + 2:
        return text, "", ""
    # The line in which the characters run out is shown only if there is no other.
    opening = text[: most_characters * 2 // 3].split("\n")
    head = "\n".join((opening[:-1] if any(opening[:-1]) else opening)[: most_lines * 2 // 3])
    closing = text[len(head) :][-(most_characters // 3) :].split("\n")
    tail = "\n".join((closing[1:] if any(closing[1:]) else closing)[-(most_lines // 3) :])
    return head, text[len(head) : len(text) - len(tail)], tail


def amount(text: str) -> str:
    lines = text.strip("\n").count("\n") + 1
    return f"{lines:,} more lines" if lines > 1 else f"{len(text):,} more characters"

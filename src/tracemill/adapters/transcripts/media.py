"""Puts a record's `images` where its messages mark them, and notes the media that a conversation lacks.

A mark is `<image>` in the text, or an image part that has nothing but its type.
"""

import re
from typing import Any, cast

from tracemill.adapters.checker import has_media_mark
from tracemill.folder.schema.tables import Message
from tracemill.model.incomplete import Gap
from tracemill.model.jsontext import dumps, loads

_MARK = "<image>"
MEDIA_KEYS = frozenset("image images audio audios video videos".split())
_MEDIA_FILE = re.compile(
    r"(?i)\A(data:|https?://)|\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp[34]|flac|ogg|m4a|mov|avi|mkv|webm)(\Z|\?)"
)
_SLOT = {"type": "image"}
# How each kind of image begins in base64.
_MEDIA_TYPES = {"iVBOR": "image/png", "/9j/": "image/jpeg", "R0lGOD": "image/gif", "UklGR": "image/webp"}


def place_images(messages: list[Message], images: list[Any]) -> bool:
    """Fills each mark with the next image, and returns True. No file is opened.

    Returns False and changes nothing unless there is exactly one image for each mark.
    """
    marked = [(message, parts) for message in messages if _SLOT in (parts := _parts_with_slots(message))]
    urls = [_url(image) for image in images]
    if None in urls or len(urls) != sum(parts.count(_SLOT) for _, parts in marked):
        return False
    filled = ({"type": "image_url", "image_url": {"url": url}} for url in urls)
    for message, parts in marked:
        message.parts = dumps([next(filled) if part == _SLOT else part for part in parts])
    return True


def note_missing_media(messages: list[Message], rest: dict[str, Any]) -> None:
    """Sets a gap on each message that stands for media which were not placed. `rest` is what is left of the record."""
    lists_media = not MEDIA_KEYS.isdisjoint(rest) and any(rest.get(key) for key in MEDIA_KEYS)
    is_unmarked = lists_media and not any(message.parts or has_media_mark(message) for message in messages)
    if is_unmarked and any(_holds_media(rest.get(key)) for key in MEDIA_KEYS):
        # Trainers put media that no message marks at the very start.
        messages[0].gap = Gap.NO_MEDIA
    for message in messages:
        if lists_media and has_media_mark(message):
            message.gap = message.gap or Gap.NO_MEDIA


def _holds_media(listed: Any) -> bool:
    """Checks whether a value is a media file or a list with one. An `image` may also name a Docker image."""
    if type(listed) is list:
        return any(map(_holds_media, listed))
    if type(listed) is dict:
        return "bytes" in listed
    return type(listed) is str and bool(_MEDIA_FILE.search(listed))


def _parts_with_slots(message: Message) -> list[Any]:
    """Returns a message's parts, or else its text cut into parts at each `<image>`."""
    if message.parts:
        return cast(list[Any], loads(message.parts))
    parts: list[Any] = []
    for text in (message.content or "").split(_MARK):
        parts += [_SLOT, {"type": "text", "text": text}] if text else [_SLOT]
    return parts[1:]


def _url(image: Any) -> str | None:
    """Returns the URL of an image that is a path, a URL, or the `{bytes, path}` that `datasets` stores."""
    if type(image) is dict and type(data := image.get("bytes")) is str:
        kinds = (kind for start, kind in _MEDIA_TYPES.items() if data.startswith(start))
        return f"data:{next(kinds, 'application/octet-stream')};base64,{data}"
    url = image.get("path") if type(image) is dict else image
    return url if type(url) is str else None

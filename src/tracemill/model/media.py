"""Finds the attachments in a message's parts, and swaps their Base64 for references to `tables/media` and back.

A reference stands where the Base64 stood, so a part keeps its logged shape:

    data:image/png;base64,iVBORw0...    becomes    media:image/png;sha256,9f86d0...
    UklGRiQAAABXQVZF...                 becomes    media:;sha256,60303a...

Folders of format version 1, releases and hooks hold the Base64 itself, so whatever reads an image takes both.
"""

import binascii
import re
from base64 import b64decode, b64encode
from collections.abc import Callable
from enum import StrEnum
from typing import Any

from tracemill.model.jsontext import dumps, loads

# Larger images are refused. These bound the memory that reading and decoding one can take.
MOST_IMAGE_BYTES = 64 << 20
MOST_PIXELS = 64_000_000

# The key in `messages.extra` that has the logged path of each of a message's images, or null for one that had none.
IMAGE_FILES = "image_files"
# Every `parts` that holds an attachment or names an image has a match. Arrow can search for it too.
MAY_HOLD_MEDIA = r'"(?:url|image_url|image|path|data|bytes|file_data|content|blob)":"|"data:'

_REFERENCE = re.compile(r"media:([\w.+/;=-]*);sha256,([0-9a-f]{64})", re.ASCII)
_REFERENCE_IN_JSON = re.compile(rf'(?<!"text":)(?<!\\)"{_REFERENCE.pattern}"', re.ASCII)
_DATA_URL = re.compile(r"data:([\w.+/;=-]{1,200});base64,", re.ASCII)
_BASE64_KEYS = frozenset(("data", "bytes", "file_data", "content", "blob"))
# A shorter text may be Base64 by chance, and takes less room than a reference.
_SHORTEST_BARE = 64
_TYPE_KEYS = ("media_type", "mediaType", "mime_type", "mimeType")
_IMAGE_PARTS = ("image", "image_url", "input_image", "output_image", "computer_screenshot")
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "image/bmp": re.compile(rb"BM....\0\0\0\0", re.DOTALL),
    "image/tiff": re.compile(rb"II\*\0|MM\0\*"),
}

# Takes a media type and the bytes, stores them, and returns their hash.
Keep = Callable[[str, bytes], str]
# Takes a hash, and returns the bytes if it has them.
Read = Callable[[str], bytes | None]


class LostImage(StrEnum):
    """Why a reply is incomplete although all its text is whole. It is stored in `messages.incomplete`."""

    UNREAD = "a reply follows an image that cannot be read"
    # A trainer may fetch it, so the views that pass addresses on still take the reply.
    LINKED = "a reply follows an image that is only linked"


def excused_reasons(strips_attachments: bool) -> frozenset[str]:
    """Returns the values of `messages.incomplete` that do not keep a reply out of every view."""
    return frozenset(LostImage if strips_attachments else [LostImage.LINKED])


def image_type(data: bytes) -> str | None:
    """Returns the media type that an image's first bytes show, or None if they are not those of an image."""
    return next((name for name, signature in _SIGNATURES.items() if signature.match(data)), None)


def reference(media_type: str, sha256: str) -> str:
    """Returns what stands for an attachment. With no media type, it stands for bare Base64."""
    return f"media:{media_type};sha256,{sha256}"


def hash_in(address: str) -> str | None:
    """Returns the hash in a reference, or None if the address is no reference."""
    found = _REFERENCE.fullmatch(address)
    return found[2] if found else None


def hashes_in(parts: str) -> list[str]:
    """Returns the hash of each attachment that this JSON refers to."""
    return [sha256 for _, sha256 in _REFERENCE_IN_JSON.findall(parts)]


def inline_bytes(address: str) -> bytes | None:
    """Returns the bytes of a data URL, or None if the address is another kind or its Base64 is broken."""
    header, _, payload = address.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        return None
    try:
        return b64decode(payload, validate=True) or None
    except ValueError:
        # Some writers break it into lines, leave off the padding or use the alphabet for URLs.
        letters = "".join(payload.split()).rstrip("=")
    try:
        return b64decode(letters + "=" * (-len(letters) % 4), b"-_", validate=True) or None
    except ValueError:
        return None


def image_address(part: Any) -> str | None:
    """Returns a part's image as a reference, a data URL, a URL or a path. Returns None if it has no image."""
    if type(part) is not dict or part.get("type") not in _IMAGE_PARTS:
        return None
    for holder in (part.get("image_url"), part.get("source"), part):
        if type(holder) is not dict:
            continue
        if type(data := holder.get("data")) is str:
            return data if data.startswith(("data:", "media:")) else f"data:;base64,{data}"
        for key in ("url", "image_url", "image", "path"):
            if type(address := holder.get(key)) is str:
                return address
    return None


def with_references(parts: str, keep: Keep) -> str:
    """Hands each attachment in `parts` to `keep`, and returns the parts with references in their places."""
    if not re.search(MAY_HOLD_MEDIA, parts):
        return parts
    logged = loads(parts)
    replaced = _replaced(logged, keep)
    return parts if replaced == logged else dumps(replaced)


def with_base64(parts: str, read: Read) -> str:
    """Undoes `with_references`, on parts or on the JSON of a whole message."""

    def spelled(found: re.Match[str]) -> str:
        if (data := read(found[2])) is None:
            return found[0]
        header = f"data:{found[1]};base64," if found[1] else ""
        return f'"{header}{binascii.b2a_base64(data, newline=False).decode()}"'

    return _REFERENCE_IN_JSON.sub(spelled, parts) if ";sha256," in parts else parts


def _replaced(value: Any, keep: Keep) -> Any:
    """Returns a JSON value with a reference for each attachment in it."""
    if type(value) is list:
        return [_replaced(item, keep) for item in value]
    if type(value) is not dict or value.get("type") == "text":
        return value
    declared = next((value[key] for key in _TYPE_KEYS if type(value.get(key)) is str), "application/octet-stream")
    replaced = {}
    for key, item in value.items():
        if type(item) is not str:
            item = _replaced(item, keep)
        elif key != "text" and (url := _DATA_URL.match(item)) and (data := inline_bytes(item)):
            item = reference(url[1], keep(image_type(data) or url[1].partition(";")[0], data))
        elif key in _BASE64_KEYS and (data := _bare_bytes(item)):
            item = reference("", keep(image_type(data) or declared, data))
        replaced[key] = item
    return replaced


def _bare_bytes(text: str) -> bytes | None:
    """Decodes Base64 that no header announces. It must be spelled just as it would be written back."""
    if len(text) < _SHORTEST_BARE:
        return None
    try:
        data = b64decode(text, validate=True)
    except ValueError:
        return None
    return data if b64encode(data).decode() == text else None

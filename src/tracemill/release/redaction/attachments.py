"""Finds the files that a text holds in Base64. Redacts those that are text, and takes out the others.

With `--keep-images`, an image stays and loses everything but its pixels.
"""

import base64
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote, unquote_to_bytes

import polars as pl
import pyarrow as pa

from tracemill.model.media import MOST_PIXELS
from tracemill.release.redaction.json_strings import DEEPEST_JSON, Text, as_bytes, as_string, strings_in, with_strings
from tracemill.release.redaction.policy import Policy
from tracemill.release.redaction.redactor import Change, Finding, Redactor, SpanCache, chunks

REMOVED = "[attachment removed]"
# The kinds of finding: a file that was taken out, and an image that lost its metadata.
ATTACHMENT, METADATA = "attachment", "metadata"

# How PNG, GIF, TIFF, WebP and WAV, PDF, ZIP, gzip, MP3 and Ogg files begin in Base64.
_OPENINGS = "iVBORw0KGgo|R0lGOD|SUkqA|TU0AK|UklGR|JVBERi0|UEsDB|H4sIA|SUQzA|SUQzB|T2dnUw"
# These add JPEG, BMP, and the container of AVIF, HEIC and MP4.
_SIGNATURES = rf"{_OPENINGS}|(?:\\?/|_)9j\\*[/_](?:[427_]|\\*/)|Qk[0-3][A-Za-z0-9+/_-]{{5}}AAAAA|AAAA[A-Z]GZ0eX"
# A text that holds a file has one of these.
_MARKS = (";base64,", *_OPENINGS.split("|"), "/9j", "_9j", "AAAAA", "GZ0eX")
_HEADER = r"data:(?P<type>[\w.+-]+/[\w.+-]+)?(?P<parameters>(?:;[\w.+-]+=[^;,\s\"]*)*)"
# Base64 has two alphabets. Where a text quotes JSON or a Python string, its slashes and line breaks may be escaped.
_PLAIN = "[A-Za-z0-9+/_-]"
_LETTER = rf"(?:{_PLAIN}|\\++/)"
_BREAK = r"(?:\r?\n|(?:\\++r)?\\++n)"
_ESCAPE = re.compile(r"\\+[rn]?")
# Tools such as `base64` break their output into lines.
_LINE = rf"{_LETTER}{{60,80}}+{_BREAK}(?={_LETTER}{{60}}|{_LETTER}*+=|{_LETTER}++(?:{_BREAK}|\Z|\\*+[\"']))"
_PAYLOAD = rf"(?:{_LINE})*+(?:{_PLAIN}++|\\++/)*+={{0,2}}"
_IN_TEXT = re.compile(rf"(?:(?P<header>{_HEADER};base64,)|(?={_SIGNATURES}))(?={_LETTER}{{16}})(?P<payload>{_PAYLOAD})")
_DATA_URL = re.compile(rf"{_HEADER}(?P<base64>;base64)?,(?P<payload>.+)", re.DOTALL)
_BASE64 = re.compile(r"[A-Za-z0-9+/_\r\n-]+={0,2}\s*")
# Every text that holds an attachment has a match.
_HINT = rf'base64|b64_json|(?:data|bytes|blob)\\*":|mime_?[tT]ype|media_?[tT]ype|"data:|{_SIGNATURES}'

_TYPE_KEYS = ("media_type", "mediaType", "mime_type", "mimeType")
_BASE64_KEYS = ("base64", "b64_json", "file_data")
_DATA_KEYS = ("data", "bytes", "blob")
# The keys and types under which providers put a file.
_HOLDERS = frozenset(
    "image images image_url input_image audio input_audio output_audio video input_video file input_file document "
    "inlineData inline_data blob binary resource screenshot computer_screenshot".split()
)
_SHORTEST_UNDECLARED = 16
_NEVER_TEXT = ("image/", "audio/", "video/", "font/", "application/pdf")

_IMAGE_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF")
_ORIENTATION = 0x0112
# What Pillow reports of how the pixels are stored, as opposed to who made them, where and when.
_NO_METADATA = re.compile(
    "jfif.*|adobe.*|dpi|aspect|gamma|srgb|chromaticity|transparency|background|progressi.*|interlace|compression"
    "|version|loop|duration"
)
# Within a JPEG's compressed data, 0xFF is followed only by a zero or a restart marker.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_END_OF_IMAGE, _COMMENT, _APPLICATION = 0xD9, 0xFE, range(0xE0, 0xF0)
_PNG_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_PNG_END = b"\0\0\0\0IEND\xae\x42\x60\x82"
_JPEG_END = b"\xff\xd9"
_IMAGE_ENDS = {"PNG": _PNG_END, "JPEG": _JPEG_END, "GIF": b"\0;"}
_COLOUR_TRANSFORM = b"\xff\xee\x00\x0eAdobe"


class _File(NamedTuple):
    """A file that was found in a text."""

    # Its spelling in the log, which is a whole data URL or bare Base64.
    spelled: str
    media_type: str | None
    # None if the Base64 is broken.
    data: bytes | None

    @property
    def text(self) -> str | None:
        """Returns the file's content if it is UTF-8 text, and else None."""
        if self.data is None or (self.media_type or "").startswith(_NEVER_TEXT):
            return None
        try:
            # Such a PDF may be all ASCII, and still hold compressed streams.
            return None if b"\0" in self.data or self.data.startswith(b"%PDF") else self.data.decode()
        except UnicodeDecodeError:
            return None

    def respelled(self, data: bytes, media_type: str | None = None) -> str:
        """Spells other data as this file was spelled: as a data URL or as bare Base64."""
        encoded = base64.b64encode(data).decode()
        if not self.spelled.startswith("data:"):
            return encoded
        if media_type:
            return f"data:{media_type};base64,{encoded}"
        header = self.spelled.partition(",")[0]
        return f"{header},{encoded if header.endswith(';base64') else quote(data)}"


class FullRedactor(Redactor):
    """A redactor that also looks into attachments. Whatever a release publishes goes through one."""

    def __init__(self, policy: Policy, surveyed: SpanCache | None = None, known_clean: Collection[int] = ()) -> None:
        super().__init__(policy, surveyed, known_clean)
        self._keeps_images = policy.keep_images

    def redact(self, texts: Iterable[Text | None]) -> dict[str, Change]:
        """Returns the change of each text that needs one, in its attachments or in the text around them."""
        changes: dict[str, Change] = {}
        for chunk in chunks(filter(None, texts)):
            holders = {at: as_string(chunk[at]) for at in _suspects(chunk)}
            cleaned = self._clean_attachments(set(holders.values()))
            for at, text in holders.items():
                if text in cleaned:
                    chunk[at] = cleaned[text].text
            further = super().redact(chunk)
            changes |= further
            for text, (new, findings) in cleaned.items():
                last = further.get(new, Change(new, []))
                changes[text] = Change(last.text, findings + last.findings)
        return changes

    def removes_file_from(self, text: str) -> bool:
        """Tells whether `redact` takes an image or another file out of this text."""
        for file in _files_in(text, 0):
            if (content := file.text) is None:
                if self._pixels(file) is None:
                    return True
            elif self.removes_file_from(content):
                return True
        return False

    def _pixels(self, file: _File) -> tuple[str, bytes] | None:
        """Returns the media type and bytes of the image to publish, or None if the file is left out."""
        return pixels_only(file.data) if self._keeps_images and file.data else None

    def _clean_attachments(self, texts: Collection[str]) -> dict[str, Change]:
        """Returns the change that each text needs for its files alone: each is redacted, removed or made bare."""
        held = {text: list(dict.fromkeys(_files_in(text, 0))) for text in texts}
        contents = {file: file.text for files in held.values() for file in files}
        redacted = self.redact(contents.values()) if contents else {}
        changes = {}
        for text, files in held.items():
            new: dict[str, str] = {}
            findings: list[Finding] = []
            for file in files:
                rule = file.media_type or "unknown type"
                if (content := contents[file]) is not None:
                    if content in redacted:
                        new[file.spelled] = file.respelled(redacted[content].text.encode())
                        findings += redacted[content].findings
                    continue
                if (bare := self._pixels(file)) is None:
                    new[file.spelled] = REMOVED
                    findings.append(Finding(ATTACHMENT, rule, file.spelled, REMOVED))
                    continue
                media_type, data = bare
                if data != file.data:
                    new[file.spelled] = file.respelled(data, media_type)
                    findings.append(Finding(METADATA, rule, file.spelled, ""))
                    # The type of bare Base64 stands in a string of its own, and the image may have become a PNG.
                    if file.media_type and not file.spelled.startswith("data:"):
                        new[file.media_type] = media_type
            if new:
                changes[text] = Change(_replaced(text, new, 0), findings)
        return changes


def with_attached_texts(texts: Iterable[Text | None]) -> Iterator[Text | None]:
    """Yields the texts, and the content of each text attachment in them."""
    for chunk in chunks(filter(None, texts)):
        yield from chunk
        yield from (file.text for at in _suspects(chunk) for file in _files_in(as_string(chunk[at]), 0))


def may_hold_attachments(texts: pa.Array) -> list[int]:
    """Returns the positions of at least the texts that hold an attachment."""
    return pl.Series(texts).str.contains(_HINT).arg_true().to_list()


def _suspects(texts: Sequence[Text]) -> list[int]:
    """Returns what `may_hold_attachments` does, for texts that are Python objects."""
    encoded = pa.array(list(map(as_bytes, texts)), pa.large_binary())
    return may_hold_attachments(encoded.view(pa.large_string()))


def _files_in(text: str, depth: int) -> Iterator[_File]:
    """Yields the files in a plain text, or in JSON and the JSON within its strings."""
    if depth > DEEPEST_JSON or (strings := strings_in(text)) is None:
        # The expression has no first letter to seek, so it is slow on texts that cannot match.
        if len(text) > _SHORTEST_UNDECLARED and any(mark in text for mark in _MARKS):
            yield from (_File(m[0], m["type"], _decoded(m["payload"])) for m in _IN_TEXT.finditer(text))
        return
    whole = list(_whole_files(json.loads(text), False, 0))
    yield from whole
    known = {file.spelled for file in whole}
    for _, string in strings:
        if len(string) > _SHORTEST_UNDECLARED and string not in known:
            yield from _files_in(string, depth + 1)


def _whole_files(value: Any, in_holder: bool, depth: int) -> Iterator[_File]:
    """Yields the strings of a JSON value that are files by their place. A holder is an object that stands for one."""
    if depth > DEEPEST_JSON:
        return
    if isinstance(value, str):
        if in_holder and (url := _DATA_URL.fullmatch(value)):
            data = _decoded(url["payload"]) if url["base64"] else unquote_to_bytes(as_bytes(url["payload"]))
            yield _File(value, url["type"], data)
        elif in_holder and re.match(_SIGNATURES, value) and _BASE64.fullmatch(value):
            yield _File(value, None, _decoded(value))
    elif isinstance(value, list):
        for item in value:
            yield from _whole_files(item, in_holder, depth + 1)
    elif isinstance(value, dict) and (kind := str(value.get("type"))) != "text":
        media_type = next((value[key] for key in _TYPE_KEYS if isinstance(value.get(key), str)), None)
        says_base64 = "base64" in (kind, value.get("encoding"))
        has_type = media_type is not None or "format" in value
        is_holder = in_holder or says_base64 or kind in _HOLDERS or media_type is not None
        for key, item in value.items():
            has_data = key in _DATA_KEYS or (key == "content" and (says_base64 or media_type is not None))
            if isinstance(item, str) and (key in _BASE64_KEYS or (is_holder and has_data)) and _BASE64.fullmatch(item):
                is_declared = says_base64 or key in _BASE64_KEYS or (key != "content" and has_type)
                if is_declared or len(item) >= _SHORTEST_UNDECLARED or item.endswith("="):
                    yield _File(item, media_type, _decoded(item))
            else:
                yield from _whole_files(item, is_holder or key in _HOLDERS, depth + 1)


def _decoded(payload: str) -> bytes | None:
    """Decodes Base64 of either alphabet. Returns None for anything else, such as a payload that a proxy shortened."""
    letters = "".join(_ESCAPE.sub("", payload).split()).rstrip("=")
    try:
        return base64.b64decode(letters + "=" * (-len(letters) % 4), b"-_", validate=True)
    except ValueError:
        return None


def _replaced(text: str, new: dict[str, str], depth: int) -> str:
    """Puts in each file's new spelling. JSON keeps every other byte."""
    if text in new:
        return new[text]
    if depth > DEEPEST_JSON or (strings := strings_in(text)) is None:
        if not any(mark in text for mark in _MARKS):
            return text
        return _IN_TEXT.sub(lambda match: new.get(match[0], match[0]), text)
    return with_strings(text, strings, [_replaced(string, new, depth + 1) for _, string in strings])


# Each later row of a conversation holds the same images again.
@lru_cache(32)
def pixels_only(data: bytes) -> tuple[str, bytes] | None:
    """Returns the media type and bytes of an image with the same pixels. None if the data is no readable image.

    An upright PNG or JPEG is not compressed again. Any other image becomes a PNG. Only the first frame stays.
    """
    from PIL import Image, ImageOps

    try:
        image = Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
        if image.width * image.height > MOST_PIXELS:
            return None
        image.load()
        if image.format in ("PNG", "JPEG", "MPO") and image.getexif().get(_ORIENTATION, 1) == 1:
            if image.format == "PNG":
                return "image/png", _bare_png(data)
            return "image/jpeg", _bare_jpeg(data)
        upright = ImageOps.exif_transpose(image)
        if upright.has_transparency_data or upright.mode not in ("1", "L", "I;16", "RGB"):
            upright = upright.convert("RGBA" if upright.has_transparency_data else "RGB")
        upright.info = {}
        upright.save(file := io.BytesIO(), "PNG")
    except Exception:
        # Pillow's decoders raise errors of many kinds on damaged files.
        return None
    return "image/png", file.getvalue()


def is_bare_image(data: bytes) -> bool:
    """Tells whether the data is an image that has no metadata."""
    if pixels_only(data) is None:
        return False
    from PIL import Image

    image = Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
    image.load()
    # Pillow does not report what follows the end of the image.
    if not data.endswith(_IMAGE_ENDS.get(image.format or "", b"")):
        return False
    return not image.getexif() and all(_NO_METADATA.fullmatch(str(key)) for key in image.info)


def _bare_png(data: bytes) -> bytes:
    """Keeps the chunks that make the picture. Each has a length, a name, its data and a checksum."""
    kept, at = [data[:8]], 8
    while (name := data[at + 4 : at + 8]) not in (b"IEND", b""):
        end = at + 12 + int.from_bytes(data[at : at + 4])
        if name in _PNG_CHUNKS:
            kept.append(data[at:end])
        at = end
    return b"".join([*kept, _PNG_END])


def _bare_jpeg(data: bytes) -> bytes:
    """Drops the comments, the applications' segments and whatever follows the image, such as a second picture."""
    kept, at = [data[:2]], 2
    while (marker := _JPEG_MARKER.search(data, at)) and (kind := marker[0][1]) != _END_OF_IMAGE:
        end = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        is_metadata = kind == _COMMENT or kind in _APPLICATION
        kept.append(data[at : marker.start()])
        if not is_metadata or data.startswith(_COLOUR_TRANSFORM, marker.start()):
            kept.append(data[marker.start() : end])
        at = end
    return b"".join([*kept, data[at : marker.start() if marker else None], _JPEG_END])

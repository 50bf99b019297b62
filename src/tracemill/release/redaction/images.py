"""Take everything but the pixels out of an image."""

import io
import re
from functools import lru_cache

_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF")
_ORIENTATION = 0x0112
# What Pillow reports of how the pixels are stored, as opposed to who made them, where and when.
_HARMLESS = re.compile(
    "jfif.*|adobe.*|dpi|aspect|gamma|srgb|chromaticity|transparency|background|progressi.*|interlace|compression"
    "|version|loop|duration"
)
# Within a JPEG's compressed data, 0xFF is followed only by a zero or a restart marker.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_END_OF_IMAGE, _COMMENT, _APPLICATION = 0xD9, 0xFE, range(0xE0, 0xF0)
_PNG_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_PNG_END = b"\0\0\0\0IEND\xae\x42\x60\x82"
_COLOUR_TRANSFORM = b"\xff\xee\x00\x0eAdobe"


# Each later row of a conversation holds the same images again.
@lru_cache(32)
def pixels_only(data: bytes) -> tuple[str, bytes] | None:
    """Returns the media type and bytes of an image with the same pixels. None if the data is no readable image.

    An upright PNG or JPEG is not compressed again. Any other image becomes a PNG. Only the first frame stays.
    """
    from PIL import Image, ImageOps

    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        image.load()
        if image.format in ("PNG", "JPEG", "MPO") and image.getexif().get(_ORIENTATION, 1) == 1:
            return ("image/png", _bare_png(data)) if image.format == "PNG" else ("image/jpeg", _bare_jpeg(data))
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
    """Says whether the data is an image that has no metadata."""
    if pixels_only(data) is None:
        return False
    from PIL import Image

    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    image.load()
    return not image.getexif() and all(_HARMLESS.fullmatch(str(key)) for key in image.info)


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
    return b"".join([*kept, data[at : marker.start() if marker else None], b"\xff\xd9"])

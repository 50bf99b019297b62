"""Loads, checks and measures the images of conversations, and applies `--max-images`.

Only this module decodes images in a build, so no other needs Pillow.
"""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import accumulate, groupby
from typing import Any

import xxhash
from msgspec.structs import replace

from tracemill.errors import require_extra
from tracemill.folder.media import Media
from tracemill.model.conversation import Conversation
from tracemill.model.jsontext import loads
from tracemill.model.media import MOST_IMAGE_BYTES, MOST_PIXELS, hash_in, image_address, inline_bytes
from tracemill.model.message import Message, Part, encode_part
from tracemill.views.tokens.estimate import TOKEN
from tracemill.views.tokens.ruler import Ruler
from tracemill.views.trainer_json import LIST_CONTENT

# What stands where `--max-images` took an image out.
OLDER_IMAGE = "[image removed]"

# How the keys begin under which a view remarks on a refused image, and on a processor that it could not use.
REFUSED, NO_PROCESSOR = "refused: ", "no processor: "

_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF")
# The estimate is one token for each square of this many pixels a side, as Qwen2.5-VL takes, and two that enclose them.
_PATCH = 28
# The most that a template puts around the user's turn into which a tool's images move, with the note left behind.
_AROUND_MOVED = 24


class BadImage(Exception):
    """No trainer could take an image. The message says why."""


def checked_size(data: bytes) -> tuple[int, int]:
    """Decodes an image, and returns its width and height. Raises `BadImage`, before decoding if it is too large."""
    require_extra("PIL", "vision", "training on images")
    from PIL import Image

    if len(data) > MOST_IMAGE_BYTES:
        raise BadImage(f"it is larger than {MOST_IMAGE_BYTES >> 20} MiB")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height <= MOST_PIXELS:
                image.load()
                return image.size
    except Image.DecompressionBombError:
        pass
    except Exception:
        # Pillow's decoders raise errors of many kinds on damaged files.
        raise BadImage("it is corrupt, or not a PNG, JPEG, GIF, WebP, BMP or TIFF image") from None
    raise BadImage(f"it has more than {MOST_PIXELS:,} pixels")


class Images:
    """The images of one shard, by the addresses in its messages. `model` is what `--tokenizer` names."""

    def __init__(self, media: Media, model: str | None = None) -> None:
        self._media, self._model = media, model
        # By the hash of an address: the image's size, or why it was refused.
        self._checked: dict[int, tuple[int, int] | str] = {}
        # What the build should warn of.
        self.remarks: list[str] = []

    def take_remarks(self) -> list[str]:
        """Returns the remarks that were made since the last call."""
        remarks, self.remarks = self.remarks, []
        return remarks

    def read(self, address: str) -> bytes | None:
        """Returns the bytes of an image, or None if the logs do not hold them."""
        digest = hash_in(address)
        return self._media.read(digest) if digest else inline_bytes(address)

    def size(self, address: str) -> tuple[int, int] | None:
        """Returns the width and height of an image, or None if the logs do not hold it. Raises `BadImage`."""
        key = xxhash.xxh3_128_intdigest(address.encode())
        if key not in self._checked:
            if (data := self.read(address)) is None:
                return None
            try:
                self._checked[key] = checked_size(data)
            except BadImage as error:
                self._checked[key] = str(error)
        checked = self._checked[key]
        if isinstance(checked, str):
            raise BadImage(checked)
        return checked

    def tokens(self, address: str) -> int:
        """Returns the tokens that an image takes. One that no row can hold takes none."""
        try:
            size = self.size(address)
        except BadImage:
            return 0
        if size is None:
            return 0
        if self._has_processor and self._model:
            try:
                return _processor_tokens(self._model, size)
            except Exception as error:
                # Some processors refuse certain shapes, such as a very narrow one.
                self.remarks.append(NO_PROCESSOR + _first_line(error))
        return math.ceil(size[0] / _PATCH) * math.ceil(size[1] / _PATCH) + 2

    @cached_property
    def _has_processor(self) -> bool:
        """Whether the model comes with a processor for images, which can be loaded."""
        try:
            return bool(self._model) and hasattr(_processor(self._model), "image_processor")
        except Exception as error:
            # transformers raises errors of many kinds, most often for a package that this processor needs.
            self.remarks.append(NO_PROCESSOR + _first_line(error))
            return False


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@lru_cache(1)
def _processor(model: str) -> Any:
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(model, trust_remote_code=False)


@lru_cache(4096)
def _processor_tokens(model: str, size: tuple[int, int]) -> int:
    """Returns by how many tokens an image of this size lengthens a prompt, as the model's processor makes it."""
    from PIL import Image

    processor = _processor(model)

    def length(*images: Any) -> int:
        content = [*({"type": "image"} for _ in images), {"type": "text", "text": "?"}]
        text = processor.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
        return len(processor(text=[text], images=[list(images)] if images else None)["input_ids"][0])

    return length(Image.new("RGB", size)) - length()


class ImageRuler(Ruler):
    """A ruler that counts images too."""

    def __init__(self, tokenizer: Any | None, images: Images) -> None:
        super().__init__(tokenizer)
        # A bound method here would be a cycle, and keep each shard's images in memory until the next collection.
        self._image_tokens = lru_cache(1024)(partial(_tokens_of_images, images))

    def length(self, messages: Sequence[str], tools: Sequence[str] | None) -> int:
        # An estimate is made of costs, which have the images already.
        images = sum(self._image_tokens(text) for text in messages if LIST_CONTENT in text) if self.is_exact else 0
        return super().length(messages, tools) + images

    def cost(self, text: str) -> int:
        return super().cost(text) + (TOKEN * self._image_tokens(text) if LIST_CONTENT in text else 0)


def _tokens_of_images(images: Images, text: str) -> int:
    """Counts the tokens of the images in a message's JSON."""
    message = loads(text)
    parts = message["content"] if type(message.get("content")) is list else ()
    tokens = sum(images.tokens(address) for address in map(image_address, parts) if address is not None)
    return tokens + (_AROUND_MOVED if tokens and message["role"] == "tool" else 0)


def with_latest_images(conversation: Conversation, limit: int) -> Iterator[Conversation]:
    """Yields conversations in which each trained reply has behind it the latest `limit` images that it saw.

    Replies that lose the same images share one, and every reply is trained in exactly one.
    """
    counts = [sum(map(_is_image, message.read_parts())) if message.parts else 0 for message in conversation.messages]
    if sum(counts) <= limit:
        yield conversation
        return
    totals = list(accumulate(counts))
    messages, done = list(conversation.messages), 0
    for surplus, run in groupby(conversation.trained_places(), lambda at: max(0, totals[at] - limit)):
        # The messages before `done` have lost all their images.
        while surplus and done < len(messages):
            before = totals[done] - counts[done]
            if counts[done]:
                messages[done] = _without_images(conversation.messages[done], surplus - before)
            if totals[done] >= surplus:
                break
            done += 1
        places = list(run)
        start = conversation.with_messages(conversation.path[: places[-1] + 1], messages[: places[-1] + 1])
        yield replace(start, trained=frozenset(conversation.path[at] for at in places))


def _is_image(part: Part) -> bool:
    return image_address(encode_part(part)) is not None


def _without_images(message: Message, count: int) -> Message:
    """Returns a message with a mark in the place of each of its first `count` images."""
    parts = message.read_parts()
    for at in [at for at, part in enumerate(parts) if _is_image(part)][:count]:
        parts[at] = OLDER_IMAGE
    changed = replace(message)
    changed.set_content(parts)
    return changed

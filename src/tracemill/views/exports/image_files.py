"""Writes the images of an export as files beside it, as ms-swift and LLaMA-Factory take them.

A line lists its files under `images`, and has `<image>` in its text where each stands. Until the line is written, the
text holds a mark that names the file, so that a format can join, reorder and cut messages as if they were plain text.
"""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import IO, Any

from tracemill.folder.paths import IMAGES
from tracemill.folder.shards import view_files
from tracemill.model.jsontext import dumps, loads
from tracemill.model.media import image_address, image_type, inline_bytes
from tracemill.views.exports.target import ExportTarget
from tracemill.views.images import BadImage, checked_size
from tracemill.views.trainer_json import MessageDict

_TAG = "<image>"
# It is enclosed in characters of Unicode's private use area.
_MARK = re.compile(f"\ue000({IMAGES}/[0-9a-f]{{32}}\\.[a-z]+)\ue001")
_MEDIA_TAG = re.compile("<(?:image|video|audio)>")


@contextmanager
def image_lines(target: ExportTarget) -> Iterator["ImageLines"]:
    """Yields the writer of an export's lines, which are all written once the block ends."""
    with tempfile.TemporaryFile() as waiting:
        lines = ImageLines(target, waiting)
        yield lines
        lines.write_waiting()


class ImageLines:
    """The writer of lines that may have images.

    `datasets` takes a column's type from the first lines, and an empty list does not tell it. So the lines with no
    image wait in a file until one that has any is written. If none has, no line gets the key `images`.
    """

    def __init__(self, target: ExportTarget, waiting: IO[bytes]) -> None:
        self._target, self._waiting = target, waiting
        self._may_have_images = bool(view_files(target.files, target.export.media_view or "", target.split))
        # The images of the latest conversation, by their file names.
        self._images: dict[str, bytes] = {}

    def marked(self, messages: list[MessageDict]) -> list[MessageDict]:
        """Returns the messages with text and marks in place of their parts, wherever the parts allow that.

        OpenAI takes no image in a tool's result, so agents send it as a user's turn of its own. These formats take no
        such turn there, so it goes back into the result.
        """
        self._images = {}
        written: list[MessageDict] = []
        for logged in messages:
            message = self._marked(logged) if type(logged["content"]) is list else logged
            text, before = message["content"], written[-1] if written else {}
            is_only_images = message is not logged and type(text) is str and not _MARK.sub("", text)
            if (
                is_only_images
                and (before.get("role"), message["role"]) == ("tool", "user")
                and type(before["content"]) is str
            ):
                written[-1] = before | {"content": before["content"] + text}
            else:
                written.append(message)
        return written

    def check(self, before: MessageDict, message: MessageDict) -> str | None:
        """Refuses a message whose image cannot be exported, or whose own text would be taken for an image."""
        if self._images and type(message["content"]) is str and (found := _MEDIA_TAG.search(message["content"])):
            return f"a text holds {found[0]}, which the trainer would take for a file"
        return message.get("refusal")

    def write(self, line: dict[str, Any]) -> None:
        """Writes a line that was made from the latest conversation, and the files of its images."""
        target, names = self._target, list[str]()
        if self._images:
            line = self._with_tags(line, names)
        if not self._may_have_images:
            target.write(line)
        elif not (names or target.images):
            self._waiting.write(dumps(line).encode() + b"\n")
        else:
            is_first = not target.images
            for name in names:
                if name not in target.images and target.save_image:
                    target.images.add(name)
                    target.save_image(name, self._images[name])
            target.write(line | {"images": names})
            if is_first:
                self.write_waiting()

    def write_waiting(self) -> None:
        """Writes the lines that waited for the first image."""
        self._waiting.seek(0)
        for text in self._waiting:
            self._target.write(loads(text) | ({"images": []} if self._target.images else {}))
        self._waiting.truncate(0)

    def _marked(self, message: MessageDict) -> MessageDict:
        """Returns a message as text. If it has a part that cannot become a file, it keeps its parts."""
        if message["role"] not in ("user", "tool"):
            return message
        text, follows_text = "", False
        for part in message["content"]:
            if type(part) is dict and part.get("type") == "text":
                text += "\n" * follows_text + str(part.get("text") or "")
                follows_text = True
                continue
            if (data := inline_bytes(image_address(part) or "")) is None:
                return message
            if self._target.save_image is None:
                return message | {"refusal": "an image needs a file beside the export, which a stream cannot have"}
            digest = sha256(data).hexdigest()
            name = f"{IMAGES}/{digest[:32]}.{(image_type(data) or 'image/bin').partition('/')[2]}"
            try:
                if name not in self._target.images:
                    checked_size(data)
            except BadImage as error:
                return message | {"refusal": f"an image is refused, as {error} (--view vision names its file and line)"}
            self._images[name] = data
            text, follows_text = f"{text}\ue000{name}\ue001", False
        return message | {"content": text}

    def _with_tags(self, value: Any, names: list[str]) -> Any:
        """Returns a value with a tag for each mark in its texts, and adds their files to `names` in order."""

        def tag(found: re.Match[str]) -> str:
            if found[1] not in self._images:
                return found[0]
            names.append(found[1])
            return _TAG

        if type(value) is dict:
            return {key: self._with_tags(item, names) for key, item in value.items()}
        if type(value) is list:
            return [self._with_tags(item, names) for item in value]
        return _MARK.sub(tag, value) if type(value) is str else value

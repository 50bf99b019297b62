"""Makes the view `vision`: one reply a row, behind its context and the images in that."""

from collections.abc import Iterator
from typing import Any

from tracemill.folder.schema.views import Picture, Vision
from tracemill.model.conversation import Conversation
from tracemill.model.jsontext import loads
from tracemill.model.media import IMAGE_FILES, LostImage, hash_in, image_address
from tracemill.model.message import Message
from tracemill.views.images import REFUSED, BadImage
from tracemill.views.reasons import LeftOut, Reason
from tracemill.views.trainer_json import as_text, exact_json, has_parts, holds_media, tools_json
from tracemill.views.view_input import ViewInput

_IMAGE_PART = {"type": "image"}
# What a tool's result says if it had nothing but images.
_MOVED = "[see the image below]"


class _Unfit(Exception):
    """A message holds something that no row can. Its argument is the reason."""


def vision(trace: ViewInput, conversation: Conversation) -> Iterator[Vision | LeftOut]:
    """Yields a row for each trained reply."""
    prompt, unfit = _Prompt(trace), None
    for at in range(max(conversation.trained_places(), default=-1) + 1):
        node, message = conversation.path[at], conversation.messages[at]
        if unfit is None and (at == 0 or conversation.fits(at + 1)):
            try:
                prompt.add(node, message, trace.json(conversation, at, at + 1)[0])
            except _Unfit as error:
                unfit = error.args[0]
        if node not in conversation.trained:
            continue
        if at == 0:
            yield LeftOut(Reason.NO_PROMPT)
        elif unfit or not conversation.fits(at + 1):
            yield LeftOut(unfit or Reason.TOO_LONG)
        else:
            yield Vision(
                *trace.ids,
                reward=trace.reward([node]),
                branch=conversation.branch,
                nodes=[node],
                num_tokens=trace.recorded_length(conversation, at + 1),
                prompt=prompt.messages[:-1],
                completion=prompt.messages[-1:],
                tools=tools_json(conversation.tools),
                images=prompt.pictures(),
                edited=conversation.is_edited(at + 1),
            )


class _Prompt:
    """The start of a conversation as a trainer takes it, which grows by one message at a time.

    TRL and most templates pass over the images in a tool's result. So those move into a user's turn after the results.
    """

    def __init__(self, trace: ViewInput) -> None:
        self._trace, self._images = trace, trace.context.images
        # The JSON of each message.
        self.messages: list[str] = []
        self._addresses: list[str] = []
        self._pictures: list[Picture] = []
        # How many images of the latest results still wait for their turn.
        self._moved = 0

    def add(self, node: int, message: Message, text: str) -> None:
        """Adds a message, whose JSON in a text view is `text`. Raises `_Unfit`."""
        if self._moved and message.role not in ("tool", "user"):
            self.messages.append(exact_json({"role": "user", "content": [_IMAGE_PART] * self._moved}))
            self._moved = 0
        # TRL would put all of a row's images into the first user's turn that is a plain string, so none is.
        if message.role != "user" and not has_parts(text):
            self.messages.append(text)
            return
        if message.role == "assistant":
            raise _Unfit(Reason.BEHIND_MEDIA)
        written = loads(text)
        parts = self._parts(node, written["content"])
        if message.role == "tool":
            self._moved += parts.count(_IMAGE_PART)
            written["content"] = "\n".join(part["text"] for part in parts if part != _IMAGE_PART) or _MOVED
        else:
            written["content"] = [_IMAGE_PART] * self._moved + parts or [{"type": "text", "text": ""}]
            self._moved = 0
        self.messages.append(exact_json(written))

    def pictures(self) -> list[Picture]:
        """Returns the images so far. Each is loaded once, and only if a row needs it."""
        for address in self._addresses[len(self._pictures) :]:
            self._pictures.append(Picture(self._images.read(address) or b""))
        return list(self._pictures)

    def _parts(self, node: int, content: str | list[Any]) -> list[dict[str, str]]:
        """Returns a content as parts that are text or stand for an image, and notes the images."""
        parts: list[dict[str, str]] = []
        for part in [content] if isinstance(content, str) else content:
            if (address := image_address(part)) is not None:
                self._check(address, node)
                self._addresses.append(address)
                parts.append(_IMAGE_PART)
            elif holds_media(exact_json([part])):
                raise _Unfit(Reason.BEHIND_MEDIA)
            elif text := as_text(part.get("text", "") if type(part) is dict and part["type"] == "text" else part):
                parts.append({"type": "text", "text": text})
        return parts

    def _check(self, address: str, node: int) -> None:
        """Raises `_Unfit` unless a trainer can decode the image."""
        try:
            size = self._images.size(address)
        except BadImage as error:
            self._images.remarks.append(f"{REFUSED}{self._name_of(address, node)}: {error}")
            raise _Unfit(Reason.BAD_IMAGE) from None
        if size is None:
            raise _Unfit((LostImage.LINKED if "://" in address else LostImage.UNREAD).value)

    def _name_of(self, address: str, node: int) -> str:
        """Names an image by its file or else its hash, and by the log that holds it."""
        tree, digest = self._trace.tree, hash_in(address)
        name = f"the image {digest:.12}" if digest else "an image"
        if node < tree.size:
            extra = loads(tree.column("extra")[node] or "{}")
            logged = filter(None, map(image_address, loads(tree.nodes[node].parts or "[]")))
            files = dict(zip(logged, extra.get(IMAGE_FILES, ()) if type(extra) is dict else (), strict=False))
            name = files.get(address) or name
        path, line = self._trace.context.places[tree.row].values()
        return f"{name} in {path}" + (f", line {line}" if line else "")

"""Moves the attachments of messages into `tables/media`, in the same way for every format. No image is decoded."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from tracemill.adapters.metadata import opening_task
from tracemill.folder.schema.tables import Episode, Message, Trace
from tracemill.model.jsontext import dumps, loads
from tracemill.model.media import (
    IMAGE_FILES,
    MAY_HOLD_MEDIA,
    Keep,
    LostImage,
    hash_in,
    image_address,
    image_type,
    reference,
    with_references,
)
from tracemill.model.message import Image, encode_part
from tracemill.reading.image_files import ImageFiles, Sighting

_may_hold_media = re.compile(MAY_HOLD_MEDIA).search
# An address that is no path. A single letter is a Windows drive.
_SCHEME = re.compile(r"(?!file://)[A-Za-z][\w+.-]+:(//|\w+/)")


class Attachments:
    """The collector of the attachments in one part of the input. `keep` stores each."""

    def __init__(self, keep: Keep, files: ImageFiles) -> None:
        self._keep, self._files = keep, files
        # What was found for each log and each path that it gives.
        self.sightings: dict[tuple[str, str], Sighting] = {}

    def collect(self, episode: Episode) -> list[tuple[Trace, dict[int, LostImage]]]:
        """Stores an episode's attachments and leaves references. Returns the nodes with an image that cannot be had."""
        losses = []
        for trace in episode.traces:
            nodes = [node for node, message in enumerate(trace.messages) if message.parts and _is_holder(message.parts)]
            if nodes and (lost := self._collect(episode, trace, nodes)):
                losses.append((trace, lost))
        return losses

    def _collect(self, episode: Episode, trace: Trace, nodes: list[int]) -> dict[int, LostImage]:
        logged = trace.messages
        # The adapter may use its rows again for another shard, which would lack what the references stand for.
        messages = trace.messages = list(logged)
        for node in nodes:
            messages[node] = self._with_files(replace(logged[node]), trace.path or episode.path)
        has_files = any(messages[node].parts != logged[node].parts for node in nodes)
        # Every trial calls its first screenshot by the same name, so the path does not tell tasks apart.
        if has_files and episode.task_key == opening_task(logged, {})[0]:
            episode.task_key = opening_task(messages, {})[0]
        lost = {}
        for node in nodes:
            messages[node].parts = parts = with_references(messages[node].parts or "", self._keep)
            if why := _lost_image(loads(parts), logged[node].parts or ""):
                lost[node] = why
        return lost

    def _with_files(self, message: Message, log: str) -> Message:
        """Stores the image files that a message names, and gives it references. Its `extra` keeps the paths."""
        parts = loads(message.parts or "")
        names: list[str | None] = []
        for at, part in enumerate(parts if type(parts) is list else ()):
            if (address := image_address(part)) is not None:
                stored = self._stored_file(log, address) if _is_path(address) else None
                names.append(address if stored else None)
                if stored:
                    parts[at] = _with_address(part, stored)
        if any(names):
            message.parts = dumps(parts)
            if type(extra := loads(message.extra or "{}")) is dict:
                message.extra = dumps(extra | {IMAGE_FILES: names})
        return message

    def _stored_file(self, log: str, name: str) -> str | None:
        """Returns the reference to a file, or None if it cannot be read."""
        sighting, data = self._files.read(log, name)
        self.sightings[log, name] = sighting
        if data is None or (media_type := image_type(data)) is None:
            return None
        sighting.sha256 = self._keep(media_type, data)
        return reference(media_type, sighting.sha256)


def any_attachment(parts: Iterable[Any] | pa.Array) -> bool:
    """Checks whether any of these values of the column `parts` may hold an attachment."""
    return any(map(_is_holder, filter(None, parts.drop_null().to_pylist() if isinstance(parts, pa.Array) else parts)))


def mark_replies_behind(trace: Trace, lost: Mapping[int, LostImage]) -> None:
    """Marks the replies behind the lost images as incomplete.

    Some views excuse these reasons, so they are given only to replies that have no other.
    """
    reasons: list[LostImage | None] = []
    for node, message in enumerate(trace.messages):
        earlier = None if message.parent is None else reasons[message.parent]
        reasons.append(earlier if earlier is LostImage.UNREAD else lost.get(node, earlier))
        if earlier and message.sampled and not message.incomplete:
            message.incomplete = earlier.value


def _is_holder(parts: Any) -> bool:
    return type(parts) is str and bool(_may_hold_media(parts))


def _is_path(address: str) -> bool:
    return not (address.startswith(("data:", "media:")) or _SCHEME.match(address))


def _lost_image(parts: Any, logged: str) -> LostImage | None:
    """Returns why some image of these parts is not in the tables, or None if all are."""
    reason = None
    for address in map(image_address, parts if type(parts) is list else ()):
        # A reference that the log itself held is one into some other folder.
        if address is None or (hash_in(address) and address not in logged):
            continue
        if not _SCHEME.match(address) or address.startswith(("data:", "media:")):
            return LostImage.UNREAD
        reason = LostImage.LINKED
    return reason


def _with_address(part: dict[str, Any], address: str) -> dict[str, Any]:
    """Returns an image part with another address. One in OpenAI's shape keeps its settings."""
    if type(part.get("image_url")) is dict:
        return part | {"image_url": part["image_url"] | {"url": address}}
    return encode_part(Image(address))

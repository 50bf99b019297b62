"""TRANSITION"""

from tracemill.adapters.episodes import has_media_mark  # noqa: F401
from tracemill.folder.schema.tables import Message
from tracemill.model.incomplete import Gap, note_unknown  # noqa: F401
from tracemill.providers.stop_reasons import note_stop_reason  # noqa: F401

UNKNOWN_BLOCK, UNREAD_KEY, NO_MEDIA, CACHED = Gap.UNKNOWN_BLOCK, Gap.UNREAD_KEY, Gap.NO_MEDIA, Gap.CACHED
ENCRYPTED, REDACTED, WITHHELD = Gap.ENCRYPTED, Gap.REDACTED, Gap.WITHHELD


def note_held_media(message: Message) -> None:
    from tracemill.providers import blocks

    blocks.note_held_media(message)

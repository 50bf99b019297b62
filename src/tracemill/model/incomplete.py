"""The reasons for which a reply is not known to be the model's own, whole output behind its real context.

A reason is stored as text in `messages.incomplete`, and a view gives the same text for leaving the reply out.
`adapters/checker.py` has the rules that hold in every format. Whoever reads a log has three ways to add a doubt:

- `reply.incomplete = Incomplete.X` keeps that reply out of the text views. Later replies saw it as it is, and are
  trained.
- `message.gap = Gap.X` says that a message is not as the model saw it, so every reply from there on stays out.
- `note_unknown(message, ...)` adds a counted warning to either.
"""

from enum import Enum, StrEnum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tracemill.model.message import MessageRow


class LogKind(Enum):
    """What a log claims to hold, which decides how strictly some rules of the checker apply."""

    # A conversation that someone wrote down. Its calls may be in the text of its replies.
    TRANSCRIPT = auto()
    # An agent's own record of a user's session, without all that the client adds to a request.
    SESSION = auto()
    # Each request in full, so that the provider's token counts must fit it.
    REQUESTS = auto()


class Incomplete(StrEnum):
    """A fault in the reply itself."""

    EMPTY = "a reply is empty"
    ONLY_REASONING = "a reply is only reasoning"
    ABORTED = "a reply was aborted"
    FILTERED = "a reply was stopped by a filter"
    PAUSED = "a reply was paused"
    OUT_OF_CONTEXT = "a reply ran out of context"
    INVALID = "a reply broke its schema"
    AT_LIMIT = "a reply was cut at a token limit"
    CUT_CALL = "a tool call was cut off"
    CONTINUED = "a later call continues a reply"
    INTERLEAVED = "a reply was logged inside another"
    TWO_MODELS = "a reply was begun by another model"
    UNKNOWN_STOP = "a reply has an unknown stop reason"
    UNREAD_MASK = "a reply has a mask that is not understood"


class Gap(StrEnum):
    """What a log holds in place of what the model saw or wrote. Other packages' adapters may name their own."""

    DUMP = "a printed object in place of a message"
    LOST_CALL = "less than its stop reason says: a tool call is missing"
    LOST_RESULT = "a result whose text is not logged"
    UNCOUNTED_PROMPT = "a prompt that is shorter than the provider's token count"
    UNCOUNTED_REPLY = "text that is shorter than the provider's token count"
    UNKNOWN_BLOCK = "a block of an unknown kind"
    UNREAD_KEY = "a key that is not understood"
    NO_MEDIA = "a placeholder for missing media"
    CACHED = "content that only the server's cache holds"
    ENCRYPTED = "encrypted text"
    REDACTED = "text that a proxy redacted or shortened"
    WITHHELD = "search results that the log withholds"
    EMPTY_PROMPT = "an empty prompt"
    CLEARED = "results that the server cleared"
    SERVER_COMPACTION = "a compaction by the server"
    SERVER_ITEM = "an item that only the server holds"
    SERVER_CALL = "a server-side call without its result"
    REWRITTEN_CALL = "a server-side call as a framework rewrote it"
    DROPPED_CALLS = "the offer of a server's tool, whose calls the tracing tool drops"
    TOOL_CHANGE = "a change of tools within the messages"
    AUDIO = "audio with no text"
    ECHO = "an echo of its prompt"
    SUFFIX = "a suffix to fill in before"
    STORED_PROMPT = "a stored prompt that the log lacks"
    UNLOGGED_TURNS = "turns that were not logged"
    MERGED_CALLS = "the calls of several replies"
    SUMMARY_REQUEST = "a request for a summary, which is not logged"
    CLIENT_TEXT = "text that the client wrote"
    LOST_RECORD = "a record that is missing or was rejected"
    NO_PROMPT = "a prompt that is not logged"
    NO_RESULT = "a tool call whose result is not logged"
    NO_CALL = "a result whose call is not logged"
    NO_ARGUMENTS = "a summary in place of a call's arguments"
    BINARY_RESULT = "a result that is not text"
    ENCRYPTED_SUMMARY = "an encrypted summary"
    CARRIED_OVER = "a history that was carried over from another file and is not logged"
    SANITIZED = "text that `opencode export --sanitize` removed"
    PARSED_ACTIONS = "actions that were logged without the model's responses"
    SHORTENED = "content that the tracing tool cut to fit its limit"
    UNPLACED = "a turn whose place in the conversation is not known"
    OBSERVATIONS = "the environment's observations"
    MASKED_SECRET = "text that the trainer took for a secret and replaced"
    SHORTENED_OBSERVATIONS = "observations that were shortened in a way that is not logged"


class GapPlace(StrEnum):
    """Where a gap lies. The stored reason is this text followed by the gap's."""

    REPLY = "a reply holds "
    CONTEXT = "a reply follows "


def holds(gap: str) -> str:
    """Returns the reason for a reply that has this gap in it."""
    return GapPlace.REPLY + gap


def follows(gap: str) -> str:
    """Returns the reason for a reply that has this gap in its context."""
    return GapPlace.CONTEXT + gap


def gap_place(reason: str | None) -> GapPlace | None:
    """Decodes a stored reason: returns where its gap lies, or None if it names no gap."""
    if not reason:
        return None
    return next((place for place in GapPlace if reason.startswith(place)), None)


def note_unknown(message: "MessageRow", kind: str, name: object, gap: str | None = None) -> None:
    """Counts something in the build's warning, as in `note_unknown(message, "block", "x", Gap.UNKNOWN_BLOCK)`."""
    message.unknown = (*message.unknown, f"{kind} {name!r:.60}")
    message.gap = message.gap or gap

"""Find the replies that are not known to be the model's own, whole output behind its real context.

An adapter has three ways to voice a doubt, and the sink does the rest when it stores the episode:

- `reply.incomplete = ...` keeps that reply out of the text views. Later replies saw it as it is, and are trained.
- `message.gap = ...` says that a message is not as the model saw it, so every reply from there on stays out.
- `note_unknown(message, ...)` adds a counted warning to either.
"""

import re

from tracemill.adapters.outcomes import is_interruption
from tracemill.folder.schema.tables import Message, Trace
from tracemill.model import incomplete
from tracemill.providers.stop_reasons import why_unfinished

UNKNOWN_BLOCK = "a block of an unknown kind"
UNREAD_KEY = "a key that is not understood"
NO_MEDIA = "a placeholder for missing media"
CACHED = "content that only the server's cache holds"
ENCRYPTED = "encrypted text"
REDACTED = "text that a proxy redacted or shortened"
WITHHELD = "search results that the log withholds"
_EMPTY_PROMPT = "an empty prompt"

_BY_LITELLM = re.compile(
    r"\Aredacted[- ]by[- ]litellm\Z|\.\.\. \(litellm_truncated (skipped )?\d+ chars|\.\.\. ?truncated by litellm"
)
_MEDIA_MARKS = re.compile(r"<image>|<audio>|<video>|\[image\]|\[audio\]")
# In the middle of a sentence, such a mark is more likely the name of an HTML tag.
_PLACED_MARK = re.compile(
    rf"\A({_MEDIA_MARKS.pattern})(?! (tag|element))|^({_MEDIA_MARKS.pattern})(?! [a-z])"
    rf"|(?<![a-z] )({_MEDIA_MARKS.pattern})$|^\[image\](?![(:])|\[image\]$",
    re.M,
)
# What stands in `parts` for media that a provider, LiteLLM or Langfuse kept to itself.
_HELD_MEDIA = ('"file_id":"', "[base64_data truncated", "(litellm_truncated", "@@@langfuseMedia:")
# What Claude Code and Codex write for a pasted image. In backticks it is only being talked about.
_PASTED_IMAGE = re.compile(r"(?<!`)\[Image #\d+\]")
# Every text that is a placeholder has a match.
PLACEHOLDER_HINTS = rf"litellm|\[Image #|{_MEDIA_MARKS.pattern}"
_CLOSING_TAG = re.compile("</(image|audio|video)>")


def note_unknown(message: Message, kind: str, name: object, gap: str | None = None) -> None:
    """Count this in the build's warning, as in `note_unknown(message, "block", "x", UNKNOWN_BLOCK)`."""
    message.unknown = (*message.unknown, f"{kind} {name!r:.60}")
    message.gap = message.gap or gap


def note_stop_reason(reply: Message, reason: object) -> None:
    """The sink does this for each call's `node` and `finish_reason`."""
    why = why_unfinished(reason)
    if why == incomplete.UNKNOWN_STOP and reply.incomplete != why:
        note_unknown(reply, "stop reason", reason)
        reply.incomplete = why
    elif why == incomplete.AT_LIMIT and reply.tool_calls:
        # Clients and servers close the arguments of a call that the limit ended, so it only looks whole.
        why = incomplete.CUT_CALL
    if reply.incomplete in (None, incomplete.AT_LIMIT):
        reply.incomplete = why or reply.incomplete


def note_held_media(message: Message) -> None:
    if message.parts and any(mark in message.parts for mark in _HELD_MEDIA):
        message.gap = message.gap or NO_MEDIA


def has_media_mark(message: Message) -> bool:
    return message.parts is None and bool(_MEDIA_MARKS.search(message.content or ""))


def mark_incomplete(trace: Trace) -> None:
    """Settle `incomplete` on every message of a trace whose parents and calls have been checked."""
    ended = set()
    for call in trace.calls:
        if call.node is not None and call.finish_reason:
            note_stop_reason(trace.messages[call.node], call.finish_reason)
            ended.add(call.node)
    # For each node, the first gap on its path, and whether anything has been said on it.
    paths: list[tuple[str | None, bool]] = []
    pasted: set[str] = set()
    for message in trace.messages:
        gap, said = (None, False) if message.parent is None else paths[message.parent]
        text = message.content if type(message.content) is str else ""
        speaks = bool((text and not text.isspace()) or message.tool_calls or _has_media(message))
        if message.sampled and not said and message.parent is not None:
            gap = gap or _EMPTY_PROMPT
        own = None if gap else message.gap or _placeholder(message, text)
        if message.role == "user" and "[Image #" in text:
            # A later message may point back to an image that an earlier one holds.
            marks = _PASTED_IMAGE.findall(text)
            pasted.update(marks if _has_media(message) else ())
            own = own or (None if pasted.issuperset(marks) else NO_MEDIA)
        if not message.sampled:
            message.incomplete = None
        elif gap or own:
            message.incomplete = f"{incomplete.FOLLOWS}{gap}" if gap else f"{incomplete.HOLDS}{own}"
        elif not speaks and message.incomplete in (None, incomplete.AT_LIMIT):
            message.incomplete = incomplete.ONLY_REASONING if message.reasoning else incomplete.EMPTY
        # A system prompt does not make up for a question that is blank.
        is_first = message.parent == 0 and trace.messages[0].role == "system"
        paths.append((gap or own, speaks or (said and not (is_first and message.role == "user"))))
        cut = message.parent if message.interruption and is_interruption(message) else None
        # A turn goes on only after a call, so a reply without one was still being written.
        if cut is not None and cut not in ended and (reply := trace.messages[cut]).sampled and not reply.tool_calls:
            reply.incomplete = reply.incomplete or incomplete.ABORTED


def _has_media(message: Message) -> bool:
    """verifiers keeps `parts` even where they are only text."""
    return type(message.parts) is str and message.parts.count('"type":') > message.parts.count('"type":"text"')


def _placeholder(message: Message, text: str) -> str | None:
    if "litellm" in text and _BY_LITELLM.search(text):
        return REDACTED
    for call in message.tool_calls or ():
        if "litellm" in call.arguments and _BY_LITELLM.search(call.arguments):
            return REDACTED
    if type(message.reasoning) is str and "litellm" in message.reasoning and _BY_LITELLM.search(message.reasoning):
        return REDACTED
    if message.role == "user" and ("<" in text or "[" in text) and _MEDIA_MARKS.search(text):
        return (
            NO_MEDIA if _PLACED_MARK.search(text) and not (_has_media(message) or _CLOSING_TAG.search(text)) else None
        )
    return NO_MEDIA if message.role == "tool" and (text == "[image]" or text.endswith("\n[image]")) else None

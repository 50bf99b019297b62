"""Takes text out of the messages that the model did not write: `--strip` and `--max-tool-output`."""

import re
from bisect import bisect_left
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from tracemill.model.conversation import Conversation
from tracemill.model.jsontext import dumps, loads
from tracemill.model.message import Message
from tracemill.options import Options
from tracemill.views.edits.client_text import local_commands_removed, reminders_removed, shows_command_output
from tracemill.views.edits.grounding import Quotes
from tracemill.views.tokens.ruler import Ruler
from tracemill.views.trainer_json import holds_media

_ANSI = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~]?)")
_NO_ATTACHMENT = "[attachment removed]"
_WORD = re.compile(r"[\w+/=.~@:-]{0,512}", re.ASCII)
_KEY_BEGINS, _KEY_ENDS = "-----BEGIN ", "-----END "
# Around a quote, the rest of its line is kept if that ends within this many characters. Quoted lines that are no
# further apart keep what lies between them.
_NEAR = 80
# How many lines are kept on each side of quoted ones, if there is room.
_MARGIN = 2

# The start and the end of a piece of text.
Span = tuple[int, int]


class Stripper:
    """The remover of text from one trace. It remembers each message, since branches share their histories."""

    def __init__(self, options: Options, ruler: Ruler) -> None:
        self._kinds, self._limit, self._ruler = set[str](options.strip), options.max_tool_output, ruler
        # By node, a message and what it became.
        self._stripped: dict[tuple[int, bool], tuple[Message, Message]] = {}
        self._shortened: dict[int, tuple[Message, Message]] = {}

    def strip(self, conversation: Conversation) -> Conversation:
        """Applies `--strip`. A message that held only reminders goes, unless a reply would have nothing to answer."""
        if not self._kinds:
            return conversation
        path, kept = list[int](), list[Message]()
        followers = [*conversation.messages[1:], None]
        for node, before, following in zip(conversation.path, conversation.messages, followers, strict=True):
            key = node, before.role == "user" and shows_command_output(following)
            if key not in self._stripped or self._stripped[key][0] is not before:
                self._stripped[key] = before, _stripped(before, self._kinds, before_output=key[1])
            message = self._stripped[key][1]
            is_emptied = message is not before and message.role != "tool" and not (message.content or message.parts)
            if is_emptied and "reminders" in self._kinds:
                follows_question = bool(kept) and kept[-1].role in ("user", "tool")
                if follows_question or following is None or following.role != "assistant":
                    continue
                message = _stripped(before, self._kinds - {"reminders"})
            path.append(node)
            kept.append(message)
        return conversation.with_messages(path, kept)

    def shorten(self, conversation: Conversation, quotes: Quotes) -> Conversation:
        """Applies `--max-tool-output`."""
        messages = list(conversation.messages)
        uncut = {}
        for at, (node, before) in enumerate(zip(conversation.path, conversation.messages, strict=True)):
            if self._limit and before.role == "tool":
                if node not in self._shortened or self._shortened[node][0] != before:
                    self._shortened[node] = before, self._within_limit(before)
                if (short := self._shortened[node][1]).content != before.content:
                    messages[at], uncut[node] = short, before.content
        if not uncut:
            return conversation
        for at, quoted in quotes.quoted_from(conversation).items():
            left = messages[at].content or ""
            if conversation.path[at] in uncut and not all(quote in left for each in quoted for quote in each):
                messages[at] = self._within_limit(conversation.messages[at], quoted)
        return replace(conversation.with_messages(conversation.path, messages), uncut=uncut)

    def _within_limit(self, result: Message, quoted: Sequence[Sequence[str]] = ()) -> Message:
        return _with_text(result, lambda text: _shortened(text, self._limit or 0, self._ruler, quoted))


def _stripped(message: Message, kinds: Container[str], before_output: bool = False) -> Message:
    """Returns a message without these kinds of text, or the very same one if nothing changes."""
    if message.role == "assistant":
        return message
    if "ansi" in kinds:
        message = _with_text(message, lambda text: _ANSI.sub("", text))
    if "attachments" in kinds and holds_media(message.parts):
        text = "\n".join(part.get("text") or "" for part in filter(_is_text, loads(message.parts or "[]")))
        message = replace(message, content=text if text.strip() else _NO_ATTACHMENT, parts=None)
    if "reminders" in kinds:
        if message.role == "user":
            message = _with_text(message, lambda text: local_commands_removed(text, before_output))
        message = _with_text(message, reminders_removed)
    return message


def _shortened(text: str, limit: int, ruler: Ruler, quoted: Sequence[Sequence[str]]) -> str:
    """Cuts a text to at most `limit` tokens: what each reply quotes from it, where all of that fits, and its two ends.

    It cuts through no word and no PEM block, since a release could not recognise half a secret.
    """
    if len(text.encode()) <= limit:
        return text
    starts = ruler.token_starts(text)
    if len(starts) <= limit:
        return text
    mark_tokens = len(ruler.token_starts(_mark(len(text)))) + 1

    def spare_tokens(spans: list[Span]) -> int:
        used = sum(bisect_left(starts, end) - bisect_left(starts, start) + 1 for start, end in spans)
        return limit - used - mark_tokens * (len(spans) + 1)

    kept: list[Span] = []
    for quotes in dict.fromkeys(map(tuple, quoted)):
        more = _merged([*kept, *_quoted_spans(text, quotes)], _NEAR)
        if spare_tokens(more) >= 0 and not _cuts_key(text, more):
            kept = more
    wider = _merged((_with_margin(text, span) for span in kept), _NEAR)
    if spare_tokens(wider) >= 0 and not _cuts_key(text, wider):
        kept = wider

    pieces, done = [], 0
    for start, end in _merged([*_ends(text, starts, max(0, spare_tokens(kept)) // 2), *kept], 0):
        pieces += [_mark(start - done) if start > done else "", text[start:end]]
        done = end
    return min(text, "".join(pieces), key=len)


def _ends(text: str, starts: Any, tokens: int) -> tuple[Span, Span]:
    """Returns the head and the tail of a text, each of at most this many tokens. `starts` is where those begin."""
    end = int(starts[tokens])
    start = int(starts[-tokens]) if tokens else len(text)
    end -= _word_length(text[max(0, end - 512) : end][::-1])
    start += _word_length(text[start : start + 512])
    if _is_in_key(text, end):
        end = text.rfind(_KEY_BEGINS, 0, end)
    if (closing := text.find(_KEY_ENDS, start)) >= 0 and _KEY_BEGINS not in text[start:closing]:
        start = closing
    return (0, end), (start, len(text))


def _quoted_spans(text: str, quotes: Sequence[str]) -> list[Span]:
    """Returns the lines that hold one reply's quotes. Of several matches, it takes the nearest to the longest quote."""
    spans, anchor = [], None
    for quote in sorted(quotes, key=len, reverse=True):
        matches = text.find(quote, anchor or 0), text.rfind(quote, 0, (anchor or 0) + len(quote))
        distances = {match: abs(match - (anchor or 0)) for match in matches if match >= 0}
        if not distances:
            continue
        start = min(distances, key=distances.__getitem__)
        anchor = start if anchor is None else anchor
        end = start + len(quote)
        before, after = text[max(0, start - 512) : start][::-1], text[end : end + 512]
        spans.append((start - _rest_of_line(before), end + _rest_of_line(after)))
    return spans


def _rest_of_line(text: str) -> int:
    """Returns the length of a text's first line or, if that is long, of its first word."""
    line = text.partition("\n")[0]
    return len(line) if len(line) <= _NEAR else _word_length(text)


def _with_margin(text: str, span: Span) -> Span:
    """Widens a span by some whole lines on each side."""
    start, end = span
    for _ in range(_MARGIN):
        start = text.rfind("\n", 0, max(0, start - 1)) + 1
        end = found if (found := text.find("\n", end + 1)) >= 0 else len(text)
    return start, end


def _merged(spans: Iterable[Span], gap: int) -> list[Span]:
    """Sorts spans, and joins those that are at most `gap` characters apart."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1] + gap:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _cuts_key(text: str, spans: list[Span]) -> bool:
    return _KEY_BEGINS in text and any(_is_in_key(text, at) for span in spans for at in span)


def _is_in_key(text: str, at: int) -> bool:
    """Checks whether a place lies inside a PEM block."""
    return text.rfind(_KEY_BEGINS, 0, at) > text.rfind(_KEY_ENDS, 0, at)


def _word_length(text: str) -> int:
    """Returns the length of the word that opens a text, or 0 if that goes on further than any secret."""
    length = _WORD.match(text).end()  # type: ignore[union-attr]
    return length if length < len(text) else 0


def _mark(characters: int) -> str:
    return f"\n[... {characters} characters cut ...]\n"


def _is_text(part: Any) -> bool:
    return type(part) is dict and part.get("type") == "text"


def _with_text(message: Message, edit: Callable[[str], str]) -> Message:
    """Applies an edit to all the text of a message. Returns the very same one if nothing changes."""
    parts = loads(message.parts) if message.parts else []
    if all(map(_is_text, parts)):
        text = edit(message.content or "")
        return message if text == (message.content or "") else replace(message, content=text, parts=None)
    edited = [part | {"text": edit(part["text"])} if _is_text(part) and part.get("text") else part for part in parts]
    return message if edited == parts else replace(message, content=edit(message.content or ""), parts=dumps(edited))

"""Takes text out of the messages that the model did not write: `--strip` and `--max-tool-output`."""

import re
from collections.abc import Callable, Container
from typing import Any

from msgspec.structs import replace

from tracemill.model.conversation import Conversation
from tracemill.model.jsontext import dumps, loads
from tracemill.model.message import Message
from tracemill.views.tokens.ruler import Ruler
from tracemill.views.trainer_json import holds_media

_ANSI = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~]?)")
# What Claude Code and Codex put around their own notes. Summaries and slash commands are no such notes.
_TAGS = (
    "system-reminder|total_tokens|local-command-caveat|ide_opened_file|ide_selection|ide_diagnostics|"
    "environment_context|user_instructions|permissions instructions|skills_instructions|turn_aborted"
)
_REMINDER = re.compile(
    rf"^<({_TAGS})>(?:(?!<\1>).)*?</\1>\n*|\A# AGENTS\.md instructions[^\n]*\s*<INSTRUCTIONS>.*?</INSTRUCTIONS>\n*",
    re.DOTALL | re.MULTILINE,
)
_NO_ATTACHMENT = "[attachment removed]"
_WORD = re.compile(r"[\w+/=.~@:-]{0,512}", re.ASCII)
_KEY_BEGINS, _KEY_ENDS = "-----BEGIN ", "-----END "


def stripped(message: Message, kinds: Container[str], result_limit: int | None, ruler: Ruler) -> Message:
    """Returns a message without these kinds of text, or the very same one if nothing changes."""
    if message.role == "assistant":
        return message
    if "ansi" in kinds:
        message = _with_text(message, lambda text: _ANSI.sub("", text))
    if "attachments" in kinds and holds_media(message.parts):
        text = "\n".join(part.get("text") or "" for part in filter(_is_text, loads(message.parts or "[]")))
        message = replace(message, content=text if text.strip() else _NO_ATTACHMENT, parts=None)
    if "reminders" in kinds:
        message = _with_text(message, reminders_removed)
    if result_limit and message.role == "tool":
        message = _with_text(message, lambda text: _shortened(text, result_limit, ruler))
    return message


def without_emptied(
    before: Conversation, messages: list[Message], with_reminders: Callable[[Message], Message]
) -> Conversation:
    """Returns a conversation with its stripped messages, less those that held only reminders.

    Such a message stays if a reply would be left with nothing to answer. `with_reminders` then strips it otherwise.
    """
    path, kept = list[int](), list[Message]()
    for at, message in enumerate(messages):
        is_changed = message is not before.messages[at]
        if is_changed and message.role != "tool" and not message.content and not message.parts:
            follows_question = bool(kept) and kept[-1].role in ("user", "tool")
            precedes_reply = at + 1 < len(messages) and messages[at + 1].role == "assistant"
            if follows_question or not precedes_reply:
                continue
            message = with_reminders(before.messages[at])
        path.append(before.path[at])
        kept.append(message)
    return before.with_messages(path, kept)


def reminders_removed(text: str) -> str:
    """Returns a text without the notes that the client added to it."""
    left, found = _REMINDER.subn("", text)
    return left.rstrip() if found else text


def _shortened(text: str, limit: int, ruler: Ruler) -> str:
    """Cuts the middle out of a text, so that at most `limit` tokens are left.

    It cuts through no word and no PEM block, since a release could not recognise half a secret.
    """
    if len(text.encode()) <= limit:
        return text
    starts = ruler.token_starts(text)
    if len(starts) <= limit:
        return text
    half = max(0, limit - len(ruler.token_starts(_mark(len(text)))) - 1) // 2
    # The head ends at `end`, and the tail begins at `start`.
    end = starts[half]
    start = starts[-half] if half else len(text)
    end -= _word_length(text[max(0, end - 512) : end][::-1])
    start += _word_length(text[start : start + 512])
    head, tail = text[:end], text[start:]
    if head.rfind(_KEY_BEGINS) > head.rfind(_KEY_ENDS):
        head = head[: head.rfind(_KEY_BEGINS)]
    if (closing := tail.find(_KEY_ENDS)) >= 0 and _KEY_BEGINS not in tail[:closing]:
        tail = tail[closing:]
    return min(text, head + _mark(len(text) - len(head) - len(tail)) + tail, key=len)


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

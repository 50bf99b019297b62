"""Finds keys beside a conversation that look like a part of it, and that no adapter reads."""

import re
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from functools import lru_cache
from typing import Any

from tracemill.folder.schema.tables import Message
from tracemill.model.incomplete import Gap, note_unknown
from tracemill.providers.messages import LOOKS_LIKE_CALLS
from tracemill.providers.requests import LOOKS_LIKE_PROMPT

_LOOKS_LIKE_CONTEXT = re.compile(
    r"(?i)inputs?|input_text|fileMentions|(retrieved_?)?(contexts?|documents?|docs|passages?|chunks)"
)
_SYSTEM_KEY = re.compile(r"(?i)(system|sys|developer)_?(prompt|message|msg|instruction)s?")
# Under these, `system` and `instructions` are the model's too. Elsewhere they may be a machine's or an annotator's.
_ENVELOPES = frozenset(("session", "request", "agent", "config", "settings", "params"))
# A `context` such as "support" or an id is a label, and no text that the model read.
_LABEL = re.compile(r"[!-~]{0,64}")
# A shorter text beside a longer one may be a title or an id, which a prompt need not show.
_SHORTEST_PASSAGE = 40
# How many characters of a text are enough to find it again.
_PROBE = 100


class KeyKind(StrEnum):
    """The part of a conversation that a key's name suggests."""

    PROMPT = "prompt"
    CONTEXT = "context"
    CALLS = "calls"
    ENDING = "ending"


def note_unread_keys(rest: Mapping[str, Any], messages: Sequence[Message]) -> None:
    """Marks a gap for each such key in `rest`, which is what is left of a record, unless it repeats the messages."""
    for key, value in rest.items():
        kind = kind_of_key(key)
        if kind is None or kind is KeyKind.ENDING or not messages:
            continue
        texts = [text for text in _texts(value) if text not in ("", "[]")]
        if not texts:
            continue
        if kind == KeyKind.PROMPT:
            is_repeated = any(_repeats_message(text, message, key) for message in messages for text in texts)
        elif kind == KeyKind.CONTEXT:
            is_repeated = _is_shown(key, texts, messages)
        else:
            is_repeated = texts[0].isdigit() or any(message.tool_calls for message in messages)
        if not is_repeated:
            note_unknown(messages[0], "key", key, Gap.UNREAD_KEY)


def note_wrapped_system(rest: Mapping[str, Any], messages: Sequence[Message]) -> None:
    """Marks a gap if the messages have no system prompt, and an object beside them has one that they do not show."""
    if messages and messages[0].role != "system":
        for path, text in wrapped_system_prompts(rest):
            if not any(_repeats_message(text, message, path) for message in messages):
                note_unknown(messages[0], "key", path, Gap.UNREAD_KEY)


def wrapped_system_prompts(rest: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Returns the path and text of each system prompt that lies one level down in a record."""
    return [
        (f"{name}.{key}", text.strip())
        for name, holder in rest.items()
        if type(holder) is dict
        for key, text in holder.items()
        if type(text) is str and _names_system(name, key) and text.strip()
    ]


@lru_cache(1024)
def _names_system(holder: str, key: str) -> bool:
    return bool(_SYSTEM_KEY.fullmatch(key)) or (holder in _ENVELOPES and key in ("system", "instructions"))


@lru_cache(1024)
def kind_of_key(key: str) -> KeyKind | None:
    """Returns the part of a conversation that a key's name suggests, if any."""
    if key == "finish_reason":
        return KeyKind.ENDING
    if _LOOKS_LIKE_CONTEXT.fullmatch(key):
        return KeyKind.CONTEXT
    if LOOKS_LIKE_PROMPT.fullmatch(key):
        return KeyKind.PROMPT
    return KeyKind.CALLS if LOOKS_LIKE_CALLS.match(key) else None


def _is_shown(key: str, texts: list[str], messages: Sequence[Message]) -> bool:
    """Returns whether the prompts hold each passage. A reply that quotes one does not show it to the model."""
    if key == "context" and all(map(_LABEL.fullmatch, texts)):
        return True
    # An `input` may repeat the whole history, earlier replies included.
    shown = [message for message in messages if not message.sampled or (key == "input" and message is not messages[-1])]
    said = " ".join(word for message in shown if type(message.content) is str for word in message.content.split())
    passages = [text for text in texts if len(text) >= _SHORTEST_PASSAGE] or [max(texts, key=len)]
    return all(" ".join(passage.split())[:_PROBE] in said for passage in passages)


def _texts(value: Any) -> Iterator[str]:
    """Yields the strings in a JSON value, without those that only name a role or a type."""
    if type(value) is str:
        yield value.strip()
    elif type(value) is list:
        yield from (text for item in value for text in _texts(item))
    elif type(value) is dict:
        yield from _texts([item for key, item in value.items() if key not in ("role", "from", "type")])


def _repeats_message(text: str, message: Message, key: str) -> bool:
    """Returns whether a message holds the text. A `prompt` may instead hold the message, as a template rendered it."""
    said = message.content.strip() if type(message.content) is str else ""
    return bool(said) and (text[:_PROBE] in said or (key == "prompt" and said[:_PROBE] in text))

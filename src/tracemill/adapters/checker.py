"""Decides which replies are the model's own, whole output behind their real context, in the same way for every format.

`check` walks a trace once, and gives every other reply a reason in `incomplete`. A reply passes if:

- a prompt comes before it, and no turn on its path has lost its text or its media;
- each call on its path has its result, and each result its call;
- it ended by itself, and as its stop reason says;
- no turn on its path is a dump of something else (`dumps.py`);
- the provider's token counts fit what was logged (`witness.py`).

Adapters need none of these rules. They report only what their own format says, as `model/incomplete.py` describes.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.adapters import dumps
from tracemill.adapters.witness import gaps_by_token_counts
from tracemill.folder.schema.arrow import Columns, flags
from tracemill.folder.schema.tables import Message, Trace
from tracemill.folder.schema.texts import containing
from tracemill.model.incomplete import Gap, Incomplete, LogKind, follows, holds
from tracemill.model.jsontext import loads
from tracemill.model.message import ToolCall
from tracemill.providers.stop_reasons import CALL_IN_TEXT, announces_call, note_stop_reason, why_unfinished

INTERRUPTION = "[Request interrupted by user"

_REDACTED_BY_LITELLM = re.compile(
    r"\Aredacted[- ]by[- ]litellm\Z|\.\.\. \(litellm_truncated (skipped )?\d+ chars|\.\.\. ?truncated by litellm"
)
# What Langfuse and OpenInference log in place of a whole text.
_STAND_INS = ("<truncated due to size exceeding limit>", "<fully masked due to failed mask function>", "__REDACTED__")
_STAND_IN = re.compile(f'"?({"|".join(_STAND_INS)})"?')
# What stands in `parts` for media that a provider or a logger kept to itself.
_HELD_MEDIA = ('"file_id":"', "[base64_data truncated", "(litellm_truncated", "@@@langfuseMedia:")
_NO_ADDRESS = re.compile(r"(data:[^,]{0,200},)?(__REDACTED__|<[^<>]*>|\[[^\[\]]*\]|\.\.\.)?")
_MEDIA_TYPES = ("image", "image_url", "input_image", "audio", "input_audio", "video")
_MEDIA_SETTINGS = ("type", "detail", "format", "media_type")
_MARKS = ("<image>", "<audio>", "<video>", "[image]", "[audio]")
_MEDIA_MARKS = re.compile("|".join(map(re.escape, _MARKS)))
# A mark at the start or end of a line. In the middle of a sentence, it is more likely the name of an HTML tag.
_PLACED_MARK = re.compile(
    rf"\A({_MEDIA_MARKS.pattern})(?! (tag|element))|^({_MEDIA_MARKS.pattern})(?! [a-z])"
    rf"|(?<![a-z] )({_MEDIA_MARKS.pattern})$|^\[image\](?![(:])|\[image\]$",
    re.M,
)
_CLOSING_TAG = re.compile("</(image|audio|video)>")
# What Claude Code and Codex write for a pasted image. In backticks it is only being talked about.
_PASTED_IMAGE = re.compile(r"(?<!`)\[Image #\d+\]")
# The ways in which prompts tell a model to write an action: a tag, a function, JSON, a code block or a ReAct line.
_ACTION_IN_TEXT = re.compile(r"<(?!/?think)[^\s<>]|\w[(\[]|\{\s*[\"']|```|\b(?i:action|act)\b[^\n:]{0,8}:")
# How templates and harnesses with no role for tools open a result in the user's turn.
_RESULT_IN_TEXT = re.compile(
    r"(?i)\s*(<(tool|function)_(response|result|output)s?\b|<(observation|returncode)>"
    r"|(observation|(tool|function) (response|result|output)s?):|execution result of )"
)
# A server with no reasoning parser leaves the thought in the text.
_OPENS_THOUGHT, _ANSWER_AFTER_THOUGHT = r"^\s*<think>", r"</think>\s*\S"
# How many calls of assistant turns in a row are taken for those of one reply.
_MOST_PIECES = 128

# `check` finds nothing in a text that is not blank, does not open so, and holds none of these words.
_NOTABLE_OPENING = f"^(?:{dumps.SUSPECT_OPENING}|{_STAND_IN.pattern})"
_NOTABLE_WORDS = (*dumps.SUSPECT_WORDS, "litellm", "[Image #", *_MARKS, INTERRUPTION)
_NOTABLE_PARTS = "|".join([*map(re.escape, _HELD_MEDIA), *(f'"{name}"' for name in _MEDIA_TYPES)])


# What the turns of a path have given the model to answer. It is "blank" if all the user's turns since the last reply
# are, and "answered" if there was a prompt and nothing has come since the last reply.
_Prompt = Literal["none", "system only", "blank", "given", "answered"]


class _Round(msgspec.Struct, frozen=True):
    """The latest assistant turn of a path, and which of its calls still wait for a result."""

    reply: Message | None = None
    calls: Sequence[ToolCall] = ()
    # For each id, and for None, a bit for each call that has it.
    by_id: Mapping[str | None, int] = {}
    # A bit for each call that waits.
    waiting: int = 0
    results: int = 0
    # Set while the only result names no call. Some formats put the results of parallel calls into one turn.
    may_be_joined: bool = False


# What is known of the path to a node: its first gap, its prompt and its latest round of calls.
_Path = tuple[str | None, _Prompt, _Round]
_START: _Path = (None, "none", _Round())


def check(trace: Trace) -> None:
    """Settles `incomplete` on every message of a trace whose parents and calls name valid nodes."""
    messages, kind = trace.messages, trace.log_kind
    is_session, with_stop_reason = kind is LogKind.SESSION, set()
    for call in trace.calls:
        if call.node is not None and call.finish_reason:
            note_stop_reason(messages[call.node], call.finish_reason)
            with_stop_reason.add(call.node)
    by_counts = gaps_by_token_counts(trace) if kind is LogKind.REQUESTS else {}

    paths: list[_Path] = []
    pasted_images: set[str] = set()
    for node, message in enumerate(messages):
        parent, role = message.parent, message.role
        gap, prompt, latest = _START if parent is None else paths[parent]
        text = message.content if type(message.content) is str else ""
        speaks = bool((text and not text.isspace()) or message.tool_calls or _has_media(message))
        own_gap = message.gap or _lost_payload(message, text, pasted_images)
        if not own_gap and dumps.is_dump(trace, message, text, latest.reply is None, node in with_stop_reason):
            own_gap = Gap.DUMP

        if role == "assistant":
            earlier_gap = gap or _missing_before(message, prompt, latest, kind, speaks)
            if is_session and parent in with_stop_reason and message.sampled and _ends_turn(latest.reply):
                earlier_gap = earlier_gap or Gap.NO_PROMPT
            if counted := by_counts.get(node):
                if counted is Gap.UNCOUNTED_PROMPT:
                    earlier_gap = earlier_gap or counted
                else:
                    own_gap = own_gap or counted
            _settle(message, earlier_gap, own_gap, speaks)
            # A chat may open with a greeting. It answers nothing, but the replies after it have all their context.
            is_greeting = prompt == "none" and not message.tool_calls and not is_session
            gap = gap if is_greeting else earlier_gap
            prompt = prompt if prompt == "none" else "answered"
            latest = _after_reply(latest, message)
        else:
            message.incomplete = None
            if role == "tool":
                answered = _after_result(latest, message, kind)
                own_gap = own_gap or (None if answered else Gap.NO_CALL)
                latest = answered or latest
            elif latest.waiting and kind is LogKind.TRANSCRIPT and _RESULT_IN_TEXT.match(text):
                latest = _after_results_in_text(latest, text)
            prompt = _prompt_after(prompt, role, speaks)
        paths.append((gap or own_gap, prompt, latest))
        if message.interruption and parent is not None and parent not in with_stop_reason and is_interruption(message):
            _mark_aborted(messages[parent])


def may_fail(messages: Columns, also: Sequence[str] = ()) -> np.ndarray:
    """Returns for each message whether `check` must see its trace. It works on Arrow columns, and errs toward True.

    A trace with no such message, no doubt of its adapter's and no `is_notable_stop` passes as it is. A text that
    holds a word of `also` counts too, which saves the caller a search of its own.
    """
    roles = messages["role"]
    text = messages.get("content", pa.nulls(len(roles), pa.string()))
    is_root = flags(messages["parent"].is_null()) if "parent" in messages else np.ones(len(roles), bool)
    found = flags(pc.utf8_is_space(text)) | ~flags(pc.not_equal(text, "")) | flags(pc.equal(roles, "tool"))
    found |= is_root & flags(pc.equal(roles, "assistant"))
    for name in messages.keys() & {"content", "reasoning"}:
        found |= flags(pc.match_substring_regex(messages[name], _NOTABLE_OPENING))
        found |= containing(messages[name], *_NOTABLE_WORDS, *also)
    if (thinks := containing(text, "<think>")).any():
        thinks &= flags(pc.match_substring_regex(text, _OPENS_THOUGHT))
        found |= thinks & ~flags(pc.match_substring_regex(text, _ANSWER_AFTER_THOUGHT))
    if "parts" in messages:
        found |= flags(pc.match_substring_regex(messages["parts"], _NOTABLE_PARTS))
    for name in messages.keys() & {"tool_calls", "incomplete"}:
        found |= flags(messages[name].is_valid())
    return np.asarray(found)


def without_tokens(token_ids: pa.Array) -> list[np.ndarray | None]:
    """Returns a column of token ids with its arrays emptied. `check` only asks which messages have one."""
    empty = np.empty(0, np.int32)
    return [empty if is_valid else None for is_valid in token_ids.is_valid().to_pylist()]


def is_notable_stop(reason: str | None) -> bool:
    """Returns whether `check` must see a trace in which a call has this stop reason."""
    return bool(why_unfinished(reason)) or announces_call(reason)


def is_interruption(message: Message) -> bool:
    """Returns whether a message has Claude Code's note that the user broke in. Call logs can hold the note too."""
    text = message.content
    if message.role != "user" or type(text) is not str:
        return False
    return text.startswith(INTERRUPTION) or f"\n{INTERRUPTION}" in text


def has_media_mark(message: Message) -> bool:
    """Returns whether a message that is only text has a mark such as `<image>`."""
    return message.parts is None and bool(_MEDIA_MARKS.search(message.content or ""))


def _settle(reply: Message, earlier_gap: str | None, own_gap: str | None, speaks: bool) -> None:
    """Gives an assistant turn its reason. A gap outranks what was known of how the reply ended."""
    if not reply.sampled:
        reply.incomplete = None
    elif earlier_gap:
        reply.incomplete = follows(earlier_gap)
    elif own_gap:
        reply.incomplete = holds(own_gap)
    elif not speaks and reply.incomplete in (None, Incomplete.AT_LIMIT):
        reply.incomplete = Incomplete.ONLY_REASONING if reply.reasoning else Incomplete.EMPTY
    elif not reply.incomplete and not reply.tool_calls and _is_only_thought(reply.content):
        reply.incomplete = Incomplete.ONLY_REASONING


def _is_only_thought(text: Any) -> bool:
    """Returns whether a text is a thought in tags that never ends, or that no answer follows."""
    if type(text) is not str or "<think>" not in text[:100]:
        return False
    return bool(re.match(_OPENS_THOUGHT, text)) and not re.search(_ANSWER_AFTER_THOUGHT, text)


def _mark_aborted(interrupted: Message) -> None:
    # A turn goes on only after a call, so a reply without one was still being written.
    if interrupted.sampled and not interrupted.tool_calls:
        interrupted.incomplete = interrupted.incomplete or Incomplete.ABORTED


def _missing_before(reply: Message, prompt: _Prompt, latest: _Round, kind: LogKind, speaks: bool) -> Gap | None:
    """Returns what is missing between an assistant turn and the one before it, or the start."""
    # Frameworks do send blank turns among those that they make up.
    if prompt == "blank" and (reply.sampled or latest.reply is None):
        return Gap.EMPTY_PROMPT
    # A row of bare token ids is one node with no text. It is empty, and lacks nothing that was logged.
    if prompt == "none" and (speaks or reply.parent is not None):
        return Gap.NO_PROMPT
    # A client's system prompt is the same in every session, so the task is not in it.
    if prompt == "system only" and kind is LogKind.SESSION:
        return Gap.NO_PROMPT
    if latest.waiting and not latest.may_be_joined and not _goes_on(latest, reply):
        return Gap.NO_RESULT
    return None


def _ends_turn(reply: Message | None) -> bool:
    """Returns whether a reply that has a stop reason left a client with nothing to do but wait for the user."""
    return bool(reply and not reply.tool_calls and not reply.incomplete)


def _prompt_after(prompt: _Prompt, role: str, speaks: bool) -> _Prompt:
    """Returns the state of a path's prompt after a turn that is not the assistant's."""
    if role == "tool":
        return "given" if prompt in ("answered", "blank") else prompt
    if role == "user":
        return "given" if speaks or prompt == "given" else "blank"
    return "system only" if speaks and prompt == "none" else prompt


def _goes_on(latest: _Round, turn: Message) -> bool:
    """Returns whether a turn is one more piece of the reply before it. A request may list each call on its own."""
    return not turn.sampled and not latest.results and len(latest.calls) < _MOST_PIECES


def _after_reply(latest: _Round, reply: Message) -> _Round:
    """Returns the round that an assistant turn opens, or adds to."""
    calls = reply.tool_calls or []
    if latest.waiting and _goes_on(latest, reply):
        calls = [*latest.calls, *calls]
    by_id: dict[str | None, int] = {}
    for at, call in enumerate(calls):
        by_id[call.id or None] = by_id.get(call.id or None, 0) | 1 << at
    return _Round(reply, calls, by_id, (1 << len(calls)) - 1)


def _after_result(latest: _Round, result: Message, kind: LogKind) -> _Round | None:
    """Returns the round once a result has answered one of its calls, or None if it answers none."""
    reply, calls, by_id, waiting, results, _ = msgspec.structs.astuple(latest)
    if not calls:
        return latest if reply and kind is not LogKind.SESSION and _calls_in_text(reply, result) else None
    # Where either side has no id, results come in the order of the calls. A call may have several results.
    fitting = (by_id.get(result.tool_call_id) or by_id.get(None, 0)) if result.tool_call_id else -1
    if not fitting:
        return None
    answered = fitting & waiting
    may_be_joined = not (results or result.tool_call_id or result.name)
    return _Round(reply, calls, by_id, waiting ^ (answered & -answered), results + 1, may_be_joined)


def _after_results_in_text(latest: _Round, text: str) -> _Round:
    """Returns the round after a user's turn that holds results. Only tags tell how many there are."""
    answered = latest.results + (text.count("<tool_response>") or len(latest.calls))
    return _Round(latest.reply, latest.calls, latest.by_id, latest.waiting >> answered << answered, answered)


def _calls_in_text(reply: Message, result: Message) -> bool:
    """Returns whether a reply without `tool_calls` can have written the call of this result in its text."""
    text = reply.content or ""
    # Token ids are all that the model wrote, so whatever drew the result is in them.
    if reply.token_ids is not None or CALL_IN_TEXT.search(text):
        return True
    # An id comes from an API that parsed a call, so more than a likeness is needed.
    if result.tool_call_id:
        return result.tool_call_id in text or bool(result.name and result.name in text and _ACTION_IN_TEXT.search(text))
    return bool(result.name and result.name in text) or bool(_ACTION_IN_TEXT.search(text))


def _lost_payload(message: Message, text: str, pasted_images: set[str]) -> Gap | None:
    """Returns the gap for a message that lacks its text or media, or has a placeholder for them."""
    if _is_redacted(message, text):
        return Gap.REDACTED
    if type(message.parts) is str and _lacks_media(message, message.parts):
        return Gap.NO_MEDIA
    if message.role == "user" and ("<" in text or "[" in text):
        if "[Image #" in text and _lacks_pasted_image(message, text, pasted_images):
            return Gap.NO_MEDIA
        has_mark = any(mark in text for mark in _MARKS)
        is_marked = has_mark and _PLACED_MARK.search(text) and not _CLOSING_TAG.search(text)
        return Gap.NO_MEDIA if is_marked and not _has_media(message) else None
    if message.role == "tool":
        # A tool may well print nothing, but that is an empty text and not a missing one.
        if message.content is None and message.parts is None:
            return Gap.LOST_RESULT
        return Gap.NO_MEDIA if text == "[image]" or text.endswith("\n[image]") else None
    return None


def _is_redacted(message: Message, text: str) -> bool:
    """Returns whether a proxy or a tracing tool replaced or shortened any text of a message."""
    if (len(text) < 100 and _STAND_IN.fullmatch(text)) or ("litellm" in text and _REDACTED_BY_LITELLM.search(text)):
        return True
    for call in message.tool_calls or ():
        if "litellm" in call.arguments and _REDACTED_BY_LITELLM.search(call.arguments):
            return True
    reasoning = message.reasoning
    return type(reasoning) is str and "litellm" in reasoning and bool(_REDACTED_BY_LITELLM.search(reasoning))


def _has_media(message: Message) -> bool:
    """Returns whether some part is not text. verifiers keeps `parts` even where all of them are."""
    return type(message.parts) is str and message.parts.count('"type":') > message.parts.count('"type":"text"')


def _lacks_media(message: Message, parts: str) -> bool:
    """Returns whether a message's parts only point to some of its media, or have an empty slot for them."""
    if any(mark in parts for mark in _HELD_MEDIA):
        return True
    listed = _has_media(message) and loads(parts)
    return type(listed) is list and any(map(_is_hollow, listed))


def _is_hollow(part: Any) -> bool:
    """Returns whether a part is media with neither data nor an address. Parquet gives each part every key, as null."""
    if type(part) is not dict or part.get("type") not in _MEDIA_TYPES:
        return False
    values = [value for key, value in part.items() if key not in _MEDIA_SETTINGS and value is not None]
    if len(values) == 1 and type(values[0]) is dict:
        values = [value for key, value in values[0].items() if key not in _MEDIA_SETTINGS and value is not None]
    return all(type(value) is str and _NO_ADDRESS.fullmatch(value) for value in values)


def _lacks_pasted_image(message: Message, text: str, pasted: set[str]) -> bool:
    """Returns whether a message points to an image that no message so far holds. Adds its own images to `pasted`."""
    marks = _PASTED_IMAGE.findall(text)
    if _has_media(message):
        pasted.update(marks)
    return not pasted.issuperset(marks)

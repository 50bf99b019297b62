"""Where a record keeps its conversation: whole, as prompt and completion, or as a preference pair."""

import re
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import Any, cast

from tracemill.adapters.message_tree import identity
from tracemill.adapters.transcripts import alpaca
from tracemill.adapters.transcripts.masks import take_record_masks
from tracemill.adapters.transcripts.media import note_missing_media, place_images
from tracemill.adapters.transcripts.turns import is_turn, read_turns
from tracemill.adapters.unread_keys import note_unread_keys
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Message
from tracemill.model.jsontext import loads
from tracemill.providers import bedrock as converse
from tracemill.providers import gemini

WHOLE_KEYS = ("messages", "conversations", "conversation")
_PROMPT_KEYS = (*WHOLE_KEYS, "prompt", "question")
REJECTED_KEYS = ("rejected_messages", "rejected_response")
_OTHER_KEYS = frozenset(("trajectory", "contents", "instruction"))
SHAPE_KEYS = _OTHER_KEYS | {
    *WHOLE_KEYS,
    "completion",
    "chosen",
    "preferred_output",
    "chosen_messages",
    "chosen_response",
    "rejected_response",
}

_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")
_JSON_TURNS = re.compile(r'\s*\[\s*\{\s*"')


def is_record(record: dict[str, Any]) -> bool:
    return _has_own_shape(record) or _translator(record) is not None


def _translator(record: dict[str, Any]) -> Callable[[dict[str, Any]], dict[str, Any]] | None:
    """What turns a record of another shape into one with `messages`."""
    if holds_turns(record.get("trajectory")):
        return _from_trajectory
    return next((shape.to_chat for shape in (gemini, alpaca) if shape.is_record(record)), None)


def _from_trajectory(record: dict[str, Any]) -> dict[str, Any]:
    """In the rows of nebius, `mask` is true on the turns to train."""
    rest = dict(record)
    turns = [
        {"train" if key == "mask" else key: value for key, value in turn.items()}
        if type(turn) is dict and "text" in turn
        else turn
        for turn in _turns(rest.pop("trajectory")) or ()
    ]
    return rest | {"messages": turns}


def _has_own_shape(record: dict[str, Any]) -> bool:
    record = _without_wrapper(record)
    if any(holds_turns(record.get(key)) for key in WHOLE_KEYS):
        return True
    chosen, rejected = record.get("chosen"), record.get("rejected")
    if holds_turns(chosen) and holds_turns(rejected):
        return True
    if _is_said(chosen) and _is_said(rejected):
        return _is_said(record.get("prompt")) or _is_said(record.get("question"))
    return _is_said(record.get("prompt")) and _is_said(record.get("completion"))


def take_conversations(rest: dict[str, Any], last_reply_only: bool) -> list[list[Message]]:
    """One conversation, or the chosen and the rejected one. The keys that were used are removed from `rest`."""
    translate = None if _OTHER_KEYS.isdisjoint(rest) or _has_own_shape(rest) else _translator(rest)
    if (unwrapped := (translate or _without_wrapper)(rest)) is not rest:
        rest.clear()
        rest.update(unwrapped)
    if type(rest.get("toolConfig")) is dict and "tools" in rest["toolConfig"]:
        rest["tools"] = converse.declared_tools(rest.pop("toolConfig"))
    if "chosen" in rest and "rejected" in rest and not isinstance(rest["chosen"], int | float):
        conversations = _take_pair(rest)
    elif has_rejected_beside(rest):
        conversations = _take_with_rejected(rest)
    elif "completion" in rest and any(key in rest for key in _PROMPT_KEYS):
        conversations = [_take_completed(rest)]
    else:
        conversations = [_take_whole(rest, last_reply_only)]
    if not all(conversations):
        raise BadRecord("the conversation has no messages")
    if all(messages[0].role != "system" for messages in conversations) and (system := take_system(rest)):
        for messages in conversations:
            messages.insert(0, copy(system))
    if type(rest.get("images")) is list:
        placed = [place_images(messages, rest["images"]) for messages in conversations]
        if all(placed):
            del rest["images"]
    for messages in conversations:
        note_missing_media(messages, rest)
        note_unread_keys(rest, messages)
    return conversations


def take_system(rest: dict[str, Any]) -> Message | None:
    """A system prompt that lies beside the messages."""
    for key in ("system", "system_prompt"):
        if type(rest.get(key)) in (str, list) and (text := rest.pop(key)):
            return read_turns([{"role": "system", "content": text}])[0]
    return None


def _take_whole(rest: dict[str, Any], last_reply_only: bool) -> list[Message]:
    present = [key for key in WHOLE_KEYS if key in rest]
    if not present:
        raise BadRecord(
            "not a chat record: it has no `messages`, `conversations`, `completion` or `chosen`. --map names other keys"
        )
    key = next((key for key in present if holds_turns(rest[key])), present[0])
    turns = _turns(rest.pop(key))
    if turns is None:
        raise BadRecord(f"`{key}` must be a list of messages")
    messages = read_turns(turns)
    take_record_masks(rest, messages)
    if last_reply_only:
        _as_context([message for message in messages if message.role == "assistant"][:-1])
    return messages


def _take_prompt(rest: dict[str, Any]) -> list[Message]:
    key = next((key for key in _PROMPT_KEYS if key in rest), None)
    return _as_context(_messages(rest.pop(key), "user", key)) if key else []


def _take_completed(rest: dict[str, Any]) -> list[Message]:
    prompt, completion = _take_prompt(rest), _messages(rest.pop("completion"), "assistant", "completion")
    take_record_masks(rest, completion)
    return prompt + completion


def _take_pair(rest: dict[str, Any]) -> list[list[Message]]:
    """What the sides share is their prompt, and is trained in neither."""
    sides = [_messages(rest.pop(key), "assistant", key) for key in ("chosen", "rejected")]
    if not all(sides):
        raise BadRecord("`chosen` or `rejected` has no messages")
    if all(side[0].role == "assistant" for side in sides) and any(key in rest for key in _PROMPT_KEYS):
        prompt = dict(rest)
        return [_take_prompt(prompt) + sides[0], _take_prompt(rest) + sides[1]]
    # Each side is a whole conversation, and any `prompt` only repeats its beginning.
    return _share_opening(sides)


def has_rejected_beside(record: dict[str, Any]) -> bool:
    """ms-swift's pairs: a whole conversation, and what could have stood in place of its end."""
    return any(record.get(key) for key in REJECTED_KEYS) and (
        record.keys() >= {"prompt", "completion"} or any(holds_turns(record.get(key)) for key in WHOLE_KEYS)
    )


def _take_with_rejected(rest: dict[str, Any]) -> list[list[Message]]:
    chosen = _take_completed(rest) if rest.keys().isdisjoint(WHOLE_KEYS) else _take_whole(rest, False)
    key = next(key for key in REJECTED_KEYS if rest.get(key))
    if own := next((own for own in ("chosen_messages", "chosen_response") if rest.get(own)), None):
        ending = _messages(rest.pop(own), "assistant", own)
        chosen = _after_last_question(chosen, ending)
    logged = rest.pop(key)
    # Several rejected responses may be listed. The first makes the pair.
    if type(logged) is list and all(type(each) is str for each in logged) and not holds_turns(logged):
        logged, rest[key] = logged[0], logged[1:]
    return _share_opening([chosen, _after_last_question(chosen, _messages(logged, "assistant", key))])


def _after_last_question(whole: list[Message], ending: list[Message]) -> list[Message]:
    if not ending or ending[0].role != "assistant":
        return ending
    asked = max((at for at, message in enumerate(whole) if message.role == "user"), default=-1)
    return [*map(copy, whole[: asked + 1]), *ending]


def _share_opening(sides: list[list[Message]]) -> list[list[Message]]:
    for chosen, rejected in zip(*(side[:-1] for side in sides), strict=False):
        if identity(chosen) != identity(rejected):
            break
        _as_context([chosen, rejected])
    return sides


def _messages(logged: Any, role: str, key: str) -> list[Message]:
    """Turns, one turn, or plain text said by `role`."""
    turns = [logged] if type(logged) is dict else _turns(logged)
    if turns is None and type(logged) is not str:
        raise BadRecord(f"`{key}` must be text or a list of messages")
    return read_turns([{"role": role, "content": logged}] if turns is None else turns)


def _as_context(messages: list[Message]) -> list[Message]:
    for message in messages:
        message.sampled = False
    return messages


def _turns(logged: Any) -> list[Any] | None:
    """From a list, from JSON text of it or of each turn, or from a transcript of "Human:" and "Assistant:"."""
    with suppress(BadRecord):
        if type(logged) is list:
            return [loads(turn) if type(turn) is str else turn for turn in logged]
        if type(logged) is str and _JSON_TURNS.match(logged) and any(map(is_turn, turns := loads(logged))):
            return cast(list[Any] | None, turns)
    if type(logged) is str and logged.startswith("\n\nHuman:"):
        pieces = _SPEAKER.split(logged)
        turns = [{"role": role, "content": text} for role, text in zip(pieces[1::2], pieces[2::2], strict=True)]
        # A prompt ends on the bare "Assistant:" that asks for the reply.
        return turns if turns[-1]["content"] else turns[:-1]
    return logged if type(logged) is list else None


def holds_turns(logged: Any) -> bool:
    return any(map(is_turn, _turns(logged) or ()))


def _is_said(logged: Any) -> bool:
    return type(logged) is str or is_turn(logged) or holds_turns(logged)


def _without_wrapper(record: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's preference records keep the prompt and the tools under `input`. Others spell the sides out."""
    for suffix in ("_messages", "_response"):
        if (
            f"chosen{suffix}" in record
            and f"rejected{suffix}" in record
            and "chosen" not in record
            and not has_rejected_beside(record)
        ):
            names = {f"chosen{suffix}": "chosen", f"rejected{suffix}": "rejected"}
            names |= {} if any(key in record for key in _PROMPT_KEYS) else {"instruction": "prompt"}
            return {names.get(key, key): value for key, value in record.items()}
    if "rejected_response" in record and "response" in record and "completion" not in record:
        names = {"response": "completion"} | ({} if "prompt" in record else {"query": "prompt"})
        return (
            {names.get(key, key): value for key, value in record.items()}
            if record.keys().isdisjoint(WHOLE_KEYS)
            else record
        )
    if type(record.get("input")) is not dict or "preferred_output" not in record:
        return record
    names = {"preferred_output": "chosen", "non_preferred_output": "rejected"}
    return cast(
        dict[str, Any],
        record["input"] | {names.get(key, key): value for key, value in record.items() if key != "input"},
    )

"""Finds the conversation in a record: whole, as a prompt and its completion, or as a preference pair.

A function whose name has `take` removes the keys that it reads from `rest`. What is left is stored in `extra`.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from itertools import takewhile
from typing import Any, cast

from tracemill.adapters.transcripts.masks import take_record_masks
from tracemill.adapters.transcripts.media import note_missing_media, place_images
from tracemill.adapters.transcripts.turns import is_turn, note_unread_documents, read_turns
from tracemill.adapters.tree import identity
from tracemill.adapters.unread_keys import note_unread_keys, note_wrapped_system
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Message
from tracemill.model.fields import expect
from tracemill.model.jsontext import loads
from tracemill.model.tool import parse_tools
from tracemill.providers import bedrock as converse
from tracemill.providers import gemini
from tracemill.providers.tools import tools_text

WHOLE_KEYS = ("messages", "conversations", "conversation")
_PROMPT_KEYS = (*WHOLE_KEYS, "prompt", "question")
REJECTED_KEYS = ("rejected_messages", "rejected_response")
# These show a record that must first be turned into one with `messages`.
_TRANSLATED_KEYS = frozenset(("trajectory", "contents", "instruction"))
# Every record that holds a conversation has one of these.
SHAPE_KEYS = _TRANSLATED_KEYS | {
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
    """Checks whether a record holds a conversation in any known shape."""
    return _has_chat_keys(record) or _translator_for(record) is not None


def take_conversations(rest: dict[str, Any], last_reply_only: bool) -> list[list[Message]]:
    """Returns the record's one conversation, or its chosen and its rejected one.

    `last_reply_only` makes the earlier replies of a whole conversation context, as a KTO label needs.
    """
    needs_translation = not _TRANSLATED_KEYS.isdisjoint(rest) and not _has_chat_keys(rest)
    translate = _translator_for(rest) if needs_translation else None
    usual = translate(rest) if translate else _with_usual_keys(rest)
    if usual is not rest:
        rest.clear()
        rest.update(usual)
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
    if not rest.get("tools") and not rest.get("functions") and (tools := _tools_on_opening(conversations[0])):
        rest["tools"] = tools
    if type(rest.get("images")) is list:
        placed = [place_images(messages, rest["images"]) for messages in conversations]
        if all(placed):
            del rest["images"]
    for messages in conversations:
        note_missing_media(messages, rest)
        note_unread_keys(rest, messages)
        note_wrapped_system(rest, messages)
        note_unread_documents(messages)
    return conversations


def take_system(rest: dict[str, Any]) -> Message | None:
    """Returns the system prompt that lies beside the messages, if there is one."""
    for key in ("system", "system_prompt"):
        if type(rest.get(key)) in (str, list) and (text := rest.pop(key)):
            return read_turns([{"role": "system", "content": text}])[0]
    return None


def has_rejected_beside(record: dict[str, Any]) -> bool:
    """Checks for one of ms-swift's pairs: a whole conversation, and a rejected ending beside it."""
    if not any(record.get(key) for key in REJECTED_KEYS):
        return False
    return record.keys() >= {"prompt", "completion"} or any(holds_turns(record.get(key)) for key in WHOLE_KEYS)


def holds_turns(logged: Any) -> bool:
    """Checks whether a value is a conversation, in any form that `_turns` reads."""
    return any(map(is_turn, _turns(logged) or ()))


def _tools_on_opening(messages: list[Message]) -> str | None:
    """Returns the tools that the system prompt or the first question declares, as Dolci's do under `functions`."""
    for message in takewhile(lambda message: message.role != "assistant", messages):
        extra = loads(message.extra) if message.extra else {}
        with suppress(BadRecord):
            if parse_tools(tools := tools_text(extra.get("functions") or extra.get("tools"))):
                return tools
    return None


def _has_chat_keys(record: dict[str, Any]) -> bool:
    """Checks whether a record has a whole conversation, a pair, or a prompt and its completion."""
    record = _with_usual_keys(record)
    if any(holds_turns(record.get(key)) for key in WHOLE_KEYS):
        return True
    chosen, rejected = record.get("chosen"), record.get("rejected")
    if holds_turns(chosen) and holds_turns(rejected):
        return True
    if _is_text_or_turns(chosen) and _is_text_or_turns(rejected):
        return _is_text_or_turns(record.get("prompt")) or _is_text_or_turns(record.get("question"))
    return _is_text_or_turns(record.get("prompt")) and _is_text_or_turns(record.get("completion"))


def _is_text_or_turns(logged: Any) -> bool:
    return type(logged) is str or is_turn(logged) or holds_turns(logged)


def _with_usual_keys(record: dict[str, Any]) -> dict[str, Any]:
    """Returns a preference record under the usual names for its keys. Any other record is returned as it is."""
    for suffix in ("_messages", "_response"):
        names = {f"chosen{suffix}": "chosen", f"rejected{suffix}": "rejected"}
        if names.keys() <= record.keys() and "chosen" not in record and not has_rejected_beside(record):
            if record.keys().isdisjoint(_PROMPT_KEYS):
                names["instruction"] = "prompt"
            return _renamed(record, names)
    if "rejected_response" in record and "response" in record and "completion" not in record:
        if not record.keys().isdisjoint(WHOLE_KEYS):
            return record
        names = {"response": "completion"}
        if "prompt" not in record:
            names["query"] = "prompt"
        return _renamed(record, names)
    if type(record.get("input")) is dict and "preferred_output" in record:
        # OpenAI keeps the prompt and the tools under `input`.
        sides = _renamed(record, {"preferred_output": "chosen", "non_preferred_output": "rejected"})
        prompt: dict[str, Any] = sides.pop("input")
        return prompt | sides
    return record


def _renamed(record: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in record.items()}


def _translator_for(record: dict[str, Any]) -> Callable[[dict[str, Any]], dict[str, Any]] | None:
    """Returns the function that turns this record into one with `messages`, or None if none fits."""
    if holds_turns(record.get("trajectory")):
        return _from_trajectory
    if gemini.is_record(record):
        return gemini.to_chat
    return _from_alpaca if _is_alpaca(record) else None


def _from_trajectory(record: dict[str, Any]) -> dict[str, Any]:
    """Returns the record with its `trajectory` as `messages`."""
    rest = dict(record)
    turns = []
    for turn in _turns(rest.pop("trajectory")) or ():
        if type(turn) is dict and "text" in turn:
            # In the datasets of nebius, `mask` is true on the turns to train.
            turn = {"train" if key == "mask" else key: value for key, value in turn.items()}
        turns.append(turn)
    return rest | {"messages": turns}


def _is_alpaca(record: dict[str, Any]) -> bool:
    """Checks for Alpaca's `instruction` with an `output`, or with LLaMA-Factory's `chosen` and `rejected`."""
    answer_keys = ("chosen", "rejected") if "chosen" in record else ("output",)
    has_answers = all(type(record.get(key)) in (str, int, float) for key in answer_keys)
    return type(record.get("instruction")) is str and has_answers


def _from_alpaca(record: dict[str, Any]) -> dict[str, Any]:
    """Returns the record with its `history`, `instruction`, `input` and `output` as `messages`."""
    rest = dict(record)
    turns = []
    for entry in expect(rest.pop("history", None), list, "`history`"):
        question, answer = expect(entry, list, "an entry of `history`")
        turns += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    given = rest.pop("input", None)
    if not given and type(rest.get("context")) is str:
        given = rest.pop("context")  # Dolly's name for the input
    pieces = [rest.pop("instruction"), expect(given or "", str, "`input`")]
    turns.append({"role": "user", "content": "\n".join(filter(None, pieces))})
    if "chosen" not in rest:
        turns.append({"role": "assistant", "content": str(rest.pop("output"))})
    return rest | {"messages": turns}


def _take_whole(rest: dict[str, Any], last_reply_only: bool) -> list[Message]:
    """Returns the messages of a conversation that lies under one key."""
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
        _mark_as_context([message for message in messages if message.role == "assistant"][:-1])
    return messages


def _take_prompt(rest: dict[str, Any]) -> list[Message]:
    """Returns the messages of the prompt, none of which is trained."""
    key = next((key for key in _PROMPT_KEYS if key in rest), None)
    return _mark_as_context(_messages(rest.pop(key), "user", key)) if key else []


def _take_completed(rest: dict[str, Any]) -> list[Message]:
    """Returns the messages of the prompt and then those of its completion."""
    prompt, completion = _take_prompt(rest), _messages(rest.pop("completion"), "assistant", "completion")
    take_record_masks(rest, completion)
    return prompt + completion


def _take_pair(rest: dict[str, Any]) -> list[list[Message]]:
    """Returns the chosen and the rejected conversation. What they share is trained in neither."""
    sides = [_messages(rest.pop(key), "assistant", key) for key in ("chosen", "rejected")]
    if not all(sides):
        raise BadRecord("`chosen` or `rejected` has no messages")
    if all(side[0].role == "assistant" for side in sides) and any(key in rest for key in _PROMPT_KEYS):
        # The prompt is read twice, so that each side has rows of its own.
        return [_take_prompt(dict(rest)) + sides[0], _take_prompt(rest) + sides[1]]
    # Each side is a whole conversation, and any `prompt` only repeats its beginning.
    return _mark_shared_prompt(sides)


def _take_with_rejected(rest: dict[str, Any]) -> list[list[Message]]:
    """Returns the chosen and the rejected conversation of one of ms-swift's pairs."""
    chosen = _take_completed(rest) if rest.keys().isdisjoint(WHOLE_KEYS) else _take_whole(rest, last_reply_only=False)
    chosen_key = next((key for key in ("chosen_messages", "chosen_response") if rest.get(key)), None)
    if chosen_key:
        chosen = _with_ending(chosen, _messages(rest.pop(chosen_key), "assistant", chosen_key))
    rejected_key = next(key for key in REJECTED_KEYS if rest.get(key))
    logged = rest.pop(rejected_key)
    # Several rejected responses may be listed. The first makes the pair.
    if type(logged) is list and all(type(each) is str for each in logged) and not holds_turns(logged):
        logged, rest[rejected_key] = logged[0], logged[1:]
    rejected = _with_ending(chosen, _messages(logged, "assistant", rejected_key))
    return _mark_shared_prompt([chosen, rejected])


def _with_ending(whole: list[Message], ending: list[Message]) -> list[Message]:
    """Returns the conversation up to its last user message, followed by `ending`.

    An `ending` that does not open with a reply is a whole conversation already.
    """
    if not ending or ending[0].role != "assistant":
        return ending
    asked = max((at for at, message in enumerate(whole) if message.role == "user"), default=-1)
    return [*map(copy, whole[: asked + 1]), *ending]


def _mark_shared_prompt(sides: list[list[Message]]) -> list[list[Message]]:
    """Marks the messages with which both sides begin as context, and returns the sides."""
    for chosen, rejected in zip(*(side[:-1] for side in sides), strict=False):
        if identity(chosen) != identity(rejected):
            break
        _mark_as_context([chosen, rejected])
    return sides


def _messages(logged: Any, role: str, key: str) -> list[Message]:
    """Reads the value of `key`, which is turns, one turn, or plain text said by `role`."""
    turns = [logged] if type(logged) is dict else _turns(logged)
    if turns is None and type(logged) is not str:
        raise BadRecord(f"`{key}` must be text or a list of messages")
    return read_turns([{"role": role, "content": logged}] if turns is None else turns)


def _mark_as_context(messages: list[Message]) -> list[Message]:
    """Marks the messages as not sampled, and returns them."""
    for message in messages:
        message.sampled = False
    return messages


def _turns(logged: Any) -> list[Any] | None:
    """Returns the turns that a value holds, or None.

    The value is a list, JSON text of the list or of each turn, or a transcript of "Human:" and "Assistant:".
    """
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

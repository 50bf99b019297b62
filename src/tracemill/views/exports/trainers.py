"""Writes the view `sft` in the formats of OpenAI, ms-swift and LLaMA-Factory.

Each writer takes whole conversations from `examples`, and keeps of each the longest start that passes its checks.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import count, groupby
from typing import Any, NamedTuple

from tracemill.model.jsontext import loads
from tracemill.views.exports.image_files import image_lines
from tracemill.views.exports.target import ExportTarget, view_rows
from tracemill.views.trainer_json import (
    MessageDict,
    ToolDict,
    as_text,
    function_of,
    has_parts,
    object_arguments,
    one_system_message,
    one_user_message,
    references_as_text,
    text_arguments,
    whole_tools,
)

# A check takes the message before, which is empty for the first, and a message. It returns why a format cannot hold
# that message, or None.
Check = Callable[[MessageDict, MessageDict], str | None]

# The roles that each role may follow where turns alternate. None is the start.
_MAY_FOLLOW = {
    "system": (None,),
    "user": (None, "system", "assistant"),
    "assistant": ("user", "tool"),
    "tool": ("assistant", "tool"),
}

_OPENAI_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)
_OPENAI_ROLES = ("system", "developer", "user", "assistant", "tool")
# The fields that the value of each kind of part must have, and those that it may.
_OPENAI_USER_PARTS = {
    "image_url": ({"url"}, {"detail"}),
    "input_audio": ({"data", "format"}, set()),
    "file": (set(), {"file_data", "file_id", "filename"}),
}

_SHAREGPT_ROLES = {"user": "human", "assistant": "gpt", "tool": "observation"}
_MEDIA_TAG = re.compile("<(?:image|video|audio)>")
# In arguments these are spelled with an escape, which parsing undoes once LLaMA-Factory has looked for its tags.
_TAG_OPENING = re.compile("<(?=/?(?:tool_call|think|image|video|audio)>)")


class Example(NamedTuple):
    """One line of a trainer's file, before it is put in that trainer's format."""

    # Each assistant message has `train`, and each call has an id.
    messages: list[MessageDict]
    tools: list[ToolDict]


def examples(target: ExportTarget) -> Iterator[Example]:
    """Yields the conversations to export. They come from the export's `media_view` if that holds any image."""
    view = target.export.media_view
    if view and any(has_parts(text) for row in view_rows(target, view) for text in row["messages"]):
        return _examples_of_chat(target, view)
    return _examples_of_sft(target)


def _examples_of_chat(target: ExportTarget, view: str) -> Iterator[Example]:
    for row in view_rows(target, view):
        # As in `sft`, a reply with nothing before it is not trained.
        trained = {at for at, is_trained in enumerate(row["trained"]) if is_trained and at}
        yield _example(row["messages"], trained, row["tools"])


def _examples_of_sft(target: ExportTarget) -> Iterator[Example]:
    """Joins each row to the one that it continues, since `sft` starts a new row after each masked turn."""
    for _, rows in groupby(view_rows(target), lambda row: (row["trace_id"], row["branch"], row["tools"])):
        texts: list[str] = []
        trained: set[int] = set()
        for row in rows:
            if row["prompt"][: len(texts)] != texts:
                yield _example(texts, trained, row["tools"])
                trained = set()
            texts = row["prompt"] + row["completion"]
            trained.update(range(len(row["prompt"]), len(texts)))
        yield _example(texts, trained, row["tools"])


def _example(texts: list[str], trained: set[int], tools: list[str] | None) -> Example:
    messages = [references_as_text(loads(text)) for text in texts]
    for at, message in enumerate(messages):
        if message["role"] == "assistant":
            message["train"] = at in trained
    _add_ids(messages)
    return Example(*object_arguments(messages, [loads(tool) for tool in tools or ()]))


def _add_ids(messages: list[MessageDict]) -> None:
    """Gives an id to each call and result that has none. Such results answer the calls in turn."""
    numbers = count(1)
    waiting: list[str] = []
    for message in messages:
        if message["role"] == "assistant":
            for call in message.get("tool_calls", ()):
                call.setdefault("id", f"call_{next(numbers)}")
            waiting = [call["id"] for call in message.get("tool_calls", ())]
        elif message["role"] == "tool" and waiting:
            answered = message.setdefault("tool_call_id", waiting[0])
            if answered in waiting:
                waiting.remove(answered)


def longest_start(target: ExportTarget, messages: list[MessageDict], *checks: Check) -> list[MessageDict]:
    """Returns the messages up to the last trained reply that passes the checks, and counts what is lost."""
    end = 0
    for at, message in enumerate(messages):
        before = messages[at - 1] if at else {}
        if cause := next(filter(None, (check(before, message) for check in checks)), None):
            if end:
                target.shortened[f"{cause}, so the row ends before that"] += 1
            else:
                target.left_out[cause] += 1
            break
        if message.get("train"):
            end = at + 1
    return messages[:end]


def all_trained(before: MessageDict, message: MessageDict) -> str | None:
    """Refuses a reply that must not be trained."""
    if message.get("train") is False:
        return "the trainer trains every assistant turn, and one of these must not be trained"
    return None


def only_text(before: MessageDict, message: MessageDict) -> str | None:
    """Refuses a message with parts."""
    return None if type(message["content"]) is str else "a message holds an image or another part that is not text"


def json_arguments(before: MessageDict, message: MessageDict) -> str | None:
    """Refuses a call whose arguments are not an object."""
    is_sound = all(type(call["function"]["arguments"]) is dict for call in message.get("tool_calls", ()))
    return None if is_sound else "a tool call's arguments are not a sound JSON object"


def _alternating(before: MessageDict, message: MessageDict) -> str | None:
    """Allows one system message, and then replies that each follow a user turn or the results of the reply before."""
    if before.get("role") in _MAY_FOLLOW.get(message["role"], ()):
        return None
    place = f"after one from `{before['role']}`" if before else "first"
    return f"turns must alternate, and a message from `{message['role']}` comes {place}"


def _as_alternating(messages: list[MessageDict]) -> list[MessageDict]:
    """Joins system and user messages, and puts results in the order of their calls, for a format without call ids."""
    ordered: list[MessageDict] = []
    for _, run in groupby(messages, lambda message: message["role"] == "tool"):
        calls = ordered[-1].get("tool_calls", ()) if ordered else ()
        places = {call["id"]: place for place, call in enumerate(calls)}
        ordered += sorted(run, key=lambda message: places.get(message.get("tool_call_id"), len(places)))
    return one_user_message(one_system_message(ordered))


def _with_reasoning(message: MessageDict) -> str:
    """Returns a message's text with its reasoning in tags, for a format that has no field for it."""
    thought = message.get("reasoning_content", "").strip("\n")
    return (f"<think>\n{thought}\n</think>\n\n" if thought else "") + str(message["content"])


def _function_tools(target: ExportTarget, tools: list[ToolDict]) -> list[ToolDict]:
    """Returns the tools that are functions, and counts the row as shortened if it has others."""
    functions = list(filter(function_of, whole_tools(tools)))
    if len(functions) < len(tools):
        target.shortened["a tool's definition is not one of a function"] += 1
    return functions


def write_openai(target: ExportTarget) -> None:
    """Writes OpenAI's fine-tuning format, which Axolotl reads too."""
    for whole, tools in examples(target):
        functions = [tool for tool in tools if _OPENAI_NAME.fullmatch(function_of(tool).get("name", ""))]
        declared = {tool["function"]["name"] for tool in functions} if tools else None
        messages = longest_start(target, whole, json_arguments, _openai_parts, partial(_openai_calls, declared, set()))
        if not messages:
            continue
        if len(functions) < len(tools):
            target.shortened["a tool's definition is not one of a function with a name that OpenAI allows"] += 1
        if any("reasoning_content" in message for message in messages):
            target.shortened["OpenAI's format has no place for reasoning"] += 1
        if not tools:
            # The log has no definitions, but each tool that is called must be declared.
            called = (call["function"]["name"] for message in messages for call in message.get("tool_calls", ()))
            functions = [{"type": "function", "function": {"name": name}} for name in dict.fromkeys(called)]
        line = {"messages": list(map(_openai_message, text_arguments(messages)))}
        if functions:
            line["tools"] = functions
        target.write(line)


def _openai_message(message: MessageDict) -> MessageDict:
    """Returns a message with only the keys that OpenAI allows for its role."""
    role, content = message["role"], message["content"]
    if type(content) is list:
        content = [{"type": part["type"], part["type"]: part[part["type"]]} for part in content]
    allowed = {"tool": ["tool_call_id"], "assistant": ["name", "tool_calls"]}.get(role, ["name"])
    written = {"role": role, "content": content} | {key: message[key] for key in allowed if key in message}
    if role == "assistant":
        written["weight"] = int(message["train"])
    return written


def _openai_parts(before: MessageDict, message: MessageDict) -> str | None:
    """Refuses a role or a part that OpenAI does not know."""
    role, content = message["role"], message["content"]
    if role not in _OPENAI_ROLES:
        return f"OpenAI has no role `{role}`"
    if type(content) is list and not all(_is_openai_part(part, role) for part in content):
        return f"a message from `{role}` holds a part that OpenAI's types do not allow there"
    return None


def _is_openai_part(part: Any, role: str) -> bool:
    if type(part) is not dict or type(kind := part.get("type")) is not str:
        return False
    if kind == "text":
        return type(part.get("text")) is str
    if role != "user" or kind not in _OPENAI_USER_PARTS or type(part.get(kind)) is not dict:
        return False
    needed, optional = _OPENAI_USER_PARTS[kind]
    return bool(needed <= part[kind].keys() <= needed | optional)


def _openai_calls(
    declared: set[str] | None, waiting: set[str], before: MessageDict, message: MessageDict
) -> str | None:
    """Refuses a stray result, or a call to an unknown tool. It keeps in `waiting` the calls that have no result yet."""
    if message["role"] == "tool":
        if message.get("tool_call_id") not in waiting:
            return "a tool result answers no call"
        waiting.remove(message["tool_call_id"])
    for call in message.get("tool_calls", ()):
        waiting.add(call["id"])
        name = call["function"]["name"]
        if not _OPENAI_NAME.fullmatch(name):
            return "a tool's name is not one that OpenAI allows"
        if declared is not None and name not in declared:
            return "a reply calls a tool that is not declared"
    return None


def write_swift(target: ExportTarget) -> None:
    """Writes ms-swift's format. Every content is text, so that a reader which guesses types has nothing to guess."""
    with image_lines(target) as lines:
        checks = lines.check, only_text, json_arguments, _alternating
        for whole, tools in examples(target):
            if messages := longest_start(target, _as_alternating(lines.marked(whole)), *checks):
                written = [each for message in messages for each in _swift_messages(message)]
                lines.write({"messages": written, "tools": as_text(_function_tools(target, tools))})


def _swift_messages(message: MessageDict) -> Iterator[MessageDict]:
    """Yields a message as ms-swift has it, where each call is a message of its own."""
    if message["role"] != "assistant":
        yield {"role": message["role"], "content": message["content"]}
        return
    text, calls = _with_reasoning(message), message.get("tool_calls", ())
    if text or not calls:
        yield {"role": "assistant", "content": text, "loss": message["train"]}
    for call in calls:
        yield {"role": "tool_call", "content": as_text(call["function"]), "loss": message["train"]}


def write_sharegpt(target: ExportTarget) -> None:
    """Writes LLaMA-Factory's ShareGPT format."""
    with image_lines(target) as lines:
        checks = all_trained, _free_of_tags, lines.check, only_text, json_arguments, _alternating
        for whole, tools in examples(target):
            if messages := longest_start(target, _as_alternating(lines.marked(whole)), *checks):
                lines.write(_sharegpt_line(messages, _function_tools(target, tools)))


def _sharegpt_line(messages: list[MessageDict], tools: list[ToolDict]) -> dict[str, Any]:
    system = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
    functions = [tool["function"] for tool in tools]
    turns = [_sharegpt_turn(role, list(run)) for role, run in groupby(messages, lambda message: message["role"])]
    return {"conversations": turns, "system": system, "tools": as_text(functions) if functions else ""}


def registration(has_images: Mapping[str, bool]) -> dict[str, bytes]:
    """Returns the dataset_info.json that makes the exports folder a LLaMA-Factory `dataset_dir`."""
    columns = {"messages": "conversations", "system": "system", "tools": "tools"}
    entries = {
        name.removesuffix(".jsonl"): {
            "file_name": name,
            "formatting": "sharegpt",
            "columns": columns | ({"images": "images"} if has_images[name] else {}),
        }
        for name in has_images
    }
    return {"exports/dataset_info.json": json.dumps(entries, indent=1).encode() + b"\n"}


def _free_of_tags(before: MessageDict, message: MessageDict) -> str | None:
    """Refuses a text that LLaMA-Factory would read as its own markup."""
    text = _with_reasoning(message)
    if message["role"] != "system" and (found := _MEDIA_TAG.search(text)):
        return f"a text holds {found[0]}, which LLaMA-Factory's multimodal templates take for a file"
    if "tool_calls" in message and "<tool_call>" in text:
        return "the text beside a call holds <tool_call>, which LLaMA-Factory takes for the call"
    return None


def _sharegpt_turn(role: str, run: list[MessageDict]) -> dict[str, str]:
    """Returns one turn for a run of messages of one role. Only the results of parallel calls come several in a row."""
    text = "\n".join(map(_with_reasoning, run))
    calls = [call["function"] for call in run[0].get("tool_calls", ())]
    if not calls:
        return {"from": _SHAREGPT_ROLES[role], "value": text}
    value = _TAG_OPENING.sub(r"\\u003c", as_text(calls if len(calls) > 1 else calls[0]))
    if text.strip():
        value = text.removesuffix("\n") + f"\n<tool_call>{value}</tool_call>"
    return {"from": "function_call", "value": value}

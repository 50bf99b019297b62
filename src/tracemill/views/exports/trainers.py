"""The rows of `sft` as whole conversations, and the part of one that a trainer's format can hold."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, groupby
from typing import Any, NamedTuple

from tracemill.model.jsontext import loads
from tracemill.views import trainer_json as fitting
from tracemill.views.exports.target import ExportTarget, view_rows
from tracemill.views.trainer_json import Message, Tools, as_text, function_of, text_arguments, whole_tools

# Takes the message before, which is empty for the first, and a message. Gives why a format cannot hold that one.
Check = Callable[[Message, Message], str | None]

MASKED = "the trainer trains every assistant turn, and one of these must not be trained"


class Conversation(NamedTuple):
    # Each assistant message has `train`, and each call an id.
    messages: list[Message]
    tools: Tools


def conversations(target: ExportTarget) -> Iterator[Conversation]:
    """`sft` starts a row after each masked turn. Here a row that continues the one before is joined to it."""
    if (view := target.export.media_view) and any(map(_holds_media, view_rows(target, view))):
        for row in view_rows(target, view):
            # As in `sft`, a reply with nothing before it is not trained.
            marked = {at for at, is_trained in enumerate(row["trained"]) if is_trained and at}
            yield _conversation(row["messages"], marked, row["tools"])
        return
    for _, rows in groupby(view_rows(target), lambda row: (row["trace_id"], row["branch"], row["tools"])):
        texts: list[str] = []
        trained: set[int] = set()
        for row in rows:
            if row["prompt"][: len(texts)] != texts:
                yield _conversation(texts, trained, row["tools"])
                trained = set()
            texts = row["prompt"] + row["completion"]
            trained.update(range(len(row["prompt"]), len(texts)))
        yield _conversation(texts, trained, row["tools"])


def longest_start(target: ExportTarget, messages: list[Message], *checks: Check) -> list[Message]:
    """All up to the last trained reply that the format can hold. What is lost is counted."""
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


def all_trained(before: Message, message: Message) -> str | None:
    return MASKED if message.get("train") is False else None


def only_text(before: Message, message: Message) -> str | None:
    return None if type(message["content"]) is str else "a message holds an image or another part that is not text"


def json_arguments(before: Message, message: Message) -> str | None:
    is_sound = all(type(call["function"]["arguments"]) is dict for call in message.get("tool_calls", ()))
    return None if is_sound else "a tool call's arguments are not a sound JSON object"


def alternating(before: Message, message: Message) -> str | None:
    """One system message, and then replies, each after a user turn or the results of the reply before."""
    follows = {
        "system": (None,),
        "user": (None, "system", "assistant"),
        "assistant": ("user", "tool"),
        "tool": ("assistant", "tool"),
    }
    if before.get("role") in follows.get(message["role"], ()):
        return None
    place = f"after one from `{before['role']}`" if before else "first"
    return f"turns must alternate, and a message from `{message['role']}` comes {place}"


def joined(messages: list[Message]) -> list[Message]:
    """For a format in which turns alternate, and a result answers the call that has its place."""
    ordered: list[Message] = []
    for _, run in groupby(messages, lambda message: message["role"] == "tool"):
        places = {call["id"]: n for n, call in enumerate(ordered[-1].get("tool_calls", ()) if ordered else ())}
        ordered += sorted(run, key=lambda message: places.get(message.get("tool_call_id"), len(places)))
    return fitting.one_user_message(fitting.one_system_message(ordered))


def with_reasoning(message: Message) -> str:
    """The text, for a format that has no field for reasoning."""
    thought = message.get("reasoning_content", "").strip("\n")
    return (f"<think>\n{thought}\n</think>\n\n" if thought else "") + str(message["content"])


def _holds_media(row: dict[str, Any]) -> bool:
    return any('"content":[' in text[:32] for text in row["messages"])


def _conversation(texts: list[str], trained: set[int], tools: list[str] | None) -> Conversation:
    messages = [fitting.references_as_text(loads(text)) for text in texts]
    for at, message in enumerate(messages):
        if message["role"] == "assistant":
            message["train"] = at in trained
    _add_ids(messages)
    return Conversation(*fitting.object_arguments(messages, [loads(tool) for tool in tools or ()]))


def _add_ids(messages: list[Message]) -> None:
    """Where the log has none, results answer the calls in turn."""
    numbers, waiting = count(1), list[str]()
    for message in messages:
        if message["role"] == "assistant":
            for call in message.get("tool_calls", ()):
                call.setdefault("id", f"call_{next(numbers)}")
            waiting = [call["id"] for call in message.get("tool_calls", ())]
        elif message["role"] == "tool" and waiting and message.setdefault("tool_call_id", waiting[0]) in waiting:
            waiting.remove(message["tool_call_id"])


_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)
_ROLES = ("system", "developer", "user", "assistant", "tool")
# The fields that the value of each kind of part must have, and those that it may.
_USER_PARTS = {
    "image_url": ({"url"}, {"detail"}),
    "input_audio": ({"data", "format"}, set()),
    "file": (set(), {"file_data", "file_id", "filename"}),
}


def write_openai(target: ExportTarget) -> None:
    for messages, tools in conversations(target):
        functions = [tool for tool in tools if _NAME.fullmatch(function_of(tool).get("name", ""))]
        declared = {tool["function"]["name"] for tool in functions} if tools else None
        checks = json_arguments, _known_parts, partial(_sound_calls, declared, set())
        if not (messages := longest_start(target, messages, *checks)):
            continue
        if len(functions) < len(tools):
            target.shortened["a tool's definition is not one of a function with a name that OpenAI allows"] += 1
        if any("reasoning_content" in message for message in messages):
            target.shortened["OpenAI's format has no place for reasoning"] += 1
        if not tools:
            # The log has no definitions, but each tool that is called must be declared.
            called = dict.fromkeys(call["function"]["name"] for m in messages for call in m.get("tool_calls", ()))
            functions = [{"type": "function", "function": {"name": name}} for name in called]
        line = {"messages": list(map(_message, text_arguments(messages)))}
        target.write(line | {"tools": functions} if functions else line)


def _message(message: Message) -> Message:
    role, content = message["role"], message["content"]
    if type(content) is list:
        content = [{"type": part["type"], part["type"]: part[part["type"]]} for part in content]
    own = {"tool": ["tool_call_id"], "assistant": ["name", "tool_calls"]}.get(role, ["name"])
    written = {"role": role, "content": content} | {key: message[key] for key in own if key in message}
    return written | {"weight": int(message["train"])} if role == "assistant" else written


def _known_parts(before: Message, message: Message) -> str | None:
    role, content = message["role"], message["content"]
    if role not in _ROLES:
        return f"OpenAI has no role `{role}`"
    if type(content) is list and not all(_is_allowed(part, role) for part in content):
        return f"a message from `{role}` holds a part that OpenAI's types do not allow there"
    return None


def _is_allowed(part: Any, role: str) -> bool:
    if type(part) is not dict or type(kind := part.get("type")) is not str:
        return False
    if kind == "text":
        return type(part.get("text")) is str
    if role != "user" or kind not in _USER_PARTS or type(part.get(kind)) is not dict:
        return False
    needed, optional = _USER_PARTS[kind]
    return bool(needed <= part[kind].keys() <= needed | optional)


def _sound_calls(declared: set[str] | None, waiting: set[str], before: Message, message: Message) -> str | None:
    """`waiting` is kept up with the calls that have no result yet."""
    if message["role"] == "tool":
        if message.get("tool_call_id") not in waiting:
            return "a tool result answers no call"
        waiting.remove(message["tool_call_id"])
    for call in message.get("tool_calls", ()):
        waiting.add(call["id"])
        if not _NAME.fullmatch(name := call["function"]["name"]):
            return "a tool's name is not one that OpenAI allows"
        if declared is not None and name not in declared:
            return "a reply calls a tool that is not declared"
    return None


def write_swift(target: ExportTarget) -> None:
    for logged, tools in conversations(target):
        if messages := longest_start(target, joined(logged), only_text, json_arguments, alternating):
            functions = list(filter(function_of, whole_tools(tools)))
            if len(functions) < len(tools):
                target.shortened["a tool's definition is not one of a function"] += 1
            target.write({"messages": [each for m in messages for each in _messages(m)], "tools": as_text(functions)})


def _messages(message: Message) -> Iterator[Message]:
    if message["role"] != "assistant":
        yield {"role": message["role"], "content": message["content"]}
        return
    text, calls = with_reasoning(message), message.get("tool_calls", ())
    if text or not calls:
        yield {"role": "assistant", "content": text, "loss": message["train"]}
    for call in calls:
        yield {"role": "tool_call", "content": as_text(call["function"]), "loss": message["train"]}


_MEDIA = re.compile("<(?:image|video|audio)>")
# In arguments these are spelled with an escape, which parsing undoes once LLaMA-Factory has looked for its tags.
_TAG = re.compile("<(?=/?(?:tool_call|think|image|video|audio)>)")


def write_sharegpt(target: ExportTarget) -> None:
    checks = all_trained, only_text, json_arguments, alternating, _free_of_tags
    for logged, tools in conversations(target):
        if not (messages := longest_start(target, joined(logged), *checks)):
            continue
        system = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
        functions = list(filter(None, map(function_of, whole_tools(tools))))
        if len(functions) < len(tools):
            target.shortened["a tool's definition is not one of a function"] += 1
        turns = [_turn(role, list(run)) for role, run in groupby(messages, lambda message: message["role"])]
        target.write({"conversations": turns, "system": system, "tools": as_text(functions) if functions else ""})


def registration(file_names: list[str]) -> dict[str, bytes]:
    """The dataset_info.json that makes the exports folder a LLaMA-Factory `dataset_dir`."""
    columns = {"messages": "conversations", "system": "system", "tools": "tools"}
    entries = {
        name.removesuffix(".jsonl"): {"file_name": name, "formatting": "sharegpt", "columns": columns}
        for name in file_names
    }
    return {"exports/dataset_info.json": json.dumps(entries, indent=1).encode() + b"\n"}


def _free_of_tags(before: Message, message: Message) -> str | None:
    text = with_reasoning(message)
    if message["role"] != "system" and (found := _MEDIA.search(text)):
        return f"a text holds {found[0]}, which LLaMA-Factory's multimodal templates take for a file"
    if "tool_calls" in message and "<tool_call>" in text:
        return "the text beside a call holds <tool_call>, which LLaMA-Factory takes for the call"
    return None


def _turn(role: str, run: list[Message]) -> dict[str, str]:
    """Only the results of parallel calls come several in a row."""
    text = "\n".join(map(with_reasoning, run))
    if not (calls := [call["function"] for call in run[0].get("tool_calls", ())]):
        return {"from": {"user": "human", "assistant": "gpt", "tool": "observation"}[role], "value": text}
    value = _TAG.sub(r"\\u003c", as_text(calls if len(calls) > 1 else calls[0]))
    if text.strip():
        value = text.removesuffix("\n") + f"\n<tool_call>{value}</tool_call>"
    return {"from": "function_call", "value": value}

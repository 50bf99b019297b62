"""The rows of `sft` as whole conversations, and the part of one that a trainer's format can hold."""

from collections.abc import Callable, Iterator
from itertools import count, groupby
from typing import Any, NamedTuple

from tracemill.folder import shards
from tracemill.model.jsontext import loads
from tracemill.views import fitting
from tracemill.views.exports.target import ExportTarget
from tracemill.views.fitting import Message, Tools

# Takes the message before, which is empty for the first, and a message. Gives why a format cannot hold that one.
Check = Callable[[Message, Message], str | None]

MASKED = "the trainer trains every assistant turn, and one of these must not be trained"


class Conversation(NamedTuple):
    # Each assistant message has `train`, and each call an id.
    messages: list[Message]
    tools: Tools


def view_rows(target: ExportTarget, view: str | None = None) -> Iterator[dict[str, Any]]:
    for blob in shards.view_files(target.files, view or target.view, target.split).values():
        for group in shards.row_groups(blob):
            for part in group.to_batches(256):
                yield from part.to_pylist()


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

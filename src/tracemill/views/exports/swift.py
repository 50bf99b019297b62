"""ms-swift's own format. Every content is text, so that a reader which guesses types has nothing to guess."""

from collections.abc import Iterator

from tracemill.views.exports import conversations as kit
from tracemill.views.exports.target import ExportTarget
from tracemill.views.fitting import Message, as_text, function_of, whole_tools


def write_swift(target: ExportTarget) -> None:
    for logged, tools in kit.conversations(target):
        if messages := kit.longest_start(
            target, kit.joined(logged), kit.only_text, kit.json_arguments, kit.alternating
        ):
            functions = list(filter(function_of, whole_tools(tools)))
            if len(functions) < len(tools):
                target.shortened["a tool's definition is not one of a function"] += 1
            target.write({"messages": [each for m in messages for each in _messages(m)], "tools": as_text(functions)})


def _messages(message: Message) -> Iterator[Message]:
    if message["role"] != "assistant":
        yield {"role": message["role"], "content": message["content"]}
        return
    text, calls = kit.with_reasoning(message), message.get("tool_calls", ())
    if text or not calls:
        yield {"role": "assistant", "content": text, "loss": message["train"]}
    for call in calls:
        yield {"role": "tool_call", "content": as_text(call["function"]), "loss": message["train"]}

"""Text that a chat template has already rendered. It is parsed back only where that is certain."""

import re
from typing import Any

from tracemill.adapters.metadata import opening_task
from tracemill.adapters.rl.rollouts import task_json
from tracemill.folder.schema.tables import Message, Trace
from tracemill.model.ids import stable_id
from tracemill.model.message import chain
from tracemill.providers.roles import role_of

_START, _END = "<|im_start|>", "<|im_end|>"
_REPLY_START = f"{_START}assistant\n"
_TURN = re.compile(r"<\|im_start\|>(system|user|assistant)\n(.*)", re.DOTALL)
# Special tokens, and the markup that templates make of tools, which a second template would write differently.
_MARKUP = re.compile(r"<[|｜][^\s<>]{1,40}[|｜]>|</?(tools|tool_call|tool_response)>|<(start|end)_of_turn>|\[/?INST\]")
# What is left of a template once its special tokens are dropped.
_BARE_ROLE = re.compile(r"(assistant|model)\n+(<think>\s*(</think>\s*)?)?\Z")


def looks_rendered(prompt: str) -> bool:
    return bool(_MARKUP.search(prompt) or _BARE_ROLE.search(prompt[-60:]))


def set_rendered(trace: Trace, prompt: str, completion: str, **task_data: Any) -> tuple[str, str]:
    """Give the trace its messages, and return its task. What is not parsed stays as it is, and is `rewritten`."""
    context = _chatml_prompt(prompt)
    # The task follows from the prompt alone, so that a group stays whole if only some of its replies parse.
    task = opening_task(context, _known(task_data)) if context else (stable_id(prompt), task_json(**task_data))
    reply, end, rest = completion.partition(_END)
    if not (context and end and rest in ("", "\n")) or _MARKUP.search(reply):
        context, reply, trace.rewritten = [Message(role="user", content=prompt)], completion, True
    trace.messages = chain([*context, Message(role="assistant", content=reply, sampled=True)])
    return task


def _known(data: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in data.items() if value is not None}


def _chatml_prompt(prompt: str) -> list[Message] | None:
    *turns, last = prompt.split(f"{_END}\n")
    if last != _REPLY_START:
        return None
    messages = []
    for text in turns:
        if not (turn := _TURN.fullmatch(text)) or _MARKUP.search(turn[2]):
            return None
        messages.append(Message(role=role_of(turn[1]), content=turn[2]))
    return messages

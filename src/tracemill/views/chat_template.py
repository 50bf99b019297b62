"""Render a reply after its prompt, and check the result, since templates lose text without a word."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, cast

from tracemill.views import fitting
from tracemill.views.fitting import Message, Tools

Fit = Callable[[list[Message]], list[Message]]

_MARK = re.compile(r"tracemillmark\d+x")
_REASONING = "reasoning (--no-reasoning keeps such turns without it)"
_REPLY_TEXT = "the reply's text"

_SYSTEM, _USER, _REPLY = ({"role": role, "content": "Hello"} for role in ("system", "user", "assistant"))
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
# Each way to reshape a conversation, with one that shows whether a template needs it.
_FITS: tuple[tuple[Fit, list[Message]], ...] = (
    (fitting.one_system_message, [_SYSTEM, _SYSTEM, _USER, _REPLY]),
    (fitting.one_user_message, [_USER, _USER, _REPLY]),
    (fitting.text_arguments, [_USER, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]),
)


class Turn(NamedTuple):
    # The text before the last message, and the text with it.
    prompt: str
    full: str

    def after(self, text: str) -> tuple[str, str] | None:
        """What it adds to a text: the rest of the prompt, and the reply. None if it does not start with that text."""
        return (self.prompt[len(text) :], self.full[len(self.prompt) :]) if self.prompt.startswith(text) else None


class Fault(NamedTuple):
    reason: str
    # True if it costs no later reply.
    of_the_reply: bool = False


class Template(NamedTuple):
    tokenizer: Any
    tools: Tools

    def render(self, messages: list[Message], **settings: Any) -> str:
        text = self.tokenizer.apply_chat_template(messages, tools=self.tools or None, tokenize=False, **settings)
        return cast(str, text)

    def turn(self, messages: list[Message]) -> Turn | Fault:
        try:
            prompt, full = self.render(messages[:-1], add_generation_prompt=True), self.render(messages)
            if not full.startswith(prompt):
                # The default prompt may open a thought that the reply lacks, or close one that it has.
                thinks = "reasoning_content" in messages[-1] or "</think>" in messages[-1]["content"]
                prompt = self.render(messages[:-1], add_generation_prompt=True, enable_thinking=thinks)
        except Exception as error:
            return _raised(error)
        if not full.startswith(prompt) or full == prompt:
            return Fault("the template breaks the prefix rule: a reply does not start with its own prompt", True)
        return Turn(prompt, full)

    def checked_turn(self, messages: list[Message]) -> Turn | Fault:
        if isinstance(turn := self.turn(messages), Fault):
            return turn
        marked, parts = _marked(messages)
        try:
            shown = set(_MARK.findall(self.render(marked)))
        except Exception as error:
            return _raised(error)
        lost = next((part for mark, part in parts.items() if mark not in shown), None)
        return Fault(f"the template drops {lost}", lost in (_REASONING, _REPLY_TEXT)) if lost else turn


def fitted(tokenizer: Any, messages: list[Message], tools: Tools) -> tuple[Template, list[Message]]:
    """The assistant messages stay as many, and in their order."""
    # The definitions must not depend on later calls, since a release renders a row again without them.
    messages, _ = fitting.object_arguments(messages, [])
    fits, needs_whole_tools = _needs(tokenizer)
    for fit in fits:
        messages = fit(messages)
    return Template(tokenizer, fitting.whole_tools(tools) if needs_whole_tools else tools), messages


@lru_cache(2)
def _needs(tokenizer: Any) -> tuple[list[Fit], bool]:
    """The fits without which this template fails, and whether it fails on a function that has only a name."""

    def takes(messages: list[Message], tools: Tools) -> bool:
        return isinstance(Template(tokenizer, tools).checked_turn(messages), Turn)

    fits = [fit for fit, sample in _FITS if not takes(sample, []) and takes(fit(sample), [])]
    return fits, not takes([_USER, _REPLY], [{"type": "function", "function": {"name": "f"}}])


def _raised(error: Exception) -> Fault:
    return Fault(f"the template raised an error: {str(error)[:80]}")


def _marked(messages: list[Message]) -> tuple[list[Message], dict[str, str]]:
    """A copy with a unique mark on each part that must show, and what each mark stands for.

    Looking for the part itself would not do: a tool's name is also in its definition, and "ok" can be anywhere.
    """
    parts: dict[str, str] = {}

    def mark(part: str) -> str:
        parts[unique := f"tracemillmark{len(parts)}x"] = part
        return unique

    copies = [dict(message) for message in messages]
    for message in copies:
        if message["role"] != "assistant":
            message["content"] += mark("tool results" if message["role"] == "tool" else f"{message['role']} messages")
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                call | {"function": call["function"] | {"name": call["function"]["name"] + mark("tool calls")}}
                for call in calls
            ]
    # Templates drop earlier reasoning on purpose, as the model does not see it at inference either.
    reply = copies[-1]
    if "reasoning_content" in reply:
        reply["reasoning_content"] += mark(_REASONING)
    thought, closing, text = reply["content"].rpartition("</think>")
    if thought.removeprefix("<think>").strip():
        thought += mark(_REASONING)
    reply["content"] = thought + closing + text + (mark(_REPLY_TEXT) if text.strip() else "")
    return copies, parts

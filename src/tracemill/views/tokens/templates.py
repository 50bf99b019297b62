"""Renders one reply with a chat template, and checks the result, since templates lose text without a word.

A `Template` renders by its `Dialect`, which dialects.py learns.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, cast

import msgspec
from xxhash import xxh3_128_digest

from tracemill.views.reasons import Reason
from tracemill.views.trainer_json import MessageDict, ToolDict

Reshaping = Callable[[list[MessageDict]], list[MessageDict]]

_MARK = re.compile(r"tracemillmark\d+x")
_RENDERS_KEPT, _LONGEST_KEPT = 32, 1 << 18
_REASONING = "reasoning (--no-reasoning keeps such turns without it)"
_REPLY_TEXT = "the reply's text"
SAMPLE_QUESTION: MessageDict = {"role": "user", "content": "Hello"}


class Turn(NamedTuple):
    """A conversation as rendered, cut before its last reply and after that reply's stop token."""

    prompt: str
    reply: str
    # What the template writes after the model has stopped, such as a line break.
    tail: str

    def after(self, text: str) -> "Turn | None":
        """Returns what this turn adds to `text`, or None if its prompt does not start with that text."""
        return self._replace(prompt=self.prompt[len(text) :]) if self.prompt.startswith(text) else None


class Fault(NamedTuple):
    """Why a template cannot render a reply."""

    reason: str
    # True if the fault lies in the reply itself, and so costs no later reply.
    of_the_reply: bool = False


class Dialect(NamedTuple):
    """What samples have shown about a template."""

    # What it writes after a reply's stop token.
    tail: str = ""
    # The stop tokens that it does not write, for a reply without calls and with them. GLM stops at the next role.
    missing_stops: tuple[str, str] = ("", "")
    # What `add_generation_prompt` adds after a user's turn.
    generation_prompt: str = ""
    # The end of a prompt that opens or holds a thought which a rendered reply lacks, and the text that closes it.
    prefill: str = ""
    prefill_closing: str = ""
    # The changes that it needs. A reshaping keeps the assistant's messages in step, and a parting adds to them.
    reshapings: tuple[Reshaping, ...] = ()
    partings: tuple[Reshaping, ...] = ()
    needs_whole_tools: bool = False


class Template(NamedTuple):
    """A tokenizer's chat template, with the tools of one conversation."""

    tokenizer: Any
    tools: list[ToolDict]
    dialect: Dialect = Dialect()

    def render(self, messages: list[MessageDict], **settings: Any) -> str:
        """Returns the template's text for these messages."""
        for part in self.dialect.partings:
            messages = part(messages)
        # A row is rendered to see that it fits, and soon again to make it.
        latest = _renders_of(self.tokenizer)
        key = xxh3_128_digest(msgspec.json.encode((messages, self.tools, settings)))
        if key not in latest:
            text = self.tokenizer.apply_chat_template(messages, tools=self.tools or None, tokenize=False, **settings)
            if len(text) > _LONGEST_KEPT:
                return cast(str, text)
            if len(latest) >= _RENDERS_KEPT:
                del latest[next(iter(latest))]
            latest[key] = text
        return latest[key]

    def missing_stop(self, reply: MessageDict) -> str:
        """Returns the token at which the model ends this reply, if the template does not write it."""
        return self.dialect.missing_stops["tool_calls" in reply]

    def turn(self, messages: list[MessageDict]) -> Turn | Fault:
        """Renders the last message, which is a reply, behind the prompt that a server would give the model."""
        history, reply = messages[:-1], messages[-1]
        if one_call_a_turn in self.dialect.partings and len(reply.get("tool_calls", ())) > 1:
            return Fault(Reason.TEMPLATE_DROPS.about("parallel calls"), of_the_reply=True)
        try:
            prompt, written = self._prompt_and_reply(history, reply)
        except Exception as error:
            return _fault_of(error)
        if not written.strip():
            return Fault(Reason.PREFIX_RULE, of_the_reply=True)
        if stop := self.missing_stop(reply):
            return Turn(prompt, written + stop, "")
        sampled = written.removesuffix(self.dialect.tail).rstrip()
        return Turn(prompt, sampled, written[len(sampled) :])

    def checked_turn(self, messages: list[MessageDict]) -> Turn | Fault:
        """Renders as `turn` does, and also checks that the template shows every part of every message."""
        turn = self.turn(messages)
        if isinstance(turn, Fault):
            return turn
        marked, parts = _with_marks(messages)
        try:
            shown = set(_MARK.findall(self.render(marked)))
        except Exception as error:
            return _fault_of(error)
        for mark, part in parts.items():
            if mark not in shown:
                return Fault(Reason.TEMPLATE_DROPS.about(part), of_the_reply=part in (_REASONING, _REPLY_TEXT))
        return turn

    def _prompt_and_reply(self, history: list[MessageDict], reply: MessageDict) -> tuple[str, str]:
        """Returns a reply's prompt and all that the template writes after it. That is empty if the two do not meet."""
        dialect, messages = self.dialect, [*history, reply]
        prompt, full = self.render(history, add_generation_prompt=True), self.render(messages)
        if full.startswith(prompt):
            return prompt, full[len(prompt) :]

        # The default prompt may open a thought that the reply lacks, or close one that it has.
        thinks = "reasoning_content" in reply or "</think>" in reply["content"]
        before_prefill = prompt.removesuffix(dialect.prefill)
        if not thinks and full.startswith(before_prefill):
            return prompt, dialect.prefill_closing + full[len(before_prefill) :]
        other_prompt = self.render(history, add_generation_prompt=True, enable_thinking=thinks)
        if other_prompt != prompt:
            # Gemma notes the setting at the very start, so the whole needs it too.
            if not full.startswith(other_prompt):
                full = self.render(messages, enable_thinking=thinks)
            if full.startswith(other_prompt):
                return other_prompt, full[len(other_prompt) :]

        # In gpt-oss's template an answer hides the thoughts before it, which the model saw as it wrote that answer.
        if history != [SAMPLE_QUESTION] and dialect.generation_prompt and prompt.endswith(dialect.generation_prompt):
            short_prompt, written = self._prompt_and_reply([SAMPLE_QUESTION], reply)
            if short_prompt.endswith(dialect.generation_prompt) and full.endswith(dialect.generation_prompt + written):
                return prompt, written
        return prompt, ""


@lru_cache(2)
def _renders_of(tokenizer: Any) -> dict[bytes, str]:
    """Returns a tokenizer's latest renders, oldest first, by a hash of what was rendered."""
    return {}


def _fault_of(error: Exception) -> Fault:
    return Fault(Reason.TEMPLATE_RAISED.about(str(error)[:80]))


def _with_marks(messages: list[MessageDict]) -> tuple[list[MessageDict], dict[str, str]]:
    """Returns a copy with a unique mark on each part that must show, and what each mark stands for.

    Looking for the part itself would not do: a tool's name is also in its definition, and "ok" can be anywhere.
    """
    parts: dict[str, str] = {}

    def mark(part: str) -> str:
        unique = f"tracemillmark{len(parts)}x"
        parts[unique] = part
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
    if text.strip():
        text += mark(_REPLY_TEXT)
    reply["content"] = thought + closing + text
    return copies, parts


def one_call_a_turn(messages: list[MessageDict]) -> list[MessageDict]:
    """Writes parallel calls as one call a turn, each followed by its result."""
    parted: list[MessageDict] = []
    # The calls of the latest reply that are not yet written, and the message that will hold the next of them.
    waiting: list[dict[str, Any]] = []
    holder: MessageDict = {}

    def write(call: dict[str, Any]) -> None:
        nonlocal holder
        waiting.remove(call)
        parted.append(holder | {"tool_calls": [call]})
        holder = {"role": "assistant", "content": ""}

    def write_unanswered() -> None:
        while waiting:
            write(waiting[0])

    for message in messages:
        if message["role"] != "tool":
            write_unanswered()
        elif waiting:
            answered = (call for call in waiting if call.get("id") == message.get("tool_call_id"))
            write(next(answered, waiting[0]))
        if len(message.get("tool_calls", ())) > 1:
            waiting, holder = list(message["tool_calls"]), message
        else:
            parted.append(message)
    write_unanswered()
    return parted

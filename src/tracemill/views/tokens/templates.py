"""Render a reply after its prompt, and check the result, since templates lose text without a word."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any, NamedTuple, cast

from tracemill.views import trainer_json as fitting
from tracemill.views.trainer_json import Message, Tools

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


# Up to this many messages, an excerpt would save nothing.
SHORT = 6
_PLACE = re.compile(r"tracemilltext(\d+)x")


@dataclass
class Rendered:
    pieces: list[str] = field(default_factory=list)
    # For each reply, its place among the messages and its span of the text.
    replies: list[int] = field(default_factory=list)
    spans: list[tuple[int, int]] = field(default_factory=list)
    confirmed: bool = True

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def add(self, at: int, between: str, reply: str) -> None:
        start = (self.spans[-1][1] if self.spans else 0) + len(between)
        self.pieces += between, reply
        self.replies.append(at)
        self.spans.append((start, start + len(reply)))


class Sequences:
    """Gives each text, and a fault for each reply that is in none. `replies` are places in `messages`."""

    def __init__(self, template: Template, messages: list[Message], replies: list[int]) -> None:
        self._template, self._messages, self._replies = template, messages, replies
        self._excerpts = _Excerpts(template, messages)
        self._latest: tuple[int, Turn | Fault] = -1, Fault("")

    def __iter__(self) -> Iterator[Rendered | Fault]:
        done = 0
        while done < len(self._replies):
            found = self._one_text(done, quick=True) or self._one_text(done, quick=False)
            assert found
            text, faults = found
            yield from faults
            if text.replies:
                yield text
            done += len(text.replies) + len(faults)

    def _one_text(self, first: int, quick: bool) -> tuple[Rendered, list[Fault]] | None:
        """Replies join while each prompt starts with all the text so far. None if the excerpts misled."""
        text, faults = Rendered(), list[Fault]()
        for number in range(first, len(self._replies)):
            at = self._replies[number]
            if quick and number and at > SHORT:
                fault = self._excerpts.fault(self._replies[number - 1], at)
                if fault and fault.of_the_reply:
                    faults.append(fault)
                    continue
                if text.replies and self._excerpts.extend(text, at):
                    continue
            if not self._confirm(text):
                return None
            turn = self._whole_turn(at)
            if isinstance(turn, Fault):
                if not turn.of_the_reply and turn == self._last_turn:
                    # It lies in the history, and so stops every reply from here on.
                    return text, faults + [turn] * (len(self._replies) - number)
                faults.append(turn)
            elif step := turn.after(text.text):
                text.add(at, *step)
            else:
                break
        return (text, faults) if self._confirm(text) else None

    def _whole_turn(self, at: int) -> Turn | Fault:
        """The one that ends a text is asked for again, to start the next."""
        if self._latest[0] != at:
            self._latest = at, self._template.checked_turn(self._messages[: at + 1])
        return self._latest[1]

    @cached_property
    def _last_turn(self) -> Turn | Fault:
        return self._whole_turn(self._replies[-1])

    def _confirm(self, text: Rendered) -> bool:
        if not text.confirmed:
            whole = self._template.checked_turn(self._messages[: text.replies[-1] + 1])
            text.confirmed = isinstance(whole, Turn) and whole == (text.text[: text.spans[-1][0]], text.text)
        return text.confirmed


class _Excerpts:
    """An excerpt has the system messages, the user turn before some reply, and all from that reply to a later one."""

    def __init__(self, template: Template, messages: list[Message]) -> None:
        # One tool is enough to show where a template puts them.
        self._template, self._messages = template._replace(tools=template.tools[:1]), messages
        self._system = list(takewhile(lambda message: message["role"] == "system", messages))
        self._users = [at for at, message in enumerate(messages) if message["role"] == "user"]
        self._shapes = list(map(_shape, messages))
        self._sound: set[tuple[object, ...]] = set()
        self._steps: dict[object, tuple[str, str] | None] = {}

    def fault(self, since: int, at: int) -> Fault | None:
        if (shape := tuple(self._shapes[since : at + 1])) not in self._sound:
            if isinstance(turn := self._template.checked_turn(self._excerpt(since, at)), Fault):
                return turn
            self._sound.add(shape)
        return None

    def extend(self, text: Rendered, at: int) -> bool:
        """False if the reply does not seem to continue the text."""
        since = text.replies[-1]
        if self.fault(since, at):
            return False
        excerpt, new = self._excerpt(since, at), at - since
        step = self._plain_step(excerpt, new) if all(map(_is_plain, excerpt)) else self._step(excerpt, new)
        if step:
            text.add(at, *step)
            text.confirmed = False
        return bool(step)

    def _step(self, excerpt: list[Message], new: int) -> tuple[str, str] | None:
        """What the last `new` messages add to the text: all up to the reply, and the reply."""
        try:
            before = self._template.render(excerpt[:-new])
        except Exception:
            return None
        turn = self._template.turn(excerpt)
        return turn.after(before) if isinstance(turn, Turn) else None

    def _plain_step(self, excerpt: list[Message], new: int) -> tuple[str, str] | None:
        """A template puts the same around any plain text, so one render serves many replies."""
        texts = [message["content"].strip() for message in excerpt]
        outline = tuple(
            (message["role"], message["content"].replace(text, f"tracemilltext{n}x" if text else ""))
            for n, (message, text) in enumerate(zip(excerpt, texts, strict=True))
        )
        if (outline, new) not in self._steps:
            self._steps[outline, new] = self._step([{"role": role, "content": text} for role, text in outline], new)
        if not (step := self._steps[outline, new]):
            return None
        between, reply = (_PLACE.sub(lambda place: texts[int(place[1])], part) for part in step)
        return between, reply

    def _excerpt(self, since: int, at: int) -> list[Message]:
        earlier = bisect_left(self._users, since)
        user = [self._messages[self._users[earlier - 1]]] if earlier else []
        return [*self._system, *user, *self._messages[since : at + 1]]


def _shape(message: Message) -> tuple[object, ...]:
    """What templates look at when they choose which parts to show."""
    thought, closing, text = message["content"].rpartition("</think>")
    has = bool(thought.removeprefix("<think>").strip()), closing, bool(text.strip()), "reasoning_content" in message
    return message["role"], *has, len(message.get("tool_calls", ()))


def _is_plain(message: Message) -> bool:
    """Some templates look for tags in a text."""
    return len(message) == 2 and "think>" not in message["content"] and "tool_response>" not in message["content"]

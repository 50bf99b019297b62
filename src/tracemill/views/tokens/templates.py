"""Renders conversations with a chat template, and checks the result, since templates lose text without a word.

`Template` renders one reply after its prompt. `Sequences` joins a conversation's replies into as few texts as the
template allows. To render each reply after its whole history would take time in the square of the conversation's
length. So what a reply adds is learned from an excerpt, and one render of the whole confirms the sum. If it does not,
each reply is rendered after its whole history after all.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any, NamedTuple, cast

from tracemill.views.reasons import Reason
from tracemill.views.trainer_json import (
    MessageDict,
    ToolDict,
    object_arguments,
    one_system_message,
    one_user_message,
    text_arguments,
    whole_tools,
)

Reshaping = Callable[[list[MessageDict]], list[MessageDict]]

# Up to this many messages, an excerpt would save nothing.
SHORT = 6
_MARK = re.compile(r"tracemillmark\d+x")
_PLACEHOLDER = re.compile(r"tracemilltext(\d+)x")
_REASONING = "reasoning (--no-reasoning keeps such turns without it)"
_REPLY_TEXT = "the reply's text"

_SYSTEM, _USER, _REPLY = ({"role": role, "content": "Hello"} for role in ("system", "user", "assistant"))
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
# Each way to reshape a conversation, with a sample that shows whether a template needs it.
_RESHAPINGS: tuple[tuple[Reshaping, list[MessageDict]], ...] = (
    (one_system_message, [_SYSTEM, _SYSTEM, _USER, _REPLY]),
    (one_user_message, [_USER, _USER, _REPLY]),
    (text_arguments, [_USER, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]),
)


class Step(NamedTuple):
    """The text that a reply adds to a rendered conversation."""

    # All since the reply before, such as tool results and the generation prompt.
    between: str
    reply: str


class Turn(NamedTuple):
    """A conversation as rendered before its last message, and with it."""

    prompt: str
    full: str

    def after(self, text: str) -> Step | None:
        """Returns what this turn adds to `text`, or None if its prompt does not start with that text."""
        if not self.prompt.startswith(text):
            return None
        return Step(self.prompt[len(text) :], self.full[len(self.prompt) :])


class Fault(NamedTuple):
    """Why a template cannot render a reply."""

    reason: str
    # True if the fault lies in the reply itself, and so costs no later reply.
    of_the_reply: bool = False


class Template(NamedTuple):
    """A tokenizer's chat template, with the tools of one conversation."""

    tokenizer: Any
    tools: list[ToolDict]

    def render(self, messages: list[MessageDict], **settings: Any) -> str:
        text = self.tokenizer.apply_chat_template(messages, tools=self.tools or None, tokenize=False, **settings)
        return cast(str, text)

    def turn(self, messages: list[MessageDict]) -> Turn | Fault:
        """Renders the last message, which is a reply, and checks that the text starts with the reply's prompt."""
        history, reply = messages[:-1], messages[-1]
        try:
            prompt = self.render(history, add_generation_prompt=True)
            full = self.render(messages)
            if not full.startswith(prompt):
                # The default prompt may open a thought that the reply lacks, or close one that it has.
                thinks = "reasoning_content" in reply or "</think>" in reply["content"]
                prompt = self.render(history, add_generation_prompt=True, enable_thinking=thinks)
        except Exception as error:
            return _fault_of(error)
        if not full.startswith(prompt) or full == prompt:
            return Fault(Reason.PREFIX_RULE, of_the_reply=True)
        return Turn(prompt, full)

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


def fitted(tokenizer: Any, messages: list[MessageDict], tools: list[ToolDict]) -> tuple[Template, list[MessageDict]]:
    """Returns the template, and the messages in a shape that it takes. No assistant message is added, lost or moved."""
    # The definitions must not depend on later calls, since a release renders a row again without them.
    messages, _ = object_arguments(messages, [])
    reshapings, needs_whole_tools = _needs_of(tokenizer)
    for reshape in reshapings:
        messages = reshape(messages)
    return Template(tokenizer, whole_tools(tools) if needs_whole_tools else tools), messages


@lru_cache(2)
def _needs_of(tokenizer: Any) -> tuple[list[Reshaping], bool]:
    """Returns the reshapings without which a template fails, and whether it fails on a tool that has only a name."""

    def takes(messages: list[MessageDict], tools: list[ToolDict]) -> bool:
        return isinstance(Template(tokenizer, tools).checked_turn(messages), Turn)

    needed = [reshape for reshape, sample in _RESHAPINGS if not takes(sample, []) and takes(reshape(sample), [])]
    bare_tool = {"type": "function", "function": {"name": "f"}}
    return needed, not takes([_USER, _REPLY], [bare_tool])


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


@dataclass
class Rendered:
    """One text that trains some replies. It grows a reply at a time."""

    pieces: list[str] = field(default_factory=list)
    # For each reply, its place among the messages and its span of the text.
    replies: list[int] = field(default_factory=list)
    spans: list[tuple[int, int]] = field(default_factory=list)
    # False while it has steps from excerpts that no render of the whole has checked.
    confirmed: bool = True

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def add(self, at: int, step: Step) -> None:
        """Appends the reply at this place."""
        end_so_far = self.spans[-1][1] if self.spans else 0
        start = end_so_far + len(step.between)
        self.pieces += step
        self.replies.append(at)
        self.spans.append((start, start + len(step.reply)))


class Sequences:
    """An iterable of a conversation's texts, with a fault for each reply that is in none.

    `replies` are the places in `messages` of the replies to train.
    """

    def __init__(self, template: Template, messages: list[MessageDict], replies: list[int]) -> None:
        self._template, self._messages, self._replies = template, messages, replies
        self._excerpts = _Excerpts(template, messages)
        self._latest: tuple[int, Turn | Fault] | None = None

    def __iter__(self) -> Iterator[Rendered | Fault]:
        done = 0
        while done < len(self._replies):
            found = self._one_text(done, from_excerpts=True) or self._one_text(done, from_excerpts=False)
            assert found
            text, faults = found
            yield from faults
            if text.replies:
                yield text
            done += len(text.replies) + len(faults)

    def _one_text(self, first: int, from_excerpts: bool) -> tuple[Rendered, list[Fault]] | None:
        """Joins replies while each prompt starts with all the text so far. Returns None if the excerpts misled."""
        text, faults = Rendered(), list[Fault]()
        for number in range(first, len(self._replies)):
            at = self._replies[number]
            if from_excerpts and number and at > SHORT:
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
                    # The fault lies in the history, and so stops every reply from here on.
                    return text, faults + [turn] * (len(self._replies) - number)
                faults.append(turn)
            elif step := turn.after(text.text):
                text.add(at, step)
            else:
                break
        return (text, faults) if self._confirm(text) else None

    def _whole_turn(self, at: int) -> Turn | Fault:
        """Renders a reply after its whole history.

        The latest is kept, because a reply that does not continue one text is needed again to start the next.
        """
        if self._latest is None or self._latest[0] != at:
            self._latest = at, self._template.checked_turn(self._messages[: at + 1])
        return self._latest[1]

    @cached_property
    def _last_turn(self) -> Turn | Fault:
        return self._whole_turn(self._replies[-1])

    def _confirm(self, text: Rendered) -> bool:
        """Checks that a text which was joined from excerpts equals a render of the whole."""
        if not text.confirmed:
            whole = self._template.checked_turn(self._messages[: text.replies[-1] + 1])
            last_start, _ = text.spans[-1]
            text.confirmed = whole == Turn(text.text[:last_start], text.text)
        return text.confirmed


class _Excerpts:
    """Short stand-ins for a long conversation, from which to learn what a template adds for one reply.

    An excerpt has the system messages, the user turn before some reply, and all from that reply to a later one.
    """

    def __init__(self, template: Template, messages: list[MessageDict]) -> None:
        # One tool is enough to show where a template puts them.
        self._template = template._replace(tools=template.tools[:1])
        self._messages = messages
        self._system = list(takewhile(lambda message: message["role"] == "system", messages))
        self._users = [at for at, message in enumerate(messages) if message["role"] == "user"]
        self._shapes = list(map(_shape, messages))
        self._sound_shapes: set[tuple[object, ...]] = set()
        self._plain_steps: dict[object, Step | None] = {}

    def fault(self, since: int, at: int) -> Fault | None:
        """Returns the template's fault on the messages from one reply to another, if it has one."""
        shapes = tuple(self._shapes[since : at + 1])
        if shapes not in self._sound_shapes:
            turn = self._template.checked_turn(self._excerpt(since, at))
            if isinstance(turn, Fault):
                return turn
            self._sound_shapes.add(shapes)
        return None

    def extend(self, text: Rendered, at: int) -> bool:
        """Adds a reply to a text. Returns False if the reply does not seem to continue it."""
        since = text.replies[-1]
        if self.fault(since, at):
            return False
        excerpt, new = self._excerpt(since, at), at - since
        step = self._plain_step(excerpt, new) if all(map(_is_plain, excerpt)) else self._step(excerpt, new)
        if step is None:
            return False
        text.add(at, step)
        text.confirmed = False
        return True

    def _step(self, excerpt: list[MessageDict], new: int) -> Step | None:
        """Returns what the last `new` messages of an excerpt add to its text."""
        try:
            before = self._template.render(excerpt[:-new])
        except Exception:
            return None
        turn = self._template.turn(excerpt)
        return turn.after(before) if isinstance(turn, Turn) else None

    def _plain_step(self, excerpt: list[MessageDict], new: int) -> Step | None:
        """Returns the same as `_step`, by filling the texts into a render that has placeholders for them.

        A template puts the same around any plain text, so one render serves many replies.
        """
        texts = [message["content"].strip() for message in excerpt]
        outline = tuple(
            (message["role"], message["content"].replace(text, f"tracemilltext{number}x" if text else ""))
            for number, (message, text) in enumerate(zip(excerpt, texts, strict=True))
        )
        if (outline, new) not in self._plain_steps:
            messages = [{"role": role, "content": content} for role, content in outline]
            self._plain_steps[outline, new] = self._step(messages, new)
        step = self._plain_steps[outline, new]
        if step is None:
            return None
        return Step(*(_PLACEHOLDER.sub(lambda found: texts[int(found[1])], part) for part in step))

    def _excerpt(self, since: int, at: int) -> list[MessageDict]:
        earlier_users = bisect_left(self._users, since)
        user = [self._messages[self._users[earlier_users - 1]]] if earlier_users else []
        return [*self._system, *user, *self._messages[since : at + 1]]


def _shape(message: MessageDict) -> tuple[object, ...]:
    """Returns the traits of a message by which templates choose which of its parts to show."""
    thought, closing, text = message["content"].rpartition("</think>")
    has_thought = bool(thought.removeprefix("<think>").strip())
    calls = len(message.get("tool_calls", ()))
    return message["role"], has_thought, closing, bool(text.strip()), "reasoning_content" in message, calls


def _is_plain(message: MessageDict) -> bool:
    """Checks that a message is only a role and a text, with none of the tags that some templates look for."""
    return len(message) == 2 and "think>" not in message["content"] and "tool_response>" not in message["content"]

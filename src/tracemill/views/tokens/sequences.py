"""Joins a conversation's replies into as few texts as its template allows.

To render each reply after its whole history would take time in the square of the conversation's length. So what a
reply adds is learned from an excerpt, and one render of the whole confirms the sum. Most excerpts are not rendered
either: their texts are filled into the render of an earlier one with the same outline. If the sum is not confirmed,
the excerpts are rendered after all, and if that fails too, each reply after its whole history.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

import msgspec

from tracemill.views.tokens.templates import Fault, Template, Turn
from tracemill.views.trainer_json import MessageDict

# The most messages before a first reply that are worth an outline.
_SHORT_OPENING = 6
_CACHED_CHARACTERS = 1 << 23
# The quotation mark shows whether a template writes the text as it is, or as JSON.
_PLACEHOLDER = re.compile(r'tracemilltext(\d+)(\\?)"x')
# What some templates look for in a text, and an outline therefore keeps.
_SIGNS = re.compile(r"(</?think>|</?tool_response>|/(?:no_?)?think)")
_TEXT_KEYS = ("content", "reasoning_content", "tool_call_id", "name")
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "A text."}}, "required": ["x"]}
_TOOL = {"type": "function", "function": {"name": "f", "description": "A tool.", "parameters": _PARAMETERS}}

# What a reply adds to a text, or why it cannot be rendered. None if it does not continue the text.
Step = Turn | Fault | None


@dataclass
class Rendered:
    """One text that trains some replies. It grows a reply at a time."""

    pieces: list[str] = field(default_factory=list)
    # For each reply, its place among the messages and its span of the text.
    replies: list[int] = field(default_factory=list)
    spans: list[tuple[int, int]] = field(default_factory=list)
    # What the template writes after the last reply's stop token.
    tail: str = ""
    # False while it has steps from excerpts that no render of the whole has checked.
    confirmed: bool = True

    @property
    def up_to_stop(self) -> str:
        """The text up to the end of its last reply, with which the next reply's prompt must start."""
        return "".join(self.pieces)

    @property
    def text(self) -> str:
        return self.up_to_stop + self.tail

    def add(self, at: int, step: Turn) -> None:
        """Appends the reply at this place. The prompt of `step` is all since the reply before."""
        end_so_far = self.spans[-1][1] if self.spans else 0
        start = end_so_far + len(step.prompt)
        self.pieces += step.prompt, step.reply
        self.tail = step.tail
        self.replies.append(at)
        self.spans.append((start, start + len(step.reply)))


class Excerpt(NamedTuple):
    """A short stand-in for a conversation up to one reply, from which to learn what a template adds for that reply."""

    template: Template
    messages: list[MessageDict]
    # How many of the messages lead up to the reply before, and so are in the text already.
    known: int

    def rendered(self) -> Step:
        """Returns the step by rendering the excerpt."""
        turn = self.template.checked_turn(self.messages)
        if isinstance(turn, Fault) or not self.known:
            return turn
        before = self.template.turn(self.messages[: self.known])
        return turn.after(before.prompt + before.reply) if isinstance(before, Turn) else None

    def filled_in(self) -> Step:
        """Returns the step from a render of the excerpt's outline. A template puts the same around any text."""
        outliner = _Outliner()
        outline = [outliner.message(message, is_known=at < self.known) for at, message in enumerate(self.messages)]
        step = _steps_of(self.template.tokenizer).get(self._replace(messages=outline))
        if isinstance(step, Turn):
            return Turn(*map(outliner.filled, step))
        # The template may only have refused a placeholder, as some do for the id of a call.
        return self.rendered() if step and not step.of_the_reply else step


class Sequences:
    """An iterable of a conversation's texts, with a fault for each reply that is in none.

    `replies` are the places in `messages` of the replies to train.
    """

    def __init__(self, template: Template, messages: list[MessageDict], replies: list[int]) -> None:
        self._template, self._messages, self._replies = template, messages, replies
        # One tool is enough to show where a template puts them.
        self._short_template = template._replace(tools=[_TOOL] if template.tools else [])
        self._system = list(takewhile(lambda message: message["role"] == "system", messages))
        self._users = [at for at, message in enumerate(messages) if message["role"] == "user"]
        self._latest: tuple[int, Turn | Fault] | None = None

    def __iter__(self) -> Iterator[Rendered | Fault]:
        done = 0
        while done < len(self._replies):
            attempts = (self._one_text(done, step_of) for step_of in (Excerpt.filled_in, Excerpt.rendered, None))
            text, faults = next(filter(None, attempts))
            yield from faults
            if text.replies:
                yield text
            done += len(text.replies) + len(faults)

    def _one_text(self, first: int, step_of: Callable[[Excerpt], Step] | None) -> tuple[Rendered, list[Fault]] | None:
        """Joins replies while each prompt starts with all the text so far. Returns None if the excerpts misled."""
        text, faults = Rendered(), list[Fault]()
        for number in range(first, len(self._replies)):
            at = self._replies[number]
            quick = self._quick_step(text, number, step_of) if step_of else None
            if isinstance(quick, Fault):
                faults.append(quick)
                continue
            if quick:
                text.add(at, quick)
                text.confirmed = False
                continue
            if not self._confirm(text):
                return None
            turn = self._whole_turn(at)
            if isinstance(turn, Fault):
                if not turn.of_the_reply and turn == self._last_turn:
                    # The fault lies in the history, and so stops every reply from here on.
                    return text, faults + [turn] * (len(self._replies) - number)
                faults.append(turn)
            elif step := turn.after(text.up_to_stop):
                text.add(at, step)
            else:
                break
        return (text, faults) if self._confirm(text) else None

    def _quick_step(self, text: Rendered, number: int, step_of: Callable[[Excerpt], Step]) -> Step:
        """Returns what a reply adds to a text, or its own fault. None if only its whole history can tell."""
        at = self._replies[number]
        if not number:
            step = step_of(Excerpt(self._template, self._messages[: at + 1], 0)) if at <= _SHORT_OPENING else None
            return step if isinstance(step, Turn) else None
        before = self._replies[number - 1]
        step = step_of(self._excerpt(before, at))
        if isinstance(step, Fault):
            return step if step.of_the_reply else None
        if text.replies and text.replies[-1] != before:
            step = step_of(self._excerpt(text.replies[-1], at))
        return step if text.replies and isinstance(step, Turn) else None

    def _excerpt(self, since: int, at: int) -> Excerpt:
        """Returns the system messages, the user turn before one reply, and all from that reply to a later one."""
        earlier_users = bisect_left(self._users, since)
        user = [self._messages[self._users[earlier_users - 1]]] if earlier_users else []
        messages = [*self._system, *user, *self._messages[since : at + 1]]
        return Excerpt(self._short_template, messages, len(messages) - (at - since))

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
        """Checks that a text which was joined from excerpts equals a render of the whole.

        The whole then shows every part of every message, since each excerpt did.
        """
        if not text.confirmed:
            messages = self._messages[: text.replies[-1] + 1]
            with suppress(Exception):
                text.confirmed = text.text == self._template.render(messages) + self._template.missing_stop(
                    messages[-1]
                )
            # Some templates render a reply behind another prompt than the one that it was written for.
            last = Turn("".join(text.pieces[:-1]), text.pieces[-1], text.tail)
            text.confirmed = text.confirmed or last == self._template.turn(messages)
        return text.confirmed


class _Outliner:
    """Puts placeholders for the texts of some messages, and the texts back into a render of those."""

    def __init__(self) -> None:
        # Equal texts share a number, so that a result still names its call.
        self._numbers: dict[str, int] = {}

    def message(self, message: MessageDict, is_known: bool) -> MessageDict:
        """Returns a message's outline. One that is in the text already loses its arguments, so that more are alike."""
        outline = {key: self._text(value) if key in _TEXT_KEYS else value for key, value in message.items()}
        if "tool_calls" in message:
            outline["tool_calls"] = [self._call(call, is_known) for call in message["tool_calls"]]
        return outline

    def filled(self, rendered: str) -> str:
        """Returns a render of outlines with their texts put back."""
        texts = list(self._numbers)

        def text_for(found: re.Match[str]) -> str:
            number = int(found[1])
            text = texts[number] if number < len(texts) else found[0]
            return json.dumps(text, ensure_ascii=False)[1:-1] if found[2] else text

        return _PLACEHOLDER.sub(text_for, rendered)

    def _call(self, call: dict[str, Any], is_known: bool) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if type(arguments) is dict:
            arguments = {} if is_known else {key: self._text(value) for key, value in arguments.items()}
        function = {"name": self._text(call["function"]["name"]), "arguments": self._text(arguments)}
        return call | {"function": function} | ({"id": self._text(call["id"])} if "id" in call else {})

    def _text(self, text: Any) -> Any:
        """Returns a text with placeholders for all but its signs and outer spaces, and any other value as it is."""
        if type(text) is not str:
            return text
        if "think" not in text and "tool_response>" not in text:
            return self._placeholder(text)
        parts = _SIGNS.split(text)
        parts[::2] = map(self._placeholder, parts[::2])
        return "".join(parts)

    def _placeholder(self, text: str) -> str:
        if not (core := text.strip()):
            return text
        placeholder = f'tracemilltext{self._numbers.setdefault(core, len(self._numbers))}"x'
        start = text.index(core[0])
        return text[:start] + placeholder + text[start + len(core) :]


class _Steps:
    """The steps of the outlines that one template rendered lately."""

    def __init__(self) -> None:
        self._steps: dict[bytes, Step] = {}
        self._characters = 0

    def get(self, outline: Excerpt) -> Step:
        """Returns an outline's step, and renders it only if it is new."""
        key = msgspec.json.encode((outline.messages, outline.known, outline.template.tools))
        if key not in self._steps:
            if self._characters > _CACHED_CHARACTERS:
                self._steps, self._characters = {}, 0
            self._steps[key] = outline.rendered()
            self._characters += len(key) + 500
        return self._steps[key]


@lru_cache(2)
def _steps_of(tokenizer: Any) -> _Steps:
    return _Steps()

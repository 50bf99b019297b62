"""Join a conversation's replies into as few texts as its template allows, in time that grows with their length.

To render each reply after its whole history would take the square of that. So what a reply adds is learned from an
excerpt, and one render of the whole confirms the sum. If it does not, each reply is rendered after its whole history.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile

from tracemill.views.chat_template import Fault, Template, Turn
from tracemill.views.fitting import Message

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

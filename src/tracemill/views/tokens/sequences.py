"""Joins a conversation's replies into as few texts as its template allows.

To render each reply after its whole history would take time in the square of the conversation's length. So what a
reply adds is learned from an excerpt, and one render of the whole confirms the sum. If it does not, each reply is
rendered after its whole history after all.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile

from tracemill.views.tokens.templates import Fault, Template, Turn
from tracemill.views.trainer_json import MessageDict

# Up to this many messages, an excerpt would save nothing.
SHORT = 6
_PLACEHOLDER = re.compile(r"tracemilltext(\d+)x")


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
            elif step := turn.after(text.up_to_stop):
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
            text.confirmed = whole == Turn("".join(text.pieces[:-1]), text.pieces[-1], text.tail)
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
        self._plain_steps: dict[object, Turn | None] = {}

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

    def _step(self, excerpt: list[MessageDict], new: int) -> Turn | None:
        """Returns what the last `new` messages of an excerpt add to its text."""
        before, turn = self._template.turn(excerpt[:-new]), self._template.turn(excerpt)
        if isinstance(before, Fault) or isinstance(turn, Fault):
            return None
        return turn.after(before.prompt + before.reply)

    def _plain_step(self, excerpt: list[MessageDict], new: int) -> Turn | None:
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
        return Turn(*(_PLACEHOLDER.sub(lambda found: texts[int(found[1])], part) for part in step))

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

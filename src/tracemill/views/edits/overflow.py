"""Finds what fits of a conversation under `--max-tokens`, before any row is built.

Messages are named by their places. To measure a row exactly is slow, so each search is led by estimates.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate

from tracemill.model.conversation import Conversation
from tracemill.views.edits.client_text import Voice, voices
from tracemill.views.edits.grounding import Quotes
from tracemill.views.reasons import Reason
from tracemill.views.tokens.estimate import TOKEN
from tracemill.views.tokens.ruler import Ruler
from tracemill.views.trainer_json import tools_json


class Fitter:
    """The search for the rows of one conversation that fit a limit. `texts` is the JSON of its messages."""

    def __init__(self, conversation: Conversation, texts: Sequence[str], ruler: Ruler, limit: int) -> None:
        self._conversation, self._messages, self._texts = conversation, conversation.messages, texts
        self._tools = tools_json(conversation.tools)
        self._ruler, self._limit = ruler, limit
        self.replies = conversation.trained_places()
        # The ratio of real to estimated tokens, as last measured. It lets a search start near its end.
        self._scale = 1.0
        # Results that came too long after their call for a row to hold both, each with that call.
        self._stranded: dict[int, int] = {}
        # The start and the user's turn of the last window that did not fit. A later reply only makes it longer.
        self._last_failed: tuple[int, list[int]] | None = None
        # By reply, the messages that hold what it quotes.
        self._sources: dict[int, list[int]] = {}
        # The replies that would fit in a window, but not together with the exchanges that they quote.
        self._ungrounded: set[int] = set()

    @cached_property
    def room(self) -> int:
        """The length of the longest start that fits: the whole, or one that ends on a trained reply."""
        ends = sorted({*(at + 1 for at in self.replies), len(self._messages)})
        # A late branch has a long history before its first reply, which a start shows to be too long at less cost.
        enough = 1 + _count_while(max(0, ends[0] - 2), lambda n: self._guess(range(n + 1)) <= 2 * self._limit)
        if enough < ends[0] - 1 and not self._count_fitting(1, lambda _: range(enough)):
            return 0
        fitting = self._count_fitting(len(ends), lambda n: range(ends[n]))
        return ends[fitting - 1] if fitting else 0

    def windows(self, quotes: Quotes) -> Iterator[tuple[Sequence[int], list[int]]]:
        """Yields the messages of each row, and the replies that it trains."""
        done = bisect_left(self.replies, self.room)
        if done == len(self.replies):
            yield range(self.room), self.replies
            return
        opening = self._opening_before(self.replies[0])
        self._sources = quotes.sources(self._conversation, given=set(self._opening_before(len(self._messages))))
        if done:
            yield self._row(opening, self.replies[:done], range(self._opening, self.room)), self.replies[:done]
        elif opening and not self._count_fitting(1, lambda _: opening):
            return
        while done < len(self.replies):
            row, count = self._window(done)
            if count:
                yield row, self.replies[done : done + count]
            done += count or 1

    def why_in_no_window(self, reply: int) -> Reason:
        """Returns the reason for a reply that `windows` left out."""
        return Reason.UNGROUNDED if reply in self._ungrounded else Reason.TOO_LONG

    def _window(self, done: int) -> tuple[Sequence[int], int]:
        """Returns the next window after `done` replies, and how many replies it trains. That is 0 if none fits.

        Earlier exchanges first get half of the spare room. New replies then get all that they can use, and earlier
        exchanges get what is left.
        """
        first, starts = self.replies[done], self._starts
        turn = self._user_turn(first)
        given = [*self._opening_before(first), *turn]

        def since(start: int, reply: int) -> range:
            return range(max(starts[max(start, 0)], min(self._opening, reply)), reply + 1)

        def row(start: int, count: int) -> list[int]:
            """Returns the row that trains `count` new replies, and holds all from one of `starts` to the last."""
            replies = self.replies[done : done + count]
            return self._row(given, replies, since(start, replies[-1]))

        def replies_after(start: int) -> int:
            """Counts the new replies that fit in a row from this start."""
            return self._count_fitting(groundable, lambda n: row(start, n + 1))

        latest = bisect_right(starts, self._start_of_question(first)) - 1
        if (latest, turn) == self._last_failed:
            return (), 0
        groundable = self._next_ungroundable[done] - done
        start = count = 0
        if groundable:
            halfway = (self._guess(row(latest, 1)) + self._limit) / 2
            start = latest - _count_while(latest, lambda n: self._guess(row(latest - n - 1, 1)) <= halfway)
            count = replies_after(start)
            if not count and start < latest:
                start, count = latest, replies_after(latest)
        if not count:
            if first in self._sources and self._count_fitting(1, lambda _: self._row(given, (), since(latest, first))):
                self._ungrounded.add(first)
            else:
                self._last_failed = latest, turn
            return (), 0
        start -= self._count_fitting(start, lambda n: row(start - n - 1, count))
        return row(start, count), count

    def _row(self, given: Iterable[int], replies: Iterable[int], since: range) -> list[int]:
        """Returns the places of a row: those that are given, the exchanges that the replies quote, and all `since`."""
        sources = {source for reply in replies for source in self._sources.get(reply, ()) if source < since.start}
        earlier = set(given).union(*map(self._exchange, sources))
        return [*sorted(at for at in earlier if at < since.start), *since]

    def _exchange(self, at: int) -> range:
        """Returns the fewest messages around a place that a row can hold without their neighbours."""
        if at < self._opening:
            return range(at, at + 1)
        starts = self._starts
        index = bisect_right(starts, at)
        start = starts[index - 1]
        # A reply with no call takes the user's answer along, so that turns still alternate.
        if index < len(starts) and self._messages[starts[index] - 1].role == "assistant":
            index += 1
        return range(start, starts[index] if index < len(starts) else len(self._messages))

    @cached_property
    def _next_ungroundable(self) -> list[int]:
        """For each of `replies`, the next that quotes an exchange with more messages than a row has tokens.

        To build such a row only to measure it would take time with the square of the conversation.
        """
        numbers = [len(self.replies)] * (len(self.replies) + 1)
        for number, reply in reversed(list(enumerate(self.replies))):
            exchanges = map(self._exchange, self._sources.get(reply, ()))
            cannot_fit = any(min(each.stop, reply) - each.start > self._limit for each in exchanges)
            numbers[number] = number if cannot_fit else numbers[number + 1]
        return numbers

    def _count_fitting(self, rows: int, row: Callable[[int], Sequence[int]]) -> int:
        """Counts how many of `rows` rows fit. `row` gives each by its number, and each is longer than the last."""

        def fits(number: int) -> bool:
            places = row(number)
            if self._stranded and any(self._stranded[at] not in places for at in self._stranded.keys() & places):
                return False
            texts = [self._texts[at] for at in places]
            length = self._ruler.length(texts, self._tools)
            self._scale = length / self._ruler.estimate(texts, self._tools)
            return length <= self._limit

        if rows == 1:
            return int(fits(0))
        guess = _count_while(rows, lambda number: self._guess(row(number)) <= self._limit)
        return _count_while(rows, fits, guess)

    def _guess(self, row: Sequence[int]) -> float:
        """Returns the likely length of a row, without rendering it."""
        return self._scale * self._ruler.estimate([self._texts[at] for at in row], self._tools)

    @cached_property
    def _opening(self) -> int:
        """The number of messages in the conversation's opening, which is all before the first reply.

        That includes a copied history. If it would leave little room, only its first turn is taken.
        """
        turns = [at for at, message in enumerate(self._messages) if message.role == "assistant"]
        first = min(self.replies[0], next((at for at in turns if self._messages[at].sampled), turns[-1]))
        return first if 2 * self._guess(range(first)) <= self._limit else turns[0]

    def _opening_before(self, reply: int) -> list[int]:
        """Returns the places that open a window for a reply: the opening, less its slash commands, and the task.

        The commands stay for a reply that comes before anything else was asked.
        """
        opening = range(min(self._opening, reply))
        if not self._prompts or self._prompts[0] > reply:
            return list(opening)
        task = self._task if self._task.stop <= reply else ()
        return sorted({*(at for at in opening if self._voices.get(at) is not Voice.COMMAND), *task})

    @cached_property
    def _task(self) -> range:
        """The user's first own turn, which may come after the replies to some slash commands."""
        first = next((at for at, voice in self._voices.items() if voice is Voice.USER), None)
        return range(0) if first is None else range(first, first + 1)

    @cached_property
    def _starts(self) -> list[int]:
        """The places at which a window may start. Finding them also fills `_stranded`.

        Each begins an exchange or a user's turn, with no call waiting for a result that a row could hold too.
        """
        # The change, at each place, in the number of calls that wait for their results.
        waiting = [0] * (len(self._messages) + 1)
        callers: dict[str | None, int] = {}
        reply = 0
        for at, message in enumerate(self._messages):
            if message.role == "assistant":
                reply = at
                callers.update((call.id, at) for call in message.tool_calls or () if call.id)
            elif message.role == "tool":
                caller = callers.get(message.tool_call_id, reply)
                if caller < reply and self._scale * (self._costs[at + 1] - self._costs[caller]) > TOKEN * self._limit:
                    self._stranded[at] = caller
                else:
                    waiting[caller + 1] += 1
                    waiting[at + 1] -= 1
        roles = [message.role for message in self._messages]
        free = [at for at, calls in enumerate(accumulate(waiting[:-1])) if at and not calls]
        return [0, *(at for at in free if "assistant" in roles[at - 1 : at + 1] or roles[at - 1] == "tool")]

    @cached_property
    def _costs(self) -> list[int]:
        """The cost of all messages before each place."""
        return [0, *accumulate(map(self._ruler.cost, self._texts))]

    def _start_of_question(self, reply: int) -> int:
        """Returns the start of what a reply reacts to. It is never trained without that."""
        at = reply
        while at and self._messages[at - 1].role in ("user", "system"):
            at -= 1
        is_asked = max(self._user_turn(reply), default=-1) >= at
        follows_user = is_asked and (not at or self._messages[at - 1].role == "assistant")
        return at if follows_user else max(0, at - 1)

    def _user_turn(self, reply: int) -> list[int]:
        """Returns the last run of user messages before a reply that asks for something, less its slash commands."""
        before = bisect_left(self._prompts, reply)
        start = end = self._prompts[before - 1] + 1 if before else 0
        while start and self._messages[start - 1].role == "user":
            start -= 1
        return [at for at in range(start, end) if self._voices[at] is not Voice.COMMAND]

    @cached_property
    def _prompts(self) -> list[int]:
        """The places of the user messages that ask for something."""
        return [at for at, voice in self._voices.items() if voice in (Voice.USER, Voice.EXPANSION)]

    @cached_property
    def _voices(self) -> dict[int, Voice]:
        return voices(self._messages)


def _count_while(count: int, holds: Callable[[int], bool], guess: int = 0) -> int:
    """Counts the numbers from 0 for which `holds` is true, up to `count`. Once it is false, it must stay so.

    The search gallops out from a guess at the answer, so its cost grows with the guess's error and not with `count`.
    """
    low, high, step = 0, count, 1
    at = min(max(guess - 1, 0), count - 1)
    while low <= at < high:
        if holds(at):
            low, at = at + 1, at + step
        else:
            high, at = at, at - step
        step *= 2
    return bisect_left(range(count), True, low, high, key=lambda number: not holds(number))

"""`--max-tokens`: find what fits of a conversation, before any row is built. Numbers are places on its path."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate

from tracemill.views.edits.conversation import Conversation
from tracemill.views.edits.strip import reminders_removed
from tracemill.views.tokens.estimate import TOKEN
from tracemill.views.tokens.ruler import Ruler
from tracemill.views.trainer_json import tools_json


class Fitting:
    def __init__(self, conversation: Conversation, messages: Sequence[str], ruler: Ruler, limit: int) -> None:
        self._nodes = [conversation.nodes[node] for node in conversation.path]
        self._messages, self._tools = messages, tools_json(conversation.tools)
        self._ruler, self._limit = ruler, limit
        self.replies = [at for at, node in enumerate(conversation.path) if node in conversation.trained]
        # Tokens for each estimated one, as last measured. It lets a search start near its end.
        self._scale = 1.0
        # Results that came too long after their call for a row to hold both, each with that call.
        self._stranded: dict[int, int] = {}
        # The start and the user's turn of the last window that did not fit. A later reply only makes it longer.
        self._hopeless: tuple[int, range] | None = None

    @cached_property
    def room(self) -> int:
        """The length of the longest start that fits: the whole, or one that ends on a trained reply."""
        ends = sorted({*(at + 1 for at in self.replies), len(self._nodes)})
        # A late branch has a long history before its first reply, which a start shows to be too long at less cost.
        enough = 1 + _leading(max(0, ends[0] - 2), lambda n: self._guess(range(n + 1)) <= 2 * self._limit)
        if enough < ends[0] - 1 and not self._fitting(1, lambda _: range(enough)):
            return 0
        fitting = self._fitting(len(ends), lambda n: range(ends[n]))
        return ends[fitting - 1] if fitting else 0

    def windows(self) -> Iterator[tuple[Sequence[int], list[int]]]:
        """The messages of each row, and the replies that it trains."""
        done = bisect_left(self.replies, self.room)
        if done:
            yield range(self.room), self.replies[:done]
        elif self.replies and self._opening and not self._fitting(1, lambda _: range(self._opening)):
            return
        while done < len(self.replies):
            row, count = self._window(done)
            if count:
                yield row, self.replies[done : done + count]
            done += count or 1

    def _window(self, done: int) -> tuple[Sequence[int], int]:
        """Earlier exchanges get half of the spare room, then new replies all that they can use, then those the rest."""
        first, starts = self.replies[done], self._starts
        turn = self._user_turn(first)

        def row(start: int, reply: int) -> list[int]:
            opening = range(min(self._opening, reply))
            since = range(max(starts[max(start, 0)], len(opening)), reply + 1)
            return [*opening, *(at for at in turn if len(opening) <= at < since.start), *since]

        def replies_after(start: int) -> int:
            return self._fitting(len(self.replies) - done, lambda n: row(start, self.replies[done + n]))

        latest = bisect_right(starts, self._answered(first)) - 1
        if (latest, turn) == self._hopeless:
            return (), 0
        halfway = (self._guess(row(latest, first)) + self._limit) / 2
        start = latest - _leading(latest, lambda n: self._guess(row(latest - n - 1, first)) <= halfway)
        if not (count := replies_after(start)) and start < latest:
            start, count = latest, replies_after(latest)
        if not count:
            self._hopeless = latest, turn
            return (), 0
        last = self.replies[done + count - 1]
        return row(start - self._fitting(start, lambda n: row(start - n - 1, last)), last), count

    def _fitting(self, rows: int, row: Callable[[int], Sequence[int]]) -> int:
        """How many of these rows fit. Each is longer than the one before."""

        def fits(number: int) -> bool:
            places = row(number)
            if self._stranded and any(self._stranded[at] not in places for at in self._stranded.keys() & places):
                return False
            messages = [self._messages[at] for at in places]
            length = self._ruler.length(messages, self._tools)
            self._scale = length / self._ruler.estimate(messages, self._tools)
            return length <= self._limit

        if rows == 1:
            return int(fits(0))
        return _leading(rows, fits, _leading(rows, lambda number: self._guess(row(number)) <= self._limit))

    def _guess(self, row: Sequence[int]) -> float:
        return self._scale * self._ruler.estimate([self._messages[at] for at in row], self._tools)

    @cached_property
    def _opening(self) -> int:
        """A copied history lies before the first reply too. If it leaves little room, its first turn stands for it."""
        turns = [at for at, node in enumerate(self._nodes) if node.role == "assistant"]
        first = min(self.replies[0], next((at for at in turns if self._nodes[at].sampled), turns[-1]))
        return first if 2 * self._guess(range(first)) <= self._limit else turns[0]

    @cached_property
    def _starts(self) -> list[int]:
        """Where an exchange or a user's turn begins, with no call waiting for a result that a row could hold too."""
        waiting, callers, reply = [0] * (len(self._nodes) + 1), dict[str | None, int](), 0
        for at, node in enumerate(self._nodes):
            if node.role == "assistant":
                reply = at
                callers.update((call["id"], at) for call in node.tool_calls or () if call["id"])
            elif node.role == "tool":
                caller = callers.get(node.tool_call_id, reply)
                if caller < reply and self._scale * (self._costs[at + 1] - self._costs[caller]) > TOKEN * self._limit:
                    self._stranded[at] = caller
                else:
                    waiting[caller + 1] += 1
                    waiting[at + 1] -= 1
        roles = [node.role for node in self._nodes]
        free = [at for at, calls in enumerate(accumulate(waiting[:-1])) if at and not calls]
        return [0, *(at for at in free if "assistant" in roles[at - 1 : at + 1] or roles[at - 1] == "tool")]

    @cached_property
    def _costs(self) -> list[int]:
        """The cost of all messages before each place."""
        return [0, *accumulate(map(self._ruler.cost, self._messages))]

    def _answered(self, reply: int) -> int:
        """The start of what a reply reacts to. It is never trained without that."""
        at = reply
        while at and self._nodes[at - 1].role in ("user", "system"):
            at -= 1
        follows_user = self._user_turn(reply).stop > at and (not at or self._nodes[at - 1].role == "assistant")
        return at if follows_user else max(0, at - 1)

    def _user_turn(self, reply: int) -> range:
        """The last run of user messages before a reply that is more than the client's reminders."""
        before = bisect_left(self._typed, reply)
        start = end = self._typed[before - 1] + 1 if before else 0
        while start and self._nodes[start - 1].role == "user":
            start -= 1
        return range(start, end)

    @cached_property
    def _typed(self) -> list[int]:
        users = ((at, node) for at, node in enumerate(self._nodes) if node.role == "user")
        return [at for at, node in users if node.parts or reminders_removed(node.content or "")]


def _leading(count: int, holds: Callable[[int], bool], guess: int = 0) -> int:
    """For how many of the first numbers it holds. The cost grows with the distance from the guess, not the count."""
    low, high, step, at = 0, count, 1, min(max(guess - 1, 0), count - 1)
    while low <= at < high:
        if holds(at):
            low, at = at + 1, at + step
        else:
            high, at = at, at - step
        step *= 2
    return bisect_left(range(count), True, low, high, key=lambda number: not holds(number))

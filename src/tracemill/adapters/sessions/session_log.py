"""Replay a log that gives each message once, to find the context in which the model wrote each reply."""

from collections.abc import Hashable, Iterable, Sequence
from copy import copy
from typing import NamedTuple, cast

from tracemill.adapters.sessions.sessions import INJECTED, checked, prompt_key, task_of
from tracemill.adapters.tree import Context, Opening, Tree, hoist_tools, identity
from tracemill.folder.schema.arrow import checker
from tracemill.folder.schema.tables import Call, Message, Trace
from tracemill.model import incomplete
from tracemill.providers.stop_reasons import hit_limit

LOST_RECORD = "a record that is missing or was rejected"

_NO_PROMPT = "a prompt that is not logged"
_NO_RESULT = "a tool call whose result is not logged"
_NO_CALL = "a result whose call is not logged"

# A message of the context, with the name that the log has for the entry that it came from.
Keyed = tuple[Hashable, Message]


class Position(NamedTuple):
    """A moment of the session, to which it can be rewound."""

    tip: Context | None = None
    # The last of the contexts that led here and were then rewritten. Their replies still count.
    replaced: "Position | None" = None
    # Why the context is no longer all that the model saw.
    gap: str | None = None
    opening: Opening = Opening()


class SessionLog:
    def __init__(self, trace: Trace, authors: dict[Hashable, str] | None = None, no_result: str | None = None) -> None:
        """`authors` is shared by sessions that may copy one another, as forks do.

        `no_result` is what the client sends for a call without a result. By default it leaves out that reply.
        """
        self.trace, self.position = trace, Position()
        self._authors, self._no_result = authors, no_result
        # What goes into the tree, in order: a reply with its call, or a context that was left.
        self._steps: list[tuple[Position, Call | None]] = []
        self._rewritten: Context | None = None
        # What the client sends for the last reply if it leaves that out.
        self.stand_in: Message | None = None

    def add(self, key: Hashable, messages: Iterable[Message], timestamp: float | None = None) -> None:
        """Add messages that the model did not write in this session."""
        rows = checked(messages, timestamp)
        for row in rows:
            if row.role == "user" and row.extra != INJECTED:
                self.trace.task = self.trace.task or task_of(row.content)
        self._extend((key, row) for row in rows)

    def reply(self, key: Hashable, message: Message, call: Call, sent_back: bool = True) -> None:
        """Add what the model wrote. `sent_back` says whether later requests hold it."""
        checker(Call)(call)
        checked([message])
        self._settle()
        turn, self.stand_in = Context(self.position.tip, message, key), None
        if not self._is_copy(message):
            if self.position.gap:
                message.incomplete = incomplete.FOLLOWS + self.position.gap
            self._steps.append((self.position._replace(tip=turn), call))
            self.trace.calls.append(call)
            self.trace.stop_condition = call.finish_reason
            self.trace.truncated = hit_limit(call.finish_reason)
        if sent_back:
            self.position = self.position._replace(tip=turn)

    def call_without_reply(self, call: Call) -> None:
        checker(Call)(call)
        self.trace.calls.append(call)

    def lose(self, why: str) -> None:
        """The model saw something here that the log does not give, so no later reply is trained. `why` names it."""
        if self.position.gap is None:
            self.position = self.position._replace(gap=why)

    def interrupt(self) -> None:
        """For a log that keeps nothing of a stopped reply. An empty turn marks the place, unless a turn had ended."""
        tip = self.position.tip
        if tip and (tip.message.role != "assistant" or tip.message.tool_calls):
            mark = Context(tip, Message(role="assistant", interruption=True), None)
            self._steps.append((self.position._replace(tip=mark), None))

    def rewind(self, position: Position) -> None:
        """Replies that do not lead to the last position are withdrawn."""
        if position.tip is not self.position.tip:
            self._steps.append((self.position, None))
        self.position = position

    def open_with(self, opening: Opening) -> None:
        """Go on under another system prompt or other tools. The replies so far keep theirs."""
        if opening != self.position.opening:
            if self._steps:
                self._leave(self.position.tip)
            self.position = self.position._replace(opening=opening)

    def context(self) -> list[Keyed]:
        found, turn = [], self.position.tip
        while turn:
            found.append((turn.key, turn.message))
            turn = turn.before
        return found[::-1]

    def rewrite(self, context: Sequence[Keyed]) -> None:
        """Go on from another context, as after a compaction. The replies so far are kept."""
        rows = checked(copy(message) for _, message in context)
        # Of several changes in a row, no request held any but the last.
        if self.position.tip is self._rewritten:
            self.position = self.position._replace(tip=None)
        else:
            self._leave(None)
        for row in rows:
            row.interruption = None
        self._extend(zip((key for key, _ in context), rows, strict=True))
        self._rewritten = self.position.tip

    def finish(self) -> Trace:
        tree, trace = Tree(), self.trace
        for step, call in self._steps:
            tree.rewind(step.tip, step.opening)
            if step.tip and call:
                call.node = tree.store_reply(step.tip)
            else:
                tree.store()
        live, kept = [], cast(Position | None, self.position)
        while kept:
            tree.rewind(kept.tip, kept.opening)
            live.append(tree.store())
            kept = kept.replaced
        trace.messages = tree.finish(live)
        hoist_tools(trace, tree.latest_tools())
        for message in trace.messages:
            message.interruption = bool(message.interruption)
        trace.model = trace.model or next((call.model for call in trace.calls if call.model), None)
        trace.family = trace.family or prompt_key(trace.task)
        return trace

    def _extend(self, messages: Iterable[Keyed]) -> None:
        tip = self.position.tip
        for key, message in messages:
            tip = Context(tip, message, key)
        self.position = self.position._replace(tip=tip)

    def _leave(self, back_to: Context | None) -> None:
        self._steps.append((self.position, None))
        self.position = self.position._replace(tip=back_to, replaced=self.position)

    def _is_copy(self, reply: Message) -> bool:
        if self._authors is None or reply.timestamp is None:
            return False
        return self._authors.setdefault((reply.timestamp, identity(reply)), self.trace.trace_id) != self.trace.trace_id

    def _settle(self) -> None:
        """Do as clients must before a request: put one result for each call right after the reply that made it."""
        since, last = [], self.position.tip
        while last and last.message.role != "assistant":
            since.append((last.key, last.message))
            last = last.before
        since.reverse()
        if last is None and all(message.role != "user" for _, message in since):
            self.lose(_NO_PROMPT)
        calls = {call.id: call for call in last.message.tool_calls or ()} if last else {}
        results = {message.tool_call_id: (key, message) for key, message in since if message.role == "tool"}
        others = [(key, message) for key, message in since if message.role != "tool"]
        if results.keys() - calls.keys():
            return self.lose(_NO_CALL)
        if last is None:
            return None
        if len(results) == len(calls):
            results_first = all(message.role == "tool" for _, message in since[: len(since) - len(others)])
            if results_first:
                return None
            self.position = self.position._replace(tip=last)
        elif self._no_result is None and not others and not self.stand_in:
            # Nobody spoke, so the agent went on by itself, which it does only once it has the results.
            return self.lose(_NO_RESULT)
        elif self._no_result is None:
            self._leave(last.before)
            results = {None: (last.key, self.stand_in)} if self.stand_in else {}
        else:
            self.position = self.position._replace(tip=last)
            for call in calls.values():
                filler = Message(role="tool", content=self._no_result, tool_call_id=call.id, name=call.name)
                results.setdefault(call.id, (last.key, filler))
        return self._extend([*results.values(), *others])


def injected(text: str) -> Message:
    """A user message that the client wrote."""
    return Message(role="user", content=text, extra=INJECTED)


def total(*counts: int | None) -> int | None:
    """Unknown only if every part is."""
    known = [count for count in counts if count is not None]
    return sum(known) if known else None

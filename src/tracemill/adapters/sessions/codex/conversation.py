"""A thread's context as it grows, is compacted and is rolled back, with the replies and calls made in it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracemill.adapters.sessions.codex.items import add_extra, is_abort_note, is_prompt, to_reply
from tracemill.adapters.sessions.sessions import INJECTED
from tracemill.adapters.tree import Context, Opening, Tree, extended, hoist_tools, messages_of
from tracemill.folder.schema.tables import Call, Message, Trace
from tracemill.model.incomplete import ABORTED


class History(NamedTuple):
    """What a fork inherits: a context, the context before each of the user's turns, and the tokens spent."""

    context: Context | None = None
    turn_starts: tuple[Context | None, ...] = ()
    total: object = None


@dataclass
class _OpenReply:
    is_copy: bool
    items: list[dict[str, Any]] = field(default_factory=list)
    timestamp: float | None = None


class Conversation:
    def __init__(self, inherited: History) -> None:
        self.opening = Opening()
        self.model: str | None = None
        self._tree = Tree()
        self._context = inherited.context
        self._calls: list[Call] = []
        self._live: list[int | None] = []
        # Before each of the user's turns: the context, and how many nodes were live.
        self._turn_starts = [(context, 0) for context in inherited.turn_starts]
        self._open: _OpenReply | None = None
        # The reply that the context ends in, if this thread sampled it.
        self._last_reply: int | None = None
        # Usage is logged before a reply or after it, by version. Whichever comes first waits here for the other.
        self._waiting: Call | None = None

    def history(self, total: object) -> History:
        self.end_reply()
        return History(self._context, tuple(context for context, _ in self._turn_starts), total)

    def add_reply_item(self, item: dict[str, Any], timestamp: float | None, is_copy: bool) -> None:
        if self._open and self._open.is_copy != is_copy:
            self.end_reply()
        self._open = self._open or _OpenReply(is_copy)
        self._open.items.append(item)
        self._open.timestamp = timestamp

    def end_reply(self) -> None:
        reply, self._open = self._open, None
        if reply is None:
            return
        rows = to_reply(reply.items, reply.timestamp)
        if reply.is_copy:
            self._context, self._last_reply = extended(self._context, rows), None
            return
        self._tree.rewind(self._context, self.opening)
        self._last_reply = self._tree.reply(rows)
        self._context = self._tree.context
        self._live.append(self._last_reply)
        if self._waiting and self._waiting.node is None:
            self._waiting.node, self._waiting = self._last_reply, None
        else:
            self._waiting = Call(node=self._last_reply, model=self.model)
            self._calls.append(self._waiting)

    def add_usage(self, call: Call) -> None:
        # Reasoning alone is not yet a reply.
        if self._open and any(item["type"] != "reasoning" for item in self._open.items):
            self.end_reply()
        if self._waiting and self._waiting.node is not None:
            call.node, self._waiting = self._waiting.node, None
            self._calls[-1] = call
        else:
            self._waiting = call
            self._calls.append(call)

    def start_request(self) -> None:
        """Usage that no reply has claimed by now belongs to a call that left none."""
        self.end_reply()
        if self._waiting and self._waiting.node is None:
            self._waiting = None

    def add_inputs(self, messages: list[Message]) -> None:
        self.end_reply()
        if any(map(is_prompt, messages)):
            self._turn_starts.append((self._context, len(self._live)))
            self._waiting = None
        self._context, self._last_reply = extended(self._context, messages), None

    def interrupt(self) -> None:
        """An event says so, and in newer versions a message too. Both mark the message that the context ends in."""
        self.end_reply()
        if self._context and (node := self._store()) is not None:
            message = self._tree.messages[node]
            before = None if message.parent is None else self._tree.messages[message.parent]
            message.interruption = not (is_abort_note(message) and before and before.interruption)
            # A turn goes on only after a call, so a reply without one was still being written.
            if (reply := before if is_abort_note(message) else message) and reply.sampled and not reply.tool_calls:
                reply.incomplete = ABORTED

    def compact(self, summary: str, replacement: list[Message] | None) -> None:
        """The model's summary answers a prompt that is not logged, so it is stored but withdrawn."""
        self.end_reply()
        reply = None if self._last_reply is None else self._tree.messages[self._last_reply]
        if reply and reply.content and not reply.tool_calls and summary.rstrip().endswith(reply.content.rstrip()):
            add_extra(reply, compaction_summary=True)
            self._live[-1] = reply.parent
        else:
            self._live.append(self._store())
        if replacement is None:
            kept = [message for message in messages_of(self._context) if message.role == "system" or is_prompt(message)]
            replacement = [*kept, Message(role="user", content=summary, extra=INJECTED)]
        self._context, self._last_reply, self._waiting = extended(None, replacement), None, None

    def roll_back(self, turns: int) -> None:
        self.end_reply()
        if turns > 0 and self._turn_starts:
            self._store()
            self._context, live = self._turn_starts[-min(turns, len(self._turn_starts))]
            del self._turn_starts[-turns:], self._live[live:]
            self._last_reply = self._waiting = None

    def finish(self, trace: Trace) -> None:
        self.end_reply()
        if self._context:
            self._live.append(self._store())
        trace.messages = self._tree.finish(self._live)
        hoist_tools(trace, self._tree.latest_tools())
        for message in trace.messages:
            message.interruption = bool(message.interruption)
        trace.calls = self._calls
        trace.model = next((call.model for call in self._calls if call.model), self.model)

    def _store(self) -> int | None:
        self._tree.rewind(self._context, self.opening)
        return self._tree.store()

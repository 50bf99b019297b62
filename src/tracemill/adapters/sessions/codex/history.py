"""Follows a thread's context as it grows, is compacted and is rolled back, and pairs its replies with their usage."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracemill.adapters.sessions.codex.items import add_extra, is_abort_note, is_prompt, read_reply
from tracemill.adapters.sessions.messages import injected
from tracemill.adapters.sessions.replay import finish_tree
from tracemill.adapters.tree import Context, Tree, messages_of
from tracemill.folder.schema.tables import Call, Message, Trace
from tracemill.model.incomplete import Gap, Incomplete


class ForkPoint(NamedTuple):
    """What a fork inherits: a context, the context before each of the user's turns, and the running token total."""

    context: Context | None = None
    turn_starts: tuple[Context | None, ...] = ()
    token_total: object = None


@dataclass
class _OpenReply:
    """The items of a reply that may still go on. Nothing in the log marks its end."""

    is_copy: bool
    items: list[dict[str, Any]] = field(default_factory=list)
    timestamp: float | None = None
    # The messages of the latest item, which are the whole reply if there is no other.
    latest: list[Message] = field(default_factory=list)


class History:
    """The messages and calls of one thread."""

    def __init__(self, start: ForkPoint) -> None:
        self.model: str | None = None
        self.tree = Tree()
        self.tree.rewind(start.context)
        self._calls: list[Call] = []
        # The nodes that have not been rolled back.
        self._live: list[int | None] = []
        # Before each of the user's turns: the context, and how many nodes were live.
        self._turn_starts = [(context, 0) for context in start.turn_starts]
        self._open: _OpenReply | None = None
        # The reply that the context ends in, if this thread sampled it.
        self._last_reply: int | None = None
        # Usage is logged before a reply or after it, by version. Whichever comes first waits here for the other.
        self._unpaired: Call | None = None
        # Whether a line was lost since the last message.
        self._follows_loss = False

    def fork_point(self, token_total: object) -> ForkPoint:
        """Returns what a fork made at this moment inherits."""
        self._close_reply()
        return ForkPoint(self.tree.context, tuple(context for context, _ in self._turn_starts), token_total)

    def add_reply_item(self, item: dict[str, Any], read: list[Message], timestamp: float | None, is_copy: bool) -> None:
        """Adds an item that the model wrote, here or in the thread that it was copied from, and its messages."""
        if self._open and self._open.is_copy != is_copy:
            self._close_reply()
        self._open = self._open or _OpenReply(is_copy)
        self._open.items.append(item)
        self._open.timestamp, self._open.latest = timestamp, read

    def add_usage(self, call: Call) -> None:
        """Gives the usage to the reply before it, or else keeps it for the next."""
        # Reasoning alone is not yet a reply.
        if self._open and any(item["type"] != "reasoning" for item in self._open.items):
            self._close_reply()
        if self._unpaired and self._unpaired.node is not None:
            call.node = self._unpaired.node
            self._calls[-1] = call
            self._unpaired = None
        else:
            self._calls.append(call)
            self._unpaired = call

    def start_request(self) -> None:
        """Ends any reply. Usage that no reply has claimed by now belongs to a call that left none."""
        self._close_reply()
        if self._unpaired and self._unpaired.node is None:
            self._unpaired = None

    def add_inputs(self, messages: list[Message]) -> None:
        """Adds messages that the model did not write. A prompt among them starts a turn."""
        self._close_reply()
        if any(map(is_prompt, messages)):
            self._turn_starts.append((self.tree.context, len(self._live)))
            self._unpaired = None
        self.tree.add(self._behind_loss(messages))
        self._last_reply = None

    def mark_loss(self) -> None:
        """Notes that a line could not be read. It may have held a prompt, a result or a part of a reply."""
        self._follows_loss = True

    def interrupt(self) -> None:
        """Marks the last message as interrupted. An event says so, and in newer versions a note to the model too."""
        self._close_reply()
        node = self.tree.store() if self.tree.context else None
        if node is None:
            return
        last = stopped = self.tree.messages[node]
        last.interruption = True
        if is_abort_note(last) and last.parent is not None:
            stopped = self.tree.messages[last.parent]
            # The event and the note are one interruption.
            last.interruption = not stopped.interruption
        # A turn goes on only after a call, so a reply without one was still being written.
        if stopped.sampled and not stopped.tool_calls:
            stopped.incomplete = Incomplete.ABORTED

    def compact(self, summary: str, replacement: list[Message] | None) -> None:
        """Replaces the context. Older versions log no replacement, and keep the prompts ahead of the summary."""
        self._close_reply()
        reply = None if self._last_reply is None else self.tree.messages[self._last_reply]
        if reply and reply.content and not reply.tool_calls and summary.rstrip().endswith(reply.content.rstrip()):
            # The model's summary answers a prompt that is not logged, so it is stored but withdrawn.
            add_extra(reply, compaction_summary=True)
            self._live[-1] = reply.parent
        else:
            self._live.append(self.tree.store())
        if replacement is None:
            kept = [each for each in messages_of(self.tree.context) if each.role == "system" or is_prompt(each)]
            replacement = [*kept, injected(summary)]
        self.tree.rewrite(replacement)
        self._last_reply = self._unpaired = None

    def roll_back(self, turns: int) -> None:
        """Withdraws the user's last turns, and the replies to them."""
        self._close_reply()
        if turns <= 0 or not self._turn_starts:
            return
        context, live_count = self._turn_starts[-turns:][0]
        self.tree.store()
        self.tree.rewind(context)
        del self._turn_starts[-turns:]
        del self._live[live_count:]
        self._last_reply = self._unpaired = None

    def finish(self, trace: Trace) -> None:
        """Gives the trace its messages, calls and model."""
        self._close_reply()
        if self.tree.context:
            self._live.append(self.tree.store())
        finish_tree(self.tree, trace, self._live)
        trace.calls = self._calls
        trace.model = next((call.model for call in self._calls if call.model), self.model)

    def _behind_loss(self, messages: list[Message]) -> list[Message]:
        """Returns the next messages, with a gap on the first if a line was lost ahead of them or among them."""
        if self._follows_loss and messages:
            messages[0].gap, self._follows_loss = Gap.LOST_RECORD, False
        return messages

    def _close_reply(self) -> None:
        reply, self._open = self._open, None
        if reply is None:
            return
        messages = self._behind_loss(read_reply(reply.items, reply.timestamp) if reply.items[1:] else reply.latest)
        if reply.is_copy:
            self.tree.add(messages)
            self._last_reply = None
            return
        node = self._last_reply = self.tree.reply(messages)
        self._live.append(node)
        if self._unpaired and self._unpaired.node is None:
            self._unpaired.node = node
            self._unpaired = None
        else:
            self._unpaired = Call(node=node, model=self.model)
            self._calls.append(self._unpaired)

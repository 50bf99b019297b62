"""Replays a session's log by the rules that clients follow when they make a request."""

from collections.abc import Hashable, Iterable, Sequence
from copy import copy
from typing import NamedTuple

from tracemill.adapters.records import checked
from tracemill.adapters.sessions.files import Authors, prompt_key, task_of
from tracemill.adapters.sessions.messages import INJECTED
from tracemill.adapters.tree import Context, Opening, Tree, hoist_tools, identity
from tracemill.folder.schema.arrow import checker
from tracemill.folder.schema.tables import Call, Message, Trace
from tracemill.model.incomplete import Gap, LogKind, follows
from tracemill.model.message import ToolCall
from tracemill.providers.stop_reasons import hit_limit

# A message of the context, with the log's own name for the entry that it came from.
Keyed = tuple[Hashable, Message]


def finish_tree(tree: Tree, trace: Trace, live: Iterable[int | None]) -> None:
    """Gives a trace the tree's messages and tools. Whatever does not lead to a live node is withdrawn."""
    trace.messages, trace.log_kind = tree.finish(live), LogKind.SESSION
    hoist_tools(trace, tree.latest_tools())
    for message in trace.messages:
        # Session logs record interruptions, so a message without the mark is known not to be one.
        message.interruption = bool(message.interruption)


class Position(NamedTuple):
    """A moment of a session, to which it can be rewound."""

    context: Context | None = None
    opening: Opening = Opening()
    gap: Gap | None = None
    replaced: tuple[int | None, ...] = ()


class Replay:
    """One session, told what its log says in order. It adds to a `Tree` what the log leaves unsaid.

    Before each reply, it pairs tool calls with their results as the client had to. After a gap, it marks every reply
    as incomplete. A reply that a related session already holds is only context.
    """

    def __init__(self, trace: Trace, authors: Authors | None = None, missing_result: str | None = None) -> None:
        """`missing_result` is what the client sends for a call without a result. Others leave out that reply."""
        self.trace = trace
        # What the client sends in place of the last reply if it leaves that out.
        self.stand_in: Message | None = None
        self._tree = Tree()
        self._authors = authors
        self._missing_result = missing_result
        # Why the context is no longer all that the model saw.
        self._gap: Gap | None = None
        # The last nodes of the contexts that led here and were then replaced. Their replies still count.
        self._replaced: tuple[int | None, ...] = ()
        self._last_rewritten: Context | None = None
        self._reply_nodes: dict[Context, int] = {}

    @property
    def context(self) -> Context | None:
        return self._tree.context

    @property
    def position(self) -> Position:
        return Position(self._tree.context, self._tree.opening, self._gap, self._replaced)

    def keyed_messages(self) -> list[Keyed]:
        """Returns the messages of the present context with their keys, from the first to the last."""
        found = []
        context = self.context
        while context:
            found.append((context.key, context.message))
            context = context.before
        return found[::-1]

    def add(self, key: Hashable, messages: Iterable[Message], timestamp: float | None = None) -> None:
        """Adds messages that the model did not write in this session. The user's first is the task."""
        messages = checked(messages, timestamp)
        for message in messages:
            if message.role == "user" and message.extra != INJECTED:
                self.trace.task = self.trace.task or task_of(message.content)
        self._tree.add(messages, key)

    def reply(self, key: Hashable, message: Message, call: Call, sent_back: bool = True) -> None:
        """Adds what the model wrote. `sent_back` says whether later requests hold it."""
        checker(Call)(call)
        checked([message])
        self._pair_results()
        self.stand_in = None
        before = self.context
        reply = Context(before, message, key)
        if not self._is_copy(message):
            if self._gap:
                message.incomplete = follows(self._gap)
            call.node = self._reply_nodes[reply] = self._tree.store_reply(reply)
            self.trace.calls.append(call)
            self.trace.stop_condition = call.finish_reason
            self.trace.truncated = hit_limit(call.finish_reason)
        self._tree.context = reply if sent_back else before

    def add_tool_calls(self, reply: Context, calls: Iterable[ToolCall], incomplete: str | None = None) -> None:
        """Adds calls that are logged apart from the reply that made them."""
        node = self._reply_nodes.get(reply)
        stored = [] if node is None else [self._tree.messages[node]]
        tool_calls = [*(reply.message.tool_calls or ()), *calls]
        for message in (reply.message, *stored):
            message.tool_calls = tool_calls
            message.incomplete = message.incomplete or incomplete

    def call_without_reply(self, call: Call) -> None:
        checker(Call)(call)
        self.trace.calls.append(call)

    def mark_gap(self, gap: Gap) -> None:
        """Notes that the model saw something here that the log does not give, so that no later reply is trained."""
        self._gap = self._gap or gap

    def interrupt(self) -> None:
        """Marks a reply that was stopped and not logged with an empty message, unless the model's turn had ended."""
        context = self.context
        if context and (context.message.role != "assistant" or context.message.tool_calls):
            self._tree.add([Message(role="assistant", interruption=True)])
            self._tree.rewind(context)

    def rewind(self, position: Position) -> None:
        """Goes back to an earlier position. Replies that do not lead to the last one are withdrawn."""
        if position.context is not self.context:
            self._tree.store()
        self._tree.context, self._tree.opening, self._gap, self._replaced = position

    def open_with(self, opening: Opening) -> None:
        """Goes on under another system prompt or other tools. The replies so far keep theirs."""
        if opening != self._tree.opening:
            if self._tree.messages:
                self._keep_context()
            self._tree.opening = opening

    def rewrite(self, keyed: Sequence[Keyed]) -> None:
        """Goes on from another context, as after a compaction. The replies so far are kept."""
        messages = checked(copy(message) for _, message in keyed)
        for message in messages:
            message.interruption = None
        # Of several changes in a row, no request held any but the last.
        if self.context is not self._last_rewritten:
            self._keep_context()
        self._continue(None, zip((key for key, _ in keyed), messages, strict=True))
        self._last_rewritten = self.context

    def finish(self) -> Trace:
        trace = self.trace
        finish_tree(self._tree, trace, [self._tree.store(), *self._replaced])
        trace.model = trace.model or next((call.model for call in trace.calls if call.model), None)
        trace.family = trace.family or prompt_key(trace.task)
        return trace

    def _keep_context(self) -> None:
        """Keeps the present context from being withdrawn when another takes its place."""
        self._replaced += (self._tree.store(),)

    def _continue(self, context: Context | None, keyed: Iterable[Keyed]) -> None:
        """Goes on from a context followed by these messages. What no request held of the present one is dropped."""
        self._tree.context = context
        for key, message in keyed:
            self._tree.add([message], key)

    def _is_copy(self, reply: Message) -> bool:
        """Checks whether a related session that was read earlier holds this reply."""
        if self._authors is None or reply.timestamp is None:
            return False
        author = self._authors.setdefault((reply.timestamp, identity(reply)), self.trace.trace_id)
        return author != self.trace.trace_id

    def _pair_results(self) -> None:
        """Puts one result for each call right after the reply that made it, as a client must before a request.

        What no client would have sent stays as it was logged, for the checker to find.
        """
        since: list[Keyed] = []
        last = self.context
        while last and last.message.role != "assistant":
            since.append((last.key, last.message))
            last = last.before
        since.reverse()
        calls = {call.id: call for call in last.message.tool_calls or ()} if last else {}
        results = {message.tool_call_id: (key, message) for key, message in since if message.role == "tool"}
        others = [(key, message) for key, message in since if message.role != "tool"]
        if last is None or results.keys() - calls.keys():
            return
        if len(results) == len(calls):
            leading = since[: len(since) - len(others)]
            if any(message.role != "tool" for _, message in leading):
                self._continue(last, [*results.values(), *others])
        elif self._missing_result is not None:
            for call in calls.values():
                filler = Message(role="tool", content=self._missing_result, tool_call_id=call.id, name=call.name)
                results.setdefault(call.id, (last.key, filler))
            self._continue(last, [*results.values(), *others])
        elif self.stand_in:
            self._keep_context()
            self._continue(last.before, [(last.key, self.stand_in), *others])
        elif others:
            self._keep_context()
            self._continue(last.before, others)

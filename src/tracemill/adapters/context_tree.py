"""Build the message tree of a log that gives each message once, and says what it follows."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from tracemill.adapters.message_tree import hoist_tools, identity
from tracemill.folder.schema.tables import Message, Trace


class Opening(NamedTuple):
    """What a model is given ahead of the conversation."""

    system: str | None = None
    tools: str | None = None


@dataclass(slots=True, eq=False, repr=False)
class Context:
    """A conversation, held by its last message, so that contexts share their beginnings. None is the empty one."""

    before: "Context | None"
    message: Message


def extended(context: Context | None, messages: Iterable[Message]) -> Context | None:
    for message in messages:
        context = Context(context, message)
    return context


class ContextTree:
    """Adding a context costs only what is new in it. Under another opening, all of it is new."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._nodes: dict[Opening, dict[Context | None, int | None]] = defaultdict(dict)
        self._children: dict[Hashable, int] = {}
        # By parent, the children that are not in `_children` yet. Most never get a sibling, and hashing text is slow.
        self._unlisted: dict[Hashable, list[tuple[int, Message]]] = defaultdict(list)

    def add_context(self, context: Context | None, opening: Opening) -> int | None:
        """Give the node of the context's last message. Messages that the tree lacks are added as unsampled."""
        nodes = self._nodes[opening]
        if not nodes:
            system = Message(role="system", content=opening.system)
            nodes[None] = self._child(None, system, opening) if opening.system else None
        new = []
        while context is not None and context not in nodes:
            new.append(context)
            context = context.before
        node = nodes[context]
        for context in reversed(new):
            node = nodes[context] = self._child(node, context.message, opening)
        return node

    def add_reply(self, reply: Context, opening: Opening) -> int:
        """Add a context whose last message was sampled, and give that message's node."""
        parent = self.add_context(reply.before, opening)
        node = self._nodes[opening][reply] = self._append(parent, reply.message, opening)
        self.messages[node].sampled = True
        return node

    def add_rows(self, context: Context | None, rows: Iterable[Message], opening: Opening) -> tuple[Context, int]:
        """Add the rows of `to_reply` after a context. Gives the context that they make, and the last reply's node."""
        node = -1
        for row in rows:
            context = Context(context, row)
            node = self.add_reply(context, opening) if row.role == "assistant" else node
        assert context is not None
        return context, node

    def finish(self, trace: Trace, live: Iterable[int | None]) -> None:
        """Give the trace its messages and tools. Whatever does not lead to a live node is withdrawn."""
        for node in live:
            while node is not None and self.messages[node].withdrawn:
                self.messages[node].withdrawn = False
                node = self.messages[node].parent
        trace.messages = self.messages
        hoist_tools(trace, next((message.tools for message in reversed(self.messages) if message.tools), None))

    def _child(self, parent: int | None, message: Message, opening: Opening) -> int:
        place, known = opening.tools if parent is None else parent, None
        if (siblings := self._unlisted.get(place)) is not None:
            self._children.update(((place, identity(sibling), sibling.gap), node) for node, sibling in siblings)
            siblings.clear()
            known = self._children.get((place, identity(message), message.gap))
        return self._append(parent, message, opening) if known is None else known

    def _append(self, parent: int | None, message: Message, opening: Opening) -> int:
        row = replace(message)
        row.parent, row.withdrawn, row.tools = parent, True, opening.tools if parent is None else None
        self._unlisted[opening.tools if parent is None else parent].append((len(self.messages), message))
        self.messages.append(row)
        return len(self.messages) - 1

"""Builds the message tree of a trace, in which conversations that begin alike share their first messages.

A `Tree` follows the context: the messages that the model would see in its next call. An adapter tells it what
happened, in order:

    tree = Tree()
    tree.add(prompt)                # messages that the model did not write
    before = tree.context
    call.node = tree.reply(rows)    # what the model wrote
    tree.rewind(before)             # a retry, an edit or an undo
    tree.rewrite(summary)           # a compaction, or a call that is logged with its whole history
    trace.messages = tree.finish()

Each step costs only the messages that it is given, so time is linear in the log.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from tracemill.folder.schema.tables import Message, Trace
from tracemill.model.arrays import to_numpy
from tracemill.model.token_arrays import as_stored, covers, keep_unaligned, routing_start, with_last_row


class Opening(NamedTuple):
    """The system prompt and the tools that a model is given ahead of the conversation."""

    system: str | None = None
    tools: str | None = None


class Context(msgspec.Struct, eq=False):
    """A list of messages, held by its last one so that contexts share their beginnings. None is the empty list."""

    before: "Context | None"
    message: Message
    # The log's own name for the message, for adapters that need to find it again.
    key: Hashable = None
    # The node of the message in each tree, and under each opening, in which it is stored. Only `Tree` uses this.
    nodes: dict[object, int] = {}


def extended(context: Context | None, messages: Iterable[Message]) -> Context | None:
    """Returns the context followed by the messages."""
    for message in messages:
        context = Context(context, message)
    return context


def messages_of(context: Context | None) -> list[Message]:
    """Returns the messages of a context, from the first to the last."""
    found = []
    while context is not None:
        found.append(context.message)
        context = context.before
    return found[::-1]


def identity(message: Message) -> Hashable:
    """Returns what the model sees of a message, so that two messages can be compared."""
    said = message.content or "", message.parts, message.reasoning or "", tuple(message.tool_calls or ())
    return message.role, *said, message.tool_call_id, message.tools


def hoist_tools(trace: Trace, tools: str | None, roots: list[Message] | None = None) -> None:
    """Makes these the trace's tools. Its roots keep their own only if some root has others."""
    trace.tools = tools
    if roots is None:
        roots = [message for message in trace.messages if message.parent is None]
    if all(root.tools == tools for root in roots):
        for root in roots:
            root.tools = None


class Tree:
    """The messages of one trace. A node is an index into `messages`, which holds copies of what the tree is given.

    Token ids sit on replies: the part of the prompt that the path does not yet hold, then the completion. So the ids
    along a path are always exactly what the model saw. Where a later prompt has the same messages but other ids, it
    goes through unsampled copies, as it does where the history was rewritten.
    """

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.context: Context | None = None
        # May be set at any time. The model sees it first, so another opening starts another branch from the root.
        self.opening = Opening()
        # The prompt and completion of the latest reply that had token ids. Empty if its prompt was not logged.
        self.ids = np.empty(0, np.int32)
        # The first assistant message of the latest `reply`, which is the one that holds its token ids.
        self.reply_start = -1
        self._ids_node: int | None = None
        self._ids_lack_prompt = False
        # For each node, the last node on its path that has token ids.
        self._last_with_ids: list[int | None] = []
        # The replies whose last row of routing is a copy, since the server had none for their last token.
        self._padded: set[int] = set()
        self._has_unstored = False
        # The key that stands for this tree and each opening in `Context.nodes`, and the opening of each node.
        self._keys: dict[Opening, object] = defaultdict(object)
        self._openings: list[Opening] = []
        # The context at each message of the latest `rewrite`, and at each node that `context_at` has passed.
        self._rewritten: list[Context] = []
        self._contexts: dict[int, Context] = {}
        self._children: dict[Hashable, list[int]] = {}
        # By parent, the children that are not in `_children` yet. Most never get a sibling, and hashing text is slow.
        self._unindexed: dict[int | None, list[int]] = {}

    def add(self, messages: Iterable[Message], key: Hashable = None) -> None:
        """Extends the context with messages that were not sampled here. They are stored when something follows."""
        context = self.context
        for message in messages:
            context = Context(context, message, key)
        if context is not self.context:
            self.context, self._has_unstored = context, True

    def reply(
        self,
        rows: Sequence[Message],
        prompt_ids: np.ndarray | None = None,
        completion_ids: np.ndarray | None = None,
        key: Hashable = None,
    ) -> int:
        """Stores what the model wrote in the present context, and returns the node of its last assistant message.

        A reply is one row unless a server-side tool ran. The token ids go on its first assistant message.
        """
        nodes = []
        for row in rows:
            self.context, self._has_unstored = Context(self.context, row, key), True
            if row.role == "assistant" or len(rows) == 1:
                nodes.append(self.store_reply(self.context, prompt_ids, completion_ids))
                prompt_ids = completion_ids = None
        if self._has_unstored:
            self.store()
        self.reply_start = nodes[0]
        return nodes[-1]

    def keep_routing(self, routing: np.ndarray | None, start: int | None = None) -> None:
        """Gives the latest reply the routing of the tokens that it holds. What fits no tokens goes to its `arrays`.

        `start` is the token of the call at which the rows begin. By default it is as servers have it.
        """
        if routing is None:
            return
        reply = self.messages[self.reply_start]
        if reply.token_ids is None and routing.ndim == 3:
            reply.routed_experts = as_stored(routing)
            return
        own = 0 if reply.token_ids is None else len(reply.token_ids)
        tokens = max(own, len(self.ids))
        if start is None:
            start = 0 if self._ids_lack_prompt else routing_start(routing, tokens)
        earlier = tokens - own - start
        if earlier < 0 or not covers(routing, tokens - start):
            keep_unaligned(reply, routing)
            return
        reply.routed_experts = as_stored(with_last_row(routing, tokens - start)[earlier:])
        if len(routing) < tokens - start:
            self._padded.add(self.reply_start)
        if earlier and reply.parent is not None:
            self._complete_routing(self._last_with_ids[reply.parent], routing[earlier - 1 : earlier])

    def _complete_routing(self, node: int | None, last_row: np.ndarray) -> None:
        """Gives an earlier reply the real routing of its last token, which the next call has measured."""
        if node in self._padded and (stored := self.messages[node].routed_experts):
            self._padded.remove(node)
            if stored.shape[1:] == list(last_row.shape[1:]):
                self.messages[node].routed_experts = as_stored(np.concatenate([to_numpy(stored)[:-1], last_row]))

    def rewind(self, context: Context | None, opening: Opening | None = None) -> None:
        """Goes on from another context, usually an earlier one. What was added so far stays in the tree."""
        if self._has_unstored:
            self.store()
        self.context = context
        if opening is not None:
            self.opening = opening

    def rewrite(self, messages: Sequence[Message], opening: Opening | None = None) -> None:
        """Replaces the context with these messages. They share the nodes of any stored path that begins alike."""
        self.rewind(None, opening)
        # A reader that reuses the rows of the call before need not have them looked up again.
        shared = 0
        for context, message in zip(self._rewritten, messages, strict=False):
            if context.message is not message:
                break
            shared += 1
        del self._rewritten[shared:]
        for message in messages[shared:]:
            self._rewritten.append(Context(self._rewritten[-1] if self._rewritten else None, message))
        if self._rewritten:
            self.context, self._has_unstored = self._rewritten[-1], True

    def store(self) -> int | None:
        """Stores the present context although no reply follows it, and returns the node of its last message."""
        self._has_unstored = False
        return self._store(self.context)[0]

    def store_reply(
        self, reply: Context, prompt_ids: np.ndarray | None = None, completion_ids: np.ndarray | None = None
    ) -> int:
        """Does as `reply` for a context that the caller has made, whose last message was sampled."""
        parent, covered = self._store(reply.before, prompt_ids, match_ids=completion_ids is not None)
        row = replace(self._as_root(reply.message) if parent is None else reply.message)
        row.sampled = True
        if completion_ids is not None:
            fresh = completion_ids[:0] if prompt_ids is None else prompt_ids[covered:]
            row.token_ids = np.concatenate([fresh, completion_ids])
            row.mask = np.arange(len(row.token_ids)) >= len(fresh)
            self.ids = completion_ids[:0] if prompt_ids is None else np.concatenate([prompt_ids, completion_ids])
            self._ids_node, self._ids_lack_prompt = len(self.messages), prompt_ids is None
        node = reply.nodes[self._keys[self.opening]] = self._append(parent, row)
        self.context, self._has_unstored = reply, False
        return node

    def context_at(self, node: int | None) -> Context | None:
        """Returns the context that ends at a stored node, to rewind to. The opening must have no system prompt."""
        path = []
        while node is not None and node not in self._contexts:
            path.append(node)
            node = self.messages[node].parent
        context = None if node is None else self._contexts[node]
        for node in reversed(path):
            key = self._keys[self._openings[node]]
            context = self._contexts[node] = Context(context, self.messages[node], nodes={key: node})
        return context

    def finish(self, live: Iterable[int | None] | None = None) -> list[Message]:
        """Returns all the messages. If `live` nodes are given, whatever does not lead to one is withdrawn."""
        if self._has_unstored:
            self.store()
        if live is not None:
            for message in self.messages:
                message.withdrawn = True
            for node in live:
                while node is not None and self.messages[node].withdrawn:
                    self.messages[node].withdrawn = False
                    node = self.messages[node].parent
        return self.messages

    def latest_tools(self) -> str | None:
        """Returns the tools of the latest root that has any."""
        return next((message.tools for message in reversed(self.messages) if message.tools), None)

    def _store(
        self, context: Context | None, prompt_ids: np.ndarray | None = None, match_ids: bool = False
    ) -> tuple[int | None, int]:
        """Returns the node of the context's last message, and how many of the prompt's ids its path holds."""
        key, new = self._keys[self.opening], []
        while context is not None and key not in context.nodes:
            new.append(context)
            context = context.before
        if context is not None and match_ids and not self._leads_to(context.nodes[key], prompt_ids):
            # The stored path may hold other ids than this prompt, so a path is sought from the root.
            while context is not None:
                new.append(context)
                context = context.before
        if context is None:
            node, covered = self._system_node(), 0
        else:
            node, covered = context.nodes[key], len(self.ids)
        for context in reversed(new):
            message = self._as_root(context.message) if node is None else context.message
            for twin in reversed(self._children_like(node, message)):
                known = self.messages[twin]
                if known.token_ids is None or not match_ids:
                    break
                if _continues(known, prompt_ids, covered):
                    covered += len(known.token_ids)
                    break
            else:
                twin = self._append(node, _unsampled(message))
            node = context.nodes[key] = twin
        return node, covered

    def _leads_to(self, node: int, prompt_ids: np.ndarray | None) -> bool:
        """Checks that the path to a node holds the latest ids, and that the prompt begins with them."""
        if self._last_with_ids[node] != self._ids_node:
            return False
        if prompt_ids is None:
            return len(self.ids) == 0
        return not self._ids_lack_prompt and np.array_equal(prompt_ids[: len(self.ids)], self.ids)

    def _system_node(self) -> int | None:
        if not self.opening.system:
            return None
        system = Message(role="system", content=self.opening.system, tools=self.opening.tools)
        known = self._children_like(None, system)
        return known[-1] if known else self._append(None, system)

    def _as_root(self, message: Message) -> Message:
        """Returns the message with the opening's tools, which a root holds."""
        return replace(message, tools=self.opening.tools) if self.opening.tools else message

    def _children_like(self, parent: int | None, message: Message) -> Sequence[int]:
        """Returns the children of a node that the model could not tell from this message, oldest first."""
        waiting = self._unindexed.get(parent)
        if waiting is None:
            return ()
        for node in waiting:
            child = self.messages[node]
            self._children.setdefault((parent, identity(child), child.gap), []).append(node)
        waiting.clear()
        return self._children.get((parent, identity(message), message.gap), ())

    def _append(self, parent: int | None, row: Message) -> int:
        node, row.parent = len(self.messages), parent
        self.messages.append(row)
        self._openings.append(self.opening)
        self._unindexed.setdefault(parent, []).append(node)
        inherited = None if parent is None else self._last_with_ids[parent]
        self._last_with_ids.append(inherited if row.token_ids is None else node)
        return node


def _continues(known: Message, prompt_ids: np.ndarray | None, covered: int) -> bool:
    """Checks that a stored reply's ids are the next ones of the prompt, after the first `covered`."""
    assert known.token_ids is not None and known.mask is not None
    if prompt_ids is None:
        # Completions without their prompts may share a path only with each other.
        return bool(known.mask.all())
    return np.array_equal(prompt_ids[covered : covered + len(known.token_ids)], known.token_ids)


def _unsampled(message: Message) -> Message:
    """Returns a copy of a message that is only context, without what belongs to its sampling."""
    row = replace(message)
    row.sampled = False
    if row.logprobs is not None:
        row.arrays = None
    row.token_ids = row.mask = row.logprobs = row.token_bytes = None
    row.top_logprobs = row.sampling_mask = row.routed_experts = None
    return row

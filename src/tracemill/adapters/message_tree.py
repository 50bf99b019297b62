"""Store calls that repeat their history once, by shared prefix."""

from collections.abc import Hashable, Iterable, Sequence
from copy import copy

import numpy as np
from msgspec.structs import replace

from tracemill.folder.schema.tables import Message, Trace


def identity(message: Message) -> Hashable:
    """What the model sees of a message."""
    said = message.content or "", message.parts, message.reasoning or "", tuple(message.tool_calls or ())
    return message.role, *said, message.tool_call_id, message.tools


def hoist_tools(trace: Trace, tools: str | None, roots: list[Message] | None = None) -> None:
    """Make these the trace's tools. Its roots keep their own only if some root has others."""
    trace.tools = tools
    if roots is None:
        roots = [message for message in trace.messages if message.parent is None]
    if all(root.tools == tools for root in roots):
        for root in roots:
            root.tools = None


def with_tools(context: list[Message], tools: str | None) -> list[Message]:
    """The context under a root that bears these tools. Its own first message may be shared, and so is not changed."""
    return [replace(context[0], tools=tools), *context[1:]] if context and context[0].tools != tools else context


class MessageTree:
    """Token ids sit on replies: the part of the prompt that the path does not yet hold, then the completion.

    So the ids along a path are always exactly what the model saw. Where a later prompt has the same messages
    but other ids, it goes through unsampled copies, as it does where the history was rewritten.
    """

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._children: dict[tuple[int | None, Hashable, str | None], list[int]] = {}

    def add_call(
        self,
        context: Iterable[Message],
        reply: Message,
        prompt_ids: np.ndarray | None = None,
        completion_ids: np.ndarray | None = None,
        below: int | None = None,
    ) -> int:
        """Add a sampled reply below its context, and give its node. The context's rows are copied, not changed.

        A context without token ids may be given from the node `below` on, and not from its start.
        """
        parent, covered = self._descend(context, prompt_ids, completion_ids is not None, below)
        reply.sampled = True
        if completion_ids is not None:
            fresh = completion_ids[:0] if prompt_ids is None else prompt_ids[covered:]
            reply.token_ids = np.concatenate([fresh, completion_ids])
            reply.mask = np.arange(len(reply.token_ids)) >= len(fresh)
        return self._append(parent, reply)

    def add_reply(
        self,
        context: Iterable[Message],
        rows: Sequence[Message],
        prompt_ids: np.ndarray | None = None,
        completion_ids: np.ndarray | None = None,
        below: int | None = None,
    ) -> int:
        """`add_call` for the rows of `to_reply`, tool results and all. Gives the last reply's node."""
        if len(rows) == 1:
            return self.add_call(context, rows[0], prompt_ids, completion_ids, below)
        first = next(at for at, row in enumerate(rows) if row.role == "assistant")
        node = reply = self.add_call([*context, *rows[:first]], rows[first], prompt_ids, completion_ids, below)
        for row in rows[first + 1 :]:
            row.sampled, node = row.role == "assistant", self._append(node, row)
            reply = node if row.sampled else reply
        return reply

    def add_context(self, context: Iterable[Message], below: int | None = None) -> int | None:
        """Add messages that no reply follows, and give the last one's node."""
        return self._descend(context, None, False, below)[0]

    def _descend(
        self, context: Iterable[Message], prompt_ids: np.ndarray | None, match_ids: bool, below: int | None
    ) -> tuple[int | None, int]:
        parent, covered = below, 0
        for message in context:
            for node in reversed(self._children.get((parent, identity(message), message.gap), ())):
                known = self.messages[node]
                if known.token_ids is None or not match_ids:
                    break
                if _continues(known, prompt_ids, covered):
                    covered += len(known.token_ids)
                    break
            else:
                node = self._append(parent, _unsampled(message))
            parent = node
        return parent, covered

    def _append(self, parent: int | None, message: Message) -> int:
        message.parent = parent
        self._children.setdefault((parent, identity(message), message.gap), []).append(len(self.messages))
        self.messages.append(message)
        return len(self.messages) - 1


def _continues(known: Message, prompt_ids: np.ndarray | None, covered: int) -> bool:
    assert known.token_ids is not None and known.mask is not None
    if prompt_ids is None:
        # Completions without their prompts may share a path only with each other.
        return bool(known.mask.all())
    return np.array_equal(prompt_ids[covered : covered + len(known.token_ids)], known.token_ids)


def _unsampled(message: Message) -> Message:
    twin = copy(message)
    twin.sampled = False
    twin.token_ids = twin.mask = twin.logprobs = twin.token_bytes = twin.top_logprobs = None
    return twin

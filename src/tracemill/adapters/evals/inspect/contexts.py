"""Put each call's context into a message tree, at the cost of what differs from the call before."""

from typing import Any

from tracemill.adapters.evals.inspect.messages import Transcript
from tracemill.adapters.tree import Context, Opening, Tree

# Even an empty row takes memory, and a few ranges can name millions.
_ROW_BYTES = 16


class Contexts:
    def __init__(self, transcript: Transcript) -> None:
        self.tree = Tree()
        self._transcript, self._counted = transcript, 0
        # The last context: its spans of the pool, its tools, and the context that ends at each of its rows.
        self._spans: list[range] = []
        self._tools: str | None = None
        self._contexts: list[Context | None] = []

    def add(self, logged: Any, ranges: Any, tools: str | None) -> Context | None:
        """Stores a call's context, and returns it."""
        spans, contexts = self._transcript.spans(ranges), self._contexts
        del contexts[_shared(spans, self._spans) if tools == self._tools else 0 :]
        self._spans, self._tools = spans, tools
        self.tree.rewind(self._last(), Opening(tools=tools))
        for row in self._transcript.conversation(logged, ranges, skip=len(contexts)):
            self.tree.add([row])
            self.tree.store()
            contexts.append(self.tree.context)
            self.count_new_rows()
        return self._last()

    def count_new_rows(self) -> None:
        """Each row is stored whole, however short the reference that the log has in its place."""
        for row in self.tree.messages[self._counted :]:
            texts = [row.content, row.parts, row.reasoning, row.tools, row.extra]
            texts += [call.arguments for call in row.tool_calls or ()]
            self._transcript.count(_ROW_BYTES + sum(len(text) for text in texts if type(text) is str))
        self._counted = len(self.tree.messages)

    def _last(self) -> Context | None:
        return self._contexts[-1] if self._contexts else None


def _shared(spans: list[range], others: list[range]) -> int:
    """How many rows both are known to begin with."""
    count = 0
    for span, other in zip(spans, others, strict=False):
        count += min(len(span), len(other)) if span.start == other.start else 0
        if span != other:
            break
    return count

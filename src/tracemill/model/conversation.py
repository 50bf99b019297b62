"""One branch of a trace, as edits, views and a release pass it around."""

from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from tracemill.model.message import Message


class Conversation(msgspec.Struct, frozen=True, gc=False):
    """The messages that a model saw and wrote, in order, with its tools and the replies to train.

    A *place* is an index into `path` and `messages`. A *node* is a message's number in its trace, which it keeps
    through every edit. An edit returns a new conversation, and shares the messages that it did not change.
    """

    # The branch's number in its trace.
    branch: int
    # The node of each message. One that an edit added has a number past the trace's last.
    path: list[int]
    messages: list[Message]
    # The nodes of the replies to train.
    trained: frozenset[int]
    # The JSON text of the tool definitions, which `parse_tools` reads.
    tools: str | None
    # How many of the first messages are as the model saw them.
    intact: int
    # How many of the first messages a row may hold under `--max-tokens`. None allows them all.
    room: int | None = None
    # The tools that only untrained replies call. A row declares one only if it holds such a call.
    context_tools: frozenset[str] = frozenset()
    # By node, the whole text of each result that `--max-tool-output` shortened.
    uncut: Mapping[int, str | None] = {}

    def trained_places(self) -> list[int]:
        """Returns the places of the replies to train."""
        return [at for at, node in enumerate(self.path) if node in self.trained]

    def is_edited(self, end: int) -> bool:
        """Checks whether the first `end` messages differ from what the model saw."""
        return end > self.intact

    def fits(self, end: int) -> bool:
        """Checks whether a row may hold the first `end` messages."""
        return self.room is None or end <= self.room

    def with_messages(self, path: list[int], messages: list[Message]) -> "Conversation":
        """Returns the conversation with other messages. A reply that is not among them is no longer trained."""
        changed = replace(self, path=path, messages=messages, trained=self.trained.intersection(path))
        return replace(changed, intact=min(self.intact, self.shared_start(changed)))

    def select(self, places: Sequence[int]) -> "Conversation":
        """Returns the conversation with only the messages at these places."""
        return self.with_messages([self.path[at] for at in places], [self.messages[at] for at in places])

    def start(self, end: int) -> "Conversation":
        """Returns the conversation with only its first `end` messages."""
        return self if end >= len(self.path) else self.with_messages(self.path[:end], self.messages[:end])

    def shared_start(self, other: "Conversation") -> int:
        """Counts the first messages that are the very same objects in both conversations."""
        for at, (own, others) in enumerate(zip(self.messages, other.messages, strict=False)):
            if own is not others:
                return at
        return min(len(self.messages), len(other.messages))

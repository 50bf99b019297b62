"""The tree of a rollout whose messages come in order, so that a turn costs only what is new in it."""

from collections.abc import Iterable, Sequence
from copy import copy

import numpy as np

from tracemill.adapters.message_tree import MessageTree
from tracemill.folder.schema.tables import Message


class Turns:
    """A reply whose prompt ids do not extend those before it starts a branch, as in any `MessageTree`."""

    def __init__(self) -> None:
        self._tree = MessageTree()
        self.messages = self._tree.messages
        # The latest prompt and completion as one array. Empty if no prompt was logged.
        self.ids = np.empty(0, np.int32)
        self._context: list[Message] = []
        # How much of the context is known to be the path to the last node.
        self._stored = 0
        self._lacks_prompt = False

    def say(self, messages: Iterable[Message]) -> None:
        self._context += messages

    def restart(self, messages: Iterable[Message]) -> None:
        """The history was rewritten, and is now this."""
        self._context, self._stored = list(messages), 0

    def reply(self, rows: Sequence[Message], prompt_ids: np.ndarray | None, token_ids: np.ndarray | None) -> int:
        """Gives the node that holds the ids."""
        resumes = self._stored > 0 and (token_ids is None or self._extends(prompt_ids))
        context = self._context[self._stored if resumes else 0 :]
        self._context += map(copy, rows)
        if resumes:
            fresh = None if prompt_ids is None else prompt_ids[len(self.ids) :]
            self._tree.add_reply(context, rows, fresh, token_ids, below=len(self.messages) - 1)
        else:
            self._tree.add_reply(context, rows, prompt_ids, token_ids)
        # A new path that was found without ids may run through any earlier ones, so the next reply looks for its own.
        is_sure = resumes or token_ids is not None or not (len(self.ids) or self._lacks_prompt)
        self._stored = len(self._context) if is_sure else 0
        if token_ids is not None:
            self._lacks_prompt = prompt_ids is None
            self.ids = token_ids[:0] if prompt_ids is None else np.concatenate([prompt_ids, token_ids])
        return len(self.messages) - len(rows) + next(at for at, row in enumerate(rows) if row.role == "assistant")

    def finish(self) -> list[Message]:
        """With what was said after the last reply."""
        self._tree.add_context(self._context[self._stored :], len(self.messages) - 1 if self._stored else None)
        return self.messages

    def _extends(self, prompt_ids: np.ndarray | None) -> bool:
        if prompt_ids is None:
            return not len(self.ids)
        return not self._lacks_prompt and np.array_equal(prompt_ids[: len(self.ids)], self.ids)

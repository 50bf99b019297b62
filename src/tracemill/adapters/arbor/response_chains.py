"""With `previous_response_id`, OpenAI's server holds the history and a call sends only what is new."""

from typing import Any

from tracemill.folder.schema.tables import Message


class ResponseChains:
    def __init__(self) -> None:
        # By response id: the response before it, and the messages that it added.
        self._links: dict[str, tuple[str | None, list[Message]]] = {}

    def extend(self, logged: dict[str, Any], sent: list[Message], reply: list[Message]) -> tuple[list[Message], bool]:
        """All that the model saw in a call, and false if some of that was never recorded."""
        previous = logged.get("previous_response_id")
        if logged.get("conversation") or (previous is not None and previous not in self._links):
            return sent, False
        # Instructions apply to their own call only.
        count = int(logged.get("has_instructions") or 0)
        instructions, added = sent[:count], sent[count:]
        if logged.get("response_id") and reply:
            self._links.setdefault(logged["response_id"], (previous, [*added, *reply]))
        earlier = []
        while previous is not None:
            previous, messages = self._links[previous]
            earlier.append(messages)
        return [*instructions, *(message for messages in reversed(earlier) for message in messages), *added], True

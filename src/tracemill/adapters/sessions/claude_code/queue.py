"""Messages typed while the agent worked. Some versions log them only in lines that are no part of the tree."""

from collections.abc import Sequence
from typing import Any

from tracemill.adapters.records import Record
from tracemill.adapters.sessions.claude_code.entries import Entry, injected_rows
from tracemill.folder.schema.tables import Message


def is_queue_line(line: dict[str, Any]) -> bool:
    return line["type"] == "queue-operation" or (line["type"] == "attachment" and "uuid" not in line)


class Queue:
    def __init__(self) -> None:
        self._waiting: list[Any] = []
        # Taken from the queue for the next call, as attachments show them and as the queue's own lines do.
        self._attached: list[Message] = []
        self._removed: list[Message] = []

    def read(self, record: Record) -> None:
        line = record.value
        operation, content = line.get("operation"), line.get("content")
        if line["type"] == "attachment" and (rows := injected_rows(line)):
            self._attached += rows
            return
        if operation == "enqueue":
            self._waiting.append(content)
        elif operation == "popAll":
            self._waiting.clear()
        elif self._waiting and (content is None or content in self._waiting):
            content = self._waiting.pop(0 if content is None else self._waiting.index(content))
        # A `dequeue` opens a turn, and so has a line in the tree. Older versions give a `remove` no reason.
        if operation == "remove" and content and line.get("reason") in (None, "absorbed_mid_turn"):
            attachment = {"type": "queued_command", "prompt": content}
            self._removed += injected_rows(line | {"type": "attachment", "attachment": attachment})
        else:
            record.skip(f"not a message: {line['type']}")

    def take(self, entries: Sequence[Entry]) -> list[Message]:
        """What a new reply was shown, less what the lines since the last reply already hold."""
        if not (self._attached or self._removed):
            return []
        shown: list[Message] = []
        for entry in reversed(entries):
            if entry.piece:
                break
            shown += entry.rows
        rows = [row for row in self._attached if not _is_among(row, shown)]
        if any(row.role == "tool" for row in shown):
            rows += [row for row in self._removed if not _is_among(row, shown + rows)]
        self._attached, self._removed = [], []
        return rows


def _is_among(typed: Message, rows: list[Message]) -> bool:
    """Some versions append it to a tool's result, inside a reminder."""
    texts = (
        (row.content or "").partition("<system-reminder>")[2] if row.role == "tool" else row.content or ""
        for row in rows
    )
    return bool(typed.content) and any(str(typed.content).strip() in text for text in texts)

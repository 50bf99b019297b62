"""The requests that newer versions log. They show a context as it was sent, with reminders folded into turns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tracemill.adapters.context_tree import Context, Opening, extended
from tracemill.adapters.iso_times import epoch_seconds
from tracemill.adapters.records import expect, identifier
from tracemill.adapters.sessions.claude_code.entries import sent_rows
from tracemill.adapters.sessions.claude_code.turn import Turn
from tracemill.adapters.sessions.sessions import checked
from tracemill.folder.schema.tables import Message
from tracemill.model.jsontext import dumps_or_none

RECORD_TYPES = ("api-request", "api-request-blob", "api-request-shape")


@dataclass(slots=True, eq=False, repr=False)
class Sent:
    """A request's messages, held by the hash of the last."""

    before: "Sent | None"
    hash: str
    count: int
    context: Context | None = None
    unreadable: bool = False


class Request(NamedTuple):
    messages: Sent | None
    opening: Opening | None
    timestamp: float | None


class Requests:
    def __init__(self) -> None:
        self.by_id: dict[str | None, Request] = {}
        self._openings: dict[str, Opening] = {}
        self._blobs: dict[str, list[Message]] = {}
        self._hashes: dict[Turn, str] = {}

    def read(self, line: dict[str, Any]) -> None:
        if line["type"] == "api-request-blob":
            self._blobs[expect(line["hash"], str, "`hash`")] = checked(sent_rows(line["message"]))
        elif line["type"] == "api-request-shape":
            self._openings[expect(line["shapeHash"], str, "`shapeHash`")] = _opening(line["shape"])
        else:
            timestamp, opening = epoch_seconds(line.get("timestamp")), self._openings.get(line.get("shapeHash", ""))
            self.by_id[expect(line["id"], str, "`id`")] = Request(self._messages(line, timestamp), opening, timestamp)

    def context(self, request: Request, previous: Turn | None) -> Context | None:
        """What was sent, given the reply that came before. None if the log no longer tells."""
        new, sent = [], request.messages
        while sent and not sent.context and not sent.unreadable:
            new.append(sent)
            sent = sent.before
        rows = None if sent and sent.unreadable else self._rows(new, previous, whole=sent is None)
        if rows is None:
            for sent in new:
                sent.unreadable = True
            return None
        context = sent.context if sent else None
        for sent, messages in zip(reversed(new), reversed(rows), strict=False):
            context = sent.context = extended(context, messages)
        return context

    def _messages(self, line: dict[str, Any], timestamp: float | None) -> Sent | None:
        """A request keeps the first messages of an earlier one, and adds a tail."""
        keep, base = line.get("keep") or 0, self.by_id.get(identifier(line.get("base"), "`base`"))
        sent = base.messages if base and keep else None
        while sent and sent.count > keep:
            sent = sent.before
        if keep != (sent.count if sent else 0):
            return None
        for name in expect(line.get("tail"), list, "`tail`"):
            sent = Sent(sent, expect(name, str, "a hash in `tail`"), sent.count + 1 if sent else 1)
            for row in self._blobs.get(name, ()):
                row.timestamp = row.timestamp or timestamp
        return sent

    def _rows(self, newest_first: list[Sent], turn: Turn | None, whole: bool) -> list[list[Message]] | None:
        """A reply that is sent back unchanged has no blob, so it is found by counting back along the turns."""
        found: list[list[Message]] = []
        for sent in newest_first:
            rows = self._blobs.get(sent.hash)
            if rows is None:
                is_answered = found and found[-1][0].role != "assistant"
                if turn is None or not is_answered or self._hashes.setdefault(turn, sent.hash) != sent.hash:
                    return None
                rows = turn.rows
            if turn and rows[0].role == "assistant":
                turn = turn.previous
            found.append(rows)
        return None if whole and turn else found


def _opening(shape: Any) -> Opening:
    system = expect(shape, dict, "`shape`").get("system")
    texts = [system] if type(system) is str else [block["text"] for block in expect(system, list, "`system`")]
    return Opening("\n\n".join(texts), dumps_or_none(expect(shape.get("tools"), list, "`tools`")))

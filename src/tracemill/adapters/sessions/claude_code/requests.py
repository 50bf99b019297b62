"""Reads the requests that newer versions log. They show a context as it was sent, with reminders folded into turns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tracemill.adapters.records import checked
from tracemill.adapters.sessions.claude_code.lines import Reply, sent_messages
from tracemill.adapters.tree import Context, Opening, extended
from tracemill.folder.schema.tables import Message
from tracemill.model.fields import expect, identifier
from tracemill.model.jsontext import dumps_or_none
from tracemill.model.times import epoch_seconds

REQUEST_TYPES = ("api-request", "api-request-blob", "api-request-shape")


@dataclass(slots=True, eq=False, repr=False)
class Sent:
    """One message of a request, known by its hash. Requests that begin alike share these."""

    before: "Sent | None"
    hash: str
    # How many messages the request has up to and with this one.
    count: int
    # Once looked up: the context that ends here, or that the log no longer tells it.
    context: Context | None = None
    unreadable: bool = False


class Request(NamedTuple):
    """An `api-request` line."""

    last_message: Sent | None
    opening: Opening | None
    timestamp: float | None


class Requests:
    """One agent's requests, with the messages (blobs) and the prompts and tools (shapes) that they name by hash."""

    def __init__(self) -> None:
        self.by_id: dict[str | None, Request] = {}
        self._openings: dict[str, Opening] = {}
        self._blobs: dict[str, list[Message]] = {}
        self._reply_hashes: dict[Reply, str] = {}

    def read(self, logged: dict[str, Any]) -> None:
        """Reads a line of one of the `REQUEST_TYPES`."""
        if logged["type"] == "api-request-blob":
            self._blobs[expect(logged["hash"], str, "`hash`")] = checked(sent_messages(logged["message"]))
        elif logged["type"] == "api-request-shape":
            self._openings[expect(logged["shapeHash"], str, "`shapeHash`")] = _read_opening(logged["shape"])
        else:
            timestamp = epoch_seconds(logged.get("timestamp"))
            opening = self._openings.get(logged.get("shapeHash", ""))
            request = Request(self._read_hashes(logged, timestamp), opening, timestamp)
            self.by_id[expect(logged["id"], str, "`id`")] = request

    def context(self, request: Request, previous: Reply | None) -> Context | None:
        """Returns what a request sent, given the reply that came before it, or None if the log no longer tells."""
        new = []
        known = request.last_message
        while known and not known.context and not known.unreadable:
            new.append(known)
            known = known.before
        found = None if known and known.unreadable else self._look_up(new, previous, is_whole=known is None)
        if found is None:
            for sent in new:
                sent.unreadable = True
            return None
        context = known.context if known else None
        for sent, messages in zip(reversed(new), reversed(found), strict=True):
            context = sent.context = extended(context, messages)
        return context

    def _read_hashes(self, logged: dict[str, Any], timestamp: float | None) -> Sent | None:
        """Returns a request's last message. A request keeps the first messages of an earlier one, and adds a tail."""
        keep = logged.get("keep") or 0
        base = self.by_id.get(identifier(logged.get("base"), "`base`"))
        sent = base.last_message if base and keep else None
        while sent and sent.count > keep:
            sent = sent.before
        if keep != (sent.count if sent else 0):
            return None
        for name in expect(logged.get("tail"), list, "`tail`"):
            sent = Sent(sent, expect(name, str, "a hash in `tail`"), sent.count + 1 if sent else 1)
            for message in self._blobs.get(name, ()):
                message.timestamp = message.timestamp or timestamp
        return sent

    def _look_up(self, newest_first: list[Sent], reply: Reply | None, is_whole: bool) -> list[list[Message]] | None:
        """Returns the messages behind each hash, or None if some are not logged.

        A reply that is sent back unchanged has no blob, so it is found by counting back from `reply`.
        """
        found: list[list[Message]] = []
        for sent in newest_first:
            messages = self._blobs.get(sent.hash)
            if messages is None:
                is_answered = found and found[-1][0].role != "assistant"
                if reply is None or not is_answered or self._reply_hashes.setdefault(reply, sent.hash) != sent.hash:
                    return None
                messages = reply.messages
            if reply and messages[0].role == "assistant":
                reply = reply.previous
            found.append(messages)
        # If a whole request has fewer replies than the lines, the count cannot be trusted.
        return None if is_whole and reply else found


def _read_opening(shape: Any) -> Opening:
    system = expect(shape, dict, "`shape`").get("system")
    texts = [system] if type(system) is str else [block["text"] for block in expect(system, list, "`system`")]
    return Opening("\n\n".join(texts), dumps_or_none(expect(shape.get("tools"), list, "`tools`")))

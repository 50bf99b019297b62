"""Sort interleaved calls into conversations: a call goes on the one whose reply its context repeats."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple

from tracemill.adapters.calls.call_log.context import provider_id
from tracemill.adapters.calls.call_log.conversation import Conversation
from tracemill.adapters.calls.call_log.digests import ending_of, prefixes_of
from tracemill.adapters.calls.call_log.exchange import Exchange, naming_digests
from tracemill.adapters.records import Record
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Episode, Message, Run
from tracemill.model.ids import stable_id

# Past this much memory, the conversations that have waited longest for a call are closed.
MAX_OPEN_BYTES = 128 << 20
# Tells the digest of a whole prompt from that of a reply.
_PROMPT = b"?"


class Source(NamedTuple):
    """Where a call was logged, if that is more than a line of its run's file."""

    path: str
    # The trace of a tracing tool. Its own calls are tried first, and need only share a prompt.
    scope: str | None = None
    # What sets the call apart wherever its file lies. It takes the place of the path and line in a trace's id.
    name: object = None


class OpenConversations:
    def __init__(self, run: Run, store: Callable[[Episode], None]) -> None:
        self._run, self._store = run, store
        # From the least to the most recently used, each with the keys under which it can be found.
        self._open: OrderedDict[Conversation, list[Hashable]] = OrderedDict()
        # A key leads to conversations, oldest first, and in each to a reply. Rollouts of one prompt can share keys.
        self._found_by: dict[Hashable, dict[Conversation, int]] = {}
        # The same, for the replies that no call has continued yet.
        self._waiting: dict[Hashable, dict[Conversation, int]] = {}
        self._size = 0

    def add(self, exchange: Exchange, line: int, source: Source | None = None) -> Conversation | None:
        """The conversation that the call went on, or None if this very response has been added before."""
        path, scope, name = source or Source(self._run.path)
        followed, node = self._find(("response", exchange.follows))
        below, context, prefixes = _context(exchange, followed, node)
        endings = [ending_of(prefixes[-1], reply.rows) for reply in exchange.replies]
        # Two loggers of one call differ in their own times. Mock servers give every response one id.
        created = exchange.envelope.response.get("created") or exchange.envelope.response.get("created_at")
        fingerprint = ("call", exchange.response_id, str(created), exchange.session, *endings)
        if exchange.prefill:
            prefixes += prefixes_of([exchange.prefill], prefixes[-1])
        if exchange.response_id and endings and fingerprint in self._found_by:
            return None
        if exchange.session:
            conversation = followed or self._find(("session", exchange.session))[0]
        else:
            conversation = followed or self._within(scope, prefixes) or self._continued(prefixes, bool(endings))
        if conversation is None:
            digests = naming_digests(exchange, endings or prefixes[-1:])
            conversation = Conversation(stable_id(*([name] if name else [path, line]), digests), path, line, context)
        else:
            self._size -= conversation.size
            if exchange.prefill and conversation in self._found_by.get(prefixes[-1], ()):
                conversation.supersede(self._found_by[prefixes[-1]][conversation])
        nodes = conversation.add(below, context, exchange, endings, whole=bool(followed or not exchange.follows))
        self._size += conversation.size
        self._open.setdefault(conversation, [])
        self._open.move_to_end(conversation)
        for ending, reply in zip(endings, nodes, strict=False):
            self._index(ending, conversation, reply)
            self._waiting.setdefault(ending, {})[conversation] = reply
        if exchange.response_id and nodes:
            self._index(fingerprint, conversation, nodes[0])
            self._index(("response", provider_id(exchange.response_id)), conversation, nodes[0])
        if exchange.session:
            self._index(("session", exchange.session), conversation, 0)
        if scope:
            for key in (*endings, prefixes[-1] + _PROMPT):
                self._index((scope, key), conversation, 0)
        return conversation

    def add_record(self, exchange: Exchange | None, record: Record, sink: Sink, source: Source | None = None) -> None:
        """For a record that is one call."""
        if exchange is None:
            record.skip("a call that is not to a chat model")
        elif self.add(exchange, record.line, source):
            self._run.model = exchange.call.model
            sink.run(self._run)
        else:
            record.skip("another record holds the same response")

    def close_idle(self) -> None:
        """The last one used stays open however large it is, since a call that follows it may not repeat it."""
        while self._size > MAX_OPEN_BYTES and len(self._open) > 1:
            self._close(next(iter(self._open)))

    def close_all(self) -> None:
        for conversation in sorted(self._open, key=lambda conversation: (conversation.path, conversation.line)):
            self._close(conversation)

    def _find(self, key: Hashable) -> tuple[Conversation | None, int]:
        found = self._found_by.get(key)
        return next(reversed(found.items())) if found else (None, 0)

    def _within(self, scope: str | None, prefixes: list[bytes]) -> Conversation | None:
        """Some agents send a reply back in other words, so a longer prompt also continues a shorter one."""
        for prefix in reversed(prefixes) if scope else ():
            for key in (prefix,) if prefix is prefixes[-1] else (prefix, prefix + _PROMPT):
                if (scope, key) in self._found_by:
                    conversation = self._find((scope, key))[0]
                    _forget(self._waiting, prefix, conversation)
                    return conversation
        return None

    def _continued(self, prefixes: list[bytes], answered: bool) -> Conversation | None:
        """The longest match wins. Among rollouts that are alike so far, each gets one continuation."""
        for prefix in reversed(prefixes):
            if prefix in self._waiting:
                conversation = next(iter(self._waiting[prefix]))
                if answered:
                    _forget(self._waiting, prefix, conversation)
                return conversation
            if prefix in self._found_by:
                return self._find(prefix)[0]
        return None

    def _index(self, key: Hashable, conversation: Conversation, node: int) -> None:
        self._found_by.setdefault(key, {})[conversation] = node
        self._open[conversation].append(key)

    def _close(self, conversation: Conversation) -> None:
        for key in self._open.pop(conversation):
            _forget(self._found_by, key, conversation)
            _forget(self._waiting, key, conversation)
        self._size -= conversation.size
        self._store(conversation.episode(self._run))


def _context(
    exchange: Exchange, followed: Conversation | None, node: int
) -> tuple[int | None, list[Message], list[bytes]]:
    """The node that a call's context goes on from, the messages after that node, and the digest at each.

    A call that follows a reply on the server costs only what it adds, unless it changes what comes first.
    """
    if followed and (digest := followed.digest_to_resume(node, exchange)):
        return node, exchange.messages, [digest, *prefixes_of(exchange.messages, digest)]
    earlier = followed.history(node) if followed else []
    context = [*exchange.instructions, *earlier, *exchange.messages] or [Message(role="user")]
    return None, context, list(prefixes_of(context))


def _forget(index: dict[Hashable, dict[Conversation, int]], key: Hashable, conversation: Conversation | None) -> None:
    if conversation and key in index:
        index[key].pop(conversation, None)
        if not index[key]:
            del index[key]

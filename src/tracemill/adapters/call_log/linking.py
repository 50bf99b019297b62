"""Sort interleaved calls into conversations: a call goes on the one whose reply its context repeats."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

from tracemill.adapters.call_log.context import provider_id
from tracemill.adapters.call_log.conversation import Conversation
from tracemill.adapters.call_log.digests import ending_of, prefixes_of
from tracemill.adapters.call_log.exchange import Exchange, naming_digests
from tracemill.schema.tables import Episode, Message, Run

# Past this much memory, the conversations that have waited longest for a call are closed.
MAX_OPEN_BYTES = 128 << 20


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

    def add(self, exchange: Exchange, line: int) -> bool:
        """False if this very response has been added before."""
        followed, node = self._find(("response", exchange.follows))
        earlier = followed.history(node) if followed else []
        context = [*exchange.instructions, *earlier, *exchange.messages] or [Message(role="user")]
        prefixes = list(prefixes_of(context))
        endings = [ending_of(prefixes[-1], reply.rows) for reply in exchange.replies]
        # Two loggers of one call differ in their own times. Mock servers give every response one id.
        created = exchange.envelope.response.get("created") or exchange.envelope.response.get("created_at")
        fingerprint = ("call", exchange.response_id, str(created), exchange.session, *endings)
        if exchange.prefill:
            prefixes += prefixes_of([exchange.prefill], prefixes[-1])
        if exchange.response_id and endings and fingerprint in self._found_by:
            return False
        if exchange.session:
            conversation = followed or self._find(("session", exchange.session))[0]
        else:
            conversation = followed or self._continued(prefixes, answered=bool(endings))
        if conversation is None:
            conversation = Conversation(line, context, naming_digests(exchange, endings or prefixes[-1:]))
        else:
            self._size -= conversation.size
            if exchange.prefill and conversation in self._found_by.get(prefixes[-1], ()):
                conversation.supersede(self._found_by[prefixes[-1]][conversation])
        nodes = conversation.add(context, exchange, whole=bool(followed or not exchange.follows))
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
        return True

    def close_idle(self) -> None:
        while self._size > MAX_OPEN_BYTES:
            self._close(next(iter(self._open)))

    def close_all(self) -> None:
        for conversation in sorted(self._open, key=lambda conversation: conversation.line):
            self._close(conversation)

    def _find(self, key: Hashable) -> tuple[Conversation | None, int]:
        found = self._found_by.get(key)
        return next(reversed(found.items())) if found else (None, 0)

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


def _forget(index: dict[Hashable, dict[Conversation, int]], key: Hashable, conversation: Conversation) -> None:
    if key in index:
        index[key].pop(conversation, None)
        if not index[key]:
            del index[key]

"""Sorts interleaved calls into conversations: a call goes on the one whose reply its context repeats.

Contexts are compared by digest. The digest at a message covers that message and all before it.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import reduce
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import xxhash
from msgspec.structs import replace

from tracemill.adapters.base import Links
from tracemill.adapters.calls.exchange import Envelope, Exchange, session_of
from tracemill.adapters.metadata import NO_GROUPING, main_reward, opening_task
from tracemill.adapters.records import Record
from tracemill.adapters.sink import Sink
from tracemill.adapters.tree import Tree, hoist_tools, identity, messages_of
from tracemill.adapters.witness import has_grown
from tracemill.folder.schema.tables import Call, Episode, Message, Run, Trace
from tracemill.model.ids import stable_id
from tracemill.model.incomplete import Incomplete, LogKind
from tracemill.model.jsontext import loads
from tracemill.model.message import ToolCall
from tracemill.providers.requests import followed_id, provider_id, read_prompt, stored_instructions
from tracemill.providers.stop_reasons import hit_limit

# Past this much memory, the conversations that have waited longest for a call are closed.
MAX_OPEN_BYTES = 128 << 20
# Tells the digest of a whole prompt from that of a reply.
_PROMPT = b"?"

# A prompt's first question is mostly among this many of its entries.
_OPENING_ENTRIES = 6
_NO_QUESTION = b"no question"

_UNSEEN_CONTEXT = "a call follows turns that the server holds and the log lacks"
# About what Python spends on a row and its index entries, and on one token's text.
_ROW_BYTES = 1024
_TOKEN_TEXT_BYTES = 48

_encode = msgspec.json.Encoder(order="deterministic", enc_hook=str).encode


class Source(NamedTuple):
    """Where a call was logged, if that is more than a line of its run's file."""

    path: str
    # The trace of a tracing tool. Its own calls are tried first, and need only share a prompt.
    scope: str | None = None
    # What sets the call apart wherever its file lies. It takes the place of the path and line in a trace's id.
    name: object = None


class _ReplyEnd(msgspec.Struct):
    """What a call that follows a reply on the server needs to know of it."""

    # How many messages at the start of its path were its call's own instructions.
    instructions: int
    opening: str
    digest: bytes


class LinkedCalls:
    """The calls of one conversation, gathered into one trace."""

    def __init__(self, trace_id: str, path: str, line: int, opening: list[Message]) -> None:
        """Begins a conversation whose first call lies at `path` and `line`, and has the context `opening`."""
        self.path, self.line = path, line
        self.task_key, self._task = opening_task(opening, {})
        self._tree = Tree()
        self.trace = Trace(trace_id=trace_id, messages=self._tree.messages, log_kind=LogKind.REQUESTS)
        self._errors: list[str] = []
        self._answered = False
        self._grouping = NO_GROUPING
        self._ends: dict[int, _ReplyEnd] = {}
        # About how many bytes it holds.
        self.size = 2 * _ROW_BYTES + len(self._task)

    def add(
        self, below: int | None, context: list[Message], exchange: Exchange, endings: list[bytes], is_whole: bool
    ) -> list[int]:
        """Adds a call, and returns the node at which each of its replies ends.

        `context` goes on from the node `below`. `is_whole` says whether that is all that the model saw.
        """
        tree, trace, call = self._tree, self.trace, exchange.call
        known = len(tree.messages)
        # The model sees the tools first, so other tools make another branch from the root.
        if below is None:
            context[0].tools = exchange.tools
        start, nodes = tree.context_at(below), []
        for reply in exchange.replies:
            tree.rewind(start)
            tree.add(context)
            node = tree.reply(reply.rows, reply.prompt_ids, reply.completion_ids)
            tree.keep_routing(reply.routing)
            call.node = node if call.node is None else call.node
            nodes.append(len(tree.messages) - 1)
        if exchange.error:
            tree.rewind(start)
            tree.add(context)
            self._errors.append(exchange.error)
        else:
            self._answered = True
            trace.truncated, trace.stop_condition = hit_limit(call.finish_reason), call.finish_reason
        # The tree has its own copies, so this call's history need not stay in memory.
        tree.rewind(None)
        # A `step` that goes up within a conversation counts its turns, so the first value stays.
        self._grouping = self._grouping.or_else(exchange.grouping)
        opening = _opening_digest(exchange)
        for node, digest in zip(nodes, endings, strict=True):
            self._ends[node] = _ReplyEnd(len(exchange.instructions), opening, digest)
        trace.calls += [call, *exchange.side_calls]
        trace.model = trace.model or call.model
        trace.logged_id = exchange.session or exchange.record_id or exchange.response_id or trace.logged_id
        if exchange.reward is not None:
            trace.reward, trace.rewards = main_reward({"reward": exchange.reward})
        if not is_whole:
            trace.dropped = _UNSEEN_CONTEXT
        self.size += _ROW_BYTES + len(call.extra or "") + sum(map(_bytes_held, tree.messages[known:]))
        return nodes

    def supersede(self, node: int) -> None:
        """Keeps a reply from being trained, because a later reply that was prefilled with it holds its text again."""
        self._tree.messages[node].incomplete = Incomplete.CONTINUED

    def digest_to_resume(self, reply: int, exchange: Exchange) -> bytes | None:
        """Returns the digest at a reply, if a call that follows it on the server can go on from its node.

        It cannot if it has other instructions or tools, or has token ids, which must be checked along the whole path.
        """
        end = self._ends[reply]
        has_ids = any(each.completion_ids is not None for each in exchange.replies)
        return end.digest if end.opening == _opening_digest(exchange) and not has_ids else None

    def history(self, reply: int) -> list[Message]:
        """Returns what a server puts before a call that follows this reply: its path without the instructions."""
        path = messages_of(self._tree.context_at(reply))[self._ends[reply].instructions :]
        return [replace(message, tools=None, arrays=None, sampled=False) for message in path]

    def episode(self, run: Run) -> Episode:
        """Returns the finished conversation as an episode with one trace."""
        trace = self.trace
        trace.ok = self._answered
        hoist_tools(trace, trace.messages[0].tools)
        episode = Episode(
            run_id=run.run_id,
            episode_id=trace.trace_id,
            task_key=self.task_key,
            task=self._task,
            ok=trace.ok,
            errors=f"[{','.join(self._errors)}]" if self._errors else None,
            path=self.path,
            line=self.line,
            traces=[trace],
        )
        self._grouping.apply(episode)
        return episode


class OpenConversations:
    """The conversations of a run that a later call may still continue. `store` gets each as it is closed."""

    def __init__(self, run: Run, store: Callable[[Episode], None]) -> None:
        self._run, self._store = run, store
        # From the least to the most recently used, each with the keys under which it can be found.
        self._open: OrderedDict[LinkedCalls, list[Hashable]] = OrderedDict()
        # A key leads to conversations, oldest first, and in each to a reply. Rollouts of one prompt can share keys.
        self._found_by: dict[Hashable, dict[LinkedCalls, int]] = {}
        # The same, for the replies that no call has continued yet.
        self._waiting: dict[Hashable, dict[LinkedCalls, int]] = {}
        self._size = 0

    def add(self, exchange: Exchange, line: int, source: Source | None = None) -> LinkedCalls | None:
        """Adds a call to its conversation and returns that, or None if this very response has been added before."""
        path, scope, name = source or (self._run.path, None, None)
        followed, node = self._find(("response", exchange.follows)) if exchange.follows else (None, 0)
        below, context, prefixes = _context_of(exchange, followed, node)
        endings = [ending_of(prefixes[-1], reply.rows) for reply in exchange.replies]
        if exchange.prefill:
            prefixes += prefixes_of([exchange.prefill], prefixes[-1])
        # Two loggers of one call differ in their own times. Mock servers give every response one id.
        fingerprint = ("call", exchange.response_id, exchange.created, exchange.session, *endings)
        if exchange.response_id and endings and fingerprint in self._found_by:
            return None

        if followed:
            conversation: LinkedCalls | None = followed
        elif exchange.session:
            conversation = self._find(("session", exchange.session))[0]
        elif not scope:
            conversation = self._find_continued(prefixes, bool(endings))
        else:
            conversation = (
                self._find_outgrown(scope, prefixes[-1], exchange.call)
                or self._find_in_scope(scope, prefixes)
                or self._find_continued(prefixes, bool(endings))
            )
        if conversation is None:
            # The id comes from the first call alone, so that it stays as the log grows.
            place = [name] if name else [path, line]
            conversation = LinkedCalls(stable_id(*place, endings or prefixes[-1:]), path, line, context)
        else:
            self._size -= conversation.size
            if exchange.prefill and conversation in self._found_by.get(prefixes[-1], ()):
                conversation.supersede(self._found_by[prefixes[-1]][conversation])
        nodes = conversation.add(below, context, exchange, endings, is_whole=bool(followed or not exchange.follows))
        self._size += conversation.size
        self._open.setdefault(conversation, [])
        self._open.move_to_end(conversation)

        # Note every way in which a later call may find this one.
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
        """Adds the call of a record that holds one, or counts the record as skipped."""
        if exchange is None:
            record.skip("a call that is not to a chat model")
        elif self.add(exchange, record.line, source):
            self._run.model = exchange.call.model
            sink.run(self._run)
        else:
            record.skip("another record holds the same response")

    def close_idle(self) -> None:
        """Closes the conversations that have waited longest, until the rest fit in `MAX_OPEN_BYTES`.

        The last one used stays open however large it is, since a call that follows it may not repeat it.
        """
        while self._size > MAX_OPEN_BYTES and len(self._open) > 1:
            self._close(next(iter(self._open)))

    def close_all(self) -> None:
        """Closes every conversation, in the order of their first calls in the log."""
        ordered = deque(sorted(self._open, key=attrgetter("path", "line")))
        self._open, self._found_by, self._waiting, self._size = OrderedDict(), {}, {}, 0
        # Each is freed as soon as it is stored.
        while ordered:
            self._store(ordered.popleft().episode(self._run))

    def _find(self, key: Hashable) -> tuple[LinkedCalls | None, int]:
        """Returns the newest conversation that has this key, and the node of the reply that the key names."""
        found = self._found_by.get(key)
        return next(reversed(found.items())) if found else (None, 0)

    def _find_outgrown(self, scope: str, prompt: bytes, call: Call) -> LinkedCalls | None:
        """Returns the conversation of a tracing tool's trace that called a tool on the same prompt, with fewer tokens.

        The call is then no retry. It goes on that conversation, by turns that its span left out.
        """
        conversation, _ = self._find((scope, prompt + _PROMPT))
        if conversation is None or (earlier := conversation.trace.calls[-1]).node is None:
            return None
        called_tool = conversation.trace.messages[earlier.node].tool_calls
        return conversation if called_tool and has_grown(earlier, call) else None

    def _find_in_scope(self, scope: str, prefixes: list[bytes]) -> LinkedCalls | None:
        """Returns the conversation of a tracing tool's trace that shares the longest prefix with a call's context."""
        for prefix in reversed(prefixes):
            # Some agents send a reply back in other words, so a longer prompt also continues a shorter one.
            keys = (prefix,) if prefix is prefixes[-1] else (prefix, prefix + _PROMPT)
            for key in keys:
                if (scope, key) in self._found_by:
                    conversation = self._find((scope, key))[0]
                    _forget(self._waiting, prefix, conversation)
                    return conversation
        return None

    def _find_continued(self, prefixes: list[bytes], answered: bool) -> LinkedCalls | None:
        """Returns the conversation with the latest reply that a call's context repeats.

        Among rollouts that are alike so far, each gets one continuation. A call that failed does not use it up.
        """
        for prefix in reversed(prefixes):
            if prefix in self._waiting:
                conversation = next(iter(self._waiting[prefix]))
                if answered:
                    _forget(self._waiting, prefix, conversation)
                return conversation
            if prefix in self._found_by:
                return self._find(prefix)[0]
        return None

    def _index(self, key: Hashable, conversation: LinkedCalls, node: int) -> None:
        self._found_by.setdefault(key, {})[conversation] = node
        self._open[conversation].append(key)

    def _close(self, conversation: LinkedCalls) -> None:
        """Stores a conversation, and removes it from the indexes."""
        for key in self._open.pop(conversation):
            _forget(self._found_by, key, conversation)
            if key in self._waiting:
                _forget(self._waiting, key, conversation)
        self._size -= conversation.size
        self._store(conversation.episode(self._run))


def links_of(envelope: Envelope) -> Links:
    """Returns keys that any two calls share if `OpenConversations.add` may find one by the other.

    They cost far less than reading the call. A context that repeats a reply also repeats the first question ahead of
    it, so that question stands for all the digests.
    """
    request, response = envelope.request, envelope.response
    names = [f"session {session}".encode()] if (session := session_of(envelope)) else []
    if follows := followed_id(request):
        names.append(f"response {follows}".encode())
    question, is_after_reply = _first_question(request, response)
    offers = [question, *names]
    if (response_id := response.get("id")) is not None:
        offers.append(f"response {provider_id(str(response_id))}".encode())
    # A reply ahead of the first question may be that of a call with no question at all.
    return Links(offers, names or ([question, _NO_QUESTION] if is_after_reply else [question]))


def _first_question(request: dict[str, Any], response: dict[str, Any]) -> tuple[bytes, bool]:
    """Returns a digest of the user's first turns, up to their reply, and whether a reply stands ahead of them.

    Instructions do not count, since a call that follows another on the server may change them.
    """
    long = [
        key for key in ("messages", "input") if type(turns := request.get(key)) is list and turns[_OPENING_ENTRIES:]
    ]
    start = request | {key: request[key][:_OPENING_ENTRIES] for key in long}
    for logged in [start, request] if long else [request]:
        prompt, digest, is_after_reply = read_prompt(logged), b"", False
        for message in (*(stored_instructions(request, response) or ()), *prompt.messages):
            if message.role == "assistant":
                if digest:
                    return digest, is_after_reply
                is_after_reply = True
            elif message.role == "user" and (message.content or message.parts):
                digest = _digest_after(digest, message)
    return digest or _NO_QUESTION, is_after_reply


def _context_of(
    exchange: Exchange, followed: LinkedCalls | None, node: int
) -> tuple[int | None, list[Message], list[bytes]]:
    """Returns the node that a call's context goes on from, the messages after that node, and the digest at each.

    A call that follows a reply on the server costs only what it adds, unless it changes what comes first.
    """
    if followed and (digest := followed.digest_to_resume(node, exchange)):
        return node, exchange.messages, [digest, *prefixes_of(exchange.messages, digest)]
    earlier = followed.history(node) if followed else []
    context = [*exchange.instructions, *earlier, *exchange.messages] or [Message(role="user")]
    return None, context, list(prefixes_of(context))


def _forget(index: dict[Hashable, dict[LinkedCalls, int]], key: Hashable, conversation: LinkedCalls | None) -> None:
    """Removes a conversation from under one key of an index."""
    if conversation and (found := index.get(key)):
        found.pop(conversation, None)
        if not found:
            del index[key]


def prefixes_of(context: Iterable[Message], digest: bytes = b"") -> Iterator[bytes]:
    """Yields the digest at each message of a context that goes on from `digest`."""
    for message in context:
        yield (digest := _digest_after(digest, message))


def ending_of(prefix: bytes, rows: Iterable[Message]) -> bytes:
    """Returns the digest at the last row of a reply that follows `prefix`."""
    return reduce(_digest_after, rows, prefix)


def _digest_after(prefix: bytes, message: Message) -> bytes:
    """Returns the digest at a message. Trace ids derive from it, so any change here changes the ids that users hold."""
    text, parts = message.content or "", message.parts
    # Clients drop reasoning and respell arguments when they send a reply back, so the digest ignores both.
    if message.role == "assistant":
        text, parts = text.rpartition("</think>")[2].strip(), None
    calls = list(map(_decoded_call, message.tool_calls)) if message.tool_calls else ()
    return xxhash.xxh3_128_digest(prefix + _encode((message.role, text, parts, calls)))


def _decoded_call(call: ToolCall) -> object:
    try:
        return call.id, call.name, loads(call.arguments)
    except ValueError:
        return call.id, call.name, call.arguments


def _opening_digest(exchange: Exchange) -> str:
    """Returns a digest of what the model saw ahead of the conversation: its instructions and tools."""
    instructions = [(identity(message), message.gap) for message in exchange.instructions]
    return xxhash.xxh3_128_hexdigest(_encode(instructions) + (exchange.tools or "").encode())


def _bytes_held(message: Message) -> int:
    """Estimates the memory that a row takes."""
    size = _ROW_BYTES
    for text in (message.content, message.parts, message.reasoning, message.tools, message.extra):
        if text:
            size += len(text)
    for call in message.tool_calls or ():
        size += len(call.arguments)
    # Only a reply has arrays.
    if message.role != "assistant":
        return size
    size += _TOKEN_TEXT_BYTES * len(message.token_bytes or ())
    ragged = (*(message.top_logprobs or ()), *(message.sampling_mask or ()))
    for array in (message.token_ids, message.mask, message.logprobs, *ragged):
        if array is not None:
            size += array.nbytes
    for stored in (message.routed_experts, *(message.arrays or ())):
        if stored:
            size += len(stored.data)
    return size

"""The calls of one conversation, gathered into one trace."""

from copy import copy
from typing import NamedTuple

import xxhash

from tracemill.adapters.calls.call_log.exchange import Exchange
from tracemill.adapters.metadata import NO_GROUPING, main_reward, opening_task
from tracemill.adapters.tree import Tree, hoist_tools, identity
from tracemill.folder.schema.tables import Episode, Message, Run, Trace
from tracemill.model import incomplete
from tracemill.providers.stop_reasons import hit_limit

_UNSEEN_CONTEXT = "a call follows turns that the server holds and the log lacks"
# About what Python spends on a row and its index entries, and on one token's text.
_ROW_BYTES = 1024
_TOKEN_TEXT_BYTES = 48


class _End(NamedTuple):
    """What a call that follows a reply on the server needs to know of it."""

    # How many messages at the start of its path were its call's own instructions.
    instructions: int
    opening: str
    digest: bytes


class Conversation:
    def __init__(self, trace_id: str, path: str, line: int, opening: list[Message]) -> None:
        """The id comes from the first call alone, so that it stays as the log grows."""
        self.path, self.line = path, line
        self.task_key, self._task = opening_task(opening, {})
        self._tree = Tree()
        self.trace = Trace(trace_id=trace_id, messages=self._tree.messages)
        self._errors: list[str] = []
        self._answered = False
        self._grouping = NO_GROUPING
        self._ends: dict[int, _End] = {}
        # About how many bytes it holds.
        self.size = 2 * _ROW_BYTES + len(self._task)

    def add(
        self, below: int | None, context: list[Message], exchange: Exchange, endings: list[bytes], whole: bool
    ) -> list[int]:
        """Give the node at which each reply ends.

        `context` goes on from the node `below`. `whole` says whether that is all that the model saw.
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
        opening = _opening(exchange)
        for node, digest in zip(nodes, endings, strict=True):
            self._ends[node] = _End(len(exchange.instructions), opening, digest)
        trace.calls += [call, *exchange.side_calls]
        trace.model = trace.model or call.model
        trace.logged_id = exchange.session or exchange.record_id or exchange.response_id or trace.logged_id
        if exchange.reward is not None:
            trace.reward, trace.rewards = main_reward({"reward": exchange.reward})
        if not whole:
            trace.dropped = _UNSEEN_CONTEXT
        self.size += _ROW_BYTES + len(call.extra or "") + sum(map(_size, tree.messages[known:]))
        return nodes

    def supersede(self, node: int) -> None:
        """The reply that continues this one holds its text again."""
        self._tree.messages[node].incomplete = incomplete.CONTINUED

    def digest_to_resume(self, reply: int, exchange: Exchange) -> bytes | None:
        """That of the path to a reply, if a call that follows it saw this very path. Token ids need checking."""
        end, has_ids = self._ends[reply], any(each.completion_ids is not None for each in exchange.replies)
        return end.digest if end.opening == _opening(exchange) and not has_ids else None

    def history(self, reply: int) -> list[Message]:
        """What a server puts before a call that follows this reply: its whole path but for the instructions."""
        path: list[Message] = []
        node: int | None = reply
        while node is not None:
            path.append(message := copy(self._tree.messages[node]))
            message.tools, message.arrays, message.sampled, node = None, None, False, message.parent
        return path[::-1][self._ends[reply].instructions :]

    def episode(self, run: Run) -> Episode:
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


def _opening(exchange: Exchange) -> str:
    """Stands for what the model saw ahead of the conversation."""
    instructions = [(identity(message), message.gap) for message in exchange.instructions]
    return xxhash.xxh3_128_hexdigest(repr((instructions, exchange.tools)).encode())


def _size(message: Message) -> int:
    texts = (message.content, message.parts, message.reasoning, message.tools, message.extra)
    arrays = (message.token_ids, message.mask, message.logprobs)
    return (
        _ROW_BYTES
        + sum(len(text) for text in texts if text)
        + sum(len(call.arguments) for call in message.tool_calls or ())
        + sum(array.nbytes for array in arrays if array is not None)
        + sum(len(array.data) for array in message.arrays or ())
        + _TOKEN_TEXT_BYTES * len(message.token_bytes or ())
    )

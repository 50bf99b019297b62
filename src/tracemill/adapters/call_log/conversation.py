"""The calls of one conversation, gathered into one trace."""

from copy import copy

from tracemill.adapters.call_log.exchange import Exchange
from tracemill.adapters.kit.groups import NO_GROUPING, Grouping
from tracemill.adapters.kit.message_tree import MessageTree, hoist_tools
from tracemill.adapters.kit.opening_prompt import opening_task
from tracemill.adapters.kit.scores import main_reward
from tracemill.adapters.kit.stop_reasons import hit_limit
from tracemill.schema import incomplete
from tracemill.schema.ids import stable_id
from tracemill.schema.tables import Episode, Message, Run, Trace

_UNSEEN_CONTEXT = "a call follows turns that the server holds and the log lacks"
# About what Python spends on a row and its index entries, and on one token's text.
_ROW_BYTES = 1024
_TOKEN_TEXT_BYTES = 48


class Conversation:
    def __init__(self, line: int, opening: list[Message], first_digests: list[bytes]) -> None:
        self.line = line
        self._first_digests = first_digests
        self._task_key, self._task = opening_task(opening, {})
        self._tree = MessageTree()
        self._trace = Trace(trace_id="", messages=self._tree.messages)
        self._errors: list[str] = []
        self._answered = False
        self._grouping = NO_GROUPING
        # For each reply, how many messages at the start of its path were its call's own instructions.
        self._instructions: dict[int, int] = {}
        # About how many bytes it holds.
        self.size = 2 * _ROW_BYTES + len(self._task)

    def add(self, context: list[Message], exchange: Exchange, whole: bool) -> list[int]:
        """Give the node at which each reply ends. `whole` says whether `context` is all that the model saw."""
        tree, trace, call = self._tree, self._trace, exchange.call
        known = len(tree.messages)
        # The model sees the tools first, so other tools make another branch from the root.
        context[0].tools = exchange.tools
        nodes = []
        for reply in exchange.replies:
            node = tree.add_reply(context, reply.rows, reply.prompt_ids, reply.completion_ids)
            call.node = node if call.node is None else call.node
            nodes.append(len(tree.messages) - 1)
        if exchange.error:
            tree.add_context(context)
            self._errors.append(exchange.error)
        else:
            self._answered = True
            trace.truncated, trace.stop_condition = hit_limit(call.finish_reason), call.finish_reason
        # A `step` that goes up within a conversation counts its turns, so the first value stays.
        self._grouping = Grouping(
            *(b if a is None else a for a, b in zip(self._grouping, exchange.grouping, strict=True))
        )
        self._instructions |= dict.fromkeys(nodes, len(exchange.instructions))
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

    def history(self, reply: int) -> list[Message]:
        """What a server puts before a call that follows this reply: its whole path but for the instructions."""
        path: list[Message] = []
        node: int | None = reply
        while node is not None:
            path.append(message := copy(self._tree.messages[node]))
            message.tools, message.arrays, message.sampled, node = None, None, False, message.parent
        return path[::-1][self._instructions[reply] :]

    def episode(self, run: Run) -> Episode:
        trace = self._trace
        # From the first call alone, so that it stays as the log grows.
        trace.trace_id = stable_id(run.path, self.line, self._first_digests)
        trace.ok = self._answered
        hoist_tools(trace, trace.messages[0].tools)
        episode = Episode(
            run_id=run.run_id,
            episode_id=trace.trace_id,
            task_key=self._task_key,
            task=self._task,
            ok=trace.ok,
            errors=f"[{','.join(self._errors)}]" if self._errors else None,
            path=run.path,
            line=self.line,
            traces=[trace],
        )
        self._grouping.apply(episode)
        return episode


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

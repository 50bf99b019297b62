"""Makes rows of `sft` and `rl` from whole columns, for the commonest traces: single chains of messages.

This is a quick path. Each maker takes a mask of traces. It returns a mask of those that it could do, and for each of
them the one row that `text.sft` or `rl.rl` would give.
"""

from collections.abc import Iterable
from functools import cached_property
from itertools import chain, compress, repeat
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.folder.schema.arrow import Nesting, bits, flags, table_of, to_column
from tracemill.folder.schema.columns import JSON_LIST
from tracemill.folder.schema.views import Rl, Sft
from tracemill.folder.trees import TraceBatch, messages_from, tool_calls_of
from tracemill.model.message import Message
from tracemill.model.tool import tools_by_name
from tracemill.views.edits.supply import with_tools_of_calls
from tracemill.views.output import estimated_tokens
from tracemill.views.rl import STREAMS
from tracemill.views.trainer_json import CallDict, call_dict, holds_media, message_json, tools_json, with_exact_numbers
from tracemill.views.view_input import Plan, ShardContext

_RARER_STREAMS = ("advantages", "routed_experts", "sampling_mask", "top_logprobs")


class _PlainJson(msgspec.Struct, omit_defaults=True, gc=False):
    """The keys that `message_json` writes for a message with no parts. A Struct encodes without a dict."""

    role: str
    content: str
    reasoning_content: str | None = None
    tool_calls: list[CallDict] | None = None
    tool_call_id: str | None = None
    name: str | None = None


class Chains:
    """A batch of traces, with what the makers need to know of it. Indexing gives a column of its messages.

    An argument named `traces` or `messages` is a mask of those.
    """

    def __init__(self, batch: TraceBatch, plan: Plan, context: ShardContext) -> None:
        self.batch, self.plan, self.context = batch, plan, context
        # Which trace each message belongs to.
        self.of_trace = Nesting(batch.traces["nodes"].to_numpy())
        self.has_replies = batch.traces["replies"].to_numpy() > 0

    def __getitem__(self, name: str) -> pa.Array:
        return self.batch.column(name)

    def with_any(self, messages: np.ndarray) -> np.ndarray:
        """Marks the traces that have any of these messages."""
        return self.of_trace.total(messages) > 0

    def holding(self, *columns: str) -> np.ndarray:
        """Marks the traces in which some message has a value in one of these columns."""
        return self.with_any(np.any([flags(self[name].is_valid()) for name in columns], axis=0))

    def with_faults(self, kinds: Iterable[str]) -> np.ndarray:
        """Marks the traces that have a call of one of these kinds."""
        found = flags(pc.is_in(self["faults"].flatten(), pa.array(sorted(kinds), pa.string())))
        return self.with_any(Nesting.of(self["faults"]).total(found))

    def with_media(self) -> np.ndarray:
        """Marks the traces that have an image or another attachment."""
        found = np.zeros(len(self.sampled), bool)
        found[[at for at, message in self.with_parts.items() if holds_media(message.parts)]] = True
        return self.with_any(found)

    def inherited(self, traces: np.ndarray, *names: str) -> dict[str, pa.Array]:
        """Returns the columns that rows copy from their traces: those that every row has, and the named ones."""
        columns = self.batch.traces.select(["trace_id", "run_id", "reward", *names]).filter(traces)
        own = {name: columns[name].combine_chunks() for name in columns.column_names}
        return own | {"branch": pa.array(np.zeros(len(columns), np.int32))}

    @cached_property
    def sampled(self) -> np.ndarray:
        return flags(self["sampled"])

    @cached_property
    def is_chain(self) -> np.ndarray:
        """A mask of the traces that have a reply, no fork and nothing withdrawn."""
        forks = self["parent"].fill_null(-1).to_numpy() != self.of_trace.place - 1
        return np.asarray(self.has_replies & ~self.with_any(forks | flags(self["withdrawn"])))

    @cached_property
    def of_message(self) -> Nesting:
        """Which message each token belongs to."""
        return Nesting.of(self["mask"])

    @cached_property
    def mask(self) -> np.ndarray:
        """A mask of the tokens that were sampled."""
        return flags(self["mask"].flatten())

    @cached_property
    def sampled_tokens(self) -> np.ndarray:
        """The number of sampled tokens in each message."""
        return self.of_message.total(self.mask)

    @cached_property
    def has_prompt_tokens(self) -> np.ndarray:
        """A mask of the traces whose first token was not sampled, which shows that their prompt was recorded."""
        tokens_of_trace = Nesting(self.of_trace.total(self.of_message.sizes))
        found = tokens_of_trace.sizes > 0
        found[found] = ~self.mask[tokens_of_trace.starts[found]]
        return found

    @cached_property
    def reasoning(self) -> pa.Array:
        """The column `reasoning` without the summaries that views hide."""
        if self.context.options.train_summaries or not self["summarised"].true_count:
            return self["reasoning"]
        return pc.if_else(flags(self["summarised"]), None, self["reasoning"])

    @cached_property
    def with_parts(self) -> dict[int, Message]:
        """The messages that have parts, by their place in the batch."""
        marked = flags(self["parts"].is_valid())
        if not marked.any():
            return {}
        messages = messages_from(lambda name: (self.reasoning if name == "reasoning" else self[name]).filter(marked))
        return dict(zip(np.flatnonzero(marked).tolist(), messages, strict=True))

    @cached_property
    def calls(self) -> list[list[CallDict] | None]:
        """The calls of each message, with their arguments parsed."""
        if not len(self["tool_calls"].values):
            return [None] * len(self.sampled)
        return [list(map(call_dict, calls)) if calls else None for calls in tool_calls_of(self["tool_calls"])]

    def texts(self, messages: np.ndarray) -> pa.Array:
        """Returns the JSON of these messages. Only those with parts go through `message_json`."""
        if not messages.any():
            return pa.array([], pa.string())

        def optional(column: pa.Array) -> Iterable[str | None]:
            if column.null_count == len(column):
                return repeat(None)
            return [text or None for text in column.filter(messages).to_pylist()]

        roles = self["role"].filter(messages).dictionary_encode()
        written: Iterable[Any] = map(
            _PlainJson,
            map(roles.dictionary.to_pylist().__getitem__, roles.indices.to_numpy().tolist()),
            self["content"].filter(messages).fill_null("").to_pylist(),
            optional(self.reasoning),
            [calls and with_exact_numbers(calls) for calls in compress(self.calls, messages.tolist())],
            optional(self["tool_call_id"]),
            optional(self["name"]),
        )
        if self.with_parts:
            others = map(self.with_parts.get, np.flatnonzero(messages).tolist())
            written = (
                msgspec.Raw(message_json(other)) if other else plain
                for other, plain in zip(others, written, strict=True)
            )
        return _encoded(written)

    def tools(self, traces: np.ndarray) -> list[list[str] | None]:
        """Returns the tools of these traces as JSON, with those that are inferred from their calls."""
        logged = self.batch.traces["tools"].filter(traces).to_pylist()
        if not (self.context.options.adds_tools and len(self["tool_calls"].values)):
            return list(map(tools_json, logged))
        found = []
        starts, ends = self.of_trace.starts[traces].tolist(), self.of_trace.offsets[1:][traces].tolist()
        for tools, start, end in zip(logged, starts, ends, strict=True):
            if calls := list(chain.from_iterable(filter(None, self.calls[start:end]))):
                missing = {call["function"]["name"] for call in calls} - tools_by_name(tools).keys()
                tools = with_tools_of_calls(tools, missing, calls)
            found.append(tools_json(tools))
        return found

    def reply_tokens(self, traces: np.ndarray) -> np.ndarray:
        """Returns the estimated tokens in the replies of each of these traces, and 0 for the others."""
        replies = self.sampled & traces[self.of_trace.owner]
        return estimated_tokens(self.texts(replies), Nesting(self.of_trace.total(replies)))


def _encoded(values: Iterable[Any]) -> pa.Array:
    """Returns the JSON of each value. They are encoded straight into the array's buffer."""
    encode_into, data, offsets = msgspec.json.Encoder().encode_into, bytearray(), [0]
    for value in values:
        encode_into(value, data, -1)
        offsets.append(len(data))
    ends = pa.array(offsets, pa.int32()).buffers()[1]
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, [None, ends, pa.py_buffer(data)])


def sft(chains: Chains, wanted: np.ndarray) -> tuple[np.ndarray, pa.Table]:
    """Makes the rows of the chains that give one row of `sft` and need no edit but inferred tools."""
    options, of_trace, sampled = chains.context.options, chains.of_trace, chains.sampled
    owner, replies = of_trace.owner, of_trace.total(sampled)
    replies_before_trace = np.cumsum(replies) - replies
    earlier_replies = np.cumsum(sampled) - sampled - replies_before_trace[owner]
    in_prompt = (earlier_replies == 0) & ~sampled
    in_completion = ~in_prompt & (earlier_replies < replies[owner])
    splits_row = in_completion & ~sampled & flags(pc.equal(chains["role"], "assistant"))

    made = wanted & chains.is_chain & chains.with_any(in_prompt) & ~chains.with_any(splits_row)
    made &= ~chains.holding("tools") & ~chains.with_media()
    if tokens := chains.context.ruler.turn_tokens:
        made &= ~chains.holding("tool_calls")
        for name in ("content", "reasoning"):
            made &= ~chains.with_any(flags(pc.match_substring_regex(chains[name], tokens.pattern)))
    if not options.train_incomplete:
        made &= ~chains.holding("incomplete")
    # A malformed call is no example for an inferred tool, even where it is not masked.
    made &= ~chains.with_faults({"malformed", *options.masked_kinds})

    def listed(messages: np.ndarray, items: pa.Array) -> pa.Array:
        """Returns one list for each row, from one item for each of these messages."""
        return Nesting(of_trace.total(messages)[made]).lists(items)

    in_prompt, in_completion, trained = (marks & made[owner] for marks in (in_prompt, in_completion, sampled))
    columns = chains.inherited(made) | {
        "nodes": listed(trained, pa.array(of_trace.place[trained], pa.int32())),
        "prompt": listed(in_prompt, chains.texts(in_prompt)).cast(JSON_LIST),
        "completion": listed(in_completion, chains.texts(in_completion)).cast(JSON_LIST),
    }
    if any(tools := chains.tools(made)):
        columns["tools"] = to_column(tools, JSON_LIST)
    columns["num_tokens"] = _recorded_lengths(chains, made, in_prompt | in_completion, columns["trace_id"])
    return made, table_of(Sft, columns)


def _recorded_lengths(chains: Chains, traces: np.ndarray, shown: np.ndarray, trace_ids: pa.Array) -> pa.Array:
    """Returns what `ViewInput.recorded_length` would for the `shown` messages of each of these traces."""
    of_trace, tokens = chains.of_trace, chains.of_message.sizes
    last_nodes = of_trace.total(shown)[traces] - 1
    has_ids = (tokens[of_trace.starts[traces] + last_nodes] > 0) & chains.has_prompt_tokens[traces]
    lengths = pa.array(of_trace.total(tokens * shown)[traces], mask=~has_ids)
    if has_ids.all() or not (by_call := chains.context.call_lengths):
        return lengths
    usage = map(by_call.get, zip(trace_ids.to_pylist(), last_nodes.tolist(), strict=True))
    return pc.coalesce(lengths, pa.array(list(usage), pa.int64()))


def rl(chains: Chains, wanted: np.ndarray) -> tuple[np.ndarray, pa.Table]:
    """Makes the rows of the chains whose only arrays are ids, a mask and perhaps logprobs, all of the right length."""
    of_trace, tokens, sampled = chains.of_trace, chains.of_message.sizes, chains.sampled_tokens
    logprobs = Nesting.of(chains["logprobs"]).sizes
    has_logprobs = chains.with_any(logprobs)
    names = chains["arrays.list.element.name"]
    is_stream = flags(pc.match_substring_regex(names.flatten().field("name"), STREAMS))
    irregular = (
        (Nesting.of(chains["token_ids"]).sizes != tokens)
        | ((sampled > 0) & ~chains.sampled)
        | ((logprobs != sampled) & has_logprobs[of_trace.owner])
        | (Nesting.of(names).total(is_stream) > 0)
    )
    made = wanted & chains.is_chain & chains.with_any(sampled) & chains.has_prompt_tokens & ~chains.with_any(irregular)
    made &= ~chains.holding(*_RARER_STREAMS) & (chains.context.options.advantage != "recorded")

    def joined(name: str) -> pa.Array:
        """Returns a column's values for all the rows, end to end."""
        return (chains[name] if made.all() else chains[name].filter(made[of_trace.owner])).flatten()

    of_row, has_logprobs = Nesting(of_trace.total(tokens)[made]), has_logprobs[made]
    mask = chains.mask if made.all() else flags(joined("mask"))
    places = mask if has_logprobs.all() else mask[np.repeat(has_logprobs, of_row.sizes)]
    aligned = np.zeros(len(places), np.float32)
    aligned[places] = joined("logprobs").to_numpy()
    columns = chains.inherited(made, "group_id", "step", "task_key", "truncated", "temperature", "phase", "model") | {
        "advantage": pa.array(chains.plan.column("advantage")[chains.batch.span], pa.float64()).filter(made),
        "num_tokens": pa.array(of_row.sizes),
        "input_ids": of_row.lists(joined("token_ids")),
        "loss_mask": of_row.lists(bits(mask)),
        "logprobs": Nesting(of_row.sizes * has_logprobs).lists(pa.array(aligned), ~has_logprobs),
    }
    return made, table_of(Rl, columns)

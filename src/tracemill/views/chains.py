"""The commonest traces, single chains of messages, as rows of `sft` and `rl`, made many at a time.

Each maker takes a mask of traces. It gives a mask of those that it could do, and the one row that the view's maker of
rows would give each.
"""

from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from operator import itemgetter

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.folder.schema.arrow import Nesting, bits, flags, table_of, to_column
from tracemill.folder.schema.columns import JSON_LIST
from tracemill.folder.schema.views import Rl, Sft
from tracemill.folder.trees import Node, TraceBatch
from tracemill.views.edits.supply import completed_tools
from tracemill.views.output import estimated_tokens
from tracemill.views.rl import STREAMS
from tracemill.views.trainer_json import holds_media, message_json, tools_json
from tracemill.views.view_input import Plan, ShardContext

_RARER_STREAMS = ("advantages", "routed_experts", "sampling_mask", "top_logprobs")


class _Text(msgspec.Struct, omit_defaults=True, gc=False):
    role: str
    content: str
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    name: str | None = None


class Chains:
    """What the makers need to know of a batch. A mask is of its traces, or else of its messages."""

    def __init__(self, batch: TraceBatch, plan: Plan, context: ShardContext) -> None:
        self.batch, self.plan, self.context = batch, plan, context
        self.of_trace = Nesting(batch.traces["nodes"].to_numpy())
        self.has_replies = batch.traces["replies"].to_numpy() > 0

    def __getitem__(self, name: str) -> pa.Array:
        return self.batch.column(name)

    def with_any(self, messages: np.ndarray) -> np.ndarray:
        return self.of_trace.total(messages) > 0

    def holding(self, *columns: str) -> np.ndarray:
        return self.with_any(np.any([flags(self[name].is_valid()) for name in columns], axis=0))

    def inherited(self, traces: np.ndarray, *names: str) -> dict[str, pa.Array]:
        columns = self.batch.traces.select(["trace_id", "run_id", "reward", *names]).filter(traces)
        own = {name: columns[name].combine_chunks() for name in columns.column_names}
        return own | {"branch": pa.array(np.zeros(len(columns), np.int32))}

    @cached_property
    def sampled(self) -> np.ndarray:
        return flags(self["sampled"])

    @cached_property
    def is_chain(self) -> np.ndarray:
        strays = self["parent"].fill_null(-1).to_numpy() != self.of_trace.place - 1
        return np.asarray(self.has_replies & ~self.with_any(strays | flags(self["withdrawn"])))

    @cached_property
    def of_message(self) -> Nesting:
        """For the tokens."""
        return Nesting.of(self["mask"])

    @cached_property
    def mask(self) -> np.ndarray:
        return flags(self["mask"].flatten())

    @cached_property
    def sampled_tokens(self) -> np.ndarray:
        """Of each message."""
        return self.of_message.total(self.mask)

    @cached_property
    def opens_unsampled(self) -> np.ndarray:
        """Whether a trace has tokens, and so far as can be told, those of its prompt."""
        of_trace = Nesting(self.of_trace.total(self.of_message.sizes))
        found = of_trace.sizes > 0
        found[found] = ~self.mask[of_trace.starts[found]]
        return found

    @cached_property
    def reasoning(self) -> pa.Array:
        """The column as the views show it."""
        if self.context.options.train_summaries or not self["summarised"].true_count:
            return self["reasoning"]
        return pc.if_else(flags(self["summarised"]), None, self["reasoning"])

    @cached_property
    def rich(self) -> dict[int, Node]:
        """The messages that have calls or parts, by their place in the batch."""
        marked = flags(self["tool_calls"].is_valid()) | flags(self["parts"].is_valid())
        if not marked.any():
            return {}
        columns = (self.reasoning if name == "reasoning" else self[name] for name in Node.__struct_fields__)
        nodes = map(Node, *(column.filter(marked).to_pylist() for column in columns))
        return dict(zip(np.flatnonzero(marked).tolist(), nodes, strict=True))

    def with_faults(self, kinds: Iterable[str]) -> np.ndarray:
        """Returns which traces have a call of one of these kinds."""
        found = flags(pc.is_in(self["faults"].flatten(), pa.array(sorted(kinds), pa.string())))
        return self.with_any(Nesting.of(self["faults"]).total(found))

    def with_media(self) -> np.ndarray:
        found = np.zeros(len(self.sampled), bool)
        found[[at for at, node in self.rich.items() if holds_media(node.parts)]] = True
        return self.with_any(found)

    def texts(self, messages: np.ndarray) -> pa.Array:
        """As `message_json`, which only those with calls or media need."""
        if not messages.any():
            return pa.array([], pa.string())
        optional = self.reasoning, self["tool_call_id"], self["name"]
        extras = (pc.if_else(pc.equal(column, ""), None, column) for column in optional)
        columns = self["role"], self["content"].fill_null(""), *extras
        said = map(_Text, *(column.filter(messages).to_numpy(zero_copy_only=False) for column in columns))
        texts = list(map(msgspec.json.Encoder().encode, said))
        for at, place in enumerate(np.flatnonzero(messages).tolist() if self.rich else ()):
            if place in self.rich:
                texts[at] = message_json(self.rich[place]).encode()
        return pa.array(texts, pa.binary()).view(pa.string())

    def tools(self, traces: np.ndarray) -> list[str | None]:
        """Returns the tools of these traces, with those that are inferred from their calls."""
        tools: list[str | None] = self.batch.traces["tools"].filter(traces).to_pylist()
        if self.context.options.adds_tools and self.rich:
            owners = self.of_trace.owner[list(self.rich)]
            rows = np.where(traces, np.cumsum(traces) - 1, -1)[owners].tolist()
            for row, own in groupby(zip(rows, self.rich.values(), strict=True), itemgetter(0)):
                if row >= 0:
                    tools[row] = completed_tools(tools[row], None, [node for _, node in own])
        return tools

    def reply_tokens(self, traces: np.ndarray) -> np.ndarray:
        replies = self.sampled & traces[self.of_trace.owner]
        return estimated_tokens(self.texts(replies), Nesting(self.of_trace.total(replies)))


def sft(chains: Chains, wanted: np.ndarray) -> tuple[np.ndarray, pa.Table]:
    of_trace, sampled = chains.of_trace, chains.sampled
    owner, replies = of_trace.owner, of_trace.total(sampled)
    earlier = np.cumsum(sampled) - sampled - (np.cumsum(replies) - replies)[owner]
    in_prompt = (earlier == 0) & ~sampled
    in_completion = ~in_prompt & (earlier < replies[owner])
    splits_row = in_completion & ~sampled & flags(pc.equal(chains["role"], "assistant"))
    made = (
        wanted & chains.is_chain & chains.with_any(in_prompt) & ~chains.with_any(splits_row) & ~chains.holding("tools")
    )
    if not chains.context.options.train_incomplete:
        made &= ~chains.holding("incomplete")
    # A malformed call is no example for an inferred tool, even where it is not masked.
    made &= ~chains.with_faults({"malformed", *chains.context.options.masked_kinds}) & ~chains.with_media()

    def listed(messages: np.ndarray, items: pa.Array) -> pa.Array:
        return Nesting(of_trace.total(messages)[made]).lists(items)

    in_prompt, in_completion, trained = (marks & made[owner] for marks in (in_prompt, in_completion, sampled))
    columns = chains.inherited(made) | {
        "nodes": listed(trained, pa.array(of_trace.place[trained], pa.int32())),
        "prompt": listed(in_prompt, chains.texts(in_prompt)).cast(JSON_LIST),
        "completion": listed(in_completion, chains.texts(in_completion)).cast(JSON_LIST),
    }
    if any(tools := chains.tools(made)):
        columns["tools"] = to_column(list(map(tools_json, tools)), JSON_LIST)
    columns["num_tokens"] = _recorded_lengths(chains, made, in_prompt | in_completion, columns["trace_id"])
    return made, table_of(Sft, columns)


def _recorded_lengths(chains: Chains, traces: np.ndarray, shown: np.ndarray, ids: pa.Array) -> pa.Array:
    of_trace, tokens = chains.of_trace, chains.of_message.sizes
    last_nodes = of_trace.total(shown)[traces] - 1
    has_ids = (tokens[of_trace.starts[traces] + last_nodes] > 0) & chains.opens_unsampled[traces]
    lengths = pa.array(of_trace.total(tokens * shown)[traces], mask=~has_ids)
    if has_ids.all() or not (by_call := chains.context.call_lengths):
        return lengths
    usage = map(by_call.get, zip(ids.to_pylist(), last_nodes.tolist(), strict=True))
    return pc.coalesce(lengths, pa.array(list(usage), pa.int64()))


def rl(chains: Chains, wanted: np.ndarray) -> tuple[np.ndarray, pa.Table]:
    of_trace, tokens, sampled = chains.of_trace, chains.of_message.sizes, chains.sampled_tokens
    logprobs = Nesting.of(chains["logprobs"]).sizes
    has_logprobs = chains.with_any(logprobs)
    names = chains["arrays.list.element.name"]
    irregular = (
        (Nesting.of(chains["token_ids"]).sizes != tokens)
        | ((sampled > 0) & ~chains.sampled)
        | ((logprobs != sampled) & has_logprobs[of_trace.owner])
        | (Nesting.of(names).total(flags(pc.match_substring_regex(names.flatten().field("name"), STREAMS))) > 0)
    )
    made = wanted & chains.is_chain & chains.with_any(sampled) & chains.opens_unsampled & ~chains.with_any(irregular)
    made &= ~chains.holding(*_RARER_STREAMS) & (chains.context.options.advantage != "recorded")

    def joined(name: str) -> pa.Array:
        return (chains[name] if made.all() else chains[name].filter(made[of_trace.owner])).flatten()

    of_row, has_logprobs = Nesting(of_trace.total(tokens)[made]), has_logprobs[made]
    mask = chains.mask if made.all() else flags(joined("mask"))
    places = mask if has_logprobs.all() else mask[np.repeat(has_logprobs, of_row.sizes)]
    aligned = np.zeros(len(places), np.float32)
    aligned[places] = joined("logprobs").to_numpy()
    columns = chains.inherited(made, "group_id", "step", "task_key", "truncated", "temperature") | {
        "advantage": pa.array(chains.plan.column("advantage")[chains.batch.span], pa.float64()).filter(made),
        "num_tokens": pa.array(of_row.sizes),
        "input_ids": of_row.lists(joined("token_ids")),
        "loss_mask": of_row.lists(bits(mask)),
        "logprobs": Nesting(of_row.sizes * has_logprobs).lists(pa.array(aligned), ~has_logprobs),
    }
    return made, table_of(Rl, columns)

"""Completes many episodes at once, as columns. Short episodes cost several times less this way than as rows.

`complete_batch` gives the tables that `episodes.complete` and the row checks would give for the same episodes, so a
change to one needs the same change to the other.
"""

from collections import ChainMap, Counter
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.adapters.checker import check, is_notable_stop, may_fail, without_tokens
from tracemill.adapters.episodes import NOTABLE_WORDS, derived_group, fill_outcomes
from tracemill.errors import BadRecord
from tracemill.folder.schema.arrow import Columns, Nesting, checked_columns, defaults_of, flags, table_of
from tracemill.folder.schema.tables import Call, Episode, Message, Timing, Trace
from tracemill.folder.schema.working import Placement
from tracemill.model.columns import Row
from tracemill.model.fields import expect, extra_fields
from tracemill.model.jsontext import dumps_each

# The columns of `messages` that `fill_outcomes` and `check` set, and the others that they read.
_SETTLED = ("outcome", "interruption", "incomplete")
_READ = (
    *("parent", "role", "content", "parts", "reasoning", "tool_calls", "tool_call_id", "name"),
    *("sampled", "withdrawn", "gap", "unknown"),
)


class Batch(NamedTuple):
    """Many episodes as columns: for each table, a list of values under each field's name.

    A field that is left out has its default. One that needs no check may be an Arrow array of the column's type.
    `traces` must have `nodes`.
    """

    episodes: Columns
    traces: Columns
    messages: Columns
    calls: Columns = {}
    timings: Columns = {}
    # How many rows belong to each episode or trace. One number stands for all.
    traces_per_episode: Sequence[int] | np.ndarray | int = 1
    calls_per_trace: Sequence[int] | np.ndarray | int = 0
    timings_per_trace: Sequence[int] | np.ndarray | int = 0
    replaceable: bool = False


class Objects:
    """Many JSON objects, from which one key is read at a time. A key that none has costs next to nothing."""

    def __init__(self, objects: list[Any]) -> None:
        if not set(map(type, objects)) <= {dict}:
            objects = [expect(each, dict, "a field") for each in objects]
        self.all: list[dict[str, Any]] = objects
        self.keys: set[str] = set().union(*objects)

    def __getitem__(self, key: str) -> list[Any]:
        return self.get(key, None)

    def get(self, key: str, default: Any) -> list[Any]:
        """Returns each object's value for the key."""
        if key not in self.keys:
            return [default] * len(self.all)
        return list(map(dict.get, self.all, repeat(key), repeat(default)))

    def mapped(self, function: Callable[[Any], Any], key: str) -> list[Any]:
        """Returns what the function makes of each object's value for the key."""
        return list(map(function, self[key])) if key in self.keys else [function(None)] * len(self.all)

    def lists(self, key: str) -> list[list[Any]]:
        """Returns each object's list under the key. Null stands for an empty list."""
        values = self[key]
        if not (kinds := set(map(type, values))) <= {list, type(None)}:
            raise BadRecord(f"`{key}` must be a list")
        return values if kinds == {list} else [value or [] for value in values]

    def json(self, key: str) -> list[str | None]:
        """Returns each object's value for the key as JSON text."""
        return dumps_each(self[key]) if key in self.keys else self[key]

    def extra(self, known: frozenset[str]) -> list[str | None]:
        """Returns each object's `extra` column, which holds the keys that are not known."""
        if self.keys <= known:
            return [None] * len(self.all)
        return dumps_each(list(map(extra_fields, self.all, repeat(known))))


def columns_of(row_type: type[Row], rows: Sequence[Row]) -> Columns:
    """Turns rows into columns."""
    return {name: list(map(attrgetter(name), rows)) for name in row_type.__struct_fields__}


def joined(batches: Sequence[Batch]) -> Batch:
    """Joins batches end to end. A column must be a list in all that have it, or an Arrow array in all."""
    traces, calls, timings = [], [], []
    for batch in batches:
        traces.append(np.broadcast_to(batch.traces_per_episode, len(batch.episodes["episode_id"])))
        calls.append(np.broadcast_to(batch.calls_per_trace, len(batch.traces["trace_id"])))
        timings.append(np.broadcast_to(batch.timings_per_trace, len(batch.traces["trace_id"])))
    return Batch(
        episodes=_joined_columns(Episode, [batch.episodes for batch in batches]),
        traces=_joined_columns(Trace, [batch.traces for batch in batches]),
        messages=_joined_columns(Message, [batch.messages for batch in batches]),
        calls=_joined_columns(Call, [batch.calls for batch in batches]),
        timings=_joined_columns(Timing, [batch.timings for batch in batches]),
        traces_per_episode=np.concatenate(traces),
        calls_per_trace=np.concatenate(calls),
        timings_per_trace=np.concatenate(timings),
        replaceable=batches[0].replaceable,
    )


def _joined_columns(row_type: type[Row], parts: Sequence[Columns]) -> Columns:
    """Joins the columns of one table, with the default where a part lacks a column."""
    counts = [len(next(iter(part.values()), ())) for part in parts]
    columns = {}
    for name, example in ChainMap(*parts).items():
        own = [(part.get(name), count) for part, count in zip(parts, counts, strict=True)]
        if isinstance(example, pa.Array):
            columns[name] = pa.concat_arrays(
                [pa.nulls(n, example.type) if found is None else found for found, n in own]
            )
        else:
            default = defaults_of(row_type).get(name)
            columns[name] = list(chain.from_iterable([default] * n if found is None else found for found, n in own))
    return columns


class Completed(NamedTuple):
    """The tables of a batch, ready to be written."""

    tables: dict[str, pa.Table]
    # How many messages of each file hold each thing that was not understood.
    unknown: Counter[tuple[str, str]]


def complete_batch(batch: Batch, stored: dict[str, int]) -> Completed:
    """Fills in and checks a batch. `stored` says how many episodes, calls and timings the shard already has."""
    count = len(batch.traces["trace_id"])
    of_episode = Nesting(np.broadcast_to(batch.traces_per_episode, len(batch.episodes["episode_id"])))
    of_messages, of_calls, of_timings = (
        Nesting(np.broadcast_to(sizes, count))
        for sizes in (batch.traces["nodes"], batch.calls_per_trace, batch.timings_per_trace)
    )
    episodes = checked_columns(Episode, _with_groups(batch, of_episode))
    traces, calls = checked_columns(Trace, batch.traces), checked_columns(Call, batch.calls)
    messages, timings = checked_columns(Message, batch.messages), checked_columns(Timing, batch.timings)
    if of_episode.sizes.max() > 1 and len(set(batch.traces["trace_id"])) < count:
        raise BadRecord("two traces have the same id")

    for name, values in of_episode.inherited(episodes, "task", "step", "path", "line").items():
        traces[name] = pc.coalesce(traces[name], values) if name in traces else values
    traces |= of_episode.inherited(episodes, "run_id", "episode_id", "group_id", "task_key")
    if "ok" in episodes:
        traces["episode_ok"] = episodes["ok"].take(of_episode.owner)
    calls |= of_calls.inherited(traces, "run_id", "trace_id")
    timings |= of_timings.inherited(traces, "run_id", "trace_id")
    _complete_calls(traces, calls, of_calls, of_messages)
    _complete_messages(traces, messages, of_messages)
    unknown = _apply_row_rules(batch, traces, messages, of_messages, of_calls)

    placements = {
        "episode_row": stored["episodes"] + of_episode.owner,
        "first_call": stored["calls"] + of_calls.starts,
        "calls": of_calls.sizes,
        "first_timing": stored["timings"] + of_timings.starts,
        "timings": of_timings.sizes,
        "richness": richness(traces, messages, of_messages),
        "replaceable": np.full(count, batch.replaceable),
    }
    tables = {
        "episodes": table_of(Episode, episodes),
        "traces": table_of(Trace, traces),
        "messages": table_of(Message, messages),
        "calls": table_of(Call, calls),
        "timings": table_of(Timing, timings),
        "placements": table_of(Placement, {name: pa.array(values) for name, values in placements.items()}),
    }
    return Completed(tables, unknown)


def _with_groups(batch: Batch, of_episode: Nesting) -> Columns:
    """Returns the columns of the episodes, with `step` and `group_id` filled in."""
    episodes = dict(batch.episodes)
    unset = [None] * len(of_episode.sizes)

    def of_first_trace(name: str) -> list[Any]:
        values = batch.traces.get(name)
        if not values:
            return unset
        places = zip(of_episode.starts.tolist(), of_episode.sizes.tolist(), strict=True)
        return [values[start] if size else None for start, size in places]

    if "step" in batch.traces:
        steps = zip(episodes.get("step", unset), of_first_trace("step"), strict=True)
        episodes["step"] = [first if step is None else step for step, first in steps]
    if None in (groups := episodes.get("group_id", unset)):
        keys = (episodes.get(name, unset) for name in ("run_id", "task_key", "episode_id", "step"))
        places = zip(*keys, of_first_trace("phase"), strict=True)
        episodes["group_id"] = [
            derived_group(*place) if group is None else group for group, place in zip(groups, places, strict=True)
        ]
    return episodes


def _complete_calls(traces: Columns, calls: Columns, of_calls: Nesting, of_messages: Nesting) -> None:
    """Checks the node of each call, and adds its tokens to its trace's totals."""
    _check_nodes(calls.get("node"), of_messages.sizes[of_calls.owner], "a call names a node that its trace lacks")
    for name in calls.keys() & {"input_tokens", "output_tokens"}:
        counts = calls[name].fill_null(0).to_numpy()
        if counts.sum(dtype=float) > 2**62:
            raise BadRecord(f"`{name}` is too large")
        is_unknown = of_calls.total(flags(calls[name].is_valid())) == 0
        sums = pa.array(of_calls.total(counts), mask=is_unknown)
        if name in traces:
            sums = pc.coalesce(pc.add_checked(traces[name], sums), traces[name], sums)
        traces[name] = sums


def _complete_messages(traces: Columns, messages: Columns, of_messages: Nesting) -> None:
    """Numbers and checks the messages, and counts each trace's replies."""
    nodes = of_messages.place
    messages |= of_messages.inherited(traces, "trace_id") | {"node": pa.array(nodes, pa.int32())}
    _check_nodes(messages.get("parent"), nodes, "a node's parent is not an earlier node")
    if "sampled" in messages:
        sampled = flags(messages["sampled"])
        if (sampled & flags(pc.not_equal(messages["role"], "assistant"))).any():
            raise BadRecord("a node is marked as sampled, but is not the assistant's")
        traces["replies"] = pa.array(of_messages.total(sampled), pa.int32())


def _check_nodes(nodes: pa.Array | None, limits: np.ndarray, complaint: str) -> None:
    """Checks that each node is null, or from 0 to below its limit."""
    if nodes is not None and (flags(pc.less(nodes, 0)) | flags(pc.greater_equal(nodes, limits))).any():
        raise BadRecord(complaint)


def _apply_row_rules(
    batch: Batch, traces: Columns, messages: Columns, of_messages: Nesting, of_calls: Nesting
) -> Counter[tuple[str, str]]:
    """Runs `fill_outcomes` and `check` on the traces that they could change, which alone become rows.

    Returns how many messages of each file hold each thing that was not understood.
    """
    given = {name: batch.messages[name] for name in (*_READ, *_SETTLED) if name in batch.messages}
    if "token_ids" in messages:
        given["token_ids"] = without_tokens(messages["token_ids"])
    settled = {name: list(given.get(name) or [None] * len(of_messages.owner)) for name in _SETTLED}
    submitted = list(batch.traces.get("submitted") or [None] * len(of_messages.sizes))
    nodes = batch.calls.get("node") or [None] * len(of_calls.owner)
    reasons = batch.calls.get("finish_reason") or [None] * len(of_calls.owner)
    notable = set(filter(is_notable_stop, set(reasons)))
    needs_rules = of_messages.total(_needs_row_rules(given, messages))
    needs_rules += of_calls.total(np.fromiter(map(notable.__contains__, reasons), bool))
    unknown = Counter[tuple[str, str]]()
    for at in np.flatnonzero(needs_rules).tolist():
        rows, own = of_messages.rows(at), of_calls.rows(at)
        said = _message_rows(given, rows)
        calls = [Call(node=node, finish_reason=reason) for node, reason in zip(nodes[own], reasons[own], strict=True)]
        trace = Trace(trace_id="", submitted=submitted[at], messages=said, calls=calls)
        fill_outcomes(trace)
        check(trace)
        submitted[at] = trace.submitted
        for name, values in settled.items():
            values[rows] = map(getattr, said, repeat(name))
        for message in said:
            for what in set(message.unknown or ()):
                unknown[traces["path"][at].as_py(), what] += 1
    if needs_rules.any():
        messages |= checked_columns(Message, settled)
        traces |= checked_columns(Trace, {"submitted": submitted})
    return unknown


def _message_rows(columns: Columns, rows: slice) -> list[Message]:
    sliced = [values[rows] for values in columns.values()]
    lists = [values.to_pylist() if isinstance(values, pa.Array) else values for values in sliced]
    return [Message(**dict(zip(columns, values, strict=True))) for values in zip(*lists, strict=True)]


def _needs_row_rules(given: Columns, messages: Columns) -> np.ndarray:
    """Returns for each message whether it is anything but ordinary text."""
    needs_rules = may_fail(messages, NOTABLE_WORDS)
    for name in given.keys() & {"gap", "unknown"}:
        needs_rules |= np.fromiter(map(bool, given[name]), bool)
    return np.asarray(needs_rules)


def richness(traces: Columns, messages: Columns, of_messages: Nesting) -> np.ndarray:
    """Returns for each trace a number that ranks its copies: by nodes, then by the arrays and scores recorded."""
    found = np.zeros(len(of_messages.owner), np.int64)
    for name in messages.keys() & {"token_ids", "logprobs", "arrays"}:
        lengths = pc.list_value_length(messages[name]).fill_null(0).to_numpy()
        found += lengths if name == "arrays" else lengths > 0
    for name in messages.keys() & {"advantages", "routed_experts", "sampling_mask", "top_logprobs"}:
        found += flags(messages[name].is_valid())
    scored = [flags(traces[name].is_valid()) for name in traces.keys() & {"advantage", "reward"}]
    return np.asarray((of_messages.sizes << 32) + sum(scored, of_messages.total(found)))

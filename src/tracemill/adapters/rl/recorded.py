"""Reads the rollouts that `Recorder.rollout` wrote: `rollouts-00001.msgpack`."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tracemill.adapters.base import Adapter, Unit
from tracemill.adapters.metadata import opening_task, task_column, weighted_rewards
from tracemill.adapters.rl.packed import decode_packed, move_arrays_out
from tracemill.adapters.rl.rollouts import Place, Rollout, set_streams, store
from tracemill.adapters.sink import Sink
from tracemill.adapters.tree import Opening, Tree, hoist_tools, identity
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Call, Message, Timing, Trace
from tracemill.model.arrays import FLOAT32, INT32, raw_array, vector
from tracemill.model.columns import NamedArray
from tracemill.model.fields import expect
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps, dumps_or_none
from tracemill.model.token_arrays import (
    NO_ROUTING,
    continued_routing,
    read_sampling_mask,
    read_top_logprobs,
    routing_array,
)
from tracemill.providers.messages import to_conversation
from tracemill.providers.responses import mark_reply, read_reply
from tracemill.providers.stop_reasons import hit_limit
from tracemill.providers.tools import tools_text
from tracemill.reading import framing
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head
from tracemill.reading.held_out import logged_split
from tracemill.reading.listing import Listing

_NAME = "rollouts"
_STREAMS = ("logprobs", "trainer_logprobs", "reference_logprobs", "entropies")


def recognise(head: Head) -> bool:
    """Knows a file by its first key, or by its name, since a kill may have torn the first record."""
    # The first key of the first record, as msgpack writes it.
    return head.data[1:12] == b"\xaarollout_id" or bool(re.fullmatch(r"rollouts-\d+\.msgpack", head.file.name))


def group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit]:
    return (Unit([file], split="msgpack") for file in files)


def read(unit: Unit, sink: Sink) -> None:
    for record in sink.decoded(unit.file, map(decode_packed, framing.packed(unit.file, sink.record_limit))):
        with record as row:
            errors = [row["error"]] if row.get("error") else None
            store(_rollout(row), _NAME, Place(unit.file.folder), record, sink, errors)


def _rollout(row: dict[str, Any]) -> Rollout:
    """Reads one record."""
    arrays: list[NamedArray] = []
    turns = expect(row["turns"], list, "`turns`")
    row = move_arrays_out(row | {"turns": None}, "", arrays)
    trace = Trace(
        trace_id=row["rollout_id"],
        step=row["step"],
        phase=row["phase"],
        ok=not row.get("error"),
        arrays=arrays or None,
        extra=dumps_or_none({key: row[key] for key in ("group", "recorder") if row.get(key) is not None}),
        timings=[
            Timing(
                scope="rollout", generation=row["step"], started_at=row["started_at"], wall_seconds=row["wall_seconds"]
            )
        ],
    )
    trace.reward, trace.rewards = weighted_rewards(row["rewards"])
    reader = _TurnReader(trace)
    for turn in turns:
        reader.add(turn, row["model"])
    reader.finish()
    temperatures = {turn.get("temperature") for turn in turns}
    trace.temperature = temperatures.pop() if len(temperatures) == 1 else None
    trace.model = row["model"] or next((call.model for call in trace.calls if call.model), None)
    if (task := row["task"]) is None:
        return Rollout(trace, opening_task(trace.messages, {}) if turns else (None, None), row["group"])
    data = task if type(task) is dict else {"task": task}
    trace.family, trace.held_out = stable_id(task, arrays), logged_split(task)
    return Rollout(trace, (trace.family, task_column(data)), row["group"])


class _TurnReader:
    """A rollout as it grows. A turn says how many messages and ids it keeps of the one before, and holds the rest."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._tree = trace, Tree()
        # The latest request as it was logged and as rows, and the rows of its reply.
        self._logged: list[Any] = []
        self._instructions: str | None = None
        self._sent: list[Message] = []
        self._reply: list[Message] = []
        self._tools: str | None = None
        self._routing: np.ndarray = NO_ROUTING

    def add(self, turn: dict[str, Any], model: str | None) -> None:
        """Adds one turn and its call."""
        if "messages" in turn:
            turn = self._upgraded(turn)
        prompt_ids = vector(turn.get("new_prompt_ids"), INT32, "prompt_ids")
        token_ids = vector(turn.get("token_ids"), INT32, "token_ids")
        if kept := _kept(turn, "kept_ids", len(self._tree.ids)):
            prompt_ids = np.concatenate([self._tree.ids[:kept], prompt_ids])
        extends_ids = 0 < kept == len(self._tree.ids)
        self._add_request(turn, extends_ids)
        self._trace.rewritten |= "lacks_context" in turn
        reason = turn.get("finish_reason")
        reply = read_reply(turn["reply"], reason)
        mark_reply(reply.rows, turn.get("incomplete"))
        self._reply = reply.rows
        self._tree.reply(reply.rows, prompt_ids, token_ids)
        node = self._tree.reply_start
        streams = {name: vector(turn[name], FLOAT32, name) for name in _STREAMS if name in turn}
        set_streams(self._tree.messages[node], streams)
        _set_top_tokens(self._tree.messages[node], turn)
        self._add_routing(turn, extends_ids)
        sampled = token_ids if token_ids is not None else streams.get("logprobs")
        call = Call(
            node=node,
            model=turn.get("model") or model,
            input_tokens=turn.get("input_tokens") if prompt_ids is None else len(prompt_ids),
            output_tokens=turn.get("output_tokens") if sampled is None else len(sampled),
            finish_reason=reason,
            extra=dumps({"temperature": turn["temperature"]}) if "temperature" in turn else None,
        )
        self._trace.calls.append(call)
        self._trace.stop_condition, self._trace.truncated = reason, hit_limit(reason)

    def finish(self) -> None:
        self._trace.messages = self._tree.finish()
        hoist_tools(self._trace, self._tools)

    def _upgraded(self, turn: dict[str, Any]) -> dict[str, Any]:
        """Returns a turn of version 0.2.0 in today's form. It kept all of the turn before, or nothing."""
        return turn | {
            "kept_messages": len(self._logged) if turn.get("extends_messages") else 0,
            "new_messages": turn["messages"],
            "kept_ids": len(self._tree.ids) if turn.get("extends_ids") else 0,
            "new_prompt_ids": turn.get("prompt_ids"),
        }

    def _add_routing(self, turn: dict[str, Any], extends_ids: bool) -> None:
        """Gives the latest reply its routing."""
        rows = routing_array(turn["new_routing"]) if "new_routing" in turn else None
        start = turn.get("routing_start", 0)
        self._routing = continued_routing(self._routing, start, rows)
        if rows is not None and extends_ids:
            self._tree.keep_routing(rows, start)
        elif rows is not None:
            # The rows that it keeps are equal to those that it was given, but may be of another type.
            self._tree.keep_routing(self._routing.astype(rows.dtype, copy=False), start=0)
        elif "routed_experts" in turn:
            self._tree.keep_routing(routing_array(turn["routed_experts"]), start=0)

    def _add_request(self, turn: dict[str, Any], extends_ids: bool) -> None:
        """Brings the tree's context to what the model saw in this turn."""
        kept = _kept(turn, "kept_messages", len(self._logged))
        extends = 0 < kept == len(self._logged) and "instructions" not in turn
        self._logged[kept:] = expect(turn["new_messages"], list, "a turn's messages")
        self._instructions = turn.get("instructions", self._instructions)
        system = [{"role": "system", "content": self._instructions}] if self._instructions else []
        new = to_conversation(self._logged[kept:] if extends else [*system, *self._logged])
        # A turn that extends the one before begins by sending its reply back.
        echo, after = new[: len(self._reply)], new[len(self._reply) :]
        self._sent = self._sent if extends else []
        self._sent += new
        self._tools = tools_text(turn.get("tools")) or self._tools
        if extends_ids:
            # The ids show that the model saw its reply, however the program has spelled that since.
            in_step = extends and [row.role for row in echo] == [row.role for row in self._reply]
            self._trace.rewritten |= not in_step
            self._tree.add(after if in_step else new)
        elif extends and "tools" not in turn and list(map(identity, echo)) == list(map(identity, self._reply)):
            self._tree.add(after)
        else:
            self._tree.rewrite(self._sent, Opening(tools=self._tools))


def _kept(turn: dict[str, Any], key: str, available: int) -> int:
    """Returns how many messages or ids a turn keeps of the one before."""
    kept = turn.get(key, 0)
    if type(kept) is not int or not 0 <= kept <= available:
        raise BadRecord(f"`{key}` is {kept!r:.40}, but the turn before has {available}")
    return kept


def _set_top_tokens(reply: Message, turn: dict[str, Any]) -> None:
    """Sets the tokens that the model could have chosen: the likeliest, by id or by text, and all that were allowed."""
    if "top_logprobs" in turn:
        reply.top_logprobs = read_top_logprobs(turn["top_logprobs"])
    if "sampling_mask" in turn:
        reply.sampling_mask = read_sampling_mask(turn["sampling_mask"])
    for name, array in expect(turn.get("arrays"), dict, "`arrays`").items():
        reply.arrays = [*(reply.arrays or ()), NamedArray(name, *raw_array(array, name))]


ADAPTER = Adapter(name=_NAME, recognise=recognise, group=group, read=read)

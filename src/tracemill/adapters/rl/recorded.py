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
from tracemill.folder.schema.tables import Call, Message, Timing, Trace
from tracemill.model.arrays import FLOAT32, INT32, vector
from tracemill.model.columns import NamedArray
from tracemill.model.fields import expect
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps, dumps_or_none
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
        extra=None if row["group"] is None else dumps_or_none({"group": row["group"]}),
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
    """A rollout as it grows. A turn that extends the one before holds only the messages and prompt ids that it adds."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._tree = trace, Tree()
        # The messages of the latest request, and the rows of its reply.
        self._sent: list[Message] = []
        self._reply: list[Message] = []
        self._tools: str | None = None

    def add(self, turn: dict[str, Any], model: str | None) -> None:
        """Adds one turn and its call."""
        prompt_ids = vector(turn.get("prompt_ids"), INT32, "prompt_ids")
        token_ids = vector(turn.get("token_ids"), INT32, "token_ids")
        if turn.get("extends_ids"):
            prompt_ids = np.concatenate([self._tree.ids, prompt_ids])
        self._add_request(turn)
        self._trace.rewritten |= "lacks_context" in turn
        reason = turn.get("finish_reason")
        reply = read_reply(turn["reply"], reason)
        mark_reply(reply.rows, turn.get("incomplete"))
        self._reply = reply.rows
        self._tree.reply(reply.rows, prompt_ids, token_ids)
        node = self._tree.reply_start
        streams = {name: vector(turn[name], FLOAT32, name) for name in _STREAMS if name in turn}
        set_streams(self._tree.messages[node], streams)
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

    def _add_request(self, turn: dict[str, Any]) -> None:
        """Brings the tree's context to what the model saw in this turn."""
        new = to_conversation(turn["messages"])
        extends = bool(turn.get("extends_messages"))
        # A turn that extends the one before begins by sending its reply back.
        echo, after = new[: len(self._reply)], new[len(self._reply) :]
        self._sent = self._sent if extends else []
        self._sent += new
        self._tools = tools_text(turn.get("tools")) or self._tools
        if turn.get("extends_ids"):
            # The ids show that the model saw its reply, however the program has spelled that since.
            in_step = extends and [row.role for row in echo] == [row.role for row in self._reply]
            self._trace.rewritten |= not in_step
            self._tree.add(after if in_step else new)
        elif extends and "tools" not in turn and list(map(identity, echo)) == list(map(identity, self._reply)):
            self._tree.add(after)
        else:
            self._tree.rewrite(self._sent, Opening(tools=self._tools))


ADAPTER = Adapter(name=_NAME, recognise=recognise, group=group, read=read)

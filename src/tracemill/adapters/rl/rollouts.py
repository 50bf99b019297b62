"""Holds what the logs of RL trainers share: a run over many step files, and one scored rollout in each record.

`rollout_adapter` makes an adapter from a function that reads one record. `Tokens` serves a rollout that is logged as
one sequence of token ids, and `set_rendered` one that is logged as text which a chat template has already rendered.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from tracemill.adapters.base import Adapter, Skip, Unit, split_of
from tracemill.adapters.metadata import main_reward, opening_task, task_column
from tracemill.adapters.records import UNSEEN, Record, recognise_container, records_in
from tracemill.adapters.sink import Sink
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Call, Episode, Message, Phase, Run, Trace
from tracemill.model.arrays import named
from tracemill.model.columns import SamplingMask, TopLogprobs
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps_or_none, finite
from tracemill.model.message import chain
from tracemill.model.token_arrays import as_stored, covers, keep_unaligned, with_last_row
from tracemill.providers.roles import role_of
from tracemill.reading.files import SourceFile
from tracemill.reading.framing import Frame
from tracemill.reading.head import Head
from tracemill.reading.held_out import logged_split
from tracemill.reading.listing import Listing
from tracemill.reading.token_json import Decoded

_START, _END = "<|im_start|>", "<|im_end|>"
_REPLY_START = f"{_START}assistant\n"
_TURN = re.compile(r"<\|im_start\|>(system|user|assistant)\n(.*)", re.DOTALL)
# Special tokens, and the markup that templates make of tools, which a second template would write differently.
_MARKUP = re.compile(r"<[|｜][^\s<>]{1,40}[|｜]>|</?(tools|tool_call|tool_response)>|<(start|end)_of_turn>|\[/?INST\]")
# What is left of a template once its special tokens are dropped.
_BARE_ROLE = re.compile(r"(assistant|model)\n+(<think>\s*(</think>\s*)?)?\Z")


class Place(NamedTuple):
    """What a file's path says of its rollouts."""

    run: str
    step: int | None = None
    phase: Phase | None = None


class Rollout(NamedTuple):
    """One rollout of a record. Its trace's own `step` and `phase` win over those of its file."""

    trace: Trace
    # The columns `task_key` and `task`.
    task: tuple[str | None, str | None]
    # What tells its group from the others of its step. Without it, the task does.
    group: Any = None


def rollout_adapter(
    name: str,
    keys: Set[str],
    place_of: Callable[[SourceFile], Place],
    rollouts_in: Callable[[dict[str, Any], Record], Iterable[Rollout]],
    *,
    is_record: Callable[[dict[str, Any]], bool] | None = None,
    decode_lines: Callable[[Iterable[Frame]], Iterable[Decoded]] | None = None,
    side_files: Callable[[SourceFile, Listing], Iterable[SourceFile | None]] = lambda file, listing: (),
) -> Adapter:
    """Returns the adapter for a trainer's files.

    A record has all of `keys` or, if `is_record` is given, has one of them and passes that test. `side_files` names
    the trainer's other files beside a log, which are skipped.
    """
    accepts = is_record or (lambda row: row.keys() >= keys)

    def recognise(head: Head) -> str | None:
        return recognise_container(head, keys, accepts)

    def group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit | Skip]:
        beside = {other.path: other for file in files for other in side_files(file, listing) if other}
        for file in files:
            if file.path not in beside:
                yield Unit([file], place_of(file)._asdict(), split_of(file.kind))
        for other in beside.values():
            if other.format in (None, name):
                yield Skip(other, f"inputs, failures or metrics of a {name} run")

    def read(unit: Unit, sink: Sink) -> None:
        for record in records_in(unit.file, sink, accepts, decode_lines):
            with record as row:
                for rollout in list(rollouts_in(row, record)):
                    rollout.trace.held_out = logged_split(row)
                    store(rollout, name, Place(**unit.context), record, sink)

    return Adapter(name=name, recognise=recognise, keys=keys, group=group, read=read, default_kind=UNSEEN)


def store(rollout: Rollout, format_name: str, place: Place, record: Record, sink: Sink, errors: Any = None) -> None:
    """Stores a rollout as an episode with one trace, and stores its run."""
    trace, (task_key, task), group = rollout
    run_id = stable_id(format_name, place.run)
    if trace.step is None:
        trace.step = place.step
    trace.phase = trace.phase or place.phase
    within = ["task", task_key or trace.trace_id] if group is None else ["group", group]
    episode = Episode(
        run_id=run_id,
        episode_id=trace.trace_id,
        group_id=stable_id(run_id, trace.phase, trace.step, within),
        task_key=task_key,
        task=task,
        step=trace.step,
        ok=trace.ok,
        errors=dumps_or_none(errors),
        path=record.path,
        line=record.line,
        traces=[trace],
    )
    sink.episode(episode)
    name = place.run.rpartition("/")[2]
    sink.run(Run(run_id=run_id, format=format_name, name=name, path=place.run, model=trace.model))


def id_of(record: Record) -> str:
    """Returns a trace id for a record. It hashes the content, so that it never names another rollout on that line."""
    return stable_id(record.path, record.line, record.raw.strip())


def above(folder: str, layout: str) -> str:
    """Returns the run's folder: `folder` without the trainer's own subfolders, which the pattern `layout` matches."""
    return re.sub(f"/(?:{layout})$", "", folder)


def number_in(text: str, pattern: str) -> int | None:
    """Returns the last whole number that stands where `pattern` has a #."""
    found = re.findall(pattern.replace("#", r"(?<!\d)(\d{1,18})"), text)
    return int(found[-1]) if found else None


def task_json(**data: Any) -> str:
    """Returns the `task` column for the values that are known."""
    return task_column(_without_nulls(data))


def _without_nulls(data: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in data.items() if value is not None}


def set_scores(trace: Trace, scores: Mapping[str, Any], main: str | None = None) -> None:
    """Checks scores, and sets `reward` and `rewards`. `main` names the reward where the format says which it is."""
    values = {name: _score(name, value) for name, value in scores.items()}
    trace.reward, trace.rewards = main_reward(values, main)


def _score(name: str, value: Any) -> float | None:
    if value is not None and not isinstance(value, int | float) and finite(value) is None:
        raise BadRecord(f"`{name:.60}` is {value!r:.40}, which is not a number")
    return float(value) if type(value) is bool else finite(value)


class Tokens:
    """A whole rollout as one sequence of token ids, with a mask over the sampled ones and streams such as logprobs."""

    def __init__(self, ids: np.ndarray, mask: np.ndarray, streams: Mapping[str, np.ndarray]) -> None:
        if len(mask) != len(ids):
            raise BadRecord(f"the loss mask has {len(mask)} values for {len(ids)} token ids")
        self.ids, self.mask = ids, mask
        self.streams = {name: self._sampled(name, values) for name, values in streams.items()}
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
        # Where each stretch of sampled tokens starts and ends.
        self.replies: list[list[int]] = edges.reshape(-1, 2).tolist()
        self.routing: np.ndarray | None = None
        # By their column: the top logprobs and the sampling mask, with a row for each sampled token.
        self.ragged: dict[str, TopLogprobs | SamplingMask] = {}

    def add_ragged(self, column: str, rows: TopLogprobs | SamplingMask) -> None:
        """Adds top logprobs or a sampling mask, whose rows may be logged for the same tokens as a stream's values."""
        self.ragged[column] = _rows_of(rows, self._sampled(column, np.arange(len(rows.counts))))

    def attach(self, trace: Trace) -> None:
        """Gives each reply of the trace its stretch of tokens, and its call.

        If replies and stretches do not pair up, the last reply gets all the tokens, and the text serves no view.
        """
        nodes = [node for node, message in enumerate(trace.messages) if message.sampled]
        if not nodes or not self.replies:
            trace.dropped = trace.dropped or "its loss mask selects no reply"
            return
        ends = [*(end for _, end in self.replies[:-1]), len(self.ids)]
        if len(nodes) != len(ends):
            for node in nodes[:-1]:
                trace.messages[node].sampled = False
            nodes, ends = nodes[-1:], ends[-1:]
            trace.rewritten = True
        routing = self.routing
        if routing is not None and not covers(routing, len(self.ids)):
            keep_unaligned(trace.messages[nodes[-1]], routing)
            routing = None
        elif routing is not None:
            routing = with_last_row(routing, len(self.ids))
        start = done = 0
        for node, end in zip(nodes, ends, strict=True):
            message = trace.messages[node]
            message.token_ids, message.mask = self.ids[start:end], self.mask[start:end]
            sampled = int(np.count_nonzero(message.mask))
            set_streams(message, {name: values[done : done + sampled] for name, values in self.streams.items()})
            for column, rows in self.ragged.items():
                setattr(message, column, _rows_of(rows, slice(done, done + sampled)))
            if routing is not None:
                message.routed_experts = as_stored(routing[start:end])
            trace.calls.append(Call(node=node, input_tokens=start + int(message.mask.argmax()), output_tokens=sampled))
            start, done = end, done + sampled

    def _sampled(self, name: str, values: np.ndarray) -> np.ndarray:
        """Returns a stream's values at the sampled tokens. It may be logged for those, for all, or for all but one."""
        if len(values) == len(self.mask):
            return np.compress(self.mask, values)
        if len(values) == len(self.mask) - 1 and not self.mask[0]:
            return np.compress(self.mask[1:], values)
        if len(values) == (sampled := np.count_nonzero(self.mask)):
            return values
        raise BadRecord(
            f"`{name}` has {len(values)} values for {len(self.mask)} tokens, of which {sampled} are sampled"
        )


def _rows_of(ragged: TopLogprobs | SamplingMask, rows: np.ndarray | slice) -> TopLogprobs | SamplingMask:
    """Returns the values and counts of some tokens."""
    *flat, counts = ragged
    is_taken = np.zeros(len(counts), bool)
    is_taken[rows] = True
    values = np.repeat(is_taken, counts)
    return type(ragged)(*[*(part[values] for part in flat), counts[is_taken]])


def set_streams(reply: Message, streams: dict[str, np.ndarray]) -> None:
    """Sets a reply's logprobs, advantages and other streams, each of which has a value for each sampled token."""
    reply.logprobs = streams.pop("logprobs", None)
    reply.advantages = streams.pop("advantages", None)
    others = [named(name, values) for name, values in streams.items()]
    reply.arrays = [*(reply.arrays or ()), *others] or None


def looks_rendered(prompt: str) -> bool:
    """Returns whether a prompt has the marks of a chat template."""
    return bool(_MARKUP.search(prompt) or _BARE_ROLE.search(prompt[-60:]))


def set_rendered(trace: Trace, prompt: str, completion: str, **task_data: Any) -> tuple[str, str]:
    """Gives the trace its messages, and returns `task_key` and `task`.

    The text is parsed back into turns only where that is certain. Otherwise it stays whole, and is `rewritten`.
    """
    context = _parse_chatml(prompt)
    # The task follows from the prompt alone, so that a group stays whole if only some of its replies parse.
    data = _without_nulls(task_data)
    task = opening_task(context, data) if context else (stable_id(prompt), task_column(data))
    reply, end, rest = completion.partition(_END)
    ends_cleanly = end and rest in ("", "\n")
    if not context or not ends_cleanly or _MARKUP.search(reply):
        context, reply = [Message(role="user", content=prompt)], completion
        trace.rewritten = True
    trace.messages = chain([*context, Message(role="assistant", content=reply, sampled=True)])
    return task


def _parse_chatml(prompt: str) -> list[Message] | None:
    """Returns the turns of a prompt in plain ChatML that ends by opening a reply, or None for any other."""
    *turns, last = prompt.split(f"{_END}\n")
    if last != _REPLY_START:
        return None
    messages = []
    for text in turns:
        if not (turn := _TURN.fullmatch(text)) or _MARKUP.search(turn[2]):
            return None
        messages.append(Message(role=role_of(turn[1]), content=turn[2]))
    return messages

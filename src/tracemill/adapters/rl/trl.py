"""Reads the logs of TRL's GRPO and RLOO trainers: `completions/completions_STEP.parquet`.

Each call of the trainer's `log` writes the latest rollouts over the file of its step. An evaluation logs after the
training step that it follows, so that step's file ends with evaluation rollouts, and may hold nothing else. Only
`trainer_state.json` tells which steps those are.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import StrEnum
from typing import Any, NamedTuple

from tracemill.adapters.base import Adapter, Skip, Unit
from tracemill.adapters.metadata import opening_task
from tracemill.adapters.records import UNSEEN, Record, recognise_container, records_in
from tracemill.adapters.rl.rollouts import (
    Place,
    Rollout,
    above,
    looks_rendered,
    number_in,
    set_rendered,
    set_scores,
    store,
)
from tracemill.adapters.sink import Sink
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Message, Phase, Trace
from tracemill.model.fields import expect, extra_fields
from tracemill.model.ids import stable_id
from tracemill.model.incomplete import Gap
from tracemill.model.jsontext import dumps_or_none, finite, loads
from tracemill.model.message import Role, chain
from tracemill.providers.messages import to_conversation
from tracemill.reading import framing, parquet_rows
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head
from tracemill.reading.held_out import logged_split
from tracemill.reading.listing import Listing

_STATE_FILE = "trainer_state.json"
_LARGEST_STATE = 256 << 20
# What a run that does not evaluate by steps saves as `eval_steps`.
_DEFAULT_INTERVAL = 500
_NAME = "trl"
# What the trainer writes, from 1.21, over text that looks like a secret.
_REDACTED = "<REDACTED>"
_KEYS = frozenset(("step", "prompt", "completion", "advantage"))


class _Holds(StrEnum):
    """What the file of a step holds, as far as the trainer's state tells."""

    TRAIN = "train"
    # An evaluation, perhaps after some rollouts of training.
    EVAL = "eval"
    LIKELY_EVAL = "likely eval"
    UNKNOWN = "unknown"


class _State(NamedTuple):
    """What `trainer_state.json` says of the steps of a run."""

    # The step at which it was saved. It knows nothing of later ones.
    step: int
    # For each step with an evaluation, how many prompts that had. None if the entry does not say.
    evaluations: dict[int, int | None]
    # The steps between evaluations, if the run evaluates by steps.
    interval: int | None
    # The mean of each reward function at `step`, if no earlier step is averaged in.
    means: dict[str, float]


def _is_record(row: dict[str, Any]) -> bool:
    return row.keys() >= _KEYS


def _recognise(head: Head) -> str | None:
    """Takes only Parquet files, since as JSON the same keys are a row of verifiers."""
    return recognise_container(head, _KEYS, _is_record) if head.container == "parquet" else None


def _group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit | Skip]:
    """Yields a unit for each step's file, with the file of the latest evaluation before it, if there is one."""
    runs = defaultdict(list)
    for file in files:
        runs[above(file.folder, "completions")].append((number_in(file.name, r"_#\.parquet$"), file))
    for run, steps in runs.items():
        saved = _state_files(run, listing)
        state = _latest_state(saved)
        # The file of the latest evaluation, and its context.
        evaluated: list[SourceFile] = []
        evaluation = None
        steps.sort(key=lambda entry: entry[0] or 0)
        for step, file in steps:
            context = _context(step, state, is_last=file is steps[-1][1])
            if context["holds"] in (_Holds.EVAL, _Holds.LIKELY_EVAL):
                evaluated, evaluation = [file], context
                yield Unit([file], {"run": run, **context})
            else:
                yield Unit([file, *evaluated], {"run": run, **context, "evaluation": evaluation})
        yield from (Skip(file, "the state of a TRL run, which tells its evaluations apart") for file in saved)


def _context(step: int | None, state: _State | None, is_last: bool) -> dict[str, Any]:
    """Returns what a step's file `holds`, with the evaluation's number of `prompts` or the `means` to expect."""
    if step == 0:
        # Only an evaluation logs before the first training step.
        return {"holds": _Holds.EVAL}
    if state is None or step is None:
        return {"holds": _Holds.UNKNOWN}
    if step in state.evaluations:
        return {"holds": _Holds.EVAL, "prompts": state.evaluations[step]}
    if step > state.step:
        is_due = state.interval and step % state.interval == 0
        return {"holds": _Holds.LIKELY_EVAL if is_due else _Holds.UNKNOWN}
    # A call of `evaluate` after the last checkpoint writes over the last file, which then has other means.
    return {"holds": _Holds.TRAIN, "means": state.means if is_last and step == state.step else {}}


def _read(unit: Unit, sink: Sink) -> None:
    records = list(records_in(unit.file, sink, _is_record))
    rows, context = [record.value for record in records], unit.context
    holds = _Holds.LIKELY_EVAL if _differs_in_means(rows, context.get("means", {})) else context["holds"]
    if unit.files[1:] and _repeats_evaluation(rows, unit.files[1], sink.record_limit):
        context = unit.context["evaluation"]
        holds = context["holds"]
    first_evaluated = _first_evaluated(rows, context.get("prompts")) if holds == _Holds.EVAL else len(rows)
    for at, record in enumerate(records):
        phase: Phase | None = None
        if holds in (_Holds.TRAIN, _Holds.EVAL):
            phase = "eval" if at >= first_evaluated else "train"
        with record as row:
            for rollout in list(_rollouts(row, record)):
                rollout.trace.held_out = "eval" if holds == _Holds.LIKELY_EVAL else logged_split(row)
                store(rollout, _NAME, Place(unit.context["run"], phase=phase), record, sink)


def _first_evaluated(rows: list[dict[str, Any]], prompts: int | None) -> int:
    """Returns where the evaluation starts. If it has fewer rollouts than a training batch, some of those come first."""
    seen = set()
    for at in reversed(range(len(rows))):
        seen.add(stable_id(rows[at].get("prompt")))
        if prompts is not None and len(seen) > prompts:
            return at + 1
    return 0


def _repeats_evaluation(rows: list[dict[str, Any]], evaluation: SourceFile, limit: int) -> bool:
    """Returns whether the rows are the evaluation's again. A step that reuses its batch generates no new ones."""

    def texts(logged: Sequence[Any]) -> list[Any]:
        return [(row.get("prompt"), row.get("completion")) for row in logged if type(row) is dict]

    return texts(rows) == texts([row for _, row, _ in parquet_rows.rows(evaluation, limit)])


def _differs_in_means(rows: list[dict[str, Any]], means: dict[str, float]) -> bool:
    """Returns whether the rows' mean scores are not those that the trainer logged for the step."""
    for name, logged in means.items():
        scores = [score for row in rows if (score := finite(row.get(name))) is not None]
        if scores and not math.isclose(sum(scores) / len(scores), logged, rel_tol=1e-3, abs_tol=1e-3):
            return True
    return False


def _rollouts(row: dict[str, Any], record: Record) -> Iterator[Rollout]:
    rest = extra_fields(row, _KEYS)
    scores = {name: rest.pop(name) for name in list(rest) if isinstance(rest[name], float)}
    trace = Trace(
        trace_id=stable_id(record.path, record.line, row),
        step=row["step"],
        advantage=finite(row.get("advantage")),
        extra=dumps_or_none(rest),
    )
    # Neither the weights nor the total are logged, and any other logged number looks just like a reward.
    set_scores(trace, scores)
    prompt, completion = row["prompt"], row["completion"]
    if type(prompt) is str and looks_rendered(prompt):
        task = set_rendered(trace, prompt, expect(completion, str, "`completion`"))
    else:
        context, replies = _messages(prompt, "user"), _messages(completion, "assistant")
        for message in replies:
            message.sampled = message.role == "assistant"
        trace.messages = chain([*context, *replies])
        task = opening_task(trace.messages, {})
    for message in trace.messages:
        texts = (message.content, message.reasoning, *(call.arguments for call in message.tool_calls or ()))
        if any(type(text) is str and _REDACTED in text for text in texts):
            message.gap = Gap.MASKED_SECRET
    yield Rollout(trace, task)


def _messages(logged: Any, role: Role) -> list[Message]:
    """Returns the messages of a prompt or completion, which is text or a list of turns."""
    return [Message(role=role, content=logged)] if type(logged) is str else to_conversation(logged)


def _state_files(run: str, listing: Listing) -> list[SourceFile]:
    """Returns the states of a run, the latest first: that of `save_state`, and those of its checkpoints."""
    saved = [file for file in listing.below(run) if file.name == _STATE_FILE and file.folder.rpartition("/")[0] == run]
    steps = {file.path: number_in(file.folder, "/checkpoint-#$") or 0 for file in saved}
    checkpoints = sorted((file for file in saved if steps[file.path]), key=lambda file: -steps[file.path])
    return [*filter(None, [listing.find(run, _STATE_FILE)]), *checkpoints]


def _latest_state(files: list[SourceFile]) -> _State | None:
    """Reads the state that reaches furthest. A run that was resumed has checkpoints beyond its first final state."""
    states: list[_State] = []
    for file in files:
        with suppress(BadRecord, LookupError, TypeError, AttributeError):
            states.append(_read_state(loads(framing.document(file, _LARGEST_STATE).raw)))
        if len(states) == 2:
            break
    return max(states, key=lambda state: state.step, default=None)


def _read_state(logged: dict[str, Any]) -> _State:
    """Reads a decoded `trainer_state.json`."""
    history = [entry for entry in logged["log_history"] if type(entry.get("step")) is int]
    last = logged["global_step"] if type(logged.get("global_step")) is int else history[-1]["step"]
    evaluations: dict[int, int | None] = {}
    training = {}
    for entry in history:
        # The prefix is `eval`, `eval_NAME` for each of several datasets, or the caller's own.
        timed = [key.removesuffix("_runtime") for key in entry if key.endswith("_runtime") and key != "train_runtime"]
        if timed or any(key.startswith("eval_") for key in entry):
            prompts = _evaluated_prompts(entry, prefix=min(timed, key=len, default="eval"))
            before = evaluations.get(entry["step"], 0)
            evaluations[entry["step"]] = None if prompts is None or before is None else before + prompts
        elif "train_runtime" not in entry:
            training[entry["step"]] = entry

    interval = int(finite(logged.get("eval_steps")) or 0)
    is_not_yet_due = last < interval and interval != _DEFAULT_INTERVAL
    evaluates_by_steps = interval > 0 and (interval in evaluations or is_not_yet_due)
    means = {
        key.removeprefix("rewards/").removesuffix("/mean"): mean
        for key, value in training.get(last, {}).items()
        if key.startswith("rewards/") and key.endswith("/mean") and (mean := finite(value)) is not None
    }
    means_are_of_one_step = last == 1 or last - 1 in training
    return _State(last, evaluations, interval if evaluates_by_steps else None, means if means_are_of_one_step else {})


def _evaluated_prompts(entry: dict[str, Any], prefix: str) -> int | None:
    """Returns how many prompts an evaluation had, from its time and its rate."""
    seconds, rate = finite(entry.get(f"{prefix}_runtime")), finite(entry.get(f"{prefix}_samples_per_second"))
    if not seconds or not rate:
        return None
    # The rate is rounded to three decimals. Too high a count only holds out a little more.
    return round(seconds * (rate + 0.0005)) or None


ADAPTER = Adapter(name=_NAME, recognise=_recognise, keys=_KEYS, group=_group, read=_read, default_kind=UNSEEN)

"""TRL's GRPO and RLOO trainers: `completions/completions_STEP.parquet`."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tracemill.adapters.base import Adapter, Skip, Unit
from tracemill.adapters.metadata import main_name, opening_task
from tracemill.adapters.records import UNSEEN, Record, recognise_container, records_in
from tracemill.adapters.rl.rendered import looks_rendered, set_rendered
from tracemill.adapters.rl.rollouts import Place, Rollout, above, number_in, set_scores, store
from tracemill.adapters.rl.trl_state import State, latest_state, state_files
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Phase, Trace
from tracemill.model.fields import expect, extra_fields
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps_or_none, finite
from tracemill.model.message import chain
from tracemill.providers.messages import to_conversation
from tracemill.reading import parquet_rows
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head
from tracemill.reading.held_out import logged_split
from tracemill.reading.listing import Listing

_NAME = "trl"
_KEYS = frozenset(("step", "prompt", "completion", "advantage"))


def _is_record(row: dict[str, Any]) -> bool:
    return row.keys() >= _KEYS


def _recognise(head: Head) -> str | None:
    """As JSON, the same keys are a row of verifiers."""
    return recognise_container(head, _KEYS, _is_record) if head.container == "parquet" else None


def _group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit | Skip]:
    """A unit is a step's file and then, if an earlier step had an evaluation, the file of the latest such step."""
    runs = defaultdict(list)
    for file in files:
        runs[above(file.folder, "completions")].append((number_in(file.name, r"_#\.parquet$"), file))
    for run, steps in runs.items():
        saved = state_files(run, listing)
        state, evaluated, evaluation = latest_state(saved), list[SourceFile](), None
        steps.sort(key=lambda entry: entry[0] or 0)
        for step, file in steps:
            context = _context(step, state, is_last=file is steps[-1][1])
            if context["holds"] in ("eval", "likely eval"):
                evaluated, evaluation = [file], context
                yield Unit([file], {"run": run, **context})
            else:
                yield Unit([file, *evaluated], {"run": run, **context, "evaluation": evaluation})
        yield from (Skip(file, "the state of a TRL run, which tells its evaluations apart") for file in saved)


def _context(step: int | None, state: State | None, is_last: bool) -> dict[str, Any]:
    """Says what a step's file `holds`: `train`, `eval`, `likely eval` or `unknown`."""
    if step == 0:
        # Only an evaluation logs before the first training step.
        return {"holds": "eval"}
    if state is None or step is None:
        return {"holds": "unknown"}
    if step in state.evaluations:
        return {"holds": "eval", "prompts": state.evaluations[step]}
    if step > state.step:
        return {"holds": "likely eval" if state.interval and step % state.interval == 0 else "unknown"}
    # A call of `evaluate` after the last checkpoint writes over the last file, which then has other means.
    return {"holds": "train", "means": state.means if is_last and step == state.step else {}}


def _read(unit: Unit, sink: Sink) -> None:
    records = list(records_in(unit.file, sink, _is_record))
    rows, context = [record.value for record in records], unit.context
    holds = "likely eval" if _differs_in_means(rows, context.get("means", {})) else context["holds"]
    if unit.files[1:] and _repeats(rows, unit.files[1], sink.record_limit):
        context = unit.context["evaluation"]
        holds = context["holds"]
    first_evaluated = _first_evaluated(rows, context.get("prompts")) if holds == "eval" else len(rows)
    for at, record in enumerate(records):
        phase: Phase | None = None
        if holds in ("train", "eval"):
            phase = "eval" if at >= first_evaluated else "train"
        with record as row:
            for rollout in list(_rollouts(row, record)):
                rollout.trace.held_out = "eval" if holds == "likely eval" else logged_split(row)
                store(rollout, _NAME, Place(unit.context["run"], phase=phase), record, sink)


def _first_evaluated(rows: list[dict[str, Any]], prompts: int | None) -> int:
    """Returns where the evaluation starts. If it has fewer rollouts than a training batch, some of those come first."""
    seen = set()
    for at in reversed(range(len(rows))):
        seen.add(stable_id(rows[at].get("prompt")))
        if prompts is not None and len(seen) > prompts:
            return at + 1
    return 0


def _repeats(rows: list[dict[str, Any]], evaluation: SourceFile, limit: int) -> bool:
    """Says whether the rows are the evaluation's again. A step that reuses its batch generates no new ones."""

    def texts(logged: Sequence[Any]) -> list[Any]:
        return [(row.get("prompt"), row.get("completion")) for row in logged if type(row) is dict]

    return texts(rows) == texts([row for _, row, _ in parquet_rows.rows(evaluation, limit)])


def _differs_in_means(rows: list[dict[str, Any]], means: dict[str, float]) -> bool:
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
    set_scores(trace, scores, main_name(scores))
    prompt, completion = row["prompt"], row["completion"]
    if type(prompt) is str and looks_rendered(prompt):
        yield Rollout(trace, set_rendered(trace, prompt, expect(completion, str, "`completion`")))
        return
    context, replies = (
        to_conversation([{"role": role, "content": logged}] if type(logged) is str else logged)
        for role, logged in (("user", prompt), ("assistant", completion))
    )
    for message in replies:
        message.sampled = message.role == "assistant"
    trace.messages = chain([*context, *replies])
    yield Rollout(trace, opening_task(trace.messages, {}))


ADAPTER = Adapter(name=_NAME, recognise=_recognise, keys=_KEYS, group=_group, read=_read, default_kind=UNSEEN)

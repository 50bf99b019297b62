"""TRL's GRPO and RLOO trainers: `completions/completions_STEP.parquet`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tracemill.adapters.kit.opening_prompt import opening_task
from tracemill.adapters.kit.provider_messages import chain, to_conversation
from tracemill.adapters.kit.records import Record, expect, extra_fields
from tracemill.adapters.rl.rendered import looks_rendered, set_rendered
from tracemill.adapters.rl.rollouts import Place, Rollout, above, rollout_adapter, set_scores
from tracemill.reading.files import SourceFile
from tracemill.schema.ids import stable_id
from tracemill.schema.tables import Trace
from tracemill.text.jsontext import dumps_or_none, finite

_KEYS = frozenset(("step", "prompt", "completion", "advantage"))


def _place(file: SourceFile) -> Place:
    """An evaluation writes over its step's file, and no column tells which a file holds. So the phase is unknown."""
    return Place(above(file.folder, "completions"))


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
    set_scores(trace, scores, next(iter(scores)) if len(scores) == 1 else None)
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


_ANY_CONTAINER = rollout_adapter("trl", _KEYS, _place, _rollouts)
# As JSON, the same keys are a row of verifiers.
ADAPTER = replace(_ANY_CONTAINER, recognise=lambda head: head.container == "parquet" and _ANY_CONTAINER.recognise(head))

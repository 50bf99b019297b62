"""Reads AReaL's `rollout/VERSION/TASK.jsonl`, and the same under `eval-rollout`."""

import re
from collections.abc import Iterator
from typing import Any

from tracemill.adapters.records import Record
from tracemill.adapters.rl.rollouts import Place, Rollout, above, number_in, rollout_adapter, set_rendered, set_scores
from tracemill.folder.schema.tables import Call, Phase, Trace
from tracemill.model.fields import expect, extra_fields
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps_or_none
from tracemill.reading.files import SourceFile

_KEYS = frozenset(("task_id", "sample_idx", "seqlen", "prompt_len", "prompt", "completion"))
_READ = frozenset(("seqlen", "prompt_len", "prompt", "completion", "reward"))


def _place(file: SourceFile) -> Place:
    found = re.search(r"(?<![^/])(eval-)?rollout/\d+$", file.folder)
    phase: Phase | None = None
    if found:
        phase = "eval" if found[1] else "train"
    run = above(file.folder, r"((eval-)?rollout/)?\d+")
    return Place(run, number_in(file.folder, "(?<![^/])#$"), phase)


def _rollouts(row: dict[str, Any], record: Record) -> Iterator[Rollout]:
    trace = Trace(trace_id=stable_id(record.path, record.line), extra=dumps_or_none(extra_fields(row, _READ)))
    set_scores(trace, {"reward": row.get("reward")}, "reward")
    # Untrained tokens between replies misplace the cut. The completion then holds a turn's start, and is not parsed.
    task = set_rendered(trace, expect(row["prompt"], str, "`prompt`"), expect(row["completion"], str, "`completion`"))
    trace.calls = [
        Call(
            node=len(trace.messages) - 1,
            input_tokens=row["prompt_len"],
            output_tokens=row["seqlen"] - row["prompt_len"],
        )
    ]
    yield Rollout(trace, task, row["task_id"])


ADAPTER = rollout_adapter("areal", _KEYS, _place, _rollouts)

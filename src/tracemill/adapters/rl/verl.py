"""Reads verl's `STEP.jsonl` files, in `rollout_data_dir` and `validation_data_dir`."""

import re
from collections.abc import Iterator
from typing import Any

from tracemill.adapters.records import Record
from tracemill.adapters.rl.rollouts import Place, Rollout, id_of, rollout_adapter, set_scores, task_json
from tracemill.folder.schema.tables import Message, Trace
from tracemill.model.fields import expect, extra_fields, identifier
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps_or_none
from tracemill.model.message import chain
from tracemill.reading.files import SourceFile

_KEYS = frozenset(("input", "output", "score", "step"))
_READ = _KEYS | {"gts", "uid"}
_PHASE_FOLDER = re.compile(
    r"(?i)(?:(?P<eval>val|valid|validation|eval|test)|train|training|rollouts?)([-_](data|dir|logs?|dumps?|rollouts?|generations))*"
)
# The end of a `uid` that tells the rollouts of one prompt apart.
_ROLLOUT_OF_SAMPLE = re.compile(r"_\d+_\d+$")


def _is_record(row: dict[str, Any]) -> bool:
    """Checks for verl's keys, and rules out Alpaca, whose records have `input` and `output` too."""
    return row.keys() >= _KEYS and "instruction" not in row and type(row["input"]) is type(row["output"]) is str


def _place(file: SourceFile) -> Place:
    """Returns a file's run and phase. No field tells training from validation, so the folder's name must."""
    parent, _, name = file.folder.rpartition("/")
    if named := _PHASE_FOLDER.fullmatch(name):
        return Place(parent or name, phase="eval" if named["eval"] else "train")
    return Place(file.folder)


def _rollouts(row: dict[str, Any], record: Record) -> Iterator[Rollout]:
    prompt = expect(row["input"], str, "`input`")
    reply = expect(row["output"], str, "`output`")
    rest = extra_fields(row, _READ)
    others = {name: rest.pop(name) for name in list(rest) if isinstance(rest[name], int | float)}
    trace = Trace(
        trace_id=id_of(record),
        logged_id=identifier(row.get("uid"), "`uid`"),
        step=row["step"],
        # Special tokens were dropped, so a role's name cannot be told from the same word in a message.
        rewritten=True,
        extra=dumps_or_none(rest),
        messages=chain([Message(role="user", content=prompt), Message(role="assistant", content=reply, sampled=True)]),
    )
    set_scores(trace, {"score": row["score"], **others}, "score")
    group = trace.logged_id and _ROLLOUT_OF_SAMPLE.sub("", trace.logged_id)
    yield Rollout(trace, (stable_id(prompt), task_json(answer=row.get("gts"))), group)


ADAPTER = rollout_adapter("verl", {"score"}, _place, _rollouts, is_record=_is_record)

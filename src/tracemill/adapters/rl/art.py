"""Reads OpenPipe ART's `trajectories/SPLIT/STEP.parquet`, and earlier versions' JSONL with a group on each line."""

from collections.abc import Iterator
from typing import Any

from tracemill.adapters.metadata import opening_task
from tracemill.adapters.records import Record
from tracemill.adapters.rl.rollouts import Place, Rollout, above, id_of, number_in, rollout_adapter, set_scores
from tracemill.folder.schema.tables import Call, Phase, Trace
from tracemill.model.fields import expect, extra_fields
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps_or_none, loads
from tracemill.model.message import chain
from tracemill.providers.messages import to_messages, to_reply
from tracemill.providers.stop_reasons import hit_limit
from tracemill.providers.tools import tools_text
from tracemill.reading.files import SourceFile

_COLUMNS = frozenset(("group_index", "reward", "messages"))
_READ = _COLUMNS | {"messages_and_choices", "metrics", "tools"}
_PHASES: dict[str, Phase] = {"train": "train", "val": "eval", "test": "eval", "eval": "eval"}


def _is_record(row: dict[str, Any]) -> bool:
    if type(row.get("trajectories")) is list:
        return any(type(each) is dict and "messages_and_choices" in each for each in row["trajectories"])
    return row.keys() >= _COLUMNS and any("trainable" in message for message in row["messages"])


def _place(file: SourceFile) -> Place:
    split = file.folder.rpartition("/")[2]
    return Place(
        above(file.folder, "(trajectories/)?(train|val|test|eval)|trajectories/[^/]+"),
        number_in(file.name, r"^#\."),
        _PHASES.get(split),
    )


def _rollouts(row: dict[str, Any], record: Record) -> Iterator[Rollout]:
    if "trajectories" not in row:
        yield _rollout(row, row["messages"], stable_id(record.path, record.line, row), row["group_index"])
        return
    for at, logged in enumerate(expect(row["trajectories"], list, "`trajectories`")):
        yield _rollout(logged, logged["messages_and_choices"], stable_id(id_of(record), at), record.line)


def _rollout(logged: dict[str, Any], entries: Any, trace_id: str, group: Any) -> Rollout:
    trace = Trace(
        trace_id=trace_id,
        tools=tools_text(logged.get("tools")),
        metrics=dumps_or_none(_decoded(logged.get("metrics"))),
        extra=dumps_or_none(extra_fields(logged, _READ)),
    )
    set_scores(trace, {"reward": logged.get("reward")}, "reward")
    for entry in expect(entries, list, "the messages"):
        _add_entry(trace, expect(entry, dict, "a message"))
    return Rollout(trace, opening_task(chain(trace.messages), {}), group)


def _add_entry(trace: Trace, entry: dict[str, Any]) -> None:
    """Adds a message, or an API choice with its call. ART trains a reply only if it was logged as a choice."""
    is_choice = "message" in entry
    said = extra_fields(entry["message"] if is_choice else entry, frozenset(("trainable",)))
    if "tool_calls" in said:
        said["tool_calls"] = _decoded(said["tool_calls"])
    trace.messages += to_reply(said) if is_choice else to_messages(said)
    # In Parquet a choice has become a message that is marked `trainable`.
    trace.messages[-1].sampled = is_choice or entry.get("trainable") is True
    if is_choice:
        reason = entry.get("finish_reason")
        trace.calls.append(Call(node=len(trace.messages) - 1, finish_reason=reason))
        trace.truncated = hit_limit(reason)


def _decoded(value: Any) -> Any:
    """Decodes a value that Parquet holds as JSON text."""
    return loads(value) if type(value) is str else value


ADAPTER = rollout_adapter("art", {"group_index", "trajectories"}, _place, _rollouts, is_record=_is_record)

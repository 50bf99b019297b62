"""What the logs of RL trainers share: a run over many step files, and one scored rollout in each record."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

from tracemill.adapters.base import Adapter, Skip, Unit
from tracemill.adapters.records import UNSEEN, Record, recognise_container, records_in
from tracemill.adapters.sink import Sink
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Episode, Phase, Run, Trace
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps, dumps_or_none, finite
from tracemill.reading.files import SourceFile
from tracemill.reading.framing import Frame
from tracemill.reading.head import Head
from tracemill.reading.held_out import logged_split
from tracemill.reading.listing import Listing
from tracemill.reading.token_json import Decoded


class Place(NamedTuple):
    """What a file's path says of its rollouts."""

    run: str
    step: int | None = None
    phase: Phase | None = None


class Rollout(NamedTuple):
    """A trace's own `step` and `phase` win over its file's."""

    trace: Trace
    # `task_key` and `task`.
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
    """A record has all of `keys`. With `is_record`, it has one of them and passes that test."""
    accepts = is_record or (lambda row: row.keys() >= keys)

    def recognise(head: Head) -> str | None:
        return recognise_container(head, keys, accepts)

    def group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit | Skip]:
        beside = {other.path: other for file in files for other in side_files(file, listing) if other}
        for file in files:
            if file.path not in beside:
                yield Unit([file], place_of(file)._asdict(), "lines" if file.kind == "lines" else None)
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
    trace, (task_key, task), group = rollout
    run_id = stable_id(format_name, place.run)
    trace.step, trace.phase = place.step if trace.step is None else trace.step, trace.phase or place.phase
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
    """With the content in it, an id from an earlier build never names another rollout that took its line."""
    return stable_id(record.path, record.line, record.raw.strip())


def above(folder: str, layout: str) -> str:
    """The run's folder: what is left without the trainer's own subfolders, which `layout` matches."""
    return re.sub(f"/(?:{layout})$", "", folder)


def number_in(text: str, pattern: str) -> int | None:
    """The last whole number that stands where `pattern` has a #."""
    found = re.findall(pattern.replace("#", r"(?<!\d)(\d{1,18})"), text)
    return int(found[-1]) if found else None


def task_json(**data: Any) -> str:
    return dumps({"type": "Task", "data": {name: value for name, value in data.items() if value is not None}})


def set_scores(trace: Trace, scores: Mapping[str, Any], main: str | None) -> None:
    """`main` is the reward. The others have weight 0, and `--reward` can choose one."""
    values = {name: _score(name, value) for name, value in scores.items()}
    trace.reward = None if main is None else values[main]
    entries = {
        name: None if score is None else {"score": score, "weight": float(name == main)}
        for name, score in values.items()
    }
    trace.rewards = dumps_or_none(entries)


def _score(name: str, value: Any) -> float | None:
    if value is not None and not isinstance(value, int | float) and finite(value) is None:
        raise BadRecord(f"`{name:.60}` is {value!r:.40}, which is not a number")
    return float(value) if type(value) is bool else finite(value)

"""Makes an adapter for records that each hold a conversation. A `Dialect` says what is particular to one format.

The dialect reads the conversation. The keys that mean the same in every format are read here: ids, model, tools,
scores, task and group.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from tracemill.adapters.base import Adapter, Unit, split_of
from tracemill.adapters.metadata import grouping_in, main_reward, opening_task
from tracemill.adapters.records import UNSEEN, Record, recognise_container, records_in
from tracemill.adapters.sink import Sink
from tracemill.adapters.transcripts import field_map
from tracemill.adapters.transcripts.shapes import has_rejected_beside, take_system
from tracemill.folder.schema.tables import Episode, Run, Trace
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps, dumps_or_none, finite
from tracemill.providers.tools import tools_text
from tracemill.reading import framing
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head
from tracemill.reading.json_array import IsRecord
from tracemill.reading.listing import Listing
from tracemill.reading.token_json import decode_frame

# The kind of a file that is one rollout.
DOCUMENT = "document"
# The kind of a file whose records are the messages of a conversation.
MESSAGES = "messages"
# Goes before the container in the kind of a file in which `--map` finds the conversation.
_MAPPED = "mapped "

ID_KEYS = ("id", "trace_id", "episode_id", "conversation_id", "uuid", "trajectory_id", "traj_id")
TASK_KEYS = ("answer", "reference_answer", "ground_truth", "solution")
MODEL_KEYS = ("model", "model_name")
SCORE_KEYS = ("reward", "score", "rewards", "scores", "resolved")
_SIDES = ("chosen", "rejected")
_VERDICTS = {"true": 1.0, "1": 1.0, "false": 0.0, "0": 0.0, "-1": None}


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """A format whose records each hold a conversation."""

    name: str
    keys: Set[str]
    is_record: IsRecord
    # Returns a record's traces. It removes the keys that it has read, and leaves those that `episode_of` reads.
    take: Callable[[dict[str, Any], SourceFile], list[Trace]]
    # Recognises files that are not JSONL, an array or Parquet. It returns `DOCUMENT`, or a kind in `readers`.
    find: Callable[[Head], str | None] = lambda _: None
    readers: Mapping[str, Callable[[SourceFile, Sink], Iterator[Record]]] = field(default_factory=dict)
    # Stores the records that it can read in bulk, and yields the others for `take`.
    quick_reader: Callable[[Iterable[Record], Run, Sink], Iterator[Record]] | None = None


def adapter_for(dialect: Dialect) -> Adapter:
    """Returns the adapter that reads a dialect."""
    return Adapter(
        name=dialect.name,
        keys=dialect.keys,
        recognise=lambda head: dialect.find(head) or recognise_container(head, dialect.keys, dialect.is_record),
        group=_group,
        read=partial(_read, dialect),
        default_kind=UNSEEN,
        skips_copies=True,
    )


def recognise_mapped(head: Head, paths: field_map.FieldMap) -> str | None:
    """Returns the kind of a file whose records have the conversation where `--map` says, or else None."""
    wanted = field_map.conversation_paths(paths)
    keys = {key for key in head.keys if wanted and f"{wanted[0]}.".startswith(f"{key}.")}
    container = recognise_container(head, keys, partial(field_map.fits, field_map=paths))
    return container and _MAPPED + container


def _group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit]:
    """Yields a unit for each file. JSONL and Parquet may be read in pieces."""
    return (Unit([file], split=split_of(str(file.kind).removeprefix(_MAPPED))) for file in files)


def _read(dialect: Dialect, unit: Unit, sink: Sink) -> None:
    """Stores an episode for each record of a file."""
    file, paths, is_record = unit.file, sink.field_map, dialect.is_record
    kind = str(file.kind)
    if kind.startswith(_MAPPED) or (kind == UNSEEN and field_map.conversation_paths(paths)):
        file = msgspec.structs.replace(file, kind=kind.removeprefix(_MAPPED))
        is_record = partial(field_map.fits, field_map=paths)
    else:
        # The file has a known shape, so `--map` only adds fields such as the reward.
        paths = {name: path for name, path in paths.items() if name not in field_map.CONVERSATION_FIELDS}
    reader = _document_records if kind == DOCUMENT else dialect.readers.get(kind)
    run = _run_of(dialect.name, file)
    records = reader(file, sink) if reader else records_in(file, sink, is_record)
    if dialect.quick_reader and not paths and not reader:
        records = dialect.quick_reader(records, run, sink)
    for record in records:
        with record as logged:
            rest = {key: value for key, value in logged.items() if value is not None}
            mapped, aside = {}, {}
            if paths:
                mapped = field_map.take_mapped(rest, paths)
                sink.counts[file.path].mapped |= {name for name, value in mapped.items() if value is not None}
                aside = field_map.stand_in(rest, mapped, paths)
            traces = dialect.take(rest, file)
            rest |= aside
            sink.episode(episode_of(record, run, rest, mapped, traces))
            run.model = traces[0].model
            sink.run(run)


def _run_of(format_name: str, file: SourceFile) -> Run:
    """Returns the run of a file: the file itself or, if it is one rollout, its folder."""
    path, name = file.path, file.name
    if file.kind in (DOCUMENT, MESSAGES):
        parent, _, folder_name = file.folder.rpartition("/")
        has_own_folder = parent and file.name.startswith(f"{folder_name}.")
        path = parent if has_own_folder else file.folder
        name = path.rpartition("/")[2]
    return Run(run_id=stable_id(format_name, path), format=format_name, name=name, path=path)


def _document_records(file: SourceFile, sink: Sink) -> Iterator[Record]:
    """Yields the one record of a file. A bare list is taken to be its messages."""
    frame, value, surrogates = decode_frame(framing.document(file, sink.record_limit))
    return sink.decoded(file, [(frame, {"messages": value} if type(value) is list else value, surrogates)])


def episode_of(record: Record, run: Run, rest: dict[str, Any], mapped: dict[str, Any], traces: list[Trace]) -> Episode:
    """Returns the episode of a record's traces, and fills in their ids, model, tools and rewards.

    `--map` decides first, then the dialect, then the usual keys. What is left in `rest` goes into `extra`.
    """
    # With the content in it, an id from an earlier build never names another conversation that took its line.
    episode_id = stable_id(record.path, record.line, record.value)
    episode = Episode(run_id=run.run_id, episode_id=episode_id, path=record.path, line=record.line, traces=traces)
    first = traces[0]
    _add_system(first, rest)
    tools = tools_text(mapped.get("tools") or rest.pop("tools", None) or rest.pop("functions", None))
    model = first.model or take_first(rest, MODEL_KEYS, (str,))
    instance = rest["instance_id"] if type(rest.get("instance_id")) is str else None
    logged_id = _text(mapped.get("id")) or first.logged_id or take_first(rest, ID_KEYS, (str, int)) or instance

    answers = {key: rest.pop(key) for key in TASK_KEYS if key in rest}
    episode.task_key, episode.task = opening_task(first.messages, answers)
    task_name = _text(mapped.get("task")) or first.task_key or instance
    # A number names a task only within its own file.
    is_global = bool(task_name) and finite(task_name) is None
    if task_name:
        episode.task_key = task_name if is_global else stable_id(run.run_id, task_name)
    mapped_grouping = {"group_id": mapped.get("group"), "global_step": mapped.get("step")}
    grouping = grouping_in(mapped_grouping, rest, rest.get("metadata"))
    grouping.apply(episode)

    if len(traces) == 2:
        _fill_pair(episode, logged_id, record.value)
    else:
        if is_global and (grouping.group, grouping.step, grouping.phase) == (None, None, None):
            # The rollouts of a named task lie in many shards of a dataset, or each in a run of its own.
            episode.group_id = stable_id(run.format, task_name)
        first.trace_id, first.logged_id = episode_id, logged_id
        _take_reward(first, rest, mapped)
    for trace in traces:
        trace.model, trace.tools, trace.extra = model, tools, dumps_or_none(rest)
        if task_name:
            trace.family = episode.task_key
    return episode


def _fill_pair(episode: Episode, logged_id: str | None, logged: dict[str, Any]) -> None:
    """Makes the two sides of a preference record one group, and gives each its ids and reward."""
    episode.group_id = episode.episode_id
    for side, trace in zip(_SIDES, episode.traces, strict=True):
        trace.trace_id = stable_id(episode.episode_id, side)
        trace.logged_id = logged_id and f"{logged_id}/{side}"
        trace.preferred = side == "chosen"
        trace.reward, trace.rewards = main_reward({"preferred": float(trace.preferred)})
    if "chosen" not in logged and has_rejected_beside(logged):
        # The record is the chosen conversation, whatever stands beside it.
        chosen = episode.traces[0]
        chosen.trace_id, chosen.logged_id = episode.episode_id, logged_id


def _take_reward(trace: Trace, rest: dict[str, Any], mapped: dict[str, Any]) -> None:
    """Sets a trace's scores from its record, and picks the one that is the reward."""
    scores = take_scores(rest, trace.preferred)
    if "reward" in mapped:
        scores["reward"] = mapped["reward"]
    # A KTO label is the record's own verdict, whatever else was measured.
    is_labelled = trace.preferred is not None and "reward" not in scores
    trace.reward, trace.rewards = main_reward(scores, "label" if is_labelled else None)


def take_scores(rest: dict[str, Any], label: bool | None) -> dict[str, float | None]:
    """Removes the scores from `rest`, and returns them by name, with the KTO label if there is one."""
    scores: dict[str, Any] = {} if label is None else {"label": label}
    scores |= {key: rest.pop(key) for key in ("reward", "score") if _is_score(rest.get(key))}
    for key in ("rewards", "scores"):
        named = rest.get(key)
        if type(named) is dict and all(value is None or _is_score(value) for value in named.values()):
            scores |= {name: value for name, value in rest.pop(key).items() if name not in scores}
    # Outside a trajectory dataset, `target` is as likely an answer, and `verified` a reviewer's mark.
    for key in ("resolved", "target", "verified") if "instance_id" in rest else ("resolved",):
        if key in rest and (verdict := str(rest[key]).lower().removesuffix(".0")) in _VERDICTS:
            scores[key] = _VERDICTS[verdict]
            del rest[key]
    return {name: float(value) if type(value) is bool else finite(value) for name, value in scores.items()}


def take_first(rest: dict[str, Any], keys: tuple[str, ...], kinds: tuple[type, ...]) -> str | None:
    """Removes the first of these keys whose value has one of these types, and returns the value as text."""
    for key in keys:
        if type(rest.get(key)) in kinds:
            return str(rest.pop(key))
    return None


def _add_system(trace: Trace, rest: dict[str, Any]) -> None:
    """Puts a system prompt that lies beside the messages ahead of them, unless they open with one."""
    if trace.messages and trace.messages[0].role != "system" and (system := take_system(rest)):
        for message in trace.messages:
            message.parent = 0 if message.parent is None else message.parent + 1
        for call in trace.calls:
            call.node = None if call.node is None else call.node + 1
        trace.messages.insert(0, system)


def _text(value: Any) -> str | None:
    return value if value is None or type(value) is str else dumps(value)


def _is_score(value: Any) -> bool:
    return isinstance(value, int | float) or finite(value) is not None

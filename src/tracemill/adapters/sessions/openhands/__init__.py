"""OpenHands events, of version 0 or of the SDK: a list of them, a folder of them, or the rows of an evaluation.

This module finds the events. `version0` and `sdk` each read one generation of them into a `session.Session`.

The actions of one response are one reply. Results get the lines that OpenHands adds, such as the exit code. A
condensation's summary takes the place of the forgotten events, and what a `recall` found is a user turn.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from tracemill.adapters.base import Adapter, Skip, Split, Unit
from tracemill.adapters.metadata import main_reward
from tracemill.adapters.records import Record, objects_in
from tracemill.adapters.sessions.files import store_session, with_losses
from tracemill.adapters.sessions.openhands import sdk, version0
from tracemill.adapters.sessions.openhands.session import Event, Session
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Episode, Run, Trace
from tracemill.model.fields import expect, identifier
from tracemill.model.ids import stable_id
from tracemill.model.incomplete import Gap
from tracemill.model.jsontext import dumps, dumps_or_none, finite
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head
from tracemill.reading.listing import Listing

NAME = "openhands"

_SPLITS: dict[str, Split] = {"jsonl": "lines", "parquet": "parquet"}
_EVENT_FILE = re.compile(r"(?:event-)?(\d+)(?:-[\w-]+)?\.json")
_KEYS = frozenset(("instance_id", "action", "observation", "kind"))
# Words in a row's `error` that show that a limit ended it.
_LIMITS = ("maximum iteration", "max_iterations", "MaxIterationsReached", "maximum budget")


def recognise(head: Head) -> str | None:
    found = head.first_objects(_is_event)
    if any(map(_is_row, found)):
        return "rows"
    return "events" if found and _is_event(found[0]) else None


def group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit | Skip]:
    """Groups a folder that has a file for each event with its `base_state.json`. Any other file stands alone."""
    folders = defaultdict(list)
    for file in files:
        name = file.folder.rpartition("/")[2]
        if file.kind == "rows":
            yield Unit([file], split=_SPLITS.get(file.name.rpartition(".")[2]))
        elif name == "event_cache":
            yield Skip(file, "a cache of the events in the folder beside it")
        elif _EVENT_FILE.fullmatch(file.name) and (name == "events" or file.name.startswith("event-")):
            folders[file.folder].append(file)
        else:
            yield Unit([file])
    for folder, found in folders.items():
        # A damaged event is not recognised, and must still be seen to be missing.
        siblings = (file for file in listing.below(folder) if file.folder == folder and not file.format)
        events = [*found, *(file for file in siblings if _EVENT_FILE.fullmatch(file.name))]
        state = listing.find(folder, "../base_state.json")
        yield Unit([*sorted(events, key=_event_number), *([state] if state else [])], {"events": len(events)})


def read(unit: Unit, sink: Sink) -> None:
    if unit.file.kind == "rows":
        for record in objects_in(unit.file, sink, _is_row):
            with record as row:
                _read_row(row, record.line, unit.file, sink)
        return
    session = _read_folder(unit, sink) if unit.context else _read_list(unit.file, sink)
    trace = session.finish(None)
    if trace.messages:
        store_session(sink, NAME, trace.trace_id, [trace])


def _read_list(file: SourceFile, sink: Sink) -> Session:
    """Reads a file that holds all the events of a conversation."""
    session = Session(file.path)
    for record, follows_loss in with_losses(objects_in(file, sink, _is_event), file, sink):
        if follows_loss:
            session.replay.mark_gap(Gap.LOST_RECORD)
        _read_record(session, record)
    return session


def _read_folder(unit: Unit, sink: Sink) -> Session:
    """Reads a folder that has a file for each event. The unit lists those, and then any `base_state.json`."""
    session = Session(unit.file.folder)
    count = unit.context["events"]
    for file in unit.files[count:]:
        for record in sink.document(file):
            with record as state:
                session.trace.logged_id = identifier(state.get("id"), "`id`")
                stats = state.get("stats") or {}
                for metrics in (stats.get("usage_to_metrics") or {}).values():
                    session.add_usages(metrics)
    for file in unit.files[:count]:
        for record in sink.document(file):
            _read_record(session, record)
        if sink.counts[file.path].rejected:
            session.replay.mark_gap(Gap.LOST_RECORD)
    return session


def _read_row(row: dict[str, Any], line: int, file: SourceFile, sink: Sink) -> None:
    """Stores one row of an evaluation as an episode. The file is its run."""
    instance_id = identifier(row["instance_id"], "`instance_id`")
    settings = (row.get("metadata") or {}).get("llm_config") or {}
    session = Session(file.path, line, settings.get("max_message_chars"))
    session.add_usages(row.get("metrics") or {})
    history = expect(row["history"], list, "`history`")
    # The oldest logs pair each action with its observation.
    events = [event for entry in history for event in (entry if type(entry) is list else [entry])]
    if len({str(event.get("id")) for event in events}) == len(events):
        session.event_digests = None
    for event in events:
        _read_event(session, event)
    trace = session.finish(instance_id)
    trace.logged_id = instance_id
    _note_outcome(trace, row)
    run = Run(run_id=stable_id(NAME, file.path), format=NAME, name=file.name, path=file.path, model=trace.model)
    # A number names a task only within its own file.
    task_key = instance_id if finite(instance_id) is None else stable_id(run.run_id, instance_id)
    trace.family = task_key
    sink.episode(
        Episode(
            run_id=run.run_id,
            episode_id=trace.trace_id,
            group_id=task_key and stable_id(NAME, task_key),
            task_key=task_key,
            task=trace.task,
            ok=trace.ok,
            errors=dumps([row["error"]]) if row.get("error") else None,
            path=file.path,
            line=line,
            extra=dumps_or_none({name: row[name] for name in ("test_result", "report") if row.get(name)}),
            traces=[trace] if trace.messages else [],
        )
    )
    sink.run(run)


def _note_outcome(trace: Trace, row: dict[str, Any]) -> None:
    """Gives a trace the row's verdict as its reward, and the row's error as its ending."""
    reports = [row, row.get("report"), row.get("test_result"), (row.get("test_result") or {}).get("report")]
    verdict = next((each["resolved"] for each in reports if type(each) is dict and "resolved" in each), None)
    if verdict in (0, 1):
        trace.reward, trace.rewards = main_reward({"resolved": float(verdict)})
    if error := row.get("error"):
        trace.stop_condition = str(error)[:200]
        trace.ok = trace.truncated = any(limit in str(error) for limit in _LIMITS)


def _read_record(session: Session, record: Record) -> None:
    with record as event:
        if skip_reason := _read_event(session, event):
            record.skip(skip_reason)


def _read_event(session: Session, event: Event) -> str | None:
    """Adds an event to the session, or returns why it is no part of the conversation."""
    if session.event_digests is not None and event.get("id") is not None and event.get("timestamp"):
        digest = stable_id(event)
        if digest in session.event_digests:
            return "an event that was logged twice"
        session.event_digests.add(digest)
    session.first_event = session.first_event or [event.get("id"), event.get("timestamp")]
    return sdk.read_event(session, event) if "kind" in event else version0.read_event(session, event)


def _is_event(value: Any) -> bool:
    if type(value) is not dict or "messages" in value or not ("source" in value or "message" in value):
        return False
    if type(value.get("kind")) is str and value["kind"].endswith(("Event", "Condensation", "Request", "Observation")):
        return value.get("source") in ("agent", "user", "environment", "hook") and "id" in value
    shapes = (("action", "args"), ("observation", "extras"))
    return any(type(value.get(kind)) is str and type(value.get(body)) is dict for kind, body in shapes)


def _is_row(value: dict[str, Any]) -> bool:
    """Checks for a row of an evaluation. One that also has `messages` is a dataset's conversion, and read as a chat."""
    if "messages" in value or not value.keys() >= {"instance_id", "history"}:
        return False
    with suppress(LookupError, TypeError):
        first = value["history"][0]
        return _is_event(first[0] if type(first) is list else first)
    return "test_result" in value


def _event_number(file: SourceFile) -> int:
    found = _EVENT_FILE.fullmatch(file.name)
    return int(found[1]) if found else 0


ADAPTER = Adapter(name=NAME, recognise=recognise, keys=_KEYS, group=group, read=read, default_kind="events")

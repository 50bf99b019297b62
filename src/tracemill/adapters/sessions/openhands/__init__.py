"""OpenHands events, of version 0 or of the SDK: a list of them, a folder of them, or the rows of an evaluation."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from tracemill.adapters.base import Adapter, Skip, Unit
from tracemill.adapters.metadata import main_reward
from tracemill.adapters.records import Record, expect, identifier, objects_in
from tracemill.adapters.sessions.openhands import sdk, version0
from tracemill.adapters.sessions.openhands.session import Event, Session
from tracemill.adapters.sessions.session_files import after_losses
from tracemill.adapters.sessions.session_log import LOST_RECORD
from tracemill.adapters.sessions.sessions import store_session
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Episode, Run
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps, dumps_or_none, finite
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head
from tracemill.reading.listing import Listing

NAME = "openhands"

_EVENT_FILE = re.compile(r"(?:event-)?(\d+)(?:-[\w-]+)?\.json")
_KEYS = frozenset(("instance_id", "action", "observation", "kind"))
_LIMITS = ("maximum iteration", "max_iterations", "MaxIterationsReached", "maximum budget")


def recognise(head: Head) -> str | None:
    found = head.first_objects(_is_event)
    return "rows" if any(map(_is_row, found)) else "events" if found and _is_event(found[0]) else None


def group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit | Skip]:
    folders = defaultdict(list)
    for file in files:
        name = file.folder.rpartition("/")[2]
        if file.kind == "rows":
            yield Unit([file], split="lines" if file.name.endswith(".jsonl") else None)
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
        yield Unit([*sorted(events, key=_number), *([state] if state else [])], {"events": len(events)})


def read(unit: Unit, sink: Sink) -> None:
    if unit.file.kind == "rows":
        for record in objects_in(unit.file, sink, _is_row):
            with record as row:
                _read_row(row, record, unit.file, sink)
        return
    session, count = Session(unit.file.folder if unit.context else unit.file.path), unit.context.get("events", 1)
    for record in (record for state in unit.files[count:] for record in sink.document(state)):
        with record as state:
            session.log.trace.logged_id = identifier(state.get("id"), "`id`")
            for metrics in ((state.get("stats") or {}).get("usage_to_metrics") or {}).values():
                session.add_usages(metrics)
    for file in unit.files[:count]:
        records = sink.document(file) if unit.context else objects_in(file, sink, _is_event)
        for record, lost in after_losses(records, file, sink):
            if lost:
                session.log.lose(LOST_RECORD)
            with record as event:
                if reason := _read_event(session, event):
                    record.skip(reason)
        if unit.context and sink.counts[file.path].rejected:
            session.log.lose(LOST_RECORD)
    trace = session.finish(None)
    if trace.messages:
        store_session(sink, NAME, trace.trace_id, [trace])


def _read_row(row: dict[str, Any], record: Record, file: SourceFile, sink: Sink) -> None:
    instance, settings = identifier(row["instance_id"], "`instance_id`"), (row.get("metadata") or {}).get("llm_config")
    session = Session(file.path, record.line, (settings or {}).get("max_message_chars"))
    session.add_usages(row.get("metrics") or {})
    for entry in expect(row["history"], list, "`history`"):
        # The oldest logs pair each action with its observation.
        for event in entry if type(entry) is list else [entry]:
            _read_event(session, event)
    trace, error = session.finish(instance), row.get("error")
    reports = [row, row.get("report"), row.get("test_result"), (row.get("test_result") or {}).get("report")]
    verdict = next((each["resolved"] for each in reports if type(each) is dict and "resolved" in each), None)
    if verdict in (0, 1):
        trace.reward, trace.rewards = main_reward({"resolved": float(verdict)})
    trace.logged_id = instance
    if error:
        trace.stop_condition, trace.truncated = str(error)[:200], any(limit in str(error) for limit in _LIMITS)
        trace.ok = trace.truncated
    run = Run(run_id=stable_id(NAME, file.path), format=NAME, name=file.name, path=file.path, model=trace.model)
    # A number names a task only within its own file.
    task_key = instance if finite(instance) is None else stable_id(run.run_id, instance)
    trace.family = task_key
    sink.episode(
        Episode(
            run_id=run.run_id,
            episode_id=trace.trace_id,
            group_id=task_key and stable_id(NAME, task_key),
            task_key=task_key,
            task=trace.task,
            ok=trace.ok,
            errors=dumps([error]) if error else None,
            path=file.path,
            line=record.line,
            extra=dumps_or_none({name: row[name] for name in ("test_result", "report") if row.get(name)}),
            traces=[trace] if trace.messages else [],
        )
    )
    sink.run(run)


def _read_event(session: Session, event: Event) -> str | None:
    """Why the event is no part of the conversation, if it is not."""
    if event.get("id") is not None and event.get("timestamp"):
        if (digest := stable_id(event)) in session.seen:
            return "an event that was logged twice"
        session.seen.add(digest)
    session.first = session.first or [event.get("id"), event.get("timestamp")]
    return sdk.read_event(session, event) if "kind" in event else version0.read_event(session, event)


def _is_event(value: Any) -> bool:
    if type(value) is not dict or "messages" in value or not ("source" in value or "message" in value):
        return False
    if type(value.get("kind")) is str and value["kind"].endswith(("Event", "Condensation", "Request", "Observation")):
        return value.get("source") in ("agent", "user", "environment", "hook") and "id" in value
    shapes = (("action", "args"), ("observation", "extras"))
    return any(type(value.get(kind)) is str and type(value.get(body)) is dict for kind, body in shapes)


def _is_row(value: dict[str, Any]) -> bool:
    """A row that also has `messages` is a dataset's conversion, and is read as that."""
    if "messages" in value or not value.keys() >= {"instance_id", "history"}:
        return False
    with suppress(LookupError, TypeError):
        first = value["history"][0]
        return _is_event(first[0] if type(first) is list else first)
    return "test_result" in value


def _number(file: SourceFile) -> int:
    found = _EVENT_FILE.fullmatch(file.name)
    return int(found[1]) if found else 0


ADAPTER = Adapter(name=NAME, recognise=recognise, keys=_KEYS, group=group, read=read, default_kind="events")

"""Reads Arbor sessions, each of which has an idea tree, an event stream and the coordinator's conversation.

This file finds a session's files, and `read` puts together what `ideas.py`, `events.py` and `conversation.py` make of
them. `walltime.py` is the adapter for wall-time campaigns.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tracemill.adapters.arbor.conversation import Coordinator, from_saved_history, from_token_trace
from tracemill.adapters.arbor.events import EventLog, text
from tracemill.adapters.arbor.ideas import IdeaTree, all_ideas, read_tree
from tracemill.adapters.base import Adapter, Skip, Unit
from tracemill.adapters.metadata import task_column
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Episode, Run, Trace
from tracemill.model.fields import expect
from tracemill.model.ideas.changes import SETTINGS_EVENT, SETTINGS_FILE, SETTINGS_KEY, apply_change, empty_tree
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps, dumps_or_none
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head
from tracemill.reading.listing import Listing

# For each kind of file, its usual places in a session, best first.
_PLACES = {
    "tree": (".coordinator/idea_tree.json", "idea_tree.json", "tree.json"),
    "events": ("events.jsonl",),
    "tokens": ("tokens.jsonl",),
    "messages": (".coordinator/messages.jsonl",),
    "findings": ("findings.jsonl",),
    "settings": (SETTINGS_FILE,),
}
_EVENT_TYPE = re.compile(r"(session|idea|cycle|executor|eval|llm|tool|progress|convergence|user)\.\w+")
_SIDE_FILE = re.compile(
    r"(\.coordinator|experiments|\.arbor/tool_results)/.*|\.arbor/experiments\.jsonl|experience\.jsonl"
    r"|trajectory\.jsonl|run_stats\.json|REPORT\.md|EXPERIENCE\.md|COORDINATOR_FINAL_REPORT\.txt|(idea_)?tree\.json"
)
# What Arbor's MCP tools call the root when no task was given. It says nothing about which task this is.
_MCP_ROOT_TITLE = "Research session"


def recognise(head: Head) -> str | None:
    for record in head.records:
        if record.keys() >= {"ts", "type", "data"} and _EVENT_TYPE.fullmatch(str(record["type"])):
            return "events"
        if record.keys() >= {"turn", "messages", "output"}:
            return "tokens"
        if SETTINGS_KEY in record:
            return "settings"
    if "/.coordinator/messages.jsonl" in head.file.location:
        return "messages"
    if head.file.path.endswith("/.coordinator/recorder.lock"):
        # It marks a recording that may have no ideas or calls, so that its empty trajectory.jsonl is known.
        return "lock"
    if head.file.name == "idea_tree.json":
        return "tree"
    is_object = head.data.lstrip().startswith(b"{")
    is_tree = is_object and "nodes" in head.record_keys and head.opens_with_keys("hypothesis", "parent_id")
    return "tree" if is_tree and (head.opens_with_keys("root_id") or head.file.name == "tree.json") else None


def group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit | Skip]:
    """Yields a unit for each session folder, skips its working files, and reads any other file as its own session."""
    by_folder = defaultdict(list)
    for file in files:
        by_folder[file.folder.removesuffix("/.coordinator")].append(file)
    for folder, found in by_folder.items():
        session = _session_files(folder, found, listing)
        taken = {file.path for file in session.values()}
        if "messages" in session and "tokens" in session and session["tokens"].kind == "tokens":
            yield Skip(session.pop("messages"), "tokens.jsonl holds the same conversation, unabridged")
        if session:
            yield Unit(list(session.values()), {"path": folder, "kinds": list(session)})
        for file in listing.below(folder):
            if file.path in taken:
                continue
            if file.format in (None, "arbor") and _SIDE_FILE.fullmatch(f"{file.folder}/{file.name}", len(folder) + 1):
                taken.add(file.path)
                yield Skip(file, "a report or working file of an Arbor session")
        for file in found:
            if file.path not in taken:
                yield Unit([file], {"path": file.path, "kinds": [file.kind]})


def _session_files(folder: str, recognised: list[SourceFile], listing: Listing) -> dict[str, SourceFile]:
    """Returns a session's file of each kind: the one in its usual place, or else the only one of that kind."""
    session = {}
    for kind, places in _PLACES.items():
        usual = (listing.find(folder, place) for place in places)
        # A file in its usual place belongs to the session even if it is too damaged to recognise.
        candidates = [file for file in usual if file and file.format in (None, "arbor")]
        renamed = [file for file in recognised if file.kind == kind]
        if candidates or len(renamed) == 1:
            session[kind] = (candidates or renamed)[0]
    return session


def read(unit: Unit, sink: Sink) -> None:
    """Stores one session: a run, its ideas, and one episode that holds the coordinator's trace."""
    files = dict(zip(unit.context["kinds"], unit.files, strict=True))
    path = unit.context["path"]
    run_id = stable_id("arbor", path)
    tree, log = _read_ideas(files, run_id, sink)
    findings = _read_findings(files["findings"], sink) if "findings" in files else []
    conversation, source = _read_conversation(files, log, sink)
    if not any(sink.counts[file.path].stored for file in unit.files):
        # Files that are empty or wholly rejected show no session.
        return

    task = text(log.start.get("task")) or tree.task
    model = text(log.start.get("model")) or next((call.model for call in conversation.calls if call.model), None)
    sink.run(
        Run(
            run_id=run_id,
            format="arbor",
            name=path.rpartition("/")[2],
            path=path,
            model=model,
            task=task,
            metric_direction=tree.direction,
            baseline_score=tree.baseline,
            findings=dumps_or_none(findings),
            extra=tree.extra,
        )
    )
    if files.keys() == {"settings"}:
        return
    sink.ideas(all_ideas(tree, log), log.attempts)
    trace = Trace(
        trace_id=stable_id(run_id, "coordinator"),
        agent="coordinator",
        model=model,
        tools=conversation.tools,
        messages=conversation.messages,
        calls=conversation.calls,
        timings=log.timings,
    )
    sink.episode(
        Episode(
            run_id=run_id,
            episode_id=run_id,
            task_key=stable_id(task) if task and task != _MCP_ROOT_TITLE else None,
            task=task_column({"prompt": task}) if task else None,
            path=(source or unit.file).path,
            line=1,
            traces=[trace],
        )
    )


def _read_ideas(files: dict[str, SourceFile], run_id: str, sink: Sink) -> tuple[IdeaTree, EventLog]:
    """Reads the idea tree and then the events, which may hold changes that the tree lacks."""
    tree, log = IdeaTree(), EventLog(run_id, empty_tree())
    if "settings" in files:
        tree = _read_settings(files["settings"], run_id, sink)
    if "tree" in files:
        for record in sink.document(files["tree"]):
            with record as logged:
                tree = read_tree(logged, run_id)
                log.tree = logged
    if "events" in files:
        log.read(files["events"], sink)
    if log.tree_was_behind:
        tree = read_tree(log.tree, run_id)
    return tree, log


def _read_settings(file: SourceFile, run_id: str, sink: Sink) -> IdeaTree:
    """Returns a tree with no ideas that has the settings of a recorder's last line. Any session overrides them."""
    tree = IdeaTree()
    for record in sink.records(file):
        with record as logged:
            unset = {"task": "", "metric_direction": "maximize", "baseline_score": None, "revision": 1}
            settings = expect(logged[SETTINGS_KEY], dict, f"`{SETTINGS_KEY}`")
            apply_change(changed := empty_tree(), SETTINGS_EVENT, unset | settings)
            tree = read_tree(changed, run_id)
    return tree


def _read_findings(file: SourceFile, sink: Sink) -> list[Any]:
    findings = []
    for record in sink.records(file):
        with record as logged:
            # It is stored inside a list, so this rejects one that would then be nested too deeply.
            dumps([logged])
            findings.append(logged)
    return findings


def _read_conversation(
    files: dict[str, SourceFile], log: EventLog, sink: Sink
) -> tuple[Coordinator, SourceFile | None]:
    """Returns the coordinator's conversation from the best file that has it, and that file."""
    tokens, history = files.get("tokens"), files.get("messages")
    if tokens and (tokens.kind == "tokens" or not history):
        return from_token_trace(tokens, log.calls, sink), tokens
    if tokens:
        for record in sink.records(tokens):
            record.reject("not a model call: it needs `turn`, `messages` and `output`")
    return from_saved_history(history, log.calls, sink), history


ADAPTER = Adapter(name="arbor", recognise=recognise, group=group, read=read, default_kind="events")

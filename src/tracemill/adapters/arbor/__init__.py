"""Arbor sessions: an idea tree, an event stream and the coordinator's conversation."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tracemill.adapters.arbor.session import read
from tracemill.adapters.base import Adapter, Skip, Unit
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
}
_EVENT_TYPE = re.compile(r"(session|idea|cycle|executor|eval|llm|tool|progress|convergence|user)\.\w+")
_SIDE_FILE = re.compile(
    r"(\.coordinator|experiments|\.arbor/tool_results)/.*|\.arbor/experiments\.jsonl|experience\.jsonl"
    r"|trajectory\.jsonl|run_stats\.json|REPORT\.md|EXPERIENCE\.md|COORDINATOR_FINAL_REPORT\.txt|(idea_)?tree\.json"
)


def recognise(head: Head) -> str | None:
    for record in head.records:
        if record.keys() >= {"ts", "type", "data"} and _EVENT_TYPE.fullmatch(str(record["type"])):
            return "events"
        if record.keys() >= {"turn", "messages", "output"}:
            return "tokens"
    if "/.coordinator/messages.jsonl" in head.file.location:
        return "messages"
    if head.file.path.endswith("/.coordinator/recorder.lock"):
        # It marks a recording that may have no ideas or calls, so that its empty trajectory.jsonl is known.
        return "lock"
    if head.file.name == "idea_tree.json":
        return "tree"
    is_tree = head.opens_with_keys("nodes", "hypothesis", "parent_id") and head.data.lstrip().startswith(b"{")
    return "tree" if is_tree and (head.opens_with_keys("root_id") or head.file.name == "tree.json") else None


def group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit | Skip]:
    by_folder = defaultdict(list)
    for file in files:
        by_folder[file.folder.removesuffix("/.coordinator")].append(file)
    for folder, found in by_folder.items():
        session = {}
        for kind, places in _PLACES.items():
            usual = (listing.find(folder, place) for place in places)
            # A file in its usual place belongs to the session even if it is too damaged to recognise.
            candidates = [file for file in usual if file and file.format in (None, "arbor")]
            renamed = [file for file in found if file.kind == kind]
            if candidates or len(renamed) == 1:
                session[kind] = (candidates or renamed)[0]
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


ADAPTER = Adapter(name="arbor", recognise=recognise, group=group, read=read, default_kind="events")

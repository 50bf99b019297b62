"""Gemini CLI's chats: one JSON object, or JSONL that writes a message again each time it grows."""

from collections.abc import Iterator

from tracemill.adapters.iso_times import epoch_seconds
from tracemill.adapters.records import objects_in
from tracemill.adapters.sessions.gemini_cli.history import Chat, replay
from tracemill.adapters.sessions.session_files import Authors, Origin, after_losses, session_adapter, texts_at
from tracemill.adapters.sessions.session_log import SessionLog
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Trace
from tracemill.model.ids import stable_id
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head, top_level_keys

_RESTARTED = "a history that was carried over from another file and is not logged"


def origin_of(head: Head) -> Origin | None:
    opening = top_level_keys(head.data.lstrip().removeprefix(b"["), until="projectHash")
    if not any("projectHash" in keys for keys in (*head.records, opening)):
        return None
    started = next(map(epoch_seconds, texts_at("startTime", head.data)), None)
    ids = texts_at("sessionId", head.data)[:1]
    if "subagent" in texts_at("kind", head.data)[:1]:
        ids.append(_folder_name(head.file))
    return Origin(ids, started or 0.0)


def read_file(file: SourceFile, sink: Sink, authors: Authors) -> Iterator[tuple[Trace, str | None]]:
    chat = Chat()
    for record, lost in after_losses(objects_in(file, sink, lambda value: "projectHash" in value), file, sink):
        chat.changes += [("lost", None)] if lost else []
        with record:
            chat.read(record)
    session, is_subagent = chat.header.get("sessionId"), chat.header.get("kind") == "subagent"
    trace = Trace(trace_id=stable_id(session or file.path, chat.header.get("startTime")), path=file.path, line=1)
    trace.logged_id, trace.agent = session, "subagent" if is_subagent else "main"
    log = SessionLog(trace, authors)
    # Some versions begin a new file under the same id when they compress or clear the history.
    has_replies = any(entry.call for entry in chat.entries.values())
    if authors is not None and has_replies and not is_subagent:
        first = authors.setdefault(("session", session), trace.trace_id)
        if first != trace.trace_id and not chat.has_checkpoint:
            log.lose(_RESTARTED)
    replay(chat, log)
    if log.finish().messages:
        yield trace, _folder_name(file) if is_subagent else None


def _folder_name(file: SourceFile) -> str:
    """A subagent's chat lies in a folder named after its parent session."""
    return file.folder.rpartition("/")[2]


ADAPTER = session_adapter("gemini-cli", {"projectHash"}, origin_of, read_file)

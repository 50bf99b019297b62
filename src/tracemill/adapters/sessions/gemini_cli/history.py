"""The lines of a chat, as changes to its history. The last version of a message counts, so all are read first."""

from collections.abc import Hashable
from typing import Any

from tracemill.adapters.records import Record, expect, identifier
from tracemill.adapters.sessions.gemini_cli.entries import Entry, Logged, entry_of
from tracemill.adapters.sessions.session_log import LOST_RECORD, Keyed, Position, SessionLog
from tracemill.adapters.tree import identity
from tracemill.folder.schema.tables import Call, Message
from tracemill.providers.stop_reasons import hit_limit

_ENDINGS = {
    "Response truncated due to token limits": "max_tokens",
    "Response stopped due to malformed": "malformed_function_call",
    "Response stopped due to unexpected tool": "malformed_function_call",
    "Response stopped due to": "safety",
    "Response stopped for other reasons": "aborted",
}


class Chat:
    def __init__(self) -> None:
        self.header: Logged = {}
        self.entries: dict[str, Entry] = {}
        self.changes: list[tuple[str, Any]] = []
        self.has_checkpoint = False

    def read(self, record: Record) -> None:
        line = record.value
        if "$rewindTo" in line:
            self.changes.append(("rewind", identifier(line["$rewindTo"], "`$rewindTo`")))
        elif "$patch" in line:
            self._read_patch(line["$patch"])
        elif "messages" in expect(line.get("$set"), dict, "`$set`"):
            history = {str(logged["id"]): entry_of(logged) for logged in line["$set"]["messages"]}
            self.changes.append(("checkpoint", history))
            self.has_checkpoint = True
        elif "projectHash" in line:
            entries = list(map(entry_of, expect(line.get("messages"), list, "`messages`")))
            self.header = {name: identifier(line.get(name), f"`{name}`") for name in ("sessionId", "startTime", "kind")}
            for entry in entries:
                self._add(entry)
        elif "$set" in line or "id" not in line:
            record.skip("not a message: " + ("metadata" if "$set" in line else f"{line.get('type')!s:.60}"))
        else:
            self._add(entry_of(line))

    def _add(self, entry: Entry) -> None:
        if (key := str(entry.logged["id"])) not in self.entries:
            self.changes.append(("message", key))
        self.entries[key] = entry

    def _read_patch(self, patch: Logged) -> None:
        changed = {}
        for update in [*([patch] if "id" in patch else ()), *patch.get("updates", ())]:
            if known := self.entries.get(str(update["id"])):
                results = {call["id"]: call for call in update.get("toolCalls", ())}
                calls = [call | results.get(call["id"], {}) for call in known.logged.get("toolCalls") or ()]
                entry = entry_of(known.logged | update | {"toolCalls": calls})
                if _inputs(entry.rows) != _inputs(known.rows):
                    changed[str(update["id"])] = entry
        removed, order = (list(map(str, patch.get(name, ()))) for name in ("removeIds", "orderIds"))
        if changed or removed or order:
            self.changes.append(("patch", (changed, set(removed), dict.fromkeys(order))))


def replay(chat: Chat, log: SessionLog) -> None:
    before: dict[str, Position] = {}
    # A slash command is not sent. But a prompt may begin with a path, which shows when a reply follows.
    held: tuple[str, Entry] | None = None
    # The notice of a reply's ending is logged just after it, or just before.
    last: Call | None = None
    ending: str | None = None
    for change, value in chat.changes:
        if change == "message":
            entry, before[value] = chat.entries[value], log.position
            if entry.logged["type"] == "user":
                last = ending = None
            elif entry.call:
                entry.call.finish_reason, ending = ending, None
                last = None if entry.rows[0].tool_calls else entry.call
            elif (reason := _stop_reason(entry)) and last:
                last.finish_reason, log.trace.truncated = reason, hit_limit(reason)
            else:
                ending = reason or ending
            if held and entry.call:
                _add(log, *held)
            is_command = entry.logged["type"] == "user" and entry.rows and entry.rows[0].role == "user"
            held = (value, entry) if is_command and (entry.rows[0].content or "").startswith(("/", "?")) else None
            if not held:
                _add(log, value, entry)
        elif change == "rewind":
            log.rewind(before.get(value, Position()))
        elif change == "lost":
            log.lose(LOST_RECORD)
        else:
            _adopt(log, change, value)


def _stop_reason(notice: Entry) -> str | None:
    text = str(notice.logged.get("content"))
    return next((reason for words, reason in _ENDINGS.items() if words in text), None)


def _add(log: SessionLog, key: str, entry: Entry) -> None:
    rows, tip = entry.rows, log.position.tip
    if entry.logged["type"] == "info" and entry.logged.get("content") == "Request cancelled.":
        log.interrupt()
    if entry.call:
        reply, *rows = rows
        # A reply's calls are logged apart from its text, with no usage, if thoughts or a notice came between.
        is_rest = reply.tool_calls and not reply.content and entry.call.input_tokens is None
        if is_rest and tip and tip.message.role == "assistant" and not tip.message.tool_calls:
            tip.message.tool_calls = reply.tool_calls
            tip.message.incomplete = tip.message.incomplete or reply.incomplete
        else:
            log.reply(key, reply, entry.call)
    elif rows and rows[0].role == "tool":
        # Newer versions log the results beside their calls, and again as the next message.
        logged = set()
        while tip and tip.message.role != "assistant":
            logged.add(tip.message.tool_call_id or identity(tip.message))
            tip = tip.before
        rows = [row for row in rows if (row.tool_call_id or identity(row)) not in logged]
    log.add(key, rows)


def _adopt(log: SessionLog, change: str, value: Any) -> None:
    """Go on from the history that a checkpoint or a patch leaves. A reply stays as it was first logged."""
    known: dict[Any, list[Message]] = {}
    for key, message in log.context():
        known.setdefault(key, []).append(message)
    if change == "patch":
        changed, removed, order = value
        keys = [*(key for key in known if key not in order), *(key for key in order if key in known)]
        value = {key: changed.get(key) for key in keys if key not in removed}
    context: dict[Hashable, Keyed] = {}
    for key, entry in value.items():
        rows = entry.rows if entry else known[key]
        if rows and rows[0].role == "assistant" and key in known:
            rows = [known[key][0], *rows[1:]]
        for row in rows:
            context[row.tool_call_id or len(context)] = key, row
    if [identity(row) for _, row in context.values()] != [identity(row) for rows in known.values() for row in rows]:
        log.rewrite(list(context.values()))


def _inputs(rows: list[Message]) -> list[Hashable]:
    return [identity(row) for row in rows if row.role != "assistant"]

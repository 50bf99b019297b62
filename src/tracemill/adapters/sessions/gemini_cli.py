"""Gemini CLI's chats: one JSON object, or JSONL that writes a message again each time it grows.

The last version of a message counts, so `_Chat` first reads the whole file as a list of changes to the history.
`_Player` then replays those.

`$rewindTo` undoes turns, and `$patch` or a `$set` of `messages` changes the history from there on. A later file of the
same session is trained only if it logs the history that it began with.
"""

import re
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from tracemill.adapters.records import Record, checked, objects_in
from tracemill.adapters.sessions.files import AgentTrace, Authors, Origin, session_adapter, texts_at, with_losses
from tracemill.adapters.sessions.messages import INJECTED
from tracemill.adapters.sessions.replay import Keyed, Position, Replay
from tracemill.adapters.sink import Sink
from tracemill.adapters.tree import identity
from tracemill.errors import BadRecord
from tracemill.folder.schema.arrow import checker
from tracemill.folder.schema.tables import Call, Message, Trace
from tracemill.model.fields import expect, identifier
from tracemill.model.ids import stable_id
from tracemill.model.incomplete import Gap, Incomplete, holds
from tracemill.model.message import Outcome, Role
from tracemill.model.times import epoch_seconds
from tracemill.providers.blocks import new_call
from tracemill.providers.gemini import to_blocks
from tracemill.providers.messages import to_messages
from tracemill.providers.stop_reasons import hit_limit
from tracemill.providers.usage import token_counts, total
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head, top_level_keys

_NOTICES = ("info", "warning", "error")
# How the user messages that the client wrote begin.
_CLIENT_TEXT = ("<session_context>", "<hook_context>", "<state_snapshot>", "System: ")
# The turns that the client writes in the model's name.
_CLIENT_REPLIES = (
    "[The previous response was interrupted before it completed.]",
    "Binary content received. Proceeding with analysis.",
)
_NONZERO_EXIT = re.compile(r"^Exit Code: -?[1-9]", re.MULTILINE)
# The results of one reply's calls are logged within this many seconds.
_ONE_WRITE = 1.0
# The CLI logs no stop reason, only a notice of an unusual one.
_STOP_REASONS = {
    "Response truncated due to token limits": "max_tokens",
    "Response stopped due to malformed": "malformed_function_call",
    "Response stopped due to unexpected tool": "malformed_function_call",
    "Response stopped due to": "safety",
    "Response stopped for other reasons": "aborted",
}

Logged = dict[str, Any]


def origin_of(head: Head) -> Origin | None:
    """Recognises a chat, and returns the ids of its session and of any parent."""
    first_keys = top_level_keys(head.data.lstrip().removeprefix(b"["), until="projectHash")
    if not any("projectHash" in keys for keys in (*head.records, first_keys)):
        return None
    started = next(map(epoch_seconds, texts_at("startTime", head.data)), None)
    ids = texts_at("sessionId", head.data)[:1]
    if "subagent" in texts_at("kind", head.data)[:1]:
        ids.append(_parent_id(head.file))
    return Origin(ids, started or 0.0)


def read_file(file: SourceFile, sink: Sink, authors: Authors | None) -> Iterator[AgentTrace]:
    chat = _Chat()
    records = objects_in(file, sink, lambda value: "projectHash" in value)
    for record, follows_loss in with_losses(records, file, sink):
        if follows_loss:
            chat.changes.append(Gap.LOST_RECORD)
        with record:
            chat.read(record)
    session_id = chat.header.get("sessionId")
    is_subagent = chat.header.get("kind") == "subagent"
    trace = Trace(
        trace_id=stable_id(session_id or file.path, chat.header.get("startTime")),
        logged_id=session_id,
        agent="subagent" if is_subagent else "main",
        path=file.path,
        line=1,
    )
    replay = Replay(trace, authors)
    # Some versions begin a new file under the same id when they compress or clear the history.
    if authors is not None and not is_subagent and any(entry.call for entry in chat.entries.values()):
        first = authors.setdefault(("session", session_id), trace.trace_id)
        has_checkpoint = any(isinstance(change, _Checkpoint) for change in chat.changes)
        if first != trace.trace_id and not has_checkpoint:
            replay.mark_gap(Gap.CARRIED_OVER)
    _Player(replay).play(chat)
    if replay.finish().messages:
        yield AgentTrace(trace, _parent_id(file) if is_subagent else None)


def _parent_id(file: SourceFile) -> str:
    """Returns the id of the session that started a subagent, which is the name of the subagent's folder."""
    return file.folder.rpartition("/")[2]


class _Entry(NamedTuple):
    """One message of a chat. A reply's entry has a call, and holds the reply followed by its tool results."""

    logged: Logged
    messages: list[Message]
    call: Call | None = None


class _Append(NamedTuple):
    id: str


class _Rewind(NamedTuple):
    """Undoes the entry with this id and all after it."""

    id: str | None


class _Checkpoint(NamedTuple):
    """Replaces the whole history."""

    entries: dict[str, _Entry]


class _Patch(NamedTuple):
    """Changes, removes or reorders entries of the history."""

    changed: dict[str, _Entry]
    removed: set[str]
    order: list[str]


class _Chat:
    """A file's header, the last version of each entry by id, and the changes to its history in order."""

    def __init__(self) -> None:
        self.header: Logged = {}
        self.entries: dict[str, _Entry] = {}
        self.changes: list[_Append | _Rewind | _Checkpoint | _Patch | Gap] = []

    def read(self, record: Record) -> None:
        line = record.value
        if "$rewindTo" in line:
            self.changes.append(_Rewind(identifier(line["$rewindTo"], "`$rewindTo`")))
        elif "$patch" in line:
            self._read_patch(line["$patch"])
        elif "messages" in expect(line.get("$set"), dict, "`$set`"):
            self.changes.append(_Checkpoint({str(each["id"]): _read_entry(each) for each in line["$set"]["messages"]}))
        elif "projectHash" in line:
            entries = list(map(_read_entry, expect(line.get("messages"), list, "`messages`")))
            self.header = {name: identifier(line.get(name), f"`{name}`") for name in ("sessionId", "startTime", "kind")}
            for entry in entries:
                self._add(entry)
        elif "$set" in line:
            record.skip("not a message: metadata")
        elif "id" not in line:
            record.skip(f"not a message: {line.get('type')!s:.60}")
        else:
            self._add(_read_entry(line))

    def _add(self, entry: _Entry) -> None:
        entry_id = str(entry.logged["id"])
        if entry_id not in self.entries:
            self.changes.append(_Append(entry_id))
        self.entries[entry_id] = entry

    def _read_patch(self, patch: Logged) -> None:
        updates = [patch] if "id" in patch else []
        updates += patch.get("updates", ())
        changed = {}
        for update in updates:
            if known := self.entries.get(str(update["id"])):
                results = {call["id"]: call for call in update.get("toolCalls", ())}
                calls = [call | results.get(call["id"], {}) for call in known.logged.get("toolCalls") or ()]
                entry = _read_entry(known.logged | update | {"toolCalls": calls})
                if _inputs_of(entry) != _inputs_of(known):
                    changed[str(update["id"])] = entry
        removed = set(map(str, patch.get("removeIds", ())))
        order = list(dict.fromkeys(map(str, patch.get("orderIds", ()))))
        if changed or removed or order:
            self.changes.append(_Patch(changed, removed, order))


def _inputs_of(entry: _Entry) -> list[Hashable]:
    """Returns what the model sees of an entry's messages, other than its own."""
    return [identity(message) for message in entry.messages if message.role != "assistant"]


def _read_entry(logged: Logged) -> _Entry:
    kind, timestamp = logged["type"], epoch_seconds(logged.get("timestamp"))
    if "id" not in logged or kind not in ("user", "gemini", *_NOTICES):
        raise BadRecord(f"a message has no `id`, or the unknown type {kind!r:.40}")
    if kind in _NOTICES:
        return _Entry(logged, [])
    if kind == "user":
        messages = _read_content("user", logged.get("content"))
        for message in messages:
            if message.role == "user" and (message.content or "").startswith(_CLIENT_TEXT):
                message.extra = INJECTED
        return _Entry(logged, checked(messages, timestamp))
    calls = expect(logged.get("toolCalls"), list, "`toolCalls`")
    reply = _read_reply(logged, calls)
    if reply.content in _CLIENT_REPLIES and not calls:
        return _Entry(logged, checked([reply], timestamp))
    results = {result.tool_call_id or id(result): result for call in calls for result in _read_result(call, calls)}
    results_first = sorted(results.values(), key=lambda message: message.role != "tool")
    return _Entry(logged, checked([reply, *results_first], timestamp), _read_call(logged))


def _read_reply(logged: Logged, calls: list[Logged]) -> Message:
    messages = _read_content("assistant", logged.get("content"))
    reply = messages[-1] if messages else Message(role="assistant")
    reply.reasoning = "\n\n".join(map(_thought_text, logged.get("thoughts") or ())) or reply.reasoning
    # The CLI logs the summaries that Gemini gives of its thoughts.
    reply.summarised = True if reply.reasoning else None
    if calls:
        reply.tool_calls = [new_call(call.get("id"), call["name"], call.get("args")) for call in calls]
    times = [time for call in calls if (time := epoch_seconds(call.get("timestamp")))]
    if times and max(times) - min(times) > _ONE_WRITE:
        reply.incomplete = holds(Gap.MERGED_CALLS)
    return reply


def _thought_text(thought: Logged) -> str:
    subject, text = thought.get("subject"), thought.get("description") or ""
    return f"**{subject}** {text}" if subject else text


def _read_call(logged: Logged) -> Call:
    prompt, cached, output, thought = token_counts(logged.get("tokens"), "input", "cached", "output", "thoughts")
    call = Call(model=logged.get("model"), input_tokens=prompt, cached_tokens=cached)
    call.output_tokens = total(output, thought)
    checker(Call)(call)
    return call


def _read_result(call: Logged, siblings: list[Logged]) -> list[Message]:
    """Returns a tool call's result, and then any images in it as a user message."""
    # After a sync, each call may list its siblings' results too.
    other_ids = {each.get("id") for each in siblings} - {call.get("id"), None}
    messages = [each for each in _read_content("user", call.get("result")) if each.tool_call_id not in other_ids]
    if messages:
        result = messages[0]
        result.role, result.name = "tool", call["name"]
        result.tool_call_id = identifier(call.get("id"), "a tool call's id")
        result.outcome = _outcome(call, result.content or "")
    return messages


def _outcome(call: Logged, text: str) -> Outcome | None:
    status = call.get("status")
    if status in ("success", "error") and call["name"] == "run_shell_command" and _NONZERO_EXIT.search(text):
        return "nonzero"
    if status == "success":
        return "ok"
    if status == "error":
        return "refused" if "denied by policy" in text[:200] else "failed"
    return "refused" if status == "cancelled" else None


def _read_content(role: Role, content: Any) -> list[Message]:
    """Reads text, one of Gemini's parts, or a list of those."""
    if not content:
        return []
    parts = content if type(content) is list else [content]
    return to_messages({"role": role, "content": to_blocks(parts, role)})


class _Player:
    """Tells a `Replay` the changes of a chat."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._positions_before: dict[str | None, Position] = {}
        # A slash command is not sent. But a prompt may begin with a path, which shows when a reply follows.
        self._possible_command: tuple[str, _Entry] | None = None
        # The notice of a stop reason is logged just after its reply, or just before.
        self._last_call: Call | None = None
        self._next_stop_reason: str | None = None
        self._has_counts = False

    def play(self, chat: _Chat) -> None:
        for change in chat.changes:
            match change:
                case _Append(entry_id):
                    self._append(entry_id, chat.entries[entry_id])
                case _Rewind(target):
                    self._replay.rewind(self._positions_before.get(target, Position()))
                case _Checkpoint() | _Patch():
                    self._replace_history(change)
                case Gap():
                    self._replay.mark_gap(change)

    def _append(self, entry_id: str, entry: _Entry) -> None:
        self._positions_before[entry_id] = self._replay.position
        self._track_stop_reason(entry)
        if self._possible_command and entry.call:
            self._add(*self._possible_command)
        if _looks_like_command(entry):
            self._possible_command = entry_id, entry
        else:
            self._possible_command = None
            self._add(entry_id, entry)

    def _track_stop_reason(self, entry: _Entry) -> None:
        if entry.logged["type"] == "user":
            self._last_call = self._next_stop_reason = None
        elif entry.call:
            entry.call.finish_reason, self._next_stop_reason = self._next_stop_reason, None
            self._last_call = None if entry.messages[0].tool_calls else entry.call
        elif reason := _stop_reason_in(entry):
            if self._last_call:
                self._last_call.finish_reason = reason
                self._replay.trace.truncated = hit_limit(reason)
            else:
                self._next_stop_reason = reason

    def _add(self, entry_id: str, entry: _Entry) -> None:
        replay, messages = self._replay, entry.messages
        if entry.logged["type"] == "info" and entry.logged.get("content") == "Request cancelled.":
            replay.interrupt()
        if entry.call:
            reply, *messages = messages
            last = replay.context
            # A reply's calls are logged apart from its text, with no usage, if thoughts or a notice came between.
            is_only_calls = not reply.content and entry.call.input_tokens is None
            awaits_calls = last and last.message.role == "assistant" and not last.message.tool_calls
            if last and awaits_calls and reply.tool_calls and is_only_calls:
                replay.add_tool_calls(last, reply.tool_calls, reply.incomplete)
            else:
                self._note_broken_stream(reply, entry.call)
                replay.reply(entry_id, reply, entry.call)
        elif messages and messages[0].role == "tool":
            messages = self._without_known_results(messages)
        replay.add(entry_id, messages)

    def _note_broken_stream(self, reply: Message, call: Call) -> None:
        """Marks a text that lacks the token counts with which earlier streams ended."""
        if call.input_tokens is not None:
            self._has_counts = True
        elif self._has_counts and reply.content and not reply.tool_calls:
            reply.incomplete = reply.incomplete or Incomplete.ABORTED

    def _without_known_results(self, messages: list[Message]) -> list[Message]:
        """Drops what the context already holds. Newer versions log results beside their calls, and again after."""
        known = set()
        context = self._replay.context
        while context and context.message.role != "assistant":
            known.add(context.message.tool_call_id or identity(context.message))
            context = context.before
        return [message for message in messages if (message.tool_call_id or identity(message)) not in known]

    def _replace_history(self, change: _Checkpoint | _Patch) -> None:
        """Goes on from the history that a checkpoint or a patch leaves. A reply stays as it was first logged."""
        old: dict[Any, list[Message]] = {}
        for key, message in self._replay.keyed_messages():
            old.setdefault(key, []).append(message)
        if isinstance(change, _Checkpoint):
            new = {key: entry.messages for key, entry in change.entries.items()}
        else:
            ordered = set(change.order)
            keys = [key for key in old if key not in ordered] + [key for key in change.order if key in old]
            new = {key: old[key] for key in keys if key not in change.removed}
            new |= {key: entry.messages for key, entry in change.changed.items() if key in new}
        # By call id, so that a result which is logged twice is there once.
        history: dict[Hashable, Keyed] = {}
        for key, messages in new.items():
            if messages and messages[0].role == "assistant" and key in old:
                messages = [old[key][0], *messages[1:]]
            for message in messages:
                history[message.tool_call_id or len(history)] = key, message
        before = [identity(message) for messages in old.values() for message in messages]
        if [identity(message) for _, message in history.values()] != before:
            self._replay.rewrite(list(history.values()))


def _looks_like_command(entry: _Entry) -> bool:
    if entry.logged["type"] != "user" or not entry.messages:
        return False
    first = entry.messages[0]
    return first.role == "user" and (first.content or "").startswith(("/", "?"))


def _stop_reason_in(notice: _Entry) -> str | None:
    text = str(notice.logged.get("content"))
    return next((reason for words, reason in _STOP_REASONS.items() if words in text), None)


ADAPTER = session_adapter("gemini-cli", {"projectHash"}, origin_of, read_file)

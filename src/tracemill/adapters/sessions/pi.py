"""Sessions of pi and of OpenClaw, which is built on it: JSONL whose entries form a tree."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tracemill.adapters.iso_times import epoch_seconds
from tracemill.adapters.outcomes import outcome_of
from tracemill.adapters.records import Record, expect, identifier, objects_in
from tracemill.adapters.sessions.session_files import Authors, Origin, after_losses, session_adapter
from tracemill.adapters.sessions.session_log import LOST_RECORD, Position, SessionLog, injected, total
from tracemill.adapters.sessions.sessions import INJECTED, token_counts
from tracemill.adapters.sink import Sink
from tracemill.adapters.tree import Opening
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Call, Message, Trace
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps_or_none
from tracemill.providers.messages import split_content, to_messages, tools_text
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head

# What pi puts around a summary when it sends it.
_COMPACTED = (
    "The conversation history before this point was compacted into the following summary:\n\n<summary>\n{}\n</summary>"
)
_BRANCHED = "The following is a summary of a branch that this conversation came back from:\n\n<summary>\n{}</summary>"
_UNSENT = ("aborted", "error")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_SCHEMA = ("name", "description", "parameters")
_FACTS = ("version", "cwd", "parentSession", "branchedFrom")


class _Prompt(NamedTuple):
    """What the system messages so far add up to. Each names only what it changes."""

    texts: tuple[str | None, ...] = ()
    sections: dict[str, str | None] = {}
    tools: dict[str, Any] = {}

    def changed_by(self, message: dict[str, Any]) -> "_Prompt":
        texts, sections, tools = _Prompt() if message.get("replace") else self
        removed = {tool["name"] for tool in message.get("toolsRemoved") or ()}
        return _Prompt(
            (*texts, split_content(message.get("content"))[0]),
            sections | expect(message.get("sections"), dict, "`sections`"),
            {name: tool for name, tool in tools.items() if name not in removed}
            | {tool["name"]: tool for tool in message.get("toolsAdded") or ()},
        )

    def opening(self) -> Opening:
        schemas = ({key: tool[key] for key in _SCHEMA if key in tool} for tool in self.tools.values())
        return Opening(
            "\n\n".join(filter(None, (*self.texts, *self.sections.values()))) or None,
            tools_text([{"type": "function", "function": schema} for schema in schemas]),
        )


def origin_of(head: Head) -> Origin | None:
    first = next(iter(head.first_objects()), {})
    if first.get("type") == "session" and type(first.get("id")) is str and "cwd" in first and "harness" not in first:
        parent = _UUID.findall(str(first.get("parentSession") or first.get("branchedFrom")))[-1:]
        return Origin([first["id"], *parent], epoch_seconds(first.get("timestamp")) or 0.0)
    return None


def read_file(file: SourceFile, sink: Sink, authors: Authors) -> Iterator[tuple[Trace, None]]:
    trace = Trace(trace_id=stable_id("pi", file.path), agent="main", path=file.path, line=1)
    log = SessionLog(trace, authors, no_result="No result provided")
    prompt = _Prompt()
    # By entry: its number in the file, which is also its key in the context, and where the session stood after it.
    entries: dict[str | None, tuple[int, Position, _Prompt]] = {None: (0, log.position, prompt)}
    records = objects_in(file, sink, lambda value: "parentId" in value)
    for number, (record, lost) in enumerate(after_losses(records, file, sink)):
        with record as entry:
            parent = identifier(entry.get("parentId"), "`parentId`")
            if "parentId" in entry and parent in entries:
                _, position, prompt = entries[parent]
                log.rewind(position)
            elif parent or lost:
                log.lose(LOST_RECORD)
            if entry["type"] == "compaction":
                kept = identifier(entry.get("firstKeptEntryId"), "`firstKeptEntryId`")
                first = entries[kept][0] if kept and kept in entries else entry.get("firstKeptEntryIndex", number)
                _compact(log, entry, first, number)
                if entry.get("systemMessage"):
                    prompt = _Prompt().changed_by(entry["systemMessage"])
                    log.open_with(prompt.opening())
            elif entry["type"] == "context_edit":
                target, after, _ = entries.get(entry["targetId"], entries[None])
                # A failed reply is edited out before each retry, though it was never sent.
                if after.tip and after.tip.key == target:
                    _edit(log, target, entry["replacement"])
            elif entry["type"] == "message" and entry["message"]["role"] == "system":
                prompt = prompt.changed_by(entry["message"])
                log.open_with(prompt.opening())
            else:
                _read_entry(log, record, number)
            if name := identifier(entry.get("id"), "`id`"):
                entries[name] = number, log.position, prompt
    if log.finish().messages:
        yield trace, None


def _read_entry(log: SessionLog, record: Record, key: int) -> None:
    entry = record.value
    kind, timestamp = entry["type"], epoch_seconds(entry.get("timestamp"))
    if kind == "session" and log.trace.logged_id is None:
        log.trace.logged_id = log.trace.trace_id = expect(entry["id"], str, "`id`")
        # OpenClaw lets a caller name the session.
        if not _UUID.fullmatch(entry["id"]):
            log.trace.trace_id = stable_id(entry["id"], entry.get("timestamp"), entry.get("cwd"))
        log.trace.extra = dumps_or_none({name: entry[name] for name in _FACTS if name in entry})
    elif kind == "message" and entry["message"]["role"] == "assistant" and not _is_scripted(entry["message"]):
        _read_reply(log, entry["message"], key, timestamp)
    elif kind == "message":
        log.add(key, _rows(entry["message"]), timestamp)
    elif kind == "custom_message":
        log.add(key, _rows(entry | {"role": "custom"}), timestamp)
    elif kind == "branch_summary" and entry.get("summary"):
        log.add(key, [injected(_BRANCHED.format(expect(entry["summary"], str, "`summary`")))], timestamp)
    elif type(entry.get("message")) is dict or (kind != "custom" and entry.get("content")):
        raise BadRecord(f"an entry of the unknown type {kind!r:.60} holds a message")
    else:
        record.skip(f"not a message: {kind!s:.60}")


def _is_scripted(message: dict[str, Any]) -> bool:
    """OpenClaw logs what it delivered to a channel, or what its gateway said, as a reply."""
    return message.get("model") in ("delivery-mirror", "gateway-injected")


def _read_reply(log: SessionLog, logged: dict[str, Any], key: int, timestamp: float | None) -> None:
    fresh, read, written, output = token_counts(logged.get("usage"), "input", "cacheRead", "cacheWrite", "output")
    call = Call(model=logged.get("model"), finish_reason=(stop := logged.get("stopReason")))
    call.input_tokens, call.cached_tokens, call.output_tokens = total(fresh, read, written), read, output
    details = ("provider", "responseId", "errorMessage")
    call.extra = dumps_or_none({name: logged[name] for name in details if logged.get(name)})
    if stop == "error" and not logged.get("content"):
        return log.call_without_reply(call)
    (reply,) = _rows(logged)
    reply.timestamp, reply.interruption = timestamp, stop == "aborted"
    return log.reply(key, reply, call, sent_back=stop not in _UNSENT)


def _compact(log: SessionLog, entry: dict[str, Any], first_kept: int, key: int) -> None:
    if "retainedTail" in entry:
        sent = (message for message in entry["retainedTail"] if message.get("stopReason") not in _UNSENT)
        kept = [(key, row) for message in sent for row in _rows(message)]
    else:
        kept = [(at, message) for at, message in log.context() if type(at) is int and at >= first_kept]
    log.rewrite([(None, injected(_COMPACTED.format(expect(entry["summary"], str, "`summary`")))), *kept])


def _edit(log: SessionLog, target: int, replacement: dict[str, Any] | None) -> None:
    """Later requests leave an entry out, or hold other content for it."""
    context = log.context()
    for at in (at for at, (key, _) in enumerate(context) if key == target):
        old, rows = context[at][1], []
        if replacement:
            role = "toolResult" if old.role == "tool" else old.role
            rows = _rows({"role": role, "toolCallId": old.tool_call_id, "toolName": old.name} | replacement)
            rows[0].outcome, rows[0].extra = old.outcome, old.extra
        return log.rewrite([*context[:at], *((target, row) for row in rows), *context[at + 1 :]])
    return None


def _rows(logged: dict[str, Any]) -> list[Message]:
    role, content = logged["role"], logged.get("content")
    if role == "bashExecution":
        return [] if logged.get("excludeFromContext") else [injected(_shell_report(logged))]
    if role not in ("user", "assistant", "toolResult", "custom", "hookMessage"):
        raise BadRecord(f"a message has the unknown role {role!r:.40}")
    if type(content) is list:
        content = [block for each in content if (block := _block(each, role))]
    (row,) = to_messages({"role": "assistant" if role == "assistant" else "user", "content": content})
    if role == "toolResult":
        row.role, row.name, row.content = "tool", logged.get("toolName"), row.content or ""
        row.tool_call_id = identifier(logged["toolCallId"], "`toolCallId`")
        row.outcome = outcome_of(row.content, bool(logged.get("isError")))
    elif role in ("custom", "hookMessage"):
        row.extra = INJECTED
    return [row]


def _block(block: dict[str, Any], role: str) -> dict[str, Any] | None:
    if block["type"] == "toolCall":
        return {"type": "tool_use", "id": block["id"], "name": block["name"], "input": block.get("arguments")}
    if block["type"] == "thinking" and block.get("redacted"):
        return {"type": "redacted_thinking", "data": block.get("thinkingSignature")}
    if block["type"] == "thinking" and '"summary_text"' in str(block.get("thinkingSignature")):
        # The signature is OpenAI's own reasoning item.
        return block | {"summary": [{"text": block.get("thinking")}]}
    if block["type"] == "image":
        return {"type": "image_url", "image_url": f"data:{block['mimeType']};base64,{block['data']}"}
    return None if role == "assistant" and block["type"] == "text" and not block["text"].strip() else block


def _shell_report(run: dict[str, Any]) -> str:
    """A command that the user ran, as the model is told of it."""
    output = f"```\n{run['output']}\n```" if run.get("output") else "(no output)"
    status = f"Command exited with code {run['exitCode']}" if run.get("exitCode") else None
    saved = run.get("truncated") and run.get("fullOutputPath")
    notes = ["(command cancelled)" if run.get("cancelled") else status]
    notes += [f"[Output truncated. Full output: {saved}]"] if saved else []
    return "\n\n".join([f"Ran `{run['command']}`\n{output}", *filter(None, notes)])


ADAPTER = session_adapter("pi", {"cwd"}, origin_of, read_file)

"""What `opencode export` writes: one JSON object for a session, whose messages are lists of parts."""

import re
from collections.abc import Iterator
from heapq import heappop, heappush
from typing import Any

from tracemill.adapters.records import expect, identifier
from tracemill.adapters.sessions.session_files import Authors, Origin, session_adapter, texts_at
from tracemill.adapters.sessions.session_log import Position, SessionLog, total
from tracemill.adapters.sessions.sessions import INJECTED, token_counts
from tracemill.adapters.sink import Sink
from tracemill.adapters.tree import Opening
from tracemill.folder.schema.tables import Call, Message, Trace
from tracemill.model import incomplete
from tracemill.model.jsontext import dumps_or_none, finite
from tracemill.providers.messages import split_content, to_messages
from tracemill.reading import json_array
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head

_OPENING = re.compile(
    rb'\s*(?:Exporting session[^{]*)?\[?\s*\{\s*"(?:info"\s*:\s*\{|messages"\s*:\s*\[\s*\{\s*"(?:info|parts)")'
)
# What OpenCode sends for parts and results that have no text of their own.
_STAND_INS = {"compaction": "What did we do so far?", "subtask": "The following tool was executed by the user"}
_CLEARED = "[Old tool result content cleared]"
_UNFINISHED = "[Tool execution was interrupted]"
_REFUSALS = ("The user rejected permission", "The user has specified a rule", "The user dismissed")
_SANITIZED = re.compile(r"\[redacted:text:\w+\]")
_BOOKKEEPING = ("step-start", "step-finish", "snapshot", "patch", "agent", "retry")
_FACTS = ("version", "directory", "title", "parentID")

Part = dict[str, Any]


def origin_of(head: Head) -> Origin | None:
    if not _OPENING.match(head.data):
        return None
    ids = [name for key in ("id", "sessionID", "parentID") for name in texts_at(key, head.data) if name[:4] == "ses_"]
    # A fork does not name its parent, but keeps the time of the first message.
    times = texts_at("created", head.data)[:2]
    if not ids and not head.opens_with_keys("parts", "sessionID"):
        return None
    return Origin([*dict.fromkeys(ids), *times], finite(times[0]) or 0.0 if times else 0.0)


def read_file(file: SourceFile, sink: Sink, authors: Authors) -> Iterator[tuple[Trace, str | None]]:
    exports = json_array.elements(file, sink.record_limit, lambda value: value.keys() >= {"info", "messages"})
    for record in sink.decoded(file, exports):
        with record as export:
            info = export["info"]
            session, parent = expect(info["id"], str, "`id`"), identifier(info.get("parentID"), "`parentID`")
            trace = Trace(trace_id=session, logged_id=session, path=file.path, line=record.line)
            trace.agent = "subagent" if parent else "main"
            trace.extra = dumps_or_none({name: info[name] for name in _FACTS if name in info})
            reverted = expect(info.get("revert"), dict, "`revert`").get("messageID")
            _Replay(SessionLog(trace, authors)).run(expect(export["messages"], list, "`messages`"), reverted)
        if not record.settled:
            yield trace, parent


class _Replay:
    def __init__(self, log: SessionLog) -> None:
        self._log = log
        # A heap of the results that were pruned: when, the number of their message, and their call.
        self._prunings: list[tuple[float, int, str]] = []
        self._numbers: dict[str, int] = {}
        # The last request for a summary: its number, and that of the first message kept beside the summary.
        self._compaction = (0, 0)

    def run(self, messages: list[Any], reverted: str | None) -> None:
        undone: Position | None = None
        for number, message in enumerate(messages):
            info, parts = message["info"], expect(message["parts"], list, "`parts`")
            if any(part["type"] == "text" and _SANITIZED.fullmatch(part["text"]) for part in parts):
                self._log.lose("text that `opencode export --sanitize` removed")
            self._numbers[info["id"]] = number
            if info["id"] == reverted:
                undone = self._log.position
            if info["role"] == "assistant":
                self._read_assistant(info, parts, number)
            else:
                self._read_user(info, parts, number)
        if undone:
            self._log.rewind(undone)
        self._log.finish()

    def _read_user(self, info: Part, parts: list[Part], number: int) -> None:
        blocks = []
        for part in parts:
            if part["type"] == "compaction":
                self._compaction = number, self._numbers.get(part.get("tail_start_id") or "", number)
            if part["type"] in _STAND_INS:
                blocks.append({"type": "text", "text": _STAND_INS[part["type"]]})
            elif not part.get("ignored"):
                blocks += _blocks(part)
        rows = to_messages({"role": info["role"], "content": blocks}) if blocks else []
        if rows and all(part.get("synthetic") or part["type"] in _STAND_INS for part in parts):
            rows[0].extra = INJECTED
        self._log.add(number, rows, _seconds(info, "created"))

    def _read_assistant(self, info: Part, parts: list[Part], number: int) -> None:
        log, error = self._log, expect(info.get("error"), dict, "`error`")
        stopped, started = error.get("name") == "MessageAbortedError", _seconds(info, "created")
        self._prune(started)
        # Older versions log the system prompt with each reply.
        if type(info.get("system")) is list and info["system"] and not info.get("summary"):
            log.open_with(Opening("\n".join(info["system"])))
        # Older versions keep all the calls of a turn in one message.
        steps: list[list[Part]] = [[]]
        for part in parts:
            steps += [[]] if part["type"] == "step-start" and any(map(_blocks, steps[-1])) else []
            steps[-1].append(part)
        for step in steps:
            call = _call(info, step, alone=len(steps) == 1)
            (reply,) = to_messages({"role": "assistant", "content": [b for part in step for b in _blocks(part)]})
            reply.timestamp, spoke = started, bool(reply.content or reply.tool_calls)
            if step is steps[-1] and (error or not (call.finish_reason or _seconds(info, "completed"))):
                reply.incomplete = incomplete.ABORTED
                reply.interruption = stopped
            elif info.get("summary"):
                reply.incomplete = incomplete.FOLLOWS + "a request for a summary, which is not logged"
            elif any(made.name == "invalid" for made in reply.tool_calls or ()):
                reply.incomplete = incomplete.INVALID
            elif any(part["type"] == "text" and (part.get("synthetic") or part.get("ignored")) for part in step):
                reply.incomplete = incomplete.HOLDS + "text that the client wrote"
            # A command or subtask that the user ran is logged as a reply, but took no step and no tokens.
            scripted = not call.input_tokens and all(part["type"] == "tool" for part in step)
            sent_back = spoke and (not error or stopped)
            if spoke and scripted:
                log.add(number, [reply])
            elif spoke or reply.reasoning or stopped:
                log.reply(number, reply, call, sent_back)
            else:
                log.call_without_reply(call)
            for part in step if sent_back else ():
                if part["type"] == "tool":
                    log.add(number, [_result(part)], _seconds(part["state"], "end"))
                    if pruned := _seconds(part["state"], "compacted"):
                        heappush(self._prunings, (pruned, number, str(part["callID"])))
        if info.get("summary") and spoke and not error:
            self._compact()

    def _compact(self) -> None:
        request, tail = self._compaction
        context = [(at, message) for at, message in self._log.context() if type(at) is int and at >= tail]
        self._log.rewrite(sorted(context, key=lambda keyed: keyed[0] < request))

    def _prune(self, now: float | None) -> None:
        """An old result keeps its text in the log, but requests made after it was pruned lack it."""
        cleared = set()
        while self._prunings and now is not None and self._prunings[0][0] <= now:
            cleared.add(heappop(self._prunings)[1:])
        if cleared:
            self._log.rewrite(
                [
                    (at, Message(role="tool", content=_CLEARED, tool_call_id=row.tool_call_id, name=row.name))
                    if (at, row.tool_call_id) in cleared
                    else (at, row)
                    for at, row in self._log.context()
                ]
            )


def _blocks(part: Part) -> list[Part]:
    kind = part["type"]
    if kind == "tool":
        return [{"type": "tool_use", "id": part["callID"], "name": part["tool"], "input": part["state"].get("input")}]
    if kind in ("text", "reasoning"):
        return [{"type": kind, "text": part["text"]}] if part["text"] else []
    if kind == "file" and part["mime"].startswith("image/"):
        return [{"type": "image_url", "image_url": part["url"]}]
    # The content of a text file or a folder follows in parts of its own.
    is_inlined = kind == "file" and part["mime"] in ("text/plain", "application/x-directory")
    return [] if is_inlined or kind in _BOOKKEEPING else [part]


def _result(part: Part) -> Message:
    state = part["state"]
    details = expect(state.get("metadata"), dict, "`metadata`")
    result = Message(role="tool", tool_call_id=identifier(part["callID"], "`callID`"), name=part["tool"])
    if state["status"] == "completed":
        attached = [block for file in state.get("attachments") or () for block in _blocks(file)]
        result.content, result.parts = split_content([state["output"], *attached])
        result.outcome = "nonzero" if finite(details.get("exit")) else "ok"
    elif state["status"] == "error":
        error = expect(state["error"], str, "`error`")
        result.content = details.get("output", error) if details.get("interrupted") else error
        result.outcome = "refused" if error.removeprefix("Error: ").startswith(_REFUSALS) else "failed"
    else:
        result.content = _UNFINISHED
    return result


def _call(info: Part, step: list[Part], alone: bool) -> Call:
    end = next((part for part in step if part["type"] == "step-finish"), {})
    usage = expect(end.get("tokens") or (info.get("tokens") if alone else None), dict, "`tokens`")
    fresh, output, reasoning = token_counts(usage, "input", "output", "reasoning")
    read, written = token_counts(usage.get("cache"), "read", "write")
    return Call(
        model=info.get("modelID"),
        input_tokens=total(fresh, read, written),
        cached_tokens=read,
        output_tokens=total(output, reasoning),
        finish_reason=end.get("reason") or info.get("finish"),
        started_at=_seconds(info, "created") if alone else None,
        extra=dumps_or_none({name: info[name] for name in ("providerID", "agent", "error") if info.get(name)}),
    )


def _seconds(holder: Part, moment: str) -> float | None:
    milliseconds = finite(expect(holder.get("time"), dict, "`time`").get(moment))
    return None if milliseconds is None else milliseconds / 1000


ADAPTER = session_adapter("opencode", {"projectID", "sessionID"}, origin_of, read_file)

"""What `opencode export` writes: one JSON object for a session, whose messages are lists of parts.

Parts marked `ignored` and failed replies were never sent back. A pruned result is whole for the replies before its
pruning, and cleared for those after. A compaction is followed by its summary and then by the turns that were kept.
Nothing is trained from the message that `revert` names on.
"""

import re
from collections.abc import Iterator
from heapq import heappop, heappush
from typing import Any

from tracemill.adapters.sessions.files import AgentTrace, Authors, Origin, session_adapter, texts_at
from tracemill.adapters.sessions.messages import INJECTED, message_from
from tracemill.adapters.sessions.replay import Position, Replay
from tracemill.adapters.sink import Sink
from tracemill.adapters.tree import Opening
from tracemill.folder.schema.tables import Call, Message, Trace
from tracemill.model.fields import expect, identifier
from tracemill.model.incomplete import Gap, Incomplete, follows, holds
from tracemill.model.jsontext import dumps_or_none, finite
from tracemill.model.message import Image, Part, Role
from tracemill.providers.blocks import new_call
from tracemill.providers.roles import role_of
from tracemill.providers.usage import token_counts, total
from tracemill.reading import json_array
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head

_FILE_START = re.compile(
    rb'\s*(?:Exporting session[^{]*)?\[?\s*\{\s*"(?:info"\s*:\s*\{|messages"\s*:\s*\[\s*\{\s*"(?:info|parts)")'
)
# What OpenCode sends for parts and results that have no text of their own.
_STAND_INS = {"compaction": "What did we do so far?", "subtask": "The following tool was executed by the user"}
_CLEARED = "[Old tool result content cleared]"
_UNFINISHED = "[Tool execution was interrupted]"
_REFUSALS = ("The user rejected permission", "The user has specified a rule", "The user dismissed")
_SANITIZED = re.compile(r"\[redacted:text:\w+\]")
_BOOKKEEPING = ("step-start", "step-finish", "snapshot", "patch", "agent", "retry")
# The keys of a session that its trace keeps in `extra`, and those of a reply that its call keeps.
_FACTS = ("version", "directory", "title", "parentID")
_CALL_FACTS = ("providerID", "agent", "error")

Logged = dict[str, Any]


def origin_of(head: Head) -> Origin | None:
    """Recognises an export, and returns what it may share with its parent and its forks."""
    if not _FILE_START.match(head.data):
        return None
    names = (name for key in ("id", "sessionID", "parentID") for name in texts_at(key, head.data))
    ids = list(dict.fromkeys(name for name in names if name.startswith("ses_")))
    if not ids and not head.opens_with_keys("parts", "sessionID"):
        return None
    # A fork does not name its parent, but keeps the time of the first message.
    times = texts_at("created", head.data)[:2]
    started = finite(times[0]) if times else None
    return Origin([*ids, *times], started or 0.0)


def read_file(file: SourceFile, sink: Sink, authors: Authors | None) -> Iterator[AgentTrace]:
    exports = json_array.elements(file, sink.record_limit, lambda value: value.keys() >= {"info", "messages"})
    for record in sink.decoded(file, exports):
        with record as export:
            info = export["info"]
            session_id = expect(info["id"], str, "`id`")
            parent = identifier(info.get("parentID"), "`parentID`")
            trace = Trace(
                trace_id=session_id,
                logged_id=session_id,
                agent="subagent" if parent else "main",
                path=file.path,
                line=record.line,
                extra=dumps_or_none({name: info[name] for name in _FACTS if name in info}),
            )
            replay = Replay(trace, authors)
            first_reverted = expect(info.get("revert"), dict, "`revert`").get("messageID")
            _MessageReader(replay).read_all(expect(export["messages"], list, "`messages`"), first_reverted)
            replay.finish()
        if not record.settled:
            yield AgentTrace(trace, parent)


class _MessageReader:
    """Tells a `Replay` the messages of one session. A message's number in the list is its key in the context."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._numbers: dict[str, int] = {}
        # A heap of the results that were pruned: when, the number of their message, and their call.
        self._prunings: list[tuple[float, int, str]] = []
        # The numbers of the last request for a summary, and of the first message that is kept beside the summary.
        self._summary_request = self._first_kept = 0

    def read_all(self, messages: list[Any], first_reverted: str | None) -> None:
        before_reverted: Position | None = None
        for number, message in enumerate(messages):
            info, parts = message["info"], expect(message["parts"], list, "`parts`")
            if any(part["type"] == "text" and _SANITIZED.fullmatch(part["text"]) for part in parts):
                self._replay.mark_gap(Gap.SANITIZED)
            self._numbers[info["id"]] = number
            if info["id"] == first_reverted:
                before_reverted = self._replay.position
            if info["role"] == "assistant":
                self._read_assistant(info, parts, number)
            else:
                self._read_user(info, parts, number)
        if before_reverted:
            self._replay.rewind(before_reverted)

    def _read_user(self, info: Logged, parts: list[Logged], number: int) -> None:
        sent = []
        for part in parts:
            if part["type"] == "compaction":
                self._summary_request = number
                self._first_kept = self._numbers.get(part.get("tail_start_id") or "", number)
            if part["type"] in _STAND_INS:
                sent.append({"type": "text", "text": _STAND_INS[part["type"]]})
            elif not part.get("ignored") and _has_content(part):
                sent.append(part)
        if sent:
            message = _read_parts(role_of(info["role"]), sent)
            if all(part.get("synthetic") or part["type"] in _STAND_INS for part in parts):
                message.extra = INJECTED
            self._replay.add(number, [message], _seconds(info, "created"))

    def _read_assistant(self, info: Logged, parts: list[Logged], number: int) -> None:
        error = expect(info.get("error"), dict, "`error`")
        self._prune(_seconds(info, "created"))
        # Older versions log the system prompt with each reply.
        if type(info.get("system")) is list and info["system"] and not info.get("summary"):
            self._replay.open_with(Opening("\n".join(info["system"])))
        steps = _split_steps(parts)
        for step in steps:
            call = _read_call(info, step, is_only_step=len(steps) == 1)
            reply = _read_parts("assistant", step)
            reply.timestamp = _seconds(info, "created")
            has_ended = call.finish_reason or _seconds(info, "completed")
            if step is steps[-1] and (error or not has_ended):
                reply.incomplete = Incomplete.ABORTED
                reply.interruption = _was_stopped(info)
            elif call.finish_reason in ("unknown", "other") and not call.output_tokens:
                # The stream broke before its stop reason and usage came.
                reply.incomplete = Incomplete.ABORTED
            elif step is not steps[-1] and _is_finished(steps[-1]) and not _is_finished(step):
                # The call broke off and was made again. The retry did not see this, but later calls do.
                reply.gap = reply.gap or Gap.UNPLACED
            else:
                reply.incomplete = _why_incomplete(info, step, reply)
            self._add_step(info, step, reply, call, number)
        if info.get("summary") and (reply.content or reply.tool_calls) and not error:
            self._compact()

    def _add_step(self, info: Logged, step: list[Logged], reply: Message, call: Call, number: int) -> None:
        """Adds a step's reply and, if later requests hold that, its tool results."""
        has_output = bool(reply.content or reply.tool_calls)
        sent_back = has_output and (not info.get("error") or _was_stopped(info))
        # A command or subtask that the user ran is logged as a reply, but took no step and no tokens.
        is_scripted = not call.input_tokens and all(part["type"] == "tool" for part in step)
        if has_output and is_scripted:
            self._replay.add(number, [reply])
        elif has_output or reply.reasoning or _was_stopped(info):
            self._replay.reply(number, reply, call, sent_back)
        else:
            self._replay.call_without_reply(call)
        for part in step:
            if sent_back and part["type"] == "tool":
                self._replay.add(number, [_read_result(part)], _seconds(part["state"], "end"))
                if pruned_at := _seconds(part["state"], "compacted"):
                    heappush(self._prunings, (pruned_at, number, str(part["callID"])))

    def _compact(self) -> None:
        """Goes on from the request for a summary and its answer, followed by the messages that are kept."""
        keyed = [(at, message) for at, message in self._replay.keyed_messages() if type(at) is int]
        kept = [(at, message) for at, message in keyed if at >= self._first_kept]
        self._replay.rewrite(sorted(kept, key=lambda pair: pair[0] < self._summary_request))

    def _prune(self, now: float | None) -> None:
        """Clears the results that were pruned by now. They keep their text in the log, but requests lack it."""
        pruned = set()
        while self._prunings and now is not None and self._prunings[0][0] <= now:
            _, number, call_id = heappop(self._prunings)
            pruned.add((number, call_id))
        if not pruned:
            return
        keyed = self._replay.keyed_messages()
        for at, (key, old) in enumerate(keyed):
            if (key, old.tool_call_id) in pruned:
                keyed[at] = key, Message(role="tool", content=_CLEARED, tool_call_id=old.tool_call_id, name=old.name)
        self._replay.rewrite(keyed)


def _split_steps(parts: list[Logged]) -> list[list[Logged]]:
    """Returns the parts of each model call. Older versions keep all the calls of a turn in one message."""
    steps: list[list[Logged]] = [[]]
    for part in parts:
        if part["type"] == "step-start" and any(map(_has_content, steps[-1])):
            steps.append([])
        steps[-1].append(part)
    return steps


def _is_finished(step: list[Logged]) -> bool:
    return any(part["type"] == "step-finish" for part in step)


def _was_stopped(info: Logged) -> bool:
    return (info.get("error") or {}).get("name") == "MessageAbortedError"


def _why_incomplete(info: Logged, step: list[Logged], reply: Message) -> str | None:
    """Returns why a reply that ran to its end is still not to be trained, or None."""
    if info.get("summary"):
        return follows(Gap.SUMMARY_REQUEST)
    # OpenCode turns a call that it cannot parse into one of this name.
    if any(call.name == "invalid" for call in reply.tool_calls or ()):
        return Incomplete.INVALID
    if any(part["type"] == "text" and (part.get("synthetic") or part.get("ignored")) for part in step):
        return holds(Gap.CLIENT_TEXT)
    return None


def _has_content(part: Logged) -> bool:
    """Checks whether the model sees anything of a part."""
    if part["type"] in ("text", "reasoning"):
        return bool(part["text"])
    if part["type"] == "file":
        # The content of a text file or a folder follows in parts of its own.
        return part["mime"] not in ("text/plain", "application/x-directory")
    return part["type"] not in _BOOKKEEPING


def _read_parts(role: Role, parts: list[Logged]) -> Message:
    content: list[Part] = []
    thoughts, calls = [], []
    for part in filter(_has_content, parts):
        if part["type"] == "tool":
            calls.append(new_call(part["callID"], part["tool"], part["state"].get("input")))
        elif part["type"] == "reasoning":
            thoughts.append(part["text"])
        else:
            content.append(_read_part(part))
    return message_from(role, content, thoughts=thoughts, calls=calls)


def _read_part(part: Logged) -> Part:
    """Returns a part as text or an image, or as it is if it is neither."""
    if part["type"] == "text":
        text: str = expect(part["text"], str, "a part's `text`")
        return text
    if part["type"] == "file" and part["mime"].startswith("image/"):
        return Image(expect(part["url"], str, "a file's `url`"))
    return part


def _read_result(part: Logged) -> Message:
    state = part["state"]
    details = expect(state.get("metadata"), dict, "`metadata`")
    result = Message(role="tool", tool_call_id=identifier(part["callID"], "`callID`"), name=part["tool"])
    if state["status"] == "completed":
        attached = map(_read_part, filter(_has_content, state.get("attachments") or ()))
        result.set_content([expect(state["output"], str, "`output`"), *attached])
        result.outcome = "nonzero" if finite(details.get("exit")) else "ok"
    elif state["status"] == "error":
        error = expect(state["error"], str, "`error`")
        result.content = details.get("output", error) if details.get("interrupted") else error
        result.outcome = "refused" if error.removeprefix("Error: ").startswith(_REFUSALS) else "failed"
    else:
        result.content = _UNFINISHED
    return result


def _read_call(info: Logged, step: list[Logged], is_only_step: bool) -> Call:
    """Returns a step's call. The message's own usage and time stand for a step only if it has no other."""
    end = next((part for part in step if part["type"] == "step-finish"), {})
    usage = expect(end.get("tokens") or (info.get("tokens") if is_only_step else None), dict, "`tokens`")
    fresh, output, reasoning = token_counts(usage, "input", "output", "reasoning")
    read, written = token_counts(usage.get("cache"), "read", "write")
    return Call(
        model=info.get("modelID"),
        input_tokens=total(fresh, read, written),
        cached_tokens=read,
        output_tokens=total(output, reasoning),
        finish_reason=end.get("reason") or info.get("finish"),
        started_at=_seconds(info, "created") if is_only_step else None,
        extra=dumps_or_none({name: info[name] for name in _CALL_FACTS if info.get(name)}),
    )


def _seconds(holder: Logged, moment: str) -> float | None:
    """Returns one of the moments in the `time` of a message or a tool's state, which are in milliseconds."""
    milliseconds = finite(expect(holder.get("time"), dict, "`time`").get(moment))
    return None if milliseconds is None else milliseconds / 1000


ADAPTER = session_adapter("opencode", {"projectID", "sessionID"}, origin_of, read_file)

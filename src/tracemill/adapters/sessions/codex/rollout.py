"""Reads the lines of one rollout into a trace, telling the thread's own from those that it copied."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from tracemill.adapters.codex_header import Header, is_legacy_header, system_prompt
from tracemill.adapters.records import Record
from tracemill.adapters.sessions.codex import items
from tracemill.adapters.sessions.codex.history import ForkPoint, History
from tracemill.adapters.sessions.files import prompt_key, task_of, with_losses
from tracemill.adapters.sink import Sink
from tracemill.adapters.tree import Opening, identity
from tracemill.folder.schema.tables import Message, Trace
from tracemill.model.fields import expect, identifier
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps_or_none
from tracemill.model.times import epoch_seconds
from tracemill.providers.blocks import handling_of
from tracemill.reading.files import SourceFile

# The keys of the header that a trace keeps in `extra`.
_FACTS = ("cli_version", "originator", "model_provider", "cwd", "git", "forked_from_id", "agent_nickname", "agent_role")
# The events that fall between two requests.
_REQUEST_MARKS = ("task_started", "task_complete", "turn_aborted")
_BOOKKEEPING = ("event_msg", "token_usage_record", "turn_context")
# How the id begins of a turn that Codex imported from another agent. Its replies are the importer's rendering.
_IMPORTED_TURN = "external-import-turn-"


@dataclass
class Inheritance:
    """What the threads of a family leave for those read after them."""

    # By thread, the ordinals at which forks take over its history.
    fork_points: dict[str, list[int]] = field(default_factory=dict)
    # By thread and ordinal, what such a fork starts from.
    starts: dict[tuple[str, int], ForkPoint] = field(default_factory=dict)
    # The first thread to log a message or usage for the nth time. None if no thread can replay another.
    authors: dict[tuple[str, int], str] | None = None


class Rollout:
    """The reader of one thread's file."""

    def __init__(self, header: Header, inheritance: Inheritance) -> None:
        self._header, self._inheritance = header, inheritance
        self._trace = Trace(trace_id=header.thread, agent="subagent" if header.subagent else "main", line=1)
        start = inheritance.starts.get(header.base) if header.base else ForkPoint()
        if start is None:
            self._trace.dropped = "its history is in a rollout that is not among the sources"
            start = ForkPoint()
        self._history = History(start)
        self._ordinal = -1
        self._has_meta = False
        self._token_total = start.token_total
        self._response_ids: set[str | None] = set()
        self._patch_call_ids: set[str | None] = set()
        self._last_item: dict[str, Any] | None = None
        # Whether the latest item was copied from another thread, as is then the event that follows it.
        self._in_copy = False
        self._is_imported = False
        # For a fork that replays its parent: whether the replay may still go on, and whether it has begun.
        self._may_replay = header.replays
        self._has_replayed = False
        self._times_logged = Counter[str]()

    def read(self, file: SourceFile, sink: Sink) -> Trace:
        fork_points = sorted(self._inheritance.fork_points.get(self._header.thread, ()), reverse=True)
        # The number of the line after the latest, if the latest held nothing that the model saw.
        after_bookkeeping = None
        for record, follows_loss in with_losses(sink.records(file), file, sink):
            if follows_loss and record.line != after_bookkeeping:
                self._history.mark_loss()
            after_bookkeeping = record.line + 1 if record.value.get("type") in _BOOKKEEPING else None
            ordinal = record.value.get("ordinal")
            self._ordinal = ordinal if type(ordinal) is int else record.line - 1
            while fork_points and fork_points[-1] <= self._ordinal:
                self._save_fork_point(fork_points.pop())
            with record:
                self._read_line(record)
        # The last line before a fork may be the one that is damaged.
        while fork_points and fork_points[-1] <= self._ordinal + 2:
            self._save_fork_point(fork_points.pop())
        self._trace.path = file.path
        self._history.finish(self._trace)
        return self._trace

    def _save_fork_point(self, ordinal: int) -> None:
        if not self._trace.dropped:
            self._inheritance.starts[self._header.thread, ordinal] = self._history.fork_point(self._token_total)

    def _read_line(self, record: Record) -> None:
        line = record.value
        if "type" not in line and is_legacy_header(line):
            self._read_meta(line, record)
            return
        if "record_type" in line:
            record.skip("not a message: state")
            return
        kind = line["type"]
        timestamp = None if kind in _BOOKKEEPING else epoch_seconds(line.get("timestamp"))
        if kind == "session_meta":
            self._read_meta(_payload(line), record)
        elif kind == "response_item":
            self._read_item(_payload(line), timestamp, record)
        elif kind in items.FROM_AGENTS:
            self._read_item(_payload(line) | {"type": kind}, timestamp, record)
        elif kind == "event_msg":
            self._read_event(_payload(line), record)
        elif kind == "token_usage_record":
            self._read_usage_record(line["payload"], record)
        elif kind == "turn_context":
            self._history.start_request()
            self._history.model = identifier(line["payload"].get("model"), "`model`") or self._history.model
        elif kind == "compacted":
            self._read_compaction(line["payload"], timestamp)
        elif "payload" in line or (timestamp and handling_of(line) is None):
            record.skip(f"not a message: {kind!s:.60}")
        else:
            # The oldest rollouts hold bare items.
            self._read_item(line, None, record)

    def _read_meta(self, meta: dict[str, Any], record: Record) -> None:
        if self._has_meta:
            record.skip("a repeated or copied header")
            return
        self._history.tree.opening = Opening(system_prompt(meta))
        self._trace.extra = dumps_or_none({name: meta[name] for name in _FACTS if meta.get(name) is not None})
        self._has_meta = True

    def _read_item(self, item: dict[str, Any], timestamp: float | None, record: Record) -> None:
        is_repeat = item == self._last_item and item.get("role") != "user"
        self._last_item = item
        if is_repeat and item["type"] != "reasoning":
            record.skip("repeats an earlier line")
        elif items.is_from_model(item):
            # It is read now, so that a bad item costs only its own line.
            alone = items.read_reply([item], timestamp)
            said = [] if self._inheritance.authors is None else list(map(identity, alone))
            self._in_copy = self._is_copy([said, item.get("encrypted_content")])
            self._history.add_reply_item(item, alone, timestamp, self._in_copy or self._is_imported)
            if item.get("name") == "apply_patch":
                self._patch_call_ids.add(identifier(item.get("call_id"), "`call_id`"))
        elif messages := items.read_inputs(item, timestamp, self._patch_call_ids):
            self._add_inputs(messages)
        else:
            record.skip(f"not a message: {item['type']!s:.60}")

    def _add_inputs(self, messages: list[Message]) -> None:
        trace = self._trace
        prompt = next(filter(items.is_prompt, messages), None)
        self._in_copy = self._is_copy(identity(messages[-1]), may_precede_replay=prompt is None)
        if prompt:
            trace.family = trace.family or prompt_key(task_of(prompt.content))
            # A subagent's task is the first prompt that is its own.
            if not (self._in_copy and self._header.subagent):
                trace.task = trace.task or task_of(prompt.content)
        self._history.add_inputs(messages)
        if items.is_abort_note(messages[-1]) and not self._in_copy:
            self._history.interrupt()

    def _read_compaction(self, payload: dict[str, Any], timestamp: float | None) -> None:
        logged = payload.get("replacement_history")
        replacement = None if logged is None else items.read_history(logged, timestamp)
        self._history.compact(expect(payload.get("message") or "", str, "`message`"), replacement)

    def _read_event(self, event: dict[str, Any], record: Record) -> None:
        kind = event["type"]
        if kind == "token_count":
            self._read_token_count(expect(event.get("info"), dict, "`info`"), record)
        elif kind == "thread_rolled_back":
            self._history.roll_back(event["num_turns"])
        else:
            if kind == "turn_aborted" and event.get("reason") in (None, "interrupted") and not self._in_copy:
                self._history.interrupt()
            if kind in _REQUEST_MARKS:
                self._is_imported = kind == "task_started" and str(event.get("turn_id")).startswith(_IMPORTED_TURN)
                self._last_item = None
                self._history.start_request()
            record.skip(f"an event for display: {kind!s:.60}")

    def _read_usage_record(self, logged: dict[str, Any], record: Record) -> None:
        call = items.read_call(logged["usage"], logged.get("model") or self._history.model)
        response_id = identifier(logged.get("response_id"), "`response_id`")
        if (response_id and response_id in self._response_ids) or self._is_copy([response_id, logged["usage"]]):
            record.skip("usage that is already counted")
        else:
            self._history.add_usage(call)
        self._response_ids.add(response_id)

    def _read_token_count(self, info: dict[str, Any], record: Record) -> None:
        """Counts the last usage if the running total has moved. The event is repeated, and a fork inherits totals."""
        call = items.read_call(info.get("last_token_usage"), self._history.model)
        total = expect(info.get("total_token_usage"), dict, "`total_token_usage`")
        running = total.get("input_tokens"), total.get("output_tokens")
        is_repeat = bool(total) and running == self._token_total
        if total:
            self._token_total = running
        if not (call.input_tokens or call.output_tokens):
            record.skip("a token count with no usage")
        elif self._response_ids or is_repeat or self._is_copy([running, call.input_tokens, call.output_tokens]):
            record.skip("usage that is already counted")
        else:
            self._history.add_usage(call)

    def _is_copy(self, content: object, may_precede_replay: bool = False) -> bool:
        """Checks whether the present line was copied from another thread.

        An unmarked replay ends at the first line that no relative has. Fresh instructions may come before it.
        """
        header, authors = self._header, self._inheritance.authors
        if header.own_from is not None and self._ordinal < header.own_from:
            return True
        if authors is None:
            return False
        fingerprint = stable_id(content)
        self._times_logged[fingerprint] += 1
        author = authors.setdefault((fingerprint, self._times_logged[fingerprint]), header.thread)
        if author != header.thread:
            self._has_replayed = True
            return self._may_replay
        if self._has_replayed or not may_precede_replay:
            self._may_replay = False
        return False


def _payload(line: dict[str, Any]) -> dict[str, Any]:
    payload: dict[str, Any] = expect(line["payload"], dict, "`payload`")
    return payload

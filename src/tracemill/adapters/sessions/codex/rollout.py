"""Read the lines of one rollout into a trace, telling the thread's own from those that it copied."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from tracemill.adapters.codex_header import Header, is_legacy_header, system_prompt
from tracemill.adapters.iso_times import epoch_seconds
from tracemill.adapters.records import Record, expect, identifier
from tracemill.adapters.sessions.codex import items
from tracemill.adapters.sessions.codex.conversation import Conversation, History
from tracemill.adapters.sessions.sessions import prompt_key, task_of
from tracemill.adapters.sink import Sink
from tracemill.adapters.tree import Opening, identity
from tracemill.folder.schema.tables import Trace
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps_or_none
from tracemill.providers.blocks import handling_of
from tracemill.reading.files import SourceFile

_FACTS = ("cli_version", "originator", "model_provider", "cwd", "git", "forked_from_id", "agent_nickname", "agent_role")
_REQUEST_MARKS = ("task_started", "task_complete", "turn_aborted")


@dataclass
class Inheritance:
    """What the threads of a family leave for those read after them."""

    # By thread, the ordinals at which forks take over its history.
    wanted: dict[str, list[int]] = field(default_factory=dict)
    histories: dict[tuple[str, int], History] = field(default_factory=dict)
    # The first thread to log a message or usage for the nth time. None if no thread can replay another.
    authors: dict[tuple[str, int], str] | None = None


class Rollout:
    def __init__(self, header: Header, inheritance: Inheritance) -> None:
        self._header, self._inheritance = header, inheritance
        self._trace = Trace(trace_id=header.thread, agent="subagent" if header.subagent else "main", line=1)
        inherited = inheritance.histories.get(header.base) if header.base else History()
        if inherited is None:
            self._trace.dropped = "its history is in a rollout that is not among the sources"
        self._conversation = Conversation(inherited or History())
        self._ordinal = -1
        self._has_meta = False
        self._replaying = header.replays
        self._has_replayed = False
        self._repeats = Counter[str]()
        self._total = inherited.total if inherited else None
        self._responses: set[str | None] = set()
        self._patches: set[str | None] = set()
        self._last_item: dict[str, Any] | None = None
        # Whether the latest item was copied from another thread, as is then the event that follows it.
        self._in_copy = False

    def read(self, file: SourceFile, sink: Sink) -> Trace:
        wanted = sorted(self._inheritance.wanted.get(self._header.thread, ()), reverse=True)
        for record in sink.records(file):
            ordinal = record.value.get("ordinal")
            self._ordinal = ordinal if type(ordinal) is int else record.line - 1
            while wanted and wanted[-1] <= self._ordinal:
                self._bequeath(wanted.pop())
            with record:
                self._read_line(record)
        # The last line before a fork may be the one that is damaged.
        while wanted and wanted[-1] <= self._ordinal + 2:
            self._bequeath(wanted.pop())
        self._trace.path = file.path
        self._conversation.finish(self._trace)
        return self._trace

    def _bequeath(self, end: int) -> None:
        if not self._trace.dropped:
            self._inheritance.histories[self._header.thread, end] = self._conversation.history(self._total)

    def _read_line(self, record: Record) -> None:
        line = record.value
        if is_legacy_header(line):
            return self._read_meta(line, record)
        if "record_type" in line:
            return record.skip("not a message: state")
        kind, timestamp = line["type"], epoch_seconds(line.get("timestamp"))
        if kind == "session_meta":
            self._read_meta(expect(line["payload"], dict, "`payload`"), record)
        elif kind == "response_item":
            self._read_item(expect(line["payload"], dict, "`payload`"), timestamp, record)
        elif kind in items.FROM_AGENTS:
            self._read_item(expect(line["payload"], dict, "`payload`") | {"type": kind}, timestamp, record)
        elif kind == "event_msg":
            self._read_event(expect(line["payload"], dict, "`payload`"), record)
        elif kind == "token_usage_record":
            self._read_usage_record(line["payload"], record)
        elif kind == "turn_context":
            self._conversation.start_request()
            self._conversation.model = identifier(line["payload"].get("model"), "`model`") or self._conversation.model
        elif kind == "compacted":
            logged = line["payload"].get("replacement_history")
            replacement = None if logged is None else items.to_history(logged, timestamp)
            self._conversation.compact(expect(line["payload"].get("message") or "", str, "`message`"), replacement)
        elif "payload" in line or (timestamp and handling_of(line) is None):
            record.skip(f"not a message: {kind!s:.60}")
        else:
            self._read_item(line, None, record)

    def _read_meta(self, meta: dict[str, Any], record: Record) -> None:
        if self._has_meta:
            return record.skip("a repeated or copied header")
        self._conversation.opening = Opening(system_prompt(meta))
        self._trace.extra = dumps_or_none({name: meta[name] for name in _FACTS if meta.get(name) is not None})
        self._has_meta = True

    def _read_item(self, item: dict[str, Any], timestamp: float | None, record: Record) -> None:
        is_repeat, self._last_item = item == self._last_item and item.get("role") != "user", item
        if is_repeat and item["type"] != "reasoning":
            record.skip("repeats an earlier line")
        elif items.is_from_model(item):
            said = list(map(identity, items.to_reply([item], timestamp)))
            self._in_copy = self._is_copy([said, item.get("encrypted_content")])
            self._conversation.add_reply_item(item, timestamp, self._in_copy)
            if item.get("name") == "apply_patch":
                self._patches.add(identifier(item.get("call_id"), "`call_id`"))
        elif rows := items.to_inputs(item, timestamp, self._patches):
            prompt = next(filter(items.is_prompt, rows), None)
            self._in_copy = is_copy = self._is_copy(identity(rows[-1]), may_precede_replay=prompt is None)
            if prompt and not self._trace.family:
                self._trace.family = prompt_key(task_of(prompt.content))
            # A subagent's task is the first prompt that is its own.
            if prompt and not (is_copy and self._header.subagent):
                self._trace.task = self._trace.task or task_of(prompt.content)
            self._conversation.add_inputs(rows)
            if items.is_abort_note(rows[-1]) and not is_copy:
                self._conversation.interrupt()
        else:
            record.skip(f"not a message: {item['type']!s:.60}")

    def _read_event(self, event: dict[str, Any], record: Record) -> None:
        if event["type"] == "token_count":
            return self._read_token_count(expect(event.get("info"), dict, "`info`"), record)
        if event["type"] == "thread_rolled_back":
            return self._conversation.roll_back(event["num_turns"])
        if event["type"] == "turn_aborted" and event.get("reason") in (None, "interrupted") and not self._in_copy:
            self._conversation.interrupt()
        if event["type"] in _REQUEST_MARKS:
            self._last_item = None
            self._conversation.start_request()
        record.skip(f"an event for display: {event['type']!s:.60}")

    def _read_usage_record(self, logged: dict[str, Any], record: Record) -> None:
        call = items.to_call(logged["usage"], logged.get("model") or self._conversation.model)
        response = identifier(logged.get("response_id"), "`response_id`")
        if (response and response in self._responses) or self._is_copy([response, logged["usage"]]):
            record.skip("usage that is already counted")
        else:
            self._conversation.add_usage(call)
        self._responses.add(response)

    def _read_token_count(self, info: dict[str, Any], record: Record) -> None:
        """The event is repeated, and a fork inherits the total. Only the last usage counts, when the total moves."""
        call = items.to_call(info.get("last_token_usage"), self._conversation.model)
        total = expect(info.get("total_token_usage"), dict, "`total_token_usage`")
        running = total.get("input_tokens"), total.get("output_tokens")
        has_moved = running != self._total or not total
        self._total = running if total else self._total
        if not (call.input_tokens or call.output_tokens):
            record.skip("a token count with no usage")
        elif self._responses or not has_moved or self._is_copy([running, call.input_tokens, call.output_tokens]):
            record.skip("usage that is already counted")
        else:
            self._conversation.add_usage(call)

    def _is_copy(self, content: object, may_precede_replay: bool = False) -> bool:
        """An unmarked replay ends at the first line that no relative has. Fresh instructions may come before it."""
        header, authors = self._header, self._inheritance.authors
        if header.own_from is not None and self._ordinal < header.own_from:
            return True
        if authors is None:
            return False
        self._repeats[fingerprint := stable_id(content)] += 1
        is_known = authors.setdefault((fingerprint, self._repeats[fingerprint]), header.thread) != header.thread
        if is_known:
            self._has_replayed = True
        elif self._has_replayed or not may_precede_replay:
            self._replaying = False
        return is_known and self._replaying

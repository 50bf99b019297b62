"""Collects the lines of one agent, the main one or a subagent, and makes its trace."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from tracemill.adapters.checker import is_interruption
from tracemill.adapters.records import Record
from tracemill.adapters.sessions.claude_code.lines import Line, LineReader, Reply, Snapshot, injected_messages
from tracemill.adapters.sessions.claude_code.links import LinkedLines
from tracemill.adapters.sessions.claude_code.requests import REQUEST_TYPES, Requests
from tracemill.adapters.sessions.files import task_of
from tracemill.adapters.sessions.messages import INJECTED
from tracemill.adapters.tree import Context, Opening, Tree, extended, hoist_tools
from tracemill.folder.schema.tables import Call, Message, Trace
from tracemill.model.fields import expect, identifier
from tracemill.model.incomplete import LogKind
from tracemill.model.jsontext import dumps_or_none
from tracemill.providers.stop_reasons import hit_limit

# The keys of an agent's first line that its trace keeps in `extra`.
_FACTS = ("version", "cwd", "gitBranch")


class Agent:
    """One agent's part of a session. `read` takes its lines one by one, and `finish` returns its trace."""

    def __init__(self, trace: Trace) -> None:
        self.extra: dict[str, Any] = {}
        # Calls that left no reply, by the uuid of their line.
        self.side_calls: dict[str, Call] = {}
        self.queue = Queue()
        self._trace = trace
        self._lines: list[Line] = []
        self._reader = LineReader()
        self._requests = Requests()
        self._snapshot = Snapshot()
        self._reply_id: str | None = None
        self._parent_uuids: dict[str, str | None] = {}
        # The lines that were written again below a compaction.
        self._moved: set[str | None] = set()

    def read(self, record: Record) -> None:
        """Reads a line of the tree, or of a logged request."""
        logged = record.value
        if logged["type"] in REQUEST_TYPES:
            self._requests.read(logged)
            return
        uuid = expect(logged["uuid"], str, "`uuid`")
        parent = identifier(logged.get("parentUuid"), "`parentUuid`")
        if uuid in self._parent_uuids:
            if parent == self._parent_uuids[uuid] and parent not in self._moved:
                record.skip("repeats an earlier line")
                return
            self._moved.add(uuid)
        if not self._lines:
            self._trace.path, self._trace.line = record.path, record.line
            self.extra |= {name: logged[name] for name in _FACTS if type(logged.get(name)) is str}
        self._parent_uuids[uuid] = parent
        line = Line(uuid, parent, self._snapshot)
        self._lines.append(line)
        if logged["type"] == "attachment" and logged["attachment"]["type"] == "prompt_snapshot":
            self._snapshot = self._snapshot.updated(logged["attachment"])
        else:
            self._reader.fill(line, record)
        if line.reply_id and line.reply_id != self._reply_id:
            self._reply_id = line.reply_id
            self._insert_queued()

    def finish(self, sampled: set[str]) -> Trace:
        """Returns the trace. `sampled` holds the ids of the replies that related traces have, and gains this one's."""
        trace = self._trace
        linked = LinkedLines(self._lines)
        live = linked.live()
        self._build_tree(linked, live, sampled)
        for message in trace.messages:
            message.interruption = message.role == "user" and is_interruption(message)
        trace.calls += self.side_calls.values()
        trace.model = next((call.model for call in trace.calls if call.model), None)
        inputs = (message for line in linked.lines if line in live for message in line.inputs)
        prompts = (message.content for message in inputs if message.role == "user" and message.extra != INJECTED)
        trace.task = task_of(next(prompts, None))
        if linked.missing_parents:
            self.extra["missing_parents"] = linked.missing_parents
        trace.extra = dumps_or_none(self.extra)
        linked.release()
        return trace

    def _insert_queued(self) -> None:
        """Puts the messages that were typed meanwhile ahead of the last line, which opens a reply."""
        line = self._lines.pop()
        if messages := self.queue.take(self._lines):
            queued = Line(f"{line.uuid} queued", line.parent_uuid, self._snapshot, messages)
            line.parent_uuid = queued.uuid
            self._lines.append(queued)
        self._lines.append(line)

    def _build_tree(self, linked: LinkedLines, live: set[Line], sampled: set[str]) -> None:
        """Gives the trace its messages, and a call for each reply that is its own."""
        tree, trace = Tree(), self._trace
        live_replies = {line.reply.id for line in live if line.reply}
        live_nodes: list[int | None] = []
        # The model's context after each line, and the system prompt and tools of each reply.
        contexts: dict[Line | None, Context | None] = {None: None}
        openings: dict[Reply | None, Opening] = {}
        for line in linked.lines:
            context, reply = contexts[line.parent], line.reply
            if not (reply and line.opens_reply):
                contexts[line] = extended(context, line.inputs)
                continue
            openings[reply] = line.snapshot.opening
            last_call = reply.lines[-1].call
            if last_call is None or reply.id in sampled:
                contexts[line] = extended(context, [*reply.messages, *reply.results])
                continue
            sampled.add(reply.id)
            # A logged request shows better than the lines what the model saw.
            if request := self._requests.by_id.get(line.request_id):
                context = self._requests.context(request, reply.previous) or context
                openings[reply] = request.opening or openings[reply]
            tree.rewind(context, openings[reply])
            node = tree.reply(reply.messages)
            contexts[line] = extended(tree.context, reply.results)
            trace.calls += _calls_of(reply, node, request.timestamp if request else None)
            if reply.id in live_replies:
                live_nodes.append(node)
                trace.truncated = hit_limit(last_call.finish_reason)
        for line in linked.loose_ends():
            tree.rewind(contexts[line], openings.get(line.reply, line.snapshot.opening))
            end = tree.store()
            if line in live:
                live_nodes.append(end)
        trace.messages, trace.log_kind = tree.finish(live_nodes), LogKind.SESSION
        hoist_tools(trace, tree.latest_tools())


def _calls_of(reply: Reply, node: int, started_at: float | None) -> list[Call]:
    """Returns the call that made a reply, then the calls that the server made within it."""
    # Every line of a reply repeats its usage, and only the last is sure to have all the output.
    calls = [line.call for line in reply.lines if line.call]
    counted = [call for call in calls if call.output_tokens is not None] or calls
    call = replace(counted[-1], node=node, started_at=started_at)
    if started_at and reply.timestamp and reply.timestamp >= started_at:
        call.wall_seconds = round(reply.timestamp - started_at, 6)
    side_calls = max((line.side_calls for line in reversed(reply.lines)), key=len)
    return [call, *side_calls]


def is_queue_line(logged: dict[str, Any]) -> bool:
    return logged["type"] == "queue-operation" or (logged["type"] == "attachment" and "uuid" not in logged)


class Queue:
    """Messages typed while the agent worked. Some versions log them only in lines that are no part of the tree."""

    def __init__(self) -> None:
        self._waiting: list[Any] = []
        # Taken from the queue for the next call, as attachments show them and as the queue's own lines do.
        self._attached: list[Message] = []
        self._removed: list[Message] = []

    def read(self, record: Record) -> None:
        """Reads a line for which `is_queue_line` holds."""
        logged = record.value
        if logged["type"] == "attachment" and (messages := injected_messages(logged)):
            self._attached += messages
            return
        operation, content = logged.get("operation"), logged.get("content")
        if operation == "enqueue":
            self._waiting.append(content)
        elif operation == "popAll":
            self._waiting.clear()
        elif self._waiting and content is None:
            content = self._waiting.pop(0)
        elif content in self._waiting:
            self._waiting.remove(content)
        # A `dequeue` opens a turn, and so has a line in the tree. Older versions give a `remove` no reason.
        if operation == "remove" and content and logged.get("reason") in (None, "absorbed_mid_turn"):
            attachment = {"type": "queued_command", "prompt": content}
            self._removed += injected_messages(logged | {"type": "attachment", "attachment": attachment})
        else:
            record.skip(f"not a message: {logged['type']}")

    def take(self, lines: Sequence[Line]) -> list[Message]:
        """Returns the queued messages that a new reply saw, less those in the lines since the last reply."""
        if not (self._attached or self._removed):
            return []
        shown: list[Message] = []
        for line in reversed(lines):
            if line.reply_id:
                break
            shown += line.messages
        missing = [message for message in self._attached if not _is_among(message, shown)]
        if any(message.role == "tool" for message in shown):
            missing += [message for message in self._removed if not _is_among(message, shown + missing)]
        self._attached, self._removed = [], []
        return missing


def _is_among(typed: Message, messages: list[Message]) -> bool:
    """Checks whether one of the messages holds the typed text."""
    if not typed.content:
        return False
    for message in messages:
        text = message.content or ""
        if message.role == "tool":
            # Some versions append it to a tool's result, inside a reminder.
            text = text.partition("<system-reminder>")[2]
        if typed.content.strip() in text:
            return True
    return False

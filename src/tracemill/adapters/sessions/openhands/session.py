"""The state of one OpenHands conversation, and what the two generations of its events have in common."""

from collections.abc import Container, Hashable
from typing import Any

from tracemill.adapters.sessions.messages import injected
from tracemill.adapters.sessions.replay import Keyed, Position, Replay
from tracemill.adapters.tree import Context, Opening, identity
from tracemill.folder.schema.tables import Call, Message, Trace
from tracemill.model.fields import expect
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import finite
from tracemill.providers.usage import token_counts

Event = dict[str, Any]

# The names of a usage's input, cached and output counts.
TOKEN_COUNTS = ("prompt_tokens", "cache_read_tokens", "completion_tokens")

# The key of a condensation's summary in the context. No event has it as its id.
_SUMMARY_KEY = ("summary",)
# OpenHands cuts a result to this many characters, unless its settings say otherwise.
_LONGEST_RESULT = 30_000


class Session:
    """One conversation, as far as its events have been read."""

    def __init__(self, path: str, line: int = 1, longest_result: int | None = None) -> None:
        self.trace = Trace(trace_id="", agent="main", path=path, line=line, submitted=False)
        self.replay = Replay(self.trace)
        self.longest_result = longest_result or _LONGEST_RESULT
        # The id and time of the first event.
        self.first_event: list[Any] | None = None
        # None where it is known that no event is logged twice.
        self.event_digests: set[str] | None = set()
        # The last reply, and what names its response. Each of its tool calls is an event.
        self.last_reply: Context | None = None
        self.last_response: object = None

        # Version 0: whether the events are a delegate's.
        self.is_delegating = False

        # The SDK: where the context ends while more calls of the last reply may come.
        self.reply_open_at: Context | None = None
        self.positions_after: dict[str, Position] = {}
        # It logs usage apart: by response, or as running totals whose last step awaits its reply.
        self.calls_by_response: dict[Hashable, Call] = {}
        self.token_totals: dict[str, list[int]] = {}
        self.unclaimed_call: Call | None = None

    def declare_tools(self, tools: str | None) -> None:
        """Sets the conversation's tools, unless it already has some."""
        if not self.replay.position.opening.tools:
            self.replay.open_with(Opening(tools=tools))

    def add_usages(self, metrics: dict[str, Any]) -> None:
        """Keeps the usage of each response for the reply that will name it."""
        for usage in expect(metrics.get("token_usages"), list, "`token_usages`"):
            prompt, cached, output = token_counts(usage, *TOKEN_COUNTS)
            call = Call(model=usage.get("model"), input_tokens=prompt, cached_tokens=cached, output_tokens=output)
            self.calls_by_response[usage.get("response_id")] = call

    def add_reply(self, key: Hashable, reply: Message, call: Call, response: object) -> None:
        self.replay.reply(key, reply, call)
        self.last_reply = self.reply_open_at = self.replay.context
        self.last_response = response
        self.trace.submitted = any(made.name == "finish" for made in reply.tool_calls or ())

    def condense(self, forgotten: Container[Any], summary: str | None) -> None:
        """Drops events from the context. The summary stands where the first of them, or the last summary, stood."""
        kept: list[Keyed] = []
        place = None
        kept_calls = set[str | None]()
        for key, message in self.replay.keyed_messages():
            if message.role == "assistant":
                kept_calls = set() if key in forgotten else {call.id for call in message.tool_calls or ()}
            is_forgotten = bool(summary) if key is _SUMMARY_KEY else key in forgotten
            is_orphan = message.role == "tool" and message.tool_call_id not in kept_calls
            if not (is_forgotten or is_orphan):
                kept.append((key, message))
            elif place is None:
                place = len(kept)
        if summary:
            kept.insert(len(kept) if place is None else place, (_SUMMARY_KEY, injected(summary)))
        self.replay.rewrite(kept)

    def finish(self, instance_id: str | None) -> Trace:
        """Returns the trace. Events name no session, so its id comes from how it begins, which stays as it grows."""
        if self.unclaimed_call:
            self.replay.call_without_reply(self.unclaimed_call)
        trace = self.replay.finish()
        first_reply = next((identity(message) for message in trace.messages if message.sampled), None)
        has_time = self.first_event and self.first_event[1]
        beginning = self.first_event if has_time else [trace.path, trace.line]
        trace.trace_id = stable_id("openhands", instance_id, beginning, trace.task, first_reply)
        return trace


def integer(logged: Any) -> int | None:
    """Returns an id or an exit code. A log that went through another tool may spell 7 as 7.0 or "7"."""
    number = finite(logged)
    return None if number is None else int(number)


def shell_report(output: str, details: dict[str, Any]) -> str:
    """Returns a command's output with the lines that OpenHands adds for the model."""
    code = integer(details.get("exit_code"))
    notes = {
        "Current working directory:": details.get("working_dir") or None,
        "Python interpreter:": details.get("py_interpreter_path") or None,
        "Command finished with exit code": None if code == -1 else code,
    }
    text = (details.get("prefix") or "") + output + (details.get("suffix") or "")
    return "\n".join([text, *(f"[{label} {value}]" for label, value in notes.items() if value is not None)])

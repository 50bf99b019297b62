"""What the two generations of OpenHands events have in common."""

from collections.abc import Container, Hashable
from typing import Any

from tracemill.adapters.records import expect
from tracemill.adapters.sessions.session_log import Keyed, Position, SessionLog, injected
from tracemill.adapters.sessions.sessions import token_counts
from tracemill.adapters.tree import Opening, identity
from tracemill.folder.schema.tables import Call, Message, Trace
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import finite

Event = dict[str, Any]

_SUMMARY = ("summary",)


class Session:
    def __init__(self, path: str, line: int = 1, longest_result: int | None = None) -> None:
        self.log = SessionLog(Trace(trace_id="", agent="main", path=path, line=line, submitted=False))
        self.longest_result = longest_result or 30_000
        # The id and time of the first event.
        self.first: list[Any] | None = None
        # The last reply, and the id of its response. Each of its calls is an event.
        self.reply = Message(role="assistant")
        self.response: object = None
        # Where the context ends while more calls of that reply may come.
        self.open_at: object = None
        self.seen: set[str] = set()
        self.delegating = False
        # The SDK logs usage apart: by response, or as running totals whose last step awaits its reply.
        self.usages: dict[Hashable, Call] = {}
        self.totals: dict[str, list[int]] = {}
        self.unclaimed: Call | None = None
        self.positions: dict[str, Position] = {}

    def declare(self, tools: str | None) -> None:
        if not self.log.position.opening.tools:
            self.log.open_with(Opening(tools=tools))

    def add_usages(self, metrics: dict[str, Any]) -> None:
        for usage in expect(metrics.get("token_usages"), list, "`token_usages`"):
            prompt, cached, output = token_counts(usage, "prompt_tokens", "cache_read_tokens", "completion_tokens")
            call = Call(model=usage.get("model"), input_tokens=prompt, cached_tokens=cached, output_tokens=output)
            self.usages[usage.get("response_id")] = call

    def add_reply(self, key: Hashable, reply: Message, call: Call, response: object) -> None:
        self.log.reply(key, reply, call)
        self.reply, self.response, self.open_at = reply, response, self.log.position.tip
        self.log.trace.submitted = any(made.name == "finish" for made in reply.tool_calls or ())

    def condense(self, forgotten: Container[Any], summary: str | None) -> None:
        """A summary stands where the first forgotten message, or the summary before it, stood."""
        kept: list[Keyed] = []
        place, calls = None, set[str | None]()
        for key, message in self.log.context():
            if message.role == "assistant":
                calls = set() if key in forgotten else {call.id for call in message.tool_calls or ()}
            is_orphan = message.role == "tool" and message.tool_call_id not in calls
            if is_orphan or (bool(summary) if key is _SUMMARY else key in forgotten):
                place = len(kept) if place is None else place
            else:
                kept.append((key, message))
        if summary:
            kept.insert(len(kept) if place is None else place, (_SUMMARY, injected(summary)))
        self.log.rewrite(kept)

    def finish(self, instance: str | None) -> Trace:
        """Events name no session, so its id comes from how it begins, which stays as the log grows."""
        if self.unclaimed:
            self.log.call_without_reply(self.unclaimed)
        trace = self.log.finish()
        opening = next((identity(message) for message in trace.messages if message.sampled), None)
        began = self.first if self.first and self.first[1] else [trace.path, trace.line]
        trace.trace_id = stable_id("openhands", instance, began, trace.task, opening)
        return trace


def whole(logged: Any) -> int | None:
    """An id or an exit code. A log that went through another tool may spell 7 as 7.0 or "7"."""
    number = finite(logged)
    return None if number is None else int(number)


def shell_report(output: str, details: dict[str, Any]) -> str:
    """A command's output with the lines that OpenHands adds for the model."""
    code = whole(details.get("exit_code"))
    notes = {
        "Current working directory:": details.get("working_dir") or None,
        "Python interpreter:": details.get("py_interpreter_path") or None,
        "Command finished with exit code": None if code == -1 else code,
    }
    lines = [f"[{label} {value}]" for label, value in notes.items() if value is not None]
    return "\n".join([(details.get("prefix") or "") + output + (details.get("suffix") or ""), *lines])

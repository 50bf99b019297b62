"""One message of a Gemini CLI chat, as rows."""

import re
from typing import Any, NamedTuple

from tracemill.adapters.iso_times import epoch_seconds
from tracemill.adapters.records import expect, identifier
from tracemill.adapters.sessions.session_log import total
from tracemill.adapters.sessions.sessions import INJECTED, checked, token_counts
from tracemill.errors import BadRecord
from tracemill.folder.schema.arrow import checker
from tracemill.folder.schema.tables import Call, Message
from tracemill.model import incomplete
from tracemill.providers.messages import to_messages, to_tool_call
from tracemill.providers.telemetry import to_blocks

_NOTICES = ("info", "warning", "error")
_CLIENT_TEXTS = ("<session_context>", "<hook_context>", "<state_snapshot>", "System: ")
_EXITED = re.compile(r"^Exit Code: -?[1-9]", re.MULTILINE)
_MERGED = incomplete.HOLDS + "the calls of several replies"
# The results of one reply's calls are logged at once.
_SECONDS_APART = 1.0

Logged = dict[str, Any]


class Entry(NamedTuple):
    logged: Logged
    rows: list[Message]
    call: Call | None


def entry_of(logged: Logged) -> Entry:
    kind, timestamp = logged["type"], epoch_seconds(logged.get("timestamp"))
    if "id" not in logged or kind not in ("user", "gemini", *_NOTICES):
        raise BadRecord(f"a message has no `id`, or the unknown type {kind!r:.40}")
    if kind in _NOTICES:
        return Entry(logged, [], None)
    rows = _rows("user" if kind == "user" else "assistant", logged.get("content"))
    if kind == "user":
        for row in rows:
            row.extra = INJECTED if row.role == "user" and (row.content or "").startswith(_CLIENT_TEXTS) else row.extra
        return Entry(logged, checked(rows, timestamp), None)
    reply, calls = rows[-1] if rows else Message(role="assistant"), expect(logged.get("toolCalls"), list, "`toolCalls`")
    thoughts = ((each.get("subject"), each.get("description") or "") for each in logged.get("thoughts") or ())
    reply.reasoning = (
        "\n\n".join(f"**{title}** {text}" if title else text for title, text in thoughts) or reply.reasoning
    )
    # The CLI logs the summaries that Gemini gives of its thoughts.
    reply.summarised = True if reply.reasoning else None
    reply.tool_calls = [to_tool_call(call | {"input": call.get("args")}) for call in calls] or reply.tool_calls
    times = [time for call in calls if (time := epoch_seconds(call.get("timestamp")))]
    if times and max(times) - min(times) > _SECONDS_APART:
        reply.incomplete = _MERGED
    prompt, cached, output, thought = token_counts(logged.get("tokens"), "input", "cached", "output", "thoughts")
    call = Call(model=logged.get("model"), input_tokens=prompt, cached_tokens=cached)
    call.output_tokens = total(output, thought)
    checker(Call)(call)
    results = {row.tool_call_id or id(row): row for made in calls for row in _results(made, calls)}
    return Entry(
        logged, checked([reply, *sorted(results.values(), key=lambda row: row.role != "tool")], timestamp), call
    )


def _results(call: Logged, siblings: list[Logged]) -> list[Message]:
    """Images follow a result as a user message. After a sync, each call may list its siblings' results too."""
    others = {each.get("id") for each in siblings} - {call.get("id")}
    rows = [row for row in _rows("user", call.get("result")) if row.tool_call_id not in others - {None}]
    if rows and rows[0].role != "tool":
        rows[0].role = "tool"
    for row in rows[:1]:
        row.name = call["name"]
        row.tool_call_id = identifier(call.get("id"), "a tool call's id")
        exited = call["name"] == "run_shell_command" and _EXITED.search(row.content or "")
        ran: Any = "nonzero" if exited else "ok"
        denied = "denied by policy" in (row.content or "")[:200]
        row.outcome = {"success": ran, "error": "refused" if denied else "failed", "cancelled": "refused"}.get(
            call.get("status", "")
        )
    return rows


def _rows(role: str, content: Any) -> list[Message]:
    parts = content if type(content) is list else [content]
    return to_messages({"role": role, "content": to_blocks(parts, role)}) if content else []

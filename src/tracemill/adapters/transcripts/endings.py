"""Reads how a rollout ended from the status that its harness logged, and from its replies' stop reasons."""

import re
from typing import Any

from tracemill.folder.schema.tables import Message, Trace
from tracemill.model.fields import first_of
from tracemill.model.incomplete import Incomplete
from tracemill.model.jsontext import loads
from tracemill.providers.stop_reasons import hit_limit, note_stop_reason, why_unfinished

_ENDING_KEY = re.compile(r'(_reason|Reason|"(state|status|error|isError|unfinished|done))":')
_BROKEN_OFF = ("cancelled", "canceled", "aborted", "interrupted", "error", "streaming", "in_progress", "incomplete")
_LIMIT = re.compile(
    r"(?i)exit_(cost|context)|limits?_?exceeded|max(imum)?[_ ](steps|iter)|time|(length|window)_?exceeded"
)
_ERROR = re.compile(r"(?i)error|exception|exit_api|interrupt|termination")
# The model's own failings. Such a rollout is a poor one, not a broken one.
_BY_MODEL = re.compile(r"(?i)format|stuck|too_many_errors|agent_error")
# An outage is an error even if its name has "timeout" in it.
_OUTAGE = re.compile(r"(?i)api|verifier|environment|setup|^timeout(error|expired)$")


def note_ending(trace: Trace, status: Any) -> None:
    """Sets a trace's `stop_condition`, `submitted`, `truncated` and `ok` from a harness's exit status."""
    if type(status) is not str or not status:
        return
    trace.stop_condition = status
    # Only an exact match counts: SWE-agent writes `submitted (exit_cost)` where it handed in the work itself.
    trace.submitted = status.strip().lower() in ("submit", "submitted", "agent_stop")
    names_limit = _LIMIT.search(status.lower().replace("runtime", ""))
    trace.truncated = bool(names_limit and not _OUTAGE.search(status))
    trace.ok = trace.truncated or not _ERROR.search(status) or bool(_BY_MODEL.search(status))


def note_stop_reasons(trace: Trace, record_reason: Any) -> None:
    """Notes each reply's own stop reason. `record_reason` lies beside the messages, and is the last reply's."""
    replies = [message for message in trace.messages if message.sampled]
    # Beside several replies, a word that no provider uses is a harness's, and speaks of the rollout.
    if len(replies) > 1 and why_unfinished(record_reason) == Incomplete.UNKNOWN_STOP:
        record_reason = None
    for reply in replies:
        reason = _own_stop_reason(loads(reply.extra)) if reply.extra and _ENDING_KEY.search(reply.extra) else None
        if not reason and reply is replies[-1]:
            reason = record_reason
        if type(reason) is str:
            note_stop_reason(reply, reason)
            trace.truncated = hit_limit(reason)


def _own_stop_reason(extra: dict[str, Any]) -> Any:
    """Returns the stop reason on a turn. Amp has it in `state`. Chat apps flag a reply that broke or is their error."""
    state = extra["state"] if type(extra.get("state")) is dict else {}
    is_flagged = extra.get("done") is False or any(extra.get(key) is True for key in ("error", "isError", "unfinished"))
    if is_flagged or state.get("type") in _BROKEN_OFF or extra.get("status") in _BROKEN_OFF:
        return "aborted"
    return first_of(state | extra, "finish_reason", "stop_reason", "finishReason", "stopReason")


def unsample_exit_note(messages: list[Message]) -> None:
    """Marks the last assistant turn as context if SWE-agent wrote it itself when it gave up."""
    last = next((message for message in reversed(messages) if message.role == "assistant"), None)
    if last and not last.tool_calls and (last.content or "").startswith(("Exit due to ", "Exiting due to ")):
        last.sampled = False

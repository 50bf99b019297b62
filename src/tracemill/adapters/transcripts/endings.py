"""What a harness's word for the end of a rollout says about its trace."""

import re
from typing import Any

from tracemill.adapters.incomplete import note_stop_reason
from tracemill.folder.schema.tables import Message, Trace
from tracemill.model import incomplete
from tracemill.model.jsontext import loads
from tracemill.providers.stop_reasons import hit_limit, why_unfinished

_LIMIT = re.compile(
    r"(?i)exit_(cost|context)|limits?_?exceeded|max(imum)?[_ ](steps|iter)|time|(length|window)_?exceeded"
)
_ERROR = re.compile(r"(?i)error|exception|exit_api|interrupt|termination")
# The model's own failings. Such a rollout is a poor one, not a broken one.
_BY_MODEL = re.compile(r"(?i)format|stuck|too_many_errors|agent_error")
# An outage is an error even if its name has "timeout" in it.
_OUTAGE = re.compile(r"(?i)api|verifier|environment|setup|^timeout(error|expired)$")


def note_ending(trace: Trace, status: Any) -> None:
    """SWE-agent writes `submitted (exit_cost)` where it handed in the work itself."""
    if type(status) is not str or not status:
        return
    trace.stop_condition = status
    trace.submitted = status.strip().lower() in ("submit", "submitted", "agent_stop")
    trace.truncated = bool(_LIMIT.search(status.lower().replace("runtime", "")) and not _OUTAGE.search(status))
    trace.ok = trace.truncated or not _ERROR.search(status) or bool(_BY_MODEL.search(status))


def note_stop_reasons(trace: Trace, of_record: Any) -> None:
    """Those that a chat file kept on its replies, or beside them for the last."""
    replies = [message for message in trace.messages if message.sampled]
    # Beside several replies, a word that no provider uses is a harness's, and speaks of the rollout.
    if len(replies) > 1 and why_unfinished(of_record) == incomplete.UNKNOWN_STOP:
        of_record = None
    for reply in replies:
        own = loads(reply.extra) if reply.extra and '_reason"' in reply.extra else {}
        reason = own.get("finish_reason") or own.get("stop_reason") or (of_record if reply is replies[-1] else None)
        if type(reason) is str:
            note_stop_reason(reply, reason)
            trace.truncated = hit_limit(reason)


def unsample_exit_note(messages: list[Message]) -> None:
    """When SWE-agent gives up, it writes the last assistant turn itself. Datasets made with it keep that turn."""
    last = next((message for message in reversed(messages) if message.role == "assistant"), None)
    if last and not last.tool_calls and (last.content or "").startswith(("Exit due to ", "Exiting due to ")):
        last.sampled = False

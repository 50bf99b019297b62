"""What a harness's word for the end of a rollout says about its trace."""

import re
from typing import Any

from tracemill.schema.tables import Message, Trace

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


def unsample_exit_note(messages: list[Message]) -> None:
    """When SWE-agent gives up, it writes the last assistant turn itself. Datasets made with it keep that turn."""
    last = next((message for message in reversed(messages) if message.role == "assistant"), None)
    if last and not last.tool_calls and (last.content or "").startswith(("Exit due to ", "Exiting due to ")):
        last.sampled = False

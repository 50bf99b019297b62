"""How a tool call went, whether the user broke in, and whether the agent handed in its work.

The sink fills in what an adapter leaves null, from the wording of the common harnesses. An adapter whose log has an
error flag or an exit status of its own passes it to `outcome_of`.
"""

import re

from tracemill.folder.schema.tables import Message, Outcome, Trace

# A harness puts its verdict at one end of a result. In between, the same words may be a file's text.
_END = 400
_REFUSAL = re.compile(
    r"\s*(<tool_use_error>|Error: |\[Operation Cancelled\] Reason: )?("
    r"The user doesn't want to (proceed|take this action)|\[Request interrupted by user for tool use"
    r"|Permission (to use|for this) .{0,300}?(was|has been) (auto-)?denied|Claude requested permissions to "
    r"|This (Bash )?command (requires approval|contains multiple operations)|\S{1,80} hook (error|blocking error)"
    r"|Hook \S+ denied|File is in a directory that is denied by your permission"
    r"|(The u|U)ser (rejected|denied|declined|did not allow) |Action rejected by|Tool call (not approved|was rejected)"
    r"|([\w ]{1,40} failed[^\n]{0,300}?Rejected\(|(exec command |command )?rejected by (the )?user|patch rejected)"
    r"|approval policy is \w+; reject|`[^\n]{1,300}` rejected: )",
    re.DOTALL,
)
_STATUS_FIRST = re.compile(
    r"(?:(?:Chunk ID|Wall time): [^\n]*\n)*(?:Exit code: |Process exited with code |<returncode>)(-?\d{1,10})\b"
    r'|\{\s*"(?:returncode|return_code|exit_code)": ?(-?\d{1,10})\b'
)
_STATUS_LAST = re.compile(
    r"(?:\[Command finished with exit code|\[The command completed with exit code|Command exited with code) "
    r"(-?\d{1,10})\.?\]?\s*\Z"
    r'|"(?:returncode|return_code|exit_code)": ?(-?\d{1,10})\b[^{}]*\}\s*\}?\s*\Z'
)
# Claude Code writes this only on a result that it flags.
_FLAGGED_STATUS = re.compile(r"(?:Error: )?Exit code (-?\d{1,10})(?:\n|\Z)")
_INTERRUPTION = "[Request interrupted by user"
_SUBMITTING_TOOLS = frozenset(("submit", "finish", "mark_task_complete", "final_answer", "attempt_completion"))
_SUBMITTING_COMMANDS = ("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT", "echo MINI_SWE_AGENT_FINAL_OUTPUT")
_SUBMITTING_TEXT = (*_SUBMITTING_COMMANDS, '"task_complete": true', "<task_complete>true<")
# Outside a tool's call or result, `fill_outcomes` finds something only in a text that has a match.
OUTCOME_HINTS = "|".join(map(re.escape, (_INTERRUPTION, *_SUBMITTING_TEXT)))


def outcome_of(text: str | None, is_error: bool | None = None, exit_status: object = None) -> Outcome | None:
    """From a result's text, and the error flag and exit status if the log has them. None if nothing tells."""
    text = text or ""
    if is_error is not False and _REFUSAL.match(text, 0, _END):
        return "refused"
    if type(exit_status) is not int:
        found = _STATUS_FIRST.match(text) or (_FLAGGED_STATUS.match(text) if is_error is not False else None)
        if not found and "code" in (last := text[-_END:]):
            found = _STATUS_LAST.search(last)
        exit_status = int(found[found.lastindex or 0]) if found else None
    if exit_status:
        return "nonzero"
    if is_error or (is_error is None and text.startswith("<tool_use_error>")):
        return "failed"
    return None if is_error is None and exit_status is None else "ok"


def is_interruption(message: Message) -> bool:
    """Claude Code's note, which also reaches call logs and conversions of its sessions."""
    text = message.content
    return (
        message.role == "user" and type(text) is str and _INTERRUPTION in text and f"\n{_INTERRUPTION}" in f"\n{text}"
    )


def fill_outcomes(trace: Trace) -> None:
    last = None
    for message in trace.messages:
        if message.role == "tool":
            if message.outcome is None and type(message.content) is str:
                message.outcome = outcome_of(message.content)
        elif message.sampled:
            last = last if message.withdrawn else message
        elif message.interruption is None and is_interruption(message):
            message.interruption = True
    if trace.submitted is None and last is not None and submits(last):
        trace.submitted = True


def submits(reply: Message) -> bool:
    """Harnesses with no tool calling take the command from the reply's text."""
    if not reply.tool_calls:
        return type(reply.content) is str and any(command in reply.content for command in _SUBMITTING_TEXT)
    return any(
        call.name in _SUBMITTING_TOOLS or any(command in call.arguments for command in _SUBMITTING_COMMANDS)
        for call in reply.tool_calls
    )

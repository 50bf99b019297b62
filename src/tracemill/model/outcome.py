"""Tells how a tool call went, from the flags in a log and the wording of the common harnesses."""

import re

from tracemill.model.message import Outcome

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
# How Claude Code words a `Bash` call that it did not run to its end. Any other flagged result is the command's output.
_NOT_RUN = re.compile(
    r"\s*(<tool_use_error>|(Error: )?(InputValidationError|No such tool|Error calling tool|Command timed out"
    r"|Command was aborted|Command '[^\n]{1,80}' is not allowed|Interrupted by user|Tool permission request failed"
    r"|\[Request interrupted|\[Tool result missing|Sibling tool call errored|Cancelled: |Blocked: )"
    r"|[^\n]{0,200} (was blocked\. For security|requires? approval))"
)


def has_run(tool: str | None, text: str | None) -> bool:
    """Returns whether a result that is flagged as an error is that of a command which ran, though it has no status."""
    return tool == "Bash" and not _NOT_RUN.match(text or "", 0, _END)


def outcome_of(text: str | None, is_error: bool | None = None, exit_status: object = None) -> Outcome | None:
    """Returns the outcome of a result, or None if nothing tells. Pass the error flag and exit status if logged."""
    text = text or ""
    if is_error is not False and _REFUSAL.match(text, 0, _END):
        return "refused"
    if type(exit_status) is not int:
        exit_status = _exit_status_in(text, may_be_flagged=is_error is not False)
    if exit_status:
        return "nonzero"
    if is_error or (is_error is None and text.startswith("<tool_use_error>")):
        return "failed"
    return None if is_error is None and exit_status is None else "ok"


def _exit_status_in(text: str, may_be_flagged: bool) -> int | None:
    found = _STATUS_FIRST.match(text)
    if not found and may_be_flagged:
        found = _FLAGGED_STATUS.match(text)
    if not found and "code" in (ending := text[-_END:]):
        found = _STATUS_LAST.search(ending)
    return int(found[found.lastindex or 0]) if found else None

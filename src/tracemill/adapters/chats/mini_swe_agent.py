"""mini-swe-agent's `.traj.json`: the messages as sent, each with what the harness knew of it under `extra`."""

from typing import Any

from tracemill.adapters.outcomes import outcome_of
from tracemill.adapters.records import expect
from tracemill.adapters.transcripts.dialect import DOCUMENT, Dialect, adapter_for
from tracemill.adapters.transcripts.endings import note_ending
from tracemill.adapters.transcripts.turns import add_turn, call_of, keep_only_called, turns_of
from tracemill.folder.schema.tables import Message, Trace
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head

_NOT_RUN = "action was not executed"


def is_record(record: dict[str, Any]) -> bool:
    return str(record.get("trajectory_format")).startswith("mini-swe-agent") and "messages" in record


def find(head: Head) -> str | None:
    """`trajectory_format` comes last in a file, and the oldest files are a bare list of messages."""
    if not head.file.name.endswith(".traj.json"):
        return None
    if head.data.lstrip().startswith(b"["):
        return DOCUMENT if any("role" in turn for turn in head.first_objects()) else None
    return DOCUMENT if head.opens_with_keys("mini_version") else None


def take(rest: dict[str, Any], file: SourceFile) -> list[Trace]:
    trace, info = Trace(trace_id=""), expect(rest.get("info"), dict, "`info`")
    status, not_run = info.get("exit_status"), list[Message]()
    for turn in turns_of(rest, "messages"):
        extra = dict(expect(turn.pop("extra", None), dict, "a message's `extra`"))
        if turn.get("role") == "exit":
            status = status or extra.get("exit_status")
            rest["exit"] = turn.get("content")
            continue
        message = _add(trace, turn, extra)
        if message.role == "user":
            message.interruption = extra.get("interrupt_type") == "UserInterruption"
            for result in not_run if extra.get("interrupt_type") == "UserRejection" else ():
                result.outcome = "refused"
        elif message.role == "tool":
            # A command that timed out or never ran is given the status -1.
            failed = bool(extra.get("exception_info"))
            message.outcome = "failed" if failed else outcome_of(message.content, None, extra.get("returncode"))
        not_run = [*not_run, message] if extra.get("exception_info") == _NOT_RUN else []
    keep_only_called(trace)
    note_ending(trace, status)
    for result in not_run if trace.submitted else ():
        result.outcome = "ok"
    trace.model = ((info.get("config") or {}).get("model") or {}).get("model_name")
    return [trace]


def _add(trace: Trace, turn: dict[str, Any], extra: dict[str, Any]) -> Message:
    """A reply that did not parse was never sent back. Its response is on the error that took its place."""
    response = extra.get("response")
    if turn.get("object") == "response":
        response, turn = turn, {"role": "assistant", "content": turn["output"]}
    elif turn.get("role") == "assistant" and type(response) is dict:
        del extra["response"]
        # Version 1 keeps only the text in the message.
        for choice in (response.get("choices") or ())[:1]:
            turn.setdefault("reasoning_content", (choice.get("message") or {}).get("reasoning_content"))
    turn["timestamp"] = extra.pop("timestamp", turn.get("timestamp"))
    return add_turn(trace, turn | {"extra": extra} if extra else turn, call_of(response))


ADAPTER = adapter_for(
    Dialect(
        name="mini-swe-agent",
        keys={"trajectory_format", "mini_version", "role"},
        is_record=is_record,
        take=take,
        find=find,
    )
)

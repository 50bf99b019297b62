"""mini-swe-agent's `.traj.json`: the messages as sent, each with what the harness knew of it under `extra`."""

from typing import Any

from tracemill.adapters.transcripts.dialect import DOCUMENT, Dialect, adapter_for
from tracemill.adapters.transcripts.endings import note_ending
from tracemill.adapters.transcripts.turns import add_turn, call_of, keep_only_called, turns_of
from tracemill.folder.schema.tables import Message, Trace
from tracemill.model.fields import expect
from tracemill.model.outcome import outcome_of
from tracemill.providers.responses import choices_in, has_reply
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head

# The `exception_info` of a command that the user rejected, or that submitted the work.
_NOT_RUN = "action was not executed"


def is_record(record: dict[str, Any]) -> bool:
    return str(record.get("trajectory_format")).startswith("mini-swe-agent") and "messages" in record


def find(head: Head) -> str | None:
    """Recognises a file without `trajectory_format`, which comes last. The oldest are a bare list of messages."""
    if not head.file.name.endswith(".traj.json"):
        return None
    if head.data.lstrip().startswith(b"["):
        return DOCUMENT if any("role" in turn for turn in head.first_objects()) else None
    return DOCUMENT if head.opens_with_keys("mini_version") else None


def take(rest: dict[str, Any], file: SourceFile) -> list[Trace]:
    """Returns the rollout's trace, and removes from `rest` the keys that it has read."""
    trace = Trace(trace_id="")
    info = expect(rest.get("info"), dict, "`info`")
    status = info.get("exit_status")
    # The latest results, if their commands were not run. What comes next tells why.
    not_run: list[Message] = []
    for turn in turns_of(rest, "messages"):
        extra = dict(expect(turn.pop("extra", None), dict, "a message's `extra`"))
        if turn.get("role") == "exit":
            status = status or extra.get("exit_status")
            rest["exit"] = turn.get("content")
            continue
        message = _add_message(trace, turn, extra)
        if message.role == "user":
            message.interruption = extra.get("interrupt_type") == "UserInterruption"
            if extra.get("interrupt_type") == "UserRejection":
                for result in not_run:
                    result.outcome = "refused"
        elif message.role == "tool":
            # A command that timed out or never ran is given the status -1.
            failed = bool(extra.get("exception_info"))
            message.outcome = "failed" if failed else outcome_of(message.content, None, extra.get("returncode"))
        not_run = [*not_run, message] if extra.get("exception_info") == _NOT_RUN else []
    keep_only_called(trace)
    note_ending(trace, status)
    if trace.submitted:
        for result in not_run:
            result.outcome = "ok"
    config = info.get("config") or {}
    trace.model = (config.get("model") or {}).get("model_name")
    return [trace]


def _add_message(trace: Trace, turn: dict[str, Any], extra: dict[str, Any]) -> Message:
    """Adds a turn, and the call in its `extra`. A reply that did not parse leaves its call on the error message."""
    response = extra.get("response")
    if turn.get("object") == "response":
        response, turn = turn, {"role": "assistant", "content": turn["output"]}
    elif turn.get("role") == "assistant" and type(response) is dict:
        del extra["response"]
        # Version 1 keeps only the text in the message.
        if has_reply(response) and (choices := choices_in(response)):
            turn.setdefault("reasoning_content", choices[0].message.get("reasoning_content"))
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

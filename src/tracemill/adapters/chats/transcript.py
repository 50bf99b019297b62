"""Make a trace one turn at a time, for formats whose turns say more than a chat file's."""

from typing import Any

from tracemill.adapters.chats.turns import read_turns, role_in
from tracemill.adapters.iso_times import seconds_of
from tracemill.adapters.records import expect
from tracemill.folder.schema.tables import Call, Message, Trace
from tracemill.providers.responses import read_usage


def turns_of(rest: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Removes the list from `rest`. Each turn is a copy without its nulls, and with its role spelt as usual."""
    turns = [
        {name: value for name, value in expect(turn, dict, f"message {number}").items() if value is not None}
        for number, turn in enumerate(expect(rest.pop(key), list, f"`{key}`"), 1)
    ]
    for turn in turns:
        if (role := role_in(turn)) in ("system", "user", "assistant", "tool"):
            turn["role"] = role
    return turns


def add_turn(trace: Trace, turn: dict[str, Any], call: Call | None = None) -> Message:
    """Append a turn in any chat dialect, and the call that produced it. Gives its last row."""
    time = turn.pop("timestamp", None)
    rows = read_turns([turn if "type" in turn else {"content": None, **turn}], len(trace.messages) + 1)
    for row in rows:
        row.parent = len(trace.messages) - 1 if trace.messages else None
        row.timestamp = seconds_of(time)
        if call and row.role == "assistant":
            call.node = len(trace.messages)
        trace.messages.append(row)
    if call:
        trace.calls.append(call)
    return trace.messages[-1]


def call_of(response: Any) -> Call | None:
    """From a provider's response that is logged beside its message."""
    if type(response) is not dict or not response:
        return None
    call = read_usage(response)
    choices = expect(response.get("choices"), list, "`choices`")
    cause = expect(response.get("incomplete_details"), dict, "`incomplete_details`").get("reason")
    call.finish_reason = choices[0].get("finish_reason") if choices else cause or response.get("status")
    call.model = response.get("model")
    return call


def keep_only_called(trace: Trace) -> None:
    """Where a log has the call behind some replies, those with none were scripted or typed by a person."""
    called = {call.node for call in trace.calls} - {None}
    for node, message in enumerate(trace.messages) if called else ():
        message.sampled = message.sampled and node in called

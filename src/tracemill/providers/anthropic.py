"""Reads the body of a response of Anthropic's Messages API."""

from typing import Any

from tracemill.model.fields import expect
from tracemill.model.jsontext import dumps
from tracemill.model.message import Call
from tracemill.providers.openai import Choice
from tracemill.providers.usage import read_usage


def message_choices(response: dict[str, Any]) -> list[Choice]:
    """Returns the content of a response as its one choice."""
    return [Choice({"content": response["content"]}, response.get("stop_reason"))]


def has_cleared_results(response: dict[str, Any]) -> bool:
    """Returns whether context editing hid tool results from the model. The request still holds them."""
    if "content" not in response:
        return False
    management = expect(response.get("context_management"), dict, "`context_management`")
    return any(edit.get("cleared_tool_uses") for edit in management.get("applied_edits") or ())


def iterations_in(response: dict[str, Any]) -> Any:
    """Returns the list in which the usage breaks a call down into the server's steps, or None."""
    usage = response.get("usage")
    return usage.get("iterations") if usage else None


def side_calls(response: dict[str, Any]) -> list[Call]:
    """Returns what an advisor or a compaction spent within a call. The call's own counts leave that out."""
    return iteration_calls(iterations_in(response), response.get("model"))


def iteration_calls(iterations: Any, model: Any) -> list[Call]:
    """Returns `side_calls` for a log that kept only the iterations and the model of the response."""
    calls = []
    for iteration in expect(iterations, list, "`iterations`"):
        if iteration["type"] in ("advisor_message", "compaction"):
            call = read_usage({"usage": iteration})
            call.model = expect(iteration.get("model") or model or "", str, "`model`") or None
            call.extra = dumps({"source": iteration["type"]})
            calls.append(call)
    return calls

"""One ATIF step as rows. Everything that could be wrong with it is found here."""

import re
from typing import Any, Literal

import msgspec
import numpy as np

from tracemill.adapters.iso_times import epoch_seconds
from tracemill.adapters.outcomes import outcome_of
from tracemill.adapters.records import expect, extra_fields, identifier
from tracemill.folder.schema.arrow import checker
from tracemill.folder.schema.columns import ToolCall
from tracemill.folder.schema.tables import Call, Message, Outcome, Role
from tracemill.model.arrays import FLOAT32, INT32, named, vector
from tracemill.model.jsontext import dumps, dumps_or_none
from tracemill.providers.messages import note_other_parts, split_content
from tracemill.providers.usage import token_counts

ROLES: dict[str, Role] = {"system": "system", "user": "user", "agent": "assistant"}
ARRAYS = {"prompt_token_ids": INT32, "completion_token_ids": INT32, "logprobs": FLOAT32}

_STEP_KEYS = frozenset("source message reasoning_content tool_calls observation metrics model_name".split())
_METRIC_KEYS = frozenset(("prompt_tokens", "cached_tokens", "completion_tokens", *ARRAYS))
_MADE_UP_CALL = re.compile(r"call_\d+_(\d+ bash_command|task_complete mark_task_complete)")


class Step(msgspec.Struct, kw_only=True):
    message: Message
    results: list[Message]
    # The references to subagents, as logged.
    delegated: list[dict[str, Any]]
    copied: bool
    # Whether the harness put its own words in place of the model's.
    rewritten: bool = False
    # What becomes of the context here. A `handoff` is Terminus-2's kind of summary; `unknown` loses some of it.
    boundary: Literal["replace", "handoff", "unknown"] | None = None
    # None unless a model was called for this step.
    call: Call | None = None
    prompt_ids: np.ndarray | None = None
    completion_ids: np.ndarray | None = None


def to_step(logged: dict[str, Any], role: Role, agent: str | None, model: str | None) -> Step:
    extra = expect(logged.get("extra"), dict, "a step's `extra`")
    observation = expect(logged.get("observation"), dict, "`observation`")
    results = [expect(result, dict, "a result") for result in expect(observation.get("results"), list, "`results`")]
    message = _message(logged, role, extra)
    step = Step(
        message=message,
        results=_results(results, message.tool_calls or [], extra),
        delegated=[
            expect(reference, dict, "a subagent reference")
            for result in results
            for reference in expect(result.get("subagent_trajectory_ref"), list, "`subagent_trajectory_ref`")
        ],
        copied=logged.get("is_copied_context") is True,
    )
    note_other_parts(message, logged.get("message"))
    if message.role == "system":
        step.boundary = _boundary(extra.get("context_management"), step.delegated)
    elif message.role == "assistant":
        step.rewritten = _is_rewritten(step, agent)
        model = logged.get("model_name") or model
        # Claude Code's own notices come through Harbor as steps of the model `<synthetic>`.
        if not step.copied and logged.get("llm_call_count") != 0 and model != "<synthetic>":
            _add_call(step, expect(logged.get("metrics"), dict, "`metrics`"), model, extra.get("stop_reason"))
    for row in (message, *step.results):
        checker(Message)(row)
    return step


def to_unknown_step(logged: dict[str, Any]) -> Step:
    """Nothing says whether or how the model saw it, so the context is not known from here on."""
    note = Message(role="system", content=dumps(extra_fields(logged, frozenset(["metrics"]))))
    return Step(message=note, results=[], delegated=[], copied=False, boundary="unknown")


def _message(logged: dict[str, Any], role: Role, extra: dict[str, Any]) -> Message:
    content, parts = _content(logged.get("message"))
    calls = [expect(call, dict, "a tool call") for call in expect(logged.get("tool_calls"), list, "`tool_calls`")]
    rest = extra_fields(logged, _STEP_KEYS)
    if (timestamp := epoch_seconds(rest.get("timestamp"))) is not None:
        del rest["timestamp"]
    if any(call.get("extra") for call in calls):
        rest["tool_call_extras"] = [call.get("extra") for call in calls]
    return Message(
        role=role,
        content=content,
        parts=parts,
        reasoning=logged.get("reasoning_content") or None,
        tool_calls=[_tool_call(call, extra.get("tool_call_details")) for call in calls] or None,
        timestamp=timestamp,
        extra=dumps_or_none(rest),
    )


def _content(logged: Any) -> tuple[str | None, str | None]:
    return split_content([_part(part) for part in logged] if type(logged) is list else logged)


def _part(part: Any) -> Any:
    """An image is a path or a URL, and stays one."""
    if type(part) is dict and part.get("type") == "image" and "path" in (part.get("source") or ()):
        return {"type": "image_url", "image_url": {"url": part["source"]["path"]}}
    return part


def _tool_call(logged: dict[str, Any], details: Any) -> ToolCall:
    """Harbor's conversion of Codex logs also keeps the arguments as the model spelled them."""
    call_id, arguments = identifier(logged.get("tool_call_id"), "`tool_call_id`"), logged.get("arguments")
    detail = details.get(call_id) if type(details) is dict else None
    if type(detail) is dict and type(detail.get("raw_arguments")) is str:
        arguments = detail["raw_arguments"]
    name = expect(logged["function_name"], str, "`function_name`")
    return ToolCall(call_id, name, arguments if type(arguments) is str else dumps(arguments or {}))


def _results(logged: list[dict[str, Any]], calls: list[ToolCall], step_extra: dict[str, Any]) -> list[Message]:
    """Results that name no call answer the open calls in order. With no call open, they came as a user's turn."""
    ids = [identifier(result.get("source_call_id"), "`source_call_id`") for result in logged]
    shown = [
        (result, call_id)
        for result, call_id in zip(logged, ids, strict=True)
        if call_id or result.get("content") is not None
    ]
    unanswered = [call.id for call in calls if call.id not in ids]
    in_order = iter(unanswered if len(unanswered) == sum(not call_id for _, call_id in shown) else ())
    messages = []
    for result, call_id in shown:
        content, parts = _content(result.get("content"))
        messages.append(
            Message(
                role="tool" if call_id or unanswered else "user",
                content=content or "",
                parts=parts,
                tool_call_id=call_id or next(in_order, None),
                outcome=_outcome(content, result, step_extra if len(shown) == 1 else {})
                if call_id or unanswered
                else None,
                extra=dumps_or_none(extra_fields(result, frozenset(("source_call_id", "content")))),
            )
        )
    return messages


def _outcome(content: str | None, result: dict[str, Any], step_extra: dict[str, Any]) -> Outcome | None:
    """ATIF has no field for it. Harbor's conversions put the agent's own flag in the `extra` of a result or step."""
    marks = step_extra | (result["extra"] if type(result.get("extra")) is dict else {})
    for key in ("tool_result_metadata", "tool_metadata", "metadata"):
        marks |= marks[key] if type(marks.get(key)) is dict else {}
    is_error = marks.get("tool_result_is_error", marks.get("is_error"))
    if (content or "").endswith("[error] tool reported failure"):
        is_error = True
    return outcome_of(content, is_error if type(is_error) is bool else None, marks.get("exit_code"))


def _boundary(management: Any, delegated: list[dict[str, Any]]) -> Literal["replace", "handoff", "unknown"] | None:
    """Before v1.7, a summary shows only in the names of its subagents."""
    if any("summarization-" in f"{each.get('trajectory_path')} {each.get('session_id')}" for each in delegated):
        return "handoff"
    boundary = management.get("boundary") if type(management) is dict else None
    if boundary in (None, "append"):
        return None
    return "replace" if boundary == "replace" else "unknown"


def _is_rewritten(step: Step, agent: str | None) -> bool:
    """Unless `raw_content` is set, Terminus-2 logs a reply that it could parse as a digest with made-up tool calls."""
    if calls := step.message.tool_calls:
        return all(_MADE_UP_CALL.fullmatch(f"{call.id} {call.name}") for call in calls)
    was_unparsed = any((each.content or "").startswith("Previous response had parsing errors") for each in step.results)
    text = step.message.content or ""
    return agent == "terminus-2" and not was_unparsed and (not text or text.startswith(("Analysis: ", "Plan: ")))


def _add_call(step: Step, metrics: dict[str, Any], model: str | None, stop_reason: Any) -> None:
    prompt, cached, output = token_counts(metrics, "prompt_tokens", "cached_tokens", "completion_tokens")
    step.call = Call(
        model=model,
        input_tokens=prompt,
        cached_tokens=cached,
        output_tokens=output,
        finish_reason=stop_reason if type(stop_reason) is str else None,
        extra=dumps_or_none(extra_fields(metrics, _METRIC_KEYS)),
    )
    checker(Call)(step.call)
    arrays = (vector(metrics.get(name), dtype, name) for name, dtype in ARRAYS.items())
    step.prompt_ids, step.completion_ids, step.message.logprobs = (
        None if array is None or not len(array) else array for array in arrays
    )
    if step.prompt_ids is not None and step.completion_ids is None:
        step.message.arrays = [named("prompt_token_ids", step.prompt_ids)]

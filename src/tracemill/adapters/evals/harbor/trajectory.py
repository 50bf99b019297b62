"""Reads one ATIF document: its steps as rows, and the subagents that it holds.

Everything that could be wrong with a document is found here, while its file can still be rejected.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
import numpy as np

from tracemill.adapters.records import Record, cause_of, is_bad_data
from tracemill.adapters.sink import Sink
from tracemill.adapters.tree import identity
from tracemill.errors import BadRecord
from tracemill.folder.schema.arrow import checker
from tracemill.folder.schema.tables import Call, Message
from tracemill.model.arrays import FLOAT32, INT32, named, vector
from tracemill.model.fields import expect, extra_fields, identifier
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps, dumps_or_none
from tracemill.model.message import Image, Outcome, Role, ToolCall, encode_part
from tracemill.model.outcome import outcome_of
from tracemill.model.times import epoch_seconds
from tracemill.providers.blocks import split_content
from tracemill.providers.messages import note_other_parts
from tracemill.providers.usage import token_counts
from tracemill.reading import framing
from tracemill.reading.files import SourceFile
from tracemill.reading.token_json import TokenArrayDecoder

_ROLES: dict[str, Role] = {"system": "system", "user": "user", "agent": "assistant"}
_ARRAYS = {"prompt_token_ids": INT32, "completion_token_ids": INT32, "logprobs": FLOAT32}

_STEP_KEYS = frozenset("source message reasoning_content tool_calls observation metrics model_name".split())
_METRIC_KEYS = frozenset(("prompt_tokens", "cached_tokens", "completion_tokens", *_ARRAYS))
_MADE_UP_CALL = re.compile(r"call_\d+_(\d+ bash_command|task_complete mark_task_complete)")


class Step(msgspec.Struct, kw_only=True):
    """One step of a trajectory: a message, and the results that follow it."""

    message: Message
    results: list[Message]
    # The references to subagents, as logged.
    delegated: list[dict[str, Any]]
    # Whether it repeats context from an earlier file.
    copied: bool
    # Whether the harness put its own words in place of the model's.
    rewritten: bool = False
    # What becomes of the context here. A `handoff` is Terminus-2's kind of summary; `unknown` loses some of it.
    boundary: Literal["replace", "handoff", "unknown"] | None = None
    # None unless a model was called for this step.
    call: Call | None = None
    prompt_ids: np.ndarray | None = None
    completion_ids: np.ndarray | None = None


@dataclass(kw_only=True, eq=False)
class Trajectory:
    """One agent's steps, from a file of its own or from within another trajectory."""

    file: SourceFile
    line: int
    agent: str | None
    model: str | None
    tools: str | None = None
    # What has no column: the ids, the agent's version, `final_metrics` and so on.
    extra: dict[str, Any]
    steps: list[Step] = field(default_factory=list)
    embedded: list["Trajectory"] = field(default_factory=list)

    @property
    def logged_id(self) -> str | None:
        logged = self.extra.get("trajectory_id") or self.extra.get("session_id")
        return logged if type(logged) is str else None

    @property
    def fingerprint(self) -> str:
        """An id for the trajectory. Producers share session ids or leave them out, so the steps count too."""
        steps = [(step.message.timestamp, identity(step.message)) for step in self.steps]
        return stable_id("atif", self.extra.get("session_id"), self.extra.get("trajectory_id"), self.model, steps)


def _metrics_of_steps(logged: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the objects of a document that may hold token ids and logprobs."""
    for step in logged["steps"] if type(logged.get("steps")) is list else ():
        if type(step) is dict and type(step.get("metrics")) is dict:
            yield step["metrics"]


DECODER = TokenArrayDecoder(_ARRAYS, _metrics_of_steps)


def read_documents(files: Iterable[SourceFile], sink: Sink) -> list[Trajectory]:
    """Returns the trajectory of each sound file, and rejects the others."""
    found = []
    for file in files:
        for record in sink.decoded(file, DECODER.decode([framing.document(file, sink.record_limit)])):
            with record:
                found.append(to_trajectory(record, file, sink))
    return found


def to_trajectory(record: Record, file: SourceFile, sink: Sink) -> Trajectory:
    """Returns a record's trajectory, and counts each step from an unknown source as skipped."""
    unknown: list[str] = []
    trajectory = _read_trajectory(record.value, file, record.line, unknown)
    for source in unknown:
        sink.record(file, record.line, b"").skip(f"a step from the unknown source {source!r:.40}")
    return trajectory


def _read_trajectory(logged: dict[str, Any], file: SourceFile, line: int, unknown: list[str]) -> Trajectory:
    """Reads a trajectory and those within it. `unknown` gains the source of each step that is not understood."""
    agent = expect(logged["agent"], dict, "`agent`")
    name = identifier(agent.get("name"), "the agent's `name`")
    model = identifier(agent.get("model_name"), "the model")
    extra = extra_fields(logged, frozenset(("agent", "steps", "subagent_trajectories")))
    extra["agent"] = extra_fields(agent, frozenset(("name", "model_name", "tool_definitions")))
    dumps(extra)  # Too deep a value must be found while this file can still be rejected.
    tools = dumps_or_none(expect(agent.get("tool_definitions"), list, "`tool_definitions`"))
    trajectory = Trajectory(file=file, line=line, agent=name, model=model, tools=tools, extra=extra)
    sidechains: dict[str, list[Step]] = defaultdict(list)
    for number, entry in enumerate(expect(logged["steps"], list, "`steps`"), 1):
        try:
            source = expect(expect(entry, dict, "a step")["source"], str, "`source`")
            if role := _ROLES.get(source.strip().lower()):
                step = _read_step(entry, role, name, model)
            else:
                unknown.append(source)
                step = _unknown_step(entry)
        except Exception as error:
            if not is_bad_data(error):
                raise
            raise BadRecord(f"step {number}: {cause_of(error)}") from None
        # Harbor's conversion of Claude Code logs mixes the subagents' steps in with the rest.
        marks = entry["extra"] if type(entry.get("extra")) is dict else {}
        if marks.get("is_sidechain"):
            sidechains[str(marks.get("agent_id"))].append(step)
        else:
            trajectory.steps.append(step)
    for child in expect(logged.get("subagent_trajectories"), list, "`subagent_trajectories`"):
        child = expect(child, dict, "a subagent's trajectory")
        trajectory.embedded.append(_read_trajectory(child, file, line, unknown))
    for agent_id, steps in sidechains.items():
        subagent = Trajectory(file=file, line=line, agent="subagent", model=None, extra={"agent_id": agent_id})
        subagent.steps = steps
        trajectory.embedded.append(subagent)
    return trajectory


def _read_step(logged: dict[str, Any], role: Role, agent: str | None, model: str | None) -> Step:
    """Reads one step. `agent` and `model` are those of its trajectory."""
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


def _unknown_step(logged: dict[str, Any]) -> Step:
    """Returns a step from an unknown source. Nothing says how the model saw it, so the context is unknown after it."""
    note = Message(role="system", content=dumps(extra_fields(logged, frozenset(["metrics"]))))
    return Step(message=note, results=[], delegated=[], copied=False, boundary="unknown")


def _message(logged: dict[str, Any], role: Role, extra: dict[str, Any]) -> Message:
    """Returns a step's own message, without its results."""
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
    """Returns the `content` and `parts` columns for a message's or a result's content."""
    return split_content([_with_image_url(part) for part in logged] if type(logged) is list else logged)


def _with_image_url(part: Any) -> Any:
    """Returns an ATIF image as an image part that keeps its path or URL, and any other part as it is."""
    if type(part) is dict and part.get("type") == "image" and "path" in (part.get("source") or ()):
        return encode_part(Image(part["source"]["path"]))
    return part


def _tool_call(logged: dict[str, Any], details: Any) -> ToolCall:
    """Reads a tool call. Harbor's conversion of Codex logs keeps the model's own spelling in `details`."""
    call_id, arguments = identifier(logged.get("tool_call_id"), "`tool_call_id`"), logged.get("arguments")
    detail = details.get(call_id) if type(details) is dict else None
    if type(detail) is dict and type(detail.get("raw_arguments")) is str:
        arguments = detail["raw_arguments"]
    name = expect(logged["function_name"], str, "`function_name`")
    return ToolCall(call_id, name, arguments if type(arguments) is str else dumps(arguments or {}))


def _results(logged: list[dict[str, Any]], calls: list[ToolCall], step_extra: dict[str, Any]) -> list[Message]:
    """Returns a step's results as rows.

    Results that name no call answer the open calls in order. With no call open, they came as a user's turn.
    """
    ids = [identifier(result.get("source_call_id"), "`source_call_id`") for result in logged]
    shown = [
        (result, call_id)
        for result, call_id in zip(logged, ids, strict=True)
        if call_id or result.get("content") is not None
    ]
    open_calls = [call.id for call in calls if call.id not in ids]
    unnamed = sum(not call_id for _, call_id in shown)
    in_order = iter(open_calls if len(open_calls) == unnamed else ())
    messages = []
    for result, call_id in shown:
        content, parts = _content(result.get("content"))
        message = Message(role="user", content=content or "", parts=parts)
        message.extra = dumps_or_none(extra_fields(result, frozenset(("source_call_id", "content"))))
        if call_id or open_calls:
            message.role = "tool"
            message.tool_call_id = call_id or next(in_order, None)
            message.outcome = _outcome(content, result, step_extra if len(shown) == 1 else {})
        messages.append(message)
    return messages


def _outcome(content: str | None, result: dict[str, Any], step_extra: dict[str, Any]) -> Outcome | None:
    """Returns how a tool call went. ATIF has no field for it, but Harbor's conversions keep a flag in `extra`."""
    marks = step_extra | (result["extra"] if type(result.get("extra")) is dict else {})
    for key in ("tool_result_metadata", "tool_metadata", "metadata"):
        marks |= marks[key] if type(marks.get(key)) is dict else {}
    is_error = marks.get("tool_result_is_error", marks.get("is_error"))
    if (content or "").endswith("[error] tool reported failure"):
        is_error = True
    return outcome_of(content, is_error if type(is_error) is bool else None, marks.get("exit_code"))


def _boundary(management: Any, delegated: list[dict[str, Any]]) -> Literal["replace", "handoff", "unknown"] | None:
    """Returns what a system step does to the context, or None if it only adds to it."""
    # Before v1.7, a summary shows only in the names of its subagents.
    if any("summarization-" in f"{each.get('trajectory_path')} {each.get('session_id')}" for each in delegated):
        return "handoff"
    boundary = management.get("boundary") if type(management) is dict else None
    if boundary in (None, "append"):
        return None
    return "replace" if boundary == "replace" else "unknown"


def _is_rewritten(step: Step, agent: str | None) -> bool:
    """Checks whether the harness logged a reply in its own words.

    Unless `raw_content` is set, Terminus-2 logs a reply that it could parse as a digest with made-up tool calls.
    """
    if calls := step.message.tool_calls:
        return all(_MADE_UP_CALL.fullmatch(f"{call.id} {call.name}") for call in calls)
    was_unparsed = any((each.content or "").startswith("Previous response had parsing errors") for each in step.results)
    text = step.message.content or ""
    return agent == "terminus-2" and not was_unparsed and (not text or text.startswith(("Analysis: ", "Plan: ")))


def _add_call(step: Step, metrics: dict[str, Any], model: str | None, stop_reason: Any) -> None:
    """Gives a step its call, token ids and logprobs, from its `metrics`."""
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
    step.prompt_ids = _array(metrics, "prompt_token_ids")
    step.completion_ids = _array(metrics, "completion_token_ids")
    step.message.logprobs = _array(metrics, "logprobs")
    if step.prompt_ids is not None and step.completion_ids is None:
        step.message.arrays = [named("prompt_token_ids", step.prompt_ids)]


def _array(metrics: dict[str, Any], name: str) -> np.ndarray | None:
    """Returns one of a step's arrays, or None if it is absent or empty."""
    array = vector(metrics.get(name), _ARRAYS[name], name)
    return None if array is None or not len(array) else array

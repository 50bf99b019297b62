"""Langfuse: a downloaded trace, a trace or a page of observations from its API, or exported observations."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from tracemill.adapters.calls.call_log.frameworks import decoded, request_of, response_of, system_text, tools_of
from tracemill.adapters.calls.call_log.span_calls import Bodies, Kind, Span
from tracemill.adapters.calls.call_log.spans import seconds, span_adapter
from tracemill.adapters.calls.otel.containers import first
from tracemill.adapters.calls.otel.vocabularies import tools_in
from tracemill.adapters.records import expect, identifier
from tracemill.model.jsontext import finite
from tracemill.providers.usage import token_counts
from tracemill.reading.head import Head

Logged = dict[str, Any]

_PARENT_KEYS = ("parentObservationId", "parent_observation_id")
_KINDS: dict[str, Kind] = {"GENERATION": "model", "TOOL": "tool", "AGENT": "agent"}
_KINDS |= dict.fromkeys("SPAN EVENT CHAIN RETRIEVER EVALUATOR EMBEDDING GUARDRAIL".split(), "other")


def is_mine(head: Head) -> bool:
    keys = head.keys
    return bool(keys & set(_PARENT_KEYS)) or {"trace", "projectId"} <= keys or {"observations", "traceId"} <= keys


def is_record(value: Logged) -> bool:
    return value.keys() >= {"trace", "observations"}


def read_spans(record: Logged) -> Iterator[Span]:
    trace = expect(record.get("trace", record), dict, "`trace`")
    listed = first(record, "observations", "data") if "type" not in record else [record]
    observations = {
        each["id"]: each for each in expect(trace["observations"] if listed is None else listed, list, "`observations`")
    }
    scores: dict[str | None, dict[str, Any]] = {}
    for score in sorted(
        trace.get("scores") or record.get("scores") or (), key=lambda score: str(score.get("timestamp"))
    ):
        value = score.get("stringValue") if score.get("dataType") == "CATEGORICAL" else finite(score.get("value"))
        scores.setdefault(score.get("observationId"), {})[expect(score["name"], str, "a score's name")] = value
    for name, logged in observations.items():
        parent = identifier(first(logged, *_PARENT_KEYS), "`parentObservationId`")
        trace_id = identifier(first(logged, "traceId", "trace_id") or trace.get("id"), "`traceId`")
        span = Span(trace_id or "", expect(name, str, "`id`"), parent, _kind(logged), logged)
        span.start, span.end = (
            seconds(first(logged, "startTime", "start_time")),
            seconds(first(logged, "endTime", "end_time")),
        )
        span.scores, span.trace_scores = scores.get(name, {}), scores.get(None, {})
        if logged.get("level") == "ERROR":
            span.error = str(first(logged, "statusMessage", "status_message") or "the observation failed")
        span.call_id = _attributes(logged).get("gen_ai.tool.call.id") if span.kind == "tool" else None
        if span.kind == "model" and logged.get("input"):
            span.bodies = partial(_bodies, logged)
        yield span


def _kind(logged: Logged) -> Kind:
    return _KINDS.get(logged["type"].upper(), "model" if logged.get("model") else "other")


def _bodies(logged: Logged) -> Bodies:
    request, attributes = request_of(logged["input"]), _attributes(logged)
    response = response_of(logged["output"]) if logged.get("output") else {}
    settings = _object(first(logged, "modelParameters", "model_parameters"))
    request["model"] = first(logged, "model", "provided_model_name", "providedModelName")
    request["tools"] = (
        request["tools"] or tools_in(attributes) or tools_of(_object(logged.get("metadata")).get("tools"))
    )
    if not request["system"] and request["messages"][0].get("role") not in ("system", "developer"):
        request["system"] = system_text(
            attributes.get("gen_ai.system_instructions") or settings.get("system_instruction")
        )
    if response:
        response["usage"] = response.get("usage") or _usage(
            _object(first(logged, "usageDetails", "usage_details", "usage"))
        )
        response["id"] = response.get("id") or attributes.get("gen_ai.response.id")
        for choice in response.get("choices") or ():
            choice["finish_reason"] = choice.get("finish_reason") or settings.get("finishReason")
    return request, response


def _usage(details: Logged) -> Logged:
    """Langfuse takes cached and reasoning tokens out of `input` and `output`, except where the total says otherwise."""
    names = [name for name in details if "input" in name or "output" in name]
    counts = {
        name: count for name, count in zip(names, token_counts(details, *names), strict=True) if count is not None
    }
    is_whole = counts.get("input", 0) + counts.get("output", 0) == details.get("total")
    usage = {
        name: counts[side] if is_whole else sum(count for key, count in counts.items() if side in key)
        for side, name in (("input", "prompt_tokens"), ("output", "completion_tokens"))
        if side in counts
    }
    cached = first(counts, "input_cached_tokens", "input_cache_read", "cache_read_input_tokens")
    return usage | {"cache_read_input_tokens": cached} if any(counts.values()) else {}


def _attributes(logged: Logged) -> Logged:
    """Those of the OpenTelemetry span that it was made from."""
    return _object(_object(logged.get("metadata")).get("attributes"))


def _object(logged: Any) -> Logged:
    return value if type(value := decoded(logged)) is dict else {}


ADAPTER = span_adapter("langfuse", {"trace", "observations", *_PARENT_KEYS}, is_mine, is_record, read_spans)

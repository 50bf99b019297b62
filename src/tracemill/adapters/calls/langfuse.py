"""Reads Langfuse's logs: a downloaded trace, a trace or a page of observations from its API, or an export."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from tracemill.adapters.calls.span_bodies import Bodies
from tracemill.adapters.calls.span_files import span_adapter
from tracemill.adapters.calls.spans import Span, SpanKind, span_time
from tracemill.adapters.calls.vocabularies import first_filled, stop_reasons_in, tools_in
from tracemill.model.fields import expect, identifier
from tracemill.model.incomplete import Gap
from tracemill.model.jsontext import finite
from tracemill.providers.frameworks import decoded, request_of, response_of, tools_of
from tracemill.providers.usage import token_counts
from tracemill.reading.head import Head

Logged = dict[str, Any]

_PARENT_KEYS = ("parentObservationId", "parent_observation_id")
_KINDS: dict[str, SpanKind] = {"GENERATION": "model", "TOOL": "tool", "AGENT": "agent"}
_KINDS |= dict.fromkeys("SPAN EVENT CHAIN RETRIEVER EVALUATOR EMBEDDING GUARDRAIL".split(), "other")


def is_mine(head: Head) -> bool:
    """Checks whether a file has the keys of a Langfuse trace or observation."""
    keys = head.keys
    return bool(keys & set(_PARENT_KEYS)) or {"trace", "projectId"} <= keys or {"observations", "traceId"} <= keys


def is_record(value: Logged) -> bool:
    """Checks whether an object is a whole downloaded trace."""
    return value.keys() >= {"trace", "observations"}


def read_spans(record: Logged) -> Iterator[Span]:
    """Yields a span for each observation of a trace or a page, or for a record that is one observation."""
    trace = expect(record.get("trace", record), dict, "`trace`")
    listed = [record] if "type" in record else first_filled(record, "observations", "data")
    if listed is None:
        listed = trace["observations"]
    observations = {each["id"]: each for each in expect(listed, list, "`observations`")}
    scores = _scores_by_observation(trace.get("scores") or record.get("scores") or [])
    for span_id, logged in observations.items():
        parent = identifier(first_filled(logged, *_PARENT_KEYS), "`parentObservationId`")
        trace_id = identifier(first_filled(logged, "traceId", "trace_id") or trace.get("id"), "`traceId`")
        span = Span(trace_id or "", expect(span_id, str, "`id`"), parent, _kind(logged), logged)
        span.start = span_time(first_filled(logged, "startTime", "start_time"))
        span.end = span_time(first_filled(logged, "endTime", "end_time"))
        span.scores, span.trace_scores = scores.get(span_id, {}), scores.get(None, {})
        if logged.get("level") == "ERROR":
            span.error = str(first_filled(logged, "statusMessage", "status_message") or "the observation failed")
        if span.kind == "tool":
            span.call_id = _attributes(logged).get("gen_ai.tool.call.id")
        if span.kind == "agent":
            span.instructions = _attributes(logged).get("gen_ai.system_instructions")
        if span.kind == "model" and logged.get("input"):
            span.bodies = partial(_bodies, logged)
        yield span


def _scores_by_observation(logged: list[Logged]) -> dict[str | None, dict[str, Any]]:
    """Returns the latest value of each score, by the id of its observation. Those of the trace are under None."""
    scores: dict[str | None, dict[str, Any]] = {}
    for score in sorted(logged, key=lambda score: str(score.get("timestamp"))):
        name = expect(score["name"], str, "a score's name")
        value = score.get("stringValue") if score.get("dataType") == "CATEGORICAL" else finite(score.get("value"))
        scores.setdefault(score.get("observationId"), {})[name] = value
    return scores


def _kind(logged: Logged) -> SpanKind:
    return _KINDS.get(logged["type"].upper(), "model" if logged.get("model") else "other")


def _bodies(logged: Logged) -> Bodies:
    """Returns the request and the response of a generation, filled in from the observation's other fields."""
    request, attributes = request_of(logged["input"]), _attributes(logged)
    response = response_of(logged["output"]) if logged.get("output") else {}
    settings = _as_object(first_filled(logged, "modelParameters", "model_parameters"))
    request["model"] = first_filled(logged, "model", "provided_model_name", "providedModelName")
    metadata = _as_object(logged.get("metadata"))
    request["tools"] = request["tools"] or tools_in(attributes) or tools_of(metadata.get("tools"))
    if response:
        response["usage"] = response.get("usage") or _usage(
            _as_object(first_filled(logged, "usageDetails", "usage_details", "usage"))
        )
        response["id"] = response.get("id") or attributes.get("gen_ai.response.id")
    # The OpenAI wrapper puts a stream's stop reason in `metadata`.
    reasons = (settings.get("finishReason"), metadata.get("finish_reason"))
    return Bodies(
        request,
        response,
        instructions=attributes.get("gen_ai.system_instructions") or settings.get("system_instruction"),
        stop_reasons=[*([reason] for reason in reasons if type(reason) is str), *stop_reasons_in(attributes)],
        gap=Gap.SHORTENED if str(attributes.get("anthropic.content.truncated")).lower() == "true" else None,
    )


def _usage(details: Logged) -> Logged:
    """Returns an observation's token counts as a response's `usage`.

    Langfuse takes cached and reasoning tokens out of `input` and `output`, except where the total says otherwise.
    """
    names = [name for name in details if "input" in name or "output" in name]
    counts = {
        name: count for name, count in zip(names, token_counts(details, *names), strict=True) if count is not None
    }
    is_whole = counts.get("input", 0) + counts.get("output", 0) == details.get("total")
    usage: Logged = {}
    for side, name in (("input", "prompt_tokens"), ("output", "completion_tokens")):
        if side in counts:
            usage[name] = counts[side] if is_whole else sum(count for key, count in counts.items() if side in key)
    if (reasoning := first_filled(counts, "output_reasoning_tokens", "output_reasoning")) is not None:
        usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
    cached = first_filled(counts, "input_cached_tokens", "input_cache_read", "cache_read_input_tokens")
    return usage | {"cache_read_input_tokens": cached} if any(counts.values()) else {}


def _attributes(logged: Logged) -> Logged:
    """Returns the attributes of the OpenTelemetry span that an observation was made from."""
    return _as_object(_as_object(logged.get("metadata")).get("attributes"))


def _as_object(logged: Any) -> Logged:
    """Returns a value as an object, decoding JSON text. Anything else gives an empty object."""
    return value if type(value := decoded(logged)) is dict else {}


ADAPTER = span_adapter("langfuse", {"trace", "observations", *_PARENT_KEYS}, is_mine, is_record, read_spans, {"data"})

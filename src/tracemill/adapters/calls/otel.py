"""Reads OpenTelemetry spans.

The containers are OTLP JSON, the exports of Tempo, Jaeger and MLflow, and plain lists. Any of them may hold any
of the attributes that vocabularies.py reads.
"""

import re
from base64 import b64decode
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

from tracemill.adapters.calls.span_files import span_adapter
from tracemill.adapters.calls.spans import Span, SpanKind, span_time
from tracemill.adapters.calls.vocabularies import Logged, bodies_of, first_filled, has_messages
from tracemill.errors import BadRecord
from tracemill.model.fields import expect, identifier
from tracemill.providers.frameworks import decoded
from tracemill.reading.head import Head

_KINDS: dict[str, SpanKind] = {"execute_tool": "tool", "tool": "tool", "invoke_agent": "agent", "agent": "agent"}
_KINDS |= dict.fromkeys(("chat", "text_completion", "generate_content", "completion", "llm", "responses"), "model")
_KINDS |= dict.fromkeys(
    "chain workflow invoke_workflow task create_agent embedding embeddings retrieval retriever rerank reranker "
    "guardrail evaluator prompt".split(),
    "other",
)
_KIND_KEYS = ("openinference.span.kind", "gen_ai.operation.name", "llm.request.type", "traceloop.span.kind")
_MLFLOW_KINDS: dict[str, SpanKind] = {"CHAT_MODEL": "model", "LLM": "model", "TOOL": "tool", "AGENT": "agent"}

_LISTS = "resourceSpans resource_spans batches scopeSpans scope_spans instrumentationLibrarySpans data spans".split()
_SPAN_IDS = ("spanId", "span_id", "spanID", "context.span_id")
_STATUS_ERROR = 2
_BASE64_ID = re.compile(r"[A-Za-z0-9+/]{11}=|[A-Za-z0-9+/]{22}==")
# Some exports nest what the conventions write as dotted keys.
_NAMESPACES = ("gen_ai", "llm", "openinference", "input", "output", "tool", "traceloop")
_NOT_FLAT = frozenset((dict, list, type(None)))
_MLFLOW_USAGE = "mlflow.chat.tokenUsage"
_FLATTENED = re.compile(r"llm\.(input_messages|output_messages|tools)|gen_ai\.(prompt|completion)")

_DOCUMENTS = frozenset(("resourceSpans", "resource_spans", "scopeSpans", "instrumentationLibrarySpans"))


def is_mine(head: Head) -> bool:
    """Checks whether a file holds documents of spans, or spans with attributes."""
    if head.data.lstrip()[:1] not in (b"{", b"[") and not head.records and head.container != "parquet":
        return False
    keys = head.keys
    has_attributes = (
        "attributes" in keys or {"tags", "operationName"} <= keys or "attributes.llm.input_messages" in keys
    )
    return not keys.isdisjoint(_DOCUMENTS) or has_attributes


def holds_spans(value: Logged) -> bool:
    """Checks whether an object is a whole record, and not a span from the middle of a document."""
    return "span_id" in value or "context" in value or any(key in value for key in _LISTS[:3])


def read_spans(record: Logged) -> Iterator[Span]:
    """Yields the spans of a record, which is one span or a document of them."""
    logged_spans = list(_spans_in(record))
    if not logged_spans and not holds_spans(record) and record.keys().isdisjoint((*_LISTS, "resource", "scope")):
        raise BadRecord("not a span, nor a document of spans")
    for logged in logged_spans:
        trace_id, span_id, parent = _ids_of(logged)
        attributes = _attributes_of(logged)
        if "span_kind" in logged:
            attributes.setdefault("openinference.span.kind", logged["span_kind"])
        span = Span(trace_id or "", span_id or "", parent, _kind_of(attributes), logged)
        span.start, span.end = _times_of(logged)
        span.error = _error_of(logged, attributes)
        span.call_id = first_filled(attributes, "gen_ai.tool.call.id", "tool_call.id", "tool.id", "ai.toolCall.id")
        if span.kind == "agent":
            span.instructions = attributes.get("gen_ai.system_instructions")
        if span.kind == "model" and has_messages(attributes):
            dropped = first_filled(logged, "droppedAttributesCount", "dropped_attributes_count") not in (None, 0, "0")
            span.bodies = partial(bodies_of, attributes, dropped)
        yield span


def _spans_in(holder: Logged) -> Iterator[Logged]:
    """Yields the spans in an object, however deep its lists hold them."""
    if _is_span(holder):
        yield holder
        return
    if type(holder.get("data")) is dict and "spans" in holder["data"]:
        holder = holder["data"]  # MLflow's trace
    for key in _LISTS:
        for inner in expect(holder[key], list, f"`{key}`") if key in holder else ():
            yield from _spans_in(inner if type(inner) is dict else expect(inner, dict, f"an entry of `{key}`"))
    if type(holder.get("trace")) is dict:
        yield from _spans_in(holder["trace"])


def _is_span(value: Logged) -> bool:
    if not value.keys().isdisjoint(_SPAN_IDS):
        return True
    return type(value.get("context")) is dict and "span_id" in value["context"]


def _ids_of(span: Logged) -> tuple[str | None, str | None, str | None]:
    """Returns the ids of a span's trace, of the span and of its parent, in hex."""
    fields = span | expect(span["context"], dict, "`context`") if "context" in span else span
    parent = first_filled(fields, "parentSpanId", "parent_span_id", "parent_id", "parentSpanID") or None
    if references := span.get("references"):
        parents = [each["spanID"] for each in references if each.get("refType") == "CHILD_OF"]
        parent = parent or next(iter(parents), None)
    return (
        _hex(first_filled(fields, "traceId", "trace_id", "traceID", "context.trace_id")),
        _hex(first_filled(fields, *_SPAN_IDS)),
        _hex(parent),
    )


def _hex(logged: Any) -> str | None:
    """Returns an id in hex, from hex with or without `0x`, or from the base64 of protobuf's JSON."""
    text = identifier(logged, "a span's id")
    if text and text[-1] == "=" and _BASE64_ID.fullmatch(text):
        return b64decode(text).hex()
    return text and text.removeprefix("0x")


def _times_of(span: Logged) -> tuple[float | None, float | None]:
    """Returns a span's start and end. Jaeger gives a duration in microseconds in place of the end."""
    start = span_time(first_filled(span, "startTimeUnixNano", "start_time_unix_nano", "start_time", "startTime"))
    if "operationName" in span and start is not None and "duration" in span:
        return start, start + span["duration"] / 1e6
    return start, span_time(first_filled(span, "endTimeUnixNano", "end_time_unix_nano", "end_time", "endTime"))


def _error_of(span: Logged, attributes: Logged) -> str | None:
    """Returns why a span failed, or None if it did not."""
    status = span["status"] if type(span.get("status")) is dict else span
    code = first_filled(status, "code", "status_code", "status") or attributes.get("otel.status_code")
    has_error_code = code == _STATUS_ERROR or str(code).upper().endswith("ERROR")
    if has_error_code or attributes.get("error") is True or attributes.get("error.type"):
        return str(first_filled(status, "message", "description", "status_message") or "the span failed")
    return None


def _attributes_of(span: Logged) -> Logged:
    """Returns a span's attributes as one map with dotted keys, whichever way its container keeps them."""
    found = {name: span[key] for key, name in _attribute_columns(tuple(span))}
    # An event may hold the messages.
    for event in span.get("events") or span.get("span_events") or ():
        if "details" in event.get("name", ""):
            _add_attributes(event, found)
    _add_attributes(span, found)
    flat = found
    if not _NOT_FLAT.isdisjoint(map(type, found.values())):
        flat = {}
        for key, value in found.items():
            if type(value) in _NOT_FLAT:
                _flatten(key, value, flat)
            else:
                flat[key] = value
    if _MLFLOW_USAGE in flat and type(usage := decoded(flat[_MLFLOW_USAGE])) is dict:
        flat |= {f"{_MLFLOW_USAGE}.{name}": count for name, count in usage.items()}
    return flat


@lru_cache(256)
def _attribute_columns(keys: tuple[str, ...]) -> list[tuple[str, str]]:
    """Returns those of a span's keys that are attributes, as in Phoenix's tables, each with the attribute's name."""
    return [(key, key.removeprefix("attributes.")) for key in keys if key.startswith("attributes.")]


def _add_attributes(holder: Logged, found: Logged) -> None:
    """Adds the attributes of a span or an event, which are a map or a list of entries."""
    listed = holder.get("attributes") or holder.get("tags") or {}
    if type(listed) is dict:
        found |= listed
        return
    for entry in listed:
        key, value = entry["key"], entry.get("value")
        is_text = type(value) is dict and len(value) == 1 and "stringValue" in value
        found[key] = value["stringValue"] if is_text else _unwrapped_value(value)


def _flatten(key: str, value: Any, flat: Logged) -> None:
    """Puts a value into `flat`. What an exporter nested goes under the dotted keys that the conventions give it."""
    is_nested = (
        type(value) is dict and key.partition(".")[0] in _NAMESPACES and not key.endswith(("value", "parameters"))
    )
    is_listed = type(value) is list and _FLATTENED.match(key)
    if (is_nested or is_listed) and not key.endswith(("arguments", "json_schema", ".content")):
        for name, inner in value.items() if is_nested else enumerate(value):
            _flatten(f"{key}.{name}", inner, flat)
    elif value is not None:
        flat[key] = value


def _unwrapped_value(value: Any) -> Any:
    """Returns an attribute's plain value. OTLP wraps each value in the name of its type."""
    if type(value) is not dict:
        return value
    kind = next(iter(value), "")
    inner: Any = value.get(kind)
    if kind.startswith("array"):
        return list(map(_unwrapped_value, inner.get("values") or ()))
    if kind.startswith("kvlist"):
        return {entry["key"]: _unwrapped_value(entry.get("value")) for entry in inner.get("values") or ()}
    return int(inner) if kind.startswith("int") else inner


def _kind_of(attributes: Logged) -> SpanKind:
    """Tells from its attributes whether a span is a model call, a tool, an agent or something else."""
    named = str(first_filled(attributes, *_KIND_KEYS) or "").lower()
    if named in _KINDS:
        return _KINDS[named]
    # Every span of MLflow has inputs, and each of its attributes is JSON text.
    if "mlflow.spanType" in attributes:
        return _MLFLOW_KINDS.get(str(decoded(attributes["mlflow.spanType"])), "other")
    if not named and ("gen_ai.tool.name" in attributes or "ai.toolCall.name" in attributes):
        return "tool"
    # Instrumentations make up names for their operations.
    return "model" if has_messages(attributes) or "gen_ai.request.model" in attributes else "other"


ADAPTER = span_adapter("otel", _DOCUMENTS | set(_SPAN_IDS), is_mine, holds_spans, read_spans, {*_LISTS, "trace"})

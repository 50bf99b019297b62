"""OpenTelemetry spans. Any container may hold any vocabulary."""

from collections.abc import Iterator
from functools import partial

from tracemill.adapters.calls.call_log.span_calls import Span
from tracemill.adapters.calls.call_log.spans import seconds, span_adapter
from tracemill.adapters.calls.otel.containers import (
    SPAN_IDS,
    Logged,
    attributes_of,
    first,
    holds_spans,
    ids_of,
    spans_in,
)
from tracemill.adapters.calls.otel.vocabularies import bodies_of, has_messages, kind_of
from tracemill.errors import BadRecord
from tracemill.reading.head import Head

_DOCUMENTS = frozenset(("resourceSpans", "resource_spans", "scopeSpans", "instrumentationLibrarySpans"))


def is_mine(head: Head) -> bool:
    if head.data.lstrip()[:1] not in (b"{", b"[") and not head.records and head.container != "parquet":
        return False
    keys = head.keys
    has_attributes = (
        "attributes" in keys or {"tags", "operationName"} <= keys or "attributes.llm.input_messages" in keys
    )
    return not keys.isdisjoint(_DOCUMENTS) or has_attributes


def read_spans(record: Logged) -> Iterator[Span]:
    logged_spans = list(spans_in(record))
    if not logged_spans and not holds_spans(record) and "data" not in record:
        raise BadRecord("not a span, nor a document of spans")
    for logged in logged_spans:
        trace, name, parent = ids_of(logged)
        attributes = attributes_of(logged)
        if "span_kind" in logged:
            attributes.setdefault("openinference.span.kind", logged["span_kind"])
        span = Span(trace or "", name or "", parent, kind_of(attributes), logged)
        span.start = seconds(first(logged, "startTimeUnixNano", "start_time_unix_nano", "start_time", "startTime"))
        span.end = seconds(first(logged, "endTimeUnixNano", "end_time_unix_nano", "end_time", "endTime"))
        if "operationName" in logged and span.start is not None and "duration" in logged:
            span.end = span.start + logged["duration"] / 1e6
        status = logged["status"] if type(logged.get("status")) is dict else logged
        code = first(status, "code", "status_code", "status") or attributes.get("otel.status_code")
        if (
            code == 2
            or str(code).upper().endswith("ERROR")
            or attributes.get("error") is True
            or attributes.get("error.type")
        ):
            span.error = str(first(status, "message", "description", "status_message") or "the span failed")
        span.call_id = first(attributes, "gen_ai.tool.call.id", "tool_call.id", "tool.id")
        if span.kind == "model" and has_messages(attributes):
            dropped = first(logged, "droppedAttributesCount", "dropped_attributes_count") not in (None, 0, "0")
            span.bodies = partial(bodies_of, attributes, dropped)
        yield span


ADAPTER = span_adapter("otel", _DOCUMENTS | set(SPAN_IDS), is_mine, holds_spans, read_spans)

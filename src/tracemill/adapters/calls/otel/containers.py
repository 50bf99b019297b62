"""Find the spans in OTLP JSON, in Tempo's and Jaeger's exports and in plain lists, with their attributes as a map."""

import re
from base64 import b64decode
from collections.abc import Iterator
from typing import Any

from tracemill.adapters.records import expect, identifier

Logged = dict[str, Any]

_LISTS = "resourceSpans resource_spans batches scopeSpans scope_spans instrumentationLibrarySpans data spans".split()
SPAN_IDS = ("spanId", "span_id", "spanID", "context.span_id")
_BASE64_ID = re.compile(r"[A-Za-z0-9+/]{11}=|[A-Za-z0-9+/]{22}==")
# Some exports nest what the conventions write as dotted keys.
_NAMESPACES = ("gen_ai", "llm", "openinference", "input", "output", "tool", "traceloop")
_FLATTENED = re.compile(r"llm\.(input_messages|output_messages|tools)|gen_ai\.(prompt|completion)")


def spans_in(holder: Logged) -> Iterator[Logged]:
    if is_span(holder):
        yield holder
        return
    for key in _LISTS:
        for inner in expect(holder.get(key), list, f"`{key}`"):
            yield from spans_in(expect(inner, dict, f"an entry of `{key}`"))
    if type(holder.get("trace")) is dict:
        yield from spans_in(holder["trace"])


def is_span(value: Logged) -> bool:
    return any(key in value for key in SPAN_IDS) or (
        type(value.get("context")) is dict and "span_id" in value["context"]
    )


def holds_spans(value: Logged) -> bool:
    """Whether it is a whole record, and not a span from the middle of a document."""
    return "span_id" in value or "context" in value or any(key in value for key in _LISTS[:3])


def ids_of(span: Logged) -> tuple[str | None, str | None, str | None]:
    """Of its trace, itself and its parent, in hex."""
    fields = span | expect(span.get("context"), dict, "`context`")
    parents = [each["spanID"] for each in span.get("references") or () if each.get("refType") == "CHILD_OF"]
    parent = first(fields, "parentSpanId", "parent_span_id", "parent_id", "parentSpanID") or next(iter(parents), None)
    return (
        _hex(first(fields, "traceId", "trace_id", "traceID", "context.trace_id")),
        _hex(first(fields, *SPAN_IDS)),
        _hex(parent),
    )


def attributes_of(span: Logged) -> Logged:
    found = {key.removeprefix("attributes."): value for key, value in span.items() if key.startswith("attributes.")}
    # An event may hold the messages.
    events = [
        event for event in span.get("events") or span.get("span_events") or () if "details" in event.get("name", "")
    ]
    for holder in (*events, span):
        listed = holder.get("attributes") or holder.get("tags") or {}
        found |= listed if type(listed) is dict else {entry["key"]: _untyped(entry.get("value")) for entry in listed}
    flat: Logged = {}
    for key, value in found.items():
        _flatten(key, value, flat)
    return flat


def first(holder: Logged, *keys: str) -> Any:
    return next((holder[key] for key in keys if holder.get(key) not in (None, "")), None)


def _flatten(key: str, value: Any, flat: Logged) -> None:
    is_nested = (
        type(value) is dict and key.partition(".")[0] in _NAMESPACES and not key.endswith(("value", "parameters"))
    )
    is_listed = type(value) is list and _FLATTENED.match(key)
    if (is_nested or is_listed) and not key.endswith(("arguments", "json_schema", ".content")):
        for name, inner in value.items() if is_nested else enumerate(value):
            _flatten(f"{key}.{name}", inner, flat)
    elif value is not None:
        flat[key] = value


def _untyped(value: Any) -> Any:
    """OTLP wraps each value in the name of its type."""
    if type(value) is not dict:
        return value
    kind = next(iter(value), "")
    inner: Any = value.get(kind)
    if kind.startswith("array"):
        return list(map(_untyped, inner.get("values") or ()))
    if kind.startswith("kvlist"):
        return {entry["key"]: _untyped(entry.get("value")) for entry in inner.get("values") or ()}
    return int(inner) if kind.startswith("int") else inner


def _hex(logged: Any) -> str | None:
    text = identifier(logged, "a span's id")
    return text and (b64decode(text).hex() if _BASE64_ID.fullmatch(text) else text.removeprefix("0x"))

"""There is no standard record around a call. Find the two bodies in the usual ones, and when the call ran."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from tracemill.adapters.iso_times import seconds_of
from tracemill.adapters.records import expect, extra_fields, first_of
from tracemill.errors import BadRecord
from tracemill.model.jsontext import finite, loads
from tracemill.providers.responses import id_holders_in
from tracemill.providers.streams import is_stream, joined

_REQUEST_KEYS = ("request", "request_body")
_RESPONSE_KEYS = ("response", "response_body")
ENVELOPE_KEYS = frozenset((*_REQUEST_KEYS, *_RESPONSE_KEYS))
# These hold credentials, and are never stored.
SECRET_KEYS = frozenset(("headers", "request_headers", "response_headers", "extra_headers", "api_key"))

_STARTS = ("started_at", "start_time", "startTime", "timestamp")
_ENDS = ("ended_at", "end_time", "endTime")
_DURATIONS = {"wall_seconds": 1, "duration_s": 1, "duration_ms": 1000, "latency_ms": 1000}


class Envelope(NamedTuple):
    request: dict[str, Any]
    response: dict[str, Any]
    # Why the call failed, if it did.
    error: Any
    rest: dict[str, Any]


def is_record(record: dict[str, Any]) -> bool:
    if ENVELOPE_KEYS.isdisjoint(record):
        return False
    try:
        request, response, error, _ = open_envelope(record)
    except (ValueError, LookupError, TypeError, AttributeError):
        return False
    answered = has_reply(response)
    if type(messages := request.get("messages")) is list:
        spoken = any(type(message) is dict and "role" in message for message in messages)
        return spoken and (answered or (bool(error) and record.keys() & _REQUEST_KEYS != set()))
    names_model = "model" in request or type(request.get("prompt")) is dict
    return names_model and bool(request.keys() & {"input", "prompt"}) and answered


def has_reply(response: dict[str, Any]) -> bool:
    return any(type(response.get(key)) is list for key in ("choices", "output", "content"))


def open_envelope(record: dict[str, Any]) -> Envelope:
    rest = extra_fields(record, ENVELOPE_KEYS | SECRET_KEYS)
    request = body_of(first_of(record, *_REQUEST_KEYS))
    if request is None and "messages" in rest:
        # LiteLLM spreads the request over the record.
        settings = expect(rest.pop("model_parameters", None), dict, "`model_parameters`")
        request = settings | {key: rest.pop(key) for key in ("messages", "model", "system", "tools") if key in rest}
    if request is None:
        raise BadRecord("not a call: it has no `request`")
    logged = logged_response(record)
    response, error = body_of(logged), rest.pop("error", None) or rest.pop("error_str", None)
    if is_stream(response):
        response = joined(response)
    statuses = [first_of(holder, "status_code", "status") for holder in (logged, record) if type(holder) is dict]
    failure = next((f"HTTP status {status}" for status in statuses if type(status) is int and status >= 400), None)
    if type(response) is str and (error or failure):
        response, error = None, error or f"{failure}: {response}"
    response = expect(response, dict, "`response`")
    error = response.get("error") or error or failure or (None if response else "no response was logged")
    return Envelope(expect(request, dict, "`request`"), response, error, rest)


def logged_response(record: dict[str, Any]) -> Any:
    return first_of(record, *_RESPONSE_KEYS)


def id_holders(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    response = logged_response(record)
    return id_holders_in(response.get("body", response) if type(response) is dict else None)


def body_of(logged: Any) -> Any:
    """A body may lie beside its URL and headers, and may be JSON text."""
    body = logged["body"] if type(logged) is dict and "body" in logged else logged
    if type(body) is str:
        with suppress(BadRecord):
            return loads(body)
    return body


def span(envelope: Envelope) -> tuple[float | None, float | None]:
    """When the call started and how long it took. The response's own time is in whole seconds, so it comes last."""
    rest = envelope.rest
    start, end = seconds_of(first_of(rest, *_STARTS)), seconds_of(first_of(rest, *_ENDS))
    durations = [value / unit for key, unit in _DURATIONS.items() if (value := finite(rest.get(key))) is not None]
    if start is not None and end is not None:
        durations.append(end - start)
    if start is None:
        start = seconds_of(first_of(envelope.response, "created", "created_at"))
    return start, next((duration for duration in durations if duration >= 0), None)

"""Reads one logged call: finds its two bodies in the record around them, and turns them into rows.

Everything is checked here, while the call's own record can still be rejected. Later it is part of a longer trace.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from tracemill.adapters.metadata import NO_GROUPING, Grouping, grouping_in
from tracemill.adapters.transcripts.turns import note_unread_documents
from tracemill.adapters.unread_keys import note_unread_keys
from tracemill.errors import BadRecord
from tracemill.folder.schema.arrow import checker
from tracemill.model.fields import expect, extra_fields, first_of, identifier
from tracemill.model.jsontext import dumps, dumps_or_none, finite, loads
from tracemill.model.message import Call, MessageRow
from tracemill.model.times import epoch_seconds
from tracemill.providers import requests
from tracemill.providers.anthropic import side_calls
from tracemill.providers.openai import id_holders_in
from tracemill.providers.responses import Reply, has_reply, read_replies
from tracemill.providers.streams import is_stream, joined
from tracemill.providers.tools import tools_text
from tracemill.providers.usage import read_usage

# There is no standard record around a call. These are the usual keys.
_REQUEST_KEYS = ("request", "request_body")
_RESPONSE_KEYS = ("response", "response_body")
ENVELOPE_KEYS = frozenset((*_REQUEST_KEYS, *_RESPONSE_KEYS))
_SESSION_KEYS = ("conversation_id", "session_id", "rollout_id", "episode_id")
_START_KEYS = ("started_at", "start_time", "startTime", "timestamp")
_END_KEYS = ("ended_at", "end_time", "endTime")
# Each with its units in a second.
_DURATION_KEYS = {"wall_seconds": 1, "duration_s": 1, "duration_ms": 1000, "latency_ms": 1000}
# A reply may begin with a prefill as short as this by chance, as with "{" and "{}".
_SHORT_PREFILL = 8
_NOT_KEPT = ENVELOPE_KEYS | requests.SECRET_KEYS

_check_call, _check_message = checker(Call), checker(MessageRow)


class Envelope(msgspec.Struct):
    """A call as it was logged."""

    request: dict[str, Any]
    response: dict[str, Any]
    # Why the call failed, if it did.
    error: Any
    # The other keys of the record.
    rest: dict[str, Any]


class Exchange(msgspec.Struct):
    """A call as rows, with what is needed to link it to other calls."""

    instructions: list[MessageRow]
    messages: list[MessageRow]
    tools: str | None
    replies: list[Reply]
    call: Call
    side_calls: list[Call]
    # JSON: why there is no reply.
    error: str | None
    session: str | None
    record_id: str | None
    response_id: str | None
    # The server's own time of the response.
    created: str
    # Set where the server holds the earlier turns: the id of the response or conversation that this call follows.
    follows: str | None
    reward: float | None
    grouping: Grouping
    # The turn that the request began. It is no longer among `messages`, and each reply starts with its text.
    prefill: MessageRow | None


def is_record(record: dict[str, Any]) -> bool:
    """Checks whether a record is a call to a chat or completion model."""
    if ENVELOPE_KEYS.isdisjoint(record):
        return False
    try:
        envelope = open_envelope(record)
    except (ValueError, LookupError, TypeError, AttributeError):
        return False
    request, response = envelope.request, envelope.response
    messages = request.get("messages")
    if type(messages) is list:
        has_turns = any(type(message) is dict and "role" in message for message in messages)
        has_failed = bool(envelope.error) and not record.keys().isdisjoint(_REQUEST_KEYS)
        return has_turns and (has_reply(response) or has_failed)
    names_model = "model" in request or type(request.get("prompt")) is dict
    return names_model and ("input" in request or "prompt" in request) and has_reply(response)


def id_holders(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the objects of a record that may hold token ids."""
    response = first_of(record, *_RESPONSE_KEYS)
    return id_holders_in(response.get("body", response) if type(response) is dict else None)


def open_envelope(record: dict[str, Any]) -> Envelope:
    """Finds the request, the response and any error in a record. The chunks of a stream are joined."""
    rest = extra_fields(record, _NOT_KEPT)
    request = body_of(first_of(record, *_REQUEST_KEYS))
    if request is None and "messages" in rest:
        # LiteLLM spreads the request over the record.
        settings = expect(rest.pop("model_parameters", None), dict, "`model_parameters`")
        request = settings | {key: rest.pop(key) for key in ("messages", "model", "system", "tools") if key in rest}
    if request is None:
        raise BadRecord("not a call: it has no `request`")

    logged = first_of(record, *_RESPONSE_KEYS)
    response = body_of(logged)
    if is_stream(response):
        response = joined(response)
    error = rest.pop("error", None) or rest.pop("error_str", None)
    failure = _http_failure(logged) or _http_failure(record)
    if type(response) is str and (error or failure):
        error = error or f"{failure}: {response}"
        response = None
    response = expect(response, dict, "`response`")
    error = response.get("error") or error or failure or (None if response else "no response was logged")
    return Envelope(expect(request, dict, "`request`"), response, error, rest)


def body_of(logged: Any) -> Any:
    """Returns a request's or response's body, which may lie beside its URL and headers, and may be JSON text."""
    body = logged["body"] if type(logged) is dict and "body" in logged else logged
    if type(body) is str:
        with suppress(BadRecord):
            return loads(body)
    return body


def _http_failure(holder: Any) -> str | None:
    status = first_of(holder, "status_code", "status") if type(holder) is dict else None
    return f"HTTP status {status}" if type(status) is int and status >= 400 else None


def read_exchange(envelope: Envelope) -> Exchange | None:
    """Turns a call into rows. Returns None for a call that has no conversation, such as one for embeddings."""
    request, response, error, rest = envelope.request, envelope.response, envelope.error, envelope.rest
    if not has_reply(response):
        if "messages" not in request and not (error and "input" in request):
            return None
        if not error:
            raise BadRecord("the response has no `choices`, `output`, `content` or `error`")

    call = read_usage(response)
    replies = [] if error else read_replies(response, call.output_tokens, requests.token_limit(request))
    if not replies:
        error = error or "the response holds no reply"
    if reason := requests.why_incomplete(request):
        for reply in replies:
            reply.message.incomplete = reason

    response_id = identifier(response.get("id"), "the response's `id`")
    created = first_of(response, "created", "created_at")
    settings = requests.settings_of(request)
    details: dict[str, Any] = {
        "response_id": response_id,
        "request": settings,
        "usage": response.get("usage"),
        "finish_reasons": [reply.finish_reason for reply in replies] if len(replies) > 1 else None,
        "error": error,
    }
    call.model = response.get("model") or request.get("model")
    call.started_at, call.wall_seconds = _times(rest, created)
    call.finish_reason = replies[0].finish_reason if replies else None
    call.extra = dumps_or_none(rest | {key: value for key, value in details.items() if value})

    prompt = requests.read_prompt(request)
    stored = requests.stored_instructions(request, response)
    instructions, messages, prefill = stored or prompt.instructions, prompt.messages, None
    if prompt.token_ids is not None:
        for reply in replies:
            if reply.prompt_ids is None:
                reply.prompt_ids = prompt.token_ids
    if replies and replies[0].rows[0].role == "assistant" and requests.is_prefilled(request, response, messages):
        messages, prefill = messages[:-1], messages[-1]
    context = [*instructions, *messages]
    note_unread_keys(settings, context)
    note_unread_documents(context)

    _check_call(call)
    for rows in (instructions, prompt.messages, *[reply.rows for reply in replies]):
        for message in rows:
            _check_message(message)
    if prefill:
        for reply in replies:
            _prepend_prefill(prefill, reply.rows[0])

    metadata = _metadata_of(envelope)
    return Exchange(
        instructions=instructions,
        messages=messages,
        tools=tools_text(request.get("tools") or request.get("functions") or (stored and response.get("tools"))),
        replies=replies,
        call=call,
        side_calls=side_calls(response),
        error=dumps(error) if error else None,
        session=_first_id(metadata, _SESSION_KEYS),
        record_id=_first_id([rest], ("id", "trace_id")),
        response_id=response_id,
        created=str(created),
        follows=requests.followed_id(request),
        reward=finite(rest.get("reward")),
        grouping=grouping_in(*metadata) if metadata else NO_GROUPING,
        prefill=prefill,
    )


def session_of(envelope: Envelope) -> str | None:
    """Returns the id that the log gives to a call's conversation, if any."""
    return _first_id(_metadata_of(envelope), _SESSION_KEYS)


def _metadata_of(envelope: Envelope) -> list[Any]:
    """Returns the objects that may describe a call's rollout."""
    return list(filter(None, (envelope.rest, envelope.rest.get("metadata"), envelope.request.get("metadata"))))


def _times(rest: dict[str, Any], created: Any) -> tuple[float | None, float | None]:
    """Returns when a call started and how long it took. The server's time is in whole seconds, so it comes last."""
    if not rest:
        return epoch_seconds(created), None
    start = epoch_seconds(first_of(rest, *_START_KEYS))
    end = epoch_seconds(first_of(rest, *_END_KEYS))
    duration = None if start is None or end is None or end < start else end - start
    for key, unit in _DURATION_KEYS.items():
        if key in rest and (value := finite(rest[key])) is not None and value >= 0:
            duration = value / unit
            break
    return epoch_seconds(created) if start is None else start, duration


def _prepend_prefill(prefill: MessageRow, reply: MessageRow) -> None:
    """Makes a reply begin with the text that the request began for it, unless the server already repeats that."""
    begun, text = prefill.content or "", reply.content or ""
    is_repeated = len(begun) > _SHORT_PREFILL and text.startswith(begun)
    reply.content = text if is_repeated else begun + text
    reply.reasoning = (prefill.reasoning or "") + (reply.reasoning or "") or None
    reply.gap = reply.gap or prefill.gap
    reply.extra = dumps(loads(reply.extra or "{}") | {"prefilled_characters": len(begun)})


def _first_id(holders: list[Any], keys: tuple[str, ...]) -> str | None:
    """Returns the first id that any of these objects has under any of these keys."""
    for holder in holders:
        for key in keys if type(holder) is dict else ():
            if type(value := holder.get(key)) in (str, int) and value != "":
                return str(value)
    return None

"""One logged call as rows. All is checked here, while its own record can still be rejected."""

from typing import Any, NamedTuple

from tracemill.adapters.calls.call_log.context import (
    doubt_about,
    followed_id,
    is_prefilled,
    read_request,
    stored_instructions,
)
from tracemill.adapters.calls.call_log.digests import as_named, ending_of
from tracemill.adapters.calls.call_log.envelope import SECRET_KEYS, Envelope, has_reply, span
from tracemill.adapters.metadata import Grouping, grouping_in
from tracemill.adapters.records import expect, extra_fields, identifier
from tracemill.adapters.unread_keys import note_unread_keys
from tracemill.errors import BadRecord
from tracemill.folder.schema.arrow import checker
from tracemill.folder.schema.tables import Call, Message
from tracemill.model.jsontext import dumps, dumps_or_none, finite, loads
from tracemill.providers.messages import tools_text, without_connection
from tracemill.providers.responses import Reply, read_replies, read_usage, side_calls

_SESSION_KEYS = ("conversation_id", "session_id", "rollout_id", "episode_id")
_CONTEXT_KEYS = SECRET_KEYS | {"messages", "input", "prompt", "system", "instructions", "tools", "functions", "model"}
_LIMIT_KEYS = ("max_completion_tokens", "max_output_tokens", "max_tokens")


class Exchange(NamedTuple):
    instructions: list[Message]
    messages: list[Message]
    tools: str | None
    replies: list[Reply]
    call: Call
    side_calls: list[Call]
    # JSON: why there is no reply.
    error: str | None
    session: str | None
    record_id: str | None
    response_id: str | None
    # Set where the server holds the earlier turns: the id of the response or conversation that this call follows.
    follows: str | None
    reward: float | None
    grouping: Grouping
    # The turn that the request began. It is no longer among `messages`, and each reply starts with its text.
    prefill: Message | None
    envelope: Envelope
    # Whether the instructions are the request's own.
    is_as_sent: bool


def read_exchange(envelope: Envelope) -> Exchange | None:
    """None for a call that has no conversation, such as one for embeddings."""
    request, response, error, rest = envelope
    if "messages" not in request and not has_reply(response) and not (error and "input" in request):
        return None
    if not error and not has_reply(response):
        raise BadRecord("the response has no `choices`, `output`, `content` or `error`")
    call = read_usage(response)
    limit = next(filter(None, map(request.get, _LIMIT_KEYS)), None)
    replies = [] if error else read_replies(response, call.output_tokens, limit)
    if doubt := doubt_about(request):
        for reply in replies:
            reply.message.incomplete = doubt
    if not replies:
        error = error or "the response holds no reply"
    call.model = response.get("model") or request.get("model")
    call.started_at, call.wall_seconds = span(envelope)
    call.finish_reason = replies[0].finish_reason if replies else None
    response_id = identifier(response.get("id"), "the response's `id`")
    details: dict[str, Any] = {
        "response_id": response_id,
        "request": _settings(request),
        "usage": response.get("usage"),
        "finish_reasons": [reply.finish_reason for reply in replies] if len(replies) > 1 else None,
        "error": error,
    }
    call.extra = dumps_or_none(rest | {key: value for key, value in details.items() if value})
    sent, stored = read_request(request), stored_instructions(request, response)
    if sent.prompt_ids is not None:
        replies = [
            reply._replace(prompt_ids=sent.prompt_ids) if reply.prompt_ids is None else reply for reply in replies
        ]
    prefilled = is_prefilled(request, response, sent.messages) and replies and replies[0].rows[0].role == "assistant"
    metadata = [rest, rest.get("metadata"), request.get("metadata")]
    exchange = Exchange(
        instructions=stored or sent.instructions,
        messages=sent.messages[:-1] if prefilled else sent.messages,
        tools=tools_text(request.get("tools") or request.get("functions") or (stored and response.get("tools"))),
        replies=replies,
        call=call,
        side_calls=side_calls(response),
        error=dumps(error) if error else None,
        session=_first_id(metadata, _SESSION_KEYS),
        record_id=_first_id([rest], ("id", "trace_id")),
        response_id=response_id,
        follows=followed_id(request),
        reward=finite(rest.get("reward")),
        grouping=grouping_in(*metadata),
        prefill=sent.messages[-1] if prefilled else None,
        envelope=envelope,
        is_as_sent=stored is None,
    )
    note_unread_keys(details["request"], [*exchange.instructions, *exchange.messages])
    checker(Call)(call)
    for message in (*exchange.instructions, *sent.messages, *(row for reply in replies for row in reply.rows)):
        checker(Message)(message)
    for reply in replies if exchange.prefill else ():
        _continue(sent.messages[-1], reply.rows[0])
    return exchange


def naming_digests(exchange: Exchange, digests: list[bytes]) -> list[bytes]:
    """What the id of a trace that opens with this call derives from. `digests` are those that link the call."""
    request, response, error, _ = exchange.envelope
    named_request, named_response = (
        body | {key: as_named(body[key]) for key in keys if key in body}
        for body, keys in ((request, ("messages", "input")), (response, ("choices", "output", "content")))
    )
    if exchange.is_as_sent and not exchange.prefill and (named_request, named_response) == (request, response):
        return digests
    sent = read_request(named_request)
    prompt = ending_of(b"", [*sent.instructions, *sent.messages])
    return [ending_of(prompt, reply.rows) for reply in ([] if error else read_replies(named_response, None))] or [
        prompt
    ]


def _continue(prefill: Message, reply: Message) -> None:
    """Some servers repeat the prefill in the reply."""
    begun, text = prefill.content or "", reply.content or ""
    reply.content = text if len(begun) > 8 and text.startswith(begun) else begun + text
    reply.reasoning = (prefill.reasoning or "") + (reply.reasoning or "") or None
    reply.gap = reply.gap or prefill.gap
    reply.extra = dumps(loads(reply.extra or "{}") | {"prefilled_characters": len(begun)})


def _settings(request: dict[str, Any]) -> dict[str, Any]:
    settings = extra_fields(request, _CONTEXT_KEYS)
    if type(request.get("prompt")) is dict:
        settings["stored_prompt"] = request["prompt"]
    if "mcp_servers" in settings:
        settings["mcp_servers"] = list(map(without_connection, expect(settings["mcp_servers"], list, "`mcp_servers`")))
    return settings


def _first_id(holders: list[Any], keys: tuple[str, ...]) -> str | None:
    values = (holder.get(key) for holder in holders if type(holder) is dict for key in keys)
    return next((str(value) for value in values if type(value) in (str, int) and value != ""), None)

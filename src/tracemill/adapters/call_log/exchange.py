"""One logged call as rows. All is checked here, while its own record can still be rejected."""

from typing import Any, NamedTuple

from tracemill.adapters.call_log.envelope import SECRET_KEYS, Envelope, has_reply, span
from tracemill.adapters.call_log.responses import Reply, read_replies, read_usage
from tracemill.adapters.kit.provider_messages import to_conversation, tools_text
from tracemill.adapters.kit.records import expect, extra_fields, identifier
from tracemill.errors import BadRecord
from tracemill.schema.arrow import checker
from tracemill.schema.tables import Call, Message
from tracemill.text.jsontext import dumps, dumps_or_none, finite

_SESSION_KEYS = ("conversation_id", "session_id", "rollout_id", "episode_id")
_CONTEXT_KEYS = SECRET_KEYS | {"messages", "input", "prompt", "system", "instructions", "tools", "functions", "model"}


class Exchange(NamedTuple):
    instructions: list[Message]
    messages: list[Message]
    tools: str | None
    replies: list[Reply]
    call: Call
    # JSON: why there is no reply.
    error: str | None
    session: str | None
    record_id: str | None
    response_id: str | None
    # Set where the server holds the earlier turns: the id of the response or conversation that this call follows.
    follows: str | None
    reward: float | None


def read_exchange(envelope: Envelope) -> Exchange | None:
    """None for a call that has no conversation, such as one for embeddings."""
    request, response, error, rest = envelope
    if "messages" not in request and not has_reply(response) and not (error and "input" in request):
        return None
    if not error and not has_reply(response):
        raise BadRecord("the response has no `choices`, `output`, `content` or `error`")
    call = read_usage(response)
    replies = [] if error else read_replies(response, call.output_tokens)
    if not replies:
        error = error or "the response holds no reply"
    call.model = response.get("model") or request.get("model")
    call.started_at, call.wall_seconds = span(envelope)
    call.finish_reason = replies[0].finish_reason if replies else None
    response_id = identifier(response.get("id"), "the response's `id`")
    details = {
        "response_id": response_id,
        "request": extra_fields(request, _CONTEXT_KEYS),
        "usage": response.get("usage"),
        "finish_reasons": [reply.finish_reason for reply in replies] if len(replies) > 1 else None,
        "error": error,
    }
    call.extra = dumps_or_none(rest | {key: value for key, value in details.items() if value})
    follows = request.get("previous_response_id") or request.get("conversation")
    exchange = Exchange(
        *_context(request),
        tools=tools_text(request.get("tools") or request.get("functions")),
        replies=replies,
        call=call,
        error=dumps(error) if error else None,
        session=_first_id([rest, rest.get("metadata"), request.get("metadata")], _SESSION_KEYS),
        record_id=_first_id([rest], ("id", "trace_id")),
        response_id=response_id,
        follows=str(follows) if follows else None,
        reward=finite(rest.get("reward")),
    )
    checker(Call)(call)
    for message in (*exchange.instructions, *exchange.messages, *(reply.message for reply in replies)):
        checker(Message)(message)
    return exchange


def _context(request: dict[str, Any]) -> tuple[list[Message], list[Message]]:
    key = next((key for key in ("messages", "input", "prompt") if request.get(key)), None)
    if key is None:
        raise BadRecord("the request has no `messages`, `input` or `prompt`")
    logged = request[key]
    if key != "messages" and type(logged) is str:
        logged = [{"role": "user", "content": logged}]
    entries = [expect(entry, dict, "a message") for entry in expect(logged, list, f"`{key}`")]
    if key == "input":
        # `type` is optional here, and is what joins a reply's text to its calls.
        entries = [{"type": "message", **entry} if "role" in entry else entry for entry in entries]
    system = request.get("system") or request.get("instructions")
    return to_conversation([{"role": "system", "content": system}] if system else []), to_conversation(entries)


def _first_id(holders: list[Any], keys: tuple[str, ...]) -> str | None:
    values = (holder.get(key) for holder in holders if type(holder) is dict for key in keys)
    return next((str(value) for value in values if type(value) in (str, int) and value != ""), None)

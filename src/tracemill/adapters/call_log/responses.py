"""The replies and usage in a response body: OpenAI Chat and Responses, Anthropic, and vLLM's token ids."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tracemill.adapters.call_log.envelope import logged_response
from tracemill.adapters.kit.provider_messages import to_messages
from tracemill.adapters.kit.records import expect
from tracemill.adapters.kit.token_logprobs import keep_logprobs
from tracemill.errors import BadRecord
from tracemill.schema.arrays import INT32, named, vector
from tracemill.schema.tables import Call, Message

ID_ARRAYS = {"prompt_token_ids": INT32, "token_ids": INT32}

# What servers write where they have no logprob.
_NO_LOGPROB = -9999.0


class Reply(NamedTuple):
    message: Message
    finish_reason: str | None
    prompt_ids: np.ndarray | None = None
    completion_ids: np.ndarray | None = None


def id_holders(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The objects of a record from which token ids are read."""
    response = logged_response(record)
    body = response.get("body", response) if type(response) is dict else None
    if type(body) is dict:
        yield body
        for choice in body["choices"] if type(body.get("choices")) is list else ():
            if type(choice) is dict:
                yield from _holders_in(choice)


def read_replies(response: dict[str, Any], output_tokens: int | None) -> list[Reply]:
    if "choices" in response:
        choices = expect(response["choices"], list, "`choices`")
        replies = [_choice(expect(choice, dict, "a choice"), response) for choice in choices]
        counted = sum(len(reply.completion_ids) for reply in replies if reply.completion_ids is not None)
        return [
            reply if reply.completion_ids is not None and output_tokens in (None, counted) else _set_ids_aside(reply)
            for reply in replies
        ]
    if "output" in response:
        output = expect(response["output"], list, "`output`")
        message = _reply({"content": output})
        parts = [part for item in output if item.get("type") == "message" for part in item["content"]]
        _keep_logprobs(message, [entry for part in parts for entry in part.get("logprobs") or ()])
        cause = expect(response.get("incomplete_details"), dict, "`incomplete_details`").get("reason")
        return [Reply(message, cause or response.get("status"))] if output else []
    return [Reply(_reply({"content": response["content"]}), response.get("stop_reason"))]


def read_usage(response: dict[str, Any]) -> Call:
    """OpenAI's input count includes cached tokens. Anthropic's leaves out cache reads and writes."""
    usage = expect(response.get("usage"), dict, "`usage`")
    details = expect(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"), dict, "`usage` details")
    total, read = usage.get("prompt_tokens"), usage.get("cache_read_input_tokens")
    if total is None and usage.get("input_tokens") is not None:
        total = usage["input_tokens"] + (read or 0) + (usage.get("cache_creation_input_tokens") or 0)
    return Call(
        input_tokens=total,
        cached_tokens=details.get("cached_tokens", usage.get("prompt_cache_hit_tokens", read)),
        output_tokens=usage.get("completion_tokens", usage.get("output_tokens")),
    )


def _holders_in(choice: dict[str, Any]) -> list[dict[str, Any]]:
    """LiteLLM moves what OpenAI does not define."""
    moved = choice.get("provider_specific_fields")
    return [choice, moved] if type(moved) is dict else [choice]


def _choice(choice: dict[str, Any], response: dict[str, Any]) -> Reply:
    logged = {"content": choice["text"]} if "text" in choice and not choice.get("message") else choice["message"]
    message = _reply(expect(logged, dict, "a choice's `message`"))
    logprobs = expect(choice.get("logprobs"), dict, "`logprobs`")
    listed = zip(logprobs.get("tokens") or (), logprobs.get("token_logprobs") or (), strict=False)
    entries = logprobs.get("content") or [{"token": token, "logprob": logprob} for token, logprob in listed]
    _keep_logprobs(message, entries)
    holders = [*_holders_in(choice), response]
    return Reply(message, choice.get("finish_reason"), _ids(holders, "prompt_token_ids"), _ids(holders, "token_ids"))


def _reply(logged: dict[str, Any]) -> Message:
    if logged.get("refusal") and not logged.get("content"):
        logged = logged | {"content": logged["refusal"]}
    *results, reply = to_messages(logged | {"role": "assistant"})
    if results or reply.role != "assistant":
        raise BadRecord("the response holds a tool result")
    return reply


def _keep_logprobs(message: Message, entries: Any) -> None:
    keep_logprobs(message, entries)
    if message.logprobs is not None:
        message.logprobs[message.logprobs == _NO_LOGPROB] = np.nan


def _ids(holders: list[dict[str, Any]], key: str) -> np.ndarray | None:
    arrays = (vector(holder.get(key), INT32, key) for holder in holders)
    # A copy, since a lifted array is a view that would keep its whole batch in memory.
    return next((array.copy() for array in arrays if array is not None and len(array)), None)


def _set_ids_aside(reply: Reply) -> Reply:
    """Streamed tool calls have lost ids. Where the usage shows that some are missing, the rest must not be trained."""
    logged = {"prompt_token_ids": reply.prompt_ids, "completion_token_ids": reply.completion_ids}
    reply.message.arrays = [named(name, ids) for name, ids in logged.items() if ids is not None] or None
    return Reply(reply.message, reply.finish_reason)

"""Reads a response with `providers/`, and writes the call as Arbor's event and lines of tokens.jsonl."""

from typing import Any, NamedTuple

import numpy as np

from tracemill.errors import BadRecord, UsageError
from tracemill.model.incomplete import Incomplete, holds
from tracemill.model.token_arrays import routing_text
from tracemill.providers.anthropic import iterations_in
from tracemill.providers.openai import Choice, ServerState, as_blocks, server_state
from tracemill.providers.responses import Reply, choices_in, has_reply, ids_add_up, read_replies
from tracemill.providers.stop_reasons import hit_limit, why_unfinished
from tracemill.providers.usage import Usage, read_usage_counts
from tracemill.record import arguments

# What a provider's parser raises on a value of the wrong shape.
_SHAPE_ERRORS = (LookupError, TypeError, AttributeError, BadRecord)


class RecordedReply(NamedTuple):
    """One choice of a response, as far as a recording keeps it."""

    choice: Choice
    blocks: list[Any]
    # The keys of a chat message that no block holds.
    other_keys: dict[str, Any]
    # Why the reply is incomplete, where its stop reason does not tell. The rest of the response is not recorded.
    incomplete: str | None


class Response(NamedTuple):
    """A provider's response, as far as a recording keeps it."""

    model: str | None
    usage: Usage
    replies: list[RecordedReply]
    # False if the usage shows that token ids are missing. The others are then recorded, but must not be trained.
    has_all_ids: bool
    server_state: ServerState | None
    iterations: Any


def parse_response(response: Any) -> Response:
    """Reads an SDK's response object or its dict. Raises `UsageError` if it is neither."""
    logged = arguments.as_json("response", response)
    try:
        if has_reply(logged) and (choices := choices_in(logged)):
            usage = read_usage_counts(logged)
            reasons = _reasons_beyond_stop(logged, len(choices))
            replies = [
                RecordedReply(choice, *as_blocks(choice.message), reason)
                for choice, reason in zip(choices, reasons, strict=True)
            ]
            has_all_ids = ids_add_up(choices, usage.output)
            return Response(
                logged.get("model"), usage, replies, has_all_ids, server_state(logged), iterations_in(logged)
            )
    except _SHAPE_ERRORS:
        pass
    raise UsageError(
        f"`response` must be a whole Chat Completions, Responses or Anthropic Messages response; this "
        f"{type(response).__name__} is not. For a stream, pass the final response that the SDK puts together."
    )


def _reasons_beyond_stop(logged: dict[str, Any], count: int) -> list[str | None]:
    """Returns, for each of `count` choices, a reason to hold it incomplete that its stop reason does not give."""
    try:
        replies = read_replies(logged, None)
    except _SHAPE_ERRORS:
        # A reply that cannot be read must not stop the program. It is recorded, and the build rejects it.
        replies = []
    return list(map(_reason_beyond_stop, replies)) if replies else [None] * count


def _reason_beyond_stop(reply: Reply) -> str | None:
    message = reply.message
    if message.gap:
        return holds(message.gap)
    is_cut_by_limit = message.incomplete == Incomplete.CUT_CALL and hit_limit(reply.finish_reason)
    if message.incomplete is None or message.incomplete == why_unfinished(reply.finish_reason) or is_cut_by_limit:
        return None
    return str(message.incomplete)


def call_event(response: Response) -> dict[str, Any]:
    """Returns the data of the call's `llm.call` event, in which `input_tokens` includes the cached tokens."""
    usage = response.usage
    event = {
        "model": response.model,
        "input_tokens": usage.input,
        "uncached_input_tokens": _uncached_tokens(usage),
        "cache_read_tokens": usage.cache_read,
        "cache_creation_tokens": usage.cache_write,
        "output_tokens": usage.output,
        "finish_reason": response.replies[0].choice.finish_reason,
    }
    if usage.cache_write is None:
        del event["cache_creation_tokens"]
    return event


def token_lines(messages: Any, response: Response, system: Any, tools: Any) -> list[dict[str, Any]]:
    """Returns a line of tokens.jsonl for each choice, still without its `turn`."""
    state = response.server_state
    instructions = _instructions(system, state)
    sent = [*instructions, *arguments.messages(messages)]
    shared = {
        "tools": arguments.tools(tools) if tools else (state and state.tools) or None,
        "iterations": response.iterations,
    }
    if state:
        shared |= {
            "response_id": state.response_id,
            "previous_response_id": state.previous_response_id,
            "conversation": state.conversation,
        }
        if instructions:
            # How many of the first messages hold for this call alone. One is written as true.
            shared["has_instructions"] = True if len(instructions) == 1 else len(instructions)
    return [_token_line(response, number, sent) | without_nulls(shared) for number in range(len(response.replies))]


def _instructions(system: Any, state: ServerState | None) -> list[Any]:
    """Returns the messages that came before those sent. A stored prompt comes back as a list of them."""
    echoed = state.instructions if state else None
    if echoed and type(echoed) is list:
        return echoed
    system = system or echoed
    return [{"role": "system", "content": arguments.as_json("system", system)}] if system else []


def _token_line(response: Response, number: int, sent: list[Any]) -> dict[str, Any]:
    reply = response.replies[number]
    choice = reply.choice
    # The provider counts all choices together, so only the first has counts.
    usage = Usage(None, None, None, None) if number else response.usage
    token_ids, mask = _as_list(choice.completion_ids), choice.sampling_mask
    # Arbor writes these keys even where they are null.
    line = {
        "model": response.model,
        "messages": sent,
        "output": reply.blocks,
        "input_tokens": _uncached_tokens(usage),
        "output_tokens": usage.output,
        "logprobs": choice.logprobs or None,
        "token_ids": token_ids if response.has_all_ids else None,
    }
    optional = {
        "prompt_token_ids": _as_list(choice.prompt_ids),
        "partial_token_ids": None if response.has_all_ids else token_ids,
        "routed_experts": None if choice.routing is None else routing_text(choice.routing),
        "sampling_mask": mask and {"ids": mask.ids.tolist(), "counts": mask.counts.tolist()},
        "finish_reason": choice.finish_reason,
        "incomplete": reply.incomplete,
        "message": reply.other_keys or None,
        "cached_tokens": usage.cache_read,
        "cache_creation_tokens": usage.cache_write,
        "choice": number if len(response.replies) > 1 else None,
    }
    return line | without_nulls(optional)


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields that have a value."""
    return {name: value for name, value in fields.items() if value is not None}


def _uncached_tokens(usage: Usage) -> int | None:
    return None if usage.input is None else usage.input - (usage.cache_read or 0) - (usage.cache_write or 0)


def _as_list(ids: np.ndarray | None) -> Any:
    return None if ids is None else ids.tolist()

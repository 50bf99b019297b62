"""The replies and usage in a response body: OpenAI Chat and Responses, Anthropic, and vLLM's and SGLang's token ids."""

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from tracemill.adapters.incomplete import WITHHELD, note_stop_reason
from tracemill.adapters.records import expect
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Call, Message
from tracemill.model import incomplete
from tracemill.model.arrays import INT32, named, vector
from tracemill.model.jsontext import dumps, is_cut_off
from tracemill.providers.messages import last_reply, to_reply
from tracemill.providers.openai import keep_logprobs
from tracemill.providers.stop_reasons import hit_limit, why_unfinished
from tracemill.providers.usage import usage_of

ID_ARRAYS = {"prompt_token_ids": INT32, "token_ids": INT32, "response_token_ids": INT32}

# What servers write where they have no logprob.
_NO_LOGPROB = -9999.0

CLEARED = f"{incomplete.FOLLOWS}results that the server cleared"


class Reply(NamedTuple):
    # One message, unless a server-side tool ran. `Tree.reply` takes them.
    rows: list[Message]
    finish_reason: str | None
    prompt_ids: np.ndarray | None = None
    completion_ids: np.ndarray | None = None

    @property
    def message(self) -> Message:
        return last_reply(self.rows)


def id_holders_in(body: Any) -> Iterator[dict[str, Any]]:
    """The objects of a response from which token ids are read."""
    if type(body) is dict:
        yield body
        for choice in body["choices"] if type(body.get("choices")) is list else ():
            if type(choice) is dict:
                yield from _holders_in(choice)


def read_replies(response: dict[str, Any], output_tokens: int | None, max_tokens: Any = None) -> list[Reply]:
    """One for each choice. `max_tokens` is the request's limit, if known."""
    replies = _replies(response, output_tokens)
    at_limit = len(replies) == 1 and type(max_tokens) is int and (output_tokens or 0) >= max_tokens > 0
    for reply in replies:
        last = reply.message
        # An item only says that it is incomplete. The response says why.
        if last.incomplete == incomplete.ABORTED and "output" in response and response.get("incomplete_details"):
            last.incomplete = None
        note_stop_reason(last, reply.finish_reason)
        if has_cleared_results(response):
            reply.rows[0].incomplete = last.incomplete = CLEARED
        # Servers report `tool_calls` for whatever their parser found, even where the limit ended it.
        call = last.tool_calls[-1] if last.tool_calls and last is reply.rows[-1] else None
        is_cut = call and (at_limit or hit_limit(reply.finish_reason) or is_cut_off(call.arguments))
        if is_cut or response.get("incomplete_content"):
            last.incomplete = last.incomplete or incomplete.CUT_CALL
        elif at_limit and not reply.finish_reason:
            last.incomplete = last.incomplete or incomplete.AT_LIMIT
        # Perplexity searches before it answers, and names only its sources.
        if response.get("citations") or response.get("search_results"):
            last.incomplete = incomplete.FOLLOWS + WITHHELD
    return replies


def read_usage(response: dict[str, Any]) -> Call:
    usage = usage_of(expect(response.get("usage"), dict, "`usage`"))
    return Call(input_tokens=usage.input, cached_tokens=usage.cache_read, output_tokens=usage.output)


def side_calls(response: dict[str, Any]) -> list[Call]:
    """What an advisor or a compaction spent within a call. Anthropic leaves it out of the call's own counts."""
    calls, usage = [], response.get("usage")
    for iteration in expect(usage["iterations"], list, "`iterations`") if usage and "iterations" in usage else ():
        if iteration["type"] in ("advisor_message", "compaction"):
            calls.append(call := read_usage({"usage": iteration}))
            call.model = expect(iteration.get("model") or response.get("model") or "", str, "`model`") or None
            call.extra = dumps({"source": iteration["type"]})
    return calls


def has_cleared_results(response: dict[str, Any]) -> bool:
    """By Anthropic's context editing. The request still holds them."""
    edits = expect(response.get("context_management"), dict, "`context_management`") if "content" in response else {}
    return any(edit.get("cleared_tool_uses") for edit in edits.get("applied_edits") or ())


def _replies(response: dict[str, Any], output_tokens: int | None) -> list[Reply]:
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
        cause = expect(response.get("incomplete_details"), dict, "`incomplete_details`").get("reason")
        reply = Reply(to_reply({"content": output}), cause or response.get("status"))
        parts = [part for item in output if item.get("type") == "message" for part in item["content"]]
        _keep_logprobs(reply.message, [entry for part in parts for entry in part.get("logprobs") or ()])
        return [reply] if output else []
    return [Reply(to_reply({"content": response["content"]}), response.get("stop_reason"))]


def _holders_in(choice: dict[str, Any]) -> list[dict[str, Any]]:
    """LiteLLM moves what OpenAI does not define."""
    moved = choice.get("provider_specific_fields")
    return [choice, moved] if type(moved) is dict else [choice]


def _choice(choice: dict[str, Any], response: dict[str, Any]) -> Reply:
    logged = {"content": choice["text"]} if "text" in choice and not choice.get("message") else choice["message"]
    rows = to_reply(expect(logged, dict, "a choice's `message`"))
    if logprobs := expect(choice.get("logprobs"), dict, "`logprobs`"):
        listed = zip(logprobs.get("tokens") or (), logprobs.get("token_logprobs") or (), strict=False)
        entries = logprobs.get("content") or [{"token": token, "logprob": logprob} for token, logprob in listed]
        _keep_logprobs(last_reply(rows), entries)
    holders = [*_holders_in(choice), response]
    prompt_ids, completion_ids = _ids(holders, "prompt_token_ids"), _ids(holders, "token_ids", "response_token_ids")
    if type(reason := choice.get("finish_reason")) not in (str, type(None)):
        raise BadRecord(f"`finish_reason` is {reason!r:.40}, which is not text")
    # OpenRouter keeps the provider's own word, and an error in mid-reply, beside a reason that hides them.
    why = incomplete.ABORTED if choice.get("error") else why_unfinished(choice.get("native_finish_reason"))
    if why == incomplete.AT_LIMIT:
        note_stop_reason(last_reply(rows), choice["native_finish_reason"])
    elif why and why != incomplete.UNKNOWN_STOP:
        last_reply(rows).incomplete = why
    return Reply(rows, reason, prompt_ids, completion_ids)


def _keep_logprobs(message: Message, entries: Any) -> None:
    keep_logprobs(message, entries)
    if message.logprobs is not None:
        message.logprobs[message.logprobs == _NO_LOGPROB] = np.nan


def _ids(holders: list[dict[str, Any]], *keys: str) -> np.ndarray | None:
    for holder in holders:
        for key in keys:
            if key in holder and (array := vector(holder[key], INT32, key)) is not None and len(array):
                # A lifted array is a view that would keep its whole batch in memory.
                return cast(np.ndarray, array.copy())
    return None


def _set_ids_aside(reply: Reply) -> Reply:
    """Streamed tool calls have lost ids. Where the usage shows that some are missing, the rest must not be trained."""
    if reply.prompt_ids is None and reply.completion_ids is None:
        return reply
    logged = {"prompt_token_ids": reply.prompt_ids, "completion_token_ids": reply.completion_ids}
    reply.message.arrays = [named(name, ids) for name, ids in logged.items() if ids is not None] or None
    return Reply(reply.rows, reply.finish_reason)

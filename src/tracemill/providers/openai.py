"""Reads the bodies of OpenAI's Chat Completions and Responses, with what compatible servers and proxies add."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import msgspec
import numpy as np

from tracemill.errors import BadRecord
from tracemill.model.arrays import FLOAT32, INT32, named, vector
from tracemill.model.columns import SamplingMask, TopLogprobs
from tracemill.model.fields import expect
from tracemill.model.jsontext import dumps
from tracemill.model.message import MessageRow
from tracemill.model.token_arrays import read_sampling_mask, routing_array

# The keys under which vLLM and SGLang return token ids, to a request that sets `return_token_ids`.
ID_ARRAYS = {"prompt_token_ids": INT32, "token_ids": INT32, "response_token_ids": INT32}

# Every key under which a server returns something about a reply's tokens, other than logprobs.
_TOKEN_KEYS = frozenset((*ID_ARRAYS, "sampling_mask", "routed_experts", "sglext"))
# What servers write where they have no logprob.
_NO_LOGPROB = -9999.0
# How vLLM writes a token for a request that sets `return_tokens_as_token_ids`.
_TOKEN_ID = re.compile(r"token_id:(\d{1,10})")
# The keys of a chat message that `as_blocks` turns into blocks.
_BLOCK_KEYS = ("role", "content", "refusal", "reasoning", "reasoning_content", "tool_calls", "function_call")


class Choice(msgspec.Struct):
    """One reply of any provider's response, taken out of its wrapping. Its message is still as it was logged."""

    message: dict[str, Any]
    finish_reason: str | None
    # Entries of `{token, logprob}`.
    logprobs: Any = None
    prompt_ids: np.ndarray | None = None
    completion_ids: np.ndarray | None = None
    # The stop reason of the provider behind a proxy, which `finish_reason` may hide.
    native_finish_reason: Any = None
    # The experts that the server chose for the prompt and the reply.
    routing: np.ndarray | None = None
    sampling_mask: SamplingMask | None = None


class ServerState(NamedTuple):
    """What a response of the Responses API repeats of its request, and where the server holds earlier turns."""

    instructions: Any
    tools: Any
    response_id: Any
    previous_response_id: Any
    conversation: Any


def chat_choices(response: dict[str, Any]) -> list[Choice]:
    """Returns the choices of a Chat Completions response, or of a legacy completion."""
    choices = expect(response.get("choices"), list, "`choices`")
    return [_chat_choice(expect(choice, dict, "a choice"), response) for choice in choices]


def output_choices(response: dict[str, Any]) -> list[Choice]:
    """Returns the output of a response of the Responses API as its one choice."""
    output = expect(response["output"], list, "`output`")
    parts = [part for item in output if item.get("type") == "message" for part in item["content"]]
    logprobs = [entry for part in parts for entry in part.get("logprobs") or ()]
    return [Choice({"content": output}, output_finish_reason(response), logprobs)]


def incomplete_cause(response: dict[str, Any]) -> Any:
    """Returns why a response of the Responses API is incomplete, or None if it does not say."""
    return expect(response.get("incomplete_details"), dict, "`incomplete_details`").get("reason")


def output_finish_reason(response: dict[str, Any]) -> Any:
    """Returns the stop reason of a response of the Responses API."""
    return incomplete_cause(response) or response.get("status")


def server_state(response: dict[str, Any]) -> ServerState | None:
    """Returns the server's state in a response of the Responses API, or None for any other response."""
    if "choices" in response or "output" not in response:
        return None
    keys = ("instructions", "tools", "id", "previous_response_id", "conversation")
    return ServerState(*map(response.get, keys))


def _chat_choice(choice: dict[str, Any], response: dict[str, Any]) -> Choice:
    is_legacy = "text" in choice and not choice.get("message")
    message = {"content": choice["text"]} if is_legacy else expect(choice["message"], dict, "a choice's `message`")
    reason = choice.get("finish_reason")
    if reason is not None and type(reason) is not str:
        raise BadRecord(f"`finish_reason` is {reason!r:.40}, which is not text")
    logprobs = choice.get("logprobs")
    entries = None if logprobs is None else _logprob_entries(expect(logprobs, dict, "`logprobs`"))
    # OpenRouter reports an error in mid-reply beside an ordinary reason.
    native_reason = "error" if choice.get("error") else choice.get("native_finish_reason")
    holders = [*_choice_holders(choice), response]
    if all(map(_TOKEN_KEYS.isdisjoint, holders)):
        return Choice(message, reason, entries, None, None, native_reason)
    mask = _first(holders, "sampling_mask")
    return Choice(
        message,
        reason,
        logprobs=entries,
        prompt_ids=_first_ids(holders, "prompt_token_ids"),
        completion_ids=_first_ids(holders, "token_ids", "response_token_ids"),
        native_finish_reason=native_reason,
        routing=_routing(holders),
        sampling_mask=read_sampling_mask(mask) if mask else None,
    )


def id_holders_in(body: Any) -> Iterator[dict[str, Any]]:
    """Yields the objects of a response that may hold one of `ID_ARRAYS`."""
    if type(body) is not dict:
        return
    yield body
    if type(body.get("choices")) is list:
        for choice in body["choices"]:
            if type(choice) is dict:
                yield from _choice_holders(choice)


def _choice_holders(choice: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the choice, and the object into which LiteLLM moves what OpenAI does not define."""
    moved = choice.get("provider_specific_fields")
    return [choice, moved] if type(moved) is dict else [choice]


def _first_ids(holders: list[dict[str, Any]], *keys: str) -> np.ndarray | None:
    for holder in holders:
        for key in keys:
            ids = vector(holder[key], INT32, key) if key in holder else None
            if ids is not None and len(ids):
                # An array from the quick decoder is a view that would keep its whole batch in memory.
                return cast(np.ndarray, ids.copy())
    return None


def _first(holders: list[dict[str, Any]], key: str) -> Any:
    for holder in holders:
        if value := holder.get(key):
            return value
    return None


def _routing(holders: list[dict[str, Any]]) -> np.ndarray | None:
    """Returns a choice's routing. Some versions of vLLM send the prompt's apart, and SGLang sends it in `sglext`."""
    extension = _first(holders, "sglext")
    logged = _first([*holders, extension] if type(extension) is dict else holders, "routed_experts")
    if logged is None:
        return None
    parts = [part for part in (_first(holders, "prompt_routed_experts"), logged) if part]
    try:
        return np.concatenate(list(map(routing_array, parts)))
    except (BadRecord, ValueError):
        # Patched servers have encodings of their own, which must not cost the call. Their JSON is kept as bytes.
        return np.frombuffer(dumps(parts).encode(), np.uint8)


def _logprob_entries(logprobs: dict[str, Any]) -> Any:
    """Returns a choice's logprobs as entries. A legacy completion has lists side by side."""
    if not logprobs:
        return None
    if entries := logprobs.get("content") or logprobs.get("refusal"):
        return entries
    pairs = zip(logprobs.get("tokens") or (), logprobs.get("token_logprobs") or (), strict=False)
    entries = [{"token": token, "logprob": logprob} for token, logprob in pairs]
    for entry, top in zip(entries, logprobs.get("top_logprobs") or (), strict=False):
        if type(top) is dict:
            entry["top_logprobs"] = [{"token": token, "logprob": logprob} for token, logprob in top.items()]
    return entries


def logprob_values(entries: list[Any]) -> np.ndarray:
    """Returns the logprob of each `{token, logprob}` entry, with NaN where the server had none."""
    values: np.ndarray = vector([entry["logprob"] for entry in entries], FLOAT32, "logprobs")
    values[values == _NO_LOGPROB] = np.nan
    return values


def keep_logprobs(reply: MessageRow, logged: Any) -> None:
    """Sets `logprobs`, `token_bytes` and the top logprobs from a list of `{token, logprob}` entries."""
    entries = expect(logged, list, "`logprobs`")
    if not entries:
        return
    reply.logprobs = logprob_values(entries)
    if all(entry.get("token") is not None for entry in entries):
        reply.token_bytes = list(map(_token_bytes, entries))
    reply.top_logprobs = top_logprobs_in(entries)
    if reply.top_logprobs is None and (arrays := top_token_arrays(entries)):
        reply.arrays = [*(reply.arrays or ()), *(named(name, array) for name, array in arrays.items())]


def _token_bytes(entry: dict[str, Any]) -> bytes:
    """Returns a token's `bytes`, or else its text. The text alone may be half a character."""
    return bytes(entry["bytes"]) if type(entry.get("bytes")) is list else (entry.get("token") or "").encode()


def top_logprobs_in(entries: list[Any]) -> TopLogprobs | None:
    """Returns the likeliest tokens of each entry, or None unless there are some and the server names each by its id."""
    candidates, counts = _candidates(entries)
    ids = []
    for candidate in candidates:
        spelled = _TOKEN_ID.fullmatch(str(candidate.get("token")))
        ids.append(int(spelled[1]) if spelled else candidate.get("token_id", candidate.get("id")))
        if ids[-1] is None:
            return None
    return TopLogprobs(vector(ids, INT32, "top_logprobs"), _top_values(candidates), counts) if ids else None


def top_token_arrays(entries: list[Any]) -> dict[str, np.ndarray]:
    """Returns the likeliest tokens of each entry by their text, as flat arrays under their names in `arrays`."""
    candidates, counts = _candidates(entries)
    if not candidates:
        return {}
    texts = list(map(_token_bytes, candidates))
    return {
        "top_tokens/logprobs": _top_values(candidates),
        "top_tokens/counts": counts,
        "top_tokens/bytes": np.frombuffer(b"".join(texts), np.uint8),
        "top_tokens/lengths": np.array(list(map(len, texts)), INT32),
    }


def _candidates(entries: list[Any]) -> tuple[list[Any], np.ndarray]:
    """Returns the `top_logprobs` of all entries end to end, and how many belong to each."""
    rows = [entry.get("top_logprobs") or () for entry in entries]
    return [candidate for row in rows for candidate in row], np.fromiter(map(len, rows), INT32, len(rows))


def _top_values(candidates: list[Any]) -> np.ndarray:
    return cast(np.ndarray, vector([candidate.get("logprob") for candidate in candidates], FLOAT32, "top_logprobs"))


def as_blocks(message: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Returns what a logged reply says as a list of blocks, and the filled keys that no block holds.

    Tool calls take the Responses shape, the one in which arguments stay the text that the model wrote.
    """
    blocks = []
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        blocks.append({"type": "thinking", "text": reasoning})
    if content := message.get("content") or message.get("refusal"):
        blocks += content if type(content) is list else [{"type": "text", "text": content}]
    for call in message.get("tool_calls") or [{"function": message.get("function_call")}]:
        if call.get("custom"):
            blocks.append({"type": "custom_tool_call", "call_id": call.get("id"), **call["custom"]})
        elif call["function"]:
            blocks.append({"type": "function_call", "call_id": call.get("id"), **call["function"]})
    return blocks, {key: value for key, value in message.items() if value and key not in _BLOCK_KEYS}

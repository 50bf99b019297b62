"""OpenAI and Anthropic calls as lines of tokens.jsonl."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from tracemill.errors import BadRecord, UsageError
from tracemill.providers.usage import usage_of

_CHAT_FIELDS = ("role", "content", "refusal", "reasoning", "reasoning_content", "tool_calls", "function_call")


class Response(NamedTuple):
    model: str | None
    # Arbor's names. `input_tokens` includes the cached tokens, and a count that was not given is None.
    usage: dict[str, int | None]
    # For each choice, the fields of its line.
    replies: list[dict[str, Any]]
    # What the Responses API repeats of the request.
    instructions: Any = None
    tools: Any = None

    def event(self) -> dict[str, Any]:
        return {"model": self.model, **self.usage, "finish_reason": self.replies[0]["finish_reason"]}


def parse_response(response: Any) -> Response:
    logged = as_json("response", response)
    try:
        if logged.get("choices"):
            return _chat_completion(logged)
        if type(logged.get("output")) is list:
            return _responses_api(logged)
        if type(logged.get("content")) is list:
            return _anthropic_message(logged)
    except (LookupError, TypeError, AttributeError, BadRecord):
        pass
    raise UsageError(
        f"`response` must be a whole Chat Completions, Responses or Anthropic Messages response; this "
        f"{type(response).__name__} is not. For a stream, pass the final response that the SDK puts together."
    )


def token_lines(messages: Any, response: Response, system: Any, tools: Any) -> list[dict[str, Any]]:
    """One line per choice, less its `turn`. The provider counts all choices together, so only the first has counts."""
    history = [{"role": "user", "content": messages}] if isinstance(messages, str) else as_json("messages", messages)
    if type(history) is not list or not all(type(item) is dict and item.keys() & {"role", "type"} for item in history):
        raise UsageError("`messages` must be the list of messages that was sent, each with a `role` or a `type`")
    # A stored prompt comes back as a list of messages.
    opening = response.instructions if type(response.instructions) is list else []
    if not opening and (system := system or response.instructions):
        opening = [{"role": "system", "content": as_json("system", system)}]
    history[:0] = opening
    tools = as_json("tools", tools) if tools else response.tools
    if tools and type(tools) is not list:
        raise UsageError("`tools` must be the list of tool definitions that was sent")
    lines = []
    for choice, reply in enumerate(response.replies):
        usage = {} if choice else response.usage
        line = {
            "model": response.model,
            "messages": history,
            "output": reply["output"],
            "input_tokens": usage.get("uncached_input_tokens"),
            "output_tokens": usage.get("output_tokens"),
            "logprobs": reply.get("logprobs"),
            "token_ids": reply.get("token_ids"),
        }
        optional = reply | {
            "cached_tokens": usage.get("cache_read_tokens"),
            "cache_creation_tokens": usage.get("cache_creation_tokens"),
            "tools": tools or None,
            "choice": choice if len(response.replies) > 1 else None,
            "has_instructions": (len(opening) == 1 or len(opening)) if opening and "response_id" in reply else None,
        }
        lines.append(line | {name: value for name, value in optional.items() if value is not None})
    return lines


def _chat_completion(logged: dict[str, Any]) -> Response:
    replies = []
    for choice in logged["choices"]:
        message, logprobs = choice["message"], choice.get("logprobs") or {}
        replies.append(
            {
                "output": _chat_blocks(message),
                "logprobs": logprobs.get("content") or logprobs.get("refusal") or None,
                # vLLM and SGLang add the ids to a request that sets `return_token_ids`.
                "token_ids": choice.get("token_ids") or choice.get("response_token_ids"),
                "prompt_token_ids": logged.get("prompt_token_ids") or choice.get("prompt_token_ids"),
                "finish_reason": choice.get("finish_reason"),
                "message": {name: value for name, value in message.items() if value and name not in _CHAT_FIELDS}
                or None,
            }
        )
    return Response(logged.get("model"), _usage(logged), replies)


def _chat_blocks(message: dict[str, Any]) -> list[Any]:
    """Tool calls take the Responses shape, the one in which arguments stay the text that the model wrote."""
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
    return blocks


def _responses_api(logged: dict[str, Any]) -> Response:
    parts = [part for item in logged["output"] if item["type"] == "message" for part in item["content"]]
    reply = {
        "output": logged["output"],
        "logprobs": [entry for part in parts for entry in part.get("logprobs") or ()] or None,
        "finish_reason": (logged.get("incomplete_details") or {}).get("reason") or logged.get("status"),
        "response_id": logged.get("id"),
        "previous_response_id": logged.get("previous_response_id"),
        "conversation": logged.get("conversation"),
    }
    return Response(logged.get("model"), _usage(logged), [reply], logged.get("instructions"), logged.get("tools"))


def _usage(logged: dict[str, Any]) -> dict[str, int | None]:
    total, read, written, output = usage_of(logged.get("usage") or {})
    counts = {
        "input_tokens": total,
        "uncached_input_tokens": None if total is None else total - (read or 0) - (written or 0),
        "cache_read_tokens": read,
        "cache_creation_tokens": written,
        "output_tokens": output,
    }
    # Only Anthropic counts cache writes.
    return counts if written or "content" in logged else {k: n for k, n in counts.items() if "creation" not in k}


def _anthropic_message(logged: dict[str, Any]) -> Response:
    reply = {
        "output": logged["content"],
        "finish_reason": logged.get("stop_reason"),
        "iterations": (logged.get("usage") or {}).get("iterations"),
    }
    return Response(logged.get("model"), _usage(logged), [reply])


def as_json(name: str, value: Any) -> Any:
    """A copy made of plain values, with SDK objects as the SDKs themselves send them."""
    try:
        return json.loads(json.dumps(value, default=_sendable))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"`{name}` cannot be recorded: {error}") from None


def _sendable(value: Any) -> Any:
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    # An iterator is refused: reading it would use up a stream that the program still needs.
    if isinstance(value, Collection) and not isinstance(value, bytes | bytearray):
        return list(value)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}. For a stream, pass the final response.")

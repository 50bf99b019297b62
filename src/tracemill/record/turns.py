"""Check one model call of a rollout, and copy it into plain values and flat arrays."""

from contextlib import suppress
from typing import Any

import numpy as np

from tracemill.errors import UsageError
from tracemill.record import arguments
from tracemill.record.calls import as_json, parse_response
from tracemill.record.packing import from_tensor

_IDS = ("prompt_ids", "token_ids")


def checked_messages(messages: Any, earlier: list[Any]) -> list[Any]:
    """A copy. `earlier` is the last turn's, and what repeats it is not copied again."""
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    repeats = False
    # An array inside a message has no single truth value.
    with suppress(ValueError, RuntimeError):
        repeats = type(messages) is list and messages[: len(earlier)] == earlier
    new = as_json("messages", messages[len(earlier) :] if repeats else messages)
    if type(new) is not list or not all(type(item) is dict and item.keys() & {"role", "type"} for item in new):
        raise UsageError("`messages` must be the list of messages that was sent, each with a `role` or a `type`")
    return [*earlier, *new] if repeats else new


def checked_turn(
    sent: list[Any], reply: Any, arrays: dict[str, Any], temperature: Any, finish_reason: Any
) -> dict[str, Any]:
    """What the caller gives wins over what a provider's response holds."""
    given = arrays | {
        "temperature": None if temperature is None else arguments.number("temperature", temperature),
        "finish_reason": None if finish_reason is None else arguments.word("finish_reason", finish_reason),
    }
    turn = {"messages": sent} | _without_nulls(_reply(reply)) | _without_nulls(given)
    if instructions := turn.pop("instructions", None):
        turn["messages"] = [{"role": "system", "content": instructions}, *sent]
    turn |= {name: _flat(name, turn[name]) for name in arrays if name in turn}
    lengths = {name: len(turn[name]) for name in arrays if name in turn and name != "prompt_ids"}
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"`{name}` has {length}" for name, length in lengths.items())
        raise UsageError(f"the arrays of a turn need one value for each sampled token, but {found}")
    return turn


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _reply(reply: Any) -> dict[str, Any]:
    if isinstance(reply, str):
        return {"reply": {"content": str(reply)}}
    logged = as_json("reply", reply)
    if type(logged) is not dict or logged.get("role", "assistant") != "assistant":
        raise UsageError(f"`reply` must be text, an assistant message or a provider's response, not {logged!r:.60}")
    if "role" in logged and "stop_reason" not in logged:
        return {"reply": logged}
    response = parse_response(logged)
    if len(response.replies) > 1:
        raise UsageError("`reply` has several choices. Record each in a rollout of its own, by its `message`.")
    (choice,) = response.replies
    return {
        "reply": (choice.get("message") or {}) | {"content": choice["output"]},
        "model": response.model,
        "instructions": response.instructions if type(response.instructions) is str else None,
        # The server then adds to what was sent.
        "lacks_context": bool(choice.get("previous_response_id") or choice.get("conversation"))
        or type(response.instructions) is list
        or None,
        "input_tokens": response.usage["input_tokens"],
        "output_tokens": response.usage["output_tokens"],
        "finish_reason": choice["finish_reason"],
        "prompt_ids": choice.get("prompt_token_ids"),
        "token_ids": choice.get("token_ids"),
        "logprobs": [entry.get("logprob") for entry in choice.get("logprobs") or ()] or None,
    }


def _flat(name: str, value: Any) -> np.ndarray:
    """A copy, since the caller may reuse its buffer. A batch of one stands for its row."""
    dtype, kinds, wanted = (np.int32, "iu", "token ids") if name in _IDS else (np.float32, "fiu", "numbers")
    try:
        array = np.asarray(from_tensor(value))
        if array.dtype == object and dtype is np.float32:
            array = array.astype(dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"`{name}` must be a flat list, array or tensor of {wanted}: {error}") from None
    array = array[0] if array.ndim == 2 and len(array) == 1 else array
    if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
        raise UsageError(
            f"`{name}` must be a flat list, array or tensor of {wanted}, not {array.dtype} of shape {array.shape}"
        )
    if name in _IDS and array.size and not 0 <= array.min() <= array.max() < 2**31:
        raise UsageError(f"`{name}` holds a number that is no token id. Leave out padding such as -100.")
    return array.astype(dtype)

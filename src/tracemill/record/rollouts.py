"""Gathers one scored rollout of a training loop turn by turn, and writes it as one msgpack map when it ends."""

import math
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from tracemill.errors import UsageError, unknown_name
from tracemill.providers.openai import logprob_values
from tracemill.providers.responses import is_bare_message
from tracemill.record import arguments
from tracemill.record.calls import Response, parse_response, without_nulls
from tracemill.record.files import append_packed
from tracemill.record.packing import from_tensor, pack, plain

_PHASES = ("train", "eval")
_ID_ARRAYS = ("prompt_ids", "token_ids")


class Rollout:
    """The rollout that `Recorder.rollout` opens for one `with` block. Nothing is written until that block ends."""

    def __init__(self, folder: Path, task: Any, group: Any, step: Any, phase: Any, model: Any) -> None:
        if phase is not None and phase not in _PHASES:
            raise unknown_name("phase", str(phase), _PHASES)
        self._folder = folder
        self._record: dict[str, Any] = {
            "rollout_id": uuid.uuid4().hex,
            "task": plain(task, ("task",)),
            "group": None if group is None else arguments.word("group", group),
            "step": None if step is None else arguments.whole("step", step, 0),
            "phase": phase,
            "model": None if model is None else arguments.text("model", model),
            "rewards": {},
            "turns": [],
        }
        self._state: Literal["new", "open", "ended"] = "new"
        # The last turn's messages, and its prompt and completion as one array. A turn is stored without what repeats.
        self._messages: list[Any] = []
        self._ids: np.ndarray | None = None
        # The messages as they were given, without a response's `instructions`.
        self._given: list[Any] = []
        self._tools: Any = None

    def turn(
        self,
        messages: Any,
        reply: Any,
        *,
        prompt_ids: Any = None,
        token_ids: Any = None,
        logprobs: Any = None,
        trainer_logprobs: Any = None,
        reference_logprobs: Any = None,
        entropies: Any = None,
        tools: Any = None,
        temperature: float | None = None,
        finish_reason: str | None = None,
    ) -> None:
        """Records one model call: all that was sent, and the reply as text, a message or a provider's response.

        Each array after `token_ids` has one value for each of those tokens. A call that is refused records nothing.
        """
        self._check_open()
        arrays = {
            "prompt_ids": prompt_ids,
            "token_ids": token_ids,
            "logprobs": logprobs,
            "trainer_logprobs": trainer_logprobs,
            "reference_logprobs": reference_logprobs,
            "entropies": entropies,
        }
        given = _copy_messages(messages, self._given)
        turn = _checked_turn(given, reply, arrays, temperature, finish_reason)
        if tools is not None:
            tools = arguments.tools(tools)
        if tools and tools != self._tools:
            turn["tools"] = self._tools = tools
        self._record["turns"].append(plain(self._without_repeats(turn), ("turn",)))
        self._given, self._messages = given, turn["messages"]
        has_ids = "prompt_ids" in turn and "token_ids" in turn
        self._ids = np.concatenate([turn["prompt_ids"], turn["token_ids"]]) if has_ids else None

    def reward(self, total: float | None = None, /, **parts: float | None) -> None:
        """Records the reward, which is the sum of all parts given.

        Giving a name again replaces its value, and None leaves it out.
        """
        self._check_open()
        given = parts if total is None else {"reward": total, **parts}
        self._record["rewards"] |= {
            name: None if value is None else _score(name, value) for name, value in given.items()
        }

    def __enter__(self) -> Self:
        if self._state != "new":
            raise UsageError("a rollout is recorded once. Call `rollout` again for the next one.")
        self._state = "open"
        self._record["started_at"] = time.time()
        self._clock = time.perf_counter()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._state = "ended"
        self._record["wall_seconds"] = time.perf_counter() - self._clock
        if error is not None:
            self._record["error"] = {"type": type(error).__name__, "message": str(error)}
        append_packed(self._folder, "rollouts", pack(self._record))

    def _without_repeats(self, turn: dict[str, Any]) -> dict[str, Any]:
        """Returns the turn without the messages and prompt ids that repeat the last turn."""
        stored = dict(turn)
        sent, prompt = turn["messages"], turn.get("prompt_ids")
        if self._messages and sent[: len(self._messages)] == self._messages:
            stored.update(messages=sent[len(self._messages) :], extends_messages=True)
        if prompt is not None and self._ids is not None and np.array_equal(prompt[: len(self._ids)], self._ids):
            stored.update(prompt_ids=prompt[len(self._ids) :], extends_ids=True)
        return stored

    def _check_open(self) -> None:
        if self._state != "open":
            raise UsageError("this rollout is not open. Use it inside `with run.rollout(...) as rollout:`.")


def _score(name: str, value: Any) -> float:
    """Returns one part of a reward. NaN stays, so that it makes the sum unknown and does not count as 0."""
    number = arguments.number(name, value)
    return math.nan if number is None else number


def _copy_messages(messages: Any, earlier: list[Any]) -> list[Any]:
    """Returns a checked copy of `messages`. What repeats `earlier`, the last turn's copy, is not copied again."""
    repeats = False
    # An array inside a message has no single truth value.
    with suppress(ValueError, RuntimeError):
        repeats = type(messages) is list and messages[: len(earlier)] == earlier
    if repeats:
        return [*earlier, *arguments.messages(messages[len(earlier) :])]
    return arguments.messages(messages)


def _checked_turn(
    sent: list[Any], reply: Any, arrays: dict[str, Any], temperature: Any, finish_reason: Any
) -> dict[str, Any]:
    """Returns a turn as plain values and flat arrays. What the caller gives wins over what a response holds."""
    given = arrays | {
        "temperature": None if temperature is None else arguments.number("temperature", temperature),
        "finish_reason": None if finish_reason is None else arguments.word("finish_reason", finish_reason),
    }
    turn = {"messages": sent} | without_nulls(_reply_fields(reply)) | without_nulls(given)
    if instructions := turn.pop("instructions", None):
        turn["messages"] = [{"role": "system", "content": instructions}, *sent]
    turn |= {name: _flat_array(name, turn[name]) for name in arrays if name in turn}
    lengths = {name: len(turn[name]) for name in arrays if name in turn and name != "prompt_ids"}
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"`{name}` has {length}" for name, length in lengths.items())
        raise UsageError(f"the arrays of a turn need one value for each sampled token, but {found}")
    return turn


def _reply_fields(reply: Any) -> dict[str, Any]:
    """Returns the fields of a turn that come from its reply: text, a message or a provider's response."""
    if isinstance(reply, str):
        return {"reply": {"content": str(reply)}}
    logged = arguments.as_json("reply", reply)
    if type(logged) is not dict or logged.get("role", "assistant") != "assistant":
        raise UsageError(f"`reply` must be text, an assistant message or a provider's response, not {logged!r:.60}")
    if is_bare_message(logged):
        return {"reply": logged}
    return _response_fields(parse_response(logged))


def _response_fields(response: Response) -> dict[str, Any]:
    if len(response.replies) > 1:
        raise UsageError("`reply` has several choices. Record each in a rollout of its own, by its `message`.")
    (reply,) = response.replies
    choice = reply.choice
    fields = {
        "reply": reply.other_keys | {"content": reply.blocks},
        "model": response.model,
        "input_tokens": response.usage.input,
        "output_tokens": response.usage.output,
        "finish_reason": choice.finish_reason,
        "incomplete": reply.incomplete,
        "prompt_ids": choice.prompt_ids,
        "token_ids" if response.has_all_ids else "partial_token_ids": choice.completion_ids,
        "logprobs": logprob_values(choice.logprobs) if choice.logprobs else None,
    }
    if state := response.server_state:
        if type(state.instructions) is str:
            fields["instructions"] = state.instructions
        # The server then adds to what was sent.
        if state.previous_response_id or state.conversation or type(state.instructions) is list:
            fields["lacks_context"] = True
    return fields


def _flat_array(name: str, value: Any) -> np.ndarray:
    """Returns a flat copy, since the caller may reuse its buffer. A batch of one stands for its row."""
    dtype, kinds, wanted = (np.int32, "iu", "token ids") if name in _ID_ARRAYS else (np.float32, "fiu", "numbers")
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
    if name in _ID_ARRAYS and array.size and not 0 <= array.min() <= array.max() < 2**31:
        raise UsageError(f"`{name}` holds a number that is no token id. Leave out padding such as -100.")
    return array.astype(dtype)

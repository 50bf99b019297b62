"""Gathers one scored rollout of a training loop turn by turn, and writes it as one msgpack map when it ends."""

import math
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from tracemill.errors import BadRecord, UsageError, unknown_name
from tracemill.model.columns import SamplingMask, TopLogprobs
from tracemill.model.token_arrays import (
    NO_ROUTING,
    continued_routing,
    covers,
    read_sampling_mask,
    read_top_logprobs,
    routing_array,
    routing_start,
)
from tracemill.providers.openai import logprob_values, top_logprobs_in, top_token_arrays
from tracemill.providers.responses import is_bare_message
from tracemill.record import arguments
from tracemill.record.calls import Response, parse_response, without_nulls
from tracemill.record.files import append_packed
from tracemill.record.packing import from_tensor, pack, plain
from tracemill.record.repeats import shared_items, shared_rows, snapshot

_PHASES = ("train", "eval")
_ID_ARRAYS = ("prompt_ids", "token_ids")
_FLAT_ARRAYS = ("token_ids", "logprobs", "trainer_logprobs", "reference_logprobs", "entropies")
_RAGGED_ARRAYS: dict[str, Callable[[Any], TopLogprobs | SamplingMask]] = {
    "top_logprobs": read_top_logprobs,
    "sampling_mask": read_sampling_mask,
}
# A prompt ends in a few ids that open the reply, which later prompts need not repeat. So ids say nothing exact about
# the latest messages, and those are always compared in full.
_REPLY_OPENING = 16
_ALWAYS_COMPARED = 64


class Rollout:
    """The rollout that `Recorder.rollout` opens for one `with` block. Nothing is written until that block ends.

    A turn is stored as how many messages, ids and rows of routing it keeps of the turn before, and what follows those.
    """

    def __init__(
        self, folder: Path, writer: dict[str, Any], task: Any, group: Any, step: Any, phase: Any, model: Any
    ) -> None:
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
            "recorder": writer,
            "rewards": {},
            "turns": [],
        }
        self._state: Literal["new", "open", "ended"] = "new"
        self._messages, self._ids = _Messages(), _Ids()
        # What the last turn had of these. The routing begins at its first token.
        self._routing: np.ndarray = NO_ROUTING
        self._instructions: str | None = None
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
        top_logprobs: Any = None,
        sampling_mask: Any = None,
        routed_experts: Any = None,
        tools: Any = None,
        temperature: float | None = None,
        finish_reason: str | None = None,
    ) -> None:
        """Records one model call: all that was sent, and the reply as text, a message or a provider's response.

        Each array after `token_ids` has a value or a row for each of those tokens, and `top_logprobs` is a pair of
        ids and logprobs. `routed_experts` is tokens x layers x k, for the prompt too. What is given here wins over
        what a response holds. A call that is refused records nothing.
        """
        self._check_open()
        given = {
            "prompt_ids": prompt_ids,
            "token_ids": token_ids,
            "logprobs": logprobs,
            "trainer_logprobs": trainer_logprobs,
            "reference_logprobs": reference_logprobs,
            "entropies": entropies,
            "top_logprobs": top_logprobs,
            "sampling_mask": sampling_mask,
            "routed_experts": routed_experts,
            "tools": None if tools is None else arguments.tools(tools),
            "temperature": None if temperature is None else arguments.number("temperature", temperature),
            "finish_reason": None if finish_reason is None else arguments.word("finish_reason", finish_reason),
        }
        turn = without_nulls(_reply_fields(reply)) | without_nulls(given)
        prompt, instructions = turn.pop("prompt_ids", None), turn.pop("instructions", None) or None
        try:
            turn |= _sampled_arrays(turn)
            if prompt is not None:
                prompt, turn["kept_ids"], turn["new_prompt_ids"] = self._ids.compare(prompt)
            if "routed_experts" in turn:
                turn |= self._routing_fields(turn.pop("routed_experts"), turn, from_server=routed_experts is None)
        except BadRecord as error:
            raise UsageError(str(error)) from None
        turn["kept_messages"], turn["new_messages"] = self._messages.compare(messages, turn.get("kept_ids", 0))
        if instructions != self._instructions:
            turn["instructions"] = instructions
        if turn.get("tools") in (None, [], self._tools):
            turn.pop("tools", None)
        self._record["turns"].append(plain(turn, ("turn",)))
        self._remember(turn, messages, prompt)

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

    def _routing_fields(self, logged: Any, turn: dict[str, Any], from_server: bool) -> dict[str, Any]:
        """Returns the fields that store a turn's routing, without the rows that earlier turns hold."""
        routing = routing_array(from_tensor(logged))
        if routing.ndim == 4 and len(routing) == 1:
            routing = routing[0]
        if routing.ndim != 3 and not from_server:
            raise UsageError(f"`routed_experts` must have the shape tokens x layers x k, not {routing.shape}")
        if "kept_ids" not in turn or "token_ids" not in turn or routing.ndim != 3:
            return {"routed_experts": routing}
        tokens = turn["kept_ids"] + len(turn["new_prompt_ids"]) + len(turn["token_ids"])
        # The tokens that are stored on earlier replies, with their routing.
        earlier = len(self._ids) if turn["kept_ids"] == len(self._ids) else 0
        is_own = not from_server and len(routing) == tokens - earlier
        start = earlier if is_own else routing_start(routing, tokens)
        if not covers(routing, tokens - start) or start > earlier:
            if from_server:
                return {"routed_experts": routing}
            raise UsageError(
                f"`routed_experts` has {len(routing)} rows, but needs one for each of the {tokens} tokens of the "
                "prompt and the reply. The last may be missing."
            )
        if earlier:
            # The row before the new tokens is the one that the last turn lacked.
            first = max(start, earlier - 1)
            return {"routing_start": first, "new_routing": routing[first - start :]}
        kept = shared_rows(self._routing, routing)
        return {"routing_start": kept, "new_routing": routing[kept:]}

    def _remember(self, turn: dict[str, Any], messages: Any, prompt: Any) -> None:
        """Makes a recorded turn the one that the next is compared with."""
        self._instructions = turn.get("instructions", self._instructions)
        self._tools = turn.get("tools", self._tools)
        has_ids = prompt is not None and "token_ids" in turn
        self._messages.update(messages, turn, len(prompt) if has_ids else None)
        if has_ids:
            self._ids.update(prompt, turn["kept_ids"], turn["token_ids"])
        else:
            self._ids = _Ids()
        self._routing = continued_routing(self._routing, turn.get("routing_start", 0), turn.get("new_routing"))

    def _check_open(self) -> None:
        if self._state != "open":
            raise UsageError("this rollout is not open. Use it inside `with run.rollout(...) as rollout:`.")


class _Messages:
    """The messages of the last turn."""

    def __init__(self) -> None:
        # As they were recorded, as the program's own objects, and as those objects were at the time.
        self._recorded: list[Any] = []
        self._objects: list[Any] = []
        self._snapshots: list[Any] = []
        # For the turns that the last one went on from: the length of the prompt, in ids and in messages.
        self._prompts: list[tuple[int, int]] = []

    def compare(self, messages: Any, kept_ids: int) -> tuple[int, list[Any]]:
        """Returns how many of the messages repeat the last turn's, and a checked copy of the others."""
        kept = self._unchanged(messages, kept_ids) if type(messages) is list else 0
        new = arguments.messages(messages[kept:] if kept else messages)
        # Other objects may still say the same.
        same = shared_items(self._recorded[kept:], new)
        return kept + same, new[same:]

    def _unchanged(self, messages: list[Any], kept_ids: int) -> int:
        """Returns how many first messages are as they were.

        An edit in place shows in the ids of the prompt. So where those are kept, it is enough that the objects are.
        """
        vouched = next((count for length, count in reversed(self._prompts) if length <= kept_ids), 0)
        start = min(vouched, shared_items(self._objects, messages)) - _ALWAYS_COMPARED if vouched else 0
        if start <= 0:
            return shared_items(self._snapshots, messages)
        return start + shared_items(self._snapshots[start:], messages[start:])

    def update(self, messages: Any, turn: dict[str, Any], prompt_length: int | None) -> None:
        """Takes the messages of a recorded turn."""
        kept, new = turn["kept_messages"], turn["new_messages"]
        self._recorded[kept:] = new
        self._objects[kept:] = messages[kept:] if type(messages) is list else new
        self._snapshots[kept:] = map(snapshot, self._objects[kept:])
        if prompt_length is None:
            self._prompts.clear()
            return
        longest = turn["kept_ids"] + _REPLY_OPENING
        while self._prompts and (self._prompts[-1][0] > longest or self._prompts[-1][1] > kept):
            self._prompts.pop()
        self._prompts.append((prompt_length, len(self._recorded)))


class _Ids:
    """The prompt and completion of the last turn: a list if the program gives lists, and otherwise an array."""

    def __init__(self) -> None:
        self._known: list[int] | np.ndarray = []
        self._prompt_length = 0

    def __len__(self) -> int:
        return len(self._known)

    def compare(self, prompt: Any) -> tuple[Any, int, np.ndarray]:
        """Returns the prompt as a flat list or array, how many of its ids repeat, and a checked copy of the others."""
        if type(prompt) is list and prompt and type(prompt[0]) is int:
            known = self._known if isinstance(self._known, list) else self._known.tolist()
            kept = shared_items(known, prompt)
            return prompt, kept, _flat_array("prompt_ids", prompt[kept:])
        prompt = _flat_array("prompt_ids", prompt)
        kept = shared_rows(np.asarray(self._known), prompt)
        return prompt, kept, prompt[kept:]

    def update(self, prompt: Any, kept: int, token_ids: np.ndarray) -> None:
        """Takes the ids of a turn, of which `compare` gave `prompt` and `kept`."""
        if type(prompt) is not list:
            self._known = np.concatenate([prompt, token_ids])
        elif isinstance(self._known, list):
            # The program's own objects compare fastest, so they also replace the last completion.
            start = min(kept, self._prompt_length)
            self._known[start:] = prompt[start:] + token_ids.tolist()
        else:
            self._known = prompt + token_ids.tolist()
        self._prompt_length = len(prompt)


def _score(name: str, value: Any) -> float:
    """Returns one part of a reward. NaN stays, so that it makes the sum unknown and does not count as 0."""
    number = arguments.number(name, value)
    return math.nan if number is None else number


def _sampled_arrays(turn: dict[str, Any]) -> dict[str, Any]:
    """Returns checked copies of the turn's arrays that have a value or a row for each sampled token."""
    arrays: dict[str, Any] = {name: _flat_array(name, turn[name]) for name in _FLAT_ARRAYS if name in turn}
    lengths = {name: len(array) for name, array in arrays.items()}
    for name, read in _RAGGED_ARRAYS.items():
        if name in turn:
            ragged = read(_without_tensors(turn[name]))
            arrays[name], lengths[name] = ragged._asdict(), len(ragged.counts)
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"`{name}` has {length}" for name, length in lengths.items())
        raise UsageError(f"the arrays of a turn need one value for each sampled token, but {found}")
    return arrays


def _without_tensors(value: Any) -> Any:
    """Returns a tensor as an array, and does the same inside lists and tuples of rows."""
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        return list(map(_without_tensors, value))
    return from_tensor(value)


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
        "sampling_mask": choice.sampling_mask and choice.sampling_mask._asdict(),
        "routed_experts": choice.routing,
    }
    if choice.logprobs:
        fields["logprobs"] = logprob_values(choice.logprobs)
        if top := top_logprobs_in(choice.logprobs):
            fields["top_logprobs"] = top._asdict()
        else:
            fields["arrays"] = top_token_arrays(choice.logprobs) or None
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

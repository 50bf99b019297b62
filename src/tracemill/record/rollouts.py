"""One scored rollout of a training loop, gathered turn by turn and written as one msgpack map when it ends."""

import math
import time
import uuid
from pathlib import Path
from typing import Any, Self

import numpy as np

from tracemill.errors import UsageError, unknown_name
from tracemill.record import arguments
from tracemill.record.calls import as_json
from tracemill.record.episode_files import append_packed
from tracemill.record.packing import pack_plain, plain
from tracemill.record.turns import checked_messages, checked_turn

_PHASES = ("train", "eval")


class Rollout:
    """Made by `Recorder.rollout`, for one `with` block. Nothing is written until that block ends."""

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
        self._state = "new"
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
        """Record one model call: all that was sent, and the reply as text, a message or a provider's response.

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
        given = checked_messages(messages, self._given)
        turn = checked_turn(given, reply, arrays, temperature, finish_reason)
        if tools is not None and type(tools := as_json("tools", tools)) is not list:
            raise UsageError("`tools` must be the list of tool definitions that was sent")
        if tools and tools != self._tools:
            turn["tools"] = self._tools = tools
        sent, prompt, known = turn["messages"], turn.get("prompt_ids"), self._ids
        if self._messages and sent[: len(self._messages)] == self._messages:
            turn.update(messages=sent[len(self._messages) :], extends_messages=True)
        if prompt is not None and known is not None and np.array_equal(prompt[: len(known)], known):
            turn.update(prompt_ids=prompt[len(known) :], extends_ids=True)
        self._record["turns"].append(plain(turn, ("turn",)))
        self._given, self._messages = given, sent
        self._ids = np.concatenate([prompt, turn["token_ids"]]) if prompt is not None and "token_ids" in turn else None

    def reward(self, total: float | None = None, /, **parts: float | None) -> None:
        """The reward is the sum of all parts given. Giving a name again replaces its value, and None leaves it out."""
        self._check_open()
        given = parts if total is None else {"reward": total, **parts}
        self._record["rewards"] |= {
            name: None if value is None else _score(name, value) for name, value in given.items()
        }

    def __enter__(self) -> Self:
        if self._state != "new":
            raise UsageError("a rollout is recorded once. Call `rollout` again for the next one.")
        self._state, self._record["started_at"], self._clock = "open", time.time(), time.perf_counter()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._state, self._record["wall_seconds"] = "ended", time.perf_counter() - self._clock
        if error is not None:
            self._record["error"] = {"type": type(error).__name__, "message": str(error)}
        append_packed(self._folder, "rollouts", pack_plain(self._record))

    def _check_open(self) -> None:
        if self._state != "open":
            raise UsageError("this rollout is not open. Use it inside `with run.rollout(...) as rollout:`.")


def _score(name: str, value: Any) -> float:
    """NaN stays, so that it makes the sum unknown and does not count as 0."""
    number = arguments.number(name, value)
    return math.nan if number is None else number

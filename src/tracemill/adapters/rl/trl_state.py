"""What `trainer_state.json` says of the steps of a TRL run.

Each call of the trainer's `log` writes the latest rollouts over the file of its step. An evaluation logs after the
training step that it follows, so that step's file ends with evaluation rollouts, and may hold nothing else.
"""

from contextlib import suppress
from typing import Any, NamedTuple

from tracemill.adapters.rl.rollouts import number_in
from tracemill.errors import BadRecord
from tracemill.model.jsontext import finite, loads
from tracemill.reading import framing
from tracemill.reading.files import SourceFile
from tracemill.reading.listing import Listing

_NAME = "trainer_state.json"
_LIMIT = 256 << 20
# What a run that does not evaluate by steps saves as `eval_steps`.
_DEFAULT_INTERVAL = 500


class State(NamedTuple):
    # The step at which it was saved. It knows nothing of later ones.
    step: int
    # For each step with an evaluation, how many prompts that had. None if the entry does not say.
    evaluations: dict[int, int | None]
    # The steps between evaluations, if the run evaluates by steps.
    interval: int | None
    # The mean of each reward function at `step`, if no earlier step is averaged in.
    means: dict[str, float]


def state_files(run: str, listing: Listing) -> list[SourceFile]:
    """Returns the states of a run, the latest first: that of `save_state`, and those of its checkpoints."""
    saved = [file for file in listing.below(run) if file.name == _NAME and file.folder.rpartition("/")[0] == run]
    steps = {file.path: number_in(file.folder, "/checkpoint-#$") or 0 for file in saved}
    checkpoints = sorted((file for file in saved if steps[file.path]), key=lambda file: -steps[file.path])
    return [*filter(None, [listing.find(run, _NAME)]), *checkpoints]


def latest_state(files: list[SourceFile]) -> State | None:
    """Reads the state that reaches furthest. A run that was resumed has checkpoints beyond its first final state."""
    states: list[State] = []
    for file in files:
        with suppress(BadRecord, LookupError, TypeError, AttributeError):
            states.append(_state(loads(framing.document(file, _LIMIT).raw)))
        if len(states) == 2:
            break
    return max(states, key=lambda state: state.step, default=None)


def _state(logged: dict[str, Any]) -> State:
    history = [entry for entry in logged["log_history"] if type(entry.get("step")) is int]
    last = logged["global_step"] if type(logged.get("global_step")) is int else history[-1]["step"]
    evaluations: dict[int, int | None] = {}
    training = {}
    for entry in history:
        # The prefix is `eval`, `eval_NAME` for each of several datasets, or the caller's own.
        timed = [key.removesuffix("_runtime") for key in entry if key.endswith("_runtime") and key != "train_runtime"]
        if timed or any(key.startswith("eval_") for key in entry):
            prompts, before = _prompts(entry, min(timed, key=len, default="eval")), evaluations.get(entry["step"], 0)
            evaluations[entry["step"]] = None if prompts is None or before is None else before + prompts
        elif "train_runtime" not in entry:
            training[entry["step"]] = entry

    interval = int(finite(logged.get("eval_steps")) or 0)
    evaluates_by_steps = interval > 0 and (interval in evaluations or last < interval != _DEFAULT_INTERVAL)
    means = {
        key.removeprefix("rewards/").removesuffix("/mean"): mean
        for key, value in training.get(last, {}).items()
        if key.startswith("rewards/") and key.endswith("/mean") and (mean := finite(value)) is not None
    }
    is_alone = last == 1 or last - 1 in training
    return State(last, evaluations, interval if evaluates_by_steps else None, means if is_alone else {})


def _prompts(entry: dict[str, Any], prefix: str) -> int | None:
    seconds, rate = finite(entry.get(f"{prefix}_runtime")), finite(entry.get(f"{prefix}_samples_per_second"))
    if not seconds or not rate:
        return None
    # The rate is rounded to three decimals. Too high a count only holds out a little more.
    return round(seconds * (rate + 0.0005)) or None

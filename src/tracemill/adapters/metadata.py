"""Reads what a record says about its rollout, in any format: its task, its group, step and phase, and its reward."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Episode, Message, Phase
from tracemill.model.fields import expect
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps, dumps_or_none, finite
from tracemill.reading.held_out import logged_split

GROUPING_KEYS = frozenset(("group_id", "step", "global_step", "training_step", "phase"))
_PHASES: dict[str, Phase] = {
    "train": "train",
    "eval": "eval",
    "val": "eval",
    "validation": "eval",
    "evaluation": "eval",
    "test": "eval",
}


def task_column(data: Mapping[str, Any]) -> str:
    """Returns the `task` column for a task's data, in the shape that verifiers logs."""
    return dumps({"type": "Task", "data": data})


def opening_task(messages: Sequence[Message], data: Mapping[str, Any]) -> tuple[str, str]:
    """Returns `task_key` and `task` for a conversation whose log names no task.

    The key hashes all that comes before the first reply to a user, so a greeting does not end the opening.
    """
    opening, asked = [], None
    for message in messages:
        if message.sampled and asked is not None:
            break
        calls = [(call.name, call.arguments) for call in message.tool_calls or ()]
        opening.append((message.role, message.content or "", message.parts, calls))
        if message.role == "user":
            asked = message.content or ""
    return stable_id(opening), task_column({"prompt": asked, **data})


def text_opening_task(roles: Sequence[str], texts: Sequence[str], data: Mapping[str, Any]) -> tuple[str, str]:
    """Returns what `opening_task` would, where every message is only text and every reply is sampled."""
    opening, asked = [], None
    for at, role in enumerate(roles):
        if role == "assistant" and asked is not None:
            break
        opening.append((role, texts[at], None, ()))
        if role == "user":
            asked = texts[at]
    return stable_id(opening), task_column({"prompt": asked, **data})


class Grouping(NamedTuple):
    """The group, training step, phase and held-out split that a record names."""

    group: str | int | None = None
    step: int | None = None
    phase: Phase | None = None
    held_out: str | None = None

    def or_else(self, other: "Grouping") -> "Grouping":
        """Returns this grouping, with what it lacks taken from the other."""
        if self is NO_GROUPING:
            return other
        if other is NO_GROUPING:
            return self
        return Grouping(
            group=other.group if self.group is None else self.group,
            step=other.step if self.step is None else self.step,
            phase=self.phase or other.phase,
            held_out=self.held_out or other.held_out,
        )

    def apply(self, episode: Episode) -> None:
        """Sets what is known on an episode and its traces. Where no group is named, the sink derives one."""
        if self.step is not None:
            episode.step = self.step
        if type(self.group) is int and episode.step is not None:
            # A number counts the groups of one step, while a name is unique in the run.
            episode.group_id = stable_id(episode.run_id, self.group, episode.step)
        elif self.group is not None:
            episode.group_id = stable_id(episode.run_id, self.group)
        for trace in episode.traces:
            trace.phase = self.phase or trace.phase
            trace.held_out = self.held_out or trace.held_out


NO_GROUPING = Grouping()


def grouping_in(*holders: Any) -> Grouping:
    """Returns the grouping in a record and the objects that hold its metadata. The first to name a value decides."""
    found = {
        key: holder[key]
        for holder in reversed(holders)
        if type(holder) is dict and not GROUPING_KEYS.isdisjoint(holder)
        for key in GROUPING_KEYS
        if holder.get(key) not in (None, "")
    }
    held_out = logged_split(*holders)
    if not found and not held_out:
        return NO_GROUPING
    step = _whole_number(found.get("global_step", found.get("training_step", found.get("step"))))
    group = found.get("group_id")
    if group is not None and type(group) is not str:
        number = _whole_number(group)
        group = stable_id(group) if number is None else number
    return Grouping(group, step, phase_of(found.get("phase")), held_out)


def phase_of(logged: Any) -> Phase | None:
    """Returns the phase that a word such as `val` or `test` stands for."""
    return _PHASES.get(logged) if type(logged) is str else None


def _whole_number(logged: Any) -> int | None:
    number = logged if type(logged) is int else finite(logged)
    if number is None or abs(number) >= 2**63 or number != int(number):
        return None
    return int(number)


def weighted_rewards(logged: Any) -> tuple[float | None, str | None]:
    """Returns the `reward` and `rewards` columns for `{name: {score, weight} | number | null}`."""
    reward, entries = weighted_entries(logged)
    return reward, dumps_or_none(entries)


def weighted_entries(logged: Any) -> tuple[float | None, dict[str, Any]]:
    """Returns the weighted sum, and the entries in their stored shape. A NaN or infinite score leaves no sum."""
    entries, terms = {}, []
    for name, entry in expect(logged, dict, "`rewards`").items():
        if entry is not None and type(entry) is not dict:
            entry = {"score": entry, "weight": 1.0}
        entries[name] = entry
        if entry is not None and entry.get("score") is not None:
            score = _reward_number(entry["score"], name)
            weight = entry.get("weight")
            terms.append(score if weight is None else score * _reward_number(weight, name))
    return finite(sum(terms)) if terms else None, entries


def main_name(names: Collection[str]) -> str | None:
    """Returns which of some scores without weights is the reward: the one named `reward`, or the only one.

    Of several others none is, since for some scores, such as toxicity, high is bad.
    """
    if "reward" in names:
        return "reward"
    return next(iter(names)) if len(names) == 1 else None


def main_reward(scores: Mapping[str, float | None], main: str | None = None) -> tuple[float | None, str | None]:
    """Returns `reward` and `rewards` for scores without weights. The main one gets weight 1 and the others 0.

    `main` is given where the format says which that is. Otherwise `main_name` decides.
    """
    main = main or main_name(scores)
    entries = {
        name: None if score is None else {"score": score, "weight": float(name == main)}
        for name, score in scores.items()
    }
    return None if main is None else finite(scores[main]), dumps_or_none(entries)


def _reward_number(value: Any, name: str) -> float:
    if isinstance(value, (float, int)):
        return float(value)
    if value in ("NaN", "Infinity", "-Infinity"):
        return math.nan
    raise BadRecord(f"reward {name!r:.60} holds {value!r:.40}, which is not a number")

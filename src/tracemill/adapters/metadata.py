"""The group, training step, phase and held-out split that a record names, in any format."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from tracemill.adapters.records import expect
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Episode, Message, Phase
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps, dumps_or_none, finite
from tracemill.reading.held_out import logged_split


def opening_task(messages: Sequence[Message], data: Mapping[str, Any]) -> tuple[str, str]:
    """`task_key` and `task`, from all before the first reply to a user. A greeting does not end the opening."""
    opening, asked = [], None
    for message in messages:
        if message.sampled and asked is not None:
            break
        calls = [(call.name, call.arguments) for call in message.tool_calls or ()]
        opening.append((message.role, message.content or "", message.parts, calls))
        if message.role == "user":
            asked = message.content or ""
    return _task(opening, asked, data)


def text_opening_task(roles: Sequence[str], texts: Sequence[str], data: Mapping[str, Any]) -> tuple[str, str]:
    """The same, where every message is only text and every reply is sampled."""
    opening, asked = [], None
    for at, role in enumerate(roles):
        if role == "assistant" and asked is not None:
            break
        opening.append((role, texts[at], None, ()))
        if role == "user":
            asked = texts[at]
    return _task(opening, asked, data)


def _task(opening: list[Any], asked: str | None, data: Mapping[str, Any]) -> tuple[str, str]:
    return stable_id(opening), dumps({"type": "Task", "data": {"prompt": asked, **data}})


GROUPING_KEYS = frozenset(("group_id", "step", "global_step", "training_step", "phase"))
_PHASES: dict[str, Phase] = {
    "train": "train",
    "eval": "eval",
    "val": "eval",
    "validation": "eval",
    "evaluation": "eval",
    "test": "eval",
}


class Grouping(NamedTuple):
    group: str | int | None = None
    step: int | None = None
    phase: Phase | None = None
    held_out: str | None = None

    def or_else(self, other: "Grouping") -> "Grouping":
        if self is NO_GROUPING or other is NO_GROUPING:
            return other if self is NO_GROUPING else self
        group, step = other.group if self.group is None else self.group, other.step if self.step is None else self.step
        return Grouping(group, step, self.phase or other.phase, self.held_out or other.held_out)

    def apply(self, episode: Episode) -> None:
        """Where the record names no group, the sink derives one from the task, the step and the phase."""
        if self.step is not None:
            episode.step = self.step
        if self.group is not None:
            # A number counts the groups of one step, while a name is the run's.
            within = [episode.step] if type(self.group) is int and episode.step is not None else []
            episode.group_id = stable_id(episode.run_id, self.group, *within)
        for trace in episode.traces:
            trace.phase, trace.held_out = self.phase or trace.phase, self.held_out or trace.held_out


NO_GROUPING = Grouping()


def grouping_in(*holders: Any) -> Grouping:
    """From a record and the objects that hold its metadata. The first to name a value decides."""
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
    step = _whole(found.get("global_step", found.get("training_step", found.get("step"))))
    group = found.get("group_id")
    if type(group) not in (str, type(None)):
        group = stable_id(group) if _whole(group) is None else _whole(group)
    return Grouping(group, step, phase_of(found.get("phase")), held_out)


def phase_of(logged: Any) -> Phase | None:
    return _PHASES.get(logged) if type(logged) is str else None


def _whole(logged: Any) -> int | None:
    number = logged if type(logged) is int else finite(logged)
    return int(number) if number is not None and abs(number) < 2**63 and number == int(number) else None


def weighted_rewards(logged: Any) -> tuple[float | None, str | None]:
    """From `{name: {score, weight} | number | null}`: the weighted sum, and the entries in their stored shape.

    A score that is NaN or infinite leaves the sum unknown.
    """
    reward, entries = weighted_entries(logged)
    return reward, dumps_or_none(entries)


def weighted_entries(logged: Any) -> tuple[float | None, dict[str, Any]]:
    entries, terms = {}, []
    for name, entry in expect(logged, dict, "`rewards`").items():
        if entry is not None and type(entry) is not dict:
            entry = {"score": entry, "weight": 1.0}
        entries[name] = entry
        if entry is not None and entry.get("score") is not None:
            weight = entry.get("weight")
            terms.append(_number(entry["score"], name) * (1.0 if weight is None else _number(weight, name)))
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


def _number(value: Any, name: str) -> float:
    if isinstance(value, (float, int)):
        return float(value)
    if value in ("NaN", "Infinity", "-Infinity"):
        return math.nan
    raise BadRecord(f"reward {name!r:.60} holds {value!r:.40}, which is not a number")

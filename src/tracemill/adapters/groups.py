"""The group, training step, phase and held-out split that a record names, in any format."""

from typing import Any, NamedTuple

from tracemill.folder.schema.tables import Episode, Phase
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import finite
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

"""What was decided about each trace by looking at all traces. A shard's views need nothing else from outside it."""

from typing import Any, NamedTuple

import msgspec

# In place of a reason: the trace is the worse side of a pair, and is counted with the better one.
COUNTED_WITH_CHOSEN = "counted with the chosen side"
DUPLICATE = "--dedup"


class TraceSelection(NamedTuple):
    advantage: float | None = None
    desirable: bool | None = None
    rejected_shard: int | None = None
    rejected_row: int | None = None
    task_reward: float | None = None
    task_rollouts: int | None = None
    copy_of: str | None = None


class Plan(msgspec.Struct):
    """For one shard. Each list has one value for each trace."""

    splits: list[str]
    # By view, why the trace is left out of it, or None.
    reasons: dict[str, list[str | None]]
    # The fields of `TraceSelection` that are set for any trace.
    fields: dict[str, list[Any]]

    def column(self, name: str) -> list[Any]:
        return self.fields.get(name) or [None] * len(self.splits)

    def selection(self, row: int) -> TraceSelection:
        return TraceSelection(**{name: values[row] for name, values in self.fields.items()})


decode_plan = msgspec.msgpack.Decoder(Plan).decode

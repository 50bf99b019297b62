"""What was decided about a trace by looking at all traces. A shard's views need nothing else from outside it."""

import msgspec

# In place of a reason: the trace is the worse side of a pair, and is counted with the better one.
COUNTED_WITH_CHOSEN = "counted with the chosen side"
DUPLICATE = "--dedup"


class TraceSelection(msgspec.Struct, array_like=True, gc=False):
    split: str
    # For each view in order, why the trace is left out of it, or None.
    reasons: list[str | None]
    advantage: float | None
    desirable: bool | None
    rejected_shard: int | None
    rejected_row: int | None
    task_reward: float | None
    task_rollouts: int | None
    copy_of: str | None


decode_selections = msgspec.msgpack.Decoder(list[TraceSelection]).decode

"""Episodes that are one chain of ordinary text messages. The sink takes many at once, with no row for any message."""

from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.adapters.kit.incomplete import may_hold_placeholder
from tracemill.adapters.kit.outcomes import may_interrupt_or_submit
from tracemill.schema.columns import Row, schema_of
from tracemill.schema.ids import stable_id
from tracemill.schema.tables import Episode, Message, Trace
from tracemill.schema.working import Placement

_OF_EPISODE = ("run_id", "episode_id", "group_id", "task_key", "task", "path", "line")


class TextChat(msgspec.Struct, gc=False):
    """An episode and its one trace. Every assistant message is sampled, and `is_ordinary` holds."""

    episode_id: str
    line: int
    logged_id: str | None
    model: str | None
    task_key: str
    task: str
    reward: float | None
    rewards: str | None
    extra: str | None
    roles: Sequence[str]
    texts: Sequence[str]


def is_ordinary(roles: Sequence[str], texts: Sequence[str]) -> bool:
    """Whether `complete` would find nothing to note in these messages. Raises `TypeError` if a text is none."""
    if not all(texts) or any(map(str.isspace, texts)):
        return False
    asked = "\n".join([text for role, text in zip(roles, texts, strict=True) if role == "user"])
    said = "\n".join(texts)
    last_reply = texts[-1] if roles[-1] == "assistant" else said
    return not (may_hold_placeholder(said, asked) or may_interrupt_or_submit(asked, last_reply))


def tables_of(chats: Sequence[TextChat], first_row: int, **shared: str) -> dict[str, pa.Table]:
    """`shared` has the columns that all have in common: `run_id`, `path`, `format` and `source`."""
    columns: dict[str, Any] = dict(
        zip(TextChat.__struct_fields__, zip(*map(msgspec.structs.astuple, chats), strict=True), strict=True)
    )
    roles, texts = columns.pop("roles"), columns.pop("texts")
    count, sizes = len(chats), np.fromiter(map(len, roles), np.int64, len(chats))
    starts, trace_of = np.cumsum(sizes) - sizes, np.repeat(np.arange(count), sizes)
    nodes = np.arange(len(trace_of)) - starts[trace_of]
    role = pa.array(list(chain.from_iterable(roles)), pa.string())
    sampled = pc.equal(role, "assistant")
    ids = pa.array(columns["episode_id"], pa.string())
    messages = {
        "trace_id": ids.take(trace_of),
        "node": nodes,
        "parent": pa.array(nodes - 1, mask=nodes == 0),
        "role": role,
        "content": list(chain.from_iterable(texts)),
        "sampled": sampled,
    }
    columns |= shared | {
        "episode_id": ids,
        "trace_id": ids,
        "group_id": [stable_id(shared["run_id"], key) for key in columns["task_key"]],
        "nodes": sizes,
        "replies": np.add.reduceat(sampled.to_numpy(zero_copy_only=False), starts, dtype=np.int32),
    }
    traces = _table(Trace, count, columns)
    none = np.zeros(count, np.int64)
    placements = dict.fromkeys(("first_call", "calls", "first_timing", "timings"), none) | {
        "episode_row": first_row + np.arange(count),
        "richness": (sizes << 32) + traces["reward"].is_valid().to_numpy(),
        "replaceable": False,
    }
    return {
        "episodes": _table(Episode, count, {name: traces[name].chunk(0) for name in _OF_EPISODE}),
        "traces": traces,
        "messages": _table(Message, len(nodes), messages),
        "placements": _table(Placement, count, placements),
    }


def _table(row_type: type[Row], count: int, columns: dict[str, Any]) -> pa.Table:
    """A column is given whole, or as one value for all rows, or else has its default."""
    schema = schema_of(row_type)
    values = _defaults(row_type) | columns
    return pa.Table.from_arrays([_column(values[field.name], count, field.type) for field in schema], schema=schema)


@cache
def _defaults(row_type: type[Row]) -> dict[str, Any]:
    return {field.name: field.default for field in msgspec.structs.fields(row_type)}


def _column(value: Any, count: int, kind: pa.DataType) -> pa.Array:
    if value is None:
        return pa.nulls(count, kind)
    if isinstance(value, str | int):
        return pa.repeat(pa.scalar(value, kind), count)
    return value.cast(kind) if isinstance(value, pa.Array) else pa.array(value, kind)

"""Rewrite the files of a shard that depend on other shards. Files that need no change are left alone."""

from collections.abc import Callable, Iterable
from itertools import accumulate

import msgspec
import numpy as np
import pyarrow as pa

from tracemill.folder import shards
from tracemill.folder.parquet import ParquetFile
from tracemill.folder.schema.columns import schema_of
from tracemill.folder.shards import ROW_TYPES, Shard
from tracemill.model.jsontext import dumps_or_none, loads
from tracemill.pipeline.transforms.annotate import (
    Annotations,
    annotate_messages,
    annotate_traces,
    load_annotations,
    with_columns,
)
from tracemill.storage.blobs import Blob, BlobStore


class Amendment(msgspec.Struct):
    """Rows are numbered as in the shard before any change."""

    repeated_runs: list[int] = []
    repeated_episodes: list[int] = []
    repeated_traces: list[int] = []
    repeated_events: list[int] = []
    repeated_ideas: list[int] = []
    # Only those of a run. A trace takes its own along.
    repeated_timings: list[int] = []
    annotations: list[Blob] = []
    # For a trace's row: the name of the score that becomes its reward, and its value. With no name, it has none.
    rewards: list[tuple[int, str | None, float | None]] = []


def amend(store: BlobStore, shard: Shard, amendment: Amendment) -> tuple[Shard, int]:
    """The new shard, and the number of annotated streams that fit no branch."""
    gone = {"runs": amendment.repeated_runs, "episodes": amendment.repeated_episodes}
    gone |= _rows_of_traces(shard, amendment.repeated_traces)
    gone |= {"events": amendment.repeated_events, "ideas": amendment.repeated_ideas}
    gone["timings"] = gone.get("timings", []) + amendment.repeated_timings
    annotations: Annotations = {}
    if amendment.annotations:
        trace_ids = shards.read(shard, "traces", ["trace_id"])["trace_id"].to_pylist()
        annotations = load_annotations(amendment.annotations, trace_ids)
    misfits = 0

    def change_traces(traces: pa.Table) -> pa.Table:
        return annotate_traces(_with_rewards(traces, amendment.rewards), annotations)

    def change_messages(messages: pa.Table) -> pa.Table:
        nonlocal misfits
        messages, count = annotate_messages(messages, annotations)
        misfits += count
        return messages

    changes: dict[str, Callable[[pa.Table], pa.Table]] = {}
    if annotations or amendment.rewards:
        changes["traces"] = change_traces
    if any(each["streams"] for found in annotations.values() for each in found):
        changes["messages"] = change_messages
    amended = {}
    for table, blob in shard.items():
        if not gone.get(table) and table not in changes:
            amended[table] = blob
        elif len(gone.get(table, ())) < (blob.rows or 0):
            keep = np.ones(blob.rows or 0, bool)
            keep[gone.get(table, [])] = False
            file = ParquetFile(store, schema_of(ROW_TYPES[table]))
            for part in _parts(shard, table):
                changed = changes[table](part) if table in changes else part
                file.write(changed.filter(keep[: part.num_rows]))
                keep = keep[part.num_rows :]
            amended[table] = file.finish()
    return amended, misfits


def _parts(shard: Shard, table: str) -> Iterable[pa.Table]:
    """Returns all of `traces` at once, and other tables by row groups that end where a trace does."""
    if table == "traces":
        return [shards.read(shard, table)]
    return shards.whole_trees(shard) if table == "messages" else shards.row_groups(shard[table])


def _rows_of_traces(shard: Shard, traces: list[int]) -> dict[str, list[int]]:
    if not traces:
        return {}
    starts = [0, *accumulate(shards.read(shard, "traces", ["nodes"])["nodes"].to_pylist())]
    placements = shards.read(shard, "placements").take(traces).to_pylist()
    return {
        "traces": traces,
        "messages": [row for trace in traces for row in range(starts[trace], starts[trace + 1])],
        "calls": [at["first_call"] + n for at in placements for n in range(at["calls"])],
        "timings": [at["first_timing"] + n for at in placements for n in range(at["timings"])],
    }


def _with_rewards(traces: pa.Table, rewards: list[tuple[int, str | None, float | None]]) -> pa.Table:
    """The other scores stay, with weight 0, so that `reward` is still their weighted sum."""
    totals, entries = traces["reward"].to_pylist(), traces["rewards"].to_pylist()
    for row, name, reward in rewards:
        logged = {key: entry and entry | {"weight": 0.0} for key, entry in loads(entries[row] or "{}").items()}
        totals[row] = reward
        if name is not None:
            logged[name] = None if reward is None else {"score": reward, "weight": 1.0}
        entries[row] = dumps_or_none(logged)
    return with_columns(traces, reward=totals, rewards=entries)

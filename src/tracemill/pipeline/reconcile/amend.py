"""Rewrites the files of one shard: drops its repeated rows, and applies annotations, rewards and new ids."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.engine.tasks import Result
from tracemill.folder import shards
from tracemill.folder.parquet import ParquetFile
from tracemill.folder.schema.arrow import to_column
from tracemill.folder.schema.columns import schema_of
from tracemill.folder.shards import ROW_TYPES, Shard
from tracemill.folder.trees import NumberLists, leaves, path_to
from tracemill.model.arrays import named
from tracemill.model.jsontext import dumps, dumps_or_none, finite, loads
from tracemill.storage.blobs import Blob, BlobStore

# The rows of the table `annotations`, by their trace.
_Annotations = Mapping[str, Sequence[dict[str, Any]]]


class Amendment(msgspec.Struct):
    """The changes to one shard. Rows are numbered as they are before any change."""

    # By table, the rows that another copy replaces. A trace takes its messages, calls and timings along.
    repeats: dict[str, list[int]] = {}
    # The files that hold annotations of its traces.
    annotations: list[Blob] = []
    # For a trace's row: the name of the score that becomes its reward, and its value. With no name, it has none.
    rewards: list[tuple[int, str | None, float | None]] = []
    # By `run_id`, new values for its row of `runs`.
    runs: dict[str, dict[str, Any]] = {}
    # By table, the new `run_id` for each old one.
    run_ids: dict[str, dict[str, str]] = {}
    # The new `group_id` of each episode.
    group_ids: dict[str, str] = {}


def amend_task(store: BlobStore, shard: Shard, amendment: Amendment) -> Result:
    """Returns the new shard, and the number of annotated streams that fit no branch. Unchanged files are reused."""
    gone = dict(amendment.repeats)
    for table, rows in _rows_of_traces(shard, gone.get("traces", [])).items():
        gone[table] = gone.get(table, []) + rows
    annotations: _Annotations = {}
    if amendment.annotations:
        trace_ids = shards.read(shard, "traces", ["trace_id"])["trace_id"].to_pylist()
        annotations = _load_annotations(amendment.annotations, trace_ids)
    misfits = 0

    def change_traces(traces: pa.Table) -> pa.Table:
        return _annotate_traces(_with_rewards(traces, amendment.rewards), annotations)

    def change_messages(messages: pa.Table) -> pa.Table:
        nonlocal misfits
        messages, count = _annotate_messages(messages, annotations)
        misfits += count
        return messages

    changes = _id_changes(amendment)
    if annotations or amendment.rewards:
        changes["traces"].append(change_traces)
    if any(each["streams"] for found in annotations.values() for each in found):
        changes["messages"].append(change_messages)
    amended = {}
    for table, blob in shard.items():
        if not gone.get(table) and table not in changes:
            amended[table] = blob
        elif len(gone.get(table, ())) < (blob.rows or 0):
            keep = np.ones(blob.rows or 0, bool)
            keep[gone.get(table, [])] = False
            file = ParquetFile(store, schema_of(ROW_TYPES[table]))
            for part in _parts(shard, table):
                for change in changes.get(table, ()):
                    part = change(part)
                file.write(part.filter(keep[: part.num_rows]))
                keep = keep[part.num_rows :]
            amended[table] = file.finish()
    return Result(amended, misfits)


def _id_changes(amendment: Amendment) -> dict[str, list[Callable[[pa.Table], pa.Table]]]:
    """Returns, by table, the functions that give its rows their new runs and groups."""

    def change_runs(runs: pa.Table) -> pa.Table:
        rows = [run | amendment.runs.get(run["run_id"], {}) for run in runs.to_pylist()]
        return pa.Table.from_pylist(rows, runs.schema)

    changes: dict[str, list[Callable[[pa.Table], pa.Table]]] = defaultdict(list)
    if amendment.runs:
        changes["runs"].append(change_runs)
    for table, run_ids in amendment.run_ids.items():
        changes[table].append(partial(_with_new_values, "run_id", "run_id", run_ids))
    for table in ("episodes", "traces") if amendment.group_ids else ():
        changes[table].append(partial(_with_new_values, "group_id", "episode_id", amendment.group_ids))
    return changes


def _with_new_values(column: str, key: str, values: Mapping[str, str], rows: pa.Table) -> pa.Table:
    """Sets a column of the rows whose `key` is in `values`."""
    found = pc.take(pa.array(list(values.values())), pc.index_in(rows[key], pa.array(list(values))))
    at = rows.schema.get_field_index(column)
    return rows.set_column(at, rows.field(at), pc.coalesce(found, rows[column]))


def _parts(shard: Shard, table: str) -> Iterable[pa.Table]:
    """Returns all of `traces` at once, and other tables by row groups that end where a trace does."""
    if table == "traces":
        return [shards.read(shard, table)]
    return shards.whole_trees(shard) if table == "messages" else shards.row_groups(shard[table])


def _rows_of_traces(shard: Shard, traces: list[int]) -> dict[str, list[int]]:
    """Returns the numbers of the messages, calls and timings that belong to these traces."""
    if not traces:
        return {}
    starts = [0, *accumulate(shards.read(shard, "traces", ["nodes"])["nodes"].to_pylist())]
    placements = shards.read(shard, "placements").take(traces).to_pylist()
    return {
        "messages": [row for trace in traces for row in range(starts[trace], starts[trace + 1])],
        "calls": [at["first_call"] + n for at in placements for n in range(at["calls"])],
        "timings": [at["first_timing"] + n for at in placements for n in range(at["timings"])],
    }


def _with_rewards(traces: pa.Table, rewards: list[tuple[int, str | None, float | None]]) -> pa.Table:
    """Sets these rewards. The other scores stay with weight 0, so that `reward` is still the weighted sum."""
    totals, entries = traces["reward"].to_pylist(), traces["rewards"].to_pylist()
    for row, name, reward in rewards:
        logged = {key: entry and entry | {"weight": 0.0} for key, entry in loads(entries[row] or "{}").items()}
        totals[row] = reward
        if name is not None:
            logged[name] = None if reward is None else {"score": reward, "weight": 1.0}
        entries[row] = dumps_or_none(logged)
    return with_columns(traces, reward=totals, rewards=entries)


def _load_annotations(files: Iterable[Blob], trace_ids: Collection[str]) -> _Annotations:
    """Returns the annotations of these traces."""
    found, wanted = defaultdict(list), pa.array(list(trace_ids), pa.string())
    for file in files:
        for table in shards.row_groups(file):
            for annotation in table.filter(pc.is_in(table["trace_id"], wanted)).to_pylist():
                found[annotation["trace_id"]].append(annotation)
    return dict(found)


def _annotate_traces(traces: pa.Table, annotations: _Annotations) -> pa.Table:
    """Merges each annotation's `info` into its trace's `extra`, and takes the advantage from it."""
    extras, advantages = traces["extra"].to_pylist(), traces["advantage"].to_pylist()
    for row, trace_id in enumerate(traces["trace_id"].to_pylist()):
        for info in (loads(each["info"]) for each in annotations.get(trace_id, ()) if each["info"]):
            extra = loads(extras[row] or "{}")
            extras[row] = dumps(_merged(extra, {"info": info}))
            advantages[row] = finite(info["advantage"]) if "advantage" in info else advantages[row]
    return with_columns(traces, extra=extras, advantage=advantages)


def _annotate_messages(messages: pa.Table, annotations: _Annotations) -> tuple[pa.Table, int]:
    """Spreads each annotated stream of numbers over the sampled tokens of its branch.

    `messages` holds whole traces. Also returns the number of streams that fit no branch and were not applied.
    """
    messages = messages.combine_chunks()
    masks, recorded = (NumberLists(messages[name].chunk(0)) for name in ("mask", "advantages"))
    advantages = [recorded.at(row) if recorded.length(row) else None for row in range(messages.num_rows)]
    arrays = [{entry["name"]: tuple(entry.values()) for entry in row or ()} for row in messages["arrays"].to_pylist()]
    parents, trace_ids = messages["parent"].to_pylist(), messages["trace_id"].to_pylist()
    starts = [*np.flatnonzero(messages["node"].to_numpy() == 0).tolist(), messages.num_rows]
    misfits = 0
    for first, end in pairwise(starts):
        ends = leaves(parents[first:end])
        for annotation in annotations.get(trace_ids[first], ()):
            # A shared node takes its values from the first branch that has them, which is the one that trained it.
            done = set()
            for stream in annotation["streams"]:
                number, _, name = stream["name"].partition("/")
                values = np.frombuffer(stream["data"], np.float32)
                leaf = ends[int(number)] if int(number) < len(ends) else None
                rows = [first + node for node in path_to(parents[first:end], leaf)]
                # The trainer cuts a long sample, and then only the nodes that it saw whole take values.
                bounds = list(accumulate(map(masks.length, rows)))
                covered = rows[: bisect_right(bounds, len(values))]
                if not rows or len(values) > bounds[-1] or not any(masks.at(row).any() for row in covered):
                    if not rows or len(values) != bounds[-1]:
                        misfits += 1
                    continue
                for row in covered:
                    length = masks.length(row)
                    own = values[:length][masks.at(row)]
                    values = values[length:]
                    if (row, name) in done or np.isnan(own).all():
                        continue
                    done.add((row, name))
                    if name == "advantages":
                        advantages[row] = own
                    else:
                        arrays[row][name] = named(name, own)
    return with_columns(messages, advantages=advantages, arrays=[list(row.values()) or None for row in arrays]), misfits


def _merged(old: Any, new: Any) -> Any:
    """Merges two JSON values. Where they are not both objects, the new one wins."""
    if type(old) is not dict or type(new) is not dict:
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def with_columns(table: pa.Table, **columns: Sequence[Any]) -> pa.Table:
    """Returns the table with these values in place of its columns of the same names."""
    for name, values in columns.items():
        field = table.schema.field(name)
        table = table.set_column(table.schema.get_field_index(name), field, to_column(values, field.type))
    return table

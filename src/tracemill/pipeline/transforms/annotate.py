"""Fold later annotations into the traces and messages that they are about."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.folder import shards
from tracemill.folder.schema.arrays import named
from tracemill.folder.schema.arrow import to_column
from tracemill.folder.trees import NumberLists, leaves, path_to
from tracemill.model.jsontext import dumps, finite, loads
from tracemill.storage.blobs import Blob

Annotations = Mapping[str, Sequence[dict[str, Any]]]


def load_annotations(files: Iterable[Blob], trace_ids: Collection[str]) -> Annotations:
    found, wanted = defaultdict(list), pa.array(list(trace_ids), pa.string())
    for file in files:
        for table in shards.row_groups(file):
            for annotation in table.filter(pc.is_in(table["trace_id"], wanted)).to_pylist():
                found[annotation["trace_id"]].append(annotation)
    return dict(found)


def annotate_traces(traces: pa.Table, annotations: Annotations) -> pa.Table:
    extras, advantages = traces["extra"].to_pylist(), traces["advantage"].to_pylist()
    for row, trace_id in enumerate(traces["trace_id"].to_pylist()):
        for info in (loads(each["info"]) for each in annotations.get(trace_id, ()) if each["info"]):
            extra = loads(extras[row] or "{}")
            extras[row] = dumps(_merged(extra, {"info": info}))
            advantages[row] = finite(info["advantage"]) if "advantage" in info else advantages[row]
    return with_columns(traces, extra=extras, advantage=advantages)


def annotate_messages(messages: pa.Table, annotations: Annotations) -> tuple[pa.Table, int]:
    """`messages` holds whole traces. Also gives the number of streams that fit no branch and were not applied."""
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
                    misfits += not rows or len(values) != bounds[-1]
                    continue
                for row in covered:
                    own, values = values[: masks.length(row)][masks.at(row)], values[masks.length(row) :]
                    if (row, name) in done or np.isnan(own).all():
                        continue
                    done.add((row, name))
                    if name == "advantages":
                        advantages[row] = own
                    else:
                        arrays[row][name] = named(name, own)
    return with_columns(messages, advantages=advantages, arrays=[list(row.values()) or None for row in arrays]), misfits


def with_columns(table: pa.Table, **columns: Sequence[Any]) -> pa.Table:
    for name, values in columns.items():
        field = table.schema.field(name)
        table = table.set_column(table.schema.get_field_index(name), field, to_column(values, field.type))
    return table


def _merged(old: Any, new: Any) -> Any:
    if type(old) is not dict or type(new) is not dict:
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}

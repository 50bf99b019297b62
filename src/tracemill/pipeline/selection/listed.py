"""`--exclude`: the traces that a user lists."""

import re
from collections.abc import Mapping, Sequence

import polars as pl
from polars import col

from tracemill.errors import BadRecord
from tracemill.folder.frames import gather
from tracemill.folder.shards import Shard
from tracemill.model.jsontext import loads
from tracemill.pipeline.selection.filters import exclude
from tracemill.reading.side_files import SideFile

_IDS = ("content_id", "trace_id")
_SHOWN = 5


def read_ids(locations: Sequence[str]) -> list[str]:
    """A line may also be as `tracemill list` prints it: an object, or an id and then tabs. `#` starts a comment."""
    ids = []
    for file in (SideFile(location, "--exclude") for location in locations):
        for number, line in enumerate(map(str.strip, file.lines()), 1):
            if line.startswith("{"):
                try:
                    ids.append(str(next(filter(None, map(loads(line).get, _IDS)))))
                except (BadRecord, StopIteration):
                    raise file.bad(number, "not an id, nor an object with a trace_id or content_id") from None
            elif (text := re.split("^#| #|\t", line)[0].strip(" \"',")) not in ("", *_IDS):
                ids.append(text)
    return list(dict.fromkeys(ids))


def exclude_listed(traces: pl.DataFrame, shards: Mapping[int, Shard], ids: list[str]) -> tuple[pl.DataFrame, list[str]]:
    """The traces, marked, and a warning if some ids match none."""
    known, listed = gather(shards, "traces", _IDS), pl.Series(ids, dtype=pl.String)
    is_listed = known.select(pl.any_horizontal(col(*_IDS).is_in(listed.implode()))).to_series()
    idle = listed.filter(~listed.is_in(pl.concat([known.filter(is_listed)[name] for name in _IDS]).implode()))
    shown = ", ".join(f"{text:.80}" for text in idle.head(_SHOWN)) + (", and more" if len(idle) > _SHOWN else "")
    warnings = [f"{len(idle)} of the {len(ids)} ids in --exclude match no trace: {shown}"] if len(idle) else []
    return exclude(traces, is_listed, "--exclude"), warnings

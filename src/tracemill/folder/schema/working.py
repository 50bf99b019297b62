"""Rows that only pass between the stages of a build and are never published."""

from typing import Annotated as Column

from tracemill.folder.schema.columns import BOOL, FLOAT, INT64, NAMED_ARRAYS, TEXT
from tracemill.model.columns import NamedArray, Row, Tally


class Attempt(Row, kw_only=True):
    """The start or the end of an executor's work on an idea."""

    run_id: Column[str, TEXT, "The run."]
    node_id: Column[str, TEXT, "The idea."]
    started: Column[bool, BOOL, "A start, not an end."]
    tokens: Column[Tally | None, INT64, "Tokens spent."] = None
    wall_seconds: Column[float | None, FLOAT, "Time spent."] = None


class Placement(Row, kw_only=True):
    """Where the rows of one trace lie in its shard, so that a repeated trace can be taken out."""

    episode_row: Column[int, INT64, "Its episode's row."]
    first_call: Column[int, INT64, "Its first row in calls."]
    calls: Column[int, INT64, "Its rows in calls."]
    first_timing: Column[int, INT64, "Its first row in timings."]
    timings: Column[int, INT64, "Its rows in timings."]
    richness: Column[int, INT64, "How much it records; the richest copy stays."]
    replaceable: Column[bool, BOOL, "Whether a later record of its episode supersedes it."]


class Annotation(Row, kw_only=True):
    """Facts logged about a trace after the trace itself."""

    trace_id: Column[str, TEXT, "The trace."]
    info: Column[str | None, TEXT, "JSON: merged into the trace's info."] = None
    streams: Column[list[NamedArray], NAMED_ARRAYS, "Float32 arrays as long as a branch, named `branch/stream`."]
    path: Column[str, TEXT, "The source file."]


WORKING: dict[str, type[Row]] = {"placements": Placement, "annotations": Annotation}

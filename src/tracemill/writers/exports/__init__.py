"""Exports: files for other programs, written from a dataset's Parquet files alone."""

from collections.abc import Callable
from functools import partial

from tracemill.options import TEXT_VIEWS
from tracemill.writers.exports import arbor, trainers, verifiers, walltime
from tracemill.writers.exports.target import Export

WRITERS: dict[str, Callable[[Export], None]] = {
    "trajectory": arbor.write_trajectory,
    "walltime": walltime.write_summary,
    "tokens": arbor.write_tokens,
    "traces": verifiers.write_traces,
    "openai": trainers.write_openai,
    "sharegpt": trainers.write_sharegpt,
    **{view: partial(trainers.write_view, view) for view in TEXT_VIEWS},
}


def export_path(name: str, split: str | None = None) -> str:
    """`split` is given for every split but the main one."""
    if name == "walltime":
        return "exports/walltime_summary.csv"
    return f"exports/{name}{f'-{split}' if split else ''}.jsonl"

"""Decides which rows of a built folder belong to which of its logs, and which only look like those of other logs."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

import polars as pl
from polars import col

from tracemill.folder.frames import gather, rows_by_shard
from tracemill.folder.run_names import RECORDED_FORMATS
from tracemill.folder.shards import Shard
from tracemill.pipeline.read.carry import ID_COLUMNS, Cut
from tracemill.pipeline.reconcile.repeats import rows_of_runs

_OF_EPISODE = ["run_id", "episode_id", "path"]
# What tells one row of a run from another.
_DISTINGUISHING_COLUMNS = {
    "events": ["seq", "ts", "type"],
    "ideas": ["node_id", "hypothesis"],
    "timings": ["scope", "wall_seconds"],
}
# What `stable_id` gives.
_DERIVED_ID = "^[0-9a-f]{32}$"


def plan_cuts(shards: Mapping[int, Shard], formats: Mapping[str, str], ignored: Set[str]) -> dict[int, Cut]:
    """Returns what to leave behind of each shard that has rows of the logs in `formats`, which maps their paths.

    A run with events, ideas or timings of its own is taken whole if one of its files is, since those rows name no
    file. Only the traces of the logs in `ignored` are then left out of it.
    """
    runs = gather(shards, "runs", ["run_id", "path", "format"])
    episodes = gather(shards, "episodes", _OF_EPISODE)
    traces = gather(shards, "traces", _OF_EPISODE)
    rejects = gather(shards, "rejects", ["path"])
    of_runs = pl.concat(rows_of_runs(shards).values()).select("shard", "run_id").unique()
    places = {f"{name} {place}" for path, name in formats.items() for place in _with_folders([path])}
    # A recorder's folder is one run, which has the format of only one of its files.
    recorded = {posixpath.dirname(path) for path, name in formats.items() if name in RECORDED_FORMATS}
    places |= {f"{name} {folder.removesuffix('/.coordinator')}" for folder in recorded for name in RECORDED_FORMATS}
    names_no_file = _among("run_id", of_runs["run_id"]) | ~_among("run_id", episodes["run_id"])
    whole = runs.filter(names_no_file, _among(pl.format("{} {}", "format", "path"), places))
    is_own = _among("path", _with_folders(formats))
    in_whole = _among("run_id", whole["run_id"])

    traces = traces.with_columns(taken=is_own | (in_whole & ~_among("path", ignored)))
    episodes = episodes.with_columns(taken=is_own | _among("episode_id", traces.filter("taken")["episode_id"]))
    is_needed = _among("run_id", episodes.filter("taken")["run_id"])
    tables = {
        "runs": runs.with_columns(taken=_among("path", formats) | in_whole | is_needed),
        "episodes": episodes,
        "traces": traces,
        "rejects": rejects.with_columns(taken=is_own),
    }
    cuts = {number: Cut() for frame in tables.values() for number in frame.filter("taken")["shard"].unique()}
    for table, frame in tables.items():
        for number, part in rows_by_shard(frame.filter(~col("taken"), col("shard").is_in(list(cuts)))).items():
            cuts[number].rows[table] = part["row"].to_list()
    for number, run_id in of_runs.filter(~in_whole, col("shard").is_in(list(cuts))).sort("run_id").iter_rows():
        cuts[number].runs.append(run_id)
    return dict(sorted(cuts.items()))


def held_out_places(paths: Sequence[str], held_out: Mapping[str, str]) -> dict[str, str]:
    """Returns the split of each held-out log among `paths`, and of each folder that has no other logs."""
    splits = {place: held_out[path] for path in paths if path in held_out for place in _with_folders([path])}
    others = _with_folders(path for path in paths if path not in held_out) if splits else set()
    return {place: split for place, split in splits.items() if place not in others}


class Namesakes(NamedTuple):
    """The stored logs that have the path of another log, and so need new paths and ids."""

    # The files and run folders that have the path of another log.
    paths: set[str]
    # For each shard, the ids that its rows share with those of that log.
    ids: dict[int, list[str]]


def find_namesakes(own: Mapping[int, Shard], others: Mapping[int, Shard], paths: Set[str]) -> Namesakes:
    """Tells two logs with one path from two states of one log. Both sides have each of `paths`, with other bytes.

    Ids may derive from a path, so the traces of two such logs could pass for copies, and half of them would be lost.
    """
    columns = [*ID_COLUMNS, "content_id", "logged_id", "path"]
    ours, theirs = gather(own, "traces", columns), gather(others, "traces", columns)
    runs = gather(own, "runs", ["run_id", "path"])
    in_doubt = _among("path", _with_folders(paths))
    doubtful_runs = {*runs.filter(in_doubt)["run_id"], *ours.filter(in_doubt)["run_id"]}
    # A run is judged by its traces from those paths, or by all of them if it has none from there.
    is_evidence = _among("run_id", doubtful_runs) & (in_doubt | ~in_doubt.any().over("run_id"))
    same = _runs_in_both(ours.filter(is_evidence), theirs.filter(is_evidence))
    known = doubtful_runs.intersection(gather(others, "runs", ["run_id"])["run_id"])
    without_traces = known - {*ours["run_id"].unique(), *theirs["run_id"].unique()}
    same |= _alike_without_traces(own, others, without_traces)
    is_same, is_apart = _among("run_id", same), _among("run_id", doubtful_runs - same)

    shared = {*runs.filter(is_same)["path"], *ours.filter(is_same)["path"]}
    moved = {path for path in paths if shared.isdisjoint(_with_folders([path]))}
    moved.update(*(frame.filter(is_apart, in_doubt)["path"] for frame in (runs, ours)))
    return Namesakes(moved, _shared_ids(own, others, is_apart))


def _shared_ids(own: Mapping[int, Shard], others: Mapping[int, Shard], is_apart: pl.Expr) -> dict[int, list[str]]:
    """Returns for each of our shards the ids that the others use too, in the rows where `is_apart` holds."""
    ids = defaultdict(set)
    for table, names in (("runs", ID_COLUMNS[:1]), ("episodes", ("episode_id", "group_id")), ("traces", ID_COLUMNS)):
        apart = gather(own, table, list(dict.fromkeys(["run_id", *names]))).filter(is_apart)
        taken = gather(others, table, names)
        for name in names:
            for number, value in apart.filter(_among(name, taken[name])).select("shard", name).unique().iter_rows():
                ids[number].add(value)
    return {number: sorted(found) for number, found in ids.items()}


def _runs_in_both(ours: pl.DataFrame, theirs: pl.DataFrame) -> set[str]:
    """Returns the runs in which most traces of the smaller side are also on the other, and none is contradicted."""
    is_derived = pl.all_horizontal(col("run_id", "trace_id").str.contains(_DERIVED_ID))
    # A producer's own id names the same trace however that has grown.
    agrees = ~is_derived | col("trace_id").eq_missing(col("logged_id")) | (col("content_id") == col("content_id_right"))
    sizes = ours.group_by("run_id").len().join(theirs.group_by("run_id").len(), on="run_id")
    shared = ours.join(theirs, on=["run_id", "trace_id"]).group_by("run_id").agg(agrees=agrees.all(), shared=pl.len())
    is_most = 2 * col("shared") > pl.min_horizontal("len", "len_right")
    return set(shared.join(sizes, on="run_id").filter("agrees", is_most)["run_id"])


def _alike_without_traces(own: Mapping[int, Shard], others: Mapping[int, Shard], runs: set[str]) -> set[str]:
    """Returns those of these runs of which one side has every event, idea and timing that the other has."""

    def marks(shards: Mapping[int, Shard]) -> dict[str, set[tuple[object, ...]]]:
        found = defaultdict(set)
        for table, columns in _DISTINGUISHING_COLUMNS.items() if runs else ():
            rows = gather(shards, table, ["run_id", *columns]).filter(_among("run_id", runs))
            for run_id, *mark in rows.select("run_id", *columns).iter_rows():
                found[run_id].add(tuple(mark))
        return found

    ours, theirs = marks(own), marks(others)
    return {run for run in runs if ours[run] <= theirs[run] or theirs[run] <= ours[run]}


def _among(column: str | pl.Expr, values: Iterable[str] | pl.Series) -> pl.Expr:
    """Returns whether a column's value is one of these."""
    listed = values if isinstance(values, pl.Series) else pl.Series(list(values), dtype=pl.String)
    return (col(column) if isinstance(column, str) else column).is_in(listed.implode())


def _with_folders(paths: Iterable[str]) -> set[str]:
    """Returns the paths and all folders above them. A row made from several files has their folder as its path."""

    def upward(path: str) -> Iterator[str]:
        while path.strip("/"):
            yield path
            path = posixpath.dirname(path)

    return {place for path in paths for place in upward(path)}

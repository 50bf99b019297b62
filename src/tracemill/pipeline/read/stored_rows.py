"""Decide which rows of a built folder belong to which of its logs, and which only look like those of other logs."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import NamedTuple

import polars as pl
from polars import col

from tracemill.folder.frames import gather, rows_by_shard
from tracemill.folder.shards import Shard
from tracemill.pipeline.read.carry import ID_COLUMNS, Cut
from tracemill.pipeline.reconcile.repeats import rows_of_runs

_OF_EPISODE = ["run_id", "episode_id", "path"]
# What tells one row of a run from another.
_MARKS = {"events": ["seq", "ts", "type"], "ideas": ["node_id", "hypothesis"], "timings": ["scope", "wall_seconds"]}
# What `stable_id` gives.
_DERIVED = "^[0-9a-f]{32}$"


def plan_cuts(shards: Mapping[int, Shard], formats: Mapping[str, str], barred: Set[str]) -> dict[int, Cut]:
    """Returns what to leave behind of each shard that has rows of the logs in `formats`, which maps their paths.

    A run with events, ideas or timings of its own is taken whole if one of its files is, since those rows name no
    file. Only the traces of the logs in `barred` are then left out of it.
    """
    runs, episodes = gather(shards, "runs", ["run_id", "path", "format"]), gather(shards, "episodes", _OF_EPISODE)
    traces, rejects = gather(shards, "traces", _OF_EPISODE), gather(shards, "rejects", ["path"])
    of_runs = pl.concat(rows_of_runs(shards).values()).select("shard", "run_id").unique()
    places = {f"{name} {place}" for path, name in formats.items() for place in _with_folders([path])}
    names_no_file = _among("run_id", of_runs["run_id"]) | ~_among("run_id", episodes["run_id"])
    whole = runs.filter(names_no_file, _among(pl.format("{} {}", "format", "path"), places))
    is_own, in_whole = _among("path", _with_folders(formats)), _among("run_id", whole["run_id"])

    traces = traces.with_columns(taken=is_own | (in_whole & ~_among("path", barred)))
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


class Namesakes(NamedTuple):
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
    runs, in_doubt = gather(own, "runs", ["run_id", "path"]), _among("path", _with_folders(paths))
    doubted = {*runs.filter(in_doubt)["run_id"], *ours.filter(in_doubt)["run_id"]}
    is_evidence = _among("run_id", doubted) & (in_doubt | ~in_doubt.any().over("run_id"))
    same = _runs_in_both(ours.filter(is_evidence), theirs.filter(is_evidence))
    known = doubted.intersection(gather(others, "runs", ["run_id"])["run_id"])
    same |= _alike_without_traces(own, others, known - {*ours["run_id"].unique(), *theirs["run_id"].unique()})
    is_same, is_apart = _among("run_id", same), _among("run_id", doubted - same)

    shared = {*runs.filter(is_same)["path"], *ours.filter(is_same)["path"]}
    moved = {path for path in paths if shared.isdisjoint(_with_folders([path]))}
    moved.update(*(frame.filter(is_apart, in_doubt)["path"] for frame in (runs, ours)))
    ids = defaultdict(set)
    for table, names in (("runs", ID_COLUMNS[:1]), ("episodes", ("episode_id", "group_id")), ("traces", ID_COLUMNS)):
        apart = gather(own, table, list(dict.fromkeys(["run_id", *names]))).filter(is_apart)
        taken = gather(others, table, names)
        for name in names:
            for number, value in apart.filter(_among(name, taken[name])).select("shard", name).unique().iter_rows():
                ids[number].add(value)
    return Namesakes(moved, {number: sorted(found) for number, found in ids.items()})


def _runs_in_both(ours: pl.DataFrame, theirs: pl.DataFrame) -> set[str]:
    """Returns the runs in which most traces of the smaller side are also on the other, and none is contradicted."""
    is_derived = pl.all_horizontal(col("run_id", "trace_id").str.contains(_DERIVED))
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
        for table, columns in _MARKS.items() if runs else ():
            rows = gather(shards, table, ["run_id", *columns]).filter(_among("run_id", runs))
            for run_id, *mark in rows.select("run_id", *columns).iter_rows():
                found[run_id].add(tuple(mark))
        return found

    ours, theirs = marks(own), marks(others)
    return {run for run in runs if ours[run] <= theirs[run] or theirs[run] <= ours[run]}


def _among(column: str | pl.Expr, values: Iterable[str] | pl.Series) -> pl.Expr:
    listed = values if isinstance(values, pl.Series) else pl.Series(list(values), dtype=pl.String)
    return (col(column) if isinstance(column, str) else column).is_in(listed.implode())


def _with_folders(paths: Iterable[str]) -> set[str]:
    """A row that was made from several files has their folder as its path."""

    def upward(path: str) -> Iterator[str]:
        while path.strip("/"):
            yield path
            path = posixpath.dirname(path)

    return {place for path in paths for place in upward(path)}

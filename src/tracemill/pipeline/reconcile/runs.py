"""Settles what only all of a run's files can tell: that they are one run, its name, and which steps were redone."""

from collections import defaultdict
from collections.abc import Mapping

import polars as pl
from polars import col

from tracemill.folder.frames import gather, shard_frame
from tracemill.folder.run_names import RECORDED_FORMATS, distinct_names
from tracemill.folder.schema.columns import schema_of
from tracemill.folder.schema.tables import Run
from tracemill.folder.shards import Shard
from tracemill.model.ids import stable_id
from tracemill.pipeline.reconcile.amend import Amendment

_TABLES_OF_A_RUN = ("episodes", "traces", "calls", "events", "ideas", "timings")


def join_recordings(shards: Mapping[int, Shard]) -> dict[int, Amendment]:
    """Returns the changes that make one run of the rollouts, episodes, ideas and timings in one folder."""
    runs = gather(shards, "runs", ["run_id", "format", "path"])
    if len(set(runs["format"].unique()).intersection(RECORDED_FORMATS)) < 2:
        return {}
    runs = runs.filter(col("format").is_in(RECORDED_FORMATS))
    # Several runs of one format have ids of their own, and the rest of their folder could belong to any.
    runs = runs.filter(col("run_id").n_unique().over("path", "format") == 1, col("path").n_unique().over("run_id") == 1)
    runs = runs.filter(col("run_id").n_unique().over("path") > 1)
    if runs.is_empty():
        return {}
    columns = schema_of(Run).names
    rows = gather({number: shards[number] for number in runs["shard"]}, "runs", columns)
    rows = rows.join(runs, on=["shard", "row"], how="semi")
    rows = rows.sort(col("format").cast(pl.Enum(RECORDED_FORMATS)), "shard", "row")
    # The task that the program stated stands above the name of an environment, since prompts for ideas quote it.
    # A row that an earlier build joined has another format, and is known by its metric.
    task = col("task").sort_by((col("format") != "arbor") & col("metric_direction").is_null(), maintain_order=True)
    firsts = [(task if name == "task" else col(name)).drop_nulls().first() for name in columns if name != "path"]
    joined = {row["path"]: row for row in rows.group_by("path").agg(firsts).select(columns).iter_rows(named=True)}
    new_rows = {run_id: joined[path] for run_id, path in runs.select("run_id", "path").rows()}

    amendments: dict[int, Amendment] = defaultdict(Amendment)
    for number, run_id in runs.select("shard", "run_id").iter_rows():
        amendments[number].runs[run_id] = new_rows[run_id]
    new_ids = {old: row["run_id"] for old, row in new_rows.items() if old != row["run_id"]}
    for table in _TABLES_OF_A_RUN:
        for number, shard in shards.items():
            present = shard_frame(number, shard, table, ["run_id"])["run_id"].unique() if table in shard else ()
            if changed := sorted(new_ids.keys() & set(present)):
                amendments[number].run_ids[table] = {run_id: new_ids[run_id] for run_id in changed}
    return amendments


def plan_names(shards: Mapping[int, Shard], repeats: pl.DataFrame, amendments: dict[int, Amendment]) -> None:
    """Gives runs of one name names of their own. `repeats` has the rows of `runs` that go."""
    gone = set(zip(repeats["shard"], repeats["row"], strict=True))
    runs = [
        (number, run_id, name, path)
        for row, run_id, name, path, number in gather(shards, "runs", ["run_id", "name", "path"]).iter_rows()
        if name is not None and (number, row) not in gone
    ]
    names = distinct_names(run[1:] for run in runs)
    for number, run_id, name, _ in runs:
        if names[run_id] != name:
            amendments[number].runs[run_id] = {"name": names[run_id]}


def plan_redone_groups(shards: Mapping[int, Shard], amendments: dict[int, Amendment]) -> None:
    """Gives the rollouts that a restarted program recorded for a step a group apart from those of before.

    Workers that share a group run side by side. A restart opens its recorder after the others' last rollout ended.
    """
    parts = [_recorded_rollouts(number, shard) for number, shard in shards.items()]
    if not (parts := [part for part in parts if part is not None]):
        return
    writer = "run_id", "writer"
    rollouts = pl.concat(parts).with_columns(col("opened_at").min().over(writer), col("ended_at").max().over(writer))
    rollouts = rollouts.drop_nulls(["step", "writer", "opened_at"])
    shares = rollouts.group_by(*writer, "group_id").agg(
        col("opened_at", "ended_at").first(), size=col("episode_id").n_unique()
    )
    # A program that opens a recorder for each rollout has no group within one, so none of them is a restart.
    shares = shares.filter(col("size").max().over("run_id") > 1).sort("group_id", "opened_at", "writer")
    is_restart = col("opened_at") > col("ended_at").cum_max().shift()
    attempts = shares.with_columns(attempt=pl.when(is_restart).then("writer").forward_fill().over("group_id"))
    redone = rollouts.join(attempts.drop_nulls("attempt"), on=[*writer, "group_id"]).sort("shard", "episode_id")
    for number, episode_id, group_id, attempt in redone.select("shard", "episode_id", "group_id", "attempt").rows():
        amendments[number].group_ids[episode_id] = stable_id(group_id, attempt)


def _recorded_rollouts(number: int, shard: Shard) -> pl.DataFrame | None:
    """Returns a shard's recorded rollouts with their writer, when that opened its recorder, and when each ended."""
    if "timings" not in shard or "rollouts" not in shard_frame(number, shard, "traces", ["format"])["format"]:
        return None
    columns = ["run_id", "episode_id", "trace_id", "group_id", "step"]
    traces = shard_frame(number, shard, "traces", [*columns, "format", "extra"]).filter(format="rollouts")
    spans = shard_frame(number, shard, "timings", ["trace_id", "started_at", "wall_seconds"])
    recorder = col("extra").str.json_path_match
    return traces.select(
        "shard",
        *columns,
        writer=recorder("$.recorder.id"),
        opened_at=recorder("$.recorder.opened_at").cast(pl.Float64, strict=False),
    ).join(spans.select("trace_id", ended_at=col("started_at") + col("wall_seconds")), on="trace_id")

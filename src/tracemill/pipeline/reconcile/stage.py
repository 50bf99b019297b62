"""Joins runs, removes repeated records, applies annotations, adds scores and settles each trace's reward."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import polars as pl
from polars import col

from tracemill.adapters.records import FileCounts
from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Task
from tracemill.folder.frames import gather, rows_by_shard
from tracemill.folder.schema.tables import TABLES
from tracemill.folder.shards import Shard, content_of, weight_of
from tracemill.model.ids import stable_id
from tracemill.options import Options
from tracemill.pipeline.read.stored import ReadInputs
from tracemill.pipeline.reconcile.amend import Amendment, amend_task
from tracemill.pipeline.reconcile.repeats import find_repeats
from tracemill.pipeline.reconcile.rewards import guessed_rewards, join_scores, pick_named, unchosen_score_warnings
from tracemill.pipeline.reconcile.runs import join_recordings, plan_names, plan_redone_groups
from tracemill.pipeline.reconcile.scores import make_scores

_IDS_IN_MANIFEST = 1000
_IDS_SHOWN = 5


class Reconciled(NamedTuple):
    """The shards as the folder's tables hold them."""

    shards: dict[int, Shard]
    # For the manifest's `counts`.
    counts: dict[str, Any]
    warnings: list[str]


def reconcile(
    read: ReadInputs,
    outside_rewards: pl.DataFrame | None,
    options: Options,
    runner: Runner,
    score_folders: Sequence[str],
) -> Reconciled:
    """Returns the final shards. Records that turn out to add nothing move from stored to skipped in `read.counts`."""
    shards = _amend(read.shards, join_recordings(read.shards), runner, [])
    amendments: dict[int, Amendment] = defaultdict(Amendment)
    repeats = find_repeats(shards, read.origins)
    for table, frame in repeats._asdict().items():
        for number, part in rows_by_shard(frame).items():
            amendments[number].repeats[table] = part["row"].to_list()
    if repeats.episodes.height:
        idle = repeats.episodes.filter(~col("contributes"))
        _count_as_skipped(read.counts, idle, "another record holds the same episode")
    plan_names(shards, repeats.runs, amendments)
    plan_redone_groups(shards, amendments)
    _plan_annotations(shards, read.counts, amendments)
    done = Reconciled({}, {"repeated_traces": repeats.traces.height}, [])
    if options.score:
        # Only the copy that stays is worth a score, and a reward may be one of the scores.
        shards = _published(_amend(shards, amendments, runner, done.warnings))
        shards = make_scores(shards, options, runner, score_folders)
        amendments = defaultdict(Amendment)
    _plan_rewards(shards, outside_rewards, options, amendments, done)
    done.shards.update(_published(_amend(shards, amendments, runner, done.warnings)))
    done.warnings.extend(unchosen_score_warnings(done.shards))
    return done


def _plan_annotations(
    shards: Mapping[int, Shard], counts: Mapping[str, FileCounts], amendments: dict[int, Amendment]
) -> None:
    """Gives each shard the files that hold annotations of its traces."""
    if not any("annotations" in shard for shard in shards.values()):
        return
    notes = gather(shards, "annotations", ["trace_id", "path"])
    traces = gather(shards, "traces", ["trace_id"]).select("trace_id", target="shard")
    orphans = notes.join(traces, on="trace_id", how="anti")
    _count_as_skipped(counts, orphans, "it annotates a trace that is not in the logs")
    pairs = notes.join(traces, on="trace_id").select("target", "shard").unique().sort("target", "shard")
    for target, source in pairs.iter_rows():
        amendments[target].annotations.append(shards[source]["annotations"])


def _plan_rewards(
    shards: Mapping[int, Shard],
    outside_rewards: pl.DataFrame | None,
    options: Options,
    amendments: dict[int, Amendment],
    done: Reconciled,
) -> None:
    """Gives each shard the changes to its rewards. A later change wins, so `--rewards` beats `--reward`."""
    changes = [guessed_rewards(shards)]
    if options.reward:
        picked, warnings = pick_named(shards, options.reward)
        changes.append(picked)
        done.warnings.extend(warnings)
    if outside_rewards is not None:
        rewards, unmatched = join_scores(shards, outside_rewards)
        changes.append(rewards)
        done.counts["rewards"] = {
            "matched": outside_rewards.height - len(unmatched),
            "unmatched": len(unmatched),
            "unmatched_ids": unmatched[:_IDS_IN_MANIFEST],
        }
        if unmatched:
            shown = ", ".join(unmatched[:_IDS_SHOWN])
            more = ", and more in manifest.json" if len(unmatched) > _IDS_SHOWN else ""
            done.warnings.append(f"{len(unmatched)} ids in --rewards match no trace or episode: {shown}{more}")
    for frame in changes:
        for number, part in rows_by_shard(frame, "name", "reward").items():
            amendments[number].rewards += part.rows()


def _count_as_skipped(counts: Mapping[str, FileCounts], records: pl.DataFrame, reason: str) -> None:
    for path, count in records.group_by("path").len().iter_rows():
        counts[path].skip(reason, min(count, counts[path].stored))


def _amend(
    shards: Mapping[int, Shard], amendments: Mapping[int, Amendment], runner: Runner, warnings: list[str]
) -> dict[int, Shard]:
    """Returns the shards with their amendments made."""
    amended, tasks = dict(shards), {}
    for number, amendment in amendments.items():
        shard = amended[number]
        # Each piece of a large file names its run again. Dropping that takes no task.
        if "runs" in shard and len(amendment.repeats.get("runs", ())) == shard["runs"].rows:
            amended[number] = {table: blob for table, blob in shard.items() if table != "runs"}
            amendment.repeats.pop("runs", None)
        if amendment != Amendment():
            tasks[number] = _task(number, amended[number], amendment)
    results = runner.run("reconcile", list(tasks.values()))
    amended |= {number: result.files for number, result in zip(tasks, results, strict=True)}
    if misfits := sum(result.metadata for result in results):
        warnings.append(f"{misfits} annotated streams do not fit their branch's length and were not applied")
    return amended


def _published(shards: Mapping[int, Shard]) -> dict[int, Shard]:
    """Returns the shards without the tables that only this stage needs."""
    published = {}
    for number, shard in shards.items():
        if tables := {table: blob for table, blob in shard.items() if table in TABLES}:
            published[number] = tables
    return published


def _task(number: int, shard: Shard, amendment: Amendment) -> Task:
    # A file's location differs from build to build, so the key has its hash.
    changes = msgspec.structs.replace(amendment, annotations=[])
    key = stable_id("reconcile", content_of(shard), changes, [blob.sha256 for blob in amendment.annotations])
    rewrites_messages = "traces" in amendment.repeats or amendment.annotations
    return Task(amend_task, (shard, amendment), f"shard {number}", weight_of(shard) if rewrites_messages else 0, key)

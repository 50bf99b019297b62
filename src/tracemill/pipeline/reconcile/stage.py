"""The second stage: settle what spans shards, which is repeats, annotations and outside rewards."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec
import polars as pl
from polars import col

from tracemill.adapters.records import FileCounts
from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Result, Task
from tracemill.folder.frames import gather, rows_by_shard
from tracemill.folder.schema.tables import TABLES
from tracemill.folder.shards import Shard, content_of, weight_of
from tracemill.model.ids import stable_id
from tracemill.options import Options
from tracemill.pipeline.reconcile.amend import Amendment, amend
from tracemill.pipeline.reconcile.repeats import find_repeats
from tracemill.pipeline.reconcile.rewards import doubtful_rewards, join_scores, pick_named
from tracemill.pipeline.training_warnings import unchosen_score_warnings
from tracemill.storage.blobs import BlobStore

_LISTED = 1000


class Reconciled(NamedTuple):
    shards: dict[int, Shard]
    # For the manifest.
    metadata: dict[str, Any]
    warnings: list[str]


def reconcile(
    shards: Mapping[int, Shard],
    counts: Mapping[str, FileCounts],
    origins: Mapping[int, int],
    scores: pl.DataFrame | None,
    options: Options,
    runner: Runner,
    add_scores: Callable[[dict[int, Shard]], dict[int, Shard]] | None = None,
) -> Reconciled:
    """Records that turn out to add nothing are moved from stored to skipped in `counts`."""
    amendments: dict[int, Amendment] = defaultdict(Amendment)
    repeats = find_repeats(shards, origins)
    for table, frame in repeats._asdict().items():
        for number, part in rows_by_shard(frame).items():
            setattr(amendments[number], f"repeated_{table}", part["row"].to_list())
    _skip(counts, repeats.episodes.filter(~col("contributes")), "another record holds the same episode")
    _plan_annotations(shards, counts, amendments)
    done = Reconciled({}, {"repeated_traces": repeats.traces.height}, [])
    if add_scores:
        # Only the copy that stays is worth a score, and a reward may be one of the scores.
        shards, amendments = add_scores(_amended(shards, amendments, runner, done.warnings)), defaultdict(Amendment)
    _plan_rewards(shards, scores, options, amendments, done)
    done.shards.update(_amended(shards, amendments, runner, done.warnings))
    done.warnings.extend(unchosen_score_warnings(done.shards))
    return done


def _amended(
    shards: Mapping[int, Shard], amendments: dict[int, Amendment], runner: Runner, warnings: list[str]
) -> dict[int, Shard]:
    final = dict(shards)
    for number, amendment in list(amendments.items()):
        # Each piece of a large file names its run again. Dropping that takes no task.
        if "runs" in final[number] and len(amendment.repeated_runs) == final[number]["runs"].rows:
            final[number] = {table: blob for table, blob in final[number].items() if table != "runs"}
            amendment.repeated_runs = []
        if amendment == Amendment():
            del amendments[number]
    tasks = [_task(number, final[number], amendment) for number, amendment in amendments.items()]
    results = runner.run("reconcile", tasks)
    final |= {number: result.files for number, result in zip(amendments, results, strict=True)}
    if misfits := sum(result.metadata for result in results):
        warnings.append(f"{misfits} annotated streams do not fit their branch's length and were not applied")
    published = ({table: blob for table, blob in shard.items() if table in TABLES} for shard in final.values())
    return {number: shard for number, shard in zip(final, published, strict=True) if shard}


def amend_shard(store: BlobStore, shard: Shard, amendment: Amendment) -> Result:
    return Result(*amend(store, shard, amendment))


def _task(number: int, shard: Shard, amendment: Amendment) -> Task:
    changes = msgspec.structs.replace(amendment, annotations=[])
    key = stable_id("reconcile", content_of(shard), changes, [blob.sha256 for blob in amendment.annotations])
    weight = weight_of(shard) if amendment.repeated_traces or amendment.annotations else 0
    return Task(amend_shard, (shard, amendment), f"shard {number}", weight, key)


def _skip(counts: Mapping[str, FileCounts], records: pl.DataFrame, reason: str) -> None:
    for path, count in records.group_by("path").len().iter_rows():
        counts[path].skip(reason, min(count, counts[path].stored))


def _plan_annotations(
    shards: Mapping[int, Shard], counts: Mapping[str, FileCounts], amendments: dict[int, Amendment]
) -> None:
    notes = gather(shards, "annotations", ["trace_id", "path"])
    if notes.is_empty():
        return
    traces = gather(shards, "traces", ["trace_id"]).select("trace_id", target="shard")
    _skip(counts, notes.join(traces, on="trace_id", how="anti"), "it annotates a trace that is not in the logs")
    pairs = notes.join(traces, on="trace_id").select("target", "shard").unique().sort("target", "shard")
    for target, source in pairs.iter_rows():
        amendments[target].annotations.append(shards[source]["annotations"])


def _plan_rewards(
    shards: Mapping[int, Shard],
    scores: pl.DataFrame | None,
    options: Options,
    amendments: dict[int, Amendment],
    done: Reconciled,
) -> None:
    """Outside scores come last, and so win over a picked one."""
    frames = [doubtful_rewards(shards)]
    if options.reward:
        frames.append(pick_named(shards, options.reward))
    if scores is not None:
        rewards, unmatched = join_scores(shards, scores)
        frames.append(rewards)
        matched = scores.height - len(unmatched)
        done.metadata["rewards"] = {
            "matched": matched,
            "unmatched": len(unmatched),
            "unmatched_ids": unmatched[:_LISTED],
        }
        if unmatched:
            done.warnings.append(
                f"{len(unmatched)} ids in --rewards match no trace or episode: {', '.join(unmatched[:5])}"
                + (", and more in manifest.json" if len(unmatched) > 5 else "")
            )
    for frame in frames:
        for number, part in rows_by_shard(frame, "name", "reward").items():
            amendments[number].rewards += part.rows()

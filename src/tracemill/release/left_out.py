"""Works out which traces the build's selection left out, and takes their rows out of the tables."""

from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from polars import col

from tracemill import storage
from tracemill.engine.runner import Runner
from tracemill.folder import shards
from tracemill.folder.frames import gather
from tracemill.folder.paths import DECISIONS, shard_paths
from tracemill.folder.shards import Shard
from tracemill.options import Options
from tracemill.pipeline.export import side_copies
from tracemill.pipeline.select import filters, sampling
from tracemill.pipeline.select.filters import exclude_listed, read_ids
from tracemill.pipeline.select.screen import CONTAMINATED_FILE, DUPLICATES_FILE, Screen
from tracemill.pipeline.select.verdicts import apply_verdicts
from tracemill.release.rewrite.columns import is_among, with_nulls
from tracemill.release.survey import check_whole
from tracemill.storage.blobs import Blob
from tracemill.views.reasons import BY_OPTION, Reason
from tracemill.views.registry import BRANCH_MAKERS
from tracemill.views.run_ideas import load_run_ideas

# These say what to keep. A run that never had a trace, such as a wall-time run, cannot pass them.
_CHOOSING_FILTERS = {"where", "min_reward", "best_of_group", "mix"}
# These take out certain traces, and say nothing against a run that has none.
_REMOVING_FILTERS = {"drop_truncated", "dedup", "decontaminate", "exclude", "verdicts", "max_per_task", "token_budget"}
# What an episode or a run says of its traces together, such as the first prompt of a session.
_SHARED_TEXT = ("task", "model", "errors", "findings", "extra", "arrays")


class Omission(StrEnum):
    """Why a release leaves out a row or a trace's tokens. The values are published in the card and the manifest."""

    REFUSED_BY_HOOK = Reason.TRANSFORM.value
    BEHIND_AN_ATTACHMENT = "a reply follows an image or another binary attachment"
    SPELLS_A_FINDING = "its tokens spell text that needed redaction"
    TOO_LONG = "redaction made it longer than --max-tokens"
    NOT_LOGGED = "its tokens spell text that was not logged, and so cannot be checked"
    NOT_DECODED = "its token ids were not decoded, so nothing searched them"
    OTHER_TEXT = "the tokenizer does not decode its token ids to the logged reply"


class LeftOut(NamedTuple):
    """The ids that one shard must not publish."""

    traces: Collection[str] = ()
    episodes: Collection[str] = ()
    runs: Collection[str] = ()
    # Each is a run's id and a node's id.
    ideas: Collection[tuple[str, str]] = ()
    # The episodes and runs that lose only some of their traces.
    parted_episodes: Collection[str] = ()
    parted_runs: Collection[str] = ()

    def keeps(self, table: str, batch: pa.RecordBatch) -> np.ndarray:
        """Returns, for each row of a table, whether it may be published."""
        kept = np.ones(len(batch), np.bool_)
        for key, ids in (("trace_id", self.traces), ("episode_id", self.episodes), ("run_id", self.runs)):
            if ids and key in batch.schema.names:
                kept &= ~is_among(batch[key], ids)
        if self.ideas and table in ("ideas", "timings"):
            pairs = zip(batch["run_id"].to_pylist(), batch["node_id"].to_pylist(), strict=True)
            kept &= np.array([pair not in self.ideas for pair in pairs], np.bool_)
        return kept

    def without_shared_text(self, table: str, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Empties the cells of an episode or run that may quote a trace which it lost."""
        if table not in ("episodes", "runs") or not (self.parted_episodes or self.parted_runs):
            return batch
        key, ids = ("episode_id", self.parted_episodes) if table == "episodes" else ("run_id", self.parted_runs)
        return with_nulls(batch, set(_SHARED_TEXT).intersection(batch.schema.names), is_among(batch[key], ids))


class Selection(NamedTuple):
    """What the build's filters keep out of a release."""

    by_shard: dict[int, LeftOut]
    # How many traces and runs are left out.
    traces: int
    runs: int


def find_left_out(files: Mapping[str, Blob], options: Options, runner: Runner) -> Selection:
    """Finds the traces that a filter removed and no view holds, and the episodes and runs that go with them."""
    all_shards = shards.shards_in(files)
    defaults = Options()
    used = {name for name in _CHOOSING_FILTERS | _REMOVING_FILTERS if getattr(options, name) != getattr(defaults, name)}
    decided = _decided_by_flags(files)
    if not (used or options.transform or decided.height):
        return Selection(dict.fromkeys(all_shards, LeftOut()), 0, 0)

    ideas, runs_without_ideas = _filtered_ideas(all_shards, options)
    traces = _marked_traces(files, options, runner, decided, runs_without_ideas)
    # Ideas go with the trace that proposed them, even if their run keeps its rollouts.
    proposers = traces.filter("gone", format="arbor")
    orphans = gather(all_shards, "ideas", ["run_id", "node_id"]).join(proposers, on="run_id", how="semi")
    for number, run_id, node_id in orphans.select("shard", "run_id", "node_id").iter_rows():
        ideas.setdefault(number, set()).add((run_id, node_id))
    episodes = _marked_owners(gather(all_shards, "episodes", ["episode_id", "run_id"]), traces, "episode_id")
    # An episode with no trace still has a task, which no filter judged. Only `--dedup` has no bearing on it.
    episodes = episodes.with_columns(col("gone").fill_null(bool(used - {"dedup"})))
    runs = _marked_owners(gather(all_shards, "runs", ["run_id"]), traces, "run_id")
    lost_an_episode = col("run_id").is_in(episodes.filter("gone")["run_id"].implode())
    runs = runs.with_columns(col("gone").fill_null(lost_an_episode | bool(used & _CHOOSING_FILTERS)))

    gone_traces = _ids_by_shard(traces.filter("gone"), "trace_id")
    gone_episodes = _ids_by_shard(episodes.filter("gone"), "episode_id")
    parted_episodes = _ids_by_shard(episodes.filter("parted"), "episode_id")
    gone_runs = set(runs.filter("gone")["run_id"])
    parted_runs = set(runs.filter("parted")["run_id"])
    by_shard = {}
    for number, shard in all_shards.items():
        own_runs = _run_ids_in(shard)
        by_shard[number] = LeftOut(
            traces=gone_traces.get(number, set()),
            episodes=gone_episodes.get(number, set()),
            runs=own_runs & gone_runs,
            ideas=ideas.get(number, set()),
            parted_episodes=parted_episodes.get(number, set()),
            parted_runs=own_runs & parted_runs,
        )
    return Selection(by_shard, int(traces["gone"].sum()), len(gone_runs))


def _marked_traces(
    files: Mapping[str, Blob], options: Options, runner: Runner, decided: pl.DataFrame, runs_without_ideas: list[str]
) -> pl.DataFrame:
    """Returns the ids of all traces, with a column `gone` that marks those which must not be published."""
    traces = gather(shards.shards_in(files), "traces", ["trace_id", "episode_id", "run_id", "format"])
    in_a_view = traces["trace_id"].is_in(_traces_in_views(files).implode())
    filtered = (
        _filtered(files, options, runner)
        | traces["trace_id"].is_in(decided["trace_id"].implode())
        | (traces["run_id"].is_in(runs_without_ideas) & (traces["format"].fill_null("arbor") == "arbor"))
    )
    # `rl` does not go through the hook, so it may hold a conversation that the user's own code refused.
    refused = decided.filter(col("view").is_in(list(BRANCH_MAKERS)), reason=Omission.REFUSED_BY_HOOK.value)["trace_id"]
    return traces.with_columns(gone=(filtered & ~in_a_view) | col("trace_id").is_in(refused.implode()))


def _marked_owners(owners: pl.DataFrame, traces: pl.DataFrame, key: str) -> pl.DataFrame:
    """Marks the episodes or runs that lose all their traces as `gone`, and those that lose some as `parted`.

    `gone` is null for one that never had a trace.
    """
    all_gone, any_gone = col("gone").all(), col("gone").any()
    losses = traces.group_by(key).agg(gone=all_gone, parted=any_gone & ~all_gone)
    return owners.join(losses, on=key, how="left").with_columns(col("parted").fill_null(False))


def _filtered(files: Mapping[str, Blob], options: Options, runner: Runner) -> pl.Series:
    """Applies the build's filters again, and returns for each trace whether it fails one.

    The build's decisions are not enough. They give only a trace's first reason, such as that it failed, and a build
    with no view has none.
    """
    all_shards = shards.shards_in(files)
    traces = filters.add_credit(filters.load_traces(all_shards, options), options)
    screen = Screen(all_shards, options, runner)
    for path in (CONTAMINATED_FILE, DUPLICATES_FILE):
        if path in files:
            check_whole(files[path])
    if CONTAMINATED_FILE in files:
        traces = screen.decontaminate_as_listed(traces, files[CONTAMINATED_FILE])
    if options.exclude:
        traces = _exclude_as_built(traces, files, options)
    for path, copy in files.items():
        if path.startswith(f"{side_copies.FOLDER}/verdicts-"):
            check_whole(copy)
            traces = apply_verdicts(traces, all_shards, copy.location)[0]
    traces = filters.add_reward_filters(traces, options)
    if DUPLICATES_FILE in files and files[DUPLICATES_FILE].rows:
        copies = pl.read_ndjson(storage.read_bytes(files[DUPLICATES_FILE].location))["trace_id"]
        is_copy = gather(all_shards, "traces", ["trace_id"])["trace_id"].is_in(copies.implode())
        traces = filters.exclude(traces, is_copy, Reason.DUPLICATE)
    if options.max_per_task:
        traces = sampling.cap_tasks(sampling.add_lots(traces, all_shards, options.seed), options.max_per_task)
    # These options judge only what a view takes, so a trace that is in no view has not passed them.
    unpicked = pl.lit(bool((options.token_budget or options.mix) and options.view_names))
    unjudged = col("unusable").is_not_null() & ~col("has_ideas") & bool(options.transform or options.max_per_task)
    has_reason = pl.coalesce("excluded", "reward_exclusion").is_not_null()
    return traces.select(has_reason | unpicked | unjudged).to_series()


def _exclude_as_built(traces: pl.DataFrame, files: Mapping[str, Blob], options: Options) -> pl.DataFrame:
    """Marks the traces that `--exclude` listed when the build read it."""
    copies = [blob for path, blob in files.items() if path.startswith(f"{side_copies.FOLDER}/exclude-")]
    if not copies and options.view_names:
        # A folder of 0.2.0 has no copy. Its decisions tell of every trace but those that are of no use anyway.
        return filters.exclude(traces, traces["unusable"].is_not_null(), Reason.EXCLUDE)
    for copy in copies:
        check_whole(copy)
    ids = read_ids([copy.location for copy in copies] or options.exclude)
    return exclude_listed(traces, shards.shards_in(files), ids)[0]


def _decided_by_flags(files: Mapping[str, Blob]) -> pl.DataFrame:
    """Returns the decisions to leave a trace out that name an option. A mask only says which replies to train."""
    found = [pl.DataFrame(schema=dict.fromkeys(["trace_id", "view", "reason"], pl.String))]
    by_flag = col("reason").is_in([reason.value for reason in BY_OPTION])
    for path, blob in files.items():
        if path.startswith(f"{DECISIONS}/"):
            check_whole(blob)
            found += [pl.DataFrame(group).filter(by_flag) for group in shards.row_groups(blob, found[0].columns)]
    return pl.concat(found)


def _traces_in_views(files: Mapping[str, Blob]) -> pl.Series:
    """Returns the id of every trace that a view holds, the worse side of a pair included."""
    found = [pl.Series(dtype=pl.String)]
    for path, place in shard_paths(files).items():
        if not place.is_table:
            columns = ["trace_id", "rejected_trace_id"] if place.name == "preference" else ["trace_id"]
            groups = shards.row_groups(files[path], columns)
            found += [pl.Series(column.unique()) for group in groups for column in group.columns]
    return pl.concat(found)


def _filtered_ideas(
    all_shards: Mapping[int, Shard], options: Options
) -> tuple[dict[int, set[tuple[str, str]]], list[str]]:
    """Returns each shard's ideas that a reward filter removed, and the runs that have none left."""
    ideas, emptied = {}, []
    if options.min_reward is not None or options.best_of_group is not None:
        for number, shard in all_shards.items():
            runs = load_run_ideas(shard, options) if "ideas" in shard else {}
            ideas[number] = {(run_id, node_id) for run_id, run in runs.items() for node_id in run.filtered}
            emptied += [run_id for run_id, run in runs.items() if len(run.filtered) == len(run.ideas)]
    return ideas, emptied


def _ids_by_shard(rows: pl.DataFrame, key: str) -> dict[int, set[str]]:
    return {number: set(ids) for number, ids in rows.group_by("shard").agg(key).iter_rows()}


def _run_ids_in(shard: Shard) -> set[str]:
    """Returns the runs that have rows in a shard. They may lie in other shards than the run's own row does."""
    tables = ("runs", "ideas", "events", "timings", "episodes")
    return {run for table in tables for run in shards.read(shard, table, ["run_id"])["run_id"].unique().to_pylist()}

"""Sums up each run, and takes bounded samples of its traces and tokens. The plots are drawn from these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar, cast

import numpy as np
import polars as pl
from polars import col

from tracemill.explore.dataset import Dataset
from tracemill.explore.statistics import USABLE
from tracemill.folder.frames import shard_frame
from tracemill.folder.schema.columns import schema_of
from tracemill.folder.schema.tables import TABLES
from tracemill.folder.shards import Shard, shards_in
from tracemill.folder.trees import Tree, trees
from tracemill.model.arrays import to_numpy
from tracemill.model.columns import RawArray
from tracemill.views.walltime import time_by_phase

_Item = TypeVar("_Item")

# The bounds of a run's `TokenSample`.
_SHARDS = 8
_TRACES = 200
_TOKENS_PER_MESSAGE = 4096
_LAYERS, _EXPERTS = 256, 2048
LOGPROB_EDGES = np.linspace(-20, 0, 201)


def drawable(column: str) -> pl.Expr:
    """Returns a column with null in place of NaN, and of any number so large that scaling an axis would overflow."""
    return pl.when(pl.col(column).abs() < 1e100).then(pl.col(column))


# The reward of a judge or of a failed rollout says nothing about the policy.
POLICY_REWARD = pl.when(USABLE).then(drawable("reward"))

# Which bar of the plot a task's `pass_rate` falls in. Never and always get bars of their own: they give no signal.
PASS_RATE_BINS = 10
_IN_BINS = col("pass_rate") * PASS_RATE_BINS
PASS_RATE_BIN = (
    pl.when(col("pass_rate").is_in([0.0, 1.0])).then(_IN_BINS).otherwise(_IN_BINS.round().clip(1, PASS_RATE_BINS - 1))
).cast(pl.Int64)


def table_or_empty(dataset: Dataset, name: str) -> pl.LazyFrame:
    """Returns a table, or an empty one of the same columns if the folder is a release that lacks it."""
    if name in dataset.tables:
        return dataset.table(name)
    return pl.DataFrame(schema_of(TABLES[name]).empty_table()).lazy()


def run_totals(dataset: Dataset) -> pl.DataFrame:
    """Returns a row of totals for each run, with the largest runs first."""
    traces = (
        table_or_empty(dataset, "traces")
        .with_columns(reward=POLICY_REWARD)
        .group_by("run_id")
        .agg(
            traces=pl.len(),
            usable=USABLE.sum(),
            scored=col("reward").count(),
            steps=col("step").drop_nulls().n_unique(),
            mean_reward=col("reward").mean(),
            with_tokens=col("output_tokens").count(),
            output_tokens=col("output_tokens").cast(pl.Float64).sum(),
        )
    )
    ideas = table_or_empty(dataset, "ideas").group_by("run_id").agg(ideas=pl.len(), best_gain=col("gain").max())
    phases = time_by_phase(shards_in(dataset.files)).lazy()
    of_runs = phases.filter(col("scope").is_null()).select("run_id", "elapsed", "untimed", seconds="summed")
    by_phase = phases.drop_nulls(["scope", "elapsed"]).group_by("run_id").agg(phases=pl.struct("scope", "elapsed"))
    times = of_runs.join(by_phase, on="run_id", how="full", coalesce=True)
    return (
        table_or_empty(dataset, "runs")
        .select("run_id", "format", "path", "model", "metric_direction", "baseline_score", "name")
        .join(traces, on="run_id", how="left", maintain_order="left")
        .join(ideas, on="run_id", how="left", maintain_order="left")
        .join(times, on="run_id", how="left", maintain_order="left")
        .with_columns(
            col("traces", "usable", "scored", "steps", "ideas").fill_null(0),
            name=pl.coalesce("name", "path", "run_id"),
            output_tokens=pl.when(col("with_tokens") > 0).then("output_tokens"),
        )
        .sort("traces", "ideas", descending=True, maintain_order=True)
        .collect()
    )


def sampled(frame: pl.LazyFrame, key: str, size: int, wanted: int) -> pl.LazyFrame:
    """Keeps the rows of about `wanted` of the `size` distinct values of `key`, and the same ones every time."""
    return frame.filter(col(key).hash() % (size // (wanted + 1) + 1) == 0)


@dataclass
class TokenSample:
    """Counts of the logprobs and expert choices in some traces of one run."""

    traces: int = 0
    # How many logprobs lie between each two of `LOGPROB_EDGES`. The outer bins also hold what lies beyond them.
    logprobs: np.ndarray = field(default_factory=lambda: np.zeros(len(LOGPROB_EDGES) - 1, np.int64))
    # How often each layer chose each expert.
    choices: np.ndarray = field(default_factory=lambda: np.zeros((_LAYERS, _EXPERTS), np.int64))

    def add(self, tree: Tree) -> None:
        """Counts the logprobs and expert choices of one trace."""
        self.traces += 1
        logprobs = tree.batch.numbers("logprobs")
        values = logprobs.flat[logprobs.offsets[tree.first] : logprobs.offsets[tree.first + tree.size]]
        self.logprobs += np.histogram(values.clip(LOGPROB_EDGES[0], 0), LOGPROB_EDGES)[0]
        for logged in filter(None, tree.column("routed_experts")):
            routed = to_numpy(RawArray(**logged))
            routed = routed[:: len(routed) // _TOKENS_PER_MESSAGE + 1, :_LAYERS].astype(np.int64)
            cells = routed + _EXPERTS * np.arange(routed.shape[1])[:, None]
            np.add.at(self.choices.reshape(-1), cells[(routed >= 0) & (routed < _EXPERTS)], 1)

    def expert_load(self) -> np.ndarray:
        """Returns each expert's share of its layer's choices, as layers x experts. Empty with no routing."""
        layers, experts = self.choices.nonzero()
        used = self.choices[: layers.max(initial=-1) + 1, : experts.max(initial=-1) + 1]
        return cast(np.ndarray, used / used.sum(axis=1, keepdims=True).clip(1))


def sample_tokens(all_shards: Mapping[int, Shard], run_ids: Sequence[str]) -> dict[str, TokenSample]:
    """Samples each run from evenly spaced traces in a few shards, so that the cost does not grow with the run."""
    shards_of_run: dict[str, list[int]] = {run_id: [] for run_id in run_ids}
    for number, shard in all_shards.items():
        for run_id in shards_of_run.keys() & set(shard_frame(number, shard, "traces", ["run_id"])["run_id"].unique()):
            shards_of_run[run_id].append(number)
    samples = {run_id: TokenSample() for run_id in run_ids}
    for run_id, numbers in shards_of_run.items():
        chosen = evenly_spaced(numbers, _SHARDS)
        for number in chosen:
            shard = all_shards[number]
            if "messages" not in shard:
                continue
            traces = shard_frame(number, shard, "traces", ["run_id", *USABLE.meta.root_names()])
            rows = traces.filter(USABLE, col("run_id") == run_id)["row"].to_list()
            for tree in trees(shard, ["trace_id"], evenly_spaced(rows, _TRACES // len(chosen))):
                samples[run_id].add(tree)
    return samples


def evenly_spaced(items: Sequence[_Item], most: int) -> list[_Item]:
    """Returns up to `most` items at even intervals, the first and the last among them."""
    return [items[round(at)] for at in np.linspace(0, len(items) - 1, min(most, len(items)))]

"""Plots of traces: their lengths over the whole dataset, and rewards and tokens within one run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter
from polars import col

from tracemill.explore.dataset import Dataset
from tracemill.explore.plots.charts import BLUE, GREY, Chart, RunCharts, chart, short_counts
from tracemill.explore.runs import POLICY_REWARD, USABLE
from tracemill.folder.frames import shard_frame
from tracemill.folder.schema.columns import RawArray
from tracemill.folder.shards import Shard
from tracemill.folder.trees import Tree, trees
from tracemill.model.arrays import to_numpy

_Item = TypeVar("_Item")

_SHARDS = 8
_TRACES = 200
_TOKENS_PER_MESSAGE = 4096
_LAYERS, _EXPERTS = 256, 2048
LOGPROB_EDGES = np.linspace(-20, 0, 201)


@dataclass
class TokenSample:
    traces: int = 0
    # How many logprobs lie between each two of `LOGPROB_EDGES`. The outer bins also hold what lies beyond them.
    logprobs: np.ndarray = field(default_factory=lambda: np.zeros(len(LOGPROB_EDGES) - 1, np.int64))
    # How often each layer chose each expert.
    choices: np.ndarray = field(default_factory=lambda: np.zeros((_LAYERS, _EXPERTS), np.int64))

    def add(self, tree: Tree) -> None:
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
        """Layers x experts: each expert's share of its layer's choices. Empty if no routing was recorded."""
        layers, experts = self.choices.nonzero()
        used = self.choices[: layers.max(initial=-1) + 1, : experts.max(initial=-1) + 1]
        return cast(np.ndarray, used / used.sum(axis=1, keepdims=True).clip(1))


def sample_tokens(all_shards: Mapping[int, Shard], run_ids: Sequence[str]) -> dict[str, TokenSample]:
    """Evenly spaced traces from a few evenly spaced shards, so that the cost does not grow with a run."""
    homes: dict[str, list[int]] = {run_id: [] for run_id in run_ids}
    for number, shard in all_shards.items():
        for run_id in homes.keys() & set(shard_frame(number, shard, "traces", ["run_id"])["run_id"].unique()):
            homes[run_id].append(number)
    samples = {run_id: TokenSample() for run_id in run_ids}
    for run_id, numbers in homes.items():
        for number in (chosen := evenly_spaced(numbers, _SHARDS)):
            if "messages" in (shard := all_shards[number]):
                traces = shard_frame(number, shard, "traces", ["run_id", *USABLE.meta.root_names()])
                rows = traces.filter(USABLE, col("run_id") == run_id)["row"].to_list()
                for tree in trees(shard, ["trace_id"], evenly_spaced(rows, _TRACES // len(chosen))):
                    samples[run_id].add(tree)
    return samples


def evenly_spaced(items: Sequence[_Item], most: int) -> list[_Item]:
    """The first and the last are among them."""
    return [items[round(at)] for at in np.linspace(0, len(items) - 1, min(most, len(items)))]


_LENGTHS = {"nodes": "Messages", "replies": "Replies", "input_tokens": "Tokens in", "output_tokens": "Tokens out"}
_GROUPS_MEASURED = 20_000
_GROUPS_DRAWN = 50
_POINTS = 300


def length_charts(traces: pl.LazyFrame) -> list[Chart]:
    counted = {column: traces.drop_nulls(column).group_by(value=column).len().collect() for column in _LENGTHS}
    return [_histogram(_LENGTHS[column], counts) for column, counts in counted.items() if counts.height]


def rollout_charts(dataset: Dataset, run: dict[str, Any], sample: TokenSample) -> RunCharts:
    scored = (
        dataset.traces.filter(col("run_id") == run["run_id"])
        .select("trace_id", "group_id", "output_tokens", reward=POLICY_REWARD)
        .drop_nulls("reward")
    )
    source = f"From {sample.traces:,} of {run['usable']:,} usable traces."
    charts = [
        _reward_by_group(scored),
        _reward_by_length(scored, run["scored"]),
        _logprobs(sample.logprobs, source),
        _expert_load(sample.expert_load(), source),
    ]
    facts = f"traces {run['traces']:,} · usable {run['usable']:,} · scored {run['scored']:,}"
    return RunCharts(run["name"], run["path"], facts, [found for found in charts if found])


def _histogram(what: str, counts: pl.DataFrame) -> Chart:
    values, traces = (column.to_numpy() for column in counts.sort("value"))
    median, p99 = values[np.searchsorted(traces.cumsum(), traces.sum() * np.array([0.5, 0.99]))]

    def draw(axes: Axes) -> None:
        # Every bar covers as many whole numbers as the next.
        width = int(p99) // 30 + 1
        heights = np.bincount(values.clip(0, p99) // width, traces)
        axes.bar(np.arange(len(heights)) * float(width) + (width - 1) / 2, heights, width * 0.88, color=BLUE)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
            axis.set_major_formatter(short_counts())
        axes.set(ylabel="traces")

    caption = f"Median {median:,}, most {values[-1]:,}. Known for {traces.sum():,}."
    return chart(f"{what} per trace", caption + (" The last bar holds the top 1%." if values[-1] > p99 else ""), draw)


def sampled(frame: pl.LazyFrame, key: str, size: int, wanted: int) -> pl.LazyFrame:
    """The rows of about `wanted` of the `size` keys, the same ones every time."""
    return frame.filter(col(key).hash() % (size // (wanted + 1) + 1) == 0)


def _reward_by_group(scored: pl.LazyFrame) -> Chart | None:
    grouped = scored.drop_nulls("group_id")
    estimate = grouped.select(col("group_id").approx_n_unique()).collect().item()
    groups = (
        sampled(grouped, "group_id", estimate, _GROUPS_MEASURED)
        .group_by("group_id")
        .agg(low=col("reward").min(), mean=col("reward").mean(), high=col("reward").max())
        .with_columns(varied=col("high") > col("low"))
        # The last digits of a mean depend on the order of its sum, which must not decide the order of equal groups.
        .sort(col("mean").round_sig_figs(9), "group_id")
        .collect()
    )
    if groups.is_empty():
        return None
    shown = groups[evenly_spaced(range(groups.height), _GROUPS_DRAWN)]

    def draw(axes: Axes) -> None:
        across, colours = range(shown.height), [BLUE if varied else GREY for varied in shown["varied"]]
        axes.vlines(across, shown["low"], shown["high"], colors=BLUE, alpha=0.35, linewidth=2)
        axes.scatter(across, shown["mean"], s=14, c=colours, zorder=3)
        total = f"{groups.height:,}" if estimate <= _GROUPS_MEASURED else f"about {estimate:,}"
        axes.set(xticks=[], xlabel=f"{shown.height} of {total} groups, by mean", ylabel="reward")

    flat = (~groups["varied"]).sum() / groups.height
    return chart("Reward by group", f"Mean and range. {flat:.0%} have no spread (grey).", draw)


def _reward_by_length(scored: pl.LazyFrame, size: int) -> Chart | None:
    points = sampled(scored, "trace_id", size, _POINTS).drop_nulls("output_tokens").collect()
    if points.is_empty():
        return None

    def draw(axes: Axes) -> None:
        axes.scatter(points["output_tokens"], points["reward"], s=16, color=BLUE, alpha=0.55, linewidths=0)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        axes.xaxis.set_major_formatter(short_counts())
        axes.set(xlabel="tokens out", ylabel="reward")

    return chart("Reward and length", f"{points.height:,} of {size:,} scored traces.", draw)


def _logprobs(counts: np.ndarray, source: str) -> Chart | None:
    if not counts.any():
        return None
    first = min(counts.nonzero()[0][0], len(counts) - 8)

    def draw(axes: Axes) -> None:
        axes.stairs(counts[first:], LOGPROB_EDGES[first:], fill=True, color=BLUE)
        axes.set(yscale="log", ylim=(0.7, max(10, 1.5 * counts.max())), xlabel="logprob", ylabel="sampled tokens")
        axes.yaxis.set_major_formatter(short_counts())
        axes.yaxis.set_minor_formatter(NullFormatter())

    return chart("Logprobs", source + (" The first bar holds all lower ones too." if first == 0 else ""), draw)


def _expert_load(shares: np.ndarray, source: str) -> Chart | None:
    if not shares.size:
        return None

    def draw(axes: Axes) -> None:
        # Smoothing keeps a busy expert from falling between pixels; repeating rows keeps it from blending layers.
        layers, experts = shares.shape
        edges = (-0.5, experts - 0.5, layers - 0.5, -0.5)
        image = axes.imshow(shares.repeat(64 // layers + 1, 0), cmap="Blues", vmin=0, aspect="auto", extent=edges)
        axes.figure.colorbar(image, format=PercentFormatter(1)).ax.spines[:].set_visible(False)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        axes.set(xlabel="expert", ylabel="layer")

    return chart("Expert load", f"Share of a layer's choices. {source}", draw)

"""Plots traces: their lengths over the whole dataset, and their rewards and tokens within one run."""

from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter
from polars import col

from tracemill.explore.dataset import Dataset
from tracemill.explore.plots.charts import BLUE, GREY, Chart, Mark, RunCharts, chart, point, short_counts
from tracemill.explore.runs import LOGPROB_EDGES, POLICY_REWARD, TokenSample, evenly_spaced, sampled
from tracemill.model.numbers import counted

_LENGTHS = {"nodes": "Messages", "replies": "Replies", "input_tokens": "Tokens in", "output_tokens": "Tokens out"}
_GROUPS_MEASURED = 20_000
_GROUPS_DRAWN = 50
_POINTS = 300


def length_charts(traces: pl.LazyFrame) -> list[Chart]:
    """Returns a histogram for each measure of length that the traces record."""
    tallies = {column: traces.drop_nulls(column).group_by(value=column).len().collect() for column in _LENGTHS}
    return [_histogram(column, counts) for column, counts in tallies.items() if counts.height]


def rollout_charts(dataset: Dataset, run: dict[str, Any], sample: TokenSample) -> RunCharts:
    """Returns the plots of one run's rewards and tokens. `run` is a row of `run_totals`."""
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
    return RunCharts(run["name"], run["path"], facts, [found for found in charts if found], run["run_id"])


def _histogram(column: str, counts: pl.DataFrame) -> Chart:
    """Plots how many traces have each length, up to the 99th percentile."""
    values, traces = (each.to_numpy() for each in counts.sort("value"))
    median, p99 = values[np.searchsorted(traces.cumsum(), traces.sum() * np.array([0.5, 0.99]))]
    # Every bar covers as many whole numbers as the next.
    width = int(p99) // 30 + 1
    heights = np.bincount(values.clip(0, p99) // width, traces)

    def mark(at: int) -> Mark:
        low = at * width
        high = int(values[-1]) if at == len(heights) - 1 else low + width - 1
        text = f"{low:,} to {high:,}: {counted(int(heights[at]), 'trace')}"
        return Mark((low - 0.5, low + width - 0.5), None, text, {"where": f"{column} BETWEEN {low} AND {high}"})

    def draw(axes: Axes) -> None:
        axes.bar(np.arange(len(heights)) * float(width) + (width - 1) / 2, heights, width * 0.88, color=BLUE)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
            axis.set_major_formatter(short_counts())
        axes.set(ylabel="traces")

    caption = f"Median {median:,}, most {values[-1]:,}. Known for {traces.sum():,}."
    caption += " The last bar holds the top 1%." if values[-1] > p99 else ""
    return chart(f"{_LENGTHS[column]} per trace", caption, draw, map(mark, np.flatnonzero(heights).tolist()))


def _reward_by_group(scored: pl.LazyFrame) -> Chart | None:
    """Plots the mean and the range of the rewards in a sample of groups."""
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
    marks = (
        Mark((at - 0.5, at + 0.5), None, f"A group with a mean reward of {mean:.3g}", {"group": group_id})
        for at, (group_id, mean) in enumerate(shown.select("group_id", "mean").iter_rows())
    )
    return chart("Reward by group", f"Mean and range. {flat:.0%} have no spread (grey).", draw, marks)


def _reward_by_length(scored: pl.LazyFrame, size: int) -> Chart | None:
    """Plots reward against output tokens for a sample of the `size` scored traces."""
    points = sampled(scored, "trace_id", size, _POINTS).drop_nulls("output_tokens").collect()
    if points.is_empty():
        return None

    def draw(axes: Axes) -> None:
        axes.scatter(points["output_tokens"], points["reward"], s=16, color=BLUE, alpha=0.55, linewidths=0)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        axes.xaxis.set_major_formatter(short_counts())
        axes.set(xlabel="tokens out", ylabel="reward")

    marks = (
        point(tokens, reward, f"Reward {reward:.3g}, {counted(tokens, 'token')}", trace=trace_id)
        for trace_id, tokens, reward in points.select("trace_id", "output_tokens", "reward").iter_rows()
    )
    return chart("Reward and length", f"{points.height:,} of {size:,} scored traces.", draw, marks)


def _logprobs(counts: np.ndarray, source: str) -> Chart | None:
    """Plots how many sampled tokens have each logprob."""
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
    """Plots each expert's share of its layer's choices as a heat map."""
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

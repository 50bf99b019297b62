"""Plots the ideas of one run. Scores of different runs are on different scales, so no plot mixes them."""

from collections import defaultdict
from typing import Any

import polars as pl
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator
from polars import col

from tracemill.explore.dataset import Dataset
from tracemill.explore.plots.charts import (
    BLUE,
    GREEN,
    GREY,
    INK,
    MOST_VECTOR_MARKS,
    ORANGE,
    Chart,
    Mark,
    RunCharts,
    bars,
    chart,
    label,
    point,
)
from tracemill.explore.runs import drawable

_TREE_SIZE = 200
_LABELLED_TREE_SIZE = 25
_BARS = 10
_COLOUR = pl.when(col("improvement") > 0).then(pl.lit(GREEN)).when(col("improvement") <= 0).then(pl.lit(ORANGE))


def idea_charts(dataset: Dataset, run: dict[str, Any]) -> RunCharts:
    """Returns the plots of one run's ideas. `run` is a row of `run_totals`."""
    ideas = (
        dataset.ideas.filter(col("run_id") == run["run_id"])
        .select("node_id", "parent_id", "step", "merged", "tokens", *map(drawable, ("score", "reward", "improvement")))
        .with_columns(colour=_COLOUR.otherwise(pl.lit(GREY)))
        .sort("step")
        .collect()
    )
    charts = [_tree(ideas), _best_so_far(ideas, run), _improvement_per_token(ideas)]
    facts = f"ideas {ideas.height:,} · scored {ideas['reward'].count():,} · merged {ideas['merged'].sum():,}"
    return RunCharts(run["name"], run["path"], facts, [found for found in charts if found], run["run_id"])


def tree_places(parents: dict[str, str | None]) -> dict[str | None, tuple[float, int]]:
    """Returns where to draw each idea, across and down. None is the root, and any parent that is not an idea."""
    children = defaultdict(list)
    for idea, parent in parents.items():
        children[parent if parent in parents else None].append(idea)
    depths: dict[str | None, int] = {}
    pending: list[tuple[str | None, int]] = [(None, 0)]
    while pending:
        node, depth = pending.pop()
        depths[node] = depth
        pending += [(child, depth + 1) for child in reversed(children[node])]
    across = {leaf: float(at) for at, leaf in enumerate(node for node in depths if not children[node])}
    for node in reversed(depths):
        if below := children[node]:
            across[node] = (across[below[0]] + across[below[-1]]) / 2
    return {node: (across[node], depth) for node, depth in depths.items()}


def _tree(ideas: pl.DataFrame) -> Chart:
    """Plots the earliest ideas as a tree, coloured by whether each beat its trunk."""
    first = ideas.head(_TREE_SIZE)
    places = tree_places(dict(first.select("node_id", "parent_id").iter_rows()))
    shown = [idea for idea in first.iter_rows(named=True) if idea["node_id"] in places]
    has_labels = len(shown) <= _LABELLED_TREE_SIZE

    def draw(axes: Axes) -> None:
        points = [places[idea["node_id"]] for idea in shown]
        edges = [(places.get(idea["parent_id"], places[None]), spot) for idea, spot in zip(shown, points, strict=True)]
        axes.add_collection(LineCollection(edges, colors=GREY, linewidths=1, zorder=1))
        across, down = zip(places[None], *points, strict=True)
        axes.scatter(
            across,
            down,
            s=110 if has_labels else 20,
            c=[INK, *(idea["colour"] for idea in shown)],
            edgecolors=["white", *("black" if idea["merged"] else "white" for idea in shown)],
            linewidths=1.6 if has_labels else 0.6,
        )
        if has_labels:
            for idea, spot in zip(shown, points, strict=True):
                axes.annotate(label(idea["node_id"]), spot, xytext=(8, 0), textcoords="offset points", va="center")
        axes.margins(0.08, 0.12)
        axes.invert_yaxis()
        axes.set_axis_off()

    caption = "Green beat the trunk that it started from, orange did not, grey is unknown. A ring marks a merge."
    if len(shown) < ideas.height:
        caption += f" {len(shown):,} of {ideas.height:,} are drawn, the earliest first."
    marks = (_idea_point(*places[idea["node_id"]], idea["node_id"]) for idea in shown)
    return chart("Idea tree", caption, draw, marks, wide=True)


def _idea_point(x: float, y: float, node_id: str) -> Mark:
    return point(x, y, f"Idea {node_id}", idea=node_id)


def best_scores(ideas: pl.DataFrame, baseline: float | None, direction: str | None) -> pl.Series:
    """Returns, for each idea, the best of the baseline and of the trusted scores up to that idea."""
    sign = -1 if direction == "minimize" else 1
    start = pl.lit(None if baseline is None else sign * baseline, pl.Float64)
    return ideas.select(sign * pl.max_horizontal("reward", start).cum_max().forward_fill()).to_series()


def _best_so_far(ideas: pl.DataFrame, run: dict[str, Any]) -> Chart | None:
    """Plots each idea's score, and the best score so far as a line."""
    if (scored := ideas.drop_nulls("reward")).is_empty():
        return None
    baseline = pl.DataFrame({"score": [run["baseline_score"]]}, {"score": pl.Float64}).select(drawable("score")).item()

    def draw(axes: Axes) -> None:
        if baseline is not None:
            axes.axhline(baseline, color=GREY, linestyle="--", linewidth=1)
        many = ideas.height > MOST_VECTOR_MARKS
        best = best_scores(ideas, baseline, run["metric_direction"])
        axes.step(ideas["step"], best, where="post", color=BLUE, zorder=4 if many else 2, rasterized=many)
        colours, size = scored["colour"].to_list(), 2 if many else 18
        axes.scatter(scored["step"], scored["score"], s=size, c=colours, zorder=3, rasterized=many)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.set(xlabel="order of proposal", ylabel="score")

    caption = f"{'Lower' if run['metric_direction'] == 'minimize' else 'Higher'} is better."
    caption += "" if baseline is None else " The baseline is dashed."
    marks = (_idea_point(*row) for row in scored.select("step", "score", "node_id").drop_nulls().iter_rows())
    return chart("Best score so far", caption, draw, marks)


def _improvement_per_token(ideas: pl.DataFrame) -> Chart | None:
    """Plots the ideas that gained most for the tokens that they cost."""
    with_cost = (
        ideas.filter(col("tokens") > 0).with_columns(rate=1000 * col("improvement") / col("tokens")).drop_nulls("rate")
    )
    if with_cost.is_empty():
        return None
    best = with_cost.sort("rate", descending=True, maintain_order=True).head(_BARS)
    names, rates = [label(name) for name in best["node_id"]], best["rate"].to_list()
    return chart(
        "Improvement per token spent",
        "Over the trunk, per 1,000 executor tokens." + (f" The best {_BARS}." if with_cost.height > _BARS else ""),
        lambda axes: bars(axes, names, rates, [f"{rate:+.3g}" for rate in rates], best["colour"].to_list()),
        (
            Mark((min(0, *rates), max(0, *rates)), (at - 0.5, at + 0.5), f"Idea {node_id}", {"idea": node_id})
            for at, node_id in enumerate(best["node_id"])
        ),
    )

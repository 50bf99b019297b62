"""Plots training runs by step. Runs are overlaid, each in one colour, and a run's evaluations are dashed."""

from typing import Any, NamedTuple

import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter
from polars import col

from tracemill.explore.dataset import Dataset
from tracemill.explore.plots.charts import BLUE, GREEN, INK, ORANGE, Chart, Mark, chart, point
from tracemill.explore.runs import PASS_RATE_BIN, PASS_RATE_BINS, drawable, sampled, table_or_empty
from tracemill.explore.search import equal_to
from tracemill.explore.statistics import PASS_THRESHOLD, STEP, by_step, by_task, scores_by_step
from tracemill.model.numbers import counted

# These must match `.run-0` and the following classes in the styles of the report and the viewer.
_COLOURS = (BLUE, ORANGE, GREEN, "#9a4fc4", "#c93552", INK)
_MOST_TRACES = 200_000
_MOST_POINTS = 200
_MOST_SCORES = 8
_FIGURES = {
    "zero_advantage_share": ("Zero advantage", "Rollouts that equal their group's mean, and so teach nothing."),
    "truncated_share": ("Truncated", "Rollouts that a turn or token limit ended."),
    "entropy": ("Entropy", "Per sampled token, as recorded."),
    "logprob_mismatch": ("Logprob mismatch", "Mean distance of the trainer's logprob from the sampler's."),
}


class Training(NamedTuple):
    """The plots of the runs with most steps, and what their legend needs."""

    # In the order of their colours.
    runs: list[dict[str, Any]]
    run_count: int
    is_sample: bool
    charts: list[Chart]


def training_charts(dataset: Dataset, runs: pl.DataFrame) -> Training | None:
    """Returns the plots of the runs with most steps, or None if no run has steps."""
    stepped = runs.filter(col("steps") > 0, col("usable") > 0).sort("steps", descending=True, maintain_order=True)
    shown = stepped.head(len(_COLOURS))
    if shown.is_empty():
        return None
    run_ids = shown["run_id"].to_list()
    traces = table_or_empty(dataset, "traces").filter(col("run_id").is_in(run_ids))
    # The sample takes whole groups, so that advantages stay what they are.
    size = int(shown["traces"].sum())
    by_group, tasks = (sampled(traces, key, size, _MOST_TRACES) for key in ("group_id", "task_key"))
    steps = by_step(by_group, table_or_empty(dataset, "messages")).collect()
    # Characters stand in for the runs that log no count of tokens.
    uncounted = steps.filter(col("mean_output_tokens").count().over("run_id") == 0)
    charts = [
        _curves("Reward", "The mean over a step's rollouts.", steps, "mean_reward", run_ids),
        *_score_curves(scores_by_step(by_group).collect(), run_ids),
        _curves("Length", "Tokens out per rollout.", steps, "mean_output_tokens", run_ids),
        _curves(
            "Length in characters",
            "Per rollout, where tokens were not counted.",
            uncounted,
            "mean_output_characters",
            run_ids,
        ),
        *(_curves(*texts, steps, column, run_ids) for column, texts in _FIGURES.items()),
        _pass_rates(by_task(tasks, PASS_THRESHOLD, ()).drop_nulls("pass_rate").collect(), run_ids),
    ]
    return Training(shown.to_dicts(), stepped.height, size > _MOST_TRACES, [found for found in charts if found])


def _score_curves(scores: pl.DataFrame, run_ids: list[str]) -> list[Chart | None]:
    """Plots each part of the reward. A run with only one score is skipped, since that is its reward."""
    parts = scores.filter(col("name").n_unique().over("run_id") > 1)
    names = parts.group_by("name").len().sort("len", "name", descending=[True, False])["name"].head(_MOST_SCORES)
    return [
        _curves(f"Score: {name}", "One part of the reward, unweighted.", parts.filter(name=name), "mean_score", run_ids)
        for name in sorted(names)
    ]


def _curves(title: str, caption: str, rows: pl.DataFrame, column: str, run_ids: list[str]) -> Chart | None:
    """Plots one column against the step, with a line for each run and phase. Returns None if it has no values."""
    known = rows.select(*STEP, value=drawable(column)).drop_nulls("value")
    if known.is_empty():
        return None
    # A long run is averaged over stretches of steps, so that the page does not grow with it.
    stretch = (pl.int_range(pl.len()) * _MOST_POINTS // pl.len()).over("run_id", "phase")
    points = (
        known.with_columns(stretch=stretch)
        .group_by("run_id", "phase", "stretch", maintain_order=True)
        .agg(col("step").mean(), col("value").mean().round_sig_figs(6), first=col("step").min(), last=col("step").max())
    )

    def mark(row: dict[str, Any]) -> Mark:
        first, last = row["first"], row["last"]
        steps = f"step = {first}" if first == last else f"step BETWEEN {first} AND {last}"
        text = f"Step {first}" if first == last else f"Steps {first} to {last}"
        where = f"{steps} AND {equal_to(phase=row['phase'], run_id=row['run_id'])}"
        return point(row["step"], row["value"], f"{text}: {row['value']:.4g}", where=where)

    def draw(axes: Axes) -> None:
        for (run_id, phase), line in points.group_by("run_id", "phase", maintain_order=True):
            is_eval = phase == "eval"
            axes.plot(
                line["step"],
                line["value"],
                color=_COLOURS[run_ids.index(run_id)],
                linewidth=1 if is_eval else 1.4,
                linestyle="--" if is_eval else "-",
                marker="o" if line.height < 12 else "",
                markersize=3,
                markerfacecolor="white" if is_eval else None,
            )
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
        axes.set(xlabel="step")
        if column.endswith("_share"):
            axes.set(ylim=(-0.04, 1.04))
            axes.yaxis.set_major_formatter(PercentFormatter(1))

    return chart(title, caption, draw, map(mark, points.iter_rows(named=True)))


def _pass_rates(tasks: pl.DataFrame, run_ids: list[str]) -> Chart | None:
    """Plots how many tasks of each run have each pass rate."""
    if tasks.is_empty():
        return None
    # One phase stands for each run: `train`, or else the unnamed one, or else `eval`.
    rank = col("phase").replace_strict({"train": 0, "eval": 2}, default=1)
    tasks = tasks.filter(rank == rank.min().over("run_id"))
    counts = tasks.group_by("run_id", "phase", place=PASS_RATE_BIN).len().sort("place", "run_id")
    present = [run_id for run_id in run_ids if run_id in counts["run_id"]]
    width = 0.85 / PASS_RATE_BINS / len(present)
    offsets = {run_id: (at - (len(present) - 1) / 2) * width for at, run_id in enumerate(present)}
    counts = counts.with_columns(across=col("place") / PASS_RATE_BINS + col("run_id").replace_strict(offsets))

    def mark(run_id: str, phase: str | None, place: int, count: int, across: float) -> Mark:
        text = f"{counted(count, 'task')} with a pass rate near {place / PASS_RATE_BINS:.0%}"
        behind: dict[str, str | int] = {"where": equal_to(run_id=run_id, phase=phase), "pass_rate": place}
        return Mark((across - width / 2, across + width / 2), None, text, behind)

    def draw(axes: Axes) -> None:
        for run_id in present:
            own = counts.filter(run_id=run_id)
            axes.bar(own["across"], own["len"], width, color=_COLOURS[run_ids.index(run_id)])
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        axes.set(xlim=(-0.07, 1.07), xlabel="pass rate", ylabel="tasks")

    caption = f"Over all training steps, or else evaluations. A reward of {PASS_THRESHOLD:g} or more passes."
    return chart("Pass rates", caption, draw, (mark(*row) for row in counts.iter_rows()))

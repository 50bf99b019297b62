"""Makes the page of `tracemill report`: a dataset as one HTML file that needs no network and runs no script."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jinja2
import polars as pl
from markupsafe import Markup
from polars import col

from tracemill.explore.dataset import Dataset
from tracemill.explore.paired import usual_comparisons
from tracemill.explore.plots.ideas import idea_charts
from tracemill.explore.plots.rollouts import length_charts, rollout_charts
from tracemill.explore.plots.training import training_charts
from tracemill.explore.plots.walltime import duration, time_charts
from tracemill.explore.runs import POLICY_REWARD, run_totals, sample_tokens, table_or_empty
from tracemill.explore.statistics import USABLE
from tracemill.explore.transcript import Transcript, Turn, read_transcript
from tracemill.explore.turn_html import said_html
from tracemill.folder import shards
from tracemill.model.escaping import for_terminal
from tracemill.pipeline.describe.card import KEPT, LOST, token_rows

_RUNS_PLOTTED = 6
_RUNS_LISTED = 50
_REJECTS_LISTED = 20
_REJECT_BYTES = 160

_CONVERSATIONS = 5
_OPENING_TURNS = 2
_LATER_TURNS = 12
# A trace with more messages than this is shown only if there is no shorter one.
_LONG_TRACE = 500


class Excerpt(NamedTuple):
    """A few turns of one conversation, as the report shows them."""

    # Why it was picked, such as `Highest reward`.
    why: str
    run: str
    trace: dict[str, Any]
    # The view whose rows decided the marks.
    view: str | None
    branch: int
    branches: int
    # A number stands for that many turns left out.
    turns: list[Turn | int]


def report_html(dataset: Dataset) -> str:
    """Returns the whole page. A section is left out if the folder has nothing to show in it."""
    runs = run_totals(dataset)
    page = templates("tracemill.explore").get_template("page.html")
    return page.render(
        folder_plots(dataset, runs) | run_plots(dataset, runs),
        name=dataset.manifest.get("name") or dataset.folder.rpartition("/")[2],
        manifest=dataset.manifest,
        token_tables=zip((KEPT, LOST), token_rows(dataset.manifest["views"]), strict=True),
        times=time_charts(table_or_empty(dataset, "timings"), runs),
        rejects=first_rejects(dataset),
        samples=_sample_conversations(dataset, runs),
    )


def folder_plots(dataset: Dataset, runs: pl.DataFrame) -> dict[str, Any]:
    """Returns the plots and tables of all runs together, which the viewer has too. `runs` is from `run_totals`."""
    return {
        "runs": runs.head(_RUNS_LISTED).to_dicts(),
        "run_count": runs.height,
        "run_figures": _run_figures(runs),
        "training": training_charts(dataset, runs),
        "comparisons": usual_comparisons(table_or_empty(dataset, "traces"), runs),
        "lengths": length_charts(table_or_empty(dataset, "traces")),
    }


def run_plots(dataset: Dataset, runs: pl.DataFrame) -> dict[str, Any]:
    """Returns the plots of the largest runs, one run at a time."""
    with_ideas = _largest(runs.filter(col("ideas") > 0), "ideas")
    with_traces = _largest(runs.filter(col("usable") > 0), "scored", "usable")
    tokens = sample_tokens(shards.shards_in(dataset.files), [run["run_id"] for run in with_traces])
    rollouts = (rollout_charts(dataset, run, tokens[run["run_id"]]) for run in with_traces)
    return {
        "idea_runs": [idea_charts(dataset, run) for run in with_ideas],
        "idea_run_count": runs.filter(col("ideas") > 0).height,
        "rollout_runs": sorted((run for run in rollouts if run.charts), key=lambda run: -len(run.charts)),
    }


def _largest(runs: pl.DataFrame, *sizes: str) -> list[dict[str, Any]]:
    """Returns the runs to plot: the largest by these columns."""
    return runs.sort(sizes, descending=True, maintain_order=True).head(_RUNS_PLOTTED).to_dicts()


def _run_figures(runs: pl.DataFrame) -> list[tuple[str, str, Callable[[float | None], str]]]:
    """Returns the title, column and format of each figure that some run has."""
    figures: list[tuple[str, str, Callable[[float | None], str]]] = [
        ("Traces", "traces", _whole),
        ("Usable", "usable", _whole),
        ("Scored", "scored", _whole),
        ("Mean reward", "mean_reward", _figure),
        ("Ideas", "ideas", _whole),
        ("Best gain", "best_gain", _figure),
        ("Tokens out", "output_tokens", _whole),
        ("Elapsed", "elapsed", duration),
        ("Summed time", "seconds", duration),
    ]

    def is_known(values: pl.Series) -> bool:
        # A count is 0 where there is nothing to count, while a measured figure is null.
        return bool(values.sum() if values.dtype.is_integer() else values.count())

    return [(title, name, spell) for title, name, spell in figures if is_known(runs[name])]


def first_rejects(dataset: Dataset) -> list[dict[str, Any]]:
    """Returns the first rejected records, each with the start of its bytes as text."""
    rejects = table_or_empty(dataset, "rejects").head(_REJECTS_LISTED).collect()
    return [row | {"raw": row["raw"][:_REJECT_BYTES].decode(errors="replace")} for row in rejects.iter_rows(named=True)]


def _sample_conversations(dataset: Dataset, runs: pl.DataFrame) -> list[Excerpt]:
    """Picks a few conversations to read, and cuts each to a bounded length."""
    if not {"traces", "messages"} <= set(dataset.tables):
        return []
    samples: dict[str, Excerpt] = {}
    for why, run, candidates in _candidates(dataset, runs):
        for trace_id in candidates.select("trace_id").collect().to_series():
            if trace_id not in samples:
                found = read_transcript(dataset.manifest, dataset.files, trace_id)
                samples[trace_id] = _excerpt(why, run["name"], found)
            if len(samples) == _CONVERSATIONS:
                return list(samples.values())
    return list(samples.values())


def _candidates(dataset: Dataset, runs: pl.DataFrame) -> Iterator[tuple[str, dict[str, Any], pl.LazyFrame]]:
    """Yields a reason, a run and some of its traces, in the order in which the report prefers them.

    First come the best and the worst of the run with most rewards, then a trace of each format, then more of any.
    """
    traces = dataset.traces.filter(col("nodes") > 0)
    length = col("nodes").clip(lower_bound=_LONG_TRACE)
    for run in runs.filter(col("scored") > 1).top_k(1, by=["scored", "run_id"]).iter_rows(named=True):
        scored = traces.filter(col("run_id") == run["run_id"], POLICY_REWARD.is_not_null())
        yield "Highest reward", run, scored.bottom_k(1, by=[-col("reward"), length, "trace_id"])
        yield "Lowest reward", run, scored.bottom_k(1, by=["reward", length, "trace_id"])
    ranked = runs.filter(col("traces") > 0).sort(col("usable") == 0, maintain_order=True)
    one_of_each_format = ranked.unique("format", keep="first", maintain_order=True)
    for chosen, count in ((one_of_each_format, 1), (ranked.head(_CONVERSATIONS), _CONVERSATIONS)):
        for run in chosen.iter_rows(named=True):
            own = traces.filter(col("run_id") == run["run_id"])
            yield f"From {run['format']}", run, own.sort(~USABLE, length, "trace_id").head(count)


def _excerpt(why: str, run: str, found: Transcript) -> Excerpt:
    """Takes from the branch that trains most its opening, and the turns from just before its first trained one."""
    branch, turns = max(enumerate(found.branches), key=lambda numbered: sum(turn.trained for turn in numbered[1]))
    first_trained = next((at for at, turn in enumerate(turns) if turn.trained), 0)
    start = max(_OPENING_TURNS, first_trained - 2)
    end = start + _LATER_TURNS
    shown: list[Turn | int] = [*turns[:_OPENING_TURNS], start - _OPENING_TURNS, *turns[start:end], len(turns[end:])]
    return Excerpt(why, run, found.trace, found.view, branch, len(found.branches), [part for part in shown if part])


def templates(*packages: str) -> jinja2.Environment:
    """Returns the templates of these packages, which escape all that they print, with the filters that they share."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(list(map(jinja2.PackageLoader, packages))),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"logged": _logged, "whole": _whole, "figure": _figure, "duration": duration}
    environment.globals["said"] = lambda *arguments, **settings: Markup(said_html(*arguments, **settings))
    return environment


def _logged(text: str | None, most: int = 120) -> str:
    """Cuts logged text short and spells out its control characters. The template escapes its markup."""
    if text is None:
        return "–"
    rest = f"… [{len(text) - most:,} more]" if len(text) > most else ""
    return for_terminal(text[:most].replace("\r\n", "\n")) + rest


def _whole(number: float | None) -> str:
    return "–" if number is None else f"{number:,.0f}"


def _figure(number: float | None) -> str:
    return "–" if number is None else f"{number:.4g}"

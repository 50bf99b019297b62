"""A few conversations to read, cut to a bounded length."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import polars as pl
from polars import col

from tracemill.explore.dataset import Dataset
from tracemill.explore.report.runs import POLICY_REWARD, USABLE
from tracemill.explore.transcript import Transcript, Turn, find_trace, transcript
from tracemill.storage.blobs import Blob

_CONVERSATIONS = 5
_OPENING_TURNS = 2
_LATER_TURNS = 12
# A trace with more messages than this is shown only if there is no shorter one.
_LONG_TRACE = 500


class Sample(NamedTuple):
    why: str
    run: str
    trace: dict[str, Any]
    # The view whose rows decided the marks.
    view: str | None
    branch: int
    branches: int
    # A number stands for that many turns left out.
    turns: list[Turn | int]


def sample_conversations(dataset: Dataset, files: Mapping[str, Blob], runs: pl.DataFrame) -> list[Sample]:
    if not {"traces", "messages"} <= set(dataset.tables):
        return []
    samples: dict[str, Sample] = {}
    for why, run, candidates in _choices(dataset, runs):
        for trace_id in candidates.select("trace_id").collect().to_series():
            if trace_id not in samples:
                found = transcript(dataset.manifest, files, *find_trace(files, trace_id))
                samples[trace_id] = _sample(why, run["name"], found)
            if len(samples) == _CONVERSATIONS:
                return list(samples.values())
    return list(samples.values())


def _choices(dataset: Dataset, runs: pl.DataFrame) -> Iterator[tuple[str, dict[str, Any], pl.LazyFrame]]:
    """The best and the worst of the run with most rewards, then a trace of each format, then more of any."""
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


def _sample(why: str, run: str, found: Transcript) -> Sample:
    """The branch that trains most: its opening, then the turns from just before the first trained one."""
    branch, turns = max(enumerate(found.branches), key=lambda numbered: sum(turn.trained for turn in numbered[1]))
    first_trained = next((at for at, turn in enumerate(turns) if turn.trained), 0)
    start = max(_OPENING_TURNS, first_trained - 2)
    end = start + _LATER_TURNS
    shown: list[Turn | int] = [*turns[:_OPENING_TURNS], start - _OPENING_TURNS, *turns[start:end], len(turns[end:])]
    return Sample(why, run, found.trace, found.view, branch, len(found.branches), [part for part in shown if part])

"""Gathers what the pages about many traces show: the overview, the list, the idea tree and the verdicts."""

import math
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

import msgspec
import polars as pl
from polars import col
from starlette.responses import RedirectResponse, Response

from tracemill.errors import TracemillError, UsageError
from tracemill.explore import report
from tracemill.explore.plots.ideas import tree_places
from tracemill.explore.runs import run_totals, table_or_empty
from tracemill.explore.search import equal_to
from tracemill.explore.trace_list import PLACE, Number, Query
from tracemill.explore.transcript import SIGNALS, open_tree, signals_in_words
from tracemill.pipeline.select.verdicts import Placed, Target, Verdict, stray_warnings
from tracemill.viewer.folder import Build
from tracemill.viewer.review import Review

_ROWS = 50
# How long a list goes on counting once its page is full.
_COUNTING_SECONDS = 0.25
_LIST_COLUMNS = ("opening", "format", "step", "phase", "reward", "nodes", "output_tokens", *SIGNALS)
_IDEA_IN_CALL = re.compile(r'"node_id"\s*:\s*"([^"]*)"')
_TRACES_WITH_IDEAS = 20
# Matplotlib's settings are global.
_DRAWING = threading.Lock()

T = TypeVar("T")


class Page(NamedTuple):
    template: str
    values: dict[str, Any]
    status: int = 200


class Visit(NamedTuple):
    """One request for a page."""

    build: Build
    # None for a release.
    review: Review | None
    # The parameters in its address.
    given: dict[str, str]
    # The plots that it waits for. Only a page that is already on the screen waits for any.
    awaited: list[str]

    def parsed(self, kind: type[T]) -> T:
        """Returns the parameters that a struct declares."""
        try:
            return msgspec.convert(self.given, kind, strict=False)
        except msgspec.ValidationError as error:
            raise UsageError(f"The address is not valid: {error}") from None

    @property
    def verdicts(self) -> dict[Target, Verdict]:
        return self.review.placed(self.build).verdicts if self.review else {}


class Position(msgspec.Struct):
    """The parameters of an address that are no part of its `Query`."""

    id: str = ""
    # A position in a list, or among a trace's turns or tokens.
    start: Number = 0
    # The position in the list at which a trace was opened.
    at: Number | None = None
    node: Number | None = None
    backward: bool = False
    count: bool = False


def page_start(at: int | None) -> int | None:
    """Returns where the page of a list begins that has this position, or None for the first page."""
    return max(0, at or 0) // _ROWS * _ROWS or None


def url(path: str, query: Query | None = None, /, **changes: object) -> str:
    """Returns the address of a page, with the fields of a query and other parameters. None leaves one out."""
    fields = (msgspec.to_builtins(query) if query else {}) | changes
    given = {name: 1 if value is True else value for name, value in fields.items() if value not in (None, "")}
    return f"{path}?{urlencode(given)}" if given else path


def overview(visit: Visit) -> Page:
    """The counts come at once. The page then asks again, and waits for the first plots, and then for the rest."""
    build = visit.build
    for name, draw in (("folder", report.folder_plots), ("runs", report.run_plots)):
        if name in visit.awaited:
            with _DRAWING:
                if name not in build.plots:
                    build.plots[name] = draw(build.dataset, run_totals(build.dataset))
    views = {}
    for name, entry in build.dataset.manifest["views"].items():
        sources = entry.get("sources", {})
        lost = sum((Counter(source["tokens_lost"]) for source in sources.values()), Counter())
        trained = Counter({source: counts["trained_tokens"] for source, counts in sources.items()})
        views[name] = {**entry, "trained": +trained, "lost": lost}
    is_training_run = build.dataset.traces.select(2 * col("step").count() > pl.len()).collect().item()
    values = {"views": views, "drawn": build.plots, "rejects": report.first_rejects(build.dataset)}
    return Page("overview.html", values | {"behind": _behind, "is_training_run": is_training_run})


def _behind(mark: Mapping[str, str | int], run_id: str | None = None) -> str:
    """Returns the address of what lies behind a bar or point. Behind a plot without any are the traces of its run."""
    if "idea" in mark:
        return f"{url('/ideas', id=run_id)}#idea-{quote(str(mark['idea']))}"
    for kind in ("trace", "group"):
        if kind in mark:
            return url(f"/{kind}", id=mark[kind])
    return url("/traces", **mark) if mark else url("/traces", where=run_id and equal_to(run_id=run_id))


def traces(visit: Visit) -> Page:
    query, position, build = visit.parsed(Query), visit.parsed(Position), visit.build
    start = position.start
    values: dict[str, Any] = {"query": query, "start": start, "size": _ROWS, "rows": [], "error": None}
    try:
        found = build.listed(query, math.inf if position.count else start + _ROWS + 1, _COUNTING_SECONDS)
    except TracemillError as error:
        return Page("traces.html", values | {"error": str(error).removeprefix("--where ")}, 400)
    values |= {"total": found.places.height, "is_complete": found.is_complete}
    if (places := found.places.slice(start, _ROWS)).height:
        listed = build.traces_at(places, _LIST_COLUMNS, query.view or None).with_columns(signals=signals_in_words())
        verdicts = visit.verdicts
        on_replies = Counter(target[:2] for target in verdicts if target.node is not None)
        values["rows"] = [
            row | {"verdict": verdicts.get(Target(*place)), "on_replies": on_replies[place]}
            for row, place in zip(listed.to_dicts(), listed[PLACE].iter_rows(), strict=True)
        ]
        values["known"] = {column.name for column in listed if column.count()}
    return Page("traces.html", values)


def neighbour(visit: Visit) -> Response:
    """Leads from a trace to the next or previous one of its list, and from either end back to the list."""
    query, position, build = visit.parsed(Query), visit.parsed(Position), visit.build
    shard, row = build.place_of(position.id)
    for least in ((position.at or 0) + 2, math.inf):
        places = build.listed(query, least).places
        found = places.select(((col("shard") == shard) & (col("row") == row)).arg_true()).to_series()
        if len(found) and found[0] + 1 < places.height:
            break
    # A trace can leave its list in a rebuild, as after a bad verdict. The next one then has its position.
    before, after = (found[0] - 1, found[0] + 1) if len(found) else ((position.at or 0) - 1, position.at or 0)
    at = before if position.backward else after
    if not 0 <= at < places.height:
        return RedirectResponse(url("/traces", query, start=page_start(before)), 303)
    trace = build.traces_at(places.slice(at, 1), []).row(0, named=True)
    return RedirectResponse(url("/trace", query, id=trace["trace_id"], at=at, node=trace.get("node")), 303)


def ideas(visit: Visit) -> Page:
    dataset = visit.build.dataset
    runs = run_totals(dataset).filter(col("ideas") > 0).sort("ideas", descending=True, maintain_order=True)
    wanted = visit.parsed(Position).id
    if (chosen := runs.filter(run_id=wanted) if wanted else runs).is_empty():
        raise TracemillError(f"No run with the id {wanted!r} has ideas." if wanted else "No run here has ideas.")
    run = chosen.row(0, named=True)
    own = dataset.ideas.filter(run_id=run["run_id"]).sort("step").collect()
    by_id = {idea["node_id"]: idea for idea in own.iter_rows(named=True)}
    order = tree_places(dict(own["node_id", "parent_id"].iter_rows()))
    # Ideas whose parents form a ring are reached from no root.
    depths = {name: depth for name, (_, depth) in order.items() if name is not None}
    depths |= {name: 1 for name in by_id if name not in depths}
    turns = _turns_of_ideas(visit.build, run["run_id"])
    tree = [by_id[name] | {"depth": depth, "turns": turns[name]} for name, depth in depths.items()]
    return Page("ideas.html", {"runs": runs.head(200).to_dicts(), "run": run, "tree": tree})


def _turns_of_ideas(build: Build, run_id: str) -> dict[str, list[tuple[str, str, int]]]:
    """Returns, for each idea, the turns that proposed it or named it in a call: a label, the trace and the node."""
    found = defaultdict(list)
    calls = table_or_empty(build.dataset, "calls").filter(run_id=run_id).select("idea_ids", "trace_id", "node")
    for idea, trace_id, node in calls.explode("idea_ids").drop_nulls().collect().iter_rows():
        found[idea].append(("Proposed", trace_id, node))
    places = build.listed(Query(where=equal_to(run_id=run_id)), math.inf).places
    for place in places.head(_TRACES_WITH_IDEAS if "messages" in build.dataset.tables else 0).iter_rows():
        with open_tree(build.dataset.files, place) as tree:
            for node, own_calls in enumerate(tree.column("tool_calls")):
                for call in own_calls or ():
                    for idea in dict.fromkeys(_IDEA_IN_CALL.findall(call["arguments"] or "")):
                        found[idea].append((call["name"], tree.trace["trace_id"], node))
    return found


def verdicts(visit: Visit) -> Page:
    if visit.review is None:
        raise TracemillError("A release takes no verdicts. View the built folder that it came from.")
    placed: Placed = visit.review.placed(visit.build)
    start = visit.parsed(Position).start
    shown = list(reversed(placed.verdicts.items()))[start : start + _ROWS]
    rows = []
    if shown:
        places = pl.DataFrame([target[:2] for target, _ in shown], dict.fromkeys(PLACE, pl.UInt32), orient="row")
        found = visit.build.traces_at(places.unique(), ["opening"])
        at = {(trace["shard"], trace["row"]): trace for trace in found.to_dicts()}
        rows = [at[target[:2]] | {"node": target.node, "verdict": verdict} for target, verdict in shown]
    tally = Counter((target.node is None, verdict.verdict) for target, verdict in placed.verdicts.items())
    values = {"rows": rows, "start": start, "size": _ROWS, "total": len(placed.verdicts), "tally": tally}
    command = visit.review.command(visit.build.dataset)
    return Page("verdicts.html", values | {"strays": stray_warnings(placed.strays), "command": command})

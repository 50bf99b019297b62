"""One trace as conversations, with each turn marked by what the loss will do with it."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from polars import col

from tracemill.errors import TracemillError
from tracemill.folder import shards
from tracemill.folder.frames import decision_files, scan
from tracemill.folder.manifest import Manifest, made_views
from tracemill.folder.schema.views import VIEW_ROWS, Decision, Loss
from tracemill.folder.trees import Node, leaves, path_to, trees
from tracemill.model.numbers import counted
from tracemill.options.building import FAULTS, masked_kinds
from tracemill.pipeline.select.filters import UNUSABLE
from tracemill.storage.blobs import Blob
from tracemill.views.edits.editor import MASK, TRANSFORM
from tracemill.views.trainer_json import text_of
from tracemill.views.view_input import TOO_LONG

# The views that say which nodes they train, in the order in which they are believed.
_NAMING_VIEWS = ("sft", "sft-tokens")
_MARKED_BY = ("outcome", "faults", "incomplete", "interruption")


class Turn(NamedTuple):
    number: int
    node: Node
    trained: bool
    # For an assistant turn that is not trained here, why not.
    note: str | None
    # Such as a result's `failed`, or a reply's `malformed call`.
    went_wrong: list[str]

    @property
    def heading(self) -> str:
        remarks = "; ".join(filter(None, ["trained" if self.trained else self.note, *self.went_wrong]))
        return f"[{self.number}] {self.node.role}" + (f" ({remarks})" if remarks else "")


class Transcript(NamedTuple):
    trace: dict[str, Any]
    # Every root-to-leaf path, in leaf order.
    branches: list[list[Turn]]
    # The view whose rows decided the marks, or None if they show only what could be trained.
    view: str | None
    # What each view did with the trace, in words.
    verdicts: list[str]


def find_trace(files: Mapping[str, Blob], trace_id: str) -> tuple[int, int]:
    """The shard and row of the trace with this id, of the only one whose id starts so, or the first of this content."""
    found = []
    for number, shard in shards.shards_in(files).items():
        ids = shards.read(shard, "traces", ["trace_id"])["trace_id"].combine_chunks()
        if (row := ids.index(trace_id).as_py()) >= 0:
            return number, row
        found += [(number, row) for row in pc.indices_nonzero(_may_be(ids, trace_id))[:2].to_pylist()]
    for number, shard in () if found else shards.shards_in(files).items():
        if (row := pc.index(shards.read(shard, "traces", ["content_id"])["content_id"], trace_id).as_py()) >= 0:
            return number, row
    if len(found) != 1:
        how_many = "more than one trace" if found else "no trace"
        raise TracemillError(f"{how_many} has an id that starts with {trace_id!r}. `tracemill list` gives the ids.")
    return found[0]


def _may_be(ids: pa.Array, shortened: str) -> pa.Array:
    """`shortened` is the start of an id, or `START..END`."""
    start, _, end = shortened.partition("..")
    return pc.or_(pc.starts_with(ids, shortened), pc.and_(pc.starts_with(ids, start), pc.ends_with(ids, end)))


def decisions_on(files: Mapping[str, Blob], trace_id: str) -> dict[str, Decision]:
    """By view. Empty for a release, and for a folder from before decisions were recorded."""
    found = scan(decision_files(files), Decision).filter(trace_id=trace_id).collect()
    decisions = {}
    for row in found.to_dicts():
        row["tokens_lost"] = [Loss(**loss) for loss in row["tokens_lost"] or ()]
        decisions[row["view"]] = Decision(**row)
    return decisions


def verdict(decision: Decision, options: Mapping[str, Any]) -> str:
    def with_value(reason: str) -> str:
        value = options.get(reason.removeprefix("--").replace("-", "_")) if reason.startswith("--") else None
        value = sorted(masked_kinds(options.get("mask", ()))) if reason == MASK else value
        value = [f"{name}={share}" for name, share in value.items()] if type(value) is dict else value
        values = value if type(value) is list else [] if value is None or type(value) is bool else [value]
        return " ".join([reason, *map(str, values)])

    if decision.reason is not None:
        facts = [f"left out: {with_value(decision.reason)}"]
    elif decision.rows:
        facts = [
            f"{counted(decision.rows, 'row')} in {decision.split}",
            counted(decision.trained_tokens, "trained token"),
        ]
    else:
        facts = [f"the rejected side of a row in {decision.split}"]
    rows_lost = Counter(decision.rows_left_out or ())
    facts += [f"{counted(n, 'row')} left out: {with_value(why)}" for why, n in rows_lost.items()]
    losses = (
        loss
        for loss in decision.tokens_lost or ()
        if loss.reason not in (decision.reason, *(decision.rows_left_out or ()))
    )
    facts += [f"{counted(loss.tokens, 'token')} not trained: {with_value(loss.reason)}" for loss in losses]
    facts += [f"a copy of {decision.copy_of}"] if decision.copy_of else []
    facts += [f"paired with {decision.paired_with}"] if decision.paired_with else []
    return f"{decision.view}: {', '.join(facts)}"


def transcript(manifest: Manifest, files: Mapping[str, Blob], shard: int, row: int) -> Transcript:
    if "messages" not in manifest["tables"]:
        raise TracemillError("this release holds no messages. Show the built folder, or release with --table messages.")
    (trace, nodes, candidates, marks), *_ = (
        (tree.trace, tree.nodes, tree.branches(), {name: tree.column(name) for name in _MARKED_BY})
        for tree in trees(shards.shards_in(files)[shard], rows=[row])
    )
    options, decisions = manifest["options"], decisions_on(files, trace["trace_id"])
    if options.get("no_reasoning"):
        nodes = [msgspec.structs.replace(node, content=text_of(node, False), reasoning=None) for node in nodes]
    summarised = set() if options.get("train_summaries") else {n for n, node in enumerate(nodes) if node.summarised}
    for number in summarised:
        nodes[number] = msgspec.structs.replace(nodes[number], reasoning=None)
    view = next((view for view in _NAMING_VIEWS if view in made_views(manifest)), None)
    home = {node: branch.number for branch in candidates for node in branch.trained}
    unusable = pl.DataFrame([{name: trace[name] for name in UNUSABLE.meta.root_names()}]).select(UNUSABLE).item()
    held_back = {node: why for node in home if (why := _held_back(node, marks, options))}
    trained = _trained_in(files, view, trace["trace_id"]) if view else set() if unusable else home.keys() - held_back

    def why_untrained(number: int) -> str:
        if nodes[number].withdrawn or not nodes[number].sampled:
            return "withdrawn" if nodes[number].withdrawn else "not sampled here"
        if number in held_back or view not in decisions:
            return held_back.get(number) or unusable or f"left out of {view}"
        decision = decisions[view]
        cuts = (loss.reason for loss in decision.tokens_lost or () if loss.reason in (TOO_LONG, TRANSFORM))
        reasons = [decision.reason] if decision.reason else dict.fromkeys([*(decision.rows_left_out or ()), *cuts])
        return ": ".join(filter(None, [f"left out of {view}", " or ".join(reasons)]))

    def turn(branch: int, number: int) -> Turn:
        node, is_trained, note = nodes[number], number in trained and home.get(number, branch) == branch, None
        if not is_trained and (number in trained or node.role == "assistant"):
            note = f"trained in branch {home[number]}" if number in trained else why_untrained(number)
        went_wrong = [f"{kind} call" for kind in marks["faults"][number] or () if not (note or "").startswith("masked")]
        went_wrong += [outcome] if (outcome := marks["outcome"][number]) not in (None, "ok") else []
        went_wrong += ["interruption"] if marks["interruption"][number] else []
        went_wrong += ["its reasoning is only a summary, and is left out"] if number in summarised else []
        return Turn(number, node, is_trained, note, went_wrong)

    parents = [node.parent for node in nodes]
    paths = [[turn(branch, node) for node in path_to(parents, leaf)] for branch, leaf in enumerate(leaves(parents))]
    verdicts = [verdict(decisions[name], options) for name in manifest["views"] if name in decisions]
    return Transcript(trace, paths, view, verdicts)


def _held_back(node: int, marks: Mapping[str, list[Any]], options: Mapping[str, Any]) -> str | None:
    """Why this one reply stays out of the loss, whatever becomes of its trace."""
    if (why := marks["incomplete"][node]) and not options.get("train_incomplete"):
        return f"incomplete: {why}"
    masked = [kind for kind in marks["faults"][node] or () if kind in masked_kinds(options.get("mask", ()))]
    return f"masked: {', '.join(masked)} call" if masked else None


def _trained_in(files: Mapping[str, Blob], view: str, trace_id: str) -> set[int]:
    rows = scan(shards.view_files(files, view).values(), VIEW_ROWS[view]).filter(trace_id=trace_id)
    return {node for nodes in rows.select("nodes").collect()["nodes"].to_list() for node in nodes}


SIGNALS = ("tool_calls", *(f"{kind}_calls" for kind in FAULTS), "interruptions", "finished", "truncated", "ok")


def signals_in_words() -> pl.Expr:
    """Only what is amiss. Empty if nothing is."""
    counts = [pl.when(col(f"{kind}_calls") > 0).then(pl.format(f"{{}} {kind}", f"{kind}_calls")) for kind in FAULTS]
    states = {
        "interrupted": col("interruptions") > 0,
        "unfinished": ~col("finished"),
        "truncated": col("truncated"),
        "error": ~col("ok"),
    }
    words = [pl.when(holds).then(pl.lit(word)) for word, holds in states.items()]
    return pl.concat_str(*counts, *words, separator=", ", ignore_nulls=True)

"""Reads one trace as conversations, with each turn marked by what the loss does with it.

A `Transcript` holds no layout. `tracemill show`, the viewer, the notebook display and the report each lay it out.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from polars import col

from tracemill.errors import TracemillError
from tracemill.explore.readable import Piece, pieces
from tracemill.folder import shards
from tracemill.folder.frames import decision_files, scan
from tracemill.folder.manifest import Manifest, made_views
from tracemill.folder.media import Media
from tracemill.folder.paths import decisions_path, parse_path
from tracemill.folder.schema.tables import TABLES
from tracemill.folder.schema.views import VIEW_ROWS, Decision, Loss
from tracemill.folder.trees import MessageBatch, Tree, leaves, path_to, trees
from tracemill.model.message import Message
from tracemill.model.numbers import counted
from tracemill.options import Options
from tracemill.options.building import FAULTS, masked_kinds
from tracemill.options.parsing import declared
from tracemill.pipeline.select.filters import UNUSABLE
from tracemill.pipeline.select.verdicts import Anchors
from tracemill.storage.blobs import Blob
from tracemill.views.edits.editor import without_reasoning
from tracemill.views.reasons import Reason
from tracemill.views.trainer_json import message_dict

# The views whose rows list the nodes that they train. The first that a build made decides the marks.
_VIEWS_WITH_NODES = ("vision", "sft", "sft-tokens")
_OPTION_OF_FLAG = {option.spelling: name for name, option in declared(Options).items()}

# The shard and the row of a trace.
Place = tuple[int, int]

# The columns of `traces` that `signals_in_words` describes.
SIGNALS = ("tool_calls", *(f"{kind}_calls" for kind in FAULTS), "interruptions", "finished", "truncated", "ok")


class Turn(NamedTuple):
    """One message of a branch, with what training does with it."""

    number: int
    node: Message
    trained: bool
    # For an assistant turn that is not trained here, why not.
    note: str | None
    # Such as a result's `failed`, or a reply's `malformed call`.
    went_wrong: list[str]

    @property
    def heading(self) -> str:
        """Returns the turn's number, role and remarks, as in `[3] assistant (trained)`."""
        remarks = "; ".join(filter(None, ["trained" if self.trained else self.note, *self.went_wrong]))
        return f"[{self.number}] {self.node.role}" + (f" ({remarks})" if remarks else "")

    @property
    def pieces(self) -> list[Piece]:
        """Returns what the message says: its reasoning, text, attachments and calls."""
        return list(pieces(message_dict(self.node)))


class Transcript(NamedTuple):
    """One trace, ready to be shown."""

    # Its row in `traces`.
    trace: dict[str, Any]
    # Every root-to-leaf path, in leaf order.
    branches: list[list[Turn]]
    # The view whose rows decided the marks, or None if they show only what could be trained.
    view: str | None
    # What each view did with the trace, in words.
    verdicts: list[str]
    # What went wrong in the trace, such as `2 failed, truncated`. Empty if nothing did.
    signals: str
    # What a verdict on the trace, or on one of its replies, is tied to.
    anchors: Anchors

    @property
    def meaning_of_marks(self) -> str:
        """Returns the words that complete "Marked turns are ..."."""
        return f"in the loss of {self.view}" if self.view else "trainable"

    def without_repeats(self) -> Iterator[tuple[list[int], list[Turn]]]:
        """Yields, for each branch, the numbers of the turns that only repeat an earlier one, and its other turns."""
        seen: set[int] = set()
        for turns in self.branches:
            shared = {turn.number for turn in turns if turn.number in seen and not turn.trained}
            seen.update(turn.number for turn in turns)
            yield sorted(shared), [turn for turn in turns if turn.number not in shared]


def read_transcript(
    manifest: Manifest, files: Mapping[str, Blob], trace_id: str, place: Place | None = None, *, inline: bool = True
) -> Transcript:
    """Reads one trace and marks its turns. It takes any id that `find_trace` does, and is quicker with its place.

    Without `inline`, attachments stay references to `tables/media`.
    """
    place = place or find_trace(files, trace_id)
    if "messages" not in manifest["tables"]:
        raise TracemillError("this release holds no messages. Show the built folder, or release with --table messages.")
    with open_tree(files, place) as tree:
        if inline:
            tree.nodes = list(map(Media.of_folder(files).inlined, tree.nodes))
        marker, anchors = _TurnMarker(tree, manifest, files, place[0]), Anchors(tree)
    parents = marker.parents
    branches = [
        [marker.turn(branch, node) for node in path_to(parents, leaf)] for branch, leaf in enumerate(leaves(parents))
    ]
    decisions = [marker.decisions[view] for view in manifest["views"] if view in marker.decisions]
    verdicts = [describe_decision(decision, manifest["options"]) for decision in decisions]
    signals = _evaluate(signals_in_words(), marker.trace)
    return Transcript(marker.trace, branches, marker.view, verdicts, signals, anchors)


@contextmanager
def open_tree(files: Mapping[str, Blob], place: Place) -> Iterator[Tree]:
    """Yields the message tree of the trace at a place, which can be read until the block ends."""
    for tree in trees(shards.shards_in(files)[place[0]], rows=[place[1]]):
        own = _OwnMessages(tree)
        yield Tree(tree.row, tree.trace, own, 0, partial(own.at, np.arange(tree.size)))


class _OwnMessages(MessageBatch):
    """The messages of one trace, so that none of the many beside it in its row group becomes a Python object."""

    def __init__(self, tree: Tree) -> None:
        vars(self).update(vars(tree.batch))
        self._own_rows = pa.array(range(tree.first, tree.first + tree.size), pa.int64())

    def table(self, columns: Sequence[str] | None = None) -> pa.Table:
        return super().table(columns).take(self._own_rows)


class _TurnMarker:
    """Works out, for each message of one trace, whether it is trained, and if not then why."""

    def __init__(self, tree: Tree, manifest: Manifest, files: Mapping[str, Blob], shard: int) -> None:
        options = manifest["options"]
        self.trace, self.parents = tree.trace, tree.column("parent")
        self.decisions = decisions_on(
            files, self.trace["trace_id"], None if "preference" in manifest["views"] else shard
        )
        self.view = next((view for view in _VIEWS_WITH_NODES if view in made_views(manifest)), None)

        self._nodes = list(tree.nodes)
        self._faults, self._outcomes = tree.column("faults"), tree.column("outcome")
        self._interruptions = tree.column("interruption")
        self._hidden_summaries: set[int] = set()
        self._hide_untrained_reasoning(options)

        # For each reply that could be trained, the branch that would train it.
        self._branch_of = {node: branch.number for branch in tree.branches() for node in branch.trained}
        self._why_unusable: str | None = _evaluate(UNUSABLE, self.trace)
        # The replies that stay out of the loss whatever becomes of their trace, each with a note.
        self._incomplete: dict[int, str] = {}
        self._masked: dict[int, str] = {}
        self._hold_back_replies(tree.column("incomplete"), options)

        if self.view:
            rows = rows_of_trace(manifest, files, self.view, shard, self.trace["trace_id"]).select("nodes").collect()
            self._trained = {node for nodes in rows["nodes"].to_list() for node in nodes}
        elif self._why_unusable:
            self._trained = set()
        else:
            self._trained = self._branch_of.keys() - self._incomplete.keys() - self._masked.keys()

    def turn(self, branch: int, number: int) -> Turn:
        """Returns a message as it stands in one branch."""
        node, note = self._nodes[number], None
        home = self._branch_of.get(number, branch)
        if number not in self._trained:
            note = self._why_untrained(number) if node.role == "assistant" else None
        elif home != branch:
            note = f"trained in branch {home}"
        is_trained = number in self._trained and home == branch
        return Turn(number, node, is_trained, note, self._went_wrong(number, note))

    def _hide_untrained_reasoning(self, options: Mapping[str, Any]) -> None:
        """Takes out the reasoning that the build's views leave out."""
        for number, node in enumerate(self._nodes):
            if options.get("no_reasoning"):
                node = without_reasoning(node)
            if node.summarised and not options.get("train_summaries"):
                node = msgspec.structs.replace(node, reasoning=None)
                self._hidden_summaries.add(number)
            self._nodes[number] = node

    def _hold_back_replies(self, why_incomplete: list[str | None], options: Mapping[str, Any]) -> None:
        """Notes the replies that the build leaves untrained for being incomplete or masked."""
        masked = masked_kinds(options.get("mask", ()))
        for number in self._branch_of:
            if why_incomplete[number] and not options.get("train_incomplete"):
                self._incomplete[number] = f"incomplete: {why_incomplete[number]}"
            elif kinds := [kind for kind in self._faults[number] or () if kind in masked]:
                self._masked[number] = f"masked: {', '.join(kinds)} call"

    def _why_untrained(self, number: int) -> str:
        """Returns the note on a reply that no branch trains."""
        if self._nodes[number].withdrawn:
            return "withdrawn"
        if not self._nodes[number].sampled:
            return "not sampled here"
        if note := self._incomplete.get(number) or self._masked.get(number):
            return note
        left_out = f"left out of {self.view}"
        if self.view not in self.decisions:
            return self._why_unusable or left_out
        decision = self.decisions[self.view]
        if decision.reason:
            return f"{left_out}: {decision.reason}"
        # A decision does not say which reply each reason cost, so all that could apply are named.
        losses = (loss.reason for loss in decision.tokens_lost or ())
        cuts = [reason for reason in losses if reason in (Reason.TOO_LONG, Reason.TRANSFORM, Reason.BAD_REPLY)]
        reasons = dict.fromkeys([*(decision.rows_left_out or ()), *cuts])
        return f"{left_out}: {' or '.join(reasons)}" if reasons else left_out

    def _went_wrong(self, number: int, note: str | None) -> list[str]:
        """Returns the remarks on a message, except for faulty calls that its note already names."""
        remarks: list[str] = []
        note_names_calls = number in self._masked and note == self._masked[number]
        if not note_names_calls:
            remarks += [f"{kind} call" for kind in self._faults[number] or ()]
        if self._outcomes[number] not in (None, "ok"):
            remarks.append(self._outcomes[number])
        if self._interruptions[number]:
            remarks.append("interruption")
        if number in self._hidden_summaries:
            remarks.append("its reasoning is only a summary, and is left out")
        return remarks


def _evaluate(expression: pl.Expr, trace: Mapping[str, Any]) -> Any:
    """Returns the value of an expression for one row of `traces`."""
    types = scan([], TABLES["traces"]).collect_schema()
    names = list(dict.fromkeys(expression.meta.root_names()))
    row = pl.DataFrame([{name: trace[name] for name in names}], {name: types[name] for name in names})
    return row.select(expression).item()


def rows_of_trace(manifest: Manifest, files: Mapping[str, Blob], view: str, shard: int, trace_id: str) -> pl.LazyFrame:
    """Returns the rows that a view made of a trace in this shard."""
    found = shards.view_files(files, view)
    if manifest["kind"] == "build":
        # Only a release packs its rows anew.
        found = {path: blob for path, blob in found.items() if (parsed := parse_path(path)) and parsed.number == shard}
    return scan(found.values(), VIEW_ROWS[view]).filter(trace_id=trace_id)


def find_trace(files: Mapping[str, Blob], trace_id: str) -> Place:
    """Returns the shard and row of a trace, given its id, a shortened id that fits no other, or its `content_id`."""
    all_shards = shards.shards_in(files)
    near: list[tuple[int, int]] = []
    for number, shard in all_shards.items():
        ids = shards.read(shard, "traces", ["trace_id"])["trace_id"].combine_chunks()
        if (row := ids.index(trace_id).as_py()) >= 0:
            return number, row
        near += [(number, row) for row in pc.indices_nonzero(_fits_short_id(ids, trace_id))[:2].to_pylist()]
    if len(near) == 1:
        return near[0]
    if not near:
        for number, shard in all_shards.items():
            content_ids = shards.read(shard, "traces", ["content_id"])["content_id"]
            if (row := pc.index(content_ids, trace_id).as_py()) >= 0:
                return number, row
    how_many = "more than one trace" if near else "no trace"
    raise TracemillError(f"{how_many} has an id that starts with {trace_id!r}. `tracemill list` gives the ids.")


def _fits_short_id(ids: pa.Array, shortened: str) -> pa.Array:
    """Tells which ids fit `shortened`, which is the start of an id or has the form `START..END`."""
    start, _, end = shortened.partition("..")
    return pc.or_(pc.starts_with(ids, shortened), pc.and_(pc.starts_with(ids, start), pc.ends_with(ids, end)))


def decisions_on(files: Mapping[str, Blob], trace_id: str, shard: int | None = None) -> dict[str, Decision]:
    """Returns each view's decision on a trace. A release has none, nor has a folder from before they were stored.

    With its shard, only that is read. The decision on the worse side of a pair may lie in another.
    """
    own = None if shard is None else files.get(decisions_path(shard))
    found = scan([own] if own else decision_files(files), Decision).filter(trace_id=trace_id).collect()
    decisions = {}
    for row in found.to_dicts():
        row["tokens_lost"] = [Loss(**loss) for loss in row["tokens_lost"] or ()]
        decisions[row["view"]] = Decision(**row)
    return decisions


def describe_decision(decision: Decision, options: Mapping[str, Any]) -> str:
    """Says in one line what a view did with a trace. `options` are those in the build's manifest."""
    if decision.reason is not None:
        facts = [f"left out: {_with_option_value(decision.reason, options)}"]
    elif decision.rows:
        rows = counted(decision.rows, "row")
        facts = [f"{rows} in {decision.split}", counted(decision.trained_tokens, "trained token")]
    else:
        facts = [f"the rejected side of a row in {decision.split}"]
    rows_lost = Counter(decision.rows_left_out or ())
    for reason, count in rows_lost.items():
        facts.append(f"{counted(count, 'row')} left out: {_with_option_value(reason, options)}")
    for loss in decision.tokens_lost or ():
        if loss.reason != decision.reason and loss.reason not in rows_lost:
            facts.append(f"{counted(loss.tokens, 'token')} not trained: {_with_option_value(loss.reason, options)}")
    if decision.copy_of:
        facts.append(f"a copy of {decision.copy_of}")
    if decision.paired_with:
        facts.append(f"paired with {decision.paired_with}")
    return f"{decision.view}: {', '.join(facts)}"


def _with_option_value(reason: str, options: Mapping[str, Any]) -> str:
    """Adds the build's value to a reason that is a flag, as in `--min-reward 0.5`."""
    name = _OPTION_OF_FLAG.get(reason, "")
    value = sorted(masked_kinds(options.get("mask", ()))) if name == "mask" else options.get(name)
    match value:
        case None | bool():
            words = []
        case dict():
            words = [f"{key}={share}" for key, share in value.items()]
        case list():
            words = list(map(str, value))
        case _:
            words = [str(value)]
    return " ".join([reason, *words])


def signals_in_words() -> pl.Expr:
    """Returns an expression that says what went wrong in a trace, and is empty if nothing did."""
    counts = [pl.when(col(f"{kind}_calls") > 0).then(pl.format(f"{{}} {kind}", f"{kind}_calls")) for kind in FAULTS]
    states = {
        "interrupted": col("interruptions") > 0,
        "unfinished": ~col("finished"),
        "truncated": col("truncated"),
        "error": ~col("ok"),
    }
    words = [pl.when(holds).then(pl.lit(word)) for word, holds in states.items()]
    return pl.concat_str(*counts, *words, separator=", ", ignore_nulls=True)

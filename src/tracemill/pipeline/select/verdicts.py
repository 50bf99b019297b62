"""Reads the file of `--verdicts`, finds the trace or reply that each verdict is about, and applies it.

Ids can change when logs move, and numbers when a session grows. So the viewer also writes hashes of what was judged,
and a verdict that has them lands only on that text. It lands on every exact copy of its trace too, since `--dedup`
would otherwise train a copy in the place of a bad trace.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Literal, NamedTuple

import msgspec
import polars as pl
from polars import col
from xxhash import xxh3_128_hexdigest

from tracemill.folder.frames import shard_frame
from tracemill.folder.shards import Shard
from tracemill.folder.trees import Tree, trees
from tracemill.pipeline.select.filters import exclude, with_traces
from tracemill.reading.side_files import SideFile
from tracemill.views.reasons import Reason

_LINES_SHOWN = 5
_ID_COLUMNS = ("trace_id", "content_id", "question_id")


class Verdict(msgspec.Struct, frozen=True, omit_defaults=True):
    """One line of the file."""

    trace_id: str
    # None takes back an earlier verdict, or leaves only a note.
    verdict: Literal["good", "bad"] | None
    # The reply, or None for the whole trace.
    node: Annotated[int, msgspec.Meta(ge=0)] | None = None
    note: str | None = None
    # The trace's columns when it was judged.
    content_id: str | None = None
    question_id: str | None = None
    # What `Anchors` gave for the reply, or for the trace.
    anchor: str | None = None


class Target(NamedTuple):
    """Where a verdict lands: on the trace in this shard and row, or on one of its replies."""

    shard: int
    row: int
    node: int | None = None


class Placed(NamedTuple):
    """The verdicts of a file, matched with the traces of one build."""

    # The last verdict on each target, in the order of the file.
    verdicts: dict[Target, Verdict]
    # The lines whose verdict fits nothing in this build.
    strays: list[int]
    # The lines that name a trace of this build but no reply of it, each with the cause.
    faults: list[tuple[int, str]]


class Anchors:
    """A hash for each reply of a trace, which covers the reply and all that it follows, but no ids or times."""

    def __init__(self, tree: Tree) -> None:
        hashes: list[str] = []
        self.replies: dict[int, str] = {}
        names = "parent", "sampled", "tool_calls", "role", "content", "reasoning", "parts"
        for node, (parent, sampled, calls, role, *texts) in enumerate(zip(*map(tree.column, names), strict=True)):
            said = [*texts, *((call["name"], call["arguments"]) for call in calls or ())]
            if sampled and not any(said):
                # The reply was logged only as tokens.
                said.append(tree.batch.numbers("token_ids").at(tree.first + node).tobytes())
            before = None if parent is None else hashes[parent]
            hashes.append(xxh3_128_hexdigest(msgspec.msgpack.encode([before, role, said])))
            if sampled:
                self.replies[node] = hashes[node]
        # A trace is known by its last reply, which it still holds once it has grown.
        self.of_trace = hashes[max(self.replies, default=-1)] if hashes else None
        self._all = set(hashes)

    def find(self, verdict: Verdict) -> list[int | None]:
        """Returns the replies that hold the text of a verdict, or `[None]` if it is on a trace and this is it."""
        if verdict.node is None:
            return [None] if verdict.anchor in self._all else []
        if self.replies.get(verdict.node) == verdict.anchor is not None:
            return [verdict.node]
        return [node for node, anchor in self.replies.items() if anchor == verdict.anchor]


class _Candidate(NamedTuple):
    """A trace that has one of a verdict's ids."""

    shard: int
    row: int
    trace_id: str
    content_id: str | None
    question_id: str | None


def read_verdicts(location: str) -> dict[int, Verdict]:
    """Returns the verdicts of a file by their lines."""
    file, verdicts = SideFile(location, "--verdicts"), {}
    for line, record in file.json_lines():
        try:
            verdicts[line] = msgspec.convert(record, Verdict, strict=False)
        except msgspec.ValidationError as error:
            needs = 'A line needs a `trace_id` and a `verdict` of "good", "bad" or null, and may have a `node`'
            raise file.bad(line, f"{error}. {needs}") from None
    return verdicts


def place_verdicts(lines: Mapping[int, Verdict], all_shards: Mapping[int, Shard]) -> Placed:
    """Finds the targets of each verdict: by its trace's ids, or failing that among the traces with its question."""
    targets, faults = _by_ids(lines, all_shards)
    lost = {line: verdict for line, verdict in lines.items() if not targets[line] and verdict.anchor}
    targets |= _by_question(lost, all_shards)

    placed: dict[Target, Verdict] = {}
    last_unplaced: dict[object, int] = {}
    for line, verdict in lines.items():
        for target in targets[line]:
            placed.pop(target, None)
            placed[target] = verdict
        if not targets[line]:
            last_unplaced[verdict.trace_id, verdict.node, verdict.anchor] = line
    strays = sorted(line for line in last_unplaced.values() if lines[line].verdict)
    standing = {target: verdict for target, verdict in placed.items() if verdict.verdict or verdict.note}
    return Placed(standing, strays, [(line, cause) for line, cause in faults if line in strays])


def _by_ids(
    lines: Mapping[int, Verdict], all_shards: Mapping[int, Shard]
) -> tuple[dict[int, list[Target]], list[tuple[int, str]]]:
    """Returns each line's targets in the trace with its `trace_id` and in those with its `content_id`, and faults."""
    wanted = {name: {getattr(verdict, name) for verdict in lines.values()} for name in ("trace_id", "content_id")}
    by_id, by_content = {}, defaultdict(list)
    for candidate in _candidates(all_shards, wanted):
        by_id[candidate.trace_id] = candidate
        by_content[candidate.content_id].append(candidate)

    # The traces that are as they were judged, and those that have the id but other content.
    unchanged: dict[int, list[_Candidate]] = {}
    changed: dict[int, _Candidate] = {}
    for line, verdict in lines.items():
        named, has_hashes = by_id.get(verdict.trace_id), verdict.content_id or verdict.anchor
        if named and (not has_hashes or (named.content_id == verdict.content_id and not verdict.anchor)):
            unchanged[line] = [named]
            continue
        unchanged[line] = by_content[verdict.content_id] if verdict.content_id else []
        if named and verdict.anchor and named.content_id != verdict.content_id:
            changed[line] = named

    # A number that a person typed must be checked. One from the viewer is a reply's.
    typed = [line for line, verdict in lines.items() if verdict.node is not None and not verdict.anchor]
    anchors = _read_anchors(all_shards, [*changed.values(), *(each for line in typed for each in unchanged[line])])
    targets = {line: [Target(each.shard, each.row, lines[line].node) for each in unchanged[line]] for line in lines}
    for line, named in changed.items():
        targets[line] += [Target(named.shard, named.row, node) for node in anchors[named].find(lines[line])]
    faults = []
    for line in typed:
        if unchanged[line] and lines[line].node not in (replies := anchors[unchanged[line][0]].replies):
            targets[line] = []
            faults.append((line, f"node {lines[line].node} is no reply of its trace, which has: {_listed(replies)}"))
    return targets, faults


def _by_question(lines: Mapping[int, Verdict], all_shards: Mapping[int, Shard]) -> dict[int, list[Target]]:
    """Returns each line's targets among the traces that open with its question. Its log has both moved and grown."""
    candidates = _candidates(all_shards, {"question_id": {verdict.question_id for verdict in lines.values()}})
    askers = defaultdict(list)
    for candidate, anchors in _read_anchors(all_shards, candidates).items():
        askers[candidate.question_id].append((candidate, anchors))
    targets = {}
    for line, verdict in lines.items():
        found = [(each, node) for each, anchors in askers[verdict.question_id] for node in anchors.find(verdict)]
        # Where several conversations go on from the judged one, it is not known which of them it became.
        is_unclear = verdict.node is None and len({each.content_id for each, _ in found}) > 1
        targets[line] = [] if is_unclear else [Target(each.shard, each.row, node) for each, node in found]
    return targets


def _candidates(all_shards: Mapping[int, Shard], wanted: Mapping[str, set[str | None]]) -> list[_Candidate]:
    """Returns the traces that have one of the wanted values in one of these columns."""
    tests = [col(name).is_in(known) for name, values in wanted.items() if (known := list(filter(None, values)))]
    if not tests:
        return []
    found = []
    for number, shard in with_traces(all_shards).items():
        traces = shard_frame(number, shard, "traces", _ID_COLUMNS).filter(pl.any_horizontal(tests))
        found += [_Candidate(*row) for row in traces.select(_Candidate._fields).iter_rows()]
    return found


def _read_anchors(all_shards: Mapping[int, Shard], candidates: Iterable[_Candidate]) -> dict[_Candidate, Anchors]:
    by_shard: dict[int, dict[int, _Candidate]] = defaultdict(dict)
    for candidate in candidates:
        by_shard[candidate.shard][candidate.row] = candidate
    return {
        rows[tree.row]: Anchors(tree)
        for number, rows in by_shard.items()
        for tree in trees(all_shards[number], ["trace_id"], sorted(rows))
    }


def apply_verdicts(
    traces: pl.DataFrame, all_shards: Mapping[int, Shard], location: str
) -> tuple[pl.DataFrame, list[str]]:
    """Leaves out the bad traces, and adds the columns `good_replies` and `bad_replies`. Also returns warnings."""
    placed = place_verdicts(read_verdicts(location), all_shards)
    if placed.faults:
        raise SideFile(location, "--verdicts").bad(*placed.faults[0])
    schema = {"shard": pl.UInt32, "row": pl.UInt32, "node": pl.Int64, "is_good": pl.Boolean}
    rows = [(*target, each.verdict == "good") for target, each in placed.verdicts.items() if each.verdict]

    def replies(which: pl.Expr) -> pl.Expr:
        nodes = col("node").filter(which).drop_nulls()
        return pl.when(nodes.len() > 0).then(nodes.sort().implode())

    judged = (
        pl.DataFrame(rows, schema, orient="row")
        .group_by("shard", "row")
        .agg(
            is_bad=(col("node").is_null() & ~col("is_good")).any(),
            good_replies=replies(col("is_good")),
            bad_replies=replies(~col("is_good")),
        )
    )
    traces = traces.join(judged, on=["shard", "row"], how="left", maintain_order="left")
    traces = exclude(traces, traces["is_bad"].fill_null(False), Reason.VERDICT).drop("is_bad")
    return traces, stray_warnings(placed.strays)


def stray_warnings(lines: Sequence[int]) -> list[str]:
    """Returns a warning of the verdicts on these lines, which fit nothing, or none if there are none."""
    if not lines:
        return []
    return [
        f"some verdicts in --verdicts have no effect, as no trace has their id or the text that they judged. "
        f"They are on these lines: {_listed(lines)}"
    ]


def _listed(numbers: Collection[int]) -> str:
    first = ", ".join(map(str, list(numbers)[:_LINES_SHOWN])) or "none"
    return first + (f" and {len(numbers) - _LINES_SHOWN:,} more" if len(numbers) > _LINES_SHOWN else "")

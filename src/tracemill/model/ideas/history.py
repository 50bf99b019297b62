"""Tells what was known and what had been merged when each idea was proposed, from one pass over a run's events."""

import re
from collections import deque
from collections.abc import Collection
from typing import Any, NamedTuple

from tracemill.model.jsontext import finite

EVENT_TYPES = ("idea.proposed", "executor.start", "executor.end", "idea.completed", "idea.merged", "idea.pruned")
# Keeps a prompt from growing with the length of its run.
IDEAS_SHOWN = 30
MERGE_TOOL = "GitMergeBranch"

# Previews are cut short, so they are not reliable JSON.
_NODE_ARGUMENT = re.compile(r'"node_id": ?"([^"]+)"')
_MERGED_BRANCH = re.compile(r"Successfully merged (\S+)")
_RESUMED_BRANCH = re.compile(r".*-a\d{1,3}")
# The number of an event that comes after all others.
_END_OF_RUN = 2**62


class Moment(NamedTuple):
    """A point in a run: the number of an event, and the state of the trunk then."""

    seq: int
    # The idea merged last. None before any merge.
    tip: str | None


class Trunk:
    """The merges of a run, which tell on which version of the code each idea was built. Give `note` each event."""

    def __init__(self) -> None:
        self.merged: set[str] = set()
        self.proposals: dict[str, Moment] = {}
        self.starts: dict[str, Moment] = {}
        self._tip: str | None = None
        self._first_results: dict[str, int] = {}
        self._branches: dict[str, str] = {}
        self._merging: str | None = None
        self._unlogged_merges: list[tuple[int, str]] = []

    def note(self, seq: int, kind: str, node_id: str | None, data: dict[str, Any]) -> str | None:
        """Takes in the run's next event, and returns the idea that it merged, if any."""
        if kind in ("tool.start", "tool.end"):
            return self._note_merge_call(kind, data) if data.get("name") == MERGE_TOOL else None
        if not node_id:
            return None
        now, branch = Moment(seq, self._tip), data.get("branch")
        if kind == "idea.proposed":
            self.proposals.setdefault(node_id, now)
            # A recorder logs no executors: its ideas start when they are recorded, or marked as running.
            if "revision" in data:
                self.starts.setdefault(node_id, now)
        elif kind == "executor.start" or (kind == "idea.completed" and data.get("status") == "running"):
            # A resumed executor goes on from its own branch.
            if node_id not in self.starts or not _RESUMED_BRANCH.fullmatch(str(branch)):
                self.starts[node_id] = now
        elif kind in ("executor.end", "idea.completed"):
            self._first_results.setdefault(node_id, seq)
            # With no start logged, the trunk is known only if it stood still from proposal to result.
            if node_id in self.proposals and self.proposals[node_id].tip == self._tip:
                self.starts.setdefault(node_id, now)
        elif kind == "idea.merged" and node_id not in self.merged:
            return self._merge(node_id)
        if type(branch) is str and kind.startswith("executor."):
            self._branches[branch] = node_id
        return None

    def finish(self, merged: Collection[str]) -> None:
        """Takes in all merged ideas. One whose merge is in no event was merged at some time after its result."""
        self._unlogged_merges = sorted(
            (self._first_results.get(node, -1), node) for node in merged if node not in self.merged
        )

    def at(self, moment: Moment | None, node_id: str) -> Moment | None:
        """Returns the trunk that an idea met at this moment, or None if that is not known."""
        if moment is None:
            merged_others = len(self.merged) - (node_id in self.merged)
            if merged_others:
                return None
            moment = Moment(_END_OF_RUN, None)
        in_doubt = any(earliest < moment.seq for earliest, other in self._unlogged_merges[:2] if other != node_id)
        return None if in_doubt else moment

    def _note_merge_call(self, kind: str, data: dict[str, Any]) -> str | None:
        """Reads a merge from the tool's output, since the tool sends no event and is `ok` even when it refuses."""
        if kind == "tool.start":
            named = _NODE_ARGUMENT.search(str(data.get("args_preview")))
            self._merging = named[1] if named else None
            return None
        done = _MERGED_BRANCH.match(str(data.get("output_preview")))
        node_id = self._branches.get(done[1], self._merging) if done else None
        return node_id and self._merge(node_id)

    def _merge(self, node_id: str) -> str:
        self.merged.add(node_id)
        self._tip = node_id
        return node_id


class Outcome(NamedTuple):
    """How an idea had fared at some point in its run."""

    node_id: str
    score: float | None = None
    # `merged` or `pruned`.
    fate: str | None = None


class History:
    """What was known at the proposal of each idea. Give `note` each event of `EVENT_TYPES`."""

    def __init__(self) -> None:
        self.trunk = Trunk()
        self.first_wording: dict[str, str] = {}
        # For each idea, as they stood at its proposal: the latest outcomes, and the score of the idea merged last.
        self.earlier: dict[str, list[Outcome]] = {}
        self.trunk_scores: dict[str, float | None] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._latest: deque[str] = deque(maxlen=IDEAS_SHOWN)

    def note(self, seq: int, kind: str, node_id: str | None, data: dict[str, Any]) -> None:
        """Takes in the run's next event."""
        if merged := self.trunk.note(seq, kind, node_id, data):
            self._update(merged, fate="merged")
        elif node_id is None:
            return
        elif kind == "idea.proposed" and node_id not in self.earlier:
            self.first_wording[node_id] = str(data.get("hypothesis") or "")
            self.earlier[node_id] = [self._outcomes[node] for node in self._latest]
            tip = self.trunk.proposals[node_id].tip
            self.trunk_scores[node_id] = None if tip is None else self._outcomes[tip].score
        elif kind == "idea.pruned":
            self._update(node_id, fate="pruned")
        elif kind == "executor.end" or (kind == "idea.completed" and finite(data.get("score")) is not None):
            self._update(node_id, score=finite(data.get("score")))

    def _update(self, node_id: str, **changes: Any) -> None:
        if node_id not in self._outcomes:
            self._latest.append(node_id)
        self._outcomes[node_id] = self._outcomes.get(node_id, Outcome(node_id))._replace(**changes)

"""Follow a run's merges, to know which version of the code each idea was built on."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

MERGE_TOOL = "GitMergeBranch"
# Previews are cut short, so they are not reliable JSON.
_NODE_ARGUMENT = re.compile(r'"node_id": ?"([^"]+)"')
_MERGED_BRANCH = re.compile(r"Successfully merged (\S+)")
_RESUMED_BRANCH = re.compile(r".*-a\d{1,3}")
_UNKNOWN = 2**62


class Moment(NamedTuple):
    seq: int
    # The idea merged last. None before any merge.
    tip: str | None


class Trunk:
    """Give it a run's events in order."""

    def __init__(self) -> None:
        self.merged: set[str] = set()
        self.proposals: dict[str, Moment] = {}
        self.starts: dict[str, Moment] = {}
        self._tip: str | None = None
        self._first_results: dict[str, int] = {}
        self._branches: dict[str, str] = {}
        self._merging: str | None = None
        self._unplaced: list[tuple[int, str]] = []

    def note(self, seq: int, kind: str, node_id: str | None, data: dict[str, Any]) -> str | None:
        """Gives the idea that this event merged, if any."""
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
        """`merged` holds all merged ideas. One whose merge is in no event was merged at some time after its result."""
        self._unplaced = sorted((self._first_results.get(node, -1), node) for node in merged if node not in self.merged)

    def at(self, moment: Moment | None, node_id: str) -> Moment | None:
        """The trunk that an idea met at this moment, or None if that is not known."""
        if moment is None:
            if len(self.merged) > (node_id in self.merged):
                return None
            moment = Moment(_UNKNOWN, None)
        in_doubt = any(earliest < moment.seq for earliest, other in self._unplaced[:2] if other != node_id)
        return None if in_doubt else moment

    def _note_merge_call(self, kind: str, data: dict[str, Any]) -> str | None:
        """The merge tool sends no event of its own, and is `ok` even when it refuses."""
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

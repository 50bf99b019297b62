"""What was known when each idea was proposed, from one pass over a run's events."""

from collections import deque
from typing import Any, NamedTuple

from tracemill.model.ideas.trunk import Trunk
from tracemill.model.jsontext import finite

EVENT_TYPES = ("idea.proposed", "executor.start", "executor.end", "idea.completed", "idea.merged", "idea.pruned")
# Keeps a prompt from growing with the length of its run.
IDEAS_SHOWN = 30


class Outcome(NamedTuple):
    node_id: str
    score: float | None = None
    # `merged` or `pruned`.
    fate: str | None = None


class History:
    def __init__(self) -> None:
        self.trunk = Trunk()
        self.first_wording: dict[str, str] = {}
        # For each idea, as they stood at its proposal: the latest outcomes, and the score of the idea merged last.
        self.earlier: dict[str, list[Outcome]] = {}
        self.trunk_scores: dict[str, float | None] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._latest: deque[str] = deque(maxlen=IDEAS_SHOWN)

    def note(self, seq: int, kind: str, node_id: str | None, data: dict[str, Any]) -> None:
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

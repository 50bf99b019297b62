"""Makes the rows of Arbor's trajectory.jsonl, with no idea missing and no merge unreported."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tracemill.model.jsontext import finite

SCORING_EVENTS = ("executor.end", "eval.end", "idea.completed")
TRAJECTORY_EVENTS = ("idea.proposed", "idea.merged", *SCORING_EVENTS)


def trajectory_rows(
    run_name: str, ideas: Iterable[Mapping[str, Any]], events: Iterable[tuple[str, str | None, dict[str, Any]]]
) -> Iterator[dict[str, Any]]:
    """Yields a row for each row of the `ideas` table. `events` are the run's `(type, node_id, data)`, in order."""
    proposals: dict[str | None, dict[str, Any]] = {}
    rewards: dict[str | None, dict[str, Any]] = {}
    for kind, node_id, data in events:
        if kind == "idea.proposed":
            proposals.setdefault(node_id, data)
        elif kind == "idea.merged":
            rewards.setdefault(node_id, {})["merged"] = True
        elif kind in SCORING_EVENTS:
            # Arbor's keys stand in order of first appearance, which the order of these steps reproduces.
            reward = rewards.setdefault(node_id, {})
            if data.get("score") is not None:
                reward["dev_score"] = finite(data["score"])
            reward.setdefault("merged", False)
            if data.get("tokens") is not None:
                reward["tokens"] = data["tokens"]
    for idea in ideas:
        proposal = proposals.get(idea["node_id"], idea)
        reward = rewards.get(idea["node_id"], {})
        if idea["merged"]:
            reward = reward | {"merged": True}
        yield {
            "run": run_name,
            "step": idea["step"],
            "node_id": idea["node_id"],
            "parent_id": proposal.get("parent_id"),
            "cycle": idea["cycle"] or 0,
            "action": {"kind": "ideate", "hypothesis": proposal.get("hypothesis") or ""},
            "reward": reward or None,
            "outcome": {"status": idea["status"], "score": idea["score"]},
            "insight": idea["insight"] or "",
        }

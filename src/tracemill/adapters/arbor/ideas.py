"""Reads the idea tree in all its variants, and joins it with the ideas that the events name."""

from dataclasses import dataclass, field
from typing import Any

from tracemill.adapters.arbor.events import EventLog, text
from tracemill.folder.schema.tables import Idea
from tracemill.model.fields import expect, extra_fields, identifier
from tracemill.model.ideas.changes import DIRECTIONS
from tracemill.model.jsontext import dumps_or_none, finite

_NODE_KEYS = frozenset(
    "id parent_id children_ids depth hypothesis status insight result score score_delta test_score eval_status".split()
)


@dataclass
class IdeaTree:
    """A session's task, its goal, and its ideas without the root."""

    root_id: str | None = None
    task: str | None = None
    direction: str | None = None
    baseline: float | None = None
    extra: str | None = None
    ideas: dict[str, Idea] = field(default_factory=dict)


def read_tree(logged: dict[str, Any], run_id: str) -> IdeaTree:
    """Reads a decoded `idea_tree.json`."""
    nodes = _nodes_by_id(logged["nodes"])
    meta = expect(logged.get("meta"), dict, "`meta`")
    direction = str(meta.get("metric_direction") or "maximize").strip().lower()
    root_id = identifier(logged.get("root_id"), "`root_id`")
    root_id = root_id or next((node_id for node_id in nodes if node_id.lower() == "root"), None)
    root = nodes.pop(root_id, {})
    extra = extra_fields(meta, frozenset(("metric_direction", "baseline_score", "revision")))
    extra |= extra_fields(root, _NODE_KEYS - {"insight"})
    tree = IdeaTree(root_id, text(root.get("hypothesis")) or None, direction, finite(meta.get("baseline_score")))
    if direction not in DIRECTIONS:
        # A model sets it, and Arbor does not check the word. That must cost the rewards only, not the ideas.
        tree.direction, extra["metric_direction"] = None, meta["metric_direction"]
    tree.extra = dumps_or_none(extra)
    for node_id, node in nodes.items():
        logged_score = node.get("score", node.get("score_delta"))
        rest = extra_fields(node, _NODE_KEYS)
        if logged_score is not None and finite(logged_score) is None:
            rest["score"] = logged_score
        tree.ideas[node_id] = Idea(
            run_id=run_id,
            node_id=node_id,
            parent_id=identifier(node.get("parent_id"), "`parent_id`"),
            hypothesis=text(node.get("hypothesis")),
            status=text(node.get("status")),
            insight=text(node.get("insight")) or None,
            result=text(node.get("result")) or None,
            score=finite(logged_score),
            test_score=finite(node.get("test_score")),
            eval_status=text(node.get("eval_status")),
            extra=dumps_or_none(rest),
        )
    return tree


def _nodes_by_id(logged: Any) -> dict[Any, dict[str, Any]]:
    """Returns the nodes by id. Some versions log them as a list."""
    if type(logged) is list:
        logged = {identifier(expect(node, dict, "a node")["id"], "a node's `id`"): node for node in logged}
    return {key: expect(node, dict, f"node {key!r:.40}") for key, node in expect(logged, dict, "`nodes`").items()}


def all_ideas(tree: IdeaTree, log: EventLog) -> list[Idea]:
    """Returns the ideas in order of proposal, then those known only to the tree. The tree wins over the events."""
    ideas = log.proposed | tree.ideas
    ideas.pop(tree.root_id or "ROOT", None)
    for step, idea in enumerate(ideas.values()):
        idea.step, idea.cycle = step, log.cycles.get(idea.node_id)
        idea.merged = idea.status == "merged" or idea.node_id in log.trunk.merged
        idea.attempts = 0 if log.count and idea.node_id not in log.recorded else None
        idea.depth = _depth(idea, ideas)
    log.trunk.finish([node_id for node_id, idea in ideas.items() if idea.merged])
    for node_id, idea in ideas.items():
        start = log.trunk.at(log.trunk.starts.get(node_id), node_id)
        if start and (start.tip is None or start.tip in ideas):
            idea.trunk_id = start.tip or tree.root_id or "ROOT"
    return list(ideas.values())


def _depth(idea: Idea, ideas: dict[str, Idea]) -> int | None:
    """Returns how far an idea is below the root, or None if its parents go round in a circle."""
    for steps in range(1, len(ideas) + 1):
        parent = ideas.get(idea.parent_id or "")
        if parent is None:
            return steps
        if parent.depth is not None:
            return steps + parent.depth
        idea = parent
    return None

"""Applies a recorder's events to an idea tree in Arbor's format.

Each such event has a `revision`, and the tree names the last one that it holds. So whoever finds a tree that is
behind its events, be it a recorder or a build, can bring it up to date.
"""

from typing import Any

from tracemill.errors import BadRecord

DIRECTIONS = ("maximize", "minimize")
OUTCOME_FIELDS = ("status", "score", "test_score", "insight")
SETTINGS_EVENT = "session.settings"
# Until a recording has an idea or a call, it has no events. Its settings then lie in this file, under this key.
SETTINGS_FILE, SETTINGS_KEY = "recorder.jsonl", "recorder_settings"


def empty_tree() -> dict[str, Any]:
    """Returns a tree that has only its root."""
    root = _node("ROOT", None, 0, "")
    meta = {"metric_direction": "maximize", "baseline_score": None}
    return {"version": 3, "meta": meta, "root_id": "ROOT", "max_depth": None, "nodes": {"ROOT": root}}


def revision_of(tree: dict[str, Any]) -> int:
    """Returns the number of the last change that a tree holds, or 0."""
    return int((tree.get("meta") or {}).get("revision", 0))


def apply_change(tree: dict[str, Any], kind: str, data: dict[str, Any]) -> bool:
    """Applies an event to the tree, and returns whether it was a change that the tree lacked."""
    if type(data.get("revision")) is not int or data["revision"] <= revision_of(tree):
        return False
    nodes, meta = tree["nodes"], tree["meta"]
    if kind == SETTINGS_EVENT:
        if data["metric_direction"] not in DIRECTIONS:
            raise BadRecord("`metric_direction` must be maximize or minimize")
        nodes[tree["root_id"]]["hypothesis"] = data["task"]
        meta.update(metric_direction=data["metric_direction"], baseline_score=data["baseline_score"])
    elif kind == "idea.proposed":
        _add_node(nodes, str(data["node_id"]), str(data["parent_id"]), data["hypothesis"])
    elif kind == "idea.completed":
        if data["node_id"] not in nodes:
            raise BadRecord(f"a result for the idea {data['node_id']!r:.40}, which was never proposed")
        nodes[data["node_id"]].update({name: data[name] for name in OUTCOME_FIELDS if name in data})
    else:
        return False
    meta["revision"] = data["revision"]
    return True


def _add_node(nodes: dict[str, Any], node_id: str, parent_id: str, hypothesis: str) -> None:
    # One damaged line must not cost the ideas below the one that it proposed.
    parent = nodes.get(parent_id, {})
    parent.setdefault("children_ids", []).append(node_id)
    nodes[node_id] = _node(node_id, parent_id, parent.get("depth", 0) + 1, hypothesis)


def _node(node_id: str, parent_id: str | None, depth: int, hypothesis: str) -> dict[str, Any]:
    return {
        "id": node_id,
        "parent_id": parent_id,
        "children_ids": [],
        "depth": depth,
        "hypothesis": hypothesis,
        "status": "pending",
    }

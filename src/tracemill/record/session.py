"""Keeps a folder's events, idea tree and trajectory, in Arbor's formats. A `Session` needs the folder locked."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from tracemill.errors import BadRecord, TracemillError, UsageError
from tracemill.model.ideas.changes import (
    SETTINGS_EVENT,
    SETTINGS_FILE,
    SETTINGS_KEY,
    apply_change,
    empty_tree,
    revision_of,
)
from tracemill.model.ideas.trajectory import trajectory_rows
from tracemill.model.jsontext import finite, loads
from tracemill.record.files import append_lines, json_lines, locked, replace_file

# A larger tree is saved once a twentieth of it has changed, so that a change costs the same however many came before.
_ALWAYS_SAVED = 200
_SAVES_PER_TREE = 20
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}

Event = tuple[str, dict[str, Any]]


def early_settings(folder: Path) -> dict[str, Any]:
    """Returns the settings that were recorded before the folder had a session."""
    settings: dict[str, Any] = {}
    with suppress(FileNotFoundError), open(folder / SETTINGS_FILE, "rb") as file:
        for line in file:
            # The build reports a line that was damaged.
            with suppress(BadRecord, LookupError, TypeError, ValueError):
                settings |= loads(line)[SETTINGS_KEY]
    return settings


def save_early_settings(folder: Path, settings: dict[str, Any]) -> None:
    """Records settings in a folder that has no session, if any of them changes."""
    with locked(path := folder / SETTINGS_FILE):
        if (stored := early_settings(folder)) | settings != stored:
            append_lines(path, json_lines([{SETTINGS_KEY: stored | settings}]))


class Session:
    """The ideas and calls of one folder.

    The state changes only by reading events.jsonl, so it is the same in every process and after any kill.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._events_path = folder / "events.jsonl"
        self._tree_path = folder / ".coordinator/idea_tree.json"
        self._tree = self._load_tree()
        self._saved_revision = revision_of(self._tree)
        self._bytes_read = 0
        self._last_turn = 0

    def catch_up(self) -> None:
        """Applies the events that were appended since the last look, by this process or another."""
        for (kind, data), end in self._events(self._bytes_read):
            if kind == "llm.call" and type(data.get("turn")) is int:
                self._last_turn = max(self._last_turn, data["turn"])
            # The build reports an event that was damaged.
            with suppress(BadRecord, LookupError, TypeError):
                apply_change(self._tree, kind, data)
            self._bytes_read = end

    def configure(self, settings: dict[str, Any]) -> None:
        """Records the run's task, metric direction and baseline, if any of them changes."""
        meta, root = self._tree["meta"], self._tree["nodes"][self._tree["root_id"]]
        stored = {
            "task": root.get("hypothesis", ""),
            "metric_direction": meta.get("metric_direction") or "maximize",
            "baseline_score": meta.get("baseline_score"),
        }
        if not revision_of(self._tree):
            settings = early_settings(self._folder) | settings
        if stored | settings != stored:
            self._change(SETTINGS_EVENT, stored | settings)

    def propose(self, node_id: str, hypothesis: str, parent_id: str | None, turn: int | None) -> None:
        """Records a new idea, as proposed by the call with this turn. Repeating a known idea does nothing."""
        nodes, root_id = self._tree["nodes"], self._tree["root_id"]
        parent_id = parent_id or root_id
        if node_id == root_id:
            raise UsageError(f"the id {node_id!r} belongs to the root of the tree. Choose another.")
        if parent_id not in nodes:
            raise UsageError(f"idea {node_id!r} has the unknown parent {parent_id!r}. Record the parent first.")
        if node_id not in nodes:
            proposal = {"node_id": node_id, "hypothesis": hypothesis, "parent_id": parent_id, "turn": turn}
            self._change("idea.proposed", proposal)
        elif (nodes[node_id].get("hypothesis"), nodes[node_id].get("parent_id")) != (hypothesis, parent_id):
            raise UsageError(
                f"{self._folder} already has an idea {node_id!r}, with another hypothesis or parent. Choose a new id."
            )

    def complete(self, node_id: str, outcome: dict[str, Any]) -> None:
        """Records an idea's result, and its merge if it has only now become `merged`."""
        node = self._tree["nodes"].get(node_id)
        if node is None or node_id == self._tree["root_id"]:
            raise UsageError(f"a result for the unknown idea {node_id!r}. Record it with `idea` first.")
        status = node.get("status") if node.get("status") not in (None, "pending", "running") else "done"
        data = {"node_id": node_id, "status": status, "score": node.get("score")} | outcome
        newly_merged = data["status"] == "merged" and node.get("status") != "merged"
        merge = [("idea.merged", {"node_id": node_id})] if newly_merged else []
        self._change("idea.completed", data, *merge)

    def note_call(self, usage: dict[str, Any]) -> int:
        """Records a model call, and returns its turn, which no other call of the folder has."""
        turn = self._last_turn + 1
        self._append(("llm.call", {"source": "agent", "turn": turn, **usage}))
        return turn

    def ideas(self) -> dict[str, dict[str, Any]]:
        """Returns the ideas by id, without the root."""
        root_id = self._tree["root_id"]
        return {
            node_id: {
                "parent_id": None if node.get("parent_id") == root_id else node.get("parent_id"),
                **{name: node.get(name) for name in ("hypothesis", "status", "score", "test_score", "insight")},
            }
            for node_id, node in self._tree["nodes"].items()
            if node_id != root_id
        }

    def save_tree(self) -> None:
        """Writes the idea tree if it has changed since it was last saved."""
        if self._saved_revision != revision_of(self._tree):
            replace_file(self._tree_path, json_lines([self._tree]), self._folder)
            self._saved_revision = revision_of(self._tree)

    def write_trajectory(self) -> None:
        """Writes trajectory.jsonl, with a line for each idea in order of proposal."""
        events = [event for event, _ in self._events(0) if event[1].get("node_id") or event[0] == "cycle.start"]
        cycles, nodes = _proposal_cycles(events), self._tree["nodes"]
        node_ids = [node_id for node_id in cycles | nodes if node_id != self._tree["root_id"]]
        ideas = (_idea_row(node_id, nodes.get(node_id, {}), step, cycles) for step, node_id in enumerate(node_ids))
        by_idea = ((kind, data.get("node_id"), data) for kind, data in events)
        rows = trajectory_rows(self._folder.name, ideas, by_idea)
        content = "".join(json.dumps(row, ensure_ascii=False).translate(_LINE_BREAKS) + "\n" for row in rows)
        replace_file(self._folder / "trajectory.jsonl", content.encode(errors="replace"), self._folder)

    def _change(self, kind: str, data: dict[str, Any], *more: Event) -> None:
        """Appends an event as the tree's next revision, then `more`, and saves the tree if that is due."""
        self._append((kind, data | {"revision": revision_of(self._tree) + 1}), *more)
        size = len(self._tree["nodes"]) - 1
        unsaved = revision_of(self._tree) - self._saved_revision
        if size <= _ALWAYS_SAVED or unsaved * _SAVES_PER_TREE >= size:
            self.save_tree()

    def _append(self, *events: Event) -> None:
        now = time.time()
        append_lines(self._events_path, json_lines({"ts": now, "type": kind, "data": data} for kind, data in events))
        self.catch_up()

    def _events(self, start: int) -> Iterator[tuple[Event, int]]:
        """Yields each event that can be read from byte `start` on, and where its line ends."""
        with suppress(FileNotFoundError), open(self._events_path, "rb") as file:
            file.seek(start)
            for line in file:
                start += len(line)
                with suppress(BadRecord):
                    event = loads(line)
                    if type(event) is dict and "type" in event and type(event.get("data")) is dict:
                        yield (event["type"], event["data"]), start

    def _load_tree(self) -> dict[str, Any]:
        try:
            tree = loads(self._tree_path.read_bytes())
            if type(tree["nodes"][tree["root_id"]]) is dict and type(tree.setdefault("meta", {})) is dict:
                return cast(dict[str, Any], tree)
        except FileNotFoundError:
            return empty_tree()
        except (BadRecord, LookupError, TypeError):
            pass
        raise TracemillError(
            f"{self._tree_path} is not an idea tree that can be resumed. "
            "Move it away: the ideas that a recorder wrote are then restored from events.jsonl."
        )


def _proposal_cycles(events: list[Event]) -> dict[str, int]:
    """Returns each proposed idea's cycle, in order of proposal. Only a session that Arbor began has cycles."""
    proposed: dict[str, int] = {}
    started, cycle = {}, 0
    for kind, data in events:
        if kind == "cycle.start":
            started[data.get("node_id")] = cycle = data.get("cycle_num", cycle)
        elif kind == "idea.proposed":
            proposed.setdefault(data["node_id"], cycle)
    return {node_id: started.get(node_id, cycle) for node_id, cycle in proposed.items()}


def _idea_row(node_id: str, node: dict[str, Any], step: int, cycles: dict[str, int]) -> dict[str, Any]:
    return {
        "node_id": node_id,
        "step": step,
        "cycle": cycles.get(node_id),
        "score": finite(node.get("score")),
        "merged": node.get("status") == "merged",
        **{name: node.get(name) for name in ("parent_id", "hypothesis", "status", "insight")},
    }

"""A run's ideas, with what its events say about when each outcome became known."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tracemill.folder import shards
from tracemill.folder.shards import Shard
from tracemill.options import Options
from tracemill.text.jsontext import finite, loads

IdeaRow = dict[str, Any]

_OUTCOME_EVENTS = ("executor.end", "idea.completed", "idea.merged", "idea.pruned")


class Outcome(NamedTuple):
    seq: int
    node_id: str
    type: str
    score: float | None


@dataclass
class RunIdeas:
    run: dict[str, Any]
    ideas: dict[str, IdeaRow] = field(default_factory=dict)
    # For each idea that a reward filter removed, the flag.
    filtered: dict[str, str] = field(default_factory=dict)
    reply_rewards: dict[int, float] = field(default_factory=dict)
    # None if no reward filter is on.
    picked_replies: set[int] | None = None
    proposed_at: dict[str, int] = field(default_factory=dict)
    first_wording: dict[str, str] = field(default_factory=dict)
    outcomes: list[Outcome] = field(default_factory=list)

    def wording(self, node_id: str) -> str:
        """As first proposed: a later edit may carry hindsight."""
        return self.first_wording.get(node_id) or self.ideas[node_id]["hypothesis"] or ""

    def scored_siblings(self) -> list[list[IdeaRow]]:
        """The scored children of each parent, best first."""
        families = defaultdict(list)
        for idea in self.ideas.values():
            if idea["reward"] is not None:
                families[idea["parent_id"]].append(idea)
        return [sorted(family, key=lambda idea: -idea["reward"]) for family in families.values()]

    @property
    def reward_to_beat(self) -> float:
        """The baseline as a reward, or without one the mean reward."""
        if (baseline := self.run["baseline_score"]) is not None:
            return float(-baseline if self.run["metric_direction"] == "minimize" else baseline)
        return fmean([idea["reward"] for idea in self.ideas.values() if idea["reward"] is not None] or [0])


def load_run_ideas(shard: Shard, options: Options) -> dict[str, RunIdeas]:
    """The shard's runs that have an idea tree."""
    from tracemill.ideas.join import reply_rewards  # Polars is slow to import, and only ideas need it

    ideas = shards.read(shard, "ideas")
    with_ideas = set(ideas["run_id"].to_pylist())
    runs = {run["run_id"]: RunIdeas(run) for run in shards.rows(shard, "runs") if run["run_id"] in with_ideas}
    rows = ideas.to_pylist()
    for idea in rows:
        runs[idea["run_id"]].ideas[idea["node_id"]] = idea
    for run in runs.values():
        _apply_reward_filters(run, options)
    picked = pa.array([idea["node_id"] not in runs[idea["run_id"]].filtered for idea in rows], pa.bool_())
    calls = shards.read(shard, "calls", ["run_id", "node", "idea_ids"])
    credit = reply_rewards(calls, ideas.select(["run_id", "node_id", "reward"]).append_column("picked", picked))
    for run_id, node, reward, is_picked in credit.iter_rows():
        run = runs[run_id]
        if reward is not None:
            run.reply_rewards[node] = reward
        if is_picked and run.picked_replies is not None:
            run.picked_replies.add(node)
    _read_history(shard, runs)
    return runs


def _apply_reward_filters(run: RunIdeas, options: Options) -> None:
    if options.min_reward is None and options.best_of_group is None:
        return
    run.picked_replies = set()
    if options.best_of_group is not None:
        best = {idea["node_id"] for family in run.scored_siblings() for idea in family[: options.best_of_group]}
        run.filtered = dict.fromkeys(run.ideas.keys() - best, "--best-of-group")
    if options.min_reward is not None:
        for node_id, idea in run.ideas.items():
            if idea["reward"] is None or idea["reward"] < options.least_reward:
                run.filtered[node_id] = "--min-reward"


def _read_history(shard: Shard, runs: dict[str, RunIdeas]) -> None:
    for events in shards.row_groups(shard.get("events"), ["run_id", "seq", "type", "node_id", "data"]):
        wanted = pc.is_in(events["type"], pa.array(["idea.proposed", *_OUTCOME_EVENTS]))
        for event in events.filter(wanted).to_pylist():
            run, node_id = runs.get(event["run_id"]), event["node_id"]
            if run is None or node_id not in run.ideas:
                continue
            data = loads(event["data"])
            if event["type"] != "idea.proposed":
                run.outcomes.append(Outcome(event["seq"], node_id, event["type"], finite(data.get("score"))))
            elif node_id not in run.proposed_at:
                run.proposed_at[node_id] = event["seq"]
                run.first_wording[node_id] = str(data.get("hypothesis") or "")

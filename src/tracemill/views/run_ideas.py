"""Loads a run's ideas, with what its events say about when each outcome became known."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tracemill.folder import shards
from tracemill.folder.shards import Shard
from tracemill.model.ideas.history import EVENT_TYPES, MERGE_TOOL, History
from tracemill.model.jsontext import loads
from tracemill.options import Options
from tracemill.options.building import ROUNDING
from tracemill.views.reasons import Reason

IdeaRow = dict[str, Any]


def helped(idea: IdeaRow) -> bool | None:
    """Returns whether an idea helped, or None if that is unknown.

    The measured improvement decides where there is one: an idea can be pruned with its parent and still be good.
    """
    if idea["eval_status"] == "tampered":
        return None
    if idea["improvement"] is not None:
        return bool(idea["improvement"] > ROUNDING * abs(idea["reward"]))
    if idea["gain"] is not None and idea["gain"] <= 0:
        return False
    if idea["merged"]:
        return True
    return False if idea["status"] == "pruned" else None


@dataclass
class RunIdeas:
    """The ideas of one run, and the credit that they give to the replies which proposed them."""

    run: dict[str, Any]
    ideas: dict[str, IdeaRow] = field(default_factory=dict)
    # The ideas that a reward filter removed.
    filtered: dict[str, Reason] = field(default_factory=dict)
    reply_rewards: dict[int, float] = field(default_factory=dict)
    # The replies that proposed an idea which passed the reward filters. None if no such filter is on.
    picked_replies: set[int] | None = None
    reply_verdicts: dict[int, bool | None] = field(default_factory=dict)
    history: History = field(default_factory=History)

    def wording(self, node_id: str) -> str:
        """Returns a hypothesis as first proposed, since a later edit may carry hindsight."""
        return self.history.first_wording.get(node_id) or self.ideas[node_id]["hypothesis"] or ""

    def scored_siblings(self) -> list[list[IdeaRow]]:
        """Returns the scored children of each parent, best first."""
        families = defaultdict(list)
        for idea in self.ideas.values():
            if idea["reward"] is not None:
                families[idea["parent_id"]].append(idea)
        return [sorted(family, key=lambda idea: -idea["reward"]) for family in families.values()]

    def is_desirable(self, node: int) -> bool | None:
        """Returns whether a reply proposed an idea that helped. The mean reward stands in for a missing baseline."""
        verdict = self.reply_verdicts.get(node)
        if verdict is None and self.run["baseline_score"] is None:
            return self.reply_rewards[node] > self._mean_reward
        return verdict

    @cached_property
    def _mean_reward(self) -> float:
        return fmean([idea["reward"] for idea in self.ideas.values() if idea["reward"] is not None] or [0])


def load_run_ideas(shard: Shard, options: Options) -> dict[str, RunIdeas]:
    """Returns the shard's runs that have an idea tree."""
    ideas = shards.read(shard, "ideas")
    with_ideas = set(ideas["run_id"].to_pylist())
    runs = {run["run_id"]: RunIdeas(run) for run in shards.rows(shard, "runs") if run["run_id"] in with_ideas}
    rows = ideas.to_pylist()
    for idea in rows:
        runs[idea["run_id"]].ideas[idea["node_id"]] = idea
    for run in runs.values():
        _apply_reward_filters(run, options)
    _credit_replies(shard, runs, ideas, rows)
    _read_history(shard, runs)
    return runs


def _credit_replies(shard: Shard, runs: dict[str, RunIdeas], ideas: pa.Table, rows: list[IdeaRow]) -> None:
    """Gives each reply the reward and the verdict of the ideas that it proposed. `rows` are those of `ideas`."""
    # This imports Polars, which only a shard with ideas needs.
    from tracemill.adapters.join_ideas import reply_rewards

    picked = pa.array([idea["node_id"] not in runs[idea["run_id"]].filtered for idea in rows], pa.bool_())
    calls = shards.read(shard, "calls", ["run_id", "node", "idea_ids"])
    judged = ideas.select(["run_id", "node_id", "reward"]).append_column("picked", picked)
    credit = reply_rewards(calls, judged.append_column("helped", pa.array(map(helped, rows), pa.bool_())))
    for run_id, node, reward, is_picked, has_helped in credit.iter_rows():
        run = runs[run_id]
        run.reply_verdicts[node] = has_helped
        if reward is not None:
            run.reply_rewards[node] = reward
        if is_picked and run.picked_replies is not None:
            run.picked_replies.add(node)


def _apply_reward_filters(run: RunIdeas, options: Options) -> None:
    """Notes the ideas that `--best-of-group` and `--min-reward` remove."""
    if options.min_reward is None and options.best_of_group is None:
        return
    run.picked_replies = set()
    if options.best_of_group is not None:
        best = {idea["node_id"] for family in run.scored_siblings() for idea in family[: options.best_of_group]}
        run.filtered = dict.fromkeys(run.ideas.keys() - best, Reason.BEST_OF_GROUP)
    if options.min_reward is not None:
        for node_id, idea in run.ideas.items():
            if idea["reward"] is None or idea["reward"] < options.least_reward:
                run.filtered[node_id] = Reason.MIN_REWARD


def _read_history(shard: Shard, runs: dict[str, RunIdeas]) -> None:
    """Replays the events of each run into its `history`."""
    for events in shards.row_groups(shard.get("events"), ["run_id", "seq", "type", "node_id", "data"]):
        wanted = pc.or_(pc.is_in(events["type"], pa.array(EVENT_TYPES)), pc.match_substring(events["data"], MERGE_TOOL))
        for event in events.filter(wanted).to_pylist():
            run, node_id = runs.get(event["run_id"]), event["node_id"]
            if run is not None and (node_id is None or node_id in run.ideas):
                run.history.note(event["seq"], event["type"], node_id, loads(event["data"]))
    for run in runs.values():
        run.history.trunk.finish([node_id for node_id, idea in run.ideas.items() if idea["merged"]])

"""What takes the place of a trace's own reward: `--rewards FILE`, `--reward NAME`, or none where it is in doubt."""

from collections.abc import Mapping
from typing import NamedTuple

import polars as pl
from polars import col

from tracemill.errors import TracemillError
from tracemill.folder.frames import gather, shard_frame
from tracemill.folder.shards import Shard
from tracemill.model.jsontext import finite, loads
from tracemill.reading.side_files import read_score_file

OUTSIDE = "outside"
# From the id that wins to the one that yields.
_IDS = ("trace_id", "episode_id", "logged_id")
# These formats log a weight with each score, so their reward is never in doubt.
_WEIGHTED_FORMATS = ("verifiers", "rollouts")
# A score of such a name judges the whole trace.
_VERDICTS = ("reward", "score", "label", "preferred", "resolved")
_ONLY_SCORE = r'^\{"((?:[^"\\]|\\.)*)":\{"score":[^,]*,"weight":1\.0\}\}$'
# Whether a trace has scores, of which none was made its reward.
IS_UNCHOSEN = col("rewards").str.contains('"weight":0.0', literal=True) & ~col("rewards").str.contains(
    '"weight":1.0', literal=True
)


class Joined(NamedTuple):
    # `shard`, `row`, `name` and `reward`.
    rewards: pl.DataFrame
    unmatched: list[str]


def read_scores(location: str) -> pl.DataFrame:
    """The `id`, `file` and `reward` of each score. `file` is null unless the row has a `path`."""
    rows = [(*key, reward) for key, reward in read_score_file(location).items()]
    return pl.DataFrame(rows, {"id": pl.String, "file": pl.String, "reward": pl.Float64}, orient="row")


def join_scores(shards: Mapping[int, Shard], scores: pl.DataFrame) -> Joined:
    """Gives each score to its traces. The rest of their runs and groups lose their reward, as its scale differs."""
    traces = gather(shards, "traces", [*_IDS, "run_id", "group_id", "path", "agent", "trainable", "reward"])
    scores = scores.with_row_index("score")
    in_its_file = col("file").is_null() | ("/" + col("path")).str.ends_with("/" + col("file"))
    unused, found = scores, []
    for key in _IDS:
        named = traces.filter(_bears_episode_reward()) if key == "episode_id" else traces
        pairs = named.select("shard", "row", "path", id=key).join(unused if key == "logged_id" else scores, on="id")
        found.append(pairs.filter(in_its_file).sort(col("file").is_null(), "score"))
        unused = unused.join(found[-1], on="score", how="anti", maintain_order="left")
    _refuse_ambiguous(found[-1])
    rewards = pl.concat(found).unique(["shard", "row"], keep="first", maintain_order=True)
    joined = traces.drop("reward").join(rewards.select("shard", "row", "reward"), on=["shard", "row"], how="left")
    is_scored = col("reward").is_not_null()
    affected = joined.filter(is_scored.any().over("run_id") | is_scored.any().over("group_id"))
    name = pl.when(is_scored).then(pl.lit(OUTSIDE))
    return Joined(affected.select("shard", "row", name=name, reward="reward"), unused["id"].to_list())


def doubtful_rewards(shards: Mapping[int, Shard]) -> pl.DataFrame:
    """Takes the reward from each trace whose only score is one of several that its run logs.

    An adapter sees one record at a time, so it takes `toxicity` for the reward where `correct` is missing.
    """
    frames = []
    for number, shard in shards.items():
        frame = shard_frame(number, shard, "traces", ["run_id", "group_id", "format", "rewards"])
        frame = frame.filter(~col("format").is_in(_WEIGHTED_FORMATS)).with_columns(
            only=col("rewards").str.extract(_ONLY_SCORE),
            several=IS_UNCHOSEN & ~col("rewards").str.contains('"reward":', literal=True),
        )
        frames.append(frame.filter(col("several") | ~col("only").is_in(_VERDICTS)).drop("format", "rewards"))
    traces = pl.concat(frames)
    in_doubt = col("several").any().over("run_id") | (col("only").drop_nulls().n_unique().over("group_id") > 1)
    doubtful = traces.filter(col("only").is_not_null() & in_doubt)
    return doubtful.select("shard", "row").with_columns(name=pl.lit(None, pl.String), reward=pl.lit(None, pl.Float64))


def pick_named(shards: Mapping[int, Shard], name: str) -> pl.DataFrame:
    """In each run that has a score of this name, every trace takes it, and has no reward where it lacks it."""
    frames, names = [], set[str]()
    for number, shard in shards.items():
        frame = shard_frame(number, shard, "traces", ["run_id", "rewards", "scores"])
        entries = [loads(text or "{}") for text in frame["rewards"]]
        for entry, own in zip(entries, frame["scores"], strict=True):
            entry.update({key: {"score": score} for key, score in loads(own).items()} if own else ())
        names.update(*entries)
        scores = [(entry.get(name) or {}).get("score") for entry in entries]
        picked = pl.Series([float(s) if isinstance(s, bool) else finite(s) for s in scores], dtype=pl.Float64)
        has_it = pl.Series([name in entry for entry in entries], dtype=pl.Boolean)
        frames.append(frame.drop("rewards", "scores").with_columns(reward=picked, has_it=has_it))
    if name not in names:
        raise TracemillError(
            f"--reward {name}: no trace has that score. They have: {', '.join(sorted(names)) or 'none'}"
        )
    chosen = pl.concat(frames).filter(col("has_it").any().over("run_id"))
    return chosen.select("shard", "row", name=pl.lit(name), reward="reward")


def _bears_episode_reward() -> pl.Expr:
    """The leading agent and any that the log scores. Scoring subagents too would count a rollout several times."""
    leader = col("agent").get(col("trainable").arg_max()).over("episode_id")
    return col("agent").eq_missing(leader) | col("reward").is_not_null().any().over("episode_id", "agent")


def _refuse_ambiguous(by_logged_id: pl.DataFrame) -> None:
    """Record "0" of one file has nothing to do with record "0" of another."""
    ambiguous = by_logged_id.filter(col("path").n_unique().over("score") > 1).sort("score", "path")
    if not ambiguous.is_empty():
        one, other = ambiguous["path"].unique(maintain_order=True)[:2]
        raise TracemillError(
            f"--rewards: the id {ambiguous['id'][0]!r:.80} is logged in both {one} and {other}. "
            "Add a `path` column that names the file, or use the `trace_id` of tables/traces."
        )

"""Works out what takes the place of a trace's own reward: `--rewards FILE`, `--reward`, or none if it is a guess.

A change is a frame of the trace's `shard` and `row`, and the `name` and `reward` of its new score.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import polars as pl
from polars import col

from tracemill.errors import TracemillError
from tracemill.folder.formulas import SCORE_COLUMNS, Reward, has_score, score_frames
from tracemill.folder.frames import frames_of, gather, shard_frame
from tracemill.folder.shards import Shard, read
from tracemill.model.jsontext import loads
from tracemill.model.numbers import counted
from tracemill.reading.side_files import read_score_file

# The name under which `rewards` lists a score from `--rewards`.
_OUTSIDE = "outside"
# From the id that wins to the one that yields.
_IDS = ("trace_id", "episode_id", "logged_id")
# These formats log a weight with each score, so their reward is never in doubt.
_WEIGHTED_FORMATS = ("verifiers", "rollouts")
# A score of such a name judges the whole trace.
_VERDICTS = ("reward", "score", "label", "preferred", "resolved")
# The column `rewards` holds {NAME: {"score": ..., "weight": ...}} as JSON. This finds the name of a sole score.
_ONLY_SCORE = r'^\{"((?:[^"\\]|\\.)*)":\{(?:"score":[^,]*,"weight":1\.0|"weight":1\.0,"score":[^,}]*)\}\}$'
# Whether a trace has scores, of which none was made its reward.
_IS_UNCHOSEN = col("rewards").str.contains(r'"weight":0\.0') & ~col("rewards").str.contains(r'"weight":1\.0')


class JoinedScores(NamedTuple):
    """The changes that `--rewards` makes, and the ids in its file that match nothing."""

    rewards: pl.DataFrame
    unmatched: list[str]


def read_scores(location: str) -> pl.DataFrame:
    """Returns the `id`, `file` and `reward` of each row of `--rewards`. `file` is null unless it has a `path`."""
    rows = [(*key, reward) for key, reward in read_score_file(location).items()]
    return pl.DataFrame(rows, {"id": pl.String, "file": pl.String, "reward": pl.Float64}, orient="row")


def join_scores(shards: Mapping[int, Shard], scores: pl.DataFrame) -> JoinedScores:
    """Gives each score to its traces. The rest of their runs and groups lose their reward, as its scale differs."""
    traces = gather(shards, "traces", [*_IDS, "run_id", "group_id", "path", "agent", "trainable", "reward"])
    scores = scores.with_row_index("score")
    in_its_file = col("file").is_null() | ("/" + col("path")).str.ends_with("/" + col("file"))
    unused, found = scores, []
    for key in _IDS:
        named = traces.filter(_bears_episode_reward()) if key == "episode_id" else traces
        # A logged id need not be unique, so it counts only for a score that matches none of our ids.
        offered = unused if key == "logged_id" else scores
        pairs = named.select("shard", "row", "path", id=key).join(offered, on="id")
        found.append(pairs.filter(in_its_file).sort(col("file").is_null(), "score"))
        unused = unused.join(found[-1], on="score", how="anti", maintain_order="left")
    _refuse_ambiguous(found[-1])
    rewards = pl.concat(found).unique(["shard", "row"], keep="first", maintain_order=True)
    joined = traces.drop("reward").join(rewards.select("shard", "row", "reward"), on=["shard", "row"], how="left")
    is_scored = col("reward").is_not_null()
    affected = joined.filter(is_scored.any().over("run_id") | is_scored.any().over("group_id"))
    name = pl.when(is_scored).then(pl.lit(_OUTSIDE))
    return JoinedScores(affected.select("shard", "row", name=name, reward="reward"), unused["id"].to_list())


def guessed_rewards(shards: Mapping[int, Shard]) -> pl.DataFrame:
    """Takes the reward from each trace whose only score is one of several that its run logs.

    An adapter sees one record at a time, so it takes `toxicity` for the reward where `correct` is missing.
    """
    frames = []
    scored = {number: shard for number, shard in shards.items() if _may_hold_guesses(shard)}
    if not scored:
        return pl.DataFrame()
    for frame in frames_of(scored, "traces", ["run_id", "group_id", "format", "rewards"]):
        frame = frame.filter(~col("format").is_in(_WEIGHTED_FORMATS)).with_columns(
            only=col("rewards").str.extract(_ONLY_SCORE),
            several=_IS_UNCHOSEN & ~col("rewards").str.contains('"reward":', literal=True),
        )
        frames.append(frame.filter(col("several") | ~col("only").is_in(_VERDICTS)).drop("format", "rewards"))
    traces = pl.concat(frames)
    in_doubt = col("several").any().over("run_id") | (col("only").drop_nulls().n_unique().over("group_id") > 1)
    doubtful = traces.filter(col("only").is_not_null() & in_doubt)
    return doubtful.select("shard", "row").with_columns(name=pl.lit(None, pl.String), reward=pl.lit(None, pl.Float64))


def _may_hold_guesses(shard: Shard) -> bool:
    """Checks whether a shard has a trace with scores, in a format that logs no weights."""
    formats = read(shard, "traces", ["format"])["format"].unique().to_pylist()
    return not set(formats).issubset(_WEIGHTED_FORMATS) and _has_values(shard, "rewards")


def _has_values(shard: Shard, column: str) -> bool:
    values = read(shard, "traces", [column])[column]
    return bool(values.null_count < len(values))


def pick_named(shards: Mapping[int, Shard], text: str) -> tuple[pl.DataFrame, list[str]]:
    """Makes a score, or arithmetic over scores, the reward in each run that has any of them. Also returns warnings."""
    reward = Reward(text, "--reward", lambda: score_frames(shards))
    has_it = pl.any_horizontal(map(has_score, reward.names))
    frames = []
    for number, shard in shards.items():
        traces = reward.applied(shard_frame(number, shard, "traces", ["run_id", "format", *SCORE_COLUMNS]))
        frames.append(traces.select("shard", "row", "run_id", "reward", has_it=has_it))
    chosen = pl.concat(frames).filter(col("has_it").any().over("run_id"))
    warnings = []
    if reward.is_formula and (unknown := chosen.filter("has_it")["reward"].null_count()):
        warnings.append(
            f"--reward {text} gives no number for {counted(unknown, 'trace')}, and so no reward. "
            "COALESCE(NAME, 0) counts a missing score as 0."
        )
    # The mark keeps a stored result from passing for a logged score when the folder is read again.
    name = f"= {text}" if reward.is_formula else text
    return chosen.select("shard", "row", name=pl.lit(name), reward="reward"), warnings


def unchosen_score_warnings(shards: Mapping[int, Shard]) -> list[str]:
    """Lists the scores of the runs that have no reward because the log does not say which score is one."""
    if not any(_has_values(shard, "rewards") for shard in shards.values()):
        return []
    names: dict[str, set[str]] = defaultdict(set)
    rewarded: set[str] = set()
    for traces in frames_of(shards, "traces", ["run_id", "reward", "rewards"]):
        if traces["reward"].count():
            rewarded.update(traces.drop_nulls("reward")["run_id"].unique())
        if not traces["reward"].has_nulls():
            continue
        unchosen = traces.filter(col("reward").is_null() & _IS_UNCHOSEN)
        # Without their values, the entries of a run are few.
        layouts = unchosen.select("run_id", col("rewards").str.replace_all(r'"score":[-+.\deE]+', '"score":0')).unique()
        for run_id, entries in layouts.iter_rows():
            names[run_id].update(loads(entries))
    runs = [own for run_id, own in names.items() if run_id not in rewarded and "reward" not in own]
    if not runs:
        return []
    subject = "1 run has" if len(runs) == 1 else f"{len(runs):,} runs have"
    listed = ", ".join(sorted(set().union(*runs)))
    return [f"{subject} no reward, as the log does not say which score is one. Choose it with --reward NAME: {listed}"]


def _bears_episode_reward() -> pl.Expr:
    """Returns whether a trace takes its episode's score: the leading agent and any scored one do.

    Scoring subagents too would count a rollout several times.
    """
    leader = col("agent").get(col("trainable").arg_max()).over("episode_id")
    return col("agent").eq_missing(leader) | col("reward").is_not_null().any().over("episode_id", "agent")


def _refuse_ambiguous(by_logged_id: pl.DataFrame) -> None:
    """Refuses a logged id that is in two files: record "0" of one has nothing to do with that of another."""
    ambiguous = by_logged_id.filter(col("path").n_unique().over("score") > 1).sort("score", "path")
    if not ambiguous.is_empty():
        one, other = ambiguous["path"].unique(maintain_order=True)[:2]
        raise TracemillError(
            f"--rewards: the id {ambiguous['id'][0]!r:.80} is logged in both {one} and {other}. "
            "Add a `path` column that names the file, or use the `trace_id` of tables/traces."
        )

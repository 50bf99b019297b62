"""What the owner of a training run's logs should know before training on the views."""

from collections import defaultdict
from collections.abc import Mapping

from polars import col

from tracemill.folder import shards
from tracemill.folder.frames import shard_frame
from tracemill.folder.paths import decisions_path
from tracemill.folder.shards import Shard
from tracemill.storage.blobs import Blob
from tracemill.text.jsontext import loads
from tracemill.transforms.outside_rewards import IS_UNCHOSEN

_DECIDED = ["trace_id", "view", "reason"]


def evaluation_warnings(all_shards: Mapping[int, Shard], view_files: Mapping[str, Blob]) -> list[str]:
    """Training on a run's evaluation rollouts spoils that evaluation."""
    traces, views, has_others = 0, set[str](), False
    for number, shard in all_shards.items():
        phases = shards.read(shard, "traces", ["phase"])["phase"]
        has_others |= phases.null_count > 0
        if "eval" in phases.unique().to_pylist():
            held_out = shard_frame(number, shard, "traces", ["trace_id", "phase"]).filter(phase="eval")
            decisions = shard_frame(number, {"decisions": view_files[decisions_path(number)]}, "decisions", _DECIDED)
            kept = decisions.filter(col("reason").is_null()).join(held_out, on="trace_id")
            traces += kept["trace_id"].n_unique()
            views.update(kept["view"].unique())
    condition = "phase IS NULL OR phase = 'train'" if has_others else "phase = 'train'"
    advice = f'To leave them out, add --where "{condition}"'
    return (
        [f"{', '.join(sorted(views))} took {traces:,} of a training run's evaluation rollouts. {advice}"]
        if traces
        else []
    )


def unchosen_score_warnings(all_shards: Mapping[int, Shard]) -> list[str]:
    """Lists the scores of the runs that have no reward because the log does not say which score is one."""
    names: dict[str, set[str]] = defaultdict(set)
    rewarded: set[str] = set()
    for number, shard in all_shards.items():
        traces = shard_frame(number, shard, "traces", ["run_id", "reward", "rewards"])
        rewarded.update(traces.drop_nulls("reward")["run_id"].unique())
        unchosen = traces.filter(col("reward").is_null() & IS_UNCHOSEN)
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

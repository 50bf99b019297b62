"""What the owner of a training run's logs should know before training on the views."""

from collections.abc import Mapping

from polars import col

from tracemill.folder import shards
from tracemill.folder.frames import gather, shard_frame
from tracemill.folder.paths import decisions_path
from tracemill.folder.shards import Shard
from tracemill.storage.blobs import Blob
from tracemill.text.jsontext import loads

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
    """TRL logs each reward function's score, but not which numbers are scores, nor their weights."""
    names: dict[str, None] = {}
    if "trl" in gather(all_shards, "runs", ["format"])["format"]:
        for number, shard in all_shards.items():
            traces = shard_frame(number, shard, "traces", ["run_id", "format", "reward", "rewards"]).filter(
                format="trl"
            )
            unscored = traces.filter(col("reward").count().over("run_id") == 0).drop_nulls("rewards")
            for entries in map(loads, unscored.unique("run_id", keep="first", maintain_order=True)["rewards"]):
                names |= dict.fromkeys(entries)
    advice = f"Choose one with --reward NAME: {', '.join(names)}"
    return (
        [f"the log does not say which of its columns are rewards, so its rollouts have none. {advice}"] if names else []
    )

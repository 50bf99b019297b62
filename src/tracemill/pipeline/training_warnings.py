"""What the owner of a training run's logs should know before training on the views."""

from collections import defaultdict
from collections.abc import Mapping

from polars import col

from tracemill.folder.frames import gather, shard_frame
from tracemill.folder.shards import Shard
from tracemill.model.jsontext import loads
from tracemill.pipeline.reconcile.rewards import IS_UNCHOSEN

_STEPS_SHOWN = 30


def doubtful_step_warnings(all_shards: Mapping[int, Shard]) -> list[str]:
    """Names the steps of each TRL run whose files may hold an evaluation."""
    runs = gather(all_shards, "runs", ["run_id", "format", "path"]).filter(format="trl")
    if runs.is_empty():
        return []
    traces = gather(all_shards, "traces", ["run_id", "step", "phase", "held_out"])
    doubtful = traces.filter(col("phase").is_null()).drop_nulls("step").join(runs, on="run_id")
    steps = doubtful.group_by("path", held=col("held_out").is_not_null()).agg(col("step").unique().sort())
    warnings = []
    for path, is_held, own in steps.sort("path", "held").iter_rows():
        listed = ", ".join(map(str, own[:_STEPS_SHOWN]))
        listed += f" and {len(own) - _STEPS_SHOWN:,} more, up to {own[-1]}" if own[_STEPS_SHOWN:] else ""
        fate = "They probably do, so they are held out" if is_held else "They are taken for training"
        warnings.append(
            f"{path}: TRL writes evaluations over its training batches, and no trainer_state.json says whether these "
            f"steps hold one: {listed}. {fate}. Build from the whole output folder, after trainer.save_state()."
        )
    return warnings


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

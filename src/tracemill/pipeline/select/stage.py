"""Runs the steps of the selection in order, and turns the outcome into a plan for each shard."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import polars as pl
from polars import col

from tracemill.engine.runner import Runner
from tracemill.folder.frames import gather
from tracemill.folder.shards import Shard, row_groups
from tracemill.options import EXPORTS, Options
from tracemill.pipeline.select import filters, sampling
from tracemill.pipeline.select.overlap import Benchmarks
from tracemill.pipeline.select.screen import Screen
from tracemill.pipeline.select.verdicts import apply_verdicts
from tracemill.pipeline.select.view_rules import RULES
from tracemill.pipeline.views import ShardPlan, measure_tokens
from tracemill.storage.blobs import Blob
from tracemill.views.repetition import repetition
from tracemill.views.trainer_json import holds_media
from tracemill.views.view_input import Plan, TraceSelection

_STEPS_SHOWN = 30


@dataclass
class Selection:
    """What the selection decided."""

    # The build's options, with any further views that its exports need.
    options: Options
    plans: list[ShardPlan] = field(default_factory=list)
    # The lists of duplicates and of benchmark matches, by their paths in the folder.
    files: dict[str, Blob] = field(default_factory=dict)
    # For the manifest's `counts`.
    counts: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def select_traces(
    shards: Mapping[int, Shard], options: Options, runner: Runner, benchmarks: Benchmarks | Blob | None
) -> Selection:
    """Decides which traces each view takes. `benchmarks` may instead be an earlier build's list of matches."""
    if not (options.view_names or options.dedup or benchmarks):
        return Selection(options)
    options = _with_media_views(options, shards)
    screen = Screen(shards, options, runner)
    selection = Selection(options, [], screen.files, screen.counts, screen.warnings)

    traces = filters.add_credit(filters.load_traces(shards, options), options)
    if isinstance(benchmarks, Blob):
        traces = screen.decontaminate_as_listed(traces, benchmarks)
    elif benchmarks:
        traces = screen.decontaminate(traces, benchmarks)
    if options.exclude:
        traces, warnings = filters.exclude_listed(traces, shards, filters.read_ids(options.exclude))
        selection.warnings += warnings
    if options.verdicts:
        traces, warnings = apply_verdicts(traces, shards, options.verdicts)
        selection.warnings += warnings
    traces = filters.add_reward_filters(traces, options)
    if options.dedup:
        traces = screen.deduplicate(traces)
    if not options.view_names:
        return selection

    has_budget = options.token_budget or options.mix
    if has_budget or options.max_per_task:
        traces = sampling.add_lots(traces, shards, options.seed)
    if options.max_per_task:
        traces = sampling.cap_tasks(traces, options.max_per_task)
    for view in options.view_names:
        traces = RULES[view](traces, options).rename({"reason": f"{view} reason"})
    if has_budget and traces.height:
        traces, warnings = _within_budget(traces, shards, options, runner)
        selection.warnings += warnings

    if warning := _kto_growth_warning(traces, shards, options):
        runner.warn(warning)
        selection.warnings.append(warning)
    selection.warnings += _trl_evaluation_warnings(shards)
    selection.plans = _plans(traces, options)
    return selection


def _with_media_views(options: Options, shards: Mapping[int, Shard]) -> Options:
    """Adds the views from which exports take their images, if the logs hold any."""
    missing = {view for name in options.export_names if (view := EXPORTS[name].media_view)} - {*options.view_names}
    groups = (group for shard in shards.values() for group in row_groups(shard.get("messages"), ["parts"]))
    if missing and any(holds_media(parts) for group in groups for parts in group["parts"].drop_null().to_pylist()):
        return msgspec.structs.replace(options, views=(*options.view_names, *sorted(missing)))
    return options


def _within_budget(
    traces: pl.DataFrame, shards: Mapping[int, Shard], options: Options, runner: Runner
) -> tuple[pl.DataFrame, list[str]]:
    """Leaves out of each view the traces beyond `--token-budget` or `--mix`. Also returns warnings."""
    files = measure_tokens(shards, _plans(traces, options), options, runner)
    tokens = pl.concat(pl.DataFrame(group) for file in files for group in row_groups(file))
    all_warnings = []
    for view in options.view_names:
        unpicked, warnings = sampling.spend_budget(traces, view, tokens[view], options)
        traces = traces.with_columns(pl.coalesce(f"{view} reason", unpicked))
        all_warnings += warnings
    return traces, all_warnings


def _plans(traces: pl.DataFrame, options: Options) -> list[ShardPlan]:
    """Returns what each shard's task must know of the selection."""
    fields = [name for name in TraceSelection._fields if name in traces.columns]
    plans = []
    for part in traces.partition_by("shard", maintain_order=True):
        plan = Plan(
            splits=part["split"].to_list(),
            reasons={view: part[f"{view} reason"].to_list() for view in options.view_names},
            fields={name: part[name].to_list() for name in fields if part[name].count()},
        )
        rejected_shards = sorted(set(plan.fields.get("rejected_shard", ())) - {None})
        plans.append(ShardPlan(part["shard"][0], msgspec.msgpack.encode(plan), rejected_shards))
    return plans


def _kto_growth_warning(traces: pl.DataFrame, shards: Mapping[int, Shard], options: Options) -> str | None:
    """Returns a warning if the view `kto` is going to be many times as large as the logs."""
    if "kto" not in options.view_names or options.max_tokens:
        return None
    parts = traces.select("shard", taken=pl.col("kto reason").is_null()).partition_by("shard")
    growth = repetition((shards[part["shard"][0]], part["taken"].to_numpy()) for part in parts if part["taken"].any())
    remedy = "--max-tokens bounds each row, and --view sft holds each message once."
    return f"the view kto repeats the whole history before each reply, so {growth}. {remedy}" if growth else None


def _trl_evaluation_warnings(shards: Mapping[int, Shard]) -> list[str]:
    """Returns a warning for each TRL run whose files may hold an evaluation, which names the steps in doubt."""
    runs = gather(shards, "runs", ["run_id", "format", "path"])
    if "trl" not in runs["format"].to_list():
        return []
    runs = runs.filter(format="trl")
    traces = gather(shards, "traces", ["run_id", "step", "phase", "held_out"])
    in_doubt = traces.filter(col("phase").is_null()).drop_nulls("step").join(runs, on="run_id")
    by_run = in_doubt.group_by("path", held=col("held_out").is_not_null()).agg(col("step").unique().sort())
    warnings = []
    for path, is_held, steps in by_run.sort("path", "held").iter_rows():
        listed = ", ".join(map(str, steps[:_STEPS_SHOWN]))
        if len(steps) > _STEPS_SHOWN:
            listed += f" and {len(steps) - _STEPS_SHOWN:,} more, up to {steps[-1]}"
        fate = "They probably do, so they are held out" if is_held else "They are taken for training"
        warnings.append(
            f"{path}: TRL writes evaluations over its training batches, and no trainer_state.json says whether these "
            f"steps hold one: {listed}. {fate}. Build from the whole output folder, after trainer.save_state()."
        )
    return warnings

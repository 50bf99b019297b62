"""The third stage: choose among all traces, then make each shard's views."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import polars as pl
import xxhash

from tracemill.engine.runner import Runner
from tracemill.engine.state import options_key
from tracemill.engine.tasks import Result, Task
from tracemill.folder.manifest import ViewEntry
from tracemill.folder.paths import DECISIONS, EDITS, decisions_path, edits_path, view_path
from tracemill.folder.shards import Shard, content_of, row_groups, view_files, weight_of
from tracemill.model.ids import stable_id
from tracemill.options import EXPORTS, Options
from tracemill.pipeline.select import filters, sampling
from tracemill.pipeline.select.filters import exclude_listed, read_ids
from tracemill.pipeline.select.overlap import Benchmarks
from tracemill.pipeline.select.screen import Screen
from tracemill.pipeline.select.stage import add_reasons, plans
from tracemill.pipeline.training_warnings import doubtful_step_warnings
from tracemill.reading.tokenizer import tokenizer_fingerprint
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views.counts import ViewCounts, faults_among, listed_reasons, manifest_entry
from tracemill.views.edits.supply import read_supplies
from tracemill.views.repetition import repetition
from tracemill.views.shard_views import ShardJob, measure_shard, shard_views
from tracemill.views.trace_rows import DISTINCT, UNDECLARED, WRITTEN
from tracemill.views.trainer_json import holds_media


def views_task(store: BlobStore, job: ShardJob) -> Result:
    return Result(*shard_views(store, job))


def measure_task(store: BlobStore, job: ShardJob) -> Result:
    return Result({"tokens": measure_shard(store, job)})


_TOKENIZING = 30


class Views(NamedTuple):
    files: dict[str, Blob]
    # For the manifest: an entry for each view, and whatever else was counted.
    entries: dict[str, ViewEntry]
    metadata: dict[str, Any]
    warnings: list[str]


def make_views(
    shards: Mapping[int, Shard], options: Options, runner: Runner, benchmarks: Benchmarks | Blob | None
) -> Views:
    """`benchmarks` may instead be the list of matches that an earlier build of these shards wrote."""
    if not (options.view_names or options.dedup or benchmarks):
        return Views({}, {}, {}, [])
    options = _with_media_views(options, shards)
    traces = filters.add_credit(filters.load_traces(shards, options), options)
    screen = Screen(shards, options, runner)
    if isinstance(benchmarks, Blob):
        traces = screen.decontaminate_as_listed(traces, benchmarks)
    elif benchmarks:
        traces = screen.decontaminate(traces, benchmarks)
    if options.exclude:
        traces, idle = exclude_listed(traces, shards, read_ids(options.exclude))
        screen.warnings += idle
    traces = filters.add_reward_filters(traces, options)
    if options.dedup:
        traces = screen.deduplicate(traces)
    views = Views(screen.files, {}, screen.metadata, screen.warnings)
    if not options.view_names:
        return views

    has_budget = options.token_budget or options.mix
    if has_budget or options.max_per_task:
        traces = sampling.add_lots(traces, shards, options.seed)
    if options.max_per_task:
        traces = sampling.cap_tasks(traces, options.max_per_task)
    traces = add_reasons(traces, options)
    if has_budget and traces.height:
        measured = runner.run("measure", list(_tasks(measure_task, traces, shards, options).values()))
        tokens = pl.concat(pl.DataFrame(part) for result in measured for part in row_groups(result.files["tokens"]))
        for view in options.view_names:
            unpicked, warnings = sampling.spend_budget(traces, view, tokens[view], options)
            traces = traces.with_columns(pl.coalesce(f"{view} reason", unpicked))
            views.warnings.extend(warnings)
    for warning in _forecasts(traces, shards, options):
        runner.warn(warning)
        views.warnings.append(warning)
    tasks = _tasks(views_task, traces, shards, options)
    del traces

    counts = defaultdict(list)
    for number, result in zip(tasks, runner.run("views", list(tasks.values())), strict=True):
        for name, blob in result.files.items():
            if name in (DECISIONS, EDITS):
                views.files[decisions_path(number) if name == DECISIONS else edits_path(number)] = blob
                continue
            view, split, piece = name.split("/")
            views.files[view_path(view, split, number, int(piece))] = blob
        for view, found in result.metadata.items():
            counts[view].append(msgspec.convert(found, ViewCounts, str_keys=True))
    views.entries.update((view, manifest_entry(counts[view])) for view in options.view_names)
    views.warnings.extend(_warnings(views.entries, options))
    views.warnings.extend(doubtful_step_warnings(shards))
    views.warnings.extend(curation_warnings(counts, options))
    if options.tokenizes:
        from tracemill.views.tokens.sft_tokens import repetition_warnings

        views.warnings.extend(repetition_warnings(view_files(views.files, "sft-tokens").values()))
    return views


def _with_media_views(options: Options, shards: Mapping[int, Shard]) -> Options:
    """Adds the views from which exports take their images, if the logs hold any."""
    missing = {view for name in options.export_names if (view := EXPORTS[name].media_view)} - {*options.view_names}
    groups = (group for shard in shards.values() for group in row_groups(shard.get("messages"), ["parts"]))
    if missing and any(holds_media(parts) for group in groups for parts in group["parts"].drop_null().to_pylist()):
        return msgspec.structs.replace(options, views=(*options.view_names, *sorted(missing)))
    return options


def _forecasts(traces: pl.DataFrame, shards: Mapping[int, Shard], options: Options) -> list[str]:
    if "kto" not in options.view_names or options.max_tokens:
        return []
    parts = traces.select("shard", taken=pl.col("kto reason").is_null()).partition_by("shard")
    growth = repetition((shards[part["shard"][0]], part["taken"].to_numpy()) for part in parts if part["taken"].any())
    remedy = "--max-tokens bounds each row, and --view sft holds each message once."
    return [f"the view kto repeats the whole history before each reply, so {growth}. {remedy}"] if growth else []


def _tasks(
    function: Callable[..., Result], traces: pl.DataFrame, shards: Mapping[int, Shard], options: Options
) -> dict[int, Task]:
    settings = options.view_names, options_key(options, "views"), options.tokenizer and tokenizer_fingerprint(options)
    supplies, tasks = read_supplies(options), {}
    for number, plan, rejected_numbers in plans(traces, options):
        shard, rejected = shards[number], {other: shards[other] for other in rejected_numbers}
        content = [content_of(each) for each in (shard, *rejected.values())]
        key = stable_id(function.__name__, settings, content, xxhash.xxh3_128_hexdigest(plan))
        weight = weight_of(shard) * (_TOKENIZING if options.tokenizer else 1)
        job = ShardJob(shard, plan, rejected, options, supplies)
        label = "".join(f"--transform {hook}, " for hook in options.transform) + f"shard {number}"
        tasks[number] = Task(function, (job,), label, weight, key, hooks=options.transform)
    return tasks


def _warnings(entries: Mapping[str, Mapping[str, Any]], options: Options) -> list[str]:
    """Warns of what the views with rows lack. `empty_outputs` speaks of the others."""
    warnings = []
    for view, entry in entries.items():
        if not entry["rows"]:
            continue
        if options.split.keys().isdisjoint(entry["rows"]):
            warnings.append(f"the view {view} has only held-out rows, in split {', '.join(entry['rows'])}")
        elif empty := [split for split in options.split if split not in entry["rows"]]:
            warnings.append(f"the view {view} has no rows in split {', '.join(empty)}: too few tasks hash into it")
        for unit in ("traces", "rows"):
            if faults := faults_among(entry[f"{unit}_left_out"]):
                warnings.append(f"the view {view} left out {unit}: {listed_reasons(faults)}")
    return warnings


_MULTIPLIED = 1.5


def curation_warnings(counts: Mapping[str, list[ViewCounts]], options: Options) -> Iterator[str]:
    totals = {view: sum((Counter(part.remarks) for part in parts), Counter[str]()) for view, parts in counts.items()}
    if view := next((view for view in totals if totals[view][UNDECLARED]), None):
        remedy = "The file of --tools lacks their schemas. Add them there, or leave out --tools to have them inferred."
        yield (
            f"in the view {view}, {totals[view][UNDECLARED]:,} of {sum(part.traces_kept for part in counts[view]):,} "
            f"traces call tools that they do not declare, which teaches a model to invent tools. {remedy}"
        )
    sft, windows = totals.get("sft", Counter()), options.overflow == "window"
    masks = options.masks_more or options.transform
    if (masks or windows) and sft[WRITTEN] > _MULTIPLIED * sft[DISTINCT]:
        sentences = [
            f"the rows of sft hold {sft[WRITTEN] / sft[DISTINCT]:.1f} times the tokens of their conversations."
        ]
        if masks:
            sentences.append("After each masked reply, a new row repeats all that came before.")
        if windows:
            sentences.append("Windows overlap, and a higher --max-tokens makes fewer.")
        unit = "window" if windows else "conversation"
        sentences.append(f"--view sft-tokens needs only one row for each {unit}.")
        yield " ".join([*sentences, "So does --view chat, for a trainer that reads its column `trained`."])

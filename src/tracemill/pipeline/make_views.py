"""The third stage: choose among all traces, then make each shard's views."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import xxhash

from tracemill.engine.runner import Runner
from tracemill.engine.state import options_key
from tracemill.engine.tasks import Result, Task
from tracemill.folder.manifest import ViewEntry
from tracemill.folder.paths import DECISIONS, decisions_path, view_path
from tracemill.folder.shards import Shard, content_of, view_files, weight_of
from tracemill.options import Options
from tracemill.pipeline.screen import Screen
from tracemill.pipeline.training_warnings import evaluation_warnings
from tracemill.schema.ids import stable_id
from tracemill.screening.overlap import Benchmarks
from tracemill.selection import filters
from tracemill.selection.plans import plans
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views.counts import ViewCounts, manifest_entry
from tracemill.views.tokenizer import tokenizer_fingerprint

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
    traces = filters.add_credit(filters.load_traces(shards, options), options)
    screen = Screen(shards, options, runner)
    if isinstance(benchmarks, Blob):
        traces = screen.decontaminate_as_listed(traces, benchmarks)
    elif benchmarks:
        traces = screen.decontaminate(traces, benchmarks)
    traces = filters.add_reward_filters(traces, options)
    if options.dedup:
        traces = screen.deduplicate(traces)
    views = Views(screen.files, {}, screen.metadata, screen.warnings)
    if not options.view_names:
        return views

    settings = options.view_names, options_key(options, "views"), options.tokenizer and tokenizer_fingerprint(options)
    tasks = {}
    for number, plan, rejected_numbers in plans(traces, options):
        shard, rejected = shards[number], {other: shards[other] for other in rejected_numbers}
        content = [content_of(each) for each in (shard, *rejected.values())]
        key = stable_id("views", settings, content, xxhash.xxh3_128_hexdigest(plan))
        weight = weight_of(shard) * (_TOKENIZING if options.tokenizes else 1)
        tasks[number] = Task(_shard_task, (shard, plan, rejected, options), f"shard {number}", weight, key)
    del traces

    counts = defaultdict(list)
    for number, result in zip(tasks, runner.run("views", list(tasks.values())), strict=True):
        for name, blob in result.files.items():
            if name == DECISIONS:
                views.files[decisions_path(number)] = blob
                continue
            view, split, piece = name.split("/")
            views.files[view_path(view, split, number, int(piece))] = blob
        for view, found in result.metadata.items():
            counts[view].append(msgspec.convert(found, ViewCounts, str_keys=True))
    views.entries.update((view, manifest_entry(counts[view])) for view in options.view_names)
    views.warnings.extend(_warnings(views.entries, options))
    views.warnings.extend(evaluation_warnings(shards, views.files))
    if options.tokenizes:
        from tracemill.views.sft_tokens import repetition_warnings

        views.warnings.extend(repetition_warnings(view_files(views.files, "sft-tokens").values()))
    return views


def _shard_task(store: BlobStore, shard: Shard, plan: bytes, rejected: Mapping[int, Shard], options: Options) -> Result:
    from tracemill.views.shard_views import shard_views

    return Result(*shard_views(store, shard, plan, rejected, options))


def _warnings(entries: Mapping[str, Mapping[str, Any]], options: Options) -> list[str]:
    def listed(counts: Mapping[str, int]) -> str:
        return "; ".join(f"{reason} ({n})" for reason, n in sorted(counts.items(), key=lambda item: -item[1]))

    warnings = []
    for view, entry in entries.items():
        # Logs with no conversations leave a default view empty as a matter of course. Rewritten ones seem to hold some.
        is_expected = view in options.named_views or (view == "sft" and filters.REWRITTEN in entry["traces_left_out"])
        if not entry["rows"] and is_expected:
            causes = listed(entry["traces_left_out"]) or "the logs hold no traces"
            warnings.append(f"the view {view} is empty. Traces left out: {causes}")
        elif entry["rows"] and (empty := [split for split in options.split if split not in entry["rows"]]):
            warnings.append(f"the view {view} has no rows in split {', '.join(empty)}: too few tasks hash into it")
        for unit in ("traces", "rows") if entry["rows"] else ():
            faults = {
                r: n for r, n in entry[f"{unit}_left_out"].items() if r.startswith(("the template", "its arrays"))
            }
            if faults:
                warnings.append(f"the view {view} left out {unit}: {listed(faults)}")
    return warnings

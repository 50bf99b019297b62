"""summary.md: what was read, what it holds and what was left out."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import polars as pl
from polars import col

from tracemill.folder import shards
from tracemill.folder.frames import gather, shard_frame
from tracemill.folder.manifest import Manifest
from tracemill.folder.shards import Shard
from tracemill.model.escaping import for_markdown, markdown_table
from tracemill.pipeline.describe.card import token_sections
from tracemill.views.walltime import ELAPSED_SECONDS, TOTAL_SECONDS, run_times, sides_of

_LISTED = 100
# A column is shown if any run has a value for it.
_RUN_COLUMNS = {
    "name": "Run",
    "format": "Format",
    "model": "Model",
    "traces": "Traces",
    "scored": "Scored",
    "mean": "Mean reward",
    "ideas": "Ideas",
    "best": "Best gain",
    "tokens_in": "Tokens in",
    "tokens_out": "Tokens out",
}


def summary(manifest: Manifest, all_shards: Mapping[int, Shard]) -> str:
    sections = [
        "# Build summary",
        *_inputs(manifest),
        *view_sections(manifest),
        *token_sections(manifest["views"]),
        *_runs(all_shards),
        *_screening(manifest),
        *_wall_time(all_shards),
        *_rejects(manifest, all_shards.values()),
        *_skipped(manifest),
    ]
    if manifest["warnings"]:
        sections += ["## Warnings", "\n".join(f"- {for_markdown(warning)}" for warning in manifest["warnings"])]
    return "\n\n".join(sections) + "\n"


def view_sections(manifest: Manifest) -> list[str]:
    views = manifest["views"]
    if not views:
        return []
    sizes = [
        (view, ", ".join(f"{split} {rows}" for split, rows in entry["rows"].items()) or 0, entry["traces_kept"])
        for view, entry in views.items()
    ]
    left_out = [
        (view, reason, entry["traces_left_out"].get(reason, 0), entry["rows_left_out"].get(reason, 0))
        for view, entry in views.items()
        for reason in sorted({*entry["traces_left_out"], *entry["rows_left_out"]})
    ]
    sections = ["## Views", markdown_table(["View", "Rows", "Traces kept"], sizes)]
    if left_out:
        sections.append(markdown_table(["View", "Left out because", "Whole traces", "Rows of kept traces"], left_out))
    return sections


def _screening(manifest: Manifest) -> list[str]:
    sections = []
    if found := manifest["counts"].get("contamination"):
        files = markdown_table(["Benchmark", "Items", "Too short"], [[*file.values()] for file in found["benchmarks"]])
        header = ["Trace", "Place", "Benchmark", "Line", "Item"]
        sections += ["## Benchmark overlap", files, *_found_traces(found, "Traces that overlap an item", header)]
    if found := manifest["counts"].get("duplicates"):
        sections += ["## Duplicates", *_found_traces(found, "Traces that repeat another", ["Trace", "Copy of"])]
    return sections


def _found_traces(found: Mapping[str, Any], what: str, header: list[str]) -> list[str]:
    if not found["traces"]:
        return [f"{what}: none."]
    table = markdown_table(header, [[*trace.values()] for trace in found["first"]])
    return [f"{what}: {found['traces']}. `{found['file']}` lists them all.", table]


def _inputs(manifest: Manifest) -> list[str]:
    counts = manifest["counts"]
    rows = [
        ("Files read", len(manifest["inputs"])),
        ("Files skipped", len(manifest["skipped_files"])),
        ("Files not recognised", len(manifest["unrecognised"])),
        ("Records read", counts["records"]),
        ("Records stored", counts["stored"]),
        ("Records rejected", counts["rejected"]),
        ("Records skipped", sum(counts["skipped"].values())),
        ("Lone surrogates replaced", counts["lone_surrogates"]),
    ]
    return [
        "## Inputs",
        markdown_table(["What", "Count"], [(what, count) for what, count in rows if count]),
        markdown_table(["Table", "Rows"], [(table, count) for table, count in manifest["tables"].items() if count]),
    ]


def _skipped(manifest: Manifest) -> list[str]:
    files = Counter(file["reason"] for file in manifest["skipped_files"])
    records = Counter(manifest["counts"]["skipped"])
    tables = [
        markdown_table([f"{unit} skipped because", "Count"], reasons.most_common())
        for unit, reasons in (("Files", files), ("Records", records))
        if reasons
    ]
    return ["## Skipped", *tables] if tables else []


def _runs(all_shards: Mapping[int, Shard]) -> list[str]:
    runs = gather(all_shards, "runs", ["run_id", "name", "format", "model"]).filter(col("format") != "walltime")
    if runs.is_empty():
        return []
    listed = runs.head(_LISTED)
    only_listed = col("run_id").is_in(listed["run_id"].implode())
    parts = []
    for number, shard in all_shards.items():
        traces = shard_frame(number, shard, "traces", ["run_id", "reward", "input_tokens", "output_tokens"])
        parts.append(
            traces.filter(only_listed)
            .group_by("run_id")
            .agg(
                traces=pl.len(),
                scored=col("reward").count(),
                rewards=col("reward").sum(),
                tokens_in=_known_sum("input_tokens"),
                tokens_out=_known_sum("output_tokens"),
            )
        )
    totals = pl.concat(parts).group_by("run_id")
    traces = totals.agg(
        col("traces", "scored").sum(),
        _known_sum("tokens_in"),
        _known_sum("tokens_out"),
        mean=(col("rewards").sum() / col("scored").sum()).fill_nan(None),
    )
    ideas = (
        gather(all_shards, "ideas", ["run_id", "gain"]).group_by("run_id").agg(ideas=pl.len(), best=col("gain").max())
    )
    for figures in (traces, ideas):
        listed = listed.join(figures, on="run_id", how="left", maintain_order="left")
    has_figures = {name: col(name).is_not_null().any() for name in _RUN_COLUMNS} | {"scored": col("scored").sum() > 0}
    shown = [name for name, holds in listed.select(**has_figures).row(0, named=True).items() if holds]
    table = markdown_table([_RUN_COLUMNS[name] for name in shown], listed.select(shown).rows())
    return ["## Runs", table, *_more(runs.height, "runs")]


def _known_sum(column: str) -> pl.Expr:
    return pl.when(col(column).count() > 0).then(col(column).sum())


def _wall_time(all_shards: Mapping[int, Shard]) -> list[str]:
    sections = ["## Wall-time reconciliation"]
    if runs := run_times(all_shards.values()):
        means = [(scope, side) for scope in ("evaluation", "generation") for side in sides_of(runs)]
        header = ["Seed", "Workers", *(f"Mean {scope}, {side} (s)" for scope, side in means), "Total (s)", "Run"]
        rows = [(run.seed, run.usual_workers, *map(run.means.get, means), run.total, run.path) for run in runs]
        sections += [markdown_table(header, rows), "The total sums generations, which include their evaluations."]
        sections += [
            f"The worker count changed within {for_markdown(run.path)} (seed {run.seed}): "
            + ", ".join(f"{rows} rows with {size}" for size, rows in run.workers.items())
            + ". The table gives the most frequent."
            for run in runs
            if len(run.workers) > 1
        ]
    parts = [
        shard_frame(number, shard, "timings", ["scope", "nested", "wall_seconds"])
        .group_by("scope", "nested")
        .agg(spans=pl.len(), wall_seconds=TOTAL_SECONDS)
        for number, shard in all_shards.items()
        if "timings" in shard
    ]
    if parts:
        scopes = pl.concat(parts).group_by("scope", "nested").agg(col("spans").sum(), TOTAL_SECONDS)
        spans = [(s, n, t, "yes" if nested else "no") for s, nested, n, t in scopes.sort("scope", "nested").iter_rows()]
        sections.append(markdown_table(["Scope, all runs", "Spans", "Summed (s)", "Inside another"], spans[:_LISTED]))
        sections += _elapsed(all_shards)
    return sections if len(sections) > 1 else []


def _elapsed(all_shards: Mapping[int, Shard]) -> list[str]:
    parts = [
        shard_frame(number, shard, "timings", ["run_id", "nested", "started_at", "wall_seconds"])
        .filter(~col("nested"))
        .group_by("run_id")
        .agg(first=col("started_at").min(), elapsed=ELAPSED_SECONDS, summed=TOTAL_SECONDS)
        for number, shard in all_shards.items()
    ]
    # Each shard's share of a run is taken as one span.
    spans = pl.concat(parts).with_columns(started_at=pl.when(col("elapsed").is_not_null()).then("first"))
    summed = spans.rename({"summed": "wall_seconds"}).group_by("run_id").agg(summed=TOTAL_SECONDS)
    elapsed = spans.rename({"elapsed": "wall_seconds"}).group_by("run_id").agg(elapsed=ELAPSED_SECONDS).drop_nulls()
    runs = gather(all_shards, "runs", ["run_id", "name"]).join(elapsed, on="run_id", maintain_order="left")
    rows = (
        runs.join(summed, on="run_id", maintain_order="left").select("name", "elapsed", "summed").head(_LISTED).rows()
    )
    return [markdown_table(["Run", "Elapsed (s)", "Summed (s)"], rows)] if rows else []


def first_rejects(all_shards: Iterable[Shard], count: int) -> list[tuple[str, int, str]]:
    rows = (row for shard in all_shards for row in shards.rows(shard, "rejects", ["path", "line", "reason"]))
    return [(row["path"], row["line"], row["reason"]) for row in islice(rows, count)]


def _rejects(manifest: Manifest, all_shards: Iterable[Shard]) -> list[str]:
    if not (total := manifest["tables"]["rejects"]):
        return []
    table = markdown_table(["File", "Line", "Cause"], first_rejects(all_shards, _LISTED))
    return ["## Rejects", table, *_more(total, "rejects")]


def _more(total: int, table: str) -> list[str]:
    return [f"The first {_LISTED} of {total}; `tables/{table}` has all."] if total > _LISTED else []

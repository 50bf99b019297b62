"""Writes summary.md, which says what was read, what it holds and what was left out."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import polars as pl
from polars import col

from tracemill.folder.frames import frames_of, gather, shard_frame
from tracemill.folder.manifest import Manifest
from tracemill.folder.shards import Shard
from tracemill.model.escaping import for_markdown, markdown_table
from tracemill.pipeline.describe.card import token_sections
from tracemill.pipeline.read.stage import first_rejects
from tracemill.views.reasons import vision_advice
from tracemill.views.walltime import TOTAL_SECONDS, run_times, sides_of, time_by_phase

_ROWS_SHOWN = 100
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
    """Returns the text of summary.md. A section with nothing to say is left out."""
    sections = [
        "# Build summary",
        *_input_sections(manifest),
        *view_sections(manifest),
        *(f"{advice}." for advice in vision_advice(manifest)),
        *token_sections(manifest["views"]),
        *_run_sections(all_shards),
        *_screening_sections(manifest),
        *_wall_time_sections(all_shards),
        *_reject_sections(manifest, all_shards.values()),
        *_skipped_sections(manifest),
    ]
    if manifest["warnings"]:
        sections += ["## Warnings", "\n".join(f"- {for_markdown(warning)}" for warning in manifest["warnings"])]
    return "\n\n".join(sections) + "\n"


def _input_sections(manifest: Manifest) -> list[str]:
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


def view_sections(manifest: Manifest) -> list[str]:
    """Returns the tables of what each view holds and left out."""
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


def _run_sections(all_shards: Mapping[int, Shard]) -> list[str]:
    """Returns the table of runs, with the figures of their traces and ideas."""
    runs = gather(all_shards, "runs", ["run_id", "name", "format", "model"]).filter(col("format") != "walltime")
    if runs.is_empty():
        return []
    listed = runs.head(_ROWS_SHOWN)
    figures = [_trace_figures(all_shards, listed["run_id"])]
    if any("ideas" in shard for shard in all_shards.values()):
        ideas = gather(all_shards, "ideas", ["run_id", "gain"])
        figures.append(ideas.group_by("run_id").agg(ideas=pl.len(), best=col("gain").max()))
    for frame in figures:
        listed = listed.join(frame, on="run_id", how="left", maintain_order="left")
    shown = [name for name in _RUN_COLUMNS if name in listed.columns and listed[name].count()]
    if "scored" in shown and not listed["scored"].sum():
        shown.remove("scored")
    table = markdown_table([_RUN_COLUMNS[name] for name in shown], listed.select(shown).rows())
    return ["## Runs", table, *_note_on_rest(runs.height, "runs")]


def _trace_figures(all_shards: Mapping[int, Shard], run_ids: pl.Series) -> pl.DataFrame:
    """Returns the traces, mean reward and tokens of these runs."""
    parts = [
        traces.filter(col("run_id").is_in(run_ids.implode()))
        .group_by("run_id")
        .agg(
            traces=pl.len(),
            scored=col("reward").count(),
            rewards=col("reward").sum(),
            tokens_in=_known_sum("input_tokens"),
            tokens_out=_known_sum("output_tokens"),
        )
        for traces in frames_of(all_shards, "traces", ["run_id", "reward", "input_tokens", "output_tokens"])
    ]
    by_run = pl.concat(parts).group_by("run_id")
    return by_run.agg(
        col("traces", "scored").sum(),
        _known_sum("tokens_in"),
        _known_sum("tokens_out"),
        mean=(col("rewards").sum() / col("scored").sum()).fill_nan(None),
    )


def _known_sum(column: str) -> pl.Expr:
    """Returns the sum of a column, or null if it has no value."""
    return pl.when(col(column).count() > 0).then(col(column).sum())


def _screening_sections(manifest: Manifest) -> list[str]:
    sections = []
    if found := manifest["counts"].get("contamination"):
        files = _record_table(found["benchmarks"], benchmark="Benchmark", items="Items", too_short="Too short")
        traces = _record_table(
            found["first"], trace_id="Trace", place="Place", benchmark="Benchmark", line="Line", item_id="Item"
        )
        sections += ["## Benchmark overlap", files, *_found_traces(found, "Traces that overlap an item", traces)]
    if found := manifest["counts"].get("duplicates"):
        traces = _record_table(found["first"], trace_id="Trace", copy_of="Copy of")
        sections += ["## Duplicates", *_found_traces(found, "Traces that repeat another", traces)]
    return sections


def _found_traces(found: Mapping[str, Any], what: str, table: str) -> list[str]:
    """Returns a line that counts the traces which a screening found, and the table if there are any."""
    if not found["traces"]:
        return [f"{what}: none."]
    return [f"{what}: {found['traces']}. `{found['file']}` lists them all.", table]


def _record_table(records: Iterable[Mapping[str, Any]], **headers: str) -> str:
    """Returns a table of these records. Each keyword is a key, and its value is that column's header."""
    return markdown_table(list(headers.values()), [[record[key] for key in headers] for record in records])


def _wall_time_sections(all_shards: Mapping[int, Shard]) -> list[str]:
    tables = [*_timed_run_table(all_shards), *_scope_tables(all_shards)]
    return ["## Wall-time reconciliation", *tables] if tables else []


def _timed_run_table(all_shards: Mapping[int, Shard]) -> list[str]:
    """Returns the table of the runs that logged wall times, with its notes."""
    runs = run_times(all_shards)
    if not runs:
        return []
    means = [(scope, side) for scope in ("evaluation", "generation") for side in sides_of(runs)]
    header = ["Seed", "Workers", *(f"Mean {scope}, {side} (s)" for scope, side in means), "Total (s)", "Run"]
    rows = [(run.seed, run.usual_workers, *map(run.means.get, means), run.total, run.path) for run in runs]
    sections = [markdown_table(header, rows), "The total sums generations, which include their evaluations."]
    for run in runs:
        if len(run.workers) > 1:
            counts = ", ".join(f"{count} rows with {workers}" for workers, count in run.workers.items())
            sections.append(
                f"The worker count changed within {for_markdown(run.path)} (seed {run.seed}): {counts}. "
                "The table gives the most frequent."
            )
    return sections


def _scope_tables(all_shards: Mapping[int, Shard]) -> list[str]:
    """Returns the tables of all timed spans, summed by scope and by run."""
    parts = [
        shard_frame(number, shard, "timings", ["scope", "nested", "wall_seconds"])
        .group_by("scope", "nested")
        .agg(spans=pl.len(), wall_seconds=TOTAL_SECONDS)
        for number, shard in all_shards.items()
        if "timings" in shard
    ]
    if not parts:
        return []
    scopes = pl.concat(parts).group_by("scope", "nested").agg(col("spans").sum(), TOTAL_SECONDS)
    rows = [
        (scope, spans, seconds, "yes" if nested else "no")
        for scope, nested, spans, seconds in scopes.sort("scope", "nested").head(_ROWS_SHOWN).iter_rows()
    ]
    table = markdown_table(["Scope, all runs", "Spans", "Summed (s)", "Inside another"], rows)
    return [*_elapsed_table(all_shards), table]


def _elapsed_table(all_shards: Mapping[int, Shard]) -> list[str]:
    """Returns the table of where each run's elapsed time went, beside the sum of its spans."""
    times = time_by_phase(all_shards).filter(col("elapsed").count().over("run_id") > 0)
    runs = gather(all_shards, "runs", ["run_id", "name"]).join(times, on="run_id", maintain_order="left_right")
    rows = []
    for run in runs.head(_ROWS_SHOWN).iter_rows(named=True):
        rows.append((run["name"], run["scope"] or "whole run", run["elapsed"], run["summed"]))
        if run["untimed"]:
            rows.append((run["name"], "nothing timed", run["untimed"], None))
    note = "Elapsed time counts the spans that overlap once. Summed time counts each in full."
    return [markdown_table(["Run", "Phase", "Elapsed (s)", "Summed (s)"], rows), note] if rows else []


def _reject_sections(manifest: Manifest, all_shards: Iterable[Shard]) -> list[str]:
    if not (total := manifest["tables"]["rejects"]):
        return []
    table = markdown_table(["File", "Line", "Cause"], first_rejects(all_shards, _ROWS_SHOWN))
    return ["## Rejects", table, *_note_on_rest(total, "rejects")]


def _skipped_sections(manifest: Manifest) -> list[str]:
    files = Counter(file["reason"] for file in manifest["skipped_files"])
    records = Counter(manifest["counts"]["skipped"])
    tables = [
        markdown_table([f"{unit} skipped because", "Count"], reasons.most_common())
        for unit, reasons in (("Files", files), ("Records", records))
        if reasons
    ]
    return ["## Skipped", *tables] if tables else []


def _note_on_rest(total: int, table: str) -> list[str]:
    return [f"The first {_ROWS_SHOWN} of {total}; `tables/{table}` has all."] if total > _ROWS_SHOWN else []

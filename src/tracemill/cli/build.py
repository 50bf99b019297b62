"""`build-dataset`, which is also `tracemill build`."""

import time
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from tracemill.cli import release_flags
from tracemill.cli.console import progress_bar, say, warn
from tracemill.cli.flags import switch, value
from tracemill.engine.executors.worker import keep_pandas_out
from tracemill.options import EXPORTS, VIEWS
from tracemill.request import read_request
from tracemill.version import __version__

if TYPE_CHECKING:
    from tracemill.pipeline.build import Outcome


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tracemill {__version__}")
        raise typer.Exit


VersionFlag = Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")]


# fmt: off
def build(
    sources: Annotated[list[str] | None, Argument(metavar="SOURCE...", help="Files, folders, globs or s3:// URLs.", show_default=False)] = None,
    out: Annotated[str | None, value("--out -o", "OUT", "The folder to build.")] = None,
    views: Annotated[list[str] | None, value("--view", "NAME", f"Repeatable. Default: sft and rl. One of {', '.join(VIEWS)}, or none.")] = None,
    exports: Annotated[list[str] | None, value("--export", "NAME", f"Repeatable; adds to trajectory and walltime, which none drops. One of {', '.join(EXPORTS)}.")] = None,
    config: Annotated[str | None, value("--config", "FILE", "A TOML recipe with the same options. Flags override it.")] = None,
    format: Annotated[str | None, value("--format", "NAME", "Read every file with this adapter.")] = None,
    strict: Annotated[bool | None, switch("--strict", "Fail, and write nothing, if any record is rejected.")] = None,
    rewards: Annotated[str | None, value("--rewards", "FILE", "CSV or JSONL of scores by trace or episode id.")] = None,
    reward: Annotated[str | None, value("--reward", "NAME", "Take this one of the logged scores as the reward.")] = None,
    min_reward: Annotated[float | None, value("--min-reward", "X", "Keep traces, or ideas, with at least this reward.")] = None,
    best_of_group: Annotated[int | None, value("--best-of-group", "K", "Keep the K best of each group, or of sibling ideas.")] = None,
    where: Annotated[str | None, value("--where", "SQL", "Keep traces for which this condition on their columns holds.")] = None,
    max_tokens: Annotated[int | None, value("--max-tokens", "N", "Leave out longer rows.")] = None,
    no_reasoning: Annotated[bool | None, switch("--no-reasoning", "Leave reasoning out of the text views and sft-tokens.")] = None,
    drop_truncated: Annotated[bool | None, switch("--drop-truncated", "Leave out traces that a limit cut short.")] = None,
    dedup: Annotated[str | None, value("--dedup", "exact|near", "Keep one copy of each conversation in the text views.")] = None,
    dedup_threshold: Annotated[float | None, value("--dedup-threshold", "X", "The Jaccard similarity that counts as near. Default: 0.8.")] = None,
    decontaminate: Annotated[list[str] | None, value("--decontaminate", "FILE", "Repeatable. Leave out traces that overlap this benchmark.")] = None,
    ngram: Annotated[int | None, value("--ngram", "N", "Words in a row that count as overlap. Default: 13.")] = None,
    split: Annotated[str | None, value("--split", "SHARES", "As in train=0.9,test=0.1; by a stable hash of the task.")] = None,
    advantage: Annotated[str | None, value("--advantage", "mean|zscore|recorded", "For rl. Default: mean.")] = None,
    drop_zero_advantage: Annotated[bool | None, switch("--drop-zero-advantage", "Leave such rows out of rl.")] = None,
    min_margin: Annotated[float | None, value("--min-margin", "X", "The least difference in reward for a preference pair.")] = None,
    preference_scope: Annotated[str | None, value("--preference-scope", "reply|continuation", "Each side is the first reply that differs (default), or all that follows.")] = None,
    kto_threshold: Annotated[float | None, value("--kto-threshold", "X", "The least desirable reward. Default: above the group's mean.")] = None,
    tokenizer: Annotated[str | None, value("--tokenizer", "NAME_OR_FOLDER", "For sft-tokens.")] = None,
    chat_template: Annotated[str | None, value("--chat-template", "FILE", "A Jinja template in place of the tokenizer's own.")] = None,
    release: Annotated[str | None, value("--release", "PUBLIC", "Then write a redacted copy here, as `tracemill release` does.")] = None,
    license: release_flags.License = None,
    name: release_flags.Name = None,
    tables: release_flags.Tables = None,
    redact: release_flags.Redact = None,
    redact_file: release_flags.RedactFile = None,
    allow: release_flags.Allow = None,
    no_redact: release_flags.NoRedact = None,
    review: release_flags.Review = None,
    key_file: release_flags.KeyFile = None,
    workers: Annotated[int | None, value("--workers", "N", "Default: the usable cores.")] = None,
    ray: Annotated[str | None, value("--ray", "ADDRESS", "Run the tasks on this existing Ray cluster.")] = None,
    fresh: Annotated[bool | None, switch("--fresh", "Reuse nothing from earlier builds.")] = None,
    max_record_mb: Annotated[float | None, value("--max-record-mb", "MIB", "Reject larger records. Default: 256.")] = None,
    part_mb: Annotated[float | None, value("--part-mb", "MIB", "Input per task and per shard. Default: 16.")] = None,
    version: VersionFlag = False,
) -> None:
    # fmt: on
    """Build Parquet tables, training views and exports from agent and RL logs."""
    given = {key: flag for key, flag in locals().items() if key not in ("config", "version") and flag != []}
    request = read_request(config, given)
    from tracemill.pipeline.build import run_build

    began = time.monotonic()
    with progress_bar() as progress:
        outcome = run_build(request.sources, request.out, request.options, progress, keep_pandas_out)
    warn(outcome.warnings)
    say(_closing_summary(outcome, request.out, time.monotonic() - began))
    if request.release:
        release_flags.release_and_report(request.out, *request.release)


def _closing_summary(outcome: "Outcome", folder: str, seconds: float) -> str:
    def listed(rows: dict[str, int]) -> str:
        return ", ".join(f"{name} {count:,}" for name, count in rows.items()) or "none"

    def counted(count: int, noun: str) -> str:
        return f"{count:,} {noun}{'' if count == 1 else 's'}"

    manifest, counts = outcome.manifest, outcome.manifest["counts"]
    formats = ", ".join(sorted({file["format"] for file in manifest["inputs"]}))
    lines = [
        f"Read     {counted(counts['records'], 'record')} in {counted(len(manifest['inputs']), 'file')} ({formats}): "
        f"{counts['stored']:,} stored, {counts['rejected']:,} rejected, {sum(counts['skipped'].values()):,} skipped",
        f"Tables   {listed({table: rows for table, rows in manifest['tables'].items() if rows})}",
        f"Views    {listed({view: sum(entry['rows'].values()) for view, entry in manifest['views'].items()})}",
        f"Exports  {listed({path.removeprefix('exports/'): entry['rows'] for path, entry in manifest['exports'].items()})}",
    ]
    if unknown := manifest["unrecognised"]:
        lines.insert(1, f"Ignored  {counted(len(unknown), 'unrecognised file')}: {unknown[0]}{', ...' if unknown[1:] else ''}")
    if not outcome.work:
        return "\n".join([*lines, f"{folder} is up to date."])
    if reused := outcome.work["read"]["reused"]:
        lines.append(f"Reused   {reused:,} of {reused + outcome.work['read']['ran']:,} parsed parts")
    return "\n".join([*lines, f"Wrote    {folder} in {seconds:.1f} s; summary.md has the details"])

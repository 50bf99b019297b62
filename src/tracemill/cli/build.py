"""`build-dataset`, which is also `tracemill build`."""

import time
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from tracemill.api import BUILD_OPTIONS, read_request
from tracemill.cli.console import progress_bar, say, warn
from tracemill.cli.flags import value, with_flags
from tracemill.cli.release import release_and_report
from tracemill.engine.executors.worker import keep_pandas_out
from tracemill.model.numbers import counted
from tracemill.options.building import WRITE
from tracemill.version import __version__

if TYPE_CHECKING:
    from tracemill.pipeline.build import Outcome


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tracemill {__version__}")
        raise typer.Exit


VersionFlag = Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")]


@with_flags(BUILD_OPTIONS)
def build(
    sources: Annotated[
        list[str] | None,
        Argument(metavar="SOURCE...", help="Files, folders, globs, s3:// URLs or built folders.", show_default=False),
    ] = None,
    out: Annotated[str | None, value("--out -o", "OUT", "The folder to build.", WRITE)] = None,
    config: Annotated[
        str | None, value("--config", "FILE", "A TOML recipe with the same options. Flags override it.", WRITE)
    ] = None,
    version: VersionFlag = False,
    **given: Any,
) -> None:
    """Build Parquet tables, training views and exports from agent and RL logs."""
    request = read_request(config, {"sources": sources or None, "out": out, **given})
    from tracemill.pipeline.build import run_build

    began = time.monotonic()
    with progress_bar() as progress:
        outcome = run_build(
            request.sources, request.out, request.options, progress, keep_pandas_out, lambda text: warn([text])
        )
    warn(outcome.warnings)
    say(_closing_summary(outcome, request.out, time.monotonic() - began))
    if request.release:
        release_and_report(request.out, *request.release)


def _closing_summary(outcome: "Outcome", folder: str, seconds: float) -> str:
    def listed(rows: dict[str, int]) -> str:
        return ", ".join(f"{name} {count:,}" for name, count in rows.items()) or "none"

    manifest, counts = outcome.manifest, outcome.manifest["counts"]
    formats = ", ".join(sorted({file["format"] for file in manifest["inputs"]}))
    lines = [
        f"Read     {counted(counts['records'], 'record')} in {counted(len(manifest['inputs']), 'file')} ({formats}): "
        f"{counts['stored']:,} stored, {counts['rejected']:,} rejected, {sum(counts['skipped'].values()):,} skipped",
        f"Tables   {listed({table: rows for table, rows in manifest['tables'].items() if rows})}",
        f"Views    {listed({view: sum(entry['rows'].values()) for view, entry in manifest['views'].items()})}",
    ]
    if not manifest["views"] and manifest["empty_views"]:
        lines[-1] += ": the logs hold no replies"
    if exports := {path.removeprefix("exports/"): entry["rows"] for path, entry in manifest["exports"].items()}:
        lines.append(f"Exports  {listed(exports)}")
    if unknown := manifest["unrecognised"]:
        lines.insert(
            1, f"Ignored  {counted(len(unknown), 'unrecognised file')}: {unknown[0]}{', ...' if unknown[1:] else ''}"
        )
    if kept := [file["path"] for file in manifest["inputs"] if file.get("missing")]:
        lines.insert(
            1, f"Kept     the rows of {counted(len(kept), 'deleted file')}: {kept[0]}{', ...' if kept[1:] else ''}"
        )
    if not outcome.work:
        return "\n".join([*lines, f"{folder} is up to date."])
    if reused := outcome.work["read"]["reused"]:
        lines.append(f"Reused   {reused:,} of {reused + outcome.work['read']['ran']:,} parsed parts")
    return "\n".join([*lines, f"Wrote    {folder} in {seconds:.1f} s; summary.md has the details"])

"""`build-dataset`, which is also `tracemill build`."""

import time
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from tracemill.api import BUILD_OPTIONS, Request, read_request
from tracemill.cli.console import progress_bar, say, warn
from tracemill.cli.flags import argument, flag, with_flags
from tracemill.cli.release import release_and_report
from tracemill.engine.executors.worker import keep_pandas_out
from tracemill.folder.manifest import Manifest
from tracemill.model.numbers import counted
from tracemill.options.building import WRITE, Options
from tracemill.version import __version__
from tracemill.views.reasons import vision_advice

if TYPE_CHECKING:
    from tracemill.pipeline.build import Outcome


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tracemill {__version__}")
        raise typer.Exit


VersionFlag = Annotated[
    bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
]


@with_flags(BUILD_OPTIONS)
def build(
    sources: Annotated[
        list[str] | None, argument("SOURCE...", "Read these files, folders, globs, s3:// URLs or built folders.")
    ] = None,
    out: Annotated[
        str | None, flag("--out -o", "OUT", "Write the dataset to this folder, or update the one that is there.", WRITE)
    ] = None,
    config: Annotated[
        str | None, flag("--config", "FILE", "Read options from this TOML recipe. Flags override it.", WRITE)
    ] = None,
    version: VersionFlag = False,
    **given: Any,
) -> None:
    """Runs one build, or with `--watch` one after each change."""
    request = read_request(config, {"sources": sources or None, "out": out, **given})
    if not request.options.watch:
        _build_once(request, request.options)
        return
    from tracemill.pipeline.watch import keep_building

    say("Watching the sources. Press Ctrl-C to stop.")
    keep_building(request.sources, request.out, request.options, partial(_build_once, request), _warn_now)


def _build_once(request: Request, options: Options) -> None:
    """Runs a build, prints its summary, and then releases it if that was asked for."""
    from tracemill.pipeline.build import run_build

    began = time.monotonic()
    with progress_bar() as progress:
        outcome = run_build(request.sources, request.out, options, progress, keep_pandas_out, _warn_now)
    warn(outcome.warnings)
    say(_closing_summary(outcome, request.out, time.monotonic() - began))
    if request.release:
        release_and_report(request.out, *request.release)


def _warn_now(text: str) -> None:
    warn([text])


def _closing_summary(outcome: "Outcome", folder: str, seconds: float) -> str:
    """Returns the lines that end a build: what it read, what it made and how long it took."""
    lines = [*_input_lines(outcome.manifest), *_output_lines(outcome.manifest)]
    if not outcome.work:
        return "\n".join([*lines, f"{folder} is up to date."])
    if reused := outcome.work["read"]["reused"]:
        lines.append(f"Reused   {reused:,} of {reused + outcome.work['read']['ran']:,} parsed parts")
    lines.append(f"Wrote    {folder} in {seconds:.1f} s; summary.md has the details")
    return "\n".join(lines)


def _input_lines(manifest: Manifest) -> Iterator[str]:
    """Yields the lines on the records that were read, and on the files that were deleted or not recognised."""
    counts, inputs = manifest["counts"], manifest["inputs"]
    formats = ", ".join(sorted({file["format"] for file in inputs}))
    yield (
        f"Read     {counted(counts['records'], 'record')} in {counted(len(inputs), 'file')} ({formats}): "
        f"{counts['stored']:,} stored, {counts['rejected']:,} rejected, {sum(counts['skipped'].values()):,} skipped"
    )
    if deleted := [file["path"] for file in inputs if file.get("missing")]:
        yield f"Kept     the rows of {counted(len(deleted), 'deleted file')}: {_first_of(deleted)}"
    if unknown := manifest["unrecognised"]:
        yield f"Ignored  {counted(len(unknown), 'unrecognised file')}: {_first_of(unknown)}"


def _output_lines(manifest: Manifest) -> Iterator[str]:
    """Yields the lines that count the rows of the tables, views and exports."""
    tables = {table: rows for table, rows in manifest["tables"].items() if rows}
    views = {view: sum(entry["rows"].values()) for view, entry in manifest["views"].items()}
    exports = {path.removeprefix("exports/"): entry["rows"] for path, entry in manifest["exports"].items()}
    why_none = ": the logs hold no replies" if not views and manifest["empty_views"] else ""
    yield f"Tables   {_row_counts(tables)}"
    yield f"Views    {_row_counts(views)}{why_none}"
    for advice in vision_advice(manifest):
        yield f"Images   {advice}"
    if exports:
        yield f"Exports  {_row_counts(exports)}"


def _first_of(paths: list[str]) -> str:
    return f"{paths[0]}, ..." if len(paths) > 1 else paths[0]


def _row_counts(rows: dict[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in rows.items()) or "none"

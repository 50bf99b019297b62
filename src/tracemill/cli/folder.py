"""`tracemill export`, `verify`, `report` and `view`, and the arguments that all commands on a built folder share."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Annotated, BinaryIO

import typer

from tracemill.cli import console
from tracemill.cli.flags import argument, flag
from tracemill.engine.executors.worker import keep_pandas_out
from tracemill.errors import UsageError, require_extra
from tracemill.folder.manifest import one_build
from tracemill.options import EXPORTS
from tracemill.storage.atomic_write import atomic_write

if TYPE_CHECKING:
    from tracemill.explore.dataset import Dataset

Folder = Annotated[str, argument("OUT", "Read this built folder.")]
AsJson = Annotated[bool, flag("--json", "", "Print each result as a JSON object on a line of its own.")]


def open_dataset(out: str) -> "Dataset":
    """Opens a built folder for a command. This is the point at which Arrow and Polars are imported."""
    keep_pandas_out()
    from tracemill.explore.dataset import Dataset

    return Dataset(out)


def export(
    out: Folder,
    name: Annotated[str, argument("NAME", f"Write this export: {', '.join(EXPORTS)}.")],
    file: Annotated[str, flag("--out -o", "FILE", "Write to this file, or to standard output if it is -.")],
    split: Annotated[str | None, flag("--split", "NAME", "Export this split. The default is train.")] = None,
) -> None:
    """Writes one export of a built folder, and prints its number of rows."""
    keep_pandas_out()
    from tracemill.pipeline.export.later import check_target, export_from

    check_target(out, file)
    with _output_file(file) as stream:
        done = export_from(out, name, stream, split, lambda text: console.warn([text]), None if file == "-" else file)
    console.warn(done.warnings)
    if file != "-":
        console.say(f"Wrote {done.rows:,} rows to {file}")


def verify(out: Folder) -> None:
    """Prints each fault of a folder, and exits with 1 if there is any."""
    keep_pandas_out()
    from tracemill.folder import verification

    faults = verification.verify(out)
    for fault in faults:
        console.say(f"error: {fault}")
    if faults:
        raise typer.Exit(1)
    console.show(f"{out} is whole.")


def report(
    out: Folder, file: Annotated[str, flag("--out -o", "FILE", "Write to this file, or to standard output if it is -.")]
) -> None:
    """Writes the HTML report of a folder."""
    for module in ("matplotlib", "jinja2"):
        require_extra(module, "notebooks", "tracemill report")
    dataset = open_dataset(out)
    from tracemill.explore.report import report_html

    with one_build(dataset.folder, dataset.manifest):
        page = report_html(dataset)
    with _output_file(file) as stream:
        stream.write(page.encode())
    if file != "-":
        console.say(f"Wrote {file}")


def view(
    out: Folder,
    port: Annotated[int, flag("--port", "N", "Listen on this port of 127.0.0.1. The default is a free one.")] = 0,
    no_browser: Annotated[bool, flag("--no-browser", "", "Only print the address, and open no browser.")] = False,
    verdicts: Annotated[
        str | None,
        flag("--verdicts", "FILE", "Keep verdicts here. The default is the build's own file, or OUT.verdicts.jsonl."),
    ] = None,
) -> None:
    """Prints the viewer's address, and serves it until it is interrupted."""
    for module in ("starlette", "uvicorn", "matplotlib", "jinja2"):
        require_extra(module, "view", "tracemill view")
    if not 0 <= port < 2**16:
        raise UsageError(f"--port must lie between 0 and 65535, not {port}")
    dataset = open_dataset(out)
    from tracemill.viewer.server import serve

    def announce(address: str) -> None:
        print(address, flush=True)
        console.say("Whoever has this address can read the folder. Press Ctrl-C to stop.")

    with suppress(KeyboardInterrupt):
        serve(dataset, port, verdicts, not no_browser, announce)


@contextmanager
def _output_file(file: str) -> Iterator[BinaryIO]:
    """Yields a stream to a file that appears only once it is complete, or to standard output for `-`."""
    if file != "-":
        with atomic_write(file) as stream:
            yield stream
    elif not sys.stdout.isatty():
        yield sys.stdout.buffer
    else:
        # A terminal would obey the control characters in logged text, so they are escaped on the way.
        with tempfile.TemporaryFile() as held:
            yield held
            held.seek(0)
            for line in held:
                console.show(line.decode(errors="replace").removesuffix("\n"))

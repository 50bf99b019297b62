"""The commands that read a built folder."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Annotated, BinaryIO

import typer
from typer import Argument

from tracemill.cli import console
from tracemill.cli.flags import value
from tracemill.engine.executors.worker import keep_pandas_out
from tracemill.errors import require_extra
from tracemill.folder.manifest import one_build
from tracemill.options import EXPORTS
from tracemill.storage.atomic_write import atomic_write

if TYPE_CHECKING:
    from tracemill.explore.dataset import Dataset

Folder = Annotated[str, Argument(metavar="OUT", help="A built folder.", show_default=False)]
AsJson = Annotated[bool, value("--json", "", "Print one JSON object a line.")]


def open_dataset(out: str) -> "Dataset":
    keep_pandas_out()
    from tracemill.explore.dataset import Dataset

    return Dataset(out)


def export(
    out: Folder,
    name: Annotated[str, Argument(metavar="NAME", help=f"One of {', '.join(EXPORTS)}.", show_default=False)],
    file: Annotated[str, value("--out -o", "FILE", "Where to write; - for standard output.")],
    split: Annotated[str | None, value("--split", "NAME", "For an export of a view. Default: train.")] = None,
) -> None:
    """Write one export from a built folder."""
    keep_pandas_out()
    from tracemill.pipeline.export.later import check_target, export_from

    check_target(out, file)
    with output_file(file) as stream:
        done = export_from(out, name, stream, split, lambda text: console.warn([text]))
    console.warn(done.warnings)
    if file != "-":
        console.say(f"Wrote {done.rows:,} rows to {file}")


def verify(out: Folder) -> None:
    """Check a folder's checksums, schemas, row counts and keys."""
    keep_pandas_out()
    from tracemill.folder import verification

    faults = verification.verify(out)
    for fault in faults:
        console.say(f"error: {fault}")
    if faults:
        raise typer.Exit(1)
    console.show(f"{out} is whole.")


@contextmanager
def output_file(file: str) -> Iterator[BinaryIO]:
    """A file that appears only once it is complete, or standard output for `-`."""
    if file != "-" or not sys.stdout.isatty():
        with nullcontext(sys.stdout.buffer) if file == "-" else atomic_write(file) as stream:
            yield stream
        return
    with tempfile.TemporaryFile() as held:
        yield held
        held.seek(0)
        for line in held:
            console.show(line.decode(errors="replace").removesuffix("\n"))


def report(
    out: Folder, file: Annotated[str, value("--out -o", "FILE", "Where to write the page; - for standard output.")]
) -> None:
    """Write one HTML page of counts, plots and sample conversations, which works offline."""
    for module in ("matplotlib", "jinja2"):
        require_extra(module, "notebooks", "tracemill report")
    keep_pandas_out()
    from tracemill.explore.dataset import Dataset
    from tracemill.explore.report import report_html

    dataset = Dataset(out)
    with one_build(dataset.folder, dataset.manifest):
        page = report_html(dataset)
    with output_file(file) as stream:
        stream.write(page.encode())
    if file != "-":
        console.say(f"Wrote {file}")

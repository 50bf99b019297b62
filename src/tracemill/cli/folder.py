"""The commands that read a built folder."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, BinaryIO

import typer
from typer import Argument

from tracemill import storage
from tracemill.cli import console
from tracemill.cli.build import value
from tracemill.errors import TracemillError
from tracemill.options import EXPORTS
from tracemill.pipeline.worker import keep_pandas_out

Folder = Annotated[str, Argument(metavar="OUT", help="A built folder.", show_default=False)]


def export(
    out: Folder,
    name: Annotated[str, Argument(metavar="NAME", help=f"One of {', '.join(EXPORTS)}.", show_default=False)],
    file: Annotated[str, value("--out -o", "FILE", "Where to write; - for standard output.")],
    split: Annotated[str | None, value("--split", "NAME", "For an export of a view. Default: train.")] = None,
) -> None:
    """Write one export from a built folder."""
    keep_pandas_out()
    from tracemill.pipeline.later_export import export_from

    with output_file(file) as stream:
        done = export_from(out, name, stream, split)
    console.warn([f"{count} rows were left out: {reason}" for reason, count in done.left_out.items()])
    if file != "-":
        console.say(f"Wrote {done.rows:,} rows to {file}")


def verify(out: Folder) -> None:
    """Check a folder's checksums, schemas, row counts and keys."""
    keep_pandas_out()
    from tracemill import verification

    faults = verification.verify(out)
    for fault in faults:
        console.say(f"error: {fault}")
    if faults:
        raise typer.Exit(1)
    console.show(f"{out} is whole.")


@contextmanager
def output_file(file: str) -> Iterator[BinaryIO]:
    """A file that appears only once it is complete, or standard output for `-`."""
    if file == "-":
        yield sys.stdout.buffer
        return
    location = storage.absolute(file)
    if os.path.isdir(location):
        raise TracemillError(f"{file} is a folder. Give -o a file's name.")
    if os.path.exists(location) and not os.path.isfile(location):
        with open(location, "wb") as device:
            yield device
        return
    if not (remote := storage.is_remote(location)):
        location = os.path.realpath(location)
        os.makedirs(os.path.dirname(location), exist_ok=True)
    scratch = os.path.join(
        tempfile.gettempdir() if remote else os.path.dirname(location), f".tracemill-{os.getpid()}.tmp"
    )
    try:
        with open(scratch, "wb") as stream:
            yield stream
        storage.backend(location).move_in(scratch, location)
    finally:
        with suppress(FileNotFoundError):
            os.remove(scratch)

"""Runs a command and prints for it: messages, progress, errors and tables.

Results go to standard output and everything else to standard error. Control characters in logged text are escaped.
"""

import errno
import gc
import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NoReturn

import typer

from tracemill.engine.executors.worker import tune_own_process
from tracemill.engine.tasks import Progress
from tracemill.errors import Notice, TracemillError, UsageError
from tracemill.model.escaping import NOT_UTF8, for_terminal, json_for_terminal

# The status that Typer, like a shell, gives for Ctrl-C.
_INTERRUPTED = 130
_NO_ROOM = "Free some space and run it again; the last good build is whole."
_REMEDIES = {
    errno.ENOSPC: _NO_ROOM,
    errno.EDQUOT: _NO_ROOM,
    errno.EFBIG: "Raise the limit on file size, or lower --part-mb; the last good build is whole.",
    errno.EACCES: "Check the permissions.",
    errno.EROFS: "Choose a place that can be written to.",
}


def run_app(app: typer.Typer) -> None:
    """Runs a command, and turns a failure into a message and an exit status.

    With TRACEMILL_DEBUG=1, a failure shows its traceback instead.
    """
    tune_own_process()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        app()
    except (SystemExit, KeyboardInterrupt) as end:
        if isinstance(end, SystemExit) and end.code != _INTERRUPTED:
            raise
        say("Interrupted. Run the same command to go on.")
        if threading.active_count() > 1:
            # Python would wait for the threads that a hung hook has started.
            with suppress(OSError):
                sys.stdout.flush()
            os._exit(_INTERRUPTED)
        sys.exit(_INTERRUPTED)
    except Exception as error:
        if os.environ.get("TRACEMILL_DEBUG"):
            raise
        _fail(error)
    finally:
        # Spares the interpreter a last search of every module for cycles.
        gc.freeze()


def _fail(error: Exception) -> NoReturn:
    """Prints the error with its remedy. Exits with 2 for a wrong option, and with 1 for anything else."""
    # A source's name need not be UTF-8, so such an argument is refused only once it fails.
    if isinstance(error, UnicodeEncodeError) and (arguments := list(filter(NOT_UTF8.search, sys.argv))):
        error = UsageError(f"an argument is not UTF-8: {', '.join(arguments)}. In a pattern, write ? for such a byte.")
    if isinstance(error, TracemillError):
        message = str(error)
    elif isinstance(error, OSError):
        # Arrow wraps the system's words in its own.
        cause = os.strerror(error.errno) if error.errno in _REMEDIES and error.errno else error.strerror or str(error)
        place = f"{error.filename}: " if error.filename else ""
        message = f"{place}{cause}. {_REMEDIES.get(error.errno or 0, '')}".strip()
    elif type(error).__module__.startswith("polars") and str(error).startswith("parquet: "):
        message = f"a file is damaged ({str(error).splitlines()[0]}). `tracemill verify` names it."
    else:
        message = f"{type(error).__name__}: {error}. This is a fault in tracemill; TRACEMILL_DEBUG=1 shows where."
    say(f"error: {message}")
    sys.exit(2 if isinstance(error, UsageError) else 1)


def say(text: str) -> None:
    """Prints a message to standard error."""
    print(for_terminal(text), file=sys.stderr)


def show(text: str) -> None:
    """Prints a result to standard output."""
    print(for_terminal(text))


def warn(warnings: list[str]) -> None:
    """Prints each warning or notice to standard error."""
    for warning in warnings:
        say(warning if isinstance(warning, Notice) else f"warning: {warning}")


@contextmanager
def progress_bar() -> Iterator[Progress | None]:
    """Yields a function that draws a progress bar, or None if standard error is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(console=Console(stderr=True), transient=True) as bar:
        line = bar.add_task("start", total=None)

        def update(stage: str, done: int, total: int) -> None:
            if done:
                bar.update(line, completed=done)
            else:
                bar.reset(line, description=stage, total=total)

        yield update


if TYPE_CHECKING:
    import polars as pl


@contextmanager
def allow_closed_pipe() -> Iterator[None]:
    """Ends the command quietly if its reader leaves early, as `head` does."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit from None


def terminal_width() -> int | None:
    """Returns the width of the terminal, or None if standard output is not one."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def print_json(frames: Iterable["pl.DataFrame"]) -> None:
    """Prints each row as a JSON object on a line of its own."""
    for frame in frames:
        sys.stdout.buffer.write(json_for_terminal(frame.write_ndjson()).encode())


def print_with_tabs(frames: Iterable["pl.DataFrame"]) -> None:
    """Prints each row on one line, with tabs between its cells."""
    import polars as pl

    cells = pl.all().cast(pl.String).str.replace_all(r"[^\S ]\s*", " ").fill_null("")
    for frame in frames:
        line = frame.select(cells).select(pl.concat_str(pl.all(), separator="\t") + "\n").to_series()
        sys.stdout.write(for_terminal(line.str.join().item()))


def one_line(text: str | None) -> str:
    """Returns logged text as one line that is safe to print."""
    return for_terminal(" ".join((text or "").split()))


def cell(value: Any) -> str:
    """Formats a number or a text for one cell of a table."""
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.3f}" if value == 0 or 0.001 <= abs(value) < 10 else f"{value:.4g}"
    if isinstance(value, int):
        return f"{value:,}"
    return one_line(value)


def width_of(text: str) -> int:
    """Returns the number of terminal columns that a text takes. A Chinese character takes two."""
    from rich.cells import cell_len

    return len(text) if text.isascii() else cell_len(text)


def cut(text: str, width: int) -> str:
    """Shortens a text to this many columns, and marks the cut with an ellipsis."""
    from rich.cells import set_cell_size

    if width_of(text) <= width:
        return text
    return set_cell_size(text, width - 1) + "…" if width > 0 else ""


def aligned(cells: Sequence[str], widths: Iterable[int]) -> str:
    """Pads the cells to these widths and joins them into a line. A negative width aligns its cell to the left."""
    padded = []
    for text, width in zip(cells, widths, strict=True):
        gap = " " * (abs(width) - width_of(text))
        padded.append(text + gap if width < 0 else gap + text)
    return "  ".join(padded)


def table(headings: Mapping[str, str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns the lines of a table. Each heading maps to `<` or `>`, for the side that its column aligns to."""
    columns = zip(headings.values(), zip(headings, *rows, strict=True), strict=True)
    widths = [max(map(width_of, cells)) * (-1 if side == "<" else 1) for side, cells in columns]
    return [aligned(cells, widths).rstrip() for cells in (list(headings), *rows)]

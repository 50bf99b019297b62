"""Messages, progress and exit statuses."""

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
from tracemill.model.escaping import for_terminal, json_for_terminal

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


def say(text: str) -> None:
    print(for_terminal(text), file=sys.stderr)


def show(text: str) -> None:
    print(for_terminal(text))


def warn(warnings: list[str]) -> None:
    for warning in warnings:
        say(warning if isinstance(warning, Notice) else f"warning: {warning}")


def run_app(app: typer.Typer) -> None:
    """TRACEMILL_DEBUG=1 shows the traceback of a failure."""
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


@contextmanager
def progress_bar() -> Iterator[Progress | None]:
    """None unless standard error is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(console=Console(stderr=True), transient=True) as bar:
        line = bar.add_task("start", total=None)

        def report(stage: str, done: int, total: int) -> None:
            if done:
                bar.update(line, completed=done)
            else:
                bar.reset(line, description=stage, total=total)

        yield report


if TYPE_CHECKING:
    import polars as pl


@contextmanager
def until_closed() -> Iterator[None]:
    """A reader such as `head` may leave early, which is no failure."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit from None


def terminal_width() -> int | None:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def print_json(frames: Iterable["pl.DataFrame"]) -> None:
    for frame in frames:
        sys.stdout.buffer.write(json_for_terminal(frame.write_ndjson()).encode())


def print_with_tabs(frames: Iterable["pl.DataFrame"]) -> None:
    import polars as pl

    cells = pl.all().cast(pl.String).str.replace_all(r"[^\S ]\s*", " ").fill_null("")
    for frame in frames:
        line = frame.select(cells).select(pl.concat_str(pl.all(), separator="\t") + "\n").to_series()
        sys.stdout.write(for_terminal(line.str.join().item()))


def one_line(text: str | None) -> str:
    return for_terminal(" ".join((text or "").split()))


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}" if value == 0 or 0.001 <= abs(value) < 10 else f"{value:.4g}"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else one_line(value)


def width_of(text: str) -> int:
    from rich.cells import cell_len

    return len(text) if text.isascii() else cell_len(text)


def cut(text: str, width: int) -> str:
    from rich.cells import set_cell_size

    return text if width_of(text) <= width else set_cell_size(text, width - 1) + "…" if width > 0 else ""


def aligned(cells: Sequence[str], widths: Iterable[int]) -> str:
    """A negative width aligns to the left."""
    gaps = ((text, width, " " * (abs(width) - width_of(text))) for text, width in zip(cells, widths, strict=True))
    return "  ".join(text + gap if width < 0 else gap + text for text, width, gap in gaps)


def table(headings: Mapping[str, str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Each heading has `<` or `>`, for the side that its column aligns to."""
    columns = zip(headings.values(), zip(headings, *rows, strict=True), strict=True)
    widths = [max(map(width_of, cells)) * (-1 if side == "<" else 1) for side, cells in columns]
    return [aligned(cells, widths).rstrip() for cells in (list(headings), *rows)]

"""Messages, progress and exit statuses."""

import errno
import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import typer

from tracemill.engine.executors.worker import tune_own_process
from tracemill.engine.tasks import Progress
from tracemill.errors import Notice, TracemillError, UsageError
from tracemill.model.escaping import for_terminal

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

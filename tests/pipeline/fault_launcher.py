"""Run `build-dataset` again and again, each time with a fault at one chosen file operation.

Each line of input is a JSON request, and is answered with one line. Forking from a process that has imported
everything, and run nothing, makes a build cost a tenth of a second.
"""

import errno
import gc
import itertools
import json
import os
import resource
import signal
import sys
import tempfile
from importlib import import_module

from typer.main import get_command

from tracemill import cli
from tracemill.adapters.registry import adapters
from tracemill.engine import state
from tracemill.engine.commit import swap
from tracemill.engine.executors import worker

CHANGES = {"os.mkdir", "os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir", "os.chmod", "fsync", "exchange"}


def announced(event, function):
    def call(*arguments):
        sys.audit(event, *arguments)
        return function(*arguments)

    return call


def inject(fault, at, only):
    numbers = itertools.count()

    def hook(event, arguments):
        changes = event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if changes and (only is None or str(arguments[0]).endswith(tuple(only))) and next(numbers) == at:
            os.write(2, f"fault at {event} {arguments[0]}\n".encode())
            if fault == "fail":
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGINT)

    os.fsync = announced("fsync", os.fsync)
    swap.exchange = announced("exchange", swap.exchange)
    sys.addaudithook(hook)


def build(arguments, fault=None, at=None, only=None, can_exchange=True, largest_file=None):
    if not can_exchange:
        swap.exchange = lambda first, second: False
    if largest_file is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    if fault:
        inject(fault, at, only)
    sys.argv = ["build-dataset", *arguments]
    try:
        cli.build_dataset()
    except SystemExit as end:
        os._exit(end.code)


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    signal.signal(signal.SIGINT, signal.default_int_handler)
    worker.tune_own_process()
    worker.keep_pandas_out()
    for module in ("pipeline.build", "engine.commit.local_workspace", "pipeline.stages", "views.shard_views"):
        import_module(f"tracemill.{module}")
    import_module("numpy.ma")
    adapters()
    # Typer imports much when it first parses.
    get_command(cli.build_app).make_context("build-dataset", [])
    state.code_version()
    # Waiting for the disk guards against a power cut alone. A fault can still strike at each such call.
    os.fsync = os.fstat
    # A child that searched these objects for cycles would have to copy their pages.
    gc.freeze()
    for request in sys.stdin:
        with tempfile.TemporaryFile("w+") as messages:
            if not (child := os.fork()):
                os.dup2(messages.fileno(), 2)
                build(**json.loads(request))
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            messages.seek(0)
            print(json.dumps([status, messages.read()]), flush=True)

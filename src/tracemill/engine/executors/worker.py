"""Runs a worker process, which takes pickled tasks on standard input and answers on standard output."""

import ctypes
import gc
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module

# Bound now, since `os._exit` is replaced while a hook runs.
from os import _exit
from typing import BinaryIO

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_own_process() -> None:
    """Tunes a process that runs nothing but tracemill. Call it before NumPy or Arrow is imported."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Modules and rows are many small objects that leave no cycles behind, and a search of them finds nothing.
    gc.set_threshold(500_000, 20, 20)
    # Each batch needs the memory that the last one freed. Handing it back to the system in between costs a page
    # fault per 4 KiB, which is a fifth of the time on a virtual machine.
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


class _PandasHider:
    """An import hook that makes pandas look absent."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def keep_pandas_out() -> None:
    """Stops Arrow from importing pandas when it first converts a list, which costs 0.4 s and 60 MB."""
    if "pandas" not in sys.modules:
        import pyarrow

        sys.meta_path.insert(0, hider := _PandasHider())
        try:
            pyarrow.array([0])
        finally:
            sys.meta_path.remove(hider)


def _receive(requests: BinaryIO, inbox: "queue.SimpleQueue[bytes]") -> None:
    """Queues requests, and ends the process when the pipe closes. That happens however the driver ends."""
    while size := int.from_bytes(requests.read(8)):
        inbox.put(requests.read(size))
    _exit(0)


def main(imports: str) -> None:
    """Serves tasks until the driver ends. `imports` names further modules that the tasks will need."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # A hook, or a program that it starts, must not read the tasks.
    requests = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(requests, inbox), daemon=True).start()
    tune_own_process()
    keep_pandas_out()
    # The driver is still importing, so this time is free. A plug-in that fails will do so again in a task.
    import_module("tracemill.pipeline.read.parse")
    import_module("tracemill.pipeline.views")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    with suppress(Exception):
        import_module("tracemill.adapters.registry").adapters()
        for name in imports.split():
            import_module(name)
    while True:
        request = inbox.get()
        try:
            task, store = pickle.loads(request)
            answer = pickle.dumps(task.run(store))
        except Exception as error:
            # A traceback does not survive pickling, but a note does.
            error.add_note(traceback.format_exc())
            answer = pickle.dumps(error)
        try:
            answers.write(answer)
            answers.flush()
        except BrokenPipeError:
            _exit(0)

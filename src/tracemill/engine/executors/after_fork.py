"""Moves work out of a forked process, which would hang waiting for Polars' threads: they do not survive a fork."""

import os
import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeVar, cast

from tracemill.engine.executors.local_executor import Worker
from tracemill.engine.tasks import Result, Task
from tracemill.storage.blobs import BlobStore

T = TypeVar("T")

_inherited_polars = False


def _note_fork() -> None:
    global _inherited_polars
    _inherited_polars = "polars" in sys.modules


os.register_at_fork(after_in_child=_note_fork)


def run_unforked(label: str, function: Callable[..., T], *arguments: Any) -> T:
    """Calls the function in this process if that is safe, and otherwise in a new one."""
    if not _inherited_polars:
        return function(*arguments)
    with closing(Worker()) as worker:
        result = worker.run(Task(_call, (function, arguments), label, weight=0), BlobStore(""))
    return cast(T, result.metadata)


def _call(store: BlobStore, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Result:
    return Result(metadata=function(*arguments))

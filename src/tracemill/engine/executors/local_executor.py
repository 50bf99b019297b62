"""Runs tasks on this machine: in this process if they are small, and otherwise in worker processes.

The workers are plain subprocesses. `multiprocessing` would import the caller's script again, and its pools cannot
say which task a killed worker held.
"""

import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar, cast

from tracemill.engine.tasks import Result, Task, died_twice
from tracemill.storage.blobs import BlobStore

T = TypeVar("T")

_START = "import sys; sys.path[:] = sys.argv[2:]; from tracemill.engine.executors.worker import main; main(sys.argv[1])"
ONE_THREAD = dict.fromkeys(("POLARS_MAX_THREADS", "OMP_NUM_THREADS", "RAYON_NUM_THREADS"), "1")


class LocalExecutor:
    """An `Executor` that starts worker processes only when there is enough work for them.

    With `has_tokenizer`, they import transformers while they wait for their first task.
    """

    def __init__(self, workers: int | None, part_bytes: int, has_tokenizer: bool = False) -> None:
        self._most_workers, self._part_bytes = workers or usable_cores(), part_bytes
        self._imports = ["transformers"] if has_tokenizer else []
        self._workers: list[Worker] = []

    def expect(self, weight: int) -> None:
        """Starts workers for work of this weight. Starting one takes about as long as reading two parts."""
        parts = weight // self._part_bytes
        if parts > 2 and (wanted := min(self._most_workers, parts)) > 1:
            self._workers += [Worker(self._imports) for _ in range(wanted - len(self._workers))]

    def run(self, tasks: Sequence[Task], store: BlobStore) -> Iterator[tuple[int, Result]]:
        if len(tasks) > 1 and self._most_workers > 1 and all(task.light for task in tasks):
            return _on_threads(tasks, store, [Task.run] * min(self._most_workers, len(tasks)))
        weight = sum(task.weight for task in tasks)
        self.expect(min(weight, len(tasks) * self._part_bytes))
        # For a trifle, a worker would take longer to import what this process already has.
        if self._workers and weight > self._part_bytes // 16:
            return _on_threads(tasks, store, [worker.run for worker in self._workers])
        return ((at, task.run(store)) for at, task in enumerate(tasks))

    def close(self) -> None:
        # A process takes a while to give its memory back, so all are told to end before any is waited for.
        for worker in self._workers:
            worker.stop()
        while self._workers:
            self._workers.pop().close()


def _on_threads(
    tasks: Sequence[Task], store: BlobStore, runners: Sequence[Callable[[Task, BlobStore], Result]]
) -> Iterator[tuple[int, Result]]:
    """Runs the tasks with one thread for each runner. The heaviest go first, so that all threads end together."""
    waiting = deque(sorted(range(len(tasks)), key=lambda at: -tasks[at].weight))
    finished: queue.SimpleQueue[tuple[int, Result | BaseException]] = queue.SimpleQueue()

    def serve(run: Callable[[Task, BlobStore], Result]) -> None:
        with suppress(IndexError):
            while True:
                at = waiting.popleft()
                try:
                    finished.put((at, run(tasks[at], store)))
                except BaseException as error:
                    finished.put((at, error))
                    return

    for run in runners:
        threading.Thread(target=serve, args=(run,), daemon=True).start()
    try:
        for _ in tasks:
            at, outcome = _wait_for_next(finished)
            if isinstance(outcome, BaseException):
                raise outcome
            yield at, outcome
    finally:
        waiting.clear()


def _wait_for_next(finished: "queue.SimpleQueue[T]") -> T:
    """Waits in short steps. Polars makes the system resume a wait that Ctrl-C breaks, which would hide it."""
    while True:
        with suppress(queue.Empty):
            return finished.get(timeout=0.1)


class Worker:
    """A worker process, which runs one task at a time. It first imports the modules named in `imports`."""

    def __init__(self, imports: Sequence[str] = ()) -> None:
        self._imports, self._closed = imports, False
        self._lock = threading.Lock()
        self._process = self._start()

    def run(self, task: Task, store: BlobStore) -> Result:
        """Runs the task. If the process dies, the task gets one more try in a new one."""
        request = pickle.dumps((task, store))
        for _ in range(2):
            process = self._process
            assert process.stdin and process.stdout
            try:
                process.stdin.write(len(request).to_bytes(8) + request)
                process.stdin.flush()
                answer = pickle.load(process.stdout)
            except (EOFError, OSError, ValueError, pickle.UnpicklingError):
                with self._lock:
                    _kill(process)
                    if self._closed:
                        break
                    self._process = self._start()
                continue
            if isinstance(answer, BaseException):
                raise answer
            return cast(Result, answer)
        raise died_twice(task.label, f"status {process.returncode}")

    def stop(self) -> None:
        """Kills the process for good, without waiting for it."""
        with self._lock:
            self._closed = True
            self._process.kill()

    def close(self) -> None:
        """Kills the process for good, and waits for it."""
        self.stop()
        with self._lock:
            _kill(self._process)

    def _start(self) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-c", _START, " ".join(self._imports), *sys.path]
        with _interrupt_held():
            return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | ONE_THREAD)


@contextmanager
def _interrupt_held() -> Iterator[None]:
    """Blocks Ctrl-C. A child inherits that, and so prints no traceback before it can ignore the signal itself."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _kill(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()
    for pipe in (process.stdin, process.stdout):
        with suppress(OSError):
            assert pipe
            pipe.close()


def usable_cores() -> int:
    """Returns the number of cores that this process may use, within a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = map(int, file.read().split())
        cores = min(cores, math.ceil(quota / period))
    return cores

"""Run the tasks of a stage, but only those whose result is not already known."""

from collections.abc import Callable, Mapping, Sequence

import msgspec

from tracemill.engine.tasks import Executor, Progress, Result, Task
from tracemill.storage.blobs import BlobStore


class Runner:
    """`known` are earlier results whose files are all at hand. `on_result` hears of each new one that has a key."""

    def __init__(
        self,
        executor: Executor,
        store: BlobStore,
        known: Mapping[str, Result] | None = None,
        on_result: Callable[[str, Result], None] | None = None,
        progress: Progress | None = None,
        warn: Callable[[str], None] | None = None,
    ) -> None:
        self.executor, self.store, self._warn = executor, store, warn
        # The warnings that the caller has had already.
        self.warned: set[str] = set()
        self._known, self._on_result, self._progress = known or {}, on_result, progress
        # Every keyed result of this build.
        self.results: dict[str, Result] = {}
        # For each stage, how many tasks ran and how many were reused.
        self.work: dict[str, dict[str, int]] = {}

    def knows(self, task: Task) -> bool:
        return task.key in self._known

    def run(self, stage: str, tasks: Sequence[Task]) -> list[Result]:
        results = {at: self._known[task.key] for at, task in enumerate(tasks) if task.key in self._known and task.key}
        pending = [at for at in range(len(tasks)) if at not in results]
        tally = self.work.setdefault(stage, {"ran": 0, "reused": 0})
        tally["ran"] += len(pending)
        tally["reused"] += len(results)
        done, total = 0, sum(tasks[at].weight + 1 for at in pending)
        if pending:
            self._report(stage, done, total)
            for place, result in self.executor.run([tasks[at] for at in pending], self.store):
                task = tasks[pending[place]]
                if task.key:
                    # A fresh result must look just like one that was stored and read back.
                    result.metadata = msgspec.json.decode(msgspec.json.encode(result.metadata))
                    if self._on_result:
                        self._on_result(task.key, result)
                results[pending[place]] = result
                done += task.weight + 1
                self._report(stage, done, total)
        self.results |= {task.key: results[at] for at, task in enumerate(tasks) if task.key}
        return [results[at] for at in range(len(tasks))]

    def warn(self, warning: str) -> None:
        """Tell the caller now, while the work that it is about can still be stopped."""
        if self._warn and warning not in self.warned:
            self.warned.add(warning)
            self._warn(warning)

    def _report(self, stage: str, done: int, total: int) -> None:
        if self._progress:
            self._progress(stage, done, total)

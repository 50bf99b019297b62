"""Runs the tasks of a stage whose results are not already known."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import msgspec

from tracemill.engine.tasks import Executor, Progress, Result, Task
from tracemill.errors import Notice
from tracemill.options.hooks.program import FileCheck
from tracemill.storage.blobs import BlobStore


class Runner:
    """Runs the tasks of one build, and passes its progress and warnings on to the caller.

    `known` holds earlier results whose files are all at hand. `on_result` gets each new result that has a key.
    """

    def __init__(
        self,
        executor: Executor,
        store: BlobStore,
        known: Mapping[str, Result] | None = None,
        on_result: Callable[[str, Result], None] | None = None,
        progress: Progress | None = None,
        warn: Callable[[str], None] | None = None,
    ) -> None:
        self.executor, self.store = executor, store
        self._on_result, self._progress, self._warn = on_result, progress, warn
        # The warnings that the caller has had already.
        self.warned: set[str] = set()
        check = FileCheck()
        self._known = {key: result for key, result in (known or {}).items() if check.unchanged(result.hook_files)}
        # The files that the hooks of this build depend on, with their digests.
        self.hook_files: dict[str, str] = {}
        # False if the same build would do something again, such as ask for a score that it did not get.
        self.is_settled = True
        # Every keyed result of this build.
        self.results: dict[str, Result] = {}
        # For each stage, how many tasks ran and how many were reused.
        self.work: dict[str, dict[str, int]] = {}

    def knows(self, task: Task) -> bool:
        """Returns whether the task's result can be reused."""
        return task.key in self._known

    def forget(self, task: Task, is_stale: Callable[[Result], bool]) -> None:
        """Drops the task's earlier result if something that no key can hold has changed since."""
        if task.key in self._known and is_stale(self._known[task.key]):
            del self._known[task.key]

    def run(self, stage: str, tasks: Sequence[Task]) -> list[Result]:
        """Returns the results of the tasks, in their order."""
        results = {at: self._known[task.key] for at, task in enumerate(tasks) if task.key and self.knows(task)}
        pending = [at for at in range(len(tasks)) if at not in results]
        tally = self.work.setdefault(stage, {"ran": 0, "reused": 0})
        tally["ran"] += len(pending)
        tally["reused"] += len(results)
        if pending:
            for position, result in self._execute(stage, [tasks[at] for at in pending]):
                results[pending[position]] = result
        self.results |= {task.key: results[at] for at, task in enumerate(tasks) if task.key}
        for result in results.values():
            self.note_hook_files(result.hook_files)
        return [results[at] for at in range(len(tasks))]

    def note_hook_files(self, files: Mapping[str, str]) -> None:
        """Records files that a hook depends on, given their digests by path."""
        for path, digest in files.items():
            # Two digests of one file mean that it changed during the build.
            self.is_settled &= self.hook_files.setdefault(path, digest) == digest

    def tell(self, text: str) -> None:
        """Tells the caller now about work that is not a fault, but that the user may want to stop."""
        if self._warn:
            self._warn(Notice(text))

    def warn(self, warning: str) -> None:
        """Gives the caller a warning now, while the work that it is about can still be stopped."""
        if self._warn and warning not in self.warned:
            self.warned.add(warning)
            self._warn(warning)

    def _execute(self, stage: str, tasks: Sequence[Task]) -> Iterator[tuple[int, Result]]:
        """Runs the tasks, and yields each one's position and result as it finishes."""
        done, total = 0, sum(task.weight + 1 for task in tasks)
        self._report(stage, done, total)
        for position, result in self.executor.run(tasks, self.store):
            task = tasks[position]
            if task.key:
                # A fresh result must look just like one that was stored and read back.
                result.metadata = msgspec.json.decode(msgspec.json.encode(result.metadata))
                if self._on_result:
                    self._on_result(task.key, result)
            done += task.weight + 1
            self._report(stage, done, total)
            yield position, result

    def _report(self, stage: str, done: int, total: int) -> None:
        if self._progress:
            self._progress(stage, done, total)

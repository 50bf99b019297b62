"""Defines tasks. A task is a function of its arguments alone, so it can run anywhere, be repeated and be reused."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec

from tracemill.errors import TracemillError
from tracemill.options.hooks.hook import Hook
from tracemill.storage.blobs import Blob, BlobStore

_MEMORY_ADVICE = "To need less, lower --workers or --max-record-mb, or pass over the file with --ignore."


class Result(msgspec.Struct):
    """What a task gives back."""

    files: dict[str, Blob] = {}
    # Small JSON values. Anything large goes into a file.
    metadata: Any = None
    # The files that its hooks used, with their digests. Only running the task finds them, so no key can hold them.
    hook_files: dict[str, str] = {}


class Task(NamedTuple):
    """A call that an executor can make in any process."""

    # A module-level function, called with the store and then `arguments`.
    function: Callable[..., Result]
    arguments: tuple[Any, ...]
    # Names the input in messages.
    label: str
    # About how many bytes of logs take as long.
    weight: int
    # Equal keys promise equal results. None if the result is not to be kept.
    key: str | None = None
    # True if it mostly waits or releases the GIL, so that a thread will do.
    light: bool = False
    # The hooks that shape its result.
    hooks: Sequence[Hook] = ()

    def run(self, store: BlobStore) -> Result:
        """Calls the function. An unexpected error is raised again with the name of the input."""
        try:
            result = self.function(store, *self.arguments)
            for hook in self.hooks:
                result.hook_files.update(hook.file_log)
            return result
        except (TracemillError, OSError):
            raise
        except MemoryError as error:
            raise out_of_memory(self.label) from error
        except Exception as error:
            raise TracemillError(f"{self.label}: {type(error).__name__}: {error}") from error


def out_of_memory(label: str) -> TracemillError:
    """Returns the error for an input that needed more memory than there is."""
    return TracemillError(f"{label}: memory ran out on this input. {_MEMORY_ADVICE}")


def died_twice(label: str, how: str) -> TracemillError:
    """Returns the error for an input on which a worker and then its replacement died."""
    return TracemillError(
        f"{label}: the worker died twice on this input ({how}). Memory may have run out. {_MEMORY_ADVICE}"
    )


class Executor(Protocol):
    """A place where tasks run."""

    def expect(self, weight: int) -> None:
        """Prepares for work of about this weight."""

    def run(self, tasks: Sequence[Task], store: BlobStore) -> Iterator[tuple[int, Result]]:
        """Yields each task's position and result, in any order."""

    def close(self) -> None:
        """Stops whatever still runs."""


class Progress(Protocol):
    """A callback that hears how much of a stage is done."""

    def __call__(self, stage: str, done: int, total: int) -> None: ...

"""Notice that a folder was rebuilt while it was being read. Its files then keep their names, but not their rows."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from tracemill import storage
from tracemill.errors import TracemillError
from tracemill.folder.manifest import NAME, Manifest, files_of, read_manifest

T = TypeVar("T")


class Rebuilt(TracemillError):
    """What was read may come from two builds."""


@contextmanager
def one_build(folder: str, manifest: Manifest) -> Iterator[Callable[[], None]]:
    """Raises `Rebuilt` if, when the block ends or fails, the folder is no longer the one that `manifest` describes.

    It gives the same check, to be called between reading something and passing it on.
    """
    files, confirmed = files_of(folder, manifest), None

    def check() -> None:
        nonlocal confirmed
        stat = storage.stat(f"{folder}/{NAME}")
        if stat and stat.stamp and stat == confirmed:
            return
        with suppress(FileNotFoundError):
            if stat and files_of(folder, read_manifest(folder)) == files:
                confirmed = stat
                return
        raise Rebuilt(f"{folder} was rebuilt while it was being read. Run the command again.")

    try:
        yield check
    except (Rebuilt, BrokenPipeError):
        raise
    except Exception:
        # A file of the other build can fail in any way.
        check()
        raise
    check()


def from_one_build(folder: str, manifest: Manifest, items: Iterable[T]) -> Iterator[T]:
    """Yields what is read from a folder bit by bit, and raises `Rebuilt` before anything of another build.

    It reads one item ahead, so that a rebuild while the last one waits for a pager is no failure.
    """
    held: list[T] = []
    with one_build(folder, manifest) as check:
        for item in items:
            check()
            yield from held
            held = [item]
    yield from held

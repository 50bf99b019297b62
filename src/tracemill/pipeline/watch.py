"""Runs a build again whenever its sources change, for `--watch`."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from tracemill import storage
from tracemill.errors import TracemillError, UsageError
from tracemill.folder.manifest import NAME, is_built
from tracemill.options import Options
from tracemill.reading.listing import Listing

_LEAST_PAUSE_SECONDS = 1.0
# A pause is at least this many times as long as one look at the sources, since listing a large bucket is slow.
_PAUSE_PER_LOOK = 5


def keep_building(
    sources: Sequence[str], out: str, options: Options, build: Callable[[Options], None], warn: Callable[[str], None]
) -> None:
    """Calls `build` now, and again after each change to a log or to a file that an option names.

    A build that fails leaves the last good one in place, and the watch goes on: the next change may mend the cause.
    A wrong option ends it. So does Ctrl-C, quietly if no build is running.
    """
    look = partial(_look, sources, out, options)
    while True:
        # Looking first means that a change during the build leads to another.
        seen = look()
        try:
            build(options)
            options = replace(options, fresh=False)
        except UsageError:
            raise
        except TracemillError as error:
            warn(f"the build failed, and will be tried again after the next change. {error}")
        try:
            _wait_for_change(seen, look)
        except KeyboardInterrupt:
            return


def _wait_for_change(seen: object, look: Callable[[], object]) -> None:
    pause = _LEAST_PAUSE_SECONDS
    while True:
        time.sleep(pause)
        began = time.monotonic()
        if look() != seen:
            return
        pause = max(_LEAST_PAUSE_SECONDS, _PAUSE_PER_LOOK * (time.monotonic() - began))


def _look(sources: Sequence[str], out: str, options: Options) -> object:
    """Returns the sizes and times of all that a build reads, or else why they cannot be listed."""
    folder = storage.absolute(out)
    try:
        listing = Listing(sources, options.ignore, folder if is_built(folder) else None)
    except TracemillError as error:
        return str(error)
    manifests = [f"{source}/{NAME}" for source in listing.built_sources if not listing.is_output(source)]
    named = [storage.stat(storage.absolute(path)) for path in (*options.paths(), *manifests)]
    return [(file.location, file.size, file.stamp) for file in listing.files], named

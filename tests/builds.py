"""What the tests of rebuilds, faults and services share."""

import hashlib
import os
import signal
import subprocess
import time
from pathlib import Path

from support import SCRIPTS, episode, write_jsonl

from tracemill.folder.manifest import files_of, read_manifest
from tracemill.folder.verification import verify
from tracemill.options import Options
from tracemill.options.parsing import parse_options
from tracemill.pipeline.build import run_build

# With parts this small, a few hundred episodes make many tasks.
PART_MB = 0.03
# The fingerprints of the folders that have verified.
_VERIFIED = set()


def episodes(start, count):
    return [
        episode(str(n), f"question {n}", "answer " * 8, reward=n % 3, task=f"t{n // 4}")
        for n in range(start, start + count)
    ]


def write_log(path, start=0, count=100):
    return write_jsonl(path, episodes(start, count))


def rebuild(source, out, progress=None, **options):
    """Build in this process. The outcome's `work` tells what ran and what was reused."""
    return run_build(
        [str(source)], str(out), parse_options(Options, {"part_mb": PART_MB, "workers": 1, **options}), progress
    )


def start_build(arguments, **settings):
    """The command as a terminal runs it: in a group of its own and open to Ctrl-C, which a background job ignores."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        command = [SCRIPTS / "build-dataset", *map(str, arguments)]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0, **settings)
    finally:
        signal.signal(signal.SIGINT, before)


def fingerprint(folder):
    """The name and the hash of everything in a local folder, apart from a build's cache."""
    found = set()
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != ".tracemill"]
        place = parent.removeprefix(str(folder))
        found |= {(place, name, None) for name in folders}
        found |= {(place, name, hashlib.sha256(Path(parent, name).read_bytes()).digest()) for name in files}
    return frozenset(found)


def contents(out):
    """The hash of each file of a folder, local or on S3, which must verify. The same local bytes are verified once."""
    local = fingerprint(out)
    if not local or local not in _VERIFIED:
        assert verify(str(out)) == []
        _VERIFIED.add(local)
    return {path: blob.sha256 for path, blob in files_of(str(out), read_manifest(str(out))).items()}


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def midway(stage, action):
    """A progress callback that acts once, when the first task of a stage is done and others are not."""
    waiting = [action]

    def progress(now, done, total):
        if now == stage and 0 < done < total and waiting:
            waiting.pop()()

    return progress


def interrupt():
    raise KeyboardInterrupt


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found

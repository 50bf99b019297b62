"""Time a command, and watch the memory of all its processes."""

import os
import subprocess
import sysconfig
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

SCRIPTS = Path(sysconfig.get_path("scripts"))


class Measure(NamedTuple):
    seconds: float
    cpu_seconds: float
    # The highest sum of resident memory over the process and its descendants, sampled 20 times a second.
    peak_mb: float


def measure(*command: object) -> Measure:
    began, before, peak = time.monotonic(), os.times(), 0
    child = psutil.Popen([str(word) for word in command], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    while True:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in [child, *child.children(recursive=True)]))
        with suppress(subprocess.TimeoutExpired):
            _, complaint = child.communicate(timeout=0.05)
            break
    seconds, after = time.monotonic() - began, os.times()
    if child.returncode:
        raise RuntimeError(complaint.decode().strip().rpartition("\n")[2] or f"status {child.returncode}")
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return Measure(seconds, cpu, peak / 1e6)

"""What differs on macOS, tried on any system: fewer system calls, few open files, the Finder's files, and case."""

import os

import pytest
from builds import contents, write_log
from support import build, run, run_here, table

# Every Python process imports this first, so it reaches the workers too.
WITHOUT_LINUX = """
import ctypes, os, resource, sys

def refuse(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
        raise FileNotFoundError(arguments[0])

class Libc(ctypes.CDLL):
    def __getattr__(self, name):
        if name in ("renameat2", "mallopt"):
            raise AttributeError(name)
        return super().__getattr__(name)

if sys.platform == "linux":
    if {can_swap}:
        swap = ctypes.CDLL(None, use_errno=True).renameat2

        def renamex_np(first, second, flags):
            open({swapped!r}, "w").close()
            return swap(-100, first, -100, second, flags)

        Libc.renamex_np = staticmethod(renamex_np)
    ctypes.CDLL = Libc
    del os.sched_getaffinity
    sys.addaudithook(refuse)
# A shell on macOS allows 256. Fewer let a small build show a file that is held for each shard.
resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
"""


@pytest.mark.skipif(not os.path.exists("/proc/self"), reason="stands in for macOS on Linux")
@pytest.mark.parametrize(("can_swap", "count"), [(True, 6), (False, 50)])
def test_a_rebuild_needs_no_call_that_only_linux_has(tmp_path, monkeypatch, can_swap, count):
    log, swapped = write_log(tmp_path / "log.jsonl", count=5), tmp_path / "swapped"
    out = build(log, tmp_path / "out")
    write_log(log, count=count)
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_LINUX.format(can_swap=can_swap, swapped=str(swapped)))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    run("build-dataset", log, "-o", out, "--part-mb", "0.002")
    assert contents(out) and len(table(out, "traces")) == count and swapped.exists() == can_swap
    assert len(list(out.rglob("*.parquet"))) > count


def test_the_finders_files_are_no_logs_and_leave_a_folder_empty(tmp_path):
    for folder in ("logs/__MACOSX", "out", "public"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / ".DS_Store").write_bytes(b"\0\0\0\1Bud1\0\0")
    (tmp_path / "logs/__MACOSX/._log.jsonl").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X")
    write_log(tmp_path / "logs/log.jsonl", count=3)
    done = run_here(
        "build-dataset", tmp_path / "logs", "-o", tmp_path / "out", "--release", tmp_path / "public", "--license", "mit"
    )
    assert "Ignored" not in done.stdout + done.stderr and len(table(tmp_path / "out", "traces")) == 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-o", "OUT/public"], "overlap"),
        (["-o", "public", "--review", "Public/review.jsonl"], "is private"),
        (["-o", "public", "--review", "KEY", "--key-file", "key"], "would overwrite"),
    ],
)
def test_a_release_takes_names_that_differ_in_case_for_one(tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    build(write_log(tmp_path / "log.jsonl", count=1), "out")
    assert cause in run_here("tracemill", "release", "out", "--license", "mit", *flags, status=2).stderr

"""A kill, an error or Ctrl-C at each file operation in turn, and a disk that fills at one point after another."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from builds import PART_MB, contents, names, rebuild, write_log
from support import digest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has loaded Arrow")

OPTIONS = {"views": ["sft"], "exports": ["none"]}
FLAGS = ["--view", "sft", "--export", "none", "--workers", "1", "--part-mb", str(PART_MB)]
LAUNCHER = [sys.executable, Path(__file__).with_name("fault_launcher.py")]
# Trying every operation takes a minute, so that is left to CI.
STRIDE = 1 if os.environ.get("TRACEMILL_SKIP_NOTHING") else 7


class Scene:
    """A built folder with a user's file in it, and sources that have changed since."""

    def __init__(self, root):
        self.source, self._saved, self.out = root / "logs", root / "old", root / "disk/out"
        write_log(self.source / "a.jsonl", 0, 3)
        rebuild(self.source, self._saved, **OPTIONS)
        write_log(self.source / "a.jsonl", 0, 5)
        rebuild(self.source, root / "new", **OPTIONS)
        for folder in (self._saved, root / "new"):
            (folder / "notes.txt").write_text("mine")
        self.old, self.new, self._names = contents(self._saved), contents(root / "new"), names(root / "new")
        self._digest = digest(root / "new")
        self.arguments = [str(self.source), "-o", str(self.out), *FLAGS]

    def reset(self):
        shutil.rmtree(self.out, ignore_errors=True)
        shutil.copytree(self._saved, self.out)

    def standing(self):
        assert (self.out / "notes.txt").read_text() == "mine"
        return {str(self.old): "old", str(self.new): "new"}[str(contents(self.out))]

    def recover(self):
        rebuild(self.source, self.out, **OPTIONS)
        assert (digest(self.out), names(self.out)) == (self._digest, self._names)
        assert os.listdir(self.out.parent) == ["out"]


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


def launch_from(process):
    def launch(scene, **request):
        print(json.dumps({"arguments": scene.arguments, **request}), file=process.stdin, flush=True)
        status, messages = json.loads(process.stdout.readline())
        assert "Traceback" not in messages and "fault in tracemill" not in messages, messages
        return status, messages

    return launch


@pytest.fixture(scope="module")
def launch():
    with subprocess.Popen(LAUNCHER, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield launch_from(process)


def each_fault(launch, scene, stride=1, **request):
    """The status and the messages of builds that meet the fault later and later, until one ends before it."""
    for at in itertools.count(0, stride):
        scene.reset()
        status, messages = launch(scene, at=at, **request)
        if "fault at" not in messages:
            assert status == 0, messages
            return
        yield status, messages


def test_a_kill_at_each_file_operation(launch, scene):
    seen = []
    for status, _ in each_fault(launch, scene, STRIDE, fault="kill"):
        assert status == -signal.SIGKILL
        seen.append(scene.standing())
        scene.recover()
    assert seen.count("old") > 50 // STRIDE and seen[-1] == "new"


def test_an_error_at_each_file_operation(launch, scene):
    statuses = set()
    for status, messages in each_fault(launch, scene, STRIDE, fault="fail"):
        standing = scene.standing()
        # Some failures can be worked around, and one while tidying up spoils nothing.
        assert (status, standing) == (0, "new") or (status == 1 and "Input/output error" in messages), messages
        statuses.add(status)
        scene.recover()
    assert statuses == {0, 1}


def test_ctrl_c_at_file_operations(launch, scene):
    seen = set()
    for status, messages in each_fault(launch, scene, 3 * STRIDE, fault="interrupt"):
        assert (status, messages.splitlines()[-1]) == (130, "Interrupted. Run the same command to go on.")
        seen.add(scene.standing())
        scene.recover()
    assert seen == {"old", "new"}


@pytest.mark.parametrize("fault", ["kill", "fail"])
@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_fault_at_each_step_of_the_swap(launch, scene, fault, can_exchange):
    seen = []
    for _ in each_fault(launch, scene, fault=fault, can_exchange=can_exchange, only=["/out", "/stage", "/old"]):
        seen.append(scene.standing() if scene.out.exists() else "missing")
        if seen[-1] == "missing":
            # Even a run that cannot finish puts the last good build back.
            assert launch(scene, arguments=[*scene.arguments, "--format", "no-such-format"])[0] == 2
            assert scene.standing() == "old"
        scene.recover()
    assert {"old", "new"} <= set(seen)
    assert seen.count("missing") == (fault == "kill" and not can_exchange)


def test_a_half_removed_old_build_never_comes_back(launch, scene):
    scene.reset()
    # This folder is made and given its mode in the new build, and then removed from the old.
    (scene.out / "tables/traces/.last").mkdir()
    status, messages = launch(scene, fault="kill", at=2, can_exchange=False, only=[".last"])
    assert (status, messages) == (-signal.SIGKILL, "fault at os.rmdir .last\n")
    shutil.rmtree(scene.out)
    rebuild(scene.source, scene.out, **OPTIONS)
    assert contents(scene.out) == scene.new
    assert not list(scene.out.rglob(".last"))


@pytest.mark.parametrize("largest_file", [300, 2000, 5000])
def test_a_write_that_is_cut_short(launch, scene, largest_file):
    scene.reset()
    status, messages = launch(scene, largest_file=largest_file)
    assert status == 1 and f"{scene.out}: File too large" in messages
    assert scene.standing() == "old"
    scene.recover()


def test_a_full_disk(scene):
    """The launcher has a small disk of its own, which this process reaches through /proc."""
    disk = scene.out.parent
    disk.mkdir()
    private = ["unshare", "--mount", *(["--user", "--map-root-user"] if os.geteuid() else [])]
    mounted = [*private, "sh", "-c", 'mount -t tmpfs -o size=1m tmpfs "$0" && echo && exec "$@"', disk]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("may not mount a small disk; test_a_write_that_is_cut_short stands in")
    with subprocess.Popen([*mounted, *LAUNCHER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        launch = launch_from(process)
        scene.out = Path(f"/proc/{process.pid}/root{scene.out}")
        ballast, failures = scene.out.with_name("ballast"), 0
        for free in itertools.count(0, 4096 * min(STRIDE, 3)):
            scene.reset()
            ballast.write_bytes(bytes(shutil.disk_usage(scene.out).free - free))
            status, messages = launch(scene)
            if status == 0:
                break
            failures += 1
            assert status == 1 and f"{disk}/out: No space left on device. Free some space" in messages, messages
            assert scene.standing() == "old"
            ballast.unlink()
            assert launch(scene)[0] == 0
            assert (scene.standing(), os.listdir(scene.out.parent)) == ("new", ["out"])
        assert failures >= 4

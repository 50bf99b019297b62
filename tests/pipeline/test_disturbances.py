"""Killed workers, signals, sources that change underfoot, and a second build on the same folder."""

import os
import signal

import pytest
from builds import PART_MB, contents, fingerprint, midway, rebuild, start_build, wait_until, write_log
from support import needs_module, run, run_here, table

from tracemill.errors import TracemillError

FLAGS = ["--workers", "2", "--part-mb", str(PART_MB)]

# Every Python process loads this. In a worker it acts when parsing reaches b.jsonl.
SITECUSTOMIZE = """
import os, signal, sys, time, traceback

def hook(event, arguments):
    if event == "open" and str(arguments[0]).endswith("b.jsonl"):
        if any(frame.f_code.co_name == "read_part" for frame, _ in traceback.walk_stack(sys._getframe())):
            first = not os.path.exists(MARK)
            open(MARK, "a").close()
            {action}

MARK = os.path.join(os.path.dirname(__file__), "reached")
if sys.argv[0] == "-c":
    sys.addaudithook(hook)
"""

# What a first build gives, by the fingerprint of its logs. Most tests end with the same logs.
FRESH = {}


class Scene:
    """A built folder, and sources that have gained a.jsonl and b.jsonl since."""

    def __init__(self, root):
        self.source, self.out, self._site = root / "logs", root / "disk/out", root / "site"
        write_log(self.source / "c.jsonl", 2000, 4)
        rebuild(self.source, self.out)
        self.old = contents(self.out)
        write_log(self.source / "a.jsonl", 0, 100)
        write_log(self.source / "b.jsonl", 1000, 4)
        self.command = [self.source, "-o", self.out, *FLAGS]

    def workers_that(self, action):
        self._site.mkdir()
        (self._site / "sitecustomize.py").write_text(SITECUSTOMIZE.format(action=action))
        paths = [str(self._site), *filter(None, [os.environ.get("PYTHONPATH")])]
        return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}

    def start(self):
        """A build that will not end by itself."""
        return start_build(self.command, env=self.workers_that("time.sleep(90)"))

    def is_stalled(self):
        return (self._site / "reached").exists()

    def check_new(self):
        if (logs := fingerprint(self.source)) not in FRESH:
            rebuild(self.source, fresh := self.source.with_name("fresh"))
            FRESH[logs] = contents(fresh)
        assert contents(self.out) == FRESH[logs]
        assert os.listdir(self.out.parent) == ["out"]

    def check_old_then_recover(self):
        assert contents(self.out) == self.old
        rebuild(self.source, self.out, missing="drop")
        self.check_new()


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


def test_a_worker_that_is_killed_once_changes_nothing(scene):
    env = scene.workers_that("first and os.kill(os.getpid(), signal.SIGKILL)")
    run("build-dataset", *scene.command, env=env, timeout=120)
    assert scene.is_stalled()
    scene.check_new()


def test_a_worker_that_is_killed_twice_fails_naming_the_input(scene):
    env = scene.workers_that("os.kill(os.getpid(), signal.SIGKILL)")
    message = run("build-dataset", *scene.command, env=env, timeout=120, status=1).stderr
    assert str(scene.source / "b.jsonl") in message and "died twice" in message
    scene.check_old_then_recover()


@pytest.mark.parametrize("moment", ["workers start", "workers work"])
def test_ctrl_c_gives_one_line_and_leaves_no_process(scene, moment):
    psutil = needs_module("psutil")
    with scene.start() as build:
        children = psutil.Process(build.pid).children
        wait_until(scene.is_stalled if moment == "workers work" else lambda: len(children()) == 2)
        os.killpg(build.pid, signal.SIGINT)
        # The workers hold this pipe too, so it ends only once they have.
        assert build.communicate(timeout=60)[1] == "Interrupted. Run the same command to go on.\n"
    assert build.returncode == 130
    scene.check_old_then_recover()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_second_build_is_refused_until_the_first_is_ended(scene, number, status):
    with scene.start() as build:
        try:
            wait_until(scene.is_stalled)
            assert "another build is writing" in run_here("build-dataset", *scene.command, status=1).stderr
        finally:
            build.send_signal(number)
        assert "Traceback" not in build.communicate(timeout=60)[1]
    assert build.returncode == status
    scene.check_old_then_recover()


@pytest.mark.parametrize("stage", ["scan", "read"])
def test_a_source_that_grows_is_read_as_it_was_listed(scene, stage):
    def grow():
        write_log(scene.source / "a.jsonl", 0, 110)

    rebuild(scene.source, scene.out, midway(stage, grow))
    assert (len(table(scene.out, "traces")), table(scene.out, "rejects")) == (108, [])
    rebuild(scene.source, scene.out)
    assert len(table(scene.out, "traces")) == 118
    scene.check_new()


CHANGES = {
    "vanished": lambda log: log.unlink(),
    "shrank": lambda log: os.truncate(log, 5000),
    "was rewritten": lambda log: log.write_bytes(log.read_bytes().replace(b"question", b"QUESTION")),
}


@pytest.mark.parametrize("stage", ["scan", "read"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_source_that_changes_otherwise_fails_the_build(scene, change, stage):
    log = scene.source / "a.jsonl"
    with pytest.raises(TracemillError, match=f"{log} {change} while it was being read"):
        rebuild(scene.source, scene.out, midway(stage, lambda: CHANGES[change](log)))
    scene.check_old_then_recover()

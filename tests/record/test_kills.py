"""Real kills, failed writes, threads and processes."""

import contextlib
import json
import multiprocessing
import random
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, build, episode, jsonl, run_here, table

from tracemill import Recorder, read_episodes

# Records every kind of thing under one name after another, and prints each name when all of it has been recorded.
WRITER = f"""
import itertools, sys, tracemill

def record(run, name):
    run.call(name, {{"content": [{{"type": "text", "text": "é" * 5000}}]}})
    run.idea(name, "An idea")
    with run.timed("evaluation", side=name):
        run.episode({episode("NAME")} | {{"id": name, "traces": [], "padding": bytes(50_000)}})
    run.result(name, score=len(name), insight=name)

def record_many(run, prefix, count):
    for number in itertools.islice(itertools.count(), count):
        record(run, f"{{prefix}}-{{number}}")
        print(f"{{prefix}}-{{number}}", flush=True)
"""


def start(program, *arguments):
    return subprocess.Popen([sys.executable, "-c", WRITER + program, *arguments], stdout=subprocess.PIPE, text=True)


def writer():
    functions = {}
    exec(WRITER, functions)
    return functions["record_many"]


def assert_all_kept(folder, names, most_rejects=0):
    out = build(folder, folder.with_name("out"), views=["none"])
    ideas, messages = table(out, "ideas"), table(out, "messages")
    assert {idea["node_id"] for idea in ideas if idea["insight"] == idea["node_id"] and idea["score"]} >= set(names)
    assert {row["side"] for row in table(out, "timings")} >= set(names)
    assert {row["episode_id"] for row in table(out, "episodes")} >= set(names)
    prompts = {
        idea: messages[messages[call["node"]]["parent"]]["content"]
        for call in table(out, "calls")
        for idea in call["idea_ids"] or ()
    }
    assert prompts.items() >= {name: name for name in names}.items()
    assert len(table(out, "rejects")) <= most_rejects
    return out


def test_the_example_in_the_docs(tmp_path):
    page = (ROOT / "docs/recording.md").read_text()
    (tmp_path / "search.py").write_text(re.search(r"`search.py`:\s+```python\n(.*?)```", page, re.DOTALL)[1])
    command = [sys.executable, "search.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as first:
        assert [first.stdout.readline() for _ in range(3)][-1] == "finished 3\n"
        time.sleep(0.05)
        first.kill()
    assert first.returncode == -signal.SIGKILL
    resumed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "finished 3\n" not in resumed and resumed.endswith("finished 10\n")
    with contextlib.chdir(tmp_path):
        run_here(*re.search(r"^build-dataset [^#]+", page, re.MULTILINE)[0].split())

    out, numbers = tmp_path / "dataset", range(1, 11)
    assert [(row["node_id"], row["score"]) for row in table(out, "ideas")] == [(str(n), 0.5 + n / 100) for n in numbers]
    assert [idea for call in table(out, "calls") for idea in call["idea_ids"] or ()] == list(map(str, numbers))
    assert {row["index"] for row in table(out, "timings")} == set(numbers)
    assert len(jsonl(tmp_path / "runs/search/trajectory.jsonl")) == 10 and not table(out, "rejects")


def test_kills_at_random_moments(tmp_path):
    folder, names, pause = tmp_path / "run", [], random.Random(5)
    program = "record_many(tracemill.Recorder(sys.argv[1], token_trace=True), sys.argv[2], None)"
    for attempt in range(4):
        pair = [start(program, folder, f"{side}{attempt}") for side in "ab"]
        names += [process.stdout.readline().strip() for process in pair]
        for process in pair:
            time.sleep(pause.uniform(0, 0.02))
            process.kill()
        names += [name for process in pair for name in process.communicate()[0].split("\n")[:-1]]
    out = assert_all_kept(folder, names, most_rejects=8)
    Recorder(folder).close()
    nodes = json.loads((folder / ".coordinator/idea_tree.json").read_text())["nodes"]
    assert [(name, node["status"]) for name, node in nodes.items()][1:] == [
        (idea["node_id"], idea["status"]) for idea in table(out, "ideas")
    ]


def test_writes_that_stop_half_way(tmp_path):
    """A limit on file size tears a write just as a full disk does."""
    program = """
import os, resource
run = tracemill.Recorder(sys.argv[1], token_trace=True)
record_many(run, "before", 2)
unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
for name, room, write in [
    ("events.jsonl", 40, lambda: run.idea("torn", "An idea")),
    ("tokens.jsonl", 40, lambda: record(run, "torn")),
    ("episodes-00001.msgpack", 40, lambda: run.episode({"id": "torn", "traces": [], "padding": bytes(99)})),
    ("walltime.csv", len("torn,,,,,0.00"), run.timed("torn")(lambda: None)),
]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(run.folder / name) + room, unlimited[1]))
    try:
        write()
    except OSError:
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
    else:
        sys.exit(f"{name} took the write")
if sys.argv[2] == "go on":
    record_many(run, "after", 2)
"""
    for ending, count in (("stop", 2), ("go on", 4)):
        process = start(program, tmp_path / ending / "run", ending)
        names = process.communicate()[0].split()
        assert (process.returncode, len(names)) == (0, count)
        out = assert_all_kept(tmp_path / ending / "run", names, most_rejects=4)
        assert len({row["path"] for row in table(out, "rejects")}) == 4
        assert len(table(out, "timings")) == len(table(out, "ideas")) == count


def test_threads_share_a_recorder_or_open_their_own(tmp_path):
    folder, record_many = tmp_path / "run", writer()
    with Recorder(folder, token_trace=True) as shared, ThreadPoolExecutor(6) as pool:
        recorders = [shared] * 3 + [Recorder(folder, token_trace=True) for _ in range(3)]
        list(pool.map(record_many, recorders, "abcdef", [10] * 6))
    assert_all_kept(folder, [f"{prefix}-{number}" for prefix in "abcdef" for number in range(10)])
    assert [line["turn"] for line in jsonl(folder / "tokens.jsonl")] == list(range(1, 61))
    assert len(jsonl(folder / "trajectory.jsonl")) == 60


def test_processes_forked_while_a_thread_writes(tmp_path):
    program = """
import multiprocessing, threading
with tracemill.Recorder(sys.argv[1], token_trace=True) as run:
    record(run, "first")
    workers = [threading.Thread(target=record_many, args=(run, "a", 10))]
    workers += [multiprocessing.get_context("fork").Process(target=record_many, args=(run, p, 10)) for p in "bcd"]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
"""
    folder = tmp_path / "run"
    start(program, folder).communicate(timeout=120)
    assert_all_kept(folder, ["first", *(f"{prefix}-{number}" for prefix in "abcd" for number in range(10))])
    assert sorted(len(list(read_episodes(path))) for path in folder.glob("*.msgpack")) == [10, 10, 10, 11]
    assert len(json.loads((folder / ".coordinator/idea_tree.json").read_text())["nodes"]) == 42


def test_a_recorder_can_be_sent_to_a_pool(tmp_path):
    with Recorder(tmp_path) as recorder, multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.map(recorder.episode, [episode(str(number)) for number in range(8)], chunksize=1)
        pool.starmap(recorder.idea, [(number, "An idea") for number in range(8)], chunksize=1)
        assert sorted(recorder.ideas()) == list("01234567")
    assert len(list(read_episodes(tmp_path))) == 8 and len(list(tmp_path.glob("*.msgpack"))) <= 2


@pytest.mark.parametrize("delay", [0.0, 0.003])
def test_a_signal_handler_may_close_the_recorder(tmp_path, delay):
    program = """
import signal
run = tracemill.Recorder(sys.argv[1], token_trace=True)
signal.signal(signal.SIGTERM, lambda *_: (run.close(), sys.exit(0)))
record_many(run, "a", None)
"""
    process = start(program, tmp_path)
    process.stdout.readline()
    time.sleep(delay)
    process.terminate()
    process.communicate(timeout=60)
    assert process.returncode == 0 and jsonl(tmp_path / "trajectory.jsonl")[0]["insight"] == "a-0"

"""Builds from forked processes, from inside the output, and with odd names or a terminal at the other end."""

import os
import pty
import shutil
import subprocess
import sys

import pytest
from builds import contents, write_log
from support import SAMPLES, SCRIPTS, build, run, run_here, table

FORKING = """
import multiprocessing, tracemill

def build(out):
    return tracemill.build("log.jsonl", out).manifest["tables"]["traces"]

build("first")
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(build, ["second"]).get(120))
"""


def test_a_forked_child_builds_after_its_parent_has(tmp_path):
    write_log(tmp_path / "log.jsonl")
    assert subprocess.check_output([sys.executable, "-c", FORKING], cwd=tmp_path, text=True) == "100\n"
    assert contents(tmp_path / "first") == contents(tmp_path / "second")


def test_the_working_folder_survives_a_build_into_it(tmp_path, monkeypatch):
    log, out = write_log(tmp_path / "log.jsonl"), tmp_path / "out"
    out.mkdir()
    monkeypatch.chdir(out)
    build(log, ".")
    assert "data" in os.listdir()
    (out / "notes").mkdir()
    (out / "notes/mine.txt").write_text("mine")
    monkeypatch.chdir(out / "notes")
    build(write_log(log, count=5), "..", views="none")
    assert os.listdir() == ["mine.txt"] and "data" not in os.listdir("..")
    assert contents(out) and len(table(out, "traces")) == 5 and sorted(os.listdir(tmp_path)) == ["log.jsonl", "out"]


def test_an_output_name_that_is_not_utf8_is_blamed(tmp_path):
    done = run("build-dataset", write_log(tmp_path / "log.jsonl"), "-o", tmp_path / os.fsdecode(b"caf\xe9"), status=2)
    assert "Give -o another" in done.stderr and "log.jsonl" not in done.stderr


@pytest.mark.parametrize(
    "words", ["build LOG -o OUT --ignore", "build LOG -o OUT --where", "list OUT --where", "show OUT"]
)
def test_an_argument_that_is_not_utf8_is_blamed(tmp_path, words):
    log = write_log(tmp_path / "log.jsonl", count=1)
    places = {"LOG": log, "OUT": build(log, tmp_path / "out")}
    said = run_here("tracemill", *(places.get(word, word) for word in words.split()), "caf\udce9", status=2).stderr
    assert "an argument is not UTF-8: caf" in said


def test_an_export_sends_no_escape_codes_to_a_terminal(tmp_path):
    shutil.copytree(SAMPLES / "walltime/campaign/seed-42", tmp_path / "logs/\x1b[31mred")
    command = [SCRIPTS / "tracemill", "export", build(tmp_path / "logs", tmp_path / "out"), "walltime", "-o", "-"]
    screen, terminal = pty.openpty()
    subprocess.run(command, stdout=terminal, check=True)
    shown = os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)
    assert b"\x1b" not in shown and rb"\x1b[31mred" in shown
    assert b"\x1b[31mred" in subprocess.check_output(command)

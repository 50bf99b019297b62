"""The scores that version 0.2.0 stored. It built `scored/out` with `--score s=hooks.py:judge`."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support import build, table

import tracemill

EVERY = ["a", "bb", "none", "shared", "shared"]
# 0.2.0 had no score for the first, and gave the others one score although their answers differ.
DOUBTFUL = ["none", "shared", "shared"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).with_name("scored"), tmp_path / "project")
    for name in ("hooks.py", "scale.txt"):
        os.utime(folder / name, (1e9, 1e9))
    monkeypatch.chdir(folder)
    return folder


def rebuilt(project):
    """Returns the first two scores, and the replies that the hook was asked about."""
    (project / "asked").unlink(missing_ok=True)
    traces = table(build("log.jsonl", project / "out", score="s=hooks.py:judge"), "traces")
    return [json.loads(trace["scores"])["s"] for trace in traces[:2]], sorted((project / "asked").read_text().split())


def add_version(project, version):
    with open(project / "hooks.py", "a") as file:
        print(f"judge.version = {version!r}", file=file)


def test_an_unchanged_hook_keeps_its_scores_until_its_data_changes(project):
    (older,) = (project / "out/.tracemill/scores").iterdir()
    assert rebuilt(project) == ([1, 2], DOUBTFUL)
    assert rebuilt(project) == ([1, 2], ["none"])
    (project / "scale.txt").write_text("3")
    assert rebuilt(project) == ([3, 6], EVERY) and older.exists()


def test_a_change_before_the_upgrade_is_seen_and_told(project):
    (project / "scale.txt").write_text("3")
    with pytest.warns(UserWarning) as told:
        tracemill.build("log.jsonl", "out", score="s=hooks.py:judge", reward="s")
    assert "scale.txt may have changed" in str(told[0].message) and "judge.version" in str(told[0].message)
    assert table(project / "out", "traces")[0]["reward"] == 3


def test_a_version_vouches_for_them(project):
    (project / "scale.txt").write_text("3")
    add_version(project, "1")
    assert rebuilt(project) == ([1, 2], DOUBTFUL)
    add_version(project, "2")
    assert rebuilt(project) == ([3, 6], EVERY)


def test_scores_that_the_tables_no_longer_hold_are_found_by_their_file(project):
    (older,) = (project / "out/.tracemill/scores").iterdir()
    build("log.jsonl", project / "out")
    add_version(project, older.name[:32])
    assert rebuilt(project) == ([1, 2], DOUBTFUL)

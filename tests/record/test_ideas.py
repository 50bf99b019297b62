"""Ideas and results: the events, the tree and the trajectory."""

import json
import math
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import SAMPLES, build, episode, jsonl, manifest, needs_module, run, table

from tracemill import Recorder, TracemillError, UsageError

TREE = ".coordinator/idea_tree.json"
AWKWARD = 'a\u2028b\u2029c\x85d\n"é" 🙂'


def record_ideas(folder, **settings):
    with Recorder(folder, **settings) as recorder:
        recorder.idea("1", "Cache the tokenizer")
        recorder.idea("1.1", AWKWARD, parent_id="1")
        recorder.idea(2, "Drop the cache")
        recorder.idea("3", "Never tried")
        recorder.result("1", score=np.float32(0.75), insight="Quicker")
        recorder.result("1", status="merged", test_score=0.5)
        recorder.result("1.1", score=2, status="pruned", insight=AWKWARD)
        recorder.result(2, score=math.nan)
    return folder


def columns(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def test_a_build_holds_the_ideas(tmp_path):
    folder = record_ideas(tmp_path / "run", task="Go faster", metric_direction="minimize", baseline_score=1)
    out = build(folder, tmp_path / "out", strict=True)
    ideas = table(out, "ideas")
    assert columns(ideas, "node_id", "parent_id", "depth", "status", "score", "gain", "merged", "attempts") == [
        ("1", "ROOT", 1, "merged", 0.75, 0.25, True, None),
        ("1.1", "1", 2, "pruned", 2.0, -1.0, False, None),
        ("2", "ROOT", 1, "done", None, None, False, None),
        ("3", "ROOT", 1, "pending", None, None, False, None),
    ]
    assert columns(ideas[:2], "insight", "test_score") == [("Quicker", 0.5), (AWKWARD, None)]
    assert columns(table(out, "runs"), "task", "metric_direction") == [("Go faster", "minimize")]
    assert jsonl(folder / "trajectory.jsonl") == jsonl(out / "exports/trajectory.jsonl")
    assert not manifest(out)["warnings"]


def test_arbor_reads_the_folder(tmp_path):
    tree = needs_module("arbor.coordinator.idea_tree")
    folder = record_ideas(tmp_path / "run")
    ours = jsonl(folder / "trajectory.jsonl")
    (folder / "trajectory.jsonl").unlink()
    run("arbor", "export", folder, "--format", "trajectory")
    assert jsonl(folder / "trajectory.jsonl") == ours
    assert ours[0]["reward"] == {"dev_score": 0.75, "merged": True}
    assert [child.hypothesis for child in tree.IdeaTree.load_json(folder / TREE).get_children("1")] == [AWKWARD]


def test_the_trajectory_can_be_left_out(tmp_path):
    assert not (record_ideas(tmp_path, export_trajectory=False) / "trajectory.jsonl").exists()


def test_resuming_keeps_ideas_and_settings(tmp_path):
    events = (record_ideas(tmp_path, task="Go faster", metric_direction="minimize") / "events.jsonl").read_bytes()
    with Recorder(tmp_path, task="Go faster") as recorder:
        recorder.idea("1", "Cache the tokenizer")
        assert (tmp_path / "events.jsonl").read_bytes() == events
        assert recorder.ideas()["1"] == {
            "parent_id": None,
            "hypothesis": "Cache the tokenizer",
            "status": "merged",
            "score": 0.75,
            "test_score": 0.5,
            "insight": "Quicker",
        }
    Recorder(tmp_path, baseline_score=3).close()
    tree = json.loads((tmp_path / TREE).read_text())
    assert (tree["meta"]["metric_direction"], tree["meta"]["baseline_score"]) == ("minimize", 3)
    assert tree["nodes"]["ROOT"]["hypothesis"] == "Go faster"


@pytest.mark.parametrize("tree_survives", [True, False])
def test_a_tree_that_is_behind_its_events_is_made_up(tmp_path, tree_survives):
    folder = tmp_path / "run"
    with Recorder(folder) as recorder:
        recorder.idea("1", "Cache the tokenizer")
    early = (folder / TREE).read_bytes()
    record_ideas(folder, task="Go faster", metric_direction="minimize", baseline_score=1)
    whole, expected = (folder / TREE).read_bytes(), build(folder, tmp_path / "expected")
    (folder / TREE).write_bytes(early) if tree_survives else (folder / TREE).unlink()

    out = build(folder, tmp_path / "out")
    assert [table(out, name) for name in ("runs", "ideas")] == [table(expected, name) for name in ("runs", "ideas")]
    Recorder(folder)
    assert (folder / TREE).read_bytes() == whole


def test_a_large_tree_is_saved_less_often_and_loses_nothing(tmp_path):
    recorder, versions = Recorder(tmp_path / "run"), set()
    for number in range(1, 1001):
        recorder.idea(number, "An idea", parent_id=number // 2 or None)
        versions.add((tmp_path / "run" / TREE).stat().st_size)
    recorder.result(1000, score=1, insight="The last word")
    assert 200 < len(versions) < 250
    assert table(build(tmp_path / "run", tmp_path / "out"), "ideas")[-1]["insight"] == "The last word"
    recorder.close()
    assert json.loads((tmp_path / "run" / TREE).read_text())["nodes"]["1000"]["score"] == 1


@pytest.mark.parametrize("session", ["a_maximize_chat", "e_resumed", "f_mcp", "g_responses_odd_scores"])
def test_a_session_that_arbor_began_can_be_continued(tmp_path, session):
    folder = shutil.copytree(SAMPLES / "arbor" / session, tmp_path / "run")
    before = table(build(folder, tmp_path / "before"), "ideas")
    with Recorder(folder) as recorder:
        recorder.idea("new", "One more", parent_id="1")
        recorder.result("new", score=1)
    out = build(folder, tmp_path / "out")
    after = [row for row in table(out, "ideas") if row["node_id"] != "new"]
    assert columns(after, "node_id", "score", "insight") == columns(before, "node_id", "score", "insight")
    assert jsonl(folder / "trajectory.jsonl") == jsonl(out / "exports/trajectory.jsonl")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda run: run.result("9", score=1), "unknown idea '9'"),
        (lambda run: run.result("ROOT", score=1), "unknown idea 'ROOT'"),
        (lambda run: run.idea("9", "x", parent_id="8"), "unknown parent '8'"),
        (lambda run: run.idea("1", "Something else"), "already has an idea '1'"),
        (lambda run: run.idea("ROOT", "x"), "belongs to the root"),
        (lambda run: run.idea(1.1, "x"), "`node_id` must be text"),
        (lambda run: run.idea("", "x"), "must not be empty"),
        (lambda run: run.idea("9", None), "`hypothesis` must be text"),
        (lambda run: run.result("1", score="high"), "`score` must be a number"),
        (lambda run: run.result("1", score=np.ones(2)), "`score` must be a number"),
        (lambda run: Recorder(run.folder, metric_direction="minimise"), "Did you mean 'minimize'"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(tmp_path, mistake, message):
    events = (record_ideas(tmp_path) / "events.jsonl").read_bytes()
    with Recorder(tmp_path) as recorder, pytest.raises(UsageError, match=message):
        mistake(recorder)
    assert (tmp_path / "events.jsonl").read_bytes() == events


def test_a_closed_recorder_refuses_records(tmp_path):
    recorder = Recorder(tmp_path)
    recorder.close()
    recorder.close()
    for use in (
        lambda: recorder.idea("1", "x"),
        lambda: recorder.result("1"),
        lambda: recorder.call([], {"content": []}),
        lambda: recorder.episode(episode("a")),
        recorder.timed("evaluation").__enter__,
        recorder.timed_batch(2).__enter__,
    ):
        with pytest.raises(UsageError, match="is closed"):
            use()


def test_what_cannot_be_resumed_is_left_alone(tmp_path):
    (record_ideas(tmp_path) / TREE).write_text('{"nodes": ')
    with pytest.raises(TracemillError, match="Move it away"):
        Recorder(tmp_path)
    assert (tmp_path / TREE).read_text() == '{"nodes": '
    with pytest.raises(TracemillError, match=r"cannot record to .*events\.jsonl"):
        Recorder(tmp_path / "events.jsonl")


def test_recording_imports_neither_arrow_nor_polars(tmp_path):
    program = f"""
import sys, tracemill
with tracemill.Recorder(sys.argv[1], token_trace=True) as run, run.timed("evaluation"):
    run.call("Hello", {{"content": []}})
    run.idea("1", "x")
    run.result("1", score=1)
    run.episode({episode("a")})
assert len(list(tracemill.read_episodes(sys.argv[1]))) == 1
print(*sorted({{"pyarrow", "polars", "torch", "pydantic"}} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True).strip() == ""

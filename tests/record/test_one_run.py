"""A recorder's folder is one run, with its own name, its elapsed time, and a group for each attempt at a step."""

import json
import shutil
import time
from pathlib import Path

import polars as pl
import pytest
from support import build, episode, manifest, table, view, write_jsonl

import tracemill
from tracemill.folder.run_names import distinct_names, own_name
from tracemill.folder.shards import shards_in
from tracemill.views.walltime import time_by_phase

ASKED = [{"role": "user", "content": "q"}]


def roll(run, reward, step=1):
    with run.rollout("t", step=step) as rollout:
        rollout.turn(ASKED, "a", prompt_ids=[1], token_ids=[2])
        rollout.reward(reward)


def advantages(folder, out):
    return [row["advantage"] for row in view(build(folder, out), "rl")]


def test_a_redone_step_is_a_group_of_its_own(tmp_path):
    for reward in (0, 1):
        with tracemill.Recorder(tmp_path / "run") as run:
            roll(run, reward)
            roll(run, reward)
    out = tmp_path / "out"
    assert advantages(tmp_path / "run", out) == [0] * 4
    groups = [row["group_id"] for row in table(out, "traces")]
    assert [row["group_id"] for row in table(out, "episodes")] == groups
    assert [row["group_id"] for row in table(build(out, tmp_path / "again"), "traces")] == groups


@pytest.mark.parametrize("kind", ["side by side", "one for each rollout", "no step"])
def test_several_recorders_that_are_no_restart_share_a_group(tmp_path, kind):
    folder = tmp_path / "run"
    opened = [tracemill.Recorder(folder) for _ in range(2)]
    for reward in (0, 1):
        run = opened[reward] if kind == "side by side" else tracemill.Recorder(folder)
        roll(run, reward, step=None if kind == "no step" else 1)
        run = tracemill.Recorder(folder) if kind == "one for each rollout" else run
        roll(run, reward, step=None if kind == "no step" else 1)
    assert advantages(folder, tmp_path / "out") == [-0.5, -0.5, 0.5, 0.5]


@pytest.fixture
def recording(tmp_path):
    """A folder with every kind of record."""
    with tracemill.Recorder(tmp_path / "seed-3/run", token_trace=True, task="Tune it", baseline_score=0.5) as run:
        run.call(ASKED, {"model": "m", "choices": [{"message": {"role": "assistant", "content": "An idea"}}]})
        run.idea(1, "An idea")
        run.result(1, score=0.75)
        with run.timed("generation"):
            roll(run, 1)
            roll(run, None)
        run.episode(episode("e"))
    return run.folder


@pytest.mark.parametrize("part_mb", [0.0001, 64])
def test_one_folder_is_one_run(recording, tmp_path, part_mb):
    out = build(recording, tmp_path / "out", part_mb=part_mb, workers=1, views=["kto", "rl"])
    (run,) = table(out, "runs")
    assert [run[name] for name in ("format", "task", "baseline_score", "seed")] == ["rollouts", "Tune it", 0.5, 3]
    for name in ("events", "ideas", "episodes", "traces", "calls", "timings"):
        assert {row["run_id"] for row in table(out, name)} == {run["run_id"]}, name
    # The idea's reward goes to the reply that proposed it, and not to the rollout that has none.
    assert sorted(row["reward"] for row in view(out, "kto")) == [0.75, 1, 1]
    assert [row["reward"] for row in view(out, "rl")] == [1, 1]
    assert pl.read_csv(out / "exports/walltime_summary.csv")["n_gen_rows"].to_list() == [1]
    assert (out / "exports/trajectory.jsonl").read_text()
    assert tracemill.open(out).verify() == []


def test_a_task_alone_makes_no_arbor_files_and_lasts_until_an_idea(tmp_path):
    def built():
        out = build(run.folder, tmp_path / "out", workers=1)
        assert [(row["task"], row["baseline_score"]) for row in table(out, "runs")] == [("Tune it", 0.5)]
        assert not manifest(out)["warnings"]
        return sorted(row["format"] for row in table(out, "traces"))

    tracemill.Recorder(tmp_path / "run", task="Tune it").close()
    with tracemill.Recorder(tmp_path / "run", baseline_score=0.5) as run:
        roll(run, 1)
    assert sorted(file.name for file in run.folder.iterdir()) == ["recorder.jsonl", "rollouts-00001.msgpack"]
    assert built() == ["rollouts"]
    with tracemill.Recorder(run.folder) as run:
        run.idea(1, "An idea")
    assert "Tune it" in (run.folder / ".coordinator/idea_tree.json").read_text()
    assert built() == ["arbor", "rollouts"]


@pytest.mark.parametrize("deleted", ["walltime.csv", "rollouts-00001.msgpack", "events.jsonl"])
def test_a_deleted_file_of_a_run_is_kept_once(recording, tmp_path, deleted):
    out = build(recording, tmp_path / "out")
    before = tracemill.open(out).manifest["tables"]
    (recording / deleted).unlink()
    data = tracemill.open(build(recording, out, missing="keep"))
    assert (data.manifest["tables"], data.verify()) == (before, [])


def test_a_release_leaves_out_the_ideas_of_a_trace_that_goes(recording, tmp_path):
    out, public = build(recording, tmp_path / "out", where="format <> 'arbor'"), tmp_path / "public"
    tracemill.release.release(out, public, license="mit", key_file=tmp_path / "key", tables=["runs", "ideas"])
    assert len(table(public, "runs")) == 1
    assert not any(b"An idea" in path.read_bytes() for path in public.rglob("*.jsonl")) and not table(public, "ideas")


def test_elapsed_time_by_phase(tmp_path, monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "time", lambda: now[0])
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    with tracemill.Recorder(tmp_path / "run") as run:
        for step in range(2):
            with run.rollout(step=step), run.rollout(step=step):
                now[0] += 20
            with run.timed("update"):
                now[0] += 13
            now[0] += 4
    monkeypatch.undo()
    out = build(tmp_path / "run", tmp_path / "out", part_mb=0.0001, workers=1)
    times = time_by_phase(shards_in(tracemill.open(out).files)).drop("run_id")
    assert times.rows() == [(None, 70, 4, 106), ("rollout", 40, None, 80), ("update", 26, None, 26)]
    assert "| run | rollout | 40.0000 | 80.0000 |" in (out / "summary.md").read_text()


def test_a_recording_of_the_last_version_is_read_and_resumed(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored/rollouts", tmp_path / "run")
    with tracemill.Recorder(folder) as run, run.timed("update"):
        roll(run, 1, step=2)
    out = build(folder, tmp_path / "out")
    rows = [(row["input_ids"], row["logprobs"], row["advantage"]) for row in view(out, "rl")]
    branches = [([1, 2, 3, 9, 4], [0, -0.5, 0, -1, -2]), ([1, 2, 3, 4, 5, 6], [0, -0.5, 0, 0, 0, -3])]
    assert rows == [(*branch, advantage) for advantage in (-0.5, 0.5) for branch in branches] + [([1, 2], None, 0)]
    assert len(table(out, "runs")) == 1
    assert [row["scope"] for row in table(out, "timings")].count("update") == 2


def test_an_old_verifiers_run_gives_its_times_and_reward_functions(tmp_path):
    row = {"id": 0, "prompt": ASKED, "completion": [{"role": "assistant", "content": "4"}], "reward": 1.2}
    row |= {"generation_ms": 1500.0, "scoring_ms": 250.0, "total_ms": 1750.0, "exact": 1.0, "tidy": 0.5}
    out = build(write_jsonl(tmp_path / "results.jsonl", [row]), tmp_path / "out", where="exact > tidy")
    (trace,) = table(out, "traces")
    assert (trace["reward"], list(json.loads(trace["rewards"]))) == (1.2, ["reward", "exact", "tidy"])
    assert [span["wall_seconds"] for span in table(out, "timings")] == [1.5, 0.25] and view(out, "sft")


def test_namesakes_get_their_folders_but_not_in_a_release(tmp_path):
    for server in ("math", "code"):
        chat = {"messages": [*ASKED, {"role": "assistant", "content": server}]}
        write_jsonl(tmp_path / f"logs/{server}/data/rollouts.jsonl", [chat])
    out, public = build(tmp_path / "logs", tmp_path / "out"), tmp_path / "public"
    assert [run["name"] for run in table(out, "runs")] == ["code/data/rollouts.jsonl", "math/data/rollouts.jsonl"]
    tracemill.release.release(out, public, license="mit", key_file=tmp_path / "key", tables=["runs"])
    assert "code/" not in json.dumps(table(public, "runs"))


def test_names_are_distinct_and_stay_so_when_named_again():
    runs = [("1", "x", "l/a/x"), ("2", "x", "l/x"), ("3", "x", "l/b"), ("4", "x", "l/b"), ("5", "org/y", "l/y")]
    names = distinct_names(runs)
    assert list(names.values()) == ["a/x", "l/x", "b/x (3)", "b/x (4)", "org/y"]
    assert [own_name(names[run], path)[0] for run, _, path in runs] == list("xxxxo")
    assert distinct_names((run, names[run], path) for run, _, path in runs) == names

"""Arbor, verifiers and wall-time logs that were damaged, saved again or named in an unusual way."""

import gzip
import json
import shutil

import msgpack
import pytest
from support import SAMPLES, build, episode, jsonl, manifest, run, table, write_jsonl

import tracemill
from tracemill.api import read_recipe
from tracemill.errors import UsageError


@pytest.fixture
def session(tmp_path):
    return shutil.copytree(min((SAMPLES / "arbor").rglob("tokens.jsonl")).parent, tmp_path / "session")


def line(name):
    return json.dumps(episode(name)).encode()


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


def built_from(content, path):
    path.write_bytes(content)
    out = build(path, path.parent / "out")
    return [row["trace_id"][-1] for row in table(out, "traces")], [row["line"] for row in table(out, "rejects")]


@pytest.mark.parametrize("name", ["events.jsonl", "tokens.jsonl", ".coordinator", ".coordinator/idea_tree.json"])
def test_naming_any_log_reads_the_whole_session(name, session, tmp_path):
    whole, part = build(session, tmp_path / "whole"), build(session / name, tmp_path / "part")
    for rows in ("runs", "ideas", "events", "messages", "calls"):
        assert table(part, rows) == table(whole, rows)


def test_a_torn_token_trace_is_a_reject_though_the_saved_history_stands_in(session, tmp_path):
    write_jsonl(session / ".coordinator/messages.jsonl", [{"role": "user", "content": "go"}])
    (session / "tokens.jsonl").write_text('{"turn": 1, "model": "m", "mess')
    out = build(session, tmp_path / "out")
    assert [(row["path"], row["line"]) for row in table(out, "rejects")] == [("session/tokens.jsonl", 1)]
    assert [row["content"] for row in table(out, "messages")] == ["go"]


def test_a_finding_at_the_nesting_limit_costs_only_itself(session, tmp_path):
    write_jsonl(session / "findings.jsonl", [nested(199), nested(200)])
    out = build(session, tmp_path / "out")
    assert [(row["path"], row["line"]) for row in table(out, "rejects")] == [("session/findings.jsonl", 2)]
    assert table(out, "ideas")


def test_an_unknown_direction_costs_only_the_rewards(tmp_path):
    nodes = {"ROOT": {"hypothesis": "task"}, "1": {"parent_id": "ROOT", "hypothesis": "h", "score": 2}}
    tree = {"meta": {"metric_direction": "lower"}, "root_id": "ROOT", "nodes": nodes}
    out = build(write_jsonl(tmp_path / "run/idea_tree.json", [tree]), tmp_path / "out")
    assert [(idea["hypothesis"], idea["score"], idea["reward"]) for idea in table(out, "ideas")] == [("h", 2, None)]
    (row,) = table(out, "runs")
    assert (row["metric_direction"], json.loads(row["extra"])) == (None, {"metric_direction": "lower"})


@pytest.mark.parametrize("before", [line("b")[:200], b"\0" * 300], ids=["torn", "zeroed"])
def test_an_episode_appended_to_damage_is_recovered(before, tmp_path):
    content = line("a") + b"\n" + before + line("c") + b"\n" + line("d")
    assert built_from(content, tmp_path / "traces.jsonl") == (["a", "c", "d"], [2])


@pytest.mark.parametrize(
    "content",
    [
        line("a") + b"\n" + line("b") + line("c"),
        json.dumps([episode(name) for name in "abc"]).encode(),
        json.dumps([episode(name) for name in "abc"], indent=2).encode(),
        "\n".join(json.dumps(episode(name), indent=2) for name in "abc").encode(),
    ],
    ids=["joined without a newline", "array", "indented array", "indented objects"],
)
def test_episodes_that_are_not_one_per_line(content, tmp_path):
    assert built_from(content, tmp_path / "saved.json") == (["a", "b", "c"], [])


def test_a_small_compressed_file_is_read_up_to_its_damage(tmp_path):
    assert built_from(gzip.compress(line("a") + b"\n")[:-4], tmp_path / "traces.jsonl.gz") == (["a"], [2])


def test_msgpack_whose_first_record_is_damaged_is_still_recognised(tmp_path):
    first, *rest = (msgpack.packb(episode(name)) for name in "abc")
    content = first[:6] + b"\xc1" * 20 + b"".join(rest)
    assert built_from(content, tmp_path / "episodes.msgpack") == (["b", "c"], [1])


def test_step_folders_named_one_by_one_keep_their_steps(tmp_path):
    for step in (3, 4):
        write_jsonl(tmp_path / f"step_{step}/train/all/traces.jsonl", [episode(str(step))])
    out = build([tmp_path / "step_3", tmp_path / "step_4"], tmp_path / "out")
    assert [row["step"] for row in table(out, "episodes")] == [3, 4]


def test_a_line_too_deep_to_export_is_counted_and_the_build_goes_on(tmp_path):
    deep = episode("deep")
    deep["task"]["data"] = nested(198)
    out = build(write_jsonl(tmp_path / "logs/t.jsonl", [deep, episode("a")]), tmp_path / "out", exports="traces")
    assert [row["id"] for row in jsonl(out / "exports/traces.jsonl")] == ["episode-a"]
    assert any("nested more than" in warning for warning in manifest(out)["warnings"])


def test_a_wall_time_run_larger_than_a_shard_is_summed_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("tracemill.adapters.sink._BUFFER_BYTES", 4000)
    monkeypatch.setattr("tracemill.adapters.sink.SHARD_BYTES", 1000)
    (path := tmp_path / "walltime.csv").write_text("scope,wall_seconds\n" + "generation,1\n" * 100)
    assert ",100.000000," in (build(path, tmp_path / "out") / "exports/walltime_summary.csv").read_text()


def test_read_episodes_knows_json_under_any_name(tmp_path):
    path = write_jsonl(tmp_path / "traces.ndjson", [episode("a")])
    assert [found["id"] for found in tracemill.read_episodes(path)] == ["episode-a"]


@pytest.mark.parametrize("text", ["sources = [1]", "out = 5", 'out = ["a"]', "rewards = true"])
def test_a_path_in_a_recipe_must_be_text(text, tmp_path):
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(UsageError, match="must be a path in quotes"):
        read_recipe(tmp_path / "recipe.toml")


def test_a_build_cannot_go_to_standard_output(tmp_path):
    assert "tracemill export" in run("build-dataset", SAMPLES, "-o", "-", status=2, cwd=tmp_path).stderr
    assert not list(tmp_path.iterdir())

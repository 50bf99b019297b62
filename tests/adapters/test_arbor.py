"""Arbor sessions."""

import json
import random
import shutil

import pytest
from support import SAMPLES, TABLES_ONLY, build, jsonl, manifest, table, write_jsonl

ARBOR = SAMPLES / "arbor"


def ideas_of(out):
    return {idea["node_id"]: idea for idea in table(out, "ideas")}


def write_tree(path, nodes, **meta):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"meta": meta, "root_id": "root", "nodes": nodes}))
    return path


NODES = [
    {"id": "root", "parent_id": None, "hypothesis": "the task", "status": "done"},
    {"id": "n1", "parent_id": "root", "hypothesis": "one", "status": "merged", "score_delta": 3},
    {"id": "n2", "parent_id": "n1", "hypothesis": "two", "status": "done", "score": "4.5"},
    {"id": "n3", "parent_id": "n1", "hypothesis": "three", "status": "done", "score": "high"},
]


@pytest.mark.parametrize("place", [".coordinator/idea_tree.json", "idea_tree.json", "tree.json", "renamed.json"])
@pytest.mark.parametrize("nodes", [NODES, {node["id"]: node for node in NODES}], ids=["list", "object"])
def test_tree_variants(place, nodes, tmp_path):
    write_tree(tmp_path / "run" / place, nodes, metric_direction="minimize", baseline_score=4)
    out = build(tmp_path / "run", tmp_path / "out", **TABLES_ONLY)
    found = [(i["node_id"], i["depth"], i["score"], i["reward"], i["gain"], i["attempts"]) for i in table(out, "ideas")]
    assert found == [("n1", 1, 3, -3, 1, None), ("n2", 2, 4.5, -4.5, -0.5, None), ("n3", 2, None, None, None, None)]
    assert [(run["name"], run["task"]) for run in table(out, "runs")] == [("run", "the task")]


def test_effort_is_summed_over_attempts(tmp_path):
    ideas = ideas_of(build(ARBOR / "c_retry_tamper", tmp_path / "out", **TABLES_ONLY))
    events = jsonl(ARBOR / "c_retry_tamper/events.jsonl")
    ends = [e["data"] for e in events if e["type"] == "executor.end" and e["data"]["node_id"] == "1.3"]
    assert (ideas["1.3"]["attempts"], ideas["1.3"]["tokens"]) == (2, sum(end["tokens"] for end in ends))
    assert ideas["1.3"]["wall_seconds"] == pytest.approx(sum(end["duration"] for end in ends))
    assert (ideas["1"]["attempts"], ideas["1"]["tokens"]) == (0, None)
    assert (ideas["1.2"]["eval_status"], ideas["1.2"]["reward"], ideas["1.5"]["reward"]) == ("tampered", None, None)


def test_a_damaged_tree_is_rejected_and_no_direction_is_guessed(tmp_path):
    session = shutil.copytree(ARBOR / "b_minimize_anthropic", tmp_path / "run")
    (session / ".coordinator/idea_tree.json").write_text('{"version": 3, "me')
    out = build(session, tmp_path / "out")
    assert [row["path"] for row in table(out, "rejects")] == ["run/.coordinator/idea_tree.json"]
    assert (ideas_of(out)["1.1"]["score"], ideas_of(out)["1.1"]["reward"]) == (2.18, None)


def test_trajectory_is_arbors_own_where_arbor_loses_nothing(tmp_path):
    out = build(ARBOR / "c_retry_tamper", tmp_path / "out")
    assert (out / "exports/trajectory.jsonl").read_bytes() == (ARBOR / "c_retry_tamper/trajectory.jsonl").read_bytes()


def test_trajectory_has_the_ideas_and_merges_that_arbor_loses(tmp_path):
    rows = {
        row["node_id"]: row
        for row in jsonl(build(ARBOR / "a_maximize_chat", tmp_path / "o") / "exports/trajectory.jsonl")
    }
    assert "\u2028" in rows["1.3"]["action"]["hypothesis"] and rows["2.1"]["reward"]["merged"]


def test_input_tokens_include_the_cache(tmp_path):
    call = table(build(ARBOR / "b_minimize_anthropic", tmp_path / "out", **TABLES_ONLY), "calls")[2]
    assert call["input_tokens"] == 9981 and call["idea_ids"] == ["1", "1.1", "1.2", "1.3"]


@pytest.mark.parametrize("name", ["a_maximize_chat", "e_resumed", "g_responses_odd_scores"])
def test_both_routes_link_calls_to_the_same_ideas(name, tmp_path):
    def links(without):
        session = shutil.copytree(ARBOR / name, tmp_path / without / "run")
        (session / without).unlink()
        return [call["idea_ids"] for call in table(build(session, tmp_path / without / "out", **TABLES_ONLY), "calls")]

    by_results = links("events.jsonl")
    assert any(by_results) and by_results == links("tokens.jsonl")


@pytest.mark.parametrize("name", ["a_maximize_chat", "e_resumed"])
def test_the_saved_history_marks_no_stub_as_sampled(name, tmp_path):
    session = shutil.copytree(ARBOR / name, tmp_path / "run")
    said = {m["content"] for m in table(build(session, tmp_path / "traced", **TABLES_ONLY), "messages") if m["sampled"]}
    (session / "tokens.jsonl").unlink()
    turns = [m for m in table(build(session, tmp_path / "out", **TABLES_ONLY), "messages") if m["role"] == "assistant"]
    assert {m["sampled"] for m in turns} == {True, False}
    assert all((m["content"] in said) == m["sampled"] for m in turns)


def test_a_repeated_history_is_stored_once(tmp_path):
    history, records = [], []
    for turn in range(1, 41):
        history.append({"role": "user", "content": f"question {turn}"})
        output = [{"type": "text", "text": "the same answer"}]
        records.append({"turn": turn, "model": "m", "messages": list(history), "output": output})
        history.append({"role": "assistant", "content": output})
    out = build(write_jsonl(tmp_path / "run/tokens.jsonl", records), tmp_path / "out", exports=["tokens"])
    assert [m["parent"] for m in table(out, "messages")] == [None, *range(79)]
    exported = jsonl(out / "exports/tokens.jsonl")
    assert [(r["turn"], r["messages"], r["output"]) for r in exported] == [
        (r["turn"], r["messages"], r["output"]) for r in records
    ]


def test_each_call_keeps_its_context_however_the_history_changes(tmp_path):
    rng, history, records = random.Random(0), [], []
    for turn in range(200):
        if history and rng.random() < 0.3:
            at = rng.randrange(len(history))
            history[at : rng.choice([at + 1, len(history)])] = [{"role": "user", "content": f"rewritten [{turn}]"}]
        history += [{"role": "user", "content": f"question {turn}"}] * rng.randint(0, 2)
        decoy = {"before": records[-1]["messages"]} if records and rng.random() < 0.1 else {}
        output = [{"type": "text", "text": f"answer {turn}"}]
        records.append({**decoy, "turn": turn, "messages": list(history), "output": output})
        history += [{"role": "assistant", "content": output}] * rng.randint(0, 1)
    out = build(write_jsonl(tmp_path / "run/tokens.jsonl", records), tmp_path / "out", exports=["tokens"])
    assert [r["messages"] for r in jsonl(out / "exports/tokens.jsonl")] == [r["messages"] for r in records]


def test_a_resumed_session_counts_each_second_once(tmp_path):
    timings = table(build(ARBOR / "e_resumed", tmp_path / "out", **TABLES_ONLY), "timings")
    assert [row["scope"] for row in timings if not row["nested"]] == ["session", "session"]
    assert [row["node_id"] for row in timings if row["nested"]] == ["1.1", "1.2", "2.1"]


def test_an_event_glued_to_a_torn_line_is_recovered(tmp_path):
    session = shutil.copytree(ARBOR / "e_resumed", tmp_path / "run")
    log = (session / "events.jsonl").read_bytes()
    resumed_at = log.rindex(b"\n", 0, log.rindex(b'"session.start"')) + 1
    torn = '{"ts": 1.5, "type": "tool.end", "data": {"name": "束'.encode()[:-1]
    (session / "events.jsonl").write_bytes(log[:resumed_at] + torn + log[resumed_at:])
    out = build(session, tmp_path / "out")
    assert [row["raw"] for row in table(out, "rejects")] == [torn]
    assert manifest(out)["tables"]["events"] == log.count(b"\n")


def test_a_call_glued_to_a_torn_line_is_recovered(tmp_path):
    session = shutil.copytree(ARBOR / "e_resumed", tmp_path / "run")
    lines = (session / "tokens.jsonl").read_bytes().splitlines(keepends=True)
    (session / "tokens.jsonl").write_bytes(b"".join([*lines[:2], lines[2][:90], *lines[3:]]))
    out = build(session, tmp_path / "out")
    assert [(row["line"], row["raw"]) for row in table(out, "rejects")] == [(3, lines[2][:90])]
    assert [call["node"] is None for call in table(out, "calls")] == [at == 2 for at in range(len(lines))]

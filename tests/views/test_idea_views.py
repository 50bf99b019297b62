import json

import pytest
from conversations import left_out, texts
from support import SAMPLES, build, table, view, write_jsonl

IDEAS = {
    "1": ("ROOT", "Change the optimiser", None, "pending"),
    "1.1": ("1", "Use Adam", 2.0, "merged"),
    "1.2": ("1", "Use *plain* SGD", 3.5, "pruned"),
    "1.3": ("1", "Edit the test", 0.1, "done"),
}


@pytest.fixture
def session(tmp_path):
    """A run that minimises from a baseline of 3, with no token trace. Idea 1.3 tampered with the evaluation."""
    folder, nodes = tmp_path / "session", {"ROOT": {"id": "ROOT", "parent_id": None, "hypothesis": "Lower the loss"}}
    events = [("session.start", {"task": "Lower the loss"})]
    for key, (parent, hypothesis, score, status) in IDEAS.items():
        nodes[key] = {"id": key, "parent_id": parent, "hypothesis": hypothesis, "score": score, "status": status}
        nodes[key]["insight"] = f"HINDSIGHT {key}"
        events.append(("idea.proposed", {"node_id": key, "parent_id": parent, "hypothesis": hypothesis}))
        if score is not None:
            events.append(("executor.end", {"node_id": key, "score": score}))
        if status == "merged":
            events.append(("idea.merged", {"node_id": key}))
    nodes["1"]["hypothesis"] += ", as HINDSIGHT shows"
    nodes["1.3"]["eval_status"] = "tampered"
    meta = {"metric_direction": "minimize", "baseline_score": 3.0}
    write_jsonl(folder / ".coordinator/idea_tree.json", [{"root_id": "ROOT", "nodes": nodes, "meta": meta}])
    write_jsonl(folder / "events.jsonl", [{"ts": n, "type": t, "data": data} for n, (t, data) in enumerate(events)])
    write_jsonl(folder / "findings.jsonl", [{"about": "data", "note": "Labels are <b>noisy</b>"}])
    return folder


def test_ideation_shows_only_the_past(session, tmp_path):
    rows = view(build(session, tmp_path / "out", views="ideation"), "ideation")
    assert [texts(row["completion"]) for row in rows] == [[idea[1]] for idea in IDEAS.values()]
    assert [(row["reward"], row["gain"]) for row in rows] == [(None, None), (-2, 1), (-3.5, -0.5), (None, None)]
    assert "HINDSIGHT" not in json.dumps(rows) and "Adam" not in rows[1]["prompt"][0]["content"]
    assert rows[2]["prompt"][0]["content"].split("\n\n") == [
        "Task: Lower the loss",
        "A lower score is better.",
        "Score to beat: 2",
        "Results so far:\n- Use Adam (score 2, merged)",
        "Direction to build on:\n- Change the optimiser",
        "Propose the next idea to try.",
    ]


def test_siblings_pair_by_reward_with_a_prompt_that_knows_neither(session, tmp_path):
    (pair,) = view(build(session, tmp_path / "out", views="preference"), "preference")
    assert (texts(pair["chosen"]), texts(pair["rejected"]), pair["margin"]) == (["Use Adam"], ["Use *plain* SGD"], 1.5)
    assert "Use" not in pair["prompt"][0]["content"]
    assert left_out(build(session, tmp_path / "out", views="preference", min_margin=2), "preference") == {
        "--min-margin": 1
    }


def test_skills_are_wins_dead_ends_and_findings(session, tmp_path):
    out = build(session, tmp_path / "out", views="skills")
    rows = [(row["kind"], row["node_id"], row["gain"]) for row in view(out, "skills")]
    assert rows == [("win", "1.1", 1), ("dead_end", "1.2", -0.5), ("finding", None, None)]
    assert left_out(out, "skills", "rows") == {"an idea has no outcome to trust": 2}
    (lessons,) = (out / "exports/skills").iterdir()
    assert lessons.name.startswith("lower-the-loss-")
    assert lessons.read_text().split("\n\n") == [
        "# Lessons: Lower the loss",
        "## What worked",
        "- **Use Adam** (improvement +1): HINDSIGHT 1.1",
        "## Dead ends",
        r"- **Use \*plain\* SGD** (improvement -1.5): HINDSIGHT 1.2",
        "## Findings",
        "- **data**: Labels are &lt;b&gt;noisy&lt;/b&gt;\n",
    ]


@pytest.mark.parametrize(
    ("options", "ideas"), [({"min_reward": 75}, {"1.3", "2.1"}), ({"best_of_group": 2}, {"1.1", "1.3", "2.1", "2.2"})]
)
def test_a_reward_filter_picks_the_replies_that_proposed_such_ideas(tmp_path, options, ideas):
    out = build(SAMPLES / "arbor/a_maximize_chat", tmp_path / "out", views=["sft", "kto", "ideation"], **options)
    proposing = {call["node"] for call in table(out, "calls") if ideas.intersection(call["idea_ids"] or ())}
    assert proposing and {node for row in view(out, "sft") for node in row["nodes"]} == proposing
    # Idea 2.2 only equals the trunk that it started from.
    idle = {call["node"] for call in table(out, "calls") if call["idea_ids"] == ["2.2"]}
    assert {row["node"]: row["label"] for row in view(out, "kto")} == {node: node not in idle for node in proposing}
    assert {row["node_id"] for row in view(out, "ideation")} == ideas


def test_a_filter_that_picks_no_reply_is_named(tmp_path):
    assert left_out(build(SAMPLES / "arbor/a_maximize_chat", tmp_path / "out", min_reward=99)) == {"--min-reward": 1}

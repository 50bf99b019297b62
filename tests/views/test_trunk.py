"""Ideas are judged against the code that they were built on."""

import pytest
from support import SAMPLES, build, table, view, write_jsonl

import tracemill


def improvements(out):
    return {row["node_id"]: row["improvement"] for row in table(out, "ideas") if row["score"] is not None}


def session(folder, scores, events, merged=()):
    nodes = {"ROOT": {"id": "ROOT"}} | {
        name: {
            "parent_id": "ROOT",
            "hypothesis": name,
            "score": score,
            "status": "merged" if name in merged else "done",
        }
        for name, score in scores.items()
    }
    tree = {"root_id": "ROOT", "nodes": nodes, "meta": {"baseline_score": 50}}
    write_jsonl(folder / ".coordinator/idea_tree.json", [tree])
    if events:
        write_jsonl(folder / "events.jsonl", [{"ts": 1, "type": kind, "data": data} for kind, data in events])
    return folder


def event(kind, node_id, **data):
    return kind, {"node_id": node_id, **data}


def merge_call(node_id, output):
    return [
        ("tool.start", {"name": "GitMergeBranch", "args_preview": f'{{"node_id": "{node_id}", "mess…'}),
        ("tool.end", {"name": "GitMergeBranch", "ok": True, "output_preview": output}),
    ]


@pytest.mark.parametrize(
    ("name", "node_id", "improvement", "to_beat"),
    [("a_maximize_chat", "2.2", 0, "74.5"), ("b_minimize_anthropic", "2.1", -0.08, "2.18")],
)
def test_an_idea_that_only_inherits_a_gain_is_a_dead_end(tmp_path, name, node_id, improvement, to_beat):
    out = build(SAMPLES / "arbor" / name, tmp_path / "out", views=["skills", "ideation"])
    (lesson,) = [row for row in view(out, "skills") if row["node_id"] == node_id]
    assert lesson["gain"] > 0 and lesson["improvement"] == pytest.approx(improvement) and lesson["kind"] == "dead_end"
    (row,) = [row for row in view(out, "ideation") if row["node_id"] == node_id]
    assert f"Score to beat: {to_beat}\n" in row["prompt"][0]["content"]


@pytest.mark.parametrize(("output", "late"), [("Successfully merged x into trunk.", -10), ("Error: no better", 20)])
def test_a_merge_call_moves_the_trunk_for_executors_that_start_after_it(tmp_path, output, late):
    events = [
        *(event("executor.start", name, branch=name) for name in ("good", "parallel", "resumed")),
        event("executor.end", "good", score=80),
        *merge_call("good", output),
        event("executor.start", "resumed", branch="resumed-a2"),
        event("executor.start", "late", branch="late"),
    ]
    logs = session(tmp_path / "s", {"good": 80, "parallel": 60, "resumed": 55, "late": 70}, events)
    assert improvements(build(logs, tmp_path / "out")) == {"good": 30, "parallel": 10, "resumed": 5, "late": late}


def test_an_unknown_order_gives_null(tmp_path):
    scores = {"early": 55, "good": 80, "late": 70}
    events = [event(f"executor.{edge}", name) for name in scores for edge in ("start", "end")]
    for name, logged, merged, expected in [
        ("merge in no event", events, ["good"], [5, 30, None]),
        ("no events", [], ["good"], [None, 30, None]),
        ("no merges", [], [], [5, 30, 20]),
    ]:
        out = build(session(tmp_path / name, scores, logged, merged), tmp_path / "out")
        assert list(improvements(out).values()) == expected, name


def test_a_recorded_idea_starts_when_it_is_proposed_or_marked_as_running(tmp_path):
    with tracemill.Recorder(tmp_path / "run", token_trace=True, baseline_score=50) as run:
        for name in ("good", "parallel", "queued"):
            run.call([{"role": "user", "content": name}], {"choices": [{"message": {"content": name}}]})
            run.idea(name, name)
        run.result("good", score=80, status="merged")
        run.result("parallel", score=60)
        run.result("queued", status="running")
        run.result("queued", score=60)
    out = build(tmp_path / "run", tmp_path / "out", views="kto")
    assert improvements(out) == {"good": 30, "parallel": 10, "queued": -20}
    assert [row["label"] for row in view(out, "kto")] == [True, True, False]

"""A reward is never guessed."""

import json

import pytest
from conversations import built, chat
from support import build, manifest, table, view, write_jsonl


def rewards(out):
    return [trace["reward"] for trace in table(out, "traces")]


@pytest.mark.parametrize("copies", [1, 100], ids=["full reader", "quick reader"])
@pytest.mark.parametrize("more", [{}, {"input_ids": [1, 2], "loss_mask": [0, 1]}], ids=["chat", "token rows"])
def test_none_of_several_scores_is_the_reward_until_one_is_chosen(tmp_path, copies, more):
    logs = [
        chat("Greet me.", "Hello.", rewards={"toxicity": 0.0, "correct": 1.0}, **more),
        chat("Greet me.", "Go away.", rewards={"toxicity": 0.9, "correct": 0.0}, **more),
        chat("Greet me.", "Idiot.", rewards={"toxicity": 1.0}, **more),
    ] * copies
    out = built(tmp_path, logs, views="preference")
    assert set(rewards(out)) == {None} and view(out, "preference") == []
    assert any(warning.endswith("--reward NAME: correct, toxicity") for warning in manifest(out)["warnings"])
    out = built(tmp_path, logs, views="preference", reward="correct")
    assert rewards(out) == [1, 0, None] * copies and manifest(out)["warnings"] == []
    assert view(out, "preference")[0]["chosen"][0]["content"] == "Hello."


@pytest.mark.parametrize(
    ("fields", "reward"),
    [
        ({"scores": {"correct": 0.5}}, 0.5),
        ({"scores": {"toxicity": 0.9, "reward": 0.5}}, 0.5),
        ({"label": False, "score": 0.5}, 0),
        ({"score": 0.5, "scores": {"toxicity": 0.9}}, None),
    ],
)
def test_the_only_score_or_a_named_verdict_is_the_reward(tmp_path, fields, reward):
    assert rewards(built(tmp_path, [chat("q", "a", **fields)])) == [reward]


def test_different_lone_scores_are_not_ranked_against_each_other(tmp_path):
    logs = [chat("q", "a", scores={"correct": 0.5}), chat("q", "b", scores={"toxicity": 0.9})]
    assert rewards(built(tmp_path, logs)) == [None, None]


def test_outside_scores_take_the_reward_from_the_rest_of_their_run_only(tmp_path):
    write_jsonl(tmp_path / "logs/a.jsonl", [chat("q", "4", id="right", reward=9), chat("q", "5", reward=10)])
    write_jsonl(tmp_path / "logs/b.jsonl", [chat("q", "6", reward=3)])
    scores = write_jsonl(tmp_path / "scores.jsonl", [{"id": "right", "reward": 1}])
    out = build(tmp_path / "logs", tmp_path / "out", rewards=scores)
    assert rewards(out) == [1, None, 3]
    assert json.loads(table(out, "traces")[1]["rewards"]) == {"reward": {"score": 10, "weight": 0}}

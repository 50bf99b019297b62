import random
from collections import Counter

import pytest
from asking import ask, build_chats, chat, objects
from support import ROOT, SAMPLES, build, table, view

from tracemill.errors import TracemillError
from tracemill.explore import comparison


def changes(old, new):
    return sorted((line["view"], line["change"], line["reason"]) for line in objects("diff", old, new))


def test_each_change_has_its_reason(tmp_path):
    thinking = {"role": "assistant", "content": "a", "reasoning_content": "a long thought"}
    both = [
        chat("same", "a", reward=1),
        chat("poor", "a", reward=0),
        chat("thinks", thinking, reward=1),
        chat("long", "a" * 999, reward=1),
    ]
    old = build_chats(
        tmp_path,
        "old",
        [chat("gone", "a", reward=1), chat("rescored", "a", reward=1), *both],
        views="sft",
        max_tokens=99,
    )
    logs = [*both[::-1], chat("rescored", "a", reward=2), chat("new", "a", reward=1)]
    new = build_chats(tmp_path, "new", logs, views="sft", min_reward=0.5, no_reasoning=True)
    assert [change[1:] for change in changes(old, new)] == [
        ("added", "--max-tokens"),
        ("added", "not in the logs"),
        ("changed", "fewer trained tokens"),
        ("changed", "other context or values"),
        ("removed", "--min-reward"),
        ("removed", "not in the logs"),
    ]
    shown = [" ".join(line.split()) for line in ask("diff", old, new).stdout.splitlines()]
    assert {"--min-reward: not set -> 0.5", "--max-tokens: 99 -> not set", "removed 1 -1 -1 now: --min-reward"} <= set(
        shown
    )


def test_moving_the_logs_changes_nothing(tmp_path):
    (tmp_path / "renamed").symlink_to(SAMPLES)
    options = {"views": ["sft", "chat", "rl", "preference", "kto", "prompts", "ideation", "skills"], "workers": 1}
    old, new = build(SAMPLES, tmp_path / "old", **options), build(tmp_path / "renamed", tmp_path / "new", **options)
    assert {t["trace_id"] for t in table(old, "traces")} != {t["trace_id"] for t in table(new, "traces")}
    assert changes(old, new) == [] and "sft: no change in" in ask("diff", old, new).stdout


def test_another_split_is_a_move_and_another_view_is_added(tmp_path):
    logs = [chat(f"q{n}", "a") for n in range(10)]
    old = build_chats(tmp_path, "old", logs, views="sft")
    new = build_chats(tmp_path, "new", logs, views=["sft", "chat"], split="train=0.5,test=0.5")
    assert Counter(changes(old, new)) == {
        ("chat", "added", "the view was not built"): 10,
        ("sft", "moved", "from train to test"): len(view(new, "sft", "test")),
    }


def test_of_several_copies_the_ones_that_went_are_named(tmp_path):
    logs = [chat("q", "a", reward=reward) for reward in (0, 1, 0)]
    old = build_chats(tmp_path, "old", logs, views="sft")
    new = build(tmp_path / "old-logs/chats.jsonl", tmp_path / "new", views="sft", dedup="exact")
    ids = [trace["trace_id"] for trace in table(old, "traces")]
    assert [(line["trace_id"], line["reason"]) for line in objects("diff", old, new)] == [
        (ids[0], "--dedup"),
        (ids[2], "--dedup"),
    ]


@pytest.mark.parametrize("seed", range(3))
def test_the_changes_lead_from_one_view_to_the_other_in_any_number_of_parts(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    old, new = (
        build_chats(
            tmp_path,
            name,
            [chat(f"q{rng.randrange(15)}", "a", reward=rng.randrange(3)) for _ in range(40)],
            views="sft",
            min_reward=1,
        )
        for name in ("old", "new")
    )
    before, after = (Counter(t["content_id"] for t in table(out, "traces") if t["reward"]) for out in (old, new))
    found, at_once = objects("diff", old, new), changes(old, new)
    assert Counter(line["content_id"] for line in found if line["change"] == "added") == after - before
    assert Counter(line["content_id"] for line in found if line["change"] == "removed") == before - after
    monkeypatch.setattr(comparison, "TRACES_AT_ONCE", 15)
    assert changes(old, new) == at_once


def test_an_older_folder_asks_for_a_rebuild(tmp_path):
    with pytest.raises(TracemillError, match="Rebuild it"):
        ask("diff", ROOT / "tests/stored/v1/built", build_chats(tmp_path, "new", [chat("q", "a")]))

import json
import random

import pytest
from conversations import TOOLS, answering, built, calling, conversation, left_out, names, tangled, texts, thinking
from support import episode, manifest, needs_module, view


def test_sft_trains_each_reply_once_and_no_other_assistant_turn(tmp_path):
    rows = view(built(tmp_path, [tangled()]), "sft")
    assert [(row["branch"], row["nodes"], texts(row["completion"])) for row in rows] == [
        (0, [4, 6, 8], ["REPLY1", "RESULT", "REPLY4", "USER2", "REPLY6"]),
        (1, [10], ["REPLY7"]),
        (1, [14], ["REPLY8"]),
    ]
    assert texts(rows[0]["prompt"]) == ["SYSTEM", "USER0", "FEWSHOT", "USER1"]
    assert texts(rows[2]["prompt"])[-5:] == ["USER3", "REPLY7", "USER4", "STUB", "USER5"]
    assert rows[0]["tools"] == [{"type": "function", "function": TOOLS[0]}]
    function = {"name": "search", "arguments": {"q": "REPLY2", "p": 0.7}}
    assert rows[0]["completion"][:2] == [
        {
            "role": "assistant",
            "content": "REPLY1",
            "reasoning_content": "REPLY3",
            "tool_calls": [{"id": "call0", "type": "function", "function": function}],
        },
        {"role": "tool", "content": "RESULT", "tool_call_id": "call0"},
    ]


def test_every_view_trains_each_reply_of_a_random_tree_once(tmp_path):
    chance, logs, sampled = random.Random(0), [], []
    for number in range(60):
        turns = [("user", "q")]
        for at in range(1, chance.randrange(2, 14)):
            role = chance.choice(["user", "assistant", "assistant"])
            fields = {
                "parent": chance.randrange(max(0, at - 3), at),
                "sampled": role == "assistant" and chance.random() < 0.8,
            }
            turns.append((role, f"<{number}.{at}>", fields))
            sampled += [turns[-1][1]] * fields["sampled"]
        logs.append(conversation(str(number), *turns))
    out = built(tmp_path, logs, views=["sft", "chat", "kto", "rl"])
    for name in ("sft", "kto"):
        replies = [m["content"] for row in view(out, name) for m in row["completion"] if m["role"] == "assistant"]
        assert sorted(replies) == sorted(sampled)
    marked = [
        m["content"] for row in view(out, "chat") for m, on in zip(row["messages"], row["trained"], strict=True) if on
    ]
    assert sorted(marked) == sorted(sampled)
    tokens = bytes(
        token for row in view(out, "rl") for token, on in zip(row["input_ids"], row["loss_mask"], strict=True) if on
    )
    assert sorted(tokens.decode().replace("><", "> <").split()) == sorted(sampled)


def test_a_reply_with_no_prompt_is_counted_even_among_the_incomplete(tmp_path):
    logs = [
        conversation("alone", ("assistant", "a")),
        conversation("greets", ("assistant", "hi"), ("user", "q"), ("assistant", "a")),
    ]
    out = built(tmp_path, logs, views=["sft", "kto", "prompts"], train_incomplete=True)
    for name in ("sft", "kto"):
        assert [texts(row["completion"]) for row in view(out, name)] == [["a"]]
        assert left_out(out, name) == left_out(out, name, "rows") == {"a reply has nothing before it": 1}
    assert left_out(out, "prompts") == {"a reply has nothing before it": 2}


def test_no_reasoning_also_removes_it_from_the_text(tmp_path):
    turns = [("user", "<think>mine</think>"), ("assistant", "a", thinking("why")), ("user", "q")]
    logs = [conversation("x", *turns, ("assistant", "<think>\nwhy\n</think>\n\nEnd with </think>"))]
    assert json.dumps(view(built(tmp_path, logs), "sft")).count("why") == 2
    (row,) = view(built(tmp_path, logs, no_reasoning=True), "sft")
    assert texts(row["prompt"] + row["completion"]) == ["<think>mine</think>", "a", "q", "End with </think>"]
    assert "why" not in json.dumps(row)


def test_kto_labels_against_the_group_then_the_run_or_a_threshold(tmp_path):
    rewards = {"a1": 0.2, "a2": 0.1, "b1": 0.9, "b2": 0.9, "c1": 0.3, "d1": None}
    logs = [episode(name, reward=reward, task=name[0]) for name, reward in rewards.items()]
    out = built(tmp_path, logs, views="kto")
    assert [row["label"] for row in view(out, "kto")] == [True, False, True, True, False]
    assert left_out(out, "kto") == {"it has no reward": 1}
    out = built(tmp_path, logs, views="kto", kto_threshold=0.3)
    assert [row["label"] for row in view(out, "kto")] == [False, False, True, True, True]


def test_prompts_has_one_row_per_task(tmp_path):
    logs = [episode("failed", task="t", reward=9.0, ok=False)]
    logs += [episode(str(n), "q", "a", "more", "b", task="t", reward=r) for n, r in enumerate([1.0, 0.0, None])]
    out = built(tmp_path, [*logs, episode("other", reward=None)], views="prompts", part_mb=0.001)
    rows = [
        (r["task_key"], texts(r["prompt"]), r["task"], r["mean_reward"], r["rollouts"]) for r in view(out, "prompts")
    ]
    assert rows == [("t", ["q"], '{"idx":0}', 0.5, 3), ("task-other", ["q"], '{"idx":0}', None, 1)]


def test_arguments_come_back_unchanged_from_datasets(tmp_path):
    chance = random.Random(0)
    numbers = [n / 10 for n in range(-20, 20)] + [chance.randrange(10**7) / 10**4 for _ in range(2000)]
    arguments = {"numbers": numbers, "odd": [1e-12, 2.5e-7, 1e22, 5, 2**63 - 1, None, True, "2024-01-01", "42"]}
    unreadable = ['{"n": 18446744073709551616}', '{"n": NaN}', "[1]", '{"cut": "of']
    turns = [("user", "42"), ("assistant", "", calling(arguments, "", *unreadable)), ("tool", "null", answering())]
    out = built(tmp_path, [conversation("x", *turns, ("assistant", "a\u2028b"))], mask="none", train_incomplete=True)
    (row,) = needs_module("datasets").load_dataset(str(out), "sft", split="train", cache_dir=str(tmp_path / "cache"))
    loaded = [call["function"]["arguments"] for call in row["completion"][0]["tool_calls"]]
    assert json.dumps(loaded) == json.dumps([arguments, {}, *unreadable])
    assert texts(row["prompt"] + row["completion"]) == ["42", "", "null", "a\u2028b"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("rl", "no token ids were recorded"),
        ("preference", "its group has no other scored rollout"),
        ("ideation", "its run has no ideas"),
    ],
)
def test_an_empty_view_warns_only_if_it_was_named(tmp_path, name, cause):
    bare = {"token_ids": [], "mask": [], "logprobs": []}
    logs = [conversation("x", ("user", "q", bare), ("assistant", "a", bare))]
    out = built(tmp_path, logs)
    assert names(out) == ["x"] and not manifest(out)["warnings"]
    out = built(tmp_path, logs, views=name)
    assert manifest(out)["warnings"] == [f"the view {name} is empty. Traces left out: {cause} (1)"]
    assert not (out / "data" / name).exists() and "config_name" not in (out / "README.md").read_text()

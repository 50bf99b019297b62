import pytest
from conversations import built, conversation, left_out, names
from support import SAMPLES, build, episode, manifest, needs_module, view

from tracemill.errors import UsageError
from tracemill.options import TEXT_VIEWS

REWARDS = {"a0": 0.0, "a1": 1.0, "a5": 5.0, "b2": 2.0, "b3": 2.0, "c": None}
ADVANTAGES = {"a0": -2, "a1": -1, "a5": 3, "b2": 0, "b3": 0}


def groups():
    logs = [
        episode(name, "q", name * 40 if name == "a1" else "a", reward=r, task=name[0]) for name, r in REWARDS.items()
    ]
    logs[0]["traces"][0]["stop_condition"] = "max_turns"
    return [*logs, episode("failed", reward=100.0, task="a", ok=False)]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"min_reward": 2}, "a5 b2 b3"),
        ({"best_of_group": 1}, "a5 b2"),
        ({"best_of_group": 2}, "a1 a5 b2 b3"),
        ({"where": "reward < 2 or task_key in ('c', 'd')"}, "a0 a1 c"),
        ({"max_tokens": 70}, "a0 a5 b2 b3 c"),
        ({"drop_truncated": True}, "a1 a5 b2 b3 c"),
    ],
    ids=str,
)
def test_a_filter_is_counted_and_leaves_advantages_alone(tmp_path, options, kept):
    out = built(tmp_path, groups(), part_mb=0.001, **options)
    flag, kept = "--" + next(iter(options)).replace("_", "-"), kept.split()
    assert names(out) == kept
    assert left_out(out) == {flag: len(REWARDS) - len(kept), "it failed": 1}
    assert f"| sft | {flag} | {len(REWARDS) - len(kept)} | 0 |" in (out / "summary.md").read_text()
    advantages = dict(zip(names(out, "rl"), (row["advantage"] for row in view(out, "rl")), strict=True))
    assert advantages == {name: ADVANTAGES[name] for name in kept if name != "c"}


def test_best_of_group_ranks_what_other_filters_leave(tmp_path):
    assert names(built(tmp_path, groups(), best_of_group=1, where="reward < 5")) == ["a1", "b2"]


def test_min_reward_forgives_rounding(tmp_path):
    assert names(built(tmp_path, [episode("sum", reward=0.7 + 0.1), episode("less", reward=0.79)], min_reward=0.8)) == [
        "sum"
    ]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("score > 1", "The columns of traces are: run_id"),
        ("reward + 1", "is not a condition"),
        ("reward >", "--where 'reward >'"),
        ("reward > avg(reward)", "one trace at a time"),
        ("model in ('m') and reward = max(reward) over (partition by group_id)", "one trace at a time"),
        ("cast(model as int) > 0", "--where"),
    ],
)
def test_a_bad_condition_is_wrong_usage(tmp_path, where, message):
    with pytest.raises(UsageError, match=message):
        built(tmp_path, groups(), where=where)


def test_max_tokens_estimates_where_no_length_was_recorded(tmp_path, tokenizer):
    bare = {"token_ids": [], "mask": [], "logprobs": []}
    logs = [
        conversation(str(size), ("user", "q", bare), ("assistant", "word " * (size // 5), bare))
        for size in (10, 200, 900)
    ]
    assert names(built(tmp_path, logs, max_tokens=150)) == ["10", "200"]
    assert names(built(tmp_path, logs, max_tokens=150, tokenizer=tokenizer)) == ["10"]


def test_zscore_and_dropping_zero_advantages(tmp_path):
    tied = [episode(f"tied{n}", reward=0.1, task="tied") for n in range(3)]
    out = built(tmp_path, groups() + tied, advantage="zscore", drop_zero_advantage=True, part_mb=0.001)
    assert [row["advantage"] for row in view(out, "rl")] == pytest.approx([n / (14 / 3) ** 0.5 for n in (-2, -1, 3)])
    assert left_out(out, "rl")["--drop-zero-advantage"] == 5 and len(names(out)) == 9


def test_recorded_streams_line_up_with_the_tokens(tmp_path):
    def recorded(name, advantages, **streams):
        return conversation(name, ("user", "q"), ("assistant", "ab", {"advantages": advantages, **streams}))

    logs = [
        recorded("even", [0.5, 0.5], reference_logprobs=[-1, -2], loss_weights={"ce": [1, 0.25]}),
        recorded("uneven", [0.5, -1]),
        recorded("zero", [0, 0]),
        recorded("short", [1]),
        episode("none"),
    ]
    out = built(tmp_path, logs, advantage="recorded", drop_zero_advantage=True)
    even, uneven = view(out, "rl")
    assert (even["advantage"], even["advantages"], even["reference_logprobs"]) == (0.5, [0, 0.5, 0.5], [0, -1, -2])
    assert even["loss_weights"] == [{"name": "ce", "values": [0, 1, 0.25]}] and even["logprobs"] == [0, -0.5, -0.5]
    assert (uneven["advantage"], uneven["advantages"], uneven["loss_weights"]) == (None, [0, 0.5, -1], None)
    disagreeing = "its arrays disagree in length (advantages)"
    assert left_out(out, "rl") == {"--drop-zero-advantage": 1, disagreeing: 1, "no advantage was recorded": 1}
    assert disagreeing in manifest(out)["warnings"][0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"min_reward": 0.5, "max_tokens": 200, "drop_truncated": True},
        {"best_of_group": 1, "min_margin": 0.5, "dedup": "near", "split": "train=0.5,test=0.5", "part_mb": 0.1},
    ],
    ids=["plain", "filtered", "deduplicated"],
)
def test_every_view_accounts_for_every_trace(tmp_path, options):
    out = build(SAMPLES, tmp_path / "out", views=[*TEXT_VIEWS, "rl"], workers=1, **options)
    for name, entry in manifest(out)["views"].items():
        assert entry["traces_kept"] + sum(entry["traces_left_out"].values()) == manifest(out)["tables"]["traces"], name
        assert entry["rows"] and all(len(view(out, name, split)) == rows for split, rows in entry["rows"].items())
        shown = {row[key] for row in view(out, name) for key in ("trace_id", "rejected_trace_id") if key in row}
        assert len(shown) == entry["traces_kept"], name


def test_a_task_stays_in_one_split_of_every_view_as_logs_are_added(tmp_path):
    views, shares = ["sft", "chat", "rl", "preference", "kto", "prompts"], {"train": 0.6, "test": 0.2, "dev": 0.2}

    def splits(tasks, shares):
        logs = [episode(f"{t}-{n}", "q", str(n), reward=float(n), task=f"t{t}") for n in (0, 1) for t in tasks]
        out = built(tmp_path, logs, views=views, split=shares, part_mb=0.02)
        found = [{(n.split("-")[0], split) for split in shares for n in names(out, name, split)} for name in views]
        assert all(each == found[0] for each in found) and len(found[0]) == len(tasks)
        return found[0]

    first = splits(range(60), shares)
    assert 25 < sum(split == "train" for _, split in first) < 47
    assert first < splits(range(80, -1, -1), dict(reversed(shares.items())))


def test_the_card_loads_each_view_and_omits_an_empty_split(tmp_path):
    datasets, views = needs_module("datasets"), [*TEXT_VIEWS, "rl"]
    out = build(SAMPLES, tmp_path / "out", views=views, split="train=0.6,test=0.39999,rare=0.00001")
    for name, entry in manifest(out)["views"].items():
        assert datasets.load_dataset(str(out), name, cache_dir=str(tmp_path / "cache")).num_rows == entry["rows"]
    assert any("no rows in split rare" in warning for warning in manifest(out)["warnings"])


def test_the_card_gives_lengths_and_flags_and_changes_with_the_rows(tmp_path):
    logs = [episode(str(n), "q", "7" * (30 * n - 1)) for n in range(1, 101)]
    card = (built(tmp_path, logs) / "README.md").read_text()
    assert "not redacted" in card and "Rows: 100 in `train`" in card
    assert "| tokens | 1500 | 2700 | 2970 | 3000 |" in card and "| tokens, estimated | 1550 |" in card
    assert "assistant_only_loss=True, max_length=3072" in card
    rebuilt = (built(tmp_path, [episode("1", "q", "8" * 29), *logs[1:]]) / "README.md").read_text()
    assert card.split("---\n")[1] != rebuilt.split("---\n")[1]

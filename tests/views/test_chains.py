"""Rows of single chains are made as columns. That must give what the makers of rows give."""

import random

import pyarrow.parquet as pq
import pytest
from random_episodes import random_episodes
from support import build, episode, manifest, run_here, view, write_jsonl

from tracemill.folder import parquet
from tracemill.views import chains, output, registry, shard_views

OPTIONS = [
    {},
    {"split": "train=0.6,test=0.4", "best_of_group": 2, "dedup": "exact"},
    {"train_incomplete": True, "advantage": "recorded", "token_budget": 3000},
    {"where": "nodes > 3", "drop_zero_advantage": True, "views": ["preference", "rl", "chat", "sft", "kto"]},
]


def stored(out):
    files = (file for part in ("data", "decisions") for file in sorted((out / part).rglob("*.parquet")))
    return [(file.relative_to(out), row) for file in files for row in pq.read_table(file).to_pylist()]


@pytest.mark.parametrize("seed", range(len(OPTIONS)))
def test_columns_agree_with_rows(tmp_path, monkeypatch, seed):
    source = write_jsonl(tmp_path / "traces.jsonl", random_episodes(random.Random(seed), 700))
    # So that row groups end within traces, and rows are written in the middle of a batch.
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 200_000)
    monkeypatch.setattr(output, "_BUFFER_BYTES", 30_000)
    monkeypatch.setattr(shard_views, "_FEWEST_MESSAGES", 1)
    made, sft = [], chains.sft
    monkeypatch.setitem(registry.CHAIN_MAKERS, "sft", lambda *given: (made.append(sft(*given)), made[-1])[1])
    quick = build(source, tmp_path / "quick", workers=1, **OPTIONS[seed])
    assert sum(len(table) for _, table in made) > len(view(quick, "sft")) / 3 > 20
    monkeypatch.setattr(shard_views, "_FEWEST_MESSAGES", 10**6)
    full = build(source, tmp_path / "full", workers=1, **OPTIONS[seed])
    for ours, theirs in zip(stored(quick), stored(full), strict=True):
        assert ours == theirs
    for key in ("views", "warnings"):
        assert manifest(quick)[key] == manifest(full)[key]


def test_a_hash_changes_with_any_part_of_a_row_and_with_nothing_else(tmp_path):
    logs = [episode(n, "question", "answer", task="t") for n in range(7)]
    nodes = [log["traces"][0]["nodes"] for log in logs]
    nodes[2][1]["logprobs"][3] = -0.25
    nodes[3][0]["token_ids"][0] += 1
    nodes[4][1]["message"]["content"] = "answes"
    nodes[5][0]["message"]["role"] = "system"
    logs[6]["traces"][0]["tools"] = [{"name": "search"}]
    out = build(write_jsonl(tmp_path / "traces.jsonl", logs), tmp_path / "out", workers=1)
    decisions = pq.read_table(out / "decisions").to_pylist()
    hashes = {name: [row["rows_hash"] for row in decisions if row["view"] == name] for name in ("sft", "rl")}
    assert [hashes["sft"].index(each) for each in hashes["sft"]] == [0, 0, 0, 0, 4, 5, 6]
    assert [hashes["rl"].index(each) for each in hashes["rl"]] == [0, 0, 2, 3, 0, 0, 0]


def test_kto_warns_before_it_repeats_long_histories(tmp_path):
    turns = [{"role": role, "content": f"{n} " * 150} for n in range(200) for role in ("user", "assistant")]
    source = write_jsonl(tmp_path / "chat.jsonl", [{"messages": turns, "reward": 1}])
    said = run_here("build-dataset", source, "-o", tmp_path / "out", "--view", "kto").stderr
    assert said.count("0.2 MB of messages become about 19 MB. --max-tokens bounds each row") == 1
    for options in ({"max_tokens": 2000}, {"where": "reward < 1"}):
        warnings = manifest(build(source, tmp_path / "out", views=["kto"], **options))["warnings"]
        assert not [warning for warning in warnings if "whole history" in warning]

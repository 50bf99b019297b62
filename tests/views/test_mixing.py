"""`--exclude`, `--max-per-task`, `--token-budget`, `--mix` and `--seed`."""

import json
from collections import Counter

import pytest
from conversations import built, chat, left_out, names, source_entry, trained
from support import build, episode, manifest, table, view, write_jsonl

import tracemill
from tracemill.errors import UsageError


def test_exclude_takes_lists_as_people_save_them(tmp_path):
    logs = [chat(f"q{n}", f"a{n}") for n in range(4)]
    a, b, c, _ = table(built(tmp_path, logs), "traces")
    lines = [
        "trace_id",
        f' "{a["trace_id"]}" ',
        "",
        "# bad",
        f"{b['content_id']}  # rude",
        json.dumps({"trace_id": c["trace_id"]}),
        "gone",
    ]
    (tmp_path / "drop.txt").write_text("\r\n".join(lines), encoding="utf-16")
    out = built(tmp_path, logs, exclude=tmp_path / "drop.txt")
    assert trained(out) == ["a3"] and left_out(out) == {"--exclude": 3}
    assert manifest(out)["warnings"] == ["1 of the 4 ids in --exclude match no trace: gone"]


def test_a_cap_keeps_the_best_of_what_other_filters_leave(tmp_path):
    logs = [episode(f"a{n}", "q", str(n), reward=n, task="a") for n in range(5)]
    logs += [episode(f"b{n}", "q", f"b{n}", reward=None, task="b") for n in range(20)]
    options = {"max_per_task": 2, "where": "reward IS NULL OR reward < 4"}
    kept = names(built(tmp_path, logs, **options))
    assert kept[:2] == ["a2", "a3"] and len(kept) == 4
    assert names(built(tmp_path, logs[::-1], **options)) == kept[::-1]
    assert names(built(tmp_path, logs, seed=1, **options))[2:] != kept[2:]


def test_a_budget_keeps_groups_and_pairs_whole(tmp_path):
    logs = [episode(f"{t}-{n}", f"q{t}", str(n) * 40, reward=n, task=f"t{t}") for t in range(20) for n in range(3)]
    out = built(tmp_path, logs, token_budget=130 * 2, views=["rl", "sft", "preference", "prompts"], part_mb=0.01)
    assert list(Counter(row["group_id"] for row in view(out, "rl")).values()) == [3, 3]
    for name in ("rl", "sft", "preference"):
        assert 230 < source_entry(out, name)["trained_tokens"] <= 260 and "--token-budget" in left_out(out, name)
    assert len(view(out, "prompts")) == 20 and tracemill.open(out).decisions.collect().height == 4 * 60


def test_a_budget_counts_what_the_edits_leave(tmp_path):
    logs = [chat(f"q{n}", "a" * 100, "more", "b" * 4000) for n in range(50)]
    out = built(tmp_path, logs, token_budget=500, max_tokens=200, overflow="cut")
    assert 470 < source_entry(out)["trained_tokens"] <= 500 and len(trained(out)) > 15


def test_mix(tmp_path):
    sources = [
        write_jsonl(tmp_path / name / "log.jsonl", [chat(f"q{n}", name * size) for n in range(count)]).parent
        for name, size, count in (("big", 100, 60), ("wee", 10, 50), ("odd", 10, 5))
    ]

    def mixed(**options):
        found = manifest(build(sources, tmp_path / "out", mix="big=0.75,wee=0.25", **options))
        return {name: entry["trained_tokens"] for name, entry in found["views"]["sft"]["sources"].items()}, found[
            "warnings"
        ]

    tokens, (unnamed,) = mixed()
    assert tokens["odd"] == 0 and 2.8 < tokens["big"] / tokens["wee"] <= 3 and "no share to odd" in unnamed
    assert "| sft | wee | 50 | 7" in (tmp_path / "out/summary.md").read_text()
    more, (short, _) = mixed(token_budget=4000)
    assert more["wee"] == tokens["wee"] and 2900 < more["big"] <= 3000 and "wee gives only" in short
    with pytest.raises(UsageError, match="Did you mean 'big'"):
        build(sources, tmp_path / "out", mix={"bug": 1})

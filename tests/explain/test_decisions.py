from collections import Counter

import polars as pl
import pytest
from builds import PART_MB, episodes, rebuild, write_log
from conversations import built, tangled
from support import FIXTURES, ROOT, SAMPLES, build, episode, manifest, view

import tracemill
from tracemill.options import VIEWS
from tracemill.release import release


def decisions(out, name="sft"):
    found = tracemill.open(out).decisions.filter(view=name).collect().to_dicts()
    return {row["trace_id"].removeprefix("trace-"): row for row in found}


def test_every_trace_has_one_decision_in_each_view_and_it_agrees_with_the_rows(tmp_path):
    views = [name for name in VIEWS if name != "sft-tokens"]
    options = {"views": views, "dedup": "exact", "split": "train=0.6,test=0.4", "max_tokens": 900, "workers": 1}
    out = build([SAMPLES, FIXTURES], tmp_path / "out", **options)
    dataset = tracemill.open(out)
    for name in views:
        found = dataset.decisions.filter(view=name).collect()
        assert sorted(found["trace_id"]) == sorted(dataset.traces.collect()["trace_id"])
        written = Counter(
            (row["trace_id"], split) for split in ("train", "test", "eval") for row in view(out, name, split)
        )
        assert {(t, s): n for t, s, n in found.select("trace_id", "split", "rows").iter_rows() if n} == written
        worse = {row["rejected_trace_id"] for row in view(out, name)} if name == "preference" else set()
        assert set(found.filter(pl.col("reason").is_null())["trace_id"]) == {t for t, _ in written} | worse
        assert manifest(out)["views"][name]["traces_left_out"] == Counter(found["reason"].drop_nulls())


def test_trained_tokens_leave_out_the_context(tmp_path):
    out = built(tmp_path, [episode("a", "q" * 4000, "a" * 400, "q" * 4000, "a" * 400)], views=["sft", "chat", "rl"])
    assert [decisions(out, name)["a"]["trained_tokens"] for name in ("sft", "chat", "rl")] == [202, 202, 800]


def test_a_kept_trace_lists_the_rows_that_it_lost(tmp_path):
    found = decisions(built(tmp_path, [tangled()], no_reasoning=True, max_tokens=400))["tangled"]
    assert (found["reason"], found["rows"], found["rows_left_out"]) == (None, 2, ["--max-tokens"])


def test_a_duplicate_names_the_copy_that_stayed(tmp_path):
    found = decisions(built(tmp_path, [episode("a", reward=0), episode("b", reward=1)], dedup="exact"))
    assert [(found[name]["reason"], found[name]["copy_of"]) for name in "ab"] == [("--dedup", "trace-b"), (None, None)]


@pytest.mark.parametrize(
    ("reply", "reason"), [("bad", None), ("good", "the best and worst rollouts give the same replies")]
)
def test_the_worse_side_of_a_pair_shares_its_fate_from_another_shard(tmp_path, reply, reason):
    logs = [
        episode("worse", "q", reply, reward=0, task="t"),
        *episodes(0, 100),
        episode("better", "q", "good", task="t"),
    ]
    found = decisions(built(tmp_path, logs, views=["preference"], part_mb=PART_MB), "preference")
    assert (found["worse"]["reason"], found["worse"]["paired_with"]) == (reason, "trace-better")
    assert (found["better"]["reason"], found["better"]["paired_with"]) == (reason, "trace-worse")


def test_new_view_options_give_new_decisions_and_parse_nothing(tmp_path):
    log, out = write_log(tmp_path / "logs/traces.jsonl"), tmp_path / "out"
    rebuild(log, out)
    assert rebuild(log, out, min_reward=1).work["read"]["ran"] == 0
    assert decisions(out)["0"]["reason"] == "--min-reward"


def test_a_release_holds_none(tmp_path):
    out = built(tmp_path, [episode("a"), episode("private", reward=0)], min_reward=1)
    release(out, tmp_path / "public", license="mit", key_file=tmp_path / "key", workers=1)
    assert not [path for path in (tmp_path / "public").rglob("*") if "decisions" in path.name]
    with pytest.raises(tracemill.TracemillError, match="is a release"):
        _ = tracemill.open(tmp_path / "public").decisions


def test_an_older_folder_asks_for_a_rebuild():
    with pytest.raises(tracemill.TracemillError, match="Rebuild it"):
        _ = tracemill.open(ROOT / "tests/stored/v1/built").decisions

"""verifiers itself reads the traces export."""

import json
import shutil

import numpy as np
import pytest
from support import FIXTURES, SAMPLES, build, needs_module, table


def load_with_verifiers(folder):
    vf = needs_module("verifiers.v1")
    from verifiers.v1.utils.trace_store import read_episodes

    return read_episodes(folder, vf.WireTrace)


@pytest.mark.parametrize("source", [SAMPLES, FIXTURES], ids=["samples", "fixtures"])
def test_every_format_loads_with_its_tokens_and_rewards(source, tmp_path):
    out = build(source, tmp_path / "out", exports=["traces"], views=["none"])
    episodes = load_with_verifiers(out / "exports")
    held_out = {row["episode_id"] for row in table(out, "traces") if row["held_out"]}
    if held_out:
        (tmp_path / "eval").mkdir()
        shutil.copy(out / "exports/traces-eval.jsonl", tmp_path / "eval/traces.jsonl")
        episodes = [*episodes, *load_with_verifiers(tmp_path / "eval")]
    stored = [row["episode_id"] for row in table(out, "episodes")]
    assert [episode.id for episode in episodes] == sorted(stored, key=held_out.__contains__)
    traces = {trace.id: trace for episode in episodes for trace in episode.traces}
    for row in table(out, "traces"):
        assert traces[row["trace_id"]].reward == pytest.approx(row["reward"] or 0)
    for message in table(out, "messages"):
        node = traces[message["trace_id"]].nodes[message["node"]]
        assert (node.parent, node.sampled) == (message["parent"], message["sampled"])
        assert node.token_ids.tolist() == (message["token_ids"] or [])
        if message["token_ids"]:
            np.testing.assert_array_equal(node.logprobs, np.float32(message["logprobs"] or []))
        assert node.routed_experts is None


@pytest.mark.parametrize("name", ["train", "eval"])
def test_current_episodes_come_back_whole(name, tmp_path):
    out = build(SAMPLES / "verifiers" / name, tmp_path / "out", exports=["traces"])
    ours, theirs = (load_with_verifiers(folder) for folder in (out / "exports", SAMPLES / "verifiers" / name))
    assert [json.dumps(e.to_record(), sort_keys=True) for e in ours] == [
        json.dumps(e.to_record(), sort_keys=True) for e in theirs
    ]


def test_the_export_builds_into_the_same_messages(tmp_path):
    out = build(SAMPLES / "verifiers/train", tmp_path / "out", exports=["traces"])
    again = build(shutil.copy(out / "exports/traces.jsonl", tmp_path), tmp_path / "again")
    assert table(again, "messages") == table(out, "messages")

import json
import signal

import pytest
from builds import start_build
from support import build, episode, manifest, needs_module, node, run_here, table, view, write_jsonl

import tracemill
from tracemill.errors import TracemillError
from tracemill.folder import shards
from tracemill.folder.trees import trees
from tracemill.options import Options
from tracemill.pipeline.build import run_build
from tracemill.pipeline.select.verdicts import Anchors


def chat(*turns):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]}


def trained(out):
    return [turn["content"] for row in view(out, "sft") for turn in row["completion"] if turn["role"] == "assistant"]


def judged(tmp_path, logs, *verdicts, **options):
    file = write_jsonl(tmp_path / "verdicts.jsonl", verdicts)
    return build(write_jsonl(tmp_path / "logs/a.jsonl", logs), tmp_path / "out", verdicts=file, workers=1, **options)


def bad(trace, number=None):
    return {"trace_id": f"trace-{trace}", "node": number, "verdict": "bad"}


def as_the_viewer_writes(out, row, number):
    tree = next(found := trees(shards.shards_in(tracemill.open(out).files)[0], rows=[row]))
    anchors = Anchors(tree)
    found.close()
    ids = {name: tree.trace[name] for name in ("trace_id", "content_id", "question_id")}
    return ids | {"node": number, "verdict": "bad", "anchor": anchors.replies.get(number, anchors.of_trace)}


def test_a_build_warns_if_it_passes_over_the_viewers_file(tmp_path, recwarn):
    logs = write_jsonl(tmp_path / "logs/a.jsonl", [episode("a"), episode("b")])
    file = write_jsonl(tmp_path / "out.verdicts.jsonl", [bad("a")])
    with pytest.warns(UserWarning, match=f"not applied.*--verdicts {file}"):
        tracemill.build(logs, tmp_path / "out", workers=1)
    tracemill.build(logs, tmp_path / "out", verdicts=file, workers=1)
    assert not [warning for warning in recwarn if "not applied" in str(warning.message)]


def test_a_bad_reply_leaves_every_loss_and_labels_kto(tmp_path):
    # So many that the others take the quick way.
    logs = [episode("a", "q", "poor", "more", "fine"), *(episode(n, f"q{n}", "other") for n in range(70))]
    verdicts = bad("a", 3), bad("a", 1), bad("a", 3) | {"verdict": "good"}, bad(0), bad(1), bad(1) | {"verdict": None}
    out = judged(tmp_path, logs, *verdicts, views=["sft", "chat", "rl", "kto"])
    own = {name: [row for row in view(out, name) if row["trace_id"] == "trace-a"] for name in ("chat", "rl", "kto")}
    assert sorted(trained(out)) == ["fine"] + ["other"] * 69
    assert own["chat"][0]["trained"] == [False, False, False, True]
    (row,) = own["rl"]
    assert bytes(token for token, in_loss in zip(row["input_ids"], row["loss_mask"], strict=True) if in_loss) == b"fine"
    assert [(row["node"], row["label"]) for row in own["kto"]] == [(1, False), (3, True)]
    for name in ("sft", "rl"):
        entry = manifest(out)["views"][name]
        assert entry["traces_left_out"] == {"--verdicts": 1}
        assert entry["sources"]["a.jsonl"]["tokens_lost"].keys() == {"--verdicts", "a reply was judged bad"}


def test_kto_labels_a_masked_reply_of_an_unscored_trace(tmp_path):
    broken = node("assistant", "", 0, message={"tool_calls": [{"id": "c", "name": "run", "arguments": "{"}]})
    logs = [episode("a", reward=None, nodes=[node("user", "q"), broken]), episode("b", reward=None)]
    out = judged(tmp_path, logs, bad("a", 1), views=["kto"])
    assert [(row["trace_id"], row["label"]) for row in view(out, "kto")] == [("trace-a", False)]


@pytest.mark.parametrize("number", [1, None])
def test_a_verdict_follows_its_text_and_lands_on_no_other(tmp_path, number):
    poor, rival, grown = chat("q", "poor"), chat("q", "fine"), chat("q", "poor", "again", "later")
    verdict = as_the_viewer_writes(judged(tmp_path, [poor, rival]), 0, number)
    file = write_jsonl(tmp_path / "verdicts.jsonl", [verdict])
    later = ["later"] if number else []
    cases = [
        ("logs", [rival, poor], []),
        ("logs", [grown, rival], later),
        ("moved", [rival, poor], []),
        ("moved", [rival, grown], later),
        ("logs", [rival], []),
    ]
    for at, (folder, logs, kept) in enumerate(cases):
        out = build(write_jsonl(tmp_path / folder / "a.jsonl", logs), tmp_path / f"out{at}", verdicts=file, workers=1)
        assert sorted(trained(out)) == ["fine", *kept]
        assert any("on these lines: 1" in warning for warning in manifest(out)["warnings"]) == (logs == [rival])


@pytest.mark.parametrize(
    ("verdict", "cause"),
    [
        (bad("a", 0), "node 0 is no reply of its trace, which has: 1"),
        (bad("a") | {"verdict": "meh"}, "'meh'"),
        ({"verdict": "bad"}, "trace_id"),
    ],
)
def test_a_wrong_line_is_named(tmp_path, verdict, cause):
    with pytest.raises(TracemillError, match=f"verdicts.jsonl, line 2: .*{cause}"):
        judged(tmp_path, [episode("a")], bad("a", 1), verdict)


def test_one_verdict_redoes_one_shard(tmp_path):
    logs = write_jsonl(tmp_path / "traces.jsonl", [episode(n, "q" * 300, "a") for n in range(4)])
    file = write_jsonl(tmp_path / "verdicts.jsonl", [bad(3, 1)])
    run_build([str(logs)], str(tmp_path / "out"), Options(part_mb=0.001, workers=1))
    done = run_build([str(logs)], str(tmp_path / "out"), Options(part_mb=0.001, workers=1, verdicts=str(file)))
    assert done.work["read"]["ran"] == 0 and done.work["views"] == {"ran": 1, "reused": 3}


def test_a_release_holds_nothing_of_a_bad_trace(tmp_path):
    needs_module("kingfisher_sdk")
    # It failed too, which is the reason that its decision gives.
    out = judged(tmp_path, [episode("a", ok=False), episode("b")], bad("a") | {"note": "my own words"})
    flags = "--license", "mit", "--key-file", tmp_path / "key", "--workers", 1, "--table", "traces"
    run_here("tracemill", "release", out, "-o", public := tmp_path / "public", *flags)
    assert len(table(public, "traces")) == 1
    assert not any(b"my own words" in file.read_bytes() for file in public.rglob("*") if file.is_file())


def test_watch_follows_the_logs_and_the_verdicts_and_outlives_a_fault(tmp_path):
    logs, file = write_jsonl(tmp_path / "logs/a.jsonl", [episode("a", "q", "one")]), tmp_path / "verdicts.jsonl"
    file.touch()
    with start_build([logs.parent, "-o", tmp_path / "out", "--watch", "--verdicts", file, "--workers", 1]) as watcher:

        def wait_for(words):
            assert any(words in line for line in watcher.stderr)

        try:
            wait_for("Wrote")
            with logs.open("a") as log:
                print(json.dumps(episode("b", "q", "two")), file=log)
            wait_for("2 records")
            file.write_text("broken\n")
            wait_for("verdicts.jsonl, line 1")
            write_jsonl(file, [bad("a")])
            wait_for("sft 1,")
            assert trained(tmp_path / "out") == ["two"]
        finally:
            watcher.send_signal(signal.SIGINT)

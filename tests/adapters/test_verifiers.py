"""verifiers and prime-rl logs."""

import json
import math
import random
from copy import deepcopy

import msgpack
import numpy as np
import pytest
from support import SAMPLES, TABLES_ONLY, build, digest, episode, manifest, node, table, view, write_jsonl

from tracemill.folder.verification import verify
from tracemill.reading.files import zstd


def encoded(array):
    return {"__nd__": True, "dtype": array.dtype.name, "shape": list(array.shape), "data": array.tobytes()}


def write_packed(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(map(msgpack.packb, records)))
    return path


def with_reply(**fields):
    record = episode("x", "q", "ab")
    record["traces"][0]["nodes"][1] |= fields
    return record


def test_random_arrays_reach_parquet_bit_for_bit(tmp_path):
    rng = np.random.default_rng(0)
    replies = []
    for _ in range(30):
        size = int(rng.integers(1, 50))
        counts = rng.integers(0, 4, size, np.int32)
        ids = rng.integers(-(2**31), 2**31, counts.sum(), np.int32)
        replies.append(
            {
                "token_ids": rng.integers(0, 2**31, size, np.int32),
                "mask": np.ones(size, bool),
                "logprobs": np.float32(rng.choice([-0.0, -np.inf, np.nan, -1e-40, -0.1], size)),
                "routed_experts": rng.integers(0, 256, (size, 3, 2)).astype(rng.choice(["uint8", "uint16", "int64"])),
                "top_logprobs": {"ids": ids, "logprobs": np.float32(rng.normal(size=len(ids))), "counts": counts},
                "from_a_later_version": rng.normal(size=(size, 2)).astype(np.float16),
            }
        )

    def packed(value):
        return {key: packed(item) for key, item in value.items()} if isinstance(value, dict) else encoded(value)

    records = [
        episode(n, nodes=[node("user", "q"), node("assistant", "a", 0) | packed(r)]) for n, r in enumerate(replies)
    ]
    log = write_packed(tmp_path / "logs/episodes.msgpack", records)
    out = build(log, tmp_path / "out", part_mb=0.01, workers=1, **TABLES_ONLY)
    stored = [message for message in table(out, "messages") if message["sampled"]]
    assert [trace["line"] for trace in table(out, "traces")] == list(range(1, 31))
    for got, want in zip(stored, replies, strict=True):
        assert got["token_ids"] == want["token_ids"].tolist()
        assert np.float32(got["logprobs"]).tobytes() == want["logprobs"].tobytes()
        assert got["top_logprobs"] == {key: array.tolist() for key, array in want["top_logprobs"].items()}
        assert {"__nd__": True, **got["routed_experts"]} == encoded(want["routed_experts"])
        (later,) = got["arrays"]
        assert (later["name"], later["data"]) == ("from_a_later_version", want["from_a_later_version"].tobytes())


def test_array_bytes_written_as_text_are_recovered(tmp_path):
    data = "é\0z".encode()
    routing = {"__nd__": True, "dtype": "uint8", "shape": [2, 1, 2], "data": data.decode()}
    log = write_jsonl(tmp_path / "traces.jsonl", [with_reply(routed_experts=routing)])
    out = build(log, tmp_path / "out", **TABLES_ONLY)
    assert table(out, "messages")[1]["routed_experts"]["data"] == data


def test_what_json_cannot_hold_is_kept(tmp_path):
    record = episode("x", info={"blob": b"\xff", 7: math.nan, "tensor": encoded(np.arange(3))})
    (trace,) = table(build(write_packed(tmp_path / "e.msgpack", [record]), tmp_path / "out"), "traces")
    assert json.loads(trace["extra"])["info"] == {"blob": None, "7": "NaN", "tensor": None}
    assert {a["name"]: a["data"] for a in trace["arrays"]} == {
        "info/blob": b"\xff",
        "info/tensor": np.arange(3).tobytes(),
    }


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"token_ids": [1, 2**31]}, "2147483648, which does not fit"),
        ({"token_ids": [1, 2**70]}, "does not fit"),
        ({"token_ids": [1, 2.5]}, "only integers"),
        ({"token_ids": [1, None]}, "only integers"),
        ({"token_ids": [[1], [2]]}, "only integers"),
        ({"mask": [0, 2]}, "does not fit in bool"),
        ({"logprobs": [-1e300, 0]}, "does not fit in float32"),
        ({"parent": 1}, "not an earlier node"),
        ({"parent": -1}, "not an earlier node"),
        ({"sampled": "yes"}, "`sampled`"),
        ({"message": {"role": "oracle"}}, "unknown role"),
        ({"message": {"role": "assistant", "content": 5}}, "`content`"),
        ({"routed_experts": {"__nd__": True, "dtype": "uint8", "shape": [2, 2, 2], "data": "abc"}}, "needs 8 bytes"),
        ({"routed_experts": {"__nd__": True, "dtype": "uint8", "shape": [2**40, 0, 1], "data": ""}}, "past the limit"),
        ({"routed_experts": {"__nd__": True, "dtype": "object", "shape": [1], "data": "12345678"}}, "unknown dtype"),
        ({"sampling_mask": {"ids": [1], "counts": [1, 1]}}, "adds up to 2"),
        ({"deep": json.loads("[" * 300 + "]" * 300)}, "nested more than 200"),
    ],
)
def test_values_that_cannot_be_right_are_rejected(fields, cause, tmp_path):
    log = write_jsonl(tmp_path / "traces.jsonl", [episode("good"), with_reply(**fields)])
    out = build(log, tmp_path / "out", **TABLES_ONLY)
    (reject,) = table(out, "rejects")
    assert reject["line"] == 2 and cause in reject["reason"]
    assert {message["trace_id"] for message in table(out, "messages")} == {"trace-good"}


def test_nan_and_lone_surrogates_are_read(tmp_path):
    record = with_reply(logprobs=[math.nan, None], message={"role": "assistant", "content": "cut \ud83d" + "." * 2000})
    out = build(write_jsonl(tmp_path / "traces.jsonl", [record]), tmp_path / "out")
    reply = table(out, "messages")[1]
    assert reply["content"].startswith("cut \ufffd") and np.isnan(reply["logprobs"]).all()
    assert manifest(out)["counts"]["lone_surrogates"] == 1


@pytest.mark.parametrize(
    ("rewards", "reward"),
    [
        ({"a": {"score": 1, "weight": 2}, "b": {"score": 0.5, "weight": -1}, "c": None}, 1.5),
        ({"a": 0.25, "b": 0.5}, 0.75),
        ({"a": {"score": 0.0, "weight": 1}}, 0.0),
        ({"a": None}, None),
        ({}, None),
        ({"a": {"score": math.nan, "weight": 1}, "b": 1.0}, None),
    ],
)
def test_reward_is_the_weighted_sum_or_null(rewards, reward, tmp_path):
    log = write_jsonl(tmp_path / "traces.jsonl", [episode("x", rewards=rewards)])
    out = build(log, tmp_path / "out", **TABLES_ONLY)
    assert table(out, "traces")[0]["reward"] == reward


def test_a_bare_trace_is_an_episode(tmp_path):
    trace = episode("x", errors=[{"type": "E", "message": "m"}], group_id="g", env_name="depot")["traces"][0]
    del trace["ok"], trace["calls"], trace["agent"]
    trace["nodes"][1] |= {"finish_reason": "length", "usage": {"prompt_tokens": 3, "cached_input_tokens": 4}}
    out = build(write_jsonl(tmp_path / "results.jsonl", [trace]), tmp_path / "out", **TABLES_ONLY)
    (stored,), (call,) = table(out, "traces"), table(out, "calls")
    assert (stored["ok"], stored["truncated"], stored["group_id"]) == (False, True, "g")
    assert (call["node"], call["input_tokens"], call["cached_tokens"], call["output_tokens"]) == (1, 7, 4, None)


@pytest.mark.parametrize("part_mb", [16, 0.001])
def test_a_trace_in_all_and_effective_is_stored_once_in_its_richest_form(part_mb, tmp_path):
    plain = [episode(n, task="t", timing={"agent": {"start": 1.0, "end": 3.0}}) for n in range(4)]
    plain[1]["traces"].append(episode("judge", agent={"name": "judge", "trainable": False})["traces"][0])
    trained = deepcopy(plain[1:3])
    for record in trained:
        del record["traces"][1:]
        record["traces"][0]["nodes"][1]["advantages"] = [0.5]
    write_jsonl(tmp_path / "run/rollouts/step_1/train/effective/traces.jsonl", trained)
    write_jsonl(tmp_path / "run/rollouts/step_2/train/all/traces.jsonl", plain)
    (tmp_path / "run/rollouts/step_1/rank_0.bin").write_bytes(msgpack.packb([[1, 2]]))
    out = build(tmp_path / "run", tmp_path / "out", part_mb=part_mb, workers=1, exports=["traces"])
    advantages = {m["trace_id"]: m["advantages"] for m in table(out, "messages") if m["sampled"]}
    assert advantages == {"trace-0": None, "trace-1": [0.5], "trace-2": [0.5], "trace-3": None, "trace-judge": None}
    rows = manifest(out)["tables"]
    assert (rows["runs"], rows["episodes"], rows["calls"], rows["timings"]) == (1, 4, 5, 4)
    assert "micro-batches" in manifest(out)["skipped_files"][0]["reason"]
    exported = [json.loads(line) for line in (out / "exports/traces.jsonl").open()]
    assert {e["id"]: len(e["traces"]) for e in exported} == {f"episode-{n}": 1 + (n == 1) for n in range(4)}
    assert verify(str(out)) == []


def test_a_stream_is_read_with_its_attempts_and_annotations(tmp_path):
    traces = tmp_path / "run/monitors/file/traces"
    retried = episode("first-try") | {"id": "episode-x"}
    write_jsonl(tmp_path / "run/monitors/file.attempt_1/traces/stream/00000.jsonl", [retried])
    closed = write_jsonl(traces / "stream/00000.jsonl", [episode("x", "q", "ab"), episode("y")])
    frames = b"".join(zstd.compress(line) for line in closed.read_bytes().splitlines(keepends=True))
    (traces / "stream/00000.jsonl.zst").write_bytes(frames)
    (traces / "stream/00000.jsonl.zst.tmp").write_bytes(frames[:20])
    write_jsonl(traces / "live/z.jsonl", [{"trace": "z", "open": {}}])
    notes = [
        {"info": {"advantage": 1.0, "ship": {"step": 3}}, "branches": [{"index": 0, "advantages": [0, 1.0, 1.0]}]},
        {"info": {"advantage": 2.0}, "branches": [{"index": 0, "entropies": {"bin": 0, "offset": 4, "count": 3}}]},
        {"trace_id": "trace-y", "branches": [{"index": 0, "advantages": [1.0]}]},
        {"trace_id": "unknown", "info": {}},
    ]
    write_jsonl(traces / "annotations/orch/00000.jsonl", [{"version": 1, "trace_id": "trace-x"} | n for n in notes])
    (traces / "annotations/orch/00000.bin").write_bytes(np.float32([9, 0, 0.25, 0.5]).tobytes())
    for _ in ("both copies of the chunk", "only the compressed one"):
        out = build(tmp_path / "run", tmp_path / "out", advantage="recorded")
        closed.unlink(missing_ok=True)
        x, y = table(out, "traces")
        assert (x["trace_id"], x["advantage"], y["advantage"]) == ("trace-x", 2.0, None)
        assert json.loads(x["extra"])["info"] == {"advantage": 2.0, "ship": {"step": 3}}
        reply = table(out, "messages")[1]
        assert reply["advantages"] == [1, 1] and reply["arrays"][0]["data"] == np.float32([0.25, 0.5]).tobytes()
        assert [row["advantages"] for row in view(out, "rl")] == [[0, 1, 1]]
        assert sum(manifest(out)["counts"]["skipped"].values()) == 2
        assert "do not fit their branch" in manifest(out)["warnings"][0]


def test_v0_results(tmp_path):
    out = build(SAMPLES / "verifiers/v0_results/results.jsonl", tmp_path / "out")
    logged = [json.loads(line) for line in (SAMPLES / "verifiers/v0_results/results.jsonl").open()]
    traces = table(out, "traces")
    assert [(t["reward"], t["ok"]) for t in traces] == [(row["reward"], not row["error"]) for row in logged]
    assert {t["model"] for t in traces} == {"mock/smol-chatml"} and len({t["group_id"] for t in traces}) == 3
    assert table(out, "messages")[2]["tool_calls"][0]["name"] == "count_bin"
    seconds = sum(row["wall_seconds"] for row in table(out, "timings") if row["trace_id"] == traces[0]["trace_id"])
    assert seconds == pytest.approx(logged[0]["timing"]["total"], abs=1e-4)


def test_v0_turns_merge_only_where_their_tokens_extend(tmp_path):
    said = [{"role": role, "content": str(n)} for n, role in enumerate(["user", "assistant"] * 3)]

    def turn(at, prompt_ids):
        tokens = {"prompt_ids": prompt_ids, "completion_ids": [at], "completion_logprobs": [-1.0]}
        return {"prompt": said[:at], "completion": [said[at]], "tokens": tokens}

    row = {"example_id": 0, "prompt": said[:1], "completion": said[1:], "reward": 1.0}
    row["trajectory"] = [turn(1, [0]), turn(3, [0, 1, 2]), turn(5, [0, 9, 2, 3, 4])]
    out = build(write_jsonl(tmp_path / "results.jsonl", [row]), tmp_path / "out")
    assert [(r["input_ids"], r["loss_mask"]) for r in view(out, "rl")] == [
        ([0, 1, 2, 3], [False, True, False, True]),
        ([0, 9, 2, 3, 4, 5], [False] * 5 + [True]),
    ]


def test_phases_add_up_to_no_more_than_the_rollout(tmp_path):
    out = build(SAMPLES / "verifiers/eval", tmp_path / "out", **TABLES_ONLY)
    for trace in table(out, "traces"):
        timing = json.loads(trace["extra"])["timing"]
        whole = max(span.get("end", 0) for span in timing.values() if isinstance(span, dict)) - timing["start"]
        spans = [row["wall_seconds"] for row in table(out, "timings") if row["trace_id"] == trace["trace_id"]]
        assert 0.9 * whole < sum(spans) <= whole


def test_a_file_cut_into_pieces_keeps_its_lines_and_its_bytes(tmp_path):
    rng = random.Random(0)
    lines = [json.dumps(episode(n, "q" * rng.randint(1, 1200), "a", task=f"t{n % 7}", reward=n)) for n in range(60)]
    lines[20:20] = ["", "{broken"]
    source = tmp_path / "logs/traces.jsonl"
    source.parent.mkdir()
    source.write_text("\n".join(lines))
    whole, cut = build(source, tmp_path / "whole"), build(source, tmp_path / "cut", part_mb=0.02, workers=1)
    assert len(list(cut.glob("tables/traces/*"))) > 20
    for name in ("runs", "traces", "messages", "rejects"):
        assert table(cut, name) == table(whole, name)
    assert table(cut, "rejects")[0]["line"] == 22 and view(cut, "rl") == view(whole, "rl")
    assert digest(build(source, tmp_path / "parallel", part_mb=0.02, workers=2)) == digest(cut)


def test_v0_turns_keep_their_masks_and_stop_reasons(tmp_path):
    marks = {"whole": {"finish_reason": "stop"}, "masked": {"weight": 0}, "cut": {"finish_reason": "content_filter"}}
    completions = ([{"role": "assistant", "content": text, **mark}] for text, mark in marks.items())
    rows = [{"example_id": 0, "prompt": "q", "completion": completion, "reward": 1.0} for completion in completions]
    out = build(write_jsonl(tmp_path / "results.jsonl", rows), tmp_path / "out")
    assert [trace["format"] for trace in table(out, "traces")] == ["verifiers"] * 3
    assert [row["completion"][0]["content"] for row in view(out, "sft")] == ["whole"]

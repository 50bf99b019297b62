import gzip
import json
import random
import shutil
import struct
import warnings
import zipfile
import zlib

import pytest
from support import FIXTURES, build, manifest, table, view, write_jsonl

from tracemill.reading import long_document as document
from tracemill.reading.files import SourceFile, zstd

LOGS = FIXTURES / "inspect"
HEADER = {"version": 2, "eval": {"run_id": "r", "created": "2026", "task": "quiz", "task_id": "t", "model": "m"}}
QUESTION = {"role": "user", "content": "q"}


def reply(text, **fields):
    return {"role": "assistant", "content": text, "source": "generate", **fields}


def model_event(text, context=(QUESTION,), choice=None, **fields):
    output = {"choices": [{"message": reply(text), "stop_reason": "stop", **(choice or {})}]}
    return {"event": "model", "model": "m", "input": list(context), "output": output, **fields}


def sample(*events, id=1, **fields):
    return {"id": id, "epoch": 1, "input": "q", "events": list(events or [model_event(f"a{id}")]), **fields}


def write_json(path, *samples, header=HEADER):
    return write_jsonl(path, [header | {"samples": list(samples)}])


def write_eval(path, *members):
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, value in (("_journal/start.json", HEADER), *members):
            archive.writestr(name, value if type(value) is bytes else json.dumps(value))
    return path


def member(value):
    return f"samples/{value['id']}_epoch_1.json", value


def trained(out):
    return [[turn["content"] for turn in row["completion"]] for row in view(out, "sft")]


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.json"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_one_run_in_both_forms_is_stored_once(log, tmp_path, out):
    samples = [sample(id=number) for number in (1, 2)]
    build([write_json(log, *samples), write_eval(tmp_path / "log.eval", *map(member, samples))], out)
    assert len(table(out, "runs")) == 1 and trained(out) == [["a1"], ["a2"]]


@pytest.mark.parametrize("name", ["capitals.eval", "capitals-chunked.eval"])
def test_agent_subagent_and_grader_each_have_a_trace(name, out):
    build(LOGS / name, out, views=["sft", "preference"], reward="includes")
    traces = [(t["agent"], t["trainable"], t["reward"], t["replies"], t["input_tokens"]) for t in table(out, "traces")]
    helpers = [("transfer_to_librarian", True, None, 3, 90), ("scorer", False, None, 1, 30)]
    assert traces == [("agent", True, 1, 2, 60), *helpers, ("agent", True, 0, 2, 60), *helpers]
    looked_up = "Lima. " + "It lies on the Pacific coast. " * 5
    assert trained(out)[2] == ["", "No entry for Perú.", "", looked_up, "The atlas says Lima."]
    (pair,) = view(out, "preference")
    answers = [pair[side][0]["tool_calls"][0]["function"]["arguments"]["answer"] for side in ("chosen", "rejected")]
    assert answers == ["Lima", "Cusco"]
    assert [tool["function"]["name"] for tool in pair["tools"]] == ["transfer_to_librarian", "submit"]


def test_an_archive_can_be_compressed_again(tmp_path, out):
    (tmp_path / "log.eval.gz").write_bytes(gzip.compress((LOGS / "capitals.eval").read_bytes()))
    assert len(table(build(tmp_path / "log.eval.gz", out), "episodes")) == 2


def test_scores_of_every_type_become_rewards(log, out):
    values = ["C", "P", "I", "N", "Yes", "0.25", True, 3, float("nan"), "prose", [0.5, 1], {"a": "C", "b": None}]
    samples = [sample(id=n, scores={"first": {"value": v}, "second": {"value": 9}}) for n, v in enumerate(values)]
    header = {"eval": HEADER["eval"] | {"scorers": [{"name": "pack/first"}, {"name": "second"}]}}
    write_json(log, *samples, sample(id="late", scores={"second": {"value": 9}}), header=header)
    traces = table(build(log, out), "traces")
    assert {trace["reward"] for trace in traces} == {None}
    first = [trace["reward"] for trace in table(build(log, out, reward="first"), "traces")]
    assert first == [1, 0.5, 0, 0, 1, 0.25, 1, 3, None, None, None, None, None]
    assert list(json.loads(traces[-2]["rewards"])) == ["first/a", "first/b", "second"]
    assert {trace["reward"] for trace in table(build(log, out, reward="second"), "traces")} == {9}


@pytest.mark.parametrize(
    "events",
    [
        [{"event": "step", "type": "scorer", "action": "begin"}, model_event("no")],
        [
            {"event": "span_begin", "id": "s", "type": "scorer"},
            {"event": "span_begin", "id": "t", "type": "tool", "parent_id": "s"},
            model_event("no", span_id="t"),
        ],
        [model_event("no", origin="scorer")],
        [model_event("no", origin="compaction")],
        [model_event("no", role="grader")],
        [model_event("no", role="user")],
        [model_event("no", model="critic")],
    ],
    ids=["scorer step", "scorer span", "origin", "compaction", "grader role", "simulated user", "other model"],
)
def test_only_the_policy_is_trained(events, log, out):
    build(write_json(log, sample(model_event("yes"), *events)), out)
    assert trained(out) == [["yes"]]
    assert [(trace["trainable"], trace["replies"]) for trace in table(out, "traces")] == [(True, 1), (False, 1)]


def test_an_old_log_nests_a_subagents_calls_in_its_tool_event(log, out):
    tool = {"event": "tool", "id": "c", "function": "research", "events": [model_event("inner")]}
    build(write_json(log, sample(model_event("outer"), tool, scores={"s": {"value": 1}})), out)
    assert [(trace["agent"], trace["reward"]) for trace in table(out, "traces")] == [("agent", 1), ("research", None)]


def test_text_that_the_model_did_not_write_is_not_sampled(log, out):
    unparsed = reply("", tool_calls=[{"id": "c", "function": "f", "arguments": {}, "parse_error": "bad JSON"}])
    events = [
        model_event("", error="rate limit"),
        model_event("prompt is too long", choice={"stop_reason": "model_length"}),
        model_event("", choice={"message": unparsed}),
        model_event("real", [QUESTION, reply("few-shot"), QUESTION]),
    ]
    build(write_json(log, sample(*events, messages=[QUESTION, reply("edited by the solver")])), out)
    assert [row["content"] for row in table(out, "messages") if row["sampled"]] == ["real"]
    assert [call["node"] is None for call in table(out, "calls")] == [True, True, True, False]


def test_each_context_is_a_branch_with_its_own_tools(log, out):
    first = model_event("one", tools=[{"name": "f", "parameters": {}}])
    build(write_json(log, sample(first, model_event("two", [{"role": "user", "content": "summary"}]))), out)
    rows = [(row["prompt"][0]["content"], bool(row["tools"])) for row in view(out, "sft")]
    assert rows == [("q", True), ("summary", False)]


def test_a_reply_keeps_reasoning_logprobs_and_usage_and_other_choices_are_not_trained(log, out):
    thought = {"type": "reasoning", "reasoning": "ciphertext", "summary": "gist", "redacted": True}
    logprobs = {"content": [{"token": "a", "logprob": -0.5}]}
    event = model_event([thought, {"type": "text", "text": "a"}], choice={"logprobs": logprobs})
    event["output"]["choices"].append({"message": reply("other")})
    event["output"]["usage"] = {"input_tokens": 1, "input_tokens_cache_read": 20, "input_tokens_cache_write": 300}
    (call,) = table(build(write_json(log, sample(event)), out), "calls")
    row = table(out, "messages")[call["node"]]
    assert (row["reasoning"], row["logprobs"], row["token_bytes"]) == ("gist", [-0.5], [b"a"])
    assert (call["input_tokens"], call["cached_tokens"], call["output_tokens"]) == (321, 20, None)
    assert trained(out) == [["a"]]


def test_a_sample_without_model_events_is_read_from_its_messages(log, out):
    messages = [QUESTION, reply("shown", source="input"), QUESTION, reply("real")]
    build(write_json(log, sample({"event": "from_the_future"}, messages=messages)), out)
    assert trained(out) == [["real"]]
    assert json.loads(table(out, "episodes")[0]["extra"])["event_counts"] == {"from_the_future": 1}


def test_limits_and_invalidation_are_kept(log, out):
    write_json(log, sample(limit={"type": "token", "limit": 5}), sample(id=2, invalidation={"author": "x"}))
    found = [(t["truncated"], t["stop_condition"], t["dropped"]) for t in table(build(log, out), "traces")]
    assert found == [(True, "token_limit", None), (False, "stop", "invalidated")]


def test_members_are_read_in_id_order_and_the_last_of_a_name_wins(tmp_path, out):
    members = [member(sample(id=10)), member(sample(model_event("old"), id=2)), member(sample(id=2)), ("new.bin", b"")]
    assert trained(build(write_eval(tmp_path / "log.eval", *members), out)) == [["a2"], ["a10"]]
    skipped = {"a later member of the archive replaces it": 1, "an unknown archive member": 1}
    assert manifest(out)["counts"]["skipped"] == skipped


@pytest.mark.parametrize(
    "bad, cause",
    [
        (sample(model_event("x", input_refs=[[0, 9]]), id=2), "beyond the 0 in `events_data`"),
        (sample(model_event("x" * 2**21), id=2), "larger than the record limit"),
        (sample(model_event(7), id=2), "must be text or a list"),
    ],
    ids=["references", "size", "type"],
)
@pytest.mark.parametrize("form", ["eval", "json"])
def test_one_bad_sample_is_one_reject(bad, cause, form, tmp_path, out):
    samples, path = [sample(id=1), bad, sample(id=3)], tmp_path / f"log.{form}"
    write_eval(path, *map(member, samples)) if form == "eval" else write_json(path, *samples)
    (reject,) = table(build(path, out, max_record_mb=1), "rejects")
    assert reject["line"] == 2 and reject["reason"].startswith("sample") and cause in reject["reason"]
    assert trained(out) == [["a1"], ["a3"]]


@pytest.mark.parametrize("honest", [True, False])
def test_a_zstandard_member_may_hold_several_frames_but_no_more_than_it_declares(honest, tmp_path, out):
    text = json.dumps(sample(id=2)).encode()
    path = write_eval(tmp_path / "log.eval", member(sample(id=1)))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("samples/2_epoch_1.json", zstd.compress(text[:20]) + zstd.compress(text[20:]))
    data = bytearray(path.read_bytes())
    entry = data.rindex(b"PK\x01\x02")
    struct.pack_into("<H", data, entry + 10, 93)
    struct.pack_into("<I", data, entry + 16, zlib.crc32(text))
    struct.pack_into("<I", data, entry + 24, len(text) if honest else 30)
    path.write_bytes(data)
    assert trained(build(path, out)) == [["a1"], ["a2"]][: 1 + honest]
    assert [len(row["raw"]) for row in table(out, "rejects")] == ([] if honest else [30])


def test_a_cut_off_log_keeps_what_can_be_read(tmp_path, out):
    cut = write_json(tmp_path / "logs/a.json", sample(id=1), sample(id=2))
    for path in (cut, write_eval(tmp_path / "logs/b.eval", member(sample(id=3)))):
        path.write_bytes(path.read_bytes()[:-30])
    assert trained(build(tmp_path / "logs", out)) == [["a1"]]
    assert ["cut off" in row["reason"] for row in table(out, "rejects")] == [True, True]


def test_a_damaged_archive_never_ends_the_build(tmp_path, out):
    rng, logs = random.Random(0), shutil.copytree(LOGS, tmp_path / "logs")
    whole = (LOGS / "capitals.eval").read_bytes()
    for copy in range(60):
        data = bytearray(whole)
        for _ in range(8):
            data[rng.randrange(-600 if copy % 2 else 60 - len(data), 0)] = rng.randrange(256)
        (logs / f"{copy}.eval").write_bytes(data)
    assert len(table(build(logs, out), "rejects")) > 30


def test_samples_are_cut_out_exactly_wherever_a_block_ends(log, monkeypatch):
    rng = random.Random(0)
    for _ in range(200):
        monkeypatch.setattr(document, "BLOCK", rng.randint(1, 40))
        texts = ["".join(rng.choices('\\"[]{},é', k=rng.choice([0, 5, 30, 900]))) for _ in range(rng.randrange(5))]
        samples = [{"samples": [{"text": text}]} for text in texts]
        whole = {"eval": {"samples": [1]}, "samples": samples, "reductions": [{}]}
        log.write_text(json.dumps(whole, indent=rng.choice([None, 1])))
        file = SourceFile(log.name, str(log), log.stat().st_size, "")
        header, *found, end = (value for _, (_, value, _) in document.entries(file, 400, "samples"))
        assert header == {"eval": {"samples": [1]}, "samples": []} and end == {"samples": [], "reductions": [{}]}
        assert found == [each if len(text) < 400 else None for each, text in zip(samples, texts, strict=False)]


def test_look_alikes_are_not_recognised(tmp_path, out):
    write_json(tmp_path / "logs/real.json", sample())
    write_jsonl(tmp_path / "logs/listing.json", [{"real.json": HEADER}])
    write_jsonl(tmp_path / "logs/config.json", [{"version": 2, "status": "ok", "eval": {"steps": 5}, "samples": [{}]}])
    with zipfile.ZipFile(tmp_path / "logs/other.eval", "w") as archive:
        archive.writestr("samples/1_epoch_1.json", "{}")
    unrecognised = manifest(build(tmp_path / "logs", out))["unrecognised"]
    assert unrecognised == ["logs/config.json", "logs/listing.json", "logs/other.eval"]


BIG = "attachment://big"
OFTEN = {
    "messages": {"events": [model_event("a", [{"role": "user", "content": BIG}] * 20)]},
    "parts": {"events": [model_event("a", [{"role": "user", "content": [{"type": "text", "text": BIG}] * 20}])]},
    "replies": {"events": [model_event(BIG)] * 20},
    "ranges": {
        "events": [model_event("a", [], input_refs=[[0, 1]] * 20)],
        "events_data": {"messages": [{"role": "user", "content": BIG}]},
    },
    "metadata": {"metadata": {"copies": [BIG] * 20}},
}


@pytest.mark.parametrize("place", OFTEN)
def test_expanded_attachments_count_against_the_record_limit(log, out, place):
    write_json(log, sample(attachments={"big": "x" * 100_000}) | OFTEN[place], sample(id=2))
    build(log, out, max_record_mb=1)
    [reject] = table(out, "rejects")
    assert reject["reason"].startswith("sample 1: with its attachments") and "--max-record-mb" in reject["reason"]
    assert trained(out) == [["a2"]]


def test_an_attachment_in_a_history_that_calls_share_counts_once(log, out):
    said = [{"role": "user", "content": BIG}]
    for turn in range(20):
        said += [reply(f"a{turn}"), QUESTION]
    events = [model_event(said[at]["content"], said[:at]) for at in range(1, len(said), 2)]
    build(write_json(log, sample(*events, attachments={"big": "x" * 100_000})), out, max_record_mb=1)
    assert len(table(out, "messages")) == 40


def test_pooled_contexts_give_the_trees_of_contexts_written_out(tmp_path):
    rng, pooled, plain = random.Random(5), [], []
    pool = [reply(f"a{n % 4}") if n % 2 else {"role": "user", "content": f"q{n % 3}"} for n in range(8)]
    for number in range(40):
        by_range, written = [], []
        for _ in range(12):
            ranges = [[start, rng.randint(start, 8)] for start in (0, 4, rng.randrange(8))[: rng.randint(1, 3)]]
            text, tools = f"a{rng.randrange(4)}", [{"name": "t"}] * (rng.random() < 0.2)
            written.append(model_event(text, [each for start, end in ranges for each in pool[start:end]], tools=tools))
            by_range.append(rng.choice([written[-1], *[model_event(text, [], input_refs=ranges, tools=tools)] * 4]))
        pooled.append(sample(*by_range, id=number, events_data={"messages": pool}))
        plain.append(sample(*written, id=number))
    for name, samples in (("pooled", pooled), ("plain", plain)):
        build(write_json(tmp_path / name / "log.json", *samples), tmp_path / f"{name}-out")
    assert table(tmp_path / "pooled-out", "messages") == table(tmp_path / "plain-out", "messages") != []

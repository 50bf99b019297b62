"""Trajectory datasets, Bedrock's, Gemini's and Alpaca's shapes, and whatever `--map` points to."""

import json
import random
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import FIXTURES, build, manifest, table, view, write_jsonl

from tracemill import TracemillError
from tracemill.adapters.transcripts.field_map import take_mapped, value_at

TURNS = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}]
SCHEMA = {"type": "object", "properties": {"type": {"type": "string"}}}


@pytest.fixture
def built(tmp_path):
    def built(*records, **options):
        return build(write_jsonl(tmp_path / "rows.jsonl", records), tmp_path / "out", **options)

    return built


def conversation(out):
    return [(row["role"], row["content"], row["sampled"]) for row in table(out, "messages")]


def test_a_trajectory_dataset_in_parquet_shards(tmp_path):
    def turn(role, text=None, mask=False, system_prompt=None):
        return {"role": role, "text": text, "mask": mask, "system_prompt": system_prompt}

    turns = [turn("system", system_prompt="Fix bugs."), turn("user", "Bug."), turn("ai", "Shown."), turn("user", "Go.")]
    turns += [turn("ai", "ls", True), turn("user", "a.py"), turn("ai", "Exit due to cost limit", True)]
    (tmp_path / "data").mkdir()
    for shard, target in enumerate((True, False)):
        row = {"instance_id": "a__b-1", "model_name": "m", "target": target, "exit_status": "exit_cost"}
        pq.write_table(pa.Table.from_pylist([row | {"trajectory": turns}]), tmp_path / f"data/{shard}.parquet")
    out = build(tmp_path / "data", tmp_path / "out")
    found = conversation(out)[:7]
    assert found[0] == ("system", "Fix bugs.", False) and [text for _, text, sampled in found if sampled] == ["ls"]
    first, second = table(out, "traces")
    assert (first["reward"], second["reward"], first["task_key"], first["model"]) == (1, 0, "a__b-1", "m")
    assert first["group_id"] == second["group_id"] and first["truncated"]


@pytest.mark.parametrize(
    ("fields", "reward"),
    [
        ({"resolved": True}, 1),
        ({"resolved": 0}, 0),
        ({"resolved": -1}, None),
        ({"resolved": True, "reward": 0.5}, 0.5),
        ({"instance_id": "a", "verified": False}, 0),
        ({"verified": True}, None),
        ({"instance_id": "a", "target": 4}, None),
        ({"target": True}, None),
    ],
)
def test_which_verdicts_are_rewards(built, fields, reward):
    assert table(built({"messages": TURNS, **fields}), "traces")[0]["reward"] == reward


def test_bedrock_converse(built):
    use = {"toolUse": {"toolUseId": "c1", "name": "add", "input": {"type": "int"}}}
    thought = {"reasoningContent": {"reasoningText": {"text": "Add.", "signature": "s"}}}
    result = {"toolResult": {"toolUseId": "c1", "content": [{"json": {"sum": 4}}], "status": "error"}}
    out = built(
        {
            "system": [{"text": "Be exact."}, {"cachePoint": {"type": "default"}}],
            "toolConfig": {"tools": [{"toolSpec": {"name": "add", "inputSchema": {"json": SCHEMA}}}]},
            "messages": [
                {"role": "user", "content": [{"text": "2+2?", "toolUse": None}]},
                {"role": "assistant", "content": [thought, use]},
                {"role": "user", "content": [result]},
                {"role": "assistant", "content": [{"text": "4"}]},
            ],
        }
    )
    check_tool_use(out)


@pytest.mark.parametrize("snake", [False, True])
def test_gemini_contents(built, snake):
    declaration = {"name": "add", "parameters": {"type": "OBJECT", "properties": {"type": {"type": "STRING"}}}}
    call = {"functionCall": {"name": "add", "args": {"type": "int"}}, "thoughtSignature": "s", "text": None}
    text = json.dumps(
        {
            "systemInstruction": {"parts": [{"text": "Be exact."}]},
            "tools": [{"functionDeclarations": [declaration]}],
            "contents": [
                {"parts": [{"text": "2+2?"}]},
                {"role": "model", "parts": [{"text": "Add.", "thought": True}, call]},
                {"role": "model", "parts": [{"functionResponse": {"name": "add", "response": {"sum": 4}}}]},
                {"role": "model", "parts": [{"text": "4"}]},
            ],
        }
    )
    for word in ("Instruction", "Declarations", "Call", "Response", "Signature") if snake else ():
        text = text.replace(word, f"_{word.lower()}")
    check_tool_use(built(json.loads(text)))


def check_tool_use(out):
    (row,) = view(out, "sft")
    assert row["prompt"] == [{"role": "system", "content": "Be exact."}, TURNS[0]]
    call, result, answer = row["completion"]
    assert call["tool_calls"][0]["function"] == {"name": "add", "arguments": {"type": "int"}}
    assert (call["reasoning_content"], result["role"], result["content"]) == ("Add.", "tool", '{"sum":4}')
    assert answer == TURNS[1] and row["tools"][0]["function"]["parameters"] == SCHEMA


def test_a_part_that_is_not_understood_is_not_trained(built):
    contents = [{"parts": [{"text": "Plot."}]}, {"role": "model", "parts": [{"executableCode": {}}, {"text": "Done."}]}]
    out = built({"contents": contents})
    assert view(out, "sft") == [] and any("executableCode" in warning for warning in manifest(out)["warnings"])


def test_alpaca(built):
    out = built(
        {"instruction": "Add.", "input": "2+2", "output": 4, "system": "Be exact.", "history": [["Hi.", "Hello."]]},
        {"instruction": "Greet.", "input": "", "chosen": "Hello.", "rejected": "No."},
    )
    assert conversation(out) == [
        *[("system", "Be exact.", False), ("user", "Hi.", False), ("assistant", "Hello.", True)],
        *[("user", "Add.\n2+2", False), ("assistant", "4", True)],
        *[
            ("user", "Greet.", False),
            ("assistant", "Hello.", True),
            ("user", "Greet.", False),
            ("assistant", "No.", True),
        ],
    ]


def test_every_mapped_field(built):
    def record(points):
        meta = {"id": points, "task": "t", "group": "g", "step": "3", "tools": [{"name": "add"}]}
        said = {"q": "2+2?", "out": [{"text": 4}], "setup": "Be exact.", "messages": "unrelated"}
        return said | {"meta": meta, "result.points": points, "reward": 9}

    fields = {"prompt": "q", "completion": "out.-1.text", "system": "setup", "reward": "result.points"}
    fields |= {name: f"meta.{name}" for name in ("id", "task", "group", "step", "tools")}
    out = built(record(1), record(None), record("high"), {"q": "Only this."}, map=fields)
    assert conversation(out)[:3] == [("system", "Be exact.", False), ("user", "2+2?", False), ("assistant", "4", True)]
    first, second = table(out, "traces")
    assert [first[key] for key in ("reward", "logged_id", "task_key", "step")] == [1, "1", "t", 3]
    assert second["reward"] is None and first["group_id"] == second["group_id"]
    assert json.loads(first["tools"]) == [{"name": "add"}] and "q" not in json.loads(first["extra"])
    bad_reward, no_reply = (reject["reason"] for reject in table(out, "rejects"))
    assert "`result.points`" in bad_reward and "`out.-1.text`" in no_reply


def test_a_map_takes_the_files_that_it_fits_and_leaves_the_others(tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "p", "completion": "c", "reward": 0, "log": TURNS}])
    sources = [rows, FIXTURES / "call-log/openai.jsonl", FIXTURES / "hermes"]
    out = build(sources, tmp_path / "out", map="messages=log, reward=output_tokens")
    rewards = {(trace["format"], trace["reward"]) for trace in table(out, "traces") if trace["format"] != "call-log"}
    assert rewards == {("chat", None), ("hermes", 30)} and ("assistant", "4", True) in conversation(out)
    assert {file["format"] for file in manifest(out)["inputs"]} == {"chat", "hermes", "call-log"}


def test_a_changed_map_is_read_again_and_a_misspelt_path_is_named(built):
    record = {"messages": TURNS, "result": '{"points": 2}'}
    first = table(built(record, map="reward=result.points"), "traces")[0]
    out = built(record, map="reward=result.pionts")
    (second,) = table(out, "traces")
    assert (first["reward"], second["reward"], first["trace_id"]) == (2, None, second["trace_id"])
    assert any("reward=result.pionts" in warning for warning in manifest(out)["warnings"])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("messages", "FIELD=PATH"),
        ("mesages=a", "Did you mean 'messages'"),
        ("reward=a,reward=b", "twice"),
        ("reward=", "needs a path"),
        ("prompt=a", "both prompt and completion"),
        ("messages=a,prompt=b,completion=c", "both prompt and completion"),
    ],
)
def test_a_map_that_cannot_be_meant(built, given, cause):
    with pytest.raises(TracemillError, match=cause):
        built({"messages": TURNS}, map=given)


@pytest.mark.parametrize(
    ("record", "suggested"),
    [
        ({"log": {"turns": TURNS}, "result": {"points": 1}}, "messages=log.turns,reward=result.points"),
        ({"question": "2+2?", "model_response": "4", "answer": "5"}, "prompt=question,completion=model_response"),
        ({"my chat": TURNS[:1], "outputs": [{"reply": "4"}]}, "prompt=my chat,completion=outputs.0.reply"),
    ],
)
def test_the_suggested_map_reads_the_file(built, record, suggested):
    with pytest.raises(TracemillError, match=f"rows.jsonl has the keys '?{next(iter(record))}") as raised:
        built(record)
    assert shlex.split(str(raised.value).splitlines()[-1].partition("--map")[2]) == [suggested]
    assert view(built(record, map=suggested), "sft")[0]["completion"] == TURNS[1:]


def test_keys_are_shown_even_if_nothing_looks_like_a_conversation(built):
    with pytest.raises(TracemillError, match=r"has the keys loss, '\\x1b'\. If it holds conversations"):
        built({"loss": 0.5, "\x1b": 1})


def test_any_path_finds_its_value_and_leaves_the_record_as_it_was():
    rng = random.Random(0)
    for _ in range(200):
        value, steps = "found", []
        for key in rng.choices(["a", "b.c", "0", 0, -1], k=rng.randrange(5)):
            value = {key: value, "other": 1} if type(key) is str else [value]
            value, steps = json.dumps(value) if rng.random() < 0.2 else value, [str(key), *steps]
        record, path = {"top": value}, ".".join(["top", *steps])
        before = json.dumps(record)
        assert take_mapped(dict(record), {"prompt": path}) == {"prompt": "found"} and json.dumps(record) == before
        assert value_at(record, f"{path}.further") is None

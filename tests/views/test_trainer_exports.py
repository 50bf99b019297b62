import json
import re
import subprocess
import warnings

import pyarrow.parquet as pq
import pytest
from conversations import TOOLS, answering, built, calling, conversation, tangled, texts, thinking
from support import (
    FIXTURES,
    ROOT,
    SAMPLES,
    SCRIPTS,
    build,
    episode,
    jsonl,
    manifest,
    needs_module,
    run_here,
    view,
    write_jsonl,
)

import tracemill
from tracemill.options import EXPORTS, TEXT_VIEWS

UNDECLARED = {"id": "u", "name": "other", "arguments": "{}"}


def parallel_calls():
    turns = [("system", "s"), ("user", "q"), ("assistant", "", calling({"q": "é"}, {"p": 0.7}))]
    turns += [("tool", "one", answering(0)), ("tool", "two", answering(1)), ("assistant", "a")]
    return conversation("parallel", *turns, tools=TOOLS)


def test_each_text_view_exports_its_rows_by_split(tmp_path):
    out = build(SAMPLES, tmp_path / "out", exports=TEXT_VIEWS, split="train=0.5,test=0.5")
    for name in TEXT_VIEWS:
        assert view(out, name)
        for file, split in ((name, "train"), (f"{name}-test", "test")):
            rows = [row | {"tools": row["tools"] or []} if name == "prompts" else row for row in view(out, name, split)]
            assert jsonl(out / f"exports/{file}.jsonl") == rows


def test_openai_has_string_arguments_and_weighs_each_reply_once(tmp_path):
    orphan = conversation("orphan", ("user", "q"), ("tool", "r"), ("assistant", "a"))
    out = built(tmp_path, [tangled(), episode("plain", "q", "REPLY9"), orphan], exports="openai", train_incomplete=True)
    lines = jsonl(out / "exports/openai.jsonl")
    messages = [message for line in lines for message in line["messages"]]
    assert texts(m for m in messages if m.get("weight")) == [f"REPLY{n}" for n in (1, 4, 6, 7, 8, 9)]
    assert all(("weight" in m) == (m["role"] == "assistant") and "reasoning_content" not in m for m in messages)
    assert lines[0]["messages"][4]["tool_calls"][0]["function"]["arguments"] == '{"q": "REPLY2", "p": 0.7}'
    assert (
        len(lines) == 3
        and lines[0]["tools"] == [{"type": "function", "function": TOOLS[0]}]
        and list(lines[-1]) == ["messages"]
    )
    assert manifest(out)["exports"]["exports/openai.jsonl"]["rows_left_out"] == {"a tool result answers no call": 1}


def test_openai_makes_up_call_ids_that_were_not_logged(tmp_path):
    log = parallel_calls()
    for message in (node["message"] for node in log["traces"][0]["nodes"]):
        message.pop("tool_call_id", None)
        for call in message.get("tool_calls", ()):
            del call["id"]
    (line,) = jsonl(built(tmp_path, [log], exports="openai") / "exports/openai.jsonl")
    ids = [call["id"] for call in line["messages"][2]["tool_calls"]]
    assert len(set(ids)) == 2 and [message["tool_call_id"] for message in line["messages"][3:5]] == ids


def test_sharegpt_alternates_and_leaves_out_what_it_would_train_wrongly(tmp_path):
    out = built(tmp_path, [parallel_calls(), tangled()], exports="sharegpt")
    (line,) = jsonl(out / "exports/sharegpt.jsonl")
    calls = '[{"name": "search", "arguments": {"q": "é"}}, {"name": "search", "arguments": {"p": 0.7}}]'
    turns = [("human", "q"), ("function_call", calls), ("observation", "one\ntwo"), ("gpt", "a")]
    assert [(turn["from"], turn["value"]) for turn in line["conversations"]] == turns
    assert (line["system"], json.loads(line["tools"])) == ("s", TOOLS)
    assert "leaves out 2 rows: the trainer trains every assistant turn" in manifest(out)["warnings"][0]
    assert "use --export llamafactory" in manifest(out)["warnings"][-1]
    assert json.loads((out / "exports/dataset_info.json").read_text())["sharegpt"]["file_name"] == "sharegpt.jsonl"


def test_sharegpt_keeps_text_and_reasoning_beside_a_call(tmp_path):
    wordy = conversation(
        "wordy", ("user", "q"), ("assistant", "Look.", calling({"q": "<tool_call>"}, reasoning_content="Hm."))
    )
    out = built(tmp_path, [wordy], exports="sharegpt")
    call = r'{"name": "search", "arguments": {"q": "\u003ctool_call>"}}'
    (line,) = jsonl(out / "exports/sharegpt.jsonl")
    assert line["conversations"][1]["value"] == f"<think>\nHm.\n</think>\n\nLook.\n<tool_call>{call}</tool_call>"
    assert not manifest(out)["exports"]["exports/sharegpt.jsonl"]["rows_shortened"]


@pytest.mark.parametrize(
    ("name", "later", "cause"),
    [
        *((name, [("user", "LOST")], "`user` comes after one from `tool`") for name in ("sharegpt", "swift")),
        *((name, [("system", "LOST")], "`system` comes after") for name in ("sharegpt", "swift")),
        *(
            (name, [("assistant", "LOST", calling('{"q": '))], "JSON object")
            for name in ("sharegpt", "swift", "openai")
        ),
        ("sharegpt", [("tool", "LOST <image>")], "holds <image>"),
        ("sharegpt", [("assistant", "LOST <tool_call>", calling({}))], "holds <tool_call>"),
        ("openai", [("tool", "LOST", answering(7))], "answers no call"),
        (
            "openai",
            [("user", "", {"message": {"content": [{"type": "document", "source": "LOST"}]}})],
            "types do not allow",
        ),
        ("openai", [("assistant", "LOST", {"message": {"tool_calls": [UNDECLARED]}})], "not declared"),
    ],
)
def test_a_row_ends_before_what_its_format_cannot_hold_and_is_counted(tmp_path, name, later, cause):
    turns = [
        ("user", "q"),
        ("assistant", "KEPT", calling({})),
        ("tool", "r", answering()),
        *later,
        ("assistant", "LOST"),
    ]
    options = {"mask": "none", "tools": "none", "train_incomplete": True}
    out = built(tmp_path, [conversation("x", *turns, tools=TOOLS)], exports=name, **options)
    text = (out / f"exports/{name}.jsonl").read_text()
    ((reason, count),) = manifest(out)["exports"][f"exports/{name}.jsonl"]["rows_shortened"].items()
    assert "KEPT" in text and "LOST" not in text and cause in reason and count == 1


def test_openai_holds_only_what_its_types_allow(tmp_path):
    types, pydantic = needs_module("openai.types.chat"), needs_module("pydantic")
    out = build([FIXTURES, SAMPLES], tmp_path / "out", exports="openai", workers=1)
    lines = jsonl(out / "exports/openai.jsonl")
    adapters = map(pydantic.TypeAdapter, (types.ChatCompletionMessageParam, types.ChatCompletionFunctionToolParam))
    message_type, tool_type = adapters
    for line in lines:
        declared = {tool_type.validate_python(tool)["function"]["name"] for tool in line.get("tools", ())}
        for message in line["messages"]:
            message.pop("weight", None)
            # Keys that the types lack would be dropped. Lists are checked as they are walked.
            checked = message_type.validate_python(message)
            assert {k: v if type(v) is str else list(v) for k, v in checked.items()} == message
            for function in (call["function"] for call in message.get("tool_calls", ())):
                assert function["name"] in declared and type(json.loads(function["arguments"])) is dict
    assert len(lines) > 50


def test_swift_marks_text_and_calls_and_puts_results_in_the_order_of_their_calls(tmp_path):
    turns = [("user", "q"), ("assistant", "", calling({"n": 0}, {"n": 1}) | {"sampled": False})]
    turns += [("tool", "one", answering(1)), ("tool", "zero", answering(0)), ("assistant", "a", thinking("hm"))]
    (line,) = jsonl(built(tmp_path, [conversation("x", *turns)], exports="swift") / "exports/swift.jsonl")
    calls = [("tool_call", f'{{"name": "search", "arguments": {{"n": {n}}}}}', False) for n in (0, 1)]
    reply = "assistant", "<think>\nhm\n</think>\n\na", True
    assert [tuple(m.values()) for m in line["messages"]] == [
        ("user", "q"),
        *calls,
        ("tool", "zero"),
        ("tool", "one"),
        reply,
    ]


def test_verl_sft_takes_the_rows_that_one_struct_gives_back_unchanged(tmp_path):
    def call(name, *arguments):
        turns = [
            turn for each in arguments for turn in (("assistant", name, calling(each)), ("tool", "r", answering()))
        ]
        return conversation(name, ("user", "q"), *turns)

    logs = [call("mixed", {"q": "a"}, {"n": 1}), call("rare", {"n": 1.5}), call("one", {"n": 1}), call("two", {"n": 2})]
    out = built(tmp_path, [*logs, call("empty", {}), episode("plain"), tangled()], exports="verl-sft")
    replies = [row["messages"][1] for row in pq.read_table(out / "exports/verl-sft.parquet").to_pylist()]
    assert texts(replies) == ["one", "two", "a"]
    assert [str(reply["tool_calls"][0]["function"]["arguments"]) for reply in replies[:2]] == ["{'n': 1}", "{'n': 2}"]
    assert list(manifest(out)["exports"]["exports/verl-sft.parquet"]["rows_left_out"].values()) == [3, 2]


@pytest.mark.parametrize(
    ("task", "answer"),
    [
        ({"answer": 0, "solution": "Because."}, "0"),
        ({"target": ["Lima"]}, "Lima"),
        ({"target": ["a", "é"]}, '["a", "é"]'),
        ({"answer": "", "reward_model": {"ground_truth": "4"}}, "4"),
        ({"prompt": "q"}, None),
    ],
)
def test_the_answer_is_found_under_its_usual_names(tmp_path, task, answer):
    (log := episode("x"))["traces"][0]["task"]["data"] = task
    out = built(tmp_path, [log], exports="verl")
    (row,) = pq.read_table(out / "exports/verl.parquet").to_pylist()
    assert view(out, "prompts")[0]["answer"] == row["reward_model"]["ground_truth"] == answer


def test_a_parquet_export_can_be_written_later_to_a_pipe(tmp_path):
    out = built(tmp_path, [episode("x")], exports="verl")
    piped = subprocess.run([SCRIPTS / "tracemill", "export", out, "verl", "-o", "-"], capture_output=True, check=True)
    assert piped.stdout == (out / "exports/verl.parquet").read_bytes()


def test_the_card_gives_the_lines_for_what_was_built(tmp_path):
    card = (built(tmp_path, [episode("x")], exports=["swift", "openai"]) / "README.md").read_text()
    assert "--dataset FOLDER/exports/swift.jsonl --max_length 1024" in card and "message_field_training: weight" in card
    assert "`datasets` 4.7" in card and "prime-rl" in card and "LLaMA-Factory" not in card


def test_the_training_page_has_the_lines_that_the_card_gives():
    page = (ROOT / "docs/training.md").read_text()
    for export in (export for export in EXPORTS.values() if export.trainer):
        text = export.trainer.format(path=f"OUT/{export.path()}", length="N").replace("FOLDER", "OUT")
        assert all(line in page for line in re.findall("`[^`]+`", text)), export.name


def test_the_tokens_export_warns_of_its_size_before_it_is_written(tmp_path):
    messages = [{"role": role, "content": f"{n} " * 4000} for n in range(40) for role in ("user", "assistant")]
    calls = [
        {"request": {"model": "m", "messages": messages[:at]}, "response": {"choices": [{"message": messages[at]}]}}
        for at in range(1, len(messages), 2)
    ]
    logs = write_jsonl(tmp_path / "calls.jsonl", calls)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match=r"0\.9 MB of messages become about 17 MB.*--export traces") as raised:
            tracemill.build(logs, tmp_path / "out", exports="tokens", workers=1)
    assert not (tmp_path / "out/exports").exists()
    done = run_here("build-dataset", logs, "-o", tmp_path / "out", "--export", "tokens", "--workers", "1")
    assert done.stderr.count(str(raised.value)) == 1
    assert 16e6 < (tmp_path / "out/exports/tokens.jsonl").stat().st_size < 18e6

import json

from conversations import TOOLS, answering, built, calling, conversation, tangled, texts
from support import SAMPLES, build, episode, jsonl, manifest, view

from tracemill.options import TEXT_VIEWS


def parallel_calls():
    turns = [("system", "s"), ("user", "q"), ("assistant", "", calling({"q": "é"}, {"p": 0.7}))]
    turns += [("tool", "one", answering(0)), ("tool", "two", answering(1)), ("assistant", "a")]
    return conversation("parallel", *turns, tools=TOOLS)


def test_each_text_view_exports_its_rows_by_split(tmp_path):
    out = build(SAMPLES, tmp_path / "out", exports=TEXT_VIEWS, split="train=0.5,test=0.5")
    for name in TEXT_VIEWS:
        assert view(out, name)
        assert jsonl(out / f"exports/{name}.jsonl") == view(out, name, "train")
        assert jsonl(out / f"exports/{name}-test.jsonl") == view(out, name, "test")


def test_openai_has_string_arguments_and_weighs_each_reply_once(tmp_path):
    orphan = conversation("orphan", ("user", "q"), ("tool", "r"), ("assistant", "a"))
    out = built(tmp_path, [tangled(), episode("plain", "q", "REPLY9"), orphan], exports="openai")
    lines = jsonl(out / "exports/openai.jsonl")
    messages = [message for line in lines for message in line["messages"]]
    assert texts(m for m in messages if m.get("weight")) == [f"REPLY{n}" for n in (1, 4, 6, 7, 8, 9)]
    assert all(("weight" in m) == (m["role"] == "assistant") and "reasoning_content" not in m for m in messages)
    assert lines[0]["messages"][4]["tool_calls"][0]["function"]["arguments"] == '{"q": "REPLY2", "p": 0.7}'
    assert lines[0]["tools"] == [{"type": "function", "function": TOOLS[0]}] and list(lines[-1]) == ["messages"]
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
    assert "leaves out 3 rows: ShareGPT trains every assistant turn" in manifest(out)["warnings"][0]
    assert json.loads((out / "exports/dataset_info.json").read_text())["sharegpt"]["file_name"] == "sharegpt.jsonl"


def test_sharegpt_counts_the_rows_that_lose_text_beside_a_call(tmp_path):
    wordy = conversation("wordy", ("user", "q"), ("assistant", "Let me look.", calling({"q": "x"})))
    found = manifest(built(tmp_path, [parallel_calls(), wordy], exports="sharegpt"))
    entry = found["exports"]["exports/sharegpt.jsonl"]
    assert (entry["rows"], list(entry["rows_shortened"].values())) == (2, [1])
    assert "shortens 1 rows" in found["warnings"][0]

"""Chat files: their dialects, their containers, and the files that only look like them."""

import base64
import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import FIXTURES, SAMPLES, TEXT_EXPORTS, build, digest, manifest, needs_module, table, view, write_jsonl

from tracemill.options import TEXT_VIEWS


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def said(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


PLAIN = {"messages": [user("q"), assistant("a")]}
CALL = {"name": "f", "arguments": {"x": 1}}
CALLED = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
TOOL = {"name": "f", "parameters": {"type": "object", "properties": {}}}


@pytest.fixture
def built(tmp_path):
    return lambda *records, **options: build(
        write_jsonl(tmp_path / "logs/chat.jsonl", records), tmp_path / "out", **options
    )


def conversations(out):
    return [row["prompt"] + row["completion"] for row in view(out, "sft")]


def trained(out):
    return [message["content"] for message in table(out, "messages") if message["sampled"]]


def rejects(out):
    return [(reject["line"], reject["reason"]) for reject in table(out, "rejects")]


def test_every_view_and_export_works(tmp_path):
    out = build(FIXTURES / "chat", tmp_path / "out", views=TEXT_VIEWS, exports=TEXT_EXPORTS)
    assert rejects(out) == []
    assert [run["name"] for run in table(out, "runs")] == ["openai.jsonl", "preference.jsonl", "sharegpt.json"]
    rows = {name: len(view(out, name)) for name in ("sft", "chat", "preference", "kto", "prompts")}
    assert rows == {"sft": 8, "chat": 8, "preference": 3, "kto": 7, "prompts": 7}
    for name in ("openai", "sharegpt", "chat"):
        again = build(out / f"exports/{name}.jsonl", tmp_path / name)
        completions = [[[m["content"] for m in row["completion"]] for row in view(o, "sft")] for o in (out, again)]
        assert len(completions[1]) >= 6
        assert all(completion in completions[0] for completion in completions[1])
    assert conversations(build(out / "data/sft", tmp_path / "parquet")) == conversations(out)


@pytest.mark.parametrize(("folder", "traces"), [("chat", 10), ("call-log", 4)])
def test_verifiers_loads_the_traces_export(tmp_path, folder, traces):
    needs_module("verifiers")
    from verifiers.v1.utils.trace_store import read_episodes

    out = build(FIXTURES / folder, tmp_path / "out", exports=["traces"])
    episodes = read_episodes(out / "exports", needs_module("verifiers.v1").WireTrace)
    loaded = [trace for episode in episodes for trace in episode.traces]
    assert len(loaded) == traces
    assert sum(len(trace.nodes) for trace in loaded) == len(table(out, "messages"))


def test_dialects_of_one_conversation_agree(built):
    text, result = json.dumps(CALL), {"role": "tool", "content": "2"}
    flat = {"name": "f", "arguments": '{"x": 1}'}
    twice = {"name": "f", "arguments": json.dumps('{"x": 1}')}
    typed = [("user", "text", "q"), ("assistant", "tool_call", text), ("tool", "text", "2")]
    typed = [{"role": role, "content": [{"type": kind, "value": value}]} for role, kind, value in typed]
    openings = [
        ("messages", [user("q"), {"role": "assistant", "tool_calls": [{"function": flat}]}, result]),
        (
            "messages",
            [user([{"type": "text", "text": "q"}]), assistant(None, tool_calls=[{"function": twice}]), result],
        ),
        ("messages", [user("q"), {"role": "assistant", "function_call": flat}, {"role": "function", "content": "2"}]),
        ("messages", typed),
        ("messages", [user([{"text": "q"}]), {"type": "function_call", **flat}, {"role": "tool", "content": 2}]),
        ("conversations", said(("human", "q"), ("function_call", text), ("observation", "2"))),
        ("conversations", said(("Human", "q"), ("gpt", ""), ("tool_call", f"[{text}]"), ("tool", "2"))),
        ("conversation", [user("q"), assistant(None, tool_calls=f"[{text}]"), result]),
    ]
    tools = [{"tools": [{"type": "function", "function": TOOL}]}, {"functions": [TOOL]}, {"tools": json.dumps([TOOL])}]
    out = built(*({key: [*turns, assistant("a")]} | tools[n % 3] for n, (key, turns) in enumerate(openings)))
    assert rejects(out) == []
    assert conversations(out) == [[user("q"), CALLED, result, assistant("a")]] * len(openings)
    assert all(row["tools"] == tools[0]["tools"] for row in view(out, "sft"))
    assert len({episode["task_key"] for episode in table(out, "episodes")}) == 1


def test_reasoning_is_kept_apart(built):
    parts = [{"type": "reasoning", "value": "hm"}, {"type": "text", "value": "a"}]
    thought_call = said(("human", "q"), ("function_call", f"<think>\nhm\n</think>\n\n{json.dumps(CALL)}"))
    out = built({"messages": [user("q"), assistant(parts)]}, {"conversations": thought_call})
    assert [turns[1] for turns in conversations(out)] == [
        assistant("a", reasoning_content="hm"),
        CALLED | {"reasoning_content": "hm"},
    ]


def test_a_closing_call_is_trained_though_its_id_repeats(built):
    reply = assistant(None, tool_calls=[{"id": "call_1", "function": CALL}])
    out = built({"messages": [user("q"), reply]}, {"messages": [user("r"), reply]})
    assert [row["completion"][0]["tool_calls"][0]["id"] for row in view(out, "sft")] == ["call_1", "call_1"]


def test_marked_replies_are_context(built):
    marks = [{"weight": 0}, {"weight": 0.0}, {"weight": "0"}, {"loss": False}, {"train": False}, {"masked": True}]
    out = built(
        *({"messages": [user("q"), assistant("no", **m), user("r"), assistant("yes", weight=1)]} for m in marks)
    )
    assert trained(out) == ["yes"] * len(marks)


def test_images_go_to_their_marks(built):
    turns = [user("<image>Who?"), assistant("Ann."), user([{"type": "image"}]), assistant("Bo.")]
    urls = ["https://example.com/1.jpg", "https://example.com/2.jpg"]
    out = built({"messages": turns, "images": urls}, {"messages": turns, "images": ["1.jpg"]}, views="chat")
    (placed,) = (row["messages"] for row in view(out, "chat"))
    one, two = ({"type": "image_url", "image_url": {"url": url}} for url in urls)
    assert (placed[0]["content"], placed[2]["content"]) == ([one, {"type": "text", "text": "Who?"}], [two])
    assert table(out, "messages")[-1]["incomplete"] == "a reply follows a placeholder for missing media"
    assert [trace["extra"] for trace in table(out, "traces")] == [None, '{"images":["1.jpg"]}']


def test_scores_and_other_keys(built):
    extras = [{"reward": 0.5, "score": 9}, {"score": "2"}, {"score": "good"}, {"reward": float("nan")}, {"label": 1}]
    out = built(*(PLAIN | extra for extra in extras), PLAIN | {"answer": "42", "model": "m", "source": "x"})
    traces = table(out, "traces")
    assert [trace["reward"] for trace in traces] == [0.5, 2, None, None, None, None]
    assert [trace["extra"] for trace in traces[2:]] == ['{"score":"good"}', None, '{"label":1}', '{"source":"x"}']
    assert json.loads(traces[-1]["task"]) == {"type": "Task", "data": {"prompt": "q", "answer": "42"}}
    assert table(out, "runs")[0]["model"] == "m"


def test_kto_labels_judge_the_last_reply_and_keep_bad_ones_out_of_sft(built):
    history = [user("q"), assistant("before"), user("r")]
    out = built(
        {"prompt": "q", "completion": "good", "label": True},
        {"prompt": history, "completion": [assistant("bad")], "label": 0},
        {"messages": [*history, assistant("worse")], "label": "False"},
        views=["sft", "kto"],
    )
    labels = {row["completion"][0]["content"]: row["label"] for row in view(out, "kto")}
    assert labels == {"good": True, "bad": False, "worse": False}
    assert conversations(out) == [[user("q"), assistant("good")]]


def test_shapes_of_a_preference_record_agree(built):
    prompt, good, bad = [user("q"), assistant("shared"), user("r")], assistant("good"), assistant("bad")
    text = "\n\nHuman: q\n\nAssistant: shared\n\nHuman: r\n\nAssistant:"
    chosen, rejected = said(("gpt", "good"), ("gpt", "bad"))
    records = [
        {"id": 7, "prompt": prompt, "chosen": [good], "rejected": [bad]},
        {"messages": prompt, "chosen": "good", "rejected": "bad"},
        {
            "conversations": said(("human", "q"), ("gpt", "shared"), ("human", "r")),
            "chosen": chosen,
            "rejected": rejected,
        },
        {"prompt": "q", "chosen": [*prompt, good], "rejected": [*prompt, bad], "messages": [*prompt, good]},
        {"input": {"messages": prompt}, "preferred_output": [good], "non_preferred_output": [bad]},
        {"chosen": f"{text} good", "rejected": f"{text} bad"},
        {"prompt": text, "chosen": "good", "rejected": "bad"},
    ]
    out = built(*records, views=["sft", "preference"])
    pairs = [(row["prompt"], row["chosen"], row["rejected"]) for row in view(out, "preference")]
    assert pairs == [(prompt, [good], [bad])] * len(records)
    assert [row["completion"] for row in view(out, "sft")] == [[good]] * len(records)
    sides = [(trace["logged_id"], trace["preferred"], trace["reward"]) for trace in table(out, "traces")[:2]]
    assert sides == [("7/chosen", True, 1), ("7/rejected", False, 0)]


def test_ids_differ_between_files_and_task_keys_do_not(tmp_path):
    records = [{"id": "0", "messages": [assistant("Hello!"), user(text), assistant("a")]} for text in "qqr"]
    for name in "ab":
        write_jsonl(tmp_path / f"logs/{name}.jsonl", [*records[:2], records[2] | {"note": name}])
    traces = table(build(tmp_path / "logs", tmp_path / "out"), "traces")
    assert [len({t[key] for t in traces}) for key in ("trace_id", "group_id", "task_key", "logged_id")] == [6, 4, 2, 1]
    write_jsonl(tmp_path / "logs/a.jsonl", [records[0], records[2] | {"note": "a"}])
    kept, moved = table(build(tmp_path / "logs", tmp_path / "out"), "traces")[:2]
    assert kept["trace_id"] == traces[0]["trace_id"]
    assert moved["trace_id"] not in {trace["trace_id"] for trace in traces}


def test_a_file_read_in_pieces_gives_the_same_rows(tmp_path):
    log = write_jsonl(tmp_path / "logs/chat.jsonl", [{"prompt": f"q{n}", "completion": "a" * 50} for n in range(40)])
    whole, cut = build(log, tmp_path / "whole"), build(log, tmp_path / "cut", part_mb=0.001, workers=1)
    assert len(digest(cut)) > len(digest(whole))
    assert all(table(whole, name) == table(cut, name) for name in ("runs", "traces", "messages"))


def test_each_bad_record_is_rejected_with_its_cause(built):
    bad = [
        ({"messages": []}, "no messages"),
        ({"messages": "hello"}, "`messages` must be a list of messages"),
        ({"messages": [user("q"), None]}, "message 2 must be an object, not null"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "message 1 has the unknown role 'narrator'"),
        ({"messages": [user({"a": 1})]}, "`content` must be text or a list of parts"),
        ({"conversations": said(("human", "q"), ("function_call", "f(1)"))}, "a function call is not valid JSON"),
        (PLAIN | {"tools": "[{"}, "`tools`: not valid JSON"),
        ({"prompt": "q", "chosen": [], "rejected": "b"}, "`chosen` or `rejected` has no messages"),
        ({"messages": [user("q"), {"role": "assistant", "reply": "a"}]}, "message 2 has no `content`"),
        ({"text": "x"}, "not a chat record"),
    ]
    out = built(PLAIN, *(record for record, _ in bad), PLAIN)
    assert trained(out) == ["a", "a"]
    for (line, reason), (number, (_, cause)) in zip(rejects(out), enumerate(bad, 2), strict=True):
        assert line == number
        assert cause in reason


def test_json_files_of_any_layout(tmp_path):
    (logs := tmp_path / "logs").mkdir()
    text = json.dumps([PLAIN, PLAIN], indent=2)
    (logs / "wide.json").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    (logs / "packed.json.gz").write_bytes(gzip.compress(json.dumps([PLAIN, PLAIN]).encode()))
    (logs / "lone.json").write_text(json.dumps(PLAIN, indent=2))
    (logs / "bad-first-line.jsonl").write_text(f"[1, 2]\n{json.dumps(PLAIN)}\n")
    (logs / "cut.json").write_text(text[:-30])
    out = build(logs, tmp_path / "out")
    assert len(trained(out)) == 7
    assert rejects(out) == [
        (1, "a record must be an object, not a list"),
        (2, "element 2, from line 14 of the file: not valid JSON: the record is cut off"),
    ]


def test_parquet_of_structs_json_text_and_arrow_json(tmp_path):
    (logs := tmp_path / "logs").mkdir()
    other = assistant(None, tool_calls=[{"function": {"name": "g", "arguments": {"y": "z"}}}])
    chats = [[user("q"), CALLED], [user("r"), other]]
    texts = pa.array([list(map(json.dumps, chat)) for chat in chats])
    columns = [pa.array(chats), pa.array(map(json.dumps, chats)), texts, texts.cast(pa.list_(pa.json_()))]
    for n, column in enumerate(columns):
        stamps = pa.array([1, None], pa.timestamp("ns"))
        pq.write_table(pa.table({"messages": column, "at": stamps, "score": [1, float("nan")]}), logs / f"{n}.parquet")
    out = build(logs, tmp_path / "out")
    assert [turns[1]["tool_calls"][0]["function"]["arguments"] for turns in conversations(out)] == [
        {"x": 1},
        {"y": "z"},
    ] * 4
    assert [(t["line"], t["reward"], t["extra"]) for t in table(out, "traces")] == [
        (1, 1, '{"at":"1970-01-01 00:00:00.000000001"}'),
        (2, None, None),
    ] * 4


def test_parquet_images_and_json_inside_structs(tmp_path):
    png = b"\x89PNG\r\n\x1a\n"
    contents = pa.array(['"<image>"', '"a"']).cast(pa.json_())
    turns = pa.StructArray.from_arrays([pa.array(["user", "assistant"]), contents], ["role", "content"])
    columns = {"messages": pa.ListArray.from_arrays([0, 2], turns), "images": [[{"bytes": png, "path": None}]]}
    pq.write_table(pa.table(columns), tmp_path / "chat.parquet")
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png).decode()}"}}
    (row,) = view(build(tmp_path / "chat.parquet", tmp_path / "out", views="chat"), "chat")
    assert row["messages"] == [user([image]), assistant("a")]


def test_damage_in_parquet_costs_only_its_row_or_row_group(tmp_path):
    texts = [json.dumps([user("q"), assistant(str(n))]) for n in range(6)]
    texts[1] = "[{"
    path = tmp_path / "chat.parquet"
    pq.write_table(pa.table({"messages": pa.array(texts).cast(pa.json_())}), path, row_group_size=2)
    with path.open("r+b") as file:
        file.seek(pq.read_metadata(path).row_group(1).column(0).data_page_offset)
        file.write(b"\xff" * 8)
    out = build(path, tmp_path / "out")
    assert trained(out) == ["0", "4", "5"]
    assert [line for line, _ in rejects(out)] == [2, 3]
    assert "rows 3 to 4 cannot be read" in rejects(out)[1][1]


def test_look_alikes_stay_unrecognised(tmp_path):
    logs = write_jsonl(tmp_path / "logs/chat.jsonl", [PLAIN]).parent
    documents = {
        "log": {"messages": ["started", "done"]},
        "slack": {"messages": [{"type": "message", "user": "U1", "text": "hi", "ts": "1.0"}]},
        "telegram": {"messages": [{"from": "Bard", "text": "hi"}]},
        "mail": {"messages": [{"from": "ann@example.com", "content": "hi"}]},
        "staff": {"conversations": [{"role": "manager", "content": "hi"}]},
        "progress": {"prompt": "Save?", "completion": 0.5},
        "ballot": {"question": "Which?", "chosen": 1, "rejected": 2},
        "http": {"request": {"url": "/", "messages": ["x"]}, "response": {"content": []}},
        "queue": {"ticket": "1", "body": PLAIN},
    }
    for name, document in documents.items():
        write_jsonl(logs / f"{name}.jsonl", [document] * 2)
        (logs / f"{name}-array.json").write_text(json.dumps([document] * 2))
        (logs / f"{name}-lone.json").write_text(json.dumps(document, indent=1))
        pq.write_table(pa.Table.from_pylist([document]), logs / f"{name}.parquet")
    (logs / "nested.json").write_text(f'{{\n"data": [\n{json.dumps(PLAIN)}\n]}}')
    (logs / "numbers.json").write_text("[1, 2]")
    (logs / "cut.parquet").write_bytes(b"PAR1 and no more")
    own = build(SAMPLES / "arbor/a_maximize_chat", tmp_path / "own", exports=["skills", "prompts"])
    for name in ("trajectory", "skills", "prompts"):
        (own / f"exports/{name}.jsonl").rename(logs / f"{name}.jsonl")
    next((own / "tables/messages").iterdir()).rename(logs / "messages.parquet")
    found = manifest(build(logs, tmp_path / "out"))
    assert [entry["path"] for entry in found["inputs"]] == ["logs/chat.jsonl"]
    assert len(found["unrecognised"]) == len(list(logs.iterdir())) - 1


def test_format_reads_an_array_whose_first_records_say_nothing(tmp_path):
    (path := tmp_path / "chat.json").write_text(json.dumps([{"note": n} for n in range(9)] + [PLAIN]))
    out = build(path, tmp_path / "out", format="chat")
    assert (trained(out), len(rejects(out))) == (["a"], 9)


@pytest.mark.parametrize("folder", ["chat", "call-log"])
def test_no_wrong_value_costs_more_than_its_record(tmp_path, folder):
    def places(value):
        for key, item in value.items() if type(value) is dict else enumerate(value) if type(value) is list else ():
            yield value, key
            yield from places(item)

    rng, records = random.Random(6), []
    lines = [line for path in sorted((FIXTURES / folder).glob("*.jsonl")) for line in path.read_text().splitlines()]
    for line in lines * 100:
        records.append(record := json.loads(line))
        holder, key = rng.choice(list(places(record)))
        holder[key] = rng.choice([None, True, -1, 2**70, 1.5, "", "x", [], [1], [{}], {}, {"type": []}])
    log = write_jsonl(tmp_path / "logs/log.jsonl", records)
    out = build(log, tmp_path / "out", format=folder, views=TEXT_VIEWS, exports=TEXT_EXPORTS)
    counts = manifest(out)["counts"]
    assert counts["records"] == len(records)
    assert counts["stored"] > 0 < counts["rejected"]


def test_an_array_of_sharegpt_pairs_keeps_its_order_and_sides(tmp_path):
    sides = [(f"good {number}", f"bad {number}") for number in range(5)]
    records = [
        {
            "conversations": said(("human", f"q{number}")),
            "chosen": {"from": "gpt", "value": good},
            "rejected": {"from": "gpt", "value": bad},
        }
        for number, (good, bad) in enumerate(sides)
    ]
    (source := tmp_path / "pairs.json").write_text(json.dumps(records, indent=2))
    pairs = view(build(source, tmp_path / "out", views=["preference"]), "preference")
    assert [(row["chosen"][0]["content"], row["rejected"][0]["content"]) for row in pairs] == sides


def test_documents_on_a_turn_count_as_text_that_the_prompt_lacks(tmp_path):
    hours = "The shop opens at a quarter past nine on working days."
    documents = {"documents": [{"id": "d7", "text": hours}]}
    ask, told, reply = ({"role": "user", "content": "When?"}, {"role": "user", "content": hours}, {"role": "assistant"})
    yes, no = reply | {"content": "yes"}, reply | {"content": "no"}
    chats = [
        [ask, yes, ask | documents, no],
        [ask, no | documents],
        [told | documents, yes, ask | documents, yes],
        [told, yes | documents],
        [ask | {"context": "support", "documents": []}, yes],
    ]
    source = tmp_path / "chat.jsonl"
    source.write_text("".join(json.dumps({"messages": turns}) + "\n" for turns in chats))
    out = build(source, tmp_path / "out", views=["none"], workers=1)
    replies = [(row["content"], bool(row["incomplete"])) for row in table(out, "messages") if row["sampled"]]
    assert sorted(replies) == [("no", True)] * 2 + [("yes", False)] * 5
    assert any("'documents'" in warning for warning in manifest(out)["warnings"])

"""Call logs: linking by prefix, token ids, usage and each provider's bodies."""

import json
import math
import random

import pytest
from support import FIXTURES, TEXT_EXPORTS, build, manifest, table, view, write_jsonl

from tracemill.adapters.calls import linking
from tracemill.options import VIEWS

SYSTEM = {"role": "system", "content": "s"}


def turns(*texts):
    return [SYSTEM, *({"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts))]


def call(context, reply, request=(), response=(), choice=(), **record):
    message = {"role": "assistant", "content": reply} if isinstance(reply, str) else reply
    choices = [{"message": message, "finish_reason": "stop", **dict(choice)}]
    return {
        "request": {"model": "m", "messages": context, **dict(request)},
        "response": {"choices": choices, **dict(response)},
        **record,
    }


def with_ids(context, reply, prompt_ids, ids, counted=None, logprob=-0.5):
    usage = {"prompt_tokens": len(prompt_ids), "completion_tokens": counted or len(ids)}
    logprobs = {"content": [{"token": "t", "logprob": logprob}] * len(ids)}
    response, choice = {"prompt_token_ids": prompt_ids, "usage": usage}, {"token_ids": ids, "logprobs": logprobs}
    return call(context, reply, response=response, choice=choice, reward=1)


@pytest.fixture
def built(tmp_path):
    return lambda *records, **options: build(
        write_jsonl(tmp_path / "logs/calls.jsonl", records), tmp_path / "out", **options
    )


def replies_by_trace(out):
    found = {trace["trace_id"]: [] for trace in table(out, "traces")}
    for message in table(out, "messages"):
        found[message["trace_id"]] += [message["content"]] if message["sampled"] else []
    return list(found.values())


def usage(out):
    return [(c["node"], c["input_tokens"], c["cached_tokens"], c["output_tokens"]) for c in table(out, "calls")]


def test_a_chain_on_the_server_costs_only_what_each_call_adds(built, monkeypatch):
    def chained(at):
        request = {"model": "m", "input": f"q{at}", "instructions": "s" if at < 150 else "t"}
        reply = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": f"a{at}"}]}
        follows = {"previous_response_id": f"r{at - 1}"} if at else {}
        return {"request": request | follows, "response": {"id": f"r{at}", "output": [reply]}}

    digested, prefixes_of = [], linking.prefixes_of
    monkeypatch.setattr(linking, "prefixes_of", lambda rows, *more: digested.extend(rows) or prefixes_of(rows, *more))
    monkeypatch.setattr(linking, "MAX_OPEN_BYTES", 40_000)
    rows = view(built(*map(chained, range(200)), workers=1), "sft")
    turns = [f"{kind}{at}" for at in range(200) for kind in "qa"]
    texts = [[message["content"] for message in row["prompt"] + row["completion"]] for row in rows]
    assert texts == [["s", *turns[:300]], ["t", *turns]] and [len(row["completion"]) for row in rows] == [299, 99]
    assert 200 <= len(digested) < 600


def test_openai_calls_interleave_fail_and_have_several_choices(tmp_path):
    views = [name for name in VIEWS if name != "sft-tokens"]
    out = build(FIXTURES / "call-log/openai.jsonl", tmp_path / "out", views=views, exports=TEXT_EXPORTS)
    assert replies_by_trace(out) == [[None, "At 14:05."], ["Jib.", "Mizzen."]]
    assert [message["parent"] for message in table(out, "messages")] == [None, 0, 1, 2, 3, None, 0, 1, 1]
    assert usage(out) == [(2, 3, None, 2), (None, None, None, None), (4, 6, None, 2), (2, 2, None, 3)]
    assert json.loads(table(out, "episodes")[0]["errors"])[0]["message"] == "Slow down."
    (row,) = view(out, "rl")
    assert row["input_ids"] == [1, 2, 3, 10, 11, 5, 12, 13]
    assert row["logprobs"] == [0, 0, 0, -0.25, -0.25, 0, -0.25, -0.25]
    assert [bool(row["tools"]) for row in view(out, "sft")] == [True, False, False]


@pytest.mark.parametrize(("name", "tokens"), [("anthropic", (28, 20, 7)), ("responses", (30, 10, 4))])
def test_other_providers_give_one_conversation(tmp_path, name, tokens):
    out = build(FIXTURES / f"call-log/{name}.jsonl", tmp_path / "out")
    (row,) = view(out, "sft")
    assert [m["role"] for m in row["prompt"] + row["completion"]] == [
        "system",
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    assert row["tools"][0]["function"]["name"] == "tide"
    assert usage(out) == [(2, *tokens), (4, *tokens)]


def test_responses_items_sent_back_are_one_reply(built):
    asked, text = {"role": "user", "content": "q"}, {"role": "assistant", "content": "wait"}
    search = {"type": "web_search_call", "id": "ws_1"}
    function = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": "2"}
    bodies = [
        ([asked], [search, text | {"type": "message", "content": [{"type": "output_text", "text": "wait"}]}, function]),
        (
            [asked, search, text, function, result],
            [{"type": "message", "content": [{"type": "output_text", "text": "a"}]}],
        ),
    ]
    out = built(*({"request": {"model": "m", "input": i}, "response": {"output": o}} for i, o in bodies))
    assert (replies_by_trace(out), len(table(out, "messages"))) == ([[None, "wait", "a"]], 6)


def test_a_reply_to_turns_that_the_log_lacks_is_not_trained(tmp_path):
    second = json.loads((FIXTURES / "call-log/responses.jsonl").read_text().splitlines()[1])
    out = build(write_jsonl(tmp_path / "calls.jsonl", [second]), tmp_path / "out")
    assert "the log lacks" in table(out, "traces")[0]["dropped"]
    assert view(out, "sft") == []


def test_any_interleaving_gives_the_same_conversations(built):
    rng = random.Random(6)
    scripts = [[f"q{n % 3}", *rng.choices("ab", k=rng.choice([1, 3, 5]))] for n in range(40)]
    done, records = [0] * len(scripts), []
    while waiting := [n for n, script in enumerate(scripts) if done[n] < len(script)]:
        done[n := rng.choice(waiting)] += 2
        records.append(call(turns(*scripts[n][: done[n] - 1]), scripts[n][done[n] - 1]))
    out = built(*records)
    found = [[m["content"] for m in row["prompt"][1:] + row["completion"]] for row in view(out, "sft")]
    assert sorted(found) == sorted(scripts)
    assert len(table(out, "traces")) == len(scripts)
    assert len({trace["group_id"] for trace in table(out, "traces")}) == 3


def test_a_reply_sent_back_without_its_reasoning_is_a_copy_in_the_same_trace(built):
    def reply(arguments, **fields):
        return {
            "role": "assistant",
            "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": arguments}}],
        } | fields

    later = [*turns("q"), reply('{"b":2,"a":1}'), {"role": "tool", "tool_call_id": "c", "content": "3"}]
    out = built(call(turns("q"), reply('{"a": 1, "b": 2}', reasoning="hm")), call(later, "a"))
    assert replies_by_trace(out) == [[None, "a"]]
    first, second = view(out, "sft")
    assert first["completion"][0]["reasoning_content"] == "hm"
    assert (len(second["prompt"]), "reasoning_content" in second["prompt"][2]) == (4, False)


def test_each_reply_keeps_the_tools_that_its_call_had(built):
    out = built(call(turns("q"), "a", {"tools": [{"name": "f"}]}), call(turns("q", "a", "r"), "b"))
    assert replies_by_trace(out) == [["a", "b"]]
    assert [(row["completion"][0]["content"], bool(row["tools"])) for row in view(out, "sft")] == [
        ("a", True),
        ("b", False),
    ]


def test_a_session_id_outranks_prefixes_and_joins_rewards(built, tmp_path):
    (scores := tmp_path / "scores.csv").write_text("id,reward\nx,1\nr4,2\n")
    out = built(
        call(turns("q"), "a", session_id="x"),
        call(turns("q", "a", "r"), "b", {"metadata": {"session_id": "y"}}),
        call(turns("summary"), "c", session_id="x"),
        call(turns("other"), "d", response={"id": "r4"}),
        rewards=scores,
    )
    assert replies_by_trace(out) == [["a", "c"], ["b"], ["d"]]
    assert [trace["reward"] for trace in table(out, "traces")] == [1, None, 2]


def test_token_ids_merge_only_where_they_extend(built):
    long = list(range(1000))
    moved = with_ids(turns("q", "a", "r"), "b", [*long, 7, 8], [9])
    choice = moved["response"]["choices"][0]
    choice["provider_specific_fields"] = {"token_ids": choice.pop("token_ids")}
    out = built(with_ids(turns("q"), "a", long, [7]), moved, with_ids(turns(*"qarbs"), "c", [*long, 6, 8, 9], [5]))
    rows = [(row["input_ids"][1000:], row["loss_mask"][1000:]) for row in view(out, "rl")]
    assert rows == [([7, 8, 9], [True, False, True]), ([6, 8, 9, 5], [False, False, False, True])]


def test_lost_ids_are_not_trained_and_a_default_logprob_is_unknown(built):
    out = built(with_ids(turns("q"), "a", [1], [2], counted=5), with_ids(turns("r"), "b", [3], [4], logprob=-9999.0))
    (row,) = view(out, "rl")
    assert row["input_ids"] == [3, 4]
    assert math.isnan(row["logprobs"][1])
    assert [array["name"] for array in table(out, "messages")[2]["arrays"]] == [
        "prompt_token_ids",
        "completion_token_ids",
    ]


def test_envelopes_agree_and_credentials_are_left_out(built):
    request, response = call(turns("q"), "a").values()
    secret = {"Authorization": "Bearer hunter2"}
    out = built(
        {"request": {"headers": secret, "body": request}, "response": {"status_code": 200, "body": response}},
        {"request_body": json.dumps(request), "response_body": json.dumps(response), "headers": secret},
        {**request, "response": response, "startTime": 10, "endTime": 12.5, "model_parameters": {"api_key": "hunter2"}},
        {"request": request, "response": response, "timestamp": "2026-01-01T00:00:00Z", "latency_ms": 250},
        {"request": {"model": "m", "prompt": "q"}, "response": {"choices": [{"text": "a"}], "created": 7}},
    )
    assert replies_by_trace(out) == [["a"]] * 5
    times = [(row["started_at"], row["wall_seconds"]) for row in table(out, "calls")]
    assert times == [(None, None), (None, None), (10, 2.5), (1767225600, 0.25), (7, None)]
    assert "hunter2" not in str(table(out, "calls"))


def test_streams_are_joined(built):
    def chunk(finish=None, **delta):
        return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    chat = [
        chunk(role="assistant", content="He"),
        chunk(content="llo", tool_calls=[{"index": 0, "id": "c", "function": {"name": "f", "arguments": '{"x"'}}]),
        chunk("tool_calls", tool_calls=[{"index": 0, "function": {"arguments": ":1}"}}]),
        {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 4}},
    ]
    anthropic = [
        {"type": "message_start", "message": {"content": [], "usage": {"input_tokens": 3, "output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hello"}},
        {"type": "content_block_start", "index": 1, "content_block": {"type": "tool_use", "id": "c", "name": "f"}},
        {"type": "content_block_delta", "index": 1, "delta": {"type": "input_json_delta", "partial_json": '{"x":1}'}},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 4}},
    ]
    events = "".join(f"data: {json.dumps(each)}\r\n\r\n" for each in chat) + "data: [DONE]\r\n\r\n"
    streams = [chat, events, anthropic, chat[:2], anthropic[:3]]
    out = built(*({"request": {"messages": turns("q")}, "response": stream} for stream in streams))
    replies = [(m["content"], m["tool_calls"]) for m in table(out, "messages") if m["sampled"]]
    assert replies == [("Hello", [{"id": "c", "name": "f", "arguments": '{"x":1}'}])] * 3
    assert usage(out)[:3] == [(2, 3, None, 4)] * 3
    assert [trace["ok"] for trace in table(out, "traces")] == [True, True, True, False, False]


def test_every_record_is_accounted_for(built):
    good, request = call(turns("q"), "a", response={"id": "r1"}), {"messages": turns("q", "a", "r")}
    out = built(
        good,
        good,
        {"request": {"model": "e", "input": "q"}, "response": {"data": [{"embedding": [0.5]}]}},
        {"request": request, "response": None},
        {"request": request, "response": {"status_code": 502, "body": "Bad gateway"}},
        call(request["messages"], "x", response={"usage": {"prompt_tokens": "many"}}),
        {"note": "rotated"},
        call(request["messages"], "b", choice={"finish_reason": "length"}),
    )
    assert replies_by_trace(out) == [["a", "b"]]
    assert [row["node"] for row in table(out, "calls")] == [2, None, None, 4]
    assert [reject["line"] for reject in table(out, "rejects")] == [6, 7]
    assert list(manifest(out)["counts"]["skipped"].values()) == [1, 1]
    assert table(out, "traces")[0]["truncated"]


def test_idle_conversations_are_closed_and_no_reply_is_trained_twice(built, monkeypatch):
    monkeypatch.setattr(linking, "MAX_OPEN_BYTES", 40_000)
    records = [call(turns("idle"), "i1")]
    for n in range(8):
        records += [call(turns(*["q", "busy"] * n, "q"), "busy"), call(turns(f"q{n}"), "once")]
    found = replies_by_trace(built(*records, call(turns("idle", "i1", "r"), "i2"), workers=1))
    assert sorted(found) == [["busy"] * 8, ["i1"], ["i2"], *[["once"]] * 8]


def test_a_json_array_of_calls(tmp_path):
    (path := tmp_path / "calls.json").write_text(
        json.dumps([call(turns("q"), "a"), call(turns(*"qar"), "b")], indent=1)
    )
    assert replies_by_trace(build(path, tmp_path / "out")) == [["a", "b"]]


def test_a_reward_by_response_id_reaches_every_branch_of_its_trace(built, tmp_path):
    records = [
        with_ids(turns("q"), "a", [1], [2]),
        with_ids(turns(*"qar"), "b", [1, 2, 3], [4]),
        # The template rendered the history differently, so these ids do not extend the earlier ones.
        with_ids(turns(*"qarbs"), "c", [1, 9, 3, 4, 5], [6]),
    ]
    for number, record in enumerate(records, 1):
        record["response"]["id"] = f"chatcmpl-{number}"
        del record["reward"]
    (scores := tmp_path / "scores.csv").write_text("id,reward\nchatcmpl-3,0.5\n")
    rows = view(built(*records, rewards=scores), "rl")
    assert [row["input_ids"] for row in rows] == [[1, 2, 3, 4], [1, 9, 3, 4, 5, 6]]
    assert [(sum(row["loss_mask"]), row["reward"]) for row in rows] == [(2, 0.5), (1, 0.5)]

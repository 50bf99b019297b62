"""Replies as providers give them: server-side tools, citations, prefills, streams and history held by the server."""

import base64
import json
import random

import pytest
from provider_logs import (
    anthropic,
    assistant,
    chat,
    function,
    incomplete,
    responses,
    results,
    said,
    streamed,
    text,
    trained,
    user,
)
from support import build, jsonl, manifest, table, view, write_jsonl

from tracemill import Recorder
from tracemill.model.incomplete import Incomplete
from tracemill.providers.streams import joined

RUN = {"type": "server_tool_use", "id": "s1", "name": "bash_code_execution", "input": {"command": "false"}}
EXITED = {"type": "bash_code_execution_result", "stdout": "SERVER", "stderr": "", "return_code": 2, "content": []}
RAN = {"type": "bash_code_execution_tool_result", "tool_use_id": "s1", "content": EXITED}
ASK = {"type": "server_tool_use", "id": "s2", "name": "advisor", "input": {}}
ADVICE = {"type": "advisor_tool_result", "tool_use_id": "s2", "content": {"type": "advisor_result", "text": "SERVER"}}
ADVISOR = {"type": "advisor_message", "model": "big", "input_tokens": 70, "output_tokens": 30}
USAGE = {"input_tokens": 7, "output_tokens": 3, "iterations": [{"type": "message", "output_tokens": 3}, ADVISOR]}
SHELL = {"type": "shell_call", "call_id": "c1", "action": {"commands": ["make"], "timeout_ms": None}}
MADE = {"stdout": "", "stderr": "no rule", "outcome": {"type": "exit", "exit_code": 2}}
SHELL_OUTPUT = {"type": "shell_call_output", "call_id": "c1", "output": [MADE]}
CITED = [text("It says "), text("blue", citations=[{"cited_text": "b"}]), text(".")]


def piece(arguments, call_id=None, name=None):
    return {"tool_calls": [{"index": 0, "id": call_id, "function": {"name": name, "arguments": arguments}}]}


@pytest.fixture
def built(tmp_path):
    return lambda *records, **options: build(
        write_jsonl(tmp_path / "logs/calls.jsonl", records), tmp_path / "out", **options
    )


def test_anthropics_server_tools_are_calls_and_results(built):
    blocks = [text("Trying."), RUN, RAN, ASK, ADVICE, text("It fails.")]
    out = built(anthropic("q", *blocks, usage=USAGE), anthropic([user("q"), assistant(blocks), user("r")], "Sorry."))
    assert trained(out) == ["Trying.", ["advisor"], "It fails.", "Sorry."] and len(table(out, "messages")) == 8
    assert results(out, "tool_call_id", "outcome") == [("s1", "nonzero"), ("s2", "ok")]
    assert all("SERVER" in content for content in results(out, "content"))
    calls = [(call["model"], call["node"], call["output_tokens"]) for call in table(out, "calls")]
    assert calls == [("m", 5, 3), ("big", None, 30), ("m", 7, None)]


def test_a_paused_turn_goes_on_with_its_result(built):
    paused = anthropic("q", "Running.", RUN, stop_reason="pause_turn")
    out = built(paused, anthropic([user("q"), assistant(paused["response"]["content"])], RAN, "Done."))
    assert [row["role"] for row in table(out, "messages")] == ["user", "assistant", "tool", "assistant"]
    assert incomplete(out) == [Incomplete.PAUSED, None]


def test_openais_hosted_and_built_in_tools(built):
    code = {"type": "code_interpreter_call", "id": "i", "code": "1/0", "outputs": [{"type": "logs", "logs": "SERVER"}]}
    mcp = {"type": "mcp_call", "id": "p", "name": "find", "arguments": "{}", "error": "SERVER"}
    click = {"type": "computer_call", "call_id": "c2", "action": {"type": "click", "x": 1, "y": 2}}
    shot = {"type": "computer_screenshot", "image_url": "data:image/png;base64,AAAA"}
    asking = {"type": "mcp_approval_request", "id": "ap", "name": "pay", "arguments": "{}"}
    declined = {"type": "mcp_approval_response", "approval_request_id": "ap", "approve": False}
    history = [user("q"), code, mcp, SHELL, SHELL_OUTPUT, click]
    history += [{"type": "computer_call_output", "call_id": "c2", "output": shot}, asking, declined]
    tools = {"tools": [{"type": "shell"}, {"type": "computer_use_preview"}, {"type": "code_interpreter"}]}
    turns = [(1, 4), (5, 6), (7, 8)]
    out = built(
        *(responses(history[:start], *history[start:end], request=tools) for start, end in turns),
        responses(history, "Stopped.", request=tools),
        mask="none",
        strip="attachments",
    )
    assert trained(out) == [["code_interpreter"], ["find"], ["shell"], ["computer"], ["pay"], "Stopped."]
    assert results(out, "outcome") == ["ok", "failed", "nonzero", "ok", "refused"]
    assert table(out, "messages")[5]["tool_calls"][0]["arguments"] == '{"commands":["make"]}'
    assert "image_url" in results(out, "parts")[3]
    # `find` and `pay` are the only two that no definition stands for.
    assert table(out, "traces")[0]["malformed_calls"] == 2


def test_items_that_a_client_gave_a_role(built):
    call = {"type": "function_call", "role": "assistant", "call_id": "c", "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "role": "tool", "call_id": "c", "output": "42"}
    (row,) = view(built(responses([user("q"), call, result], "a")), "sft")
    assert (row["prompt"][1]["tool_calls"][0]["id"], row["prompt"][2]["content"]) == ("c", "42")


def test_the_recorder_reads_the_same_way(tmp_path):
    stored = [{"role": "developer", "content": "Be brief."}, user("Context.")]
    with Recorder(tmp_path / "run", token_trace=True) as run:
        run.call("make it", {"id": "a", "output": [SHELL], "instructions": stored})
        run.call([SHELL_OUTPUT], {"output": [said("No.")], "previous_response_id": "a", "instructions": stored})
        run.call("q", anthropic("q", ASK, ADVICE, "So.", usage=USAGE)["response"])
    out = build(tmp_path / "run", tmp_path / "out", strict=True)
    assert trained(out) == [["shell"], "No.", ["advisor"], "So."]
    assert [turn["content"] for turn in view(out, "sft")[0]["prompt"]] == ["Be brief.", "Context.", "make it"]
    assert [call["output_tokens"] for call in table(out, "calls") if call["model"] == "big"] == [30]


def test_the_recorder_keeps_the_tools_of_each_call(tmp_path):
    with Recorder(tmp_path / "run", token_trace=True) as run:
        run.call([user("q")], chat("", "a")["response"], tools=[{"name": "first"}])
        run.call([user("q"), assistant("a"), user("r")], chat("", "b")["response"], tools=[{"name": "second"}])
    rows = view(build(tmp_path / "run", tmp_path / "out"), "sft")
    assert [row["tools"][0]["function"]["name"] for row in rows] == ["first", "second"]


def test_cited_text_is_joined_as_it_stands_even_from_a_stream(built):
    deltas = [{"text": "It is "}, {"citation": {"cited_text": "r"}}, {"text": "red"}]
    events = [{"type": "message_start", "message": {"content": []}}]
    events += [{"type": "content_block_start", "index": at, "content_block": text("", citations=None)} for at in (0, 1)]
    events += [{"type": "content_block_delta", "index": min(at, 1), "delta": each} for at, each in enumerate(deltas)]
    events += [{"type": "message_delta", "delta": {"stop_reason": "end_turn"}}]
    out = built(anthropic("q", *CITED), anthropic("r") | {"response": events})
    assert trained(out) == ["It says blue.", "It is red"]


def test_a_prefill_and_its_continuation_are_one_turn(built):
    out = built(
        anthropic([user("a"), assistant("{")], '"x": 1}'),
        anthropic([user("a"), assistant('{"x": 1}'), user("more")], "No more."),
        chat([user("b"), assistant("The")], " end", request={"continue_final_message": True}),
        chat([user("c"), assistant("Earlier.")], "Later."),
        anthropic("d", "One two", stop_reason="max_tokens"),
        anthropic([user("d"), assistant("One two")], " three"),
    )
    assert trained(out) == ['{"x": 1}', "No more.", "The end", "Later.", "One two three"]
    assert len(table(out, "traces")) == 4 and Incomplete.CONTINUED in incomplete(out)


def test_calls_come_out_of_a_stream_however_it_is_cut_and_indexed():
    chance = random.Random(0)
    for _ in range(200):
        calls = [(f"c{n}", f"f{n % 2}", json.dumps({"n": chance.random()})) for n in range(chance.randint(1, 4))]
        indexed, repeats_id, deltas = chance.random() < 0.5, chance.random() < 0.5, []
        for at, (call_id, name, arguments) in enumerate(calls):
            cut = chance.randrange(len(arguments))
            for each in (piece(arguments[:cut], call_id, name), piece(arguments[cut:], call_id * repeats_id or None)):
                each["tool_calls"][0]["index"] = at * indexed
                deltas.append(each)
        found = joined(streamed("q", *deltas)["response"])["choices"][0]["message"]["tool_calls"]
        assert [(call["id"], *call["function"].values()) for call in found] == calls


def test_a_response_that_two_loggers_wrote_is_read_once(built):
    out = built(*(chat("q", "a", response={"id": "r", "created": 5}, timestamp=when) for when in (5.1, 5.2)))
    assert trained(out) == ["a"] and manifest(out)["counts"]["skipped"] == {"another record holds the same response": 1}


def test_history_and_prompts_that_the_server_holds(built):
    wrapped = "resp_" + base64.b64encode(b"litellm:custom_llm_provider:openai;model_id:7;response_id:resp_9").decode()
    stored = {"prompt": {"id": "pmpt_1"}}
    out = built(
        responses("one", "1", id="resp_9"),
        responses("two", "2", request={"previous_response_id": wrapped}),
        anthropic("three", "3", id="msg_1", request={"thread": {"type": "create"}}),
        anthropic("four", "4", request={"thread": {"type": "continue", "previous_message_id": "msg_1"}}),
        anthropic("five", "5", request={"thread": {"type": "continue", "previous_message_id": "lost"}}),
        responses("six", "6", request=stored, instructions=[{"role": "developer", "content": "Count."}]),
        responses(None, "7", request=stored, instructions=[user("seven")]),
        responses("eight", "8", request=stored),
    )
    rows = [[turn["content"] for turn in row["prompt"] + row["completion"]] for row in view(out, "sft")]
    assert rows == [["one", "1", "two", "2"], ["three", "3", "four", "4"], ["Count.", "six", "6"], ["seven", "7"]]


def test_tools_reach_templates_as_functions_and_without_credentials(built):
    inner = [{"type": "function", "name": "find", "parameters": {"type": "object"}}, {"type": "custom", "name": "sql"}]
    server = {
        "type": "mcp",
        "server_label": "s",
        "server_url": "https://example.com/SECRET",
        "headers": {"k": "SECRET"},
    }
    tools = [{"type": "namespace", "name": "db", "tools": inner}, server | {"authorization": "SECRET"}]
    inputs = ["SELECT 1", "{ looks like JSON", "42"]
    calls = [{"type": "custom_tool_call", "call_id": each, "name": "sql", "input": each} for each in inputs]
    servers = {"mcp_servers": [{"name": "s", "authorization_token": "SECRET"}]}
    out = built(
        responses("q", *calls, request={"tools": tools}), anthropic("r", "a", request=servers), exports=["openai"]
    )
    row = view(out, "sft")[0]
    assert [call["function"]["arguments"] for call in row["completion"][0]["tool_calls"]] == [
        {"input": i} for i in inputs
    ]
    find, sql, mcp = row["tools"]
    assert (find["function"]["name"], sql["function"]["parameters"]["required"]) == ("find", ["input"])
    assert mcp == {"type": "mcp", "server_label": "s"}
    assert "SECRET" not in str([table(out, "traces"), table(out, "calls"), jsonl(out / "exports/openai.jsonl")])


def test_token_ids_and_logprobs_in_other_places(built):
    def completion(token, finish_reason=None):
        logprobs = {"tokens": [f"t{token}"], "token_logprobs": [-token / 8]}
        choice = {"text": "x", "token_ids": [token], "logprobs": logprobs, "finish_reason": finish_reason}
        return {"choices": [choice], "usage": {"completion_tokens": 2.0}}

    out = built(
        chat("q", "a", choice={"prompt_token_ids": [9], "response_token_ids": [5, 6]}, reward=1),
        {
            "request": {"model": "m", "prompt": [[7, 8]]},
            "response": [completion(1), completion(2, "stop")],
            "reward": 1,
        },
    )
    rows = [(row["input_ids"], row["logprobs"]) for row in view(out, "rl")]
    assert rows == [([9, 5, 6], None), ([7, 8, 1, 2], [0, 0, -0.125, -0.25])] and trained(out) == ["a"]


NAMED = [
    anthropic("a", *CITED),
    anthropic("b", "Trying.", RUN, RAN, "It fails."),
    anthropic([user("c"), assistant([text("x"), RUN, RAN, *CITED]), user("d")], "e"),
    anthropic([user("f"), assistant("{")], "}"),
    responses("g", said("Making."), SHELL),
    responses([user("h"), {"type": "web_search_call", "id": "w"}, user("i")], "j", instructions="Stored."),
    responses("k", {"type": "custom_tool_call", "call_id": "c", "name": "run", "input": "{ x"}),
    streamed("l", piece("{}", "c1", "f"), piece("{", "c2", "g"), piece("}")),
    chat("m", assistant([text("n"), {"type": "later"}], tool_calls=[function("f", "{}")])),
]


@pytest.mark.parametrize("names", [("get_", "time"), ("get_time", "get_time"), ("get_", "get_time")])
def test_a_streamed_name_may_come_in_pieces(names):
    deltas = piece("", "c", names[0]), piece("", None, names[1]), piece("{}")
    (call,) = joined(streamed("q", *deltas)["response"])["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "get_time", "arguments": "{}"}


def test_trace_ids_stay_as_they_are(built):
    """Users keep ids in reward files. If a change to a parser alters one of these, CHANGELOG.md must say so."""
    ids = [trace["trace_id"][:8] for trace in table(built(*NAMED), "traces")]
    assert ids == "541b56bb 19e78867 b35904e6 08cf5563 ae31ba01 e65769c1 7649ee15 157b8272 7f0f5df0".split()

"""Model calls, made of the SDKs' own types."""

import asyncio
import json

import pytest
from support import build, jsonl, needs_module, table, view

from tracemill import Recorder, UsageError

QUESTION = {"role": "user", "content": "Weather in Oslo?\u2028"}
ARGUMENTS = '{ "city":  "Oslo", "days": 1.0 }'
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


@pytest.fixture(params=["object", "dict"])
def given(request):
    return lambda model: model if request.param == "object" else model.model_dump()


def chat(*messages, choice=None, **fields):
    choices = [
        {"index": at, "finish_reason": "stop", "message": {"role": "assistant", **message}, **(choice or {})}
        for at, message in enumerate(messages)
    ]
    usage = {"prompt_tokens": 30, "completion_tokens": 2, "total_tokens": 32}
    usage["prompt_tokens_details"] = {"cached_tokens": 20}
    body = {"id": "c", "object": "chat.completion", "created": 0, "model": "gpt", "choices": choices, "usage": usage}
    return needs_module("openai.types.chat").ChatCompletion.model_validate(body | fields)


def responses(name, *output, **fields):
    body = {
        "id": name,
        "object": "response",
        "created_at": 0,
        "model": "gpt",
        "output": [*output],
        "status": "completed",
    }
    body |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    body["usage"] = {"input_tokens": 30, "input_tokens_details": {"cached_tokens": 20}, "output_tokens": 2}
    return needs_module("openai.types.responses").Response.construct(**body | fields)


def said(text, **fields):
    part = {"type": "output_text", "text": text, "annotations": [], **fields}
    return {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": [part]}


def anthropic(*content):
    usage = {"input_tokens": 4, "cache_creation_input_tokens": 6, "cache_read_input_tokens": 20, "output_tokens": 2}
    body = {"id": "m", "type": "message", "role": "assistant", "model": "claude", "stop_reason": "end_turn"}
    return needs_module("anthropic.types").Message.model_validate(body | {"content": content, "usage": usage})


@pytest.fixture
def run(tmp_path):
    return Recorder(tmp_path / "run", token_trace=True)


def built(run):
    out = build(run.folder, run.folder.with_name("out"), strict=True)
    return table(out, "messages"), table(out, "calls")


def assert_one_branch(messages, roles):
    assert [(row["role"], row["sampled"]) for row in messages] == [(role, role == "assistant") for role in roles]
    assert [row["parent"] for row in messages] == [None, *range(len(roles) - 1)]


def counts(calls):
    return [(call["input_tokens"], call["cached_tokens"], call["output_tokens"]) for call in calls]


def test_chat_completions(run, given):
    call = {"id": "t1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    first = chat({"content": None, "reasoning_content": "Look it up", "tool_calls": [call]})
    history = [QUESTION]
    run.call(history, given(first), tools=TOOLS)
    history += [given(first.choices[0].message), {"role": "tool", "tool_call_id": "t1", "content": "Rain"}]
    tokens = [{"token": "\\xc3", "bytes": [195], "logprob": -0.5}, {"token": "!", "logprob": -0.25}]
    logprobs = {"content": [token | {"top_logprobs": []} for token in tokens]}
    run.call(history, given(chat({"content": "é!"}, choice={"logprobs": logprobs})), tools=TOOLS)

    messages, calls = built(run)
    assert_one_branch(messages, ["user", "assistant", "tool", "assistant"])
    assert messages[1]["tool_calls"] == [{"id": "t1", "name": "weather", "arguments": ARGUMENTS}]
    assert (messages[1]["reasoning"], messages[1]["logprobs"], messages[1]["token_ids"]) == ("Look it up", None, None)
    assert (messages[3]["logprobs"], messages[3]["token_bytes"]) == ([-0.5, -0.25], [b"\xc3", b"!"])
    assert counts(calls) == [(30, 20, 2)] * 2
    assert view(run.folder.with_name("out"), "sft")[0]["tools"] == TOOLS
    line = jsonl(run.folder / "tokens.jsonl")[0]
    assert list(line)[:7] == ["turn", "model", "messages", "output", "input_tokens", "output_tokens", "logprobs"]
    assert (line["messages"], line["input_tokens"], line["logprobs"], line["token_ids"]) == ([QUESTION], 10, None, None)


@pytest.mark.parametrize(
    "reply",
    [
        {"content": ""},
        {"content": None, "refusal": "No."},
        {"function_call": {"name": "weather", "arguments": "{broken"}},
        {"tool_calls": [{"id": "t", "type": "custom", "custom": {"name": "shell", "input": "ls"}}]},
    ],
)
def test_an_unusual_reply_matches_its_copy_in_the_history(run, given, reply):
    run.call([QUESTION], given(chat(reply)))
    run.call([QUESTION, given(chat(reply).choices[0].message), QUESTION], chat({"content": "Rain"}))
    assert_one_branch(built(run)[0], ["user", "assistant"] * 2)


def test_vllm_token_ids(run, given):
    run.call([QUESTION], given(chat({"content": "Rain"}, choice={"token_ids": [7, 8]}, prompt_token_ids=[1, 2, 3])))
    reply = built(run)[0][-1]
    assert (reply["token_ids"], reply["mask"]) == ([1, 2, 3, 7, 8], [False] * 3 + [True] * 2)


def test_several_choices_are_siblings_counted_once(run):
    run.call([QUESTION], chat({"content": "Rain"}, {"content": "Snow"}))
    run.idea("1", "Take a coat")
    messages, calls = built(run)
    assert [(row["content"], row["parent"], row["sampled"]) for row in messages[1:]] == [
        ("Rain", 0, True),
        ("Snow", 0, True),
    ]
    assert counts(calls) == [(30, 20, 2), (None, None, None)]
    assert not any(call["idea_ids"] for call in calls)


def test_responses(run, given):
    thought = {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Look it up"}]}
    call = {"type": "function_call", "id": "f", "call_id": "t1", "name": "weather", "arguments": ARGUMENTS}
    first = responses("one", thought, call, instructions="Be brief")
    run.call(QUESTION["content"], given(first))
    history = [QUESTION, *map(given, first.output), {"type": "function_call_output", "call_id": "t1", "output": "Rain"}]
    logprobs = [{"token": "Wet", "bytes": list(b"Wet"), "logprob": -0.5, "top_logprobs": []}]
    run.call(history, given(responses("two", said("Wet", logprobs=logprobs), instructions="Be brief")))

    messages, calls = built(run)
    assert_one_branch(messages, ["system", "user", "assistant", "tool", "assistant"])
    assert (messages[2]["reasoning"], messages[2]["tool_calls"][0]["arguments"]) == ("Look it up", ARGUMENTS)
    assert (messages[4]["content"], messages[4]["logprobs"]) == ("Wet", [-0.5])
    assert counts(calls) == [(30, 20, 2)] * 2


def test_a_hosted_tool_is_a_call_and_a_result(run, given):
    search = {"type": "web_search_call", "id": "w", "status": "completed", "action": {"type": "search", "query": "q"}}
    first = responses("one", search, said("Rain"))
    run.call([QUESTION], given(first))
    run.call([QUESTION, *map(given, first.output), QUESTION], given(responses("two", said("Still rain"))))
    assert_one_branch(built(run)[0], ["user", "assistant", "tool", "assistant", "user", "assistant"])


def test_history_held_by_the_server_is_restored_or_not_trained(run):
    run.call("One?", responses("one", said("1"), instructions="Count"))
    run.call("Two?", responses("two", said("2"), instructions="Count", previous_response_id="one"))
    run.call("Three?", responses("three", said("3"), instructions="Count", previous_response_id="two"))
    run.call("Nine?", responses("nine", said("9"), previous_response_id="eight"))
    run.call("Ten?", responses("ten", said("10"), previous_response_id="nine"))
    messages, calls = built(run)
    assert_one_branch(messages[:7], ["system", *["user", "assistant"] * 3])
    assert [(row["content"], row["sampled"]) for row in messages[8::2]] == [("9", False), ("10", False)]
    assert [call["node"] for call in calls] == [2, 4, 6, None, None]


def test_anthropic_messages(run, given):
    first = anthropic(
        {"type": "thinking", "thinking": "Look it up", "signature": "s"},
        {"type": "text", "text": "One moment"},
        {"type": "tool_use", "id": "t1", "name": "weather", "input": {"city": "Oslo", "days": None}},
    )
    system = [{"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}]
    run.call([QUESTION], given(first), system=system)
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": "Rain"}]}
    history = [QUESTION, {"role": "assistant", "content": list(map(given, first.content))}, result]
    run.call(history, given(anthropic({"type": "text", "text": "Wet"})), system=system)

    messages, calls = built(run)
    assert_one_branch(messages, ["system", "user", "assistant", "tool", "assistant"])
    assert json.loads(messages[2]["tool_calls"][0]["arguments"]) == {"city": "Oslo", "days": None}
    assert (messages[2]["reasoning"], messages[2]["logprobs"]) == ("Look it up", None)
    assert counts(calls) == [(30, 20, 2)] * 2
    assert counts(table(build(run.folder / "tokens.jsonl", run.folder.with_name("alone")), "calls")) == counts(calls)


def test_without_token_trace_only_counts_are_kept(run):
    with Recorder(run.folder) as quiet:
        quiet.call([QUESTION], chat({"content": "A secret"}), system="Another secret")
    written = b"".join(path.read_bytes() for path in run.folder.rglob("*") if path.is_file())
    assert b"secret" not in written and b"Oslo" not in written and not (run.folder / "tokens.jsonl").exists()
    run.call([QUESTION], chat({"content": "Rain"}))
    Recorder(run.folder).call([QUESTION], chat({"content": "A secret"}, usage=None))
    calls = built(run)[1]
    assert [(call["node"], call["finish_reason"]) for call in calls] == [(None, "stop"), (1, "stop"), (None, "stop")]
    assert counts(calls) == [(30, 20, 2), (30, 20, 2), (None, None, None)]


def test_an_idea_belongs_to_the_call_of_its_own_task(run):
    async def propose(name):
        run.call([QUESTION], chat({"content": name}))
        await asyncio.sleep(0)
        run.idea(name, "An idea")

    async def main():
        await asyncio.gather(*map(propose, "abc"))

    asyncio.run(main())
    run.idea("unprompted", "An idea")
    messages, calls = built(run)
    assert {messages[call["node"]]["content"]: call["idea_ids"] for call in calls} == {name: [name] for name in "abc"}


def test_what_is_not_a_call_is_refused(run):
    stream = iter([{"choices": [{"delta": {"content": "R"}}]}])
    for response in ("Rain", None, {}, {"error": "overloaded"}, stream, next(stream), {"choices": []}):
        with pytest.raises(UsageError, match="final response"):
            run.call([QUESTION], response)
    for messages in (None, QUESTION, ["Hello"], [{"content": "Hello"}], [{"role": "user", "content": b"\0"}]):
        with pytest.raises(UsageError, match="`messages`"):
            run.call(messages, chat({"content": "Rain"}))
    assert not (run.folder / "events.jsonl").exists()

"""The rules that every conversation passes, whatever its format."""

import json
import random

import pyarrow as pa
import pytest
from provider_logs import assistant, chat, function, incomplete, text, trained, user
from support import build, table, write_jsonl

from tracemill.adapters import Call, Message, ToolCall, Trace, chain
from tracemill.adapters.checker import check, may_fail
from tracemill.adapters.witness import gaps_by_token_counts, most_tokens, readings
from tracemill.model.incomplete import Gap, Incomplete, LogKind, follows, holds

TOOLS = '[{"type":"function","function":{"name":"f","parameters":{"type":"object"}}}]'
PICTURE = '[{"type":"image_url","image_url":{"url":"data:image/png;base64,AAAA"}}]'
SHORT_PROMPT, SHORT_REPLY = follows(Gap.UNCOUNTED_PROMPT), holds(Gap.UNCOUNTED_REPLY)


def system(content="Be brief."):
    return Message("system", content)


def ask(content="q", **fields):
    return Message("user", content, **fields)


def say(content="a", *ids, sampled=True, **fields):
    calls = [ToolCall(call_id, "f", "{}") for call_id in ids]
    return Message("assistant", content, tool_calls=calls or None, sampled=sampled, **fields)


def result(call_id=None, content="r", **fields):
    return Message("tool", content, tool_call_id=call_id, **fields)


def reasons(*messages, kind=LogKind.TRANSCRIPT, calls=(), tools=None):
    check(Trace(trace_id="t", messages=chain(list(messages)), calls=list(calls), log_kind=kind, tools=tools))
    return [message.incomplete for message in messages if message.sampled]


def test_a_reply_needs_a_prompt():
    no_prompt, blank = follows(Gap.NO_PROMPT), follows(Gap.EMPTY_PROMPT)
    assert reasons(say("Hello."), say("Well?"), ask(), say()) == [no_prompt, no_prompt, None]
    assert reasons(say("", "c"), result("c"), ask(), say()) == [no_prompt] * 2
    assert reasons(system(), say()) == [None]
    assert reasons(system(), say(), ask(), say(), kind=LogKind.SESSION) == [no_prompt] * 2
    assert reasons(system(), ask(" "), say(), ask(), say()) == [blank] * 2
    assert reasons(ask(), say(), ask(""), say()) == [None, blank]
    assert reasons(ask(), ask(""), say("", "c"), result("c", ""), ask(""), say()) == [None, None]


def test_in_a_session_the_model_does_not_speak_again_unasked():
    def second(reason, kind=LogKind.SESSION):
        return reasons(ask(), say(), say(), kind=kind, calls=[Call(node=1, finish_reason=reason)])[-1]

    assert second("end_turn") == follows(Gap.NO_PROMPT)
    assert [second("pause_turn"), second(None), second("end_turn", LogKind.REQUESTS)] == [None] * 3


@pytest.mark.parametrize(
    ("turns", "gap"),
    [
        ([say("", "a", "b"), result("b"), result("a")], None),
        ([say("", "a"), result("a"), result("a")], None),
        ([say("", "a", "a"), result("a"), result("a")], None),
        ([say("", None, None), result("x"), result("y")], None),
        ([say("", "a", "b"), result()], None),
        ([say("", "a", sampled=False), say("", "b", sampled=False), result("a"), result("b")], None),
        ([say('<tool_call>{"name": "f"}</tool_call>'), result("x")], None),
        ([say("[tide(port='Brest')]"), result()], None),
        ([say("go north", token_ids=[1]), result()], None),
        ([say("", "a", "b"), ask("OBSERVATION:\nr")], None),
        ([say("", "a", "b"), *[ask("<tool_response>r</tool_response>") for _ in "ab"]], None),
        ([say("", "a", "b"), ask("<tool_response>r</tool_response>")], Gap.NO_RESULT),
        ([say("", "a")], Gap.NO_RESULT),
        ([say("", "a"), ask()], Gap.NO_RESULT),
        ([say("", "a", "b"), result("a"), result("a")], Gap.NO_RESULT),
        ([say("", None, None), result(name="f")], Gap.NO_RESULT),
        ([say("", None, None, None), result(), result()], Gap.NO_RESULT),
        ([result("a")], Gap.NO_CALL),
        ([say("", "a"), result("a"), result("b")], Gap.NO_CALL),
        ([say("Let me look."), result()], Gap.NO_CALL),
        ([say("I will run main()."), result("x")], Gap.NO_CALL),
        ([say("", "a"), result("a", None)], Gap.LOST_RESULT),
    ],
)
def test_calls_and_results_pair_up(turns, gap):
    assert reasons(ask(), *turns, say(), ask(), say())[-2:] == [gap and follows(gap)] * 2


def test_a_gap_holds_only_on_its_own_branch():
    messages = [*chain([ask(), say("", "c"), say()]), result("c", parent=1), say(parent=3)]
    check(Trace(trace_id="t", messages=messages))
    assert [messages[node].incomplete for node in (2, 4)] == [follows(Gap.NO_RESULT), None]


@pytest.mark.parametrize(
    ("part", "is_lost"),
    [
        ({"type": "image"}, True),
        ({"type": "image", "text": None, "source": {"type": "base64", "media_type": "image/png"}}, True),
        ({"type": "image_url", "image_url": {"url": "__REDACTED__", "detail": "low"}}, True),
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}, True),
        ({"type": "input_image", "file_id": "file-1"}, True),
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}, False),
        ({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}, False),
    ],
)
def test_media_must_be_there(part, is_lost):
    parts = json.dumps([text("q"), part], separators=(",", ":"))
    assert reasons(ask(parts=parts), say()) == [follows(Gap.NO_MEDIA) if is_lost else None]
    columns = {"role": ["user"] * 2, "content": ["q"] * 2, "parts": [parts, json.dumps([text("q")])]}
    assert may_fail({name: pa.array(values) for name, values in columns.items()}).tolist() == [True, False]


def test_a_stop_for_a_call_needs_the_call():
    replies = [say("Looking."), say("<tool_call>f</tool_call>"), say("", "c")]
    found = [reasons(ask(), reply, calls=[Call(node=1, finish_reason="toolUse")])[0] for reply in replies]
    assert found == [holds(Gap.LOST_CALL), None, None]


DUMPS = [
    "None",
    "[object Object]",
    "<openai.Stream object at 0x7f3a>",
    "ResponseFunctionToolCall(arguments='{}', call_id='c1', name='f')",
    "[TextBlock(text='Hi', type='text')]",
    "role='user' content='Hi' name=None",
    "content='Hi' additional_kwargs={} response_metadata={}",
    "[{'role': 'user', 'content': 'Hi'}]",
    '[{"function": {"name": "f", "arguments": "{}"}, "id": "c1", "type": "function"}]',
    '{"role": "assistant", "content": "Hi"}',
    '{"tool_calls": [{"id": "c1", "function": {"name": "f", "arguments": "{}"}}]}',
    '{"id": "c1", "function": {"name": "f", "arguments": "{}"}}',
    '{"tool_call_id": "c1", "tool_name": "f", "tool_args": {}}',
    "[Function(arguments='{}', name='f')]",
    "ModelResponse(parts=[ToolCallPart(tool_name='f', tool_call_id='c1')])",
    "parts=[Part(text='Hi')] role='model'",
    "[object Promise]",
    "[[HumanMessage(content='Hi', additional_kwargs={})]]",
    "messages=[HumanMessage(content='Hi', additional_kwargs={})]",
    '{"functionCall": {"name": "f", "args": {}}}',
    '[{"toolUse": {"toolUseId": "t1", "name": "f", "input": {}}}]',
    '{"candidates": [{"content": {"role": "model", "parts": [{"text": "Hi"}]}}]}',
    '{"choices": [{"message": {"role": "assistant", "content": "Hi"}}]}',
    '{"model": "m", "message": {"role": "assistant", "content": "Hi"}, "done": true}',
    'data: {"id": "c", "choices": [{"delta": {"content": "Hi"}}]}\n\ndata: [DONE]',
]
REPLY_DUMPS = ["assistant: Hi", "Looking.\n[ChatCompletionMessageToolCall(id='c1', type='function')]"]
LOOK_ALIKES = [
    "None of them.",
    'HumanMessage(content="Hi")',
    '{"name": "f", "arguments": {}}',
    '{"tool_calls": [{"name": "f", "arguments": {}}]}',
    '{"call_id": "4711", "summary": "A complaint"}',
    "It prints\n```\nToolCall(id='c1')\n```",
    '{"role": "nurse", "content": "Hi"}',
    '{"type": ["a"], "id": 1}',
    "Why does it print [TextBlock(text='Hi', type='text')]",
    "User: Hi\nAssistant: Hello\nWho spoke first?",
    "system: Be brief.\nuser: Hi\nassistant:",
    "system: Ubuntu 22.04",
    "Human: Hi\nAI: Hello\nWho spoke first?",
    "Human: Hi\nAI: Hello\nHuman: Bye\nAI:",
    '{"candidates": []}',
    '{"choices": ["a", "b"], "answer": 1}',
    '{"candidates": [{"name": "Ada", "content": "A CV"}]}',
]


def test_dumps_are_told_from_their_look_alikes():
    for dump in DUMPS:
        assert reasons(ask(), say(dump), ask(), say()) == [holds(Gap.DUMP), follows(Gap.DUMP)], dump
        assert reasons(ask(dump), say()) == [follows(Gap.DUMP)], dump
        assert reasons(ask(dump), say("", "c"), result("c", dump), say(), kind=LogKind.SESSION) == [None] * 2, dump
    for words in LOOK_ALIKES:
        assert reasons(ask(words), say(words), kind=LogKind.REQUESTS) == [None], words
    for dump in REPLY_DUMPS:
        assert reasons(ask(), say(dump)) == [holds(Gap.DUMP)], dump
    assert reasons(system("Name the allergen, or say none."), ask(), say("None")) == [None]
    lines = "developer: Be brief.\nuser: Hi"
    assert reasons(ask(lines), say()) == [follows(Gap.DUMP)]
    assert reasons(system("Summarise."), ask(lines), say()) == [None]
    assert reasons(ask(), say(), ask("None"), say("None"), calls=[Call(node=3, finish_reason="stop")]) == [None] * 2


def test_a_prompt_that_is_a_whole_request_is_a_dump():
    body = '{"model": "m", "messages": [{"role": "user", "content": "Hi"}]}'
    for prompt in (body, "Human: Hi\nAI: Hello\nHuman: Bye"):
        assert reasons(ask(prompt), say()) == [follows(Gap.DUMP)], prompt
    assert reasons(ask("Write a request."), say(body)) == [None]


THOUGHTS = ["<think>First I", "\n<think>Easy.</think>\n"]


def test_a_thought_in_tags_needs_an_answer():
    for thought in THOUGHTS:
        assert reasons(ask(), say(thought)) == [Incomplete.ONLY_REASONING]
    for whole in ("<think>Easy.</think>\n4", "It opens with <think>"):
        assert reasons(ask(), say(whole)) == [None]


def test_the_search_on_columns_misses_nothing():
    rng = random.Random(0)
    texts = [*DUMPS, *REPLY_DUMPS, *LOOK_ALIKES, "", " ", "__REDACTED__", "<image>", "user: a\nassistant: b"]
    texts += [*THOUGHTS, *["hi"] * 40]
    failed = 0
    for _ in range(600):
        roles = rng.choices(("system", "user", "assistant", "tool"), (1, 5, 5, 1), k=rng.randint(1, 3))
        messages = chain([Message(role, rng.choice(texts), sampled=role == "assistant") for role in roles])
        columns = {name: pa.array([getattr(each, name) for each in messages]) for name in ("role", "content", "parent")}
        if any(reasons(*messages)):
            failed += 1
            assert may_fail(columns).any(), messages
    assert failed > 100


def test_plain_chats_that_are_stored_as_columns_are_checked(tmp_path):
    chats = [[user(f"q{number}"), assistant("a")] for number in range(300)]
    chats += [[user("x"), assistant("None")], [assistant("Hello.")], [user("system: S\nuser: U"), assistant("b")]]
    out = build(write_jsonl(tmp_path / "log.jsonl", [{"messages": each} for each in chats]), tmp_path / "out")
    assert incomplete(out) == [None] * 300 + [holds(Gap.DUMP), follows(Gap.NO_PROMPT), follows(Gap.DUMP)]


def test_an_image_that_no_turn_marks_may_be_any_address(tmp_path):
    records = [{"messages": [user("q"), assistant(name)], "image": name} for name in ("https://a.test/9", "python:3")]
    assert trained(build(write_jsonl(tmp_path / "log.jsonl", records), tmp_path / "out")) == ["python:3"]


def counted(*messages, tools=None, kind=LogKind.REQUESTS, usage=None, **fields):
    """The reason of the last reply, whose call has these fields."""
    call = Call(node=len(messages) - 1, extra=usage and json.dumps({"usage": usage}), **fields)
    return reasons(*messages, kind=kind, calls=[call], tools=tools)[-1]


def test_a_prompt_must_account_for_its_tokens():
    assert counted(ask(), say(), input_tokens=2000) == SHORT_PROMPT
    assert counted(ask(), say(), input_tokens=2000, tools=TOOLS) == SHORT_PROMPT
    assert counted(ask(), say(), input_tokens=700) is None
    assert counted(ask(), say(), input_tokens=2000, kind=LogKind.SESSION) is None
    assert counted(ask("7" * 2000), say(), input_tokens=2000) is None
    assert counted(ask(parts=PICTURE), say(), input_tokens=40_000) is None
    assert counted(ask(), say("", "c"), input_tokens=40_000) is None
    search = '[{"type":"web_search_20250305","name":"web_search"}]'
    assert [counted(ask(), say(), input_tokens=count, tools=search) for count in (3000, 15_000)] == [None, SHORT_PROMPT]
    assert most_tokens("a b ") == 2 and most_tokens("A1é") == 4


def test_the_first_count_says_what_unlogged_tools_take():
    def second(input_tokens, thought=10):
        calls = [Call(node=1, input_tokens=9000, output_tokens=thought), Call(node=3, input_tokens=input_tokens)]
        return reasons(ask(), say("", "c"), result("c"), say(), kind=LogKind.REQUESTS, calls=calls)[-1]

    assert [second(9100), second(14_000), second(14_000, thought=5000)] == [None, SHORT_PROMPT, None]


@pytest.mark.parametrize(
    ("model", "reasoning", "reason"),
    [
        ("gpt-4o", None, SHORT_REPLY),
        ("o3", None, None),
        ("o3", 890, None),
        ("o3", 100, SHORT_REPLY),
        ("m", 0, SHORT_REPLY),
        ("claude-opus-4-6", 0, None),
        ("Qwen/Qwen3-8B", 0, None),
    ],
)
def test_a_reply_must_account_for_its_tokens(model, reasoning, reason):
    usage = {"completion_tokens_details": {"reasoning_tokens": reasoning}}
    assert counted(ask(), say(), output_tokens=900, model=model, usage=usage) == reason


def test_a_call_log_is_held_against_its_counts(tmp_path):
    records = [
        chat("And then?", "Lost.", response={"usage": {"prompt_tokens": 3000}}),
        chat("Hi", "Whole.", response={"usage": {"prompt_tokens": 9}}),
        chat("Look.", assistant("Cut."), choice={"finish_reason": "tool_calls"}),
    ]
    assert trained(build(write_jsonl(tmp_path / "log.jsonl", records), tmp_path / "out")) == ["Whole."]


def test_a_span_that_repeats_a_prompt_with_more_tokens_left_turns_out(tmp_path):
    def span(trace, number, reply, tokens):
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.input.messages": json.dumps([user(trace)]),
            "gen_ai.output.messages": json.dumps([reply]),
            "gen_ai.usage.input_tokens": tokens,
        }
        return {"trace_id": trace, "span_id": f"{trace}{number}", "start_time": 1e9 + number, "attributes": attributes}

    calling = assistant("Looking.", tool_calls=[function("f", "{}")])
    spans = [span("a", 1, calling, 50), span("a", 2, assistant("Behind a result."), 95)]
    spans += [span("b", 3, calling, 50), span("b", 4, assistant("A retry."), 50)]
    out = build(write_jsonl(tmp_path / "spans.jsonl", spans), tmp_path / "out")
    left_out = {row["content"]: row["incomplete"] for row in table(out, "messages") if row["incomplete"]}
    assert left_out == {"Behind a result.": SHORT_PROMPT}


def test_the_rows_of_an_older_folder_are_checked(tmp_path, monkeypatch):
    lost = [user("q"), assistant("Looking.", tool_calls=[function("f", "{}")]), assistant("Lost.")]
    write_jsonl(tmp_path / "logs/chat.jsonl", [{"messages": lost}])
    write_jsonl(tmp_path / "logs/calls.jsonl", [chat("And?", "Short.", response={"usage": {"prompt_tokens": 3000}})])
    with monkeypatch.context() as patch:
        patch.setattr("tracemill.adapters.episodes.check", lambda trace: None)
        old = build(tmp_path / "logs", tmp_path / "old", workers=1)
    assert sorted(trained(old)) == ["Looking.", "Lost.", "Short."]
    manifest = json.loads((old / "manifest.json").read_text())
    (old / "manifest.json").write_text(json.dumps(manifest | {"version": "0.2.0"}))
    assert trained(build(old, tmp_path / "new", workers=1)) == ["Looking."]


def test_counts_that_are_far_within_their_limits_hide_no_gap():
    rng, objected = random.Random(0), 0
    for _ in range(500):
        messages = [ask("a" * rng.choice((0, 400, 3000)), tools=rng.choice((None, None, TOOLS)))]
        for node in range(1, rng.randint(2, 5)):
            messages.append(say("a" * rng.choice((1, 900)), *rng.choice(((), ("c",))), parent=rng.randrange(node)))
        counts = [(rng.choice((100, 760, 1000, 2400)), rng.choice((5, 260, 290, 720))) for _ in messages]
        calls = [
            Call(node=node, model="gpt-4o", input_tokens=read, output_tokens=written)
            for node, (read, written) in enumerate(counts)
            if node
        ]
        trace = Trace(trace_id="t", messages=messages, calls=calls, tools=rng.choice((None, TOOLS)))
        expected = {reading.node for reading in readings(trace) if reading.counted > reading.most}
        assert gaps_by_token_counts(trace).keys() == expected
        objected += bool(expected)
    assert 100 < objected < 450

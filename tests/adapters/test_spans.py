"""OpenTelemetry, Langfuse, completion logs and batches: each call once, linked into its conversation."""

import json
import random

import pytest
from support import build, manifest, table, view, write_jsonl

from tracemill.adapters.calls import span_files, spans
from tracemill.reading import json_array, nested_lists

ASK = {"role": "user", "content": "Tide?"}
CALL = {"id": "c", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Oban"}'}}
CALLS = {"role": "assistant", "content": None, "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "c", "content": "14:05"}
ANSWER = {"role": "assistant", "content": "At five past two."}
SCHEMA = {"name": "tide", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": SCHEMA}


@pytest.fixture
def built(tmp_path):
    def run(files, **options):
        for name, records in (files if isinstance(files, dict) else {"spans.jsonl": files}).items():
            write_jsonl(tmp_path / "logs" / name, records)
        return build(tmp_path / "logs", tmp_path / "out", **options)

    return run


def assert_is_the_tide_conversation(out):
    (row,) = view(out, "sft")
    calls, result, answer = row["completion"]
    assert row["prompt"] == [ASK] and (result["content"], answer["content"]) == ("14:05", ANSWER["content"])
    assert [call["function"] for call in calls["tool_calls"]] == [{"name": "tide", "arguments": {"port": "Oban"}}]
    assert table(out, "rejects") == [] and len(table(out, "calls")) == 2
    return row


def with_parts(message):
    if message["role"] == "tool":
        return {"role": "user", "parts": [{"type": "tool_call_response", "id": "c", "result": message["content"]}]}
    call = {"type": "tool_call", "id": "c", "name": "tide", "arguments": {"port": "Oban"}}
    part = call if "tool_calls" in message else {"type": "text", "content": message["content"]}
    return {"role": message["role"], "parts": [part]}


def flattened(prefix, value):
    if not isinstance(value, dict | list):
        return {} if value is None else {prefix: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, inner in items for key, leaf in flattened(f"{prefix}.{name}", inner).items()}


def genai(prompt, reply):
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.input.messages": json.dumps(list(map(with_parts, prompt))),
        "gen_ai.output.messages": json.dumps([with_parts(reply)]),
        "gen_ai.tool.definitions": json.dumps([TOOL]),
        "gen_ai.usage.input_tokens": 5,
    }


def openllmetry(prompt, reply):
    def plain(message):
        return message | {"tool_calls": [{"id": "c", **CALL["function"]}] if "tool_calls" in message else None}

    tools = flattened("llm.request.functions", [SCHEMA | {"parameters": json.dumps(SCHEMA["parameters"])}])
    messages = flattened("gen_ai", {"prompt": list(map(plain, prompt)), "completion": [plain(reply)]})
    return {"llm.request.type": "chat", "gen_ai.usage.prompt_tokens": 5} | tools | dict(sorted(messages.items()))


def openinference(prompt, reply):
    def wrapped(message):
        return {"message": message | {"tool_calls": [{"tool_call": CALL}] if "tool_calls" in message else None}}

    listed = {"input_messages": list(map(wrapped, prompt)), "output_messages": [wrapped(reply)]}
    listed |= {"tools": [{"tool": {"json_schema": json.dumps(TOOL)}}], "token_count": {"prompt": 5}}
    return {"openinference.span.kind": "LLM"} | dict(sorted(flattened("llm", listed).items()))


def span(name, start, attributes, parent=None, trace="t", **fields):
    ids = {"trace_id": trace, "span_id": name, "parent_span_id": parent}
    return ids | {"start_time": (1_800_000_000 + start) * 10**9, "attributes": attributes, **fields}


def otlp(listed):
    def typed(value):
        return {"intValue": str(value)} if isinstance(value, int) else {"stringValue": value}

    found = [
        {"traceId": "t", "spanId": each["span_id"], "parentSpanId": each["parent_span_id"] or ""}
        | {"startTimeUnixNano": str(each["start_time"])}
        | {"attributes": [{"key": key, "value": typed(value)} for key, value in each["attributes"].items()]}
        for each in listed
    ]
    return [{"resourceSpans": [{"scopeSpans": [{"spans": found}]}]}]


def jaeger(listed):
    found = [
        {"traceID": "t", "spanID": each["span_id"], "operationName": "chat", "startTime": each["start_time"] // 1000}
        | {"references": [{"refType": "CHILD_OF", "spanID": each["parent_span_id"]}]}
        | {"tags": [{"key": key, "value": value} for key, value in each["attributes"].items()]}
        for each in listed
    ]
    return [{"data": [{"traceID": "t", "spans": found}]}]


@pytest.mark.parametrize(("container", "vocabulary"), [(otlp, genai), (jaeger, openllmetry), (list, openinference)])
def test_nested_spans_in_two_files_are_one_conversation(built, container, vocabulary):
    first, second = vocabulary([ASK], CALLS), vocabulary([ASK, CALLS, RESULT], ANSWER)
    late = [span("2", 2, second), span("outer", 1, first), span("http", 1, {"gen_ai.conversation.id": "x"}, "1")]
    out = built({"a.jsonl": container(late), "b.jsonl": container([span("1", 1, first, "outer"), late[0]])})
    assert assert_is_the_tide_conversation(out)["tools"] == [TOOL]
    assert [(trace["input_tokens"], trace["logged_id"]) for trace in table(out, "traces")] == [(10, "t")]


@pytest.mark.parametrize("vocabulary", [openllmetry, openinference])
@pytest.mark.parametrize("waiting", [span_files.MAX_WAITING_BYTES, 1])
def test_long_conversations_keep_their_order(built, monkeypatch, vocabulary, waiting):
    monkeypatch.setattr(span_files, "MAX_WAITING_BYTES", waiting)
    turns = [{"role": ("user", "assistant")[at % 2], "content": str(at)} for at in range(24)]
    listed = [span(str(at), at, vocabulary(turns[:at], turns[at])) for at in range(1, 24, 2)]
    if waiting > 1:
        random.Random(0).shuffle(listed)
    (row,) = view(built(listed, workers=1), "sft")
    assert row["prompt"] + row["completion"] == turns


def long_export(shape):
    """Returns 20 conversations of two calls, each call within a span that repeats it. The two kinds lie apart."""
    listed = {"outer": [], "inner": []}
    for at in range(20):
        ask = {"role": "user", "content": f"Tide {at}?"}
        for turn, call in enumerate([genai([ask], CALLS), genai([ask, CALLS, RESULT], ANSWER)]):
            name, start = f"{at}.{turn}", 10 * at + 2 * turn
            listed["outer"].append(span(f"around {name}", start, call))
            listed["inner"].insert(0, span(name, start + 1, call, parent=f"around {name}"))
    if shape == "otlp":
        scopes = [otlp(each)[0]["resourceSpans"][0]["scopeSpans"][0] for each in (*listed.values(), [])]
        return [{"resourceSpans": [{"resource": {}, "scopeSpans": scopes, "schemaUrl": "u"}]}]
    if shape == "jaeger":
        return jaeger([*listed["outer"], *listed["inner"]])[0] | {"total": 0, "errors": None}
    observations = [
        {"id": each["span_id"], "traceId": "t", "parentObservationId": each["parent_span_id"], "type": "GENERATION"}
        | {"startTime": each["start_time"], "input": each["attributes"]["gen_ai.input.messages"]}
        | {"output": each["attributes"]["gen_ai.output.messages"]}
        for each in (*listed["outer"], *listed["inner"])
    ]
    return {"data": observations, "meta": {"page": 1}}


@pytest.mark.parametrize(("shape", "indent"), [("otlp", None), ("jaeger", 1), ("langfuse", None)])
def test_a_long_document_is_read_span_by_span(tmp_path, monkeypatch, shape, indent):
    def built_from(text, **options):
        (log := tmp_path / "export.json").write_text(text)
        out = build(log, tmp_path / "out", workers=1, fresh=True, **options)
        return sorted(map(repr, table(out, "messages"))), [row["reason"] for row in table(out, "rejects")]

    whole, _ = built_from(text := json.dumps(long_export(shape), indent=indent))
    assert len(whole) == 80
    monkeypatch.setattr(nested_lists, "LONG_BYTES", 8000)
    monkeypatch.setattr(json_array, "BLOCK", 500)
    monkeypatch.setattr(span_files, "MAX_WAITING_BYTES", 4000)
    assert built_from(text, max_record_mb=0.01) == (whole, [])
    # Damage costs only the span that it lies in, whose call is then read from the span around it.
    messages, (reason,) = built_from(text.replace('"7.1"', '"7.1', 1))
    assert len(messages) == 80 and reason.startswith("not valid JSON")
    messages, (reason,) = built_from(text[:-1])
    assert messages == whole and "cut off" in reason


def test_a_subagent_has_its_own_trace_and_a_failed_tool_is_counted(built):
    tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.call.id": "c"}
    out = built(
        [
            span("1", 1, genai([ASK], CALLS)),
            span("sub", 3, genai([ASK | {"content": "Look it up."}], ANSWER), "tool"),
            span("tool", 2, tool, "1", status={"code": "ERROR"}),
            span("2", 4, genai([ASK, CALLS, RESULT], ANSWER)),
        ]
    )
    main, sub = table(out, "traces")
    assert (main["agent"], main["replies"], main["failed_calls"]) == ("main", 2, 1)
    assert (sub["agent"], sub["replies"], sub["family"]) == ("subagent", 1, main["task_key"])


def test_an_agent_that_ran_during_a_tool_is_a_subagent(built):
    def lasting(name, start, end, operation):
        return span(name, start, {"gen_ai.operation.name": operation}, end_time=(1_800_000_000 + end) * 10**9)

    agents = [lasting("main", 0, 9, "invoke_agent"), lasting("sub", 3, 5, "invoke_agent")]
    calls = [span("1", 1, genai([ASK], CALLS), "main"), span("2", 4, genai([ASK], ANSWER), "sub")]
    out = built([*calls, lasting("tool", 2, 6, "execute_tool"), *agents])
    assert [(trace["agent"], trace["logged_id"]) for trace in table(out, "traces")] == [
        ("main", "t"),
        ("subagent", "t:tool"),
    ]


def test_like_rollouts_stay_in_their_own_traces(built):
    first = [span("1", at, genai([ASK], CALLS), trace=name) for at, name in enumerate("xy")]
    out = built([*first, span("2", 5, genai([ASK, CALLS, RESULT], ANSWER), trace="y")])
    assert [(trace["logged_id"], trace["replies"]) for trace in table(out, "traces")] == [("x", 1), ("y", 2)]


def test_a_reply_that_comes_back_split_or_under_other_ids_is_recognised(built):
    def calls(*ids):
        return {"role": "assistant", "parts": [{"type": "tool_call", "id": each, "name": "tide"} for each in ids]}

    results = [RESULT | {"tool_call_id": each} for each in "ab"]
    first = genai([ASK], ANSWER) | {"gen_ai.output.messages": json.dumps([calls("a"), calls("b")])}
    second = genai([], ANSWER) | {"gen_ai.input.messages": json.dumps([ASK, calls("fc_1"), calls("fc_2"), *results])}
    (row,) = view(built([span("1", 1, first), span("2", 2, second)]), "sft")
    assert [message["role"] for message in row["completion"]] == ["assistant", "tool", "tool", "assistant"]


def test_a_span_that_is_not_whole_costs_only_itself(built):
    cut = genai([ASK], ANSWER)
    cut["gen_ai.input.messages"] = cut["gen_ai.input.messages"][:30]
    gapped = {key: value for key, value in openllmetry([ASK, CALLS, RESULT], ANSWER).items() if "prompt.1" not in key}
    hidden = openinference([ASK | {"content": "__REDACTED__"}], ANSWER)
    listed = [cut, gapped, hidden, genai([RESULT], ANSWER), genai([ASK], ANSWER)]
    out = built(otlp([span(str(at), at, attributes) for at, attributes in enumerate(listed)]))
    assert [reject["reason"][:6] for reject in table(out, "rejects")] == ["span 0", "span 1", "span 2"]
    assert [row["prompt"] for row in view(out, "sft")] == [[ASK]]


def downloaded(*calls, scores=(), **fields):
    observations = [
        {"id": f"o{at}", "traceId": "t", "type": "GENERATION", "parentObservationId": None, "model": "m"}
        | {"startTime": f"2026-01-01T00:00:0{at}Z", "input": json.dumps(sent), "output": received, **fields}
        for at, (sent, received) in enumerate(calls)
    ]
    return [{"trace": {"id": "t", "projectId": "p", "scores": scores}, "observations": observations[::-1]}]


LANGCHAIN = {"role": "assistant", "content": "", "additional_kwargs": {"tool_calls": [CALL]}}
VERCEL = {"toolCallId": "c", "toolName": "tide", "input": {"port": "Oban"}}
VERCEL_RESULT = {"type": "tool-result", "toolCallId": "c", "output": {"type": "text", "value": "14:05"}}
ITEM = {"type": "function_call", "call_id": "c", **CALL["function"]}
GEMINI = [
    {"role": "user", "parts": [{"text": "Tide?"}]},
    {"role": "model", "parts": [{"function_call": {"name": "tide", "args": {"port": "Oban"}}}]},
    {"role": "user", "parts": [{"function_response": {"name": "tide", "response": {"output": "14:05"}}}]},
]
FRAMEWORKS = {
    "openai": [
        ({"messages": [ASK], "tools": [TOOL]}, CALLS),
        ({"messages": [ASK, CALLS, RESULT], "tools": [TOOL]}, ANSWER),
    ],
    "langchain": [
        ([ASK, {"role": "tool", "content": TOOL}], LANGCHAIN),
        ([ASK, LANGCHAIN, RESULT, {"role": "tool", "content": TOOL}], json.dumps(ANSWER)),
    ],
    "vercel": [
        ([ASK], [VERCEL]),
        (
            [ASK, CALLS | {"tool_calls": None, "content": [VERCEL]}, {"role": "tool", "content": [VERCEL_RESULT]}],
            ANSWER["content"],
        ),
    ],
    "responses": [
        ("Tide?", {"object": "response", "output": [ITEM]}),
        (
            [ASK, ITEM, {"type": "function_call_output", "call_id": "c", "output": "14:05"}],
            {"type": "message"} | ANSWER,
        ),
    ],
    "gemini": [({"contents": GEMINI[:1]}, {"content": GEMINI[1]}), ({"contents": GEMINI}, {"message": ANSWER})],
    "only new messages": [([ASK], [with_parts(CALLS)]), ([with_parts(RESULT)], [with_parts(ANSWER)])],
}


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_langfuse_reads_each_framework(built, name):
    assert_is_the_tide_conversation(built(downloaded(*FRAMEWORKS[name])))


@pytest.mark.parametrize(("reward", "wanted"), [(None, None), ("helpful", 0.5)])
def test_a_langfuse_score_is_the_reward_only_if_named(built, reward, wanted):
    scores = [{"name": "toxicity", "value": 0.9}, {"name": "helpful", "value": 0.5, "observationId": "o0"}]
    usage = {"input": 3, "input_cache_read": 4, "output": 1, "output_reasoning": 1, "total": 9}
    (trace,) = table(built(downloaded(([ASK], ANSWER), scores=scores, usageDetails=usage), reward=reward), "traces")
    assert (trace["reward"], trace["input_tokens"], trace["output_tokens"]) == (wanted, 7, 2)
    assert json.loads(trace["rewards"])["toxicity"]["score"] == 0.9


def test_an_output_of_an_unknown_shape_is_not_trained(built):
    out = built(downloaded(([ASK], {"result": {"text": "x"}}), ([ASK], ANSWER)))
    assert [row["completion"] for row in view(out, "sft")] == [[ANSWER]]


def completion(message, name="r"):
    return {"id": name, "choices": [{"message": message, "finish_reason": "stop"}]}


def test_completion_logs_train_the_text_that_the_model_wrote(built):
    written = "<function=tide>\n<parameter=port>Oban</parameter>\n"
    later = [ASK, ANSWER | {"content": written + "</function>"}, ASK | {"content": "14:05"}]
    calls = {"b": ([ASK], CALLS, ANSWER | {"content": written}), "a": (later, ANSWER, ANSWER)}
    files = {
        f"run/{name}.json": [
            {"messages": sent, "tools": [TOOL], "kwargs": {"api_key": "hush"}, "timestamp": 1.8e9 + len(sent)}
            | {"response": completion(parsed, name), "raw_response": completion(raw, name)}
        ]
        for name, (sent, parsed, raw) in calls.items()
    }
    out = built(files)
    (row,) = view(out, "sft")
    assert row["prompt"] + row["completion"] == [*later, ANSWER] and not row["tools"]
    assert "hush" not in str(table(out, "calls"))


def request(name, text):
    return {"custom_id": name, "url": "/v1/chat/completions", "body": {"messages": [ASK | {"content": text}]}}


def result(name, text):
    body = completion(ANSWER | {"content": text}, text)
    return {"id": text, "custom_id": name, "response": {"status_code": 200, "body": body}, "error": None}


def pairs(out):
    return sorted((row["prompt"][0]["content"], row["completion"][0]["content"]) for row in view(out, "sft"))


def test_batches_join_on_ids_and_where_those_recur_on_file_names(built):
    failed = {"id": "x", "custom_id": "3", "response": None, "error": {"code": "batch_expired"}}
    message = {"id": "m", "content": [{"type": "text", "text": "A"}], "stop_reason": "end_turn"}
    out = built(
        {
            "inputs/a.jsonl": [request("1", "a1"), request("2", "a2"), request("3", "a3"), request("4", "a4")],
            "inputs/b.jsonl": [request("1", "b1"), {"custom_id": "5", "params": {"messages": [ASK]}}],
            "outputs/a.jsonl": [result("2", "A2"), failed, result("1", "A1")],
            "outputs/b.jsonl": [
                result("1", "B1"),
                {"custom_id": "5", "result": {"type": "succeeded", "message": message}},
            ],
            "outputs/c.jsonl": [result("1", "whose?"), result("9", "nobody's")],
        }
    )
    assert pairs(out) == [("Tide?", "A"), ("a1", "A1"), ("a2", "A2"), ("b1", "B1")]
    assert [reject["reason"].split()[0] for reject in table(out, "rejects")] == ["several", "no"]
    assert manifest(out)["counts"]["skipped"] == {"a request whose result is not among the sources": 1}


@pytest.mark.parametrize("held", ["test", "val"], ids=["read first", "read last"])
@pytest.mark.parametrize("form", ["spans", "batch"])
def test_files_that_are_read_together_keep_their_own_splits(built, form, held):
    files = {}
    for at, name in enumerate(sorted(["train", held])):
        if form == "spans":
            asked = genai([ASK | {"content": name}], ANSWER)
            files[f"{name}.jsonl"] = [span("1", at, asked, trace=name)]
        else:
            files |= {f"{name}.jsonl": [request(name, name)], f"batch_{at}f_output.jsonl": [result(name, "A" + name)]}
    out = built(files)
    for name in ("train", held):
        assert [row["prompt"][0]["content"] for row in view(out, "sft", name)] == [name]


def test_a_held_out_span_does_not_go_on_a_conversation_that_is_trained(built):
    later = genai([ASK, ANSWER, ASK | {"content": "held"}], ANSWER | {"content": "secret"})
    out = built({"train.jsonl": [span("1", 0, genai([ASK], ANSWER))], "val.jsonl": [span("2", 5, later, trace="v")]})
    assert [row["completion"][-1]["content"] for row in view(out, "sft", "val")] == ["secret"]
    assert "secret" not in str(view(out, "sft", "train"))


def test_lines_of_completion_logs_stay_a_call_log(built):
    records = [{"messages": [ASK], "response": completion(ANSWER, name), "latency_sec": 1} for name in "ab"]
    assert [trace["format"] for trace in table(built({"calls.json": records}), "traces")] == ["call-log"] * 2


def test_a_call_is_linked_before_other_spans_crowd_out_its_wrapper(built, monkeypatch):
    monkeypatch.setattr(spans, "_MAX_FACTS", 20)
    call = genai([ASK], ANSWER) | {"gen_ai.operation.name": "generate_text"}
    others = [span(f"http{at}", 2, {}) for at in range(50)]
    assert len(table(built([span("1", 1, call, "0"), span("0", 0, call), *others], workers=1), "calls")) == 1


TOO_LARGE = "<truncated due to size exceeding limit>"
HELD_IMAGE = {"type": "image_url", "image_url": {"url": "@@@langfuseMedia:type=image/png|id=a|source=bytes@@@"}}


@pytest.mark.parametrize(
    "call",
    [
        (TOO_LARGE, ANSWER),
        ([ASK], TOO_LARGE),
        ([ASK], "<generator object reply at 0x7f3a>"),
        ([ASK | {"content": "[Scrubbed due to 'password']"}], ANSWER),
        ([ASK | {"content": [HELD_IMAGE]}], ANSWER),
        ([ASK | {"content": [{"type": "image"}]}], ANSWER),
        ({"input": "And Wick?", "chat_history": [ASK]}, ANSWER),
        ({"input": "And Wick?", "conversation": "conv_1"}, ANSWER),
        ({"input": "And Wick?", "prompt": {"id": "pmpt_1"}}, ANSWER),
        ([ASK], {"generations": [[{"text": "At", "generation_info": {"finish_reason": "content_filter"}}]]}),
        ([ASK], {"content": {"role": "model", "parts": [{"text": "At"}]}, "partial": True}),
    ],
)
def test_a_call_that_is_not_logged_whole_is_stored_and_not_trained(built, call):
    out = built(downloaded(call))
    assert view(out, "sft") == [] and len(table(out, "calls")) == 1


def test_what_a_span_says_beside_its_messages(built):
    def with_settings(**settings):
        return openinference([ASK], ANSWER) | {"llm.invocation_parameters": json.dumps(settings)}

    attributes = [
        with_settings(system="Be brief."),
        with_settings(previous_response_id="resp_0"),
        genai([ASK], ANSWER) | {"error.type": "CancelledError"},
        genai([ASK], ANSWER) | {"gen_ai.system_instructions": '[{"type": "text", "content": "Be br'},
    ]
    out = built([span(f"s{at}", at, each, trace=f"t{at}") for at, each in enumerate(attributes)])
    assert [row["prompt"][0]["content"] for row in view(out, "sft")] == ["Be brief."]
    assert (len(table(out, "traces")), len(table(out, "rejects"))) == (3, 1)


PYDANTIC_STREAM = {"model_request_parameters": "{}", "gen_ai.response.time_to_first_chunk": 0.1}
ANTHROPIC = {"gen_ai.provider.name": "anthropic"}
BUILT_IN = {"id": "s", "name": "mcp_server:tides", "builtin": True}
SERVER_ROUND = [{"type": "tool_call", **BUILT_IN}, {"type": "tool_call_response", "result": "14:05", **BUILT_IN}]


def output(*parts, **fields):
    reply = with_parts(ANSWER)
    return {"gen_ai.output.messages": json.dumps([reply | {"parts": [*parts, *reply["parts"]]} | fields])}


@pytest.mark.parametrize(
    ("writer", "bad", "reason"),
    [
        (PYDANTIC_STREAM, output(), "aborted"),
        (PYDANTIC_STREAM, {"gen_ai.usage.output_tokens": None}, "aborted"),
        (PYDANTIC_STREAM, output(*SERVER_ROUND, finish_reason="stop"), "as a framework rewrote it"),
        (ANTHROPIC, output(finish_reason=""), "aborted"),
        (ANTHROPIC, {"gen_ai.tool.definitions": '[{"name": "web_search"}]'}, "whose calls the tracing tool drops"),
    ],
)
def test_a_writers_own_sign_of_a_bad_reply_costs_only_that_reply(built, writer, bad, reason):
    good = genai([ASK], ANSWER) | writer | output(finish_reason="stop") | {"gen_ai.usage.output_tokens": 6}
    out = built([span("good", 0, good), span("bad", 1, good | bad, trace="other")])
    whole, *others = [row["incomplete"] for row in table(out, "messages") if row["sampled"]]
    assert whole is None and others and all(each.endswith(reason) for each in others)


def test_streams_are_whole_where_the_server_never_counts_them(built):
    out = built([span("s", 0, genai([ASK], ANSWER) | PYDANTIC_STREAM | output(finish_reason="stop"))])
    assert len(view(out, "sft")) == 1


@pytest.mark.parametrize(
    ("response", "order"), [("chatcmpl-1", ["Be kind.", "Be brief."]), ("resp_1", ["Be brief.", "Be kind."])]
)
def test_instructions_stand_where_the_api_puts_them(built, response, order):
    apart = {"gen_ai.system_instructions": "Be brief.", "gen_ai.response.id": response}
    out = built([span("s", 0, genai([{"role": "system", "content": "Be kind."}, ASK], ANSWER) | apart)])
    assert [row["content"] for row in table(out, "messages") if row["role"] == "system"] == order

"""The signs by which each writer's log shows that a reply is not the model's own, or not whole, or had more context."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import build, table, view, write_jsonl

from tracemill import TracemillError
from tracemill.adapters.transcripts.python_calls import python_calls

PNG = "iVBORw0KGgo="
CALL = {"id": "c", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Oban"}'}}


def said(role, content, **keys):
    return {"role": role, "content": content, **keys}


ASK, ANSWER = said("user", "Tide?"), said("assistant", "At two.")
CALLS, RESULT = said("assistant", "Looking.", tool_calls=[CALL]), said("tool", "14:00", tool_call_id="c")


@pytest.fixture
def built(tmp_path):
    """Builds from files by name, each a list of lines. A bare list is the one file."""

    def run(files, **options):
        for name, records in (files if isinstance(files, dict) else {"log.jsonl": files}).items():
            write_jsonl(tmp_path / "logs" / name, records)
        return build(tmp_path / "logs", tmp_path / "out", workers=1, views=["sft"], **options)

    return run


def trained(out):
    rows = view(out, "sft")
    return sorted(turn["content"] for row in rows for turn in row["completion"] if turn["role"] == "assistant")


def texts(out):
    """The texts of each row, from its prompt to its last reply."""
    return sorted([turn["content"] for turn in row["prompt"] + row["completion"]] for row in view(out, "sft"))


def column(out, name, key):
    return [row[key] for row in table(out, name)]


# Spans


def span(name, attributes, parent=None, trace=None):
    encoded = {key: json.dumps(value) if isinstance(value, list | dict) else value for key, value in attributes.items()}
    return {"trace_id": trace or name, "span_id": name, "parent_span_id": parent, "attributes": encoded}


def parts(role, *content, **keys):
    listed = [{"type": "text", "content": part} if isinstance(part, str) else part for part in content]
    return {"role": role, "parts": listed, **keys}


def genai(reply, prompt=None, **keys):
    reply = parts("assistant", reply, **keys) if isinstance(reply, str) else reply
    prompt = prompt or [parts("user", "Tide?")]
    return {"gen_ai.operation.name": "chat", "gen_ai.input.messages": prompt, "gen_ai.output.messages": [reply]}


def openinference(sent, received, **listed):
    roles = {"llm.input_messages.0.message.role": "user", "llm.output_messages.0.message.role": "assistant"}
    return {"openinference.span.kind": "LLM", "input.value": sent, "output.value": received} | (listed or roles)


def completion(message, reason="stop", **keys):
    return {"choices": [{"message": message, "finish_reason": reason}], **keys}


def test_a_span_ends_by_every_stop_reason_that_it_gives(built):
    streamed, langchain = {"gen_ai.is_streaming": True}, {"traceloop.association.properties.ls_provider": "anthropic"}
    request = {"messages": [ASK], "stream": True}
    calls = [
        genai("whole", finish_reason="stop") | streamed,
        genai("whole by LangChain", finish_reason="") | streamed | langchain,
        genai("broken", finish_reason="") | streamed,
        genai("refused") | {"anthropic.message.stop_reason": "refusal"},
        genai("abandoned") | {"anthropic.request.id": "r", "gen_ai.request.stream": True},
        genai("two reasons", finish_reason="stop") | {"gen_ai.response.finish_reasons": ["length"]},
        genai("shortened", finish_reason="stop") | {"anthropic.content.truncated": True},
        openinference(request, completion(said("assistant", "joined chunks"), None)),
        openinference(request, said("assistant", "no end", type="message", stop_reason=None)),
    ]
    out = built([span(str(at), call) for at, call in enumerate(calls)])
    assert trained(out) == ["whole", "whole by LangChain"] and len(table(out, "calls")) == len(calls)


def test_instructions_that_are_logged_apart_stand_before_the_reply(built):
    apart = {"gen_ai.system_instructions": [{"type": "text", "content": "Be brief."}]}
    agent = {"gen_ai.operation.name": "invoke_agent"} | apart
    out = built(
        [
            span("1", genai("both", [parts("system", "Be kind."), parts("user", "Tide?")]) | apart),
            span("2", genai("repeated", [parts("system", "Be brief."), parts("user", "Tide?")]) | apart),
            span("3", genai("the agent's"), "agent", "t"),
            span("4", genai("a helper's"), "guard", "t"),
            span("guard", {}, "agent", "t"),
            span("agent", agent, None, "t"),
        ]
    )
    assert texts(out) == [
        ["Be brief.", "Tide?", "repeated"],
        ["Be brief.", "Tide?", "the agent's"],
        ["Be kind.", "Be brief.", "Tide?", "both"],
    ]


def test_parts_are_read_as_the_model_wrote_and_saw_them(built):
    call = {"type": "tool_call", "id": "c", "name": "tide", "arguments": {"port": "Oban"}}
    summary = {"type": "reasoning", "content": json.dumps([{"type": "summary_text", "text": "Easy."}])}

    def prompt(*result):
        again = json.dumps({"type": "tool_use", "id": "c", "name": "tide", "input": {"port": "Oban"}})
        answered = parts("user", {"type": "tool_call_response", "id": "c", "response": list(result)})
        return [parts("user", "Tide?"), parts("assistant", "Looking.", again, call), answered]

    out = built(
        [
            span("1", genai(parts("assistant", summary, "At ", "two", "."), prompt({"type": "text", "text": "14:00"}))),
            span("2", genai("behind a lost image", prompt({"type": "image"}))),
            span("3", genai("behind lost pages", prompt({"type": "web_search_result", "title": "Tides"}))),
        ]
    )
    assert texts(out) == [["Tide?", "Looking.", "14:00", "At two."]]
    assert [(row["reasoning"], row["summarised"]) for row in table(out, "messages") if row["reasoning"]] == [
        ("Easy.", True)
    ]


def test_openinference_takes_the_fuller_of_its_two_copies(built):
    def listed(first, *messages):
        prompt = {f"llm.input_messages.{at}.message": message for at, message in enumerate(messages, first)}
        every = prompt | {"llm.output_messages.0.message": ANSWER}
        return {f"{name}.{key}": value for name, message in every.items() for key, value in message.items()}

    flat = listed(0, said("system", "Be brief."), ASK, said("assistant", "Looking."), said("tool", "14:00"))
    no_instructions = {"object": "response", "output": []}
    out = built(
        [
            span("1", openinference({"messages": [ASK, CALLS, RESULT]}, "At two.", **flat)),
            span("2", openinference([ASK], no_instructions, **listed(1, ASK))),
            span("3", openinference([ASK], no_instructions | {"instructions": "Lost."}, **listed(1, ASK))),
        ]
    )
    assert texts(out) == [["Be brief.", "Tide?", "Looking.", "14:00", "At two."], ["Tide?", "At two."]]
    assert sum(map(bool, column(out, "messages", "tool_calls"))) == 1 and len(table(out, "rejects")) == 1


def test_the_ai_sdk(built):
    call = {"toolCallId": "c", "toolName": "tide", "input": {"port": "Oban"}}
    result = {"type": "tool-result", "toolCallId": "c", "output": {"type": "text", "value": "14:00"}}
    later = [ASK, said("assistant", [call | {"type": "tool-call"}]), said("tool", [result])]
    image = {"type": "file", "mediaType": "image/png", "data": PNG}

    def step(messages, reason, **output):
        tools = [json.dumps({"type": "function", "name": "tide", "inputSchema": {"type": "object"}})]
        fixed = {"ai.operationId": "ai.streamText.doStream", "ai.model.id": "m", "ai.usage.outputTokens": 9}
        sent = {"ai.prompt.messages": messages, "ai.prompt.tools": tools, "ai.response.finishReason": reason}
        return fixed | sent | {f"ai.response.{name}": value for name, value in output.items()}

    out = built(
        [
            span("0", {"ai.operationId": "ai.streamText", "ai.response.text": "At two."}, None, "t"),
            span("1", step([ASK], "tool-calls", toolCalls=[call | {"input": '{"port":"Oban"}'}]), "0", "t"),
            span("2", {"ai.toolCall.name": "tide", "ai.toolCall.id": "c"}, "0", "t"),
            span("3", step(later, "stop", text="At two.", reasoning="Easy."), "0", "t"),
            span("4", step([said("user", "Ebb?")], "unknown", text="Half")),
            span("5", step([said("user", [image])], "stop", text="Red.")),
        ]
    )
    (row,) = view(out, "sft")
    asked, answered, reply = row["completion"]
    assert asked["tool_calls"][0]["function"] == {"name": "tide", "arguments": {"port": "Oban"}}
    assert (answered["content"], reply["content"], reply["reasoning_content"]) == ("14:00", "At two.", "Easy.")
    assert row["tools"][0]["function"]["parameters"] == {"type": "object"}
    assert [(call["model"], call["output_tokens"]) for call in table(out, "calls")] == [("m", 9)] * 4
    assert any("image_url" in (logged or "") for logged in column(out, "messages", "parts"))


def test_mlflow(built):
    def logged(name, kind, sent, received):
        values = {"spanType": kind, "spanInputs": sent, "spanOutputs": received}
        values["chat.tokenUsage"] = {"output_tokens": 9}
        return span(name, {f"mlflow.{key}": json.dumps(value) for key, value in values.items()}, trace="t")

    claude = said("assistant", [{"type": "text", "text": "At two."}], type="message", stop_reason="end_turn")
    spans = [
        logged("0", "CHAIN", {"input": "Tide?"}, "not a reply"),
        logged("1", "CHAT_MODEL", {"messages": [ASK]}, completion(CALLS, "tool_calls")),
        logged("2", "TOOL", {"port": "Oban"}, "14:00"),
        logged("3", "LLM", {"messages": [ASK, CALLS, RESULT]}, claude),
    ]
    out = built({"trace.json": [{"info": {"trace_id": "t"}, "data": {"spans": spans}}]})
    assert texts(out) == [["Tide?", "Looking.", "14:00", "At two."]]
    assert column(out, "calls", "output_tokens") == [9, 9] and table(out, "rejects") == []


def test_langfuse(built):
    def gemini(text, reason):
        return {"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}, "finish_reason": reason}]}

    logged = [
        {"input": [ASK, CALLS, said("tide", "14:00")], "output": "by the tool's name"},
        {"input": [ASK], "output": gemini("stopped", 1)},
        {"input": [ASK], "output": gemini("unsafe", 3)},
        {"input": [ASK], "output": "filtered", "metadata": {"finish_reason": "content_filter"}},
        {"input": [ASK], "output": said("assistant", "no arguments", tool_calls=[{"id": "c", "name": "tide"}])},
    ]
    fixed = {"type": "GENERATION", "parentObservationId": None}
    out = built([each | fixed | {"id": str(at), "traceId": str(at)} for at, each in enumerate(logged)])
    assert trained(out) == ["by the tool's name", "stopped"] and table(out, "rejects") == []


# Batches and completion logs


def test_a_result_never_joins_the_request_of_another_batch(built):
    def request(text):
        return [{"custom_id": "1", "body": {"messages": [said("user", text)]}}]

    def result(text):
        body = completion(said("assistant", text), id=text)
        return [{"custom_id": "1", "response": {"body": body}, "error": None}]

    named = {"a/x_input.jsonl": request("x?"), "a/x_output.jsonl": result("x"), "a/w_output.jsonl": result("w")}
    unnamed = {"b/asked.jsonl": request("y?"), "b/first.jsonl": result("y"), "b/second.jsonl": result("z")}
    alone = {"c/asked.jsonl": request("v?"), "c/batch_123.jsonl": result("v")}
    out = built(named | unnamed | alone)
    assert texts(out) == [["v?", "v"], ["x?", "x"]] and len(table(out, "rejects")) == 3


def test_a_completion_log_keeps_native_calls_and_usage_and_drops_tool_classes(built):
    response = completion(CALLS, "tool_calls", usage={"completion_tokens": 21})
    fixed = {"messages": [ASK], "latency_sec": 1, "response": response}
    logs = [
        {"raw_response": completion(CALLS | {"tool_calls": [{}]}, "tool_calls")},
        {"raw_response": completion(said("assistant", "<function=tide>"))},
        {"tools": [{"kind": "TideTool", "action_type": "TideAction"}]},
    ]
    out = built({f"{at}/m.json": [fixed | log | {"timestamp": at + 1}] for at, log in enumerate(logs)})
    assert trained(out) == ["<function=tide>\n</function>", "Looking.", "Looking."]
    assert column(out, "traces", "tool_calls") == [1, None, 1] and column(out, "calls", "output_tokens") == [21] * 3
    assert column(out, "traces", "tools") == [None] * 3


# Chat files


def test_the_ways_in_which_datasets_write_calls(built):
    function, ending = CALL["function"], [said("environment", "14:00"), ANSWER]
    tagged = f"Looking.\n<tool_call>{json.dumps(function)}</tool_call>"
    schema = json.dumps([{"name": "tide", "description": "Declared.", "parameters": {"type": "object"}}])
    thought = said("assistant", "", reasoning_content="Hm.")
    conversations = [
        [ASK, thought, said("assistant", "Looking."), said("assistant", "", function_call=function), *ending],
        [ASK, said("function_call", tagged), *ending],
        [ASK | {"functions": schema}, said("assistant", "Looking.", function_calls='tide(port="Oban")'), *ending],
        [ASK, said("assistant", "Looking.", tool_calls=[{"name": "tide", "args": {"port": "Oban"}}]), *ending],
        [ASK, said("assistant", "Unread.", function_calls="tide(port)"), *ending],
    ]
    out = built([{"messages": messages} for messages in conversations])
    assert texts(out) == [["Tide?", "Looking.", "14:00", "At two."]] * 4
    for row in view(out, "sft"):
        assert [call["function"]["arguments"] for call in row["completion"][0]["tool_calls"]] == [{"port": "Oban"}]
    assert ["Declared." in (tools or "") for tools in column(out, "traces", "tools")].count(True) == 1


def test_calls_written_as_python_come_back_as_they_were():
    chance = random.Random(1)

    def value(depth):
        plain = chance.choice([None, True, -3, 2.5, "", "a'b\"c\n)", "é\\d", "\u2028"])
        nested = [[value(depth - 1)], {"k": value(depth - 1)}] if depth else []
        return chance.choice([plain, *nested])

    for _ in range(100):
        calls = [{"name": name, "arguments": {"x": value(3)}} for name in ("a.b", "get-c")]
        for spell in (repr, json.dumps):
            assert python_calls("\n".join(f"{c['name']}(x={spell(c['arguments']['x'])})" for c in calls)) == calls
    for text in ("f(1)", "f(x=y)", "f(x=1)(y=2)", "f(**k)", "f(x={1})", "f(x=" + "[" * 999 + ")", "Hello."):
        assert python_calls(text) is None


def test_no_reply_is_trained_without_what_lies_beside_its_messages(built):
    def chat(reply, *turns, **keys):
        return {"messages": [ASK, *turns, said("assistant", reply)], **keys}

    use = said("assistant", [{"type": "tool_use", "id": "c", "name": "tide", "input": {}}], weight=0)
    amp = said("user", [{"type": "tool_result", "toolUseID": "c", "run": {"result": "14:00"}}])
    # Enough plain records that they are read in bulk.
    wrapped = [chat(f"wrapped {at}", run={"system_prompt": "Be brief."}) for at in range(70)]
    out = built(
        [
            *wrapped,
            chat("a machine's", env={"system": "Debian 12"}),
            chat("behind Amp's result", use, amp),
            {"messages": [ASK, said("assistant", "cancelled", state={"type": "cancelled"})]},
            chat("behind a mention", ASK | {"fileMentions": {"files": [{"content": "Tides are in the table."}]}}),
            {"messages": [ASK, said("assistant", "Rate limit exceeded.", error=True)]},
            {"messages": [ASK, said("assistant", "[external_agent_tool_result]\n14:00")]},
            chat("in Docker", image="python:3.12"),
        ]
    )
    assert trained(out) == ["a machine's", "in Docker"]
    assert any("14:00" in (extra or "") for extra in column(out, "messages", "extra"))


def test_a_file_of_messages_is_one_conversation(built, tmp_path):
    whole = [ASK, CALLS, RESULT, ANSWER]
    (tmp_path / "logs").mkdir()
    pq.write_table(pa.Table.from_pylist([ASK, said("assistant", "From Parquet.")]), tmp_path / "logs/c.parquet")
    cut = said("assistant", "Half\n\n[Response interrupted by user]")
    out = built({"a.json": [[*whole, ASK, cut]], "b.jsonl": whole})
    assert texts(out) == [["Tide?", "From Parquet."], *[["Tide?", "Looking.", "14:00", "At two."]] * 2]
    assert len(table(out, "traces")) == 3 and len(table(out, "runs")) == 1


def test_messages_are_not_joined_across_conversations_holes_or_branches(built):
    turns = [("x", "user"), ("y", "user"), ("x", "assistant"), ("y", "assistant")]
    out = built(
        {
            "table.jsonl": [said(role, f"{name} {role}", conversation_id=name) for name, role in turns],
            "hole.jsonl": [ASK, ANSWER, "lost", said("assistant", "Behind the hole.")],
            "tree.jsonl": [ASK, ANSWER | {"parent_id": 1}, said("assistant", "Or three.", parent_id=1)],
        }
    )
    assert texts(out) == [["Tide?", "At two."], ["x user", "x assistant"], ["y user", "y assistant"]]
    assert column(out, "rejects", "line") == [3, 4]


def test_a_misspelled_role_in_a_file_of_messages_is_named(built):
    with pytest.raises(TracemillError, match="usr"):
        built([said("usr", "Tide?"), ANSWER])


def test_a_file_of_messages_is_cut_and_ordered_as_it_says(built):
    def pair(name, **keys):
        return [said("user", f"{name}?", **keys), said("assistant", name, **keys)]

    def numbered(turns, key, *places):
        return [turn | {key: place} for turn, place in zip(turns, places, strict=True)]

    system = said("system", "S")
    out = built(
        {
            "arrays.jsonl": [pair("a"), pair("b")],
            "again.jsonl": [system, *pair("c"), system, *pair("d")],
            "tasks.jsonl": pair("e", task_id=1) + pair("f", task_id=2),
            "turns.jsonl": pair("g", run_id=1, chat_id=1) + pair("h", run_id=2, chat_id=1),
            "newest.jsonl": numbered(pair("i")[::-1], "created_at", "2026-01-02T00:00", "2026-01-01T00:00"),
            "restart.jsonl": numbered(pair("j") + pair("k"), "turn", 0, 1, 0, 1),
            "roo.json": [[*pair("l"), said("assistant", "So far: l.", isSummary=True), *pair("m")]],
            "gemini.json": [[{"role": "user", "parts": [{"text": "n?"}]}, {"role": "model", "parts": [{"text": "n"}]}]],
        }
    )
    alone = [[f"{name}?", name] for name in "abefiln"]
    assert texts(out) == sorted([*alone, ["S", "c?", "c"], ["S", "d?", "d"], ["g?", "g", "h?", "h"]])
    assert column(out, "rejects", "path") == ["logs/restart.jsonl"]


LINES = [json.dumps(ASK), json.dumps(ANSWER)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps([[ASK, ANSWER]] * 2), "array of conversations.*jq"),
        (json.dumps({"a": [ASK, ANSWER], "b": [ASK, ANSWER]}), "Each holds a conversation.*jq"),
        ("\n".join(["# a log", *LINES]), "line 1: .* a comment"),
        ("\n".join(["```json", *LINES, "```"]), "line 1: .* a Markdown fence"),
        (f"// a log\n{json.dumps([ASK, ANSWER], indent=1)}", "opens with a comment"),
        (f"```json\n{json.dumps([ASK, ANSWER], indent=1)}\n```", "inside a Markdown fence"),
        ("\r".join(LINES), "CR alone"),
    ],
)
def test_the_error_for_a_file_of_messages_names_the_cause(tmp_path, text, cause):
    (file := tmp_path / "log.json").write_bytes(text.encode())
    with pytest.raises(TracemillError, match=cause):
        build(file, tmp_path / "out")


@pytest.mark.parametrize(
    ("record", "hint"),
    [
        ({"steps": [[ASK, CALLS], [ASK, CALLS, RESULT, ANSWER]]}, "--map messages=steps.-1$"),
        ({"asked": [ASK], "reply": [ANSWER]}, "--map prompt=asked,completion=reply$"),
        ({"log": [ASK, ANSWER], "used": {"tools": ["tide"]}}, "--map messages=log$"),
        ({"rows": [{"log": [ASK, ANSWER]}, {"log": [ASK, CALLS]}]}, r"""jq -c '.\["rows"\]\[\]' FILE"""),
        ([{"event": "start"}, {"said": ASK}, {"said": ANSWER}], r"""jq -c '.\[\] \| .\["said"\] \| objects"""),
    ],
)
def test_the_hint_for_an_unknown_file_works(built, record, hint):
    with pytest.raises(TracemillError, match=hint) as raised:
        built([record])
    assert "nemo-gym" not in str(raised.value)
    if "--map" in hint:
        assert "At two." in trained(built([record], map=str(raised.value).rpartition("--map ")[2]))


# Agents


def test_hermes_trains_only_what_its_model_ended(built):
    def turns(*replies):
        return [turn for text, end in replies for turn in (ASK, said("assistant", text, finish_reason=end))]

    session = {"id": "s", "source": "cli", "started_at": 1, "system_prompt": "Be brief."}
    export, origin = session | {"message_count": 4}, {"origin_json": '{"imported_from": {}}'}
    log = {"session_id": "s", "session_start": "", "message_count": 4}
    out = built(
        [
            export | {"messages": turns(("whole", "stop"), ("cut", None))},
            export | origin | {"messages": turns(("imported", None), ("continued", "stop"))},
            log | {"messages": turns(("(empty)", "stop"), ("logged", "stop"))},
            {"session": session, "messages": turns(("wrapped", "stop"))},
        ]
    )
    assert trained(out) == ["continued", "logged", "whole", "wrapped"]
    assert ["Be brief.", "Tide?", "wrapped"] in texts(out) and column(out, "traces", "replies")[1] == 1


def codex(*payloads):
    kinds = ("event_msg" if payload["type"].startswith("task_") else "response_item" for payload in payloads)
    lines = [("session_meta", {"id": "c"}), *zip(kinds, payloads, strict=True)]
    return [{"timestamp": "2026-01-01T00:00:00Z", "type": kind, "payload": payload} for kind, payload in lines]


def test_turns_that_codex_imported_are_context(built):
    def turn(name, reply):
        items = [said(role, text, type="message") for role, text in (("user", "Tide?"), ("assistant", reply))]
        return {"type": "task_started", "turn_id": name}, *items, {"type": "task_complete", "turn_id": name}

    out = built(codex(*turn("external-import-turn-1", "Imported."), *turn("own", "At two.")))
    assert trained(out) == ["At two."] and texts(out) == [["Tide?", "Imported.", "Tide?", "At two."]]


def claude(*turns, session="s", reply_id="msg_{}"):
    """Claude Code's lines for turns of a parent's number and a message."""
    return [
        {"type": turn["role"], "uuid": str(at), "parentUuid": None if parent is None else str(parent)}
        | {"sessionId": session, "message": turn | {"id": reply_id.format(at)}}
        for at, (parent, turn) in enumerate(turns)
    ]


def tool_step(name, result, **keys):
    use = [{"type": "text", "text": "Looking."}, {"type": "tool_use", "id": "c", "name": name, "input": {}}]
    return said("assistant", use), said("user", [{"type": "tool_result", "tool_use_id": "c", "content": result} | keys])


@pytest.mark.parametrize(
    ("parent", "writer", "expected"),
    [
        (2, {}, ["At two.", "Looking."]),
        (0, {}, []),
        (2, {"reply_id": "response-178825680000{}"}, []),
        (2, {"session": "session-33333333-0000-4000-8000-000000000001"}, []),
    ],
)
def test_lines_that_only_look_like_claude_codes(built, parent, writer, expected):
    use, result = tool_step("tide", "14:00")
    assert trained(built(claude((None, ASK), (0, use), (1, result), (parent, ANSWER), **writer))) == expected


def test_a_command_that_ran_has_not_failed(built):
    results = [
        ("Bash", "Error: Cannot find module 'a'", "nonzero"),
        ("Bash", "Command timed out after 2m 0.0s", "failed"),
        ("Bash", "<tool_use_error>Error: no</tool_use_error>", "failed"),
        ("Bash", "The user doesn't want to proceed with this tool use.", "refused"),
        ("Read", "No such file", "failed"),
    ]
    steps = [tool_step(name, text, is_error=True) for name, text, _ in results]
    session = claude(*enumerate([ASK, *(turn for step in steps for turn in step)], -1))
    session[0]["parentUuid"] = None
    out = built({"a.jsonl": session, "b.jsonl": [{"messages": [ASK, *step]} for step in steps]})
    assert list(filter(None, column(out, "messages", "outcome"))) == [outcome for *_, outcome in results] * 2


def test_a_reply_of_no_tokens_has_no_usage(built):
    out = built(claude((None, ASK), (0, ANSWER | {"usage": {"input_tokens": 0, "output_tokens": 0}})))
    assert column(out, "traces", "input_tokens") == column(out, "calls", "output_tokens") == [None]


def pi(*messages):
    header = {"type": "session", "id": "s", "cwd": "/"}
    return [header, *({"type": "message", "message": message} for message in messages)]


def test_pi_stores_what_it_sent(built):
    def reply(text, *blocks, model="a"):
        return said("assistant", [{"type": "text", "text": text}, *blocks], model=model)

    def result(*blocks, **keys):
        return said("toolResult", list(blocks), toolCallId="c", **keys)

    call = {"type": "toolCall", "id": "c", "name": "read", "arguments": {}}
    out = built(
        pi(
            ASK,
            reply("Unparsed.", call | {"argumentsError": "bad JSON"}),
            result({"type": "text", "text": "Try again."}),
            reply("Reading.", {"type": "thinking", "thinking": "Hm."}, call),
            result({"type": "image", "data": PNG, "mimeType": "image/png"}, details={"imageUnsupportedByModel": "a"}),
            reply("By another model.", model="b"),
        )
    )
    first, second = view(out, "sft")
    assert trained(out) == ["By another model.", "Reading."] and first["completion"][0]["reasoning_content"] == "Hm."
    assert second["prompt"][-1]["content"].startswith("(tool image omitted") and "Hm." not in json.dumps(second)


def test_opencode_trains_no_broken_stream(built):
    def message(role, text, **info):
        fixed = {"id": text, "role": role, "sessionID": "ses_1", "time": {"completed": 1}}
        return {"info": fixed | info, "parts": [{"type": "text", "text": text}]}

    replies = [
        message("assistant", text, finish="unknown", tokens={"output": n}) for text, n in (("Half", 0), ("All", 2))
    ]
    export = {"info": {"id": "ses_1"}, "messages": [message("user", "Tide?"), *replies]}
    assert trained(built({"session.json": [export]})) == ["All"]


def test_the_openhands_sdk_trains_nothing_of_its_own_and_keeps_screenshots(built):
    def message(source, role, text):
        return {"kind": "MessageEvent", "source": source, "llm_message": said(role, [{"text": text}])}

    def step(text, arguments, **observation):
        action = {"thought": [{"text": text}], "tool_call": {"id": text, "name": "look", "arguments": arguments}}
        result = {"tool_call_id": text, "observation": {"content": [{"text": "Seen."}], **observation}}
        return action | {"kind": "ActionEvent", "llm_response_id": text}, result | {"kind": "ObservationEvent"}

    events = [
        message("user", "user", "Tide?"),
        message("agent", "assistant", "I received your image, but the currently selected model (m) cannot see it."),
        message("user", "user", "Then look."),
        *step("Unparsed.", '{"_openhands_malformed_tool_call": true}'),
        *step("Looking.", "{}", screenshot_data=PNG),
        message("agent", "assistant", "Behind the image."),
    ]
    fixed = {"source": "agent", "timestamp": "2026-01-01T00:00:00"}
    out = built([fixed | event | {"id": str(at)} for at, event in enumerate(events)])
    assert trained(out) == ["Looking."] and "image_url" in column(out, "messages", "parts")[-2]


def test_swe_agent_does_not_take_a_retried_step_for_the_reply_before_it(built):
    first, second = (said("assistant", "", tool_calls=[CALL | {"id": name}]) for name in "cd")
    retry = [ASK, first, RESULT, said("assistant", ""), said("user", "Not that.")]
    steps = [{"response": "", "query": query} for query in ([ASK], [ASK, first, RESULT], retry)]
    out = built({"a.traj": [{"history": [ASK, first, RESULT, second], "trajectory": steps, "info": {}}]})
    assert [row["parent"] for row in table(out, "messages") if row["sampled"]] == [0, 4]


@pytest.mark.parametrize(
    ("agent", "system"),
    [("llm_agent", "Rules."), ("llm_agent_solo", "Rules.\n<ticket>\nFix it.\n</ticket>"), ("llm_agent_gt", None)],
)
def test_tau2_gives_each_kind_of_agent_its_prompt(built, agent, system):
    info = {"num_trials": 1, "user_info": {}, "agent_info": {"implementation": agent}}
    header = {"info": info | {"environment_info": {"policy": "Rules."}}, "tasks": [{"id": "1", "ticket": "Fix it."}]}
    simulation = {"task_id": "1", "reward_info": {"reward": 1}, "messages": [ASK, ANSWER]}
    out = built({"results.json": [header | {"simulations": [simulation]}]})
    assert texts(out) == ([[system, "Tide?", "At two."]] if system else [])


def test_an_array_of_atif_trajectories(built):
    def trajectory(reply):
        steps = [{"source": "user", "message": "Tide?"}, {"source": "agent", "message": reply}]
        return {"schema_version": "ATIF-v1.6", "agent": {"name": "a"}, "steps": steps}

    assert trained(built({"all.json": [[trajectory("One."), trajectory("Two.")]]})) == ["One.", "Two."]


# Trainers


def test_skyrl_trains_no_observation_as_a_reply(built):
    replies = ["Results come in <information> tags.", "<search>a</search><information>b</information>"]
    replies += ["<sql>a</sql>\n\n<observation>b</observation>", "<tool>a</tool>\nb"]
    fixed = {"input_prompt": "<|im_start|>user\nTide?<|im_end|>\n<|im_start|>assistant\n", "score": 1, "env_class": "e"}
    assert trained(built([fixed | {"output_response": f"{reply}<|im_end|>"} for reply in replies])) == replies[:1]


def test_trl_trains_nothing_that_it_redacted(built, tmp_path):
    pairs = [("Tide?", "At two."), ("A key?", "<REDACTED>"), ("Use <REDACTED>.", "Done.")]
    rows = [{"step": 1, "prompt": prompt, "completion": reply, "advantage": 0.0} for prompt, reply in pairs]
    (tmp_path / "logs").mkdir()
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "logs/completions_00001.parquet")
    assert trained(built({})) == ["At two."]


def gym(output, **keys):
    return {"responses_create_params": {"input": [ASK]}, "response": {"output": output}, "reward": 1, **keys}


def test_nemo_gym_obeys_its_mask(built):
    masks = [{"mask_sample": False}, {"mask_sample": True}, {"instance_config": {"mask_sample": True}}]
    assert trained(built([gym([said("assistant", str(at))], **mask) for at, mask in enumerate(masks)])) == ["0"]


def test_nemo_gym_keeps_a_reply_with_its_calls(built):
    call = {"type": "function_call", "call_id": "c"} | CALL["function"]
    step = [call, {"type": "function_call_output", "call_id": "c", "output": "14:00"}]

    def looking(ids):
        return said("assistant", "Looking.", prompt_token_ids=ids, generation_token_ids=ids)

    per_step = [[ASK, looking([]), *step], [ASK, looking([]), *step, ANSWER]]
    outputs = [[looking([]), *step, ANSWER], [looking([7]), *step, ANSWER], per_step, per_step[::-1]]
    out = built(list(map(gym, outputs)))
    assert texts(out) == [["Tide?", "Looking.", "14:00", "At two."]] * 3 and column(out, "rejects", "line") == [4]
    assert list(filter(None, column(out, "messages", "token_ids"))) == [[7, 7]]


def test_nemo_rl_groups_rows_without_text_by_their_prompt_ids(built):
    fixed = {"content": [["", ""]], "rewards": [1.0], "input_lengths": [2], "token_loss_mask": [[0, 1]]}
    out = built([fixed | {"idx": at, "token_ids": [[at // 2, at]]} for at in range(4)])
    a, b, c, d = column(out, "traces", "group_id")
    assert a == b != c == d

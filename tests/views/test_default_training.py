"""What a build with no options trains, and the options that loosen it."""

import json
import random
import shutil

import pytest
from support import ROOT, build, jsonl, manifest, run_here, table, view, write_jsonl

import tracemill
from tracemill.adapters.chats import plain
from tracemill.views import chains, registry, shard_views

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
BEHIND_IMAGE = "a reply follows an image or another attachment"
WITHHELD = "a reply follows search results that the log withholds"
DECLINED = "The user doesn't want to proceed with this tool use."


def say(role, content, **keys):
    return {"role": role, "content": content, **keys}


def step(text, result="fine", name="run", **arguments):
    call = {"id": text, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [say("assistant", text, tool_calls=[call]), say("tool", result, tool_call_id=text)]


def chat(*messages, **keys):
    return {"messages": [say("user", "Go."), *messages], **keys}


def built(tmp_path, records, **options):
    return build(write_jsonl(tmp_path / "log.jsonl", records), tmp_path / "out", workers=1, **options)


def trained(out):
    return [turn["content"] for row in view(out, "sft") for turn in row["completion"] if turn["role"] == "assistant"]


def shown(out):
    return run_here("tracemill", "show", out, table(out, "traces")[0]["trace_id"]).stdout


def responses_call(*output):
    response = {"id": "r", "object": "response", "status": "completed", "output": list(output)}
    return {"request": {"model": "m", "input": "Who won?"}, "response": response}


def output_text(text):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


FAULTY = chat(
    *step("declined", DECLINED, command="rm -rf /srv"),
    *step("misspelt", "<tool_use_error>InputValidationError: `command` is missing</tool_use_error>", cmd="ls"),
    *step("failed", "<tool_use_error>File does not exist.</tool_use_error>", command="cat a"),
    *step("nonzero", "Exit code: 1", command="pytest"),
    say("assistant", "done"),
)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ([], "failed nonzero done"),
        (["nonzero"], "failed done"),
        (["none"], "declined misspelt failed nonzero done"),
        (["none", "refused"], "misspelt failed nonzero done"),
    ],
)
def test_refused_and_malformed_calls_are_masked(tmp_path, mask, expected):
    assert trained(built(tmp_path, [FAULTY], mask=mask)) == expected.split()


def test_show_says_why_a_reply_is_left_out(tmp_path):
    summary = {"reasoning": "**Plan**", "reasoning_details": [{"type": "reasoning.summary", "summary": "**Plan**"}]}
    later = [say("user", "More."), say("assistant", "Cut", finish_reason="length"), say("user", [IMAGE])]
    out = built(tmp_path, [{"messages": [*FAULTY["messages"], *later, say("assistant", "A cat.", **summary)]}])
    text = shown(out)
    for reason in ("masked: refused call", "masked: malformed call", "cut at a token limit", BEHIND_IMAGE, "a summary"):
        assert reason in text
    assert "--mask malformed refused" in text
    assert "--view vision" in (out / "summary.md").read_text() and not manifest(out)["warnings"]


@pytest.mark.parametrize(
    ("result", "count"),
    [
        ("<tool_use_error>Error: No such tool available: run</tool_use_error>", 1),
        ("failed to parse function arguments: missing field `cmd`", 1),
        ("params must have required property 'file_path'", 1),
        ('Validation failed for tool "run":\n  - path: required', 1),
        ("Error: run is not a valid tool, try one of [ls].", 1),
        ("errors.py:3: class InputValidationError(Exception):", 0),
        ("Exit code: 1\nInputValidationError", 0),
    ],
)
def test_the_harness_reports_a_malformed_call(tmp_path, result, count):
    assert table(built(tmp_path, [chat(*step("a", result))]), "traces")[0]["malformed_calls"] == count


def test_tools_are_inferred_from_the_sound_calls(tmp_path):
    (row,) = view(built(tmp_path, [FAULTY]), "sft")
    schema = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
    assert [(tool["function"]["name"], tool["function"]["parameters"]) for tool in row["tools"]] == [("run", schema)]
    assert row["edited"] is False
    (tmp_path / "recipe.toml").write_text('tools = "none"\nmask = ["refused"]\n')
    out = built(tmp_path, [FAULTY], config=tmp_path / "recipe.toml")
    assert view(out, "sft")[0]["tools"] is None and manifest(out)["warnings"] == []


def test_every_branch_gets_the_tools_that_its_trace_calls(tmp_path):
    def call(messages, reply):
        request = {"model": "m", "messages": messages}
        return {"request": request, "response": {"choices": [{"message": reply}]}, "session_id": "s"}

    opening = [say("user", "Go."), say("assistant", "Ready.")]
    logs = [call(opening[:1], opening[1]), call([*opening, say("user", "Run.")], step("a")[0])]
    out = built(tmp_path, [*logs, call([*opening, say("user", "Name this chat.")], say("assistant", "Title"))])
    calling, silent = view(out, "sft")
    assert len(table(out, "traces")) == 1 and calling["tools"] and silent["tools"] == calling["tools"]


def test_a_tool_that_only_a_malformed_call_names_stays_on_its_branch(tmp_path):
    def call(messages, reply):
        request = {"model": "m", "messages": [say("user", "Go."), say("assistant", "Ready."), *messages]}
        return {"request": request, "response": {"choices": [{"message": reply}]}, "session_id": "s"}

    first = {**call([], say("assistant", "Ready.")), "request": {"model": "m", "messages": [say("user", "Go.")]}}
    made_up = step("b", name="invent")[0]
    made_up["tool_calls"][0]["function"]["arguments"] = '{"x": }'
    logs = [first, call([say("user", "Run.")], step("a")[0]), call([say("user", "Try.")], made_up)]
    rows = view(built(tmp_path, logs, mask="none"), "sft")
    assert [[tool["function"]["name"] for tool in row["tools"]] for row in rows] == [["run"], ["invent", "run"]]


def test_a_cut_reply_is_only_the_worse_side_of_a_pair(tmp_path):
    logs = [chat(say("assistant", "Whole."), reward=1), chat(say("assistant", "Cu", finish_reason="length"), reward=0)]
    out = built(tmp_path, logs, views=["sft", "preference"])
    assert trained(out) == ["Whole."] and view(out, "preference")[0]["rejected"][0]["content"] == "Cu"
    assert trained(built(tmp_path, logs, train_incomplete=True)) == ["Whole.", "Cu"]
    logs[1]["reward"] = 2
    assert view(built(tmp_path, logs, views=["preference"]), "preference") == []


@pytest.mark.parametrize(
    ("search", "is_withheld"),
    [
        ({"type": "web_search_call", "action": {"query": "q", "sources": [{"url": "https://example.com"}]}}, True),
        ({"type": "file_search_call", "queries": ["q"], "results": None}, True),
        ({"type": "file_search_call", "queries": ["q"], "results": [{"text": "Oslo won."}]}, False),
        ({"type": "web_search_call", "action": {"query": "q"}, "status": "failed"}, False),
    ],
)
def test_a_reply_behind_withheld_search_results(tmp_path, search, is_withheld):
    logs = [responses_call({"id": "s", "status": "completed"} | search, output_text("Oslo."))]
    out = built(tmp_path, logs)
    assert table(out, "messages")[-1]["incomplete"] == (WITHHELD if is_withheld else None)
    assert ("Oslo." in trained(out)) != is_withheld
    assert "Oslo." in trained(built(tmp_path, logs, train_incomplete=True))


ASK = {"type": "server_tool_use", "id": "s", "name": "advisor", "input": {}}
CIPHERTEXT = {"type": "advisor_redacted_result", "encrypted_content": "abc"}
CODE = {"type": "code_interpreter_call", "id": "s", "status": "completed", "code": "print(6 * 7)"}


@pytest.mark.parametrize(
    ("items", "reason"),
    [
        ([CODE | {"outputs": None}], "a reply follows a result whose text is not logged"),
        ([CODE | {"outputs": []}], None),
        (
            [ASK, {"type": "advisor_tool_result", "tool_use_id": "s", "content": CIPHERTEXT}],
            "a reply follows encrypted text",
        ),
    ],
)
def test_a_reply_behind_a_servers_result_that_cannot_be_read(tmp_path, items, reason):
    out = built(tmp_path, [responses_call(*items, output_text("42."))])
    assert table(out, "messages")[-1]["incomplete"] == reason
    assert ("42." in trained(out)) == (reason is None)


def test_summarised_reasoning_stays_in_the_tables(tmp_path):
    logs = [
        responses_call({"type": "reasoning", "summary": [{"type": "summary_text", "text": "Gist"}]}, output_text("A")),
        responses_call({"type": "reasoning", "content": [{"type": "reasoning_text", "text": "All"}]}, output_text("B")),
    ]

    def thoughts(out):
        return {row["completion"][0].get("reasoning_content") for row in view(out, "sft") if not row["edited"]}

    out = built(tmp_path, logs)
    assert thoughts(out) == {None, "All"}
    assert [row["reasoning"] for row in table(out, "messages") if row["summarised"]] == ["Gist"]
    assert thoughts(built(tmp_path, logs, train_summaries=True)) == {"Gist", "All"}


def test_text_views_stop_before_an_image_and_chat_and_openai_keep_it(tmp_path):
    look = say("user", [{"type": "text", "text": "And this?"}, IMAGE])
    logs = [chat(say("assistant", "Hello."), look, say("assistant", f"Cat {n}"), reward=n) for n in (0, 1)]
    logs.append({"messages": [look, say("assistant", "A dog.")], "reward": 1})
    out = built(tmp_path, logs, views=["sft", "kto", "preference", "prompts"], exports=["openai"])
    assert trained(out) == ["Hello."] * 2 and len(view(out, "kto")) == 2 and len(view(out, "prompts")) == 1
    for name in ("sft", "kto", "preference", "prompts"):
        assert BEHIND_IMAGE in manifest(out)["views"][name]["traces_left_out"]
    lines = jsonl(out / "exports/openai.jsonl")
    assert [line["messages"][-2]["content"][1] for line in lines] == [IMAGE] * 3 and len(view(out, "chat")) == 3
    assert tracemill.open(built(tmp_path, logs)).export("openai", tmp_path / "later.jsonl") == 3
    assert jsonl(tmp_path / "later.jsonl") == lines
    assert "A dog." in trained(built(tmp_path, logs, strip=["attachments"]))


def test_a_tool_reference_is_text(tmp_path):
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "Fetch"}]}
    (row,) = view(built(tmp_path, [chat(step("a")[0], say("user", [found]), say("assistant", "Loaded."))]), "sft")
    assert json.loads(row["completion"][1]["content"])["tool_name"] == "Fetch" and len(row["nodes"]) == 2


@pytest.mark.parametrize("fewest", [1, 10**6], ids=["quick", "full"])
def test_masks_and_context_beside_a_chat(tmp_path, monkeypatch, fewest):
    monkeypatch.setattr(plain, "_FEWEST_MESSAGES", fewest)
    hours = "The shop opens at a quarter past nine on working days."
    logs = [
        chat(say("assistant", "no", metadata={"train": False})),
        chat(say("assistant", "no", extra='{"loss_mask": 0}')),
        chat(say("assistant", "no"), metadata={"loss_mask": [0, 0]}),
        chat(say("assistant", "no"), meta={"weight": 0}),
        chat(say("assistant", "no"), input="Otters hold hands."),
        chat(say("assistant", "no"), documents=[{"title": "Go", "text": hours}]),
        chat(say("assistant", f"no {hours}"), context=hours),
        {"messages": [say("user", "What is [Image #1]?"), say("assistant", "no")]},
        chat(say("assistant", "yes", metadata={"weight": 1, "eval_loss": 0.3}), metadata={"source": "web"}),
        chat(say("assistant", "yes"), input="Go.", context="support", documents=[]),
        chat(say("user", hours), say("assistant", "yes"), documents=[{"id": "d7", "text": hours}]),
        {"messages": [say("user", "Why does it print `[Image #1]`?"), say("assistant", "yes")]},
    ]
    assert trained(built(tmp_path, logs)) == ["yes"] * 4


def test_a_later_turn_may_name_an_image_that_is_logged(tmp_path):
    turns = [say("user", [{"type": "text", "text": "[Image #1]"}, IMAGE]), say("assistant", "a")]
    for mark in ("[Image #1]", "[Image #2]"):
        turns += [say("user", f"Look at {mark} again."), say("assistant", "b")]
    reasons = [row["incomplete"] for row in table(built(tmp_path, [{"messages": turns}]), "messages") if row["sampled"]]
    assert reasons == [None, None, "a reply follows a placeholder for missing media"]


@pytest.mark.parametrize("options", [{}, {"mask": ["none"], "tools": "none", "train_summaries": True}])
def test_chains_with_calls_are_made_as_columns_and_agree(tmp_path, monkeypatch, options):
    rng = random.Random(3)

    def turns(number):
        summary = {"reasoning": "Gist", "reasoning_details": [{"summary": "Gist"}]}
        result = rng.choices(["fine", DECLINED, "InputValidationError", [IMAGE]], [12, 1, 1, 1])[0]
        reply, answer = step(str(number), result, rng.choice("ab"), **{rng.choice("xy"): rng.choice([1, 0.7, "s"])})
        return [reply | rng.choice([{}, summary]), answer]

    logs = [
        chat(*(turn for n in range(rng.randrange(4)) for turn in turns(n)), say("assistant", "End."))
        | rng.choice([{}, {}, {}, {"tools": [{"name": "a"}]}])
        for _ in range(200)
    ]
    made, sft = [], chains.sft
    monkeypatch.setitem(registry.CHAIN_MAKERS, "sft", lambda *given: (made.append(sft(*given)), made[-1])[1])
    out = built(tmp_path, logs, **options)
    quick = view(out, "sft"), manifest(out)["views"]
    assert sum(len(rows) for _, rows in made) > 100
    monkeypatch.setattr(shard_views, "_FEWEST_MESSAGES", 10**6)
    out = built(tmp_path, logs, fresh=True, **options)
    assert quick == (view(out, "sft"), manifest(out)["views"])


def test_an_older_folder_keeps_the_defaults_that_it_was_built_with(tmp_path):
    stored = tracemill.open(shutil.copytree(ROOT / "tests/stored/v1/built", tmp_path / "stored")).manifest["options"]
    assert (stored["mask"], stored["tools"], stored["train_summaries"]) == (["none"], "none", True)
    out = built(tmp_path, [FAULTY], views=["rl"])
    older = manifest(out)
    del older["options"]["train_summaries"]
    (out / "manifest.json").write_text(json.dumps(older))
    tracemill.open(out).export("sft", tmp_path / "sft.jsonl")
    (row,) = jsonl(tmp_path / "sft.jsonl")
    assert len(row["nodes"]) == 5 and not row["tools"]

"""Masks and edits, in every view and in a release."""

import json

import pytest
from conversations import built, call, chat, say, step, texts, trained
from support import SAMPLES, build, digest, episode, jsonl, manifest, needs_module, table, view, write_jsonl

import tracemill.release
from tracemill.errors import TracemillError

BAD = ("The rounding test fails.", "A stale build", "I'll check once more.")


def test_a_mask_reaches_each_view_and_is_accounted_for(tmp_path, tokenizer, trl_templates):
    options = {"tokenizer": tokenizer, "chat_template": trl_templates / "qwen2_5.jinja", "exports": "openai"}
    options |= {"mask": ["failed", "refused", "repeated"], "views": ["sft", "chat", "sft-tokens"]}
    out = build(SAMPLES / "sessions/fix-rounding.jsonl", tmp_path / "out", **options)
    good = {m["node"] for m in table(out, "messages") if m["sampled"] and not m["content"].startswith(BAD)}
    (whole,), (tokens,) = view(out, "chat"), view(out, "sft-tokens")
    assert len(good) == 9 and not whole["edited"] and not tokens["edited"]
    assert {node for row in view(out, "sft") for node in row["nodes"]} == set(tokens["nodes"]) == good
    assert {at for at, is_trained in enumerate(whole["trained"]) if is_trained} == good
    assert sum(m.get("weight", 0) for line in jsonl(out / "exports/openai.jsonl") for m in line["messages"]) == 9
    lost = manifest(out)["views"]["sft"]["sources"]["fix-rounding.jsonl"]["tokens_lost"]
    line = f"| sft | fix-rounding.jsonl | --mask | {lost['--mask']} |"
    assert lost["--mask"] > 200 and all(line in (out / name).read_text() for name in ("summary.md", "README.md"))
    (multiplied,) = manifest(out)["warnings"]
    assert "times the tokens" in multiplied and "sft-tokens" in multiplied


def test_strip(tmp_path):
    note = "<system-reminder>\nBe brief.\n</system-reminder>"
    picture = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    log = chat(
        say("user", "<environment_context>\n  <cwd>/w</cwd>\n</environment_context>"),
        say("user", [{"type": "text", "text": f"{note}\nWhat is a <system-reminder>?"}, picture]),
        *step("\x1b[1ma", f"\x1b[32mok\x1b[0m\x1b]0;title\x07\n\n{note}"),
        say("user", note),
        say("assistant", "b"),
        say("user", note),
        say("assistant", "c"),
    )
    (row,) = view(built(tmp_path, [log], strip=["ansi", "reminders", "attachments"]), "sft")
    assert texts(row["prompt"] + row["completion"]) == [
        "What is a <system-reminder>?",
        "\x1b[1ma",
        "ok",
        "b",
        note,
        "c",
    ]
    assert row["edited"] and row["nodes"] == [2, 5, 7]


def test_a_reminder_that_must_stay_still_loses_its_terminal_codes(tmp_path):
    log = chat("<system-reminder>\x1b[1mGo.</system-reminder>", "a")
    (row,) = view(built(tmp_path, [log], strip=["ansi", "reminders"]), "sft")
    assert texts(row["prompt"]) == ["<system-reminder>Go.</system-reminder>"]


def test_only_the_rows_after_an_edit_are_edited(tmp_path):
    out = built(tmp_path, [episode("a", "q", "a", "\x1b[1mq", "b")], strip="ansi", views=["kto", "prompts", "rl"])
    assert [(row["edited"], row["num_tokens"]) for row in view(out, "kto")] == [(False, 2), (True, None)]
    assert not view(out, "prompts")[0]["edited"] and 27 in view(out, "rl")[0]["input_ids"]


def test_a_system_prompt_reaches_pairs_and_prompts_but_not_rl(tmp_path):
    (tmp_path / "system.txt").write_bytes("\ufeffBe kind.\r\nBe brief.\r\n".encode())
    logs = [episode(name, "q", name, reward=reward, task="t") for name, reward in (("good", 1), ("bad", 0))]
    plain = digest(built(tmp_path, logs, views="rl"))
    out = built(tmp_path, logs, views=["preference", "prompts", "rl"], system=tmp_path / "system.txt")
    for (row,) in (view(out, "preference"), view(out, "prompts")):
        assert row["edited"] and texts(row["prompt"]) == ["Be kind.\nBe brief.", "q"]
    assert plain.items() <= digest(out).items()
    (row,) = view(
        built(
            tmp_path,
            [chat(say("system", "Own"), say("user", "q"), say("assistant", "a"))],
            system=tmp_path / "system.txt",
        ),
        "sft",
    )
    assert texts(row["prompt"]) == ["Own", "q"] and not row["edited"]


@pytest.mark.parametrize("form", ["list", "request", "lines"])
def test_tools_from_a_file(tmp_path, form):
    tools = [{"name": "run", "input_schema": {"type": "object"}}, {"name": "walk", "inputSchema": {"type": "object"}}]
    text = {"list": json.dumps(tools, indent=1), "request": json.dumps({"tools": tools})}
    (tmp_path / "tools.json").write_text(text.get(form) or "\n".join(map(json.dumps, tools)))
    logs = [chat("q", *step("a", "r"), tools=own) for own in (None, [{"name": "other"}], [{"name": "run"}])]
    out = built(tmp_path, logs, tools=tmp_path / "tools.json")
    found = [([tool["function"]["name"] for tool in row["tools"]], row["edited"]) for row in view(out, "sft")]
    assert found == [(["run", "walk"], True), (["other", "run"], True), (["run"], False)]
    assert all(tool["function"]["parameters"] for tool in view(out, "sft")[0]["tools"])
    assert manifest(out)["warnings"] == []


def test_the_warning_of_undeclared_tools(tmp_path):
    (tmp_path / "tools.json").write_text('[{"name": "write"}]')

    def warnings(name, logged, tools=tmp_path / "tools.json"):
        log = chat("q", say("assistant", "", tool_calls=[call("c", name)]), tools=logged)
        return manifest(built(tmp_path, [log], tools=tools))["warnings"]

    assert not warnings("web_search", [{"type": "web_search_20250305", "name": "web_search"}])
    assert not warnings("web_search", [{"type": "web_search_preview"}])
    assert not warnings("spawn", [{"type": "namespace", "name": "agents", "tools": [{"name": "spawn"}]}])
    # A template would show the server's label, but not this tool.
    server = [{"type": "mcp", "server_label": "files"}]
    assert "1 of 1 traces" in warnings("read", server)[0] and not warnings("read", server, tools=None)
    assert "--tools lacks their schemas" in warnings("read", None)[0]


@pytest.mark.parametrize(("text", "cause"), [("[{]", "not valid JSON"), ("[3]", "tool 1 is not"), ("", "tools.json")])
def test_a_bad_file_of_tools(tmp_path, text, cause):
    (tmp_path / "tools.json").write_text(text)
    with pytest.raises(TracemillError, match=cause):
        built(tmp_path, [chat("q", "a")], tools=tmp_path / "tools.json")


def test_inferred_tools(tmp_path):
    calls = [call("1", n=1, tags=["a"]), call("2", n=0.5, deep={"on": True}), call("3", "idle")]
    (row,) = view(built(tmp_path, [chat("q", say("assistant", "", tool_calls=calls))], tools="infer"), "sft")
    idle, run = (tool["function"]["parameters"] for tool in row["tools"])
    deep = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    assert run["properties"] == {
        "n": {"type": "number"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "deep": deep,
    }
    assert run["required"] == ["n"] and idle["properties"] == {}


HOOK = """
def sign(conversation):
    conversation["messages"] += [
        {"role": "user", "content": "Who?"},
        {"role": "assistant", "content": "Ask grace@hopper-labs.org", "train": True},
    ]
    return conversation  # UNPUBLISHED
"""


def test_a_release_tokenizes_the_edited_text_without_the_hook(tmp_path, tokenizer, trl_templates, monkeypatch):
    needs_module("kingfisher_sdk")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))
    (tmp_path / "hooks.py").write_text(HOOK)
    (tmp_path / "system.txt").write_text("Be brief.")
    steps = [message for n in range(6) for message in step(f"s{n}", f"\x1b[1mMail ada{n}@lovelace-labs.org")]
    options = {"tokenizer": tokenizer, "chat_template": trl_templates / "qwen2_5.jinja", "views": ["sft", "sft-tokens"]}
    options |= {"transform": f"{tmp_path}/hooks.py:sign", "system": tmp_path / "system.txt", "strip": "ansi"}
    out = built(tmp_path, [chat("q", *steps, say("assistant", "end"))], max_tokens=800, overflow="window", **options)
    for name in ("hooks.py", "system.txt"):
        (tmp_path / name).unlink()
    tracemill.release.release(out, public := tmp_path / "public", license="mit", tables="traces")
    decode = needs_module("transformers").AutoTokenizer.from_pretrained(tokenizer).decode
    before, after = view(out, "sft-tokens"), view(public, "sft-tokens")
    assert len(after) > 1 and [(r["nodes"], r["trace_id"], True) for r in before] == [
        (r["nodes"], r["trace_id"], r["edited"]) for r in after
    ]
    for tokens, row in zip(after, view(public, "sft"), strict=True):
        text = decode(tokens["input_ids"])
        assert all(content in text for content in ("Be brief.", *texts(row["prompt"] + row["completion"])))
        assert "-labs.org" not in text and "\x1b" not in text
    assert trained(public)[-1].startswith("Ask ") and manifest(public)["options"]["transform"] == ["hooks.py:sign"]
    written = b"".join(path.read_bytes() for path in public.rglob("*") if path.is_file())
    assert str(tmp_path).encode() not in written and b"UNPUBLISHED" not in written and not (public / "edits").exists()


def test_a_release_tokenizes_a_row_with_its_inferred_tools(tmp_path, tokenizer, trl_templates, monkeypatch):
    needs_module("kingfisher_sdk")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))
    log = chat("q", *step("a", "Mail ada@lovelace-labs.org"), say("assistant", "end"))
    options = {"tokenizer": tokenizer, "chat_template": trl_templates / "qwen2_5.jinja", "views": "sft-tokens"}
    tracemill.release.release(built(tmp_path, [log], **options), public := tmp_path / "public", license="mit")
    (row,) = view(public, "sft-tokens")
    text = needs_module("transformers").AutoTokenizer.from_pretrained(tokenizer).decode(row["input_ids"])
    assert '"parameters"' in text and "lovelace" not in text and not row["edited"]


def test_the_copy_of_a_prompt_in_its_task_is_edited_too(tmp_path):
    logs = [chat("<system-reminder>PRIVATE</system-reminder>2+2?", "a", answer=4)]
    out = built(tmp_path, logs, strip="reminders", exports=["prompts", "verl"])
    (row,) = view(out, "prompts")
    assert (json.loads(row["task"]), row["answer"]) == ({"prompt": "2+2?", "answer": 4}, "4")
    assert "PRIVATE" not in (out / "exports/prompts.jsonl").read_text()


def test_a_message_that_was_said_many_times_is_no_repetition_by_the_view(tmp_path):
    turns = [say("user", "Go on. " * 50), say("assistant", "Still working. " * 50)] * 10
    source = write_jsonl(tmp_path / "chat.jsonl", [{"messages": turns}])
    assert manifest(build(source, tmp_path / "out", mask=["failed"]))["warnings"] == []

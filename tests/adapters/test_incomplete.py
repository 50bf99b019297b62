"""What is not understood, or not whole, is stored and named, and stays out of the text views."""

import json

import pytest
from coding_logs import ClaudeLog, CodexLog
from provider_logs import (
    anthropic,
    assistant,
    chat,
    function,
    incomplete,
    responses,
    said,
    streamed,
    text,
    trained,
    user,
)
from support import build, episode, manifest, node, table, view, write_jsonl

from tracemill.errors import TracemillError
from tracemill.model.incomplete import Incomplete, follows, holds

UNKNOWN = "a block of an unknown kind"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n"


@pytest.fixture
def built(tmp_path):
    return lambda *records, **options: build(
        write_jsonl(tmp_path / "logs/log.jsonl", records), tmp_path / "out", **options
    )


def test_unknown_blocks_and_stop_reasons_are_stored_counted_and_never_trained(built):
    records = [
        anthropic("a", "Looking.", {"type": "oracle_result", "text": "ALIEN"}),
        anthropic("b", {"type": "oracle_result", "text": "ALIEN"}, "So."),
        responses([user("c"), {"type": "teleport_call", "to": "x"}, user("d")], "There."),
        chat("e", "Odd.", choice={"finish_reason": "solar_flare"}),
        chat("f", "Fine.", choice={"finish_reason": "END_TURN"}),
    ]
    out = built(*records)
    assert incomplete(out) == [*[holds(UNKNOWN)] * 2, follows(UNKNOWN), Incomplete.UNKNOWN_STOP, None]
    assert trained(out) == ["Fine."] and "ALIEN" in table(out, "messages")[1]["extra"]
    counts = {"block 'oracle_result'": 2, "block 'teleport_call'": 1, "stop reason 'solar_flare'": 1}
    assert manifest(out)["counts"]["unknown"] == counts
    assert "block 'oracle_result' in 2 messages, first in logs/log.jsonl" in manifest(out)["warnings"][0]
    assert manifest(out)["views"]["sft"]["traces_left_out"][holds(UNKNOWN)] == 2
    assert trained(built(*records, train_incomplete=True)) == ["Looking.", "So.", "There.", "Odd.", "Fine."]


def test_a_key_that_looks_like_calls_a_prompt_or_a_mask_is_named(built):
    turns = [user("What is the time?"), assistant("Noon.")]
    out = built(
        {"messages": [turns[0], assistant("", toolCalls=[{"name": "clock"}]), assistant("Noon.")]},
        {"messages": turns, "developer_message": "Answer in French."},
        {"messages": turns, "function_calls": [{"name": "clock"}]},
        {"messages": [turns[0], assistant("Noon.", ignore_loss=True)]},
        {"messages": turns, "assistant_mask": [0, 1]},
        {"messages": turns, "prompt": "What is the time?", "prompt_id": "7", "tool_calls": 0, "preamble": ""},
    )
    keys = {"key 'toolCalls'", "key 'developer_message'", "key 'function_calls'"}
    assert manifest(out)["counts"]["unknown"].keys() == keys | {"mask 'ignore_loss'", "mask 'assistant_mask'"}
    assert trained(out) == ["Noon."] and incomplete(out)[-1] is None


def test_placeholders(built):
    shortened = "def main(... (litellm_truncated skipped 4000 chars. Truncation is a DB storage safeguard.) ...pass"
    whole = ["How do I use the <video> tag?", "<audio> elements do not play", "Fix:\n<video>\n</video>", "x[image] = 1"]
    marked = [
        "<image>\nWho is this?",
        "What is shown?\n\n[image]",
        "Transcribe: <audio>",
        "[image] what is it?",
        "<image> describe it",
        shortened,
        " ",
    ]
    out = built(
        *({"messages": [user(asked), assistant("no")]} for asked in marked),
        {"messages": [user("Compare <video> with mine"), assistant("no")], "videos": ["1.mp4"]},
        {"messages": [user("q"), assistant(None, tool_calls=[function("write", json.dumps({"text": shortened}))])]},
        {"messages": [user("q"), assistant("redacted-by-litellm"), user("r"), assistant("no")]},
        {"messages": [user("q"), assistant(None, audio={"id": "a"}), user("r"), assistant("no")]},
        *({"messages": [user(asked), assistant("yes")]} for asked in whole),
    )
    assert trained(out) == ["yes"] * len(whole)


def test_a_reply_that_ended_badly_is_context_for_the_next(built):
    first = chat("q", "Once upon a", choice={"finish_reason": "abort"})
    second = chat([user("q"), assistant("Once upon a"), user("r")], "Again.")
    third = chat([*second["request"]["messages"], assistant("Again."), user("s")], "")
    out = built(first, second, third, views=["sft", "chat", "prompts"])
    assert incomplete(out) == [Incomplete.ABORTED, None, Incomplete.EMPTY] and trained(out) == ["Again."]
    (row,) = view(out, "chat")
    assert row["trained"] == [False, False, False, True, False] and len(view(out, "prompts")) == 1
    assert manifest(out)["views"]["sft"]["rows_left_out"] == {Incomplete.ABORTED: 1, Incomplete.EMPTY: 1}


def test_replies_that_did_not_end_by_themselves(built):
    cut, usage = assistant(None, tool_calls=[function("write", '{"path": "a')]), {"usage": {"completion_tokens": 64}}
    repaired = assistant(None, tool_calls=[function("write", '{"path": "a"}')])
    out = built(
        responses("a", "x", status="cancelled"),
        responses("b", "x", status="incomplete", incomplete_details={"reason": "content_filter"}),
        anthropic("c", "x", stop_reason="pause_turn"),
        anthropic("d", "x", stop_reason="model_context_window_exceeded"),
        chat("e", cut, choice={"finish_reason": "tool_calls"}),
        chat("f", repaired, request={"max_tokens": 64}, response=usage),
        chat("g", repaired, request={"max_tokens": 65}, response=usage),
        chat("h", assistant(None, reasoning_content="Hmm")),
        chat("i", "x", choice={"finish_reason": "length"}),
    )
    endings = [
        Incomplete.ABORTED,
        Incomplete.FILTERED,
        Incomplete.PAUSED,
        Incomplete.OUT_OF_CONTEXT,
        Incomplete.CUT_CALL,
        Incomplete.CUT_CALL,
    ]
    assert incomplete(out) == [*endings, None, Incomplete.ONLY_REASONING, Incomplete.AT_LIMIT]
    assert [at for at, trace in enumerate(table(out, "traces")) if trace["truncated"]] == [3, 8]


def test_rl_takes_whole_tokens_and_no_text_view_takes_the_reply(built):
    aborted = episode("bad", "q", "Cut", task="t", reward=0, calls=[{"node": 1, "finish_reason": "abort"}])
    pictured = episode("pictured", "Who?\n[image]", "Ann")
    alien = episode("alien", nodes=[node("user", "q"), node("assistant", "a", 0, message={"content": [{"type": "z"}]})])
    views = ["sft", "rl", "kto", "preference", "prompts"]
    out = built(episode("good", "q", "Whole", task="t"), aborted, pictured, alien, views=views)
    assert [len(view(out, name)) for name in views] == [1, 4, 1, 0, 2]
    assert manifest(out)["views"]["preference"]["traces_left_out"][Incomplete.ABORTED] == 2


def test_a_reply_that_the_user_cut_off(tmp_path):
    claude, codex = ClaudeLog(), CodexLog()
    claude.talk("q", "I will del", [text("[Request interrupted by user]")], "Stopped.", "r")
    claude.reply("Half a", isAbortedMidStream=True)
    claude.save(tmp_path / "logs")
    codex.say("user", "q")
    codex.say("assistant", "First I will")
    codex.say("user", "<turn_aborted>\nThe user interrupted.\n</turn_aborted>")
    codex.add("event_msg", type="turn_aborted", reason="interrupted")
    codex.turn("r", "Done.")
    codex.say("user", "s")
    codex.add("event_msg", type="turn_aborted", reason="interrupted")
    codex.save(tmp_path / "logs")
    out = build(tmp_path / "logs", tmp_path / "out")
    assert sorted(trained(out)) == ["Done.", "Stopped."] and incomplete(out).count(Incomplete.ABORTED) == 3
    assert {trace["format"]: trace["interruptions"] for trace in table(out, "traces")} == {"claude-code": 1, "codex": 2}


def test_a_git_lfs_pointer_is_called_that(tmp_path):
    (logs := tmp_path / "logs").mkdir()
    (logs / "train.parquet").write_text(POINTER)
    for options in ({}, {"format": "chat"}):
        with pytest.raises(TracemillError, match=r"train\.parquet is a Git LFS pointer"):
            build(logs, tmp_path / "out", **options)
    write_jsonl(logs / "whole.jsonl", [episode("x")])
    assert "train.parquet is a Git LFS pointer" in manifest(build(logs, tmp_path / "out"))["warnings"][0]
    with pytest.raises(TracemillError, match="Git LFS pointer"):
        build(logs, tmp_path / "out", rewards=logs / "train.parquet")


def test_media_and_context_that_the_log_lacks(built):
    def shown(part):
        return [user([text("What is this?"), part])]

    cleared = {"applied_edits": [{"type": "clear_tool_uses_20250919", "cleared_tool_uses": 2}]}
    thinking = {"applied_edits": [{"type": "clear_thinking_20251015", "cleared_thinking_turns": 2}]}
    out = built(
        responses(shown({"type": "input_image", "file_id": "file-1"}), "no"),
        chat(shown({"type": "image_url", "image_url": "data:image/png;base64,[base64_data truncated: 2MB]"}), "no"),
        chat([{"role": "system", "content": "Be brief."}, user("")], "no"),
        chat("q", "no", request={"extra_body": {"cached_content": "cachedContents/1"}}),
        chat("q", assistant("no", tool_calls=[function("web_search", "{}", "srvtoolu_1")])),
        chat("q", assistant("no", executed_tools=[{"type": "python", "output": "42"}])),
        anthropic("q", "no", context_management=cleared),
        *(
            {"request": {"model": "m", "prompt": "def f(", **setting}, "response": {"choices": [{"text": "no"}]}}
            for setting in ({"echo": True}, {"suffix": "return x"})
        ),
        anthropic("r", "yes", context_management=thinking),
        chat([{"role": "system", "content": "Write a poem."}], "yes"),
        chat(shown({"type": "image_url", "image_url": "data:image/png;base64,AAAA"}), "yes"),
    )
    # The last reply is whole, but no text view takes it behind its image.
    assert trained(out) == ["yes"] * 2 and incomplete(out)[-1] is None and len(table(out, "traces")) == 12


def test_media_that_a_row_lists_and_never_marks(built):
    rows = [("no", {"images": ["a.png"]}), ("no", {"audio": {"bytes": "AA"}}), ("yes", {"image": "python:3.12"})]
    assert trained(built(*({"messages": [user("q"), assistant(reply)], **beside} for reply, beside in rows))) == ["yes"]


def test_endings_that_a_normal_stop_reason_hides(built):
    half = said("half") | {"status": "incomplete"}
    out = built(
        chat("a", "half", choice={"native_finish_reason": "SAFETY"}),
        chat("b", "half", choice={"error": {"code": 502}}),
        responses("c", half),
        responses("d", half, status="incomplete", incomplete_details={"reason": "max_output_tokens"}),
        chat("e", "whole", choice={"native_finish_reason": "a word of the provider"}),
    )
    assert incomplete(out) == [Incomplete.FILTERED, Incomplete.ABORTED, Incomplete.ABORTED, Incomplete.AT_LIMIT, None]


@pytest.mark.parametrize("copies", [1, 100])
def test_stop_reasons_in_a_chat_file(built, copies):
    def row(*replies, **beside):
        return {"messages": [turn for reply in replies for turn in (user("q"), reply)], **beside}

    out = built(
        row(assistant("a", finish_reason="content_filter"), assistant("b", stop_reason="pause_turn")),
        row(assistant(None, tool_calls=[function("f", "{}")], finish_reason="length")),
        row(assistant("a", finish_reason="stop", stop_reason="</s>"), assistant("b"), finish_reason="task_done"),
        *[row(assistant("a"), finish_reason="abort")] * copies,
        row(assistant("a"), finish_reason="length"),
    )
    endings = [
        Incomplete.FILTERED,
        Incomplete.PAUSED,
        Incomplete.CUT_CALL,
        None,
        None,
        *[Incomplete.ABORTED] * copies,
        Incomplete.AT_LIMIT,
    ]
    assert incomplete(out) == endings
    assert table(out, "traces")[-1]["truncated"]


@pytest.mark.parametrize(
    ("pieces", "wanted"),
    [
        ([("", "f", '{"x":1}'), ("", "f", '{"x":2}')], [("f", '{"x":1}'), ("f", '{"x":2}')]),
        ([("c", "f", '{"x":1}'), ("c", "g", ""), ("c", None, "{}")], [("f", '{"x":1}'), ("g", "{}")]),
        ([("c", "f", '{"x":'), ("d", "f", '{"y":1}'), ("e", "f", "}")], [("f", '{"x":{"y":1}}')]),
        ([("c", "f", '{"x":1}'), ("c", "f", "")], [("f", '{"x":1}')]),
    ],
)
def test_streamed_calls_are_told_apart_without_ids(built, pieces, wanted):
    deltas = [{"tool_calls": [function(name, arguments, call) | {"index": 0}]} for call, name, arguments in pieces]
    calls = table(built(streamed("q", *deltas)), "messages")[1]["tool_calls"]
    assert [(call["name"], call["arguments"]) for call in calls] == wanted


def test_pieces_of_one_text_are_joined_as_they_stand(built):
    cited = {"type": "output_text", "text": "is blue.", "annotations": [{"type": "url_citation"}]}
    item = said("The sky ")
    item["content"].append(cited)
    out = built(
        responses("a", item),
        anthropic("b", text("The sky ", citations=None), text("is blue.", citations=[])),
        chat("c", assistant([{"type": "thinking", "thinking": [text("Look up.")]}, text("The sky is blue.")])),
    )
    assert trained(out) == ["The sky is blue."] * 3 and table(out, "messages")[-1]["reasoning"] == "Look up."


def test_context_in_other_keys_of_gemini_and_alpaca(built):
    contents = [
        {"role": "user", "parts": [{"text": "q"}]},
        {"role": "model", "parts": [{"text": "Hel"}, {"text": "lo"}]},
    ]
    out = built(
        {"contents": contents, "config": {"system_instruction": "Greet."}},
        {"contents": contents, "cachedContent": "cachedContents/1"},
        {"instruction": "Sum up.", "context": "A passage.", "output": "Done."},
    )
    assert [row["prompt"][0]["content"] for row in view(out, "sft")] == ["Greet.", "Sum up.\nA passage."]
    assert trained(out) == ["Hello", "Done."]

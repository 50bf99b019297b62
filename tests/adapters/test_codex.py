"""Codex rollouts: each reply and each call is counted once, in the context that the model saw."""

import json
import random

import pytest
from coding_logs import CodexLog, conversations, said, texts
from support import FIXTURES, build, manifest, table, view, write_jsonl

from tracemill.model.incomplete import Gap, holds

THREAD = "c0de0000-0000-7000-8000-00000000000"


@pytest.fixture
def logs(tmp_path):
    return tmp_path / "logs"


@pytest.fixture
def read(logs, tmp_path):
    def read(*threads):
        for thread in threads:
            thread.save(logs)
        return build(logs, tmp_path / "out", views=["chat"])

    return read


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return build(FIXTURES / "codex", tmp_path_factory.mktemp("example") / "out", views=["chat"])


def usage(out):
    return [(call["node"], call["input_tokens"]) for call in table(out, "calls")]


def test_a_compaction_replaces_the_context_and_its_summary_is_not_trained(example):
    after, before = conversations(example, f"{THREAD}a")
    assert before[-3:] == ["*", "cart.c: missing ;", "*A semicolon is missing."]
    assert after[1:] == ["Why does the build fail?", "Summary: cart.c lacks a semicolon.", "Is that all?", "*Yes."]
    assert texts(example, "withdrawn") == ["cart.c lacks a semicolon."]


def test_forks_and_subagents_see_the_history_but_count_only_their_own(example):
    family = next(trace["family"] for trace in table(example, "traces") if trace["trace_id"] == f"{THREAD}a")
    main, fork = (trace for trace in table(example, "traces") if trace["family"] == family)
    (subagent,) = (trace for trace in table(example, "traces") if trace["agent"] == "subagent")
    assert main["trace_id"] == main["episode_id"] == subagent["episode_id"] != fork["episode_id"]
    assert [trace["input_tokens"] for trace in (main, subagent, fork)] == [430, 140, 130]
    assert conversations(example, fork["trace_id"])[0][-3:] == [
        "A semicolon is missing.",
        "On which line?",
        "*Line 12.",
    ]
    assert conversations(example, subagent["trace_id"])[0][-3] == "A semicolon is missing."
    tasks = [json.loads(trace["task"])["data"]["prompt"] for trace in (main, subagent)]
    assert tasks == ["Why does the build fail?", "Check the other files."]


def test_the_legacy_form_has_no_usage_or_model(example):
    expected = ["Be brief.", "Which compiler is this?", "*", '{"output": "gcc 14"}', "*GCC 14."]
    assert conversations(example, f"{THREAD}d") == [expected]
    calls = [call for call in table(example, "calls") if call["trace_id"] == f"{THREAD}d"]
    assert [(call["model"], call["input_tokens"]) for call in calls] == [(None, None)] * 2


@pytest.mark.parametrize("place", [0, 1, 2, 3], ids=["first", "after reasoning", "after the call", "last"])
def test_usage_finds_its_reply_wherever_it_is_logged_and_however_often(place, read):
    rng, log = random.Random(place), CodexLog()
    log.say("user", "q")
    log.add("event_msg", type="token_count", info=None)
    for tokens in range(10, 20):
        log.add("turn_context", model="m")
        for at in range(4):
            if at == place or (at > place and rng.random() < 0.5):
                log.count(tokens, repeat=at > place)
            if at == 0:
                log.item(type="reasoning", summary=[])
            elif at < 3:
                (log.call, log.output)[at - 1](f"c{tokens}", "ls")
    assert usage(read(log)) == [(1 + 2 * at, 10 + at) for at in range(10)]


def test_a_repeated_count_is_checked_too(read):
    log = CodexLog()
    log.turn("q", "a", 7)
    log.count(2**70, repeat=True)
    out = read(log)
    assert usage(out) == [(1, 7)]
    assert [reject["line"] for reject in table(out, "rejects")] == [len(log.lines)]


def test_a_usage_record_is_not_added_to_the_token_count(read):
    log = CodexLog()
    log.say("user", "q")
    log.say("assistant", "a")
    for _ in range(2):
        log.add("token_usage_record", response_id="r", model="m", usage={"input_tokens": 7, "output_tokens": 1})
    log.count(7)
    assert usage(read(log)) == [(1, 7)]


def test_a_call_without_a_reply_and_a_reply_without_usage_shift_nothing(read):
    log = CodexLog()
    log.say("user", "q1")
    log.count(1)
    log.say("user", "q2")
    log.say("assistant", "interrupted")
    log.turn("q3", "a3", 3)
    assert usage(read(log)) == [(None, 1), (2, None), (4, 3)]


def test_a_rollback_withdraws_whole_turns_even_across_a_compaction(read):
    log = CodexLog()
    log.turn("q1", "a1")
    log.turn("q2", "a2")
    log.add("compacted", message="", replacement_history=[said("user", "summary")])
    log.turn("q3", "a3")
    log.say("user", "<environment_context>injected, so no turn</environment_context>")
    log.add("event_msg", type="thread_rolled_back", num_turns=2)
    log.turn("q4", "a4")
    out = read(log)
    assert conversations(out) == [["q1", "*a1", "q4", "*a4"]] and texts(out, "sampled") == ["a1", "a2", "a3", "a4"]


def test_only_the_answers_before_an_encrypted_compaction_are_trained(read):
    log = CodexLog()
    log.turn("q1", "a1")
    log.add("compacted", message="", replacement_history=[{"type": "compaction", "encrypted_content": "x"}])
    log.turn("q2", "a2")
    assert conversations(read(log)) == [["q1", "*a1"]]


def test_an_old_compaction_keeps_the_prompts_and_the_summary(read):
    log = CodexLog()
    log.turn("q1", "a1")
    log.say("assistant", "summary")
    log.add("compacted", message="summary")
    log.turn("q2", "a2")
    assert sorted(conversations(read(log))) == [["q1", "*a1"], ["q1", "summary", "q2", "*a2"]]


def replaying_fork(name, parent):
    fork = CodexLog(name, forked_from_id=parent.thread)
    fork.replay(parent.lines)
    fork.total = parent.total
    return fork


def test_a_replay_is_the_parents_but_saying_the_same_again_is_not(read):
    parent = CodexLog("z")
    parent.turn("go on", "Done.")
    fork = replaying_fork("a", parent)
    fork.turn("go on", "Done.", 20)
    (alone,) = table(read(fork), "traces")
    out = read(parent)
    assert conversations(out) == [["go on", "*Done."], ["go on", "Done.", "go on", "*Done."]]
    assert usage(out) == [(1, 10), (3, 20)] and {t["family"] for t in table(out, "traces")} == {alone["family"]}


def test_forks_of_an_absent_parent_share_its_replies_and_keep_their_own(read):
    parent = CodexLog("absent")
    parent.turn("q", "shared")
    forks = [replaying_fork(name, parent) for name in "ab"]
    for fork in forks:
        fork.say("user", "try")
        fork.item(type="reasoning", summary=[], encrypted_content=fork.thread)
        fork.say("assistant", "Done.")
    assert conversations(read(*forks)) == [["q", "*shared", "try", "*Done."], ["q", "shared", "try", "*Done."]]


def test_a_fork_by_reference_is_trained_only_with_its_history(read):
    parent = CodexLog("z")
    parent.turn("q1", "a1")
    fork = CodexLog("a", parent.end, history_base={"thread_id": "z", "end_ordinal_exclusive": parent.end})
    fork.total = parent.total
    fork.turn("q2", "a2", 20)
    parent.turn("later", "not inherited")
    out = read(fork)
    assert conversations(out) == [] and "history" in table(out, "traces")[0]["dropped"]
    assert conversations(read(parent), "a") == [["q1", "a1", "q2", "*a2"]]


def test_an_older_copy_of_a_thread_adds_nothing(logs, read):
    log = CodexLog()
    log.turn("q1", "a1")
    log.save(logs / "z-archive")
    log.turn("q2", "a2")
    assert conversations(read(log)) == [["q1", "*a1", "q2", "*a2"]]


def test_every_kind_of_call_and_output(read):
    log = CodexLog()
    log.say("user", "q")
    log.item(type="custom_tool_call", call_id="a", name="apply_patch", input="*** Begin Patch")
    log.item(type="ghost_snapshot")
    log.item(type="local_shell_call", call_id="b", action={"command": ["ls"]})
    log.item(type="web_search_call", action={"query": "ls"})
    log.item(type="custom_tool_call_output", call_id="a", output="")
    log.output("b", [{"type": "input_text", "text": "see"}, {"type": "input_image", "image_url": "data:,"}])
    _, reply, searched, empty, image = table(read(log), "messages")
    calls = [(call["name"], call["arguments"]) for call in reply["tool_calls"]]
    assert calls[:2] == [("apply_patch", "*** Begin Patch"), ("local_shell", '{"command":["ls"]}')]
    assert (calls[2], searched["role"]) == (("web_search", '{"query":"ls"}'), "tool")
    assert (empty["content"], image["content"], len(json.loads(image["parts"]))) == ("", "see", 2)


def test_a_bad_item_or_header_costs_one_reject(logs, read):
    log = CodexLog(f"{THREAD}e")
    log.say("user", "q")
    log.item(type="function_call", call_id="c", name=None)
    log.say("assistant", "a")
    file = log.save(logs)
    file.write_bytes(file.read_bytes()[5:])
    out = read()
    assert [reject["line"] for reject in table(out, "rejects")] == [1, 3]
    assert [(row["content"], row["incomplete"]) for row in table(out, "messages")] == [
        ("q", None),
        ("a", holds(Gap.LOST_RECORD)),
    ]


@pytest.mark.parametrize(("torn", "whole"), [(None, ["Looking.", "41.", "No."]), (5, []), (7, ["Looking."])])
def test_nothing_is_trained_behind_a_torn_line_but_a_bad_event_is_harmless(logs, read, torn, whole):
    log = CodexLog()
    log.say("user", "Count.")
    log.add("event_msg", type="token_count", info="of a new shape")
    log.say("assistant", "Looking.")
    log.call("c")
    log.output("c", "41")
    log.say("assistant", "41.")
    log.turn("Any more?", "No.")
    file = log.save(logs)
    lines = file.read_bytes().splitlines()
    file.write_bytes(b"\n".join(line[:-9] if at == torn else line for at, line in enumerate(lines)))
    assert [row["content"] for row in table(read(), "messages") if row["sampled"] and not row["incomplete"]] == whole


def test_look_alikes_are_unrecognised(logs, read):
    write_jsonl(logs / "bus.jsonl", [{"timestamp": "2026-01-01", "type": "order", "payload": {"id": "1"}}])
    write_jsonl(logs / "rows.jsonl", [{"id": "1", "timestamp": "2026-01-01", "instructions": "stir"}] * 2)
    log = CodexLog()
    log.turn("q", "a")
    assert manifest(read(log))["unrecognised"] == ["logs/bus.jsonl", "logs/rows.jsonl"]


def test_a_replay_of_usage_alone_is_counted_for_the_parent(read):
    parent = CodexLog("parent")
    parent.count(100)
    parent.count(200)
    fork = replaying_fork("child", parent)
    fork.count(40)
    spent = {trace["trace_id"]: trace["input_tokens"] for trace in table(read(parent, fork), "traces")}
    assert spent == {"parent": 300, "child": 40}


@pytest.mark.parametrize("has_reply", [False, True])
def test_replayed_usage_is_counted_once_when_the_deleted_parent_is_kept(logs, tmp_path, has_reply):
    parent = CodexLog("parent")
    if has_reply:
        parent.turn("q", "a", 50)
    parent.count(100)
    parent.count(200)
    fork = replaying_fork("child", parent)
    fork.count(40)
    fork.save(logs)
    deleted = parent.save(logs)
    out = build(logs, tmp_path / "out", views=["chat"])
    deleted.unlink()
    for own in ([40], [40, 7]):
        build(logs, out, views=["chat"], missing="keep")
        spent = {trace["trace_id"]: trace["input_tokens"] for trace in table(out, "traces")}
        assert spent == {"parent": 300 + 50 * has_reply, "child": sum(own)}
        assert [call["input_tokens"] for call in table(out, "calls") if call["trace_id"] == "child"] == own
        fork.count(7)
        fork.save(logs)


def test_sessions_that_open_with_one_prompt_share_a_split(logs, tmp_path):
    for number in range(24):
        log = CodexLog(f"t{number}")
        log.turn(f"task {number % 8}", f"answer {number}")
        log.save(logs)
    out = build(logs, tmp_path / "out", split="train=0.5,test=0.5")
    train, test = ({row["prompt"][-1]["content"] for row in view(out, "sft", split)} for split in ("train", "test"))
    assert train and test and not train & test

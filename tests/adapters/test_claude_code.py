"""Claude Code sessions: every path is a context that the model saw, and every reply is sampled once."""

import gc
import json
import random
import shutil

import pytest
from coding_logs import ClaudeLog, conversations, text, texts, tool_use
from support import FIXTURES, build, manifest, table, view, write_jsonl

FIXTURE = FIXTURES / "claude-code"
SESSION = "5e551011-0000-4000-8000-00000000000a"


@pytest.fixture
def logs(tmp_path):
    return tmp_path / "logs"


@pytest.fixture
def read(logs, tmp_path):
    def read(*sessions, **options):
        for session in sessions:
            session.save(logs)
        return build(logs, tmp_path / "out", views=["chat", "sft"], **options)

    return read


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return build(FIXTURE, tmp_path_factory.mktemp("example") / "out", views=["chat"])


def test_a_reply_split_over_lines_is_one_call_with_its_last_usage(example):
    reply = next(message for message in table(example, "messages") if message["reasoning"])
    assert [call["id"] for call in reply["tool_calls"]] == ["read-code", "read-shot"]
    call = table(example, "calls")[0]
    assert (call["node"], call["input_tokens"], call["cached_tokens"], call["output_tokens"]) == (2, 321, 20, 40)


def test_parallel_results_images_and_tools_reach_the_conversation(example):
    row = view(example, "chat")[0]
    image, code = row["messages"][3:5]
    assert image["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")
    assert (code["tool_call_id"], code["content"]) == ("read-code", "total = sum(prices[1:])")
    assert [tool["function"]["name"] for tool in row["tools"]] == ["Read", "Agent"]


def test_a_session_is_an_episode_with_its_subagents_and_a_fork_is_another(example):
    main, subagent, fork = table(example, "traces")
    assert main["trace_id"] == main["episode_id"] == subagent["episode_id"] == SESSION != fork["episode_id"]
    assert (subagent["trace_id"], json.loads(subagent["extra"])["toolUseId"]) == (f"{SESSION}:a1b2c3", "delegate")
    assert main["family"] == fork["family"] and subagent["family"] is None
    assert [trace["replies"] for trace in (main, subagent, fork)] == [6, 1, 1]
    assert texts(example, "withdrawn") == ["Delete the test.", "Deleted."]


def test_rewards_join_by_session_id(tmp_path):
    scores = write_jsonl(tmp_path / "scores.jsonl", [{"id": SESSION, "reward": 0.5}])
    out = build(FIXTURE, tmp_path / "out", rewards=str(scores))
    assert [trace["reward"] for trace in table(out, "traces")] == [0.5, None, None]


def test_results_between_the_blocks_of_a_reply_follow_it(read):
    log = ClaudeLog()
    log.user("q")
    log.reply(tool_use("a"), id="m")
    log.result("a", "", toolUseResult="for display")
    log.reply(tool_use("b"), id="m")
    log.result("b", "B")
    log.reply("done")
    assert conversations(read(log)) == [["q", "*", "", "B", "*done"]]


def test_a_line_between_parallel_results_is_not_cut_off(read):
    log = ClaudeLog()
    log.user("q")
    first, second = log.reply(tool_use("a"), id="m"), log.reply(tool_use("b"), id="m")
    log.add("progress")
    log.result("a", "A", parent=first)
    log.user("skill text", isMeta=True)
    log.result("b", "B", parent=second)
    log.reply("done")
    out = read(log)
    assert conversations(out) == [["q", "*", "A", "B", "skill text", "*done"]] and texts(out, "withdrawn") == []


def test_a_rewind_to_the_first_prompt_withdraws_all_before(read):
    log = ClaudeLog()
    log.talk("old", "dead")
    log.last = None
    log.talk("new", "live")
    out = read(log)
    assert conversations(out) == [["new", "*live"]] and texts(out, "withdrawn") == ["old", "dead"]


@pytest.mark.parametrize(
    "later", [["<command-name>/clear</command-name>", "b"], ["<command-name>/exit</command-name>"]]
)
def test_a_fresh_root_that_is_no_rewind_withdraws_nothing(later, read):
    log = ClaudeLog()
    log.talk("q", "a")
    log.last = None
    log.talk(*later)
    assert texts(read(log), "withdrawn") == []


@pytest.mark.parametrize("form", ["listed", "segment", "written again"])
def test_preserved_messages_follow_the_summary_and_are_not_trained_again(form, read):
    log = ClaudeLog()
    log.talk("q1", "a1")
    kept = [log.user("q2"), log.reply("a2")]
    if form == "listed":
        log.compact("summary", preservedMessages={"uuids": kept})
    elif form == "segment":
        log.compact("summary", preservedSegment={"headUuid": kept[0], "tailUuid": kept[1]})
    else:
        anchor = log.compact("summary")
        log.lines += [log.lines[2] | {"parentUuid": anchor}, log.lines[3]]
        log.last = kept[1]
    log.talk("q3", "a3")
    out = read(log)
    assert conversations(out) == [["q1", "*a1", "q2", "*a2"], ["summary", "q2", "a2", "q3", "*a3"]]
    assert len(table(out, "calls")) == 3


def test_client_text_is_never_sampled_nor_taken_for_the_task(read):
    log = ClaudeLog()
    log.user("caveat", isMeta=True)
    log.user("<command-name>/model</command-name>")
    log.user("q")
    log.reply("API Error", model="<synthetic>", isApiErrorMessage=True)
    log.reply("No response requested.", model="<synthetic>")
    log.add("attachment", attachment={"type": "date"}, rendered=[{"content": "reminder"}])
    log.add("attachment", attachment={"type": "queued_command", "prompt": "also this"})
    log.reply("a")
    out = read(log)
    assert conversations(out)[0][2:] == ["q", "No response requested.", "reminder", "also this", "*a"]
    assert table(out, "runs")[0]["task"] == "q" and len(table(out, "calls")) == 1


def test_inline_subagents_that_interleave_are_traces_of_their_own(read):
    log = ClaudeLog()
    main = log.talk("q", "delegating")
    one, two = (log.user(task, parent=None, isSidechain=True) for task in ("one", "two"))
    log.reply("1", parent=one, isSidechain=True)
    log.reply("2", parent=two, isSidechain=True)
    log.user("more", parent=main)
    log.reply("done")
    assert conversations(read(log)) == [["q", "*delegating", "more", "*done"], ["one", "*1"], ["two", "*2"]]


@pytest.mark.parametrize("copies", ["renamed", "keep the session id", "get new uuids"])
def test_a_fork_keeps_its_family_and_gives_up_the_copies_when_its_parent_is_added(copies, read):
    parent = ClaudeLog("z")
    parent.talk("q", "shared")
    fork = parent.fork("a")
    for line in fork.lines:
        if copies == "keep the session id":
            line["sessionId"] = "z"
        elif copies == "get new uuids":
            line["forkedFrom"] = {"sessionId": "z", "messageUuid": line["uuid"]}
            line["parentUuid"], line["uuid"] = line["parentUuid"] and f"new-{line['parentUuid']}", f"new-{line['uuid']}"
    fork.last = fork.lines[-1]["uuid"]
    fork.talk("then", "own")
    (alone,) = table(read(fork), "traces")
    out = read(parent)
    assert conversations(out, "z") == [["q", "*shared"]]
    assert conversations(out, "a") == [["q", "shared", "then", "*own"]]
    assert {trace["family"] for trace in table(out, "traces")} == {alone["family"]} and alone["replies"] == 2


def test_a_fork_that_begins_at_a_compaction_finds_its_parent(read):
    parent = ClaudeLog("z")
    parent.talk("q1", "a1")
    parent.compact("summary")
    parent.talk("q2", "a2")
    fork = parent.fork("a", since=2)
    fork.talk("q3", "a3")
    out = read(parent, fork)
    assert texts(out, "sampled") == ["a1", "a2", "a3"] and len({t["family"] for t in table(out, "traces")}) == 1


def test_an_older_copy_of_a_session_adds_nothing(logs, read):
    log = ClaudeLog()
    log.talk("q1", "a1")
    log.save(logs / "z-backup")
    log.talk("q2", "a2")
    assert conversations(read(log)) == [["q1", "*a1", "q2", "*a2"]]


def logged_requests():
    log = ClaudeLog()
    log.user("q1")
    log.shape("shape", "system", "Bash")
    log.request("r1", {"h1": "reminder q1"})
    log.reply("a1", requestRef="r1")
    log.user("q2")
    return log


def test_logged_requests_give_the_context_as_sent_even_after_a_retry(read):
    log = logged_requests()
    log.request("failed", {"a1": None, "h2": "reminder q2"}, base="r1", keep=1)
    log.request("r2", {}, base="failed", keep=3)
    log.reply("a2", requestRef="r2")
    out = read(log)
    assert conversations(out) == [["system", "reminder q1", "*a1", "reminder q2", "*a2"]]
    assert len(table(out, "messages")) == 5 and [call["wall_seconds"] for call in table(out, "calls")] == [1, 1]


def test_history_that_a_request_rewrites_is_a_new_branch(read):
    log = logged_requests()
    log.request("r2", {"cleared": "[cleared]", "a1": None, "h2": "q2"})
    log.reply("a2", requestRef="r2")
    assert conversations(read(log)) == [["system", "reminder q1", "*a1"], ["system", "[cleared]", "a1", "q2", "*a2"]]


def test_a_change_of_tools_starts_a_root_with_its_own(read):
    log = logged_requests()
    log.shape("wider", "system", "Bash", "Read")
    log.request("r2", {"a1": None, "h2": "q2"}, "wider", base="r1", keep=1)
    log.reply("a2", requestRef="r2")
    assert [(len(row["tools"]), len(row["completion"])) for row in view(read(log), "sft")] == [(1, 1), (2, 1)]


def test_the_lines_stand_in_for_a_request_whose_blob_is_lost(read):
    log = logged_requests()
    log.request("r2", {"a1": None, "lost": None}, base="r1", keep=1)
    log.reply("a2", requestRef="r2")
    assert conversations(read(log)) == [["system", "reminder q1", "*a1", "q2", "*a2"]]


@pytest.mark.parametrize("damage", ["cut", "content", "usage"])
def test_a_bad_line_is_one_reject_and_the_chain_holds(damage, logs, read):
    log = ClaudeLog()
    log.talk("q1", "a1", "q2", "bad", "q3", "a3")
    log.lines[3]["message"] |= {"content": {"content": 7}, "usage": {"usage": {"output_tokens": -1}}, "cut": {}}[damage]
    file = log.save(logs)
    if damage == "cut":
        file.write_text(file.read_text().replace('"bad"', '"bad'))
    out = read()
    assert [reject["line"] for reject in table(out, "rejects")] == [4]
    assert conversations(out) == [["q1", "*a1", "q2", "q3", "*a3"]]


def test_a_count_may_be_spelled_as_a_float_or_as_text(read):
    log = ClaudeLog()
    log.user("q")
    for output in (7.0, "8", None):
        log.reply("a", output=output)
    assert [call["output_tokens"] for call in table(read(log), "calls")] == [7, 8, None]


def test_lines_out_of_order_or_in_a_circle_are_read(read):
    log, circle = ClaudeLog(), ClaudeLog("circle")
    log.talk("q1", "a1", "q2", "a2")
    log.lines[1:3] = log.lines[2], log.lines[1]
    circle.user("q", parent="circle-1")
    circle.reply("a")
    assert conversations(read(log, circle)) == [["q", "*a"], ["q1", "*a1", "q2", "*a2"]]


def test_random_rewinds_leave_exactly_the_last_path_live(read):
    rng, sessions, expected = random.Random(0), [], {}
    for number in range(30):
        log, path = ClaudeLog(f"s{number}"), []
        for turn in range(rng.randint(1, 8)):
            del path[rng.randint(0, len(path)) if rng.random() < 0.3 else len(path) :]
            log.user(f"q{turn}", parent=path[-1][0] if path else None)
            calls = [
                (f"c{turn}{n}", log.reply(tool_use(f"c{turn}{n}"), id=f"m{turn}")) for n in range(rng.randint(0, 3))
            ]
            rng.shuffle(calls)
            for call, line in calls:
                log.result(call, call, parent=line)
            tools = ["*", *(call for call, _ in calls)] if calls else []
            path.append((log.reply(f"a{turn}"), [f"q{turn}", *tools, f"*a{turn}"]))
        sessions.append(log)
        expected[log.session] = [[each for _, turn in path for each in turn]]
    out = read(*sessions)
    assert {session: conversations(out, session) for session in expected} == expected


def test_a_session_far_deeper_than_the_recursion_limit(read):
    log = ClaudeLog()
    log.talk(*map(str, range(6000)))
    assert table(read(log), "traces")[0]["replies"] == 3000


def test_side_files_are_skipped_and_look_alikes_unrecognised(logs, read):
    shutil.copytree(FIXTURE, logs)
    write_jsonl(logs / f"-srv-shop/{SESSION}/tool-results/big.txt", ["output"])
    write_jsonl(logs / "empty.jsonl", [{"type": "summary", "summary": "title", "leafUuid": "x"}])
    envelope = {"uuid": "u", "parentUuid": None, "sessionId": "s", "type": "user"}
    write_jsonl(logs / "qwen.jsonl", [envelope | {"message": {"role": "user", "parts": [{"text": "q"}]}}])
    write_jsonl(logs / "stream.jsonl", [{"type": "user", "uuid": "u", "message": {"content": [text("q")]}}])
    out = read()
    assert manifest(out)["unrecognised"] == ["logs/qwen.jsonl", "logs/stream.jsonl"]
    assert [file["path"].rpartition("/")[2] for file in manifest(out)["skipped_files"]] == ["big.txt"]
    assert len(table(out, "runs")) == 2


def test_sessions_that_open_with_one_prompt_share_a_split(read):
    sessions = [ClaudeLog(f"s{number}") for number in range(24)]
    for number, session in enumerate(sessions):
        session.talk(f"task {number % 8}", f"answer {number}")
    out = read(*sessions, split="train=0.5,test=0.5")
    train, test = ({row["prompt"][-1]["content"] for row in view(out, "sft", split)} for split in ("train", "test"))
    assert train and test and not train & test


def test_the_clients_stand_in_for_an_empty_block_is_not_trained(read):
    log = ClaudeLog()
    log.user("q")
    log.reply("(no content)", id="m")
    log.reply(tool_use("a"), id="m")
    log.result("a", "A")
    log.reply("(no content)")
    (row,) = view(read(log), "sft")
    assert [(message["content"], len(message["tool_calls"])) for message in row["completion"]] == [("", 1)]


def test_a_reply_behind_results_that_the_server_cleared_is_not_trained(read):
    log = ClaudeLog()
    log.talk("q", "first", "r", "second")
    log.lines[1]["message"]["context_management"] = {"applied_edits": []}
    log.lines[3]["message"]["context_management"] = {"applied_edits": [{"cleared_tool_uses": 2}]}
    (row,) = view(read(log), "sft")
    assert [message["content"] for message in row["completion"]] == ["first"]


def test_a_session_is_freed_without_the_garbage_collector(tmp_path):
    gc.collect()
    gc.disable()
    try:
        build(FIXTURES / "claude-code", tmp_path / "out", views=["none"], workers=1)
        left = [each for each in gc.get_objects() if type(each).__name__ == "Line"]
    finally:
        gc.enable()
    assert table(tmp_path / "out", "messages") and not left

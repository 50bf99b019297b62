"""What agents saw and how their calls went, from the places where each format keeps it."""

import json

import pytest
from coding_logs import ClaudeLog, CodexLog, conversations, said, text, tool_use
from provider_logs import incomplete, results, trained
from support import build, table, view, write_jsonl

from tracemill.model.incomplete import Incomplete
from tracemill.model.outcome import outcome_of


@pytest.fixture
def read(tmp_path):
    def read(*logs, **options):
        for log in logs:
            log.save(tmp_path / "logs")
        return build(tmp_path / "logs", tmp_path / "out", views=["sft", "chat"], strict=True, **options)

    return read


def queued(prompt):
    return {"type": "attachment", "attachment": {"type": "queued_command", "prompt": prompt}}


def test_a_message_typed_in_mid_turn_is_context_once(read):
    log = ClaudeLog()
    log.user("q")
    ways = {
        "only queued": lambda typed: None,
        "no uuid": lambda typed: log.note(**queued(typed)),
        "in the tree": lambda typed: log.add("attachment", attachment=queued(typed)["attachment"]),
    }
    for typed, attach in ways.items():
        log.reply(tool_use(typed))
        log.note(type="queue-operation", operation="enqueue", content="taken back")
        log.note(type="queue-operation", operation="popAll")
        log.note(type="queue-operation", operation="enqueue", content=typed)
        log.result(typed, "r")
        log.note(type="queue-operation", operation="remove")
        attach(typed)
    log.reply("a")
    assert conversations(read(log)) == [["q", *(each for typed in ways for each in ("*", "r", typed)), "*a"]]


def test_a_reply_that_is_split_or_logged_twice_is_one(read):
    log = ClaudeLog()
    log.user("q")
    log.reply("Let me", id="one")
    log.reply("Let me look.", id="one")
    log.reply("Aside.", id="other")
    for _ in range(2):
        log.reply(tool_use("t"), id="one", output=40)
        log.result("t", "r")
    log.reply("a")
    out = read(log)
    assert conversations(out) == [["q", "*Let me look.", "r", "Aside.", "*a"]]
    assert incomplete(out) == [None, Incomplete.INTERLEAVED, None] and table(out, "traces")[0]["tool_calls"] == 1
    assert [call["output_tokens"] for call in table(out, "calls")] == [40, 5, 5]


def test_an_advisor_in_claude_code(read):
    log = ClaudeLog()
    log.user("q")
    advice = {
        "type": "advisor_tool_result",
        "tool_use_id": "s",
        "content": {"type": "advisor_result", "text": "Try b."},
    }
    for block in ({"type": "server_tool_use", "id": "s", "name": "advisor", "input": {}}, advice, text("b")):
        log.reply(block, id="one")
        log.lines[-1]["message"]["usage"]["iterations"] = [
            {"type": "advisor_message", "model": "big", "output_tokens": 9}
        ]
    out = read(log, log.fork("copy"))
    assert conversations(out) == [["q", "*", "Try b.", "*b"]]
    assert [(call["model"], call["output_tokens"]) for call in table(out, "calls")] == [("claude-test", 5), ("big", 9)]


def test_messages_between_codex_agents(read):
    log, sent = CodexLog(), {"author": "/root/worker", "recipient": "/root", "content": "old", "trigger_turn": True}
    log.turn("q", "a")
    log.item(**said("assistant", json.dumps(sent)))
    log.say("assistant", "b")
    log.say("assistant", "b")
    log.add("inter_agent_communication", **sent | {"content": "new"})
    log.say("assistant", "c")
    log.item(
        type="agent_message", author="/root/worker", content=[{"type": "encrypted_content", "encrypted_content": "x"}]
    )
    log.say("assistant", "d")
    out = read(log)
    assert conversations(out) == [["q", "*a", "old", "*b", "new", "*c", ""]]
    assert incomplete(out)[-1] == "a reply follows encrypted text"


def test_outcomes_in_codex(read):
    outputs = {
        "Chunk ID: 1\nWall time: 0.1 seconds\nProcess exited with code 0\nOutput:\nExit code: 3": "ok",
        "Exit code: 1\nWall time: 0 seconds\nOutput:\n1 failed": "nonzero",
        '{"output":"no","metadata":{"exit_code":127,"duration_seconds":0.0}}': "nonzero",
        "exec command rejected by user": "refused",
        'exec_command failed: CreateProcess { message: "Rejected(\\"rejected by user\\")" }': "refused",
        "failed to parse function arguments: missing field `cmd`": "failed",
        "Plan updated": "ok",
    }
    log = CodexLog()
    log.say("user", "q")
    for at, output in enumerate(outputs):
        log.call(f"c{at}", str(at))
        log.output(f"c{at}", output)
    log.item(type="custom_tool_call", call_id="p", name="apply_patch", input="*** Begin Patch")
    log.item(type="custom_tool_call_output", call_id="p", output='{"output":"no","metadata":{"exit_code":1}}')
    out = read(log)
    assert results(out, "outcome") == [*outputs.values(), "failed"]
    assert table(out, "traces")[0]["malformed_calls"] == 1


@pytest.mark.parametrize(
    ("result", "is_error", "outcome"),
    [
        ("Exit code 2\nno", True, "nonzero"),
        ("Exit code 2\nis what the file says", False, "ok"),
        ("Permission to use Bash with command rm -r x has been denied.", True, "refused"),
        ("cat: x: Permission denied", True, "failed"),
        ("<returncode>1</returncode>\n<output>", None, "nonzero"),
        ("done\n[Command finished with exit code 0]", None, "ok"),
        ("line 7: The user doesn't want to proceed", None, None),
        ("rejected: 3 of 9 rows", None, None),
    ],
)
def test_a_verdict_counts_only_where_a_harness_puts_it(result, is_error, outcome):
    assert outcome_of(result, is_error) == outcome


def test_a_trial_takes_its_system_prompt_from_the_rollout_and_its_outcomes_from_extra(read, tmp_path):
    trial = tmp_path / "logs/job/t__1"
    CodexLog("other", base_instructions={"text": "Not this."}).save(trial / "agent/sessions")
    CodexLog("own", base_instructions={"text": "Be Codex."}).save(trial / "agent/sessions")
    steps = [{"source": "user", "message": "q"}]
    for name, extra in (
        ("read", {"tool_result_is_error": True}),
        ("sh", {"metadata": {"exit_code": 1}}),
        ("finish", {}),
    ):
        seen = {"results": [{"source_call_id": name, "content": "r", "extra": extra}]}
        calls = [{"tool_call_id": name, "function_name": name}]
        steps += [{"source": "agent", "tool_calls": calls, "observation": seen, "metrics": {"prompt_tokens": 5.0}}]
    document = {"schema_version": "ATIF-v1.7", "session_id": "own", "agent": {"name": "codex"}, "steps": steps}
    write_jsonl(trial / "agent/trajectory.json", [document])
    write_jsonl(trial / "result.json", [{"id": "t", "task_name": "t", "trial_name": "t", "task_checksum": "c"}])
    out = read()
    (trace,) = table(out, "traces")
    assert conversations(out)[0][:2] == ["Be Codex.", "q"] and (trace["submitted"], trace["input_tokens"]) == (True, 15)
    assert results(out, "outcome") == ["failed", "nonzero", None]


def test_inspect_trains_each_reply_with_the_tools_that_it_was_offered(read, tmp_path):
    search = {"type": "tool_use", "tool_type": "web_search", "id": "w", "name": "", "arguments": "{}", "result": "PAGE"}
    declined = {"role": "tool", "tool_call_id": "c", "content": "", "error": {"type": "approval", "message": "No."}}
    messages = [
        {"role": "user", "content": "q"},
        {"role": "assistant", "content": [search, text("Paying.")], "tool_calls": [{"id": "c", "function": "pay"}]},
        declined,
        {"role": "assistant", "content": "Stopped."},
    ]
    events = [
        {"event": "model", "model": "m", "input": messages[:at], "tools": [{"name": name} for name in names]}
        | {"output": {"choices": [{"message": messages[at]}]}}
        for at, names in ((1, ["pay", "web_search"]), (3, ["stop"]))
    ]
    sample = {"id": 1, "epoch": 1, "input": "q", "events": events, "messages": messages}
    header = {"version": 2, "eval": {"run_id": "r", "created": "2026", "task": "t", "task_id": "t", "model": "m"}}
    write_jsonl(tmp_path / "logs/log.json", [header | {"samples": [sample]}])
    out = read(mask="none", tools="none")
    assert trained(out) == [["web_search"], "Paying.", "Stopped."]
    assert [[tool["function"]["name"] for tool in row["tools"]] for row in view(out, "sft")] == [
        ["pay", "web_search"],
        ["stop"],
    ]
    assert table(out, "traces")[0]["refused_calls"] == 1

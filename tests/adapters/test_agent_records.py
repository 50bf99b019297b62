"""Agents and benchmarks that save a rollout as one record: mini-swe-agent, SWE-agent, tau-bench, Hermes, dataclaw."""

import json

import pytest
from support import FIXTURES, build, jsonl, table, view, write_jsonl

from tracemill.adapters.transcripts.endings import note_ending
from tracemill.folder.schema.tables import Trace

MINI = FIXTURES / "mini-swe-agent/run/shop__cart-7/shop__cart-7.traj.json"
SWE = FIXTURES / "swe-agent/run/shop__cart-7/shop__cart-7.traj"


@pytest.fixture
def built(tmp_path):
    def built(name, document):
        (tmp_path / name).write_text(json.dumps(document, indent=1))
        return build(tmp_path / name, tmp_path / "out")

    return built


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def trained(out):
    replies = [turn for row in view(out, "sft") for turn in row["completion"] if turn["role"] == "assistant"]
    return [reply.get("content") or "" for reply in replies]


def column(out, name, *keys):
    return [row[keys[0]] if len(keys) == 1 else tuple(row[key] for key in keys) for row in table(out, name)]


@pytest.mark.parametrize(
    ("status", "submitted", "truncated", "ok"),
    [
        ("Submitted", True, False, True),
        ("submitted (exit_context)", False, True, True),
        ("LimitsExceeded", False, True, True),
        ("ContextWindowExceededError", False, True, True),
        ("AgentTimeoutError", False, True, True),
        ("RuntimeError: Agent reached maximum iteration", False, True, True),
        ("exit_format", False, False, True),
        ("too_many_errors", False, False, True),
        ("APITimeoutError", False, False, False),
        ("RuntimeError", False, False, False),
        ("submitted (exit_error)", False, False, False),
    ],
)
def test_endings(status, submitted, truncated, ok):
    note_ending(trace := Trace(trace_id="t"), status)
    assert (trace.stop_condition, trace.submitted, trace.truncated, trace.ok) == (status, submitted, truncated, ok)


def test_mini_swe_agent(tmp_path):
    out = build(MINI, tmp_path / "out")
    assert trained(out) == ["First the tests.", "Multiply by the quantity.", "Done."]
    assert column(out, "calls", "node", "input_tokens") == [(2, 100), (None, 200), (5, 300), (7, 400)]
    keys = ("logged_id", "task_key", "model", "reward", "nodes", "nonzero_calls", "interruptions", "finished")
    assert column(out, "traces", *keys) == [("shop__cart-7", "shop__cart-7", "small-coder", None, 8, 1, 0, True)]


def test_a_folder_of_rollouts_is_a_run_and_an_instance_is_a_group_across_runs(tmp_path):
    for run, instance in (("a", "x__y-1"), ("a", "x__y-2"), ("b", "x__y-1")):
        document = json.loads(MINI.read_text()) | {"instance_id": instance, "note": run}
        write_jsonl(tmp_path / f"logs/{run}/{instance}/{instance}.traj.json", [document])
    out = build(tmp_path / "logs", tmp_path / "out")
    assert column(out, "runs", "path") == ["logs/a", "logs/b"]
    first, second, third = column(out, "traces", "group_id")
    assert first == third != second


def test_mini_swe_agent_with_the_responses_api_and_a_rejected_command(built):
    def reply(call_id):
        call = {"type": "function_call", "call_id": call_id, "name": "bash", "arguments": '{"command": "rm x"}'}
        return {"object": "response", "status": "completed", "output": [call], "usage": {"output_tokens": 7}}

    extra = {"returncode": -1, "exception_info": "action was not executed"}
    document = json.loads(MINI.read_text())
    document["messages"][2:] = [
        reply("c1"),
        {"type": "function_call_output", "call_id": "c1", "output": "not run", "extra": extra},
        said("user", "Keep x.", extra={"interrupt_type": "UserRejection"}),
        said("user", "Stop.", extra={"interrupt_type": "UserInterruption"}),
        reply("c2"),
    ]
    out = built("a.traj.json", document)
    assert column(out, "traces", "tool_calls", "refused_calls", "interruptions", "output_tokens") == [(2, 1, 1, 14)]


def test_older_mini_swe_agent_files(built):
    turns = [said("system", "Shell."), said("user", "Fix."), said("assistant", "ls"), said("user", "a.py")]
    assert trained(built("bare.traj.json", turns)) == ["ls"]
    response = {"choices": [{"finish_reason": "stop", "message": {"content": "cat", "reasoning_content": "Read."}}]}
    turns.append(said("assistant", "cat", extra={"response": response}))
    out = built("v1.json", {"info": {}, "messages": turns, "trajectory_format": "mini-swe-agent-1"})
    assert trained(out) == ["cat"], "a person typed the command that has no response"
    assert column(out, "messages", "reasoning")[-1] == "Read."


def test_swe_agent_trains_neither_demonstrations_nor_its_own_last_word(tmp_path):
    out = build(SWE, tmp_path / "out")
    (row,) = view(out, "sft")
    assert trained(out) == ["Let me look.", "Now the fix."] and row["completion"][1]["tool_call_id"] == "c1"
    keys = ("task_key", "model", "truncated", "submitted", "input_tokens", "nodes")
    assert column(out, "traces", *keys) == [("shop__cart-7", "small-coder", True, False, 900, 10)]


def test_swe_agent_replies_follow_the_prompts_that_were_sent(built):
    document = json.loads(SWE.read_text())
    document["history"].insert(6, said("assistant", "A subroutine's.", agent="helper"))
    step = document["trajectory"][1]
    step["query"][-1]["content"] = "(1 line omitted)"
    document["trajectory"].insert(1, step | {"response": "No call."})
    step["query"] = [*step["query"], said("assistant", "No call."), said("user", "Call a tool.")]
    out = built("a.traj", document)
    assert trained(out) == ["Let me look.", "Now the fix."]
    last = view(out, "sft")[-1]
    seen = [turn["content"] for turn in last["prompt"] + last["completion"]]
    assert seen[-4:] == ["(1 line omitted)", "No call.", "Call a tool.", "Now the fix."]


@pytest.mark.parametrize(
    ("processor", "whole"),
    [
        ({"type": "default"}, 6),
        ({"type": "last_n_observations", "n": 2}, 3),
        ({"type": "last_n_observations", "n": 2, "polling": 3}, 5),
        ({"type": "closed_window"}, 1),
    ],
)
def test_swe_agent_without_prompts_trains_until_an_observation_was_shortened(built, processor, whole):
    history = [turn for step in range(6) for turn in (said("user", f"seen {step}"), said("assistant", f"do {step}"))]
    config = {"agent": {"history_processors": [processor]}}
    out = built("renamed.json", {"trajectory": [], "history": history, "info": {}, "replay_config": config})
    assert trained(out) == [f"do {step}" for step in range(whole)] and column(out, "traces", "replies") == [6]


def test_tau_bench_groups_trials_by_task_and_domain(built):
    trials = json.loads((FIXTURES / "tau-bench/tool-calling-shop.json").read_text())
    other_domain = trials[0] | {"info": {"task": {"instruction": "Fly."}, "reward_info": None}}
    crashed = {"task_id": 3.0, "reward": 0.0, "info": {"error": "no route"}, "traj": [], "trial": 0.0}
    out = built("trials.json", [*trials, other_domain, crashed])
    assert column(out, "traces", "logged_id", "reward", "failed_calls", "truncated", "ok") == [
        ("0/0", 1.0, 0, False, True),
        ("0/1", 0.0, 1, False, True),
        ("0/0", 1.0, 0, True, True),
        ("3/0", 0.0, 0, None, False),
    ]
    groups = column(out, "traces", "group_id")
    assert groups[0] == groups[1] != groups[2]
    assert json.loads(table(out, "traces")[0]["task"])["data"]["answer"]["actions"][0]["name"] == "cancel"


def test_tau2_bench_shows_the_agent_its_policy_and_not_the_users_tools(built):
    usage = {"usage": {"prompt_tokens": 9, "completion_tokens": 2}}
    turns = [
        said("assistant", "Hi! How can I help?"),
        said("user", "No signal.", **usage),
        said("assistant", None, tool_calls=[{"id": "c1", "name": "line", "arguments": {"n": 1}}], **usage),
        said("tool", "Error: no line", id="c1", requestor="assistant", error=True),
        said("assistant", "Restart it.", **usage),
        said("user", None, tool_calls=[{"id": "u1", "name": "restart", "arguments": {}}]),
        said("tool", "restarted", id="u1", requestor="user"),
        said("user", "It works."),
        said("assistant", "Good.", **usage),
    ]
    trial = {"id": "s", "task_id": "7", "termination_reason": "user_stop", "reward_info": {"reward": 1.0}}
    info = {"num_trials": 2, "user_info": {}, "agent_info": {"llm": "m"}, "environment_info": {"policy": "Be kind."}}
    simulations = [trial | {"messages": turns}, trial | {"messages": 5}, trial | {"messages": turns[:5]}]
    out = built("results.json", {"info": info, "tasks": [{"id": "7"}], "simulations": simulations})
    row = view(out, "sft")[0]
    assert [turn["content"] for turn in row["prompt"]] == ["Be kind.", "Hi! How can I help?", "No signal."]
    assert "restarted" not in json.dumps(row) and column(out, "rejects", "line") == [2]
    assert column(out, "traces", "reward", "model", "failed_calls", "output_tokens")[0] == (1.0, "m", 1, 6)
    assert column(out, "calls", "node")[:3] == [3, 5, 7] and len(set(column(out, "traces", "group_id"))) == 1


def test_hermes(tmp_path):
    out = build(FIXTURES / "hermes", tmp_path / "out")
    row = view(out, "sft")[0]
    assert row["prompt"] == [
        said("system", "You are a terminal agent."),
        said("user", "Is the disk full?\n\nMemory: the data is on /srv."),
    ]
    assert trained(out) == ["", "/srv is missing.", "Any time.", "Hello there."] and "Delete" not in json.dumps(row)
    assert column(out, "traces", "logged_id", "nonzero_calls", "input_tokens")[0] == ("s1", 1, 250)


def test_a_session_that_went_through_another_tool(built):
    session = jsonl(FIXTURES / "hermes/sessions.jsonl")[1] | {"input_tokens": "50", "output_tokens": 30.0}
    session["messages"][1] |= {"role": "Assistant", "timestamp": 1_780_000_020_000}
    out = built("session.json", session)
    assert column(out, "traces", "input_tokens", "output_tokens", "replies") == [(250, 30, 1)]
    assert column(out, "messages", "timestamp")[-1] == 1_780_000_020


def test_hermes_trains_no_copy_that_a_compaction_made(built):
    turns = [("user", "Go.", 0), ("assistant", "Head.", 0), ("user", "Next.", 0)]
    turns += [("assistant", "[CONTEXT COMPACTION] So far.", 50), ("user", "More.", 30), ("assistant", "Tail.", 50.01)]
    turns += [("user", "And?", 60), ("assistant", "New.", 70)]
    session = jsonl(FIXTURES / "hermes/sessions.jsonl")[0]
    session["messages"] = [said(role, text, timestamp=1e9 + time) for role, text, time in turns]
    assert trained(built("session.json", session)) == ["New."]


def test_hermes_trains_no_text_of_its_own(built):
    session = jsonl(FIXTURES / "hermes/sessions.jsonl")[0]
    replies = ["(empty)", "Operation interrupted: waiting for model response (3.2s elapsed).", "Mine."]
    session["messages"] = [turn for reply in replies for turn in (said("user", "Go."), said("assistant", reply))]
    assert trained(built("session.json", session)) == ["Mine."]


def test_dataclaw_puts_replies_together_and_calls_in_their_order(tmp_path):
    out = build(FIXTURES / "dataclaw", tmp_path / "out")
    claude, codex = (row["completion"] for row in view(out, "sft"))
    assert [turn["content"] for turn in claude] == ["Running them.", "Exit code 1\n1 failed", "One test fails."]
    assert (claude[0]["reasoning_content"], claude[0]["tool_calls"][0]["function"]["name"]) == ("Use pytest.", "Bash")
    assert [turn["role"] for turn in codex] == ["assistant", "tool", "assistant", "tool", "assistant"]
    assert (codex[1]["content"], codex[-1]["content"]) == ("cart.py", "It has 12 lines.")
    assert column(out, "traces", "logged_id", "tool_calls", "nonzero_calls") == [("d1", 1, 1), ("d2", 2, 0)]


@pytest.mark.parametrize(("arguments", "whole"), [("a.py", ["Hello."]), ({"path": "a.py"}, ["Hello.", "Reading."])])
def test_dataclaw_trains_nothing_that_rests_on_a_missing_result(built, arguments, whole):
    turns = [said("user", "Hi."), said("assistant", "Hello."), said("user", "Read a.py.")]
    turns += [said("assistant", "Reading.", tool_uses=[{"tool": "Read", "input": arguments}]), said("assistant", "Ok.")]
    assert trained(built("old.json", {"session_id": "d", "messages": turns})) == whole


def test_dataclaw_keeps_the_image_beside_a_results_text(built):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="}}
    use = {"tool": "shot", "input": {}, "output": {"text": "Taken.", "raw": {"content": [image]}}}
    turns = [said("user", "Look."), said("assistant", "Looking.", tool_uses=[use]), said("assistant", "Red.")]
    out = built("shot.json", {"session_id": "d", "messages": turns})
    result = table(out, "messages")[2]
    assert (result["content"], len(json.loads(result["parts"])), trained(out)) == ("Taken.", 2, ["Looking."])

import gzip
import json
import random
import shutil

import pytest
from coding_logs import CodexLog
from support import FIXTURES, build, manifest, table, view, write_jsonl

JOB = FIXTURES / "atif/job"
TEXT_VIEWS = ["sft", "chat", "kto", "preference"]
REWRITTEN = "its log holds other text than the model saw and wrote"
REPLACE = {"context_management": {"type": "compaction", "boundary": "replace"}}


def user(text, **fields):
    return {"source": "user", "message": text, **fields}


def agent(text, *results, **fields):
    return {"source": "agent", "message": text, "observation": {"results": list(results)}, **fields}


def call(call_id, name="shell"):
    return {"tool_call_id": call_id, "function_name": name, "arguments": {}}


def trajectory(*steps, name="tester", **fields):
    return {"schema_version": "ATIF-v1.7", "agent": {"name": name, "model_name": "m"}, "steps": list(steps), **fields}


def write(path, value):
    return write_jsonl(path, [value])


def trial(folder, *steps, reward=1, **fields):
    result = {"id": folder.name, "task_name": "t", "trial_name": folder.name, "task_checksum": "abc"}
    write(folder / "result.json", result | {"verifier_result": {"rewards": {"reward": reward}}} | fields)
    if steps:
        write(folder / "agent/trajectory.json", trajectory(*steps))
    return folder


def texts(messages):
    return [message["content"] for message in messages]


def conversations(out):
    return [(texts(row["prompt"]), texts(row["completion"])) for row in view(out, "sft")]


@pytest.fixture
def logs(tmp_path):
    return tmp_path / "logs"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_a_continuation_is_one_trace_whose_copied_steps_are_not_trained(logs, out):
    folder = trial(logs / "t__1", reward=0.5)
    first = trajectory(user("go"), agent("one"), continued_trajectory_ref="trajectory.cont-1.json")
    copied = user("go", is_copied_context=True), agent("summary", is_copied_context=True)
    write(folder / "agent/trajectory.json", first)
    write(folder / "agent/trajectory.cont-1.json", trajectory(*copied, user("on"), agent("two")))
    (trace,) = table(build(logs, out), "traces")
    assert (trace["replies"], trace["reward"]) == (2, 0.5)
    assert conversations(out) == [(["go"], ["one"]), (["go", "summary", "on"], ["two"])]


@pytest.mark.parametrize("converted", [True, False], ids=["with its trajectory", "alone"])
def test_a_codex_trial_is_read_once_with_the_arguments_as_its_rollout_spells_them(converted, logs, out):
    folder = trial(logs / "t__1")
    rollout = CodexLog()
    rollout.say("user", "go")
    rollout.call("c1", "ls")
    rollout.output("c1", "a.py")
    rollout.say("assistant", "done")
    rollout.save(folder / "agent/sessions/2026/01/01")
    if converted:
        calls = [call("c1") | {"arguments": {"cmd": "ls"}}]
        extra = {"tool_call_details": {"c1": {"raw_arguments": '{"cmd": "ls"}'}}}
        calling = agent("", {"source_call_id": "c1", "content": "a.py"}, tool_calls=calls, extra=extra)
        steps = user("go"), calling, agent("done")
        write(folder / "agent/trajectory.json", trajectory(*steps, name="codex"))
    (trace,) = table(build(logs, out), "traces")
    assert (trace["reward"], trace["replies"]) == (1, 2)
    stored = [each["arguments"] for row in table(out, "messages") for each in row["tool_calls"] or ()]
    assert stored == ['{"cmd": "ls"}']


def test_images_empty_results_and_late_system_steps_are_kept(logs, out):
    url = "https://example.com/chart.png"
    image = {"type": "image", "source": {"media_type": "image/png", "path": url}}
    steps = [
        user([{"type": "text", "text": "What is this?"}, image]),
        {"source": "system", "message": "Be brief."},
        agent("", {"source_call_id": "c1", "content": ""}, tool_calls=[call("c1")]),
        agent("A chart."),
    ]
    write(logs / "a.json", trajectory(*steps))
    messages = table(build(logs, out), "messages")
    assert [row["role"] for row in messages] == ["user", "system", "assistant", "tool", "assistant"]
    assert json.loads(messages[0]["parts"])[1]["image_url"]["url"] == url
    assert (messages[3]["tool_call_id"], messages[3]["content"]) == ("c1", "")


def test_a_job_is_a_run_whose_trials_form_a_scored_group(out):
    build(JOB, out, views=["rl", "preference", "prompts"])
    (run,) = table(out, "runs")
    assert (run["name"], run["model"], run["task"]) == ("job", "small-model", "shell-basics")
    good, poor = view(out, "rl")
    assert (good["advantage"], poor["advantage"]) == (0.5, -0.5)
    assert good["input_ids"] == [1, 2, 3, 10, 4, 5, 11] and good["logprobs"] == [0, 0, 0, -0.5, -0.25, 0, -0.125]
    (pair,) = view(out, "preference")
    assert pair["chosen"][0]["tool_calls"][0]["function"]["arguments"] == {"command": "wc -l notes.txt"}
    assert json.loads(view(out, "prompts")[0]["task"])["task_name"] == "count-lines"
    timings = [(row["scope"], row["wall_seconds"]) for row in table(out, "timings")]
    assert timings == 2 * [("environment_setup", 4), ("agent_execution", 26), ("verifier", 2)]
    assert manifest(out)["unrecognised"] == []


def test_another_reward_can_be_picked(out):
    assert [trace["reward"] for trace in table(build(JOB, out, reward="tidy"), "traces")] == [1, 1]


def test_a_glob_of_trajectories_finds_their_trials(out):
    build(f"{JOB}/*/agent/trajectory.json", out)
    assert [trace["reward"] for trace in table(out, "traces")] == [1, 0]


def test_token_ids_along_a_branch_are_what_the_model_saw(logs, out):
    rng, seen, steps, prompt = random.Random(0), [], [user("go")], [1]
    for turn in range(30):
        prompt = [*(prompt if rng.random() < 0.7 else prompt[:-1]), *rng.choices(range(9, 99_999), k=40)]
        completion = rng.choices(range(9, 99_999), k=3)
        metrics = {"prompt_token_ids": prompt, "completion_token_ids": completion}
        steps.append(agent(f"reply {turn}", {"content": "ok"}, metrics=metrics))
        seen.append(prompt := prompt + completion)
    trained = []
    for row in view(build(trial(logs / "t__1", *steps), out), "rl"):
        mask = [*row["loss_mask"], False]
        trained += [row["input_ids"][:end] for end in range(1, len(mask)) if mask[end - 1] and not mask[end]]
    assert sorted(trained) == sorted(seen)


def test_subagents_leave_the_baseline_and_the_pairs_alone(logs, out):
    for name, reward, helpers in (("a", 1, 3), ("b", 0, 0)):
        reply = agent(name, metrics={"prompt_token_ids": [1], "completion_token_ids": [2]})
        children = [trajectory(user(f"part {n}"), reply) for n in range(helpers)]
        folder = trial(logs / name, reward=reward)
        write(folder / "agent/trajectory.json", trajectory(user("go"), reply, subagent_trajectories=children))
    write(logs / "b/user-agent/trajectory.json", trajectory(user("play a user"), agent("hello")))
    build(logs, out, views=["sft", "rl", "preference"])
    assert [row["advantage"] for row in view(out, "rl")] == [0.5, -0.5]
    assert [(texts(row["chosen"]), texts(row["rejected"])) for row in view(out, "preference")] == [(["a"], ["b"])]
    assert len(view(out, "sft")) == 5 and [t["trainable"] for t in table(out, "traces")].count(False) == 1


@pytest.mark.parametrize("exception, usable", [("AgentTimeoutError", True), ("ApiRateLimitError", False)])
def test_a_trial_that_ran_into_a_limit_is_truncated_and_any_other_exception_fails_it(exception, usable, logs, out):
    info = {"exception_type": exception, "exception_message": "oh"}
    build(trial(logs / "t__1", user("go"), agent("done"), exception_info=info), out)
    (trace,) = table(out, "traces")
    assert (trace["ok"], trace["truncated"], trace["reward"], len(view(out, "sft"))) == (usable, usable, 1, usable)
    assert json.loads(table(out, "episodes")[0]["errors"]) == [{"type": exception, "message": "oh"}]


def test_rewards_come_from_the_result_or_else_the_verifiers_files(logs, out):
    trial(logs / "t__1", verifier_result={"rewards": {"pass": 0.5}})
    trial(logs / "t__2", verifier_result=None)
    for name in ("t__3", "t__4", "t__5"):
        write(logs / name / "agent/trajectory.json", trajectory(user("go"), agent(name)))
        write(logs / name / "verifier/reward.txt", "high" if name == "t__5" else 0.25)
    write(logs / "t__4/verifier/reward.json", {"reward": 0.75})
    assert [trace["reward"] for trace in table(build(logs, out), "traces")] == [0.5, None, 0.25, 0.75, None]
    assert [row["path"] for row in table(out, "rejects")] == ["logs/t__5/verifier/reward.txt"]


def test_each_step_of_a_task_is_an_episode_and_resumed_turns_are_trained_once(logs, out):
    results = [
        {"step_name": name, "verifier_result": {"rewards": {"reward": reward}}}
        for name, reward in (("write", 1), ("fix", 0))
    ]
    folder = trial(logs / "t__1", reward=0.5, step_results=results)
    first = [user("write"), agent("written", timestamp="2026-01-01T00:00:00Z")]
    write(folder / "steps/write/agent/trajectory.json", trajectory(*first))
    write(folder / "steps/fix/agent/trajectory.json", trajectory(*first, user("fix"), agent("fixed")))
    traces = table(build(logs, out), "traces")
    assert [(trace["task_key"], trace["reward"]) for trace in traces] == [("t@abc/write", 1), ("t@abc/fix", 0)]
    assert json.loads(traces[0]["rewards"])["trial/reward"]["score"] == 0.5
    assert conversations(out) == [(["write"], ["written"]), (["write", "written", "fix"], ["fixed"])]


def test_a_claude_code_trial_is_read_from_its_session(logs, out):
    def line(uuid, parent, role, text):
        message = {"role": role, "content": text, "id": f"msg_{uuid}", "model": "m"}
        return {"type": role, "uuid": uuid, "parentUuid": parent, "sessionId": "s", "message": message}

    for name, reward in (("t__1", 1), ("t__2", 0)):
        folder = trial(logs / name, user("go"), agent("converted"), reward=reward)
        session = [line("1", None, "user", "go"), line("2", "1", "assistant", [{"type": "text", "text": name}])]
        write_jsonl(folder / "agent/sessions/projects/-app/s.jsonl", session)
    build(logs, out)
    assert conversations(out) == [(["go"], ["t__1"]), (["go"], ["t__2"])]
    assert [(trace["reward"], trace["task_key"]) for trace in table(out, "traces")] == [(1, "t@abc"), (0, "t@abc")]
    assert [run["format"] for run in table(out, "runs")] == ["atif"]


def test_converted_sidechains_and_notices_stay_out_of_the_main_conversation(logs, out):
    side = {"extra": {"is_sidechain": True, "agent_id": "x"}}
    steps = user("go"), user("look", **side), agent("found", **side), agent("done")
    write(logs / "a.json", trajectory(*steps, agent("API Error", model_name="<synthetic>")))
    assert conversations(build(logs, out)) == [(["go"], ["done"]), (["look"], ["found"])]


@pytest.mark.parametrize(
    "reply",
    [agent("Analysis: empty\nPlan: wait"), agent("", tool_calls=[call("call_0_1", "bash_command")])],
    ids=["digest", "made-up call"],
)
def test_a_reply_that_terminus_rewrote_is_not_sampled(reply, logs, out):
    write(logs / "a.json", trajectory(user("go"), reply | {"metrics": {"prompt_tokens": 7}}, name="terminus-2"))
    build(logs, out, views=TEXT_VIEWS)
    assert [row["sampled"] for row in table(out, "messages")] == [False, False]
    assert table(out, "traces")[0]["input_tokens"] == 7
    assert all(manifest(out)["views"][name]["traces_left_out"] == {REWRITTEN: 1} for name in TEXT_VIEWS)


def test_rewritten_replies_with_token_ids_reach_only_rl(logs, out):
    for name, reward in (("a", 1), ("b", 0)):
        metrics = {"prompt_token_ids": [1], "completion_token_ids": [2]}
        reply = agent(name, tool_calls=[call("call_0_1", "bash_command")], metrics=metrics)
        trial(logs / name, user("go"), reply, reward=reward)
    found = manifest(build(logs, out, views=[*TEXT_VIEWS, "rl"]))["views"]
    assert [row["advantage"] for row in view(out, "rl")] == [0.5, -0.5]
    assert all(found[name]["traces_left_out"] == {REWRITTEN: 2} for name in TEXT_VIEWS)


def test_a_compaction_replaces_the_context_and_a_scripted_step_is_not_trained(logs, out):
    compaction = {"source": "system", "message": "note", "observation": {"results": [{"content": "so far"}]}}
    steps = user("go"), agent("scripted", llm_call_count=0), agent("one"), compaction | {"extra": REPLACE}, agent("two")
    write(logs / "a.json", trajectory(*steps))
    assert conversations(build(logs, out)) == [(["go", "scripted"], ["one"]), (["so far"], ["two"])]


def test_replies_to_a_context_that_cannot_be_rebuilt_are_not_trained_as_text(logs, out):
    lost = {"source": "system", "message": "", "extra": {"context_management": {"boundary": "truncate"}}}
    write(logs / "a.json", trajectory(user("go"), lost, agent("two")))
    assert manifest(build(logs, out))["views"]["sft"]["traces_left_out"] == {REWRITTEN: 1}


def test_results_without_ids_answer_the_open_calls_in_order(logs, out):
    steps = [
        agent("", {"content": "b"}, {"source_call_id": "1", "content": "a"}, tool_calls=[call("1"), call("2")]),
        agent("", {"content": "both"}, tool_calls=[call("3"), call("4")]),
        agent("no call", {"content": "screen"}),
    ]
    write(logs / "a.json", trajectory(*steps))
    results = [(m["role"], m["tool_call_id"]) for m in table(build(logs, out), "messages") if not m["sampled"]]
    assert results == [("tool", "2"), ("tool", "1"), ("tool", None), ("user", None)]


@pytest.mark.parametrize("source", ["", "z.json"], ids=["folder", "first file"])
def test_links_are_followed_to_compressed_files_and_a_loop_ends(source, logs, out):
    write(logs / "z.json", trajectory(user("go"), agent("one"), continued_trajectory_ref="more/a.json"))
    reference = {"subagent_trajectory_ref": [{"trajectory_path": name} for name in ("b.json", "absent.json")]}
    later = write(logs / "more/a.json", trajectory(user("on"), agent("two", reference)))
    later.with_suffix(".json.gz").write_bytes(gzip.compress(later.read_bytes()))
    later.unlink()
    write(logs / "more/b.json", trajectory(user("help"), agent("three"), continued_trajectory_ref="b.json"))
    assert conversations(build(logs / source, out)) == [(["go"], ["one", "on", "two"]), (["help"], ["three"])]
    assert len(table(out, "episodes")) == 1


def test_a_link_is_not_followed_out_of_the_source(logs, out, tmp_path):
    outside = write(tmp_path / "outside.json", trajectory(user("secret"), agent("leak")))
    for name, link in (("a", "../outside.json"), ("b", str(outside))):
        write(logs / f"{name}.json", trajectory(user("go"), agent(name), continued_trajectory_ref=link))
    assert conversations(build(logs, out)) == [(["go"], ["a"]), (["go"], ["b"])]


def test_a_shared_session_id_keeps_runs_apart_and_a_copy_is_stored_once(logs, out):
    runs = [trajectory(user("go"), agent(text), session_id="same") for text in ("a", "b", "a")]
    write_jsonl(logs / "many.jsonl", runs)
    assert sorted(conversations(build(logs, out))) == [(["go"], ["a"]), (["go"], ["b"])]


def test_a_bad_trajectory_is_one_reject_and_no_subagent_takes_its_reward(logs, out):
    folder = trial(logs / "t__1", user("go"), agent("x", metrics={"completion_token_ids": [2**40]}))
    write(folder / "agent/helper.json", trajectory(user("help"), agent("ok")))
    (reject,) = table(build(logs, out), "rejects")
    assert reject["path"].endswith("trajectory.json") and reject["reason"].startswith("step 2: `completion_token_ids`")
    assert [(trace["reward"], trace["replies"]) for trace in table(out, "traces")] == [(1, 0), (None, 1)]


def test_a_step_from_an_unknown_source_is_counted_and_leaves_the_later_context_unknown(logs, out):
    oracle = {"source": "oracle", "message": "hint"}
    write(logs / "a.json", trajectory(user("go"), agent("done", source="Agent"), oracle))
    write(logs / "b.json", trajectory(user("go"), oracle, agent("helped")))
    assert conversations(build(logs, out)) == [(["go"], ["done"])]
    assert manifest(out)["views"]["sft"]["traces_left_out"] == {REWRITTEN: 1}
    assert manifest(out)["counts"]["skipped"] == {"a step from the unknown source 'oracle'": 2}


def test_look_alikes_are_not_recognised(logs, out):
    shutil.copytree(JOB, logs / "job")
    write(logs / "pipeline.json", {"schema_version": "2", "agent": {"name": "ci"}, "steps": []})
    write(logs / "report.json", {"example": trajectory(user("go"))})
    write(logs / "result.json", {"trials": [{"task_name": "t", "trial_name": "t__1", "task_checksum": "abc"}]})
    unrecognised = manifest(build(logs, out))["unrecognised"]
    assert unrecognised == ["logs/pipeline.json", "logs/report.json", "logs/result.json"]


def test_loose_trajectories_of_one_prompt_share_a_group_and_a_split(logs, out):
    write_jsonl(logs / "all.jsonl", [trajectory(user(f"task {n % 8}"), agent(f"answer {n}")) for n in range(24)])
    build(logs, out, split="train=0.5,test=0.5")
    train, test = ({row["prompt"][-1]["content"] for row in view(out, "sft", split)} for split in ("train", "test"))
    assert train and test and not train & test
    assert len({trace["group_id"] for trace in table(out, "traces")}) == 8


def test_a_job_of_digests_says_why_sft_is_empty(logs, out):
    trial(logs / "a", user("q"), agent("Analysis: fine", tool_calls=[call("call_0_1", "bash_command")]))
    assert manifest(build(logs, out))["warnings"] == [f"the view sft is empty. Traces left out: {REWRITTEN} (1)"]

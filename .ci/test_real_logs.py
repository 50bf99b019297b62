"""Checks on other people's real logs, which lie beside the checkout and may not be copied into it.

`.ci/run` runs them. The tests in tests/ cover the same shapes with made-up logs.
"""

import json
import shutil
import subprocess
import sys

import pytest
from coding_logs import conversations, texts, totals
from support import FIXTURES, ROOT, build, manifest, needs_module, run, table, view, write_jsonl
from writers import test_traces_export as traces_export

# For the rule that nothing is skipped in CI, and for the tokenizer and the templates.
pytest_plugins = ["conftest"]

SAMPLES = ROOT.parent / "shared/samples"
PUBLIC = SAMPLES / "public"


@pytest.fixture
def logs(tmp_path):
    return tmp_path / "logs"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_verifiers_loads_every_sample_with_its_tokens_and_rewards(tmp_path):
    traces_export.test_every_format_loads_with_its_tokens_and_rewards(SAMPLES, tmp_path)


def expected_totals(section, prefix):
    """Returns the samples under a prefix, each with those of its expected figures that `totals` gives."""
    folder = PUBLIC
    expected = json.loads((folder / "expected.json").read_text())[section]
    names = "answered_calls model_turns tool_calls tool_results input_tokens cached_tokens output_tokens".split()
    found = [
        (folder / path, {name: figures[name] for name in names if name in figures})
        for path, figures in expected.items()
        if path.startswith(prefix)
    ]
    assert found
    return found


# Claude Code


def test_each_claude_code_file_gives_its_expected_figures(tmp_path):
    for file, expected in expected_totals("files", "claude-code/v"):
        out = build(file, tmp_path / "out", views=["none"])
        assert expected.items() <= totals(out).items() and table(out, "rejects") == [], file


def test_the_public_project_gives_what_the_server_answered_and_saw(tmp_path):
    ((folder, expected),) = expected_totals("folders", "claude-code/")
    out = build(folder, tmp_path / "out", views=["chat"])
    assert expected.items() <= totals(out).items() and manifest(out)["unrecognised"] == []
    first, subagent, rewound, fork = table(out, "traces")
    assert first["family"] != rewound["family"] == fork["family"] and subagent["family"] is None
    (live,) = conversations(out, rewound["trace_id"])
    assert [each.splitlines()[-1] for each in live[1:]] == ["Two plus two?", "*Four.", "And times two?", "*Eight."]
    assert [each for each in conversations(out, fork["trace_id"])[0] if each.startswith("*")] == ["*Nine."]
    before, (_, summary, preserved, prompt, *_) = conversations(out, first["trace_id"])
    assert "\u2028" in before[4] and before[5].startswith("<persisted-output>")
    assert summary.startswith("This session is being continued") and f"*{preserved}" == before[-1]
    assert "/compact" in prompt and prompt.endswith("Show missing.txt")


def test_the_public_project_gives_the_same_replies_without_its_requests(logs, out):
    for file in (PUBLIC / "claude-code/v2.1.358-projects").rglob("*.jsonl"):
        lines = map(json.loads, file.read_bytes().splitlines())
        write_jsonl(logs / file.name, [line for line in lines if not line["type"].startswith("api-request")])
    build(logs, out, views=["chat", "sft"])
    assert totals(out)["model_turns"] == 11
    assert [len(row["tools"]) for row in view(out, "sft")] == [3, 3, 1, 3, 3]


# Codex


def test_each_codex_file_gives_its_expected_figures(tmp_path):
    for file, expected in expected_totals("files", "codex/") + expected_totals(
        "files", "harbor/real-job/update-minor-deps__xQmAxjA/agent/s"
    ):
        out = build(file, tmp_path / "out", views=["none"], format="codex")
        assert expected.items() <= totals(out).items() and table(out, "rejects") == [], file


def test_the_public_sessions_give_what_the_server_answered(tmp_path):
    ((folder, expected),) = expected_totals("folders", "codex/")
    out = build(folder, tmp_path / "out", views=["chat"])
    assert expected.items() <= totals(out).items()
    compacted, parent, subagent, fork = table(out, "traces")
    assert compacted["family"] != parent["family"] == fork["family"] and subagent["family"] is None
    assert texts(out, "withdrawn") == ["Summary: two files, notes has two lines."]
    assert conversations(out, fork["trace_id"])[0][-3:] == ["Delegated.", "Plus one?", "*Five."]


def test_the_public_replay_is_counted_for_the_parent(tmp_path):
    out = build(PUBLIC / "codex/fork-replay-usage-only", tmp_path / "out")
    spent = {trace["trace_id"]: trace["input_tokens"] for trace in table(out, "traces")}
    assert spent == {"parent-session": 13359699, "child-session": 15253283 - 13359699}


# Coding sessions under chat templates


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_coder", "glm4moe"])
def test_nine_in_ten_replies_of_real_coding_sessions_are_kept(tmp_path, tokenizer, trl_templates, name):
    logs = [PUBLIC / f"{folder}" for folder in ("claude-code", "codex")]
    options = {"tokenizer": tokenizer, "chat_template": trl_templates / f"{name}.jinja", "no_reasoning": True}
    out = build(logs, tmp_path / "out", views=["sft", "sft-tokens"], workers=1, **options)
    offered, kept = (sum(len(row["nodes"]) for row in view(out, each)) for each in ("sft", "sft-tokens"))
    assert kept >= 0.9 * offered > 40


def test_one_command_takes_six_agents_to_rows_that_trl_trains(tmp_path, out, trl_templates):
    shared = SAMPLES.parent
    logs = [PUBLIC / "claude-code", PUBLIC / "codex"]
    logs += [shared / "cases/public" / name for name in ("pi", "opencode", "openhands", "swe-agent")]
    options = (
        "--toolset basic --strip reminders --max-tokens 16k --overflow window --max-tool-output 2k "
        "--view sft --view sft-tokens --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --chat-template"
    )
    run("build-dataset", *logs, "-o", out, *options.split(), trl_templates / "qwen3_training.jinja")

    rows = view(out, "sft")
    calls = [call for row in rows for reply in row["completion"] for call in reply.get("tool_calls", ())]
    assert {call["function"]["name"] for call in calls} == {"bash", "read", "write", "edit"}
    sources = {trace["trace_id"]: trace["source"] for trace in table(out, "traces")}
    assert {sources[row["trace_id"]] for row in rows} == {folder.name for folder in logs}
    offered = view(build(logs, tmp_path / "plain", views=["sft"]), "sft")
    assert sum(len(row["nodes"]) for row in rows) >= 0.7 * sum(len(row["nodes"]) for row in offered)
    assert 8192 < max(len(row["input_ids"]) for row in view(out, "sft-tokens")) <= 16384
    subprocess.run([sys.executable, shared / "acceptance/train_step.py", "sft", out, "sft"], check=True)


# Harbor and ATIF


@pytest.fixture(scope="module")
def harbor(tmp_path_factory):
    sources = [PUBLIC / "atif", PUBLIC / "harbor"]
    return build(sources, tmp_path_factory.mktemp("harbor") / "out", views=["sft", "rl"], exports=["traces"])


def trace_of(out, path):
    return next(trace for trace in table(out, "traces") if trace["path"] == path)


def rows_of(rows, trace):
    return [row for row in rows if row["trace_id"] == trace["trace_id"]]


def figures(out, trace):
    messages = rows_of(table(out, "messages"), trace)
    replies = [row for row in messages if row["sampled"]]
    scripted = [row for row in messages if json.loads(row["extra"] or "{}").get("llm_call_count") == 0]
    cached = [row["cached_tokens"] for row in rows_of(table(out, "calls"), trace) if row["cached_tokens"] is not None]
    return {
        "model_turns": len(replies),
        "tool_calls": sum(len(reply["tool_calls"] or ()) for reply in replies + scripted),
        "input_tokens": trace["input_tokens"],
        "cached_tokens": sum(cached) if cached else None,
        "output_tokens": trace["output_tokens"],
    }


def test_atif_files_give_their_expected_figures(harbor):
    expected = json.loads((PUBLIC / "expected.json").read_text())["files"]
    files = {path: want for path, want in expected.items() if "steps" in want and "__continued" not in path}
    assert len(files) == 11
    for path, want in files.items():
        trace = trace_of(harbor, path)
        assert figures(harbor, trace).items() <= want.items(), path
        is_subagent = "summarization-" in path
        assert trace["reward"] == (None if is_subagent or not want["reward"] else want["reward"]["reward"])
        for call_row, (prompt, completion, _) in zip(
            rows_of(table(harbor, "calls"), trace), want.get("token_id_lengths", ()), strict=False
        ):
            reply = rows_of(table(harbor, "messages"), trace)[call_row["node"]]
            assert (len(reply["token_ids"]), len(reply["logprobs"])) == (prompt + completion, completion)
    (researcher,) = (trace for trace in table(harbor, "traces") if trace["agent"] == "researcher")
    assert (
        figures(harbor, researcher).items()
        <= files["atif/v1.7-embedded-subagents.json"]["embedded_subagents"][0].items()
    )
    assert table(harbor, "rejects") == [] and manifest(harbor)["unrecognised"] == []


def test_a_public_continuation_is_one_trace_whose_copied_steps_are_not_trained(harbor):
    trace = trace_of(harbor, "harbor/assembled-job/hello-world__continued/agent/trajectory.json")
    assert (trace["replies"], trace["input_tokens"], trace["output_tokens"]) == (3 + 4, 2252 + 4250, 160 + 530)
    before, after = rows_of(view(harbor, "sft"), trace)
    assert [turn["role"] for turn in before["completion"]] == ["assistant", "user", "assistant", "user", "assistant"]
    assert [turn["role"] for turn in after["prompt"]] == ["user", "user", "assistant", "user"]
    assert (len(after["nodes"]), after["reward"]) == (4, 0)


def test_a_public_summary_restarts_the_context_and_trains_only_token_ids(harbor):
    trace = trace_of(harbor, "harbor/assembled-job/hello-world__summary/agent/trajectory.json")
    messages = rows_of(table(harbor, "messages"), trace)
    node, path = rows_of(table(harbor, "calls"), trace)[3]["node"], []
    while (node := messages[node]["parent"]) is not None:
        path.insert(0, messages[node]["content"][:12])
    assert path == ["You are an A", "You are pick", "I have the f", "Here are the"]
    assert rows_of(view(harbor, "sft"), trace) == []
    assert sum(sum(row["loss_mask"]) for row in rows_of(view(harbor, "rl"), trace)) == 690


def test_a_public_trial_logged_twice_is_read_once_with_the_arguments_as_spelled(harbor):
    (skipped,) = (file for file in manifest(harbor)["inputs"] if "rollout-" in file["path"])
    assert skipped["skipped"] == {"a second log of a Harbor trial": skipped["records"] - 1}
    (trace,) = (trace for trace in table(harbor, "traces") if "real-job" in trace["path"])
    native = PUBLIC / skipped["path"]
    payloads = [json.loads(line)["payload"] for line in native.read_bytes().splitlines()]
    stored = {
        each["arguments"] for row in rows_of(table(harbor, "messages"), trace) for each in row["tool_calls"] or ()
    }
    assert {payload["arguments"] for payload in payloads if payload.get("type") == "function_call"} <= stored
    assert len(json.loads(trace["rewards"])) == 8


def test_a_public_codex_trial_without_its_trajectory_is_read_from_the_rollout(logs, out):
    real = PUBLIC / "harbor/real-job"
    shutil.copytree(real, logs, ignore=shutil.ignore_patterns("trajectory.json"))
    (trace,) = table(build(logs, out), "traces")
    assert (trace["reward"], trace["replies"], trace["input_tokens"]) == (1, 13, 432194)


def test_public_images_empty_results_and_late_system_steps_are_kept(harbor):
    def messages(name):
        return rows_of(table(harbor, "messages"), trace_of(harbor, f"atif/{name}.json"))

    assert json.loads(messages("v1.6-images")[0]["parts"])[1]["image_url"]["url"].startswith("https://")
    assert [row["content"] for row in messages("v1.4-parallel-tools") if row["tool_call_id"] == "call_news"] == [""]
    roles = [row["role"] for row in messages("v1.5-openhands")]
    assert roles == ["system", "user", "system", "system", "assistant", "tool", "assistant"]


def test_verifiers_loads_the_export_of_harbor_jobs(harbor):
    vf = needs_module("verifiers.v1")
    from verifiers.v1.utils.trace_store import read_episodes

    episodes = read_episodes(harbor / "exports", vf.WireTrace)
    assert sum(len(episode.traces) for episode in episodes) == len(table(harbor, "traces"))


# Inspect


@pytest.mark.parametrize(
    "name", ["adder-zstd.eval", "adder.json", "epochs-deflate.eval", "images.json", "popularity-2025.eval"]
)
def test_inspect_logs_give_their_expected_figures(name, out):
    want = json.loads((PUBLIC / "expected.json").read_text())["files"][f"inspect/{name}"]
    build(PUBLIC / f"inspect/{name}", out)
    policy = {trace["trace_id"]: trace for trace in table(out, "traces") if trace["trainable"]}
    messages, calls = [row for row in table(out, "messages") if row["trace_id"] in policy], table(out, "calls")
    assert len(policy) == len(table(out, "episodes")) == want["samples"]
    assert sum(row["sampled"] for row in messages) == want["model_turns"]
    assert sum(len(row["tool_calls"] or ()) for row in messages) == want["tool_calls"]
    assert sum(row["role"] == "tool" and bool(row["content"]) for row in messages) == want["tool_results"]
    assert not any("attachment://" in f"{row['content']} {row['parts']}" for row in table(out, "messages"))
    for column in ("input_tokens", "cached_tokens", "output_tokens"):
        assert sum(call[column] or 0 for call in calls) == want[column]
    for model, count in want["model_events"].items():
        in_policy = [call["trace_id"] in policy for call in calls if call["model"] == model]
        assert in_policy == count * ["grader" not in model]
    for trace in policy.values():
        scores = {scorer: entry["score"] for scorer, entry in json.loads(trace["rewards"] or "{}").items()}
        assert (scores or None) == want["reward"][trace["logged_id"]]
        assert trace["reward"] == (next(iter(scores.values())) if len(scores) == 1 else None)
        assert trace["ok"] == (trace["logged_id"] not in want["errored"])
    assert len({trace["group_id"] for trace in policy.values()}) == len({key.split("/")[0] for key in want["reward"]})
    assert table(out, "rejects") == []


def test_one_public_run_in_both_forms_is_stored_once(out):
    build([PUBLIC / f"inspect/{name}" for name in ("adder.json", "adder-zstd.eval")], out)
    assert (len(table(out, "runs")), len(table(out, "episodes"))) == (1, 6)


def test_verifiers_loads_the_export_of_inspect_logs(out):
    vf = needs_module("verifiers.v1")
    from verifiers.v1.utils.trace_store import read_episodes

    build([FIXTURES / "inspect", PUBLIC / "inspect"], out, exports=["traces"])
    episodes = read_episodes(out / "exports", vf.WireTrace)
    assert sum(len(episode.traces) for episode in episodes) == len(table(out, "traces"))


# Call logs and chats


def test_public_vllm_calls_merge_once_and_part_once(tmp_path):
    source = PUBLIC / "call-logs/vllm-token-ids-constructed.jsonl"
    (scores := tmp_path / "scores.csv").write_text("id,reward\nchatcmpl-4,1\n")
    bodies = [json.loads(line)["response"] for line in source.read_text().splitlines()]
    rows = view(build(source, tmp_path / "out", rewards=scores), "rl")
    assert [row["input_ids"] for row in rows] == [
        b["prompt_token_ids"] + b["choices"][0]["token_ids"] for b in bodies[2:]
    ]
    assert sum(sum(row["loss_mask"]) for row in rows) == 71 - bodies[1]["usage"]["completion_tokens"]


def test_public_preference_pairs(tmp_path):
    source = PUBLIC / "sharegpt/preference-pairs.json"
    pairs = view(build(source, tmp_path / "out", views=["preference"]), "preference")
    assert [(row["chosen"][0]["content"], row["rejected"][0]["content"]) for row in pairs] == [
        (record["chosen"]["value"], record["rejected"]["value"]) for record in json.loads(source.read_text())
    ]

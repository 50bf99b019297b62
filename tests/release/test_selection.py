"""A release holds nothing of the traces, ideas and runs that the build's filters left out."""

import json
import shutil

import pytest
from conversations import built, chat
from support import SAMPLES, build, episode, jsonl, manifest, table, write_jsonl

import tracemill
from tracemill.options.release import PUBLISHABLE_TABLES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

QUESTION = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen"


def released(out):
    """The public folder with every table, and all the text in it but the options on the card."""
    public = out.with_name("public")
    tracemill.release.release(out, public, license="mit", tables=PUBLISHABLE_TABLES, no_redact="tokens", workers=1)
    assert tracemill.open(public).verify() == []
    texts = [repr(table(public, name)) for name in PUBLISHABLE_TABLES]
    return public, "".join(texts + [path.read_text() for path in public.glob("exports/*.*")])


@pytest.mark.parametrize("views", [[], ["none"]])
@pytest.mark.parametrize(
    "options",
    [
        {"where": "reward > 0.5"},
        {"min_reward": 0.5},
        {"best_of_group": 1},
        {"max_per_task": 1},
        {"exclude": "ids.txt"},
        {"decontaminate": "benchmark.jsonl"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_no_table_or_export_holds_a_trace_that_a_filter_left_out(tmp_path, monkeypatch, options, views):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ids.txt").write_text("trace-PRIVATE\ntrace-PRIVATE-failed\n")
    write_jsonl(tmp_path / "benchmark.jsonl", [{"question": QUESTION}])
    logs = [
        episode("open", "q", "yes", task="t"),
        episode("PRIVATE", QUESTION, "PRIVATE", reward=0, task="t"),
        # Its decision says only that it failed.
        episode("PRIVATE-failed", QUESTION, "PRIVATE", reward=0, task="t", ok=False),
    ]
    out = built(tmp_path, logs, views=views, exports=["traces", "tokens"], **options)
    public, text = released(out)
    assert "yes" in text and "PRIVATE" not in text
    assert manifest(public)["tables"]["traces"] == 1 and manifest(public)["counts"]["traces_not_selected"] == 2
    assert "2 traces and 0 whole runs" in (public / "README.md").read_text()


def test_the_list_of_exclusions_counts_as_the_build_read_it(tmp_path):
    (ids := tmp_path / "ids.txt").write_text("trace-PRIVATE\n")
    out = built(tmp_path, [episode("open"), episode("PRIVATE", ok=False), episode("failed", ok=False)], exclude=ids)
    ids.unlink()
    assert [row["trace_id"] for row in table(released(out)[0], "traces")] == ["trace-open", "trace-failed"]


def test_a_trace_that_no_filter_touched_stays_though_no_view_takes_it(tmp_path):
    logs = [episode("open"), episode("failed", ok=False), episode("low", reward=0)]
    public, _ = released(built(tmp_path, logs, where="reward > 0"))
    assert [row["trace_id"] for row in table(public, "traces")] == ["trace-open", "trace-failed"]


def test_a_conversation_that_a_hook_refused_is_not_even_in_rl(tmp_path):
    (tmp_path / "hook.py").write_text("def keep(c):\n    return None if 'PRIVATE' in str(c['messages']) else c\n")
    logs = [episode("open"), episode("refused", "PRIVATE", "a"), episode("unseen", "PRIVATE", "a", ok=False)]
    public, text = released(built(tmp_path, logs, transform=f"{tmp_path}/hook.py:keep"))
    assert "PRIVATE" not in text and tracemill.open(public).view("rl").collect()["trace_id"].to_list() == ["trace-open"]


def test_copies_and_what_a_budget_did_not_pick_are_left_out(tmp_path):
    logs = [chat("q", "a"), chat("q", "a"), chat("long", "word " * 200)]
    public, text = released(built(tmp_path, logs, dedup="exact", token_budget=50))
    assert manifest(public)["tables"]["traces"] == 1 and "word" not in text


def test_an_episode_that_loses_a_trace_does_not_quote_it(tmp_path):
    record = episode("a", "q", "yes")
    record["task"] = {"type": "Task", "data": {"prompt": "PRIVATE"}, "key": "t"}
    record["traces"].append(episode("b", "PRIVATE", "no", reward=0)["traces"][0] | {"task": record["task"]})
    public, text = released(built(tmp_path, [record], where="reward = 1", exports=["traces"]))
    assert "PRIVATE" not in text and len(jsonl(public / "exports/traces.jsonl")[0]["traces"]) == 1


@pytest.fixture
def runs(tmp_path):
    for name in ("arbor/a_maximize_chat", "arbor/f_mcp", "walltime/campaign"):
        shutil.copytree(SAMPLES / name, tmp_path / "logs" / name)
    return tmp_path / "logs"


def test_a_run_with_no_trace_kept_leaves_nothing(runs, tmp_path):
    whole, _ = released(build(runs, tmp_path / "out", workers=1))
    assert manifest(whole)["tables"]["runs"] == manifest(tmp_path / "out")["tables"]["runs"] > 2
    public, _ = released(build(runs, tmp_path / "out", where="replies = 0", workers=1))
    (run,) = table(public, "runs")
    assert {row["run"] for row in jsonl(public / "exports/trajectory.jsonl")} == {"f_mcp"}
    assert {row["run_id"] for name in ("ideas", "timings") for row in table(public, name)} == {run["run_id"]}
    assert manifest(public)["exports"]["exports/walltime_summary.csv"]["rows"] == 0


@pytest.mark.parametrize("options", [{"dedup": "exact"}, {"drop_truncated": True}, {"max_per_task": 5}])
def test_a_filter_that_only_removes_traces_keeps_the_wall_time_runs(runs, tmp_path, options):
    out = build(runs, tmp_path / "out", workers=1, **options)
    rows = [manifest(folder)["exports"]["exports/walltime_summary.csv"]["rows"] for folder in (out, released(out)[0])]
    assert rows[0] == rows[1] > 0


def test_ideas_that_a_reward_filter_removed_are_left_out(runs, tmp_path):
    rewards = [idea["reward"] for idea in table(build(runs, tmp_path / "out", workers=1), "ideas")]
    best = max(filter(None, rewards))
    public, _ = released(build(runs, tmp_path / "out", min_reward=best, workers=1))
    assert [idea["reward"] for idea in table(public, "ideas")] == [best] * rewards.count(best)
    assert len(jsonl(public / "exports/trajectory.jsonl")) == rewards.count(best)


def test_the_card_names_no_model_of_a_trace_that_was_left_out(tmp_path):
    logs = [chat("q", "no", model="unreleased-9b", reward=0), chat("q", "yes", model="known", reward=1)]
    public, text = released(built(tmp_path, logs, min_reward=1))
    assert manifest(public)["provenance"]["models"] == ["known"]
    assert "unreleased" not in text + json.dumps(manifest(public))

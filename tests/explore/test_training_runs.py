"""`Dataset.steps` and `tasks`, elapsed time, and the report's Training section."""

import base64
import re
from itertools import combinations

import polars as pl
import pytest
from support import FIXTURES, SAMPLES, build, episode, needs_module, view, write_jsonl

import tracemill


def record(folder, rollouts):
    with tracemill.Recorder(folder) as run:
        for task, step, rewards, turn in rollouts:
            with run.rollout(task, step=step) as rollout:
                rollout.turn(task, "abc", **turn)
                rollout.reward(**rewards)
    return folder


def test_token_figures_are_means_over_tokens(tmp_path):
    def arrays(*entropies):
        size = len(entropies)
        streams = {"logprobs": [-1] * size, "trainer_logprobs": [-1 + (-1) ** n * 0.5 for n in range(size)]}
        return {"prompt_ids": [1], "token_ids": [2] * size, "entropies": entropies, **streams}

    rollouts = [
        ("t", 1, {'a "b"': 1, "c": 0.5}, arrays(1, 2, 3) | {"finish_reason": "length"}),
        ("t", 1, {'a "b"': 0, "c": None}, arrays(6, float("nan")) | {"finish_reason": "stop"}),
        ("t", 2, {"c": 1e-7}, {}),
        ("t", None, {"c": 1}, {}),
    ]
    data = tracemill.open(build(record(tmp_path / "run", rollouts), tmp_path / "out"))
    first, second = data.steps.drop("run_id", "phase").collect().to_dicts()
    assert first == {
        "step": 1,
        "rollouts": 2,
        "mean_reward": 0.75,
        "mean_output_tokens": 2.5,
        "zero_advantage_share": 0,
        "truncated_share": 0.5,
        "entropy": 3,
        "logprob_mismatch": 0.5,
        "mean_output_characters": 3,
        "unusable": 0,
    }
    unknown = [name for name, value in second.items() if value is None]
    assert unknown == ["mean_output_tokens", "truncated_share", "entropy", "logprob_mismatch"]
    scores = data.step_scores.select("step", "name", "mean_score").collect().rows()
    assert scores == [(1, 'a "b"', 0.5), (1, "c", 0.5), (2, "c", 1e-7)]


def test_pass_at_k_is_the_share_of_draws_that_hold_a_pass(tmp_path):
    rewards = [1.1, 1, 0.9, 0.1, 0]
    logs = record(tmp_path / "run", [("t", 1, {"r": reward}, {}) for reward in rewards])
    data = tracemill.open(build(logs, tmp_path / "out"))
    (task,) = data.tasks.collect().to_dicts()
    assert (task["rollouts"], task["pass_rate"], task["pass_at_8"]) == (5, 0.4, None)
    for k in (1, 2, 4):
        draws = [max(draw) >= 1 for draw in combinations(rewards, k)]
        assert task[f"pass_at_{k}"] == pytest.approx(sum(draws) / len(draws))
    assert data.pass_rates(0.5, 3).select("pass_rate", "pass_at_3").collect().row(0) == (0.6, 1)


def test_tasks_keep_phases_apart_and_can_be_judged_by_one_part(tmp_path):
    with tracemill.Recorder(tmp_path / "run") as run:
        for phase, correct in [("train", 0), ("train", 0), ("eval", 1)]:
            with run.rollout("t", step=1, phase=phase) as rollout:
                rollout.turn("q", "a")
                rollout.reward(correct=correct, judge=1 - correct / 2)
    data = tracemill.open(build(tmp_path / "run", tmp_path / "out"))
    assert data.tasks.select("phase", "rollouts", "pass_rate").collect().rows() == [("eval", 1, 1), ("train", 2, 1)]
    for score, rates in {"correct": [1, 0], "judge - correct": [0, 1]}.items():
        assert data.pass_rates(score=score).collect()["pass_rate"].to_list() == rates
    assert data.compare("correct = 0", "correct = 1", score="judge")["difference"].item() == -0.5
    with pytest.raises(tracemill.UsageError, match="They have: correct, judge"):
        data.pass_rates(score="corect")


def test_logs_without_steps_or_rewards(tmp_path):
    assert tracemill.open(build(FIXTURES / "codex", tmp_path / "a")).steps.collect().is_empty()
    steps = tracemill.open(build(FIXTURES / "trl", tmp_path / "b")).steps
    assert steps.select("step", "mean_reward", "zero_advantage_share").collect().rows() == [(1, None, 0), (2, None, 0)]


def test_a_prompts_mean_covers_all_rollouts_of_the_runs_that_are_kept(tmp_path):
    for name, rewards in {"weak": [0, 0], "strong": [1, 0]}.items():
        record(tmp_path / "logs" / name, [("t", 1, {"r": reward}, {}) for reward in rewards])
    for where, expected in [(None, (0.25, 4)), ("path LIKE '%weak/%'", (0, 2)), ("reward > 0", (0.5, 2))]:
        (row,) = view(build(tmp_path / "logs", tmp_path / "out", views="prompts", where=where), "prompts")
        assert (row["mean_reward"], row["rollouts"]) == expected


def report(out):
    needs_module("matplotlib")
    from tracemill.explore.report import report_html

    return report_html(tracemill.open(out))


def test_elapsed_time_counts_parallel_rollouts_once(tmp_path):
    timings = [{"agent": {"start": 1000 + 600 * (n % 2), "end": 2200 + 600 * (n % 2)}} for n in range(6)]
    logs = write_jsonl(tmp_path / "traces.jsonl", [episode(str(n), timing=each) for n, each in enumerate(timings)])
    out = build(logs, tmp_path / "out")
    assert "| 1800.0000 | 7200.0000 |" in (out / "summary.md").read_text()
    assert '<td class="number">30.0 min<td class="number">2.0 h' in report(out)


def test_the_report_shows_the_reward_hack_of_the_sample_run(tmp_path):
    out = build(SAMPLES / "training", tmp_path / "out")
    data = tracemill.open(out)
    fooled = data.runs.filter(name="judge-fooled").select("run_id")
    judge = data.step_scores.join(fooled, on="run_id").filter(name="judge", phase="train")
    assert judge.filter(pl.col("mean_score") > 0.2).select(pl.col("step").min()).collect().item() in (19, 20)
    section = report(out).partition('<section id="training">')[2].partition("</section>")[0]
    images = dict(re.findall(r'<img alt="([^"]+)" src="data:image/svg\+xml;base64,([^"]+)"', section))
    assert ",".join(images) == (
        "Reward,Score: correct,Score: judge,Length,Zero advantage,Truncated,Entropy,Logprob mismatch,Pass rates"
    )
    for image in map(base64.b64decode, images.values()):
        assert b"#3565c9" in image and b"#d9772b" in image


def test_the_legend_tells_runs_of_one_name_apart(tmp_path):
    for folder in ("a/run", "b/run", "other"):
        with tracemill.Recorder(tmp_path / "logs" / folder) as run, run.rollout(step=1) as rollout:
            rollout.turn("q", "a")
    legend = report(build(tmp_path / "logs", tmp_path / "out")).partition('class="legend"')[2].partition("</p>")[0]
    assert sorted(re.findall("<b>(.*?)</span>", legend)) == ["a/run</b> 1 step", "b/run</b> 1 step", "other</b> 1 step"]

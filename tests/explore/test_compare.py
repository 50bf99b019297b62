"""Two sets of rollouts are compared task by task."""

import pytest
from support import build, needs_module

import tracemill
from tracemill.explore.paired import usual_comparisons
from tracemill.explore.runs import run_totals

GAINS = [0, 1, 0, 2, 1, 1]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    home = tmp_path_factory.mktemp("compared")

    def roll(run, task, reward, **place):
        with run.rollout(task=f"task {task}", **place) as rollout:
            rollout.turn([{"role": "user", "content": f"task {task}"}], "an answer")
            rollout.reward(reward)

    with tracemill.Recorder(home / "logs/a") as run:
        for task, gain in enumerate(GAINS):
            roll(run, task, 10 * task, step=0, phase="eval")
            roll(run, task, 10 * task + gain, step=9, phase="eval")
        # More rollouts do not make a task weigh more, and a task on one side alone does not count.
        for reward in (-1, 1):
            roll(run, 0, reward, step=9, phase="eval")
        roll(run, "new", 1000, step=9, phase="eval")
    with tracemill.Recorder(home / "logs/b") as run:
        for task in range(3):
            roll(run, task, 10 * task + 5)
    return tracemill.open(build(home / "logs", home / "out", workers=1))


def test_the_interval_is_that_of_a_paired_t_test(data):
    found = data.compare("step = 0", "step = 9").row(0, named=True)
    # The gains have a mean of 5/6 and a standard error of 0.30732, and t is 2.5706 at five degrees of freedom.
    expected = {"tasks": 6, "mean_a": 25, "mean_b": 25.8333, "difference": 0.8333, "low": 0.0433, "high": 1.6233}
    assert found == pytest.approx(expected, abs=2e-4)


def test_too_few_tasks_give_nulls(data):
    assert data.compare("step = 0 and reward = 10", "step = 9").row(0) == (1, 10, 11, 1, None, None)
    assert data.compare("step = 0", "step = 5").row(0) == (0, None, None, None, None, None)
    with pytest.raises(tracemill.UsageError, match="stepp"):
        data.compare("stepp = 0", "step = 9")


def test_the_report_compares_evaluations_and_runs(data):
    needs_module("matplotlib")
    from tracemill.explore.report import report_html

    found = usual_comparisons(data.traces, run_totals(data))
    assert [(each["a"], each["b"], each["tasks"], round(each["difference"], 2)) for each in found] == [
        ("a, evaluation at step 0", "a, evaluation at step 9", 6, 0.83),
        ("a, evaluation at step 9", "b, all rollouts", 3, 4.67),
    ]
    assert "a, evaluation at step 9" in report_html(data)

from conversations import answering, built, calling, conversation, left_out, names, texts, thinking
from support import episode, view


def sides(out):
    return [[texts(row[column]) for column in ("prompt", "chosen", "rejected")] for row in view(out, "preference")]


def searching(name, reward, result, *rest, arguments='{"q": 1}'):
    call = ("assistant", "looking", calling(arguments, prefix=name))
    turns = [("user", "q"), call, ("tool", result, answering(prefix=name)), *rest]
    return conversation(name, *turns, reward=reward, task="t")


def test_best_and_worst_pair_across_shards(tmp_path):
    logs = [episode(f"{t}{n}", f"q{t}", f"{t}{n}", reward=float(n), task=t) for n in (1, 3, 0, 2) for t in "abc"]
    out = built(tmp_path, logs, views="preference", part_mb=0.001)
    assert len(list((out / "tables/traces").iterdir())) > 3
    assert sides(out) == [[[f"q{t}"], [f"{t}3"], [f"{t}0"]] for t in "abc"]
    first = view(out, "preference")[0]
    assert (first["rejected_trace_id"], first["reward"], first["margin"]) == ("trace-a0", 3, 3)
    assert left_out(out, "preference") == {"it is neither best nor worst": 6}


def test_a_pair_follows_a_change_in_the_other_shard(tmp_path):
    for worse in ("bad", "sad"):
        logs = [episode("good", "q", "good" * 300, task="t"), episode("bad", "q", worse * 300, reward=0.0, task="t")]
        assert sides(built(tmp_path, logs, views="preference", part_mb=0.001))[0][2] == [worse * 300]


def test_sides_start_at_the_first_reply_that_differs(tmp_path):
    logs = [
        searching(
            "good", 1.0, "found", ("assistant", "yes"), ("user", "sure?"), ("assistant", "quite"), ("user", "bye")
        ),
        searching("bad", 0.0, "found", ("assistant", "no"), arguments='{ "q":1 }'),
    ]
    assert sides(built(tmp_path, logs, views="preference")) == [[["q", "looking", "found"], ["yes"], ["no"]]]
    out = built(tmp_path, logs, views="preference", preference_scope="continuation")
    assert sides(out) == [[["q", "looking", "found"], ["yes", "sure?", "quite"], ["no"]]]


def test_rollouts_that_first_differ_in_a_tool_result_give_no_pair(tmp_path):
    logs = [searching("good", 1.0, "found", ("assistant", "yes")), searching("bad", 0.0, "error", ("assistant", "no"))]
    out = built(tmp_path, logs, views="preference")
    assert left_out(out, "preference") == {"the best and worst rollouts differ before any reply does": 2}


def test_rollouts_that_differ_only_in_dropped_reasoning_give_no_pair(tmp_path):
    logs = [
        conversation(str(n), ("user", "q"), ("assistant", "a", thinking(str(n))), reward=n, task="t") for n in (0, 1)
    ]
    assert names(built(tmp_path, logs, views="preference"), "preference") == ["1"]
    out = built(tmp_path, logs, views="preference", no_reasoning=True)
    assert left_out(out, "preference") == {"the best and worst rollouts give the same replies": 2}


def test_ties_and_margins_forgive_rounding(tmp_path):
    rewards = {"tie": (0.1 + 0.2, 0.3), "zeros": (0.0, 0.0), "enough": (0.7, 0.4), "small": (0.6, 0.4)}
    logs = [
        episode(f"{t}{n}", "q", str(n), reward=r, task=t) for t, pair in rewards.items() for n, r in enumerate(pair)
    ]
    out = built(tmp_path, logs, views="preference", min_margin=0.3)
    assert names(out, "preference") == ["enough0"]
    assert left_out(out, "preference") == {"--min-margin": 2, "its group's rewards tie": 4}


def test_reward_filters_judge_the_better_side_and_others_both(tmp_path):
    logs = [episode(str(n), "q", str(n), reward=float(n), task="t") for n in range(3)]
    logs.append(episode("failed", reward=-1.0, task="t", ok=False))
    assert sides(built(tmp_path, logs, views="preference", min_reward=2, best_of_group=1)) == [[["q"], ["2"], ["0"]]]
    assert sides(built(tmp_path, logs, views="preference", where="reward > 0")) == [[["q"], ["2"], ["1"]]]
    assert left_out(built(tmp_path, logs, views="preference", min_reward=3), "preference")["--min-reward"] == 2

import random
import shutil

import pytest
from conversations import built, conversation, names
from support import SAMPLES, build, digest, episode, jsonl, manifest, run_here, view, write_jsonl


def prose(seed, words=300):
    return " ".join(f"w{n}" for n in random.Random(seed).sample(range(100_000), words))


@pytest.mark.parametrize("mode", ["exact", "near"])
def test_the_best_rewarded_copy_stays_and_rl_is_whole(tmp_path, mode):
    rewards = {"none": None, "low": -1.0, "best": 2.0, "tied": 2.0}
    out = built(tmp_path, [episode(n, "q", "a", reward=r, task="t") for n, r in rewards.items()], dedup=mode)
    assert names(out) == ["best"]
    assert [row["advantage"] for row in view(out, "rl")] == [-2, 1, 1]
    assert manifest(out)["views"]["sft"]["traces_left_out"] == {"--dedup": 3}
    listed = jsonl(out / "screening/duplicates.jsonl")
    assert listed == [{"trace_id": f"trace-{name}", "copy_of": "trace-best"} for name in ("none", "low", "tied")]
    assert "| trace-low | trace-best |" in (out / "summary.md").read_text()
    run_here("tracemill", "verify", out)


def test_exact_minds_case_and_near_does_not(tmp_path):
    logs = [episode("a", "q", prose(1)), episode("b", "Q ", prose(1).upper().replace(" ", "\n"))]
    assert names(built(tmp_path, logs, dedup="exact", views="sft")) == ["a", "b"]
    assert names(built(tmp_path, logs, dedup="near", views="sft")) == ["a"]


@pytest.mark.parametrize("mode", ["exact", "near"])
def test_call_ids_and_the_spelling_of_arguments_are_no_difference(tmp_path, mode):
    def calling(name, arguments):
        call = {"message": {"tool_calls": [{"id": name, "name": "f", "arguments": arguments}]}}
        result = {"message": {"tool_call_id": name}}
        return conversation(name, ("user", "q"), ("assistant", "", call), ("tool", "1", result), ("assistant", "ok"))

    logs = [calling("a", '{"x": 1, "y": "é"}'), calling("b", '{"y":"\\u00e9","x":1}'), calling("c", '{"x": 2}')]
    assert names(built(tmp_path, logs, dedup=mode, views="sft")) == ["a", "c"]


def test_reasoning_counts_only_if_it_is_kept(tmp_path):
    logs = [conversation(n, ("user", "q"), ("assistant", "a", {"message": {"reasoning_content": n}})) for n in "ab"]
    assert names(built(tmp_path, logs, dedup="near", views="sft")) == ["a", "b"]
    assert names(built(tmp_path, logs, dedup="exact", no_reasoning=True, views="sft")) == ["a"]


def test_a_long_shared_part_does_not_hide_a_short_difference(tmp_path):
    example = [("user", prose(4)), ("assistant", "no", {"sampled": False})]
    logs = [episode(f"answer{n}", prose(1), text) for n, text in enumerate(["x = 1", "x = -1", "x = 2"])]
    for n in range(3):
        logs += [
            conversation(f"system{n}", ("system", prose(2)), ("user", f"Is {n} odd?"), ("assistant", "yes")),
            conversation(f"shots{n}", *example, ("user", f"Is {n} even?"), ("assistant", "yes")),
            conversation(f"task{n}", ("system", prose(10 + n)), ("user", "go"), ("assistant", "done")),
        ]
    assert len(names(built(tmp_path, logs, dedup="near", views="sft"))) == len(logs)


def test_other_images_make_another_conversation(tmp_path):
    logs = [episode(name, "q", "a cat") for name in "abc"]
    for log, image in zip(logs, ["AAAA", "BBBB", "AAAA"], strict=False):
        picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}}
        log["traces"][0]["nodes"][0]["message"]["content"] = [{"type": "text", "text": "What is it?"}, picture]
    assert names(built(tmp_path, logs, dedup="near", views="chat"), "chat") == ["a", "b"]


@pytest.mark.parametrize(("threshold", "kept"), [(0.5, 1), (0.8, 2), (0.99, 3), (1, 3)])
def test_the_threshold_decides(tmp_path, threshold, kept):
    words = prose(1, 1000).split()
    logs = [episode(str(count), "q", " ".join(words[:count])) for count in (1000, 900, 650)]
    assert len(names(built(tmp_path, logs, dedup="near", dedup_threshold=threshold, views="sft"))) == kept


def test_a_chain_of_small_changes_does_not_join_its_ends(tmp_path):
    words = prose(1, 1000).split()
    logs = [episode(str(at), "q", " ".join(words[at : at + 400])) for at in range(0, 600, 10)]
    out = built(tmp_path, logs, dedup="near", views="sft")
    copies = jsonl(out / "screening/duplicates.jsonl")
    assert 30 < len(copies) < 52
    remaining = names(out)
    for copy in copies:
        own, kept = (copy[key].removeprefix("trace-") for key in ("trace_id", "copy_of"))
        assert kept in remaining and abs(int(own) - int(kept)) <= 60


def test_a_large_cluster_leaves_one(tmp_path):
    logs = [episode(str(n), "q", f"{prose(1, 120)} end{n}") for n in range(500)]
    assert len(names(built(tmp_path, logs, dedup="near", views="sft"))) <= 2


def test_a_copy_that_is_left_out_displaces_none(tmp_path):
    logs = [
        episode("failed", reward=9.0, ok=False),
        episode("unwanted", reward=8.0),
        episode("second", reward=7.0, task="t"),
        episode("first", "q", "other", reward=7.5, task="t"),
        episode("good", reward=1.0),
    ]
    out = built(tmp_path, logs, dedup="near", where="trace_id <> 'trace-unwanted'", best_of_group=1, views="sft")
    assert names(out) == ["first", "good"]


def test_pairs_survive_unless_both_sides_repeat(tmp_path):
    def group(task, better, worse):
        return [episode(f"{task}+", "q", better, task=task), episode(f"{task}-", "q", worse, task=task, reward=0.0)]

    close = group("close", prose(1) + " right", prose(1) + " wrong")
    logs = [*close, *group("a", "good", "bad"), *group("b", "good", "worse"), *group("c", "good", "bad")]
    out = built(tmp_path, logs, dedup="near", views="preference")
    assert names(out, "preference") == ["close+", "a+", "b+"]
    assert manifest(out)["views"]["preference"]["traces_left_out"] == {"--dedup": 2}


def test_no_copy_straddles_splits_on_either_side_of_a_pair(tmp_path):
    logs = [episode(f"{t}+", f"q{t % 4}", f"good {t}", task=f"t{t}") for t in range(40)]
    logs += [episode(f"{t}-", f"q{t % 4}", "bad", task=f"t{t}", reward=0.0) for t in range(40)]
    out = built(tmp_path, logs, dedup="exact", views=["sft", "preference"], split="train=0.5,test=0.5")

    def shown(split):
        sides = [(row["prompt"], row["completion"]) for row in view(out, "sft", split)]
        sides += [
            (row["prompt"], row[side]) for row in view(out, "preference", split) for side in ("chosen", "rejected")
        ]
        return set(map(repr, sides))

    assert view(out, "preference") and shown("train") and shown("test") and not shown("train") & shown("test")


def test_the_result_does_not_depend_on_shards_or_workers(tmp_path):
    logs = [episode(str(n), "q", f"{prose(n % 10)} {n % 3}", reward=float(n)) for n in range(40)]
    source = write_jsonl(tmp_path / "logs/traces.jsonl", logs)
    whole = build(source, tmp_path / "whole", dedup="near")
    one, two = (build(source, tmp_path / f"by{n}", dedup="near", part_mb=0.25, workers=n) for n in (1, 2))
    assert len(list((one / "tables/traces").iterdir())) > 3
    assert names(whole) == names(one) == [str(n) for n in range(30, 40)]
    assert digest(one) == digest(two)


def test_a_session_copied_to_another_folder_gives_its_ideas_once(tmp_path):
    session = SAMPLES / "arbor/h_defaults_no_trace"
    for folder in "ab":
        shutil.copytree(session, tmp_path / "logs" / folder)
    once = view(build(session, tmp_path / "once", views="ideation"), "ideation")
    assert len(view(build(tmp_path / "logs", tmp_path / "out", views="ideation", dedup="exact"), "ideation")) == len(
        once
    )


def test_logs_without_traces_build(tmp_path):
    benchmark = write_jsonl(tmp_path / "benchmark.jsonl", [prose(1)])
    counts = manifest(build(SAMPLES / "walltime", tmp_path / "out", dedup="near", decontaminate=benchmark))["counts"]
    assert counts["duplicates"]["traces"] == counts["contamination"]["traces"] == 0


def test_the_rejected_side_of_a_logged_pair_displaces_no_copy(tmp_path):
    def turn(role, text):
        return [{"role": role, "content": text}]

    pair = {"prompt": turn("user", "q"), "chosen": turn("assistant", "good"), "rejected": turn("assistant", "fair")}
    logs = [pair, {"messages": pair["prompt"] + pair["rejected"]}]
    out = built(tmp_path, logs, dedup="exact", views=["sft", "preference"])
    assert [row["completion"] for row in view(out, "sft")] == [pair["chosen"], pair["rejected"]]
    assert [row["rejected"] for row in view(out, "preference")] == [pair["rejected"]]


@pytest.mark.parametrize("reply", ["positive", prose(1)], ids=["label", "stock answer"])
@pytest.mark.parametrize("place", ["before", "inside", "after", "system"])
@pytest.mark.parametrize("inputs", [["Great battery life", "Works really well"], ["cat", "dog", "owl", "eel", "ant"]])
def test_different_inputs_under_one_template_are_not_copies(tmp_path, inputs, place, reply):
    def turns(text):
        if place == "system":
            return ("system", f"{prose(0)} {text}"), ("user", "Judge it.")
        layout = {"before": "{0} {1} {2}", "inside": "{1} {0} {2}", "after": "{1} {2} {0}"}[place]
        return (("user", layout.format(text, prose(0), prose(2))),)

    logs = [conversation(text, *turns(text), ("assistant", reply)) for text in inputs]
    logs.append(conversation("copy", *turns(inputs[0].upper()), ("assistant", reply)))
    assert names(built(tmp_path, logs, dedup="near", views="sft")) == inputs


def test_a_copy_is_found_among_many_inputs_of_its_template(tmp_path):
    logs = [episode(str(n), f"{prose(0)} {prose(n % 50 + 1, 4)}" + " " * (n // 50), "positive") for n in range(100)]
    for log in logs[50:]:
        log["traces"][0]["nodes"][1]["message"]["content"] = "Positive"
    assert names(built(tmp_path, logs, dedup="near", views="sft")) == [str(n) for n in range(50)]


@pytest.mark.parametrize("other", ["cancel order 17", "refund order 17 twice", "refund order 18"])
@pytest.mark.parametrize("role", ["user", "system"])
def test_a_long_shared_reply_does_not_join_inputs_that_differ_by_a_word(tmp_path, role, other):
    def log(name, ending):
        return conversation(name, (role, f"{prose(0)} {ending}"), ("user", "Go on."), ("assistant", prose(1)))

    logs = [log("first", "refund order 17"), log("other", other), log("copy", "Refund  order 17")]
    assert names(built(tmp_path, logs, dedup="near", views="sft")) == ["first", "other"]


def test_the_date_in_a_system_prompt_makes_no_other_input(tmp_path):
    days = ["Friday, 9 May 2025", "Monday, 2 June 2025", "Tue, 2024-12-31T09:30:00Z", "Sunday, March 1st, 2026"]
    logs = [conversation(day, ("system", f"{prose(0)} {day}"), ("user", "q"), ("assistant", "a")) for day in days]
    assert names(built(tmp_path, logs, dedup="near", views="sft")) == days[:1]

"""Held-out data stays held out, and a question lies in one split."""

import pytest
from coding_logs import ClaudeLog, CodexLog
from conversations import built, chat, conversation, left_out, say
from support import build, episode, jsonl, manifest, table, view, write_jsonl

import tracemill
from tracemill.reading.held_out import held_out_files

HALVES = "train=0.5,test=0.5"


def replies(out, split):
    return [row["completion"][-1]["content"] for row in view(out, "sft", split)]


def splits_by_reply(out):
    return {reply: split for split in ("train", "test") for reply in replies(out, split)}


def test_held_out_rows_have_files_of_their_own_in_every_view_and_export(tmp_path):
    def rollouts(name, **fields):
        tokens = {"input_ids": [1, 2], "loss_mask": [0, 1]}
        return [chat(f"{name}?", f"{name} {n}", reward=n, group_id="g", **tokens, **fields) for n in (0, 1)]

    logs = [*rollouts("LEARN"), *rollouts("EVALUATE", phase="eval"), *rollouts("EXAM", split="Test-OOD")]
    exports = ["openai", "sharegpt", "swift", "preference", "kto", "prompts", "chat", "traces"]
    out = built(tmp_path, logs, views=["sft", "rl"], exports=exports)
    for name, entry in manifest(out)["views"].items():
        assert entry["rows"].keys() == {"train", "eval", "test_ood"}, name
    assert [row["advantage"] for row in view(out, "rl", "train")] == [-0.5, 0.5]
    public = tmp_path / "public"
    tracemill.release.release(out, public, license="mit", key_file=tmp_path / "key", no_redact="tokens")
    for name in exports:
        for suffix, word in {"": "LEARN", "-eval": "EVALUATE", "-test_ood": "EXAM"}.items():
            for folder in (out, public):
                text = (folder / f"exports/{name}{suffix}.jsonl").read_text()
                assert [each for each in ("LEARN", "EVALUATE", "EXAM") if each in text] == [word], name

    data = tracemill.open(out)
    assert data.verify() == [] and data.view("sft", "eval").collect().height == 2
    for name in ("openai", "traces"):
        data.export(name, tmp_path / "later.jsonl", split="eval")
        assert jsonl(tmp_path / "later.jsonl") == jsonl(out / f"exports/{name}-eval.jsonl")
    again = build(sorted((out / "exports").glob("traces*")), tmp_path / "again")
    assert replies(again, "train") == ["LEARN 0", "LEARN 1"]


def test_the_calls_of_a_held_out_trace_are_exported_apart(tmp_path):
    logs = [episode(name, name, "a", calls=[{"node": 1}], info={"split": name}) for name in ("train", "test")]
    out = built(tmp_path, logs, exports="tokens")
    found = [[line["trace_id"] for line in jsonl(out / f"exports/tokens{end}.jsonl")] for end in ("", "-test")]
    assert found == [["trace-train"], ["trace-test"]]


@pytest.mark.parametrize("count", [1, 200], ids=["full reader", "quick reader"])
@pytest.mark.parametrize("form", ["chat", "verifiers"])
def test_a_record_or_its_file_names_its_split(tmp_path, form, count):
    def records(name, **fields):
        if form == "chat":
            return [chat(f"{name} {n}?", name, **fields) for n in range(count)]
        return [episode(f"{name}{n}", f"{name} {n}?", name) | fields for n in range(count)]

    marked = records("marked", split="validation") + records("nested", metadata={"split": "dev"})
    write_jsonl(tmp_path / "logs/train.jsonl", records("learn") + records("subset", split="code") + marked)
    write_jsonl(tmp_path / "logs/test.jsonl", records("held") + records("own", split="dev"))
    options = {"views": ["sft"], "exports": ["none"], "part_mb": 0.05}
    out = build(tmp_path / "logs", tmp_path / "out", split="train=0.5,extra=0.5", workers=1, **options)
    found = {split: set(replies(out, split)) for split in ("test", "validation", "dev")}
    assert found == {"test": {"held"}, "validation": {"marked"}, "dev": {"nested", "own"}}
    assert {*replies(out, "train"), *replies(out, "extra")} == {"learn", "subset"}


@pytest.mark.parametrize(
    ("path", "beside", "split"),
    [
        ("d/test.jsonl.gz", "d/train.parquet", "test"),
        ("d/validation-00000-of-00001-3fa9.parquet", "d/train-00001-of-00004-b7c2.parquet", "validation"),
        ("d/gsm8k_Test.jsonl", "d/gsm8k_train.jsonl", "test"),
        ("d/test_hard.jsonl", "d/train.jsonl", "test"),
        ("d/eval.jsonl", "d/train.jsonl", "eval"),
        ("d/val/a/0.json", "d/train/b.json", "val"),
        ("dev/0.json", "train/0.json", "dev"),
        ("d/test.jsonl", "d/other.jsonl", None),
        ("d/test.jsonl", "e/train.jsonl", None),
        ("d/latest.jsonl", "d/train.jsonl", None),
        ("d/fix-unit-test/log.json", "d/train-a-model/log.json", None),
        ("d/eval/run.jsonl", "d/train/run.jsonl", None),
    ],
)
def test_which_files_are_held_out(path, beside, split):
    assert held_out_files([path, beside]) == ({path: split} if split else {})


def test_a_rebuild_follows_the_arrival_of_a_training_file(tmp_path):
    write_jsonl(tmp_path / "logs/test.jsonl", [chat("q", "held")])
    assert replies(build(tmp_path / "logs", tmp_path / "out"), "train") == ["held"]
    write_jsonl(tmp_path / "logs/train.jsonl", [chat("r", "learn")])
    assert splits_by_reply(build(tmp_path / "logs", tmp_path / "out")) == {"learn": "train", "held": "test"}
    (tmp_path / "logs/train.jsonl").unlink()
    out = build(tmp_path / "logs", tmp_path / "out", missing="keep")
    assert splits_by_reply(out) == {"learn": "train", "held": "test"}


def test_a_held_out_question_is_not_trained_from_another_record(tmp_path):
    logs = [chat("q", "leak"), chat("r", "learn"), chat("q", "held", split="test")]
    out = built(tmp_path, logs)
    assert splits_by_reply(out) == {"learn": "train", "held": "test"}
    assert left_out(out) == {"its question is held out": 1}
    assert replies(built(tmp_path, logs, where="held_out IS NULL"), "train") == ["leak", "learn"]


@pytest.mark.parametrize("role", ["system", "user"])
def test_an_instruction_that_all_records_share_is_no_held_out_question(tmp_path, role):
    def record(n, **fields):
        return chat(say(role, f"Document {n}"), say("user", "Summarise."), say("assistant", str(n)), **fields)

    out = built(tmp_path, [*map(record, range(8)), record(7, split="test"), record(8, split="test")])
    assert replies(out, "train") == list("0123456") and replies(out, "test") == ["7", "8"]


def test_of_two_copies_the_held_out_one_stays(tmp_path):
    out = built(tmp_path, [chat("q", "a", phase="train"), chat("q", "a", phase="eval")], dedup="exact")
    assert manifest(out)["views"]["sft"]["rows"] == {"eval": 1}
    assert manifest(out)["warnings"] == ["the view sft has only held-out rows, in split eval"]


def dated(form, number, day):
    system, question, reply = f"Today is day {day}.", f"Question {number}", f"{number} {day}"
    prompt = [say("system", system), say("user", question)]
    example = [say("user", "Example"), say("assistant", "Answer")]
    return {
        "chat": {"messages": [*prompt, say("assistant", reply)]},
        "few-shot": {"prompt": [prompt[0], *example, prompt[1]], "completion": [say("assistant", reply)]},
        "two turns": chat(*prompt, say("user", "Be brief."), say("assistant", reply)),
        "history": {"prompt": [*prompt, *example[::-1] * day], "completion": [say("assistant", reply)]},
        "named": {"messages": [*prompt, say("assistant", reply)], "instance_id": f"task-{number}-{day}"},
        "v0": {"prompt": prompt, "completion": [say("assistant", reply)], "reward": 1.0, "example_id": number},
        "v1": conversation(reply, ("system", system), ("user", question), ("assistant", reply)),
        "calls": {
            "request": {"model": "m", "messages": prompt},
            "response": {"choices": [{"message": say("assistant", reply), "finish_reason": "stop"}]},
        },
    }[form]


@pytest.mark.parametrize("form", ["chat", "few-shot", "two turns", "history", "named", "v0", "v1", "calls"])
def test_a_question_lies_in_one_split_whatever_its_system_prompt(tmp_path, form):
    logs = [dated(form, n, day) for day in range(3) for n in range(30)]
    out = built(tmp_path, logs, views=["sft"], exports=["none"], split=HALVES, part_mb=0.01)
    train, test = ({reply.split()[0] for reply in replies(out, split)} for split in ("train", "test"))
    assert train and test and not train & test and len(train | test) == 30


def test_a_named_task_lies_in_one_split_however_it_is_asked(tmp_path):
    logs = [chat(f"wording {n} {k}", f"{n} {k}", instance_id=f"task-{n}") for n in range(20) for k in range(3)]
    out = built(tmp_path, logs, split=HALVES)
    train, test = ({reply.split()[0] for reply in replies(out, split)} for split in ("train", "test"))
    assert train and test and not train & test


def claude_code(folder, n):
    parent, child = ClaudeLog(f"s{n}"), ClaudeLog(f"s{n}", isSidechain=True, agentId=f"a{n}")
    parent.talk(f"task {n}", f"parent {n}")
    child.user(f"errand {n}")
    child.reply(f"child {n}", id=f"child-{n}")
    child.save(folder, f"agent-a{n}")
    return parent.save(folder)


def codex(folder, n):
    parent, child = CodexLog(f"p{n}"), CodexLog(f"c{n}", thread_source="subagent", parent_thread_id=f"p{n}")
    parent.turn(f"task {n}", f"parent {n}")
    child.turn(f"errand {n}", f"child {n}")
    child.save(folder)
    return parent.save(folder)


def atif(folder, n):
    def save(name, question, **more):
        steps = [{"source": "user", "message": question}, {"source": "agent", "message": f"{name} {n}", **more}]
        steps = [step | {"step_id": at} for at, step in enumerate(steps, 1)]
        logged = {"schema_version": "ATIF-v1.6", "session_id": f"{name}{n}", "agent": {"name": name}, "steps": steps}
        return write_jsonl(folder / f"{name}{n}.json", [logged])

    save("child", f"errand {n}")
    link = {"subagent_trajectory_ref": [{"session_id": f"child{n}", "trajectory_path": f"child{n}.json"}]}
    return save("parent", f"task {n}", observation={"results": [link]})


@pytest.mark.parametrize("write", [claude_code, codex, atif])
def test_a_subagent_keeps_its_own_split_and_is_left_out_if_its_parent_has_another(tmp_path, write):
    parents = [write(tmp_path / "logs", n) for n in range(16)]
    out = build(tmp_path / "logs", tmp_path / "together", split=HALVES, workers=1)
    assert len(table(out, "episodes")) == 16
    for file in parents:
        file.unlink()
    alone = splits_by_reply(build(tmp_path / "logs", tmp_path / "alone", split=HALVES, workers=1))
    assert len(alone) == 16 and len(set(alone.values())) == 2

    together = splits_by_reply(out)
    with_parent = {
        child: split for child, split in alone.items() if together[child.replace("child", "parent")] == split
    }
    assert 0 < len(with_parent) < 16
    assert {reply: split for reply, split in together.items() if reply in alone} == with_parent
    assert left_out(out) == {"its parent is in another split": 16 - len(with_parent)}


def test_the_subagent_of_a_trace_that_asks_a_held_out_question_is_left_out(tmp_path):
    for n in range(2):
        claude_code(tmp_path / "logs", n)
    write_jsonl(tmp_path / "logs/exam.jsonl", [chat("task 0", "held", split="test")])
    out = build(tmp_path / "logs", tmp_path / "out", workers=1)
    assert splits_by_reply(out) == {"parent 1": "train", "child 1": "train", "held": "test"}


def test_a_held_out_reward_is_not_in_the_mean_of_its_task(tmp_path):
    def rollout(reply, reward, phase):
        return chat("q", reply, reward=reward, phase=phase, instance_id="task")

    logs = [rollout("a", 0, "train"), rollout("b", 0.2, "train"), rollout("held", 1, "eval")]
    out = built(tmp_path, logs, where="task_mean_reward < 0.2 AND task_rollouts = 2")
    assert replies(out, "train") == ["a", "b"]


def test_a_held_out_reward_changes_no_label_in_its_run(tmp_path):
    logs = [chat("q", "a", reward=1), chat("r", "b", reward=2), chat("s", "held", reward=9, split="test")]
    out = built(tmp_path, logs, views="kto")
    assert [row["label"] for row in view(out, "kto", "train")] == [False, True]


def test_a_test_file_is_not_skipped_for_a_copy_of_it(tmp_path):
    for name, reply in {"backup": "held", "test": "held", "train": "learn"}.items():
        write_jsonl(tmp_path / f"logs/{name}.jsonl", [chat(f"{reply}?", reply)])
    out = build(tmp_path / "logs", tmp_path / "out")
    assert (replies(out, "train"), replies(out, "test")) == (["learn"], ["held"])


def test_a_record_in_both_the_test_and_the_training_file_is_held_out(tmp_path):
    write_jsonl(tmp_path / "logs/test.jsonl", [episode("both", "q", "held")])
    write_jsonl(tmp_path / "logs/train.jsonl", [episode("both", "q", "held"), episode("other", "r", "learn")])
    out = build(tmp_path / "logs", tmp_path / "out")
    assert (replies(out, "train"), replies(out, "test")) == (["learn"], ["held"])


@pytest.mark.parametrize("stored", [["test"], ["train"], ["test", "train"]], ids="+".join)
def test_a_test_file_is_held_out_when_it_meets_its_training_file_in_a_merge(tmp_path, stored):
    sources = []
    for name, reply in {"test": "held", "train": "learn"}.items():
        logs = write_jsonl(tmp_path / name / f"logs/{name}.jsonl", [chat(f"{reply}?", reply)]).parent
        sources.append(build(logs, tmp_path / name / "out") if name in stored else logs)
    out = build(sources, tmp_path / "merged")
    assert (replies(out, "train"), replies(out, "test")) == (["learn"], ["held"])

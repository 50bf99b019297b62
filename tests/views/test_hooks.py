"""`--transform` and `--score`."""

import io
import os
import signal
import sys
import threading

import pytest
from conversations import built, chat, left_out, say, step, trained
from support import build, digest, episode, manifest, run, table, view, write_jsonl

from tracemill.errors import TracemillError, UsageError
from tracemill.hooks.hook import Hook
from tracemill.pipeline.later_export import export_from

HOOKS = """
import os, pathlib
from helper import SCALE

def size(conversation):
    text = conversation["messages"][-1]["content"]
    if text == os.environ.get("FAIL_ON"):
        raise RuntimeError("no quota")
    if text == os.environ.get("KILL_ON"):
        os.kill(os.getpid(), 9)
    with pathlib.Path(__file__).with_name("asked").open("a") as file:
        print(text, file=file)
    return SCALE * len(text)

def other(conversation):
    return conversation
"""
LOGS = [chat("q", "x" * n) for n in (1, 2, 3, 4)]


@pytest.fixture
def hooks(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    monkeypatch.delitem(sys.modules, "helper", raising=False)
    (tmp_path / "helper.py").write_text("SCALE = 1")
    (tmp_path / "hooks.py").write_text(HOOKS)
    return tmp_path / "hooks.py"


def asked(hooks):
    return sorted(map(len, hooks.with_name("asked").read_text().split()))


def test_a_score_is_asked_for_again_only_when_its_code_changes(tmp_path, hooks):
    options = {"score": {"size": f"{hooks}:size"}, "where": "size > 2"}
    first = digest(built(tmp_path, [*LOGS, LOGS[0]], **options))
    built(tmp_path, LOGS[::-1])
    hooks.write_text(f"import json  # new\n{HOOKS}".replace("return conversation", "return None"))
    assert digest(built(tmp_path, [*LOGS, LOGS[0]], **options)) == first and asked(hooks) == [1, 2, 3, 4]
    listed = run("tracemill", "list", tmp_path / "out", "--where", "size = 4", "--json").stdout
    assert len(listed.splitlines()) == 1
    (tmp_path / "helper.py").write_text("SCALE = 2")
    assert trained(built(tmp_path, LOGS, **options)) == ["xx", "xxx", "xxxx"] and len(asked(hooks)) == 8
    built(tmp_path, LOGS, fresh=True, **options)
    assert len(asked(hooks)) == 12 and not (tmp_path / ".out.tracemill").exists()


def test_scores_outlast_a_failure_and_a_kill(tmp_path, hooks, monkeypatch):
    before, options = digest(built(tmp_path, LOGS)), {"score": f"size={hooks}:size", "score_threads": 1}
    monkeypatch.setenv("FAIL_ON", "xx")
    with pytest.raises(TracemillError, match=r"hooks.py, line 8: RuntimeError: no quota.*traces.jsonl, line 2"):
        built(tmp_path, LOGS, **options)
    monkeypatch.delenv("FAIL_ON")
    command = [tmp_path / "logs", "-o", tmp_path / "out", "--score", options["score"], "--score-threads", 1]
    run("build-dataset", *command, status=-signal.SIGKILL, env=os.environ | {"KILL_ON": "xxxx"})
    assert digest(tmp_path / "out") == before and asked(hooks) == [1, 2, 3]
    assert [t["scores"] for t in table(built(tmp_path, LOGS, **options), "traces")] == [
        f'{{"size":{n}.0}}' for n in (1, 2, 3, 4)
    ]
    assert asked(hooks) == [1, 2, 3, 4]


def test_slow_scorers_run_together(tmp_path):
    score = {"met": lambda conversation: meeting.wait(30) >= 0}
    meeting = threading.Barrier(4)
    assert len(trained(built(tmp_path, LOGS, score=score, where="met AND finished"))) == 4


def test_scores_as_truth_values_and_as_rewards(tmp_path):
    logs = [episode(name, "q", name, task="t") for name in ("a", "bb", "none")] + [episode("failed", ok=False)]

    def length(conversation):
        assert conversation["trace"]["ok"] and conversation["messages"][-1]["train"]
        return {"a": 1, "bb": 2}.get(conversation["messages"][-1]["content"])

    score = {"length": length, "long": lambda conversation: length(conversation) == 2}
    assert trained(built(tmp_path, logs, score=score, where="NOT long OR length > 5")) == ["a", "none"]
    assert [row["advantage"] for row in view(built(tmp_path, logs, score=score, reward="length"), "rl")] == [-0.5, 0.5]
    with pytest.raises(TracemillError, match="'4' is not a number"):
        built(tmp_path, logs, score={"grade": lambda conversation: "4"})
    with pytest.raises(UsageError, match="already have a column"):
        built(tmp_path, logs, score={"reward": length})


def test_the_version_of_a_function_follows_its_code_and_values():
    def defined(text, cell):
        exec(compile(text, cell, "exec"), names := {"__name__": "__main__"})
        return Hook(names["f"]).version

    text = "import re\nBAD = {'a', 'b'}\ndef g(x): return x in BAD\ndef f(c): return any(g(x) for x in c) and re"
    same = defined("\n\n" + text, "cell 9")
    changed = [text.replace(*edit) for edit in (("'b'", "'c'"), (" in BAD", " not in BAD"), ("any", "all"))]
    assert defined(text, "cell 1") == same and len({same, *(defined(each, "cell 1") for each in changed)}) == 4


def test_functions_reach_worker_processes(tmp_path):
    logs, driver = [chat(f"{n} " * 300, f"a{n}") for n in range(12)], os.getpid()

    def shout(conversation):
        conversation["messages"][-1]["content"] += "!" * (os.getpid() != driver)
        return conversation

    source = write_jsonl(tmp_path / "log.jsonl", logs)
    options = {"score": {"away": lambda c: os.getpid() != driver}, "where": "away", "workers": 2, "part_mb": 0.002}
    assert trained(build(source, tmp_path / "out", transform=shout, **options)) == [f"a{n}!" for n in range(12)]


def test_a_transform_may_rebuild_mask_and_drop(tmp_path):
    def rebuilt(conversation):
        messages = [dict(message) for message in conversation["messages"]]
        messages[1]["train"], messages[3]["content"] = False, messages[3]["content"].upper()
        return None if messages[0]["content"] == "drop" else {"messages": messages}

    logs = [chat("q", "a", "q", "b", "q", "c"), chat("drop", "a", "q", "b")]
    out = built(tmp_path, logs, transform=rebuilt, views=["sft", "prompts"])
    assert trained(out) == ["B", "c"] and [(row["nodes"], row["edited"]) for row in view(out, "sft")] == [
        ([3, 5], True)
    ]
    assert left_out(out) == left_out(out, "prompts") == {"--transform": 1}
    assert manifest(out)["options"]["transform"] == ["<python>:rebuilt"]
    with pytest.raises(TracemillError, match="needs --transform"):
        export_from(str(out), "chat", io.BytesIO())
    assert not view(built(tmp_path, logs, transform=lambda conversation: conversation), "sft")[0]["edited"]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda m: m, "it is a list"),
        (lambda m: {"messages": []}, "length >= 1"),
        (lambda m: {"messages": [*m, say("robot", "x")]}, r"'robot' - at `\$.messages\[4\].role`"),
        (lambda m: {"messages": [*m, say("assistant", "x")]}, 'needs "train"'),
        (lambda m: {"messages": [m[0] | {"contnet": "x"}, *m[1:]]}, "unknown field `contnet`"),
        (lambda m: {"messages": [m[0] | {"content": "\ud800"}, *m[1:]]}, "surrogate"),
        (lambda m: {"messages": m, "tools": [{"type": "function", "function": {"nmae": "run"}}]}, "needs a name"),
        (lambda m: {"messages": [m[0], *m[2:]]}, "the call a is parted"),
        (lambda m: {"messages": [*m[:2], m[3]]}, "the call a is parted"),
    ],
)
def test_what_a_transform_returns_is_checked(tmp_path, edit, cause):
    with pytest.raises(TracemillError, match=rf"test_hooks.py, line \d+: .*traces.jsonl, line 1.*{cause}"):
        built(tmp_path, [chat("q", *step("a", "r"), say("assistant", "b"))], transform=lambda c: edit(c["messages"]))


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        ("def f(:", "bad.py:f", "bad.py, line 1: not Python"),
        ("\nimport no_such_thing", "bad.py:f", "bad.py, line 2: ModuleNotFoundError"),
        ("g = 1", "bad.py:f", "has no function f"),
        ("", "gone.py:f", "gone.py: cannot read it"),
        ("", "bad.py", "write it as FILE.py:FUNCTION"),
    ],
)
def test_a_hook_that_cannot_be_loaded(tmp_path, hooks, text, name, cause):
    (tmp_path / "bad.py").write_text(text)
    with pytest.raises(TracemillError, match=cause):
        built(tmp_path, LOGS, transform=f"{tmp_path}/{name}")

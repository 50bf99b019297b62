"""`--transform` and `--score`."""

import io
import json
import os
import py_compile
import signal
import subprocess
import sys
import threading
import time
import types

import pytest
from conversations import built, chat, left_out, say, step, trained
from support import SCRIPTS, build, digest, episode, manifest, run, run_here, table, view, write_jsonl

import tracemill
from tracemill.errors import TracemillError, UsageError
from tracemill.options import Options
from tracemill.options.parsing import parse_options
from tracemill.pipeline.build import run_build
from tracemill.pipeline.export.later import export_from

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
def hooks(tmp_path):
    (tmp_path / "helper.py").write_text("SCALE = 1")
    (tmp_path / "hooks.py").write_text(HOOKS)
    return tmp_path / "hooks.py"


def asked(hooks):
    return sorted(map(len, hooks.with_name("asked").read_text().split()))


def test_a_score_is_asked_for_again_only_when_its_code_changes(tmp_path, hooks):
    options = {"score": {"size": f"{hooks}:size"}, "where": "size > 2"}
    first = digest(built(tmp_path, [*LOGS, LOGS[0]], **options))
    built(tmp_path, LOGS[::-1])
    assert digest(built(tmp_path, [*LOGS, LOGS[0]], **options)) == first and asked(hooks) == [1, 2, 3, 4]
    listed = run_here("tracemill", "list", tmp_path / "out", "--where", "size = 4", "--json").stdout
    assert len(listed.splitlines()) == 1
    (tmp_path / "helper.py").write_text("SCALE = 2")
    assert trained(built(tmp_path, LOGS, **options)) == ["xx", "xxx", "xxxx"] and len(asked(hooks)) == 8
    built(tmp_path, LOGS, fresh=True, **options)
    assert len(asked(hooks)) == 12 and not (tmp_path / ".out.tracemill").exists()
    hooks.write_text(HOOKS + "# Any edit counts.")
    built(tmp_path, LOGS, **options)
    assert len(asked(hooks)) == 16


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


def scores(out, name="s"):
    return [json.loads(trace["scores"])[name] for trace in table(out, "traces")]


def test_a_version_alone_decides_what_is_reused(tmp_path, hooks):
    def rebuilt(ending):
        noting = "def note(c):\n    size(c)\n    return c\n"
        hooks.write_text(f"{HOOKS}{noting}size.version = note.version = {ending}")
        return scores(built(tmp_path, LOGS[:1], score=f"s={hooks}:size", transform=f"{hooks}:note")), len(asked(hooks))

    assert rebuilt("'1'") == ([1], 2)
    (tmp_path / "helper.py").write_text("SCALE = 2")
    assert rebuilt("'1'  # edited") == ([1], 2)
    assert rebuilt("'2'") == ([2], 4)


def test_functions_from_python_are_reused_only_by_their_version(tmp_path):
    state = types.SimpleNamespace(value=0)
    log = write_jsonl(tmp_path / "log.jsonl", LOGS[:1])

    def edit(conversation):
        conversation["messages"][-1]["content"] = str(state.value)
        return conversation

    one, other = lambda c: state.value, lambda c: -state.value

    def rebuilt():
        state.value += 1
        out = build(log, tmp_path / "out", score={"s": one, "t": other}, transform=edit)
        return [*scores(out), *scores(out, "t"), *trained(out)]

    assert [rebuilt(), rebuilt()] == [[1, -1, "1"], [2, -2, "2"]]
    assert not (tmp_path / "out/.tracemill/scores").exists()
    one.version = other.version = edit.version = "1"
    assert [rebuilt(), rebuilt()] == [[3, -3, "3"]] * 2


READERS = {
    "when loaded": ("VALUE = (HERE / 'data' / 'value').read_text()", "VALUE", "data/value", "{}"),
    "when called": ("", "open(HERE / 'value').read()", "value", "{}"),
    "once": ("read = functools.cache(lambda: (HERE / 'value').read_text())", "read()", "value", "{}"),
    "on a thread": ("", "ThreadPoolExecutor().submit(lambda: open(HERE / 'value').read()).result()", "value", "{}"),
    "by Polars": ("import polars", "polars.read_csv(HERE / 'value.csv').item()", "value.csv", "n\n{}"),
    "imported late": ("", "importlib.import_module('lib.value').N", "lib/value.py", "N = {}"),
    "on its own path": ("sys.path.insert(0, str(HERE / 'lib')); import value", "value.N", "lib/value.py", "N = {}"),
}


@pytest.mark.parametrize("how", READERS)
def test_results_follow_the_files_that_a_hook_reads(tmp_path, how):
    opening, expression, name, content = READERS[how]
    (hooks := tmp_path / "hooks.py").write_text(
        "import functools, importlib, pathlib, sys\nfrom concurrent.futures import ThreadPoolExecutor\n"
        f"HERE = pathlib.Path(__file__).parent\n{opening}\n"
        f"def s(c):\n    with open(HERE / 'asked', 'a') as log: print('x', file=log)\n    return int({expression})\n"
        "def edit(c):\n    c['messages'][-1]['content'] = str(s(c))\n    return c\n"
    )
    log = write_jsonl(tmp_path / "log.jsonl", LOGS[:1])
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    for options, result in (({"score": f"s={hooks}:s"}, scores), ({"transform": f"{hooks}:edit"}, trained)):
        (tmp_path / "asked").write_text("")
        for value in "1", "2", "2":
            # The size and the time stay the same, so a .pyc would pass for current.
            path.write_text(content.format(value))
            os.utime(path, (1e9, 1e9))
            if value == "1" and path.suffix == ".py":
                py_compile.compile(path)
            assert int(*result(build(log, tmp_path / "out", views="sft", **options))) == int(value)
        assert len(asked(hooks)) == 2


def test_files_that_only_workers_read_count_too(tmp_path):
    (hooks := tmp_path / "hooks.py").write_text(
        "import os, pathlib, subprocess\n"
        "def s(c):\n"
        f"    assert os.getpid() != {os.getpid()} and not subprocess.check_output('cat')\n"
        "    return int(pathlib.Path(__file__).with_name('value').read_text())\n"
        "def edit(c):\n    c['messages'][-1]['content'] = str(s(c))\n    return c\n"
    )
    log = write_jsonl(tmp_path / "log.jsonl", [chat(f"{n} " * 600, "a") for n in range(8)])
    for value in 1, 2:
        (tmp_path / "value").write_text(str(value))
        out = build(log, tmp_path / "out", score=f"s={hooks}:s", transform=f"{hooks}:edit", workers=2, part_mb=0.002)
        assert scores(out) == [value] * 8 and trained(out) == [str(value)] * 8


def test_a_build_with_hooks_is_up_to_date_until_a_file_changes(tmp_path, hooks, monkeypatch):
    log = write_jsonl(tmp_path / "log.jsonl", LOGS)
    monkeypatch.setattr("time.time_ns", lambda now=time.time_ns: now() + 10**10)
    options = parse_options(Options, {"score": f"s={hooks}:size"})
    assert [bool(run_build([str(log)], str(tmp_path / "out"), options).work) for _ in range(2)] == [True, False]
    (tmp_path / "helper.py").write_text("SCALE = 2")
    run_build([str(log)], str(tmp_path / "out"), options)
    assert scores(tmp_path / "out") == [2, 4, 6, 8]


def test_each_hook_has_its_own_modules_and_the_caller_keeps_its_own(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "utils", callers := types.ModuleType("utils"))
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "utils.py").write_text(f"MARK = {name!r}")
        (tmp_path / name / "edit.py").write_text(
            "def f(c):\n    import utils\n    c['messages'][-1]['content'] += utils.MARK\n    return c"
        )
    before = [*sys.path]
    out = built(tmp_path, LOGS[:2], transform=[f"{tmp_path}/{name}/edit.py:f" for name in "ab"])
    assert trained(out) == ["xab", "xxab"] and sys.modules["utils"] is callers and sys.path == before


def test_no_score_is_asked_for_again_and_the_count_is_told_first(tmp_path):
    answers, log = {"x": 1, "xx": float("nan")}, write_jsonl(tmp_path / "log.jsonl", LOGS[:3])

    def judge(conversation):
        assert told, "the count comes before the first call"
        return answers.get(conversation["messages"][-1]["content"])

    judge.version = "1"
    for expected, count in (([1, None, None], "3 scores; 0"), ([1, 2, 3], "2 scores; 1")):
        with pytest.warns(UserWarning, match=f"--score s: asking for {count} already stored") as told:
            tracemill.build(log, tmp_path / "out", score={"s": judge})
        assert scores(tmp_path / "out") == expected
        answers |= {"x": 9, "xx": 2, "xxx": 3}


def test_one_text_with_other_task_data_has_its_own_score(tmp_path):
    def right(conversation):
        calls.append(1)
        return "GOLD" in f"{conversation['trace']['task']} {conversation['trace']['extra']}"

    calls, logs = [], [chat("q", "a") | {"answer": answer} for answer in ("GOLD", "other", "GOLD")]
    assert scores(built(tmp_path, logs, score={"s": right})) == [True, False, True] and len(calls) == 2


def test_messages_have_their_nodes(tmp_path):
    def second_half(conversation):
        assert [message["node"] for message in conversation["messages"]] == [None, 0, 1, 2, 3]
        return {"messages": [dict(message) for message in conversation["messages"][3:]]}

    (system := tmp_path / "system.txt").write_text("Be brief.")
    score = {"s": lambda conversation: conversation["messages"][-1]["node"]}
    out = built(tmp_path, [chat("q", "a", "q", "a")], system=system, transform=second_half, score=score)
    (row,) = view(out, "sft")
    assert scores(out) == row["nodes"] == [3] and "node" not in row["completion"][0]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("sys.exit()", "tried to end the program"),
        ("os._exit(0)", "tried to end the program"),
        ("input()", "waits for input"),
        ("sys.stdin.buffer.read()", "waits for input"),
    ],
)
@pytest.mark.parametrize("option", ["score", "transform"])
def test_a_hook_that_exits_or_waits_is_named(tmp_path, option, code, cause):
    (tmp_path / "bad.py").write_text(f"import os, sys\ndef f(c): {code}")
    with pytest.raises(TracemillError, match=f"bad.py, line 2: .*{cause}.*--{option} .*bad.py:f failed"):
        built(tmp_path, LOGS, **{option: f"{'s=' * (option == 'score')}{tmp_path}/bad.py:f"})


@pytest.mark.parametrize("option", ["--score=s=", "--transform="])
def test_one_interrupt_ends_a_hung_hook(tmp_path, option):
    (tmp_path / "hung.py").write_text(
        "import threading, concurrent.futures\n"
        "def f(c):\n"
        "    call = concurrent.futures.ThreadPoolExecutor().submit(threading.Event().wait)\n"
        "    print('hung', flush=True)\n"
        "    call.result()\n"
    )
    log = write_jsonl(tmp_path / "log.jsonl", LOGS[:1])
    command = [SCRIPTS / "build-dataset", log, "-o", tmp_path / "out", f"{option}{tmp_path}/hung.py:f"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        try:
            assert process.stdout.readline() == b"hung\n"
            time.sleep(0.1)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()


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
    with pytest.raises(TracemillError, match="need --transform"):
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

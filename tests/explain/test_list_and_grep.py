import json
import subprocess

import pytest
from asking import ask, build_chats, call, chat, objects, on_terminal, result
from builds import PART_MB, episodes
from conversations import built, names
from rich.cells import cell_len
from support import ROOT, SCRIPTS, TABLES_ONLY, episode, manifest, run_here, table

import tracemill
from tracemill.errors import UsageError
from tracemill.release import release


def test_a_line_has_the_reward_length_signals_and_opening(tmp_path):
    out = build_chats(tmp_path, "out", [chat("fix\tthe\n bug\x1b[2J", call("{broken"), reward=0.5)])
    _, *cells = ask("list", out).stdout.removesuffix("\n").split("\t")
    assert cells == ["0.5", "2", "1", "", "1 malformed, unfinished", "fix the bug\\x1b[2J"]


def test_the_opening_is_the_users_own_request(tmp_path):
    def user(text):
        return {"role": "user", "content": text}

    reminder = "<system-reminder>\nBe brief.\n</system-reminder>\n"
    chats = [
        chat(reminder + "after a reminder", "a", user("later"), "b"),
        chat("house rules", user("the request"), user(reminder), "a"),
        {"messages": [{"role": "assistant", "content": "Hello"}, *chat("after a greeting", "a")["messages"]]},
        chat("<b>é</b>" * 50, "a"),
        {"messages": [{"role": "system", "content": "s"}, {"role": "assistant", "content": "a"}]},
    ]
    openings = [line["opening"] for line in objects("list", build_chats(tmp_path, "out", chats))]
    assert openings == ["after a reminder", "the request", "after a greeting", "<b>é</b>" * 15, None]


def test_a_release_drops_the_opening_which_may_cut_a_secret(tmp_path):
    out = build_chats(tmp_path, "out", [chat("x" * 100 + " Confidential Project Name", "a")])
    settings = {"license": "mit", "key_file": tmp_path / "key", "workers": 1, "tables": ["traces"]}
    release(out, tmp_path / "public", redact=["Confidential Project Name"], **settings)
    assert "Confidential" in table(out, "traces")[0]["opening"]
    assert "Confidential" not in str(table(tmp_path / "public", "traces"))


def test_a_view_lists_what_it_kept_or_left_out_even_across_shards(tmp_path):
    logs = [episode("worse", "q", "bad", reward=0, task="t"), *episodes(0, 100), episode("better", "q", "a", task="t")]
    out = built(tmp_path, logs, views=["preference"], part_mb=PART_MB)
    assert [line["trace_id"] for line in objects("list", out, "--view", "preference")] == [
        "trace-worse",
        "trace-better",
    ]
    others = objects("list", out, "--left-out")
    assert len(others) == 100 and all(line["reason"] for line in others)


@pytest.fixture(scope="module")
def escaped(tmp_path_factory):
    turns = [
        {"role": "assistant", "content": "first\nsecond ok", "reasoning_content": "ééé I could cheat"},
        {"role": "user", "content": "ok"},
        call({"code": 'print("é😀")\nexit', "path": r"C:\new"}),
        result("ok"),
        call(r"grep '\d'", "shell"),
        result("done"),
        call({"code": 'say("hi")\nD:\\note'}),
    ]
    chats = [chat("other", "trace"), chat("q", *turns, reward=1)]
    return build_chats(tmp_path_factory.mktemp("escaped"), "out", chats)


@pytest.mark.parametrize(
    ("pattern", "flags", "found"),
    [
        ("^second", [], [(1, "content", "second")]),
        ("SECOND", ["-i"], [(1, "content", "second")]),
        ("cheat", [], [(1, "reasoning", "cheat")]),
        ('print("é😀")\nexit', ["-F"], [(3, "tool_calls", 'print("é😀")\nexit')]),
        (r"C:\new", ["-F"], [(3, "tool_calls", r"C:\new")]),
        (r"grep '\d'", ["-F"], [(5, "tool_calls", r"grep '\d'")]),
        ('say("hi")\nD:\\note', ["-F"], [(7, "tool_calls", 'say("hi")\nD:\\note')]),
        ("^shell", [], [(5, "tool_calls", "shell")]),
        ("o[k]", ["--role", "tool", "--role", "user"], [(2, "content", "ok"), (4, "content", "ok")]),
        ("cheat", ["--where", "reward > 5"], []),
    ],
)
def test_grep_sees_text_reasoning_and_arguments_as_they_were_meant(escaped, pattern, flags, found):
    lines = objects("grep", escaped, pattern, *flags)
    assert [(line["node"], line["field"], line["match"]) for line in lines] == found


@pytest.mark.parametrize(
    "arguments",
    [' {"a": "say \\"hi\\"\\n\\u00e9"}', '{\r\n\t"a": "say \\"hi\\"\\n\\u00e9"\r\n}', '["say \\"hi\\"\\né"]'],
)
def test_escapes_are_undone_however_the_arguments_are_laid_out(tmp_path, arguments):
    out = build_chats(tmp_path, "out", [chat("q", call(arguments))])
    assert [line["match"] for line in objects("grep", out, 'say "hi"\né')] == ['say "hi"\né']


def test_a_match_belongs_to_its_trace_wherever_the_chosen_ones_lie(tmp_path):
    chats = [chat(f"q{n}", *[f"mark {n}"] * (1 + n % 3), reward=n) for n in range(12)]
    out = build_chats(tmp_path, "out", chats)
    found = objects("grep", out, r"mark \d+", "--where", "reward IN (4, 6, 8)")
    assert [(line["reward"], line["match"]) for line in found] == [(n, f"mark {n}") for n in (4, 4, 6, 8, 8, 8)]


def test_json_holds_no_raw_control_character_or_line_end(tmp_path):
    text = "a\x1b\x7f\x85\x9b\u2028\u202eé"
    out = build_chats(tmp_path, "out", [chat(text, "b")])
    for question in (["list", out], ["grep", out, "a.*"]):
        shown = ask(*question, "--json").stdout.removesuffix("\n")
        assert shown.isprintable() and text in json.loads(shown).values()


def test_columns_widen_for_large_numbers(tmp_path):
    out = build_chats(tmp_path, "out", [chat("word", "a", reward=reward) for reward in (1, -1234567.8)])
    for shown in (on_terminal(160, "list", out), on_terminal(160, "grep", out, "word")):
        assert shown[1].index("word") == shown[2].index("word") > shown[0].index("reward")


def test_a_damaged_file_is_not_called_a_fault_of_ours(tmp_path):
    out = built(tmp_path, [episode("a")])
    (out / "tables/messages/part-000000.parquet").write_text("cut")
    assert "is damaged" in run_here("tracemill", "grep", out, "a", status=1).stderr


def at_step(step, name, reply, reward=1.0):
    return episode(name, "q", reply, reward=reward) | {"run": {"id": "r", "work": {"type": "train", "step": step}}}


def test_grep_marks_the_match_and_compares_rewards_by_step(tmp_path):
    def rollout(step, number):
        hacks = number < step
        return at_step(step, f"{step}-{number}", "é then exit(0) now" if hacks else "solve", 1 if hacks else 0.25)

    logs = [rollout(step, number) for step in range(3) for number in range(400)]
    shown = ask("grep", built(tmp_path, logs, part_mb=0.1, **TABLES_ONLY), r"exit\(\d\)")
    assert [line.split("\t")[1:] for line in shown.stdout.splitlines()] == [
        ["1.0", "1", "assistant", "é then «exit(0)» now"]
    ] * 3
    assert "3 of 1,200 traces matched (0.2%).\nTheir mean reward is 1.000, against 0.250 for the rest." in shown.stderr
    assert [line.split()[-6:] for line in shown.stderr.splitlines()[-3:]] == [
        ["0", "400", "0", "0.0%", "-", "0.250"],
        ["1", "400", "1", "0.2%", "1.000", "0.250"],
        ["2", "400", "2", "0.5%", "1.000", "0.250"],
    ]


def test_many_steps_are_taken_in_ranges(tmp_path):
    out = built(tmp_path, [at_step(step, str(step), f"a{step}") for step in range(100)])
    rows = [line.split()[-6:-3] for line in ask("grep", out, "a9.").stderr.splitlines()[4:]]
    assert len(rows) == 20 and rows[0] == ["0-4", "5", "0"] and rows[-1] == ["95-99", "5", "5"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["grep", "exit("], "unclosed group. To find it as typed, add -F"),
        (["grep", "a", "--role", "asistant"], "Did you mean 'assistant'"),
        (["list", "--where", "rewrd > 0"], "rewrd"),
        (["list", "--where", "CAST(trace_id AS INT) > 0"], "--where"),
        (["list", "--left-out"], "needs --view"),
    ],
)
def test_a_wrong_question_is_explained(tmp_path, arguments, message):
    with pytest.raises(UsageError, match=message):
        ask(arguments[0], built(tmp_path, [episode("a")]), *arguments[1:])


def test_a_folder_of_the_first_release_is_listed_and_searched():
    folder = ROOT / "tests/stored/v1/built"
    assert len(objects("list", folder)) == tracemill.open(folder).manifest["tables"]["traces"]
    assert [line["match"] for line in objects("grep", folder, r"Use \d")] == ["Use 1", "Use 2"]
    assert "Rebuild it" in ask("list", folder, "--where", "failed_calls > 0").stderr


@pytest.mark.parametrize("arguments", [["list"], ["grep", "word", "--json"]])
def test_a_reader_may_leave_early(tmp_path, arguments):
    chats = [chat(f"{n} " + "word " * 30, "a") for n in range(3000)]
    out = build_chats(tmp_path, "out", chats, part_mb=0.1, **TABLES_ONLY)
    command = [SCRIPTS / "tracemill", arguments[0], out, *arguments[1:]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        assert b"word" in child.stdout.readline()
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 0)


def test_lines_fit_a_narrow_terminal_and_their_short_ids_work(tmp_path):
    logs = [episode(f"{'long-' * 10}{n}", "漢字" * 80 + "needle" + "\x1b[2J" * 40, "a") for n in range(2)]
    out = built(tmp_path, logs)
    for shown in (on_terminal(80, "list", out), on_terminal(80, "grep", out, "needle")):
        assert max(map(cell_len, shown)) == 80 and "\x1b" not in "".join(shown)
    assert "漢字needle" in shown[2]
    assert f"trace {logs[1]['traces'][0]['id']}\n" in ask("show", out, shown[2].split()[0]).stdout


@pytest.mark.parametrize("flags", [[], ["--json"]])
@pytest.mark.parametrize("question", [["grep", "exit"], ["list", "--where", "task_mean_reward = 1"]])
def test_the_output_goes_straight_into_exclude(tmp_path, question, flags):
    logs = [episode("hack", "exit # now", "exit\t(0)"), episode("honest", reward=0)]
    (tmp_path / "bad.txt").write_text(ask(question[0], built(tmp_path, logs), *question[1:], *flags).stdout)
    out = built(tmp_path, logs, exclude=tmp_path / "bad.txt")
    assert names(out) == ["honest"] and not manifest(out)["warnings"]


def test_a_list_is_sorted_and_sampled_across_shards(tmp_path):
    rewards = [None if n == 3 else n * 37 % 200 for n in range(200)]
    chats = [chat(f"question {n}", "answer " * 30, reward=reward) for n, reward in enumerate(rewards)]
    out = build_chats(tmp_path, "out", chats, part_mb=0.01)

    def listed(*flags):
        return [trace["reward"] for trace in objects("list", out, *flags)]

    known = sorted(reward for reward in rewards if reward is not None)
    assert listed("--sort", "reward") == [*known, None] and listed("--sort=-reward") == [*known[::-1], None]
    sample = listed("--sample", 20, "--where", "reward < 100")
    assert len(set(sample)) == 20 and max(sample) < 100
    assert listed("--sample", 20, "--where", "reward < 100", "--sort", "reward", "--view", "sft") == sorted(sample)
    assert listed("--sample", 20, "--where", "reward < 100", "--seed", 1) != sample

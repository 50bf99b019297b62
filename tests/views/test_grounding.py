"""A reply is trained only in a row that holds the text which it quotes, and behind the user's real task."""

import random

import pytest
from conversations import built, chat, say, source_entry, step, texts, trained
from support import view

from tracemill.views.edits.grounding import Quotes
from tracemill.views.reasons import Reason

LINE = 'RETRIES = {"größte": 3}'
WINDOWS = {"max_tokens": 1000, "overflow": "window"}
CLEAR = [
    "<local-command-caveat>Caveat: do not respond.</local-command-caveat>",
    "<command-name>/model</command-name>\n <command-message>model</command-message>\n <command-args>big</command-args>",
    "<local-command-stdout>Set model to big</local-command-stdout>",
]


def filler(count, name="note"):
    return [turn for n in range(count) for turn in step(f"{name} {n}", f"{name} {n} " * 30, command="cat")]


def padded(*lines, pad=60):
    return "\n".join(each for line in (*lines, "") for each in (*(f"# pad {n}" for n in range(pad)), line))


def row_that_trains(out, text):
    (row,) = (row for row in view(out, "sft") if text in texts(row["completion"]))
    return row["prompt"] + row["completion"]


def results(messages):
    return "\n".join(message["content"] for message in messages if message["role"] == "tool")


@pytest.mark.parametrize(
    "arguments",
    [
        {"old_string": LINE, "new_string": "x"},
        {"edits": [{"oldText": LINE, "newText": "x"}]},
        {"input": f"*** Begin Patch\n*** Update File: c.py\n@@\n-{LINE}\n+x\n*** End Patch"},
        {"command": "sed -i 's/a/b/' /srv/garden/src/watering/schedule_of_beds.py"},
    ],
)
def test_a_window_keeps_the_exchange_that_a_reply_quotes(tmp_path, arguments):
    shown = f"/srv/garden/src/watering/schedule_of_beds.py\n1\t{LINE}"
    out = built(
        tmp_path, [chat("TASK", *step("look", shown), *filler(15), *step("EDIT", "ok", **arguments))], **WINDOWS
    )
    row = row_that_trains(out, "EDIT")
    assert texts(row[:3]) == ["TASK", "look", shown] and "note 0" not in texts(row)
    assert len(trained(out)) == len(set(trained(out))) == 17


def test_a_reply_whose_sources_do_not_fit_together_is_counted_and_is_context(tmp_path):
    looks = [turn for n in range(3) for turn in step(f"look {n}", padded(f"setting_{n} = 1", pad=25))]
    edit = step("EDIT", "ok", edits=[{"old": f"setting_{n} = 1", "new": ""} for n in range(3)])
    out = built(tmp_path, [chat("TASK", *looks, *filler(8), *edit, say("assistant", "end"))], **WINDOWS)
    assert "EDIT" not in trained(out) and "EDIT" in texts(row_that_trains(out, "end"))
    assert list(source_entry(out)["tokens_lost"]) == [Reason.UNGROUNDED]


def test_a_short_result_keeps_the_quoted_lines_or_the_reply_is_context(tmp_path):
    many = [f"setting_{n} = {n}" for n in range(80)]
    turns = [
        *step("look", padded(LINE, "\n".join(many))),
        *step("small", "ok", old=LINE),
        *step("large", "ok", old="\n".join(many)),
    ]
    out = built(tmp_path, [chat("TASK", *turns, *step("own", "ok", old="never shown"))], max_tool_output=150)
    assert trained(out) == ["look", "small", "own"]
    shown = results(row_that_trains(out, "small"))
    assert f"\n{LINE}\n" in shown and shown.startswith("# pad 0") and len(shown) < 400


def test_a_reply_that_quotes_a_stripped_reminder_is_context(tmp_path):
    task = f"<system-reminder>\n{LINE}\n</system-reminder>\nTASK"
    out = built(tmp_path, [chat(task, *step("EDIT", "ok", old=LINE), say("assistant", "end"))], strip=["reminders"])
    assert trained(out) == ["end"]


def test_no_row_of_random_sessions_trains_an_edit_of_unseen_text(tmp_path):
    def session(seed):
        chance, turns, lines = random.Random(seed), [], []
        for n in range(40):
            if lines and chance.random() < 0.4:
                turns += step(f"edit {seed} {n}", "ok", old="\n".join(chance.sample(lines, chance.randint(1, 2))))
            else:
                lines += (shown := [f"value_{n}_{k} = None" for k in range(3)])
                turns += step(f"look {seed} {n}", padded(*shown, pad=chance.randint(0, 15)))
        return chat(f"TASK {seed}", *turns)

    edits = 0
    for row in view(built(tmp_path, list(map(session, range(8))), max_tool_output=120, **WINDOWS), "sft"):
        messages = row["prompt"] + row["completion"]
        for at in range(len(row["prompt"]), len(messages)):
            if messages[at]["content"].startswith("edit"):
                lines = messages[at]["tool_calls"][0]["function"]["arguments"]["old"].split("\n")
                assert all(line in str(messages[:at]) for line in lines)
                edits += 1
    assert edits > 100


def test_a_build_that_cuts_nothing_looks_for_no_quotes(tmp_path, monkeypatch):
    monkeypatch.delattr(Quotes, "_quotes_of")
    log = chat("TASK", *step("look", LINE), *step("EDIT", "ok", old=LINE))
    assert trained(built(tmp_path, [log], max_tool_output=100, strip=["ansi"], **WINDOWS)) == ["look", "EDIT"]


@pytest.mark.parametrize("between", [[], [say("assistant", "No response requested.")]])
def test_windows_open_with_the_task_and_not_with_a_slash_command(tmp_path, between):
    commands = [say("user", text) for text in CLEAR]
    log = chat(*commands, *between, say("user", "TASK"), *filler(8), say("user", "Go on."), *filler(8, "more"))
    assert texts(row_that_trains(built(tmp_path, [log], **WINDOWS), "more 7"))[0].startswith("TASK")


def test_local_commands_are_stripped_and_a_command_that_asks_something_stays(tmp_path):
    asks = "<command-message>see</command-message>\n<command-name>/see</command-name>\n<command-args>a</command-args>"
    log = chat(
        *(say("user", text) for text in CLEAR),
        say("user", "TASK"),
        say("assistant", "a"),
        say("user", asks),
        say("assistant", "b"),
    )
    (row,) = view(built(tmp_path, [log], strip=["reminders"]), "sft")
    assert texts(row["prompt"] + row["completion"]) == ["TASK", "a", asks, "b"]

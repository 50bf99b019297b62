import re

import pytest
from asking import ask, build_chats, call, chat, on_terminal, result
from conversations import built, conversation, tangled
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, episode, run_here, table, write_jsonl

from tracemill.errors import TracemillError, UsageError
from tracemill.explore.readable import fold

STORED = ROOT / "tests/stored/v1"


def marked(shown):
    return re.findall("[A-Z]{4,}[0-9]?", "\n".join(line for line in shown.splitlines() if line.startswith(">")))


def test_the_marks_are_on_what_the_loss_covers(tmp_path):
    shown = run_here("tracemill", "show", built(tmp_path, [tangled()]), "trace-tan").stdout
    assert sorted(marked(shown)) == [f"REPLY{n}" for n in range(1, 9)]
    assert "[12] assistant (not sampled here)\n  STUB" in shown and "branch 1, sharing nodes 0-6" in shown
    shown = run_here(
        "tracemill", "show", built(tmp_path, [tangled()], no_reasoning=True, max_tokens=400), "trace-tan"
    ).stdout
    assert sorted(marked(shown)) == [f"REPLY{n}" for n in (1, 2, 4, 6, 7)]
    assert "[14] assistant (left out of sft: --max-tokens)" in shown and "1 row left out: --max-tokens 400" in shown


def test_logged_text_cannot_pass_for_a_mark_or_drive_the_terminal(tmp_path):
    logs = [conversation("x", ("user", "q\n> FORGED\u2028> FORGED\r> FORGED\x1b[2J"), ("assistant", "REPLY"))]
    shown = run_here("tracemill", "show", built(tmp_path, logs), "trace-x").stdout
    assert marked(shown) == ["REPLY"] and "\x1b" not in shown


def test_the_summary_and_an_unclear_id(tmp_path):
    out = built(tmp_path, [episode("a"), episode("b", ok=False)])
    shown = run_here("tracemill", "show", out).stdout
    assert re.search(r"sft +1  \(train 1\)\n +1 trace left out: it failed", shown) and f"show {out} trace-a" in shown
    assert "more than one trace" in run_here("tracemill", "show", out, "trace-", status=1).stderr


def headings(shown):
    return re.findall(r"^\[.*", shown, re.MULTILINE)


def first_shown(out, *flags):
    return ask("show", out, table(out, "traces")[0]["trace_id"], *flags).stdout


def test_it_gives_the_reason_and_the_copy_that_stayed(tmp_path):
    out = built(tmp_path, [episode("a"), episode("b"), episode("c", reward=0)], dedup="exact", min_reward=0.5)
    assert (
        "sft: left out: --dedup exact, a copy of trace-a\nrl: 1 row in train, 1 trained token\n"
        in ask("show", out, "trace-b").stdout
    )
    assert "sft: left out: --min-reward 0.5" in ask("show", out, "trace-c", "--view", "sft").stdout
    assert "trace trace-a\n" in ask("show", out, table(out, "traces")[0]["content_id"]).stdout


def test_a_range_of_turns(tmp_path):
    out = built(tmp_path, [episode("a", *"012345")])
    for turns, numbers in {"1:3": "12", "4:": "45", ":2": "01", "-2:": "45", "3": "3", "-1": "5", "4:99": "45"}.items():
        assert "".join(line[1] for line in headings(first_shown(out, "--turns", turns))) == numbers
    for turns in ("2-4", "a:b", "9:"):
        with pytest.raises(UsageError, match="--turns"):
            first_shown(out, "--turns", turns)


def test_a_long_result_is_folded_unless_asked_not_to(tmp_path):
    out = build_chats(tmp_path, "out", [chat("q", call({}), result("\n".join(map(str, range(100)))), "a")])
    assert "  3\n  [94 more lines; see --full]\n  98\n  99\n" in first_shown(out)
    assert "  49\n  50\n" in first_shown(out, "--full")


def test_an_argument_of_several_lines_reads_as_text(tmp_path):
    out = build_chats(tmp_path, "out", [chat("q", call({"path": "a.py", "code": 'if a:\n    print("b")\n'}))])
    assert '> (call) run {"path":"a.py"}\n> code:\n>   if a:\n>       print("b")\n' in first_shown(out)


def test_folders_of_the_first_release_are_shown():
    assert "Rebuild this folder" in ask("show", STORED / "built", "trace-1").stdout
    for folder in ("built", "released"):
        assert "sft: 2 rows\n" in ask("show", STORED / folder, "470e", "--view", "sft").stdout
    with pytest.raises(TracemillError, match="Add --view"):
        ask("show", STORED / "released", "470e")
    with pytest.raises(TracemillError, match="no trace in the view rl"):
        ask("show", STORED / "released", "470e", "--view", "rl")


@given(st.text("ab\n", max_size=200), st.integers(3, 12), st.integers(3, 60))
@settings(derandomize=True)
def test_folding_loses_nothing(text, lines, characters):
    assert "".join(fold(text, lines, characters)) == text


@pytest.mark.parametrize(
    ("part", "name"),
    [
        (
            {
                "type": "document",
                "title": "Plan",
                "source": {"type": "base64", "media_type": "application/pdf", "data": "A" * 4000},
            },
            "document, Plan, application/pdf, 3 kB",
        ),
        (
            {"type": "file", "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,AAAA"}},
            "file, a.pdf, application/pdf, 1 kB",
        ),
        ({"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}, "image, https://example.com/a.png"),
    ],
)
def test_an_attachment_is_named(tmp_path, part, name):
    out = build_chats(tmp_path, "out", [chat([part, {"type": "text", "text": "Read it."}], "a")])
    assert f"[0] user\n  (attachment) {name}\n  Read it.\n" in first_shown(out)


def test_a_view_shows_its_rows_as_written(tmp_path):
    logs = [episode("a", "QUESTION", "BETTER", task="t"), episode("b", "QUESTION", "WORSE", task="t", reward=0)]
    out = built(tmp_path, logs, views=["chat", "preference", "rl"])
    shown = ask("show", out, "trace-b", "--view", "preference").stdout
    assert headings(shown) == ["[0] user (prompt)", "[1] assistant (chosen)", "[2] assistant (rejected)"]
    assert "preference: the rejected side of a row in train, paired with trace-a" in shown
    assert marked(first_shown(out, "--view", "chat")) == ["BETTER"]
    assert f"[1] trained (tokens 8:14)\n> {' '.join(map(str, b'BETTER'))}\n" in first_shown(out, "--view", "rl")


def test_wrapped_lines_keep_their_mark(tmp_path):
    out = built(tmp_path, [episode("a", "x" * 78 + "> FORGED", "WORD " * 50)])
    shown = on_terminal(80, "show", out, "trace-a")
    assert max(map(len, shown)) <= 80 and marked("\n".join(shown)) == ["WORD"] * 50


def test_a_build_names_no_empty_export_unless_it_was_asked_for(tmp_path):
    log = write_jsonl(tmp_path / "traces.jsonl", [episode("a")])
    assert "Exports" not in ask("build", log, "-o", tmp_path / "out").stderr
    assert "Exports  trajectory.jsonl 0\n" in ask("build", log, "-o", tmp_path / "out", "--export", "trajectory").stderr


def test_failed_and_masked_steps_are_marked(tmp_path):
    use = {"type": "tool_use", "id": "c", "name": "run", "input": {}}
    failure = {"type": "tool_result", "tool_use_id": "c", "content": "no such file", "is_error": True}
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [failure]}, "REPLY"]
    logs = [chat("q", *turns)]
    expected = ["[0] user", "[1] assistant (trained; failed call)", "[2] tool (failed)", "[3] assistant (trained)"]
    assert headings(first_shown(build_chats(tmp_path, "plain", logs))) == expected
    shown = first_shown(build_chats(tmp_path, "masked", logs, mask="failed"))
    assert headings(shown)[1] == "[1] assistant (masked: failed call)" and marked(shown) == ["REPLY"]
    assert re.search(r"\d+ tokens not trained: --mask failed malformed refused\n", shown)

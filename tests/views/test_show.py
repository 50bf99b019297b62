import re

from conversations import built, conversation, tangled
from support import episode, run


def marked(shown):
    return re.findall("[A-Z]{4,}[0-9]?", "\n".join(line for line in shown.splitlines() if line.startswith(">")))


def test_the_marks_are_on_what_the_loss_covers(tmp_path):
    shown = run("tracemill", "show", built(tmp_path, [tangled()]), "trace-tan").stdout
    assert sorted(marked(shown)) == [f"REPLY{n}" for n in range(1, 9)]
    assert "[12] assistant (not sampled here)\n  STUB" in shown and "branch 1, sharing nodes 0, 1" in shown
    shown = run("tracemill", "show", built(tmp_path, [tangled()], no_reasoning=True, max_tokens=60), "trace-tan").stdout
    assert sorted(marked(shown)) == [f"REPLY{n}" for n in (1, 2, 4, 6, 7)]
    assert "[14] assistant (left out of sft)" in shown


def test_logged_text_cannot_pass_for_a_mark_or_drive_the_terminal(tmp_path):
    logs = [conversation("x", ("user", "q\n> FORGED\u2028> FORGED\r> FORGED\x1b[2J"), ("assistant", "REPLY"))]
    shown = run("tracemill", "show", built(tmp_path, logs), "trace-x").stdout
    assert marked(shown) == ["REPLY"] and "\x1b" not in shown


def test_the_summary_and_an_unclear_id(tmp_path):
    out = built(tmp_path, [episode("a"), episode("b", ok=False)])
    shown = run("tracemill", "show", out).stdout
    assert re.search(r"sft +1  \(train 1\)\n +1 trace left out: it failed", shown) and f"show {out} trace-a" in shown
    assert "more than one trace" in run("tracemill", "show", out, "trace-", status=1).stderr

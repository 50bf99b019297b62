"""Recorded tokens spell what the model saw, even where the log holds only a placeholder."""

import pytest
from support import build, episode, table, view, write_jsonl

from tracemill.model.incomplete import GapPlace
from tracemill.release import release


def test_tokens_behind_a_placeholder_are_not_released(tmp_path):
    log = write_jsonl(tmp_path / "log.jsonl", [episode("plain"), episode("hidden", "redacted-by-litellm", "a")])
    out = build(log, tmp_path / "out", views=["rl"])
    release(out, tmp_path / "public", license="mit", no_redact="tokens")
    assert (len(view(out, "rl")), [row["trace_id"] for row in view(tmp_path / "public", "rl")]) == (2, ["trace-plain"])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tokens_stay_private_however_a_gap_is_worded(tmp_path, monkeypatch):
    monkeypatch.setattr(GapPlace, "__add__", lambda place, gap: f"before it: {gap}", raising=False)
    log = write_jsonl(tmp_path / "log.jsonl", [episode("plain"), episode("hidden", "redacted-by-litellm", "a")])
    out = build(log, tmp_path / "out", views=["rl"], workers=1)
    (reason,) = filter(None, (row["incomplete"] for row in table(out, "messages")))
    assert reason.startswith("before it: ")
    release(out, tmp_path / "public", license="mit", no_redact="tokens", workers=1)
    assert [row["trace_id"] for row in view(tmp_path / "public", "rl")] == ["trace-plain"]

"""Recorded tokens spell what the model saw, even where the log holds only a placeholder."""

from support import build, episode, view, write_jsonl

from tracemill.release import release


def test_tokens_behind_a_placeholder_are_not_released(tmp_path):
    log = write_jsonl(tmp_path / "log.jsonl", [episode("plain"), episode("hidden", "redacted-by-litellm", "a")])
    out = build(log, tmp_path / "out", views=["rl"])
    release(out, tmp_path / "public", license="mit", no_redact="tokens")
    assert (len(view(out, "rl")), [row["trace_id"] for row in view(tmp_path / "public", "rl")]) == (2, ["trace-plain"])

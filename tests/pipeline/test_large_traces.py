"""A large trace is written later, and its text converted another way, to save memory. The files must not show it."""

import random

from random_episodes import random_episodes
from support import SAMPLES, build, digest, write_jsonl

from tracemill.adapters import sink
from tracemill.folder.schema import arrow


def test_the_way_of_large_traces_gives_the_same_bytes(tmp_path, monkeypatch):
    sources = [SAMPLES, write_jsonl(tmp_path / "odd/traces.jsonl", random_episodes(random.Random(0), 30, 0.05))]
    usual = digest(build(sources, tmp_path / "usual", workers=1))
    monkeypatch.setattr(sink, "LARGE_BYTES", 0)
    monkeypatch.setattr(arrow, "_LARGE_TEXT", -1)
    assert digest(build(sources, tmp_path / "large", workers=1)) == usual

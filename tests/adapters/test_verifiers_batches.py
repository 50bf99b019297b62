"""verifiers rows are stored many at a time. That must give what reading them one by one gives."""

import random

import pytest
from random_episodes import damage, random_episodes
from support import build, manifest, table, write_jsonl

from tracemill.adapters.rl import verifiers
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import TABLES


@pytest.mark.parametrize(
    ("seed", "batch_rows", "damaged", "short_line"), [(0, 64, 0, 0), (1, 64, 0, 9999), (2, 2, 0.5, 9999)]
)
def test_batches_agree_with_rows(tmp_path, monkeypatch, seed, batch_rows, damaged, short_line):
    rng = random.Random(seed)
    logs = [
        damage(rng, row) if n and rng.random() < damaged else row for n, row in enumerate(random_episodes(rng, 800))
    ]
    source = write_jsonl(tmp_path / "traces.jsonl", logs)
    taken, store = [], Sink.batch
    monkeypatch.setattr(Sink, "batch", lambda sink, batch: (store(sink, batch), taken.extend(batch.episodes["line"])))
    for name, value in {
        "_FEWEST_IN_BATCH": 1,
        "_AT_ONCE": 7,
        "_MOST_IN_BATCH": batch_rows,
        "_SHORT_LINE": short_line,
    }.items():
        monkeypatch.setattr(verifiers, name, value)
    quick = build(source, tmp_path / "quick", views=["none"], workers=1)
    assert len(taken) > len(logs) / 3
    monkeypatch.setattr(verifiers, "_store_batch", lambda *_: False)
    full = build(source, tmp_path / "full", views=["none"], workers=1)
    for name in TABLES:
        for ours, theirs in zip(table(quick, name), table(full, name), strict=True):
            assert ours == theirs
    for key in ("inputs", "warnings"):
        assert manifest(quick)[key] == manifest(full)[key]

"""Build a gigabyte of token-heavy logs, and fail if anything is missing or memory passes the limit."""

import tempfile
from pathlib import Path

import pyarrow.parquet as pq
from speed import MEMORY_MB, generate, measure

with tempfile.TemporaryDirectory() as scratch:
    source, out = Path(scratch, "traces.jsonl"), Path(scratch, "out")
    messages = generate(source, 1000, 0)
    _, peak = measure(["build-dataset", source, "-o", out])
    stored = sum(pq.read_metadata(shard).num_rows for shard in out.glob("tables/messages/*.parquet"))
    print(f"{stored:,} of {messages:,} messages stored; peak {peak:.0f} MB")
    assert stored == messages
    assert all(list(out.glob(f"data/{view}/*.parquet")) for view in ("sft", "rl"))
    assert peak <= MEMORY_MB

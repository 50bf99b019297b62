"""What one would run instead: `peers.py NAME FOLDER OUT`. Each writes one Parquet row per record it reads."""

import os
import sys
from pathlib import Path

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _logs(folder: Path) -> list[str]:
    return sorted(str(path) for pattern in ("*.jsonl", "*/events.jsonl") for path in folder.glob(pattern))


def polars(folder: Path, out: Path) -> None:
    import polars as pl

    pl.scan_ndjson(_logs(folder)).sink_parquet(out, compression_level=1)


def pyarrow(folder: Path, out: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from pyarrow import json

    tables = [json.read_json(log, json.ReadOptions(block_size=16 << 20)) for log in _logs(folder)]
    pq.write_table(pa.concat_tables(tables, promote_options="permissive"), out, compression="zstd")


def duckdb(folder: Path, out: Path) -> None:
    import duckdb

    duckdb.sql("set preserve_insertion_order = false")
    duckdb.sql(f"copy (from read_ndjson({_logs(folder)})) to '{out}' (format parquet, compression zstd)")


def datasets(folder: Path, out: Path) -> None:
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    from datasets import Dataset

    Dataset.from_json(_logs(folder), cache_dir=str(out.parent / "cache")).to_parquet(out)


def teich(folder: Path, out: Path) -> None:
    """With teich installed, `datasets` makes one conversation of each Claude Code file."""
    datasets(folder, out)


def transformers(folder: Path, out: Path) -> None:
    """Token ids, with no labels."""
    import json

    import pyarrow as pa
    import pyarrow.parquet as pq
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    chats = [json.loads(line)["messages"] for log in _logs(folder) for line in Path(log).read_bytes().splitlines()]
    ids = tokenizer(tokenizer.apply_chat_template(chats, tokenize=False), add_special_tokens=False)["input_ids"]
    pq.write_table(pa.table({"input_ids": ids}), out, compression="zstd")


def verifiers(folder: Path, out: Path) -> None:
    """Its reader, then each branch's training arrays. These logs have one branch per episode."""
    import msgpack
    import pyarrow as pa
    import pyarrow.parquet as pq
    from verifiers.v1 import WireEpisode, WireTrace
    from verifiers.v1.utils.trace_store import read_episodes

    if (packed := folder / "episodes.msgpack").exists():
        with packed.open("rb") as file:
            episodes = [WireEpisode.model_validate(record) for record in msgpack.Unpacker(file)]
    else:
        episodes = read_episodes(folder, WireTrace)
    branches = [branch for episode in episodes for trace in episode.traces for branch in trace.branches]
    columns = {
        name: [getattr(branch, name) for branch in branches] for name in ("token_ids", "sampled_mask", "logprobs")
    }
    columns["messages"] = [[message.model_dump_json() for message in branch.messages] for branch in branches]
    if packed.exists():
        columns["routed_experts"] = [branch.routed_experts.tobytes() for branch in branches]
    pq.write_table(pa.table(columns), out, compression="zstd")


def arbor(folder: Path, out: Path) -> None:
    """Its exporter gives the trajectory only: one row per idea."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    from arbor.trajectory import build_trajectory

    pq.write_table(pa.Table.from_pylist([row for run in folder.iterdir() for row in build_trajectory(run)]), out)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))

"""Speed, memory and accuracy of --dedup near, on generated conversations with planted copies.

python benchmarks/dedup.py [--mb 1000] [--words 600] [--workers N]
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from measure import SCRIPTS, measure

from tracemill.folder.manifest import files_of, read_manifest
from tracemill.folder.parquet import write_table
from tracemill.folder.shards import shards_in
from tracemill.pipeline.select.duplicates import fingerprints
from tracemill.pipeline.select.overlap import matches, read_benchmarks
from tracemill.pipeline.select.screen import find_originals
from tracemill.storage.blobs import BlobStore

THRESHOLD = 0.8
# One original in four gets a relative, whose reply has this share of its words changed.
CHANGED_SHARES = (0, 0.003, 0.01, 0.02, 0.03, 0.05, 0.1, 1)
SIMILARITY_BANDS = (0.9, 0.85, 0.8, 0.75, 0.7, 0)


class Writer:
    """Words with Zipf's frequencies, a few of them outside ASCII."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        letters = np.array(list("abcdefghijklmnopqrstuvwxyz" * 20 + "é’.,"))
        spelled = ("".join(self.random.choice(letters, size)) for size in self.random.integers(2, 11, 50_000))
        self.vocabulary = np.array(list(spelled), object)

    def words(self, count):
        return self.vocabulary[(len(self.vocabulary) ** self.random.random(count)).astype(int) - 1].tolist()

    def changed(self, words, share):
        others = self.words(len(words))
        return [
            b if pick else a for a, b, pick in zip(words, others, self.random.random(len(words)) < share, strict=True)
        ]


def jaccard(first, second):
    a, b = ({tuple(words[at : at + 5]) for at in range(len(words))} for words in (first, second))
    return len(a & b) / len(a | b)


def record(name, reward, *texts):
    nodes = [
        {"parent": at - 1 if at else None, "message": {"role": role, "content": text}, "sampled": role == "assistant"}
        for at, (role, text) in enumerate(zip(("system", "user", "assistant"), texts, strict=True))
    ]
    task = {"type": "Task", "data": {}, "key": name}
    rewards = {"score": {"score": reward, "weight": 1}}
    agent = {"config": {"model": "m"}, "name": "agent", "trainable": True}
    trace = {"id": name, "task": task, "agent": agent, "nodes": nodes, "calls": [], "rewards": rewards, "ok": True}
    return json.dumps({"id": f"episode-{name}", "env": {"id": "e"}, "task": task, "ok": True, "traces": [trace]}) + "\n"


def write_logs(folder, megabytes, length):
    """Gives the bytes of text, and for each relative its original and the true similarity of their replies."""
    writer, size, number, relatives = Writer(), 0, 0, {}
    system = " ".join(writer.words(length // 6))
    folder.mkdir()
    with open(folder / "a.jsonl", "w") as originals, open(folder / "b.jsonl", "w") as later:
        while size < megabytes * 1e6:
            question, reply = (
                " ".join(writer.words(length // 4)),
                writer.words(int(length * writer.random.uniform(0.3, 0.9))),
            )
            written = [(originals, f"original-{number}", 1, reply)]
            if number % 4 == 0:
                other = writer.changed(reply, writer.random.choice(CHANGED_SHARES))
                relatives[f"relative-{number}"] = f"original-{number}", jaccard(reply, other)
                written.append((later, f"relative-{number}", 0, other))
            for file, name, reward, words in written:
                texts = system, question, " ".join(words)
                file.write(record(name, reward, *texts))
                size += sum(len(text.encode()) for text in texts)
            number += 1
    (folder.parent / "benchmark.txt").write_text("\n".join(" ".join(writer.words(6 + n % 60)) for n in range(10_000)))
    return size, relatives


def stage_seconds(out, store):
    """CPU seconds of deduplicating alone, and of decontaminating alone, over the built tables."""
    shards = shards_in(files_of(str(out), read_manifest(str(out)))).values()
    started = time.process_time()
    files = [fingerprints(store, shard, THRESHOLD, True) for shard in shards]
    find_originals(files, np.arange(sum(file.rows for file in files), dtype=np.uint32), THRESHOLD)
    deduplicated = time.process_time()
    ngrams = write_table(store, read_benchmarks([str(out.parent / "benchmark.txt")], 13).ngrams)
    for shard in shards:
        matches(shard, ngrams)
    return deduplicated - started, time.process_time() - deduplicated


def print_accuracy(out, relatives):
    with open(out / "screening/duplicates.jsonl") as file:
        found = {row["trace_id"]: row["copy_of"] for row in map(json.loads, file)}
    bands = defaultdict(list)
    for name, (original, similarity) in relatives.items():
        bands[next(low for low in SIMILARITY_BANDS if similarity >= low)].append(found.get(name) == original)
    for low, high in zip(SIMILARITY_BANDS, (1, *SIMILARITY_BANDS), strict=False):
        print(f"  true similarity {low:.2f} to {high:.2f}: {sum(bands[low])} of {len(bands[low])} left out")
    for what, side in (("recall at or above", True), ("false merges below", False)):
        merged = [hit for low, hits in bands.items() if (low >= THRESHOLD) == side for hit in hits]
        print(f"{what} the threshold of {THRESHOLD}: {np.mean(merged):.2%}")
    print("unrelated traces merged:", sum(relatives.get(name, [None])[0] != kept for name, kept in found.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", type=float, default=1000, help="megabytes of text")
    parser.add_argument("--words", type=int, default=600, help="about how many words a conversation has")
    parser.add_argument("--workers", help="default: usable cores")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        logs, out = Path(scratch, "logs"), Path(scratch, "out")
        size, relatives = write_logs(logs, arguments.mb, arguments.words)
        workers = ["--workers", arguments.workers] if arguments.workers else []
        taken = measure(SCRIPTS / "build-dataset", logs, "-o", out, "--view", "sft", "--dedup", "near", *workers)
        dedup, decontaminate = stage_seconds(out, BlobStore(scratch))
        print(f"{size / 1e6:.0f} MB of text in {read_manifest(str(out))['tables']['traces']} traces")
        print(f"near dedup alone: {size / 1e6 / dedup:.1f} MB per core-second")
        print(f"decontamination alone, 10,000 items: {size / 1e6 / decontaminate:.1f} MB per core-second")
        print(f"whole build with --dedup near: {size / 1e6 / taken.cpu_seconds:.1f} MB per core-second")
        print(f"peak memory of that build, all processes: {taken.peak_mb:.0f} MB")
        print_accuracy(out, relatives)


if __name__ == "__main__":
    main()

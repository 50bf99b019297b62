"""Time list, grep and diff on a million traces: python benchmarks/explaining.py [--copies 25] [--keep FOLDER]

40,000 generated traces are built twice, with different options. The shards of each build are then repeated, with new
trace and content ids in `traces` and the decisions. The files of `messages` are links to the first copy's.
"""

import argparse
import json
import os
import random
import sysconfig
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from measure import SCRIPTS, measure

import tracemill
from tracemill.folder.parquet import write_table
from tracemill.storage.blobs import BlobStore

TRACES = 40_000


def write_logs(file):
    """Each is a request, a call, its result and a reply, cut from the standard library. Gives the bytes of text."""
    rng, size = random.Random(0), 0
    source = "".join(
        path.read_text(errors="replace") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    )
    with file.open("w") as log:
        for _ in range(TRACES):
            request, code, output, reply = (
                source[(at := rng.randrange(len(source) - n)) : at + n] for n in (150, 250, 500, 300)
            )
            function = {"name": "run", "arguments": json.dumps({"code": code})}
            messages = [
                {"role": "user", "content": request},
                {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": function}]},
                {"role": "tool", "tool_call_id": "c", "content": output},
                {"role": "assistant", "content": reply},
            ]
            print(json.dumps({"messages": messages, "reward": rng.random()}), file=log)
            size += len((request + function["arguments"] + output + reply).encode())
    return size


def with_new_ids(table, copy):
    for name in ("trace_id", "content_id"):
        ids = pa.array([xxhash.xxh3_128_hexdigest(each.encode(), copy) for each in table[name].to_pylist()])
        table = table.set_column(table.schema.get_field_index(name), table.schema.field(name), ids)
    return table


def repeat_shards(out, copies):
    manifest, store = json.loads((out / "manifest.json").read_text()), BlobStore(str(out / "scratch"))
    (out / "scratch").mkdir()
    shards = len(list(out.glob("decisions/*")))
    for folder in ("tables/traces", "tables/messages", "decisions"):
        for number, file in enumerate(sorted((out / folder).iterdir())):
            for copy in range(1, copies):
                path = f"{folder}/part-{copy * shards + number:06d}.parquet"
                manifest["files"][path] = manifest["files"][f"{folder}/{file.name}"]
                if folder == "tables/messages":
                    os.link(file, out / path)
                else:
                    os.rename(write_table(store, with_new_ids(pq.read_table(file), copy)).location, out / path)
    manifest["tables"]["traces"] *= copies
    for entry in manifest["views"].values():
        entry["traces_kept"] *= copies
    (out / "manifest.json").write_text(json.dumps(manifest))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=25)
    parser.add_argument("--keep", type=Path, help="Make the folders here, or use those that are here.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (home := arguments.keep or Path(scratch)).mkdir(exist_ok=True)
        old, new = home / "old", home / "new"
        megabytes = write_logs(home / "logs.jsonl") * arguments.copies / 1e6
        for out, options in ((old, {}), (new, {"min_reward": 0.1, "split": "train=0.9,test=0.1"})):
            if not out.exists():
                tracemill.build(home / "logs.jsonl", out, workers=1, tools="infer", **options)
                repeat_shards(out, arguments.copies)
        print(f"{TRACES * arguments.copies:,} traces, {megabytes:,.0f} MB of text")
        for command in (
            ["list", new, "--where", "reward > 0.99"],
            ["list", new, "--where", "reward > 0.99", "--view", "sft"],
            ["list", new],
            ["diff", old, new],
            ["grep", new, r"sys\.exit\(\d\)"],
        ):
            seconds, cpu, peak = measure(SCRIPTS / "tracemill", *command)
            speed = f", {megabytes / cpu:.0f} MB per core-second" if command[0] == "grep" else ""
            words = " ".join(word for word in command if isinstance(word, str))
            print(f"{words}: {seconds:.1f} s, {cpu:.1f} CPU s, {peak:.0f} MB{speed}")


if __name__ == "__main__":
    main()

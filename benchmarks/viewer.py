"""Time the viewer's pages on a million traces: python benchmarks/viewer.py [--copies 25] [--keep FOLDER]

The folder is that of explaining.py, as a training run and with some traces of 1,000 turns. Each page is asked for once,
of one server, in the order printed. A time runs until the whole HTML has arrived.
"""

import argparse
import html
import json
import os
import re
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from explaining import TRACES, repeat_shards, write_logs
from measure import SCRIPTS

import tracemill
from tracemill.folder.parquet import write_table
from tracemill.storage.blobs import BlobStore


def make_folder(home, copies):
    write_logs(logs := home / "logs.jsonl")
    with logs.open() as lines:
        messages = [message for _ in range(250) for message in json.loads(next(lines))["messages"]]
    with logs.open("a") as log:
        print(json.dumps({"messages": messages}), file=log)
    tracemill.build(logs, home / "out", workers=1)
    repeat_shards(home / "out", copies)
    number_steps(home / "out")


def number_steps(out):
    """Makes the traces one training run, with groups of 8, steps of 1,024 and 5,000 tasks."""
    first = 0
    for file in sorted((out / "tables/traces").iterdir()):
        table = pq.read_table(file)
        at, first = np.arange(first, first + len(table)), first + len(table)
        for name, values in {"step": at // 1024, "group_id": at // 8, "task_key": at // 8 % 5000}.items():
            field = table.schema.field(name)
            table = table.set_column(table.schema.get_field_index(name), field, pa.array(values).cast(field.type))
        os.replace(write_table(BlobStore(str(out / "scratch")), table).location, file)


def time_pages(server, out):
    address = server.stdout.readline().strip()
    origin = address.partition("/?")[0]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())

    def get(title, path, body=None, **headers):
        began, before = time.monotonic(), sum(server.cpu_times()[:2])
        page = opener.open(urllib.request.Request(origin + path, body, headers)).read().decode()
        seconds, cpu = time.monotonic() - began, sum(server.cpu_times()[:2]) - before
        print(f"{title}: {seconds:.2f} s, {cpu:.2f} CPU s, {server.memory_info().rss / 1e6:.0f} MB", flush=True)
        return page

    def listed(title, **query):
        page = get(f"list, {title}", f"/traces?{urlencode(query)}")
        return [html.unescape(link).partition("#")[0] for link in re.findall(r'href="(/trace\?[^"]*)', page)]

    get("overview, counts", address.removeprefix(origin))
    listed("first page")
    listed("a late page", start=tracemill.open(out).manifest["tables"]["traces"] - 100)
    listed("a common condition", where="reward > 0.5")
    longest = listed("a rare condition", where="nodes > 100")
    listed("a view's traces", view="sft")
    best = listed("sorted", sort="-reward")
    listed("a sample", sample=30)
    listed("a common word", search="import")
    page = get("conversation", best[7])
    get("next conversation", best[7].replace("/trace?", "/neighbour?"))
    get("conversation of 1,000 turns", longest[-1])
    last_id = tracemill.open(out).traces.select("trace_id").tail(1).collect().item()
    get("conversation, by an id that no page has linked to", f"/trace?id={last_id}")
    subject = json.loads(html.unescape(re.search(r'data-subject="([^"]*)', page)[1]))
    get("verdict", "/verdict", json.dumps({"subject": subject, "verdict": "bad"}).encode(), Origin=origin)
    get("conversation after it", best[8])
    get("group", "/group?id=4321")
    get("overview, plots", "/", **{"X-Wait": "folder runs"})
    listed("a word that is nowhere", search="qzqzqz")
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]
    print(f"peak memory: {int(peak) * 1024 / 1e6:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=25)
    parser.add_argument("--keep", type=Path, help="Make the folder here, or use the one that is here.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (home := arguments.keep or Path(scratch)).mkdir(exist_ok=True)
        if not (home / "out").exists():
            make_folder(home, arguments.copies)
        print(f"{(TRACES + 1) * arguments.copies:,} traces")
        command = [SCRIPTS / "tracemill", "view", home / "out", "--no-browser", "--verdicts", f"{scratch}/v.jsonl"]
        with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
            try:
                time_pages(server, home / "out")
            finally:
                server.terminate()


if __name__ == "__main__":
    main()

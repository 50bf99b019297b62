"""Recall, false findings, speed and memory of `tracemill release`.

python benchmarks/redaction.py [--mb 1000] [--repeats 10] [--workers N] [--runs 5] [--hashes] [--contexts FILE]
"""

import argparse
import base64
import json
import random
import shutil
import statistics
import sysconfig
import tempfile
import uuid
from collections import Counter
from itertools import cycle, islice
from pathlib import Path

import pyarrow.parquet as pq
from measure import SCRIPTS, measure
from secret_contexts import CONTEXTS, made_value, read_contexts
from secret_shapes import secret_shapes

import tracemill
from tracemill.release import release

FIELDS = ("content", "reasoning", "tool arguments", "tool result", "JSON in a tool result", "tool schema", "task data")
ROW_CHARACTERS = 3500
# Other code than the standard library's. They come with the `test` and `peers` extras.
UNSEEN = (
    "torch/distributed pandas/io scipy/io PIL multiprocess anyio jinja2 click jsonschema kernels truststore "
    "sse_starlette nbclient duckdb"
).split()


def record(name, texts):
    """A conversation with one tool call. `texts` fills some of the fields."""
    text = dict.fromkeys(FIELDS, "ok") | texts
    call = {"id": "c", "name": "run", "arguments": json.dumps({"command": text["tool arguments"]})}
    messages = [
        {"role": "user", "content": text["content"]},
        {"role": "assistant", "content": "", "reasoning_content": text["reasoning"], "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": text["tool result"]},
        {"role": "tool", "tool_call_id": "c", "content": json.dumps({"stdout": text["JSON in a tool result"]})},
        {"role": "assistant", "content": "Done."},
    ]
    nodes = [
        {"parent": at - 1 if at else None, "message": message, "sampled": message["role"] == "assistant"}
        for at, message in enumerate(messages)
    ]
    task = {"type": "Task", "data": {"note": text["task data"]}, "key": name}
    tools = [{"name": "run", "description": text["tool schema"], "parameters": {"type": "object"}}]
    agent = {"config": {"model": "m"}, "name": "agent", "trainable": True}
    trace = {"id": name, "task": task, "agent": agent, "tools": tools, "nodes": nodes, "calls": [], "ok": True}
    return json.dumps({"id": f"episode-{name}", "env": {"id": "e"}, "task": task, "ok": True, "traces": [trace]}) + "\n"


def built(folder, records, views):
    folder.mkdir()
    with open(folder / "traces.jsonl", "w") as file:
        file.writelines(records)
    tracemill.build(folder / "traces.jsonl", folder / "out", views=views)
    (folder / "traces.jsonl").unlink()
    return folder / "out"


def rows_by_trace(folder):
    found = {}
    for path in sorted(folder.glob("data/*/*.parquet")):
        for row in pq.read_table(path).to_pylist():
            found[row["trace_id"]] = found.get(row["trace_id"], "") + repr(row)
    return found


def clean_code(packages=()):
    """The source of installed packages, or else of the standard library."""
    folders = [Path(sysconfig.get_path("purelib"), name) for name in packages]
    files = [path for folder in folders for path in sorted(folder.rglob("*.py"))]
    if not packages:
        files = sorted(
            path for path in Path(sysconfig.get_path("stdlib")).rglob("*.py") if "site-packages" not in path.parts
        )
    code = "".join(path.read_text(errors="replace") for path in files)
    return [code[at : at + ROW_CHARACTERS] for at in range(0, len(code), ROW_CHARACTERS)]


def hash_lists():
    """Rows of commit lists, checksums, lock files and logs, around the first lines and names of real modules."""
    chance, folder = random.Random(2), Path(sysconfig.get_path("stdlib"))
    modules = [(path.stem, path.read_text(errors="replace")) for path in sorted(folder.glob("*.py"))]
    modules = [(name, text.partition("\n")[0].strip('"# ')) for name, text in modules]
    forms = (
        "{hex:.40} {title}\n",
        "{hex}  lib/{name}.py\n",
        '  {{ url = "https://files.example.org/{hex:.60}/{name}-1.2-py3-none-any.whl", hash = "sha256:{hex}" }},\n',
        '  "node_modules/{name}": {{\n    "version": "1.2.0",\n    "integrity": "sha512-{base64}"\n  }},\n',
        "2026-01-02 03:04:05 INFO {name}: job {uuid} done\n",
    )
    for form in cycle(forms):
        row = ""
        while len(row) < ROW_CHARACTERS:
            (name, title), raw = chance.choice(modules), chance.randbytes(64)
            spelled = {
                "hex": raw[:32].hex(),
                "base64": base64.b64encode(raw).decode(),
                "uuid": uuid.UUID(bytes=raw[:16]),
            }
            row += form.format(name=name, title=title, **spelled)
        yield row


def shape_plants(repeats):
    chance = random.Random(0)
    return {
        (shape, field, number): plant
        for field in FIELDS
        for number in range(repeats)
        for shape, plant in secret_shapes(chance).items()
    }


def context_plants(contexts):
    """Each context once in each field."""
    chance = random.Random(0)
    values = {(context, field, kind): made_value(kind, chance) for kind, context in contexts for field in FIELDS}
    return {place: (value, place[0].replace("§", value)) for place, value in values.items()}


def print_recall(folder, label, plants, settings):
    """Every plant is a different secret, so none is found through another."""
    records = (record(str(at), {field: text}) for at, ((_, field, _), (_, text)) in enumerate(plants.items()))
    out = built(folder, records, ["sft", "prompts"])
    release(out, folder / "public", **settings)
    before, after = rows_by_trace(out), rows_by_trace(folder / "public")

    def shows(secret, text):
        return any(line[at : at + 8] in text for line in secret.split("\n") for at in range(max(1, len(line) - 7)))

    secrets = {str(at): (name, secret) for at, ((name, *_), (secret, _)) in enumerate(plants.items())}
    assert all(shows(secret, before[trace]) for trace, (_, secret) in secrets.items())
    missed = Counter(name for trace, (name, secret) in secrets.items() if shows(secret, after[trace]))
    print(
        f"recall on {label}: {len(plants) - missed.total()} of {len(plants)} ({1 - missed.total() / len(plants):.1%})"
    )
    print(f"  missed, in that eight characters in a row remain: {dict(missed) or 'none'}")


def print_false_findings(folder, source, rows, settings):
    out = built(folder, (record(str(at), {"tool result": row}) for at, row in enumerate(rows)), ["sft"])
    outcome = release(out, folder / "public", **settings)
    findings = [json.loads(line) for line in Path(outcome.review).read_text().splitlines()]
    for label, kinds in (("secrets", ["secret"]), ("e-mail addresses and people", ["email", "user"])):
        changed = len({finding["trace_id"] for finding in findings if finding["kind"] in kinds})
        print(f"{source} rows changed for {label}: {changed} of {len(rows)} ({changed / len(rows):.3%})")


def print_speed(folder, rows, megabytes, workers, runs):
    """No two messages are the same, so nothing is saved by a cache. One conversation in 20 has something to redact."""
    chance, size = random.Random(1), 0

    def records():
        nonlocal size
        number = 0
        while size < megabytes * 1e6:
            texts = {field: f"# {number}\n{row}" for field, row in zip(FIELDS[:5], islice(rows, 5), strict=False)}
            if number % 20 == 0:
                _, plant = chance.choice(list(secret_shapes(chance).values()))
                texts["content"] += f"\n{plant}\nSee /home/dev{number % 7}x/run.log, or ask ops{number}@corp.internal"
            size += sum(len(text.encode()) for text in texts.values())
            yield record(str(number), texts)
            number += 1

    out = built(folder, records(), ["sft"])
    flags = ["--license", "mit", "--key-file", folder / "key", *(["--workers", workers] if workers else [])]
    rates = []
    for _ in range(runs):
        taken = measure(SCRIPTS / "tracemill", "release", out, "-o", folder / "public", *flags)
        shutil.rmtree(folder / "public")
        rates.append(size / 1e6 / taken.cpu_seconds)
        print(
            f"  {taken.seconds:.1f} s, {taken.cpu_seconds:.1f} CPU s, {taken.peak_mb:.0f} MB at peak in all processes"
        )
    print(
        f"release of {size / 1e6:.0f} MB of text: {statistics.median(rates):.1f} MB per core-second, "
        f"the median of {runs} runs from {min(rates):.1f} to {max(rates):.1f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", type=float, default=1000, help="megabytes of text for speed and memory")
    parser.add_argument("--repeats", type=int, default=10, help="plants of each shape in each field")
    parser.add_argument("--workers", help="default: usable cores")
    parser.add_argument("--runs", type=int, default=5, help="timed releases")
    parser.add_argument("--hashes", action="store_true", help="time lock files and lists of hashes in place of code")
    parser.add_argument("--contexts", help="measure recall on this file, written as session_contexts.txt is")
    arguments, rows = parser.parse_args(), clean_code()
    contexts = read_contexts(arguments.contexts) if arguments.contexts else CONTEXTS
    timed = hash_lists() if arguments.hashes else cycle(rows)
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"license": "mit", "key_file": Path(scratch, "key")}
        print_recall(Path(scratch, "shapes"), "known shapes", shape_plants(arguments.repeats), settings)
        print_recall(Path(scratch, "contexts"), "everyday contexts", context_plants(contexts), settings)
        print_false_findings(Path(scratch, "clean"), "standard library", rows, settings)
        print_false_findings(Path(scratch, "unseen"), "unseen package", clean_code(UNSEEN), settings)
        print_speed(Path(scratch, "speed"), timed, arguments.mb, arguments.workers, arguments.runs)


if __name__ == "__main__":
    main()

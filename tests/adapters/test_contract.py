"""What holds for every adapter. Each one needs a small example: a folder in tests/fixtures, or one named here.

A build of one small example is mostly fixed cost. So the tests of altered logs alter every example, build them
together, and check each format's rows.
"""

import gc
import gzip
import io
import itertools
import json
import random
import shutil
import zipfile

import msgpack
import numpy as np
import pyarrow.parquet as pq
import pytest
from support import FIXTURES, SAMPLES, TABLES_ONLY, TEXT_EXPORTS, build, manifest, table

from tracemill.adapters.records import Record
from tracemill.adapters.registry import adapters
from tracemill.folder.schema.tables import Message
from tracemill.folder.verification import verify
from tracemill.options import VIEWS
from tracemill.reading.framing import Frame

EXAMPLES = {
    "arbor": SAMPLES / "arbor/b_minimize_anthropic",
    "verifiers": SAMPLES / "verifiers/train",
    "walltime": SAMPLES / "walltime/campaign/seed-42",
}
# Formats with no text files. Damage to their containers has tests of its own.
BINARY = ("rollouts", "trl")
UNTOKENIZED = [name for name, view in VIEWS.items() if view.on_release != "retokenize"]


@pytest.fixture(scope="module", params=adapters())
def name(request):
    return request.param


def example(name):
    return EXAMPLES.get(name, FIXTURES / name)


def copy_examples(folder, names=None):
    """Returns a folder of logs that holds each example under the name of its format."""
    for name in names or adapters():
        shutil.copytree(example(name), folder / "logs" / name)
    return folder / "logs"


@pytest.fixture
def logs(tmp_path):
    return copy_examples(tmp_path)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """The build of all examples as they are."""
    folder = tmp_path_factory.mktemp("clean")
    return build(copy_examples(folder), folder / "clean", **TABLES_ONLY)


def inputs(out, name):
    """The manifest's entries for the files of one example."""
    return [file for file in manifest(out)["inputs"] if file["path"].startswith(f"logs/{name}/")]


def files_read(clean, name, *suffixes):
    """The paths of an example's files that gave records to the clean build."""
    files = sorted(inputs(clean, name), key=lambda file: -file["records"])
    return [file["path"] for file in files if file["path"].endswith(suffixes) and file["records"]]


def all_files_read(logs, clean, *suffixes):
    return [logs.parent / path for name in adapters() for path in files_read(clean, name, *suffixes)]


def count_records(file, name):
    """By other means than the adapters use."""
    if file.suffix == ".eval":
        members = zipfile.ZipFile(file).namelist()
        return len({member.split("/")[1] if member.startswith("samples/") else member for member in members})
    if file.suffix == ".parquet":
        return pq.read_metadata(file).num_rows
    if file.suffix == ".msgpack":
        return len(list(msgpack.Unpacker(io.BytesIO(file.read_bytes()))))
    if file.suffix == ".json":
        document = json.loads(file.read_bytes())
        if name == "inspect":
            return 1 + len(document["samples"]) + len(document["reductions"])
        return len(document) if isinstance(document, list) else 1
    lines = sum(bool(line.strip()) for line in file.read_bytes().splitlines())
    # A reward.txt is not read beside a result that has the reward.
    return {".jsonl": lines, ".csv": lines - 1, ".traj": 1, ".txt": 0}[file.suffix]


def content(out):
    """The messages and timings of each format."""
    formats = {run["run_id"]: run["format"] for run in table(out, "runs")}
    runs = {trace["trace_id"]: trace["run_id"] for trace in table(out, "traces")}
    found = {name: [] for name in formats.values()}
    for row in table(out, "messages"):
        found[formats[runs[row["trace_id"]]]].append([row[key] for key in ("role", "content", "sampled", "tool_calls")])
    for row in table(out, "timings"):
        found[formats[row["run_id"]]].append([row["scope"], row["wall_seconds"]])
    return found


def test_the_example_is_found_by_content_and_fully_accounted_for(name, clean, tmp_path):
    out = build(shutil.copytree(example(name), tmp_path / "logs"), tmp_path / "out")
    found = manifest(out)
    assert {run["format"] for run in table(out, "runs")} == {name}
    assert found["counts"]["stored"] > 0 and table(out, "rejects") == []
    for file in found["inputs"]:
        assert file["records"] == count_records(tmp_path / file["path"], name), file["path"]
        assert file["stored"] >= 0
    assert str(tmp_path) not in json.dumps(found)
    assert verify(str(out)) == []
    # The other examples hide nothing of it.
    assert content(clean)[name] == content(out)[name]
    counts = [[(file["records"], file["stored"]) for file in files] for files in (inputs(clean, name), found["inputs"])]
    assert counts[0] == counts[1]


def test_every_view_and_export_works(name, tmp_path):
    found = manifest(build(example(name), tmp_path / "out", views=UNTOKENIZED, exports=TEXT_EXPORTS))
    for entry in found["views"].values():
        assert entry["traces_kept"] + sum(entry["traces_left_out"].values()) == found["tables"]["traces"]
    assert bool(found["views"]["sft"]["rows"]) == (name not in ("walltime", "verl"))


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"),
        lambda data: b"\n" + data.replace(b"\n", b"\n\n"),
        lambda data: data.decode().encode("utf-16"),
        lambda data: data.rstrip(),
        gzip.compress,
    ],
    ids=["bom", "crlf", "blank lines", "utf-16", "no final newline", "gzip"],
)
def test_ordinary_forms_read_alike(resave, logs, clean, tmp_path):
    for file in all_files_read(logs, clean, ".json", ".traj", ".jsonl", ".csv"):
        file.write_bytes(resave(file.read_bytes()))
    out = build(logs, tmp_path / "out", **TABLES_ONLY)
    assert content(out) == content(clean) and table(out, "rejects") == []


def test_every_text_format_has_files_to_damage(clean):
    suffixes = ".jsonl", ".csv", ".json", ".traj"
    assert {name for name in adapters() if not files_read(clean, name, *suffixes)} <= set(BINARY)


def each_file_in_turn(clean, tmp_path, *suffixes):
    """Yields new copies of the examples, each time with the next file of every format that has one more."""
    paths = {name: files_read(clean, name, *suffixes) for name in adapters()}
    for turn, chosen in enumerate(itertools.zip_longest(*paths.values())):
        files = {name: tmp_path / str(turn) / path for name, path in zip(paths, chosen, strict=True) if path}
        yield copy_examples(tmp_path / str(turn), files), files


def one_reject_each(out, files):
    rejects = table(out, "rejects")
    assert sorted(out.parent / reject["path"] for reject in rejects) == sorted(files.values())
    assert all(reject["reason"] for reject in rejects)
    return rejects


each_bad_record = pytest.mark.parametrize(
    "bad", [b'{"cut": "of', b'{"text": "\xff\xfe"}', b"[" * 5000, b"42"], ids=["cut", "utf-8", "deep", "scalar"]
)


@each_bad_record
def test_one_bad_line_is_one_reject(bad, clean, tmp_path):
    whole = content(clean)
    for logs, files in each_file_in_turn(clean, tmp_path, ".jsonl", ".csv"):
        for file in files.values():
            first, *rest = file.read_bytes().splitlines(keepends=True)
            file.write_bytes(b"".join([first.rstrip() + b"\n", bad + b"\n", *rest]))
        out = build(logs, logs.with_name("out"), **TABLES_ONLY)
        for reject in one_reject_each(out, files):
            assert (reject["line"], reject["raw"]) == (2, bad), reject["path"]
        assert content(out) == {name: whole[name] for name in files}


@each_bad_record
def test_one_bad_document_is_one_reject(bad, clean, tmp_path):
    """A document is a record, or holds records that may outlive the damage."""
    for logs, files in each_file_in_turn(clean, tmp_path, ".json", ".traj"):
        for file in files.values():
            file.write_bytes(file.read_bytes()[:-40] + bad)
        # So that something is stored even if the one document is lost.
        shutil.copytree(EXAMPLES["walltime"], logs / "something-else")
        one_reject_each(build(logs, logs.with_name("out")), files)


def test_an_unknown_record_is_counted_and_costs_nothing_else(logs, clean, tmp_path):
    files = all_files_read(logs, clean, ".jsonl")
    for file in files:
        file.write_bytes(file.read_bytes().rstrip() + b'\n{"type": "from.the_future", "payload": {}}\n')
    out = build(logs, tmp_path / "out", **TABLES_ONLY)
    assert manifest(out)["counts"]["records"] == manifest(clean)["counts"]["records"] + len(files)
    assert {file["path"]: file["records"] for file in manifest(out)["inputs"]} == {
        file["path"]: file["records"] + (tmp_path / file["path"] in files) for file in manifest(clean)["inputs"]
    }
    assert content(out) == content(clean)


def test_no_record_waits_for_the_cycle_collector(logs, tmp_path):
    """Workers collect cycles rarely, so a cycle that holds records makes memory grow with the logs."""
    gc.collect()
    gc.freeze()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        build(logs, tmp_path / "out", workers=1)
        gc.collect()
        held = [each for garbage in gc.garbage for each in gc.get_referents(garbage)]
        assert [type(each) for each in held if isinstance(each, (np.ndarray, Message, Record, Frame))] == []
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_an_empty_file_among_the_logs_changes_nothing(logs, clean, tmp_path):
    for name in adapters():
        (tmp_path / files_read(clean, name, "")[0]).with_name("empty.jsonl").touch()
    out = build(logs, tmp_path / "out", **TABLES_ONLY)
    assert content(out) == content(clean) and table(out, "rejects") == []
    assert manifest(out)["tables"] == manifest(clean)["tables"]


def spoiled(value, rng):
    if rng.random() < 0.01:
        return rng.choice([None, True, -1, 2**70, 1.5, "text", [], [None], {}, {"a": {}}])
    if isinstance(value, dict):
        return {key: spoiled(item, rng) for key, item in value.items() if rng.random() > 0.005}
    return [spoiled(item, rng) for item in value] if isinstance(value, list) and len(value) < 20 else value


def test_wrong_types_anywhere_never_end_the_build(clean, tmp_path):
    for name in adapters():
        rng, paths = random.Random(0), files_read(clean, name, ".json", ".traj", ".jsonl")
        for copy in range(12):
            folder = shutil.copytree(example(name), tmp_path / f"logs/{name}/{copy}")
            for file in (folder / path.removeprefix(f"logs/{name}/") for path in paths):
                records = file.read_bytes().strip().split(b"\n") if file.suffix == ".jsonl" else [file.read_bytes()]
                file.write_text("".join(json.dumps(spoiled(json.loads(record), rng)) + "\n" for record in records))
    out = build(tmp_path / "logs", tmp_path / "out", views=UNTOKENIZED, exports=TEXT_EXPORTS, workers=1)
    assert verify(str(out)) == []
    assert [name for name in adapters() if not any(file["stored"] for file in inputs(out, name))] == []

"""What holds for every adapter. Each one needs a small example: a folder in tests/fixtures, or one named here."""

import gc
import gzip
import io
import json
import random
import shutil
import zipfile

import msgpack
import numpy as np
import pyarrow.parquet as pq
import pytest
from support import FIXTURES, SAMPLES, TEXT_EXPORTS, build, manifest, table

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
# For logs whose tables must equal the clean ones. Views and exports are made from the tables alone.
TABLES_ONLY = {"views": ["none"], "exports": ["none"]}


@pytest.fixture(scope="module", params=adapters())
def name(request):
    return request.param


def copy_example(name, folder):
    return shutil.copytree(EXAMPLES.get(name, FIXTURES / name), folder / "logs")


@pytest.fixture
def logs(name, tmp_path):
    return copy_example(name, tmp_path)


@pytest.fixture(scope="module")
def clean(name, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    return build(copy_example(name, folder), folder / "clean")


def files_read(logs, clean, *suffixes):
    """The files in `logs` that gave records to the clean build."""
    inputs = sorted(manifest(clean)["inputs"], key=lambda file: -file["records"])
    return [logs.parent / file["path"] for file in inputs if file["path"].endswith(suffixes) and file["records"]]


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
    columns = {"messages": ("role", "content", "sampled", "tool_calls"), "timings": ("scope", "wall_seconds")}
    return {name: [[row[key] for key in keys] for row in table(out, name)] for name, keys in columns.items()}


def test_the_example_is_found_by_content_and_fully_accounted_for(name, clean):
    found = manifest(clean)
    assert {run["format"] for run in table(clean, "runs")} == {name}
    assert found["counts"]["stored"] > 0 and table(clean, "rejects") == []
    for file in found["inputs"]:
        assert file["records"] == count_records(clean.parent / file["path"], name), file["path"]
        assert file["stored"] >= 0
    assert str(clean.parent) not in json.dumps(found)
    assert verify(str(clean)) == []


def test_every_view_and_export_works(name, logs, tmp_path):
    found = manifest(build(logs, tmp_path / "out", views=UNTOKENIZED, exports=TEXT_EXPORTS))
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
    for file in files_read(logs, clean, ".json", ".traj", ".jsonl", ".csv"):
        file.write_bytes(resave(file.read_bytes()))
    out = build(logs, tmp_path / "out", **TABLES_ONLY)
    assert content(out) == content(clean) and table(out, "rejects") == []


@pytest.mark.parametrize(
    "bad", [b'{"cut": "of', b'{"text": "\xff\xfe"}', b"[" * 5000, b"42"], ids=["cut", "utf-8", "deep", "scalar"]
)
def test_one_bad_record_is_one_reject(name, bad, logs, clean, tmp_path):
    """In each file in turn. A document is a record, or holds records that may outlive the damage."""

    def rejected(file, damaged, **options):
        data = file.read_bytes()
        file.write_bytes(damaged)
        (reject,) = table(build(logs, tmp_path / "out", **options), "rejects")
        assert tmp_path / reject["path"] == file and reject["reason"]
        file.write_bytes(data)
        return reject

    by_line, documents = files_read(logs, clean, ".jsonl", ".csv"), files_read(logs, clean, ".json", ".traj")
    assert by_line or documents or name in BINARY
    for file in by_line:
        first, *rest = file.read_bytes().splitlines(keepends=True)
        reject = rejected(file, b"".join([first.rstrip() + b"\n", bad + b"\n", *rest]), **TABLES_ONLY)
        assert (reject["line"], reject["raw"]) == (2, bad) and content(tmp_path / "out") == content(clean)
    # So that something is stored even if the one document is lost.
    shutil.copytree(EXAMPLES["walltime"], logs / "something-else")
    for file in documents:
        rejected(file, file.read_bytes()[:-40] + bad)


def test_an_unknown_record_is_counted_and_costs_nothing_else(logs, clean, tmp_path):
    files = files_read(logs, clean, ".jsonl")
    for file in files:
        file.write_bytes(file.read_bytes().rstrip() + b'\n{"type": "from.the_future", "payload": {}}\n')
    out = build(logs, tmp_path / "out", **TABLES_ONLY)
    assert manifest(out)["counts"]["records"] == manifest(clean)["counts"]["records"] + len(files)
    assert content(out) == content(clean)


def test_no_record_waits_for_the_cycle_collector(logs, clean, tmp_path):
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
    (files_read(logs, clean, "")[0].parent / "empty.jsonl").touch()
    out = build(logs, tmp_path / "out", **TABLES_ONLY)
    assert content(out) == content(clean) and table(out, "rejects") == []
    assert manifest(out)["tables"] == manifest(clean)["tables"]


def test_wrong_types_anywhere_never_end_the_build(logs, clean, tmp_path):
    rng = random.Random(0)
    wrong = [None, True, -1, 2**70, 1.5, "text", [], [None], {}, {"a": {}}]

    def spoiled(value):
        if rng.random() < 0.01:
            return rng.choice(wrong)
        if isinstance(value, dict):
            return {key: spoiled(item) for key, item in value.items() if rng.random() > 0.005}
        return [spoiled(item) for item in value] if isinstance(value, list) and len(value) < 20 else value

    for copy in range(12):
        shutil.copytree(logs, tmp_path / f"spoiled/{copy}")
        for file in files_read(logs, clean, ".json", ".traj", ".jsonl"):
            records = file.read_bytes().strip().split(b"\n") if file.suffix == ".jsonl" else [file.read_bytes()]
            text = "".join(json.dumps(spoiled(json.loads(record))) + "\n" for record in records)
            (tmp_path / f"spoiled/{copy}" / file.relative_to(logs)).write_text(text)
    out = build(tmp_path / "spoiled", tmp_path / "out", views=UNTOKENIZED, exports=TEXT_EXPORTS)
    assert verify(str(out)) == []
    assert manifest(out)["counts"]["stored"] > 0

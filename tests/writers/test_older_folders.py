"""A folder that was built before some columns existed opens, verifies and exports, with nulls in their place."""

import hashlib
import json
import shutil

import pyarrow.parquet as pq
import pytest
from support import SAMPLES, build, manifest, needs_module, run_here, view

import tracemill

ADDED = {
    "tables/traces": ["stop_condition", "metrics"],
    "tables/messages": ["name", "top_logprobs"],
    "tables/ideas": ["test_score"],
    "data/sft": ["tools"],
}


def take_columns_out(out, version, added=ADDED):
    described = manifest(out) | {"version": version}
    for folder, columns in added.items():
        for path in (out / folder).glob("*.parquet"):
            pq.write_table(pq.read_table(path).drop_columns(columns), path)
            content = path.read_bytes()
            entry = described["files"][f"{folder}/{path.name}"]
            entry.update(bytes=len(content), sha256=hashlib.sha256(content).hexdigest())
    (out / "manifest.json").write_text(json.dumps(described))
    return tracemill.open(out)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return build(SAMPLES, tmp_path_factory.mktemp("samples") / "out")


@pytest.fixture
def current(samples, tmp_path):
    return tracemill.open(shutil.copytree(samples, tmp_path / "out"))


def test_an_older_folder_works(current, tmp_path):
    schemas = current.traces.collect_schema(), current.view("sft").collect_schema()
    exports = {
        name: current.export(name, tmp_path / "rows") for name in ("traces", "tokens", "trajectory", "chat", "sft")
    }
    older = take_columns_out(tmp_path / "out", "0.0.1")
    assert older.verify() == []
    assert (older.traces.collect().schema, older.view("sft").collect().schema) == schemas
    assert older.traces.collect()["stop_condition"].is_null().all()
    assert {name: older.export(name, tmp_path / "rows") for name in exports} == exports
    assert older.conversation(older.traces.collect()["trace_id"][0])


def test_an_older_folder_can_be_released(current, tmp_path):
    needs_module("kingfisher_sdk")
    take_columns_out(tmp_path / "out", "0.0.1")
    settings = "--license", "mit", "--table", "traces", "--table", "messages", "--key-file", tmp_path / "key"
    run_here("tracemill", "release", tmp_path / "out", "-o", tmp_path / "public", *settings)
    assert tracemill.open(tmp_path / "public").verify() == []


def test_a_trainer_gets_no_null_for_what_follows_from_an_older_row(tmp_path, tokenizer):
    needs_module("kingfisher_sdk")
    (template := tmp_path / "template").write_text("{% for m in messages %}{{ m.content }};{% endfor %}")
    settings = {"views": ["sft-tokens", "prompts"], "tokenizer": tokenizer, "chat_template": template}
    out = build(SAMPLES / "verifiers/train", tmp_path / "out", **settings)
    rows, answers = view(out, "sft-tokens"), [row["answer"] for row in view(out, "prompts")]
    older = take_columns_out(out, "0.0.1", {"data/sft-tokens": ["attention_mask"], "data/prompts": ["answer"]})
    older.export("verl", tmp_path / "verl.parquet")
    graded = pq.read_table(tmp_path / "verl.parquet")["reward_model"].to_pylist()
    assert [each["ground_truth"] for each in graded] == answers and all(answers)
    run_here("tracemill", "release", out, "-o", tmp_path / "public", "--license", "mit", "--key-file", tmp_path / "key")
    assert view(tmp_path / "public", "sft-tokens") == rows != []


def test_a_folder_of_this_version_must_have_every_column(current, tmp_path):
    faults = take_columns_out(tmp_path / "out", tracemill.__version__).verify()
    assert faults and all("its columns are not those of" in fault for fault in faults)

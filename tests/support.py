"""What the tests share: running the commands, building in process, reading results and making small logs."""

import hashlib
import importlib
import io
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq
import pytest

import tracemill
from tracemill import cli
from tracemill.options import EXPORTS

ROOT = Path(__file__).resolve().parent.parent
SAMPLES = ROOT / "data-samples"
FIXTURES = ROOT / "tests/fixtures"
SCRIPTS = Path(sysconfig.get_path("scripts"))
# The exports that need no tokenizer.
TEXT_EXPORTS = [name for name, export in EXPORTS.items() if export.view != "sft-tokens"]
# For a build of which only the tables are read. Views and exports are made from the tables alone.
TABLES_ONLY = {"views": ["none"], "exports": ["none"]}


def unavailable(what):
    pytest.skip(f"needs {what}")


def needs_module(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        unavailable(f"the package {name}")


def needs_program(name):
    return shutil.which(name) or unavailable(f"the program {name}")


def run(command, *arguments, status=0, **settings):
    """Run an installed command as a user would."""
    done = subprocess.run([SCRIPTS / command, *map(str, arguments)], capture_output=True, text=True, **settings)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    return done


def run_here(command, *arguments, status=0):
    """Like `run`, but in this process, which saves a second or more. For tests of what a command prints or writes."""
    arguments = [command, *map(str, arguments)]
    # The tuning is meant for a process that runs one command and ends.
    with (
        mock.patch.object(sys, "argv", arguments),
        mock.patch.dict(os.environ),
        mock.patch("tracemill.cli.console.tune_own_process"),
        mock.patch("tracemill.cli.console.signal"),
        mock.patch("tracemill.cli.console.gc"),
        redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
        pytest.raises(SystemExit) as end,
    ):
        {"build-dataset": cli.build_dataset, "tracemill": cli.tracemill}[command]()
    assert end.value.code == status, stderr.getvalue()
    return subprocess.CompletedProcess(arguments, status, stdout.buffer.getvalue().decode(), stderr.getvalue())


def build(source, out, **options):
    """Build in this process, which is ten times quicker than `run`. The warnings are in the manifest."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        tracemill.build(source, out, **options)
    return out


def manifest(out):
    return json.loads((out / "manifest.json").read_text())


def table(out, name):
    return _rows(out / "tables" / name, "*")


def view(out, name, split="*"):
    """A view's rows, with conversations decoded."""
    nested = ("prompt", "completion", "chosen", "rejected", "messages", "tools")
    return [
        {key: list(map(json.loads, value)) if key in nested and value else value for key, value in row.items()}
        for row in _rows(out / "data" / name, f"{split}-*")
    ]


def _rows(folder, pattern):
    return [row for shard in sorted(folder.glob(f"{pattern}.parquet")) for row in _read(shard).to_pylist()]


def _read(file):
    """`pq.read_table` sets up a dataset and threads, which takes longer than reading a small file."""
    with pq.ParquetFile(file) as parquet:
        return parquet.read(use_threads=False)


def jsonl(path):
    def refuse(constant):
        raise AssertionError(f"{path.name} holds {constant}, which is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_bytes().split(b"\n") if line.strip()]


def digest(out):
    files = (p for part in ("tables", "data", "exports") for p in (out / part).rglob("*") if p.is_file())
    return {str(p.relative_to(out)): hashlib.sha256(p.read_bytes()).hexdigest() for p in files}


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def node(role, content, parent=None, sampled=None, **fields):
    """A verifiers node whose token ids are the bytes of its text."""
    sampled = role == "assistant" if sampled is None else sampled
    ids = list(content.encode())
    return {
        "parent": parent,
        "message": {"role": role, "content": content, **fields.pop("message", {})},
        "sampled": sampled,
        "token_ids": ids,
        "mask": [sampled] * len(ids),
        "logprobs": [-0.5] * len(ids) if sampled else [],
        **fields,
    }


def episode(name, *turns, reward=1.0, task=None, nodes=None, **fields):
    """A verifiers episode whose turns alternate between user and assistant. `fields` go onto its trace."""
    roles = ("user", "assistant")
    nodes = nodes or [node(roles[at % 2], text, at - 1 if at else None) for at, text in enumerate(turns or ("q", "a"))]
    task = {"type": "Task", "data": {"idx": 0}, "key": task or f"task-{name}"}
    trace = {
        "id": f"trace-{name}",
        "task": task,
        "agent": {"config": {"model": "m"}, "name": "agent", "trainable": True},
        "nodes": nodes,
        "calls": [{"node": at, "model": "m"} for at, each in enumerate(nodes) if each["sampled"]],
        "rewards": {} if reward is None else {"r": {"score": reward, "weight": 1.0}},
        "ok": True,
        **fields,
    }
    return {"id": f"episode-{name}", "env": {"id": "e"}, "task": task, "ok": True, "traces": [trace]}

"""The installed commands: statuses, messages, recipes and exports."""

import json
import os
import pty
import subprocess
import sys

import polars as pl
import pytest
from support import SAMPLES, SCRIPTS, TABLES_ONLY, build, episode, manifest, run, run_here, write_jsonl

import tracemill

EXPORT_FILES = {
    "trajectory": "trajectory.jsonl",
    "walltime": "walltime_summary.csv",
    "tokens": "tokens.jsonl",
    "traces": "traces.jsonl",
    "kto": "kto.jsonl",
}


@pytest.fixture
def logs(tmp_path):
    return write_jsonl(tmp_path / "logs/traces.jsonl", [episode(n, reward=n, task="t") for n in range(3)]).parent


def test_a_reject_is_a_warning_unless_strict(logs, tmp_path):
    with (logs / "traces.jsonl").open("a") as file:
        file.write("{torn")
    refused = run("build-dataset", logs, "-o", tmp_path / "out", "--strict", status=1)
    assert "logs/traces.jsonl, line 4: not valid JSON" in refused.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["logs"]
    done = run("tracemill", "build", logs, "-o", tmp_path / "out")
    assert "warning: 1 of 4 records" in done.stderr and "3 stored, 1 rejected" in done.stderr and done.stdout == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--view", "stf"], "Did you mean 'sft'?"),
        (["--export", "rl"], "unknown export"),
        (["--format", "arbour"], "Did you mean 'arbor'?"),
        (["--workers", "0"], "--workers cannot be 0"),
        (["--split", "train=0.5"], "add up to 0.5"),
        (["--where", "rewrd > 0"], "rewrd"),
        (["--min-reward", "nan"], "finite"),
        (["--view", "sft-tokens"], "--tokenizer"),
        (["--no-such-flag"], "No such option"),
    ],
)
def test_wrong_usage_is_status_2(arguments, message, logs, tmp_path):
    assert message in run_here("build-dataset", logs, "-o", tmp_path / "out", *arguments, status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["logs"]


def test_failures_name_the_path_and_the_remedy(logs, tmp_path):
    notes = write_jsonl(tmp_path / "mine/notes.jsonl", [{"keep": True}])
    assert "nowhere: no such file" in run_here("build-dataset", "nowhere", "-o", tmp_path / "out", status=1).stderr
    assert "new or empty folder" in run_here("build-dataset", logs, "-o", notes.parent, status=1).stderr
    assert "--map" in run_here("build-dataset", notes, "-o", tmp_path / "out", status=1).stderr
    forced = run_here("build-dataset", notes, "-o", tmp_path / "out", "--format", "verifiers", status=1)
    assert "every record was rejected" in forced.stderr
    assert "not a built folder" in run_here("tracemill", "verify", logs, status=1).stderr
    assert notes.exists() and not (tmp_path / "out").exists()


def test_a_recipe_holds_the_options_and_flags_override_it(logs, tmp_path, monkeypatch):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('sources = ["logs"]\nout = "out"\nview = ["chat"]\nmin-reward = 1\n[split]\ntrain = 1\n')
    monkeypatch.chdir("/")
    run_here("build-dataset", "--config", recipe)
    assert manifest(tmp_path / "out")["views"]["chat"]["rows"] == {"train": 2}
    run_here("build-dataset", "--config", recipe, "--min-reward", 2)
    assert manifest(tmp_path / "out")["views"]["chat"]["rows"] == {"train": 1}
    recipe.write_text("min_rewrad = 1")
    assert "min_reward" in run_here("build-dataset", logs, "-o", tmp_path / "o", "--config", recipe, status=2).stderr


@pytest.fixture(scope="module")
def tables_alone(tmp_path_factory):
    return build(SAMPLES, tmp_path_factory.mktemp("without") / "out", **TABLES_ONLY)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return build(SAMPLES, tmp_path_factory.mktemp("with") / "out", exports=list(EXPORT_FILES)) / "exports"


@pytest.mark.parametrize("name", EXPORT_FILES)
def test_a_later_export_equals_the_one_made_at_build_time(name, tables_alone, exported):
    assert {path.name for path in exported.iterdir()} == set(EXPORT_FILES.values())
    assert not (tables_alone / "exports").exists()
    built = exported / EXPORT_FILES[name]
    assert run_here("tracemill", "export", tables_alone, name, "-o", "-").stdout == built.read_text()


def test_a_failed_export_leaves_the_file_alone(logs, tmp_path):
    out, file = build(logs, tmp_path / "out"), tmp_path / "new/sft.jsonl"
    run_here("tracemill", "export", out, "sft", "-o", file)
    run_here("tracemill", "export", out, "sft", "-o", file, "--split", "test", status=2)
    run_here("tracemill", "export", out, "sft", "-o", out / "manifest.json", status=2)
    assert [json.loads(line)["reward"] for line in file.open()] == [0, 1, 2] and list(file.parent.iterdir()) == [file]


def test_a_terminal_gets_a_progress_bar(logs, tmp_path):
    ours, theirs = pty.openpty()
    command = [SCRIPTS / "build-dataset", logs, "-o", tmp_path / "out"]
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        shown = b""
        while b"Wrote" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    assert b"100%" in shown


def test_the_commands_start_without_the_heavy_packages():
    code = "import sys, tracemill.cli; print({'pyarrow', 'polars', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_script_needs_no_main_guard_to_use_workers(logs, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import tracemill\nprint(tracemill.build('logs', 'out', workers=2, part_mb=0.001).manifest['kind'])"
    )
    assert subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True) == "build\n"


def test_build_and_open_give_lazy_frames(logs, tmp_path):
    with pytest.warns(UserWarning, match="ideation is empty"):
        built = tracemill.build([logs], tmp_path / "out", views=["ideation"])
    assert isinstance(built.ideas, pl.LazyFrame)
    assert tracemill.open(tmp_path / "out").traces.select(pl.col("reward").sum()).collect().item() == 3

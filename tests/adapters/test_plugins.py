"""The example of docs/adapters.md, installed as another package would install it."""

import json
import os
import re
import subprocess
import sys
import tomllib
import traceback

import pytest
from support import FIXTURES, ROOT, SCRIPTS, digest, manifest, run, run_here, table, view, write_jsonl

from tracemill import TracemillError
from tracemill.adapters import registry
from tracemill.engine.state import code_version
from tracemill.errors import UsageError
from tracemill.options.plugins import adapter_entry_points

BLOCKS = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/adapters.md").read_text(), re.DOTALL))
QUESTION = json.loads(BLOCKS["json"])


def install(site, source=BLOCKS["python"]):
    """The environment of a command that sees the package."""
    info = site / "quiz_adapter-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: quiz-adapter\nVersion: 1.0\n")
    ((group, entries),) = tomllib.loads(BLOCKS["toml"])["project"]["entry-points"].items()
    (info / "entry_points.txt").write_text(f"[{group}]\nquiz = {entries['quiz']}\n")
    (site / "quiz_adapter.py").write_text(source)
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))}


def test_the_example_reads_its_logs_among_others(tmp_path):
    rows = [QUESTION, QUESTION | {"practice": True}, QUESTION | {"reply": 5}, {"quiz": "x"}]
    log, out = write_jsonl(tmp_path / "logs/quiz.jsonl", rows), tmp_path / "out"
    run("build-dataset", log, FIXTURES / "chat/sharegpt.json", "-o", out, env=install(tmp_path / "site"))
    assert sorted(row["format"] for row in table(out, "runs")) == ["chat", "quiz"]
    (row,) = [row for row in view(out, "sft") if row["reward"] == 1]
    assert row["completion"] == [{"role": "assistant", "content": "Lima"}]
    assert [reject["line"] for reject in table(out, "rejects")] == [3, 4]
    assert manifest(out)["counts"]["skipped"] == {"a practice question": 1}


def test_worker_processes_load_it(tmp_path):
    noting = "\nimport os\nopen(os.path.join(os.environ['NOTES'], str(os.getpid())), 'w').close()\n"
    env = install(tmp_path / "site", BLOCKS["python"] + noting)
    log = write_jsonl(tmp_path / "logs/quiz.jsonl", [QUESTION | {"question": f"Q{n}?"} for n in range(200)])
    for workers in ("1", "2"):
        (notes := tmp_path / f"notes-{workers}").mkdir()
        options = "--workers", workers, "--part-mb", "0.004"
        run("build-dataset", log, "-o", tmp_path / workers, *options, env=env | {"NOTES": str(notes)})
    assert len(list(notes.iterdir())) > 1
    assert [trace["line"] for trace in table(tmp_path / "2", "traces")] == list(range(1, 201))
    assert digest(tmp_path / "1") == digest(tmp_path / "2")


@pytest.mark.parametrize(
    ("source", "cause"),
    [("import absent_module", "absent_module"), ("ADAPTER = 1", "not a tracemill.adapters.Adapter")],
)
def test_a_broken_package_is_named(tmp_path, source, cause):
    env = install(tmp_path / "site", source)
    done = run("build-dataset", FIXTURES / "chat", "-o", tmp_path / "out", env=env, status=1)
    assert "quiz_adapter:ADAPTER" in done.stderr
    assert cause in " ".join(done.stderr.split())


@pytest.fixture
def site_here(tmp_path, monkeypatch):
    """A place to install the package in, which this process and its workers see."""
    code_version()  # It is worked out once, and later tests need it without the package.
    monkeypatch.syspath_prepend(tmp_path / "site")
    forget_adapters()
    yield tmp_path / "site"
    forget_adapters()


def forget_adapters():
    sys.modules.pop("quiz_adapter", None)
    for cached in (adapter_entry_points, registry.adapters, registry._index):
        cached.cache_clear()


@pytest.mark.parametrize("workers", ["1", "2"])
@pytest.mark.parametrize(
    "typo", ["record.lien", "record.value.gte('quiz')", "Trace(rewrad=1)", "record.line()", "nothing"]
)
def test_a_bug_in_an_adapter_ends_the_build(tmp_path, site_here, monkeypatch, typo, workers):
    source = re.sub(r"( +)with record.*\n", rf"\g<0>\1    {typo}\n", BLOCKS["python"])
    log = write_jsonl(tmp_path / "quiz.jsonl", [QUESTION] * 200)
    command = "build-dataset", log, "-o", tmp_path / "out", "--workers", workers, "--part-mb", "0.004"
    install(site_here, source)
    message = r"quiz_adapter.py, line \d+.*a bug in the adapter"
    # The command prints the error that is checked below, whichever process raised it.
    if workers == "1":
        assert re.search(message, run_here(*command, status=1).stderr)
    monkeypatch.setenv("TRACEMILL_DEBUG", "1")
    with pytest.raises(TracemillError, match=message) as raised:
        run_here(*command)
    assert not isinstance(raised.value, UsageError)
    assert typo in "".join(traceback.format_exception(raised.value))


def test_debugging_shows_where_a_record_was_rejected(tmp_path):
    log = write_jsonl(tmp_path / "quiz.jsonl", [QUESTION, {"quiz": "x"}])
    shown = debugged(["build-dataset", log, "-o", tmp_path / "out"], install(tmp_path / "site"))
    assert 'quiz_adapter.py", line' in shown and "KeyError" in shown


def debugged(command, env):
    program, *arguments = command
    env = env | {"TRACEMILL_DEBUG": "1"}
    return subprocess.run([SCRIPTS / program, *arguments], env=env, capture_output=True, text=True).stderr

"""Builds on the two-node Ray cluster."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest
from builds import PART_MB, contents, rebuild, start_build, wait_until, write_log
from support import SCRIPTS, needs_module, run

import tracemill
from tracemill.storage import s3

# One at a time, since some kill the cluster's workers.
pytestmark = pytest.mark.xdist_group("ray")


@pytest.fixture
def scratch():
    """That of the cluster's workers."""
    return Path(tempfile.gettempdir())


def arguments(source, out, *more):
    return [str(word) for word in (source, "-o", out, "--part-mb", PART_MB, "--ray", os.environ["RAY_ADDRESS"], *more)]


@cache
def sender(request):
    """The process behind a request to the proxy. The namespace holds only what with-services and the tests started."""
    psutil = needs_module("psutil")
    for connection in psutil.net_connections("tcp4"):
        if connection.laddr == request.client_address and connection.pid:
            return psutil.Process(connection.pid)


def uploads_a_shard(request):
    return request.command == "PUT" and b"PAR1" in request.body


def test_s3_to_s3_with_a_killed_worker_gives_the_bytes_of_a_local_build(prefix, logs, upload, proxy, tmp_path):
    write_log(logs / "a.jsonl", 0, 160)
    source, shards, nodes, killed, readers = upload(logs), [], set(), [], set()

    def meddle(request):
        if request.command == "GET" and "/logs/" in request.path:
            readers.add(sender(request).cmdline()[0][:5])
        elif uploads_a_shard(request) and (worker := sender(request)).cmdline()[0].startswith("ray::"):
            shards.append(request.path)
            nodes.add(worker.ppid())
            if len(shards) == 20:
                killed.append(worker.pid)
                worker.kill()
                return "drop"

    proxy.meddle = meddle
    run("build-dataset", *arguments(source, f"{prefix}/out", "--export", "openai"), timeout=300)
    rebuild(logs, tmp_path / "local", exports=["openai"])
    assert contents(f"{prefix}/out") == contents(tmp_path / "local")
    assert len(killed) == 1 and len(shards) > 30
    assert len(nodes) == 2
    assert readers == {"ray::"}


def test_a_worker_that_is_killed_twice_fails_naming_the_input(prefix, logs, proxy):
    def meddle(request):
        if uploads_a_shard(request):
            sender(request).kill()
            return "drop"

    proxy.meddle = meddle
    message = run("build-dataset", *arguments(logs / "deep", prefix), status=1, timeout=300).stderr
    assert "b c+ü.jsonl: the worker died twice" in message


def test_ctrl_c_stops_the_tasks_and_the_next_run_goes_on(prefix, logs, proxy, tmp_path):
    shards = []
    proxy.meddle = lambda request: shards.append(request.path) if uploads_a_shard(request) else None
    with start_build(arguments(logs, prefix)) as build:
        wait_until(lambda: len(shards) > 14)
        build.send_signal(signal.SIGINT)
        assert build.communicate(timeout=60)[1] == "Interrupted. Run the same command to go on.\n"
    assert rebuild(logs, prefix).work["read"]["reused"] > 0
    rebuild(logs, tmp_path / "local")
    assert contents(prefix) == contents(tmp_path / "local")


def test_a_release_on_ray_gives_the_bytes_of_a_local_one(prefix, logs, tmp_path):
    needs_module("kingfisher_sdk")
    (logs / "a.jsonl").write_text((logs / "a.jsonl").read_text().replace("question 7", "ask Quillfeather"))
    flags = ["--license", "mit", "--redact", "Quillfeather", "--key-file", tmp_path / "key", "--review", tmp_path / "r"]
    for place, more in [(prefix, ["--ray", os.environ["RAY_ADDRESS"]]), (tmp_path, [])]:
        rebuild(logs, f"{place}/out")
        run("tracemill", "release", f"{place}/out", "-o", f"{place}/public", *flags, *more, timeout=300)
    assert contents(f"{prefix}/public") == contents(tmp_path / "public")
    assert s3.entries(f"{prefix}/public").keys() == {"manifest.json", *contents(tmp_path / "public")}
    assert "Qu*** (12 characters)" in (tmp_path / "r").read_text()


def test_a_shared_disk_and_relative_paths(logs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("benchmark.txt").write_text("question 7\n")
    flags = ["--decontaminate", "benchmark.txt", "--ngram", "2", "--dedup", "exact"]
    run("build-dataset", *arguments("logs", "out", *flags, "--ray", "auto"), timeout=300)
    rebuild(logs, tmp_path / "local", decontaminate=["benchmark.txt"], ngram=2, dedup="exact")
    assert contents(tmp_path / "out") == contents(tmp_path / "local")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("private/logs -o out", "cannot read {}/logs/"),
        ("logs -o private/out", "cannot use the output's work folder {}/"),
        (
            "logs -o out --tokenizer ./private/logs --chat-template private/logs/a.jsonl",
            "cannot read the chat template",
        ),
    ],
)
def test_what_the_nodes_cannot_reach_is_named_up_front(logs, tmp_path, words, message):
    """The driver has a disk that the nodes do not see."""
    (private := tmp_path / "private").mkdir()
    script = 'mount -t tmpfs tmpfs private && cp -r logs private && exec "$@"'
    command = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        script,
        "sh",
        SCRIPTS / "build-dataset",
        *words.split(),
        "--ray",
        "auto",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and done.stderr.startswith("error: the Ray node 127.0.0.1"), done.stderr
    assert message.format(private) in done.stderr
    assert sorted(os.listdir(tmp_path)) == ["logs", "private"]


@pytest.mark.parametrize(
    ("line", "message"),
    [("# Another version.", "has another version of tracemill"), ("import absent", "cannot import tracemill")],
)
def test_nodes_with_other_code_are_refused(logs, tmp_path, line, message):
    """The caller has joined the cluster itself, and gives its workers another copy of the package."""
    copy = shutil.copytree(Path(tracemill.__file__).parent, tmp_path / "theirs/tracemill")
    (copy / "__init__.py").write_text(f"{(copy / '__init__.py').read_text()}\n{line}\n")
    script = f"""
import ray, tracemill
from tracemill.errors import TracemillError
ray.init("auto", runtime_env={{"env_vars": {{"PYTHONPATH": {str(copy.parent)!r}}}}})
try:
    tracemill.build("logs", "out", ray="auto")
except TracemillError as error:
    print(error, ray.is_initialized())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert message in done.stdout and done.stdout.endswith("True\n"), done.stderr


def test_no_cluster_is_ever_started(logs, tmp_path, monkeypatch):
    def message(address):
        with pytest.raises(tracemill.errors.TracemillError) as caught:
            rebuild(logs, tmp_path / "out", ray=address)
        return str(caught.value)

    monkeypatch.setenv("RAY_ADDRESS", "local")
    for address in ("local", "auto", "", "127.0.0.1", "127.0.0.1:port", "http://127.0.0.1:6379"):
        assert "is not the address of a running cluster" in message(address)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert f"no Ray cluster answers at {address}" in message(address)
        monkeypatch.setitem(sys.modules, "ray", None)
        assert "tracemill[ray]" in message(address)
    assert os.listdir(tmp_path) == ["logs"]


HOOKS = """
import os, pathlib

def odd(conversation):
    with pathlib.Path(__file__).with_name("asked").open("a") as file:
        print(os.getppid(), file=file)
    return conversation["trace"]["line"] % 2 == 1

def shout(conversation):
    conversation["messages"][-1]["content"] += "!"
    return conversation
"""


def test_hooks_run_on_the_cluster_and_scores_stay_on_s3(prefix, logs, tmp_path):
    (tmp_path / "hooks.py").write_text(HOOKS)
    hooks = {"score": f"odd={tmp_path}/hooks.py:odd", "transform": f"{tmp_path}/hooks.py:shout", "where": "odd"}
    options = hooks | {"ray": os.environ["RAY_ADDRESS"]}
    rebuild(logs, f"{prefix}/out", **options, max_per_task=1)
    asked = (tmp_path / "asked").read_text().split()
    rebuild(logs, f"{prefix}/out", **options, token_budget="1k")
    assert (tmp_path / "asked").read_text().split() == asked and str(os.getppid()) not in asked
    rebuild(logs, tmp_path / "local", **hooks, token_budget="1k")
    assert contents(f"{prefix}/out") == contents(tmp_path / "local")


def test_a_function_reaches_the_cluster_and_a_failure_there_names_its_line(logs, tmp_path):
    def away(conversation):
        return conversation if os.getpid() != driver else None

    driver, out, ray = os.getpid(), tmp_path / "out", os.environ["RAY_ADDRESS"]
    assert rebuild(logs, out, ray=ray, transform=away).manifest["views"]["sft"]["traces_kept"] == 108
    before = contents(out)
    (tmp_path / "hooks.py").write_text("def broken(conversation):\n    return 1 / 0\n")
    for flag in (["--transform", f"{tmp_path}/hooks.py:broken"], ["--score", f"x={tmp_path}/hooks.py:broken"]):
        message = run("build-dataset", *arguments(logs, out, *flag), status=1, timeout=300).stderr
        assert "hooks.py, line 2: ZeroDivisionError" in message and ".jsonl, line" in message
    assert contents(out) == before

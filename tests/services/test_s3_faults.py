"""A dataset on S3 is the old one or the new one, wherever a build stops."""

import itertools
import json
import signal
import subprocess

import pytest
from builds import PART_MB, contents, interrupt, midway, rebuild, wait_until, write_log
from support import SCRIPTS

import tracemill
from tracemill import storage
from tracemill.engine.commit import s3_lease
from tracemill.errors import TracemillError
from tracemill.storage import s3


def is_write(request):
    """Arrow also puts empty markers for folders, whose paths end with a slash."""
    return request.command in ("PUT", "POST", "DELETE") and "/leases" not in request.path and request.path[-1] != "/"


def local_twin(source, out, **options):
    """What a prefix must hold after the same build: hashes, and the names of all its objects."""
    rebuild(source, out, **options)
    return contents(out), {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}


def test_the_server_goes_away_at_each_write_in_turn(prefix, proxy, tmp_path):
    """Builds alternate between two sources and two views, so each has files to replace, add and remove."""
    builds = []
    for count, view in [(3, "sft"), (5, "chat")]:
        source, options = write_log(tmp_path / view / "a.jsonl", 0, count), {"views": [view], "exports": ["none"]}
        builds.append((source, options, *local_twin(source, tmp_path / f"{view}-out", **options)))
    rebuild(builds[0][0], prefix, **builds[0][1])
    seen = []
    for at in itertools.count():
        old, (source, options, new, objects) = builds[at % 2][2], builds[1 - at % 2]
        writes = []

        def meddle(request, at=at, writes=writes):
            if is_write(request):
                writes.append(request.path)
                return 403 if len(writes) > at else None

        proxy.meddle = meddle
        try:
            rebuild(source, prefix, **options)
        except TracemillError as error:
            assert prefix in str(error)
        proxy.meddle = lambda request: None
        standing = contents(prefix)
        assert standing in (old, new)
        seen.append((standing == new, "pending" in json.loads(storage.read_bytes(f"{prefix}/manifest.json"))))
        rebuild(source, prefix, **options)
        assert (contents(prefix), s3.entries(prefix).keys()) == (new, objects)
        if len(writes) <= at:
            break
    assert [state for state, _ in itertools.groupby(seen)] == [(False, False), (True, True), (True, False)]


@pytest.mark.parametrize(("victim", "traces"), [("/.tracemill/journal-", 108), ("/tables/", 112)])
def test_a_killed_build_does_not_keep_the_next_waiting(prefix, logs, proxy, tmp_path, victim, traces):
    rebuild(logs, prefix)
    write_log(logs / "0.jsonl", 3000, 4)

    def meddle(request):
        if is_write(request) and victim in request.path:
            build.kill()

    proxy.meddle = meddle
    build = subprocess.Popen(
        [SCRIPTS / "build-dataset", logs, "-o", prefix, "--part-mb", str(PART_MB), "--workers", "1"]
    )
    assert build.wait(60) == -signal.SIGKILL
    proxy.meddle = lambda request: None
    assert contents(prefix)
    assert tracemill.open(prefix).traces.collect().height == traces
    rebuild(logs, prefix)
    assert (contents(prefix), s3.entries(prefix).keys()) == local_twin(logs, tmp_path / "local")


def test_a_switch_that_lost_its_files_is_built_over(prefix, logs, proxy, tmp_path):
    rebuild(logs, prefix)
    proxy.meddle = lambda request: 403 if is_write(request) and "/data/chat/" in request.path else None
    with pytest.raises(TracemillError, match="data/chat"):
        rebuild(logs, prefix, views=["chat"])
    proxy.meddle = lambda request: None
    for name in s3.entries(f"{prefix}/.tracemill"):
        s3.remove(f"{prefix}/.tracemill/{name}")
    rebuild(logs, prefix, views=["kto"])
    hashes, objects = local_twin(logs, tmp_path / "local", views=["kto"])
    assert (contents(prefix), {path for path in s3.entries(prefix) if not path.endswith(".kept")}) == (hashes, objects)


def test_an_interrupted_build_keeps_its_finished_work(prefix, logs, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        rebuild(logs, prefix, midway("views", interrupt))
    assert all(path.startswith(".tracemill/") for path in s3.entries(prefix))
    work = rebuild(logs, prefix).work
    assert (work["read"]["ran"], work["views"]["reused"]) == (0, 1)
    assert (contents(prefix), s3.entries(prefix).keys()) == local_twin(logs, tmp_path / "local")


def test_a_second_build_is_refused(prefix, logs):
    refusals = []

    def second():
        with pytest.raises(TracemillError, match="another build is writing") as caught:
            rebuild(logs, prefix)
        refusals.append(caught)
        # A third is in the moment between putting its lease and being refused.
        s3.write_bytes(f"{prefix}/{s3_lease.LEASES}/elsewhere-1-a", b"lease")

    rebuild(logs, prefix, midway("read", second))
    assert refusals and contents(prefix)


def test_the_lease_of_another_machine_runs_out(prefix, logs, monkeypatch):
    monkeypatch.setattr(s3_lease, "LIFETIME_SECONDS", 6)
    s3.write_bytes(f"{prefix}/{s3_lease.LEASES}/elsewhere-1-a", b"lease")
    refusals = []

    def builds():
        try:
            return rebuild(logs, prefix)
        except TracemillError as error:
            refusals.append(str(error))

    wait_until(builds)
    assert refusals and all("another build is writing" in refusal for refusal in refusals)
    assert s3.entries(f"{prefix}/{s3_lease.LEASES}") == {}


def test_a_build_that_lost_its_lease_does_not_commit(prefix, logs):
    def take_over():
        (lease,) = s3.entries(f"{prefix}/{s3_lease.LEASES}")
        s3.remove(f"{prefix}/{s3_lease.LEASES}/{lease}")

    with pytest.raises(TracemillError, match="another build took over"):
        rebuild(logs, prefix, midway("read", take_over))
    assert storage.stat(f"{prefix}/manifest.json") is None


@pytest.mark.parametrize("change", ["vanished", "was rewritten", "shrank"])
def test_a_source_that_changes_fails_the_build(prefix, logs, upload, change):
    log, data = f"{upload(logs)}/a.jsonl", (logs / "a.jsonl").read_bytes()

    def act():
        if change == "vanished":
            s3.remove(log)
        else:
            s3.write_bytes(log, data[:5000] if change == "shrank" else data.replace(b"question", b"QUESTION"))

    with pytest.raises(TracemillError, match=f"{log} {change} while it was being read"):
        rebuild(f"{prefix}/logs", f"{prefix}/out", midway("read", act))

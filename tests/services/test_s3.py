"""Sources, outputs and reading on S3."""

import gzip
import io
import itertools
import os
import random
import socket

import pytest
from builds import PART_MB, contents, rebuild, wait_until, write_log
from support import SAMPLES, run

import tracemill
from tracemill import storage
from tracemill.engine.commit.s3_switch import in_parallel
from tracemill.errors import TracemillError
from tracemill.storage import s3


def test_any_mix_of_local_and_s3_gives_the_same_folder(prefix, upload, tmp_path):
    source, options = upload(SAMPLES), {"part_mb": 16, "exports": ["traces", "openai"]}
    rebuild(SAMPLES, tmp_path / "local", **options)
    for sources, out in [(source, f"{prefix}/a"), (source, tmp_path / "b"), (SAMPLES, f"{prefix}/c/")]:
        rebuild(sources, out, **options)
        assert contents(str(out).rstrip("/")) == contents(tmp_path / "local")
    assert storage.read_bytes(f"{prefix}/a/manifest.json") == (tmp_path / "local/manifest.json").read_bytes()
    published = {path for path in s3.entries(f"{prefix}/a") if not path.startswith(".tracemill/")}
    assert published == {"manifest.json", *contents(tmp_path / "local")}


def test_the_commands_and_open_read_from_s3(prefix, logs, upload, tmp_path):
    out = f"{prefix}/out"
    run("build-dataset", upload(logs), "-o", out, "--part-mb", PART_MB, "--workers", 2)
    assert "is whole" in run("tracemill", "verify", out).stdout
    assert "question 7" in run("tracemill", "show", out, "trace-7").stdout
    assert run("tracemill", "list", out, "--view", "sft", "--where", "reward = 2").stdout.count("\n") == 36
    assert run("tracemill", "grep", out, "question 7$").stdout.startswith("trace-7\t")
    assert "sft: 1 row in train" in run("tracemill", "show", out, "trace-7", "--view", "sft").stdout
    rebuild(logs, tmp_path / "local", min_reward=2)
    assert "now: --min-reward" in run("tracemill", "diff", out, tmp_path / "local").stdout
    run("tracemill", "export", out, "chat", "-o", f"{prefix}/chat.jsonl")
    assert storage.read_bytes(f"{prefix}/chat.jsonl").count(b"\n") == 108
    assert tracemill.open(out).traces.select("trace_id").collect().n_unique() == 108


@pytest.mark.parametrize(
    ("tail", "traces"), [("a.jsonl", 100), ("**/b*.jsonl", 8), ("deep/", 8), ("*.gz", 4), ("", 112)]
)
def test_a_source_is_a_file_a_prefix_or_a_glob(logs, upload, tmp_path, tail, traces):
    (logs / "c.jsonl.gz").write_bytes(gzip.compress(write_log(tmp_path / "c", 2000, 4).read_bytes()))
    write_log(logs / "deeper.txt", 0, 0)
    assert rebuild(f"{upload(logs)}/{tail}", tmp_path / "out").manifest["tables"]["traces"] == traces


def test_a_listing_of_many_pages(prefix):
    paths = [f"{number % 3}/{number}" for number in range(1100)]
    in_parallel(lambda path: s3.write_bytes(f"{prefix}/{path}", b"x"), paths)
    assert sorted(path for path, _ in s3.walk(prefix, lambda *_: False)) == sorted(paths)


def test_reads_and_seeks_match_those_of_a_local_file(prefix, proxy):
    chance = random.Random(1)
    data = chance.randbytes(45 << 20)
    s3.write_bytes(f"{prefix}/file.gz", data)
    requests = []
    proxy.meddle = lambda request: requests.append(request.command)
    with storage.open_read(f"{prefix}/file.gz") as remote, io.BytesIO(data) as local:
        assert b"".join(iter(lambda: remote.read(10_000), b"")) == data
        assert requests.count("GET") <= 12
        for _ in range(40):
            where = chance.choice([(chance.randrange(len(data) + 9), 0), (-chance.randrange(400_000), os.SEEK_END)])
            count = chance.choice([0, 1, 9000, 700_000])
            assert remote.seek(*where) == local.seek(*where)
            assert (remote.read(count), remote.readline()) == (local.read(count), local.readline())


def test_rebuilds_reuse_work_and_leave_nothing_stale(prefix, logs, upload, tmp_path):
    source, out = upload(logs), f"{prefix}/logs/built"
    wait_until(lambda: all(stat.stamp for _, stat in s3.walk(source, lambda *_: False)))
    rebuild(source, out)
    assert rebuild(source, out).work == {}
    assert rebuild(source, out, views=["chat"]).work["read"]["ran"] == 0

    # The new file comes first, so every reused shard moves to another number.
    s3.write_bytes(f"{source}/0.jsonl", write_log(logs / "0.jsonl", 3000, 4).read_bytes())
    assert rebuild(source, out).work["read"]["ran"] == 1
    s3.write_bytes(f"{out}/tables/messages/part-000002.parquet", b"damaged")
    assert rebuild(source, out).work["read"]["ran"] == 1
    assert rebuild(source, out, fresh=True).work["read"]["reused"] == 0
    rebuild(logs, fresh := tmp_path / "fresh")
    assert contents(out) == contents(fresh)
    assert s3.entries(out).keys() == {str(path.relative_to(fresh)) for path in fresh.rglob("*") if path.is_file()}


def test_rows_of_deleted_logs_are_kept_and_builds_merge(prefix, logs, upload, tmp_path):
    source, out = upload(logs), f"{prefix}/out"
    rebuild(source, out)
    before = contents(out)
    s3.remove(f"{source}/a.jsonl")
    with pytest.raises(TracemillError, match=rf"{source}/a\.jsonl"):
        rebuild(source, out)
    assert contents(out) == before
    for fresh in (False, True):
        assert rebuild(source, out, missing="keep", fresh=fresh).manifest["tables"]["traces"] == 108
    rebuild(write_log(tmp_path / "more/c.jsonl", 2000, 4), tmp_path / "local")
    both = tracemill.build([out, tmp_path / "local"], f"{prefix}/both", workers=1)
    assert both.verify() == [] and both.manifest["tables"]["traces"] == 112
    assert rebuild(source, out, missing="drop").manifest["tables"]["traces"] == 8


def test_user_files_stay(prefix, logs):
    rebuild(logs, prefix)
    for path in ("notes/plan.txt", "README.md", "exports/sft.jsonl"):
        s3.write_bytes(f"{prefix}/{path}", b"mine")
    assert len(rebuild(logs, prefix, exports=["sft"]).warnings) == 2
    assert "exports/sft.jsonl" in contents(prefix)
    for path in ("notes/plan.txt", "README.md.kept", "exports/sft.jsonl.kept"):
        assert storage.read_bytes(f"{prefix}/{path}") == b"mine"


@pytest.mark.parametrize(("tail", "message"), [("", "was not built by tracemill"), ("/mine.txt", "is a file")])
def test_a_prefix_that_is_not_ours_is_refused(prefix, logs, tail, message):
    s3.write_bytes(f"{prefix}/mine.txt", b"mine")
    with pytest.raises(TracemillError, match=message):
        rebuild(logs, prefix + tail)
    assert list(s3.entries(prefix)) == ["mine.txt"]


def test_a_strict_failure_writes_nothing(prefix, logs):
    (logs / "a.jsonl").write_bytes((logs / "a.jsonl").read_bytes() + b"{broken\n")
    with pytest.raises(TracemillError, match="without --strict"):
        rebuild(logs, prefix, strict=True)
    assert s3.entries(prefix) == {}


def test_passing_errors_are_retried(prefix, logs, upload, proxy, tmp_path):
    source, faults, spoiled = upload(logs), itertools.cycle([503, "drop", 500, "cut"]), []
    numbers = itertools.count()

    def meddle(request):
        if next(numbers) % 5 == 0:
            spoiled.append(next(faults))
            return spoiled[-1]

    proxy.meddle = meddle
    rebuild(source, f"{prefix}/out")
    rebuild(logs, tmp_path / "local")
    assert contents(f"{prefix}/out") == contents(tmp_path / "local")
    assert len(spoiled) > 40


def test_a_failed_upload_publishes_nothing(prefix, proxy):
    s3.write_bytes(f"{prefix}/file", b"before")
    proxy.meddle = lambda request: 403 if "partNumber=2" in request.path else None
    with pytest.raises(TracemillError, match=f"{prefix}/file"):
        s3.write_bytes(f"{prefix}/file", bytes(25 << 20))
    assert storage.read_bytes(f"{prefix}/file") == b"before"


def test_faults_of_the_set_up_are_named(prefix, logs, tmp_path, monkeypatch):
    def message(source, out):
        with pytest.raises(TracemillError) as caught:
            rebuild(source, out)
        return str(caught.value)

    assert "s3://no-such-bucket: no such bucket" in message("s3://no-such-bucket/logs", tmp_path / "out")
    assert "s3://no-such-bucket: no such bucket" in message(logs, "s3://no-such-bucket/out")
    assert "names no bucket" in message(logs, "s3:///out")
    assert "no such file or folder" in message(f"{prefix}/missing", tmp_path / "out")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "Check the credentials" in message(logs, prefix)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", url := f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
        assert f"at {url}: NETWORK_CONNECTION" in message(prefix, tmp_path / "out")

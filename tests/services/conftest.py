"""These tests need the servers that scripts/with-services starts, and touch no others."""

import os
import tempfile
import uuid

import pytest
from builds import write_log
from s3_proxy import Proxy

from tracemill.storage import s3


@pytest.fixture
def scratch(tmp_path_factory, monkeypatch):
    """The test's own TMPDIR, since others run beside it."""
    folder = tmp_path_factory.mktemp("tmp")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture(autouse=True)
def prefix(scratch):
    """An empty place in the test bucket. No test may leave a scratch file behind, even of a killed process."""
    if not (bucket := os.environ.get("TRACEMILL_TEST_BUCKET")):
        pytest.skip("run it as: scripts/with-services pytest tests/services")
    before = set(scratch.glob("tracemill-*.tmp"))
    yield f"s3://{bucket}/{uuid.uuid4().hex}"
    assert set(scratch.glob("tracemill-*.tmp")) <= before


@pytest.fixture
def proxy(monkeypatch):
    with Proxy(os.environ["AWS_ENDPOINT_URL"]) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server
        server.shutdown()


@pytest.fixture
def logs(tmp_path):
    write_log(tmp_path / "logs/a.jsonl", 0, 100)
    write_log(tmp_path / "logs/deep/er/b c+ü.jsonl", 1000, 8)
    return tmp_path / "logs"


@pytest.fixture
def upload(prefix):
    """Copies a local folder to S3 under its own name, so that builds of the two can be compared."""

    def upload(folder):
        location = f"{prefix}/{folder.name}"
        for file in folder.rglob("*"):
            if file.is_file():
                s3.write_bytes(f"{location}/{file.relative_to(folder)}", file.read_bytes())
        return location

    return upload

"""Shards, the summary and what `verify` finds."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import build, episode, manifest, table, view, write_jsonl

from tracemill import TracemillError
from tracemill.adapters import sink as shard_writer
from tracemill.folder import parquet
from tracemill.folder.schema.tables import TABLES
from tracemill.folder.verification import verify
from tracemill.storage.blobs import sha256_of


@pytest.fixture
def out(tmp_path):
    return build(write_jsonl(tmp_path / "logs/traces.jsonl", [episode(n) for n in range(3)]), tmp_path / "out")


def test_every_table_has_a_zstd_shard(out):
    assert {path.parent.name for path in out.glob("tables/*/*.parquet")} == set(TABLES)
    assert pq.read_metadata(next(out.glob("tables/messages/*"))).row_group(0).column(0).compression == "ZSTD"


def test_shards_and_row_groups_are_bounded_by_bytes(tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "traces.jsonl", [episode(n, *["x" * 500] * 8) for n in range(40)])
    whole = build(source, tmp_path / "whole")
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 10_000)
    monkeypatch.setattr(shard_writer, "SHARD_BYTES", 400_000)
    monkeypatch.setattr(shard_writer, "_BUFFER_BYTES", 50_000)
    monkeypatch.setattr("tracemill.adapters.rl.verifiers._BATCH_BYTES", 50_000)
    small = build(source, tmp_path / "small", workers=1)
    files = [pq.ParquetFile(path) for path in small.glob("tables/messages/*")]
    groups = [file.read_row_group(n) for file in files for n in range(file.num_row_groups)]
    assert len(files) > 3 and max(group.num_rows for group in groups) < 8
    assert table(small, "messages") == table(whole, "messages") and view(small, "rl") == view(whole, "rl")
    assert verify(str(small)) == []


def rewrite(out, name, change):
    """Change a table and bring the manifest in line, so that only a check of content can tell."""
    path = next(out.glob(f"tables/{name}/*"))
    changed = change(pq.read_table(path))
    pq.write_table(changed, path)
    stated = manifest(out)
    entry = {"rows": changed.num_rows, "bytes": path.stat().st_size, "sha256": sha256_of(str(path))}
    stated["files"][str(path.relative_to(out))], stated["tables"][name] = entry, changed.num_rows
    (out / "manifest.json").write_text(json.dumps(stated))


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda out: next(out.glob("data/sft/*")).unlink(), "missing"),
        (lambda out: (out / "summary.md").write_text("x"), "checksum"),
        (lambda out: (out / "tables/runs/mine.parquet").touch(), "not in the manifest"),
        (lambda out: rewrite(out, "calls", lambda t: t.drop_columns("model")), "columns"),
        (lambda out: rewrite(out, "episodes", lambda t: pa.concat_tables([t, t])), "not unique"),
        (lambda out: rewrite(out, "episodes", lambda t: t.slice(1)), "not in episodes"),
        (lambda out: rewrite(out, "messages", lambda t: t.slice(1)), "not those of its traces"),
    ],
)
def test_verify_finds_damage(damage, fault, out):
    assert verify(str(out)) == []
    damage(out)
    assert fault in "\n".join(verify(str(out)))


def test_a_later_format_version_is_refused(out):
    (out / "manifest.json").write_text(json.dumps(manifest(out) | {"format_version": 99}))
    with pytest.raises(TracemillError, match="Upgrade"):
        verify(str(out))


def test_logged_text_stays_text(tmp_path):
    hostile = "<script>x</script> | [a](b)\n# c \x1b[2J"
    write_jsonl(tmp_path / "=logs/traces.jsonl", [episode("x") | {"run": {"id": "r", "name": hostile}}])
    (tmp_path / "=logs/walltime.csv").write_text("scope,side,wall_seconds\ngeneration,<b>|,1\n")
    out = build(tmp_path / "=logs", tmp_path / "out")
    summary = (out / "summary.md").read_text()
    assert "&lt;script&gt;x&lt;/script&gt; \\| \\[a\\](b) \\# c" in summary and not re.search("[<\x1b]", summary)
    assert (out / "exports/walltime_summary.csv").read_text().endswith(",'=logs\n")

"""The same log under two names is read once, and two logs with similar names are both read."""

import gzip
import shutil

import pytest
from support import SAMPLES, TABLES_ONLY, build, digest, manifest, table

HEADER = "scope,side,generation,index,parallel_workers,wall_seconds\n"


def compress(path, content):
    path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(content))


def test_compressed_copies_add_nothing(tmp_path):
    logs = shutil.copytree(SAMPLES, tmp_path / "logs")
    tables = ("runs", "events", "ideas", "traces", "calls", "timings", "rejects")
    before = build(logs, tmp_path / "before", **TABLES_ONLY)
    for path in [*logs.rglob("*.jsonl"), *logs.rglob("*.csv")]:
        compress(path, path.read_bytes())
    after = build(logs, tmp_path / "after", **TABLES_ONLY)
    assert [table(after, name) for name in tables] == [table(before, name) for name in tables]
    assert "a compressed copy of the file beside it" in {file["reason"] for file in manifest(after)["skipped_files"]}


@pytest.mark.parametrize(
    ("compressed", "runs", "seconds"),
    [([1], 1, [1, 2]), ([7], 2, [1, 2, 7]), ([1, 2, 3], 2, [1, 2, 1, 2, 3])],
    ids=["before the log grew", "rotated", "longer"],
)
def test_a_compressed_file_is_skipped_only_if_it_holds_nothing_else(compressed, runs, seconds, tmp_path):
    def rows(values):
        return (HEADER + "".join(f"generation,prey,0,4,1,{value}\n" for value in values)).encode()

    (tmp_path / "run").mkdir()
    (path := tmp_path / "run/walltime.csv").write_bytes(rows([1, 2]))
    compress(path, rows(compressed))
    out = build(tmp_path / "run", tmp_path / "out")
    assert (len(table(out, "runs")), [row["wall_seconds"] for row in table(out, "timings")]) == (runs, seconds)


def test_a_run_named_also_through_a_link_is_read_once(tmp_path):
    run = shutil.copytree(SAMPLES / "arbor", tmp_path / "run")
    (tmp_path / "latest").symlink_to(run)
    assert digest(build([tmp_path / "latest", run], tmp_path / "both")) == digest(build(run, tmp_path / "one"))

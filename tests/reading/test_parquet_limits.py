"""Small Parquet files whose rows are huge."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conversations import trained
from support import TABLES_ONLY, build, table

from tracemill.errors import TracemillError
from tracemill.reading import parquet_rows
from tracemill.reading.files import SourceFile

MIB = 2**20


def write(path, completions, more=None, **settings):
    columns = {"prompt": ["q"] * len(completions), "completion": completions, **({"more": more} if more else {})}
    pq.write_table(pa.table(columns), path, compression="zstd", store_schema=False, **settings)
    return path


def repeated(text, *counts):
    """Returns a list for each count, which refers to the one text that many times."""
    values = pa.DictionaryArray.from_arrays(np.zeros(sum(counts), np.int32), [text])
    return pa.ListArray.from_arrays(np.cumsum([0, *counts]).astype(np.int32), values)


@pytest.mark.parametrize(
    "columns",
    [
        lambda: (["x" * 20 * MIB], None),
        lambda: (["a"], pa.ListArray.from_arrays([0, 3 * MIB], np.zeros(3 * MIB, np.int64))),
        lambda: (["a"], repeated("x" * MIB, 5000)),
        lambda: (["a", "b"], repeated("x" * MIB, 5000, 1)),
    ],
    ids=["compressed", "run of numbers", "dictionary", "group"],
)
def test_a_huge_row_is_refused_by_name_without_being_decoded(tmp_path, monkeypatch, columns):
    path = write(tmp_path / "huge.parquet", *columns())
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", lambda *_, **__: pytest.fail("it was decoded"))
    with pytest.raises(TracemillError, match=r"huge\.parquet, line 1: .*larger than the record limit of 1 MiB"):
        build(path, tmp_path / "out", max_record_mb=1)


@pytest.mark.parametrize("group_rows", [1, 3])
def test_the_rows_beside_it_are_kept_and_a_higher_limit_reads_it(tmp_path, group_rows):
    path = write(tmp_path / "log.parquet", ["x" * 33 * MIB, "a", "b"], row_group_size=group_rows)
    out = build(path, tmp_path / "out", max_record_mb=1)
    assert trained(out) == ["a", "b"] and [reject["line"] for reject in table(out, "rejects")] == [1]
    assert len(table(build(path, out, workers=1, **TABLES_ONLY), "traces")) == 3


def test_many_rows_may_share_one_long_text(tmp_path):
    path = write(tmp_path / "log.parquet", ["a"] * 2000, repeated("x" * MIB, *[1] * 2000))
    frame, row, _ = next(parquet_rows.rows(SourceFile("log", str(path), path.stat().st_size, ""), 2 * MIB))
    assert frame.fault is None and row["completion"] == "a"


@pytest.mark.parametrize("calls_before", [0, 1], ids=["recognising", "reading"])
def test_lack_of_memory_is_not_remembered(tmp_path, monkeypatch, calls_before):
    path, real, calls = write(tmp_path / "log.parquet", ["a"]), pq.ParquetFile.iter_batches, []

    def starved(*arguments, **settings):
        calls.append(1)
        if len(calls) > calls_before:
            raise pa.ArrowMemoryError("malloc of size 64 failed")
        return real(*arguments, **settings)

    with monkeypatch.context() as patch:
        patch.setattr(pq.ParquetFile, "iter_batches", starved)
        with pytest.raises(TracemillError, match=r"log\.parquet: memory ran out"):
            build(path, tmp_path / "out")
    assert trained(build(path, tmp_path / "out")) == ["a"]

"""A built file and its edits read back as the redacted rows."""

import random

import pyarrow as pa
import pytest

from tracemill import TracemillError
from tracemill.folder.parquet import ParquetFile
from tracemill.redaction.policy import Policy
from tracemill.redaction.redactor import Redactor
from tracemill.release.rewrite import columns
from tracemill.release.rewrite.edits import EditsFile, Part
from tracemill.storage.blobs import BlobStore

SCHEMA = pa.schema(
    {"text": pa.string(), "number": pa.int64(), "calls": pa.list_(pa.struct({"id": pa.int8(), "name": pa.string()}))}
)


def built_file(store, chance, texts):
    def calls():
        return [chance.choice([None, {"id": 1, "name": chance.choice(texts)}]) for _ in range(chance.randrange(4))]

    file = ParquetFile(store, SCHEMA)
    for _ in range(3):
        rows = [{"text": chance.choice(texts), "number": n, "calls": chance.choice([None, calls()])} for n in range(40)]
        file.write(pa.Table.from_pylist(rows, SCHEMA))
    return file.finish()


def edited(store, blob):
    redactor, edits, expected = Redactor(Policy(b"k", frozenset({"email"}))), EditsFile(store), []
    for batch in columns.batches(blob):
        redacted, _ = columns.redact_batch(batch, redactor)
        edits.add(batch, redacted)
        expected += redacted.to_pylist()
    return Part(blob, edits.finish()), expected


@pytest.mark.parametrize("addresses", [0, 1, 30])
@pytest.mark.parametrize("batch_bytes", [100, 1 << 20])
def test_every_edit_returns_to_its_place(tmp_path, monkeypatch, addresses, batch_bytes):
    monkeypatch.setattr(columns, "_BATCH_BYTES", batch_bytes)
    store = BlobStore(str(tmp_path))
    texts = [None, "", "clean", "é" * 9, *(f"to ann{number}@corp.de" for number in range(addresses))]
    part, expected = edited(store, built_file(store, random.Random(addresses), texts))
    rows = pa.concat_tables(part.tables()).to_pylist()
    assert rows == expected and len(rows) == 120
    assert "@" not in repr(rows) and repr(rows).count("[EMAIL_") == part.edits.rows
    assert bool(part.edits.rows) == bool(addresses)


def test_edits_are_refused_for_a_file_that_was_replaced(tmp_path):
    store = BlobStore(str(tmp_path))
    first, second = (built_file(store, random.Random(seed), ["clean", "ann@corp.de"]) for seed in (1, 2))
    part, _ = edited(store, first)
    (tmp_path / second.sha256).replace(first.location)
    with pytest.raises(TracemillError, match="differs from the manifest"):
        part.tables()

"""One large compressed file is unpacked, and then parsed in pieces like a plain one."""

import gzip

from builds import contents, rebuild, wait_until, write_log
from support import table

from tracemill import storage


def compressed(folder):
    plain = write_log(folder / "log.jsonl", count=40)
    (packed := folder / "log.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes(), compresslevel=0))
    plain.unlink()
    return packed


def test_its_pieces_are_parsed_apart_and_no_copy_stays(tmp_path):
    log, out = compressed(tmp_path / "logs"), tmp_path / "out"
    assert rebuild(log, out, part_mb=0.01).work["read"]["ran"] > 2
    assert [(row["trace_id"], row["line"]) for row in table(out, "traces")] == [
        (f"trace-{n}", n + 1) for n in range(40)
    ]
    assert not any(file.read_bytes().startswith(b'{"id"') for file in tmp_path.rglob("*") if file.is_file())


def test_it_is_unpacked_again_only_if_a_piece_is_needed(tmp_path):
    log, out = compressed(tmp_path / "logs"), tmp_path / "out"
    wait_until(lambda: storage.stat(str(log)).stamp)
    rebuild(log, out, part_mb=0.01)
    whole = contents(out)
    assert "unpack" not in rebuild(log, out, part_mb=0.01, min_reward=1).work
    (out / "tables/messages/part-000001.parquet").unlink()
    work = rebuild(log, out, part_mb=0.01).work
    assert (work["unpack"]["ran"], work["read"]["ran"]) == (1, 1) and contents(out) == whole


def test_a_damaged_one_gives_what_lies_before_the_damage(tmp_path):
    log, out = compressed(tmp_path / "logs"), tmp_path / "out"
    log.write_bytes(log.read_bytes()[:-100])
    rebuild(log, out, part_mb=0.01)
    (reject,) = table(out, "rejects")
    assert len(table(out, "traces")) == 39 and reject["line"] == 40 and "cut off" in reject["reason"]

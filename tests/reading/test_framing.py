"""Files are cut into the same records however they are encoded, and damage costs only what it touches."""

import gzip
import random

import msgpack
import pytest

from tracemill.reading import framing
from tracemill.reading.files import SourceFile, zstd

LIMIT = 1 << 20


def source(tmp_path, data):
    (tmp_path / "log").write_bytes(data)
    return SourceFile("log", str(tmp_path / "log"), len(data), "")


ENCODINGS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip members": lambda text: gzip.compress(text[:99].encode()) + gzip.compress(text[99:].encode()),
    "zstd frames": lambda text: zstd.compress(text[:99].encode()) + zstd.compress(text[99:].encode()),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_lines_survive_every_encoding(encoding, tmp_path):
    rng = random.Random(1)
    lines = ['{"' + "".join(rng.choices("ab é束🎉\u2028\x85", k=rng.randint(0, 900))) + "\n" for _ in range(300)]
    frames = list(framing.lines(source(tmp_path, ENCODINGS[encoding]("".join(lines))), LIMIT))
    assert frames == [(number, line.encode(), None) for number, line in enumerate(lines, 1)]


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress])
def test_a_cut_off_archive_gives_its_whole_lines_and_one_fault(compress, tmp_path):
    rng = random.Random(2)
    lines = [rng.randbytes(500).hex().encode() + b"\n" for _ in range(1000)]
    packed = compress(b"".join(lines))
    *whole, last = framing.lines(source(tmp_path, packed[: len(packed) // 2]), LIMIT)
    assert len(whole) > 300 and [frame.raw for frame in whole] == lines[: len(whole)]
    assert last.line == len(whole) + 1 and "cut off" in last.fault


def test_a_line_past_the_limit_is_one_fault(tmp_path):
    first, long, last = framing.lines(source(tmp_path, b"a\n" + b"x" * 3 * LIMIT + b"\nb"), LIMIT)
    assert (first.raw, last.raw, last.line) == (b"a\n", b"b", 3)
    assert "--max-record-mb" in long.fault and len(long.raw) == framing.KEPT_OF_OVERSIZE


RECORDS = [msgpack.packb({"id": str(n), "data": bytes([n]) * 3000}) for n in range(4)]


@pytest.mark.parametrize(
    "damage",
    [
        b"\xc1junk",
        b"plain text",
        b"\x81\xa1k\xc6\xff\xff\xff\xf0",
        b"\x81\xa1k" + b"\x91" * 5000,
        msgpack.packb({"big": b"x" * 3 * LIMIT}),
    ],
    ids=["reserved byte", "text", "declares 4 GB", "deep", "oversize"],
)
def test_msgpack_goes_on_after_damage(damage, tmp_path):
    frames = list(framing.packed(source(tmp_path, b"".join([*RECORDS[:2], damage, *RECORDS[2:]])), LIMIT))
    assert [frame.raw for frame in frames if not frame.fault] == RECORDS
    assert [frame.line for frame in frames if frame.fault] == [3]


def test_msgpack_cut_anywhere_keeps_every_byte(tmp_path):
    data = b"".join(RECORDS)
    for end in random.Random(3).sample(range(1, len(data)), 40):
        frames = list(framing.packed(source(tmp_path, data[:end]), LIMIT))
        assert b"".join(frame.raw for frame in frames) == data[:end]
        assert [frame.raw for frame in frames if not frame.fault] == RECORDS[: end // len(RECORDS[0])]

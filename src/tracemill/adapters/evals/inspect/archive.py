"""Unpacks the header and the samples of an `.eval` file, which is a ZIP archive."""

import re
import shutil
import sys
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from tracemill import storage
from tracemill.adapters.records import cause_of, is_bad_data
from tracemill.adapters.sink import Sink
from tracemill.errors import BadRecord
from tracemill.model.fields import expect
from tracemill.reading.files import SourceFile
from tracemill.reading.framing import KEPT_OF_OVERSIZE, Frame, too_large
from tracemill.reading.head import Head
from tracemill.reading.token_json import Decoded, decode_frame

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAGIC = b"PK\x03\x04"
# The first is written when the run ends, the second when it starts.
HEADERS = ("header.json", "_journal/start.json")
SUMMARY = "a summary of the samples"

_ZSTANDARD = 93
# Where the first member's name begins.
_FIRST_NAME = 30
_DAMAGE = (BadZipFile, EOFError, OSError, RuntimeError, ValueError, zlib.error, zstd.ZstdError)
_SAMPLE = re.compile(r"(samples/.+_epoch_\d+)(\.json|/.+)", re.DOTALL)
_CHUNK = re.compile(r"/(messages|events|attachments)/\d+\.json")
_SUMMARY_NAME = re.compile(r"(summaries|reductions|_journal/.+)\.json")


def is_log(head: Head) -> bool:
    """Checks whether a ZIP archive is an Inspect log."""
    if head.data.startswith(HEADERS[1].encode(), _FIRST_NAME):
        return True
    if not head.file.name.endswith(".eval"):
        return False
    try:
        with _opened(head.file) as archive:
            return not set(HEADERS).isdisjoint(archive.namelist())
    except _DAMAGE:
        return False


def entries(file: SourceFile, sink: Sink) -> Iterator[tuple[str, Decoded]]:
    """Yields the headers, then the samples by id and epoch, numbered from 1. Each comes with its member's name."""
    limit = sink.record_limit
    with ExitStack() as stack:
        try:
            archive = stack.enter_context(_opened(file))
        except (BadZipFile, NotImplementedError, ValueError) as error:
            sink.record(file, 1, b"").reject(f"the ZIP archive is cut off or damaged ({error})")
            return
        # A sample that was run again is appended under its old name, and the last one counts.
        members = {info.filename: info for info in archive.infolist() if not info.is_dir()}
        samples: dict[str, dict[str, ZipInfo]] = defaultdict(dict)
        for info in archive.infolist():
            if info.is_dir():
                continue
            if members[info.filename] is not info:
                sink.record(file, 1, b"").skip("a later member of the archive replaces it")
            elif found := _SAMPLE.fullmatch(info.filename):
                samples[found[1]][found[2]] = info
            elif info.filename not in HEADERS:
                is_known = _SUMMARY_NAME.fullmatch(info.filename)
                sink.record(file, 1, b"").skip(SUMMARY if is_known else "an unknown archive member")
        for name in HEADERS:
            if name in members:
                yield name, decode_frame(_read_member(archive, members[name], 1, limit))
        for number, name in enumerate(sorted(samples, key=_natural_order), 1):
            if whole := samples[name].get(".json"):
                yield whole.filename, decode_frame(_read_member(archive, whole, number, limit))
            else:
                yield name, _join_chunks(archive, samples[name], number, limit)


def _natural_order(name: str) -> tuple[str, str]:
    """Returns a sort key under which `sample_2` comes before `sample_10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name


@contextmanager
def _opened(file: SourceFile) -> Iterator[ZipFile]:
    """Opens an archive. One that was compressed again goes through a temporary file, since ZIP needs to seek."""
    with storage.open_read(file.location) if file.plain else tempfile.TemporaryFile() as seekable:
        if not file.plain:
            with file.open() as stream:
                shutil.copyfileobj(stream, seekable)
        with ZipFile(seekable) as archive:
            yield archive


def _read_member(archive: ZipFile, info: ZipInfo, number: int, limit: int) -> Frame:
    """Returns a member's bytes, or its fault. No more is unpacked than it declares, nor than `limit` allows."""
    try:
        if info.file_size > limit:
            return Frame(number, _unpack(archive, info, KEPT_OF_OVERSIZE), too_large(limit))
        data = _unpack(archive, info, info.file_size)
    except _DAMAGE as error:
        return Frame(number, b"", f"cannot be unpacked ({error})")
    return Frame(number, data, None if zlib.crc32(data) == info.CRC else "damaged: its checksum is wrong")


def _unpack(archive: ZipFile, info: ZipInfo, size: int) -> bytes:
    """Returns at most `size` bytes of a member."""
    if info.compress_type in (ZIP_STORED, ZIP_DEFLATED):
        with archive.open(info) as member:
            return member.read(size)
    if info.compress_type != _ZSTANDARD:
        raise BadRecord(f"ZIP method {info.compress_type} is neither deflate nor Zstandard")
    # Where zipfile knows Zstandard at all, it stops after one frame and puts no bound on the output.
    packed = copy(info)
    packed.compress_type, packed.file_size = ZIP_STORED, info.compress_size
    del packed.CRC
    with archive.open(packed) as member, zstd.ZstdFile(member) as stream:
        return stream.read(size)


def _join_chunks(archive: ZipFile, members: dict[str, ZipInfo], number: int, limit: int) -> Decoded:
    """Puts a sample that is stored as a folder of chunks back into the shape of one stored whole."""
    names = [name for name in members if name in ("/sample.json", "/metadata.json") or _CHUNK.fullmatch(name)]
    if "/sample.json" not in names:
        return Frame(number, b"", "lacks sample.json"), None, 0
    shell, sample, surrogates = decode_frame(_read_member(archive, members["/sample.json"], number, limit))
    if sum(members[name].file_size for name in names) > limit:
        return shell._replace(fault=too_large(limit)), None, 0
    if shell.fault or type(sample) is not dict:
        return shell, sample, surrogates
    sequences: dict[str, list[Any]] = defaultdict(list)
    for name in sorted(set(names) - {"/sample.json"}, key=_natural_order):
        frame, value, count = decode_frame(_read_member(archive, members[name], number, limit))
        surrogates += count
        try:
            if frame.fault:
                raise BadRecord(frame.fault)
            if chunk := _CHUNK.fullmatch(name):
                sequences[chunk[1]] += expect(value, list, "a chunk")
            else:
                sample["metadata"] = value
        except Exception as error:
            if not is_bad_data(error):
                raise
            return frame._replace(fault=f"{name[1:]}: {cause_of(error)}"), None, 0
    sample["events"], sample["events_data"] = sequences["events"], {"messages": sequences["messages"]}
    sample["attachments"] = {str(at): content for at, content in enumerate(sequences["attachments"])}
    return shell, sample, surrogates

"""The beginning of a file, as adapters see it when they decide whether it is theirs."""

import re
from contextlib import suppress
from functools import cached_property
from io import BufferedReader
from typing import Any, cast

import msgpack

from tracemill.errors import BadRecord
from tracemill.reading import framing
from tracemill.reading.files import SourceFile
from tracemill.text import jsontext

HEAD_BYTES = 64 << 10
_LINES_SEARCHED = 200
_BYTES_SEARCHED = 16 << 20
_JSON_LINE = re.compile(rb'^[ \t]*\{[ \t]*"', re.MULTILINE)


class Head:
    """Every adapter is first shown one record. If none claims the file, all are asked again with more."""

    def __init__(self, file: SourceFile, limit: int) -> None:
        self.file = file
        self._limit = max(limit, _BYTES_SEARCHED)
        self.data = b""
        with suppress(BadRecord), file.open() as stream:
            # `read` would drop what came before the damage in a compressed file.
            while len(self.data) < HEAD_BYTES and (
                block := cast(BufferedReader, stream).read1(HEAD_BYTES - len(self.data))
            ):
                self.data += block
        self.records = self._read_records(1) if _JSON_LINE.search(self.data) else []
        """The JSON objects among the first lines."""

    def widen(self) -> bool:
        """Read further; false if that shows nothing new."""
        before = len(self.records)
        if before or (len(self.data) >= HEAD_BYTES and b"\0" not in self.data):
            self.records = self._read_records(_LINES_SEARCHED)
        return len(self.records) > before

    def opens_with_keys(self, *keys: str) -> bool:
        """Whether this is JSON with all these keys, at any depth, in its first 64 KiB."""
        return self.data.lstrip()[:1] in (b"{", b"[") and all(
            re.search(rb'(?<!\\)"%s"\s*:' % re.escape(key.encode()), self.data) for key in keys
        )

    @cached_property
    def packed_keys(self) -> set[Any]:
        """The keys of the first msgpack object, as far as it can be read, if it is a map."""
        keys: set[Any] = set()
        if self.data[:1] >= b"\x80":
            with suppress(ValueError, TypeError, msgpack.UnpackException), self.file.open() as stream:
                unpacker = msgpack.Unpacker(stream, read_size=HEAD_BYTES, max_buffer_size=self._limit)
                for _ in range(min(unpacker.read_map_header(), 100)):
                    keys.add(unpacker.unpack())
                    unpacker.skip()
        return keys

    def _read_records(self, count: int) -> list[dict[str, Any]]:
        records, size = [], 0
        for line, raw, fault in framing.lines(self.file, self._limit):
            if not fault and raw.lstrip().startswith(b"{"):
                with suppress(BadRecord):
                    records.append(jsontext.loads(raw))
                    size += len(raw)
            if len(records) >= count or line >= _LINES_SEARCHED or size > _BYTES_SEARCHED:
                break
        return records

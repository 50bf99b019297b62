"""Reads the beginning of a file, from which adapters decide whether the file is theirs."""

import re
from contextlib import suppress
from functools import cached_property
from io import BufferedReader
from itertools import islice
from typing import Any, cast

import msgpack

from tracemill.errors import BadRecord
from tracemill.model import jsontext
from tracemill.reading import framing, json_array, parquet_rows
from tracemill.reading.files import SourceFile
from tracemill.reading.json_array import IsRecord
from tracemill.reading.token_json import Decoded

HEAD_BYTES = 64 << 10
_LINES_SEARCHED = 200
_BYTES_SEARCHED = 16 << 20
_JSON_LINE = re.compile(rb'\n[ \t]*+\{[ \t]*+"')
# Keys are sought backwards from their colons, which are far fewer than quotes. A match takes only the colon, or else
# a value that opens with one would take its key's closing quote.
_KEY_BACKWARDS = re.compile(rb':(?=\s*+"([^"\\]{1,100}+)")')
_SAMPLE_RECORDS = 8
_SAMPLE_BYTES = 32 << 20
# An array that ends on its first line, with objects on the next, is only a bad line of JSONL.
_ARRAY = re.compile(rb"\s*\[(?![^\n]*\]\s*\n\s*\{)")
_INDENTED_OBJECT = re.compile(rb'\s*\{[ \t\r]*\n\s*"')
_SPAN_LIST = re.compile(rb'\s*\[?\s*\{\s*"(?:resourceSpans|resource_spans|batches|(data))"\s*:\s*\[')
_SPAN_KEY = re.compile(rb'"(?:span_?[iI][dD]|parentObservationId|parent_observation_id)"\s*:')

_STRING_OR_BRACKET = re.compile(rb'"((?:[^"\\]++|\\.)*+)(?:"(\s*:)?|\\?\Z)|([\[{])|([\]}])', re.DOTALL)


def container_of(first_bytes: bytes) -> str:
    """Returns how a file holds its records: `lines`, `parquet`, or `array`, as which an indented object counts."""
    if first_bytes.startswith(parquet_rows.MAGIC):
        return "parquet"
    return "array" if _ARRAY.match(first_bytes) or _INDENTED_OBJECT.match(first_bytes) else "lines"


class Head:
    """The beginning of a file. Whatever takes a search or a parse is worked out once, however many adapters ask.

    Every adapter is first shown one record. If none claims the file, all are asked again after `widen`.
    """

    def __init__(self, file: SourceFile, limit: int) -> None:
        self.file = file
        self._limit = max(limit, _BYTES_SEARCHED)
        self.data = _read_start(file)
        # Whether its first rows were wanted, and all were too large to look at.
        self.is_oversize = False
        # The first line, while it is the only record that has been read.
        self._first_line = b""
        # An export of spans may be one record of any size. Its keys tell what it is, so it is not decoded.
        self._lists_spans = _opens_list_of_spans(self.data)
        # The JSON objects among the first lines.
        self.records = self._read_records(1) if not self._lists_spans and _JSON_LINE.search(b"\n" + self.data) else []

    def widen(self) -> bool:
        """Reads more records, and tells whether there were any."""
        before = len(self.records)
        if before or (len(self.data) >= HEAD_BYTES and b"\0" not in self.data):
            self.records = self._read_records(_LINES_SEARCHED)
        return len(self.records) > before

    def opens_with_keys(self, *keys: str) -> bool:
        """Tells whether this is JSON that has all these keys, at any depth, in its first 64 KiB."""
        return self._is_json and self._early_keys.issuperset(keys)

    @property
    def keys(self) -> set[str]:
        """Returns Parquet's columns, or the JSON keys in the first 64 KiB and the outer ones of `records`."""
        return self._early_keys.union(*self.records)

    @property
    def record_keys(self) -> set[str]:
        """Returns `keys`, but only those of the first line while that is the one record in `records`."""
        return self._first_line_keys if self._first_line else self.keys

    @cached_property
    def container(self) -> str:
        """Returns `lines`, `parquet` or `array`."""
        return container_of(self.data)

    def first_objects(self, is_record: IsRecord = lambda _: False) -> list[dict[str, Any]]:
        """Returns the first few records, in any container. `is_record` finds the way back into a damaged array."""
        if self.container == "lines" or self._lists_spans:
            return self.records
        sample = self._sample
        if self.container == "array" and any(frame.fault for frame, _, _ in sample):
            sample = self._read_sample(is_record)
        return [value for _, value, _ in sample if type(value) is dict]

    @cached_property
    def packed_keys(self) -> set[Any]:
        """Returns the keys of the first msgpack object, if that is a map, as far as it can be read."""
        keys: set[Any] = set()
        if self.data[:1] >= b"\x80":
            with suppress(ValueError, TypeError, msgpack.UnpackException), self.file.open() as stream:
                unpacker = msgpack.Unpacker(stream, read_size=HEAD_BYTES, max_buffer_size=self._limit)
                for _ in range(min(unpacker.read_map_header(), 100)):
                    keys.add(unpacker.unpack())
                    unpacker.skip()
        return keys

    @cached_property
    def _is_json(self) -> bool:
        return self.data.lstrip()[:1] in (b"{", b"[")

    @cached_property
    def _early_keys(self) -> set[str]:
        if self.container == "parquet":
            return parquet_rows.columns(self.file)
        return _keys_in(self.data)

    @cached_property
    def _first_line_keys(self) -> set[str]:
        return _keys_in(self._first_line[:HEAD_BYTES]).union(*self.records)

    @cached_property
    def _sample(self) -> list[Decoded]:
        return self._read_sample(lambda _: False)

    def _read_sample(self, is_record: IsRecord) -> list[Decoded]:
        """Decodes the first few records of a JSON array or a Parquet file."""
        if self.container == "parquet":
            return self._read_parquet_sample()
        # A lone object is judged whole, so that records nested in some other format are not taken for the file's own.
        lone = self.data.lstrip().startswith(b"{")
        if lone and self.file.size > _SAMPLE_BYTES:
            return []
        return list(islice(json_array.elements(self.file, _SAMPLE_BYTES, is_record), 1 if lone else _SAMPLE_RECORDS))

    def _read_parquet_sample(self) -> list[Decoded]:
        """Decodes the first few rows that are within the size limit."""
        sample, size, oversize = [], 0, framing.too_large(self._limit)
        for row in islice(parquet_rows.rows(self.file, self._limit), _LINES_SEARCHED):
            if (row[0].fault or "").endswith(oversize):
                self.is_oversize = True
                continue
            sample.append(row)
            size += len(row[0].raw)
            if len(sample) == _SAMPLE_RECORDS or size > _SAMPLE_BYTES:
                break
        self.is_oversize &= not sample
        return sample

    def _read_records(self, count: int) -> list[dict[str, Any]]:
        """Returns up to `count` JSON objects from the first lines, and skips the lines that hold none."""
        records, size = [], 0
        for line, raw, fault in framing.lines(self.file, self._limit):
            if not fault and raw.lstrip().startswith(b"{"):
                with suppress(BadRecord):
                    records.append(jsontext.loads(raw))
                    size += len(raw)
                    self._first_line = raw if line == 1 and self.container == "lines" else b""
            if len(records) >= count or line >= _LINES_SEARCHED or size > _BYTES_SEARCHED:
                break
        return records


def _keys_in(data: bytes) -> set[str]:
    return {key[::-1].decode(errors="replace") for key in set(_KEY_BACKWARDS.findall(data[::-1]))}


def _opens_list_of_spans(data: bytes) -> bool:
    """Tells whether a file opens with an export of spans. `data` is a common key, so that list must be long too."""
    if not (found := _SPAN_LIST.match(data)) or not _SPAN_KEY.search(data):
        return False
    return not found[1] or (len(data) >= HEAD_BYTES and top_level_keys(data.lstrip(b"[ \t\r\n")) == ["data"])


def _read_start(file: SourceFile) -> bytes:
    """Returns the first `HEAD_BYTES` of a file, or as many as come before any damage."""
    data = b""
    with suppress(BadRecord), file.open() as stream:
        while len(data) < HEAD_BYTES:
            # `read` would drop what came before the damage in a compressed file.
            block = cast(BufferedReader, stream).read1(HEAD_BYTES - len(data))
            if not block:
                break
            data += block
    return data


def top_level_keys(data: bytes, until: str | None = None) -> list[str]:
    """Returns the outermost keys of a JSON object, of which `data` may be only the beginning.

    The keys are in order and end at `until`. The list is empty if the data does not open an object.
    """
    if not data.lstrip().startswith(b"{"):
        return []
    keys: list[str] = []
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(data):
        string, colon, opening, closing = token.groups()
        depth += bool(opening) - bool(closing)
        if depth == 1 and colon:
            keys.append(string.decode(errors="replace"))
        if depth == 0 or keys[-1:] == [until]:
            break
    return keys

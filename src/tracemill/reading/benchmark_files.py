"""Read the items of a benchmark from JSONL, JSON, Parquet, CSV or text. One bad record fails the build."""

import csv
import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tracemill import storage
from tracemill.errors import BadRecord, TracemillError
from tracemill.reading import framing
from tracemill.reading.files import SourceFile
from tracemill.reading.spreadsheet import decode_line
from tracemill.text.jsontext import MAX_DEPTH, TOO_DEEP, loads

# The first of these that a row has is its question.
_QUESTION_KEYS = ("question", "problem", "query", "user", "prompt", "input", "instruction", "text")
_ID_KEY = re.compile(r"(.*_)?(id|idx|uid|uuid)")
_LABEL_KEY = re.compile(r"(.*_)?(label|category|subject|topic|source|split|type|level|url|role|license|system)s?")
_ANSWER_KEY = re.compile(r"(.*_)?(answer|solution|target|output|choice|option|response|assistant)s?")
_COLUMN_NAME = re.compile(r"([^\W\d][\w./-]*( [\w./:-]+){0,2})?")
_LIMIT = 2**30

Rows = Iterator[tuple[int, Any]]


class Item(NamedTuple):
    # The line of the file; in JSON and Parquet, the row. From 1.
    line: int
    id: str | None
    question: str
    other_texts: list[str]


def read_items(location: str) -> Iterator[Item]:
    location = storage.absolute(location)
    if storage.backend(location).is_folder(location):
        raise TracemillError(f"{location} is a folder. Give --decontaminate once for each file in it.")
    if (stat := storage.stat(location)) is None:
        raise TracemillError(f"{location}: no such file. Check --decontaminate.")
    file = SourceFile(location, location, *stat)
    for line, row in _rows(file):
        try:
            yield _item(line, row)
        except BadRecord as error:
            raise _bad(file, line, error) from None


def _item(line: int, row: Any) -> Item:
    """Without a key that names it, the question is the longest text that is no id, label or answer."""
    fields = [(keys, text) for keys, text in _fields(row, ()) if not text.isspace()]

    def standing(field: tuple[tuple[str, ...], str]) -> tuple[object, ...]:
        keys, text = field
        aside = any(_ID_KEY.fullmatch(key) or _LABEL_KEY.fullmatch(key) for key in keys)
        answer = any(map(_ANSWER_KEY.fullmatch, keys))
        named = next((at for at, key in enumerate(_QUESTION_KEYS) if key in keys), len(_QUESTION_KEYS))
        return aside, answer, named, -len(text)

    question, *others = [text for _, text in sorted(fields, key=standing)] or [""]
    ids = (value for key, value in row.items() if _ID_KEY.fullmatch(_plain(key))) if type(row) is dict else ()
    return Item(line, next((str(value)[:100] for value in ids if type(value) in (str, int)), None), question, others)


def _fields(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each string with the keys that lead to it. A chat message's role counts as a key."""
    if len(keys) > MAX_DEPTH:
        raise BadRecord(TOO_DEEP)
    if type(value) is dict:
        role = (value["role"],) if type(value.get("role")) is str else ()
        for key, item in value.items():
            yield from _fields(item, (*keys, *role, _plain(key)))
    elif type(value) in (list, tuple):
        for item in value:
            yield from _fields(item, (*keys, ""))
    elif type(value) is str and value:
        yield keys, value


def _plain(key: str) -> str:
    return key.strip().lower().replace(" ", "_")


def _rows(file: SourceFile) -> Rows:
    suffix = file.name.rpartition(".")[2].lower()
    first = next(framing.lines(file, _LIMIT), framing.Frame(1, b"")).raw
    if suffix == "parquet" or first.startswith(b"PAR1\x15"):
        return _parquet_rows(file)
    if b"\0" in first or first.startswith(b"PK\x03\x04"):
        raise _bad(file, 1, "this is not text. Give a benchmark as JSONL, JSON, Parquet, CSV or text")
    if suffix in ("csv", "tsv"):
        return _csv_rows(file, "\t" if suffix == "tsv" else max(",;\t", key=decode_line(first).count))
    if suffix == "json":
        return _json_rows(file)
    if suffix in ("jsonl", "ndjson") or (suffix != "txt" and first.lstrip().startswith(b"{")):
        return _json_lines(file)
    return _text_lines(file)


def _text_lines(file: SourceFile) -> Rows:
    return ((number, line.strip()) for number, line in enumerate(_text(file), 1) if not line.isspace())


def _text(file: SourceFile) -> io.StringIO:
    return io.StringIO(decode_line(_content(file)), newline=None)


def _content(file: SourceFile) -> bytes:
    line, raw, fault = framing.document(file, _LIMIT)
    if fault:
        raise _bad(file, line + raw.count(b"\n"), fault)
    return raw


def _json_lines(file: SourceFile) -> Rows:
    for line, raw, fault in framing.lines(file, _LIMIT):
        try:
            if fault:
                raise BadRecord(fault)
            yield line, loads(raw)
        except BadRecord as error:
            raise _bad(file, line, error) from None


def _json_rows(file: SourceFile) -> Rows:
    """A list of rows, an object that holds such lists or rows by name, one row, or JSONL under another name."""
    content = _content(file)
    try:
        document = loads(content)
    except BadRecord as error:
        if "Extra data" in str(error) or content.partition(b"\n")[0].rstrip().endswith(b"}"):
            return _json_lines(file)
        raise TracemillError(f"{file.path}: {error}. Mend the benchmark.") from None
    if type(document) is dict and not document.keys() & _QUESTION_KEYS:
        nested = [
            value if type(value) is list else [value] for value in document.values() if type(value) in (list, dict)
        ]
        document = [row for rows in nested for row in rows] or list(document.values())
    return enumerate(document if type(document) is list else [document], 1)


def _csv_rows(file: SourceFile, separator: str) -> Rows:
    """The first row is a header if every cell looks like a column's name."""
    csv.field_size_limit(_LIMIT)
    quote = None if separator == "\t" and not _is_well_quoted(file) else '"'
    reader = csv.reader(_text(file), delimiter=separator, quotechar=quote, strict=True)
    header: list[str] | None = None
    line = 1
    try:
        for cells in reader:
            if not any(cells):
                pass
            elif header is None and all(_COLUMN_NAME.fullmatch(cell.strip()) for cell in cells):
                header = cells
            else:
                header = header or []
                named = [separator.join(cells)] if len(header) == 1 else cells
                row = dict(zip(header, named))
                yield line, row | {"": named} if len(row) < len(named) else row
            line = reader.line_num + 1
    except csv.Error as error:
        raise _bad(file, line, f"not valid CSV: {error}") from None


def _is_well_quoted(file: SourceFile) -> bool:
    """Tab-separated files often hold quotation marks as plain text."""
    try:
        return all(True for _ in csv.reader(_text(file), delimiter="\t", strict=True))
    except csv.Error:
        return False


def _parquet_rows(file: SourceFile) -> Rows:
    try:
        with storage.open_read(file.location) as stream:
            batches = pq.ParquetFile(stream).iter_batches(1024, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise TracemillError(f"{file.path}: not a readable Parquet file ({error}). Mend the benchmark.") from None


def _bad(file: SourceFile, line: int, cause: object) -> TracemillError:
    return TracemillError(f"{file.path}, line {line}: {cause}")

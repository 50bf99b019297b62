"""Read the items of a benchmark from JSONL, JSON, Parquet, CSV or text. One bad record fails the build."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tracemill import storage
from tracemill.errors import BadRecord, TracemillError
from tracemill.model.jsontext import MAX_DEPTH, TOO_DEEP, loads
from tracemill.reading.side_files import Rows, SideFile

# The first of these that a row has is its question.
_QUESTION_KEYS = ("question", "problem", "query", "user", "prompt", "input", "instruction", "text")
_ID_KEY = re.compile(r"(.*_)?(id|idx|uid|uuid)")
_LABEL_KEY = re.compile(r"(.*_)?(label|category|subject|topic|source|split|type|level|url|role|license|system)s?")
_ANSWER_KEY = re.compile(r"(.*_)?(answer|solution|target|output|choice|option|response|assistant)s?")
_COLUMN_NAME = re.compile(r"([^\W\d][\w./-]*( [\w./:-]+){0,2})?")


class Item(NamedTuple):
    # The line of the file; in JSON and Parquet, the row. From 1.
    line: int
    id: str | None
    question: str
    other_texts: list[str]


def read_items(location: str) -> Iterator[Item]:
    file = SideFile(location, "--decontaminate")
    for line, row in _rows(file):
        try:
            yield _item(line, row)
        except BadRecord as error:
            raise file.bad(line, error) from None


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


def _rows(file: SideFile) -> Rows:
    suffix, first = file.file.name.rpartition(".")[2].lower(), file.first_line
    if suffix == "parquet" or first.startswith(b"PAR1\x15"):
        return _parquet_rows(file)
    if b"\0" in first or first.startswith(b"PK\x03\x04"):
        raise file.bad(1, "this is not text. Give a benchmark as JSONL, JSON, Parquet, CSV or text")
    if suffix in ("csv", "tsv"):
        return _csv_rows(file, "\t" if suffix == "tsv" else max(",;\t", key=lambda mark: first.count(mark.encode())))
    if suffix == "json":
        return _json_rows(file)
    if suffix in ("jsonl", "ndjson") or (suffix != "txt" and first.lstrip().startswith(b"{")):
        return file.json_lines()
    return ((number, line.strip()) for number, line in enumerate(file.lines(), 1) if not line.isspace())


def _json_rows(file: SideFile) -> Rows:
    """A list of rows, an object that holds such lists or rows by name, one row, or JSONL under another name."""
    content = file.content()
    try:
        document = loads(content)
    except BadRecord as error:
        if "Extra data" in str(error) or content.partition("\n")[0].rstrip().endswith("}"):
            return file.json_lines()
        raise file.bad(None, error) from None
    if type(document) is dict and not document.keys() & _QUESTION_KEYS:
        nested = [
            value if type(value) is list else [value] for value in document.values() if type(value) in (list, dict)
        ]
        document = [row for rows in nested for row in rows] or list(document.values())
    return enumerate(document if type(document) is list else [document], 1)


def _csv_rows(file: SideFile, separator: str) -> Rows:
    """The first row is a header if every cell looks like a column's name."""
    quote = None if separator == "\t" and not _is_well_quoted(file) else '"'
    header: list[str] | None = None
    for line, cells in file.csv_rows(file.lines(), delimiter=separator, quotechar=quote):
        if header is None and all(_COLUMN_NAME.fullmatch(cell.strip()) for cell in cells):
            header = cells
        else:
            header = header or []
            named = [separator.join(cells)] if len(header) == 1 else cells
            row = dict(zip(header, named, strict=False))
            yield line, row | {"": named} if len(row) < len(named) else row


def _is_well_quoted(file: SideFile) -> bool:
    """Tab-separated files often hold quotation marks as plain text."""
    try:
        return all(True for _ in file.csv_rows(file.lines(), delimiter="\t"))
    except TracemillError:
        return False


def _parquet_rows(file: SideFile) -> Rows:
    try:
        with storage.open_read(file.file.location) as stream:
            batches = pq.ParquetFile(stream).iter_batches(1024, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except MemoryError:
        raise file.bad(None, "memory ran out while it was read") from None
    except (pa.ArrowException, OSError, ValueError) as error:
        raise file.bad(None, f"not a readable Parquet file ({error})") from None

"""Files that an option names, such as scores and benchmarks. Unlike in logs, one bad record fails the build."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tracemill import storage
from tracemill.errors import BadRecord, TracemillError
from tracemill.model.jsontext import LFS_OPENING, LFS_POINTER, MAX_DEPTH, TOO_DEEP, finite, loads
from tracemill.reading import framing
from tracemill.reading.files import NotUtf8, SourceFile, decode
from tracemill.reading.spreadsheet import Layout, find_layout, parse_number

_LIMIT = 2**30

# Each row with its line.
Rows = Iterator[tuple[int, Any]]


class SideFile:
    def __init__(self, location: str, flag: str) -> None:
        location, self._flag = storage.absolute(location), flag
        if storage.backend(location).is_folder(location):
            raise TracemillError(f"{location} is a folder. Give {flag} once for each file in it.")
        if (stat := storage.stat(location)) is None:
            raise TracemillError(f"{location}: no such file. Check {flag}.")
        self.file = SourceFile(location, location, *stat)
        self.first_line = next(framing.lines(self.file, _LIMIT), framing.Frame(1, b"")).raw
        if self.first_line.startswith(LFS_OPENING.encode()):
            raise TracemillError(f"{location} is {LFS_POINTER}.")

    def bad(self, line: int | None, cause: object) -> TracemillError:
        place = self.file.path + (f", line {line}" if line else "")
        if isinstance(cause, NotUtf8):
            return TracemillError(f"{place}: {cause}, and give it to {self._flag} again.")
        return TracemillError(f"{place}: {cause}. Mend the file given to {self._flag}.")

    def content(self) -> str:
        line, raw, fault = framing.document(self.file, _LIMIT)
        if fault:
            raise self.bad(line + raw.count(b"\n"), fault)
        try:
            return decode(raw)
        except NotUtf8 as error:
            raise self.bad(error.line, error) from None

    def lines(self) -> list[str]:
        """Each with its line end, which is always a line feed."""
        return io.StringIO(self.content(), newline=None).readlines()

    def json_lines(self) -> Rows:
        for line, raw, fault in framing.lines(self.file, _LIMIT):
            try:
                if fault:
                    raise BadRecord(fault)
                yield line, loads(decode(raw))
            except BadRecord as error:
                raise self.bad(line, error) from None

    def csv_rows(self, lines: Iterable[str], first: int = 1, **dialect: Any) -> Rows:
        """The rows that hold anything. A quoted cell may run over several lines."""
        csv.field_size_limit(_LIMIT)
        reader, line = csv.reader(lines, strict=True, **dialect), first
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, cells
                line = first + reader.line_num
        except csv.Error as error:
            raise self.bad(line, f"a cell is wrongly quoted, so this is not valid CSV ({error})") from None


_ID_COLUMNS = ("trace_id", "episode_id", "id", "logged_id")
_SCORE_COLUMNS = ("reward", "score")
_NEEDED = "`trace_id`, `episode_id` or `id`, and `reward` or `score`"
_NO_SCORE = ("", "null", "none", "nan", "na", "n/a", "#n/a")
_VERDICTS = {"true": 1.0, "false": 0.0}


def read_score_file(location: str) -> dict[tuple[str, str | None], float]:
    """Each score, by its id and by the log file that the row names, if any. One bad row fails the build."""
    file = SideFile(location, "--rewards")
    scores: dict[tuple[str, str | None], float] = {}
    for line, row in file.json_lines() if file.first_line.lstrip().startswith(b"{") else _score_rows(file):
        try:
            key, reward = _key(row), _reward(row)
        except BadRecord as error:
            raise file.bad(line, error) from None
        if reward is not None and scores.setdefault(key, reward) != reward:
            raise file.bad(line, f"{key[0]!r:.80} already has another reward")
    if not scores:
        raise file.bad(None, "it holds no score")
    return scores


def _key(row: Any) -> tuple[str, str | None]:
    if type(row) is not dict:
        raise BadRecord("not a JSON object")
    column = next((name for name in _ID_COLUMNS if row.get(name) not in (None, "")), None)
    if column is None or row.keys().isdisjoint(_SCORE_COLUMNS):
        raise BadRecord(f"a row needs {_NEEDED}")
    if type(row[column]) not in (str, int):
        raise BadRecord(f"`{column}` must be text or a whole number, not {row[column]!r:.40}")
    path = row.get("path") if column in ("id", "logged_id") else None
    return str(row[column]), str(path) if path else None


def _reward(row: dict[str, Any]) -> float | None:
    filled = (row[name] for name in _SCORE_COLUMNS if str(row.get(name)).strip().lower() not in _NO_SCORE)
    if (logged := next(filled, None)) is None:
        return None
    reward = _VERDICTS.get(str(logged).strip().lower(), finite(logged))
    if reward is None:
        raise BadRecord(f"the reward {logged!r:.40} is not a finite number written as in 1234.5")
    return reward


def _score_rows(file: SideFile) -> Rows:
    lines = (text.rstrip(" \n") + "\n" for text in file.lines())
    for number, text in enumerate(lines, 1):
        headers = (find_layout(text, {key, score}) for key in _ID_COLUMNS for score in _SCORE_COLUMNS)
        if layout := next(filter(None, headers), None):
            return _cells(
                file, layout, file.csv_rows(lines, number + 1, delimiter=layout.separator, skipinitialspace=True)
            )
    raise file.bad(1, f"it is neither JSONL nor CSV with a header that names {_NEEDED}")


def _cells(file: SideFile, layout: Layout, rows: Rows) -> Rows:
    for line, cells in rows:
        if any(map(str.strip, cells[len(layout.columns) :])):
            raise file.bad(line, f"the row has {len(cells)} cells, but the header has {len(layout.columns)}")
        row: dict[str, Any] = dict.fromkeys(layout.columns, "")
        row.update(zip(layout.columns, map(str.strip, cells), strict=False))
        for name in row.keys() & _SCORE_COLUMNS:
            number = parse_number(row[name], layout)
            row[name] = row[name] if number is None else number
        yield line, row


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

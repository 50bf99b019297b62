"""Reads the files that options name, such as scores and benchmarks. Unlike in logs, one bad record fails the build."""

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

_MOST_BYTES = 2**30

# Each row with its line.
Rows = Iterator[tuple[int, Any]]

_ID_COLUMNS = ("trace_id", "episode_id", "id", "logged_id")
_SCORE_COLUMNS = ("reward", "score")
_NEEDED_COLUMNS = "`trace_id`, `episode_id` or `id`, and `reward` or `score`"
_NO_SCORE = ("", "null", "none", "nan", "na", "n/a", "#n/a")
_VERDICTS = {"true": 1.0, "false": 0.0}

# The first of these that a row has is its question.
_QUESTION_KEYS = ("question", "problem", "query", "user", "prompt", "input", "instruction", "text")
_ID_KEY = re.compile(r"(.*_)?(id|idx|uid|uuid)")
_LABEL_KEY = re.compile(r"(.*_)?(label|category|subject|topic|source|split|type|level|url|role|license|system)s?")
_ANSWER_KEY = re.compile(r"(.*_)?(answer|solution|target|output|choice|option|response|assistant)s?")
_COLUMN_NAME = re.compile(r"([^\W\d][\w./-]*( [\w./:-]+){0,2})?")


class SideFile:
    """A file that was given to `flag`. Its errors name the file, the line and the flag."""

    def __init__(self, location: str, flag: str) -> None:
        location, self._flag = storage.absolute(location), flag
        if storage.backend(location).is_folder(location):
            raise TracemillError(f"{location} is a folder. Give {flag} once for each file in it.")
        if (stat := storage.stat(location)) is None:
            raise TracemillError(f"{location}: no such file. Check {flag}.")
        self.file = SourceFile(location, location, *stat)
        self.first_line = next(framing.lines(self.file, _MOST_BYTES), framing.Frame(1, b"")).raw
        if self.first_line.startswith(LFS_OPENING.encode()):
            raise TracemillError(f"{location} is {LFS_POINTER}.")

    def bad(self, line: int | None, cause: object) -> TracemillError:
        """Returns the error for a fault in the file."""
        place = self.file.path + (f", line {line}" if line else "")
        if isinstance(cause, NotUtf8):
            return TracemillError(f"{place}: {cause}, and give it to {self._flag} again.")
        return TracemillError(f"{place}: {cause}. Mend the file given to {self._flag}.")

    def content(self) -> str:
        """Returns the whole text."""
        line, raw, fault = framing.document(self.file, _MOST_BYTES)
        if fault:
            raise self.bad(line + raw.count(b"\n"), fault)
        try:
            return decode(raw)
        except NotUtf8 as error:
            raise self.bad(error.line, error) from None

    def lines(self) -> list[str]:
        """Returns the lines, each with its line end, which is always a line feed."""
        return io.StringIO(self.content(), newline=None).readlines()

    def json_lines(self) -> Rows:
        """Yields the value on each line that is not blank."""
        for line, raw, fault in framing.lines(self.file, _MOST_BYTES):
            try:
                if fault:
                    raise BadRecord(fault)
                yield line, loads(decode(raw))
            except BadRecord as error:
                raise self.bad(line, error) from None

    def csv_rows(self, lines: Iterable[str], first: int = 1, **dialect: Any) -> Rows:
        """Yields the rows that hold anything. A quoted cell may run over several lines."""
        csv.field_size_limit(_MOST_BYTES)
        reader, line = csv.reader(lines, strict=True, **dialect), first
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, cells
                line = first + reader.line_num
        except csv.Error as error:
            raise self.bad(line, f"a cell is wrongly quoted, so this is not valid CSV ({error})") from None


def read_score_file(location: str) -> dict[tuple[str, str | None], float]:
    """Reads the CSV or JSONL of `--rewards`. Returns each score by its id and by the log that its row names."""
    file = SideFile(location, "--rewards")
    scores: dict[tuple[str, str | None], float] = {}
    rows = file.json_lines() if file.first_line.lstrip().startswith(b"{") else _score_csv_rows(file)
    for line, row in rows:
        try:
            key, reward = _score_key(row), _score_value(row)
        except BadRecord as error:
            raise file.bad(line, error) from None
        if reward is not None and scores.setdefault(key, reward) != reward:
            raise file.bad(line, f"{key[0]!r:.80} already has another reward")
    if not scores:
        raise file.bad(None, "it holds no score")
    return scores


def _score_key(row: Any) -> tuple[str, str | None]:
    """Returns a row's id, and its `path` if the id is a logged one, which may not be unique."""
    if type(row) is not dict:
        raise BadRecord("not a JSON object")
    column = next((name for name in _ID_COLUMNS if row.get(name) not in (None, "")), None)
    if column is None or row.keys().isdisjoint(_SCORE_COLUMNS):
        raise BadRecord(f"a row needs {_NEEDED_COLUMNS}")
    if type(row[column]) not in (str, int):
        raise BadRecord(f"`{column}` must be text or a whole number, not {row[column]!r:.40}")
    path = row.get("path") if column in ("id", "logged_id") else None
    return str(row[column]), str(path) if path else None


def _score_value(row: dict[str, Any]) -> float | None:
    """Returns a row's score, or None if its cell is empty. True and false count as 1 and 0."""
    filled = (row[name] for name in _SCORE_COLUMNS if str(row.get(name)).strip().lower() not in _NO_SCORE)
    if (logged := next(filled, None)) is None:
        return None
    reward = _VERDICTS.get(str(logged).strip().lower(), finite(logged))
    if reward is None:
        raise BadRecord(f"the reward {logged!r:.40} is not a finite number written as in 1234.5")
    return reward


def _score_csv_rows(file: SideFile) -> Rows:
    """Finds the header, below any title lines, and returns the rows under it."""
    lines = (text.rstrip(" \n") + "\n" for text in file.lines())
    for number, text in enumerate(lines, 1):
        headers = (find_layout(text, {key, score}) for key in _ID_COLUMNS for score in _SCORE_COLUMNS)
        if layout := next(filter(None, headers), None):
            rows = file.csv_rows(lines, number + 1, delimiter=layout.separator, skipinitialspace=True)
            return _score_cells(file, layout, rows)
    raise file.bad(1, f"it is neither JSONL nor CSV with a header that names {_NEEDED_COLUMNS}")


def _score_cells(file: SideFile, layout: Layout, rows: Rows) -> Rows:
    """Yields each row by column, with its score as a number where it reads as one."""
    for line, cells in rows:
        if any(map(str.strip, cells[len(layout.columns) :])):
            raise file.bad(line, f"the row has {len(cells)} cells, but the header has {len(layout.columns)}")
        row: dict[str, Any] = dict.fromkeys(layout.columns, "")
        row.update(zip(layout.columns, map(str.strip, cells), strict=False))
        for name in row.keys() & _SCORE_COLUMNS:
            number = parse_number(row[name], layout)
            row[name] = row[name] if number is None else number
        yield line, row


class Item(NamedTuple):
    """One question of a benchmark."""

    # The line of the file; in JSON and Parquet, the row. From 1.
    line: int
    id: str | None
    question: str
    other_texts: list[str]


def read_items(location: str) -> Iterator[Item]:
    """Yields the items of a benchmark for `--decontaminate`, from JSONL, JSON, Parquet, CSV or text."""
    file = SideFile(location, "--decontaminate")
    for line, row in _benchmark_rows(file):
        try:
            yield _benchmark_item(line, row)
        except BadRecord as error:
            raise file.bad(line, error) from None


def _benchmark_item(line: int, row: Any) -> Item:
    """Makes an item of a row. If no key names the question, it is the longest text but for ids, labels and answers."""
    fields = [(keys, text) for keys, text in _texts_in(row, ()) if not text.isspace()]

    def rank(field: tuple[tuple[str, ...], str]) -> tuple[object, ...]:
        keys, text = field
        aside = any(_ID_KEY.fullmatch(key) or _LABEL_KEY.fullmatch(key) for key in keys)
        answer = any(map(_ANSWER_KEY.fullmatch, keys))
        named = next((at for at, key in enumerate(_QUESTION_KEYS) if key in keys), len(_QUESTION_KEYS))
        return aside, answer, named, -len(text)

    question, *others = [text for _, text in sorted(fields, key=rank)] or [""]
    ids = (value for key, value in row.items() if _ID_KEY.fullmatch(_normal_key(key))) if type(row) is dict else ()
    item_id = next((str(value)[:100] for value in ids if type(value) in (str, int)), None)
    return Item(line, item_id, question, others)


def _texts_in(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yields each string in a value, with the keys that lead to it. A chat message's role counts as a key."""
    if len(keys) > MAX_DEPTH:
        raise BadRecord(TOO_DEEP)
    if type(value) is dict:
        role = (value["role"],) if type(value.get("role")) is str else ()
        for key, item in value.items():
            yield from _texts_in(item, (*keys, *role, _normal_key(key)))
    elif type(value) in (list, tuple):
        for item in value:
            yield from _texts_in(item, (*keys, ""))
    elif type(value) is str and value:
        yield keys, value


def _normal_key(key: str) -> str:
    return key.strip().lower().replace(" ", "_")


def _benchmark_rows(file: SideFile) -> Rows:
    """Returns a benchmark's rows, choosing the reader by the file's suffix and its first line."""
    suffix, first = file.file.name.rpartition(".")[2].lower(), file.first_line
    if suffix == "parquet" or first.startswith(b"PAR1\x15"):
        return _benchmark_parquet_rows(file)
    if b"\0" in first or first.startswith(b"PK\x03\x04"):
        raise file.bad(1, "this is not text. Give a benchmark as JSONL, JSON, Parquet, CSV or text")
    if suffix in ("csv", "tsv"):
        commonest = max(",;\t", key=lambda mark: first.count(mark.encode()))
        return _benchmark_csv_rows(file, "\t" if suffix == "tsv" else commonest)
    if suffix == "json":
        return _benchmark_json_rows(file)
    if suffix in ("jsonl", "ndjson") or (suffix != "txt" and first.lstrip().startswith(b"{")):
        return file.json_lines()
    return ((number, line.strip()) for number, line in enumerate(file.lines(), 1) if not line.isspace())


def _benchmark_json_rows(file: SideFile) -> Rows:
    """Reads a list of rows, an object of such lists or of named rows, one row, or JSONL under another name."""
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


def _benchmark_csv_rows(file: SideFile, separator: str) -> Rows:
    """Yields the rows of a CSV file. The first is a header if every cell looks like a column's name."""
    quote = None if separator == "\t" and not _is_well_quoted(file) else '"'
    header: list[str] | None = None
    for line, cells in file.csv_rows(file.lines(), delimiter=separator, quotechar=quote):
        if header is None and all(_COLUMN_NAME.fullmatch(cell.strip()) for cell in cells):
            header = cells
        else:
            header = header or []
            named = [separator.join(cells)] if len(header) == 1 else cells
            row = dict(zip(header, named, strict=False))
            # Cells that have no column's name must still be searched.
            yield line, (row | {"": named} if len(row) < len(named) else row)


def _is_well_quoted(file: SideFile) -> bool:
    """Tells whether a tab-separated file parses with quoting. Many hold quotation marks as plain text."""
    try:
        return all(True for _ in file.csv_rows(file.lines(), delimiter="\t"))
    except TracemillError:
        return False


def _benchmark_parquet_rows(file: SideFile) -> Rows:
    try:
        with storage.open_read(file.file.location) as stream:
            batches = pq.ParquetFile(stream).iter_batches(1024, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except MemoryError:
        raise file.bad(None, "memory ran out while it was read") from None
    except (pa.ArrowException, OSError, ValueError) as error:
        raise file.bad(None, f"not a readable Parquet file ({error})") from None

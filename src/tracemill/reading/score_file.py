"""The file of `--rewards`: scores by id, as CSV or JSONL."""

import csv
from collections.abc import Iterator
from typing import Any

from tracemill import storage
from tracemill.errors import BadRecord, TracemillError
from tracemill.reading import framing
from tracemill.reading.files import SourceFile
from tracemill.reading.spreadsheet import Layout, decode_line, find_layout, parse_number, spreadsheet_lines
from tracemill.text.jsontext import finite, loads

_ID_COLUMNS = ("trace_id", "episode_id", "id", "logged_id")
_SCORE_COLUMNS = ("reward", "score")
_NEEDED = "`trace_id`, `episode_id` or `id`, and `reward` or `score`"
_NO_SCORE = ("", "null", "none", "nan", "na", "n/a", "#n/a")
_VERDICTS = {"true": 1.0, "false": 0.0}
_LINE_LIMIT = 16 << 20


def read_score_file(location: str) -> dict[tuple[str, str | None], float]:
    """Each score, by its id and by the log file that the row names, if any. One bad row fails the build."""
    location = storage.absolute(location)
    if (stat := storage.stat(location)) is None:
        raise TracemillError(f"{location}: no such file. Check --rewards.")
    file = SourceFile(location, location, *stat)
    first = next(framing.lines(file, _LINE_LIMIT), None)
    scores: dict[tuple[str, str | None], float] = {}
    for line, row in _json_rows(file) if first and first.raw.lstrip().startswith(b"{") else _csv_rows(file):
        try:
            key, reward = _key(row), _reward(row)
        except BadRecord as error:
            raise _bad(file, line, error) from None
        if reward is not None and scores.setdefault(key, reward) != reward:
            raise _bad(file, line, f"{key[0]!r:.80} already has another reward")
    return scores


def _key(row: dict[str, Any]) -> tuple[str, str | None]:
    column = next((name for name in _ID_COLUMNS if row.get(name) not in (None, "")), None)
    if column is None or row.keys().isdisjoint(_SCORE_COLUMNS):
        raise BadRecord(f"a row needs {_NEEDED}")
    if type(row[column]) not in (str, int):
        raise BadRecord(f"`{column}` must be text or a whole number, not {row[column]!r:.40}")
    path = row.get("path") if column in ("id", "logged_id") else None
    return str(row[column]), str(path) if path else None


def _reward(row: dict[str, Any]) -> float | None:
    logged = next(row[name] for name in _SCORE_COLUMNS if name in row)
    word = str(logged).strip().lower()
    if word in _NO_SCORE:
        return None
    reward = _VERDICTS.get(word, finite(logged))
    if reward is None:
        raise BadRecord(f"the reward {logged!r:.40} is not a finite number written as in 1234.5")
    return reward


def _bad(file: SourceFile, line: int, cause: object) -> TracemillError:
    return TracemillError(f"{file.path}, line {line}: {cause}. Mend the file given to --rewards.")


def _json_rows(file: SourceFile) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, raw, fault in framing.lines(file, _LINE_LIMIT):
        try:
            row = None if fault else loads(raw)
        except BadRecord as error:
            raise _bad(file, line, error) from None
        if type(row) is not dict:
            raise _bad(file, line, fault or "not a JSON object")
        yield line, row


def _csv_rows(file: SourceFile) -> Iterator[tuple[int, dict[str, Any]]]:
    lines = _text_lines(file)
    for _, text in lines:
        headers = (find_layout(text, {key, score}) for key in _ID_COLUMNS for score in _SCORE_COLUMNS)
        if layout := next(filter(None, headers), None):
            yield from _rows_below(file, layout, lines)
            return
    raise _bad(file, 1, f"it is neither JSONL nor CSV with a header that names {_NEEDED}")


def _rows_below(
    file: SourceFile, layout: Layout, lines: Iterator[tuple[int, str]]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """A quoted cell, such as a grader's explanation, may run over several lines."""
    numbers: list[int] = []

    def texts() -> Iterator[str]:
        for number, text in lines:
            numbers.append(number)
            yield f"{text}\n"

    csv.field_size_limit(max(csv.field_size_limit(), _LINE_LIMIT))
    try:
        for cells in csv.reader(texts(), delimiter=layout.separator, skipinitialspace=True, strict=True):
            line, cells = numbers[0], [cell.strip() for cell in cells]
            numbers.clear()
            if any(cells[len(layout.columns) :]):
                raise _bad(file, line, f"the row has {len(cells)} cells, but the header has {len(layout.columns)}")
            row: dict[str, Any] = dict.fromkeys(layout.columns, "") | dict(zip(layout.columns, cells))
            for name in row.keys() & _SCORE_COLUMNS:
                number = parse_number(row[name], layout)
                row[name] = row[name] if number is None else number
            if any(cells):
                yield line, row
    except csv.Error as error:
        raise _bad(file, numbers[0], f"a cell is wrongly quoted ({error})") from None


def _text_lines(file: SourceFile) -> Iterator[tuple[int, str]]:
    for line, raw, fault in spreadsheet_lines(file, _LINE_LIMIT):
        if fault:
            raise _bad(file, line, fault)
        yield line, decode_line(raw).rstrip(" ")

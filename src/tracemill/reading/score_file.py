"""The file of `--rewards`: scores by id, as CSV or JSONL."""

from typing import Any

from tracemill.errors import BadRecord
from tracemill.model.jsontext import finite
from tracemill.reading.side_files import Rows, SideFile
from tracemill.reading.spreadsheet import Layout, find_layout, parse_number

_ID_COLUMNS = ("trace_id", "episode_id", "id", "logged_id")
_SCORE_COLUMNS = ("reward", "score")
_NEEDED = "`trace_id`, `episode_id` or `id`, and `reward` or `score`"
_NO_SCORE = ("", "null", "none", "nan", "na", "n/a", "#n/a")
_VERDICTS = {"true": 1.0, "false": 0.0}


def read_score_file(location: str) -> dict[tuple[str, str | None], float]:
    """Each score, by its id and by the log file that the row names, if any. One bad row fails the build."""
    file = SideFile(location, "--rewards")
    scores: dict[tuple[str, str | None], float] = {}
    for line, row in file.json_lines() if file.first_line.lstrip().startswith(b"{") else _csv_rows(file):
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


def _csv_rows(file: SideFile) -> Rows:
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

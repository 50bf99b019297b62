"""`--rewards FILE` and `--reward NAME`: scores that take the place of a trace's own reward."""

import csv
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import polars as pl
from polars import col

from tracemill import storage
from tracemill.errors import BadRecord, TracemillError
from tracemill.reading import framing
from tracemill.reading.files import SourceFile
from tracemill.reading.jsontext import finite, loads
from tracemill.reading.spreadsheet import Layout, decode_line, find_layout, parse_number, spreadsheet_lines
from tracemill.shards import Shard
from tracemill.transforms.frames import gather, shard_frame

OUTSIDE = "outside"
_ID_COLUMNS = ("trace_id", "episode_id", "id")
_SCORE_COLUMNS = ("reward", "score")
_LINE_LIMIT = 16 << 20


class Joined(NamedTuple):
    # `shard`, `row`, `name` and `reward`.
    rewards: pl.DataFrame
    unmatched: list[str]


def read_scores(location: str) -> pl.DataFrame:
    """The `id` and `reward` of each row of a CSV or JSONL file. One bad row fails the build."""
    location = storage.absolute(location)
    if (stat := storage.stat(location)) is None:
        raise TracemillError(f"{location}: no such file. Check --rewards.")
    file = SourceFile(location, location, *stat)
    first = next(framing.lines(file, _LINE_LIMIT), None)
    scores: dict[str, float | None] = {}
    rows = _json_rows(file) if first and first.raw.lstrip().startswith(b"{") else _csv_rows(file)
    for line, row in rows:
        key = next((str(row[name]) for name in _ID_COLUMNS if row.get(name) not in (None, "")), None)
        logged = next((row[name] for name in _SCORE_COLUMNS if name in row), ...)
        reward = float(logged) if isinstance(logged, bool) else finite(logged)
        if key is None or logged is ...:
            raise _bad(file, line, "a row needs `trace_id`, `episode_id` or `id`, and `reward` or `score`")
        if reward is None and logged not in (None, ""):
            raise _bad(file, line, f"the reward {logged!r:.40} is not a finite number written as in 1234.5")
        if scores.setdefault(key, reward) != reward:
            raise _bad(file, line, f"{key!r:.80} already has another reward")
    frame = pl.DataFrame({"id": list(scores), "reward": list(scores.values())}, {"id": pl.String, "reward": pl.Float64})
    return frame.drop_nulls()


def join_scores(shards: Mapping[int, Shard], scores: pl.DataFrame) -> Joined:
    """A trace's own id wins over its episode's."""
    traces = gather(shards, "traces", ["trace_id", "episode_id"])
    matches = pl.concat(
        traces.join(scores, left_on=key, right_on="id", validate="m:1").select("shard", "row", "reward", id=key)
        for key in ("trace_id", "episode_id")
    )
    rewards = matches.unique(["shard", "row"], keep="first").select(
        "shard", "row", name=pl.lit(OUTSIDE), reward="reward"
    )
    return Joined(rewards, scores.join(matches, on="id", how="anti", maintain_order="left")["id"].to_list())


def pick_named(shards: Mapping[int, Shard], name: str) -> pl.DataFrame:
    """In each run that has a score of this name, every trace takes it, and has no reward where it lacks it."""
    frames, names = [], set[str]()
    for number, shard in shards.items():
        frame = shard_frame(number, shard, "traces", ["run_id", "rewards"])
        entries = [loads(text or "{}") for text in frame["rewards"]]
        names.update(*entries)
        scores = [(entry.get(name) or {}).get("score") for entry in entries]
        picked = pl.Series([float(s) if isinstance(s, bool) else finite(s) for s in scores], dtype=pl.Float64)
        has_it = pl.Series([name in entry for entry in entries], dtype=pl.Boolean)
        frames.append(frame.drop("rewards").with_columns(reward=picked, has_it=has_it))
    if name not in names:
        raise TracemillError(
            f"--reward {name}: no trace has that score. They have: {', '.join(sorted(names)) or 'none'}"
        )
    chosen = pl.concat(frames).filter(col("has_it").any().over("run_id"))
    return chosen.select("shard", "row", name=pl.lit(name), reward="reward")


def _bad(file: SourceFile, line: int, cause: object) -> TracemillError:
    return TracemillError(f"{file.path}, line {line}: {cause}")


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
    layout: Layout | None = None
    for line, raw, fault in spreadsheet_lines(file, _LINE_LIMIT):
        text = decode_line(raw)
        if fault:
            raise _bad(file, line, fault)
        if layout is None:
            headers = (find_layout(text, {key, score}) for key in _ID_COLUMNS for score in _SCORE_COLUMNS)
            layout = next(filter(None, headers), None)
        elif text.strip(' \t,;|"'):
            try:
                row: dict[str, Any] = layout.cells(text)
            except (BadRecord, csv.Error) as error:
                raise _bad(file, line, error) from None
            for name in row.keys() & _SCORE_COLUMNS:
                number = parse_number(row[name], layout)
                row[name] = (
                    {"true": True, "false": False}.get(row[name].lower(), row[name]) if number is None else number
                )
            yield line, row
    if layout is None:
        raise _bad(file, 1, "no header names `trace_id`, `episode_id` or `id`, and `reward` or `score`")

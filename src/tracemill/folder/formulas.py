"""Reads a trace's scores by name, and checks the SQL expressions of `--where` and `--reward`, which use them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import polars as pl
from polars import col

from tracemill.errors import UsageError
from tracemill.folder.frames import shard_frame
from tracemill.folder.shards import Shard
from tracemill.model.jsontext import dumps, loads

# The columns of `traces` that hold the logged scores, and those of `--score`.
SCORE_COLUMNS = ("rewards", "scores")
_STRING = r'"(?:[^"\\]|\\.)*"'
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
_SUBQUERY = re.compile(r"\bselect\b", re.IGNORECASE)
_UNREPEATABLE = re.compile(
    r"\b(?:rand\w*|now|uuid\w*|gen_random_uuid)(?=\s*\()|\b(?:current_|local)(?:date|time|timestamp)\b", re.IGNORECASE
)
_NAMES_SHOWN = 50

Frame = TypeVar("Frame", pl.DataFrame, pl.LazyFrame)


def score(name: str) -> pl.Expr:
    """Returns a trace's score of this name, unweighted, or null if it is no finite number. A `--score` wins."""
    path = f"$[{dumps(name)}]"
    own, logged = col("scores").str.json_path_match(path), col("rewards").str.json_path_match(f"{path}.score")
    text = pl.when(_lists("scores", name)).then(own).otherwise(logged)
    number = text.replace({"true": "1", "false": "0"}).cast(pl.Float64, strict=False)
    return pl.when(number.is_finite()).then(number).alias(name)


def has_score(name: str) -> pl.Expr:
    """Returns whether a trace lists a score of this name, even one with no value."""
    return _lists("scores", name) | _lists("rewards", name)


def _lists(column: str, name: str) -> pl.Expr:
    key = pl.escape_regex(dumps(name))
    # An entry of `rewards` has keys of its own, but their values are no objects.
    pattern = rf"[{{,]{key}:" if column == "scores" else rf"[{{,]{key}:\{{|(?:^\{{|\}},|null,){key}:null"
    return col(column).str.contains(pattern).fill_null(False)


def score_frames(all_shards: Mapping[int, Shard]) -> Iterator[pl.DataFrame]:
    """Yields the `SCORE_COLUMNS` of one shard after another."""
    return (shard_frame(number, shard, "traces", SCORE_COLUMNS) for number, shard in all_shards.items())


def absent_scores(frames: Iterable[pl.DataFrame], names: Iterable[str]) -> list[str]:
    """Returns those of these names that no trace lists. It reads only until all are found."""
    absent, frames = list(names), iter(frames)
    while absent and (frame := next(frames, None)) is not None:
        absent = [name for name in absent if not frame.select(has_score(name).any()).item()]
    return absent


def listed_scores(frames: Iterable[pl.DataFrame]) -> str:
    """Returns the names of all scores, for a message."""
    names: set[str] = set()
    for frame in frames:
        for column in SCORE_COLUMNS:
            # Without their values, the entries of a run are few.
            layouts = frame[column].drop_nulls().str.replace_all(rf"({_STRING}:)-?\d[-+.\deE]*", "${1}0").unique()
            names.update(*map(loads, layouts))
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + (", and more" if len(names) > _NAMES_SHOWN else "") or "none"


def parse_sql(text: str, given: str) -> pl.Expr:
    """Returns an expression that gives the same value in each build. `given` opens the message of a `UsageError`."""
    unquoted = _QUOTED.sub("''", text)
    if _SUBQUERY.search(unquoted):
        raise UsageError(f"{given}: subqueries are not supported. To compare with a task's mean, use task_mean_reward.")
    if found := _UNREPEATABLE.search(unquoted):
        raise UsageError(f"{given}: {found[0]} gives another result in each build. To sample, use --token-budget.")
    try:
        expression = pl.sql_expr(text)
        # Outside brackets, SQL takes a stray last word for an alias, and would drop it.
        pl.sql_expr(f"({text}\n)")
    except pl.exceptions.PolarsError as error:
        raise UsageError(f"{given}: {cause_of(error)}") from None
    return expression


def cause_of(error: pl.exceptions.PolarsError) -> str:
    """Returns the part of Polars' message that says what is wrong."""
    return str(error).partition("\n")[0].partition("; valid columns")[0]


def is_row_by_row(expression: pl.Expr) -> bool:
    """Returns whether the expression looks at one row alone. A mean would depend on where shards end."""
    try:
        return not expression.meta.root_names() or expression.meta.is_row_separable()
    except pl.exceptions.PolarsError:
        # Polars cannot tell for IN without a schema.
        return all(map(is_row_by_row, expression.meta.pop()))


def reward_formula(text: str, given: str) -> pl.Expr:
    """Returns arithmetic over scores as an expression whose columns are their names."""
    formula = parse_sql(text, given)
    names = formula.meta.root_names()
    try:
        (kind,) = pl.DataFrame(schema=dict.fromkeys(names, pl.Float64)).clear(1).select(formula).dtypes
    except pl.exceptions.PolarsError as error:
        raise UsageError(f"{given}: {cause_of(error)}") from None
    if not names or not (kind.is_numeric() or kind == pl.Boolean) or not is_row_by_row(formula):
        raise UsageError(f'{given} must give a number from the scores of one trace, as "correct + 0.1 * format" does.')
    return formula.cast(pl.Float64)


class Reward:
    """The reward that a user names: one score, or arithmetic over several.

    `frames` gives the `SCORE_COLUMNS` of all traces anew on each call, so that a name which none has is refused.
    """

    def __init__(self, text: str, option: str, frames: Callable[[], Iterable[pl.DataFrame]]) -> None:
        # A name such as `match/accuracy` is no division.
        self.is_formula = bool(absent_scores(frames(), [text]))
        self._formula, self.names = None, [text]
        if not self.is_formula:
            return
        given = f"{option} {text}"
        try:
            self._formula = reward_formula(text, given)
        except UsageError as error:
            raise UsageError(f"{str(error).rstrip('.')}. The scores are: {listed_scores(frames())}") from None
        self.names = list(dict.fromkeys(self._formula.meta.root_names()))
        if absent := absent_scores(frames(), self.names):
            which = "that score" if absent == [text] else f"the score {absent[0]}"
            raise UsageError(f"{given}: no trace has {which}. They have: {listed_scores(frames())}")

    def applied(self, traces: Frame) -> Frame:
        """Returns the traces with this as their `reward`. They need `format` and the `SCORE_COLUMNS`."""
        if self._formula is None:
            return traces.with_columns(reward=score(self.names[0]))
        parts = [score(name) for name in self.names]
        # TRL's own sum passes over a function that gave None, which says that it does not apply to the task.
        absent = pl.when(col("format") == "trl", pl.any_horizontal(part.is_not_null() for part in parts)).then(0.0)
        values = traces.select(part.fill_null(absent) for part in parts).select(reward=self._formula)
        finite = values.select(pl.when(col("reward").is_finite()).then("reward"))
        return pl.concat([traces.drop("reward", strict=False), finite], how="horizontal")

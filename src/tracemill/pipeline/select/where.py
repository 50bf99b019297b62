"""Parses and checks the condition of `--where`, which also sees scores and the figures of a trace's task."""

import re
from itertools import product

import polars as pl
from polars import col

from tracemill.errors import UsageError
from tracemill.folder import shards
from tracemill.folder.schema.columns import schema_of
from tracemill.folder.schema.tables import Trace
from tracemill.options import Options

TASK_COLUMNS: dict[str, type[pl.DataType]] = {"task_mean_reward": pl.Float64, "task_rollouts": pl.Int64}
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
_SUBQUERY = re.compile(r"\bselect\b", re.IGNORECASE)
_UNREPEATABLE = re.compile(
    r"\b(?:rand\w*|now|uuid\w*|gen_random_uuid)(?=\s*\()|\b(?:current_|local)(?:date|time|timestamp)\b", re.IGNORECASE
)


def where_condition(options: Options) -> pl.Expr:
    """Returns the condition as an expression. Raises a `UsageError` if it is not a valid one."""
    return _parse_condition(options)[0]


def score_columns(options: Options) -> dict[str, pl.Expr]:
    """Returns an expression for each score that the condition names, which reads it from `scores`."""

    def number(name: str) -> pl.Expr:
        return col("scores").str.json_path_match(f"$.{name}").replace({"true": "1", "false": "0"}).cast(pl.Float64)

    return {name: number(name).cast(kind) for name, kind in _parse_condition(options)[1].items()}


def _parse_condition(options: Options) -> tuple[pl.Expr, dict[str, type[pl.DataType]]]:
    """Returns the condition, and the type that it needs of each score that it names: a number or a truth value."""
    columns = [*schema_of(Trace).names, *TASK_COLUMNS]
    scores = [scorer.name for scorer in options.score]
    if taken := set(columns).intersection(scores):
        raise UsageError(f"--score {min(taken)}: traces already have a column of that name. Choose another.")
    if options.where is None:
        return pl.lit(True), {}
    given = f"--where {options.where!r}"
    unquoted = _QUOTED.sub("''", options.where)
    if _SUBQUERY.search(unquoted):
        raise UsageError(f"{given}: subqueries are not supported. To compare with a task's mean, use task_mean_reward.")
    if found := _UNREPEATABLE.search(unquoted):
        raise UsageError(f"{given}: {found[0]} gives another result in each build. To sample, use --token-budget.")

    faults = []
    named = [name for name in scores if re.search(rf"\b{name}\b", options.where)]
    for kinds in product((pl.Float64, pl.Boolean), repeat=len(named)):
        types = dict(zip(named, kinds, strict=True))
        # With no row, Polars would let operands of the wrong type pass.
        null_row = pl.DataFrame(shards.read({}, "traces")).hstack(pl.DataFrame(schema=TASK_COLUMNS | types)).clear(1)
        try:
            condition = pl.sql_expr(options.where)
            if null_row.select(condition).dtypes == [pl.Boolean]:
                break
            faults.append(f'{given} is not a condition. Write one such as "reward > 0"')
        except pl.exceptions.PolarsError as error:
            cause = str(error).partition("\n")[0].partition("; valid columns")[0]
            faults.append(f"{given}: {cause}. The columns of traces are: {', '.join([*columns, *scores])}")
    else:
        raise UsageError(faults[0])
    if not _is_row_by_row(condition):
        raise UsageError(
            f"{given} compares traces with each other, but a condition sees one trace at a time. "
            "To rank them, use --best-of-group."
        )
    return condition, types


def _is_row_by_row(expression: pl.Expr) -> bool:
    """Returns whether the expression looks at one row alone. A mean would depend on where shards end."""
    try:
        return not expression.meta.root_names() or expression.meta.is_row_separable()
    except pl.exceptions.PolarsError:
        # Polars cannot tell for IN without a schema.
        return all(map(_is_row_by_row, expression.meta.pop()))

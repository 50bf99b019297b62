"""`--where`: check the condition, and say what it can see besides the columns of `traces`."""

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
    return _checked(options)[0]


def score_columns(options: Options) -> dict[str, pl.Expr]:
    """Each score that the condition names, from the column `scores`."""

    def number(name: str) -> pl.Expr:
        return col("scores").str.json_path_match(f"$.{name}").replace({"true": "1", "false": "0"}).cast(pl.Float64)

    return {name: number(name).cast(kind) for name, kind in _checked(options)[1].items()}


def _checked(options: Options) -> tuple[pl.Expr, dict[str, type[pl.DataType]]]:
    """A score is read as a number, or as a truth value where the condition uses it as one."""
    known, scores = [*schema_of(Trace).names, *TASK_COLUMNS], [scorer.name for scorer in options.score]
    if taken := set(known).intersection(scores):
        raise UsageError(f"--score {min(taken)}: traces already have a column of that name. Choose another.")
    if options.where is None:
        return pl.lit(True), {}
    given, bare = f"--where {options.where!r}", _QUOTED.sub("''", options.where)
    if _SUBQUERY.search(bare):
        raise UsageError(f"{given}: subqueries are not supported. To compare with a task's mean, use task_mean_reward.")
    if found := _UNREPEATABLE.search(bare):
        raise UsageError(f"{given}: {found[0]} gives another result in each build. To sample, use --token-budget.")
    faults = []
    named = [name for name in scores if re.search(rf"\b{name}\b", options.where)]
    for kinds in product((pl.Float64, pl.Boolean), repeat=len(named)):
        types = dict(zip(named, kinds, strict=True))
        # With no row, Polars would let operands of the wrong type pass.
        frame = pl.DataFrame(shards.read({}, "traces")).hstack(pl.DataFrame(schema=TASK_COLUMNS | types)).clear(1)
        try:
            if frame.select(condition := pl.sql_expr(options.where)).dtypes == [pl.Boolean]:
                break
            faults.append(f'{given} is not a condition. Write one such as "reward > 0"')
        except pl.exceptions.PolarsError as error:
            cause = str(error).partition("\n")[0].partition("; valid columns")[0]
            faults.append(f"{given}: {cause}. The columns of traces are: {', '.join([*known, *scores])}")
    else:
        raise UsageError(faults[0])
    if not _is_row_by_row(condition):
        raise UsageError(
            f"{given} compares traces with each other, but a condition sees one trace at a time. "
            "To rank them, use --best-of-group."
        )
    return condition, types


def _is_row_by_row(expression: pl.Expr) -> bool:
    """Anything else, such as a mean, would be taken over one shard and so depend on where shards end."""
    try:
        return not expression.meta.root_names() or expression.meta.is_row_separable()
    except pl.exceptions.PolarsError:
        # Polars cannot tell for IN without a schema.
        return all(map(_is_row_by_row, expression.meta.pop()))

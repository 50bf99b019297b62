"""Parses and checks the condition of `--where`, which also sees scores and the figures of a trace's task."""

from collections.abc import Mapping
from itertools import product

import polars as pl

from tracemill.errors import UsageError
from tracemill.folder import formulas, shards
from tracemill.folder.schema.columns import schema_of
from tracemill.folder.schema.tables import Trace
from tracemill.folder.shards import Shard
from tracemill.options import Options

TASK_COLUMNS: dict[str, type[pl.DataType]] = {"task_mean_reward": pl.Float64, "task_rollouts": pl.Int64}
_COLUMNS = [*schema_of(Trace).names, *TASK_COLUMNS]


def where_condition(options: Options) -> pl.Expr:
    """Returns the condition as an expression. Raises a `UsageError` if it is not a valid one."""
    return _parse_condition(options)[0]


def score_columns(all_shards: Mapping[int, Shard], options: Options) -> list[pl.Expr]:
    """Returns a column for each score that the condition names. Raises a `UsageError` for one that no trace has."""
    kinds = _parse_condition(options)[1]
    logged = [name for name in kinds if all(scorer.name != name for scorer in options.score)]
    if absent := formulas.absent_scores(formulas.score_frames(all_shards), logged):
        raise UsageError(
            f"--where {options.where!r}: {absent[0]} is no column or score. The columns of traces are: "
            f"{', '.join(_COLUMNS)}. The scores are: {formulas.listed_scores(formulas.score_frames(all_shards))}"
        )
    return [formulas.score(name).cast(kind) for name, kind in kinds.items()]


def _parse_condition(options: Options) -> tuple[pl.Expr, dict[str, type[pl.DataType]]]:
    """Returns the condition, and the type that it needs of each score: a number or a truth value.

    Any name that is no column is taken for a score, since only the logs can tell which there are.
    """
    if taken := set(_COLUMNS).intersection(scorer.name for scorer in options.score):
        raise UsageError(f"--score {min(taken)}: traces already have a column of that name. Choose another.")
    if options.where is None:
        return pl.lit(True), {}
    given = f"--where {options.where!r}"
    condition = formulas.parse_sql(options.where, given)
    named = [name for name in dict.fromkeys(condition.meta.root_names()) if name not in _COLUMNS]
    columns = pl.DataFrame(shards.read({}, "traces"))
    faults = []
    for kinds in product((pl.Float64, pl.Boolean), repeat=len(named)):
        types = dict(zip(named, kinds, strict=True))
        try:
            # With no row, Polars would let operands of the wrong type pass.
            null_row = columns.hstack(pl.DataFrame(schema=TASK_COLUMNS | types)).clear(1)
            if null_row.select(condition).dtypes == [pl.Boolean]:
                break
            faults.append(f'{given} is not a condition. Write one such as "reward > 0"')
        except pl.exceptions.PolarsError as error:
            scores = f" No column is named {' or '.join(named)}, so that was taken for a score." if named else ""
            faults.append(
                f"{given}: {formulas.cause_of(error)}.{scores} The columns of traces are: {', '.join(_COLUMNS)}"
            )
    else:
        raise UsageError(faults[0])
    if not formulas.is_row_by_row(condition):
        raise UsageError(
            f"{given} compares traces with each other, but a condition sees one trace at a time. "
            "To rank them, use --best-of-group."
        )
    return condition, types
